"""One graph, built in every form that we accept, gives the whole graph's outputs in each."""

import gc
import weakref

import numpy as np
import pytest
import torch
import torch_geometric.typing
from hypothesis import HealthCheck, given
from hypothesis import strategies as st
from support import (
    WRITES,
    graph,
    hetero_graph,
    needs_torch_sparse,
    read,
    repeatable,
    same,
)
from torch_geometric import EdgeIndex
from torch_geometric import loader as pyg
from torch_geometric.data import Data, HeteroData
from torch_geometric.nn import GINEConv, SimpleConv
from torch_geometric.testing import MyFeatureStore, MyGraphStore
from torch_geometric.transforms import ToSparseTensor
from torch_geometric.utils import coalesce, to_edge_index

from pyg_prefetch import LinkNeighborLoader, NeighborLoader, NeighborSampler, PrefetchLoader

NODE, EDGE = "cell", ("cell", "cell", "cell")  # the node type has its relation's name
LAYOUTS = {"coo": torch.sparse_coo, "csr": torch.sparse_csr, "csc": torch.sparse_csc}


def sorted_by(end, index, attr):
    order = torch.argsort(index[end] * 1000 + index[1 - end])
    return index[:, order], attr[order]


def pointers(ids, count):
    return torch.searchsorted(ids.contiguous(), torch.arange(count + 1))


def in_memory(typed, x, **edges):
    if not typed:
        return Data(x=x, **edges)
    data = HeteroData()
    data.get_node_store(NODE).x = x
    data.get_edge_store(*EDGE).update(edges)
    return data


def as_edge_index(convert):
    def build(typed, x, index, attr):
        return in_memory(typed, x, edge_index=convert(index), edge_attr=attr)

    return build


def as_matrix(layout):
    def build(typed, x, index, attr):
        index, attr = sorted_by(0 if layout == "csc" else 1, index, attr)
        size = len(x), len(x)
        if layout == "torch-sparse":
            adj_t = torch_geometric.typing.SparseTensor(index[1], None, index[0], None, size)
        else:
            ones = torch.ones(len(attr))
            adj_t = torch.sparse_coo_tensor(index.flip(0), ones, size, check_invariants=True)
            adj_t = adj_t.coalesce().to_sparse(layout=LAYOUTS[layout])
        return in_memory(typed, x, adj_t=adj_t, edge_attr=attr)

    return build


def as_stores(layout, has_size=True):
    def build(typed, x, index, attr):
        if layout != "coo":
            index, attr = sorted_by(0 if layout == "csr" else 1, index, attr)
        row = pointers(index[0], len(x)) if layout == "csr" else index[0].contiguous()
        col = pointers(index[1], len(x)) if layout == "csc" else index[1].contiguous()
        features, structure = MyFeatureStore(), MyGraphStore()
        size = (len(x), len(x)) if has_size else None
        structure.put_edge_index((row, col), EDGE if typed else None, layout, size=size)
        for name, values, group in (("x", x, NODE), ("edge_attr", attr, EDGE)):
            group = group if typed else None
            features.put_tensor(values, group_name=group, attr_name=name, index=None)
        return features, structure

    return build


FORMS = {
    "edge_index": as_edge_index(lambda index: index),
    "int32": as_edge_index(torch.Tensor.int),
    "transposed pairs": as_edge_index(lambda index: index.t().contiguous().t()),
    "EdgeIndex": as_edge_index(EdgeIndex),
    **{f"{layout} adj_t": as_matrix(layout) for layout in LAYOUTS},
    **{f"{layout} stores": as_stores(layout) for layout in LAYOUTS},
    "stores without a size": as_stores("coo", has_size=False),
}
if torch_geometric.typing.WITH_TORCH_SPARSE:
    FORMS["SparseTensor"] = as_matrix("torch-sparse")


