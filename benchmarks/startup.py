"""Measures the time and memory that it takes to build three loaders on one graph. Linux only.

Each contender runs in a process of its own, for a clean peak. Memory is given in bytes per edge,
on top of the graph itself. At its peak PyG needs about 80 bytes an edge in all for three loaders.
Where that is too much, `--drop-earlier` frees each of PyG's loaders before the next is built.
"""

import argparse
import gc
import json
import statistics
import subprocess
import sys
import time
import warnings
from pathlib import Path

import torch
import torch_geometric.loader
from scale import megabytes
from torch_geometric.data import Data

import pyg_prefetch

LOADERS = {"PyG": torch_geometric.loader.NeighborLoader, "ours": pyg_prefetch.NeighborLoader}


def build(contender: str, data: Data) -> object:
    time_attr = "time" if "time" in data else None
    return LOADERS[contender](data, [10, 10], torch.arange(1024), time_attr=time_attr)


def random_graph(edges: int, args: argparse.Namespace) -> Data:
    nodes = edges // args.degree
    data = Data(edge_index=torch.randint(nodes, (2, edges)), num_nodes=nodes)
    if args.temporal:
        data.time = torch.randint(10**6, (nodes,))
    return data


def measure(args: argparse.Namespace) -> dict[str, float]:
    """Builds one contender's three loaders in this process, and returns its figures."""
    warnings.filterwarnings("ignore", ".*without a 'pyg-lib' installation")
    torch.manual_seed(0)
    build(args.contender, random_graph(100_000, args))  # loads the kernels
    data = random_graph(args.edges, args)
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak so far
    before = megabytes("VmRSS")

    def bytes_per_edge(field: str) -> float:
        return (megabytes(field) - before) * 1e6 / args.edges

    loaders, seconds, peaks, held = [], [], [], []
    for _ in range(3):
        if args.drop_earlier and args.contender == "PyG":
            loaders.clear()
            gc.collect()
        start = time.perf_counter()
        loaders.append(build(args.contender, data))
        seconds.append(time.perf_counter() - start)
        peaks.append(bytes_per_edge("VmHWM"))
        held.append(bytes_per_edge("VmRSS"))
    return {
        "seconds for one loader": seconds[0],
        "seconds for three": sum(seconds),
        "peak for one, B/edge": peaks[0],
        "peak for three, B/edge": peaks[-1],
        "held by one, B/edge": held[0],
        "held by three, B/edge": held[-1],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--edges", type=int, default=20_000_000)
    parser.add_argument("--degree", type=int, default=20, help="the mean number of edges per node")
    parser.add_argument("--temporal", action="store_true", help="give each node a time")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--drop-earlier", action="store_true")
    parser.add_argument("--contender", choices=list(LOADERS), help="only this one, as JSON")
    args = parser.parse_args()
    if args.contender:
        print(json.dumps(measure(args)))
        return

    rounds: dict[str, list[dict[str, float]]] = {contender: [] for contender in LOADERS}
    for _ in range(args.rounds):
        for contender in LOADERS:
            command = [sys.executable, *sys.argv, "--contender", contender]
            rounds[contender].append(json.loads(subprocess.check_output(command)))

    print(f"{args.edges:,} edges, {torch.get_num_threads()} threads of torch")
    print(f"{'':<26}{'PyG':>8}{'ours':>8}{'ratio':>8}")
    for name in rounds["ours"][0]:
        theirs = statistics.median(figures[name] for figures in rounds["PyG"])
        ours = statistics.median(figures[name] for figures in rounds["ours"])
        print(f"{name:<26}{theirs:8.2f}{ours:8.2f}{theirs / ours:7.1f}x")


if __name__ == "__main__":
    main()
