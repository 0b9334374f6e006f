"""`ClusterData` with pymetis, in PyG's own `ClusterLoader`."""

import inspect
import sys

import pytest
import torch
from support import graph, hetero_graph, same, seeded
from torch_geometric import loader as pyg
from torch_geometric.data import Data
from torch_geometric.loader import ClusterLoader

from pyg_prefetch import ClusterData, PrefetchLoader


@pytest.fixture
def pymetis():
    return pytest.importorskip("pymetis")


def islands():
    """Four groups with no edge between them. The edges are directed, with loops and repeats."""
    data = graph()
    data.edge_index[0] += data.edge_index[1] % 4 - data.edge_index[0] % 4
    data.edge_index[:, :3] = torch.tensor([[0, 4, 4], [0, 8, 8]])
    data.node, data.edge = torch.arange(200), torch.arange(1500)
    return data


@pytest.mark.parametrize("recursive", [False, True])
@pytest.mark.parametrize("sparse_format", ["csr", "csc"])
def test_parts_are_the_islands_with_all_their_edges(pymetis, recursive, sparse_format):
    data = islands()
    parts = ClusterData(data, 4, recursive, log=False, sparse_format=sparse_format)
    batches = list(ClusterLoader(parts))
    assert sorted((batch.node % 4).unique().tolist() for batch in batches) == [[0], [1], [2], [3]]
    assert sum(batch.num_edges for batch in batches) == 1500
    for batch in batches:
        assert torch.equal(batch.node[batch.edge_index], data.edge_index[:, batch.edge])


def test_wrapped_loader_gives_the_same_batches(pymetis, device):
    loader = ClusterLoader(ClusterData(graph(), 8, log=False), batch_size=2, shuffle=True)
    assert same(seeded(PrefetchLoader(loader, device), device), seeded(loader))


@pytest.mark.parametrize("edges", [[[], []], [[0, 1], [0, 1]], [[0], [1]]])
@pytest.mark.parametrize("count", [1, 3])
def test_graph_with_hardly_any_edges(pymetis, edges, count):
    data = Data(x=torch.arange(12), edge_index=torch.tensor(edges, dtype=torch.long))
    parts = ClusterData(data, count, log=False)
    assert len(parts) == count
    assert sorted(torch.cat([parts[i].x for i in range(count)]).tolist()) == list(range(12))


@pytest.mark.parametrize("count", [100, 199, 200])
def test_no_part_is_empty(pymetis, count):
    data = graph(node=torch.arange(200))
    batches = list(ClusterLoader(ClusterData(data, count, log=False)))
    assert min(batch.num_nodes for batch in batches) > 0
    assert sorted(torch.cat([batch.node for batch in batches]).tolist()) == list(range(200))


def test_signature_is_pygs():
    assert inspect.signature(ClusterData.__init__) == inspect.signature(pyg.ClusterData.__init__)


def test_graph_of_the_wrong_form_is_named():
    with pytest.raises(TypeError, match="ClusterData needs a Data, not a HeteroData"):
        ClusterData(hetero_graph(), 2)
    with pytest.raises(ValueError, match="needs a graph that has an edge_index"):
        ClusterData(Data(num_nodes=5), 2)
    with pytest.raises(ValueError, match="Transpose it"):
        ClusterData(Data(edge_index=graph().edge_index.t(), num_nodes=200), 2)


def test_bad_arguments_never_reach_metis(pymetis):
    with pytest.raises(ValueError, match="num_parts must be at least 1"):
        ClusterData(graph(), 0, log=False)
    with pytest.raises(ValueError, match="num_parts is 201, but the graph has only 200 nodes"):
        ClusterData(graph(), 201, log=False)
    with pytest.raises(IndexError, match="edge_index has node 200"):
        ClusterData(graph().update({"edge_index": torch.tensor([[0], [200]])}), 2, log=False)


def test_saved_partition_needs_no_pymetis(pymetis, tmp_path, monkeypatch):
    first = ClusterData(graph(), 4, save_dir=str(tmp_path), log=False)
    monkeypatch.setitem(sys.modules, "pymetis", None)
    second = ClusterData(graph(), 4, save_dir=str(tmp_path), log=False)
    assert same(seeded(ClusterLoader(second)), seeded(ClusterLoader(first)))


def test_without_pymetis_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "pymetis", None)
    with pytest.raises(ImportError, match="pip install pymetis"):
        ClusterData(graph(), 4, log=False)
