"""Allocators that ignore `record_stream`, and devices that have no streams."""

import threading

import pytest
import torch
from support import Source, graph, numbered, numbers, read, same, seeded
from torch_geometric.loader import DataLoader

from pyg_prefetch import NeighborLoader, PrefetchLoader


@pytest.fixture
def pluggable(gpu, monkeypatch):
    """Makes the allocator behave as RMM's does. On the simulator, `gpu` then finds any reuse."""

    def unsupported(device=None):
        raise RuntimeError("CUDAPluggableAllocator does not yet support getDeviceStats")

    module = torch.get_device_module(gpu)
    monkeypatch.setattr(module, "get_allocator_backend", lambda: "pluggable", raising=False)
    monkeypatch.setattr(module, "memory_reserved", unsupported)
    monkeypatch.setattr(module, "memory_allocated", unsupported)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: None)
    return module


@pytest.mark.parametrize("size", [4, 300_000])
@pytest.mark.parametrize("options", [{}, {"background": True}, {"transform": torch.clone}])
def test_pluggable_allocator(gpu, pluggable, options, size):
    assert numbers(PrefetchLoader(numbered(8, size), gpu, **options)) == list(range(8))


def test_pluggable_allocator_and_a_consumer_that_changes_streams(gpu, pluggable):
    batches = iter(PrefetchLoader(numbered(12), gpu))
    streams, kept, maxima = [pluggable.Stream(gpu), pluggable.Stream(gpu)], {}, []
    for i in range(12):
        with pluggable.device(gpu), pluggable.stream(streams[i % 2]):
            kept[i] = next(batches)
            if i >= 4:
                maxima.append(kept.pop(i - 4).max())
    pluggable.synchronize(gpu)
    assert numbers(maxima) == list(range(8))


@pytest.mark.parametrize("cache", [None, "2kB"])
def test_pluggable_allocator_on_the_graph_path(gpu, pluggable, cache):
    bare = NeighborLoader(graph(), [3], batch_size=25)
    loader = PrefetchLoader(bare, gpu, engine="host", feature_cache=cache)
    assert same(seeded(loader, gpu), seeded(PrefetchLoader(bare, "cpu")))


def test_pluggable_allocator_keeps_the_device_engine(gpu, pluggable, triton):
    data = graph()
    expected = read(NeighborLoader(data, [-1], torch.arange(16), batch_size=4))
    bare = NeighborLoader(data.to(gpu), [-1], torch.arange(16), batch_size=4)
    is_default = gpu.type == "cuda" and not torch.version.hip
    loader = PrefetchLoader(bare, gpu, engine=None if is_default else "device")
    assert same(read(loader), expected)
    assert loader.stats.engine == "device"


# MPS may abort if two threads use it. "meta" has no streams either, and stands in for it.


@pytest.fixture
def threads_on_meta(monkeypatch):
    """The threads that have moved, cloned or indexed a tensor on "meta"."""
    threads = set()

    def spy_on(name):
        method = getattr(torch.Tensor, name)

        def spy(*args, **kwargs):
            result = method(*args, **kwargs)
            if result.is_meta:
                threads.add(threading.current_thread())
            return result

        monkeypatch.setattr(torch.Tensor, name, spy)

    for name in ("to", "clone", "index_select"):
        spy_on(name)
    return threads


class OwnTransfer(PrefetchLoader):
    def non_blocking_transfer(self, batch):
        return batch.to("meta")


@pytest.mark.parametrize("wrapper", [PrefetchLoader, OwnTransfer])
@pytest.mark.parametrize(
    "make",
    [
        numbered,
        lambda: Source(lambda: iter(numbered())),
        lambda: [torch.ones(3, device="meta")] * 6,
        lambda: DataLoader([graph(9, 20)] * 12, 2),
        lambda: NeighborLoader(graph(), [2], batch_size=35),
        lambda: NeighborLoader(graph(z=torch.ones(200, 2, device="meta")), [2], batch_size=35),
    ],
    ids=["list", "generator", "list on it", "graphs", "nodes", "features on it"],
)
def test_device_without_streams_is_used_by_the_caller_only(threads_on_meta, wrapper, make):
    loader = wrapper(make(), "meta", background=True, transform=lambda batch: batch.clone())
    assert len(list(loader)) == 6
    assert threads_on_meta == {threading.current_thread()}


def test_refilled_buffer_is_cloned_while_it_waits_for_such_a_device():
    buffer, seen = torch.zeros(4), []

    class Noting(PrefetchLoader):
        def non_blocking_transfer(self, batch):
            seen.append(batch)
            return super().non_blocking_transfer(batch)

    list(Noting((buffer.fill_(i) for i in range(6)), "meta", background=True))
    assert numbers(seen) == list(range(6))
