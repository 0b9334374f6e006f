"""Times PyG's `DataLoader` over many graphs, bare and wrapped, with no step.

With `--esol`, the molecules are those of ESOL, which needs rdkit. Otherwise they are generated.
"""

import argparse
import pickle
from collections import Counter
from collections.abc import Callable
from typing import Any

import graphs
import torch
import torch_geometric.transforms as T
from timing import interleave, per_batch, report
from torch.utils.data import ConcatDataset
from torch_geometric.data import Data, Dataset
from torch_geometric.datasets import MoleculeNet
from torch_geometric.loader import DataLoader

from pyg_prefetch import PrefetchLoader, pack

CPU = torch.device("cpu")
BATCH_SIZE = 128


class OverAList(Dataset):
    """A user's own data set class, which passes each entry of a list through `read`."""

    def __init__(
        self, entries: list[Any], read: Callable[[Any], Any] | None = None, transform: Any = None
    ) -> None:
        super().__init__(transform=transform)
        self.entries, self.read = entries, read

    def len(self) -> int:
        return len(self.entries)

    def get(self, index: int) -> Any:
        entry = self.entries[index]
        return entry if self.read is None else self.read(entry)


class WithOwnInc(Data):
    """A graph that has to be asked for its increments."""

    def __inc__(self, *args: Any, **kwargs: Any) -> Any:
        return super().__inc__(*args, **kwargs)


def time_later_epochs(title: str, dataset: Any, batch_size: int, **more: Any) -> None:
    """Times the bare and the wrapped loader from the second epoch on, and the loaders `more`."""
    stock = DataLoader(dataset, batch_size, shuffle=True)
    loaders = {"stock": stock, "ours": PrefetchLoader(stock, CPU), **more}
    times = interleave({name: per_batch(loader, CPU) for name, loader in loaders.items()}, 9)
    report(f"{title}, later epochs", times, times["stock"])


def time_first_epoch(title: str, make_dataset: Callable[[], Any], batch_size: int) -> None:
    """Times the first epoch over a new data set, whose cache PyG has yet to fill."""

    def stock() -> float:
        return per_batch(DataLoader(make_dataset(), batch_size, shuffle=True), CPU)()

    def ours() -> float:
        loader = DataLoader(make_dataset(), batch_size, shuffle=True)
        return per_batch(PrefetchLoader(loader, CPU), CPU)()

    times = interleave({"stock": stock, "ours": ours}, 3)
    report(f"{title}, first epoch", times, times["stock"])


def wrapped(dataset: Any, pad: bool = False) -> PrefetchLoader:
    """Returns our loader over `dataset`, with shuffled batches of the usual size."""
    return PrefetchLoader(DataLoader(dataset, BATCH_SIZE, shuffle=True), CPU, pad=pad)


def time_in_memory(title: str, items: list[Data], batch_size: int) -> None:
    """Times graphs that are already in memory, as an `InMemoryDataset` and as a list."""
    holders = {"InMemoryDataset": lambda: graphs.Joined(items), "list": items.copy}
    for name, make_dataset in holders.items():
        time_first_epoch(f"{title}, {name}", make_dataset, batch_size)
        # The bare loader fills PyG's cache of graphs, which we then check in every epoch.
        unread = PrefetchLoader(DataLoader(make_dataset(), batch_size, shuffle=True), CPU)
        more = {"ours, with PyG's cache empty": unread} if name == "InMemoryDataset" else {}
        time_later_epochs(f"{title}, {name}", make_dataset(), batch_size, **more)


def time_shards(molecules: list[Data]) -> None:
    """Times a `ConcatDataset` of eight packed parts."""
    stock, unread = (
        ConcatDataset([pack(molecules[i::8], log=False) for i in range(8)]) for _ in range(2)
    )
    more = {"ours, with PyG's cache empty": wrapped(unread)}
    time_later_epochs("8 packed shards", stock, BATCH_SIZE, **more)


def time_other_datasets(molecules: list[Data]) -> None:
    """Times data sets that run code for each item, read as usual and packed."""
    placed = [graph.clone().update({"pos": torch.rand(graph.num_nodes, 3)}) for graph in molecules]
    pickles = [pickle.dumps(graph) for graph in molecules[: 8 * BATCH_SIZE]]
    datasets = {
        "the user's class over a list": OverAList(molecules),
        "with T.Distance": OverAList(placed, transform=T.Distance()),
        "unpickled item by item": OverAList(pickles, pickle.loads),
    }
    for title, dataset in datasets.items():
        time_later_epochs(title, dataset, BATCH_SIZE, packed=wrapped(pack(dataset, log=False)))
    pairs = list(zip(molecules, reversed(molecules), strict=True))
    time_later_epochs("pairs of graphs", OverAList(pairs), BATCH_SIZE)
    with_dicts = [graph.clone().update({"more": {"y": graph.y}}) for graph in molecules]
    time_later_epochs("left to PyG, for a dict attribute", OverAList(with_dicts), BATCH_SIZE)


def measure_padding(molecules: list[Data]) -> None:
    """Times `pad=True`, and prints how many shapes and how much padding full batches have."""
    dataset = pack(molecules, log=False)
    more = {"padded, with PyG's cache full": wrapped(dataset, pad=True)}
    for name, pad in (("plain", False), ("padded", True)):
        more[f"{name}, with PyG's cache empty"] = wrapped(pack(molecules, log=False), pad)
    time_later_epochs("padding", dataset, BATCH_SIZE, **more)
    loader = wrapped(dataset, pad=True)
    shapes: Counter[tuple[int, int]] = Counter()
    real = entries = 0
    while shapes.total() < 3000:
        for batch in loader:
            shapes[batch.num_nodes, batch.num_edges] += 1
            if batch.pad_graph_mask.sum() == BATCH_SIZE:
                real += int(batch.pad_node_mask.sum() + batch.pad_edge_mask.sum())
                entries += batch.num_nodes + batch.num_edges
    commonest = max(shapes.values()) / shapes.total()
    print(f"  {commonest:.1%} of {shapes.total()} batches have one of {len(shapes)} shape(s)")
    print(f"  {1 - real / entries:.1%} of the nodes and edges in full batches are padding")


def main() -> None:
    cases = ["memory", "others", "padding", "inc", "large"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--esol", metavar="ROOT", help="the root folder for PyG's MoleculeNet")
    parser.add_argument("--cases", nargs="+", choices=cases, default=cases)
    args = parser.parse_args()
    torch.manual_seed(0)
    if args.esol:  # cloned, as pickling a view would write the whole data set
        molecules = [graph.clone() for graph in MoleculeNet(args.esol, "ESOL")]
    else:
        molecules = graphs.molecules(4200)

    if "memory" in args.cases:
        time_in_memory("128 molecules", molecules, BATCH_SIZE)
        time_shards(molecules)
    if "others" in args.cases:
        time_other_datasets(molecules)
    if "padding" in args.cases:
        measure_padding(molecules)
    if "inc" in args.cases:
        asking = [WithOwnInc(**graph.to_dict()) for graph in molecules]
        time_in_memory("with their own __inc__", asking, BATCH_SIZE)
    if "large" in args.cases:
        time_in_memory("4 large graphs", graphs.molecules(64, 50_000), 4)


if __name__ == "__main__":
    main()
