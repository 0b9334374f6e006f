"""PyG's DataLoader over many graphs, bare and wrapped, with no step."""

from collections.abc import Callable
from typing import Any

import graphs
import torch
from timing import interleave, per_batch, report
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader

from pyg_prefetch import PrefetchLoader

CPU = torch.device("cpu")


class Asking(Data):
    def __inc__(self, *args: Any, **kwargs: Any) -> Any:
        return super().__inc__(*args, **kwargs)


def compare(title: str, make: Callable[[], Any], size: int) -> None:
    def first(wrap: Callable[[Any], Any]) -> Callable[[], float]:
        return lambda: per_batch(wrap(DataLoader(make(), size, shuffle=True)), CPU)()

    def ours(loader: Any) -> PrefetchLoader:
        return PrefetchLoader(loader, CPU)

    times = interleave({"stock": first(lambda loader: loader), "ours": first(ours)}, 5)
    report(f"{title}, first epoch", times, times["stock"])
    stock = DataLoader(make(), size, shuffle=True)  # one data set, so ours must check PyG's cache
    wrapped = ours(stock)
    times = interleave({"stock": per_batch(stock, CPU), "ours": per_batch(wrapped, CPU)}, 9)
    report(f"{title}, later epochs ({wrapped.stats.path} path)", times, times["stock"])


def main() -> None:
    small, large = graphs.molecules(12_800), graphs.molecules(64, 50_000)
    asking = [Asking(**graph.to_dict()) for graph in small]
    cases = {"128 molecules": (small, 128), "with __inc__": (asking, 128), "4 large": (large, 4)}
    for name, (items, size) in cases.items():
        compare(f"{name}, InMemoryDataset", lambda items=items: graphs.Joined(items), size)
        compare(f"{name}, list", items.copy, size)


if __name__ == "__main__":
    main()
