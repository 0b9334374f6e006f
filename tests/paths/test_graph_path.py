"""The graph path gives the bare loader's batches, whichever sampler it uses."""

import gc
import itertools
import multiprocessing
import os
import threading
from functools import partial

import numpy as np
import psutil
import pytest
import torch
import torch.nn.functional as F
from support import (
    WITH_PYG_LIB,
    WRITES,
    graph,
    hetero_graph,
    needs_pyg_lib,
    needs_torch_sparse,
    our_threads,
    read,
    same,
    seeded,
)
from torch.utils.data import BatchSampler, RandomSampler, SequentialSampler, SubsetRandomSampler
from torch_geometric.data import Data
from torch_geometric.loader import HGTLoader, LinkNeighborLoader, NeighborLoader
from torch_geometric.sampler import NegativeSampling

import pyg_prefetch
from pyg_prefetch import NeighborSampler, PrefetchLoader
from pyg_prefetch._internals import forget_workers
from pyg_prefetch._large_graph.features import feature as gather
from pyg_prefetch._large_graph.layout import Layout
from pyg_prefetch._order import sampled as order
from pyg_prefetch._prefetch import memory

CPU = torch.device("cpu")


class MyData(Data):
    def __cat_dim__(self, key, value, *args, **kwargs):
        assert threading.current_thread() is threading.main_thread()
        return 1 if key == "sideways" else super().__cat_dim__(key, value, *args, **kwargs)


def rich_graph():
    torch.manual_seed(0)
    data = MyData(**graph(width=300).to_dict(), num_nodes=200, name="g", scale=torch.ones(2))
    data.n_id = torch.arange(200).flip(0)
    data.batch = torch.zeros(200)
    data.sideways = torch.randn(3, 200)
    data.half_x, data.mask = data.x.bfloat16()[:, 5:9], data.y > 2
    data.strided, data.cube = data.x[:, ::50], torch.randn(200, 2, 3, dtype=torch.cfloat)
    data.array, data.nothing = np.arange(400, dtype=np.int16).reshape(200, 2), torch.ones(200, 0)
    data.wide = torch.arange(600).view(3, 200).to(torch.uint16).t()
    data.edge_label_index = data.edge_index[:, :9]
    return data


def jitter(batch):
    assert batch.x.is_cpu
    batch.x = batch.x + torch.rand(1)
    return batch


def drop_an_edge(out):
    keep = torch.randperm(len(out.row))[1:]
    out.row, out.col, out.edge = out.row[keep], out.col[keep], out.edge[keep]
    return out


PAIRS = graph().edge_index[:, :120]
LINK = {"cls": LinkNeighborLoader, "edge_label_index": PAIRS}
HETERO_LINK = {"cls": LinkNeighborLoader, "data": hetero_graph, "edge_label_index": WRITES}
CASES = {
    "plain": {},
    "rich": {"data": rich_graph},
    "mask": {"input_nodes": torch.arange(200) % 3 == 0, "drop_last": True},
    "subset": {"sampler": SubsetRandomSampler(range(50, 170)), "shuffle": False},
    "bidirectional": {"subgraph_type": "bidirectional"},
    "hetero": {"data": hetero_graph, "input_nodes": "paper"},
    "hetero-bidirectional": {**HETERO_LINK, "subgraph_type": "bidirectional"},
    "link": {**LINK, "edge_label": torch.arange(120)},
    "binary": {**LINK, "neg_sampling": NegativeSampling("binary", 0.5)},
    "triplet": {**LINK, "data": rich_graph, "neg_sampling": NegativeSampling("triplet", 2)},
    "hetero-binary": {**HETERO_LINK, "neg_sampling": "binary"},
    "hetero-triplet": {**HETERO_LINK, "neg_sampling": "triplet"},
    "new-edge-type": {**HETERO_LINK, "edge_label_index": (("paper", "new", "paper"), PAIRS % 99)},
    "workers": {"num_workers": 2, "filter_per_worker": True},
    "persistent": {"num_workers": 1, "filter_per_worker": False, "persistent_workers": True},
}
RANDOM_USER_CODE = {
    "transform": {"transform": jitter},
    "hook": {"transform_sampler_output": drop_an_edge},
    "both": {"transform": jitter, "transform_sampler_output": drop_an_edge},
    "hook-in-workers": {"transform_sampler_output": drop_an_edge, "num_workers": 1},
    "transform-after-workers": {"transform": jitter, "num_workers": 1, "filter_per_worker": False},
}
pytestmark = [
    pytest.mark.filterwarnings("ignore:Cannot convert to bidirectional"),
    pytest.mark.usefixtures("threads_for_tiny_batches", "host_engine_on_the_simulator"),
]


