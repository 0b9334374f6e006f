"""The collate path gives PyG's own batches, or leaves them to PyG and says why."""

import collections
import itertools
import os
import random
import re
import threading
import time

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given
from hypothesis import strategies as st
from small_graphs import EXTRAS, Graphs, OwnDataset, Pairs, make_graph, molecules, run, with_noise
from support import our_threads, read, repeatable, same
from torch.utils.data import (
    ConcatDataset,
    IterableDataset,
    Subset,
    SubsetRandomSampler,
    WeightedRandomSampler,
    random_split,
)
from torch_geometric import EdgeIndex
from torch_geometric.data import Batch, Data, HeteroData
from torch_geometric.loader import DataLoader

from pyg_prefetch import PrefetchLoader
from pyg_prefetch._small_graphs import cut, join

pytestmark = pytest.mark.filterwarnings("ignore:Unable to accurately infer")


def assert_same_as_pyg(make, device, path="collate", reason="", **options):
    """`reason` is part of what `stats` must say. Without one, PyG must have joined no batch."""
    wrapped = PrefetchLoader(make(), device, **options)
    assert same(run(wrapped, device), run(make()))
    assert wrapped.stats.path == path
    assert reason in wrapped.stats.reason if reason else wrapped.stats.reason == ""


class Batched:
    """A map-style data set of no known class, which reads a batch's items in one call."""

    def __init__(self, graphs):
        self.graphs = graphs

    def __len__(self):
        return len(self.graphs)

    def __getitems__(self, indices):
        return [with_noise(self.graphs[i]) for i in reversed(indices)]


Labelled = collections.namedtuple("Labelled", ["graph", "label"])

HOLDERS = {
    "list": list,
    "in memory": Graphs,
    "random transform": lambda graphs: Graphs(graphs, with_noise),
    "own class": OwnDataset,
    "__getitems__": Batched,
    "concatenated": lambda graphs: ConcatDataset([OwnDataset(graphs[:2]), graphs[2:]]),
    "shards": lambda graphs: ConcatDataset([Graphs(graphs)[2:], Graphs(graphs[::-1])[-2:]]),
    "pairs of graphs": lambda graphs: list(zip(graphs, graphs[::-1], strict=True)),
    "named tuples": lambda graphs: OwnDataset([Labelled(g, i / 2) for i, g in enumerate(graphs)]),
    "dicts": lambda graphs: [{"views": [g, g], "id": "a", "y": torch.ones(2)} for g in graphs],
}

VIEWS = {
    "whole": lambda d: d,
    "part": lambda d: d.shuffle()[:5] if hasattr(d, "shuffle") else Subset(d, range(1, len(d))),
    "subset": lambda d: Subset(Subset(d, [-1, 2, 0, 2, 1]), np.array([3, 0, 1, 2])),
    "split": lambda d: random_split(d, [0.7, 0.3])[0],
}


