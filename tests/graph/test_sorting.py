"""Large graphs are sorted by our own kernel, in PyG's order, and once for all their loaders."""

import copy
import gc
import pickle
import tracemalloc
import weakref

import numpy as np
import pytest
import torch
from support import same, seeded
from torch_geometric import EdgeIndex
from torch_geometric import loader as pyg
from torch_geometric.data import Data, HeteroData
from torch_geometric.sampler.utils import to_csc
from torch_geometric.utils import to_torch_csr_tensor

import pyg_prefetch as ours
from pyg_prefetch import PrefetchLoader
from pyg_prefetch._large_graph.graph import sorting, topology

pytestmark = pytest.mark.filterwarnings("ignore:Using 'NeighborSampler' without")

NODES, EDGES = 2000, 40_000


def large_graph(edges=EDGES, **more):
    """A graph with hubs, with repeated edges, and with no edges into its first and last nodes."""
    targets = 5 + (torch.rand(edges) ** 3 * (NODES - 10)).long()
    edge_index = torch.stack([torch.randint(NODES, (edges,)), targets])
    return Data(edge_index=edge_index, num_nodes=NODES, **more)


def sampler_of(data, **options):
    return ours.NeighborSampler(data, [3, 2], **options)


def assert_sorted_as_by_pyg(sampler, data, **times):
    colptr, row, order = to_csc(data, **times)
    assert same(sampler.edge_permutation, order)
    assert torch.equal(sampler._topology.csc[None].colptr, colptr.long())
    assert torch.equal(sampler._topology.csc[None].row.long(), row.long())


def addresses(sampler):
    """Where a sampler keeps its arrays that have an entry per edge."""
    return [array.data_ptr() for array in sampler._topology.tensors() if array.numel() > 30_000]


@pytest.fixture(autouse=True)
def sorts(monkeypatch):
    """A list that gets an entry whenever our kernel sorts."""
    gc.collect()  # the loaders of earlier tests have the same random graphs
    calls, sort = [], sorting._counting_sort
    monkeypatch.setattr(sorting, "_counting_sort", lambda *args: calls.append(1) or sort(*args))
    return calls


@pytest.mark.parametrize("edges", [32_767, 32_768, 100_001])
def test_order_is_pygs_on_both_sides_of_the_threshold(edges, sorts):
    data = large_graph(edges)
    assert_sorted_as_by_pyg(sampler_of(data), data)
    assert len(sorts) == (edges >= 32_768)


