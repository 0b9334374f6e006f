"""`SizeBatchSampler`: batches, sizes, padding and resuming. See tests/ranks for two ranks."""

import pickle
from itertools import islice

import numpy as np
import pytest
import torch
import torch_geometric.transforms as T
from hypothesis import given
from hypothesis import strategies as st
from small_graphs import Graphs, OwnDataset, everything, make_graph, with_noise
from support import repeatable, same
from torch.utils.data import ConcatDataset, Subset
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader

from pyg_prefetch import PrefetchLoader, SizeBatchSampler


def varied(count=40, form="plain", extras=("y",)):
    nodes = np.random.default_rng(0).integers(2, 12, count).tolist()
    graphs = [make_graph(form, extras, n, 2 * n + i % 3) for i, n in enumerate(nodes)]
    for number, graph in enumerate(graphs):
        graph.number = torch.tensor([number])
    return graphs


def of_sizes(sizes):
    return [Data(x=torch.ones(n, 1), edge_index=torch.zeros(2, e).long()) for n, e in sizes]


def loader_of(dataset, max_nodes=60, max_edges=None, seed=0, **options):
    sampler = SizeBatchSampler(dataset, max_nodes, max_edges, shuffle=True, seed=seed)
    return DataLoader(dataset, batch_sampler=sampler, **options)


def numbers(batches):
    return [batch.number.tolist() for batch in batches]


@repeatable(60)
@given(
    sizes=st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9)), min_size=1, max_size=24),
    budget=st.tuples(st.integers(9, 40), st.none() | st.integers(9, 40)),
    ranks=st.integers(1, 3),
    shuffle=st.booleans(),
)
def test_every_graph_comes_once_within_the_budget(sizes, budget, ranks, shuffle):
    sizes += [(1, 1)] * (ranks - len(sizes) % ranks)
    dataset, options = Graphs(of_sizes(sizes)), {"shuffle": shuffle, "num_replicas": ranks}
    samplers = [SizeBatchSampler(dataset, *budget, **options, rank=r) for r in range(ranks)]
    length = len(samplers[0])
    for _ in range(3):
        epochs = list(map(list, samplers))
        assert {*map(len, epochs), *map(len, samplers)} == {length}
        batches = [batch for step in zip(*epochs, strict=True) for batch in step]
        indices = [index for batch in batches for index in batch]
        assert (sorted(indices) if shuffle else indices) == list(range(len(sizes)))
        for batch in batches:
            nodes, edges = np.array(sizes)[batch].sum(axis=0)
            assert (len(batch) > 0, nodes <= budget[0], edges <= (budget[1] or edges)) == (1, 1, 1)


@pytest.mark.parametrize("shuffle", [False, True])
def test_batches_are_few_and_even(shuffle):
    graphs = varied(100)
    total = sum(graph.num_nodes for graph in graphs)
    sampler = SizeBatchSampler(graphs, int(total / 3.1), shuffle=shuffle)
    for _ in range(20):
        nodes = [sum(graphs[index].num_nodes for index in batch) for batch in sampler]
        assert nodes == pytest.approx([total / 4] * 4, abs=11)


def test_graphs_are_reordered_if_only_that_serves_all_ranks():
    graphs = of_sizes([(2, 0), (9, 0), (3, 0)])
    epochs = [list(SizeBatchSampler(graphs, 9, num_replicas=2, rank=rank)) for rank in range(2)]
    assert epochs == [[[0, 2]], [[1]]]


def test_epochs_follow_seed_and_number_alone():
    graphs = varied()
    counting, told, other = (loader_of(graphs, seed=seed).batch_sampler for seed in (0, 0, 1))
    state = torch.get_rng_state()
    epochs = [list(counting) for _ in range(60)]
    for number in (2, 2, 0):
        told.set_epoch(number)
        iter(told)
        assert list(told) == epochs[number]
    assert next(iter(told)) == epochs[1][0]
    assert list(pickle.loads(pickle.dumps(told))) == epochs[2] != list(other)
    assert torch.equal(torch.get_rng_state(), state)
    met = {index for epoch in epochs for batch in epoch if 0 in batch for index in batch}
    assert len(met) == len(graphs)


class Doubled(Data):
    @property
    def num_nodes(self):
        return 2 * len(self.x)


def sparse(graph):
    return Data(x=graph.x, adj=torch.eye(len(graph.x)).to_sparse())


