"""The built-in sampler alone, and against pyg-lib."""

import pickle
import threading
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare
from support import WRITES, graph, hetero_graph, needs_pyg_lib, repeatable, run_python, same, seeded
from torch_geometric.data import Data
from torch_geometric.loader import LinkNeighborLoader, NeighborLoader
from torch_geometric.sampler import NeighborSampler as PygSampler
from torch_geometric.sampler import NodeSamplerInput, NumNeighbors

from pyg_prefetch import NeighborSampler, PrefetchLoader
from pyg_prefetch._large_graph import host_engine as host
from pyg_prefetch._large_graph.graph import topology
from pyg_prefetch._large_graph.graph.sample import SampleSpec, Seeds
from pyg_prefetch._prefetch import memory


def ours(data, fanout, seeds=None, batch_size=32, cls=NeighborLoader, loader=(), **options):
    sampler = NeighborSampler(data, fanout, **options)
    return cls(data, fanout, seeds, batch_size=batch_size, neighbor_sampler=sampler, **dict(loader))


def star(degree):
    """Node 0 has the neighbours 1 to `degree`."""
    sources = torch.arange(1, degree + 1)
    return Data(edge_index=torch.stack([sources, sources * 0]), num_nodes=degree + 1)


@repeatable(150)
@given(
    nodes=st.integers(1, 30),
    edges=st.integers(0, 300),
    fanout=st.lists(st.sampled_from([-1, 0, 1, 3, 70]), max_size=3),
    seeds=st.lists(st.integers(0, 29), min_size=1, max_size=8),
    replace=st.booleans(),
    limits=st.sampled_from([(2**24, 2**31), (0, 0)]),
)
def test_every_batch_is_a_true_subgraph(nodes, edges, fanout, seeds, replace, limits):
    data, seeds = graph(nodes, edges, seed=edges), torch.tensor(seeds) % nodes
    with pytest.MonkeyPatch.context() as patch:  # the hash table and 64-bit ids of huge graphs
        patch.setattr(host, "DENSE_LIMIT", limits[0])
        patch.setattr(topology, "NARROW_LIMIT", limits[1])
        (batch,) = ours(data, fanout, seeds, replace=replace)
    assert torch.equal(batch.n_id[batch.edge_index], data.edge_index[:, batch.e_id])
    assert torch.equal(batch.n_id[: len(seeds)], seeds)
    assert len(batch.n_id.unique()) == len(batch.n_id) - len(seeds) + len(seeds.unique())
    assert sum(batch.num_sampled_nodes) == len(batch.n_id)
    assert sum(batch.num_sampled_edges) == len(batch.e_id)
    degree = torch.bincount(data.edge_index[1], minlength=nodes)[batch.n_id]
    expected = torch.zeros_like(degree)
    hops = torch.arange(len(degree)).split(batch.num_sampled_nodes)
    for count, hop in zip(fanout, hops, strict=False):
        limited = (degree[hop] > 0) * count if replace else degree[hop].clamp(max=count)
        expected[hop] = degree[hop] if count < 0 else limited
    assert torch.equal(torch.bincount(batch.edge_index[1], minlength=len(degree)), expected)
    if not replace:
        picks = list(zip(batch.edge_index[1].tolist(), batch.e_id.tolist(), strict=True))
        assert len(set(picks)) == len(picks)