@repeatable(150, suppress_health_check=list(HealthCheck))
@given(
    form=st.sampled_from(["plain", "no features", "pairs", "hetero"]),
    extras=st.lists(st.sampled_from(list(EXTRAS)), unique=True, max_size=5),
    sizes=st.lists(
        st.tuples(st.sampled_from([0, 1, 4, 3000]), st.sampled_from([0, 3, 4000])),
        min_size=4,
        max_size=7,
    ),
    holder=st.sampled_from(list(HOLDERS)),
    view=st.sampled_from(list(VIEWS)),
    options=st.fixed_dictionaries(
        {
            "batch_size": st.integers(1, 4),
            "shuffle": st.booleans(),
            "drop_last": st.booleans(),
            "num_workers": st.sampled_from([0, 0, 0, 1]),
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
            VIEWS[view](HOLDERS[holder]([make_graph(form, extras, *size) for size in sizes])),
            **options,
        )

    if options["num_workers"]:  # where PyG keeps narrow ids, and so joins some batches itself
        assert same(run(PrefetchLoader(make(), device), device), run(make()))
    else:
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


class Copying(Data):
    def __copy__(self):
        assert threading.current_thread() is threading.main_thread()
        return super().__copy__()


@pytest.mark.parametrize("holder", [list, Graphs])
def test_a_graphs_own_copy_stays_on_the_callers_thread(device, holder):
    graphs = [Copying(x=torch.rand(300_000, 2)) for _ in range(4)]
    bare, loader = (DataLoader(holder(graphs), 2, num_workers=n) for n in (0, 1))
    assert same(run(PrefetchLoader(loader, device, num_threads=2), device), run(bare))


@pytest.mark.parametrize("holder", [list, Graphs])
@pytest.mark.parametrize("options", [{}, {"background": True}, {"depth": 3}, {"num_threads": 0}])
def test_large_batches_are_cut_on_threads(device, holder, options, monkeypatch):
    owner, method = (join.Selection, "join") if holder is list else (cut.Cut, "write")
    threads, original = set(), getattr(owner, method)

    def noting_the_thread(*args):
        threads.add(threading.current_thread().name)
        return original(*args)

    monkeypatch.setattr(owner, method, noting_the_thread)
    graphs = [make_graph("plain", ["y"], 6000, 40_000) for _ in range(7)]
    bare, loader = (DataLoader(holder(graphs), 2, shuffle=True, num_workers=n) for n in (0, 2))
    assert same(run(PrefetchLoader(loader, device, **options), device), run(bare))
    assert ("pyg_prefetch-pool" in threads) == ("num_threads" not in options)


def test_small_batches_start_no_thread_and_fill_no_cache(device):
    dataset = Graphs(molecules())
    assert not any(our_threads() for _ in PrefetchLoader(DataLoader(dataset, 4), device))
    assert dataset._data_list is None


def test_each_stored_graph_is_asked_once(monkeypatch):
    asked, inc = [], Pairs.__inc__
    monkeypatch.setattr(
        Pairs, "__inc__", lambda self, key, *a: asked.append(key) or inc(self, key, *a)
    )
    loader = PrefetchLoader(DataLoader(Graphs(molecules(40, "pairs")), 2), "cpu")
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


def after_seeding(make):
    def make_seeded():
        torch.manual_seed(1)
        return make()

    return make_seeded


class Stream(IterableDataset):
    def __iter__(self):
        return iter(molecules())


def drawing_graphs():
    return [Drawing(x=torch.rand(1)) for _ in range(8)]


def with_edge_index_objects():
    return [graph.update({"edge_index": EdgeIndex([[0], [1]])}) for graph in molecules()]


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (with_collate_fn, "collate_fn"),
        (lambda: DataLoader(Stream(), 4), "IterableDataset"),
    ],
)
def test_loaders_that_take_the_ordinary_path(make, reason):
    assert_same_as_pyg(after_seeding(make), torch.device("cpu"), "ordinary", reason)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: DataLoader(molecules(), 4, num_workers=1, worker_init_fn=id), ""),
        (lambda: DataLoader(Graphs(molecules(), with_noise), 4, num_workers=1), ""),
        (lambda: DataLoader(with_edge_index_objects(), 4, num_workers=1), "EdgeIndex"),
        (lambda: DataLoader(drawing_graphs(), 4, True, num_workers=1), "draws"),
    ],
)
def test_loaders_whose_workers_join_the_graphs(make, reason):
    assert_same_as_pyg(after_seeding(make), torch.device("cpu"), "collate", reason)


