"""What GraphSAINT, ShaDow and HGT all do, bare and wrapped. Each has a file for its algorithm."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from support import graph, hetero_graph, read, same, seeded, through_a_file
from torch_geometric import loader as pyg

import pyg_prefetch
from pyg_prefetch import PrefetchLoader

pytestmark = pytest.mark.usefixtures("threads_for_tiny_batches")

# The class, its graph, and its arguments for an epoch of five batches.
CASES = {
    "node": ("GraphSAINTNodeSampler", graph, {"batch_size": 40, "num_steps": 5}),
    "edge": ("GraphSAINTEdgeSampler", graph, {"batch_size": 20, "num_steps": 5}),
    "walk": (
        "GraphSAINTRandomWalkSampler",
        graph,
        {"batch_size": 15, "walk_length": 2, "num_steps": 5, "sample_coverage": 2, "log": False},
    ),
    "shadow": (
        "ShaDowKHopSampler",
        graph,
        {"depth": 2, "num_neighbors": 3, "batch_size": 45, "shuffle": True},
    ),
    "hgt": (
        "HGTLoader",
        hetero_graph,
        {"num_samples": [8, 8], "input_nodes": "paper", "batch_size": 25, "shuffle": True},
    ),
}
each_loader = pytest.mark.parametrize("case", CASES)
each_algorithm = pytest.mark.parametrize("case", ["walk", "shadow", "hgt"])


def make(case, data=None, cls=None, **more):
    name, make_graph, arguments = CASES[case]
    torch.manual_seed(5)  # for GraphSAINT's norms
    cls = cls or getattr(pyg_prefetch, name)
    return cls(make_graph() if data is None else data, **(arguments | more))


def names_in(batch):
    return [(type(batch), list(store.keys())) for store in batch.stores]


def do_nothing(worker_id):
    pass


@each_loader
def test_bare_loader_is_one_of_pygs_and_repeats_with_its_seed(case):
    loader = make(case)
    assert isinstance(loader, getattr(pyg, CASES[case][0]))
    first, second = seeded(loader, epochs=2)
    assert len(first) == len(loader) == 5
    assert not same(first, second)
    assert same(seeded(loader), [first])


@each_loader
def test_same_batches_for_any_threads_and_device(device, case):
    loader = make(case)
    expected = seeded(PrefetchLoader(loader, "cpu", num_threads=0), epochs=2)
    assert not same(expected[0], expected[1])
    for options in ({"num_threads": 1}, {"num_threads": 6}, {"num_threads": 2, "depth": 5}):
        wrapped = PrefetchLoader(loader, device, **options)
        assert same(seeded(wrapped, device, epochs=2), expected)
        stats = wrapped.stats
        assert (stats.path, stats.sampler, stats.engine) == ("graph", "built-in", "host")
    assert names_in(next(iter(wrapped))) == names_in(next(iter(loader)))


@each_algorithm
@pytest.mark.parametrize("size", [2000, "1MB"])
def test_cache_serves_the_same_rows(gpu, case, size):
    data = CASES[case][1]()
    if case == "shadow":
        data.y = data.x + 1  # wide enough to be ranked, and read for the seeds alone
    loader = make(case, data)
    cached = PrefetchLoader(loader, gpu, feature_cache=size)
    assert same(seeded(cached, gpu), seeded(PrefetchLoader(loader, "cpu")))
    assert cached.stats.cache_hits > 0


@each_algorithm
def test_pad_says_why_it_cannot_apply(case):
    with pytest.raises(ValueError, match=r"pad=True cannot apply: .* no counts per hop"):
        PrefetchLoader(make(case), "cpu", pad=True)


@each_algorithm
def test_device_engine_says_why_it_cannot_apply(gpu, case):
    with pytest.raises(ValueError, match=r"engine='device' cannot apply: .* host engine only"):
        PrefetchLoader(make(case), gpu, engine="device")


@each_loader
def test_resumes_in_the_middle_of_an_epoch(case):
    wrapped = PrefetchLoader(make(case), "cpu", num_threads=3)
    batches = iter(wrapped)
    next(batches), next(batches)
    state = through_a_file(wrapped.state_dict())
    rest = [read(batches), read(wrapped)]

    resumed = PrefetchLoader(make(case), "cpu", num_threads=0)
    resumed.load_state_dict(state)
    assert len(rest[0]) == 3
    assert same([read(resumed), read(resumed)], rest)


@pytest.mark.parametrize(
    ("case", "change", "name"),
    [
        ("node", {"batch_size": 41}, "number of draws"),
        ("walk", {"walk_length": 3}, "walk_length"),
        ("shadow", {"replace": True}, "replace"),
        ("shadow", {"node_idx": torch.arange(200).flip(0)}, "seed checksum"),
        ("hgt", {"num_samples": [8, 9]}, "num_samples"),
    ],
)
def test_state_of_other_settings_is_refused(case, change, name):
    state = PrefetchLoader(make(case), "cpu").state_dict()
    with pytest.raises(ValueError, match=f"does not match this loader: its {name}"):
        PrefetchLoader(make(case, **change), "cpu").load_state_dict(state)


@each_loader
def test_pickles_and_copies_give_the_same_batches(case):
    for loader in (make(case), PrefetchLoader(make(case), "cpu")):
        expected = seeded(loader)
        assert same(seeded(pickle.loads(pickle.dumps(loader))), expected)
        assert same(seeded(copy.deepcopy(loader)), expected)
        assert b"pyg_prefetch._" not in pickle.dumps(loader)


@each_algorithm
def test_forked_workers(case):
    (batches,) = seeded(make(case, num_workers=2, shuffle=False))
    assert len(batches) == 5
    assert not same(batches[0], batches[1])

    expected = seeded(PrefetchLoader(make(case), "cpu"))
    for more in ({}, {"worker_init_fn": do_nothing}):  # only the second starts them
        assert same(seeded(PrefetchLoader(make(case, num_workers=2, **more), "cpu")), expected)


def call_seeded(work):
    function, argument = work
    torch.manual_seed(0)
    return function(argument)


@pytest.mark.one_environment
def test_spawned_workers():
    """All that a worker may be asked to run goes to one, since each takes seconds to start."""
    loaders = {case: make(case) for case in CASES}
    work = [(loader.collate_fn, [3]) for loader in loaders.values()]
    options = {"num_workers": 1, "multiprocessing_context": "spawn", "timeout": 120}
    spawned = torch.utils.data.DataLoader(work, None, collate_fn=call_seeded, **options)
    assert same(read(spawned), read(map(call_seeded, work)))


@pytest.mark.parametrize(
    ("case", "method"),
    [
        ("node", "_sample_nodes"),
        ("edge", "__getitem__"),
        ("walk", "_collate"),
        ("walk", "__iter__"),
        ("shadow", "__collate__"),
        ("shadow", "collate_fn"),
        ("hgt", "filter_fn"),
    ],
)
def test_subclass_that_overrides_a_method_takes_the_ordinary_path(device, case, method):
    base, calls = getattr(pyg_prefetch, CASES[case][0]), []

    def overriding(self, *args):
        calls.append(method)
        return getattr(base, method)(self, *args)

    loader = make(case, cls=type("Mine", (base,), {method: overriding}))
    wrapped = PrefetchLoader(loader, device)
    batches = seeded(wrapped, device)
    assert calls
    assert (wrapped.stats.path, wrapped.stats.reason) == ("ordinary", f"Mine overrides {method}")
    assert same(batches, seeded(loader))

    unchanged = make(case, cls=type("Mine", (base,), {}))
    assert PrefetchLoader(unchanged, device).stats.path == "graph"


@each_algorithm
@pytest.mark.parametrize("wrap", [lambda loader: loader, PrefetchLoader], ids=["bare", "wrapped"])
def test_replaced_features_show_in_the_next_epoch(case, wrap):
    loader = wrap(make(case))
    next(iter(loader))
    store = loader.data.node_stores[0]
    store.x = torch.ones(len(store.x), 2)
    for batch in loader:
        assert batch.node_stores[0].x.eq(1).all()


@each_algorithm
def test_bare_loader_holds_no_replaced_features(case):
    loader = make(case)
    read(loader)
    store = loader.data.node_stores[0]
    old = weakref.ref(store.x)
    store.x = store.x + 1
    gc.collect()
    assert old() is None


@pytest.mark.parametrize("case", ["walk", "shadow"])
@pytest.mark.parametrize("wrap", [iter, PrefetchLoader])
@pytest.mark.parametrize("name", ["x", "edge_attr"])
def test_rows_of_a_graph_that_has_grown_are_an_error(case, wrap, name):
    loader = make(case)
    read(loader)
    data = loader.data
    data[name] = torch.cat([data[name], data[name]])
    if name == "edge_attr":
        data.edge_index = torch.cat([data.edge_index, data.edge_index.flip(0)], dim=1)
    with pytest.raises(ValueError, match=f"'{name}' has .* Make a new loader"):
        list(wrap(loader))


@each_algorithm
def test_graph_is_left_as_it_was(case):
    data = CASES[case][1]()
    before = read([data])
    loader = make(case, data)
    read(loader), read(PrefetchLoader(loader, "cpu"))
    assert same(read([data]), before)


@each_loader
def test_edge_out_of_range_is_an_error(case):
    data = CASES[case][1]()
    data.edge_stores[0].edge_index[0, 7] = 200
    with pytest.raises(IndexError, match="starts at node 200, which is out of range"):
        make(case, data)


@each_algorithm
def test_feature_of_the_wrong_length_is_an_error(case):
    data = CASES[case][1]()
    data.edge_stores[0].edge_attr = data.edge_stores[0].edge_attr[1:]
    with pytest.raises(ValueError, match=r"'edge_attr'.* rows, but there are"):
        iter(PrefetchLoader(make(case, data), "cpu"))


@pytest.mark.parametrize(
    ("case", "data", "change", "error", "message"),
    [
        ("node", hetero_graph(), {}, TypeError, "needs a Data, not a HeteroData"),
        ("node", graph(edges=0), {}, ValueError, "cannot draw from 200 nodes and 0 edges"),
        ("node", graph(node_norm=torch.ones(200)), {}, ValueError, "has 'node_norm'"),
        ("edge", None, {"batch_size": 0}, ValueError, "batch_size must be at least 1"),
        ("edge", None, {"batch_size": 2.5}, TypeError, "batch_size must be an integer"),
        ("walk", None, {"num_steps": 0}, ValueError, "num_steps must be at least 1"),
        ("walk", None, {"walk_length": -1}, ValueError, "walk_length must be at least 0"),
        ("shadow", graph().update({"edge_index": None}), {}, ValueError, "edge_index or an adj_t"),
        ("shadow", None, {"num_neighbors": -1}, ValueError, "num_neighbors must be at least 0"),
        ("shadow", None, {"num_neighbors": [3, 3]}, TypeError, "num_neighbors must be an integer"),
        ("shadow", None, {"node_idx": torch.tensor([200])}, IndexError, "node_idx has node 200"),
        ("shadow", None, {"node_idx": torch.ones(200)}, TypeError, "ids must be integers"),
        ("shadow", None, {"node_idx": torch.ones(9).bool()}, ValueError, "mask of 9 entries"),
        ("shadow", None, {"node_idx": torch.ones(2, 2).long()}, ValueError, "has shape"),
        ("hgt", graph(), {}, TypeError, "needs a HeteroData, not a Data"),
        ("hgt", None, {"input_nodes": "user"}, ValueError, "unknown node type 'user'"),
        ("hgt", None, {"num_samples": {"paper": [1]}}, ValueError, "Give each a list"),
        ("hgt", None, {"num_samples": 8}, TypeError, "a count per round"),
        ("hgt", None, {"num_samples": [-1]}, ValueError, "num_samples must be at least 0"),
        (
            "hgt",
            None,
            {"num_samples": {"paper": [1], "author": [1, 1], "venue": [1]}},
            ValueError,
            "lists of one length",
        ),
        ("hgt", None, {"is_sorted": True}, ValueError, "is_sorted=True"),
    ],
)
def test_bad_arguments_are_errors_at_once(case, data, change, error, message):
    with pytest.raises(error, match=message):
        make(case, data, **change)
