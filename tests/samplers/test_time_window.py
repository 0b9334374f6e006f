"""`time_window`, which leaves out the neighbours that are too old."""

import pickle
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare
from support import read, repeatable, same
from torch_geometric import loader as pyg
from torch_geometric.data import Data, HeteroData

from pyg_prefetch import LinkNeighborLoader, NeighborLoader, NeighborSampler, PrefetchLoader

pytestmark = pytest.mark.usefixtures("threads_for_tiny_batches", "host_engine_on_the_simulator")
LOWEST, HIGHEST = -(2**63), 2**63 - 1


def edges_within(data, times, seed, seed_time, window, hops):
    """The model: the ids of all edges that `hops` hops from one seed may take."""
    seen, frontier, found = {seed}, {seed}, []
    for _ in range(hops):
        new = set()
        for edge, (source, target) in enumerate(data.edge_index.t().tolist()):
            if target in frontier and 0 <= Fraction(seed_time) - Fraction(times[edge]) <= window:
                found.append(edge)
                new.add(source)
        frontier, seen = new - seen, seen | new
    return found


@repeatable(100)
@given(
    st.integers(0, 999),
    st.sampled_from(["node_time", "edge_time", "own time"]),
    st.sampled_from([0, 1, 2.5, 4, 10**30, float("inf")]),
    st.sampled_from([(1, 1), (0.5, 0.5), (1, 0.5), (0.5, 1), "nanoseconds"]),
    st.booleans(),
)
def test_every_hop_takes_the_edges_in_the_seeds_window(rng_seed, level, window, units, has_links):
    torch.manual_seed(rng_seed)

    def moments(count, side):
        values = torch.randint(-4, 5, (count,))
        return values + 2**62 if units == "nanoseconds" else values * units[side]

    data = Data(edge_index=torch.randint(6, (2, 30)), num_nodes=6)
    data.node_time, data.edge_time = moments(6, 0), moments(30, 0)
    name = "edge_time" if level == "edge_time" else "node_time"
    options = {"time_attr": name, "time_window": window, "batch_size": 3}
    seeds, seed_times = torch.randint(6, (2, 3)), moments(3, 1)
    if level == "own time":
        seed_times, has_links = data.node_time[seeds[0]], False
        loader = NeighborLoader(data, [-1, -1], seeds[0], **options)
    elif has_links:
        loader = LinkNeighborLoader(
            data, [-1, -1], seeds, None, seed_times, exclude_seed_edges=False, **options
        )
    else:
        loader = NeighborLoader(data, [-1, -1], seeds[0], seed_times, **options)

    times = data.edge_time if name == "edge_time" else data.node_time[data.edge_index[0]]
    expected = Counter()
    for group, seed_time in enumerate(seed_times.tolist()):
        for seed in seeds[: 1 + has_links, group].tolist():
            edges = edges_within(data, times.tolist(), seed, seed_time, window, 2)
            expected.update((group, edge) for edge in edges)
    for (batch,) in (loader, PrefetchLoader(loader, "cpu")):
        groups = batch.batch[batch.edge_index[1]]
        assert Counter(zip(groups.tolist(), batch.e_id.tolist(), strict=True)) == expected


def star(times, seed_time, fanout, seeds=1, weights=None, **options):
    """A loader for a node with an edge at each of `times`."""
    sources = torch.arange(1, len(times) + 1)
    data = Data(edge_index=torch.stack([sources, sources * 0]), num_nodes=len(times) + 1)
    data.edge_time, data.edge_weight = torch.tensor(times), weights
    options = {"time_attr": "edge_time", "batch_size": seeds, **options}
    if weights is not None:
        options["weight_attr"] = "edge_weight"
    ids = torch.zeros(seeds, dtype=torch.long)
    return NeighborLoader(data, [fanout], ids, torch.tensor([seed_time] * seeds), **options)


