"""`pad=True` on the collate path: fixed shapes, with the real graphs untouched."""

import itertools
import random
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, example, given
from hypothesis import strategies as st
from small_graphs import Graphs, OwnDataset, edges, make_graph, molecules, run, with_noise
from support import read, repeatable, same
from torch.utils.data import Subset, SubsetRandomSampler
from torch_geometric import EdgeIndex, Index
from torch_geometric.data import Data, HeteroData
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GINEConv, global_add_pool, global_max_pool, global_mean_pool
from torch_geometric.utils import to_dense_batch

from pyg_prefetch import PrefetchLoader
from pyg_prefetch._small_graphs.pad import BatchPadder


def padded(dataset, batch_size=4, device="cpu", **options):
    return PrefetchLoader(DataLoader(dataset, batch_size, **options), device, pad=True)


def shapes(batch):
    """Of every attribute, lists included."""
    values = [value for store in batch.stores for value in store.values()]
    return tuple(len(v) if isinstance(v, list) else getattr(v, "shape", v) for v in values)


def skewed_molecules(count):
    """As in ESOL, the sizes are skewed, and their deviation is half of their mean."""
    sizes = 1 + np.random.default_rng(0).gamma(3.2, 3.9, count).astype(int)
    return [make_graph("plain", ["y", "edge_attr"], n, 2 * n + n // 4 - 2) for n in sizes.tolist()]


EXTRAS = ["y", "scalar", "label", "score", "flag", "name", "array", "half", "edge_attr", "face"]
EXTRAS += ["root_index", "part_batch", "nothing", "num_nodes"]


@repeatable(60, suppress_health_check=list(HealthCheck))
@given(
    form=st.sampled_from(["plain", "pairs", "hetero"]),
    extras=st.lists(st.sampled_from(EXTRAS), unique=True, max_size=5),
    sizes=st.lists(st.tuples(st.integers(1, 5), st.integers(0, 6)), min_size=2, max_size=9),
    holder=st.sampled_from([list, Graphs, OwnDataset]),
    batch_size=st.integers(1, 4),
    follow_batch=st.lists(st.sampled_from(["x", "edge_index", "name", "y"]), max_size=2),
)
# The nodes are as many as the edges, in all graphs but the last.
@example(
    form="plain",
    extras=["num_nodes"],
    sizes=[(2, 3), (1, 0)],
    holder=list,
    batch_size=2,
    follow_batch=[],
)
def test_real_graphs_are_kept_and_shapes_are_fixed(
    device, form, extras, sizes, holder, batch_size, follow_batch
):
    torch.manual_seed(0)
    dataset = holder([make_graph(form, extras, *size) for size in sizes])
    loader = padded(dataset, batch_size, device, follow_batch=follow_batch)
    batches = [batch.cpu() for batch in list(loader)]
    for batch, bare in zip(batches, loader.loader, strict=True):
        real = bare.num_graphs
        assert batch.pad_graph_mask.tolist() == [True] * real + [False] * (batch_size + 1 - real)
        graphs = batch.to_data_list()
        assert len(graphs) == batch.num_graphs == batch_size + 1
        assert same(read(graphs[:real]), read(bare.to_data_list()))
        for store in batch.node_stores:
            assert torch.equal(store.pad_node_mask, store.batch < real)
            assert store.batch[~store.pad_node_mask].unique().tolist() == [batch_size]
            assert torch.equal(store.ptr.diff(), store.batch.bincount())
            assert store.num_nodes == len(store.batch)
        for store in batch.edge_stores:
            ends = [batch[t] for t in store._key[::2]] if form == "hetero" else [batch, batch]
            for end, index in zip(ends, store.edge_index, strict=True):
                assert torch.equal(end.pad_node_mask[index], store.pad_edge_mask)
    assert len(set(map(shapes, batches))) == loader.stats.shapes
    # The trial batches are the loader's own, apart from a short last one.
    assert len(set(map(shapes, batches[: len(sizes) // batch_size]))) <= 1


@repeatable(60, suppress_health_check=list(HealthCheck))
@given(
    form=st.sampled_from(["plain", "pairs", "hetero"]),
    extras=st.lists(st.sampled_from(EXTRAS), unique=True, max_size=4),
    sizes=st.lists(st.tuples(st.integers(1, 5), st.integers(0, 6)), min_size=2, max_size=9),
    batch_size=st.integers(1, 4),
    follow_batch=st.lists(st.sampled_from(["x", "edge_index", "name", "y"]), max_size=2),
)
def test_stored_graphs_are_padded_as_listed_ones_are(
    device, form, extras, sizes, batch_size, follow_batch
):
    torch.manual_seed(0)
    graphs = [make_graph(form, extras, *size) for size in sizes]
    if form == "hetero":  # the kernel shifts only int64
        graphs = [graph.apply(torch.Tensor.long, "edge_index") for graph in graphs]
    stored, listed = (
        padded(dataset, batch_size, device, follow_batch=follow_batch)
        for dataset in (Graphs(graphs), list(Graphs(graphs)))
    )
    assert same(run(stored, device, epochs=1), run(listed, device, epochs=1))
    assert stored.stats.padding_share == listed.stats.padding_share


@pytest.mark.parametrize("form", ["plain", "pairs", "hetero"])
def test_stored_graphs_need_no_second_pass(device, form, monkeypatch):
    graphs = molecules(10, form, ["y", "name", "part_batch", "num_nodes"])
    dataset = Graphs([graph.apply(torch.Tensor.long, "edge_index") for graph in graphs])
    monkeypatch.setattr(BatchPadder, "pad", None)
    assert [b.num_graphs for b in padded(dataset + dataset, 8, device, follow_batch=["x"])] == [
        9
    ] * 3


def test_what_the_added_graphs_hold(device):
    extras = ["y", "label", "name", "edge_attr", "root_index", "face"]
    graphs = [make_graph("plain", extras, 3 + i % 4, 4 + i % 3) for i in range(6)]
    full, short = (b.cpu() for b in list(padded(graphs, 4, device, follow_batch=["edge_attr"])))
    assert shapes(full) == shapes(short)
    assert short.name[2:] == [None] * 3
    assert (short.y.shape, short.label.shape) == ((5, 2), (5,))
    assert short.ptr.diff()[2:4].tolist() == [0, 0]
    for name, mask in (("x", "node"), ("edge_attr", "edge"), ("y", "graph"), ("label", "graph")):
        assert not short[name][~short[f"pad_{mask}_mask"]].any()
    assert torch.equal(short.edge_attr_batch < 2, short.pad_edge_mask)
    assert short.batch[short.root_index].tolist() == [0, 1, 4, 4, 4]
    assert torch.equal(short.batch[short.face[0]] < 2, short.pad_edge_mask)
    degrees = short.edge_index[1].bincount(minlength=short.num_nodes)[~short.pad_node_mask]
    assert degrees.max() - degrees.min() <= 1


def test_graphs_of_one_size_have_node_attributes_and_labels():
    graphs = [
        Data(torch.ones(3, 1), edges(3, 3, 5), y=torch.ones(2), charge=torch.ones(3))
        for _ in range(5)
    ]
    for batch in padded(graphs):
        assert (len(batch.x), len(batch.charge), len(batch.y)) == (13, 13, 10)


def test_a_label_stays_per_graph_beside_a_single_virtual_node():
    graphs = []
    for n in range(1, 7):
        graph = HeteroData(y=torch.ones(1))
        graph["atom"].x, graph["virtual"].x = torch.ones(n, 1), torch.ones(1, 1)
        graph["atom", "virtual"].edge_index = edges(n, 1, n)
        graphs.append(graph)
    for batch in padded(graphs):
        assert len(batch.y) == 5
        assert len(batch["virtual"].x) == len(batch["virtual"].batch)


class TwoGraphs(Data):
    def __inc__(self, key, value, *args, **kwargs):
        sizes = {"edge_index_s": len(self.x_s), "edge_index_t": len(self.x_t)}
        return sizes.get(key, 0)


def test_indices_follow_their_own_inc():
    graphs = [
        TwoGraphs(
            x_s=torch.ones(n, 1),
            edge_index_s=edges(n, n, 2 * n),
            x_t=torch.ones(4, 1),
            edge_index_t=edges(4, 4, n + 3),
        )
        for n in range(1, 11)
    ]
    batches = list(padded(graphs, follow_batch=["x_s", "x_t", "edge_index_s", "edge_index_t"]))
    for batch in batches:
        for side in "st":
            graph_of_ends = batch[f"x_{side}_batch"][batch[f"edge_index_{side}"]]
            assert (graph_of_ends == batch[f"edge_index_{side}_batch"]).all()


def test_follow_batch_gives_a_mask_for_any_attribute():
    graphs = [Data(x_s=torch.ones(n % 4 + 1), x_t=torch.ones(n + 1)) for n in range(6)]
    for batch in padded(graphs, follow_batch=["x_s"]):
        assert torch.equal(batch.pad_graph_mask[batch.x_s_batch], batch.x_s == 1)


def test_cluster_ids_go_on_after_the_real_ones():
    graphs = molecules(8, extras=["part_batch"])
    for batch, bare in zip(padded(graphs), DataLoader(graphs, 4), strict=True):
        added = batch.part_batch[len(bare.part_batch) :]
        assert added.unique().tolist() == [int(bare.part_batch.max()) + 1]


def test_batches_that_pyg_joins_are_padded_too():
    graphs = molecules(10, extras=["edge_attr"])
    expected = list(padded(graphs))
    for graph in graphs:
        graph.edge_index = EdgeIndex(graph.edge_index, sparse_size=(graph.num_nodes,) * 2)
    loader = padded(graphs)
    assert [b.edge_index.tolist() for b in loader] == [b.edge_index.tolist() for b in expected]
    assert "EdgeIndex" in loader.stats.reason


@pytest.mark.parametrize("sort_order", [None, "row", "col"])
@pytest.mark.parametrize("is_undirected", [False, True])
def test_index_classes_are_kept_with_what_is_true_of_them(device, sort_order, is_undirected):
    def graph(n):
        ends = torch.tensor([[0, n - 1], [n - 1, 0]])
        ends = ends.flip(0) if sort_order == "col" else ends
        options = {"sort_order": sort_order, "is_undirected": is_undirected}
        return Data(
            x=torch.ones(n, 1),
            edge_index=EdgeIndex(ends, sparse_size=(n, n), **options),
            root_index=Index(torch.arange(n - 1), dim_size=n, is_sorted=True),
        )

    sizes = []
    for batch in [b.cpu() for b in list(padded([graph(n) for n in range(3, 9)], 4, device))]:
        index, roots = batch.edge_index.validate(), batch.root_index.validate()
        assert (index.sort_order, index.is_undirected) == (sort_order, is_undirected)
        assert index.sparse_size() == (roots.dim_size,) * 2 == (batch.num_nodes,) * 2
        assert roots.is_sorted
        first, second, *_ = batch.to_data_list()
        for each in (first, second):
            assert each.edge_index.validate().tolist() == graph(each.num_nodes).edge_index.tolist()
            assert each.root_index.validate().tolist() == list(range(each.num_nodes - 1))
        sizes += batch.ptr.diff()[batch.pad_graph_mask].tolist()
    assert sizes == list(range(3, 9))


def test_an_edge_index_between_two_types_gets_the_size_of_each():
    graphs = molecules(6, "hetero")
    for graph in graphs:
        store = graph["a", "b"]
        store.edge_index = EdgeIndex(store.edge_index, sparse_size=store.size())
    for batch in padded(graphs):
        assert batch["a", "b"].edge_index.validate().sparse_size() == batch["a", "b"].size()


@pytest.mark.parametrize("kind", ["c", ("a", "to", "a")], ids=["nodes", "edges"])
@pytest.mark.parametrize("odd_one", [0, 3, 8, 11])  # no trial batch has graphs 8 to 15
@pytest.mark.parametrize("others_have_it", [False, True])
def test_a_type_that_some_graphs_lack_is_refused(kind, odd_one, others_have_it):
    def graph(count):
        data = HeteroData()
        data["a"].x = torch.ones(3, 1)
        if count is not None:
            name = "x" if kind == "c" else "edge_index"
            data[kind][name] = torch.ones(count, 1) if kind == "c" else edges(3, 3, count)
        return data

    def with_odd_one(nothing):
        usual, odd = (2, nothing) if others_have_it else (nothing, 2)
        graphs = [graph(usual)] * 800
        graphs[odd_one] = graph(odd)
        return list(itertools.islice(padded(graphs, 8), 2))

    with pytest.raises(ValueError, match=f"only some graphs have .*{re.escape(repr(kind))}.*empty"):
        with_odd_one(None)
    mask = "pad_node_mask" if kind == "c" else "pad_edge_mask"
    real = sum(int(batch[kind][mask].sum()) for batch in with_odd_one(0))
    assert real == (30 if others_have_it else 2)


def test_a_batch_without_any_bond_has_the_same_shapes():
    graphs = molecules(6, extras=["edge_attr"])
    graphs[5].edge_attr = torch.tensor([])
    assert len({shapes(batch) for batch in padded(graphs, 5)}) == 1


@pytest.mark.parametrize("name", ["edge_attr", "edge_index"])
@pytest.mark.parametrize("position", [0, 5, 10])
def test_a_molecule_without_bonds_may_make_its_batch_float(name, position):
    graphs = molecules(12, extras=[])
    for graph in graphs:
        graph.edge_attr = torch.ones(graph.num_edges, 3, dtype=torch.int64)
    graphs[position][name] = torch.tensor([])
    loader = padded(graphs)
    for batch, bare in zip(loader, loader.loader, strict=True):
        assert torch.equal(batch.edge_attr[batch.pad_edge_mask], bare.edge_attr)
        assert batch.edge_index[:, ~batch.pad_edge_mask].min() >= bare.num_nodes
    assert loader.stats.shapes == 1


@pytest.mark.parametrize("edge_count", [0, 3])
def test_edges_may_first_show_their_shape_after_the_trials(edge_count):
    graphs = [Data(x=torch.ones(3), edge_index=torch.tensor([])) for _ in range(6)]
    loader = padded(graphs, 1)
    list(loader)
    graphs[1].edge_index = edges(3, 3, edge_count)
    _, batch, *later = loader
    assert torch.equal(batch.edge_index[:, batch.pad_edge_mask], graphs[1].edge_index)
    assert batch.edge_index[:, ~batch.pad_edge_mask].min() >= 3
    assert {shapes(each) for each in later} == {shapes(batch)}


def test_an_outsize_batch_takes_a_larger_size_and_loses_nothing():
    graphs = molecules(12)
    loader = padded(graphs)
    (usual,) = {shapes(batch) for batch in loader}
    graphs[5] = make_graph("plain", ["y", "name"], 500, 40)
    first, outsize, last = loader
    assert shapes(first) == shapes(last) == usual != shapes(outsize)
    assert same(read([outsize[1]]), read([graphs[5]]))
    assert loader.stats.shapes == 2


def test_an_attribute_that_turns_out_to_vary_gets_a_fixed_total():
    graphs = [graph.update({"rings": torch.ones(0)}) for graph in molecules(12)]
    loader = padded(graphs)
    list(loader)
    graphs[1].rings, graphs[9].rings = torch.ones(2), torch.ones(1)
    batches = list(loader)
    assert [int(batch.rings.sum()) for batch in batches] == [2, 0, 1]
    assert len(set(map(shapes, batches))) == 1


def test_an_attribute_added_between_epochs_is_padded():
    graphs = molecules()
    loader = padded(graphs)
    list(loader)
    for graph in graphs:
        graph.charge = torch.ones(graph.num_nodes)
    assert all(torch.equal(batch.charge.bool(), batch.pad_node_mask) for batch in loader)


def test_graphs_may_have_a_batch_vector_of_their_own():
    graphs = [g.update({"batch": torch.zeros(g.num_nodes).long()}) for g in molecules(6)]
    for batch in padded(graphs):
        assert len(batch.to_data_list()) == 5
        assert torch.equal(batch.batch < 4, batch.pad_node_mask)


@pytest.mark.parametrize("make_sampler", [list, SubsetRandomSampler])
def test_trial_batches_read_only_what_the_sampler_may(make_sampler):
    dataset = dict(zip("abcdef", molecules(6), strict=True))
    loader = padded(dataset, 2, sampler=make_sampler("fcba"))
    assert len({shapes(batch) for batch in loader}) == 1


def test_trial_batches_fill_no_cache():
    dataset = Graphs(molecules())
    assert len(list(padded(Subset(dataset, range(8))))) == 2
    assert dataset._data_list is None


@pytest.mark.parametrize("count", [0, 1])
def test_tiny_data_sets(count):
    assert [batch.num_graphs for batch in padded(molecules(count))] == [5] * count


def test_graphs_that_are_sorted_by_size_get_one_shape():
    graphs = sorted(skewed_molecules(1200), key=lambda graph: graph.num_nodes)
    assert len({shapes(batch) for batch in padded(graphs, 16)}) == 1


def test_choosing_the_sizes_leaves_the_rngs_alone():
    def noise(pad):
        dataset = Graphs(molecules(), with_noise)
        generator = torch.Generator().manual_seed(0)
        loader = DataLoader(dataset, 4, shuffle=True, generator=generator)
        torch.manual_seed(0), random.seed(0)
        return [batch.noise[:4] for batch in PrefetchLoader(loader, "cpu", pad=pad)]

    assert same(noise(True), noise(False))


@pytest.mark.parametrize("options", [{"background": True}, {"depth": 3, "num_threads": 4}])
def test_threads_change_nothing(device, options):
    dataset = Graphs([make_graph("plain", ["y"], 6000 + 500 * i, 40_000) for i in range(5)])
    loader = DataLoader(dataset, 2, num_workers=2)
    threaded = PrefetchLoader(loader, device, pad=True, **options)
    assert same(run(threaded, device), run(padded(dataset, 2)))


def test_targets_at_128_molecules():
    loader = padded(Graphs(skewed_molecules(1280)), 128, shuffle=True)
    batches = [(shapes(batch), loader.stats.padding_share) for _ in range(40) for batch in loader]
    commonest = max(map([shape for shape, _ in batches].count, {shape for shape, _ in batches}))
    assert commonest >= 0.99 * len(batches)
    assert 0.05 < np.mean([share for _, share in batches[9::10]]) <= 0.15


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = GINEConv(torch.nn.Linear(3, 4), edge_dim=3)
        self.head = torch.nn.Linear(12, 2)

    def forward(self, batch):
        x = self.conv(batch.x, batch.edge_index, batch.edge_attr).tanh()
        pools = (global_add_pool, global_mean_pool, global_max_pool)
        return self.head(torch.cat([p(x, batch.batch, size=batch.num_graphs) for p in pools], 1))


def test_outputs_and_gradients_equal_those_without_padding():
    model, graphs = Model(), skewed_molecules(11)
    for batch, bare in zip(padded(graphs), DataLoader(graphs, 4), strict=True):
        out, expected, mask = model(batch), model(bare), batch.pad_graph_mask
        torch.testing.assert_close(out[mask], expected)
        loss = (F.mse_loss(out, batch.y, reduction="none").mean(1) * mask).sum() / mask.sum()
        torch.testing.assert_close(
            torch.autograd.grad(loss, [*model.parameters()]),
            torch.autograd.grad(F.mse_loss(expected, bare.y), [*model.parameters()]),
        )


def test_to_dense_batch_with_max_num_nodes_keeps_the_real_nodes():
    for batch in padded(skewed_molecules(11)):
        most = int(batch.ptr.diff()[batch.pad_graph_mask].max())
        dense, _ = to_dense_batch(batch.x, batch.batch, 0, most, batch.num_graphs)
        position = torch.arange(batch.num_nodes) - batch.ptr[batch.batch]
        assert torch.equal(dense[batch.batch, position.clamp(max=most - 1)], batch.x)


def test_a_model_that_takes_the_batch_is_traced_once():
    traces = []
    model = torch.compile(Model(), backend=lambda g, _: traces.append(g) or g, dynamic=False)
    loader = padded(Graphs(skewed_molecules(100)), 16, shuffle=True)
    for batch in loader:
        model(batch)
    assert (len(traces), loader.stats.batches) == (1, 7)


def test_an_edge_index_object_is_traced_once():
    graphs = skewed_molecules(64)
    for graph in graphs:
        graph.edge_index = EdgeIndex(graph.edge_index, sparse_size=(graph.num_nodes,) * 2)
    traces = []

    @torch.compile(backend=lambda g, _: traces.append(g) or g, dynamic=False)
    def messages(x, edge_index):
        return x.index_select(0, edge_index[0])

    for batch in padded(graphs, 16):
        messages(batch.x, batch.edge_index)
    assert len(traces) == 1


def with_own_collate_fn():
    loader = DataLoader(molecules(), 4)
    loader.collate_fn = list
    return loader


def with_each(**attributes):
    return DataLoader([graph.update(attributes) for graph in molecules()], 4)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (with_own_collate_fn, "its own collate_fn"),
        (lambda: DataLoader(molecules(), batch_sampler=[[0, 1]]), "has no batch_size"),
        (lambda: DataLoader([(g, g) for g in molecules()], 4), "tuple.*only single graphs"),
        (lambda: with_each(more={"a": torch.ones(1)}), "'more' is neither.*exclude_keys"),
        (lambda: with_each(adj=torch.eye(2).to_sparse()), "'adj' is neither.*exclude_keys"),
        (lambda: DataLoader(molecules(4) + molecules(4, extras=["y"]), 4), "only some.*'name'"),
    ],
)
def test_what_cannot_be_padded_is_an_error_that_says_why(make, message):
    with pytest.raises(ValueError, match=f"pad=True cannot apply: .*{message}"):
        list(PrefetchLoader(make(), "cpu", pad=True))
