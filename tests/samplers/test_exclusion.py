"""`exclude_seed_edges`, and the ways in which a link loader's options reach its batches."""

import pickle
import warnings
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import WRITES, graph, hetero_graph, read, repeatable, same, seeded
from torch_geometric import sampler as pyg
from torch_geometric.data import Data, HeteroData
from torch_geometric.sampler import NegativeSampling
from torch_geometric.testing import MyFeatureStore, MyGraphStore
from torch_geometric.utils import to_torch_csr_tensor

from pyg_prefetch import FeatureCache, LinkNeighborLoader, NeighborSampler, PrefetchLoader

pytestmark = pytest.mark.usefixtures("threads_for_tiny_batches", "host_engine_on_the_simulator")
BUYS, REV_BUYS, VIEWS = ("u", "buys", "i"), ("i", "rev_buys", "u"), ("u", "views", "i")
KNOWS, REV_KNOWS = ("u", "knows", "u"), ("u", "rev_knows", "u")


def stores_of(batch, edge_type):
    """The stores of an edge type's sources, edges and targets."""
    if edge_type is None:
        return batch, batch, batch
    return batch[edge_type[0]], batch[edge_type], batch[edge_type[2]]


def scored_pairs(batch, link_type):
    """The label time, or None, of each (source, target, group) that a model would score."""
    sources, links, targets = stores_of(batch, link_type)
    if "src_index" in sources:
        negatives = targets.dst_neg_index.view(len(sources.src_index), -1)
        rows = zip(sources.src_index, targets.dst_pos_index, negatives, strict=True)
        pairs = [(i, s, t) for i, (s, one, others) in enumerate(rows) for t in (one, *others)]
        times = sources.get("seed_time")
    else:
        pairs = [(i, s, t) for i, (s, t) in enumerate(links.edge_label_index.t())]
        times = links.get("edge_label_time")
    found = {}
    for i, s, t in pairs:
        group = int(sources.batch[s]) if "batch" in sources else 0
        pair = int(sources.n_id[s]), int(targets.n_id[t]), group
        found[pair] = None if times is None else float(times[i])
    return found


def edges_to_keep(batch, link_type, edge_type, timed):
    """The model: which edges of a batch that was made without the option should stay."""
    scored, keep = scored_pairs(batch, link_type), []
    sources, edges, targets = stores_of(batch, edge_type)
    for number, (s, t) in enumerate(edges.edge_index.t().tolist()):
        group = int(targets.batch[t]) if "batch" in targets else 0
        source, target = int(sources.n_id[s]), int(targets.n_id[t])
        readings = []
        if edge_type is None or edge_type[::2] == link_type[::2]:
            readings.append((source, target, group))
        if edge_type is None or edge_type[::-2] == link_type[::2]:
            readings.append((target, source, group))
        label_times = [scored[pair] for pair in readings if pair in scored]
        keep.append(all(timed and edges.edge_time[number] < time for time in label_times))
    return torch.tensor(keep, dtype=torch.bool)


def leaks(batch, link_type=None, edge_type=None):
    return int((~edges_to_keep(batch, link_type, edge_type or link_type, timed=False)).sum())