STORED = {
    "plain": lambda: Graphs(varied()),
    "stated counts": lambda: Graphs(varied(extras=("num_nodes",))),
    "no edges": lambda: Graphs([Data(pos=graph.x) for graph in varied()]),
    "own __inc__": lambda: Graphs(varied(form="pairs")),
    "hetero": lambda: Graphs(varied(form="hetero")),
    "subsets": lambda: Subset(Graphs(varied()).shuffle()[5:], [-1, *range(0, 30, 2)]),
    "shards": lambda: ConcatDataset([Graphs(varied())[::-2], Subset(Graphs(varied()), [7, 3])]),
}
READ = {
    "list": varied,
    "hetero list": lambda: varied(form="hetero"),
    "transform": lambda: Graphs(varied(), T.VirtualNode()),
    "random values": lambda: Graphs(varied(), with_noise),
    "mixed shards": lambda: ConcatDataset([Graphs(varied()), Graphs(varied(), T.AddSelfLoops())]),
    "own counts": lambda: Graphs([Doubled(x=graph.x) for graph in varied()]),
    "sparse": lambda: Graphs(list(map(sparse, varied()))),
    "one graph": lambda: Graphs(varied(1)),
}


@pytest.mark.parametrize("name", STORED | READ)
def test_sizes_are_those_of_the_items(name, capsys):
    dataset = (STORED | READ)[name]()
    state = torch.get_rng_state()
    batches = list(SizeBatchSampler(dataset, 50, 90))
    assert ("Measuring" in capsys.readouterr().err) == (name in READ)
    assert torch.equal(torch.get_rng_state(), state)
    sizes = [(dataset[i].num_nodes, dataset[i].num_edges) for i in range(len(dataset))]
    assert batches == list(SizeBatchSampler(of_sizes(sizes), 50, 90))


def test_later_epochs_read_nothing():
    dataset = OwnDataset(varied(100))
    sampler = SizeBatchSampler(dataset, 60, shuffle=True)
    assert list(sampler) != list(sampler)
    assert 100 <= len(dataset.reads) < 120


def test_all_graphs_of_an_item_count():
    items = [(graph, {"other": graph}, 1.0) for graph in of_sizes([(3, 0)] * 4)]
    assert list(SizeBatchSampler(items, 12)) == [[0, 1], [2, 3]]


def drop_edges(graph):
    return Data(x=graph.x, edge_index=graph.edge_index[:, torch.rand(graph.num_edges) < 0.5])


THREE = of_sizes([(5, 1), (8, 2), (5, 7)])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"max_nodes": 7}, ValueError, "Graph 1 has 8 nodes, but max_nodes is 7"),
        ({"max_edges": 6}, ValueError, "Graph 2 has 7 edges, but max_edges is 6"),
        ({"num_replicas": 2, "rank": 0}, ValueError, "equally many batches"),
        ({"max_nodes": 99, "num_replicas": 4, "rank": 0}, ValueError, "only 3 graphs"),
        ({"num_replicas": 3}, ValueError, "needs a rank"),
        ({"rank": 1}, ValueError, "less than num_replicas=1"),
        ({"max_nodes": 9.5}, TypeError, "max_nodes must be an integer"),
        ({"max_edges": 0}, ValueError, "max_edges must be at least 1"),
        ({"dataset": []}, ValueError, "is empty"),
        ({"dataset": iter(THREE)}, TypeError, "indices and a length"),
        ({"dataset": THREE[0]}, TypeError, "got Data"),
        ({"dataset": [torch.ones(1)]}, TypeError, "holds no graph"),
        ({"dataset": Graphs(varied(), drop_edges)}, ValueError, "without its random transform"),
    ],
)
def test_refuses(arguments, error, message):
    with pytest.raises(error, match=message):
        SizeBatchSampler(**{"dataset": THREE, "max_nodes": 9, **arguments})


def test_refuses_to_give_every_rank_everything(monkeypatch):
    early, meant = SizeBatchSampler(THREE, 9), SizeBatchSampler(THREE, 9, num_replicas=1, rank=0)
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert len(list(meant)) == 3
    with pytest.raises(RuntimeError, match="made before"):
        next(iter(early))


@pytest.mark.parametrize("workers", [0, 1])
def test_wrapped_batches_are_the_bare_loaders(workers):
    dataset = OwnDataset(varied())
    bare, wrapped = (
        loader_of(dataset),
        PrefetchLoader(loader_of(dataset, num_workers=workers), "cpu"),
    )
    for _ in range(2):
        assert same(list(map(everything, wrapped)), list(map(everything, bare)))
    assert wrapped.stats.path == "collate"


