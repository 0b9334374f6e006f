"""What pad=True costs on the host engine, and how often it gives one shape."""

from collections import Counter

import graphs
import torch
from shapes import BATCH_SIZE, SHAPES, pick
from timing import interleave, per_batch

from pyg_prefetch import NeighborLoader, PrefetchLoader

CPU = torch.device("cpu")


def main() -> None:
    torch.manual_seed(0)
    for name, batches in (("small", 160), ("large", 48)):
        shape = SHAPES[name]
        seeds, data = pick(shape.nodes, batches * BATCH_SIZE), graphs.homogeneous(shape)
        options = {"batch_size": BATCH_SIZE, "shuffle": True, "drop_last": True}
        loader = NeighborLoader(data, shape.fanout, seeds, **options)
        plain, padded = (PrefetchLoader(loader, CPU, pad=pad) for pad in (False, True))
        times = interleave({"plain": per_batch(plain, CPU), "padded": per_batch(padded, CPU)}, 9)
        share = padded.stats.padding_share
        sizes = Counter(
            batch.num_nodes for _, batch in zip(range(2000), padded.cycle(), strict=False)
        )
        print(
            f"{name}: {times['plain']:.2f} ms plain, {times['padded']:.2f} padded "
            f"({times['padded'] / times['plain'] - 1:+.0%}), {share:.1%} padding, "
            f"one shape for {max(sizes.values())} of 2000 batches"
        )


if __name__ == "__main__":
    main()
