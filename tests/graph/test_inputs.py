"""Graphs as people pass them: the batches of a clean one, or a message that names the cause."""

import contextlib
import warnings

import numpy as np
import pytest
import torch
from support import WITH_PYG_LIB, WRITES, graph, hetero_graph, needs_pyg_lib, read, same, seeded
from torch_geometric import EdgeIndex
from torch_geometric import loader as pyg
from torch_geometric.data import Batch, Data, HeteroData
from torch_geometric.transforms import RandomLinkSplit, ToSparseTensor
from torch_geometric.utils import coalesce, sort_edge_index

import pyg_prefetch as ours
from pyg_prefetch import PrefetchLoader
from pyg_prefetch._large_graph.graph import checks


def overriding(base):
    return type("Custom", (base,), {"filter_fn": lambda self, out: base.filter_fn(self, out)})


@pytest.fixture(
    params=[
        "our class",
        "our class, wrapped",
        "built-in",
        "built-in, ordinary path",
        pytest.param("PyG", marks=needs_pyg_lib),
        pytest.param("PyG, ordinary path", marks=needs_pyg_lib),
    ]
)
def load(request):
    way = request.param

    def load(data, *args, link=False, **options):
        cls = getattr(
            ours if "our" in way else pyg, "LinkNeighborLoader" if link else "NeighborLoader"
        )
        cls = overriding(cls) if "ordinary" in way else cls
        loader = cls(data, [3], *args, **{"batch_size": 50, **options})
        if way == "our class":
            return loader
        return PrefetchLoader(loader, "cpu", fast_sampling="PyG" not in way)

    load.way = way
    return load


