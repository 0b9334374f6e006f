"""Time per batch with no training step, against the best stock set-up. Needs pyg-lib."""

import argparse
import gc
import importlib.util
import json
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import graphs
import numpy as np
import torch
import torch_geometric
from shapes import BATCH_SIZE, SHAPES, pick
from timing import interleave, per_batch, report
from torch_geometric.loader import LinkNeighborLoader, NeighborLoader
from torch_geometric.loader import PrefetchLoader as PygPrefetchLoader

from pyg_prefetch import DeviceHelper, PrefetchLoader

BATCHES = {"large": 48, "small": 160, "hetero": 64, "link": 16}
STOCK = ("NeighborLoader", "with 2 workers", "PyG PrefetchLoader")


def loader_maker(case: str, batches: int) -> tuple[Any, Callable[..., Any]]:
    options = {"batch_size": BATCH_SIZE, "shuffle": True}
    if case == "hetero":
        data = graphs.mag()
        seeds = "paper", pick(data["paper"].num_nodes, batches * BATCH_SIZE)
        return data, partial(NeighborLoader, num_neighbors=[10, 10], input_nodes=seeds, **options)
    shape = SHAPES["large" if case == "link" else case]
    data = graphs.homogeneous(shape)
    options["num_neighbors"] = shape.fanout
    if case == "link":
        pairs = data.edge_index[:, pick(shape.edges, batches * BATCH_SIZE)]
        make = partial(LinkNeighborLoader, edge_label_index=pairs, neg_sampling="binary", **options)
        return data, make
    seeds = pick(shape.nodes, batches * BATCH_SIZE)
    return data, partial(NeighborLoader, input_nodes=seeds, **options)


def memcpy_floor(batch: Any) -> Callable[[], float]:
    size = sum(store.x.nbytes for store in batch.node_stores)
    source, target = np.ones(size, np.uint8), np.ones(size, np.uint8)

    def measure() -> float:
        start = time.perf_counter()
        np.copyto(target, source)
        return 1e3 * (time.perf_counter() - start)

    return measure


def graphbolt(python: str, case: str, batches: int, stack: ExitStack) -> Callable[[], float]:
    command = [python, str(Path(__file__).with_name("graphbolt.py")), case, str(batches)]
    child = stack.enter_context(
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    )
    stack.callback(child.terminate)  # forked workers hold its input open

    def measure() -> float:
        print(file=child.stdin, flush=True)
        return float(child.stdout.readline())

    return measure


def run(case: str, args: argparse.Namespace) -> dict[str, float]:
    gc.collect()  # PyG's loaders refer to themselves, so the last case's graphs are still here
    device, batches = DeviceHelper(args.device).device, args.batches or BATCHES[case]
    data, make = loader_maker(case, batches)
    # Ours get a graph of their own, since they move it onto huge pages.
    bare, ours = make(data), make(data.clone())
    fast = partial(PrefetchLoader, ours, device, fast_sampling=True)
    next(iter(fast())), next(iter(PrefetchLoader(ours, device)))
    # Fork before anything is timed: after a fork, each page costs a fault when next written.
    workers = make(data, num_workers=2, persistent_workers=True)
    next(iter(workers))
    contenders = {
        "fast_sampling=True": per_batch(fast(), device),
        "fast_sampling=True, 1 thread": per_batch(fast(num_threads=1), device),
        "default options": per_batch(PrefetchLoader(ours, device), device),
    }
    move = partial(per_batch, device=device, step=lambda batch: batch.to(device))
    stock = move(bare), move(workers), per_batch(PygPrefetchLoader(bare, device), device)
    contenders.update(zip(STOCK, stock, strict=True))
    contenders["memcpy of the features"] = memcpy_floor(next(iter(bare)))
    with ExitStack() as stack:
        if args.graphbolt and case in SHAPES and device.type == "cpu":
            contenders["DGL GraphBolt"] = graphbolt(args.graphbolt, case, batches, stack)
        times = interleave(contenders, args.rounds, rest=0.3)
    report(f"{case}, {batches} batches on {device}", times, min(times[name] for name in STOCK))
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=list(BATCHES), default=list(BATCHES))
    parser.add_argument("--device")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--batches", type=int, help="per epoch")
    parser.add_argument("--json", type=Path, help="write the times here, for chart.py")
    here = sys.executable if importlib.util.find_spec("dgl") else None
    parser.add_argument("--graphbolt", default=here, metavar="PYTHON", help="one that has DGL")
    args = parser.parse_args()
    if not torch_geometric.typing.WITH_PYG_LIB:
        parser.error("the stock contenders need pyg-lib; see docs/performance.md")
    print(f"torch {torch.__version__}, PyG {torch_geometric.__version__}")
    results = {case: run(case, args) for case in args.cases}
    if args.json:
        args.json.write_text(json.dumps(results, indent=2))
    if DeviceHelper(args.device).is_gpu:
        training = [sys.executable, str(Path(__file__).with_name("training.py"))]
        subprocess.run([*training, "--device", str(DeviceHelper(args.device).device)], check=True)


if __name__ == "__main__":
    main()
