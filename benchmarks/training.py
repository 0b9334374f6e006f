"""Times training epochs on the CPU, and the share of them spent waiting. Needs pyg-lib."""

import argparse
import copy
import itertools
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
    """Returns the training step of a new GraphSAGE model with `hops` layers."""
    model = GraphSAGE(data.num_features, 64, hops, int(data.y.max()) + 1, dropout=0.5).to(device)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)

    def step(batch: Any) -> None:
        optimizer.zero_grad()
        out = model(batch.x, batch.edge_index)[: batch.batch_size]
        F.cross_entropy(out, batch.y[: batch.batch_size]).backward()
        optimizer.step()

    return step


def compare(title: str, loader: Any, step: Any, device: torch.device, rounds: int) -> None:
    """Prints the time per batch of `step` when fed by `loader`, bare and wrapped."""
    # No loader can beat one that only replays batches which are already on the device.
    ready = [copy.copy(batch).to(device) for batch in itertools.islice(loader, 8)]
    replayed = [ready[index % len(ready)] for index in range(len(loader))]
    timed = partial(per_batch, device=device, step=step)
    timers = {
        "plain .to()": per_batch(loader, device, lambda batch: step(batch.to(device))),
        "default options": timed(PrefetchLoader(loader, device)),
        "replayed batches (the ceiling)": timed(replayed),
    }
    times = interleave(timers, rounds)
    report(f"{title} on {device}", times, times["plain .to()"])


def report_waiting(name: str, data: Any, device: torch.device) -> None:
    """Prints the share of an epoch spent waiting, if a step takes 1.5 times as long as a load."""
    seeds = pick(data.num_nodes, 100 * BATCH_SIZE)
    bare = NeighborLoader(data, SHAPES[name].fanout, seeds, batch_size=BATCH_SIZE, shuffle=True)
    loader = PrefetchLoader(bare, device)
    load_ms = interleave({"no step": per_batch(loader, device)}, 3)["no step"]
    step_ms = 1.5 * load_ms

    def share(loader: PrefetchLoader) -> float:
        per_batch(loader, device, lambda _: time.sleep(step_ms / 1e3))()
        return loader.stats.wait_share

    deeper = PrefetchLoader(bare, device, depth=4)
    shares = interleave({"default": partial(share, loader), "depth=4": partial(share, deeper)}, 3)
    waited = ", ".join(f"{depth} {value:.1%}" for depth, value in shares.items())
    print(f"\n{name}: share spent waiting with a step that sleeps {step_ms:.1f} ms: {waited}")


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
        report_waiting(name, data, device)


if __name__ == "__main__":
    main()
