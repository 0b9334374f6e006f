import gc
import itertools
import random
import warnings

import numpy as np
import pytest
import simacc
import torch
from support import graph, hetero_graph, needs_pyg_lib, read, same, seeded
from torch.utils.data import SubsetRandomSampler
from torch_geometric.data import Data
from torch_geometric.loader import LinkNeighborLoader, NeighborLoader

from pyg_prefetch import FeatureCache, PrefetchLoader
from pyg_prefetch._large_graph.features import resident
from pyg_prefetch._large_graph.features.cache import CacheContents, best_rows, contents_of
from pyg_prefetch._large_graph.visits import LoaderClient

pytestmark = pytest.mark.usefixtures("threads_for_tiny_batches", "host_engine_on_the_simulator")


def cached(data, device, cache, seeds=None, **options):
    loader = NeighborLoader(data, [4, 3], seeds, batch_size=16, shuffle=True)
    return PrefetchLoader(loader, device, fast_sampling=True, feature_cache=cache, **options)


def assert_true_rows(loader):
    for x, n_id in [(batch.x.clone(), batch.n_id.clone()) for batch in loader]:
        assert same(x, torch.as_tensor(loader.data.x[n_id.tolist()]))


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        (7, 7),
        (4e9, 4 * 10**9),
        ("100", 100),
        ("3 b", 3),
        ("4GB", 4 * 10**9),
        ("512mib", 2**29),
        (" 1.5 KiB ", 1536),
        ("0.3kB", 300),
    ],
)
def test_sizes(size, expected):
    assert FeatureCache(size).max_bytes == expected


@pytest.mark.parametrize("size", ["", "GB", "-1GB", "4 GBs", "4iB", True, None, float("inf")])
def test_bad_sizes(size):
    with pytest.raises((ValueError, TypeError), match="feature_cache"):
        FeatureCache(size)


def test_budget_goes_to_the_most_visited_rows_of_any_type():
    visits = [np.float32([9, 0, 5, 1]), np.float32([7, 2, 0])]
    chosen = [best_rows(visits, [10, 100], limit) for limit in (9, 120, 135, 999)]
    assert [[ids.tolist() for ids in both] for both in chosen] == [
        [[], []],
        [[0, 2], [0]],
        [[0, 2], [0]],
        [[0, 1, 2, 3], [0, 1, 2]],
    ]