@pytest.mark.parametrize("form", FORMS)
@repeatable(8, suppress_health_check=list(HealthCheck))
@given(nodes=st.integers(3, 20), edges=st.integers(1, 60), typed=st.booleans())
@pytest.mark.filterwarnings("ignore:Sparse")
def test_every_form_gives_the_outputs_of_the_whole_graph(form, nodes, edges, typed):
    generator = torch.Generator().manual_seed(edges)
    index = coalesce(torch.randint(nodes - 1, (2, edges), generator=generator))  # one is isolated
    index = index[:, torch.randperm(index.shape[1], generator=generator)]
    x, attr = (torch.randn(count, 4, generator=generator) for count in (nodes, index.shape[1]))
    conv = GINEConv(torch.nn.Identity())
    expected = conv(conv(x, index, attr), index, attr)

    seeds = torch.randperm(nodes, generator=generator)
    data = FORMS[form](typed, x, index, attr)
    bare = NeighborLoader(data, [-1, -1], (NODE, seeds) if typed else seeds, batch_size=5)
    for loader in (bare, PrefetchLoader(bare, "cpu"), PrefetchLoader(bare, "cpu", num_threads=3)):
        outputs = []
        for batch in loader:
            (of_nodes,), (of_edges,) = batch.node_stores, batch.edge_stores
            joins = of_edges.adj_t if "adj_t" in of_edges else of_edges.edge_index.long()
            # PyG's layers do not take CSC.
            if isinstance(joins, torch.Tensor) and joins.layout == torch.sparse_csc:
                joins = to_edge_index(joins)[0].flip(0)
            hidden = conv(of_nodes.x, joins, of_edges.edge_attr)
            outputs.append(conv(hidden, joins, of_edges.edge_attr)[: of_nodes.batch_size])
        torch.testing.assert_close(torch.cat(outputs), expected[seeds])


@pytest.mark.parametrize("layout", ["coo", "csr"])
@pytest.mark.filterwarnings("ignore:Sparse")
def test_a_matrix_keeps_its_parallel_edges(layout):
    data = graph(20, 60)
    index, attr = sorted_by(1, *coalesce(data.edge_index, torch.randn(60, 8)))
    data = FORMS[f"{layout} adj_t"](False, data.x, index, attr)
    (batch,) = NeighborLoader(data, [9], batch_size=20, replace=True)
    edges, conv = index[:, batch.e_id], GINEConv(torch.nn.Identity())
    expected = conv(data.x, edges, attr[batch.e_id])
    if layout == "coo":
        assert not batch.adj_t.is_coalesced()
    else:
        torch.testing.assert_close(conv(batch.x, batch.adj_t, batch.edge_attr), expected)
    torch.testing.assert_close(SimpleConv()(batch.x, batch.adj_t), SimpleConv()(data.x, edges))


@needs_torch_sparse
@pytest.mark.parametrize("is_given", [False, True])
def test_edge_attributes_follow_a_sparse_tensor_in_pygs_loader_too(is_given):
    data = ToSparseTensor()(graph())
    data.edge_attr = data.adj_t.coo()[1]  # each edge's source
    sampler = NeighborSampler(data, [-1]) if is_given else None
    bare = pyg.NeighborLoader(data, [-1], batch_size=50, neighbor_sampler=sampler)
    for batch in PrefetchLoader(bare, "cpu"):
        assert torch.equal(batch.n_id[batch.adj_t.coo()[1]], batch.edge_attr)


@pytest.mark.parametrize(
    ("convert", "error", "message"),
    [
        (torch.Tensor.t, ValueError, r"edge_index has shape \[1500, 2\].*Transpose"),
        (torch.Tensor.flatten, ValueError, r"edge_index has shape \[3000\]"),
        (torch.Tensor.numpy, TypeError, "edge_index is a ndarray.*as_tensor"),
        (torch.Tensor.tolist, TypeError, "edge_index is a list"),
        (torch.Tensor.to_sparse, TypeError, "edge_index is a sparse matrix.*adj_t"),
    ],
)
def test_edge_index_in_a_form_that_we_do_not_take(convert, error, message):
    data = graph()
    data.edge_index = convert(data.edge_index)
    with pytest.raises(error, match=message):
        NeighborLoader(data, [2])


@pytest.mark.filterwarnings("ignore:Sparse")
def test_features_in_every_sparse_layout():
    data = graph()
    dense, data.x = data.x.relu(), data.x.relu().to_sparse_csc()
    for batch in PrefetchLoader(NeighborLoader(data, [2], batch_size=99), "cpu"):
        assert (batch.x.layout, batch.x.to_dense().tolist()) == (
            torch.sparse_csc,
            dense[batch.n_id].tolist(),
        )
    data.x = dense.to_sparse_bsr(2)
    with pytest.raises(TypeError, match=r"'x'.*to_sparse_coo"):
        list(NeighborLoader(data, [2]))


