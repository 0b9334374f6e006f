"""GraphSAINT's draws, subgraphs and norms, by their definitions and against torch-sparse."""

import tracemalloc

import numpy as np
import pytest
import torch
from support import graph, needs_torch_sparse, same, seeded, snapshot, two_ranks
from torch.utils.data import DistributedSampler
from torch_geometric import loader as pyg
from torch_geometric.data import Data
from torch_geometric.utils import coalesce, to_torch_csr_tensor

import pyg_prefetch
from pyg_prefetch import (
    GraphSAINTEdgeSampler,
    GraphSAINTNodeSampler,
    GraphSAINTRandomWalkSampler,
    PrefetchLoader,
)

ARGUMENTS = {
    "GraphSAINTNodeSampler": {},
    "GraphSAINTEdgeSampler": {},
    "GraphSAINTRandomWalkSampler": {"walk_length": 2},
}
each_sampler = pytest.mark.parametrize("name", ARGUMENTS)


def with_ids(data):
    data.node = torch.arange(data.num_nodes)
    data.edge = torch.arange(data.num_edges)
    return data


def lopsided(nodes=12, edges=60):
    """A graph whose degrees differ widely, and in which every node has an out-edge."""
    generator = torch.Generator().manual_seed(0)
    sources, targets = (torch.rand(2, edges, generator=generator) ** 2 * nodes).long()
    sources[:nodes] = torch.arange(nodes)
    return with_ids(Data(edge_index=torch.stack([sources, nodes - 1 - targets]), num_nodes=nodes))


def node_shares(loader):
    """The share of the batches in which each node is."""
    nodes = torch.cat([batch.node for batch in loader])
    return torch.bincount(nodes, minlength=loader.data.num_nodes) / len(loader)


def assert_close_shares(found, expected, draws):
    deviation = (expected * (1 - expected) / draws).sqrt()
    assert ((found - expected).abs() <= 4.5 * deviation + 1e-6).all()


@each_sampler
@pytest.mark.parametrize("wrap", [lambda loader: loader, PrefetchLoader], ids=["bare", "wrapped"])
@pytest.mark.parametrize("nodes", [60, 20_000], ids=["labels by id", "labels by hash"])
def test_batch_is_the_induced_subgraph_in_pygs_order(name, wrap, nodes):
    data = with_ids(graph(nodes))
    data.edge_index %= 60
    draws = 100 if "Walk" in name and nodes > 60 else 25
    loader = getattr(pyg_prefetch, name)(data, draws, num_steps=20, **ARGUMENTS[name])
    sources, targets = data.edge_index
    in_order = torch.argsort(sources * nodes + targets, stable=True)
    edges = 0
    for batch in wrap(loader):
        batch = batch.cpu()
        assert batch.node.tolist() == sorted(set(batch.node.tolist()))
        is_inside = torch.isin(data.edge_index[:, in_order], batch.node).all(dim=0)
        assert torch.equal(batch.edge, in_order[is_inside])
        assert torch.equal(batch.node[batch.edge_index], data.edge_index[:, batch.edge])
        assert torch.equal(batch.x, data.x[batch.node])
        assert torch.equal(batch.edge_attr, data.edge_attr[batch.edge])
        edges += batch.num_edges
    assert edges > 0


def chances_of_one_draw(name, data):
    """The chance of each node to be in a batch of one draw."""
    nodes = torch.arange(data.num_nodes)
    sources, targets = data.edge_index
    out_degrees, in_degrees = (torch.bincount(ids, minlength=len(nodes)) for ids in data.edge_index)
    if name == "GraphSAINTNodeSampler":
        return out_degrees / len(sources)
    if name == "GraphSAINTEdgeSampler":
        weights = in_degrees[sources] + out_degrees[targets]
        touches = (sources == nodes[:, None]) | (targets == nodes[:, None])
        return (touches * weights).sum(dim=1) / weights.sum()
    chances = torch.zeros(len(nodes))
    for start, middle in data.edge_index.t().tolist():
        for end in targets[sources == middle].tolist():
            chance = 1 / (len(nodes) * out_degrees[start] * out_degrees[middle])
            chances[list({start, middle, end})] += chance
    return chances


@each_sampler
@pytest.mark.parametrize("source", ["ours", pytest.param("PyG's", marks=needs_torch_sparse)])
def test_draws_have_the_distribution_of_their_definition(name, source):
    data, draws = lopsided(), 2500
    loader = getattr(pyg_prefetch if source == "ours" else pyg, name)
    loader = loader(data, 1, num_steps=draws, **ARGUMENTS[name])
    if source == "ours":
        loader = PrefetchLoader(loader, "cpu", num_threads=0)
    assert_close_shares(node_shares(loader), chances_of_one_draw(name, data), draws)


