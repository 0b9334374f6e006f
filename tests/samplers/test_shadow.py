"""ShaDow's subgraphs, by their definition and against torch-sparse."""

import pytest
import torch
from support import graph, needs_torch_sparse, read, same
from torch_geometric import loader as pyg
from torch_geometric.data import Batch, Data
from torch_geometric.transforms import ToSparseTensor
from torch_geometric.utils import coalesce, k_hop_subgraph, to_torch_csr_tensor

from pyg_prefetch import PrefetchLoader, ShaDowKHopSampler


def with_hubs(nodes=300):
    """A sparse graph with parallel edges and loops, and two nodes with very many in-edges."""
    data = graph(nodes, 2500)
    data.edge_index[1, :1000], data.edge_index[1, 1000:2000] = 0, nodes - 1
    data.edge_index[0, 2000:2100], data.edge_index[0, 2100:2200] = 0, nodes - 1
    data.edge_index[:, :3] = torch.tensor([[0, nodes - 1, nodes - 1], [0, 0, 0]])
    data.node, data.edge = torch.arange(nodes), torch.arange(2500)
    return data


@pytest.mark.parametrize("wrap", [lambda loader: loader, PrefetchLoader], ids=["bare", "wrapped"])
@pytest.mark.parametrize(
    ("depth", "fanout", "replace"), [(0, 3, False), (2, 0, False), (2, 3, False), (3, 2, True)]
)
def test_each_seed_gets_an_induced_subgraph(wrap, depth, fanout, replace):
    data, seeds = with_hubs(), torch.tensor([0, 7, 7, 299, *range(20, 60)])
    sources, targets = data.edge_index
    in_order = torch.argsort(sources * 300 + targets, stable=True)
    (batch,) = wrap(ShaDowKHopSampler(data, depth, fanout, seeds, replace, batch_size=50))
    batch = batch.cpu()
    assert isinstance(batch, Batch)
    assert batch.num_graphs == len(seeds)
    assert torch.equal(batch.node[batch.root_n_id], seeds)
    assert torch.equal(batch.batch[batch.root_n_id], torch.arange(len(seeds)))
    assert torch.equal(batch.ptr.diff(), torch.bincount(batch.batch))
    assert torch.equal(batch.y, data.y[seeds])
    assert torch.equal(batch.x, data.x[batch.node])
    assert torch.equal(batch.node[batch.edge_index], data.edge_index[:, batch.edge])
    assert torch.equal(*batch.batch[batch.edge_index])
    for number, seed in enumerate(seeds.tolist()):
        nodes = batch.node[batch.batch == number]
        assert nodes.tolist() == sorted(set(nodes.tolist()))
        assert len(nodes) <= sum(fanout**hop for hop in range(depth + 1))
        assert torch.isin(nodes, k_hop_subgraph(seed, depth, data.edge_index)[0]).all()
        is_inside = torch.isin(data.edge_index[:, in_order], nodes).all(dim=0)
        edges = batch.edge[batch.batch[batch.edge_index[0]] == number]
        assert torch.equal(edges, in_order[is_inside])


@pytest.mark.parametrize("replace", [False, True])
def test_fanout_above_every_degree_takes_all_the_hops(replace):
    data = with_hubs()
    data.edge_index[0, 5] = data.edge_index[0, 6] + (1 << 14)  # they share their low bits
    data.num_nodes = 20_000
    data.x, data.y, data.node = None, None, torch.arange(20_000)
    for batch in ShaDowKHopSampler(data, 2, 2000, torch.arange(10), replace):
        seed = int(batch.node[batch.root_n_id])
        nodes, _, _, is_inside = k_hop_subgraph(seed, 2, data.edge_index, num_nodes=20_000)
        assert torch.equal(batch.node, nodes)
        assert torch.equal(batch.edge.sort().values, data.edge[is_inside])


def node_shares(loader_class, edges, depth, fanout, replace=False, draws=4000):
    """The share of node 0's subgraphs in which each node is."""
    edge_index = torch.tensor(edges).t()
    count = int(edge_index.max()) + 1
    data = Data(edge_index=edge_index, node=torch.arange(count), num_nodes=count)
    seeds = torch.zeros(draws, dtype=torch.long)
    (batch,) = loader_class(data, depth, fanout, seeds, replace, batch_size=draws)
    return (torch.bincount(batch.node, minlength=count) / draws).tolist()


@pytest.mark.parametrize(("replace", "chance"), [(False, 3 / 5), (True, 1 - (4 / 5) ** 3)])
def test_neighbours_are_drawn_uniformly(replace, chance):
    star = [(source, 0) for source in range(1, 6)]
    shares = node_shares(ShaDowKHopSampler, star, 1, 3, replace)
    assert shares == pytest.approx([1] + [chance] * 5, abs=0.035)


@pytest.mark.parametrize(
    "loader_class",
    [ShaDowKHopSampler, pytest.param(pyg.ShaDowKHopSampler, marks=needs_torch_sparse)],
    ids=["ours", "PyG's"],
)
def test_node_that_is_reached_twice_is_expanded_twice(loader_class):
    edges = [(1, 0), (2, 0), (3, 1), (3, 2), *((source, 3) for source in range(4, 10))]
    shares = node_shares(loader_class, edges, 3, 2, replace=True)
    assert shares == pytest.approx([1] * 4 + [1 - (5 / 6) ** 4] * 6, abs=0.035)


@needs_torch_sparse
@pytest.mark.parametrize("form", ["edge_index", "adj_t"])
def test_batches_equal_pygs_where_nothing_is_drawn(form):
    data = graph(200, 500, name="cora", year=torch.tensor([2020]))
    data.edge_index, data.edge_attr = coalesce(data.edge_index, data.edge_attr)
    data.batch, data.num_nodes = torch.zeros(200), 200
    if form == "adj_t":
        data.edge_weight, data.edge_attr = torch.rand(data.num_edges), None
        data = ToSparseTensor()(data)
    arguments = data, 2, 100, torch.arange(200) % 3 == 0

    def comparable(loader):
        for batch in loader:
            if form == "adj_t":
                batch.adj_t = batch.adj_t.coo()
            yield batch

    expected = read(comparable(pyg.ShaDowKHopSampler(*arguments, batch_size=16)))
    ours = ShaDowKHopSampler(*arguments, batch_size=16)
    assert same(read(comparable(ours)), expected)
    assert same(read(comparable(PrefetchLoader(ours, "cpu"))), expected)


def test_graph_may_have_a_torch_matrix():
    edge_index = coalesce(graph().edge_index)
    adj_t = to_torch_csr_tensor(edge_index.flip(0), torch.rand(edge_index.shape[1]), size=200)
    data = Data(adj_t=adj_t, node=torch.arange(200), num_nodes=200)
    batch = next(iter(ShaDowKHopSampler(data, 2, 3, batch_size=4)))
    is_within = batch.batch[:, None] == batch.batch
    expected = adj_t.to_dense()[batch.node][:, batch.node] * is_within
    assert "edge_index" not in batch
    assert torch.equal(batch.adj_t.to_dense(), expected)


def test_settings_may_change_between_epochs():
    wrapped = PrefetchLoader(ShaDowKHopSampler(graph(), 2, 3, batch_size=200), "cpu")
    assert next(iter(wrapped)).num_nodes > 1000
    wrapped.loader.depth = 0
    assert next(iter(wrapped)).num_nodes == next(iter(wrapped.loader)).num_nodes == 200
