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
from torch_geometric import loader as pyg

import pyg_prefetch
from pyg_prefetch import DeviceHelper, PrefetchLoader

BATCHES = {"large": 48, "small": 160, "hetero": 64, "link": 16}
MODES = {"temporal": 24, "disjoint": 48, "weighted": 24}
STOCK = ("NeighborLoader", "with 2 workers", "PyG PrefetchLoader")


def loader_maker(case: str, batches: int) -> tuple[Any, Callable[..., Any]]:
    """The graph, and a function of the module with the loader classes and a copy of that graph."""
    options: dict[str, Any] = {"batch_size": BATCH_SIZE, "shuffle": True}
    name, seeds = "NeighborLoader", batches * BATCH_SIZE
    if case == "hetero":
        data = graphs.mag()
        options |= {"num_neighbors": [10, 10], "input_nodes": ("paper", pick(736_389, seeds))}
    elif case == "temporal":
        data, users = graphs.database(), pick(300_000, batches * 512)
        times = (data["user"].time[users] + 10**9) // 2
        options |= {"num_neighbors": [128, 64], "input_nodes": ("user", users), "batch_size": 512}
        options |= {"input_time": times, "time_attr": "time"}
    else:
        shape = SHAPES[{"link": "large", "disjoint": "small", "weighted": "small"}.get(case, case)]
        data = graphs.homogeneous(shape)
        options |= {"num_neighbors": shape.fanout, "disjoint": case == "disjoint"}
        if case == "weighted":
            data.weight, options["weight_attr"] = torch.rand(shape.edges), "weight"
        if case == "link":
            name, pairs = "LinkNeighborLoader", data.edge_index[:, pick(shape.edges, seeds)]
            options |= {"edge_label_index": pairs, "neg_sampling": "binary"}
        else:
            options["input_nodes"] = pick(shape.nodes, seeds)
    return data, lambda home, data, **more: getattr(home, name)(data, **options, **more)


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
    device, batches = DeviceHelper(args.device).device, args.batches or (BATCHES | MODES)[case]
    data, make = loader_maker(case, batches)
    own = graphs.reloaded(data)  # ours get a graph of their own, since they move it to huge pages
    bare, ours = make(pyg, data), partial(PrefetchLoader, make(pyg_prefetch, own), device)
    loaders = {"ours": ours(), "ours, 1 thread": ours(num_threads=1)}
    if case in BATCHES:
        loaders["ours, keeping pyg-lib"] = PrefetchLoader(make(pyg, own), device)
    for loader in loaders.values():
        next(iter(loader))
    # Fork before anything is timed: after a fork, each page costs a fault when next written.
    workers = make(pyg, data, num_workers=2, persistent_workers=True)
    next(iter(workers))
    contenders = {name: per_batch(loader, device) for name, loader in loaders.items()}
    move = partial(per_batch, device=device, step=lambda batch: batch.to(device))
    stock = move(bare), move(workers), per_batch(pyg.PrefetchLoader(bare, device), device)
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
    parser.add_argument("--cases", nargs="+", choices=[*BATCHES, *MODES], default=list(BATCHES))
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


if __name__ == "__main__":
    main()