@st.composite
def cases(draw):
    """A tiny, dense graph with parallel edges and loops, and the arguments of a loader for it."""
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    link_type = draw(st.sampled_from([None, BUYS, REV_BUYS, KNOWS]))
    modes = ["plain", "disjoint", "node_time", "induced", *["edge_time", "bidirectional"] * 2]
    mode, dtype = draw(st.sampled_from(modes)), draw(st.sampled_from([torch.int64, torch.int32]))

    def numbers(*shape):
        return torch.randint(5, shape, generator=generator)

    data = Data() if link_type is None else HeteroData()
    edge_types = [BUYS, VIEWS, KNOWS, REV_BUYS, REV_KNOWS]
    if draw(st.booleans()):
        edge_types.append(("i", "rev_views", "u"))
    for edge_type in [None] if link_type is None else edge_types:
        sources, edges, _ = stores_of(data, edge_type)
        sources.num_nodes, sources.node_time = 5, numbers(5)
        edges.edge_index, edges.edge_attr = numbers(2, 17).to(dtype), torch.arange(17.0)
        if "views" not in (edge_type or "  ")[1]:
            edges.edge_time = numbers(17)
    links = numbers(2, 6)
    options = {
        "num_neighbors": draw(st.sampled_from([[-1], [2, 2], [-1, 0, 1], [3, -1, 2]])),
        "edge_label_index": links if link_type is None else (link_type, links),
        "batch_size": draw(st.sampled_from([1, 4])),
        "replace": draw(st.booleans()),
        "disjoint": mode == "disjoint",
    }
    negatives = draw(st.sampled_from([None, ("binary", 1.5), ("triplet", 1), ("triplet", 3)]))
    options["neg_sampling"] = negatives and NegativeSampling(*negatives)
    if mode.endswith("time"):
        options |= {
            "time_attr": mode,
            "edge_label_time": numbers(6) + draw(st.sampled_from([0, 0.5])),
        }
    if mode in ("induced", "bidirectional"):
        options["subgraph_type"] = mode

    if link_type is None:
        return data, link_type, options, True, [None]
    twins = [KNOWS, REV_KNOWS] if link_type == KNOWS else [BUYS, REV_BUYS]
    others = [each for each in edge_types if each[::-2] == link_type[::2] and each not in twins]
    for other in others:  # these must not be mistaken for the links turned round
        data[other].edge_index[:, :5] = torch.arange(5)
        data[link_type].edge_index[:, data[link_type].edge_index.diff(dim=0)[0] == 0] = 0
    if draw(st.booleans()):
        return data, link_type, options, True, twins
    fitting = twins if link_type == KNOWS else [*twins, VIEWS]
    named = draw(st.lists(st.sampled_from(fitting), min_size=1, unique=True))
    return data, link_type, options, named, named


@repeatable(200)
@given(cases(), st.booleans())
def test_a_batch_loses_exactly_the_edges_of_its_pairs(case, is_wrapped):
    data, link_type, options, exclude, covered = case

    def epoch(**more):
        loader = LinkNeighborLoader(data, **options, **more)
        torch.manual_seed(0)
        return list(PrefetchLoader(loader, "cpu", num_threads=3) if is_wrapped else loader)

    for expected, batch in zip(
        epoch(exclude_seed_edges=False), epoch(exclude_seed_edges=exclude), strict=True
    ):
        for edge_type in covered:
            timed = options.get("time_attr") == "edge_time" and edge_type != VIEWS
            keep = edges_to_keep(expected, link_type, edge_type, timed)
            edges = stores_of(expected, edge_type)[1]
            edges.edge_index = edges.edge_index[:, keep]
            for name in {"e_id", "edge_attr", "edge_time"} & set(edges.keys()):
                edges[name] = edges[name][keep]
            if "num_sampled_edges" in edges:
                hops = keep.split(edges.num_sampled_edges)
                edges.num_sampled_edges = [int(hop.sum()) for hop in hops]
        if link_type is None and options.get("subgraph_type") == "bidirectional":
            # Of the edges that PyG merges into one, it names any.
            named, ends = data.edge_index[:, batch.e_id], batch.n_id[batch.edge_index]
            assert torch.equal(named.sort(dim=0).values, ends.sort(dim=0).values)
            expected.e_id = batch.e_id
            expected.edge_attr, expected.edge_time = batch.e_id.float(), data.edge_time[batch.e_id]
        assert same(read([batch]), read([expected]))