FORMS = {
    "int32": lambda index: index.int(),
    "int16": lambda index: index.short(),
    "transposed": lambda index: index.t().contiguous().t(),
    "EdgeIndex": lambda index: EdgeIndex(index, sparse_size=(NODES, NODES)),
    "sorted EdgeIndex": lambda index: EdgeIndex(index).sort_by("col")[0],
    "one target": lambda index: torch.stack([index[0], torch.full_like(index[1], NODES - 1)]),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_edge_index_gives_the_batches_of_pygs_order(form, monkeypatch):
    data = large_graph(edge_attr=torch.arange(EDGES))
    data.edge_index = FORMS[form](data.edge_index)

    def batches():
        loader = ours.NeighborLoader(data, [3, 2], torch.arange(NODES - 40, NODES), batch_size=20)
        return [seeded(loader), seeded(PrefetchLoader(loader, "cpu"))]

    found = batches()
    monkeypatch.setattr(sorting, "FEWEST_EDGES", EDGES + 1)
    assert same(found, batches())


def test_graph_with_too_many_nodes_for_int32(monkeypatch):
    data = large_graph()
    narrow = sampler_of(data)
    monkeypatch.setattr(topology, "NARROW_LIMIT", NODES - 1)
    wide = sampler_of(data)
    assert_sorted_as_by_pyg(wide, data)
    assert [each._topology.csc[None].row.itemsize for each in (narrow, wide)] == [4, 8]


def test_pyg_sorts_where_its_order_is_not_the_stable_one(monkeypatch, sorts):
    def with_ties_reversed(values):
        order = len(values) - 1 - values.flip(0).argsort(stable=True)
        return values[order], order

    monkeypatch.setattr("torch_geometric.sampler.utils.index_sort", with_ties_reversed)
    monkeypatch.setattr(sorting, "index_sort", with_ties_reversed)
    uncached = sorting._pyg_sorts_stably.__wrapped__
    monkeypatch.setattr(sorting, "_pyg_sorts_stably", uncached)
    data = large_graph()
    assert_sorted_as_by_pyg(sampler_of(data), data)
    assert not sorts


TIMES = {
    "ties": lambda count: torch.randint(-3, 4, (count,)),
    "beyond floats": lambda count: 2**60 + torch.randint(50, (count,)),
    "floats": lambda count: torch.tensor([-torch.inf, -1.5, -0.0, 0.0, 0.25])[
        torch.randint(5, (count,))
    ],
}


@pytest.mark.parametrize("times", TIMES)
@pytest.mark.parametrize(("level", "count"), [("src_node_time", NODES), ("edge_time", EDGES)])
def test_ties_in_time_keep_pygs_order(times, level, count, sorts):
    data = large_graph(time=TIMES[times](count))
    assert_sorted_as_by_pyg(sampler_of(data, time_attr="time"), data, **{level: data.time})
    assert len(sorts) == 1


@pytest.mark.parametrize("end", [0, 1])
@pytest.mark.parametrize("bad_id", [-1, NODES, 2**32 + 1])
def test_id_out_of_range_is_refused_before_the_kernel_runs(end, bad_id, sorts):
    data = large_graph()
    data.edge_index[end, 77] = bad_id
    with pytest.raises(IndexError, match=f"node {bad_id}, which is out of range"):
        sampler_of(data)
    assert not sorts


def test_graphs_of_a_split_are_sorted_once(sorts):
    train = large_graph()
    validation, test = copy.copy(train), train.clone()
    first = ours.NeighborLoader(train, [2]).node_sampler
    second = ours.LinkNeighborLoader(validation, [5]).link_sampler
    third = sampler_of(test)
    assert addresses(first) == addresses(second) == addresses(third)
    assert (len(addresses(first)), len(sorts)) == (2, 1)


def test_only_the_edge_type_that_differs_is_sorted_again(sorts):
    train = HeteroData(user={"num_nodes": NODES}, item={"num_nodes": NODES + 7})
    for edge_type in [("user", "rates", "item"), ("user", "follows", "user")]:
        train[edge_type].edge_index = large_graph().edge_index
    test = train.clone()
    test["rates"].edge_index = large_graph().edge_index
    samplers = sampler_of(train), sampler_of(test)
    assert len(sorts) == 3
    for sampler, data in zip(samplers, (train, test), strict=True):
        for edge_type, store in data.edge_items():
            assert same(sampler.edge_permutation[edge_type], to_csc(store)[2])


def change_source(data):
    data.edge_index.numpy()[0, 12_345] ^= 1


def change_target(data):
    data.edge_index.numpy()[1, -1] = 0


def swap_two_edges(data):
    data.edge_index.numpy()[:, [3, 4]] = data.edge_index.numpy()[:, [4, 3]]


def reverse_edges(data):
    data.edge_index.numpy()[:] = data.edge_index.numpy()[::-1].copy()


def add_node(data):
    data.num_nodes += 1


@pytest.mark.parametrize(
    "edit", [change_source, change_target, swap_two_edges, reverse_edges, add_node]
)
def test_edited_graph_is_sorted_afresh_and_the_earlier_loader_keeps_its_own(edit):
    data = large_graph()
    original, earlier = data.clone(), sampler_of(data)
    edit(data)
    assert_sorted_as_by_pyg(sampler_of(data), data)
    assert_sorted_as_by_pyg(earlier, original)


def test_edited_time_is_sorted_afresh():
    data = large_graph(time=torch.randint(1, 9, (NODES,)))
    earlier = sampler_of(data, time_attr="time")
    data.time.numpy()[10] = 0
    later = sampler_of(data, time_attr="time")
    assert_sorted_as_by_pyg(later, data, src_node_time=data.time)
    assert not torch.equal(earlier.edge_permutation, later.edge_permutation)


def test_loaders_with_other_times_or_weights_leave_each_other_alone(sorts):
    data = large_graph(time=torch.randint(9, (NODES,)), age=torch.randint(9, (NODES,)))
    data.update({"cost": torch.rand(EDGES), "gain": torch.rand(EDGES)})
    settings = [{}, {"time_attr": "time"}, {"time_attr": "age"}, {"weight_attr": "cost"}]
    settings += [{"weight_attr": "gain"}, {"weight_attr": "gain", "time_attr": "time"}]

    def load(options):
        return ours.NeighborLoader(data, [3, 2], torch.arange(40), batch_size=20, **options)

    alone = []
    for options in settings:
        alone.append(seeded(load(options)))
        gc.collect()
    assert len(sorts) == 6
    together = [load(options) for options in settings]
    assert len(sorts) == 6 + 3  # one for each order
    assert same([seeded(loader) for loader in together], alone)


@pytest.mark.parametrize("form", ["times and weights", "is_sorted", "adj_t", "int32"])
@pytest.mark.filterwarnings("ignore:Sparse")
def test_second_loader_holds_no_array_of_its_own(form):
    data, options = large_graph(), {}
    if form == "times and weights":
        data.update({"time": torch.rand(EDGES), "cost": torch.rand(EDGES)})
        options = {"time_attr": "time", "weight_attr": "cost"}
    elif form == "is_sorted":
        data, options = data.sort(sort_by_row=False), {"is_sorted": True}
    elif form == "adj_t":
        data = Data(adj_t=to_torch_csr_tensor(data.edge_index, size=NODES), num_nodes=NODES)
    else:
        data.edge_index = data.edge_index.int()
    first, second = sampler_of(data, **options), sampler_of(data, **options)
    assert addresses(first) == addresses(second) != []


def test_sorted_edges_live_as_long_as_any_loader_and_no_longer(sorts):
    data = large_graph()
    first, second = sampler_of(data), sampler_of(data)
    arrays = list(map(weakref.ref, first._topology.tensors()))
    del first
    third = sampler_of(data)
    assert len(sorts) == 1
    del second, third
    assert [array() for array in arrays] == [None, None, None]


def test_share_memory_moves_nothing_that_another_loader_reads(sorts):
    data = large_graph()
    private = sampler_of(data)
    before = addresses(private)
    shared, later = sampler_of(data, share_memory=True), sampler_of(data, share_memory=True)
    assert addresses(private) == before
    assert shared.edge_permutation.is_shared()
    assert addresses(shared) == addresses(later)
    assert_sorted_as_by_pyg(shared, data)
    assert len(sorts) == 1


def test_workers_and_pickles_give_the_same_batches():
    data = large_graph()
    options = {"input_nodes": torch.arange(40), "batch_size": 20}
    with_workers = ours.NeighborLoader(data, [-1], num_workers=1, **options)
    assert with_workers.node_sampler.edge_permutation.is_shared()
    loader = ours.NeighborLoader(data, [-1], **options)
    assert same(seeded(with_workers), seeded(loader))
    assert same(seeded(pickle.loads(pickle.dumps(loader))), seeded(loader))


def test_state_of_pygs_class_resumes_in_ours(device):
    data = large_graph(edge_attr=torch.arange(EDGES))
    options = {"input_nodes": torch.arange(12), "batch_size": 4, "shuffle": True}
    theirs = PrefetchLoader(pyg.NeighborLoader(data, [3], **options), device, fast_sampling=True)
    batches = iter(theirs)
    next(batches)
    resumed = PrefetchLoader(ours.NeighborLoader(data, [3], **options), device)
    resumed.load_state_dict(theirs.state_dict())
    expected = [batch.edge_attr.tolist() for batch in batches]
    assert [batch.edge_attr.tolist() for batch in resumed] == expected
    assert len(expected) == 2


def test_graph_on_a_gpu(gpu):
    data = large_graph()
    first, second = (sampler_of(data.clone().to(gpu)) for _ in range(2))
    assert_sorted_as_by_pyg(first, data)
    assert addresses(first) == addresses(second)


def test_sorting_allocates_only_its_result():
    sampler_of(large_graph())  # loads the kernels
    edges = 1_000_000
    data = large_graph(edges)
    tracemalloc.start()  # it sees NumPy's arrays, which ours are
    try:
        samplers = [sampler_of(data) for _ in range(3)]
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert 12 < peak / edges < 13
    assert np.array_equal(samplers[2].edge_permutation, data.edge_index[1].argsort(stable=True))