def edit_cached_hetero_graph(dataset):
    dataset._data_list[5]["a"].update({"x": dataset[5]["a"].x + 1})


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: DataLoader(OwnGet(molecules()), 4), ""),
        (lambda: DataLoader(drawing_graphs(), 4, True), "draws"),
        (lambda: DataLoader(Graphs(drawing_graphs()), 4, True), "draws"),
        (lambda: DataLoader(molecules(2, extras=["y"]) + molecules(4), 4), "different attributes"),
        (lambda: DataLoader([Data(a=1, b=2), Data(b=3, a=4)], 2), "different orders"),
        (lambda: DataLoader([Data(y=1), Drawing(y=2)] * 2, 4), "different classes"),
        (lambda: DataLoader(Graphs(molecules(1)), 4), "only one graph"),
        (lambda: DataLoader(list(torch.eye(5)), 4), "hold no Data"),
        (lambda: cached_then(lambda d: setattr(d._data, "x", d._data.x + 1)), "cached"),
        (lambda: cached_then(lambda d: setattr(d._data_list[5], "name", "new")), "cached"),
        (lambda: cached_then(edit_cached_hetero_graph, "hetero"), "cached"),
        (lambda: with_each("more", lambda i: {"a": torch.ones(i)}, Graphs), "of type dict"),
        (lambda: with_each("more", lambda i: torch.ones(2, requires_grad=True)), "learned"),
        (lambda: DataLoader(with_edge_index_objects(), 4), "EdgeIndex"),
        (lambda: with_each("image", channels_last, Graphs), "'image' is not laid out"),
    ],
)
def test_odd_graphs_stay_on_the_path_and_stats_says_what_was_slow(make, reason):
    assert_same_as_pyg(after_seeding(make), torch.device("cpu"), "collate", reason)


class Tagging(Data):
    def stores_as(self, data):
        self._tag = data.y
        return self


@pytest.mark.parametrize("holder", [list, Graphs])
def test_a_graphs_own_stores_as_runs_for_every_batch(holder):
    graphs = holder([Tagging(y=torch.tensor([i])) for i in range(6)])
    assert [int(batch._tag) for batch in PrefetchLoader(DataLoader(graphs, 2), "cpu")] == [0, 2, 4]


@pytest.mark.parametrize("holder", [list, Graphs])
def test_a_class_may_be_given_other_rules_between_epochs(holder):
    class Reloaded(Data):
        pass

    graphs = holder([Reloaded(x=torch.ones(3), pick=torch.tensor([0])) for _ in range(2)])
    loader = PrefetchLoader(DataLoader(graphs, 2), "cpu")
    assert [batch.pick.tolist() for batch in loader] == [[0, 0]]
    for step in (3, 5):
        Reloaded.__inc__ = lambda self, key, *args, step=step: step * (key == "pick")
        assert [batch.pick.tolist() for batch in loader] == [[0, step]]


def test_cat_dim_may_differ_between_batches(device):
    graphs = [Stacking(**g.to_dict(), square=torch.rand(2, 2)) for g in molecules(14)]
    batches = [[0, 1], [3, 2], [4, 5], [7, 6]]
    assert_same_as_pyg(lambda: DataLoader(graphs, batch_sampler=batches), device)


def test_an_attribute_may_change_its_form_between_batches(device):
    forms = [torch.ones(2), torch.tensor(1.0), torch.ones(2).int(), 1, "a", [1], [torch.ones(1)]]
    graphs = [Data(x=torch.ones(2), some_index=form) for form in forms for _ in range(2)]
    assert_same_as_pyg(lambda: DataLoader(graphs, 2), device, reason="of type list")


@pytest.fixture
def joined_by_pyg(monkeypatch):
    """The size of each batch that PyG has joined."""
    sizes, original = [], Batch.from_data_list

    def noting_the_size(graphs, **options):
        sizes.append(len(graphs))
        return original(graphs, **options)

    monkeypatch.setattr(Batch, "from_data_list", noting_the_size)
    return sizes


def test_only_the_odd_batch_goes_to_pyg(joined_by_pyg):
    graphs = molecules(20)
    graphs[9].odd = 1
    loader = PrefetchLoader(DataLoader(OwnDataset(graphs), 4), "cpu")
    list(loader)
    assert joined_by_pyg == [2, 4]  # a few graphs are joined in both ways at first
    list(loader)
    assert joined_by_pyg == [2, 4, 4]
    assert "different attributes" in loader.stats.reason
    del graphs[9].odd
    list(loader)
    assert (len(joined_by_pyg), loader.stats.reason) == (3, "")


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
@pytest.mark.parametrize("name", ["edge_attr", "edge_index"])
def test_molecules_without_bonds_are_joined_by_us(device, dtype, name):
    graphs = molecules(15, extras=["edge_attr"])
    for graph in graphs:
        graph.edge_attr = graph.edge_attr.to(dtype)
        if graph.num_edges == 0:
            graph[name] = torch.tensor([])
    assert_same_as_pyg(lambda: DataLoader(graphs, 3, shuffle=True), device)