@pytest.mark.parametrize(("times", "kept"), [([5, 5], []), ([5, 3], [3, 3]), ([4, 5], [4, 4])])
def test_bidirectional_edges_stay_only_as_history(times, kept):
    data = Data(
        edge_index=torch.tensor([[0, 0], [1, 1]]), edge_time=torch.tensor(times), num_nodes=3
    )
    (batch,) = LinkNeighborLoader(
        data,
        [-1],
        torch.tensor([[0], [1]]),
        edge_label_time=torch.tensor([5]),
        time_attr="edge_time",
        subgraph_type="bidirectional",
        exclude_seed_edges=True,
    )
    assert batch.edge_time.tolist() == kept


BOTH = {"exclude_seed_edges": True, "true_negatives": True}


def loader_of(data=None, **more):
    options = {"neg_sampling": "binary", "batch_size": 100, "shuffle": True, **BOTH, **more}
    return LinkNeighborLoader(data or graph(40, 300), [5, 5], **options)


def assert_obeys(batches, data=None):
    edges = set(map(tuple, (data or graph(40, 300)).edge_index.t().tolist()))
    batches = [batch.cpu() for batch in batches]
    assert len(batches) == 3
    for batch in batches:
        assert batch.num_edges > 0
        assert leaks(batch) == 0
        negatives = batch.n_id[batch.edge_label_index[:, batch.edge_label == 0]]
        assert edges.isdisjoint(map(tuple, negatives.t().tolist()))


class Filtering(LinkNeighborLoader):
    def filter_fn(self, out):
        return super().filter_fn(out)


def with_own_sampler(**more):
    return loader_of(neighbor_sampler=NeighborSampler(graph(40, 300), [5, 5]), **more)


WAYS = {
    "plain": loader_of,
    "workers": lambda: loader_of(num_workers=1),
    "own sampler": with_own_sampler,
    "own sampler in workers": lambda: with_own_sampler(num_workers=1),
    "hook": lambda: loader_of(transform_sampler_output=lambda out: out),
    "pickled": lambda: pickle.loads(pickle.dumps(loader_of())),
    "subclass": lambda: Filtering(
        graph(40, 300), [5], neg_sampling="binary", batch_size=100, **BOTH
    ),
}


@pytest.mark.parametrize("way", WAYS)
def test_the_options_hold_bare_and_wrapped(device, way):
    assert_obeys(WAYS[way]())
    assert_obeys(PrefetchLoader(WAYS[way](), device))


def test_without_the_option_the_links_leak():
    assert all(leaks(batch) > 50 for batch in loader_of(exclude_seed_edges=False))


@pytest.mark.one_environment
def test_a_spawned_worker_obeys_them():
    wrapped = PrefetchLoader(
        with_own_sampler(num_workers=1, multiprocessing_context="spawn"), "cpu"
    )
    assert_obeys(wrapped)


def test_a_shared_sampler_is_left_alone():
    strict = with_own_sampler()
    options = {"neighbor_sampler": strict.link_sampler, "exclude_seed_edges": False}
    plain = LinkNeighborLoader(strict.data, [], batch_size=99, **options)
    assert_obeys(strict)
    assert leaks(next(iter(plain))) > 50


def test_the_options_may_be_assigned_between_epochs(device):
    loader = loader_of(exclude_seed_edges=False, true_negatives=False)
    wrapped = PrefetchLoader(loader, device)
    list(wrapped)
    loader.exclude_seed_edges = loader.true_negatives = True
    assert_obeys(wrapped)


def test_lightning_rebuilds_a_loader_with_them():
    tools = pytest.importorskip("lightning.fabric.utilities.data")
    with tools._replace_dunder_methods(torch.utils.data.DataLoader, "dataset"):
        bare, wrapped = loader_of(), PrefetchLoader(loader_of(), "cpu")
    for loader in (bare, wrapped):
        with warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)
            rebuilt = tools._update_dataloader(loader, range(300))
        assert_obeys(rebuilt)


def test_padding_and_the_cache_add_no_edge_back(device):
    plain = PrefetchLoader(loader_of(), device, num_threads=0)
    padded = PrefetchLoader(loader_of(), device, pad=True, feature_cache=FeatureCache(512))
    torch.manual_seed(0)
    expected = [batch.cpu() for batch in plain]
    torch.manual_seed(0)
    for batch, other in zip(padded, expected, strict=True):
        batch = batch.cpu()
        assert torch.equal(batch.e_id[batch.pad_edge_mask], other.e_id)
        assert torch.equal(batch.x[batch.pad_node_mask], other.x)


