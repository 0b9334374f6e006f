"""Attributes that are not dense arrays, `adj_t`, and graphs in stores."""

import copy
import threading

import numpy as np
import pytest
import torch
from support import graph, hetero_graph, needs_torch_sparse, read, same, seeded
from torch_geometric import loader as pyg
from torch_geometric.data import Data
from torch_geometric.testing import MyFeatureStore, MyGraphStore
from torch_geometric.transforms import ToSparseTensor
from torch_geometric.utils import coalesce

from pyg_prefetch import NeighborLoader, NeighborSampler, PrefetchLoader

V, TO = "v", ("v", "to", "v")


def every_way(loader, device, **options):
    """Wrapped, bare, and called."""
    wrapped = PrefetchLoader(loader, device, **options)
    yield from (batch.cpu() for batch in [*wrapped, wrapped([3, 1])])
    assert wrapped.stats.path == "graph"
    yield from loader


def test_lists_and_strings_are_indexed_and_the_rest_is_cached(device):
    data = graph(names=[f"n{i}" for i in range(200)], kinds=np.array(["a", "b"] * 100))
    data.labels, data.extra = tuple(range(1500)), {"scale": torch.ones(2)}
    loader = NeighborLoader(data, [2], batch_size=70)
    for batch in every_way(loader, device):
        assert batch.names == [data.names[i] for i in batch.n_id]
        assert list(batch.labels) == batch.e_id.tolist()
        assert batch.kinds.tolist() == data.kinds[batch.n_id].tolist()
    (batch, *_) = cached = PrefetchLoader(loader, device, feature_cache="1MB")
    assert (batch.extra["scale"].device, cached.stats.cache_hit_rate) == (
        device,
        device.type != "cpu",
    )


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_sparse_features(device, layout):
    data = graph()
    dense, data.x = data.x.relu(), data.x.relu().to_sparse(layout=layout)
    for batch in every_way(NeighborLoader(data, [2], batch_size=70), device):
        assert batch.x.layout == layout
        assert torch.equal(batch.x.to_dense(), dense[batch.n_id])


def weighted(data, sort_by_row=True):
    for store in data.edge_stores:
        store.edge_index, store.edge_attr = (
            coalesce(store.edge_index, sort_by_row=sort_by_row),
            None,
        )
        store.edge_weight = torch.rand(store.num_edges)
    return data


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc])
@pytest.mark.parametrize(("make", "seeds"), [(graph, None), (hetero_graph, "paper")])
def test_adj_t_gives_the_batches_of_edge_index(device, make, seeds, layout):
    data = weighted(make(), layout == torch.sparse_csc)  # in the order in which it is stored
    sparse = data.clone()
    for store in sparse.edge_stores:
        parts = store.edge_index.flip(0), store.edge_weight, store.size()[::-1]
        adj_t = torch.sparse_coo_tensor(*parts, check_invariants=True).coalesce()
        store.edge_index, store.edge_weight, store.adj_t = (
            None,
            None,
            adj_t.to_sparse(layout=layout),
        )
    found = []
    for one in (sparse, data):
        torch.manual_seed(0)
        found.append(list(every_way(NeighborLoader(one, [3, 2], seeds, batch_size=70), device)))
    for got, expected in zip(*found, strict=True):
        assert same([s.n_id for s in got.node_stores], [s.n_id for s in expected.node_stores])
        for ours, theirs in zip(got.edge_stores, expected.edge_stores, strict=True):
            matrix = torch.zeros(theirs.size()[::-1]).index_put(
                tuple(theirs.edge_index.flip(0)), theirs.edge_weight
            )
            assert ours.adj_t.layout == layout
            assert torch.equal(ours.adj_t.to_dense(), matrix)