@pytest.mark.parametrize("persistent", [False, True])
def test_bare_workers_skip_no_epoch(persistent):
    plain, loader = (
        loader_of(varied()),
        loader_of(varied(), num_workers=1, persistent_workers=persistent),
    )
    assert [numbers(loader), numbers(loader)] == [numbers(plain), numbers(plain)]


@pytest.mark.parametrize("form", ["plain", "hetero"])
@pytest.mark.parametrize("holder", [Graphs, list])
@pytest.mark.parametrize("max_edges", [None, 300])
def test_padding_gives_one_tight_shape(form, holder, max_edges):
    dataset = holder(varied(120, form, ("y", "edge_attr") if form == "plain" else ("y",)))
    bare = loader_of(dataset, 400, max_edges)
    padded, shapes = PrefetchLoader(loader_of(dataset, 400, max_edges), "cpu", pad=True), set()
    for _ in range(8):
        for batch, indices in zip(padded, bare.batch_sampler, strict=True):
            assert batch.number[batch.pad_graph_mask].tolist() == indices
            shapes.add(tuple(value.shape for store in batch.stores for value in store.values()))
        assert padded.stats.padding_share < 0.08
    assert len(shapes) == 1


def test_padding_makes_room_for_what_the_sampler_has_not_seen():
    sampler = SizeBatchSampler(varied(), 60)
    loader = DataLoader(Graphs(varied(), T.VirtualNode()), batch_sampler=sampler)
    real = [int(batch.pad_node_mask.sum()) for batch in PrefetchLoader(loader, "cpu", pad=True)]
    assert real == [batch.num_nodes for batch in loader]


SETUPS = {
    "plain": lambda seed=0: PrefetchLoader(loader_of(Graphs(varied()), seed=seed), "cpu"),
    "padded": lambda: PrefetchLoader(loader_of(varied()), "cpu", pad=True),
    "background": lambda: PrefetchLoader(loader_of(varied()), "cpu", background=True),
    "idle workers": lambda: PrefetchLoader(loader_of(varied(), num_workers=2), "cpu"),
    "workers": lambda: PrefetchLoader(
        loader_of(OwnDataset(varied()), num_workers=1, persistent_workers=True), "cpu"
    ),
}


@pytest.mark.parametrize("name", SETUPS)
@pytest.mark.parametrize("sets_epoch", [False, True])
def test_resumes(name, sets_epoch):
    def run(loader, first):
        """Yields each batch, and None at an epoch's end, with the epoch in which to go on."""
        for epoch in range(first, 3):
            if sets_epoch:
                loader.batch_sampler.set_epoch(10 * epoch)
            yield from ((batch.number.tolist(), epoch) for batch in loader)
            yield None, epoch + 1

    with SETUPS[name]() as loader, SETUPS[name]() as resumed:
        steps, states = zip(*((step, loader.state_dict()) for step in run(loader, 0)), strict=True)
        for done in range(len(loader) - 1, 2 * len(loader) + 1, 1 + (name == "workers")):
            resumed.load_state_dict(states[done])
            assert tuple(run(resumed, steps[done][1])) == steps[done + 1 :]


@pytest.mark.parametrize("name", SETUPS)
def test_resumes_a_cycle(name):
    with SETUPS[name]() as loader, SETUPS[name]() as resumed:
        length, batches, states = len(loader), [], []
        for batch in islice(loader.cycle(), 4 * length):
            batches.append(batch.number.tolist())
            states.append(loader.state_dict())
        assert len(set(map(tuple, batches))) == len(batches)
        for done in (1, length, length + 2, 2 * length - 1):
            resumed.load_state_dict(states[done - 1])
            assert numbers(islice(resumed.cycle(), len(batches) - done)) == batches[done:]


def test_refuses_the_state_of_another_seed():
    loader, other = SETUPS["plain"](), SETUPS["plain"](seed=1)
    next(iter(loader))
    other.load_state_dict(loader.state_dict())
    with pytest.raises(ValueError, match="does not repeat"):
        iter(other)


@pytest.mark.filterwarnings("ignore:Unable to accurately infer")
def test_graphs_whose_nodes_cannot_be_counted_are_refused():
    with pytest.raises(ValueError, match="num_nodes"):
        SizeBatchSampler([Data(atoms=torch.ones(30))] * 4, max_nodes=40)