def make(data=graph, cls=NeighborLoader, own_sampler=False, **options):
    data = data()
    if own_sampler:
        kind = options.get("subgraph_type", "directional")
        options["neighbor_sampler"] = NeighborSampler(data, [3, 2], kind)
    return cls(data, [3, 2], **{"batch_size": 32, "shuffle": True, **options})


def assert_same_as_bare(make_loader, device, path="graph", **options):
    wrapped = PrefetchLoader(make_loader(), device, **options)
    bare = make_loader()
    assert same(seeded(wrapped, device, epochs=2), seeded(bare, CPU, epochs=2))
    assert wrapped.stats.path == path
    forget_workers(bare)  # or a later test would stall as the collector ends them
    return wrapped


@pytest.mark.parametrize("case", CASES)
def test_same_batches_bit_for_bit(device, case):
    path = "ordinary" if "num_workers" in CASES[case] else "graph"
    assert_same_as_bare(lambda: make(**CASES[case], own_sampler=True), device, path)


@pytest.mark.parametrize("case", ["rich", "hetero", "binary"])
@pytest.mark.filterwarnings("ignore:feature_cache has no effect")
@pytest.mark.parametrize("options", [{"feature_cache": "3kB"}, {"background": True}])
def test_same_batches_through_the_kernel_and_recycled_memory(device, case, options, monkeypatch):
    monkeypatch.setattr(gather, "KERNEL_FROM", 1)
    monkeypatch.setattr(memory, "_MIN_RECYCLED_BYTES", 1)
    assert_same_as_bare(lambda: make(**CASES[case], own_sampler=True), device, **options)


@needs_pyg_lib
@pytest.mark.parametrize(
    "options",
    [
        *RANDOM_USER_CODE.values(),
        {"disjoint": True},
        {"time_attr": "y"},
        {
            "data": lambda: graph(w=torch.rand(1500, generator=torch.Generator())),
            "weight_attr": "w",
        },
        {**LINK, "time_attr": "y", "edge_label_time": torch.full((120,), 3)},
        {"subgraph_type": "induced"},
    ],
    ids=lambda options: "-".join(options),
)
def test_without_fast_sampling_the_batches_are_pygs_own(device, options):
    wrapped = assert_same_as_bare(lambda: make(**options), device, "ordinary", fast_sampling=False)
    assert wrapped.stats.sampler == "PyG"


@needs_torch_sparse
def test_pygs_hgt_loader_is_refused_where_its_edge_attributes_are_wrong(device):
    data = hetero_graph()
    assert_same_as_bare(lambda: HGTLoader(data, [6], "paper", batch_size=30), device, "ordinary")
    data[WRITES].edge_index[1, :60] = 0
    with pytest.raises(ValueError, match="Import HGTLoader from pyg_prefetch"):
        list(PrefetchLoader(HGTLoader(data, [6], "paper"), device))


