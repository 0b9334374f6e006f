"""Promise 6 on a device that lags, and memory that a copy still reads."""

import pytest
import simacc
import torch
from support import graph, numbered, numbers
from torch_geometric.loader import NeighborLoader

from pyg_prefetch import PrefetchLoader
from pyg_prefetch._prefetch import prefetcher, task
from pyg_prefetch._prefetch.tree import dense_parts_of

pytestmark = pytest.mark.usefixtures("threads_for_tiny_batches", "host_engine_on_the_simulator")


@pytest.fixture
def steps(sim, monkeypatch):
    """Counts steps, and notes for each wait of the host how many of the latest it spares."""
    module, log = getattr(torch, sim), type("Log", (), {"done": 0, "spared": []})
    record, synchronize = module.Event.record, module.Event.synchronize

    def recorded(event, stream=None):
        event.done = log.done if stream is None or not stream.stream_id else None
        record(event, stream)

    def waited(event):
        if event.done is not None:
            log.spared.append(log.done - event.done)
        synchronize(event)

    monkeypatch.setattr(module.Event, "record", recorded)
    monkeypatch.setattr(module.Event, "synchronize", waited, raising=False)
    return log


@pytest.mark.parametrize("options", [{}, {"background": True}, {"transform": torch.clone}])
@pytest.mark.parametrize(("epochs", "length"), [(1, 12), (12, 1)])
def test_host_waits_for_the_step_before_last_and_no_later(sim, steps, options, epochs, length):
    loader = PrefetchLoader(numbered(length), sim, **options)
    for _ in range(epochs):
        for _ in loader:
            steps.done += 1
    assert steps.spared == [1] * 10


def test_two_iterators_do_not_wait_for_the_latest_step(sim, steps):
    loader = PrefetchLoader(numbered(), sim)
    for _ in range(2):
        for _ in zip(loader, loader, strict=True):
            steps.done += 1
    assert min(steps.spared) == 1


def test_nothing_waits_during_a_graph_capture(sim, steps, monkeypatch):
    monkeypatch.setattr(getattr(torch, sim), "is_current_stream_capturing", lambda: True)
    assert len(list(PrefetchLoader(numbered(), sim))) == 6
    assert steps.spared == []


def test_that_wait_is_not_blamed_on_loading(sim, monkeypatch):
    now = [0]
    for module in (prefetcher, task):
        monkeypatch.setattr(module, "perf_counter", lambda: now[0])
    event = getattr(torch, sim).Event
    monkeypatch.setattr(event, "synchronize", lambda _: now.append(now.pop() + 1), raising=False)
    list(loader := PrefetchLoader(numbered(), sim))
    assert (loader.stats.throttle_seconds, loader.stats.wait_seconds) == (4, 0)


def alias(i):
    """Pinned memory that torch cannot trace to its block."""
    return torch.from_numpy(torch.full((300_000,), float(i)).pin_memory().numpy()[1:])


class Box:
    def __init__(self, x):
        self.x = x

    def to(self, device, non_blocking=False):
        return self.x.to(device, non_blocking=non_blocking)


@pytest.mark.parametrize("take", [2, 6], ids=["break", "whole"])
@pytest.mark.parametrize("wrap", [lambda x: x, Box], ids=["tensor", "own to"])
def test_pinned_memory_is_held_until_its_copy_is_done(gpu, wrap, take):
    batches = PrefetchLoader((wrap(alias(i)) for i in range(6)), gpu, depth=2)
    assert numbers(batch for _, batch in zip(range(take), batches, strict=False)) == [*range(take)]


def test_nor_does_a_single_move_lose_it(gpu):
    loader = PrefetchLoader([], gpu)
    assert numbers(loader.non_blocking_transfer(alias(i)) for i in range(3)) == [0, 1, 2]


def test_loader_transform_may_slice_through_numpy(gpu):
    def narrow(batch):
        batch.x = torch.from_numpy(batch.x.numpy()[1:])
        return batch

    data = graph(width=500)
    loader = NeighborLoader(data, [5], batch_size=50, transform=narrow)
    got = [(b.x + 0, b.n_id + 0) for b in PrefetchLoader(loader, gpu, fast_sampling=True)]
    assert all(torch.equal(x.cpu(), data.x[n_id[1:].cpu()]) for x, n_id in got)


def test_held_memory_does_not_grow_with_the_epoch(sim):
    before = simacc.live_bytes()["pinned"]
    with simacc.watch():
        for batch in PrefetchLoader(map(alias, range(30)), sim):
            batch.sum()
    assert simacc.peak_bytes()["pinned"] - before < 6 * 1_200_000


def test_vmap_as_the_transform(device):
    double = torch.vmap(lambda value: value * 2)
    assert numbers(PrefetchLoader(numbered(4), device, transform=double)) == [0, 2, 4, 6]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]),
        lambda: torch.quantize_per_tensor(torch.ones(5), 0.1, 0, torch.quint8),
    ],
    ids=["nested", "quantized"],
)
def test_memory_of_a_tensor_without_record_stream_is_found(make):
    tensor = make()
    (plain,) = dense_parts_of(tensor)
    assert (plain.is_nested, plain.is_quantized) == (False, False)
    assert plain.untyped_storage().data_ptr() == tensor.untyped_storage().data_ptr()
