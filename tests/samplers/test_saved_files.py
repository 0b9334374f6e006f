"""A file in `save_dir` serves only the graph and the settings that it was made for."""

import pytest
import torch
from support import graph
from torch_geometric.loader import ClusterLoader

from pyg_prefetch import ClusterData, GraphSAINTNodeSampler


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def norms(data, batch_size, folder, seed):
    torch.manual_seed(seed)
    return GraphSAINTNodeSampler(data, batch_size, 5, 3, folder, log=False).node_norm


@pytest.mark.parametrize(("data", "batch_size"), [(graph(), 90), (graph(seed=1), 10)])
def test_norms_are_reused_only_for_the_same_graph_and_settings(tmp_path, data, batch_size):
    first = norms(graph(), 10, tmp_path, seed=0)
    before = files_in(tmp_path)
    assert torch.equal(norms(data, batch_size, tmp_path, seed=1), norms(data, batch_size, None, 1))
    assert torch.equal(norms(graph(), 10, tmp_path, seed=2), first)
    assert before.items() < files_in(tmp_path).items()


def edges_of_parts(data, folder):
    pytest.importorskip("pymetis")
    data.id = torch.arange(data.num_nodes)
    (batch,) = ClusterLoader(ClusterData(data, 4, save_dir=folder, log=False), batch_size=4)
    assert batch.num_nodes == data.num_nodes
    return set(map(tuple, batch.id[batch.edge_index].t().tolist()))


@pytest.mark.parametrize(
    "later", [graph(300, seed=1), graph(seed=1), graph().edge_subgraph(torch.arange(1000))]
)
def test_a_partition_never_brings_another_graphs_edges(tmp_path, later):
    edges_of_parts(graph(), tmp_path)
    before = files_in(tmp_path)
    assert edges_of_parts(later, tmp_path) == edges_of_parts(later, None)
    assert before.items() < files_in(tmp_path).items()


def test_a_partition_of_the_same_graph_is_reused(tmp_path, monkeypatch):
    expected = edges_of_parts(graph(), tmp_path)
    monkeypatch.delattr("pymetis.part_graph")
    assert edges_of_parts(graph(), tmp_path) == expected


def test_norms_that_cannot_be_read_are_computed_afresh(tmp_path):
    expected = norms(graph(), 10, tmp_path, seed=0)
    next(tmp_path.iterdir()).write_bytes(b"")
    with pytest.warns(UserWarning, match="cannot be read"):
        assert torch.equal(norms(graph(), 10, tmp_path, seed=0), expected)
