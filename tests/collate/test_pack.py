"""`pack` keeps every graph as it was read, or says which item it cannot keep."""

import doctest
import gc
import random
import sys
from collections import OrderedDict, defaultdict
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torch_geometric.transforms as T
from hypothesis import HealthCheck, given
from hypothesis import strategies as st
from small_graphs import EXTRAS, Graphs, OwnDataset, Pairs, make_graph, molecules, run, with_noise
from support import read, repeatable, same
from torch.utils.data import ConcatDataset, Subset
from torch_geometric import EdgeIndex
from torch_geometric.data import Batch, Data, HeteroData, InMemoryDataset
from torch_geometric.loader import DataLoader

from pyg_prefetch import PrefetchLoader, pack

pytestmark = pytest.mark.filterwarnings("ignore:Unable to accurately infer")


def quietly(dataset, **options):
    return pack(dataset, log=False, **options)


def by_name(batch):
    """A batch's values, whatever their order: a stored graph has `num_nodes` last."""
    return [read(sorted(store.items())) for store in batch.stores]


@repeatable(60, suppress_health_check=list(HealthCheck))
@given(
    form=st.sampled_from(["plain", "no features", "pairs", "hetero"]),
    extras=st.lists(st.sampled_from(list(EXTRAS)), unique=True, max_size=6),
    sizes=st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), min_size=1, max_size=6),
    holder=st.sampled_from([list, OwnDataset, iter]),
)
def test_packed_batches_are_the_data_sets(form, extras, sizes, holder):
    if {"face", "root_index"} & set(extras):  # so that every id has its node
        extras = list(dict.fromkeys([*extras, "num_nodes"]))
    graphs = [make_graph(form, extras, n, e if n else 0) for n, e in sizes]
    packed = quietly(holder(graphs))
    loader = PrefetchLoader(DataLoader(packed, 3), "cpu")
    assert same(list(map(by_name, loader)), list(map(by_name, DataLoader(graphs, 3))))
    assert loader.stats.reason == "" or len(graphs) == 1
    assert same(run(loader), run(loader.loader))


def test_the_example_in_the_docstring():
    (example,) = doctest.DocTestFinder().find(pack)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert (failed, attempted > 0) == (0, True)


def points(count=70):
    graphs = molecules(count, extras=())
    return [g.update({"pos": torch.rand(g.num_nodes, 2), "y": i % 3}) for i, g in enumerate(graphs)]


@pytest.mark.parametrize("num_workers", [0, 2])
def test_the_result_is_a_plain_data_set_with_the_transform_applied(num_workers):
    source = Graphs(points(), T.Distance(norm=False))
    packed = quietly(source, num_workers=num_workers)
    assert source._data_list is None
    assert (type(packed), packed.transform, packed._data_list) == (InMemoryDataset, None, None)
    assert same(read(packed), read(source))
    assert (packed.num_classes, packed.num_features, packed.num_edge_features) == (3, 3, 1)
    assert same(read(packed[10:20:3]), read(source[10:20:3]))
    shuffled, order = packed.shuffle(return_perm=True)
    assert same(read(shuffled), read(source[order]))


def test_every_item_is_read_once_and_then_a_few_again(capsys):
    dataset = OwnDataset(molecules(100))
    pack(dataset)
    assert dataset.reads[:100] == list(range(100))
    assert len(dataset.reads) == 116
    assert "100/100" in capsys.readouterr().err
    quietly(dataset)
    assert capsys.readouterr().err == ""


def flipped_by_python(graph):
    return graph.clone().apply(torch.neg, "x") if random.random() < 0.5 else graph


def rarely_changed(graph):
    return graph.clone().apply(torch.neg, "x") if np.random.rand() < 1e-9 else graph


@pytest.mark.parametrize("transform", [with_noise, flipped_by_python, rarely_changed])
@pytest.mark.parametrize(("holder", "num_workers"), [(list, 0), (list, 1), (iter, 0)])
def test_a_data_set_that_draws_is_refused(transform, holder, num_workers):
    dataset = OwnDataset(molecules(20), transform)
    with pytest.raises(ValueError, match=r"draws random numbers.*allow_random=True"):
        quietly(dataset if holder is list else iter(dataset), num_workers=num_workers)