def test_walk_stays_at_a_node_without_out_edges():
    data = with_ids(Data(edge_index=torch.tensor([[0, 2], [1, 3]]), num_nodes=5))
    loader = GraphSAINTRandomWalkSampler(data, 1, walk_length=3, num_steps=100)
    assert {tuple(batch.node.tolist()) for batch in loader} == {(0, 1), (1,), (2, 3), (3,), (4,)}
    no_edges = GraphSAINTRandomWalkSampler(graph(edges=0), 1, walk_length=3)
    assert [(batch.num_nodes, batch.num_edges) for batch in no_edges] == [(1, 0)]


def test_edge_of_no_weight_is_drawn_only_if_all_are_so():
    def drawn(*edges):
        data = with_ids(Data(edge_index=torch.tensor(edges).t(), num_nodes=5))
        return {tuple(batch.node.tolist()) for batch in GraphSAINTEdgeSampler(data, 1, 50)}

    assert drawn((0, 1), (2, 3)) == {(0, 1), (2, 3)}
    assert drawn((0, 1), (2, 3), (3, 4)) == {(2, 3), (3, 4)}


def test_memory_of_an_edge_batch_follows_the_batch():
    loader = GraphSAINTEdgeSampler(graph(100_000, 300_000, width=1), 100, num_steps=3)
    next(iter(loader))
    tracemalloc.start()  # it sees NumPy's arrays
    try:
        assert all(batch.num_nodes > 150 for batch in loader)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 100_000  # less than a byte for each node or edge


def unusual_graph():
    data = graph(name="cora", year=torch.tensor([2020]), words=list(range(200)), num_nodes=200)
    data.edge_index, data.edge_attr = coalesce(data.edge_index, data.edge_attr)
    data.array, data.first_index = np.arange(200), torch.arange(400).view(200, 2)
    return data


def with_given_draws(base, draws):
    """A subclass that takes its nodes from `draws`, so that nothing is left to chance."""
    remaining = iter(draws)
    return type("Given", (base,), {"_sample_nodes": lambda self, batch_size: next(remaining)})


@needs_torch_sparse
@pytest.mark.parametrize("coverage", [0, 1])
def test_batches_and_norms_equal_pygs_for_the_same_nodes(coverage):
    data, draws = unusual_graph(), torch.randint(200, (20, 50))
    del data.words, data.array  # which PyG passes on whole
    ours, theirs = (
        with_given_draws(module.GraphSAINTNodeSampler, draws)(data, 50, 3, coverage, log=False)
        for module in (pyg_prefetch, pyg)
    )
    assert same(seeded(ours), seeded(theirs))


def test_norms_follow_their_definition():
    data = Data(edge_index=torch.tensor([[1, 0, 0, 3], [0, 1, 2, 2]]), num_nodes=5)
    draws = map(torch.tensor, [[0, 1], [0, 1, 1], [0], [2], [0, 1, 2]])
    loader = with_given_draws(GraphSAINTNodeSampler, draws)(data, 1, 2, 1, log=False)
    assert loader.node_norm.tolist() == pytest.approx([4 / 15, 4 / 10, 4 / 5, 8, 8])
    assert loader.edge_norm.tolist() == pytest.approx([1, 1.5, 10_000, 0.1])
    batch = next(iter(loader))
    assert torch.equal(batch.node_norm, loader.node_norm[:3])
    assert torch.equal(batch.edge_norm, loader.edge_norm[[1, 2, 0]])


def test_wrapped_batches_have_the_norms(device):
    loader = GraphSAINTEdgeSampler(with_ids(graph()), 30, 3, sample_coverage=5, log=False)
    for batch in PrefetchLoader(loader, device):
        assert torch.equal(batch.node_norm.cpu(), loader.node_norm[batch.node.cpu()])
        assert torch.equal(batch.edge_norm.cpu(), loader.edge_norm[batch.edge.cpu()])


