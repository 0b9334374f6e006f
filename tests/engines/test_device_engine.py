"""The device engine gives the host engine's batches. On the simulator, Triton interprets it."""

import gc
import itertools
import warnings
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import simacc
import torch
from hypothesis import HealthCheck, given
from hypothesis import strategies as st
from support import WRITES, graph, hetero_graph, our_threads, read, repeatable, same, seeded
from torch_geometric.data import Data, HeteroData
from torch_geometric.loader import LinkNeighborLoader, NeighborLoader
from torch_geometric.sampler import NegativeSampling

from pyg_prefetch import FeatureCache, PrefetchLoader
from pyg_prefetch._large_graph.features.device import DeviceFeature
from pyg_prefetch._large_graph.gpu import engine
from pyg_prefetch._prefetch.streams import StreamTransfer

pytestmark = [
    pytest.mark.usefixtures("triton"),
    pytest.mark.filterwarnings("error:The host engine"),
]
SEEDS = torch.arange(24)


def small(device=None, **more):
    """Its features are on `device`, or pinned."""
    data = graph(40, 200, **more)
    return data.to(device, "x", "edge_attr") if device else data.pin_memory("x", "edge_attr")


def nodes(data, fanout=(3,), seeds=SEEDS, **options):
    return NeighborLoader(
        data, list(fanout), seeds, **{"batch_size": 8, "shuffle": True, **options}
    )


def wrap(loader, device, engine="device", **options):
    return PrefetchLoader(loader, device, fast_sampling=True, engine=engine, **options)


def assert_same_as_host(make, device, epochs=1, **options):
    loader = wrap(make(), device, **options)
    got = seeded(loader, None if "keep_on_host" in options else device, epochs)
    assert same(got, seeded(wrap(make(), device, **{**options, "engine": "host"}), epochs=epochs))
    assert loader.stats.engine == "device"
    return loader


@st.composite
def loaders(draw):
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    counts = {"a": draw(st.integers(1, 30)), "b": draw(st.integers(1, 9))}
    relations = draw(st.lists(st.sampled_from(["aa", "ab", "ba", "bb"]), min_size=1, max_size=3))
    data, dtype = HeteroData(), draw(st.sampled_from([torch.int64, torch.int32]))
    for kind, count in counts.items():
        data[kind].y = torch.arange(count)
        data[kind].num_nodes = count
    for i, (src, dst) in enumerate(relations):
        edges = draw(st.sampled_from([0, 5, 300]))
        ends = rng.integers(counts[src], size=edges), rng.random(edges) ** 4 * counts[dst]
        data[src, f"r{i}", dst].edge_index = torch.tensor(np.stack(ends)).to(dtype)
    fanout = draw(st.lists(st.sampled_from([-1, 0, 1, 3, 12]), max_size=2))
    options = {"batch_size": 4, "replace": draw(st.booleans())}
    seeds = {kind: torch.tensor(rng.integers(count, size=6)) for kind, count in counts.items()}
    src, dst = relations[0]
    given, pairs = ("a", seeds["a"]), ((src, "r0", dst), torch.stack([seeds[src], seeds[dst]]))
    if src == dst and draw(st.booleans()):
        data = Data(**data[src].to_dict(), edge_index=data[src, "r0", dst].edge_index)
        given, pairs = seeds[src], pairs[1]
    if draw(st.booleans()):
        return lambda: NeighborLoader(data, fanout, given, **options)
    negatives = draw(st.sampled_from([None, "binary", "triplet"]))
    return lambda: LinkNeighborLoader(data, fanout, pairs, neg_sampling=negatives, **options)


@repeatable(25, suppress_health_check=list(HealthCheck))
@given(make=loaders(), pad=st.booleans())
@pytest.mark.filterwarnings("ignore:No edge type ends")
def test_random_graphs_and_settings(gpu, make, pad):
    assert_same_as_host(make, gpu, pad=pad)


@pytest.mark.parametrize(
    ("edges", "fanout", "replace"),
    [(140_000, [5], False), (400, [40], False), (60, [256], True), (700, [-1], False)],
    ids=["hub", "selection sampling", "widest", "all neighbours"],
)
def test_every_way_to_pick(gpu, edges, fanout, replace):
    targets = (torch.arange(edges) % 5 == 0).long()
    data = Data(edge_index=torch.stack([torch.randint(50, (edges,)), targets]), num_nodes=50)
    assert_same_as_host(lambda: nodes(data, fanout, torch.tensor([0, 1, 1]), replace=replace), gpu)


