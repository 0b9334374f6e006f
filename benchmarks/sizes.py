"""What `SizeBatchSampler` takes to plan an epoch, how well it shuffles, and what padding it needs.

With `--esol`, the molecules are those of ESOL, which needs rdkit. Otherwise they are generated.
"""

import argparse
import statistics
import time
from itertools import combinations
from typing import Any

import graphs
import numpy as np
import torch
from torch_geometric.data import Data, InMemoryDataset
from torch_geometric.datasets import MoleculeNet
from torch_geometric.loader import DataLoader

from pyg_prefetch import PrefetchLoader, SizeBatchSampler, pack

BATCH_SIZE = 128


def many_graphs(count: int) -> InMemoryDataset:
    """Returns graphs of about 25 nodes, with skewed sizes, whose tensors take no memory."""
    rng = np.random.default_rng(0)
    nodes = rng.lognormal(3.1, 0.5, count).clip(1, 200).astype(np.int64)
    sizes = {"x": nodes, "edge_index": 2 * nodes + rng.integers(8, size=count)}
    dataset = InMemoryDataset()
    dataset.slices = {name: torch.tensor(np.r_[0, each.cumsum()]) for name, each in sizes.items()}
    dataset.data = Data(
        x=torch.zeros(1, 1).expand(sizes["x"].sum(), 1),
        edge_index=torch.zeros(2, 1, dtype=torch.long).expand(2, sizes["edge_index"].sum()),
    )
    return dataset


def time_planning(count: int) -> None:
    dataset = many_graphs(count)
    SizeBatchSampler(dataset[:10], 200, shuffle=True)  # loads the kernel
    for max_nodes in (3200, 200):
        start = time.process_time()
        sampler = SizeBatchSampler(dataset, max_nodes, shuffle=True)
        times = [start, time.process_time()]
        for _ in range(5):
            sum(map(len, sampler))
            times.append(time.process_time())
        made, *epochs = np.diff(times)
        print(
            f"{count} graphs in {len(sampler)} batches: {made:.2f} s to make, "
            f"{statistics.median(epochs):.2f} s an epoch"
        )


def pairs_in(batches: Any) -> set[tuple[int, int]]:
    return {pair for batch in batches for pair in combinations(sorted(batch), 2)}


def measure_batches(title: str, loader: DataLoader, epochs: int) -> None:
    """Prints the padding, and how many graphs that share a batch do so again in the next epoch."""
    first, second = pairs_in(loader.batch_sampler), pairs_in(loader.batch_sampler)
    padded, shapes, real, entries = PrefetchLoader(loader, "cpu", pad=True), set(), 0, 0
    for _ in range(epochs):
        for batch in padded:
            shapes.add((batch.num_graphs, batch.num_nodes, batch.num_edges))
            real += int(batch.pad_node_mask.sum() + batch.pad_edge_mask.sum())
            entries += batch.num_nodes + batch.num_edges
    print(
        f"{title}: {len(loader)} batches, {1 - real / entries:.1%} padding in {len(shapes)} "
        f"shape(s), {len(first & second) / len(first):.1%} of pairs meet again"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--esol", metavar="ROOT", help="the root folder for PyG's MoleculeNet")
    parser.add_argument("--graphs", type=int, default=1_000_000, help="for timing the planning")
    parser.add_argument("--epochs", type=int, default=200, help="whose shapes are counted")
    args = parser.parse_args()
    torch.manual_seed(0)
    dataset = (
        MoleculeNet(args.esol, "ESOL") if args.esol else pack(graphs.molecules(1128), log=False)
    )
    mean_nodes = statistics.mean(graph.num_nodes for graph in dataset)
    for size in (BATCH_SIZE, 16):
        fixed = DataLoader(dataset, size, shuffle=True, drop_last=True)
        measure_batches(f"batch_size={size}, full batches", fixed, args.epochs)
        sampler = SizeBatchSampler(dataset, round(size * mean_nodes), shuffle=True)
        by_size = DataLoader(dataset, batch_sampler=sampler)
        measure_batches(f"max_nodes={sampler.max_nodes}", by_size, args.epochs)
    time_planning(args.graphs)


if __name__ == "__main__":
    main()