def test_save_dir_keeps_the_norms_of_each_graph_and_setting(tmp_path, capsys):
    def norms(data=None, batch_size=20, **more):
        options = {"walk_length": 2, "sample_coverage": 3, "save_dir": tmp_path / "new", **more}
        loader = GraphSAINTRandomWalkSampler(data or graph(), batch_size, **options)
        return [loader.node_norm, loader.edge_norm], "norms" in capsys.readouterr().err

    (first, was_computed), (second, was_computed_again) = norms(), norms()
    assert (was_computed, was_computed_again, same(first, second)) == (True, False, True)
    for change in (
        {"data": graph(90)},
        {"data": graph(seed=1)},
        {"batch_size": 40},
        {"walk_length": 1},
    ):
        assert [norms(**change)[1], norms(**change)[1]] == [True, False]


def test_all_that_has_a_row_per_node_is_sampled():
    data = with_ids(unusual_graph())
    data.scalar = torch.tensor(3)
    (batch,) = GraphSAINTNodeSampler(data, 20)
    assert torch.equal(batch.first_index, data.first_index[batch.node])
    assert batch.words == [data.words[node] for node in batch.node]
    assert batch.array.tolist() == data.array[batch.node.numpy()].tolist()
    for name in ("name", "year", "scalar"):
        assert same(snapshot(batch[name]), snapshot(data[name]))


def test_edge_attributes_stay_the_edges_with_as_many_edges_as_nodes():
    data = with_ids(graph(30, 30))
    (batch,) = GraphSAINTEdgeSampler(data, 5)
    assert torch.equal(batch.node[batch.edge_index], data.edge_index[:, batch.edge])
    assert torch.equal(batch.x, data.x[batch.node])


def test_graph_may_have_adj_t_in_place_of_edge_index():
    edge_index = coalesce(graph().edge_index)
    adj_t = to_torch_csr_tensor(edge_index.flip(0), torch.rand(edge_index.shape[1]), size=200)
    (batch,) = GraphSAINTNodeSampler(Data(adj_t=adj_t, node=torch.arange(200), num_nodes=200), 60)
    assert "edge_index" not in batch
    assert torch.equal(batch.adj_t.to_dense(), adj_t.to_dense()[batch.node][:, batch.node])


def test_nodes_of_a_subclass_are_checked():
    loader = with_given_draws(GraphSAINTNodeSampler, [torch.tensor([200])])(graph(), 1)
    with pytest.raises(IndexError, match="_sample_nodes gave node 200"):
        next(iter(loader))


def test_index_sampler_shares_the_steps_out():
    sampler = DistributedSampler(range(6), num_replicas=2, rank=1)
    loader = GraphSAINTNodeSampler(graph(), 10, num_steps=6, sampler=sampler)
    assert len(loader) == len(list(loader)) == len(list(PrefetchLoader(loader))) == 3


@pytest.mark.filterwarnings("ignore:.*does not have many workers")
def test_lightning_never_predicts_on_batches_of_one_draw():
    lightning = pytest.importorskip("lightning")

    class Counter(lightning.LightningModule):
        def predict_step(self, batch, number):
            return batch.num_nodes

    options = {"logger": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", devices=1, **options)
    loader = GraphSAINTNodeSampler(graph(), 50)
    (node_count,) = trainer.predict(Counter(), PrefetchLoader(loader, "cpu"))
    assert node_count > 20
    with pytest.raises(ValueError, match=r"give Lightning PrefetchLoader\(loader\)"):
        trainer.predict(Counter(), loader)


RANKS = """
import torch, torch.distributed as dist
from support import graph
from pyg_prefetch import GraphSAINTNodeSampler, PrefetchLoader

def on_all_ranks(value):
    values = [None, None]
    dist.all_gather_object(values, value)
    return values

torch.manual_seed(0)
early = GraphSAINTNodeSampler(graph(), 30, 3, num_workers=1)  # made before its rank is known
dist.init_process_group("gloo")
late = GraphSAINTNodeSampler(graph(), 30, 3, sample_coverage=2, save_dir="norms", log=False)
first, second = on_all_ranks(late.node_norm.tolist())
assert first == second
for loader in (early, late, PrefetchLoader(late, "cpu")):
    torch.manual_seed(0)
    first, second = on_all_ranks([tuple(batch.x[:, 0].tolist()) for batch in loader])
    assert len({*first, *second}) == 6
dist.barrier()
print("differ")
dist.destroy_process_group()
"""


@pytest.mark.one_environment
def test_ranks_seeded_alike_draw_other_subgraphs_with_or_without_workers(tmp_path):
    (tmp_path / "ranks.py").write_text(RANKS)
    assert two_ranks(tmp_path / "ranks.py", cwd=tmp_path).count("differ") == 2
