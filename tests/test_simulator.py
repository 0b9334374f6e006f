"""The simulator passes correct code and catches planted faults, so its silence means something."""

import copy
import gc
import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pytest
import simacc
import torch
import torch.nn.functional as F
import torch_geometric
from simacc import build
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GAT, GCN, GraphSAGE


def prefetch(loader, device, fault=None):
    """Copies one batch ahead on a worker thread. Correct unless `fault` names a mistake."""
    device = torch.device(device)
    module = torch.get_device_module(device)
    side = module.Stream() if fault == "stream_on_wrong_device" else module.Stream(device)

    def stage(batch):
        if fault != "no_set_device":
            module.set_device(device)
        batch = copy.copy(batch).pin_memory()
        copied = module.Event()
        with module.stream(side):
            if fault == "event_before_copy":
                copied.record(side)
            batch = batch.to(device, non_blocking=True)
            if fault != "event_before_copy":
                copied.record(side)
        return batch, copied

    def hand_over(batch, copied):
        consumer = module.current_stream(device)
        if fault == "wait_on_wrong_device":
            module.current_stream().wait_event(copied)
        elif fault != "no_wait":
            consumer.wait_event(copied)
        if fault == "record_stream_on_side":
            batch.record_stream(side)
        elif fault == "record_stream_on_one_tensor":
            batch.x.record_stream(consumer)
        elif fault != "no_record_stream":
            batch.record_stream(consumer)
        return batch

    with ThreadPoolExecutor(1) as worker:
        pending = []
        for batch in loader:
            pending.append(worker.submit(stage, batch))
            if len(pending) > 1:
                yield hand_over(*pending.pop(0).result())
        for staged in pending:
            yield hand_over(*staged.result())


def make_loader():
    generator = torch.Generator().manual_seed(0)
    graphs = [
        Data(
            x=torch.randn(nodes, 8, generator=generator),
            edge_index=torch.randint(nodes, (2, 3 * nodes), generator=generator),
            y=torch.randint(3, (nodes,), generator=generator),
        )
        for nodes in range(10, 34)
    ]
    return DataLoader(graphs, batch_size=2)


def checksums(batches):
    """Waits for the device only at the end, since an earlier wait would hide faults."""
    return torch.stack([b.x.sum() + b.edge_index.sum() + b.y.sum() for b in batches]).cpu()


def train(model_class, batches, device):
    torch.manual_seed(0)
    model = model_class(8, 16, 2, 3).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    losses = []
    for batch in batches:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(batch.x, batch.edge_index), batch.y)
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses).cpu()


def uploads(report):
    """Returns the stream and mode of the copies to a device."""
    lines = [line.split() for line in report.trace if line.startswith("h2d")]
    return {(stream, mode) for _, stream, _, mode in lines}


def allocate(nbytes, device="cpu", **options):
    return torch.empty(nbytes, dtype=torch.uint8, device=device, **options)


@pytest.fixture
def baseline(sim):
    """The bytes that earlier tests still hold."""
    gc.collect()
    return simacc.live_bytes()


@pytest.fixture
def pyg_loader(sim, monkeypatch):
    # PyG ignores XPU unless IPEX is importable.
    monkeypatch.setattr(torch_geometric.loader.prefetch, "WITH_IPEX", True)
    return torch_geometric.loader.PrefetchLoader(make_loader(), sim)


@pytest.mark.parametrize("index", [0, 1])
def test_correct_prefetcher_passes(sim, index):
    with simacc.watch() as report:
        result = checksums(prefetch(make_loader(), f"{sim}:{index}"))
    assert report.problems == []
    assert report.devices == {index}
    assert uploads(report) == {(f"dev{index}/s1", "async")}
    assert torch.equal(result, checksums(make_loader()))