class OwnNoise:
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __call__(self, graph):
        return graph.clone().update({"note": [self.rng.random(2)]})


@pytest.mark.parametrize("num_workers", [0, 1])
def test_a_data_set_with_a_generator_of_its_own_is_refused(num_workers):
    with pytest.raises(ValueError, match=r"in 'note'.* random .*allow_random=True"):
        quietly(OwnDataset(molecules(20), OwnNoise()), num_workers=num_workers)


def test_allow_random_keeps_one_draw():
    dataset = OwnDataset(molecules(20), with_noise)
    torch.manual_seed(0), random.seed(0)
    packed = quietly(dataset, allow_random=True)
    after_packing = torch.rand(1), random.random()
    torch.manual_seed(0), random.seed(0)
    assert same(read(packed), read(dataset))
    assert after_packing == (torch.rand(1), random.random())
    assert len(quietly(dataset, allow_random=True, num_workers=1)) == 20


def typed(edge_index):
    graph = HeteroData()
    graph["a"].x, graph["b"].x = torch.ones(5, 1), torch.ones(3, 1)
    graph["a", "b"].edge_index = edge_index
    return graph


def three_nodes(**attributes):
    return Data(x=torch.ones(3, 1), **attributes)


@pytest.mark.parametrize("bad_id", [3, -1])
@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda ids: three_nodes(edge_index=ids), "edge_index"),
        (lambda ids: three_nodes(edge_index=ids.to(torch.int8)), "edge_index"),
        (lambda ids: three_nodes(edge_index=EdgeIndex(ids)), "edge_index"),
        (lambda ids: three_nodes(edge_label_index=ids), "edge_label_index"),
        (lambda ids: three_nodes(face=ids[[0, 0, 1]]), "face"),
        (lambda ids: three_nodes(root_index=int(ids[1])), "root_index"),
        (lambda ids: three_nodes(hop_index=[ids * 0, ids]), "hop_index"),
        (lambda ids: three_nodes(more={"edge_index": ids}), "edge_index"),
        (lambda ids: Pairs(x=torch.ones(9, 1), other=torch.ones(3), pick=ids[1]), "pick"),
        (lambda ids: typed(ids + torch.tensor([[4], [0]])), "edge_index"),
    ],
)
def test_an_id_outside_its_graph_is_refused(make, name, bad_id):
    good, bad = (make(torch.tensor([[0], [last]])) for last in (2, bad_id))
    assert len(quietly([good, good])) == 2
    with pytest.raises(ValueError, match=f"found {bad_id} in .*{name}.* of item 1.* below 3"):
        quietly([good, bad])


def test_edges_need_nodes_but_what_is_not_shifted_may_be_anything():
    class Global(Data):
        def __inc__(self, *args):
            return 0

    edge = torch.tensor([[0], [70]])
    with pytest.raises(ValueError, match="below 0"):
        quietly([Data(x=torch.ones(0, 1), edge_index=edge * 0)])
    assert len(quietly([Global(x=torch.ones(3, 1), edge_index=edge)] * 2)) == 2
    assert len(quietly([three_nodes(y=torch.tensor([-1]), z=edge, number=70)] * 2)) == 2


@pytest.mark.parametrize("name", ["target_node", "node_type", "pos"])
def test_a_number_does_not_become_the_node_count(name):
    graphs = [Data(edge_index=torch.tensor([[0, 1], [1, 2]]), **{name: 1}) for _ in range(4)]
    loader = PrefetchLoader(DataLoader(quietly(graphs), 2), "cpu")
    assert same(run(loader), run(DataLoader(graphs, 2)))
    assert quietly([three_nodes(target_node=1)] * 2).target_node.tolist() == [1, 1]


class Listed(InMemoryDataset):
    def __init__(self, graphs):
        super().__init__()
        self._data_list = graphs

    def len(self):
        return len(self._data_list)

    def get(self, index):
        return self._data_list[index]


def test_a_subclass_may_keep_its_graphs_where_pyg_has_its_cache():
    graphs = molecules()
    assert same(read(quietly(Listed(graphs))), read(graphs))
    assert len(list(PrefetchLoader(DataLoader(Listed(graphs), 4), "cpu", pad=True))) == 3


