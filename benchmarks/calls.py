"""Counts the Python and C calls per batch, on all threads. It runs on the tests' simulated GPU.

A step on small batches is bound by the host, so these calls add to it wherever they run.
"""

import argparse
import copy
import os
import sys
import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

os.environ["TRITON_INTERPRET"] = "1"  # before torch imports Triton
sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

import simacc
import torch
from torch_geometric import loader as pyg
from torch_geometric.data import Data

from pyg_prefetch import NeighborLoader, PrefetchLoader


def calls(loader: Iterable[Any]) -> Counter[str]:
    """Returns the mean number of calls per batch, by function name, in a second epoch."""
    list(loader)
    names: Counter[str] = Counter()

    def note(frame: Any, event: str, arg: Any) -> None:
        if event == "call":
            names[frame.f_code.co_name] += 1
        elif event == "c_call":
            names[arg.__name__] += 1

    threading.setprofile(note)
    sys.setprofile(note)
    batches = sum(1 for _ in loader)
    sys.setprofile(None)
    threading.setprofile(None)
    # The simulator calls these two to pause the count while it interprets a Triton kernel.
    del names["getprofile"], names["setprofile"]
    return Counter({name: count / batches for name, count in names.items()})


class Copies(list[Any]):
    """A list of batches that yields shallow copies, since PyG moves a batch in place."""

    def __iter__(self) -> Iterator[Any]:
        return map(copy.copy, super().__iter__())


class Moved(Copies):
    """The baseline: a loop that calls `.to` on each batch."""

    def __iter__(self) -> Iterator[Any]:
        return (batch.to("cuda", non_blocking=True) for batch in super().__iter__())


def molecule() -> Data:
    """Returns a graph of a small molecule's size."""
    edges = {"edge_index": torch.randint(25, (2, 50)), "edge_attr": torch.ones(50, 3)}
    return Data(x=torch.ones(25, 9), **edges, y=torch.ones(1))


def cases() -> dict[str, Iterable[Any]]:
    """Returns the loaders whose calls are counted, by their labels."""
    molecules = [molecule() for _ in range(128)]
    collated = list(pyg.DataLoader(molecules, 128)) * 100
    edges = torch.randint(20_000, (2, 200_000))
    graph = Data(x=torch.ones(20_000, 128), y=torch.ones(20_000), edge_index=edges)
    # Triton's interpreter is slow, and the engine makes the same calls for few seeds as for many.
    few_seeds = NeighborLoader(
        graph.clone().to("cuda", "x", "y"), [10, 10], torch.arange(200), batch_size=4
    )
    return {
        "a collated batch, .to()": Moved(collated),
        "a collated batch, PyG's prefetcher": pyg.PrefetchLoader(Copies(collated), "cuda"),
        "a collated batch, ours": PrefetchLoader(Copies(collated), "cuda"),
        "host engine": PrefetchLoader(NeighborLoader(graph, [10, 10], batch_size=200), "cuda"),
        "device engine": PrefetchLoader(few_seeds, "cuda", engine="device"),
        "device engine, padded": PrefetchLoader(few_seeds, "cuda", engine="device", pad=True),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--names", type=int, default=0, help="also list so many of the commonest")
    shown = parser.parse_args().names
    simacc.install("cuda")
    from simacc import interpreter

    interpreter.install()  # it pauses the count inside a launch
    for name, loader in cases().items():
        counts = calls(loader)
        common = ", ".join(f"{function} {n:.0f}" for function, n in counts.most_common(shown))
        print(f"{name}: {counts.total():.0f}", common)


if __name__ == "__main__":
    main()
