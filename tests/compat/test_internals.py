"""Fails when torch or PyG changes a private name that the package relies on."""

import collections
import copy

import pytest
import torch
from support import graph, hetero_graph, same, snapshot
from torch.utils.data import DataLoader
from torch_geometric import EdgeIndex
from torch_geometric.data import Batch, Data, InMemoryDataset, TemporalData
from torch_geometric.loader import LinkLoader, NodeLoader
from torch_geometric.sampler import NeighborSampler

from pyg_prefetch import _internals as internals


def test_stores():
    for data in (graph(), hetero_graph(), TemporalData(t=torch.ones(1))):
        stores = internals.keyed_stores(data)
        assert list(map(id, stores.values())) == list(map(id, data.stores))
        internals.contents(stores[None])["added"] = 1
        assert data.added == 1


def without_parents(stores):
    return [{k: v for k, v in vars(store).items() if k != "_parent"}.keys() for store in stores]


@pytest.mark.parametrize("make", [graph, hetero_graph, lambda: TemporalData(t=torch.ones(1))])
def test_shallow_copy_is_pygs(make):
    data = make()
    (ours, mappings), theirs = internals.shallow_copy(data), copy.copy(data)
    assert same(snapshot(ours), snapshot(theirs))
    assert vars(ours).keys() == vars(theirs).keys()
    assert without_parents(ours.stores) == without_parents(theirs.stores)
    assert all(store._parent() is ours for store in ours.stores)
    mappings[None]["added"] = 1
    assert (ours.added, "added" in data) == (1, False)


def test_contents_of_all():
    for make, key in ((graph, None), (hetero_graph, "paper")):
        graphs = [make(), make()]
        found = internals.contents_of_all(graphs)[key]
        assert [id(m["x"]) for m in found] == [id(g.node_stores[0].x) for g in graphs]


def test_in_memory_dataset():
    dataset = InMemoryDataset()
    dataset.data, dataset.slices = dataset.collate(
        [Data(y=torch.ones(1), num_nodes=n) for n in (2, 3)]
    )
    assert internals.node_counts_in(internals.joined_graphs(dataset).stores[0]) == [2, 3]
    assert not any(internals.cached_graphs(dataset))
    dataset[1].y.add_(1)
    assert [g and g.y.item() for g in internals.cached_graphs(dataset)] == [None, 2]


def test_without_caching_graphs():
    dataset = InMemoryDataset()
    dataset.data, dataset.slices = dataset.collate([Data(y=torch.ones(1)) for _ in range(2)])
    dataset[0]
    internals.cached_graphs(dataset)[0].y = 5
    with internals.without_caching_graphs(dataset):
        assert [graph.y for graph in dataset] == [5, 1]
    assert internals.cached_graphs(dataset)[1] is None


def test_private_attributes():
    for data in (graph(), hetero_graph()):
        data.node_stores[0].is_node_attr("x")  # which fills a cache of PyG's
        data._note = 1
        assert internals.private_attributes(data) == {(None, "_note"): 1}


def test_batch_description():
    theirs = Batch.from_data_list([Data(y=torch.ones(1), num_nodes=n) for n in (2, 3)])
    ours = internals.blank_batch(Data)
    internals.contents(ours.stores[0]).update(theirs.items())
    internals.describe_batch(ours, 2, theirs._slice_dict, theirs._inc_dict)
    internals.set_node_counts(ours.stores[0], [2, 3])
    assert [graph.num_nodes for graph in ours.to_data_list()] == [2, 3]
    assert internals.batch_state(ours)[0].keys() == internals.batch_state(theirs)[0].keys()


def test_stores_of_all():
    for make, key in ((graph, None), (hetero_graph, "paper")):
        graphs = [make(), make()]
        found = internals.stores_of_all(graphs)[key]
        assert list(map(id, found)) == [id(g.node_stores[0]) for g in graphs]