def test_empty_attributes_take_the_form_of_the_others():
    graphs = molecules(extras=["edge_attr"])
    for graph in graphs:
        graph.edge_attr = graph.edge_attr.long()
    expected = read(graphs)
    for graph in graphs[::5]:
        graph.edge_attr = graph.edge_index = torch.tensor([])
    assert same(read(quietly(graphs)), expected)
    assert quietly(graphs[::5])[1].edge_attr.shape == (0,)


def test_values_that_are_not_plain_tensors_are_kept_as_they_are():
    def graph(i):
        return Data(
            x=torch.full((2, 1), float("nan")),
            edge_index=EdgeIndex([[0], [1]], sparse_size=(2, 2)),
            adj=torch.eye(2).to_sparse(),
            more={"a": torch.ones(i), "b": [i]},
            layers=[torch.ones(i), torch.zeros(1)],
            batch_id=i,
            handle=object(),
        )

    source = OwnDataset(range(4), graph)
    for got, expected in zip(quietly(source), source, strict=True):
        assert type(got.edge_index) is EdgeIndex
        assert torch.equal(got.adj.to_dense(), torch.eye(2))
        names = ["x", "more", "layers", "batch_id"]
        assert same(read(got[n] for n in names), read(expected[n] for n in names))


def test_a_data_set_may_reuse_one_graph_and_its_buffers():
    graph = Data(x=torch.zeros(2, 1), array=np.zeros(2))

    def refill(i):
        graph.x.fill_(i), graph.array.fill(i)
        return graph

    packed = quietly(OwnDataset(range(100), refill))
    assert [(int(g.x[0]), g.array[0]) for g in packed] == [(i, i) for i in range(100)]


@pytest.mark.parametrize("mapping", [dict, OrderedDict, partial(defaultdict, list)])
def test_a_data_set_may_reuse_the_buffers_inside_other_values(mapping):
    graph = Data(
        num_nodes=4, edge_index=EdgeIndex([[0], [0]]), more=mapping(a=[0], b=(torch.zeros(1),))
    )

    def refill(i):
        graph.more["a"][0] = i
        graph.edge_index.as_tensor().fill_(i), graph.more["b"][0].fill_(i)
        return graph

    packed = quietly(OwnDataset(range(4), refill))
    found = [(int(g.edge_index[0, 0]), g.more["a"][0], int(g.more["b"][0])) for g in packed]
    assert found == [(i, i, i) for i in range(4)]


def test_no_graph_object_is_held_meanwhile():
    def count_graphs():
        return sum(type(obj) is Data for obj in gc.get_objects())

    counts = []

    def counting(graph):
        if graph.name == "last":
            counts.append(count_graphs())
        return graph

    graphs = molecules(600)
    graphs[-1].name = "last"
    inner = Graphs(graphs, counting)
    before = count_graphs()
    quietly(ConcatDataset([Subset(inner, range(600))]))
    assert counts[0] - before < 5


def with_odd_item(**attributes):
    graphs = molecules(200)
    for name, value in attributes.items():
        setattr(graphs[151], name, value)
    return graphs


def with_odd_store():
    graphs = molecules(3, "hetero")
    graphs[2]["c"]
    return graphs


