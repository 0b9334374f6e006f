"""The collate path gives PyG's own batches, or leaves them to PyG and says why."""

import itertools
import os
import random
import threading

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import our_threads, read, same, snapshot
from torch.utils.data import Subset, SubsetRandomSampler, WeightedRandomSampler, random_split
from torch_geometric import EdgeIndex
from torch_geometric.data import Data, HeteroData, InMemoryDataset
from torch_geometric.loader import DataLoader

from pyg_prefetch import PrefetchLoader, _plan
from pyg_prefetch._collate import collator
from pyg_prefetch._collate import graphs as pieces

pytestmark = pytest.mark.filterwarnings("ignore:Unable to accurately infer")


class Graphs(InMemoryDataset):
    def __init__(self, graphs, transform=None):
        super().__init__(transform=transform)
        self.data, self.slices = self.collate(graphs)


class Pairs(Data):
    """Its increments depend on the graph."""

    def __inc__(self, key, value, *args, **kwargs):
        assert threading.current_thread() is threading.main_thread()
        if key == "pair_index":
            return torch.tensor([[self.num_nodes], [len(self.other)]])
        return len(self.other) if key == "pick" else super().__inc__(key, value, *args, **kwargs)

    def __cat_dim__(self, key, value, *args, **kwargs):
        return None if key == "summary" else super().__cat_dim__(key, value, *args, **kwargs)


def edges(sources, targets, count):
    return torch.stack([torch.randint(max(n, 1), (count,)) for n in (sources, targets)])


EXTRAS = {
    "y": lambda n, e: torch.randn(1, 2),
    "scalar": lambda n, e: torch.tensor(n),
    "label": lambda n, e: e,
    "score": lambda n, e: n / 3,
    "flag": lambda n, e: n > 2,
    "name": lambda n, e: f"graph {n}",
    "atoms": lambda n, e: list(range(n)),
    "array": lambda n, e: np.arange(e),
    "half": lambda n, e: torch.randn(n, 2, 2).bfloat16(),
    "edge_attr": lambda n, e: torch.randn(e, 3),
    "face": lambda n, e: torch.randint(max(n, 1), (3, e)).int(),
    "root_index": lambda n, e: n // 2,
    "refractive_index": lambda n, e: torch.rand(1),
    "part_batch": lambda n, e: torch.arange(n + 1) // 2,
    "nothing": lambda n, e: torch.ones(n, 0),
    "num_nodes": lambda n, e: n + 1,
}


def make_graph(form, extras, n, e):
    more = {name: EXTRAS[name](n, e) for name in extras if (form, name) != ("hetero", "face")}
    if form == "hetero":
        data = HeteroData()
        data["a"].x, data["b"].pos = torch.randn(n, 2), torch.randn(n + 2, 1)
        data["a", "b"].edge_index, data["b", "b"].edge_index = (
            edges(n, n + 2, e),
            edges(n + 2, 2, 1).int(),
        )
        for i, (name, value) in enumerate(more.items()):
            store = data["a"] if name == "num_nodes" else [data, data["b"], data["a", "b"]][i % 3]
            setattr(
                store,
                name,
                value
                if (name, i % 3) not in (("root_index", 2), ("refractive_index", 2))
                else None,
            )
        return data
    index = edges(n, n, e)
    if form == "pairs":
        own = {
            "other": torch.ones(e),
            "pair_index": index,
            "pick": torch.tensor([e]),
            "summary": torch.rand(2),
        }
        return Pairs(x=torch.randn(n, 2), edge_index=index, **own, **more)
    return Data(edge_index=index, **({"x": torch.randn(n, 3)} if form == "plain" else {}), **more)


def molecules(count=12, form="plain", extras=("y", "name")):
    return [make_graph(form, extras, 2 + i % 4, i % 5) for i in range(count)]


def everything(batch, device=None):
    """With what `to_data_list` needs, and what it gives."""
    hidden = [
        {
            k: v
            for k, v in vars(s).items()
            if k in ("_num_nodes", "_slice_dict", "_inc_dict", "_num_graphs")
        }
        for s in batch.stores
    ]
    return [snapshot(batch, device), snapshot(hidden)]


def run(loader, device=None, epochs=2):
    torch.manual_seed(0)
    random.seed(0)
    found = [everything(batch, device) for _ in range(epochs) for batch in loader]
    return [found, torch.rand(1), random.random()]


def assert_same_as_pyg(make, device, path="collate", **options):
    wrapped = PrefetchLoader(make(), device, **options)
    assert same(run(wrapped, device), run(make()))
    assert (wrapped.stats.path, bool(wrapped.stats.reason)) == (path, path != "collate"), (
        wrapped.stats.reason
    )
    return wrapped