@pytest.mark.parametrize("background", [False, True])
def test_each_item_is_read_once_in_order_and_on_one_thread(device, background):
    threads = set()
    dataset = OwnDataset(molecules(), lambda g: threads.add(threading.current_thread()) or g)
    order = [5, 3, 3, 11, 0, 7, 1]
    loader = PrefetchLoader(DataLoader(dataset, 2, sampler=order), device, background=background)
    assert dataset.reads == []
    assert len(list(loader)) == 4
    assert dataset.reads == order
    assert (threads == {threading.current_thread()}, len(threads)) == (not background, 1)


class Refilling:
    """Gives views of one buffer, which it fills anew for each batch."""

    buffer = torch.empty(2, 50_000, 4)

    def __len__(self):
        return 12

    def __getitems__(self, indices):
        return [Data(x=rows.fill_(i)) for rows, i in zip(self.buffer, indices, strict=True)]


@pytest.mark.parametrize("options", [{"depth": 3}, {"background": True}])
def test_a_data_set_may_reuse_its_buffers(device, options):
    assert_same_as_pyg(lambda: DataLoader(Refilling(), 2), device, **options)


def test_a_data_set_may_end_the_epoch(device):
    def stop_at_the_ninth(graph):
        if graph.number == 8:
            raise StopIteration
        return graph

    graphs = [graph.update({"number": i}) for i, graph in enumerate(molecules())]
    assert_same_as_pyg(lambda: DataLoader(OwnDataset(graphs, stop_at_the_ninth), 3), device)


def test_a_subset_may_change_between_epochs():
    subset = Subset(Graphs(molecules()), [0, 1, 2, 3])
    loader = PrefetchLoader(DataLoader(subset, 2), "cpu")
    list(loader)
    subset.indices[1] = 7
    assert same(run(loader), run(loader.loader))


def test_keys_need_not_be_integers(device):
    dataset = dict(zip("abcd", molecules(4), strict=True))
    assert_same_as_pyg(lambda: DataLoader(dataset, 2, sampler="dbca"), device)


@pytest.mark.parametrize("holder", [list, Graphs])
def test_int32_indices_stay_int32_as_in_workers(holder):
    graphs = molecules(form="hetero")
    loader = DataLoader(holder(graphs), 4, num_workers=1)
    assert next(iter(loader))["b", "b"].edge_index.dtype == torch.int32
    assert_same_as_pyg(lambda: loader, torch.device("cpu"), "collate", "PyG joined")


def test_set_up_reads_only_the_subset():
    """Slices that are out of range elsewhere would be refused, if they were looked at."""
    dataset = Graphs(molecules(40))
    dataset.slices["x"][20:30] = 10**9
    for subset in (dataset[:8], Subset(dataset, [35, 2, -1]), Subset(dataset[30:], range(4))):
        assert_same_as_pyg(lambda subset=subset: DataLoader(subset, 4), torch.device("cpu"))


def test_stats_suggests_pack_where_reading_takes_the_time():
    dataset = OwnDataset(molecules(), lambda graph: time.sleep(0.02) or graph)
    loader = PrefetchLoader(DataLoader(dataset, 4), "cpu")
    list(loader)
    assert re.search(r"on source: try pack\(dataset\).*no random numbers", str(loader.stats))


def test_cycle_sees_a_new_transform_at_the_next_epoch(device):
    dataset, seen = Graphs(molecules()), []
    loader = PrefetchLoader(DataLoader(dataset, 4), device)
    for i, batch in zip(range(9), loader.cycle(), strict=False):
        seen.append("seen" in batch)
        dataset.transform = (lambda graph: graph.update({"seen": 1})) if i < 3 else None
    assert seen[:4] + seen[6:] == [False] * 3 + [True] + [False] * 3


