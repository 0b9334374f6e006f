"""What our link loader does with no option, and what PyG's keeps doing."""

import warnings

import pytest
import torch
from support import needs_torch_sparse, read, same
from torch_geometric import loader as pyg
from torch_geometric.data import Data, HeteroData
from torch_geometric.sampler import NegativeSampling
from torch_geometric.transforms import RandomLinkSplit, ToSparseTensor, ToUndirected

from pyg_prefetch import LinkNeighborLoader, NeighborLoader, NeighborSampler, PrefetchLoader

BUYS, SOLD = ("user", "buys", "item"), ("item", "sold_to", "user")
bare_and_wrapped = pytest.mark.parametrize(
    "wrap", [lambda it: it, lambda it: PrefetchLoader(it, "cpu", num_threads=3)]
)


def ring(nodes=100, reach=2, **attributes):
    """An undirected ring, in which every node has 2 * reach neighbours."""
    sources = torch.arange(nodes).repeat(reach)
    targets = (sources + torch.arange(1, reach + 1).repeat_interleave(nodes)) % nodes
    edges = torch.stack([sources, targets])
    return Data(edge_index=torch.cat([edges, edges.flip(0)], 1), num_nodes=nodes, **attributes)


def shop():
    """200 different purchases, at the times 0 to 199."""
    data, codes = HeteroData(), torch.randperm(50 * 50)[:200]
    data["user"].num_nodes = data["item"].num_nodes = 50
    data[BUYS].edge_index = torch.stack([codes // 50, codes % 50])
    data[BUYS].time = torch.arange(200)
    return data


def pairs(index):
    return set(map(tuple, index.t().tolist()))


def warnings_in(loader):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        list(loader), list(loader)
    return [str(each.message) for each in caught if "site-packages" not in each.filename]


@bare_and_wrapped
def test_a_link_is_not_its_own_input_and_a_negative_is_no_edge(wrap):
    data = ring(100, 5)
    for batch in wrap(
        LinkNeighborLoader(data, [-1], neg_sampling="binary", batch_size=50, shuffle=True)
    ):
        links = batch.edge_label_index
        assert not (pairs(links) | pairs(links.flip(0))) & pairs(batch.edge_index)
        assert not pairs(batch.n_id[links[:, batch.edge_label == 0]]) & pairs(data.edge_index)


@bare_and_wrapped
def test_a_splits_own_negatives_do_not_hide_that_its_links_are_edges(wrap):
    train, _, _ = RandomLinkSplit(is_undirected=True, neg_sampling_ratio=3)(ring())
    arguments = train, [-1], train.edge_label_index, train.edge_label
    for batch in wrap(LinkNeighborLoader(*arguments, batch_size=8, shuffle=True)):
        assert not pairs(batch.edge_label_index) & pairs(batch.edge_index)


def test_a_held_out_link_sees_the_edge_in_the_other_direction():
    data = Data(edge_index=torch.tensor([[1, 2], [0, 1]]), num_nodes=3)
    (batch,) = LinkNeighborLoader(data, [-1], torch.tensor([[0], [1]]))
    assert sorted(batch.e_id.tolist()) == [0, 1]


def test_a_directed_graph_keeps_the_edge_in_the_other_direction():
    data = Data(edge_index=torch.tensor([[0, 1, 1, 2, 3], [1, 0, 2, 3, 0]]), num_nodes=4)
    batch = next(iter(LinkNeighborLoader(data, [-1])))
    assert sorted(batch.e_id.tolist()) == [1, 4]


@pytest.mark.parametrize("option", [None, True])
def test_a_reverse_type_of_any_name_loses_the_links_too(option):
    data = shop()
    data[SOLD].edge_index = data[BUYS].edge_index.flip(0)
    for batch in LinkNeighborLoader(data, [-1], BUYS, batch_size=8, exclude_seed_edges=option):
        assert not pairs(batch[BUYS].edge_label_index) & pairs(batch[SOLD].edge_index.flip(0))


@bare_and_wrapped
def test_a_link_with_its_edges_own_time_does_not_see_itself(wrap):
    data = ToUndirected()(shop())
    for batch in wrap(
        LinkNeighborLoader(data, [-1], BUYS, None, data[BUYS].time, time_attr="time")
    ):
        link = batch[BUYS].input_id
        assert all((store.e_id < link).all() for store in batch.edge_stores)


@pytest.mark.parametrize("option", [None, True])
def test_negatives_do_not_consult_the_future(option):
    data = shop()
    links, times = (BUYS, data[BUYS].edge_index[:, :100]), data[BUYS].time[:100] - 1
    options = {"time_attr": "time", "neg_sampling": "binary", "true_negatives": option}

    def scored(known):
        torch.manual_seed(0)
        part = data.edge_subgraph({BUYS: torch.arange(known)})
        (batch,) = LinkNeighborLoader(part, [0], links, None, times, batch_size=100, **options)
        users, items = batch[BUYS].edge_label_index
        return (batch["user"].n_id[users] * 50 + batch["item"].n_id[items]).tolist()

    assert scored(200) == scored(100)


def test_no_negative_of_a_hub_is_an_edge():
    sources = torch.arange(0, 3000, 2)
    data = Data(edge_index=torch.stack([sources, torch.ones_like(sources)]), num_nodes=3000)
    to_hub = NegativeSampling("binary", 200, dst_weight=(torch.arange(3000) == 1).float())
    (batch,) = LinkNeighborLoader(data, [0], data.edge_index[:, :1], neg_sampling=to_hub)
    assert (batch.n_id[batch.edge_label_index[0, 1:]] % 2 == 1).all()


def test_light_float32_weights_get_their_share():
    weights = torch.cat([torch.tensor([2.0**24]), torch.ones(50_000)])
    data = Data(edge_index=torch.ones(2, 1, dtype=torch.long), num_nodes=50_001)
    negatives = NegativeSampling("triplet", 100_000, dst_weight=weights)
    (batch,) = LinkNeighborLoader(data, [0], neg_sampling=negatives)
    assert 230 < (batch.n_id[batch.dst_neg_index] > 0).sum() < 370  # 297 are due


@pytest.mark.usefixtures("triton")
def test_only_removing_edges_rules_out_the_device_engine(gpu):
    data = ring(12, 1)
    held_out = torch.tensor([[0, 1], [5, 6]])
    wrapped = PrefetchLoader(
        LinkNeighborLoader(data, [1], held_out, neg_sampling="binary"), gpu, engine="device"
    )
    assert (len(list(wrapped)), wrapped.stats.engine) == (2, "device")
    list(wrapped := PrefetchLoader(LinkNeighborLoader(data, [1]), gpu))
    assert wrapped.stats.engine == "host"
    with pytest.raises(ValueError, match="leaving the links out"):
        PrefetchLoader(LinkNeighborLoader(data, [1]), gpu, engine="device")


@bare_and_wrapped
def test_one_warning_if_most_edges_go(wrap):
    (message,) = warnings_in(wrap(LinkNeighborLoader(ring(), [2], batch_size=400)))
    assert all(word in message for word in ("shuffle", "batch_size", "disjoint"))
    assert not warnings_in(wrap(LinkNeighborLoader(ring(), [2], batch_size=20, shuffle=True)))


@pytest.mark.parametrize("negatives", [None, "binary"])
def test_pygs_loader_keeps_its_links_and_is_told_once(negatives):
    loader = pyg.LinkNeighborLoader(ring(), [-1], neg_sampling=negatives, batch_size=50)
    messages = warnings_in(wrapped := PrefetchLoader(loader, "cpu"))
    assert ["from pyg_prefetch" in each for each in messages] == [True] * bool(negatives)
    batch = next(iter(wrapped))
    assert pairs(batch.edge_label_index[:, :50]) <= pairs(batch.edge_index)


@pytest.mark.filterwarnings("ignore:PyG's link loader")
def test_a_state_moves_from_pygs_class_to_ours_with_the_same_links():
    theirs, ours = (
        PrefetchLoader(cls(ring(), [2], neg_sampling="binary", batch_size=50, shuffle=True), "cpu")
        for cls in (pyg.LinkNeighborLoader, LinkNeighborLoader)
    )
    next(batches := iter(theirs))
    ours.load_state_dict(theirs.state_dict())
    assert same(read(batch.input_id for batch in ours), read(batch.input_id for batch in batches))


@pytest.mark.parametrize(
    ("labels", "expected"),
    [([0, 1, 2], [1, 2, 3]), ([[1.0, 0], [0, 1], [1, 1]],) * 2, ([0.5, 1, 2],) * 2],
)
def test_labels_beside_negatives(labels, expected):
    arguments = ring(), [2], ring().edge_index[:, :3], torch.tensor(labels)
    (batch,) = LinkNeighborLoader(*arguments, neg_sampling="binary", batch_size=3)
    assert batch.edge_label[:3].tolist() == expected


def test_ratings_that_a_shift_would_corrupt_are_an_error():
    arguments = ring(), [2], ring().edge_index[:, :3], torch.tensor([0.5, 0, 4.5])
    with pytest.raises(ValueError, match="edge_label has zeros"):
        LinkNeighborLoader(*arguments, neg_sampling="binary")


def test_time_attr_is_not_ignored_beside_a_sampler():
    data = ring(time=torch.arange(100))
    with pytest.raises(ValueError, match="time_attr"):
        NeighborLoader(data, [-1], time_attr="time", neighbor_sampler=NeighborSampler(data, [-1]))


@needs_torch_sparse
def test_pygs_filter_is_not_left_to_misorder_edge_attributes():
    class Filtering(pyg.NeighborLoader):
        def filter_fn(self, out):
            return super().filter_fn(out)

    data = ToSparseTensor()(ring(edge_attr=torch.arange(400)))
    with pytest.raises(ValueError, match="'edge_attr' in another order"):
        list(PrefetchLoader(Filtering(data, [2]), "cpu"))


def shuffled_split(**options):
    data = ring()
    data.edge_label = torch.arange(400) % 2 + options.pop("least_label", 0)
    train, _, _ = RandomLinkSplit(**options)(data)
    order = torch.randperm(len(train.edge_label))
    return train, [-1], train.edge_label_index[:, order], train.edge_label[order]


@pytest.mark.parametrize(
    "relabel", [torch.clone, lambda y: 2 * y.sign() - 1, torch.nn.functional.one_hot]
)
def test_a_splits_negatives_may_have_any_label(relabel):
    *arguments, labels = shuffled_split()
    for batch in LinkNeighborLoader(*arguments, relabel(labels), batch_size=8):
        assert not pairs(batch.edge_label_index) & pairs(batch.edge_index)


def test_shuffled_negatives_do_not_become_positives():
    with pytest.raises(ValueError, match="add_negative_train_samples"):
        LinkNeighborLoader(*shuffled_split(), neg_sampling="binary")


def test_held_out_labels_from_one_are_no_negatives():
    arguments = shuffled_split(least_label=1, neg_sampling_ratio=0, disjoint_train_ratio=0.3)
    (batch,) = LinkNeighborLoader(*arguments, neg_sampling="binary", batch_size=400)
    assert batch.edge_label.unique().tolist() == [0, 1, 2]


@pytest.mark.parametrize("labels", [torch.arange(8) / 8, torch.eye(2).repeat(4, 1)])
def test_labels_that_pygs_loader_has_corrupted_are_an_error(labels):
    links = ring().edge_index[:, :8]
    arguments = ring(edge_label_index=links, edge_label=labels), [2], links, labels
    with pytest.raises(ValueError, match="edge_label"):
        list(PrefetchLoader(pyg.LinkNeighborLoader(*arguments, neg_sampling="binary"), "cpu"))


def test_a_sampler_that_would_leave_the_links_in_is_an_error():
    sampler = type("Mine", (NeighborSampler,), {})(ring(), [2])
    with pytest.raises(ValueError, match="exclude_seed_edges=False"):
        list(LinkNeighborLoader(ring(), [2], neighbor_sampler=sampler))


def test_no_negative_is_a_link_turned_round_in_an_undirected_graph():
    links = torch.tensor([[0, 1, 2], [3, 4, 5]])
    negatives = NegativeSampling("binary", 100)
    (batch,) = LinkNeighborLoader(ring(6, 1), [0], links, neg_sampling=negatives, batch_size=3)
    assert not pairs(batch.n_id[batch.edge_label_index[:, 3:]]) & pairs(links.flip(0))


def test_a_subclass_of_pygs_loader_can_still_read_its_sampler():
    class Counting(pyg.NeighborLoader):
        def filter_fn(self, out):
            return self.node_sampler.num_nodes, self.node_sampler.is_temporal

    assert next(iter(PrefetchLoader(Counting(ring(), [2]), "cpu"))) == (100, False)