def test_batch_records_can_be_extended():
    batch = Batch.from_data_list([Data(root_index=torch.tensor([1]), num_nodes=2)])
    slices, offsets = internals.batch_records(batch, None)
    slices["root_index"], offsets["root_index"] = torch.arange(3), torch.tensor([0, 2])
    batch.root_index = torch.tensor([1, 4])
    internals.set_node_counts(batch.stores[0], [2, 3])
    internals.set_num_graphs(batch, 2)
    assert [(g.num_nodes, int(g.root_index)) for g in batch.to_data_list()] == [(2, 1), (3, 2)]
    typed = Batch.from_data_list([hetero_graph()] * 2)
    assert internals.batch_records(typed, "paper")[0]["x"].tolist() == [0, 120, 240]
    assert internals.batch_records(Batch(), None) == ({}, {})


def test_steps():
    for cls in (NodeLoader, LinkLoader):
        assert all(hasattr(cls, step) for step in internals.LOADER_METHODS)
    assert all(hasattr(NeighborSampler, step) for step in internals.SAMPLER_METHODS)


def test_index_state():
    index = EdgeIndex([[0, 1], [1, 0]], sparse_size=(2, 3), sort_order="row")
    again = internals.rewrap_index(EdgeIndex, vars(index))
    assert (again.tolist(), again.sparse_size()) == ([[0, 1], [1, 0]], (2, 3))


def test_uncoalesced_parts():
    tensor = torch.sparse_coo_tensor([[1, 1]], [2, 3], (2,), check_invariants=True)
    assert [part.tolist() for part in internals.coo_parts(tensor)] == [[[1, 1]], [2, 3]]


def test_version():
    tensor = torch.ones(2)
    before = internals.version(tensor)
    tensor[0] = 2
    assert internals.version(tensor) > before
    with torch.inference_mode():
        assert internals.version(torch.ones(1)) is None


def test_pytree():
    assert internals.is_pytree(collections.OrderedDict)
    keys, children, build = internals.split_pytree(collections.OrderedDict(a=1))
    assert (keys, children, build([2])) == (["a"], [1], {"a": 2})


@pytest.mark.parametrize("given", [None, 2])
def test_frame_length(given):
    tf = pytest.importorskip("torch_frame")
    frame = tf.TensorFrame({tf.numerical: torch.ones(2, 1)}, {tf.numerical: ["a"]}, None, given)
    assert len(internals.with_row_count(frame, 7)) == (7 if given else 2)


def test_cluster_data_asks_for_its_parts():
    class Alternating(internals.ClusterDataBase):
        def assign_parts(self, edge_index, node_count):
            return torch.arange(node_count) % 2

    parts = Alternating(graph(node=torch.arange(200)), 2, log=False)
    assert sorted(parts[1].node.tolist()) == list(range(1, 200, 2))


def test_an_edge_index_loads_with_a_function_as_map_location(tmp_path):
    def move(storage, location):
        internals.keep_devices_in_load()
        return storage

    torch.save(EdgeIndex([[0], [1]]), tmp_path / "edges.pt")
    assert torch.load(tmp_path / "edges.pt", move, weights_only=False).tolist() == [[0], [1]]


def test_forget_workers():
    loader = DataLoader([0], num_workers=1, persistent_workers=True)
    assert not internals.has_workers(loader)
    first = iter(loader)
    assert internals.has_workers(loader)
    internals.forget_workers(loader)
    assert iter(loader) is not first


def test_profiling():
    with torch.profiler.profile():
        assert internals.profiler()
    assert not internals.profiler()


def test_directed_edges_are_where_pyg_looks_for_them():
    data, edge_index = Data(num_nodes=2), torch.tensor([[0], [1]])
    internals.set_directed_edges(data.stores[0], edge_index)
    assert (data._orig_edge_index is edge_index, data.keys()) == (True, ["num_nodes"])


def is_allocated_shared(_):
    tensor = internals.allocate_for_process("x", (3, 2), torch.int16)
    return tensor.is_shared(), list(tensor.shape), tensor.dtype == torch.int16


@pytest.mark.parametrize("workers", [0, 1])
def test_a_worker_allocates_shared_memory(workers):
    loader = torch.utils.data.DataLoader([0], num_workers=workers, collate_fn=is_allocated_shared)
    assert list(loader) == [(bool(workers), [3, 2], True)]