@pytest.mark.parametrize("case", ["plain", "hetero-triplet", "transform", "hook", "lazy-sampler"])
@pytest.mark.parametrize("forever", [False, True])
def test_repeatable_for_any_threads_and_depth_beside_dropout(device, case, forever):
    class Lazy:
        def __iter__(self):
            return (torch.randint(200, (8,)).tolist() for _ in range(5))

    lazy = {"batch_sampler": Lazy(), "batch_size": 1, "shuffle": False}

    def run(**options):
        loader = make(**{**CASES, **RANDOM_USER_CODE, "lazy-sampler": lazy}[case])
        loader = PrefetchLoader(loader, device, fast_sampling=True, **options)
        torch.manual_seed(0)
        batches = loader.cycle() if forever else itertools.chain.from_iterable([loader] * 3)
        return read((b, F.dropout(torch.ones(9))) for b in itertools.islice(batches, 15))

    expected = run(num_threads=0)
    for threads, depth in [(1, 1), (3, 2), (2, 9)]:
        assert same(run(num_threads=threads, depth=depth), expected)


@pytest.mark.parametrize("case", ["plain", "binary"])
def test_generator_alone_decides_and_workers_change_nothing(device, case):
    def run(seed, **more):
        loader = make(**CASES[case], generator=torch.Generator().manual_seed(5), **more)
        return seeded(PrefetchLoader(loader, device, fast_sampling=True), epochs=2, seed=seed)

    assert same(run(1), run(2, num_workers=2, persistent_workers=True))


def test_shuffle_is_the_bare_loaders_and_the_loader_is_untouched(device):
    loader = make()
    before = dict(vars(loader)), dict(loader.data.items())
    torch.manual_seed(3)
    order = [b.input_id for b in PrefetchLoader(loader, device, fast_sampling=True)]
    torch.manual_seed(3)
    assert same(order, list(torch.utils.data.DataLoader(range(200), 32, shuffle=True)))
    for old, new in zip(before, (vars(loader), dict(loader.data.items())), strict=True):
        assert {k: id(v) for k, v in old.items()} == {k: id(v) for k, v in new.items()}


@pytest.mark.small_graphs
@pytest.mark.parametrize("fast_sampling", [True, pytest.param(False, marks=needs_pyg_lib)])
@pytest.mark.parametrize("case", ["rich", "hetero-triplet", "transform", "both"])
def test_small_graph_on_the_cpu_starts_no_thread_and_is_the_same(case, fast_sampling):
    def wrap(**options):
        loader = make(**{**CASES, **RANDOM_USER_CODE}[case])
        return PrefetchLoader(loader, "cpu", fast_sampling=fast_sampling, **options)

    assert not any(our_threads() for _ in wrap())
    assert same(seeded(wrap(), epochs=2), seeded(wrap(num_threads=2), epochs=2))


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("size", [1, 4, 10, 11])
@pytest.mark.parametrize("kind", ["sequential", "random", "generator", "fewer", "replacement"])
def test_order_and_draws_are_those_of_torchs_samplers(kind, size, drop_last):
    def run(iterate):
        torch.manual_seed(0)
        options = {
            "generator": {"generator": torch.Generator().manual_seed(1)},
            "fewer": {"num_samples": 7},
            "replacement": {"replacement": True},
        }
        cls = SequentialSampler if kind == "sequential" else RandomSampler
        sampler = BatchSampler(cls(range(10), **options.get(kind, {})), size, drop_last)
        return [[list(batch) for batch in iterate(sampler)] for _ in range(3)], torch.rand(1)

    assert run(lambda sampler: order.batches_of(sampler, None)) == run(iter)


def test_weighted_negatives(device):
    weights = {"src_weight": torch.eye(200)[7], "dst_weight": torch.eye(200)[9]}
    loader = make(**LINK, neg_sampling=NegativeSampling("binary", 1, **weights))
    batch = next(iter(PrefetchLoader(loader, device, fast_sampling=True))).cpu()
    assert batch.n_id[batch.edge_label_index[:, 32:]].unique(dim=1).tolist() == [[7], [9]]


