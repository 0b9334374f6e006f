"""Many short epochs that end in every way. Long: PYG_PREFETCH_SOAK=10000 pytest -sk soak"""

import gc
import os
import random
import threading
from contextlib import nullcontext, suppress

import psutil
import pytest
import simacc
from support import Source, graph, numbered
from torch_geometric.loader import NeighborLoader

from pyg_prefetch import PrefetchLoader

pytestmark = pytest.mark.usefixtures("threads_for_tiny_batches", "host_engine_on_the_simulator")
EPOCHS = int(os.environ.get("PYG_PREFETCH_SOAK", "300"))


class PlantedError(Exception):
    pass


def test_soak_stays_flat(device, request):
    rng, is_simulated = random.Random(0), request.config.getoption("--device")

    def sometimes_fail(batch):
        if rng.random() < 0.05:
            raise PlantedError
        return batch

    ordinary = Source(lambda: map(sometimes_fail, numbered(5, 50_000)))
    nodes = NeighborLoader(graph(width=500), [4, 4], batch_size=40, shuffle=True)
    fast = {"fast_sampling": True, "num_threads": 2}
    loaders = [
        PrefetchLoader(ordinary, device, depth=2),
        PrefetchLoader(ordinary, device, background=True, transform=sometimes_fail),
        PrefetchLoader(nodes, device, **fast, feature_cache="100kB"),
        PrefetchLoader(nodes, device, **fast, background=True, transform=sometimes_fail),
    ]

    def run(epochs):
        for _ in range(epochs):
            loader, stop = rng.choice(loaders), rng.randrange(8)
            # A watch per epoch, or the simulator's own trace would grow.
            watch = simacc.watch() if is_simulated else nullcontext()
            with watch as report, suppress(PlantedError):
                for i, batch in enumerate(loader.cycle() if rng.random() < 0.2 else loader):
                    getattr(batch, "x", batch).sum()
                    if i == stop:
                        break
            assert not (is_simulated and report.problems)
        batch = None
        gc.collect()
        process = psutil.Process()
        exact = threading.active_count(), process.num_fds(), is_simulated and simacc.live_bytes()
        return exact, process.memory_info().rss

    before, rss_before = run(max(100, EPOCHS // 10))
    after, rss_after = run(EPOCHS)
    print(
        f"threads, files, bytes: {before} -> {after}; RSS {rss_before >> 20} -> {rss_after >> 20}"
    )
    assert after == before
    assert rss_after - rss_before < 40e6  # a batch leaked per epoch would be 60 MB in 300