@pytest.mark.parametrize(
    "options",
    [
        {"depth": 1},
        {"depth": 4},
        {"background": True},
        {"transform": lambda batch: batch.apply(torch.neg, "x")},
        {"keep_on_host": ["n_id", "e_id", "input_id"]},
    ],
    ids=lambda options: "-".join(options),
)
def test_options(gpu, options):
    loader = assert_same_as_host(lambda: nodes(small(gpu)), gpu, **options)
    assert next(iter(loader)).n_id.is_cpu == ("keep_on_host" in options)


def test_heterogeneous_links_on_a_graph_that_is_wholly_on_the_gpu(gpu):
    def make():
        data = hetero_graph().edge_type_subgraph([WRITES]).to(gpu)
        pairs = WRITES, data[WRITES].edge_index[:, :12]
        return LinkNeighborLoader(data, [2], pairs, neg_sampling="binary", batch_size=8)

    assert_same_as_host(make, gpu)


def test_narrow_ids_of_links(gpu):
    data = Data(edge_index=graph(40, 200).edge_index.int(), num_nodes=40)
    assert_same_as_host(
        lambda: LinkNeighborLoader(data, [2], data.edge_index[:, :4], batch_size=4), gpu
    )


def test_attributes_of_any_dtype_width_and_stride(gpu):
    def make():
        torch.manual_seed(0)
        data, base = graph(40, 200), torch.randn(40, 6, 5).pin_memory()
        data.x, data.columns, data.gaps = base, base[:, 1:4, 2], base[:, ::2, 1:3]
        data.odd = torch.randint(9, (40, 13), dtype=torch.uint8).pin_memory()[:, 1:]
        data.turned = torch.randn(3, 40, dtype=torch.complex128).pin_memory().t()
        data.node_index = torch.randint(9, (3, 40)).pin_memory()
        data.same = torch.randn(1, 4).half().pin_memory().expand(40, 4)
        data.nothing, data.mask = torch.ones(40, 0), data.y > 2
        data.array, data.edge_attr = np.arange(80, dtype=np.int16).reshape(40, 2), torch.rand(200)
        data.pair_index, data.scale, data.name = torch.rand(2, 40), torch.ones(2), "g"
        return nodes(data, seeds=SEEDS[:8])

    assert_same_as_host(make, gpu)


@pytest.mark.parametrize(("size", "pinned"), [(600, True), ("1MB", False)])
def test_cache_is_read_and_counted_as_on_the_host(gpu, size, pinned):
    def make():
        return nodes(small() if pinned else graph(40, 200))

    ours = assert_same_as_host(make, gpu, feature_cache=size).stats
    seeded(host := wrap(make(), gpu, "host", feature_cache=size))
    assert (ours.cache_hits, ours.cache_lookups) == (
        host.stats.cache_hits,
        host.stats.cache_lookups,
    )
    assert ours.cache_hits > 0


def test_kernel_takes_hits_from_the_cache(gpu):
    data = Data(x=torch.ones(200, 4).pin_memory(), edge_index=torch.empty(2, 0, dtype=torch.long))
    loader = wrap(nodes(data, seeds=torch.arange(1, 3)), gpu, feature_cache=32)
    read(loader)
    torch.get_device_module(gpu).synchronize(gpu)
    data.x.numpy()[1:3] = 0  # an edit that the cache cannot see
    assert next(iter(loader)).x.tolist() == [[1] * 4] * 2


def test_edits_are_seen_in_the_next_batch(gpu):
    data, cache, seen = small(gpu), FeatureCache("1MB"), []
    data.x, data.y, data.z = data.x * 0, torch.zeros(40), torch.zeros(40, 3)
    loader = wrap(nodes(data, batch_size=4), gpu, feature_cache=cache)
    for batch in loader:
        seen.append([batch[name].max() for name in "xyz"])
        for name in "xyz":
            data[name].add_(1)
    assert torch.tensor(seen).t().tolist() == [list(range(6))] * 3
    cache.clear()
    data.z = None
    data.y.numpy().fill(9)  # seen by the next epoch's mirror
    assert next(iter(wrap(loader.loader, gpu))).y.unique().tolist() == [9]


@pytest.mark.parametrize("where", ["host", "device"])
def test_learned_features_are_fresh_and_get_their_gradient(gpu, where):
    data = small(gpu)
    data.x = weight = torch.nn.Parameter(data.x.cpu() if where == "host" else data.x)
    for batch in wrap(nodes(data), gpu):
        assert torch.equal(batch.x, weight[batch.n_id.to(weight.device)].to(gpu))
        batch.x.sum().backward()
        assert int(weight.grad.sum()) == batch.x.numel()
        weight.data -= weight.grad
        weight.grad = None