def test_built_in_sampler_is_the_default():
    loader = PrefetchLoader(make())
    assert same(seeded(loader), seeded(PrefetchLoader(make(), fast_sampling=True)))
    assert (loader.stats.path, loader.stats.sampler) == ("graph", "built-in")
    ours = PrefetchLoader(make(cls=pyg_prefetch.NeighborLoader), fast_sampling=False)
    assert same(seeded(ours), seeded(loader))
    if not WITH_PYG_LIB:
        with pytest.raises(ImportError, match="pyg-lib"):
            list(PrefetchLoader(make(), fast_sampling=False))


def note_process(batch):
    batch.process = os.getpid()
    return batch


def fail(_):
    raise AssertionError("a worker has started")


@pytest.mark.parametrize("cls", [NeighborLoader, pyg_prefetch.NeighborLoader])
@pytest.mark.parametrize("case", ["plain", "hook"])
def test_graph_path_starts_no_workers(device, cls, case):
    options = {**CASES, **RANDOM_USER_CODE}[case]
    loader = make(cls=cls, num_workers=2, worker_init_fn=fail, **options)
    fast_sampling = True if cls is NeighborLoader and options else None
    wrapped = PrefetchLoader(loader, device, fast_sampling=fast_sampling)
    assert (len(list(wrapped)), wrapped.stats.path) == (7, "graph")


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_pygs_loader_keeps_the_workers_that_run_its_transform_and_can_resume(context):
    def wrap(**options):
        loader = make(transform=note_process, num_workers=1, multiprocessing_context=context)
        return PrefetchLoader(loader, "cpu", **options)

    loader, on_threads = wrap(), wrap(fast_sampling=True)
    batches = iter(loader)
    assert next(batches).process != os.getpid()
    assert (loader.stats.path, loader.stats.sampler) == ("ordinary", "built-in")
    on_threads.load_state_dict(state := loader.state_dict())
    rest = [batch.e_id for batch in batches]
    loader.load_state_dict(state)
    assert same([batch.e_id for batch in on_threads], rest)
    assert same([batch.e_id for batch in loader], rest)


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("workers", [0, 1])
def test_threads_of_transform_and_gather(device, monkeypatch, background, workers):
    gathers, transforms, original = set(), set(), Layout.gather

    def noted(*args):
        gathers.add(threading.current_thread().name)
        return original(*args)

    def transform(batch):
        transforms.add(threading.current_thread().name)
        assert torch.equal(batch.x, graph().x[batch.n_id])
        return batch

    monkeypatch.setattr(Layout, "gather", noted)
    loader = make(transform=transform, num_workers=workers)
    options = {"fast_sampling": True, "background": background, "num_threads": 2}
    assert len(read(PrefetchLoader(loader, device, **options), device)) == 7
    assert gathers == {"pyg_prefetch-pool"}
    assert transforms == {"pyg_prefetch-background" if background else "MainThread"}


class OwnCollate(NeighborLoader):
    def collate_fn(self, index):
        return super().collate_fn(index)


@pytest.mark.parametrize("closed", [True, False], ids=["closed", "dropped"])
@pytest.mark.parametrize(
    ("options", "path"),
    [
        ({"transform": jitter}, "ordinary"),
        ({"transform_sampler_output": drop_an_edge}, "ordinary"),
        ({"cls": OwnCollate}, "ordinary"),
    ],
    ids=["transform", "hook", "whole batches"],
)
def test_our_persistent_workers_do_not_wait_for_the_collector(device, options, path, closed):
    """It would stall whichever thread it runs in, for 5 seconds per worker."""
    list(PrefetchLoader(make(), device, fast_sampling=True))  # compiling leaves cycles of frames
    loader = make(num_workers=1, persistent_workers=True, **options)
    others = set(multiprocessing.active_children())
    gc.disable()
    try:
        wrapped = PrefetchLoader(loader, device)
        assert len(list(wrapped)) == 7
        assert wrapped.stats.path == path
        (worker,) = set(multiprocessing.active_children()) - others
        if closed:
            wrapped.close()
        else:
            del wrapped
        assert not worker.is_alive()
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "options", [{}, {"background": True}, {"num_threads": 0}], ids=lambda o: "".join(o)
)
@pytest.mark.parametrize("transform", [None, jitter])
@pytest.mark.parametrize("depth", [1, 3])
def test_bounded_and_ends_cleanly(device, options, transform, depth):
    pulled = []

    class Counting:
        def __iter__(self):
            return (pulled.append(i) or [i] for i in range(99))

    loader = make(batch_sampler=Counting(), batch_size=1, shuffle=False, transform=transform)
    for i, _ in enumerate(
        PrefetchLoader(loader, device, fast_sampling=True, depth=depth, **options)
    ):
        assert len(pulled) <= i + 1 + depth
        if i == 9:
            break
    assert not our_threads()


