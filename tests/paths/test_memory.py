"""The graph's memory while threads read it, and the rest of the process."""

import multiprocessing
import os
import random
import sys
import threading
import time
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from support import graph, read, same
from torch_geometric.data import Data, HeteroData
from torch_geometric.loader import LinkNeighborLoader, NeighborLoader

from pyg_prefetch import PrefetchLoader
from pyg_prefetch._large_graph.features.feature import HostFeature
from pyg_prefetch._order import rng as generators
from pyg_prefetch._prefetch import memory

pytestmark = pytest.mark.usefixtures("threads_for_tiny_batches", "host_engine_on_the_simulator")


def fast(data, device="cpu", loader=(), **options):
    inner = NeighborLoader(data, [3], **{"batch_size": 40, **dict(loader)})
    return PrefetchLoader(inner, device, fast_sampling=True, **{"num_threads": 2, **options})


def test_column_holds_the_memory_and_sizes_that_it_was_given():
    x = torch.arange(2.0**19).view(-1, 2)
    column, expected = HostFeature("x", x), x[-1:].clone()
    x.data = torch.zeros(3, 1)
    assert torch.equal(column.gather(torch.tensor([2**18 - 1]), memory.allocate_pageable), expected)
    column.value.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="memory of x has shrunk"):
        column.gather(torch.tensor([0]), memory.allocate_pageable)


@pytest.mark.parametrize("cache", [None, "1MB"])
def test_storage_replaced_in_mid_epoch_is_seen(device, cache):
    data, seen = graph(), []
    data.x = torch.zeros(200, 4)
    for i, batch in enumerate(fast(data, device, depth=1, feature_cache=cache)):
        seen.append(batch.x.max())
        data.x.data = torch.full((200, 4), i + 1.0)
    assert [int(x) for x in seen] == [0, 1, 2, 3, 4]


def test_new_storage_at_the_cached_ones_address_is_seen(gpu):
    data, block, seen = graph(), np.zeros((200, 4), np.float32), []
    data.x = torch.from_numpy(block)
    for batch in fast(data, gpu, depth=1, num_threads=0, feature_cache="1MB"):
        seen.append(batch.x.max())
        data.x.data = torch.ones(200, 4)
        if len(seen) == 2:  # as if the allocator had given the block out again
            block.fill(2)
            data.x.data = torch.from_numpy(block)
    assert [int(x) for x in seen] == [0, 1, 2, 1, 1]


def test_cached_features_may_outgrow_the_samplers_graph(gpu):
    data = Data(x=graph().x, edge_index=graph().edge_index)
    inner = LinkNeighborLoader(data, [3], neg_sampling="binary", batch_size=500)
    loader = PrefetchLoader(inner, gpu, fast_sampling=True, feature_cache=2000)
    read(loader)
    data.x = torch.randn(500_000, 8)
    assert all(same(batch.x, data.x[batch.n_id.cpu()]) for batch in list(loader))


def test_threads_that_start_together_share_nothing_that_changes():
    data, interval = HeteroData(), sys.getswitchinterval()
    for kind in "abcdefgh":
        data[kind].x = torch.zeros(50, 2)
        data[kind, "a"].edge_index = torch.randint(50, (2, 100))
    loader = fast(data, loader={"input_nodes": "a", "batch_size": 6}, num_threads=8)
    sys.setswitchinterval(1e-6)
    try:
        assert {len(list(loader)) for _ in range(30)} == {9}
    finally:
        sys.setswitchinterval(interval)


@pytest.fixture
def reducer():
    """The user's own, which notes the storages that it sees."""
    from torch.multiprocessing.reductions import reduce_storage

    seen = []
    ForkingPickler.register(torch.UntypedStorage, lambda s: seen.append(s) or (int, ()))
    yield seen
    ForkingPickler.register(torch.UntypedStorage, reduce_storage)


def test_pickling_waits_for_the_threads_only_if_it_moves_their_graph(reducer, monkeypatch):
    inside, gate, gather = threading.Event(), threading.Event(), HostFeature.gather

    def slow(*args):
        inside.set()
        gate.wait(60)
        return gather(*args)

    data = graph()
    monkeypatch.setattr(HostFeature, "gather", slow)
    loader = fast(data, timeout=0.01)
    with pytest.raises(TimeoutError):
        next(batches := iter(loader))
    assert inside.wait(60)
    ForkingPickler.dumps(torch.ones(3))
    assert len(reducer) == 1
    pickling = threading.Thread(target=ForkingPickler.dumps, args=(data.x,))
    pickling.start()
    time.sleep(0.05)
    assert len(reducer) == 1
    gate.set()
    pickling.join()
    assert len(reducer) == 2
    batches.close()


class Counting:
    def __init__(self, draw=lambda: None):
        self.draw = draw

    def __iter__(self):
        return ([self.draw(), i][1] for i in range(200))


@pytest.mark.parametrize(
    ("options", "swaps"),
    [
        ({"shuffle": True}, False),
        ({"sampler": list(range(200))}, False),
        ({"sampler": Counting()}, False),
        ({"sampler": Counting(random.random)}, True),
        ({"sampler": Counting(np.random.rand)}, True),
    ],
)
def test_generators_are_swapped_only_for_a_sampler_that_draws(monkeypatch, options, swaps):
    loader, calls, restore = fast(graph(), loader=options), [], generators._restore
    list(loader)
    monkeypatch.setattr(generators, "_restore", lambda state: calls.append(1) or restore(state))
    list(loader)
    assert bool(calls) == swaps


def test_cycling_and_resuming_a_shuffle_swap_nothing(monkeypatch):
    monkeypatch.setattr(generators, "_restore", None)
    loader = fast(graph(), loader={"shuffle": True})
    assert len(list(zip(range(12), loader.cycle(), strict=False))) == 12
    loader.load_state_dict(loader.state_dict())
    assert len(list(loader)) == 3


def is_ours(tensor):
    return memory.is_private_memory(tensor.data_ptr(), tensor.nbytes)


@pytest.mark.skipif(not os.access("/proc/self/pagemap", os.R_OK), reason="needs Linux")
def test_huge_pages_are_for_loaded_tensors_but_not_mapped_or_forked_ones(tmp_path):
    torch.save(torch.ones(2**23 + 2**18), tmp_path / "x")
    loaded, mapped = torch.load(tmp_path / "x"), torch.load(tmp_path / "x", mmap=True)
    assert (is_ours(loaded), int(mapped.min()), is_ours(mapped)) == (True, 1, False)
    child = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(is_ours(loaded)))
    child.start()
    child.join()
    assert child.exitcode == 0


@pytest.mark.parametrize(("world", "index"), [("", 0), ("2", 1)])
def test_rank_without_a_device_follows_its_features(sim, monkeypatch, world, index):
    monkeypatch.setenv("WORLD_SIZE", world)
    loader = fast(graph().to(f"{sim}:1", "x", "y"), None)
    assert {batch.edge_index.device.index for batch in loader} == {index}
    assert torch.empty(1, device=loader.device).device.index == index


def test_rank_that_has_set_its_device_keeps_it(sim, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    loader = fast(graph().to(f"{sim}:0", "x"), None)
    with getattr(torch, sim).device(1):
        assert {batch.x.device.index for batch in loader} == {1}