def told(loader):
    """Our warnings in two epochs."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        read(loader), read(loader)
    return [str(w.message) for w in caught if "site-packages" not in w.filename]


def refused_if(is_wrong, message):
    return pytest.raises(ValueError, match=message) if is_wrong else contextlib.nullcontext()


def test_clean_graphs_get_no_warning(load):
    data = graph(edge_label=torch.ones(1499), scale=torch.ones(3), cube=torch.ones(200, 1499))
    assert told(load(data)) == told(load(hetero_graph(), "paper")) == []
    assert told(load(data, link=True, batch_size=500, shuffle=True)) == []


class Repeating:
    def __iter__(self):
        return iter([1, 2, 1, 3])


@pytest.mark.parametrize("how", ["seeds", "imbalanced", "own sampler"])
@pytest.mark.parametrize("cls", [pyg.NeighborLoader, overriding(pyg.NeighborLoader)])
def test_repeated_seeds_give_true_edges(cls, how):
    data = graph()
    options = {
        "seeds": {"input_nodes": torch.tensor([1, 2, 1, 3])},
        "imbalanced": {"sampler": pyg.ImbalancedSampler(data)},
        "own sampler": {"sampler": Repeating()},
    }[how]
    for batch in PrefetchLoader(cls(data, [3], batch_size=50, **options), "cpu"):
        assert torch.equal(batch.n_id[batch.edge_index], data.edge_index[:, batch.e_id])


def test_false_claim_that_the_edges_are_sorted(load):
    with pytest.raises(ValueError, match="is_sorted"):
        list(load(graph(), is_sorted=True))
    data = Data(edge_index=sort_edge_index(graph().edge_index, sort_by_row=False), num_nodes=200)
    for batch in load(data, is_sorted=True):
        assert torch.equal(batch.n_id[batch.edge_index], data.edge_index[:, batch.e_id])


def test_sorted_edge_index_class(load):
    index = EdgeIndex(graph().edge_index).sort_by("col")[0]
    for batch in load(Data(edge_index=index, num_nodes=200), is_sorted=True):
        assert batch.n_id[batch.edge_index].tolist() == index[:, batch.e_id].tolist()


def test_no_seeds_and_no_edges(load):
    assert list(load(graph(), torch.tensor([]))) == []
    assert [batch.num_nodes for batch in load(Data(x=torch.ones(60, 1)))] == [50, 10]
    floating = Data(x=torch.ones(3, 1), edge_index=torch.empty(2, 0))
    assert [batch.num_edges for batch in ours.NeighborLoader(floating, [1], batch_size=3)] == [0]


@needs_pyg_lib
def test_fan_outs_as_an_array():
    assert len(list(PrefetchLoader(pyg.NeighborLoader(graph(), np.array([2]), batch_size=99)))) == 3


@pytest.mark.parametrize("name", ["input_time", "edge_label_time", "edge_label"])
def test_seed_values_that_were_not_selected_with_the_seeds(load, name):
    data, link = graph(time=torch.arange(200)), name != "input_time"
    seeds = data.edge_index[:, :100] if link else torch.arange(100, 200)
    options = {"link": link} | ({"time_attr": "time"} if "time" in name else {})
    with pytest.raises(ValueError, match=f"{name} has 200 entries for 100 seeds"):
        list(load(data, seeds, **options, **{name: data.time}))
    with pytest.raises(ValueError, match=f"{name} has 99 entries for 100 seeds"):
        list(load(data, seeds, **options, **{name: data.time[:99]}))


def test_times_too_coarse_to_lower():
    def warnings_for(dtype):
        data = graph(edge_time=(1.7e9 + torch.arange(1500.0, dtype=torch.float64)).to(dtype))
        options = {"time_attr": "edge_time", "edge_label_time": data.edge_time.long() - 1}
        return told(ours.LinkNeighborLoader(data, [1], batch_size=500, **options))

    with pytest.raises(ValueError, match=r"t - 1.* int64"):
        warnings_for(torch.float32)
    assert warnings_for(torch.float64) == []
    with pytest.raises(ValueError, match="int64"):
        ours.NeighborLoader(graph(time=1.7e9 + torch.arange(200.0)), [1], time_attr="time")


def test_adj_t_whose_edges_are_not_those_of_the_attributes():
    index, times = torch.tensor([[2, 1, 1], [1, 0, 0]]), torch.arange(3)
    adj_t = torch.sparse_coo_tensor(index.flip(0), torch.ones(3), (4, 4), check_invariants=True)
    merged = Data(adj_t=adj_t.coalesce(), edge_time=times, num_nodes=4)
    with pytest.raises(ValueError, match=r"'edge_time' needs .* each of 2 edges"):
        ours.NeighborLoader(merged, [1], time_attr="edge_time")
    with pytest.raises(ValueError, match="'edge_time' has 3 rows, but there are 2"):
        ours.NeighborLoader(merged, [1])
    assert (
        len(list(ours.NeighborLoader(Data(adj_t=adj_t, edge_index=index, num_nodes=4), [1]))) == 4
    )
    both = Data(adj_t=adj_t, edge_index=index.flip(1), edge_time=times, num_nodes=4)
    with pytest.raises(ValueError, match="adj_t and edge_index"):
        ours.NeighborLoader(both, [1])
    with pytest.raises(ValueError, match="adj_t and edge_index"):
        ours.NeighborLoader(both, [1], time_attr="edge_time")


@needs_pyg_lib
def test_sparse_tensor_whose_edges_are_not_those_of_the_weights(load):
    data = graph(w=torch.rand(1500))
    data.adj_t = ToSparseTensor()(graph()).adj_t
    with pytest.raises(ValueError, match="adj_t and edge_index"):
        list(load(data, weight_attr="w"))


def test_what_is_never_read_is_no_error(load):
    pairs, options = graph().edge_index[:, :60], {"link": True, "drop_last": True}
    assert len(list(load(graph(), pairs, edge_label=torch.ones(55), **options))) == 1
    assert told(ours.NeighborLoader(hetero_graph(), [], "venue")) == []
    if load.way == "PyG":
        loader = pyg.NeighborLoader(graph(w=torch.randn(1500)), [-1], weight_attr="w")
        assert len(list(PrefetchLoader(loader))) == 200


def test_wrong_length_of_an_attribute_that_was_set_before_the_edges(load):
    data = Data(num_nodes=200)
    data.edge_attr, data.edge_index = torch.ones(1501, 2), graph().edge_index
    with pytest.raises(ValueError, match="'edge_attr' has 1501 rows"):
        list(load(data))


def test_false_claim_that_the_times_are_sorted(load):
    index = torch.tensor([[1, 2, 3, 4, 5], [0] * 5])
    data = Data(edge_index=index, num_nodes=6, time=torch.tensor([4, 1, 9, 2, 3, 3]))
    with pytest.raises(ValueError, match=r"is_sorted.*time"):
        list(load(data, is_sorted=True, time_attr="time"))


def test_seeds_as_a_column(load):
    seeds = (graph().y > 2).nonzero()
    assert same(seeded(load(graph(), seeds)), seeded(load(graph(), seeds.flatten())))
    with pytest.raises(ValueError, match=r"shape \[40, 2\]"):
        list(load(graph(), seeds.view(40, 2)))


def test_mask_that_is_not_bool(load):
    mask = graph().y > 2
    if "our" in load.way:
        assert same(seeded(load(graph(), mask.long())), seeded(load(graph(), mask)))
    for wrong in (mask.float(), mask[1:], *([] if "our" in load.way else [mask.long()])):
        with pytest.raises((TypeError, ValueError), match="mask"):
            list(load(graph(), wrong))


@pytest.mark.parametrize(("name", "rows"), [("x", 200), ("y", 200), ("edge_attr", 1500)])
def test_attribute_with_a_row_too_few(load, name, rows):
    data = graph(num_nodes=200)
    data[name] = data[name][1:]
    with pytest.raises(ValueError, match=f"{name!r} has {rows - 1} rows, but there are {rows}"):
        list(load(data))


def test_pairs_in_rows(load):
    with pytest.raises(ValueError, match=r"edge_label_index has shape \[9, 2\]"):
        list(load(graph(), graph().edge_index[:, :9].t(), link=True))
    with pytest.raises(ValueError, match="edge_label_index"):
        list(load(hetero_graph(), (WRITES, torch.ones(9, 2).long()), link=True))


def test_batch_as_the_graph(load):
    loader = load(Batch.from_data_list([graph(), graph()]))
    assert (told(loader), next(iter(loader)).batch_size) == ([], 50)


def test_no_edge_type_ends_at_the_seeds(load):
    (message,) = told(load(hetero_graph(), "venue"))
    assert "No edge type ends at the seeds' type 'venue'" in message


@pytest.mark.filterwarnings("ignore:Unable to accurately infer")
def test_source_type_without_a_count(load):
    data, message = hetero_graph(), r"Set data\['venue'\].num_nodes"
    del data["venue"].num_nodes
    if "PyG" in load.way:  # which ran, and so must go on running
        with pytest.warns(UserWarning, match=message):
            list(load(data, "paper"))
    else:
        with pytest.raises(ValueError, match=message):
            list(load(data, "paper"))


def test_times_that_could_be_the_nodes_or_the_edges(load):
    data = graph(200, 200, time=torch.arange(200))
    data.edge_attr = None
    with pytest.raises(ValueError, match="'edge_time'"):
        list(load(data, time_attr="time"))


@pytest.mark.parametrize(
    ("option", "name", "bad"),
    [
        ("time_attr", "when", float("nan")),
        *(("weight_attr", "w", v) for v in (-1, float("nan"), float("inf"))),
    ],
)
def test_bad_time_or_weight_is_named(load, option, name, bad):
    if option == "weight_attr" and "our" not in load.way and not WITH_PYG_LIB:
        pytest.skip("PyG's class refuses weights without pyg-lib")
    data = graph(when=torch.rand(200), w=torch.rand(1500))
    data[name][7] = bad
    with pytest.raises(ValueError, match=f"{option} '{name}'" if "our" in load.way else option):
        list(load(data, **{option: name}))


@pytest.mark.parametrize("option", ["time_attr", "weight_attr"])
@pytest.mark.parametrize("name", ["missing", "edge_attr"])
def test_time_or_weight_that_is_not_a_number_each(option, name):
    with pytest.raises(ValueError, match=f"{option}='{name}'"):
        ours.NeighborLoader(graph(), [1], **{option: name})


def test_seed_that_is_never_drawn_may_be_out_of_range(load):
    assert len(list(load(graph(), torch.tensor([1, -1, 2]), sampler=[0, 2]))) == 1


def test_graph_is_checked_once(load, monkeypatch):
    calls, check = [], checks.check_ids
    monkeypatch.setattr(checks, "check_ids", lambda *args: calls.append(1) or check(*args))
    loader = load(graph())
    list(loader), list(loader)
    assert len(calls) == 2  # the sources and the targets


def test_custom_sampler_is_left_what_may_mean_something_else_to_it():
    class Custom(ours.NeighborSampler):
        pass

    data = graph()
    loader = pyg.NeighborLoader(data, [1], batch_size=99, neighbor_sampler=Custom(graph(), [1]))
    data.edge_index = data.edge_index[:, :0]
    data.edge_attr, loader.edge_label_index = None, torch.ones(9, 2)
    assert (told(wrapped := PrefetchLoader(loader)), wrapped.stats.sampler) == ([], "built-in")


def shop(back):
    """Purchases with times, and the edges `back` without."""
    data = HeteroData()
    data["user"].num_nodes = data["item"].num_nodes = 40
    data["user", "buys", "item"].edge_index = bought = torch.randint(40, (2, 100))
    data["user", "buys", "item"].when = torch.arange(100)
    data["item", "back", "user"].edge_index = back(bought)
    return data


@pytest.mark.parametrize(
    ("back", "is_reverse"),
    [
        (lambda bought: bought.flip(0), True),
        (lambda bought: coalesce(bought.flip(0)), True),
        (lambda bought: bought.flip(0)[:, :30], True),
        (lambda bought: torch.cat([bought.flip(0), torch.randint(40, (2, 50))], 1), True),
        (lambda bought: torch.randint(40, (2, 100)), False),
    ],
)
def test_reverse_edges_without_times(load, back, is_reverse):
    if "our" not in load.way and not WITH_PYG_LIB:
        pytest.skip("PyG's class refuses edge times without pyg-lib")
    with refused_if(is_reverse, "'back'.*'when'"):
        assert not told(load(shop(back), "user", input_time=torch.arange(40), time_attr="when"))


@pytest.mark.parametrize("classes", [1, 3])
def test_negatives_from_both_the_split_and_the_loader(load, classes):
    data = graph()
    data.edge_label = torch.randint(classes, (1500,))
    for has_negatives in (True, False):
        train = RandomLinkSplit(add_negative_train_samples=has_negatives)(data)[0]
        links = {"edge_label": train.edge_label, "neg_sampling": "binary", "batch_size": 999}
        for labels in (train.edge_label, None):
            with refused_if(has_negatives, "add_negative_train_samples=False"):
                list(
                    load(train, train.edge_label_index, link=True, **links | {"edge_label": labels})
                )


@pytest.mark.parametrize("name", ["input_time", "edge_label_time"])
def test_seed_times_with_two_columns(load, name):
    data, link = graph(time=torch.arange(200)), name != "input_time"
    seeds = data.edge_index[:, :60] if link else torch.arange(60)
    with pytest.raises(ValueError, match=rf"{name} has shape \[60, 2\]"):
        list(load(data, seeds, link=link, time_attr="time", **{name: torch.ones(60, 2).long()}))


IDS, PAIRS = torch.arange(3), torch.zeros(2, 3, dtype=torch.long)


@pytest.mark.parametrize(
    ("make", "arguments"),
    [
        (hetero_graph, {"input_nodes": {"paper": IDS, "author": IDS}}),
        (hetero_graph, {"input_nodes": [("paper", IDS), ("author", IDS)]}),
        (hetero_graph, {"input_nodes": ["paper", "author"]}),
        (hetero_graph, {"input_nodes": IDS}),
        (hetero_graph, {"input_nodes": None}),
        (hetero_graph, {"input_nodes": "ghost"}),
        (graph, {"input_nodes": ("paper", IDS)}),
        (graph, {"input_time": np.arange(200)}),
        (hetero_graph, {"edge_label_index": {WRITES: PAIRS}}),
        (hetero_graph, {"edge_label_index": [WRITES, ("paper", "cites", "paper")]}),
        (hetero_graph, {"edge_label_index": PAIRS}),
        (hetero_graph, {"edge_label_index": (WRITES, PAIRS.numpy())}),
        (graph, {"edge_label_index": PAIRS.numpy()}),
        (graph, {"edge_label_index": tuple(PAIRS)}),
        (graph, {"edge_label_index": IDS}),
        (hetero_graph, {"edge_label_index": ("paper", "haunts", "paper")}),
    ],
)
def test_seeds_that_pyg_would_fail_on_without_a_word(make, arguments):
    (name,) = arguments
    cls = ours.LinkNeighborLoader if "edge" in name else ours.NeighborLoader
    with pytest.raises((TypeError, ValueError), match=name):
        cls(make(), [2], **arguments)


@pytest.mark.parametrize(
    "options", [{"pad": True}, {"feature_cache": 600}, {"engine": "device"}], ids="".join
)
@pytest.mark.parametrize("fault", ["id", "time"])
@pytest.mark.filterwarnings("ignore:engine='device' needs")
def test_trial_batches_skip_the_seeds_that_could_not_be_sampled(device, triton, options, fault):
    data, seeds, timed = graph(40, 100), torch.arange(40), {}
    data.x, data.edge_attr = data.x.pin_memory() if device.type != "cpu" else data.x, None
    if fault == "id":
        seeds[8:] = torch.tensor([-1, 40]).repeat(16)
    elif "engine" in options:
        pytest.skip("times are for the host engine")
    else:
        data.time = torch.arange(40)
        timed = {"time_attr": "time", "input_time": torch.where(seeds < 8, 9.0, torch.nan)}
    loader = ours.NeighborLoader(data, [2], seeds, batch_size=4, sampler=range(8), **timed)
    assert len(list(PrefetchLoader(loader, device, **options))) == 2
