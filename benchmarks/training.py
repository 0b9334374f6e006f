"""Whole training epochs on the CPU, and the share of an epoch spent waiting. Needs pyg-lib."""

import argparse
import copy
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import graphs
import torch
import torch.nn.functional as F
from shapes import BATCH_SIZE, SHAPES, pick
from timing import interleave, per_batch, report
from torch_geometric.datasets import Planetoid
from torch_geometric.loader import NeighborLoader
from torch_geometric.nn import GraphSAGE

from pyg_prefetch import PrefetchLoader


def trainer(data: Any, hops: int, device: torch.device) -> Callable[[Any], None]:
    model = GraphSAGE(data.num_features, 64, hops, int(data.y.max()) + 1, dropout=0.5).to(device)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)

    def step(batch: Any) -> None:
        optimizer.zero_grad()
        out = model(batch.x, batch.edge_index)[: batch.batch_size]
        F.cross_entropy(out, batch.y[: batch.batch_size]).backward()
        optimizer.step()

    return step


def compare(title: str, loader: Any, step: Any, device: torch.device, rounds: int) -> None:
    timed = partial(per_batch, device=device, step=step)
    stock = {"plain .to()": per_batch(loader, device, lambda batch: step(batch.to(device)))}
    kept = [copy.copy(batch).to(device) for batch, _ in zip(loader, range(8), strict=False)]
    ours = {
        "default options": timed(PrefetchLoader(loader, device)),
        "fast_sampling=True": timed(PrefetchLoader(loader, device, fast_sampling=True)),
        "replayed batches (the ceiling)": timed([kept[i % len(kept)] for i in range(len(loader))]),
    }
    times = interleave(stock | ours, rounds)
    report(f"{title} on {device}", times, min(times[name] for name in stock))


def waiting(name: str, data: Any, device: torch.device) -> None:
    seeds = pick(data.num_nodes, 100 * BATCH_SIZE)
    bare = NeighborLoader(data, SHAPES[name].fanout, seeds, batch_size=BATCH_SIZE, shuffle=True)
    loader = PrefetchLoader(bare, device, fast_sampling=True)
    pause = 1.5e-3 * interleave({"": per_batch(loader, device)}, 3)[""]

    def share(loader: PrefetchLoader) -> float:
        per_batch(loader, device, lambda _: time.sleep(pause))()
        return loader.stats.wait_share

    deeper = PrefetchLoader(bare, device, fast_sampling=True, depth=4)
    shares = interleave({"default": partial(share, loader), "depth=4": partial(share, deeper)}, 3)
    waited = ", ".join(f"{depth} {value:.1%}" for depth, value in shares.items())
    print(f"\n{name}: share spent waiting with a step that sleeps {1e3 * pause:.1f} ms: {waited}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", help="a folder that holds, or may receive, Cora")
    parser.add_argument("--cases", nargs="*", choices=list(SHAPES), default=list(SHAPES))
    args = parser.parse_args()
    device = torch.device("cpu")
    if args.root:
        data = Planetoid(args.root, "Cora")[0]
        for seeds, name in ((data.train_mask, "training nodes"), (None, "all nodes")):
            loader = NeighborLoader(data, [10, 10], seeds, batch_size=64, shuffle=True)
            rounds = 8 + 100 // len(loader)
            compare(f"Cora, {name}, no step", loader, lambda _: None, device, 10 * rounds)
            compare(f"Cora, {name}, training", loader, trainer(data, 2, device), device, 2 * rounds)
    for name in args.cases:
        shape = SHAPES[name]
        data = graphs.homogeneous(shape)
        batches = {"small": 10, "large": 3}[name]
        seeds = pick(shape.nodes, batches * BATCH_SIZE)
        loader = NeighborLoader(data, shape.fanout, seeds, batch_size=BATCH_SIZE, shuffle=True)
        compare(f"{name}, training", loader, trainer(data, len(shape.fanout), device), device, 5)
        waiting(name, data, device)


if __name__ == "__main__":
    main()