def test_cycle_two_iterators_and_states_that_move_between_engines(gpu):
    data, found = small(gpu), []
    for first, second in (("host", "device"), ("device", "host")):
        torch.manual_seed(0)
        loader, resumed = (wrap(nodes(data, batch_size=12), gpu, name) for name in (first, second))
        pairs = read(zip(loader, loader, strict=True))
        head = read(itertools.islice(loader.cycle(), 1))
        resumed.load_state_dict(loader.state_dict())
        found.append([pairs, head, read(itertools.islice(resumed.cycle(), 2))])
    assert same(*found)


class Own(NegativeSampling):
    def sample(self, count, endpoint, num_nodes):
        in_worker = torch.utils.data.get_worker_info() is not None
        return torch.randint(20, (count,)) + 20 * in_worker


@pytest.mark.parametrize("workers", [0, 1])
def test_the_users_negatives_are_drawn_where_they_were(gpu, workers):
    def make():
        options = {"neg_sampling": Own("triplet"), "batch_size": 8, "num_workers": workers}
        return LinkNeighborLoader(small(), [1], graph(40, 16).edge_index, **options)

    assert_same_as_host(make, gpu)


def test_no_thread_no_worker_and_no_wait_but_for_events(sim, monkeypatch):
    monkeypatch.setattr("os.fork", None)
    # Unlike a GPU, the simulator deals urgent streams from the same pool of 32 as the others.
    monkeypatch.setattr("pyg_prefetch._prefetch.device._streams", {})
    loader = wrap(nodes(small(f"{sim}:1"), num_workers=2), f"{sim}:1", transform=lambda b: b)
    list(loader)
    with simacc.watch() as report:
        assert not any(batch.x.sum() is None or our_threads() for batch in loader)
    assert (report.problems, report.devices) == ([], {1})
    assert {line for line in report.trace if line.startswith("sync")} == {"sync event"}
    streams = {line.split()[1] for line in report.trace if line.startswith("d2h")}
    assert len(streams) == 1
    assert streams.isdisjoint({"dev1/s0", f"dev1/s{loader.device_helper.stream.stream_id}"})


def live():
    gc.collect()
    return simacc.live_bytes()["device"]