VIEWS = {
    "whole": lambda d: d,
    "part": lambda d: d.shuffle()[:5] if isinstance(d, Graphs) else d[1:],
    "subset": lambda d: Subset(Subset(d, [-1, 2, 0, 2, 1]), np.array([3, 0, 1, 2])),
    "split": lambda d: random_split(d, [0.7, 0.3])[0],
}


@settings(
    max_examples=100,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(
    form=st.sampled_from(["plain", "no features", "pairs", "hetero"]),
    extras=st.lists(st.sampled_from(list(EXTRAS)), unique=True, max_size=5),
    sizes=st.lists(
        st.tuples(st.sampled_from([0, 1, 4, 3000]), st.sampled_from([0, 3, 4000])),
        min_size=4,
        max_size=7,
    ),
    holder=st.sampled_from([list, Graphs]),
    view=st.sampled_from(list(VIEWS)),
    options=st.fixed_dictionaries(
        {
            "batch_size": st.integers(1, 4),
            "shuffle": st.booleans(),
            "drop_last": st.booleans(),
            "follow_batch": st.lists(
                st.sampled_from(["x", "edge_index", "name", "label"]), max_size=2
            ),
            "exclude_keys": st.lists(
                st.sampled_from(["x", "edge_index", "y", "num_nodes"]), max_size=2
            ),
        }
    ),
)
def test_no_difference_from_pyg(device, form, extras, sizes, holder, view, options):
    def make():
        torch.manual_seed(1)
        return DataLoader(
            VIEWS[view](holder([make_graph(form, extras, *size) for size in sizes])), **options
        )

    assert_same_as_pyg(make, device)


@pytest.mark.parametrize("holder", [list, Graphs])
@pytest.mark.parametrize("form", ["plain", "pairs", "hetero"])
def test_batches_split_again(device, holder, form):
    loader = DataLoader(holder(molecules(form=form, extras=("name", "num_nodes"))), 5)
    got = [batch.cpu().to_data_list() for batch in list(PrefetchLoader(loader, device))]
    assert same(read(got), read(batch.to_data_list() for batch in loader))


class Eager:
    """Draws when `iter` is called, which a loader with workers does twice."""

    def __iter__(self):
        return iter([random.sample(range(12), 3), torch.randint(12, (2,)).tolist()])


@pytest.mark.parametrize(
    "options",
    [
        {"shuffle": True, "num_workers": 1},
        {"shuffle": True, "num_workers": 1, "persistent_workers": True},
        {"sampler": WeightedRandomSampler(torch.arange(12.0), 9)},
        {"batch_sampler": Eager()},
        {"batch_sampler": Eager(), "num_workers": 1},
    ],
    ids=lambda options: "-".join(options),
)
def test_generators_advance_alike_and_no_worker_starts(options, monkeypatch):
    graphs = molecules(form="pairs")
    expected = run(DataLoader(Graphs(graphs), **options), epochs=3)
    monkeypatch.setattr(os, "fork", None)
    assert same(
        run(PrefetchLoader(DataLoader(Graphs(graphs), **options), "cpu"), epochs=3), expected
    )


@pytest.mark.parametrize("holder", [list, Graphs])
@pytest.mark.parametrize("options", [{}, {"background": True}, {"depth": 3}, {"num_threads": 0}])
def test_large_batches_are_cut_on_threads(device, holder, options, monkeypatch):
    threads, cut = set(), collator.Collator.cut
    monkeypatch.setattr(_plan, "WORTH_A_THREAD", 0)
    monkeypatch.setattr(
        collator.Collator, "cut", lambda *a: threads.add(threading.current_thread().name) or cut(*a)
    )
    graphs = [make_graph("plain", ["y"], 6000, 9000) for _ in range(7)]
    bare, loader = (DataLoader(holder(graphs), 2, shuffle=True, num_workers=n) for n in (0, 2))
    assert same(run(PrefetchLoader(loader, device, **options), device), run(bare))
    assert ("pyg_prefetch-worker" in threads) == ("num_threads" not in options)


def test_small_batches_start_no_thread_and_fill_no_cache(device):
    dataset = Graphs(molecules())
    assert not any(our_threads() for _ in PrefetchLoader(DataLoader(dataset, 4), device))
    assert dataset._data_list is None


@pytest.mark.parametrize("holder", [list, Graphs])
def test_each_graph_is_asked_once(holder, monkeypatch):
    asked, inc = [], Pairs.__inc__
    monkeypatch.setattr(
        Pairs, "__inc__", lambda self, key, *a: asked.append(key) or inc(self, key, *a)
    )
    loader = PrefetchLoader(DataLoader(holder(molecules(40, "pairs")), 2), "cpu")
    list(loader), list(loader), list(loader)
    assert asked.count("pick") == 40 + 2  # and PyG asks for the trial batch


def grow(graph):
    graph.x, graph.other = torch.ones(9, 2), torch.ones(7)


@pytest.mark.parametrize(
    ("holder", "edit"),
    [
        (list, lambda d: grow(d[3])),
        (list, lambda d: d[3].other.resize_(11)),
        (list, lambda d: d.append(d[0])),
        (list, lambda d: [setattr(graph, "z", 1) for graph in d]),
        (Graphs, lambda d: d[3].x.zero_()),
        (Graphs, lambda d: setattr(d._data, "x", d._data.x + 1)),
        (Graphs, lambda d: vars(d).update(vars(Graphs(molecules(12, "hetero"))))),
    ],
)
def test_edits_between_epochs_are_seen(holder, edit):
    dataset = holder(molecules(form="pairs"))
    loader = PrefetchLoader(DataLoader(dataset, 4), "cpu")
    list(loader)
    edit(dataset)
    assert same(run(loader), run(loader.loader))
    assert loader.stats.path == "collate"


class OwnGet(Graphs):
    def get(self, i):
        return super().get(i).apply(torch.neg, "x")


class Stacking(Data):
    def __cat_dim__(self, key, value, *args, **kwargs):
        return int(key == "square" and len(self.x) == 5) if key != "edge_index" else -1


class Drawing(Data):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self._noise = torch.rand(1)


def channels_last(_):
    return torch.rand(2, 3, 2, 2).contiguous(memory_format=torch.channels_last)


def cached_then(edit, form="plain"):
    dataset = Graphs(molecules(form=form))
    list(dataset)
    edit(dataset)
    return DataLoader(dataset, 4)


def with_collate_fn():
    loader = DataLoader(molecules(), 4)
    original = loader.collate_fn
    loader.collate_fn = lambda graphs: original(graphs[::-1])
    return loader


def with_each(name, make, holder=list):
    return DataLoader(
        holder([graph.update({name: make(i)}) for i, graph in enumerate(molecules())]), 4
    )


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (
            lambda: DataLoader(Graphs(molecules(), lambda g: g.apply(torch.rand_like, "x")), 4),
            "transform",
        ),
        (lambda: DataLoader(OwnGet(molecules()), 4), "OwnGet overrides get"),
        (with_collate_fn, "collate_fn"),
        (lambda: DataLoader(molecules(), 4, num_workers=1, worker_init_fn=id), "worker_init_fn"),
        (lambda: DataLoader(molecules(4) + molecules(4, extras=["y"]), 4), "different attributes"),
        (lambda: DataLoader(molecules(4) + molecules(4, "pairs"), 4), "different classes"),
        (lambda: DataLoader(Graphs(molecules(1)), 4), "only one graph"),
        (lambda: cached_then(lambda d: setattr(d._data, "x", d._data.x + 1)), "cached"),
        (lambda: cached_then(lambda d: setattr(d._data_list[5], "name", "new")), "cached"),
        (
            lambda: cached_then(
                lambda d: d._data_list[5]["a"].update({"x": d[5]["a"].x + 1}), "hetero"
            ),
            "cached",
        ),
        (lambda: with_each("more", lambda i: {"a": torch.ones(i)}, Graphs), "'more' is a dict"),
        (lambda: with_each("more", lambda i: torch.ones(2, requires_grad=True)), "learned"),
        (lambda: with_each("edge_index", lambda i: EdgeIndex([[0], [1]])), "EdgeIndex"),
        (lambda: with_each("image", channels_last, Graphs), "'image' is not laid out"),
        (lambda: DataLoader([Drawing(x=torch.rand(1)) for _ in range(8)], 4, True), "draws"),
    ],
)
def test_what_could_differ_takes_the_ordinary_path(make, reason):
    def seeded():
        torch.manual_seed(1)
        return make()

    assert reason in assert_same_as_pyg(seeded, torch.device("cpu"), "ordinary").stats.reason