def test_pygs_errors_arrive_in_their_place():
    graphs = molecules()
    graphs[6].x = torch.ones(4, 9)
    batches = iter(PrefetchLoader(DataLoader(graphs, 4), "cpu"))
    next(batches)
    with pytest.raises(RuntimeError, match="Sizes of tensors must match"):
        next(batches)
    with pytest.raises(IndexError):
        list(PrefetchLoader(DataLoader(Graphs(molecules()), sampler=[12]), "cpu"))


@pytest.mark.parametrize("holder", [list, Graphs])
def test_a_planted_fault_is_caught_by_the_comparison(monkeypatch, holder):
    original = join.running_totals
    monkeypatch.setattr(join, "running_totals", lambda sizes: original(sizes) + 1)
    monkeypatch.setattr(cut.Increment, "offsets", lambda self, slices: slices[self.row, 1:])
    graphs = molecules()
    assert_same_as_pyg(
        lambda: DataLoader(holder(graphs), 4), torch.device("cpu"), reason="differed from PyG's"
    )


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


class NeedsFeatures(Data):
    def __init__(self, x):
        super().__init__(x=x)


def test_a_constructor_may_need_arguments(device):
    graphs = [NeedsFeatures(graph.x) for graph in molecules()]
    assert_same_as_pyg(lambda: DataLoader(graphs, 4), device)


@pytest.mark.parametrize("n", [4, 3000])
def test_joined_tensors_may_be_strided(device, n):
    dataset = Graphs([make_graph("plain", ["y"], n + i, 5) for i in range(9)])
    joined = dataset._data  # as TUDataset drops columns, and as people choose QM9's target
    joined.x, joined.y = joined.x[:, 1:], joined.y[:, 1]
    joined.edge_index = joined.edge_index.t().contiguous().t()
    for _ in range(2):  # the second time with PyG's cache filled
        assert_same_as_pyg(lambda: DataLoader(dataset, 4, shuffle=True), device)


@pytest.mark.parametrize("form", ["plain", "pairs", "hetero"])
def test_shards_are_cut_from_storage(device, form):
    graphs = molecules(20, form, ["y", "name", "num_nodes"])
    shards = [Graphs(graphs[start : start + 5]) for start in range(0, 20, 5)]
    nested = ConcatDataset([shards[0][::2], shards[1][:0], shards[2] + shards[3], shards[0]])
    loader = DataLoader(Subset(nested, [17, 0, -1, 5, 5, 12, 2, 3, 9]), 4, shuffle=True)
    ours = run(PrefetchLoader(loader, device), device)
    assert [shard._data_list for shard in shards] == [None] * 4
    assert same(ours, run(loader))
    shards[2]._data_list[2].y = torch.ones(1, 2)
    assert_same_as_pyg(lambda: loader, device, reason="cached")


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (lambda graph: graph.update({"y": graph.y.double()}), "differ in their attributes"),
        (lambda graph: graph.update({"z": 1}), "differ in their attributes"),
        (lambda graph: graph.update({"y": torch.ones(1, 3)}), "differ in dtype or shape"),
    ],
)
def test_shards_that_differ_are_read_item_by_item(edit, reason):
    dataset = Graphs(molecules(4)) + Graphs(list(map(edit, molecules(4))))
    assert_same_as_pyg(lambda: DataLoader(dataset, 4), torch.device("cpu"), reason=reason)


@pytest.mark.parametrize("wrong", [-(10**9), 1, 10**9])
def test_wrong_slices_are_left_to_pyg(wrong):
    dataset = Graphs(molecules())
    dataset.slices["x"][6] = wrong
    with pytest.raises((IndexError, RuntimeError), match=r"out of range|exceeds|non-negative"):
        list(PrefetchLoader(DataLoader(dataset, 4), "cpu"))


