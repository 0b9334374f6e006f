import threading

import pytest
import torch
from support import graph, numbered, numbers

from pyg_prefetch import PrefetchLoader

BOTH = pytest.mark.parametrize("background", [False, True])


@BOTH
def test_uint8_is_sent_then_cast_and_normalised(device, background):
    source = [(torch.randint(256, (2, 3, 4, 4), dtype=torch.uint8), i) for i in range(5)]
    mean = torch.full((3, 1, 1), 60.0, device=device) * 2  # still being computed at the start
    loader = PrefetchLoader(
        source,
        device,
        background=background,
        transform=lambda batch: (batch[0].float().sub_(mean).div_(64), batch[1]),
    )
    got = [(images + 0, label) for images, label in loader]
    for (images, label), (raw, expected) in zip(got, source, strict=True):
        assert torch.equal(images.cpu(), (raw.float() - 120) / 64)
        assert label == expected
    assert loader.stats.bytes_sent == (0 if device.type == "cpu" else 5 * 96)


@BOTH
def test_thread_and_stream(device, background):
    seen = set()

    def note(batch):
        on_side = device.type == "cpu" or (
            torch.get_device_module(device).current_stream(device) == loader.device_helper.stream
        )
        seen.add((threading.current_thread() is threading.main_thread(), on_side, batch.device))
        return batch

    loader = PrefetchLoader(numbered(), device, transform=note, background=background)
    assert numbers(loader) == list(range(6))
    assert seen == {(not background, True, device)}


def test_step_may_edit_what_the_transform_reads(device):
    shift, got = torch.zeros(4, device=device), []
    for batch in PrefetchLoader(numbered(), device, transform=lambda batch: batch + shift):
        got.append(batch.max())
        shift.add_(10)
    assert numbers(got) == [0, 11, 22, 33, 44, 55]


@BOTH
def test_closed_over_tensor_may_be_freed_while_in_use(device, background):
    shifts = [torch.full((4,), 10.0, device=device) for _ in range(6)]
    loader = PrefetchLoader(
        numbered(), device, transform=lambda b: b + shifts.pop(), background=background, depth=2
    )
    got = [batch + torch.zeros(4, device=device) for batch in loader]
    assert numbers(got) == list(range(10, 16))


@BOTH
def test_tensors_kept_outside_the_result_are_protected(device, background):
    stash = []
    loader = PrefetchLoader(
        numbered(), device, transform=lambda b: stash.append(b * 2), background=background
    )
    assert numbers([stash.pop(0).clone() for _ in loader]) == [0, 2, 4, 6, 8, 10]


def test_assigning_to_the_batch_leaves_the_source_alone(device):
    def double(batch):
        batch.x = batch.x * 2
        return batch

    data = graph()
    batches = list(PrefetchLoader([data] * 3, device, transform=double))
    assert all(torch.equal(batch.x.cpu(), graph().x * 2) for batch in batches)
    assert torch.equal(data.x, graph().x)


@BOTH
@pytest.mark.parametrize(("raised", "seen"), [(KeyError, KeyError), (StopIteration, RuntimeError)])
def test_error_arrives_in_order(device, background, raised, seen):
    calls = iter(range(9))

    def fail_third(batch):
        if next(calls) == 2:
            raise raised
        return batch

    batches = iter(PrefetchLoader(numbered(), device, transform=fail_third, background=background))
    assert numbers([next(batches), next(batches)]) == [0, 1]
    with pytest.raises(seen):
        next(batches)
    assert list(batches) == []


def test_compiled_transform(device):
    double = torch.compile(lambda batch: batch * 2, backend="eager", fullgraph=True)
    if device.type != "cpu" and not torch.backends.cuda.is_built() and not torch.version.xpu:
        double = torch.jit.trace(lambda batch: batch * 2, torch.ones(4))  # as opaque to `Watch`
    assert numbers(PrefetchLoader(numbered(3), device, transform=double)) == [0, 2, 4]


def test_blocking_copy_from_the_users_pinned_buffer_stays_blocking(gpu):
    buffer, counts = torch.zeros(4).pin_memory(), iter(range(9))
    loader = PrefetchLoader(numbered(), gpu, transform=lambda _: buffer.fill_(next(counts)).to(gpu))
    assert numbers(loader) == list(range(6))


def test_learned_transform_trains(device):
    weight = torch.zeros(4, device=device, requires_grad=True)
    for batch in PrefetchLoader(numbered(), device, transform=lambda b: (b + 1) * weight):
        batch.sum().backward()
        with torch.no_grad():
            weight.add_(weight.grad)
        weight.grad = None
    assert weight.tolist() == [21] * 4