@pytest.mark.parametrize("model_class", [GraphSAGE, GCN, GAT])
def test_training_reaches_the_losses_of_the_cpu(sim, model_class):
    device = f"{sim}:1"
    with simacc.watch() as report:
        losses = train(model_class, prefetch(make_loader(), device), device)
    assert report.problems == []
    torch.testing.assert_close(losses, train(model_class, make_loader(), "cpu"))


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        ("no_wait", "race"),
        ("event_before_copy", "race"),
        ("wait_on_wrong_device", "race"),
        ("no_record_stream", "reuse-after-free"),
        ("record_stream_on_side", "reuse-after-free"),
        ("record_stream_on_one_tensor", "reuse-after-free"),
    ],
)
def test_planted_fault_is_reported(sim, fault, kind):
    with simacc.watch() as report:
        checksums(prefetch(make_loader(), f"{sim}:1", fault))
    assert report.problem_types == {kind}


def test_stream_on_the_wrong_device_leaves_copies_on_the_default_stream(sim):
    with simacc.watch() as report:
        checksums(prefetch(make_loader(), f"{sim}:1", "stream_on_wrong_device"))
    assert report.devices == {0, 1}
    assert uploads(report) == {("dev1/s0", "async")}


def test_thread_without_set_device_touches_the_first_device(sim):
    with simacc.watch() as report:
        checksums(prefetch(make_loader(), f"{sim}:1", "no_set_device"))
    assert report.devices == {0, 1}


@pytest.mark.parametrize(
    ("waiter", "kinds", "value"),
    [("host", set(), 0), ("stream", {"pinned-overwrite"}, 7), (None, {"pinned-overwrite"}, 7)],
)
def test_overwriting_pinned_memory_needs_a_wait_on_the_host(sim, waiter, kinds, value):
    with simacc.watch() as report:
        pinned = torch.zeros(4).pin_memory()
        on_device = pinned.to(sim, non_blocking=True)
        copied = torch.get_device_module(sim).current_stream().record_event()
        if waiter == "host":
            copied.synchronize()
        elif waiter == "stream":
            copied.wait()
        pinned.fill_(7)
    assert report.problem_types == kinds
    assert on_device.tolist() == [value] * 4


def test_pinned_view_may_be_dropped_during_its_copy(sim):
    with simacc.watch() as report:
        torch.zeros(8).pin_memory()[2:].to(sim, non_blocking=True)
    assert report.problems == []


def test_untracked_pinned_alias_is_reported(sim):
    with simacc.watch() as report:
        torch.from_numpy(torch.zeros(8).pin_memory().numpy()[2:]).to(sim, non_blocking=True)
    assert report.problem_types == {"pinned-untracked"}


def test_pyg_prefetcher_lacks_record_stream(pyg_loader):
    with simacc.watch() as report:
        checksums(pyg_loader)
    assert report.problem_types == {"reuse-after-free"}


def test_pyg_prefetcher_passes_once_record_stream_is_added(sim, pyg_loader):
    stream = torch.get_device_module(sim).current_stream()
    with simacc.watch() as report:
        result = checksums(batch.record_stream(stream) for batch in pyg_loader)
    assert report.problems == []
    assert torch.equal(result, checksums(make_loader()))


def test_host_wait_in_every_step_hides_a_missing_record_stream(pyg_loader):
    with simacc.watch() as report:
        for batch in pyg_loader:
            batch.x.sum().item()
    assert report.problems == []


def test_trace_lists_pins_copies_and_host_waits(sim):
    with simacc.watch() as report:
        torch.zeros(4).pin_memory().to(sim, non_blocking=True)
        torch.zeros(2).to(sim, non_blocking=True).cpu()
        torch.get_device_module(sim).synchronize()
    assert report.trace == [
        "pin dev0 16",
        "h2d dev0/s0 16 async",
        "h2d dev0/s0 8 pageable",
        "d2h dev0/s0 8 blocking",
        "sync copy",
        "sync device",
    ]


@pytest.mark.parametrize("polls", [0, 3])
def test_event_finishes_after_the_given_number_of_polls(sim, polls):
    with simacc.watch(polls=polls):
        event = torch.get_device_module(sim).current_stream().record_event()
        answers = [event.query() for _ in range(polls + 2)]
    assert answers == [False] * polls + [True, True]


