"""How negatives are drawn: by weight, among the nodes that exist, and with `true_negatives`."""

import gc
import itertools
import warnings
import weakref
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare
from support import repeatable, with_pygs_meaning
from torch_geometric import loader as pyg
from torch_geometric.data import Data, HeteroData
from torch_geometric.sampler import NegativeSampling

from pyg_prefetch import LinkNeighborLoader, PrefetchLoader
from pyg_prefetch._large_graph.links import candidates

pytestmark = pytest.mark.usefixtures("threads_for_tiny_batches", "host_engine_on_the_simulator")
BUYS = ("u", "buys", "i")
ONE_LINK = torch.tensor([[0], [1]])


def negatives_in(batch):
    """Each negative's source and target by id, and the position of the link whose time it has."""
    is_hetero = isinstance(batch, HeteroData)
    sources, links, targets = (batch["u"], batch[BUYS], batch["i"]) if is_hetero else [batch] * 3
    count = len(links.input_id)
    if "src_index" in sources:
        ends = targets.dst_neg_index.reshape(count, -1)
        which = torch.arange(count).repeat_interleave(ends.shape[1])
        starts, ends = sources.src_index[which], ends.flatten()
    else:
        starts, ends = links.edge_label_index[:, count:]
        which = torch.arange(len(starts)) % count
    found = sources.n_id[starts], targets.n_id[ends], links.input_id[which]
    return list(map(tuple, torch.stack(found).t().tolist()))


def drawn(loader):
    return [negative for batch in loader for negative in negatives_in(batch.cpu())]


def targets_of(loader):
    return [target for _, target, _ in drawn(loader)]


def assert_distributed(values, weights):
    """Asserts that `values` look like draws among the keys of `weights`, in proportion to those."""
    counts, weights = Counter(values), {key: weight for key, weight in weights.items() if weight}
    assert counts.keys() <= weights.keys()
    expected = np.array(list(weights.values()), float)
    expected *= len(values) / expected.sum()
    assert chisquare([counts[key] for key in weights], expected).pvalue > 1e-4


def one_link(nodes, negatives, home=LinkNeighborLoader, **options):
    data = Data(edge_index=ONE_LINK, num_nodes=nodes, time=options.pop("times", None))
    loader = home(data, [0], ONE_LINK, neg_sampling=negatives, **options)
    return loader if "true_negatives" in options else with_pygs_meaning(loader)


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8, torch.bool, torch.float32])
def test_weights_of_any_real_dtype(dtype):
    weights = torch.tensor([0, 3, 1, 0, 2, 0]).to(dtype)
    loader = one_link(6, NegativeSampling("triplet", 3000, dst_weight=weights))
    assert_distributed(targets_of(loader), dict(enumerate(weights.tolist())))