def test_loaders_on_one_graph_share_its_structure_until_the_last_closes(sim):
    data, before = Data(edge_index=torch.randint(500, (2, 100_000)), num_nodes=500), live()
    both, sizes = [wrap(nodes(data.clone(), [1], SEEDS[:2]), sim) for _ in range(2)], []
    for act in (list, PrefetchLoader.close):
        for loader in both:
            act(loader)
            sizes.append((live() - before) // 800_000)
    assert (sizes, live()) == ([1, 1, 1, 0], before)


def test_structure_that_does_not_fit_is_pinned_or_left_to_the_host(sim):
    data = Data(edge_index=torch.randint(500, (2, 100_000)), num_nodes=500)
    before = live()
    with simacc.watch() as report, simacc.memory_limit(before + 600_000):
        list(unasked := wrap(nodes(data), sim, None))
        assert (unasked.stats.engine, live()) == ("host", before)
        assert ("out of memory" if sim == "cuda" else "never run") in unasked.stats.reason
    with simacc.watch() as report, simacc.memory_limit(before + 2_000_000):
        ballast = torch.empty(1_500_000, dtype=torch.uint8, device=sim)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(engine.DeviceEngine, "__init__", freeing([ballast]))
            del ballast
            loader = assert_same_as_host(lambda: nodes(data, seeds=SEEDS[:8]), torch.device(sim, 0))
        assert live() - before < 400_000  # which the sources of the edges alone would take
        next(iter(loader))
        loader.close()
    assert report.problems == []


def freeing(ballast, init=engine.DeviceEngine.__init__):
    """The simulator's launches copy their arguments, and so need room that a GPU's do not."""
    return lambda *args: ballast.clear() or init(*args)


@pytest.mark.parametrize(
    ("make", "options", "reason"),
    [
        (lambda gpu: nodes(graph()), {}, "'x' is in pageable.*pin_memory"),
        (lambda gpu: nodes(graph()), {"feature_cache": 3000}, "'x' is in pageable"),
        (lambda gpu: nodes(small(), transform=lambda b: b), {}, "transform.*on the host"),
        (lambda gpu: nodes(small()), {"keep_on_host": "y"}, "keep_on_host.*'y'"),
        (lambda gpu: nodes(small(), [257]), {}, "fan-outs up to 256"),
        (lambda gpu: nodes(small(), subgraph_type="bidirectional"), {}, "bidirectional.*host"),
    ],
)
def test_where_it_cannot_apply_the_cause_is_named(gpu, make, options, reason):
    with pytest.raises(ValueError, match=f"engine='device' cannot apply: .*{reason}"):
        wrap(make(gpu), gpu, **options)
    next(iter(loader := wrap(make(gpu), gpu, None, **options)))
    assert loader.stats.engine == "host"
    assert gpu.type == "xpu" or reason.split(".")[0] in loader.stats.reason


def test_it_needs_the_built_in_sampler_and_a_graph(gpu):
    for loader, reason in ((nodes(small()), "fast_sampling=True"), ([1], "node or link loader")):
        with pytest.raises(ValueError, match=reason):
            PrefetchLoader(loader, gpu, fast_sampling=False, engine="device")


def test_unasked_it_runs_on_cuda_within_a_tenth_of_the_free_memory(gpu, monkeypatch):
    for data, cache in ((small(gpu), None), (graph(40, 200), "1MB")):
        next(iter(loader := wrap(nodes(data), gpu, None, feature_cache=cache)))
        assert loader.stats.engine == ("device" if gpu.type == "cuda" else "host")
    monkeypatch.setattr(torch.get_device_module(gpu), "mem_get_info", lambda _: (20_000, 10**9))
    next(iter(loader := wrap(nodes(small(gpu, seed=1)), gpu, None)))
    assert (loader.stats.engine, "engine='device'" in loader.stats.reason) == ("host", True)


def test_without_a_gpu_it_warns_once_and_uses_the_host():
    with pytest.warns(UserWarning, match="needs a GPU") as caught:
        read(loader := wrap(nodes(graph()), "cpu")), read(loader)
    assert (sum("GPU" in str(w.message) for w in caught), loader.stats.engine) == (1, "host")


def no_compiler(*_):
    raise RuntimeError("Failed to find C compiler")


def wrong_rows(self, ids, cache, cache_indices, gather=DeviceFeature.gather):
    return gather(self, ids.flip(0), cache, cache_indices)


@pytest.mark.parametrize(
    ("owner", "name", "fault", "message"),
    [
        (engine, "_next_rng_seed", lambda key: key // 2, "differ"),
        (DeviceFeature, "gather", wrong_rows, "'x' differs"),
        (engine.DeviceEngine, "start", no_compiler, "C compiler"),
    ],
)
def test_first_batch_is_checked_against_the_host(gpu, monkeypatch, owner, name, fault, message):
    list(checked := wrap(nodes(small()), gpu))  # its check does not stand for another loader's
    monkeypatch.setattr(owner, name, fault)
    with pytest.raises(RuntimeError, match=message):
        list(wrap(nodes(small()), gpu))
    if gpu.type == "cuda":
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            got = seeded(wrap(nodes(small()), gpu, None), epochs=2)
        assert sum(message in str(w.message) for w in caught) == 1
        assert same(got, seeded(wrap(nodes(small()), gpu, "host"), epochs=2))
    checked.close()


def test_seed_out_of_range_is_the_users_error(gpu):
    with pytest.raises(IndexError, match="node 40"):
        list(wrap(nodes(small(), seeds=torch.tensor([40])), gpu))


def abandon(device):
    """Drops pinned features that a kernel has yet to read."""
    data = small()
    for i, batch in zip(range(7), wrap(nodes(data, batch_size=2), device), strict=False):
        batch.n_id.sum(), batch.x.sum()
        if i > 3:  # not at once, as reading the new rows at hand-over waits for the device
            data.x = torch.full((40, 8), float(i)).pin_memory()


def test_pinned_rows_outlive_the_kernels_that_read_them(gpu):
    abandon(gpu)
    gc.collect()


@pytest.mark.parametrize(
    ("fault", "kind"),
    [("hold", "pinned-untracked"), ("wait_event", "race"), ("record_stream", "reuse-after-free")],
)
def test_planted_faults_are_caught(sim, monkeypatch, fault, kind):
    owner = {"hold": StreamTransfer, "record_stream": torch.Tensor}
    monkeypatch.setattr(owner.get(fault, getattr(torch, sim).Stream), fault, lambda *_: None)
    with simacc.watch() as report:
        abandon(f"{sim}:1")
        gc.collect()
    assert kind in report.problem_types


def test_launch_on_the_wrong_device_is_caught(sim, monkeypatch):
    monkeypatch.setattr(StreamTransfer, "on_side", lambda self, function, *args: function(*args))
    with pytest.raises(RuntimeError, match="current device"):
        list(wrap(nodes(small()), f"{sim}:1"))


def test_an_epoch_in_inference_mode_leaves_the_loader_usable(gpu):
    loader = wrap(nodes(small()), gpu, pad=True, feature_cache=600)
    with torch.inference_mode():
        expected = seeded(loader)
    assert same(seeded(loader), expected)


def test_pinned_rows_that_are_missing_are_never_read(gpu):
    data = Data(x=torch.ones(40, 4).pin_memory(), edge_index=graph(40, 200).edge_index)
    loader, whole = wrap(nodes(data, batch_size=4), gpu), data.x
    next(batches := iter(loader))
    data.x = whole[:10]
    with pytest.raises(IndexError, match="out of range"):
        list(batches)
    with pytest.raises(ValueError, match="'x' has fewer rows"):
        list(loader)
    data.x = whole
    assert len(list(loader)) == 6


def test_scratch_space_follows_the_degree_and_is_taken_at_set_up(sim):
    data, before = Data(edge_index=torch.arange(20_000).repeat(2, 1), num_nodes=20_000), live()
    batches = iter(wrap(nodes(data, [-1] * 4, SEEDS[:16]), sim))
    at_set_up = live()
    next(batches)
    assert at_set_up - before < 800_000  # the structure and the labels take 640,000
    assert live() - at_set_up < 40_000


def test_wrappers_share_two_streams(sim):
    inner = nodes(small(sim), seeds=SEEDS[:8])
    with simacc.watch() as report:
        for engine_name in ("device", "host") * 3:
            list(wrap(inner, sim, engine_name))
    assert len({line.split()[1] for line in report.trace if line.startswith("h2d")}) <= 2


def test_memory_that_torch_has_cached_counts_as_free(gpu, monkeypatch):
    module = torch.get_device_module(gpu)
    monkeypatch.setattr(module, "mem_get_info", lambda _: (20_000, 10**9))
    monkeypatch.setattr(module, "memory_reserved", lambda _: 10**9)
    next(iter(loader := wrap(nodes(small(gpu)), gpu, None)))
    assert loader.stats.engine == ("device" if gpu.type == "cuda" else "host")


@pytest.mark.parametrize("cause", ["ROCm", "compute capability 7"])
def test_unasked_it_declines_gpus_that_its_kernels_do_not_compile_for(gpu, monkeypatch, cause):
    if cause == "ROCm":
        monkeypatch.setattr(torch.version, "hip", "7.0")
    else:
        old = SimpleNamespace(name="P100", major=6, minor=0)
        monkeypatch.setattr(torch.get_device_module(gpu), "get_device_properties", lambda _: old)
    next(iter(loader := wrap(nodes(small(gpu)), gpu, None)))
    assert loader.stats.engine == "host"
    assert gpu.type == "xpu" or cause in loader.stats.reason


def test_a_failure_is_not_blamed_on_the_compiler(gpu, monkeypatch):
    monkeypatch.setattr(engine.DeviceEngine, "start", lambda *_: 1 / 0)
    with pytest.raises(RuntimeError, match="ZeroDivisionError") as caught:
        list(wrap(nodes(small()), gpu))
    assert "compiler" not in str(caught.value)


@pytest.mark.parametrize("place", [torch.Tensor.pin_memory, torch.Tensor.cpu])
def test_an_empty_node_type(gpu, place):
    data = HeteroData()
    data["a"].x, data["b"].x = torch.rand(8, 4).pin_memory(), place(torch.ones(0, 4))
    data["a", "to", "a"].edge_index = torch.randint(8, (2, 20))
    data["b", "to", "a"].edge_index = data["a", "to", "b"].edge_index = torch.ones(2, 0).long()
    assert_same_as_host(lambda: nodes(data, [2, 2], "a"), gpu)


def test_pinned_labels_and_masks_are_mirrored(gpu, monkeypatch):
    data = small(gpu, mask=torch.arange(40) > 9).pin_memory("y", "mask")
    monkeypatch.setattr(DeviceFeature, "gather", None)
    assert_same_as_host(lambda: nodes(data), gpu)


def test_features_that_are_replaced_in_mid_epoch_are_freed(gpu):
    data, replaced = small(), []
    for _ in wrap(nodes(data, [1], batch_size=2), gpu):
        replaced.append(weakref.ref(data.x))
        data.x = data.x.clone().pin_memory()
        torch.get_device_module(gpu).synchronize(gpu)
        assert sum(old() is not None for old in replaced) <= 5