def test_oddity_in_mid_epoch_is_left_to_pyg_from_then_on(device):
    graphs = [Stacking(**g.to_dict(), square=torch.rand(2, 2)) for g in molecules(14)]
    loader = DataLoader(graphs, batch_sampler=[[0, 1], [3, 2], [4, 5]])
    wrapped = PrefetchLoader(loader, device)
    for path in ("collate", "ordinary"):
        assert same(run(wrapped, device, epochs=1), run(loader, epochs=1))
        assert (wrapped.stats.path, "__cat_dim__" in wrapped.stats.reason) == (path, True)


def test_cycle_changes_path_between_epochs(device):
    dataset, paths = Graphs(molecules()), []
    loader = PrefetchLoader(DataLoader(dataset, 4), device)
    for i, batch in zip(range(9), loader.cycle(), strict=False):
        paths.append((loader.stats.path, "seen" in batch))
        dataset.transform = (lambda graph: graph.update({"seen": 1})) if i < 3 else None
    assert paths == [("collate", False)] * 3 + paths[3:6] + [("collate", False)] * 3
    assert paths[3] == ("ordinary", True)


def test_pygs_errors_arrive_in_their_place():
    graphs = molecules()
    graphs[6].x = torch.ones(4, 9)
    batches = iter(PrefetchLoader(DataLoader(graphs, 4), "cpu"))
    next(batches)
    with pytest.raises(RuntimeError, match="Sizes of tensors must match"):
        next(batches)
    with pytest.raises(IndexError):
        list(PrefetchLoader(DataLoader(Graphs(molecules()), sampler=[12]), "cpu"))


