"""Every loader reads every form of a graph, and refuses the same faults."""

import numpy as np
import pytest
import scipy.sparse
import torch
from support import graph
from torch_geometric import EdgeIndex
from torch_geometric import loader as pyg
from torch_geometric.data import Batch, HeteroData

import pyg_prefetch as ours
from pyg_prefetch import PrefetchLoader

pytestmark = pytest.mark.usefixtures("host_engine_on_the_simulator")
NODES, EDGES = 40, 300


def numbered_graph():
    """A graph whose `x` and `tag` are the node's id, and whose `edge_attr` is the edge's."""
    data = graph(NODES, EDGES, tag=torch.arange(NODES), num_nodes=NODES)
    data.x, data.edge_attr = torch.arange(float(NODES))[:, None], torch.arange(EDGES)
    return data


def hgt(data, seeds):
    typed = HeteroData()
    for name, value in data.items():
        typed[("v", "to", "v") if "edge" in name else "v"][name] = value
    return ours.HGTLoader(typed, [9], ("v", seeds), batch_size=9)


def clusters(data, _):
    pytest.importorskip("pymetis")
    return pyg.ClusterLoader(ours.ClusterData(data, 4, log=False), batch_size=2)


LOADERS = {
    "neighbor": lambda data, seeds: ours.NeighborLoader(data, [3], seeds, batch_size=9),
    "shadow": lambda data, seeds: ours.ShaDowKHopSampler(data, 1, 3, seeds, batch_size=9),
    "hgt": hgt,
    "link": lambda data, _: ours.LinkNeighborLoader(data, [3], batch_size=30, shuffle=True),
    "saint": lambda data, _: ours.GraphSAINTRandomWalkSampler(data, 9, 2, num_steps=3),
    "cluster": clusters,
}


def pandas_column(values):
    return pytest.importorskip("pandas").Series(values.numpy())


FORMS = {
    "NumPy features": ("x", torch.Tensor.numpy),
    "NumPy edge features": ("edge_attr", torch.Tensor.numpy),
    "list": ("tag", torch.Tensor.tolist),
    "pandas": ("tag", pandas_column),
    "int32 edges": ("edge_index", torch.Tensor.int),
    "uint8 edges": ("edge_index", torch.Tensor.byte),
    "uint32 edges": ("edge_index", lambda ids: ids.to(torch.uint32)),
    "uint64 edges": ("edge_index", lambda ids: ids.to(torch.uint64)),
    "edges with gaps": ("edge_index", lambda ids: ids.t().contiguous().t()),
    "EdgeIndex": ("edge_index", EdgeIndex),
}


def stores(batch):
    return (batch["v"], batch["to"]) if isinstance(batch, HeteroData) else (batch, batch)


def assert_true_to_the_graph(loader):
    real, count = numbered_graph().edge_index, 0
    for nodes, edges in map(stores, loader):
        ids = nodes.x[:, 0].long().cpu()
        assert torch.as_tensor(nodes.tag).tolist() == ids.tolist()
        assert torch.equal(ids[edges.edge_index.long().cpu()], real[:, edges.edge_attr.cpu()])
        count += len(edges.edge_attr)
    assert count > 0


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kind", LOADERS)
def test_every_form_of_a_graph(device, kind, form):
    data, (name, convert) = numbered_graph(), FORMS[form]
    data[name] = given = convert(data[name])
    loader = LOADERS[kind](data, None)
    assert_true_to_the_graph(loader)
    assert_true_to_the_graph(PrefetchLoader(loader, device))
    assert data[name] is given


@pytest.mark.parametrize("kind", LOADERS)
def test_a_batch_as_the_graph(kind):
    assert_true_to_the_graph(LOADERS[kind](Batch.from_data_list([numbered_graph()]), None))


MASK = np.isin(np.arange(NODES), [5, 6, 7])
SEEDS = {
    "list": [5, 6, 7],
    "NumPy ids": np.array([5, 6, 7], np.uint32),
    "whole floats": torch.tensor([5.0, 6.0, 7.0]),
    "column": torch.tensor([[5], [6], [7]]),
    "NumPy mask": MASK,
    "list mask": MASK.tolist(),
    "uint8 mask": torch.from_numpy(MASK).byte(),
    "int64 mask": torch.from_numpy(MASK).long(),
}


@pytest.mark.parametrize("form", SEEDS)
@pytest.mark.parametrize("kind", ["neighbor", "shadow", "hgt"])
def test_every_form_of_seeds(kind, form):
    loader = LOADERS[kind](numbered_graph(), SEEDS[form])
    for each in (loader, PrefetchLoader(loader, "cpu")):
        ((nodes, _),) = map(stores, each)
        roots = nodes.root_n_id if kind == "shadow" else slice(nodes.batch_size)
        assert nodes.tag[roots].tolist() == [5, 6, 7]


@pytest.mark.parametrize(
    ("name", "spoil", "error", "message"),
    [
        ("y", lambda y: y[:25], ValueError, "'y'.* has 25 rows"),
        ("edge_attr", lambda values: values[1:], ValueError, "'edge_attr'.* has 299 rows"),
        ("edge_index", lambda ids: ids + 1, IndexError, "node 40"),
        ("edge_index", lambda ids: ids.t(), ValueError, "Transpose"),
    ],
)
@pytest.mark.parametrize("kind", LOADERS)
def test_every_fault_is_an_error_in_the_constructor(kind, name, spoil, error, message):
    data = numbered_graph()
    data[name] = spoil(data[name])
    with pytest.raises(error, match=message):
        LOADERS[kind](data, None)


def test_graphsaint_has_its_norms_where_the_graph_is(gpu):
    loader = ours.GraphSAINTNodeSampler(numbered_graph().to(gpu), 9, 2, 1, log=False)
    batch = next(iter(loader))
    assert batch.node_norm.device == batch.edge_norm.device == batch.x.device == gpu


@pytest.mark.parametrize("kind", [kind for kind in LOADERS if kind != "cluster"])
def test_a_scipy_matrix_as_a_feature(kind):
    data = numbered_graph()
    data.words = scipy.sparse.eye(NODES).tocoo()
    nodes, _ = stores(next(iter(LOADERS[kind](data, None))))
    assert nodes.words.toarray().argmax(axis=1).tolist() == nodes.tag.tolist()


def test_one_huge_time_stands_for_always_and_a_list_of_ids_is_no_feature():
    data = graph(time=torch.arange(200.0), train_nodes=torch.arange(199))
    data.time[:5] = torch.finfo().min
    loader = ours.NeighborLoader(data, [-1], input_time=torch.full((200,), 1e9), time_attr="time")
    assert sum(batch.num_edges for batch in loader) == 1500


def test_what_is_clearly_not_per_node_is_passed_on():
    data = graph(train_mask=torch.tensor([1, 5]), label=torch.tensor([1]), labels=["cat", "dog"])
    batch = next(iter(ours.NeighborLoader(data, [2], data.train_mask)))
    assert (batch.label.tolist(), batch.labels) == ([1], ["cat", "dog"])
