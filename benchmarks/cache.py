"""Measures the hit rate, bytes sent and host time for several cache sizes. Needs no GPU.

The cache ranks rows, chooses them and splits each batch on the host just as it does for a GPU. Only
the device's side is left out: the table lives on the "meta" device, and nothing is merged.
"""

import time
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest import mock

import graphs
import numpy as np
import torch
from shapes import BATCH_SIZE, SHAPES, pick
from timing import interleave, per_batch
from torch_geometric.loader import NeighborLoader

from pyg_prefetch import FeatureCache, PrefetchLoader
from pyg_prefetch._large_graph.features import resident
from pyg_prefetch._large_graph.features.cache import contents_of
from pyg_prefetch._large_graph.features.feature import HostFeature
from pyg_prefetch._large_graph.visits import LoaderClient
from pyg_prefetch._prefetch import memory

# Takes the place of the transfer through which the cache fills its table.
NO_DEVICE = SimpleNamespace(
    device=torch.device("meta"),
    on_side=lambda function, *args: function(*args),
    stream=SimpleNamespace(record_event=lambda: None),
)


def node_ids(loader: PrefetchLoader, count: int) -> list[torch.Tensor]:
    """Returns the node ids of each of the next `count` batches."""
    return [batch.n_id for _, batch in zip(range(count), loader.cycle(), strict=False)]


def host_work(cache: FeatureCache, column: HostFeature, batches: list[torch.Tensor]) -> Any:
    """Returns a timer of the host's work on features, the hit rate, and the bytes per batch."""
    rows = contents_of(cache).rows_of(column)
    allocate = partial(memory.Recycler().allocate, 2)

    def hits_and_bytes(ids: torch.Tensor) -> tuple[int, int]:
        if rows is None:
            return 0, column.gather(ids, allocate).nbytes
        parts, hits = rows.split(column, ids, allocate)
        return hits, sum(part.nbytes for part in parts)

    hits, sent = np.sum([hits_and_bytes(ids) for ids in batches], axis=0)
    timer = per_batch(batches, torch.device("cpu"), hits_and_bytes)
    return timer, hits / sum(map(len, batches)), sent / len(batches)


def study(title: str, data: Any, fanout: list[int], seeds: torch.Tensor) -> None:
    """Prints the cache's figures for one graph, after those of two simple rankings."""
    bare = NeighborLoader(data, fanout, seeds, batch_size=BATCH_SIZE, shuffle=True)
    uncached = PrefetchLoader(bare, "cpu")
    visits = np.zeros(data.num_nodes)
    for ids in node_ids(uncached, 300):
        visits[ids.numpy()] += 1
    batches = node_ids(uncached, 30)
    epoch_seconds = per_batch(uncached, torch.device("cpu"))() * len(bare) / 1e3
    start = time.perf_counter()
    LoaderClient(bare, frozenset()).visits()
    ranking_seconds = time.perf_counter() - start
    print(f"\n{title}: ranking {ranking_seconds:.2f} s, an epoch {epoch_seconds:.2f} s")

    requested = torch.cat(batches).numpy()
    fifth = data.num_nodes // 5
    degree = np.bincount(data.edge_index[0], minlength=data.num_nodes)
    for name, score in (("visits in 300 other batches", visits), ("degree", degree)):
        is_cached = np.zeros(data.num_nodes, bool)
        is_cached[np.argsort(-score)[:fifth]] = True
        print(f"  20% of the rows by {name}: {is_cached[requested].mean():.1%} hits")

    timers, figures = {}, {}
    for percent in (0, 10, 20, 50, 100):
        cache = FeatureCache(data.x.nbytes * percent // 100)
        loader = PrefetchLoader(bare, "cpu", feature_cache=cache)
        with mock.patch.object(resident, "_allocate_pinned", memory.allocate_pageable):
            contents_of(cache).update(NO_DEVICE)
        loader.close()
        timers[percent], rate, sent = host_work(cache, HostFeature("x", data.x), batches)
        figures[percent] = rate, sent
    for percent, ms in interleave(timers, 3).items():
        rate, sent = figures[percent]
        print(f"  {percent:3}% cached: {rate:6.1%} hits {sent / 1e6:7.1f} MB {ms:6.2f} ms a batch")


def main() -> None:
    torch.manual_seed(0)
    shape = SHAPES["large"]
    study("large graph", graphs.homogeneous(shape), shape.fanout, pick(shape.nodes, 196_615))
    study("seeds in one community", graphs.communities(), [10, 10], pick(50_000, 25_000))


if __name__ == "__main__":
    main()