class NeedsArguments(Data):
    def __init__(self, x):
        super().__init__(x=x)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: with_odd_item(extra=1), ValueError, "item 151 .* has 'extra'"),
        (lambda: with_odd_item(y=None), ValueError, "item 151 .* has 'y'"),
        (lambda: with_odd_item(x=torch.ones(2, 9)), ValueError, r"'x': in item 151 .*\[\*, 9\]"),
        (lambda: with_odd_item(y=torch.ones(1, 2).long()), ValueError, "'y': in item 151 .*int64"),
        (lambda: with_odd_item(y=1.0), ValueError, "'y': in item 151 it is a number"),
        (lambda: with_odd_item(name=torch.tensor([])), ValueError, "'name': in item 151 .* empty"),
        (lambda: with_odd_item(_id=7), ValueError, "lose '_id' of item 151"),
        (with_odd_store, ValueError, "item 2 .* a store 'c'"),
        (lambda: [*molecules(3), None], TypeError, "item 3 is of type NoneType"),
        (lambda: [(g, 1) for g in molecules()], TypeError, "item 0 is of type tuple"),
        (lambda: [Batch.from_data_list(molecules())], TypeError, "item 0 is of type DataBatch"),
        (lambda: [*molecules(3), HeteroData()], TypeError, "item 3 is a HeteroData"),
        (lambda: [NeedsArguments(torch.ones(1))], TypeError, "without arguments"),
        (lambda: [Data(num_nodes=2)] * 2, ValueError, "other than num_nodes"),
        (lambda: {g.name: g for g in molecules()}, TypeError, "other keys, pass a list"),
        (lambda: OwnDataset({0: Data(y=1), 2: Data(y=2)}), TypeError, "KeyError for 1.* keys"),
        (lambda: OwnDataset(["C"], {}.__getitem__), KeyError, "C"),
        (lambda: DataLoader(molecules(), 4), TypeError, "pass that loader's dataset"),
        (list, ValueError, "empty"),
        (lambda: molecules()[0], TypeError, "data set of graphs, got Data"),
    ],
)
def test_what_cannot_be_kept_is_an_error_that_names_it(make, error, message):
    with pytest.raises(error, match=message):
        quietly(make())


class MadeInWorker(torch.utils.data.Dataset):
    def __init__(self, make, length):
        self.make, self.length = make, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.make(index)


def odd_at_151(index):
    return Data(x=torch.ones(1), extra=1 if index == 151 else None)


def with_parts(index):
    return Data(x=torch.ones(1), parts=[torch.full((2,), index)])


def with_lambda(index):
    return Data(x=torch.ones(1), rule=lambda: None)


def test_errors_with_workers():
    with pytest.raises(ValueError, match=r"item 151 .* has 'extra'"):
        quietly(MadeInWorker(odd_at_151, 200), num_workers=1)
    assert len(quietly(molecules(200), num_workers=1)) == 200
    with pytest.raises(ValueError, match="Pass num_workers=0"):
        quietly(iter(molecules()), num_workers=1)
    with pytest.raises(ValueError, match="at least 0"):
        quietly(molecules(), num_workers=-1)


def test_workers_send_no_tensor_that_holds_a_file_open():
    graphs = MadeInWorker(with_parts, 4)
    parts = [graph.parts[0] for graph in quietly(graphs, num_workers=1)]
    assert same(parts, [torch.full((2,), i) for i in range(4)])
    assert not any(part.is_shared() for part in parts)


def test_what_a_worker_cannot_send_is_an_error():
    with pytest.raises(TypeError, match=r"items 0 to 0 .*lambda.*Pass num_workers=0"):
        quietly(MadeInWorker(with_lambda, 1), num_workers=1)


def private_kilobytes(path):
    """For each mapping of the file in this process, how much of it has been copied."""
    found, is_that_file = [], False
    for line in Path("/proc/self/smaps").read_text().splitlines():
        if not line.split()[0].endswith(":"):
            is_that_file = line.endswith(str(path))
        elif is_that_file and line.startswith("Anonymous:"):
            found.append(int(line.split()[1]))
    return found


@pytest.mark.parametrize("num_workers", [0, 2])
def test_a_saved_data_set_is_read_in_place_so_ranks_share_it(device, tmp_path, num_workers):
    packed, path = quietly(molecules(300, "pairs")), tmp_path / "packed.pt"
    torch.save(packed, path)
    assert b"pyg_prefetch" not in path.read_bytes()
    mapped = torch.load(path, mmap=True, weights_only=False)
    address = mapped._data.x.data_ptr()
    loader = PrefetchLoader(DataLoader(mapped, 32, num_workers=num_workers), device)
    assert same(run(loader, device), run(DataLoader(packed, 32)))
    assert (loader.stats.reason, mapped._data.x.data_ptr()) == ("", address)
    if sys.platform == "linux":
        assert private_kilobytes(path) == [0]


@pytest.mark.parametrize(
    "draw", [torch.rand, lambda n: torch.tensor(np.random.default_rng().random(n))]
)
def test_a_random_stream_is_not_frozen(draw):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter([Data(x=draw(2)) for _ in range(3)])

    with pytest.raises(ValueError, match="allow_random"):
        quietly(Stream())