def test_live_and_peak_bytes(sim, baseline):
    def above_baseline(device, pinned):
        return {"device": baseline["device"] + device, "pinned": baseline["pinned"] + pinned}

    with simacc.watch():
        kept = [allocate(100, f"{sim}:0"), allocate(10, pin_memory=True)]
        allocate(1000, f"{sim}:1")
        allocate(20, pin_memory=True)
    assert simacc.live_bytes() == above_baseline(100, 10)
    assert simacc.peak_bytes() == above_baseline(1100, 30)

    with simacc.watch():
        kept.clear()
    assert simacc.live_bytes() == baseline
    assert simacc.peak_bytes() == above_baseline(100, 10)


def test_memory_limit_counts_live_device_bytes(sim, baseline):
    limit = baseline["device"] + 1000
    with simacc.watch(), simacc.memory_limit(limit):
        kept = [allocate(600, sim), allocate(400, sim), allocate(5000, pin_memory=True)]
        with pytest.raises(torch.OutOfMemoryError, match="Tried to allocate 1 bytes"):
            allocate(1, sim)
        kept.clear()
        allocate(1000, sim)
    assert simacc.peak_bytes()["device"] == limit


def test_memory_limit_applies_to_copies_and_operators_in_any_thread(sim, baseline):
    on_device = torch.ones(4, device=sim)
    with simacc.memory_limit(simacc.live_bytes()["device"]), ThreadPoolExecutor(1) as worker:
        with pytest.raises(torch.OutOfMemoryError):
            worker.submit(torch.ones(4).to, sim).result()
        with pytest.raises(torch.OutOfMemoryError):
            on_device.neg()


def test_memory_limit_is_restored_after_an_error(sim, baseline):
    with simacc.memory_limit(baseline["device"] + 1000):
        with pytest.raises(torch.OutOfMemoryError), simacc.memory_limit(0):
            allocate(1, sim)
        allocate(1000, sim)
        with pytest.raises(torch.OutOfMemoryError):
            allocate(1001, sim)
    assert allocate(1001, sim).nbytes == 1001


@pytest.fixture
def empty_cache(sim, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


@pytest.mark.usefixtures("empty_cache")
class TestBuild:
    def test_needs_linux(self, monkeypatch):
        monkeypatch.setattr(sys, "platform", "darwin")
        with pytest.raises(simacc.Unavailable, match="needs Linux"):
            build.build()

    def test_needs_a_cpu_only_torch(self, monkeypatch):
        monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
        with pytest.raises(simacc.Unavailable, match="CPU-only"):
            build.build()

    def test_needs_a_compiler(self, monkeypatch, tmp_path):
        monkeypatch.setenv("CXX", str(tmp_path / "missing"))
        with pytest.raises(simacc.Unavailable, match="missing' was not found"):
            build.build()

    def test_failure_shows_the_end_of_the_output(self, monkeypatch, tmp_path):
        compiler = tmp_path / "compiler"
        compiler.write_text("#!/bin/sh\necho first line\nseq 100\necho last line >&2\nexit 1\n")
        compiler.chmod(0o700)
        monkeypatch.setenv("CXX", str(compiler))
        with pytest.raises(simacc.Unavailable, match="last line") as failure:
            build.build()
        assert "first line" not in str(failure.value)

    def test_cache_key_covers_every_source_file(self, monkeypatch, tmp_path):
        sources = shutil.copytree(build.SOURCE_DIR, tmp_path / "csrc")
        monkeypatch.setattr(build, "SOURCE_DIR", sources)
        for source in sources.iterdir():
            before = build.library_path()
            source.write_text(source.read_text() + "\n")
            assert build.library_path() != before, source.name


def test_a_host_kernel_cannot_be_given_device_memory(sim):
    kernel = numba.njit(lambda addresses: 1)
    on_host, on_device = torch.ones(4), torch.ones(4, device=sim)
    assert kernel(on_host.data_ptr()) == 1
    table = np.array([[on_host.data_ptr(), on_device.data_ptr() + 8]])
    for addresses in (on_device.data_ptr(), table, (0, table)):
        with pytest.raises(RuntimeError, match="got a device address"):
            kernel(addresses)
    table[:] = 0  # or a later kernel could find the address in an uninitialised array
    with pytest.raises(TypeError, match="to numpy"):
        on_device.numpy()