def test_adj_t_is_sorted_by_time_for_us():
    data = Data(edge_index=coalesce(graph().edge_index), time=torch.randperm(200), num_nodes=200)
    sparse = ToSparseTensor(layout=torch.sparse_csr)(data.clone())
    options = {"time_attr": "time", "temporal_strategy": "last", "batch_size": 200}
    (got,), (expected,) = (NeighborLoader(one, [2, 2], **options) for one in (sparse, data))
    assert same([got.n_id, got.batch], [expected.n_id, expected.batch])


@needs_torch_sparse
@pytest.mark.parametrize("fast_sampling", [False, True])
def test_torch_sparse_adj_t(device, fast_sampling):
    loader = pyg.NeighborLoader(ToSparseTensor()(weighted(graph())), [-1], batch_size=50)
    wrapped = PrefetchLoader(loader, device, fast_sampling=fast_sampling, num_threads=2)
    batches = list(wrapped)
    assert {batch.adj_t.device() for batch in batches} == {device}
    got = [[*batch.adj_t.cpu().csr(), batch.adj_t.sizes(), batch.x] for batch in batches]
    assert same(read(got), read([*b.adj_t.csr(), b.adj_t.sizes(), b.x] for b in loader))
    assert wrapped.stats.path == ("graph" if fast_sampling else "ordinary")


class Watched(MyFeatureStore):
    def multi_get_tensor(self, attrs):
        self.__dict__.setdefault("requests", []).append(threading.current_thread())
        return super().multi_get_tensor(attrs)


def stores(data, hetero=True, names=("x", "y")):
    features, edges = Watched(), MyGraphStore()
    for name in names:
        group = (TO if "edge" in name else V) if hetero else None
        features.put_tensor(data[name], group_name=group, attr_name=name, index=None)
    edges.put_edge_index(tuple(data.edge_index), TO if hetero else None, "coo", size=(200, 200))
    return features, edges


@pytest.mark.parametrize("hetero", [False, True])
def test_stores_give_pygs_batches_with_one_request_each_on_the_callers_thread(device, hetero):
    data, seeds = stores(graph(), hetero), V if hetero else torch.arange(200)
    bare = pyg.NeighborLoader(
        data, [3], seeds, batch_size=50, neighbor_sampler=NeighborSampler(data, [3])
    )
    got = seeded(wrapped := PrefetchLoader(bare, device, num_threads=2), device)
    assert data[0].requests == [threading.current_thread()] * 4
    assert same(got, seeded(bare))
    assert wrapped.stats.path == "graph"
    stock = PrefetchLoader(
        pyg.NeighborLoader(data, [3], seeds, batch_size=50), device, fast_sampling=True
    )
    assert same(
        seeded(stock),
        seeded(PrefetchLoader(NeighborLoader(data, [3], seeds, batch_size=50), device)),
    )


@pytest.mark.parametrize("hetero", [False, True])
def test_stored_edge_features_and_times_follow_their_edges(device, hetero):
    data = graph(edge_time=torch.randperm(1500))
    remote, seeds = stores(data, hetero, ("x", "edge_attr", "edge_time")), torch.arange(200)
    options = {"input_time": seeds * 5, "time_attr": "edge_time", "batch_size": 70}
    for batch in every_way(
        NeighborLoader(remote, [3], (V, seeds) if hetero else seeds, **options), device
    ):
        (nodes,), (edges,) = batch.node_stores, batch.edge_stores
        assert torch.equal(nodes.n_id[edges.edge_index], data.edge_index[:, edges.e_id])
        assert same([nodes.x, edges.edge_attr], [data.x[nodes.n_id], data.edge_attr[edges.e_id]])
        assert (edges.edge_time <= nodes.seed_time[nodes.batch[edges.edge_index[1]]]).all()


