"""Reads features and packed graphs from a mapped file, with and without requesting their pages.

    python benchmarks/mapped.py rows --gigabytes 8     # batches, from a cold file and a warm one
    python benchmarks/mapped.py epoch --gigabytes 8    # an epoch that starts cold
    python benchmarks/mapped.py packed --gigabytes 1

It needs Linux, and writes a file of that size into --folder. Only that file is evicted from the
page cache. "faults" is the same loader with the requests turned off.
"""

import argparse
import gc
import mmap
import os
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from timing import interleave, per_batch, report
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader

from pyg_prefetch import NeighborLoader, PrefetchLoader, pack

WIDTH = 128  # floats, so a row has 512 bytes
CPU = torch.device("cpu")
MODES: dict[str, Callable[[], AbstractContextManager[object]]] = {
    "faults": partial(mock.patch, "pyg_prefetch._prefetch.mapped._MADVISE", 0),
    "requests": nullcontext,
}


def bytes_read() -> int:
    return int(Path("/proc/self/io").read_text().split("read_bytes:")[1].split()[0])


def evict(path: Path) -> None:
    """Drops the pages of a file that nothing maps any more."""
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def consume(name: str, batches: Iterable[Any], size: Callable[[Any], int], limit: float) -> None:
    """Prints the time and the bytes that `batches` take, or as many as start within `limit`."""
    start, before, sizes = time.perf_counter(), bytes_read(), []
    for batch in batches:
        sizes.append(size(batch))
        if time.perf_counter() - start > limit:
            name += ", stopped"
            break
    seconds, read, items = time.perf_counter() - start, bytes_read() - before, sum(sizes)
    print(
        f"  {name:<28}{len(sizes):5} batches {seconds:7.2f} s {read / 1e9:6.2f} GB"
        f"{1e6 * seconds / items:9.1f} µs and {read / items / 1e3:6.1f} KB each",
        flush=True,
    )


def compare_warm(title: str, make: Callable[[], Iterable[object]]) -> None:
    def epoch(mode: str, loader: Iterable[object]) -> float:
        with MODES[mode]():
            return per_batch(loader, CPU)()

    times = interleave({mode: partial(epoch, mode, make()) for mode in MODES}, rounds=21)
    report(title, times, times["faults"])


def features(path: Path, args: argparse.Namespace) -> None:
    block = np.random.default_rng(0).random((1 << 17, WIDTH), np.float32)
    with path.open("wb") as file:
        for _ in range(int(args.gigabytes * 2**30) // block.nbytes):
            file.write(block.data)
    rows = path.stat().st_size // (4 * WIDTH)
    seeds = torch.randperm(rows)[: args.batches * args.batch_size]
    # A seed has 50 random neighbours, so a batch's rows are spread evenly over the file.
    edge_index = torch.stack([torch.randint(rows, (50 * len(seeds),)), seeds.repeat(50)])
    with path.open("rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    data = Data(x=np.frombuffer(mapping, np.float32).reshape(rows, WIDTH), edge_index=edge_index)

    def make(is_wrapped: bool = True) -> Iterable[Any]:
        loader = NeighborLoader(data, [50], seeds, batch_size=args.batch_size)
        return PrefetchLoader(loader, CPU) if is_wrapped else loader

    def chill() -> None:
        mapping.madvise(mmap.MADV_DONTNEED)
        evict(path)

    def cold_batches(loader: Iterable[Any]) -> Iterator[Any]:
        for batch in islice(loader, 4):
            yield batch
            chill()

    print(f"{rows:,} rows; figures are per row")
    for mode in [*MODES, *reversed(MODES)][: args.runs]:
        with MODES[mode]():
            loader = make(is_wrapped=args.what == "epoch")
            next(iter(NeighborLoader(data, [1], seeds[:1])))  # loads kernels, and sorts the edges
            batches = cold_batches(loader) if args.what == "rows" else loader
            chill()
            consume(mode, batches, lambda batch: len(batch.x), args.limit)
            if isinstance(loader, PrefetchLoader):
                loader.close()
    if args.what == "rows":
        compare_warm("In the page cache, bare", partial(make, is_wrapped=False))
        compare_warm("In the page cache, wrapped", make)


def packed_graphs(path: Path, args: argparse.Namespace) -> None:
    graph = Data(
        x=torch.rand(30, WIDTH),
        edge_index=torch.randint(30, (2, 60)),
        edge_attr=torch.rand(60, 4),
        y=torch.rand(1),
    )
    count = int(args.gigabytes * 2**30) // sum(value.nbytes for _, value in graph)
    torch.save(pack([graph] * count, log=False), path)
    chosen = torch.randperm(count)[: args.batches * args.batch_size].tolist()

    def make(length: int | None = None) -> PrefetchLoader:
        dataset = torch.load(path, mmap=True, weights_only=False)
        return PrefetchLoader(DataLoader(dataset, args.batch_size, sampler=chosen[:length]), CPU)

    print(f"{count:,} graphs; figures are per graph")
    for mode in reversed(MODES):
        with MODES[mode]():
            evict(path)
            loader = make(8 * args.batch_size)
            batches = iter(loader)
            next(batches)
            consume(mode, batches, len, args.limit)
            loader.close()
            del loader, batches
            gc.collect()
    compare_warm("In the page cache", make)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["rows", "epoch", "packed"])
    parser.add_argument("--gigabytes", type=float, default=8)
    parser.add_argument("--batches", type=int, default=100)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--limit", type=float, default=60, help="seconds for a cold run")
    parser.add_argument("--runs", type=int, default=4, help="cold runs over features, in turns")
    parser.add_argument("--folder", help="on the disk to measure; by default a temporary one")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        (packed_graphs if args.what == "packed" else features)(Path(folder) / "data", args)


if __name__ == "__main__":
    main()