@pytest.mark.parametrize("replace", [False, True])
@pytest.mark.parametrize(("degree", "count"), [(7, 3), (64, 9), (65, 9), (200, 150), (70_000, 20)])
def test_neighbours_are_uniform_and_distinct(degree, count, replace):
    seeds = torch.zeros(3000, dtype=torch.long)
    (batch,) = ours(star(degree), [count], seeds, 3000, replace=replace)
    picks = batch.e_id.view(3000, count)
    cells = degree if degree < 1000 else 100
    assert chisquare(np.bincount(picks.flatten() * cells // degree)).pvalue > 1e-3
    assert (picks.min(), picks.max()) == pytest.approx((0, degree - 1), abs=degree // 5000)
    assert bool((picks.sort().values.diff() > 0).all()) != replace


def test_subsets_are_uniform():
    (batch,) = ours(star(6), [3], torch.zeros(8000, dtype=torch.long), 8000)
    subsets = Counter(map(frozenset, batch.e_id.view(-1, 3).tolist()))
    assert len(subsets) == 20
    assert chisquare(list(subsets.values())).pvalue > 1e-3


@pytest.mark.parametrize("workers", [0, 2])
def test_each_batch_and_epoch_draws_afresh(workers):
    seeds = torch.zeros(5, dtype=torch.long)
    bare = ours(star(1000), [5], seeds, 1, loader={"num_workers": workers})
    for loader in (bare, PrefetchLoader(bare, fast_sampling=True)):
        assert len({tuple(batch.e_id.tolist()) for _ in range(3) for batch in loader}) == 15


def test_growing_scratch_and_hashing_change_nothing(monkeypatch):
    data = graph(30_000, 600_000, width=1)
    loader = ours(data, [15, 10], torch.arange(4000), 2000)
    expected = seeded(loader)  # starts with too little scratch space
    assert same(seeded(loader), expected)
    monkeypatch.setattr(host, "DENSE_LIMIT", 0)
    assert same(seeded(ours(data, [15, 10], torch.arange(4000), 2000)), expected)


def test_scratch_does_not_grow_with_the_graph():
    for nodes in (host.DENSE_LIMIT, 111_059_956, 2**40):
        assert host.Scratch(nodes, 1024 * (1 + 15 + 150 + 750)).nbytes < 256e6


def test_ids_past_two_to_the_31_do_not_wrap():
    far = 2**31 + 5
    edge_type = ("many", "to", "few")
    csc = {edge_type: (torch.tensor([0, 2]), torch.tensor([far, 2**32 + 5]))}
    graph = topology.Topology(topology.SortedGraph({"many": 2**33, "few": 1}, csc, {}, {}, {}, {}))
    spec = SampleSpec(np.array([[-1]]), replace=False)
    engine = host.HostEngine(graph, spec, memory.allocate_pageable, [])
    out = engine.sample(Seeds({"few": torch.tensor([0])}, 0, ()))
    assert out.node_ids["many"].tolist() == [far, 2**32 + 5]


def test_kernels_release_the_gil_and_threads_share_a_sampler():
    from pyg_prefetch._kernels import gather, sample

    for kernel in (sample.sampling_kernel(False, False, False), sample.collect, gather.gather):
        assert kernel.targetoptions["nogil"]
    sampler, found = NeighborSampler(graph(5000, 50_000), [-1, -1]), []
    inputs = NodeSamplerInput(None, torch.arange(500))

    def work():
        found.extend(sampler.sample_from_nodes(inputs).row for _ in range(10))

    threads = [threading.Thread(target=work) for _ in range(3)]
    for act in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            act(thread)
    assert same(found, [found[0]] * 30)


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_works_alone_in_workers(start):
    workers = {"num_workers": 1, "multiprocessing_context": start}
    loader = ours(hetero_graph(), [-1, -1], "paper", loader=workers)
    expected = seeded(ours(hetero_graph(), [-1, -1], "paper"))
    assert same(seeded(loader), expected)
    loader.num_workers = 0  # spawning has moved the sampler's arrays to shared memory
    assert same(seeded(pickle.loads(pickle.dumps(loader))), seeded(loader))


@pytest.mark.parametrize("row", [0, 1])
@pytest.mark.parametrize("bad", [-1, 200])
def test_edge_out_of_range(row, bad):
    data = graph()
    data.edge_index[row, 7] = bad
    with pytest.raises(IndexError, match=f"node {bad}, which is out of range for 200"):
        NeighborSampler(data, [2])


@pytest.mark.parametrize("fast_sampling", [True, None])
@pytest.mark.parametrize("bad", [-1, 200])
def test_seed_or_source_out_of_range_in_a_wrapped_loader(device, bad, fast_sampling):
    data = graph()
    loaders = [
        NeighborLoader(graph(), [2], torch.tensor([bad])),
        LinkNeighborLoader(graph(), [2], torch.tensor([[0], [bad]])),
    ]
    data.edge_index[0, 7] = bad
    for loader in (*loaders, NeighborLoader(data, [2])):
        with pytest.raises(IndexError, match=f"node {bad}, which is out of range"):
            list(PrefetchLoader(loader, device, fast_sampling=fast_sampling))


@pytest.mark.parametrize(
    ("fanout", "message"),
    [
        ({WRITES: [1]}, "cites.*num_neighbors"),
        (NumNeighbors({("a", "b", "c"): [1]}, [1]), r"unknown edge type \('a', 'b', 'c'\)"),
        (NumNeighbors({WRITES: [1]}, [1, 1]), "Number of hops must be the same.*num_neighbors"),
        ([1.5], r"\[1\.5\]"),
    ],
)
def test_bad_fan_out_is_named(fanout, message):
    with pytest.raises((ValueError, TypeError), match=message):
        NeighborSampler(hetero_graph(), fanout)


def test_unknown_node_type_is_named():
    data = hetero_graph()
    with pytest.raises(ValueError, match="ghost"):
        NeighborSampler(data, [1]).sample_from_nodes(
            NodeSamplerInput(None, torch.tensor([0]), input_type="ghost")
        )
    data["ghost", "to", "paper"].edge_index = torch.zeros(2, 1, dtype=torch.long)
    with pytest.raises(ValueError, match="ghost"):
        NeighborSampler(data, [1])


def test_what_it_cannot_do_is_named(monkeypatch):
    with pytest.raises(ValueError, match=r"induced.*disjoint"):
        NeighborSampler(graph(), [2], "induced", disjoint=True)
    with pytest.raises(ValueError, match=r"temporal_strategy.*'first'"):
        NeighborSampler(graph(), [2], time_attr="y", temporal_strategy="first")
    backward = PygSampler(graph(), [2], sample_direction="backward")
    loader = NeighborLoader(graph(), [2], neighbor_sampler=backward)
    with pytest.raises(ValueError, match=r"backward.*install/installation.html"):
        PrefetchLoader(loader, fast_sampling=True)
    for flag in ("WITH_PYG_LIB", "WITH_TORCH_SPARSE"):
        monkeypatch.setattr(f"torch_geometric.typing.{flag}", False)
    with pytest.raises(ImportError, match="backward"):
        PrefetchLoader(loader)


@pytest.mark.one_environment
def test_kernels_work_where_no_cache_can_be_written():
    code = """
        from numba.core import caching
        def refuse(self):
            raise PermissionError("read-only")
        for locator in caching.CacheImpl._locator_classes:
            locator.ensure_cache_path = refuse
        from pyg_prefetch._kernels.gather import gather
        print(gather.stats.cache_path, gather(0, 0, 1, 1, 0, 0, 1, 0))
    """
    assert run_python(code=code).split() == ["None", "-1"]


def int32_graph():
    data = graph()
    data.edge_index = data.edge_index.int()
    return data


@needs_pyg_lib
@pytest.mark.parametrize("kind", ["directional", "bidirectional"])
@pytest.mark.parametrize("fanout", [[-1], [-1, -1], [-1, 0, -1], [0], []])
@pytest.mark.parametrize(
    ("make", "cls", "seeds"),
    [
        (graph, NeighborLoader, None),
        (int32_graph, NeighborLoader, None),
        (lambda: graph(edges=40), NeighborLoader, None),
        (lambda: graph(edges=0), NeighborLoader, None),
        (hetero_graph, NeighborLoader, "paper"),
        (graph, LinkNeighborLoader, graph().edge_index[:, :64]),
        (hetero_graph, LinkNeighborLoader, WRITES),
    ],
)
@pytest.mark.filterwarnings("ignore:Cannot convert to bidirectional")
def test_same_as_pyg_lib_when_nothing_is_left_to_chance(make, cls, seeds, fanout, kind):
    stock = cls(make(), fanout, seeds, batch_size=32, subgraph_type=kind)
    expected = seeded(stock)
    assert same(seeded(ours(make(), fanout, seeds, cls=cls, subgraph_type=kind)), expected)
    assert same(seeded(PrefetchLoader(stock, "cpu", fast_sampling=True)), expected)


@needs_pyg_lib
@pytest.mark.parametrize("replace", [False, True])
@pytest.mark.parametrize(
    ("data", "seeds", "fanout"),
    [
        (graph(5000, 40_000), None, [6, 4]),
        (hetero_graph(), "paper", NumNeighbors({WRITES: [3, 1]}, [1, 2])),
    ],
)
def test_same_mean_size_as_pyg_lib(data, seeds, fanout, replace):
    stock = NeighborLoader(data, fanout, seeds, batch_size=20, replace=replace)

    def mean(loader):
        epochs = range(500 // len(stock))
        return np.mean([(b.num_nodes, b.num_edges) for _ in epochs for b in loader], axis=0)

    assert mean(PrefetchLoader(stock, fast_sampling=True)) == pytest.approx(mean(stock), rel=0.01)


def test_huge_fan_out():
    (batch,) = ours(star(9), [2**63 - 1], torch.tensor([0, 0]))
    assert batch.num_edges == 18
    with pytest.raises(OverflowError, match="too large"):
        list(ours(star(9), [2**63 - 1], torch.tensor([0, 0]), replace=True))
