"""Measures set-up time, time per batch and peak memory as the graph grows. Linux only."""

import argparse
import subprocess
import sys
import time
from pathlib import Path

import graphs
import torch
from shapes import BATCH_SIZE, SHAPES, pick
from timing import per_batch
from torch_geometric.loader import NeighborLoader

from pyg_prefetch import PrefetchLoader


def megabytes(field: str) -> float:
    """Returns one of this process's memory figures: VmRSS is the present use, VmHWM the peak."""
    lines = Path("/proc/self/status").read_text().splitlines()
    line = next(line for line in lines if line.startswith(field))
    _, kibibytes, _ = line.split()
    return int(kibibytes) * 1024 / 1e6


def measure(factor: float, contender: str) -> None:
    """Prints one contender's figures for a graph of `factor` times the large one's size."""
    large = SHAPES["large"]
    shape = large._replace(nodes=int(large.nodes * factor), edges=int(large.edges * factor))
    data = graphs.homogeneous(shape)
    start = time.perf_counter()
    seeds = pick(shape.nodes, 24 * BATCH_SIZE)
    loader = NeighborLoader(data, shape.fanout, seeds, batch_size=BATCH_SIZE, shuffle=True)
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak of generating and sorting
    before = megabytes("VmRSS")
    if contender == "ours":
        loader = PrefetchLoader(loader, "cpu")
    next(iter(loader))
    seconds = time.perf_counter() - start
    ms = min(per_batch(loader, torch.device("cpu"))() for _ in range(2))
    print(
        f"{shape.nodes:>9} nodes {contender:<6} first batch after {seconds:5.2f} s, {ms:6.1f} ms "
        f"a batch, RSS {before:5.0f} MB before, peak {megabytes('VmHWM'):5.0f} MB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--factors", type=float, nargs="+", default=[0.2, 2], help="of 'large'")
    parser.add_argument("--contender", choices=["stock", "ours"], help="by default both")
    args = parser.parse_args()
    for factor in args.factors:
        if args.contender:
            measure(factor, args.contender)
            continue
        for contender in ("stock", "ours"):  # a process each, for a clean peak
            command = [sys.executable, __file__, "--factors", str(factor), "--contender", contender]
            subprocess.run(command, check=True)


if __name__ == "__main__":
    main()