@pytest.mark.parametrize("size", [0, 40, 2000, 6400, 10**6])
@pytest.mark.parametrize(("make", "seeds"), [(graph, None), (hetero_graph, "paper")])
def test_same_batches_within_budget(gpu, make, seeds, size):
    cache = FeatureCache(size)
    loader = cached(make(), gpu, cache, seeds)
    assert same(seeded(loader, gpu, epochs=2), seeded(cached(make(), "cpu", None, seeds), epochs=2))
    assert min(size - 32, 4900) <= cache.nbytes <= size
    assert (loader.stats.cache_hits > 0) == (size > 0)


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float64, torch.complex128])
def test_any_dtype_and_shape(gpu, dtype):
    data = graph()
    data.x = torch.randn(200, 4, 3).relu().log().to(dtype)
    assert_true_rows(cached(data, gpu, data.x.nbytes // 2))


def test_only_ids_are_sent_when_everything_fits_and_nothing_waits(sim):
    loader, ids = cached(graph(width=64), f"{sim}:1", "1MB"), 0
    with simacc.watch() as report:
        for batch in loader:
            batch.x.sum()
            ids += sum(batch[key].nbytes for key in ("n_id", "e_id", "edge_index", "input_id"))
    assert (loader.stats.bytes_sent, loader.stats.cache_hit_rate) == (ids, 1)
    assert (report.problems, report.devices) == ([], {1})
    assert all(
        line.startswith(("pin", "sync event")) or line.endswith("async") for line in report.trace
    )


def test_two_loaders_share_one_fill_that_serves_both(gpu, monkeypatch):
    fills, fill = [], resident.ResidentRows.__init__
    monkeypatch.setattr(
        resident.ResidentRows, "__init__", lambda *args: fills.append(1) or fill(*args)
    )
    data = Data(x=torch.randn(200, 8), edge_index=torch.empty(2, 0, dtype=torch.long))
    cache = FeatureCache(100 * 32)
    both = [cached(data, gpu, cache, torch.arange(start, start + 50)) for start in (20, 140)]
    for pair in [read(pair) for pair in zip(*both, strict=True)]:
        assert len(pair) == 2
    assert [loader.stats.cache_hit_rate for loader in both] == [1, 1]
    assert len(fills) == 1
    both[0].close()
    assert cache.nbytes == 3200


def test_cache_may_be_freed_with_batches_in_flight(gpu):
    data, cache = graph(), FeatureCache(3000)
    first, second = cached(data, gpu, cache, depth=3), cached(data, gpu, cache, depth=3)
    got = []
    for i, pair in enumerate(zip(first, second, strict=True)):
        got += [(batch.x.clone(), batch.n_id.clone()) for batch in pair]
        if i == 3:
            cache.clear()
    assert all(same(x, data.x[n_id.cpu()]) for x, n_id in got)


@pytest.mark.parametrize("size", [3000, "1MB"])
def test_never_stale(gpu, size):
    data, cache = graph(), FeatureCache(size)
    loader = cached(data, gpu, cache)
    edits = [
        lambda: None,
        lambda: data.x[1:3].add_(1),
        lambda: setattr(data, "x", torch.randn(200, 6)),
        lambda: data.x.numpy().fill(2),
        lambda: (data.x.numpy()[1:3].fill(5), cache.clear()),  # undetectable
    ]
    for edit in edits:
        edit()
        assert_true_rows(loader)
        assert loader.stats.cache_hits


def test_memmap_is_filled_in_chunks(sim, tmp_path, monkeypatch):
    monkeypatch.setattr(resident, "CHUNK_BYTES", 40_000)
    x = np.memmap(tmp_path / "x", np.float32, "w+", shape=(2000, 100))
    x[:] = np.random.default_rng(0).random(x.shape)
    loader = cached(Data(x=x, edge_index=graph(2000).edge_index), sim, "1MB")
    with simacc.watch() as report:
        assert_true_rows(loader)
    assert max(int(line.split()[2]) for line in report.trace if line.startswith("pin")) == 40_000


def test_out_of_memory_names_the_option_and_frees_everything(sim):
    loader = cached(graph(width=1000, z=torch.ones(200, 1000)), sim, "1GB")
    gc.collect()
    before = simacc.live_bytes()["device"]
    limit = simacc.memory_limit(before + 1_000_000)
    with limit, pytest.raises(torch.OutOfMemoryError, match="feature_cache") as caught:
        list(loader)
    assert simacc.live_bytes()["device"] == before, caught
    assert_true_rows(loader)
    loader.close()
    assert simacc.live_bytes()["device"] == before


def test_one_cache_cannot_serve_two_devices(sim):
    cache = FeatureCache(1000)
    next(iter(cached(graph(), f"{sim}:0", cache)))
    with pytest.raises(ValueError, match=f"{sim}:0.*{sim}:1"):
        next(iter(cached(graph(), f"{sim}:1", cache)))


def told(make):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        loader = make()
        list(loader), list(loader)
    return [str(w.message) for w in caught if "feature_cache" in str(w.message)]


def test_user_is_told_once_where_it_cannot_apply(device):
    (message,) = told(lambda: PrefetchLoader([1], device, feature_cache=9))
    assert "ordinary path" in message
    inner = NeighborLoader(graph(), [1], batch_size=99, transform=lambda batch: batch)
    (message,) = told(lambda: PrefetchLoader(inner, device, feature_cache=9))
    assert "transform" in message


def test_learned_features_are_not_cached(gpu):
    data = Data(x=torch.nn.Parameter(torch.ones(200, 8)), edge_index=graph().edge_index)
    cache = FeatureCache("1MB")
    (message,) = told(lambda: cached(data, gpu, cache))
    assert ("learned" in message, cache.nbytes) == (True, 0)


def test_on_the_cpu_it_does_nothing(monkeypatch):
    monkeypatch.setattr(CacheContents, "update", None)
    assert told(lambda: cached(graph(), "cpu", "4GB")) == []


def community_graph():
    rng = np.random.default_rng(0)
    weights = rng.lognormal(sigma=1.2, size=10_000)
    sources, targets = rng.choice(10_000, (2, 120_000), p=weights / weights.sum())
    sources = np.where(rng.random(120_000) < 0.9, targets // 1000 * 1000 + sources % 1000, sources)
    return Data(x=torch.zeros(10_000, 4), edge_index=torch.tensor(np.stack([sources, targets])))


@pytest.mark.parametrize(
    ("cls", "options", "least"),
    [
        (NeighborLoader, {}, 0.95),
        (NeighborLoader, {"input_nodes": torch.arange(1000)}, 0.95),
        (NeighborLoader, {"sampler": SubsetRandomSampler(range(3000, 4000))}, 0.95),
        (LinkNeighborLoader, {"edge_label_index": torch.arange(1000).view(2, -1)}, 0.95),
        pytest.param(
            NeighborLoader,
            {"input_nodes": torch.arange(1000), "disjoint": True},
            0.9,
            marks=needs_pyg_lib,
        ),
    ],
)
def test_ranking_is_close_to_counting_visits_and_draws_nothing(cls, options, least):
    inner = cls(community_graph(), [8, 8], batch_size=32, **options)
    loader = PrefetchLoader(inner, "cpu", fast_sampling=not options.get("disjoint"))
    state = torch.get_rng_state().tolist(), random.getstate()
    ours = LoaderClient(inner, frozenset()).visits()[None]
    assert (torch.get_rng_state().tolist(), random.getstate()) == state
    batches = loader.cycle()
    counted, asked = (
        torch.cat([batch.n_id for batch in itertools.islice(batches, 300)]).bincount(None, 10_000)
        for _ in range(2)
    )
    hits = asked[best_rows([ours], [1], 2000)[0]].sum()
    assert hits >= least * asked[counted.topk(2000).indices].sum()


def test_edit_while_cycling_is_no_later_than_without_a_cache(gpu):
    data = graph()
    batches = cached(data, gpu, 3000, depth=1).cycle()
    read(itertools.islice(batches, 13))  # an epoch, so the next has begun
    expected = data.x + 1
    data.x += 1
    later = list(itertools.islice(batches, 30))[1:]
    assert all(same(batch.x, expected[batch.n_id.cpu()]) for batch in later)


def test_only_what_has_changed_is_filled_again(gpu):
    data, cache = graph(), FeatureCache("1MB")
    loader = cached(data, gpu, cache)
    read(loader)
    features, size = contents_of(cache)._held[id(data.x)], cache.nbytes
    for edit in (lambda: data.y.add_(1), lambda: setattr(data, "y", data.y + 1)):
        edit()
        assert all(same(batch.y, data.y[batch.n_id.cpu()]) for batch in list(loader))
        assert (contents_of(cache)._held[id(data.x)], cache.nbytes) == (features, size)
    data.x.requires_grad_()
    read(loader)
    assert cache.nbytes == size - data.x.nbytes