@pytest.mark.parametrize("home", [LinkNeighborLoader, pyg.LinkNeighborLoader])
def test_small_weights_after_a_large_one_get_their_share(device, home):
    weights = torch.ones(1_000_000)
    weights[0] = 2.0**25  # in float32, adding one to this changes nothing
    loader = one_link(len(weights), NegativeSampling("triplet", 20_000, dst_weight=weights), home)
    targets = targets_of(PrefetchLoader(loader, device, fast_sampling=True))
    halves = [0 if target == 0 else 1 + target // 500_000 for target in targets]
    assert_distributed(halves, {0: 2**25, 1: 500_000, 2: 500_000})


def test_few_floating_weights_are_drawn_as_before():
    def first_targets(nodes):
        weights = torch.zeros(nodes)
        weights[:50] = 1
        torch.manual_seed(0)
        return targets_of(one_link(nodes, NegativeSampling("triplet", 20, dst_weight=weights)))

    assert first_targets(50) == first_targets(100_000) != first_targets(100_001)


def test_edited_weights_are_noticed():
    weights = torch.zeros(5000, dtype=torch.int64)
    weights[7] = 1
    loader = one_link(5000, NegativeSampling("triplet", 5, dst_weight=weights))
    assert set(targets_of(loader)) == {7}
    weights[7], weights[9] = 0, 1
    assert set(targets_of([loader([0])])) == {9}  # at once
    weights.numpy()[[9, 11]] = 0, 1
    assert set(targets_of(loader)) == {11}  # by the next epoch, although torch counts no edit


@pytest.mark.parametrize(
    ("weights", "message"),
    [([1, -1, 1], "has a negative"), ([0, 0, 0], "adds up to 0"), ([1, 1], "has 2 entries for 3")],
)
@pytest.mark.parametrize("dtype", [torch.int64, torch.float32])
def test_bad_weights_are_errors(weights, message, dtype):
    with pytest.raises(ValueError, match=f"dst_weight {message}"):
        list(one_link(3, NegativeSampling("binary", dst_weight=torch.tensor(weights, dtype=dtype))))


@pytest.mark.parametrize("weights", [np.ones(3), [1, 1, 1], torch.ones(3).to_sparse()])
def test_weights_must_be_a_dense_tensor(weights):
    with pytest.raises(TypeError, match="src_weight must be a dense tensor"):
        list(one_link(3, NegativeSampling("binary", src_weight=weights)))


TIMES = torch.tensor([9, 2, 9, 1, 9, 2, 3, 9, 0, *[9] * 31])


def timed(label_time, weights=None, home=LinkNeighborLoader, amount=3000):
    negatives = NegativeSampling("binary", amount, weights, weights)
    options = {"time_attr": "time", "edge_label_time": torch.tensor([label_time])}
    return one_link(len(TIMES), negatives, home, times=TIMES, **options)


@pytest.mark.parametrize("home", [LinkNeighborLoader, pyg.LinkNeighborLoader])
@pytest.mark.parametrize("weights", [None, torch.arange(40.0) % 4])
def test_timed_negatives_are_drawn_among_the_nodes_that_exist(device, home, weights):
    negatives = drawn(PrefetchLoader(timed(2, weights, home), device, fast_sampling=True))
    expected = {node: 1 if weights is None else float(weights[node]) for node in (1, 3, 5, 8)}
    for end in (0, 1):
        assert_distributed([negative[end] for negative in negatives], expected)


def test_each_loader_keeps_its_own_sum_of_shared_weights_while_it_lives(monkeypatch):
    sums, running_sum = [], candidates._running_sum

    def recorded(name, weights, order):
        result = running_sum(name, weights, order)
        if order is not None:
            sums.append(weakref.ref(result))
        return result

    monkeypatch.setattr(candidates, "_running_sum", recorded)
    weights = torch.ones(len(TIMES))
    loaders = [timed(2, weights, amount=20) for _ in range(2)]
    for turn in range(6):
        loaders[turn % 2]([0])
    assert len(sums) == 2
    loaders.pop()
    gc.collect()
    assert [kept() is not None for kept in sums] == [True, False]


def test_a_first_draw_that_exists_is_kept():
    def sources(label_time):
        torch.manual_seed(0)
        return [source for source, _, _ in drawn(timed(label_time, amount=200))]

    kept = [
        first == last
        for first, last in zip(sources(9), sources(3), strict=True)
        if TIMES[first] <= 3
    ]
    assert len(kept) > 10
    assert all(kept)


@pytest.mark.parametrize(("label_time", "weights"), [(-1, None), (1, (TIMES > 1).float())])
def test_only_with_nothing_to_draw_is_the_oldest_node_taken(label_time, weights):
    assert set(targets_of(timed(label_time, weights, amount=20))) == {8}


@repeatable(100)
@given(
    st.integers(0, 999),
    st.sampled_from([("binary", 0.7), ("binary", 2.5), ("triplet", 1), ("triplet", 3)]),
    st.sampled_from(["plain", "disjoint", "timed"]),
    st.sampled_from([0, 10, 60]),
    st.booleans(),
    st.booleans(),
)
def test_a_negative_is_a_link_only_if_its_source_has_no_other_target(
    rng_seed, negatives, mode, edge_count, is_hetero, is_weighted
):
    torch.manual_seed(rng_seed)
    users, items = (4, 6) if is_hetero else (6, 6)
    edges, links = (
        torch.stack([torch.randint(users, (count,)), torch.randint(items, (count,))])
        for count in (edge_count, 7)
    )
    times, label_times = torch.randint(4, (items,)), torch.randint(5, (7,))
    weights = torch.randint(3, (items,)).index_fill(0, torch.tensor(0), 1) if is_weighted else None
    data = Data(edge_index=edges, num_nodes=items, node_time=times)
    if is_hetero:
        data = HeteroData(u={"num_nodes": users}, i={"num_nodes": items, "node_time": times})
        data[BUYS].edge_index = edges
    options = {"time_attr": "node_time", "edge_label_time": label_times} if mode == "timed" else {}
    loader = LinkNeighborLoader(
        data,
        [1],
        (BUYS, links) if is_hetero else links,
        neg_sampling=NegativeSampling(*negatives, dst_weight=weights),
        disjoint=mode == "disjoint",
        true_negatives=True,
        batch_size=4,
        **options,
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = drawn(loader)

    known, has_kept_a_link = set(map(tuple, torch.cat([edges, links], 1).t().tolist())), False
    for source, target, link in found:
        allowed = [item for item in range(items) if weights is None or weights[item]]
        if mode == "timed":
            allowed = [item for item in allowed if times[item] <= label_times[link]]
        assert target in (allowed or [times.argmin()])
        if (source, target) in known:
            has_kept_a_link = True
            assert all((source, item) in known for item in allowed)
    assert sum("true_negatives" in str(each.message) for each in caught) == has_kept_a_link


def test_true_pairs_keep_their_proportions():
    pairs = list(itertools.product(range(5), repeat=2))
    edges, weights = torch.tensor([(s, t) for s, t in pairs if s > t]).t(), torch.arange(1.0, 6)
    negatives = NegativeSampling("binary", 6000, dst_weight=weights)
    data = Data(edge_index=edges, num_nodes=5)
    loader = LinkNeighborLoader(data, [0], ONE_LINK, neg_sampling=negatives, true_negatives=True)
    expected = {(s, t): t + 1 for s, t in pairs if s <= t and (s, t) != (0, 1)}
    assert_distributed([negative[:2] for negative in drawn(loader)], expected)


def star(free, nodes=500, **options):
    """A loader of triplets whose one source is linked to all nodes but the `free` ones."""
    targets = torch.tensor([node for node in range(nodes) if node not in free])
    data = Data(edge_index=torch.stack([targets * 0, targets]).repeat(1, 2), num_nodes=nodes)
    return LinkNeighborLoader(data, [0], ONE_LINK.repeat(1, 4), true_negatives=True, **options)


@pytest.mark.parametrize("weights", [None, torch.arange(500)])
def test_the_last_few_non_edges_are_found_in_proportion(weights):
    free = (100, 101, 499)
    loader = star(free, neg_sampling=NegativeSampling("triplet", 150, dst_weight=weights))
    assert_distributed(targets_of(loader), {node: 1 if weights is None else node for node in free})


def test_a_source_with_no_non_edge_keeps_its_draw_with_one_warning(device):
    loader = star((), neg_sampling=NegativeSampling("triplet", 5))
    wrapped = PrefetchLoader(loader, device, num_threads=4)
    torch.manual_seed(0)
    with pytest.warns(UserWarning, match="no target that source 0 is not linked to") as caught:
        kept, _ = drawn(wrapped), drawn(wrapped)
    assert len(caught) == 1
    loader.true_negatives = False
    torch.manual_seed(0)
    assert drawn(wrapped) == kept


class EvenNodes(NegativeSampling):
    def sample(self, num_samples, endpoint, num_nodes=None):
        return 2 * torch.randint(num_nodes // 2, (num_samples,))


def test_the_users_own_negatives_are_asked_again(device):
    loader = star(range(4, 20), 20, neg_sampling=EvenNodes("triplet", 50))
    for each in (loader, PrefetchLoader(loader, device)):
        assert set(targets_of(each)) == set(range(4, 20, 2))


@pytest.mark.parametrize(
    ("nodes", "error", "message"),
    [
        ([0, 1], ValueError, r"was asked for 1 nodes, but gave the shape \[2\]"),
        ([20], IndexError, "gave node 20"),
    ],
)
def test_bad_draws_of_the_users_own_negatives_are_errors(nodes, error, message):
    class Fixed(NegativeSampling):
        def sample(self, num_samples, endpoint, num_nodes=None):
            return torch.tensor(nodes)

    with pytest.raises(error, match=f"Fixed.sample {message}"):
        list(star(range(4, 20), 20, neg_sampling=Fixed("triplet")))


def test_true_negatives_need_negatives():
    with pytest.raises(ValueError, match="Pass neg_sampling"):
        star(())
    with pytest.raises(TypeError, match="true_negatives must be True or False"):
        one_link(2, "binary", true_negatives="no")
