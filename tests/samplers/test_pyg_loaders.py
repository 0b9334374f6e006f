"""Each of PyG's loaders gives the same batches wrapped as bare."""

import pytest
import torch
from support import graph, hetero_graph, needs_pyg_lib, needs_torch_sparse, same, seeded
from torch_geometric import loader as pyg
from torch_geometric.data import Data, TemporalData
from torch_geometric.testing import MyFeatureStore, MyGraphStore
from torch_geometric.utils import remove_self_loops, to_undirected

from pyg_prefetch import NeighborSampler, PrefetchLoader

GRAPHS = [graph(10 + i, 30, seed=i) for i in range(8)]


def neighbors():
    data = graph()
    return pyg.NeighborLoader(data, [3], batch_size=50, neighbor_sampler=NeighborSampler(data, [3]))


def dense():
    graphs = [Data(x=torch.randn(5, 2), adj=torch.rand(5, 5)) for _ in range(8)]
    return pyg.DenseDataLoader(graphs, batch_size=2, shuffle=True)


def temporal():
    ids = torch.arange(40)
    events = TemporalData(src=ids, dst=ids.flip(0), t=ids, msg=torch.randn(40, 2))
    return pyg.TemporalDataLoader(events, batch_size=8, neg_sampling_ratio=1.0)


def cluster():
    data = graph()
    data.edge_index, data.edge_attr = to_undirected(remove_self_loops(data.edge_index)[0]), None
    return pyg.ClusterLoader(pyg.ClusterData(data, 8, log=False), batch_size=2, shuffle=True)


def stores(fanout=3):
    features, edges, data = MyFeatureStore(), MyGraphStore(), graph()
    features.put_tensor(data.x, group_name="v", attr_name="x", index=None)
    edges.put_edge_index(tuple(data.edge_index), ("v", "to", "v"), "coo", size=(200, 200))
    return pyg.NeighborLoader((features, edges), [fanout], input_nodes="v", batch_size=50)


def case(name, make, *marks):
    return pytest.param(make, id=name, marks=marks)


@pytest.mark.parametrize(
    "make",
    [
        case("data", lambda: pyg.DataLoader(GRAPHS, 2, shuffle=True, follow_batch=["x"])),
        case("workers", lambda: pyg.DataLoader(GRAPHS, 2, shuffle=True, num_workers=1)),
        case("list", lambda: pyg.DataListLoader(GRAPHS, 2)),
        case("dense", dense),
        case("temporal", temporal),
        case("random-node", lambda: pyg.RandomNodeLoader(graph(), 4, shuffle=True)),
        case("zip", lambda: pyg.ZipLoader([neighbors(), neighbors()], batch_size=50)),
        case("cached", lambda: pyg.CachedLoader(neighbors())),
        case("cluster", cluster, needs_pyg_lib),
        case("stores", stores, needs_pyg_lib),
        case(
            "saint",
            lambda: pyg.GraphSAINTRandomWalkSampler(graph(), 10, 2, num_steps=4, log=False),
            needs_torch_sparse,
        ),
        case(
            "shadow",
            lambda: pyg.ShaDowKHopSampler(graph(), 2, 3, batch_size=50),
            needs_torch_sparse,
        ),
        case(
            "hgt",
            lambda: pyg.HGTLoader(hetero_graph(), [8, 8], "paper", batch_size=30),
            needs_torch_sparse,
        ),
        case(
            "legacy",
            lambda: pyg.NeighborSampler(graph().edge_index, [3, 3], batch_size=50),
            needs_torch_sparse,
        ),
    ],
)
def test_same_batches(device, make):
    torch.manual_seed(1)
    bare = make()
    torch.manual_seed(1)
    wrapped = PrefetchLoader(make(), device, fast_sampling=False)
    assert same(seeded(wrapped, device, epochs=2), seeded(bare, torch.device("cpu"), epochs=2))