@pytest.mark.parametrize("option", BOTH)
def test_a_state_resumes_only_with_the_same_options(device, option):
    first = PrefetchLoader(loader_of(), device)
    next(batches := iter(first))
    state, second = first.state_dict(), PrefetchLoader(loader_of(), device, num_threads=5)
    second.load_state_dict(state)
    assert same(read(second), read(batches))
    with pytest.raises(ValueError, match=option):
        PrefetchLoader(loader_of(**{option: False}), device).load_state_dict(state)


def test_adj_t_loses_the_same_edges():
    data = graph(40, 300).coalesce().sort(sort_by_row=False)
    sparse = Data(x=data.x, adj_t=to_torch_csr_tensor(data.edge_index.flip(0), size=40))
    loaders = [loader_of(each, edge_label_index=data.edge_index) for each in (data, sparse)]
    batches = []
    for loader in loaders:
        torch.manual_seed(0)
        batches.append(list(loader))
    for expected, batch in zip(*batches, strict=True):
        rows = torch.arange(batch.num_nodes).repeat_interleave(batch.adj_t.crow_indices().diff())
        edges = zip(batch.adj_t.col_indices().tolist(), rows.tolist(), strict=True)
        assert Counter(edges) == Counter(map(tuple, expected.edge_index.t().tolist()))


def test_stores_lose_them_too(device):
    data, features, edges = graph(40, 300), MyFeatureStore(), MyGraphStore()
    features.put_tensor(data.x, group_name="u", attr_name="x", index=None)
    edges.put_edge_index(tuple(data.edge_index), KNOWS, "coo", size=(40, 40))
    loader = loader_of((features, edges), edge_label_index=(KNOWS, data.edge_index))
    for batch in (*loader, *PrefetchLoader(loader, device)):
        assert batch[KNOWS].num_edges > 0
        assert leaks(batch.cpu(), KNOWS) == 0


def test_links_of_a_type_that_the_graph_lacks():
    data, links = hetero_graph(), (("author", "likes", "paper"), torch.tensor([[1], [2]]))
    plain = LinkNeighborLoader(data, [2], links)
    assert same(
        seeded(LinkNeighborLoader(data, [2], links, exclude_seed_edges=True)), seeded(plain)
    )


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        (WRITES, TypeError, "a list of edge types"),
        ("yes", TypeError, "a list of edge types"),
        ([("a", "b", "c")], ValueError, "unknown edge type"),
        ([("paper", "cites", "paper")], ValueError, "cannot hold links between 'author' and"),
    ],
)
def test_bad_edge_types_are_errors(given, error, message):
    with pytest.raises(error, match=message):
        LinkNeighborLoader(hetero_graph(), [2], WRITES, exclude_seed_edges=given)


def test_a_homogeneous_graph_has_no_types_to_name():
    with pytest.raises(ValueError, match="the graph has none"):
        loader_of(exclude_seed_edges=[WRITES])


class Subclass(NeighborSampler):
    pass


@pytest.mark.parametrize("option", BOTH)
@pytest.mark.parametrize("sampler_class", [pyg.NeighborSampler, Subclass])
def test_another_sampler_is_an_error(option, sampler_class):
    options, sampler = (
        dict.fromkeys(BOTH, False) | {option: True},
        sampler_class(graph(40, 300), [2]),
    )
    with pytest.raises(ValueError, match=f"{option} cannot apply"):
        loader_of(neighbor_sampler=sampler, **options)
    loader = loader_of(**options)
    loader.link_sampler = sampler
    for each in (loader, PrefetchLoader(loader, "cpu")):
        with pytest.raises(ValueError, match=f"{option} cannot apply"):
            list(each)
