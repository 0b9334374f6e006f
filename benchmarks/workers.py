"""Times loaders with workers, bare and wrapped, over data sets that run code for each item.

It prints the milliseconds per batch, and in brackets the training process's CPU time.
"""

import argparse
import pickle
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import graphs
import torch
import torch_geometric.transforms as T
from collate import BATCH_SIZE, CPU, OverAList
from timing import interleave, per_batch
from torch_geometric.data import Data, HeteroData
from torch_geometric.loader import DataLoader

from pyg_prefetch import PrefetchLoader


def from_arrays(record: bytes) -> Data:
    return Data(**{name: torch.from_numpy(array) for name, array in pickle.loads(record).items()})


def typed_graph() -> HeteroData:
    graph = HeteroData()
    for name in "abcd":
        graph[name].x = torch.randn(12, 8)
    for source, target in ("ab", "bc", "cd", "da", "ac", "bd"):
        graph[source, target].edge_index = torch.randint(12, (2, 20))
        graph[source, target].edge_attr = torch.randn(20, 2)
    return graph


def image(label: int) -> tuple[torch.Tensor, int]:
    return torch.full((3, 224, 224), float(label)), label


def compare(title: str, make: Callable[..., Any], workers: int, rounds: int) -> None:
    options = {"num_workers": workers, "persistent_workers": True}
    loaders = {
        "stock": make(**options),
        "ours": PrefetchLoader(make(**options), CPU),
        "stock, no workers": make(),
        "ours, no workers": PrefetchLoader(make(), CPU),
    }
    cpu_times: dict[str, list[float]] = {name: [] for name in loaders}

    def measure(name: str) -> float:
        start = time.process_time()
        wall = per_batch(loaders[name], CPU)()
        cpu_times[name].append(1e3 * (time.process_time() - start) / len(loaders[name]))
        return wall

    times = interleave({name: partial(measure, name) for name in loaders}, rounds)
    cpu = {name: sorted(values[1:])[rounds // 2] for name, values in cpu_times.items()}
    cells = ", ".join(f"{name} {times[name]:.1f} ({cpu[name]:.1f})" for name in loaders)
    gains = f"{times['stock'] / times['ours']:.1f}x ({cpu['stock'] / cpu['ours']:.1f}x)"
    print(f"{title}: {cells}: {gains}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    torch.manual_seed(0)
    molecules = [g.update({"pos": torch.rand(g.num_nodes, 3)}) for g in graphs.molecules(4096)]
    records = [pickle.dumps({name: value.numpy() for name, value in g}) for g in molecules]
    datasets = {
        "the user's class over a list": OverAList(molecules),
        "pickled arrays": OverAList(records, from_arrays),
        "with RandomJitter": OverAList(molecules, transform=T.RandomJitter(0.1)),
        "10 types": OverAList([typed_graph() for _ in range(2048)]),
    }
    for title, dataset in datasets.items():
        compare(title, partial(DataLoader, dataset, BATCH_SIZE, True), args.workers, args.rounds)
    images = partial(torch.utils.data.DataLoader, OverAList(list(range(512)), image), 32)
    compare("32 images, with torch's DataLoader", images, args.workers, args.rounds)


if __name__ == "__main__":
    main()
