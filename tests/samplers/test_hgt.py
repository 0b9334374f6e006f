"""HGT's rounds and edges, by their definition and against torch-sparse."""

import pytest
import torch
from support import WRITES, hetero_graph, needs_torch_sparse, read, same, seeded
from torch_geometric import loader as pyg
from torch_geometric.data import HeteroData

from pyg_prefetch import HGTLoader, PrefetchLoader

each_class = pytest.mark.parametrize(
    "loader_class",
    [HGTLoader, pytest.param(pyg.HGTLoader, marks=needs_torch_sparse)],
    ids=["ours", "PyG's"],
)


def authors_and_papers(edges, authors, papers):
    data = HeteroData()
    data["author"].num_nodes, data["paper"].num_nodes = authors, papers
    data[WRITES].edge_index = torch.tensor(edges).t().contiguous()
    return data


def sampled_edges(batch, edge_type):
    source_type, _, target_type = edge_type
    sources, targets = batch[edge_type].edge_index
    return torch.stack([batch[source_type].n_id[sources], batch[target_type].n_id[targets]])


@pytest.mark.parametrize("wrap", [lambda loader: loader, PrefetchLoader], ids=["bare", "wrapped"])
@pytest.mark.parametrize("authors", [70, 300_000], ids=["labels by id", "labels by hash"])
def test_batch_has_its_quotas_and_the_edges_between_them(wrap, authors):
    data = hetero_graph()
    data["author"].x = torch.rand(authors, 1)
    quotas = {"paper": [6, 3], "author": [0, 4], "venue": [9, 9]}
    for batch in wrap(HGTLoader(data, quotas, ("paper", torch.arange(40, 100)), batch_size=20)):
        batch = batch.cpu()
        assert torch.equal(batch["paper"].n_id[:20], batch["paper"].input_id + 40)
        assert batch["paper"].batch_size == 20
        assert "num_sampled_nodes" not in batch["paper"]
        for node_type, count in {"paper": 29, "author": 4, "venue": 5}.items():
            assert len(batch[node_type].n_id.unique()) == batch[node_type].num_nodes == count
        assert torch.equal(batch["author"].x, data["author"].x[batch["author"].n_id])
        for edge_type in data.edge_types:
            (sources, targets), ids = data[edge_type].edge_index, batch[edge_type].e_id
            is_inside = torch.isin(sources, batch[edge_type[0]].n_id)
            is_inside &= torch.isin(targets, batch[edge_type[2]].n_id)
            assert torch.equal(ids.sort().values, is_inside.nonzero().flatten())
            assert torch.equal(sampled_edges(batch, edge_type), data[edge_type].edge_index[:, ids])


def test_node_with_many_edges_gets_fifty_uniform_ones_with_their_own_ids():
    # Paper 0 has 200 authors. Each has another paper, which makes sure that it is sampled.
    edges = [(author, paper) for author in range(200) for paper in (1 + author // 50, 0)]
    data, counts = authors_and_papers(edges, 200, 5), torch.zeros(200)
    loader = HGTLoader(data, [200], "paper", batch_size=5)
    for _ in range(200):
        batch = loader(range(5))
        pairs = sampled_edges(batch, WRITES)
        assert torch.equal(pairs, data[WRITES].edge_index[:, batch[WRITES].e_id])
        authors = pairs[0, pairs[1] == 0]
        assert len(authors) == len(authors.unique()) == 50
        counts[authors] += 1
    assert 20 < counts.min() < counts.max() < 80


def author_shares(loader, seeds, draws=1500):
    authors = torch.cat([loader(seeds)["author"].n_id for _ in range(draws)])
    return (torch.bincount(authors, minlength=loader.data["author"].num_nodes) / draws).tolist()


@each_class
@pytest.mark.parametrize("quotas", [[1], [2], [1, 1]])
def test_nodes_are_drawn_by_their_squared_budgets(loader_class, quotas):
    edges = [(0, 0), (1, 1), (2, 1), (2, 2), (3, 2), (3, 2), (4, 2)]
    weights = torch.tensor([1, 1 / 2, 1 / 2 + 1 / 4, 2 / 4, 1 / 4]) ** 2
    expected = first = weights / weights.sum()
    if sum(quotas) == 2:
        after = first / (1 - first)  # times a node's weight, that one is first and it is second
        expected = first + first * (after.sum() - after)
    loader = loader_class(authors_and_papers(edges, 5, 3), quotas, "paper")
    assert author_shares(loader, [0, 1, 2]) == pytest.approx(expected.tolist(), abs=0.05)


@each_class
def test_only_fifty_edges_share_a_nodes_budget(loader_class):
    # Author 0 gets 1/7 from paper 0, as do six others. Fifty of the rest get 1/50 from paper 1.
    edges = [(author, int(author >= 7)) for author in range(207)]
    loader = loader_class(authors_and_papers(edges, 207, 2), [1], "paper")
    assert sum(author_shares(loader, [0, 1])[7:]) == pytest.approx(7 / 57, abs=0.035)


def by_ids(batch):
    """What a batch holds, whatever the order of its nodes and edges."""
    found = {}
    for key, store in batch.node_items():
        order = store.n_id.argsort()
        found[key] = {name: store[name][order] for name in ("n_id", "x", "y") if name in store}
    for key, store in batch.edge_items():
        order = store.e_id.argsort()
        found[key] = [store.e_id[order], sampled_edges(batch, key)[:, order]]
        found[key] += [store.edge_attr[order]] if "edge_attr" in store else []
    names = [sorted(store.keys()) for store in batch.stores]
    return [found, names, batch["paper"].input_id, batch["paper"].batch_size]


@needs_torch_sparse
@pytest.mark.parametrize("rounds", [1, 3])
def test_batches_equal_pygs_where_nothing_is_drawn(rounds):
    arguments = hetero_graph(), [1000] * rounds, ("paper", torch.arange(9))
    expected = read(map(by_ids, pyg.HGTLoader(*arguments, batch_size=2)))
    ours = HGTLoader(*arguments, batch_size=2)
    assert same(read(map(by_ids, ours)), expected)
    assert same(read(map(by_ids, PrefetchLoader(ours, "cpu"))), expected)


def test_wrapper_is_callable_like_the_loader(device):
    loader = HGTLoader(hetero_graph(), [5, 5], "paper")
    torch.manual_seed(0)
    expected = read([loader([7, 7, 3])])
    torch.manual_seed(0)
    assert same(read([PrefetchLoader(loader, device)([7, 7, 3])], device), expected)


def test_hook_and_transform_run(device):
    def hook(output):
        output.metadata = output.metadata[0] + 1000, None
        return output

    def transform(batch):
        batch["paper"].input_id -= 1000
        return batch

    arguments = hetero_graph(), [5, 5], "paper"
    plain = HGTLoader(*arguments, batch_size=50)
    changed = HGTLoader(*arguments, False, transform, hook, batch_size=50)
    assert same(seeded(changed), seeded(plain))
    assert same(seeded(PrefetchLoader(changed, device)), seeded(PrefetchLoader(plain, device)))


def test_seed_out_of_range_is_an_error():
    loader = HGTLoader(hetero_graph(), [5], ("paper", torch.tensor([120])))
    for use in (iter, lambda loader: loader([0]), lambda loader: iter(PrefetchLoader(loader))):
        with pytest.raises(IndexError, match="A seed is node 120"):
            use(loader)
