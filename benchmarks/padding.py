"""What pad=True costs on the host engine, and how often it gives one shape."""

import argparse
from collections import Counter
from itertools import islice

import graphs
import torch
from shapes import BATCH_SIZE, SHAPES, pick
from timing import interleave, per_batch

from pyg_prefetch import NeighborLoader, PrefetchLoader

CPU = torch.device("cpu")
BATCHES_PER_EPOCH = {"small": 160, "large": 48}


def measure(name: str, rounds: int, counted: int) -> None:
    """Times `rounds` epochs with and without padding, and counts the shapes of more batches."""
    shape = SHAPES[name]
    seeds = pick(shape.nodes, BATCHES_PER_EPOCH[name] * BATCH_SIZE)
    data = graphs.homogeneous(shape)
    loader = NeighborLoader(
        data, shape.fanout, seeds, batch_size=BATCH_SIZE, shuffle=True, drop_last=True
    )
    plain, padded = PrefetchLoader(loader, CPU), PrefetchLoader(loader, CPU, pad=True)
    times = interleave({"plain": per_batch(plain, CPU), "padded": per_batch(padded, CPU)}, rounds)
    share = padded.stats.padding_share
    shapes = Counter((b.num_nodes, b.num_edges) for b in islice(padded.cycle(), counted))
    print(
        f"{name}: {times['plain']:.2f} ms plain, {times['padded']:.2f} padded "
        f"({times['padded'] / times['plain'] - 1:+.0%}), {share:.1%} padding, "
        f"one shape for {max(shapes.values())} of {counted} batches"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--graphs", nargs="+", choices=SHAPES, default=list(BATCHES_PER_EPOCH))
    parser.add_argument("--rounds", type=int, default=21, help="timed epochs of each loader")
    parser.add_argument("--counted", type=int, default=2000, help="batches whose shape is counted")
    args = parser.parse_args()
    torch.manual_seed(0)
    for name in args.graphs:
        measure(name, args.rounds, args.counted)


if __name__ == "__main__":
    main()
