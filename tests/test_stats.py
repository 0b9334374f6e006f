import json
import re

import pytest
import torch
from support import Source, graph, numbered
from torch_geometric.loader import NeighborLoader

from pyg_prefetch import PrefetchLoader
from pyg_prefetch._prefetch import prefetcher, task


class Clock:
    """Time passes only when a test says so."""

    def __init__(self, monkeypatch):
        self.now = 0.0
        for module in (prefetcher, task):
            monkeypatch.setattr(module, "perf_counter", lambda: self.now)

    def spend(self, seconds, result=None):
        self.now += seconds
        return result


@pytest.mark.parametrize(
    ("step", "advice"),
    [
        (1, "waited 75% of the epoch, mostly on source: try background=True"),
        (97, "waited 3% of the epoch: loading is not the bottleneck"),
    ],
)
def test_times_and_advice(monkeypatch, step, advice):
    clock = Clock(monkeypatch)
    loader = PrefetchLoader((clock.spend(3, i) for i in range(4)), "cpu")
    for _ in loader:
        clock.spend(step)
    stats = loader.stats
    assert (stats.wait_seconds, stats.source_seconds, stats.epoch_seconds) == (
        12,
        12,
        12 + 4 * step,
    )
    lines = str(stats).splitlines()
    assert lines[0].startswith("ordinary path: generator is not PyG's DataLoader")
    assert lines[-1].startswith(advice)


@pytest.mark.parametrize("background", [False, True])
def test_counts_are_per_epoch_and_ignore_the_look_ahead(device, background):
    loader = PrefetchLoader(numbered(), device, depth=3, background=background)
    assert "no batches yet" in str(loader.stats)
    list(loader)
    first = loader.stats
    next(iter(loader))
    assert (first.batches, loader.stats.batches) == (6, 1)
    assert loader.stats.bytes_sent == (0 if device.type == "cpu" else 16)


def test_graph_stages_in_a_flat_dict(device):
    loader = PrefetchLoader(
        NeighborLoader(graph(), [2], batch_size=50),
        device,
        fast_sampling=True,
        engine="host",
        num_threads=2,
    )
    list(loader)
    flat = json.loads(json.dumps(loader.stats.as_dict()))
    assert {type(value) for value in flat.values()} == {int, float}
    assert min(flat["sampling_seconds"], flat["gathering_seconds"]) > 0
    assert (flat["staging_seconds"] > 0) == (device.type != "cpu")
    assert re.match(
        r"graph path: built-in sampler, host engine, on \d threads\n", str(loader.stats)
    )


@pytest.mark.parametrize("threads", [0, 2])
def test_stages_appear_in_profiles(threads):
    inner = NeighborLoader(graph(), [2], batch_size=50)
    with torch.profiler.profile() as profile:
        list(PrefetchLoader(inner, "meta", fast_sampling=True, num_threads=threads))
    names = {event.name.split()[0] for event in profile.events()}
    assert names >= {f"pyg_prefetch.{s}" for s in ("source", "sampling", "gathering", "staging")}


def test_little_waiting_on_a_gpu_is_not_called_free(gpu):
    inner = NeighborLoader(graph(), [2], batch_size=100)
    list(loader := PrefetchLoader(inner, gpu, fast_sampling=True))
    loader.stats.wait_seconds = 0
    *_, reason, _, _, advice = str(loader.stats).splitlines()
    assert reason == f"not the device engine: {loader.stats.reason}"
    assert "may still slow" in advice
    assert "try" not in advice  # least of all the engine that the line above has ruled out


def test_the_time_in_iter_counts_but_not_the_pause_after_it(monkeypatch):
    clock = Clock(monkeypatch)
    loader = PrefetchLoader(Source(lambda: clock.spend(6, iter([1, 2]))), "cpu")
    batches = iter(loader)
    clock.spend(100)
    for _ in batches:
        clock.spend(1)
    assert (loader.stats.wait_seconds, loader.stats.epoch_seconds) == (6, 8)
    assert str(loader.stats).endswith("mostly on the start of the epoch")