@pytest.mark.parametrize(
    ("seed_time", "window", "expected"),
    [(LOWEST + 1, 5, [0, 1]), (HIGHEST, 2**64 - 2, [1, 2, 3]), (HIGHEST, HIGHEST, [2, 3])],
)
def test_the_ends_of_int64_do_not_wrap_around(seed_time, window, expected):
    (batch,) = star([LOWEST, LOWEST + 1, 0, HIGHEST], seed_time, -1, time_window=window)
    assert batch.e_id.tolist() == expected


@pytest.mark.parametrize(("fanout", "expected"), [(2, [5, 6]), (5, [4, 5, 6])])
def test_last_takes_the_latest_in_the_window(fanout, expected):
    (batch,) = star(range(9), 6, fanout, time_window=2, temporal_strategy="last")
    assert sorted(batch.edge_time.tolist()) == expected


@pytest.mark.parametrize("replace", [False, True])
@pytest.mark.parametrize("old_weight", [None, 1.0, 1e30])
def test_picks_in_the_window_are_uniform_or_by_weight(replace, old_weight):
    weights = old_weight and torch.tensor([old_weight, old_weight, 1, 0, 2, 5, 9])
    (batch,) = star(range(7), 5, 1, 2000, weights, time_window=3, replace=replace)
    shares = {2: 1 / 8, 4: 2 / 8, 5: 5 / 8} if old_weight else dict.fromkeys(range(2, 6), 1 / 4)
    counts = Counter(batch.e_id.tolist())
    assert counts.keys() == shares.keys()
    assert (
        chisquare([counts[edge] for edge in shares], [2000 * s for s in shares.values()])[1] > 1e-4
    )


def test_a_sampler_takes_it_and_a_type_without_times_is_not_limited():
    data, edges = HeteroData(v={"num_nodes": 4}), torch.tensor([[1, 2, 3], [0, 0, 0]])
    data["v", "timed", "v"].edge_index = data["v", "other", "v"].edge_index = edges
    data["v", "timed", "v"].edge_time = torch.tensor([1, 2, 3])
    sampler = NeighborSampler(data, [-1], time_attr="edge_time", time_window=torch.tensor(1))
    sampler = pickle.loads(pickle.dumps(sampler))
    seeds = ("v", torch.tensor([0])), torch.tensor([3])
    (batch,) = pyg.NodeLoader(data, sampler, *seeds)
    assert (batch["timed"].e_id.tolist(), batch["other"].num_edges) == ([1, 2], 3)
    sampler.time_window = 0
    (batch,) = pyg.NodeLoader(data, sampler, *seeds)
    assert batch["timed"].e_id.tolist() == [2]


def test_a_state_resumes_only_with_the_same_window(device):
    def wrapped(window):
        loader = star(range(20), 15, 2, 12, time_window=window, batch_size=4)
        return PrefetchLoader(loader, device, pad=True)

    first, second = wrapped(5), wrapped(5)
    next(batches := iter(first))
    second.load_state_dict(state := first.state_dict())
    assert same(read(second), read(batches))
    for window in (None, 6):
        with pytest.raises(ValueError, match="time_window"):
            wrapped(window).load_state_dict(state)


@pytest.mark.parametrize(
    ("window", "error"),
    [
        (-1, ValueError),
        (np.float32(-1), ValueError),
        (torch.tensor(float("nan")), ValueError),
        ("7d", TypeError),
        (True, TypeError),
        (np.timedelta64(7, "D").astype("m8[ns]"), TypeError),  # as pandas gives a week
    ],
)
def test_a_bad_window_is_an_error(window, error):
    with pytest.raises(error, match="time_window must be"):
        star([1], 1, 1, time_window=window)


def test_it_needs_times_and_a_sampler_that_has_it():
    data = star([1, 2], 1, 1).data
    with pytest.raises(ValueError, match="Pass time_attr"):
        NeighborLoader(data, [1], time_window=1)
    sampler = NeighborSampler(data, [1], time_attr="edge_time")
    with pytest.raises(ValueError, match="time_window=1 cannot apply"):
        NeighborLoader(data, [1], neighbor_sampler=sampler, time_window=1)
