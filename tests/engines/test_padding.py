"""`pad=True`: one shape, and the same results for what is real."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given
from hypothesis import strategies as st
from support import WRITES, graph, hetero_graph, read, repeatable, same, seeded
from torch_geometric.data import Data
from torch_geometric.nn import GraphSAGE, HeteroConv, SAGEConv
from torch_geometric.sampler import NegativeSampling
from torch_geometric.utils import trim_to_layer

from pyg_prefetch import LinkNeighborLoader, NeighborLoader, PrefetchLoader

pytestmark = pytest.mark.usefixtures("threads_for_tiny_batches", "host_engine_on_the_simulator")
LOADERS = {
    "node": lambda fanout, **more: NeighborLoader(graph(), fanout, batch_size=60, **more),
    "hetero": lambda fanout, **more: NeighborLoader(
        hetero_graph(), fanout, "paper", batch_size=50, **more
    ),
    "link": lambda fanout, **more: LinkNeighborLoader(
        graph(), fanout, neg_sampling="binary", batch_size=700, **more
    ),
    "hetero link": lambda fanout, **more: LinkNeighborLoader(
        hetero_graph(), fanout, WRITES, neg_sampling="triplet", batch_size=150, **more
    ),
}


def pairs(make, device, **options):
    """Each batch with and without padding, on the host."""
    found = []
    for pad in (True, False):
        torch.manual_seed(0)
        found.append(
            [batch.cpu() for batch in list(PrefetchLoader(make(), device, pad=pad, **options))]
        )
    return zip(*found, strict=True)


def hop_of(store, unit):
    counts = torch.tensor(store[f"num_sampled_{unit}s"], dtype=torch.long)
    return torch.arange(len(counts)).repeat_interleave(counts)


@repeatable(40, suppress_health_check=list(HealthCheck))
@given(
    name=st.sampled_from(list(LOADERS)),
    fanout=st.lists(st.sampled_from([-1, 0, 1, 4]), max_size=3),
    modes=st.fixed_dictionaries(
        {"shuffle": st.booleans(), "replace": st.booleans(), "disjoint": st.booleans()}
    ),
    cache=st.sampled_from([None, 3000, "1MB"]),
)
def test_padding_surrounds_the_real_batch(device, name, fanout, modes, cache):
    fanout = [2 if modes["disjoint"] and count < 0 else count for count in fanout]
    data = LOADERS[name]([]).data
    for padded, real in pairs(lambda: LOADERS[name](fanout, **modes), device, feature_cache=cache):
        for unit, ids in (("node", "n_id"), ("edge", "e_id")):
            stores = (getattr(one, f"{unit}_stores") for one in (padded, real, data))
            for ours, theirs, whole in zip(*stores, strict=True):
                mask = ours[f"pad_{unit}_mask"]
                assert torch.equal(hop_of(ours, unit)[mask], hop_of(theirs, unit))
                assert ((ours[ids] >= 0) & (ours[ids] < getattr(whole, f"num_{unit}s"))).all()
                for key in {"node": ("x", "y", "batch"), "edge": ("edge_attr",)}[unit]:
                    assert key not in theirs or (
                        same(ours[key][mask], theirs[key]) and not ours[key][~mask].any()
                    )
                assert torch.equal(ours[ids][mask], theirs[ids])
        kinds = padded.edge_types if hasattr(padded, "edge_types") else [None]
        for kind, ours, theirs in zip(kinds, padded.edge_stores, real.edge_stores, strict=True):
            mask, hops = ours.pad_edge_mask, hop_of(ours, "edge")
            for row, end in enumerate(
                (padded[kind[0]], padded[kind[-1]]) if kind else (padded,) * 2
            ):
                index, places = ours.edge_index[row], end.pad_node_mask.nonzero().flatten()
                assert torch.equal(index[mask], places[theirs.edge_index[row]])
                assert not end.pad_node_mask[index[~mask]].any()
                assert torch.equal(hop_of(end, "node")[index[~mask]], hops[~mask] + 1 - row)
            assert (ours.edge_index[1].diff() >= 0).all()
        for ours, theirs in zip(padded.stores, real.stores, strict=True):
            for key in set(theirs) & {
                "batch_size",
                "input_id",
                "edge_label",
                "edge_label_index",
                "dst_neg_index",
            }:
                assert same(ours[key], theirs[key])


def outputs_and_gradients(model, forward, batch):
    model.zero_grad()
    out = forward(batch)
    out.square().sum().backward()
    return [out.detach(), *(p.grad.clone() for p in model.parameters() if p.grad is not None)]


@pytest.mark.parametrize("aggr", ["mean", "max"])
def test_outputs_and_gradients_are_those_without_padding(aggr):
    model = GraphSAGE(8, 16, 3, aggr=aggr)

    def forward(b):
        counts = {
            "num_sampled_nodes_per_hop": b.num_sampled_nodes,
            "num_sampled_edges_per_hop": b.num_sampled_edges,
        }
        return model(b.x, b.edge_index, **counts)[: b.batch_size]

    for both in pairs(lambda: LOADERS["node"]([3, 3, 2]), "cpu"):
        torch.testing.assert_close(
            *(outputs_and_gradients(model, forward, b) for b in both), atol=1e-4, rtol=1e-4
        )


def test_heterogeneous_model_may_trim():
    kinds = [WRITES, ("paper", "cites", "paper"), ("paper", "rev_writes", "author")]
    model = torch.nn.ModuleList(
        HeteroConv({k: SAGEConv((-1, -1), 4) for k in kinds}) for _ in range(2)
    )

    def forward(b):
        x, index = b.x_dict, {kind: b[kind].edge_index for kind in kinds}
        for i, conv in enumerate(model):
            x, index, _ = trim_to_layer(
                i, b.num_sampled_nodes_dict, b.num_sampled_edges_dict, x, index
            )
            x = conv(x, index)
        return x["paper"][: b["paper"].batch_size]

    for both in pairs(lambda: LOADERS["hetero"]([3, 2]), "cpu"):
        torch.testing.assert_close(
            *(outputs_and_gradients(model, forward, b) for b in both), atol=1e-4, rtol=1e-4
        )


@pytest.mark.parametrize("where", ["host", "device"])
def test_learned_padding_is_zero_and_gets_no_gradient(device, where):
    data = graph()
    data.x = weight = torch.nn.Parameter(data.x.to(device if where == "device" else "cpu"))
    batch = next(
        iter(
            PrefetchLoader(
                NeighborLoader(data, [2], torch.arange(99, 109), batch_size=10), device, pad=True
            )
        )
    )
    batch.x.sum().backward()
    mask = batch.pad_node_mask.cpu()
    assert not batch.x.cpu()[~mask].any()
    assert torch.equal(
        weight.grad[:, 0].cpu(), batch.n_id.cpu()[mask].bincount(minlength=200) * 1.0
    )


@pytest.mark.parametrize("engine", ["host", "device"])
@pytest.mark.parametrize("index_dtype", [torch.int64, torch.int32])
def test_rows_of_any_dtype_are_zeroed(gpu, triton, engine, index_dtype):
    data = Data(edge_index=graph(40, 200).edge_index.to(index_dtype), num_nodes=40)
    dtypes = torch.bfloat16, torch.bool, torch.complex64, torch.float8_e5m2, torch.uint16
    for dtype in dtypes:
        data[str(dtype)] = torch.ones(40, 4).to(dtype).pin_memory()
    data.node_index = torch.ones(3, 40, dtype=torch.long, device=gpu)  # its rows lie along dim 1
    loader = NeighborLoader(data, [2], torch.arange(4), batch_size=4)
    (batch,) = PrefetchLoader(loader, gpu, pad=True, engine=engine)
    batch = batch.cpu()
    for rows in (*(batch[str(dtype)] for dtype in dtypes), batch.node_index.t().contiguous()):
        assert torch.equal(rows.view(torch.uint8).any(dim=1).bool(), batch.pad_node_mask)


def test_tensors_joined_on_the_gpu_are_aligned_and_can_be_edited_apart(gpu, triton):
    data = hetero_graph().edge_type_subgraph([WRITES]).to(gpu, "x", "y", "edge_attr")
    loader = NeighborLoader(data, [2], ("paper", torch.arange(3)), batch_size=3)
    (batch,) = PrefetchLoader(loader, gpu, pad=True, engine="device")
    names = "n_id", "e_id", "edge_index", "pad_node_mask", "pad_edge_mask"
    tensors = [store[name] for store in batch.stores for name in names if name in store]
    assert len(tensors) == 7
    assert all(tensor.data_ptr() % 16 == 0 and tensor.is_contiguous() for tensor in tensors)
    weight = torch.ones(120, device=gpu, requires_grad=True)
    loss = weight.index_select(0, batch["paper"].n_id).sum()
    batch[WRITES].e_id.zero_()
    loss.backward()  # would raise if the edit had counted as one of `n_id`
    assert int(weight.grad.sum()) == batch["paper"].num_nodes


def shapes_of(batch):
    return repr([(k, v.shape if torch.is_tensor(v) else v) for k, v in batch.items()])


def test_one_shape_with_little_padding_that_is_spread(device):
    loader = NeighborLoader(
        graph(20_000, 200_000, 2), [8, 8], batch_size=512, shuffle=True, drop_last=True
    )
    batches = list(wrapped := PrefetchLoader(loader, device, pad=True))
    assert (len(set(map(shapes_of, batches))), wrapped.stats.shapes) == (1, 1)
    masks = torch.cat([mask.cpu() for b in batches for mask in (b.pad_node_mask, b.pad_edge_mask)])
    assert wrapped.stats.padding_share == pytest.approx(float((~masks).double().mean()))
    assert wrapped.stats.padding_share < 0.15
    last = batches[-1].cpu()
    assert max(int(ends.bincount().max()) for ends in last.edge_index[:, ~last.pad_edge_mask]) < 40


def test_batch_that_does_not_fit_climbs_alone_and_is_never_cut():
    hub = torch.stack([torch.arange(3000), torch.full((3000,), 1)])
    data = Data(edge_index=torch.cat([torch.arange(3000).repeat(2, 1), hub], dim=1), num_nodes=3000)
    loader = PrefetchLoader(
        NeighborLoader(data, [-1], batch_sampler=[[0], [1], [2], [1]] + [[3]] * 2996),
        "cpu",
        pad=True,
    )
    small, large, again, larger = itertools.islice(loader, 4)
    assert (shapes_of(small), shapes_of(large)) == (shapes_of(again), shapes_of(larger))
    assert (int(large.pad_edge_mask.sum()), loader.stats.shapes) == (3001, 2)
    assert large.num_edges < 1.3 * 3001


def with_a_hub(degree):
    """Node 12,345 has `degree` more neighbours. The graph is too large for trials to meet it."""
    data = graph(200_000, 400_000, 1)
    hub = torch.stack([torch.arange(degree), torch.full((degree,), 12_345)])
    return Data(edge_index=torch.cat([data.edge_index, hub], dim=1), num_nodes=200_000)


@pytest.mark.parametrize("degree", [250, 1000, 100_000])
def test_outsize_batch_grows_by_about_one_rung_in_every_count(degree):
    loader = NeighborLoader(with_a_hub(degree), [-1, 2], batch_size=500)
    padded = PrefetchLoader(loader, "cpu", pad=True)
    usual, outsize = padded(range(500)), padded(range(12_000, 12_500))
    assert outsize.num_nodes > usual.num_nodes
    for unit in ("node", "edge"):
        sizes, usual_sizes = (batch[f"num_sampled_{unit}s"] for batch in (outsize, usual))
        real = hop_of(outsize, unit)[outsize[f"pad_{unit}_mask"]].bincount().tolist()
        for size, usual_size, count in zip(sizes, usual_sizes, real, strict=True):
            assert size <= 1.17 * max(usual_size, count)


def test_slightly_outsize_batches_share_one_shape():
    loader = PrefetchLoader(
        NeighborLoader(graph(5000, 50_000), [3], batch_size=400), "cpu", pad=True
    )
    usual, *outsize = (loader(range(seeds)).num_sampled_nodes for seeds in (400, 460, 480, 500))
    assert outsize == [outsize[0]] * 3 != [usual] * 3


def test_rung_of_the_ladder_is_small():
    loader = NeighborLoader(graph(5000, 50_000, 2), [10, 10], batch_size=1024)
    wrapped = PrefetchLoader(loader, "cpu", pad=True)
    first, short = wrapped(range(1024)), wrapped(range(700))  # fewer seeds leave more to be found
    assert first.num_nodes < short.num_nodes < 1.7 * first.num_nodes


def skewed_negatives():
    weights = (torch.arange(20_000) < 50).float()
    negatives = NegativeSampling("triplet", 5, dst_weight=weights)
    return LinkNeighborLoader(graph(20_000, 60_000, 2), [5], neg_sampling=negatives, batch_size=512)


def listed_batches():
    return NeighborLoader(
        graph(20_000, 60_000, 2), [5], batch_sampler=torch.arange(2048).split(512)
    )


@pytest.mark.parametrize("make", [skewed_negatives, listed_batches])
def test_trials_are_like_the_epoch(make):
    loader = PrefetchLoader(make(), "cpu", pad=True)
    list(itertools.islice(loader, 4))
    assert loader.stats.padding_share < 0.15


def test_trials_draw_nothing_and_states_resume(device):
    def wrap(**options):
        return PrefetchLoader(LOADERS["link"]([2], shuffle=True), device, **options)

    seeded(wrap())
    expected = torch.get_rng_state()
    (whole,) = seeded(loader := wrap(pad=True, num_threads=3))
    assert torch.equal(torch.get_rng_state(), expected)
    torch.manual_seed(0)
    next(iter(loader))
    (resumed := wrap(pad=True, num_threads=0)).load_state_dict(loader.state_dict())
    assert same(read(resumed), whole[1:])


def test_workers_a_transform_and_a_call_give_the_same_shape(device):
    loader = PrefetchLoader(
        LOADERS["node"]([2], num_workers=1, transform=lambda b: b), device, pad=True
    )
    assert len({batch.num_nodes for batch in [*loader, loader([3])]}) == 1
    assert loader.stats.shapes == 2  # the last batch has fewer seeds


def test_compiled_model_is_traced_once():
    graphs, model = [], GraphSAGE(8, 16, 2, 5)
    compiled = torch.compile(model, dynamic=False, backend=lambda g, _: graphs.append(g) or g)
    loader = PrefetchLoader(LOADERS["node"]([4, 4], shuffle=True, drop_last=True), "cpu", pad=True)
    for b in itertools.chain(loader, loader, loader):
        out = compiled(
            b.x, b.edge_index, None, None, None, None, b.num_sampled_nodes, b.num_sampled_edges
        )
        F.cross_entropy(out[: b.batch_size], b.y[: b.batch_size]).backward()
    assert len(graphs) == 1


def drop_an_edge(out):
    out.row, out.col, out.edge = out.row[1:], out.col[1:], out.edge[1:]
    return out


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: [graph()] * 2, "nor a loader that samples"),
        (lambda: LOADERS["node"]([2], subgraph_type="induced"), "induced.*no counts per hop"),
        (lambda: LOADERS["node"]([2], subgraph_type="bidirectional"), "no counts per hop"),
        (lambda: LOADERS["node"]([2], transform_sampler_output=drop_an_edge), "counts per hop"),
        (lambda: NeighborLoader(graph(names=["a"] * 200), [2]), "'names' is not a dense array"),
    ],
)
def test_where_it_cannot_apply_the_error_says_why(make, reason):
    with pytest.raises(ValueError, match=f"pad=True.*{reason}"):
        list(PrefetchLoader(make(), "cpu", pad=True))