def test_bare_loader_fetches_the_stored_edges_once(monkeypatch):
    remote, fetches = stores(graph(), False, ("x", "edge_attr")), []
    list(loader := NeighborLoader(remote, [1], torch.arange(200), batch_size=20))
    fetch = MyGraphStore.get_edge_index
    monkeypatch.setattr(MyGraphStore, "get_edge_index", lambda *a: fetches.append(1) or fetch(*a))
    assert (len(list(loader)), fetches) == (10, [])
    remote[0].put_tensor(torch.arange(200), group_name=None, attr_name="added", index=None)
    assert loader([7]).added[0] == 7


def test_bare_loader_sees_that_a_feature_is_now_learned():
    (loader := NeighborLoader(graph(names=["a"] * 200), [1]))([0])
    loader.data.x.requires_grad_()
    assert loader([0]).x.requires_grad


def test_stored_times_that_could_be_the_edges():
    remote = stores(graph(200, 200, time=torch.arange(200)), False, ("x", "time"))
    with pytest.raises(ValueError, match="as many edges as nodes"):
        iter(NeighborLoader(remote, [1], torch.arange(200), time_attr="time"))


def test_frame_with_a_row_too_few():
    data = Data(tf=frame(199, False), edge_index=graph().edge_index, num_nodes=200)
    with pytest.raises(ValueError, match="'tf' has 199 rows"):
        iter(NeighborLoader(data, [1]))


def test_sparse_features_in_a_worker():
    data = Data(x=torch.eye(200).to_sparse(), edge_index=graph().edge_index)
    (loader := NeighborLoader(data, [1], batch_size=200, num_workers=1))([0])
    (batch,) = copy.deepcopy(loader)  # what the call has kept is left behind
    assert torch.equal(batch.x.to_dense().argmax(1), batch.n_id)


def frame(rows, ragged):
    tf = pytest.importorskip("torch_frame")
    columns = {
        tf.numerical: torch.randn(rows, 3),
        tf.categorical: torch.randint(9, (rows, 2)),
        tf.embedding: tf.data.MultiEmbeddingTensor.from_tensor_list(
            [torch.randn(rows, n) for n in (4, 2)]
        ),
    }
    if ragged:
        lists = tf.data.MultiNestedTensor.from_tensor_mat(
            [[torch.arange(i % 3)] for i in range(rows)]
        )
        columns |= {tf.multicategorical: lists, tf.text_tokenized: {"ids": lists}}
    width = {kind: 1 if isinstance(v, dict) else v.size(1) for kind, v in columns.items()}
    names = {kind: [f"{kind}{i}" for i in range(n)] for kind, n in width.items()}
    return tf.TensorFrame(columns, names, torch.arange(rows), rows if ragged else None)


@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.parametrize("transform", [None, lambda batch: batch])
@pytest.mark.filterwarnings("ignore:feature_cache has no effect")
def test_tensor_frames_are_gathered_and_cached(device, ragged, transform):
    data = Data(tf=frame(200, ragged), edge_index=graph().edge_index, edge_tf=frame(1500, ragged))
    loader = NeighborLoader(data, [2], batch_size=70, transform=transform)
    for batch in list(wrapped := PrefetchLoader(loader, device, feature_cache=6000)):
        assert {
            value.device for value in batch.tf.feat_dict.values() if type(value) is not dict
        } == {device}
        assert list(batch.keys()) == list(loader([0]).keys())
        assert batch.tf.cpu() == data.tf[batch.n_id.cpu()]
        assert batch.edge_tf.cpu() == data.edge_tf[batch.e_id.cpu()]
    assert (wrapped.stats.cache_hits > 0) == (device.type != "cpu" and transform is None)
    assert next(iter(PrefetchLoader(loader, device, keep_on_host="tf"))).tf.device.type == "cpu"


def test_device_engine_reads_a_frame(gpu, triton):
    data = Data(tf=frame(200, False), edge_index=graph().edge_index)
    loader = NeighborLoader(data, [2], torch.arange(9), batch_size=9)
    (batch,) = PrefetchLoader(loader, gpu, feature_cache="1MB", engine="device")
    assert batch.tf.cpu() == data.tf[batch.n_id.cpu()]