def test_a_planted_fault_is_caught_by_the_trial(monkeypatch):
    cut = pieces._cut
    monkeypatch.setattr(pieces, "_cut", lambda *args: cut(*args).flip(0))
    graphs = molecules()
    assert_same_as_pyg(lambda: DataLoader(Graphs(graphs), 4), torch.device("cpu"), "ordinary")


class Remembering(Data):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self._memo = {}


@pytest.mark.parametrize("holder", [list, Graphs])
def test_each_batch_has_private_state_of_its_own(device, holder):
    graphs = [Remembering(**graph.to_dict()) for graph in molecules()]
    loader = PrefetchLoader(DataLoader(holder(graphs), 4), device)
    assert [batch._memo.setdefault("number", i) for i, batch in enumerate(loader)] == [0, 1, 2]
    assert_same_as_pyg(lambda: loader.loader, device)


@pytest.mark.parametrize("n", [4, 3000])
def test_joined_tensors_may_be_strided(device, n):
    dataset = Graphs([make_graph("plain", ["y"], n + i, 5) for i in range(9)])
    joined = dataset._data  # as TUDataset drops columns, and as people choose QM9's target
    joined.x, joined.y = joined.x[:, 1:], joined.y[:, 1]
    joined.edge_index = joined.edge_index.t().contiguous().t()
    for _ in range(2):  # the second time with PyG's cache filled
        assert_same_as_pyg(lambda: DataLoader(dataset, 4, shuffle=True), device)


def test_node_counts_may_be_numpys(device):
    graphs = [Data(y=torch.ones(1), num_nodes=n) for n in np.arange(300, 309)]
    assert_same_as_pyg(lambda: DataLoader(graphs, 4), device)


def test_indices_may_be_on_the_device(device):
    dataset, ids = Graphs(molecules()), torch.arange(8, device=device)
    assert_same_as_pyg(lambda: DataLoader(dataset, 4, sampler=SubsetRandomSampler(ids)), device)
    assert_same_as_pyg(lambda: DataLoader(dataset, batch_sampler=ids.split(4)), device)
    graphs = list(dataset)
    assert_same_as_pyg(lambda: DataLoader(graphs, batch_sampler=ids.view(2, 4, 1)), device)


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("taken", [1, 5, 6])
def test_epochs_that_are_left_early_draw_as_with_workers(persistent, taken):
    dataset = Graphs(molecules())

    def epochs(wrap):
        generator = torch.Generator().manual_seed(0)
        options = {"num_workers": 1, "persistent_workers": persistent, "generator": generator}
        loader = DataLoader(dataset, 2, shuffle=True, **options)
        next(iter(loader))
        loader = wrap(loader)
        for _ in range(3):
            yield read(itertools.islice(loader, taken))
            getattr(loader, "close", bool)()

    assert same(list(epochs(lambda bare: PrefetchLoader(bare, "cpu"))), list(epochs(lambda x: x)))


def test_objects_are_copied_as_workers_would():
    graphs = molecules(extras=["array"])
    for batch in PrefetchLoader(DataLoader(graphs, 4, num_workers=1), "cpu"):
        batch.array[3][:] = -1
    assert graphs[3].array.tolist() == [0, 1, 2]


def test_mended_list_returns_to_the_path():
    graphs = molecules()
    loader = PrefetchLoader(DataLoader(graphs, 4), "cpu")
    list(loader)
    graphs[5].odd, paths = 1, []
    for _ in range(3):
        list(loader)
        paths.append(loader.stats.path)
        graphs[5].odd = 1 if len(paths) < 2 else None
    assert (paths, loader.stats.reason) == (["collate", "ordinary", "collate"], "")