@pytest.mark.parametrize("where", ["host", "device"])
def test_learned_features_are_fresh_and_get_their_gradient(device, where):
    data = graph()
    data.x = weight = torch.nn.Parameter(data.x.to(device if where == "device" else CPU))
    for batch in PrefetchLoader(make(lambda: data), device, fast_sampling=True, depth=4):
        rows = batch.n_id.to(weight.device)
        assert torch.equal(batch.x, weight[rows].to(device))
        batch.x.sum().backward()
        assert torch.equal(weight.grad[:, 0].cpu(), torch.bincount(rows.cpu(), minlength=200) * 1.0)
        weight.data -= weight.grad
        weight.grad = None


def test_features_on_the_device_stay_there(gpu):
    expected = seeded(make(own_sampler=True))
    loader = make(own_sampler=True)
    loader.data.x = loader.data.x.to(gpu)
    wrapped = PrefetchLoader(loader, gpu, keep_on_host="n_id")
    assert same(seeded(wrapped), expected)
    batch = next(iter(wrapped))
    assert (batch.x.device, batch.n_id.device) == (gpu, CPU)


@pytest.mark.parametrize("columns", [slice(None), slice(3, 900), slice(None, None, 2)])
def test_memmap_larger_than_memory(device, tmp_path, columns):
    rows = 2 * psutil.virtual_memory().total // 2**20  # of a megabyte each, in a sparse file
    x = np.memmap(tmp_path / "x", np.float32, "w+", shape=(rows, 2**18))
    x[:40, 4] = np.arange(40)
    x = np.memmap(tmp_path / "x", np.float32, "r", shape=x.shape)[:, columns]
    data = Data(x=x, edge_index=graph(40, 100).edge_index)
    loader = NeighborLoader(data, [1], torch.arange(12), batch_size=4)
    for batch in list(PrefetchLoader(loader, device, fast_sampling=True)):
        assert np.array_equal(batch.x.cpu(), x[batch.n_id.tolist()])


