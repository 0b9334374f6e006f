"""Disjoint, temporal, weighted and induced sampling."""

import itertools
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare
from support import (
    WRITES,
    graph,
    hetero_graph,
    needs_pyg_lib,
    needs_torch_sparse,
    read,
    repeatable,
    same,
    seeded,
)
from torch_geometric import loader as pyg
from torch_geometric.data import Data
from torch_geometric.sampler import NegativeSampling

from pyg_prefetch import LinkNeighborLoader, NeighborLoader, PrefetchLoader
from pyg_prefetch._large_graph import host_engine as host
from pyg_prefetch._large_graph.graph import times

pytestmark = pytest.mark.usefixtures("threads_for_tiny_batches", "host_engine_on_the_simulator")
QUICK = repeatable(120)


def timed(hetero, level):
    """Distinct times, on the nodes or the edges of all types but one. Every edge has a weight."""
    data, generator = hetero_graph() if hetero else graph(), torch.Generator().manual_seed(1)
    for store in data.edge_stores:  # or two edges from one source would tie
        store.edge_index, store.edge_attr = store.edge_index.unique(dim=1).contiguous(), None
        store.w = torch.rand(store.num_edges, generator=generator)
    stores = data.node_stores if level == "node" else data.edge_stores
    untimed = data["venue"] if level == "node" and hetero else hetero and stores[2]
    for store in (each for each in stores if each is not untimed):
        count = store.num_nodes if level == "node" else store.num_edges
        store.time = torch.randperm(count, generator=generator) * (1500 // count)
    return data


def sets_of(batch):
    """What a batch means, whatever the order of its nodes and edges."""
    stores = dict(batch.node_items()) if hasattr(batch, "node_items") else {None: batch}
    nodes = {
        kind: list(
            zip(
                s["batch"].tolist() if "batch" in s else itertools.repeat(0),
                s.n_id.tolist(),
                strict=False,
            )
        )
        for kind, s in stores.items()
    }
    found = {kind: sorted(ids) for kind, ids in nodes.items()}
    for kind, store in batch.edge_items() if None not in stores else [((None, None), batch)]:
        ends = zip(*store.edge_index.tolist(), store.e_id.tolist(), strict=True)
        found[kind] = sorted((nodes[kind[0]][s], nodes[kind[-1]][t], e) for s, t, e in ends)
    rest = [
        (name, value.tolist() if torch.is_tensor(value) else value)
        for store in batch.stores
        for name, value in store.items()
        if name.startswith(("num_sampled", "seed_time", "edge_label", "input_id"))
    ]
    return found, [list(store) for store in batch.stores], rest


def both(hetero, link, data, fanout, **options):
    seeds = torch.arange(0, 60, 3)
    if link:
        pairs = torch.stack([seeds, seeds + 1])
        given, time = (WRITES, pairs) if hetero else pairs, "edge_label_time"
    else:
        given, time = ("paper", seeds) if hetero else seeds, "input_time"
    options[time] = seeds * 25 if "time_attr" in options else None
    classes = (
        (LinkNeighborLoader, pyg.LinkNeighborLoader)
        if link
        else (NeighborLoader, pyg.NeighborLoader)
    )
    loaders = [cls(data, fanout, given, batch_size=8, **options) for cls in classes]
    if link:
        loaders[0].exclude_seed_edges = loaders[0].true_negatives = False
    return loaders


@needs_pyg_lib
@pytest.mark.parametrize("link", [False, True])
@pytest.mark.parametrize("hetero", [False, True])
@pytest.mark.parametrize(
    ("level", "fanout", "options"),
    [
        ("node", [-1, -1], {"disjoint": True}),
        ("node", [-1, -1], {"weight_attr": "w"}),
        ("node", [-1, -1], {"time_attr": "time"}),
        ("edge", [-1, -1], {"time_attr": "time"}),
        ("node", [3, 2], {"time_attr": "time", "temporal_strategy": "last"}),
        ("edge", [3, 2], {"time_attr": "time", "temporal_strategy": "last"}),
    ],
)
def test_same_as_pyg_lib_where_nothing_is_drawn(hetero, link, level, fanout, options):
    data = timed(hetero, level)
    if hetero and fanout[0] > 0:  # a relation without times is sampled at random
        stores = data.edge_items()
        fanout = {k: fanout if "time" in s or "time" in data[k[0]] else [-1, -1] for k, s in stores}
    ours, theirs = both(hetero, link, data, fanout, **options)
    expected = list(map(sets_of, theirs))
    for loader in (ours, PrefetchLoader(ours), PrefetchLoader(theirs, fast_sampling=True)):
        assert list(map(sets_of, loader)) == expected


@needs_torch_sparse
@pytest.mark.parametrize("hetero", [False, True])
def test_induced_is_the_same_as_torch_sparse(hetero):
    ours, theirs = both(hetero, False, timed(hetero, "node"), [-1], subgraph_type="induced")
    assert list(map(sets_of, PrefetchLoader(ours))) == list(map(sets_of, theirs))


@pytest.mark.parametrize("dense_limit", [0, 2**24])
def test_induced_has_every_edge_between_its_nodes(monkeypatch, dense_limit):
    monkeypatch.setattr(host, "DENSE_LIMIT", dense_limit)
    data = graph()
    for batch in NeighborLoader(data, [2, 2], batch_size=20, subgraph_type="induced"):
        inside = torch.isin(data.edge_index, batch.n_id).all(dim=0).nonzero().flatten()
        assert torch.equal(batch.e_id.sort().values, inside)
        assert torch.equal(batch.n_id[batch.edge_index], data.edge_index[:, batch.e_id])
        assert "num_sampled_edges" not in batch


NANOSECONDS = 1_700_000_000 * 10**9
CLOCKS = {
    "int32": lambda t: t.int() - 4,
    "nanoseconds": lambda t: t + NANOSECONDS,
    "half": lambda t: (t / 4 - 1).half(),
    "double": lambda t: t.double() / 3 - 1,
    "large double": lambda t: t.double() + 1.7e12,
}


@QUICK
@given(
    edges=st.integers(0, 200),
    fanout=st.lists(st.sampled_from([-1, 1, 3]), min_size=1, max_size=3),
    level=st.sampled_from(["node", "edge"]),
    clocks=st.tuples(*[st.sampled_from(list(CLOCKS))] * 2),
    task=st.sampled_from(["node", "link", ("binary", 0.6), ("triplet", 2)]),
    options=st.fixed_dictionaries(
        {"replace": st.booleans(), "temporal_strategy": st.sampled_from(["uniform", "last"])}
    ),
    narrow=st.booleans(),
)
@pytest.mark.filterwarnings("ignore:.*to tell t from t - 1")
def test_the_future_never_leaks_and_the_past_is_whole(
    edges, fanout, level, clocks, task, options, narrow
):
    torch.manual_seed(edges)
    data, name = graph(20, edges, seed=edges), f"{level}_time"
    data.edge_index = data.edge_index.int() if narrow else data.edge_index
    data[name] = CLOCKS[clocks[0]](torch.randint(9, (20 if level == "node" else edges,)))
    seeds, when = torch.randint(20, (2, 5)), CLOCKS[clocks[1]](torch.randint(9, (5,)))
    options = {**options, "time_attr": name, "batch_size": 5}
    if task == "node":
        loader = NeighborLoader(data, fanout, seeds[0], when, **options)
    else:
        negatives = None if task == "link" else NegativeSampling(*task)
        loader = LinkNeighborLoader(
            data, fanout, seeds, None, when, neg_sampling=negatives, **options
        )
    (batch,) = PrefetchLoader(loader, "cpu")

    clock, limit = data[name].tolist(), when[batch.batch.long()].tolist()  # Python compares exactly
    sources, targets = data.edge_index.tolist()
    time_of = clock if level == "edge" else [clock[source] for source in sources]
    index = batch.edge_index.long()
    assert torch.equal(batch.n_id[index], data.edge_index[:, batch.e_id.long()])
    assert torch.equal(*batch.batch[index])
    taken = {node: [] for node in range(batch.num_nodes)}
    for target, edge in zip(index[1].tolist(), batch.e_id.tolist(), strict=True):
        taken[target].append(time_of[edge])
    hops = torch.arange(batch.num_nodes).split(batch.num_sampled_nodes)
    for count, hop in zip(fanout, hops, strict=False):
        for node in hop.tolist():
            own = (
                t for t, target in zip(time_of, targets, strict=True) if target == batch.n_id[node]
            )
            past = sorted(t for t in own if t <= limit[node])
            if count > 0 and options["temporal_strategy"] == "last":
                past = past[-count:]
            assert set(taken[node]) <= set(past)
            wanted = count * bool(past) if options["replace"] else min(count, len(past))
            assert len(taken[node]) == (len(past) if count < 0 else wanted)
    assert batch.get("seed_time", batch.get("edge_label_time")).dtype == when.dtype
    if "edge_label_index" in batch:
        assert torch.equal(*batch.batch[batch.edge_label_index])
    if "dst_neg_index" in batch and level == "node":
        for node in batch.dst_neg_index.flatten().tolist():
            assert clock[batch.n_id[node]] <= max(limit[node], min(clock))


@QUICK
@given(
    time=st.integers(-(2**63), 2**63 - 1) | st.floats(-1e18, 1e18),
    limit=st.integers(-(2**63), 2**63 - 1) | st.floats(-1e18, 1e30),
    near=st.none() | st.integers(-600, 600),
    as_floats=st.booleans(),
)
def test_no_rounding_lets_a_later_time_through(time, limit, near, as_floats):
    if near is not None:
        limit = type(limit)(min(max(int(time) + near, -(2**63) + 2048), 2**63 - 1))
    tensors = [
        torch.tensor([v], dtype=torch.int64 if type(v) is int else torch.float64)
        for v in (time, limit)
    ]
    as_floats |= type(time) is float
    passes = bool(times.ordinals(tensors[0], as_floats) <= times.limits(tensors[1], as_floats))
    is_exact = type(time) is float or not as_floats
    assert passes == (Fraction(time) <= Fraction(limit)) or not (passes or is_exact)


def star(weights):
    sources = torch.arange(1, len(weights) + 1)
    index = torch.stack([sources, sources * 0])
    return Data(edge_index=index, num_nodes=len(weights) + 1, w=torch.as_tensor(weights))


def picks(data, count, repeats, **options):
    seeds = torch.zeros(repeats, dtype=torch.long)
    (batch,) = NeighborLoader(data, [count], seeds, batch_size=repeats, **options)
    return batch.e_id.view(repeats, -1)


@pytest.mark.parametrize(
    ("weights", "count"),
    [
        ([1, 2, 0, 3, 4], 2),
        ([50, 1, 0, 2, 3], 3),
        ([1e20, 1.0, 2.0, 3.0], 2),
        ([1, 2, 3, 4, 5, 6, 7], 6),
    ],
    ids=["by rejection", "with repeats", "dwarfed", "by a race"],
)
def test_weighted_draws_are_successive(weights, count):
    seen = Counter(map(frozenset, picks(star(weights), count, 6000, weight_attr="w").tolist()))
    chances = Counter()
    for order in itertools.permutations(range(len(weights)), count):
        chance, left = 1, sum(map(Fraction, weights))
        for edge in order:
            chance, left = chance * Fraction(weights[edge]) / left, left - Fraction(weights[edge])
        chances[frozenset(order)] += float(chance)
    likely = [subset for subset, chance in chances.items() if chance > 1e-9]
    assert set(seen) <= set(likely)
    assert chisquare([seen[s] for s in likely], [6000 * chances[s] for s in likely]).pvalue > 1e-3


def test_weighted_draws_with_replacement_are_in_proportion():
    weights = torch.arange(40) % 5
    seen = picks(star(weights), 50, 400, weight_attr="w", replace=True).flatten().bincount()
    assert not seen[weights == 0].any()
    assert chisquare(seen[weights > 0], weights[weights > 0].double() * 250).pvalue > 1e-3


@pytest.mark.parametrize(
    ("weights", "count", "replace", "expected"),
    [
        ([0, 1, 0, 0], 2, False, [1]),
        ([0, 1], 2, False, [0, 1]),
        ([0, 0], 2, True, []),
        ([0, 1], -1, True, [0, 1]),
    ],
)
def test_edges_without_weight_are_taken_only_if_all_are(weights, count, replace, expected):
    assert picks(star(weights), count, 1, weight_attr="w", replace=replace)[0].tolist() == expected


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [1] * 30),
        ({"temporal_strategy": "last", "replace": True}, [0] * 26 + [1] * 4),
        ({"weight_attr": "w", "replace": True}, range(1, 31)),
    ],
)
def test_temporal_draws_are_fair_among_the_past(options, expected):
    data, expected = star(torch.arange(1, 51)), np.array(expected)
    data.edge_time, when = torch.arange(50), torch.full((3000,), 29)
    seen = (
        picks(data, 4, 3000, time_attr="edge_time", input_time=when, **options).flatten().bincount()
    )
    assert (len(seen), int(seen[expected == 0].sum())) == (30, 0)
    assert (
        chisquare(seen[expected > 0], 12_000 * expected[expected > 0] / expected.sum()).pvalue
        > 1e-3
    )