@pytest.mark.parametrize("dtype", [torch.uint16, torch.uint32, torch.uint64])
def test_unsigned_attributes(device, dtype):
    data = graph(code=torch.arange(200).to(dtype), codes=np.arange(200, dtype=np.uint32))
    bare = NeighborLoader(data, [2], batch_size=99)
    for batch in [*bare, *PrefetchLoader(bare, device, engine="host")]:
        assert batch.code.tolist() == batch.codes.tolist() == batch.n_id.tolist()


CHANGES = {
    "replaced": lambda loader: setattr(loader.data, "x", loader.data.x + 1),
    "reshaped": lambda loader: loader.data.y.unsqueeze_(1),
    "transposed": lambda loader: loader.data.square.t_(),
    "renamed": lambda loader: setattr(loader.data, "z", loader.data.stores[0].pop("square")),
    "another graph": lambda loader: setattr(loader, "data", graph(w=torch.rand(200))),
    "another sampler": lambda loader: setattr(
        loader,
        "node_sampler",
        NeighborLoader(graph(time=torch.randperm(200)), [-1], time_attr="time").node_sampler,
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_seen_by_a_bare_loader_a_wrapper_and_a_call(change):
    data = graph(square=torch.randn(200, 200), names=list(map(str, range(200))))
    bare = NeighborLoader(data, [-1], batch_size=200)
    wrapped, everything = PrefetchLoader(bare, "cpu"), list(range(200))

    def batches():
        return [read(bare), read(wrapped), read([wrapped(everything)])]

    before = batches()
    CHANGES[change](bare)
    fresh = NeighborLoader(bare.data, [-1], batch_size=200, neighbor_sampler=bare.node_sampler)
    assert same(batches(), [read(fresh)] * 3)
    assert not same(read(fresh), before[0])


def every_way(bare):
    """Functions that each give a first batch: bare, wrapped and called."""
    wrapped = PrefetchLoader(bare, "cpu")
    return [
        lambda: next(iter(bare)),
        lambda: next(iter(wrapped)),
        lambda: bare([0]),
        lambda: wrapped([0]),
    ]


@pytest.mark.parametrize("way", range(4))
def test_a_frames_new_labels_and_a_hooks_new_features_are_seen(way):
    frames = pytest.importorskip("torch_frame")
    data = graph(z=torch.zeros(200))
    columns = {frames.numerical: torch.zeros(200, 1)}
    data.tf = frames.TensorFrame(columns, {frames.numerical: ["a"]}, torch.zeros(200))

    def hook(output):
        data.z = data.z + 1
        return output

    first_batch = every_way(NeighborLoader(data, [0], transform_sampler_output=hook))[way]
    assert first_batch().z.tolist() == [1]
    data.z, data.tf.y = data.z * 0, torch.ones(200)
    assert [first_batch().tf.y.tolist(), first_batch().z.tolist()] == [[1], [2]]
    plain = every_way(NeighborLoader(data, [0]))[way]
    plain()
    data.tf.feat_dict[frames.numerical] = torch.ones(200, 1)
    assert plain().tf.feat_dict[frames.numerical].tolist() == [[1]]


@pytest.mark.parametrize("way", range(4))
def test_a_new_mode_of_negatives_and_a_deleted_edge_type_are_seen(way):
    data = hetero_graph()
    bare = LinkNeighborLoader(data, [1], WRITES, neg_sampling="binary")
    first_batch = every_way(bare)[way]
    first_batch()
    bare.neg_sampling.mode = type(bare.neg_sampling.mode)("triplet")
    del data["paper", "cites", "paper"]
    batch = first_batch()
    assert ("src_index" in batch["author"], "edge_index" in batch["cites"]) == (True, False)


def test_replaced_features_are_not_kept_between_epochs():
    data = graph()
    bare = NeighborLoader(data, [1], batch_size=200)
    wrapped, old = PrefetchLoader(bare, "cpu"), weakref.ref(data.x)
    wrapped([0]), list(wrapped), list(bare)
    data.x = data.x.half()
    gc.collect()
    assert old() is None