@pytest.mark.parametrize("width", [1, 8, 63, 400, 1000, 9000])
@pytest.mark.parametrize("uncached_from", [0, 2**62])
def test_gather_kernel_on_rows_of_any_width(width, uncached_from, monkeypatch):
    monkeypatch.setattr("pyg_prefetch._kernels.gather.UNCACHED_FROM", uncached_from)
    table = torch.randint(256, (2**20 // width + 1, width), dtype=torch.uint8)
    ids = torch.randint(len(table), (min(2**22 // width + 3, 2**19),))
    column = gather.HostFeature("x", table)
    assert torch.equal(column.gather(ids, partial(memory.Recycler().allocate, 1)), table[ids])
    with pytest.raises(IndexError, match="Id -1"):
        column.gather(torch.tensor([0, -1]), memory.allocate_pageable)


def test_recycler_reuses_a_block_only_once_every_view_is_gone():
    allocate = partial(memory.Recycler().allocate, 2)
    first = allocate("x", (2**18,), torch.float32)
    address, view = first.data_ptr(), first[5:].numpy()
    del first
    second = allocate("x", (2**18,), torch.float32)
    assert second.data_ptr() != address
    del view
    assert allocate("x", (2**18,), torch.float32).data_ptr() == address


def test_changes_between_epochs_are_seen(device):
    loader = make()
    wrapped = PrefetchLoader(loader, device, fast_sampling=True)
    next(iter(wrapped))
    loader.data.x, loader.node_sampler.num_neighbors = torch.ones(200, 1), [0]
    assert next(iter(wrapped)).x.tolist() == [[1]] * 32


@pytest.mark.parametrize("step", ["filter_fn", "collate_fn", "__iter__"])
def test_subclass_that_overrides_a_step_takes_the_ordinary_path(device, step):
    calls = []

    def override(self, *args):
        calls.append(threading.current_thread())
        return getattr(NeighborLoader, step)(self, *args)

    cls = type("Custom", (NeighborLoader,), {step: override})
    wrapped = assert_same_as_bare(lambda: make(cls=cls, own_sampler=True), device, "ordinary")
    assert wrapped.stats.reason == f"Custom overrides {step}"
    calls.clear()
    assert len(list(PrefetchLoader(make(cls=cls), device, fast_sampling=True))) == 7
    assert set(calls) == {threading.current_thread()}


def test_custom_sampler_is_never_replaced(device):
    class Custom(NeighborSampler):
        pass

    def custom():
        return make(neighbor_sampler=Custom(graph(), [1]))

    assert_same_as_bare(custom, device, "ordinary")
    with pytest.raises(ValueError, match="Custom"):
        PrefetchLoader(custom(), fast_sampling=True)


def test_graph_with_its_own_to_is_moved_by_it(gpu):
    class Partial(Data):
        def to(self, device, non_blocking=False):
            return super().to(device, "x", non_blocking=non_blocking)

    loader = make(lambda: Partial(**graph().to_dict()))
    got = [(b.x + 0, b.n_id) for b in PrefetchLoader(loader, gpu, fast_sampling=True)]
    assert all(n_id.is_cpu and torch.equal(x.cpu(), graph().x[n_id]) for x, n_id in got)


def test_device_without_streams():
    batch = next(iter(PrefetchLoader(make(), "meta", fast_sampling=True)))
    assert (batch.x.is_meta, batch.edge_index.is_meta) == (True, True)


def test_own_generator_after_a_break_does_not_depend_on_depth(device):
    def run(depth):
        loader = make(generator=torch.Generator().manual_seed(0))
        loader = PrefetchLoader(loader, device, fast_sampling=True, depth=depth)
        next(iter(loader))
        return read(loader)

    assert same(run(1), run(20))


@pytest.mark.parametrize("learned", [False, True])
def test_features_replaced_in_mid_epoch_are_seen(device, learned):
    data, seen = graph(), []
    data.x = torch.zeros(200, 1, requires_grad=learned)
    loader = PrefetchLoader(make(lambda: data), device, fast_sampling=True, depth=2)
    for i, batch in enumerate(loader):
        seen.append(batch.x.detach().max())
        data.x = torch.full((200, 1), i + 1.0, requires_grad=learned)
    assert [int(x) for x in seen] == list(range(7))


def test_property_setter_takes_the_ordinary_path(device):
    class Renaming(Data):
        n_id = property(None, lambda self, ids: self.__setitem__("ids", ids))

    def renaming():
        return make(lambda: Renaming(**graph().to_dict()), own_sampler=True)

    assert_same_as_bare(renaming, device, "ordinary")


def test_two_iterators_share_persistent_workers_as_when_bare(device):
    with PrefetchLoader(
        make(num_workers=1, persistent_workers=True, transform=jitter), device
    ) as loader:
        first, second = iter(loader), iter(loader)  # the second starts the workers' epoch again
        seeds = [batch.input_id for batch in itertools.chain([next(second)], first, second)]
    assert sorted(torch.cat(seeds).tolist()) == list(range(200))


@pytest.mark.parametrize("transform", [None, jitter])
def test_no_batch_is_lost_to_a_timeout(device, monkeypatch, transform):
    gate, original = threading.Event(), Layout.gather
    monkeypatch.setattr(Layout, "gather", lambda *args: gate.wait(60) and original(*args))
    options = {"fast_sampling": True, "depth": 3, "timeout": 0.5}
    batches = iter(PrefetchLoader(make(transform=transform), device, **options))
    with pytest.raises(TimeoutError, match="a thread to sample, gather"):
        next(batches)
    gate.set()
    assert len(list(batches)) == 7


@pytest.mark.parametrize("case", ["plain", "hetero-triplet", "transform"])
def test_inherited_workers_do_not_start_and_change_no_batch(device, case, monkeypatch):
    def run(**more):
        loader = make(**{**CASES, **RANDOM_USER_CODE}[case], num_workers=2, **more)
        torch.manual_seed(0)
        batches = iter(PrefetchLoader(loader, device, fast_sampling=True))
        torch.rand(1)  # with workers, a loader has drawn its epoch by now
        return read(batches)

    in_workers = run(worker_init_fn=int)
    monkeypatch.setattr("os.fork", None)
    assert same(run(), in_workers)


@pytest.mark.small_graphs
@pytest.mark.parametrize(("batch_size", "has_threads"), [(8, False), (512, True)])
def test_threads_follow_the_size_of_a_batch(batch_size, has_threads):
    data = graph(3000, 90_000, width=600)
    options = {
        "batch_size": batch_size,
        "neighbor_sampler": NeighborSampler(data, [10, 5], disjoint=True),
    }
    iter(loader := PrefetchLoader(NeighborLoader(data, [], **options), "cpu"))
    assert bool(loader.stats.threads) == has_threads


def test_a_batch_sampler_is_not_asked_for_its_length(device):
    class Uneven:
        batch_size = (1, 3)

        def __iter__(self):
            return iter([[0], [1, 2, 3]])

        def __len__(self):
            raise RuntimeError("It cannot be known")

    loader = make(batch_sampler=Uneven(), batch_size=1, shuffle=False)
    assert [b.batch_size for b in PrefetchLoader(loader, device, fast_sampling=True)] == [1, 3]


@pytest.mark.parametrize("whose", ["loader", "wrapper"])
def test_background_transform_gets_what_the_step_wrote(device, whose):
    data = graph(h=torch.zeros(200, 1))
    transforms = {whose: lambda batch: batch.update({"seen": batch.h + 0})}
    inner = NeighborLoader(data, [2], batch_size=40, transform=transforms.get("loader"))
    loader = PrefetchLoader(inner, device, background=True, transform=transforms.get("wrapper"))
    seen = []
    for batch in loader:
        seen += batch.seen.unique().tolist()
        data.h += 1
    assert seen == [0, 1, 2, 3, 4]
    assert loader.stats.batches == 5


class Filtering(NeighborLoader):
    def filter_fn(self, out):
        return super().filter_fn(out)


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("cls", [NeighborLoader, Filtering])
def test_a_loaders_transform_may_refill_a_buffer(device, cls, background):
    buffer = torch.zeros(20_000, dtype=torch.long, pin_memory=device.type != "cpu")

    def refill(batch):
        return batch.update({"first": buffer.fill_(batch.n_id[0])})

    inner = cls(graph(), [2], batch_size=40, transform=refill)
    firsts = [
        batch.first[-1:].clone() for batch in PrefetchLoader(inner, device, background=background)
    ]
    assert torch.cat(firsts).tolist() == [0, 40, 80, 120, 160]


def test_the_wrappers_transform_leaves_alone_what_the_loaders_has_kept():
    kept = []
    inner = NeighborLoader(graph(), [2], batch_size=200, transform=lambda b: kept.append(b.x) or b)
    (batch,) = PrefetchLoader(inner, "cpu", transform=lambda b: b.update({"x": b.x.zero_()}))
    assert (bool(batch.x.any()), bool(kept[0].any())) == (False, True)