def test_seed_without_a_time_has_its_own_or_is_an_error():
    data = timed(False, "node")
    (batch,) = NeighborLoader(data, [-1, -1], torch.arange(9), time_attr="time", batch_size=9)
    assert (batch.time <= data.time[batch.batch]).all()
    assert batch.num_edges > 20
    with pytest.raises(ValueError, match="input_time"):
        list(NeighborLoader(timed(False, "edge"), [1], time_attr="time"))


MODES = {
    "disjoint": ("node", {"disjoint": True}),
    "node time": ("node", {"time_attr": "time"}),
    "edge time": ("edge", {"time_attr": "time", "temporal_strategy": "last"}),
    "weighted": ("node", {"weight_attr": "w"}),
    "induced": ("node", {"subgraph_type": "induced"}),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("hetero", [False, True], ids=["node", "heterogeneous link"])
def test_modes_repeat_resume_and_use_the_cache(device, hetero, mode):
    level, options = MODES[mode]
    options = {**options, "shuffle": True, **({"neg_sampling": "binary"} if hetero else {})}

    def wrap(device, **more):
        data = timed(hetero, level)
        with pytest.MonkeyPatch.context() as patch:
            for name in ("EDGE_TIME", "WEIGHTED"):  # so that PyG's class can be built
                patch.setattr(f"torch_geometric.typing.WITH_{name}_NEIGHBOR_SAMPLE", True)
            loader = both(hetero, hetero, data, [3, 2], **options)[more.pop("stock", 0)]
        return PrefetchLoader(loader, device, fast_sampling=True, **more)

    (expected,) = seeded(wrap("cpu", num_threads=0))
    loader = wrap(device, num_threads=3, feature_cache=2000, stock=1)
    torch.manual_seed(0)
    head, resumed = read(itertools.islice(loader, 1)), wrap(device)
    resumed.load_state_dict(loader.state_dict())
    assert same(head + read(resumed, device), expected)
    assert (loader.stats.cache_hits > 0) == (device.type != "cpu")
    assert device.type != "cuda" or "runs on the host engine only" in loader.stats.reason
    plain = both(
        hetero,
        hetero,
        timed(hetero, level),
        [3, 2],
        shuffle=True,
        **({"neg_sampling": "binary"} if hetero else {}),
    )[0]
    with pytest.raises(ValueError, match="does not match"):
        PrefetchLoader(plain).load_state_dict(loader.state_dict())


def test_scratch_grows_without_changing_a_disjoint_batch():
    loader = NeighborLoader(
        graph(3000, 90_000, 1), [15, 10], torch.arange(1500), batch_size=1500, disjoint=True
    )
    first = seeded(loader)
    assert same(seeded(loader), first)