@pytest.mark.parametrize("start", [-1, 10**9, 2**63 - 1])
def test_the_kernel_copies_nothing_from_outside_the_storage(monkeypatch, start):
    batches, write = iter(PrefetchLoader(DataLoader(Graphs(molecules()), 4), "cpu")), cut.Cut.write

    def with_a_wrong_start(self, addresses):
        self.graphs[-1, 1:] = start
        write(self, addresses)

    monkeypatch.setattr(cut.Cut, "write", with_a_wrong_start)
    with pytest.raises(IndexError, match="outside its stored tensors"):
        next(batches)


@pytest.mark.parametrize("pad", [False, True])
@pytest.mark.parametrize("form", ["plain", "hetero"])
def test_each_tensor_that_is_cut_has_a_storage_of_its_own(device, form, pad):
    loader = DataLoader(Graphs(molecules(form=form)), 4, follow_batch=["x"])
    for batch in PrefetchLoader(loader, device, pad=pad):
        tensors = [v for store in batch.stores for v in store.values() if torch.is_tensor(v)]
        assert [t.untyped_storage().nbytes() for t in tensors] == [t.nbytes for t in tensors]
        assert len({t.data_ptr() for t in tensors}) == len(tensors)


def test_the_storage_may_move_in_mid_epoch():
    dataset = Graphs(molecules())
    expected, found = read(DataLoader(dataset, 4)), []
    dataset._data_list = None
    for batch in PrefetchLoader(DataLoader(dataset, 4), "cpu"):
        found.append(batch)
        dataset._data.share_memory_()
    assert same(read(found), expected)


def test_node_counts_may_be_numpys(device):
    graphs = [Data(y=torch.ones(1), num_nodes=n) for n in np.arange(300, 309)]
    assert_same_as_pyg(lambda: DataLoader(graphs, 4), device)


@pytest.mark.parametrize("holder", [Graphs, list])
@pytest.mark.parametrize("form", [np.array, tuple, torch.tensor], ids=lambda form: form.__name__)
def test_a_batch_of_indices_may_be_any_sequence(device, holder, form):
    dataset, batches = holder(molecules()), [form([4, 0, 2]), form([1]), form([5, 3])]
    assert_same_as_pyg(lambda: DataLoader(dataset, batch_sampler=batches), device)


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


@pytest.mark.parametrize("holder", [list, Graphs])
def test_objects_are_still_copied_by_the_workers(holder):
    graphs = holder(molecules(extras=["array"]))
    loader = PrefetchLoader(DataLoader(graphs, 4, num_workers=1), "cpu")
    for batch in loader:
        batch.array[3][:] = -1
    assert graphs[3].array.tolist() == [0, 1, 2]
    assert loader.stats.path == "collate"


def test_a_type_that_some_graphs_lack_is_an_error():
    graphs = [HeteroData({"a": {"x": torch.ones(2, 1)}}) for _ in range(3)]
    graphs[1]["a", "to", "a"].edge_index = torch.tensor([[0], [1]])
    with pytest.raises(ValueError, match="only some graphs have"):
        list(PrefetchLoader(DataLoader(graphs, 3), "cpu"))


@pytest.mark.parametrize("extra", [{"name": "a"}, {"size_hint": 2.5}, {"num_nodes": 1000}])
def test_large_batches_with_values_that_are_no_tensors(device, extra):
    graphs = [Data(x=torch.randn(1000, 64), **extra) for _ in range(16)]
    loader = PrefetchLoader(DataLoader(graphs, 8, num_workers=1), device)
    assert same(read(loader, device), read(DataLoader(graphs, 8)))
    assert loader.stats.path == "collate"


def test_own_transfer_of_large_batches_stays_on_the_callers_thread(device):
    threads = set()

    class Moving(PrefetchLoader):
        def non_blocking_transfer(self, batch):
            threads.add(threading.current_thread())
            return super().non_blocking_transfer(batch)

    graphs = [Data(x=torch.randn(1000, 64)) for _ in range(16)]
    assert len(list(Moving(DataLoader(graphs, 8, num_workers=1), device))) == 2
    assert threads == {threading.current_thread()}
