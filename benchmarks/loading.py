"""Times loading without a training step, against the best stock set-up. Needs pyg-lib."""

import argparse
import gc
import importlib.util
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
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

# The cases, with the batches per epoch of each. Those of `MODE_CASES` run only on request.
DEFAULT_CASES = {"large": 48, "small": 160, "hetero": 64, "link": 16}
MODE_CASES = {"temporal": 24, "disjoint": 48, "weighted": 24}
STOCK = ("NeighborLoader", "with 2 workers", "PyG PrefetchLoader")


def loader_maker(case: str, batches: int) -> tuple[Any, Callable[..., Any]]:
    """Returns the graph of `case`, and a function that makes the case's loader.

    That function takes the module whose loader class to use, PyG's or ours, the graph or a copy
    of it, and any more arguments for the loader.
    """
    options: dict[str, Any] = {"batch_size": BATCH_SIZE, "shuffle": True}
    class_name = "NeighborLoader"
    seed_count = batches * BATCH_SIZE
    if case == "hetero":
        data = graphs.mag()
        papers = pick(data["paper"].num_nodes, seed_count)
        options |= {"num_neighbors": [10, 10], "input_nodes": ("paper", papers)}
    elif case == "temporal":
        data = graphs.database()
        users = pick(data["user"].num_nodes, batches * 512)
        times = (data["user"].time[users] + 10**9) // 2  # halfway from sign-up to the last time
        options |= {"num_neighbors": [128, 64], "input_nodes": ("user", users), "batch_size": 512}
        options |= {"input_time": times, "time_attr": "time"}
    else:
        shape = SHAPES["large" if case in ("large", "link") else "small"]
        data = graphs.homogeneous(shape)
        options |= {"num_neighbors": shape.fanout, "disjoint": case == "disjoint"}
        if case == "weighted":
            data.weight = torch.rand(shape.edges)
            options["weight_attr"] = "weight"
        if case == "link":
            class_name = "LinkNeighborLoader"
            links = data.edge_index[:, pick(shape.edges, seed_count)]
            options |= {"edge_label_index": links, "neg_sampling": "binary"}
        else:
            options["input_nodes"] = pick(shape.nodes, seed_count)

    def make_loader(module: Any, graph: Any, **more: Any) -> Any:
        return getattr(module, class_name)(graph, **options, **more)

    return data, make_loader


def memcpy_floor(batch: Any) -> Callable[[], float]:
    """Returns a timer of one plain copy of as many bytes as the features of `batch` take."""
    size = sum(store.x.nbytes for store in batch.node_stores)
    source, target = np.ones(size, np.uint8), np.ones(size, np.uint8)

    def measure() -> float:
        start = time.perf_counter()
        np.copyto(target, source)
        return 1e3 * (time.perf_counter() - start)

    return measure


def graphbolt(python: str, case: str, batches: int, stack: ExitStack) -> Callable[[], float]:
    """Starts graphbolt.py under `python`, and returns a timer that has it run one epoch.

    The child process ends with `stack`.
    """
    command = [python, str(Path(__file__).with_name("graphbolt.py")), case, str(batches)]
    child = stack.enter_context(
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    )
    stack.callback(child.terminate)  # forked workers hold its input open

    def measure() -> float:
        print(file=child.stdin, flush=True)
        return float(child.stdout.readline())

    return measure


def run(case: str, args: argparse.Namespace) -> None:
    """Times every contender on one case. Prints the milliseconds per batch."""
    gc.collect()  # PyG's loaders refer to themselves, so the last case's graphs are still here
    device = DeviceHelper(args.device).device
    batches = args.batches or (DEFAULT_CASES | MODE_CASES)[case]
    data, make_loader = loader_maker(case, batches)
    # Our loaders move their graph onto huge pages, which would help the stock ones too.
    our_data = graphs.reloaded(data)
    bare = make_loader(pyg, data)
    ours = make_loader(pyg_prefetch, our_data)
    wrapped = {
        "PyG's loader, wrapped": PrefetchLoader(make_loader(pyg, our_data), device),
        "ours": PrefetchLoader(ours, device),
        "ours, 1 thread": PrefetchLoader(ours, device, num_threads=1),
    }
    for loader in wrapped.values():
        next(iter(loader))
    # Fork before anything is timed: after a fork, each page costs a fault when next written.
    with_workers = make_loader(pyg, data, num_workers=2, persistent_workers=True)
    next(iter(with_workers))

    def move(batch: Any) -> None:
        batch.to(device)

    contenders = {name: per_batch(loader, device) for name, loader in wrapped.items()}
    contenders["NeighborLoader"] = per_batch(bare, device, move)
    contenders["with 2 workers"] = per_batch(with_workers, device, move)
    contenders["PyG PrefetchLoader"] = per_batch(pyg.PrefetchLoader(bare, device), device)
    contenders["memcpy of the features"] = memcpy_floor(next(iter(bare)))
    with ExitStack() as stack:
        if args.graphbolt and case in SHAPES and device.type == "cpu":
            contenders["DGL GraphBolt"] = graphbolt(args.graphbolt, case, batches, stack)
        times = interleave(contenders, args.rounds, rest=0.3)
    report(f"{case}, {batches} batches on {device}", times, min(times[name] for name in STOCK))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--cases", nargs="+", choices=[*DEFAULT_CASES, *MODE_CASES], default=list(DEFAULT_CASES)
    )
    parser.add_argument("--device")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--batches", type=int, help="batches per epoch")
    with_dgl = sys.executable if importlib.util.find_spec("dgl") else None
    parser.add_argument(
        "--graphbolt", default=with_dgl, metavar="PYTHON", help="an interpreter that has DGL"
    )
    args = parser.parse_args()
    if not torch_geometric.typing.WITH_PYG_LIB:
        parser.error("the stock contenders need pyg-lib; see docs/performance.md")
    print(f"torch {torch.__version__}, PyG {torch_geometric.__version__}")
    for case in args.cases:
        run(case, args)


if __name__ == "__main__":
    main()
