"""Measures the peak memory of `pack`, and the set-up of a loader over a few of the packed graphs.

Run it once for each count, as a process has only one peak. It needs Linux.
"""

import argparse
import re
import time
from collections.abc import Iterable
from pathlib import Path

import graphs
import torch
from torch_geometric.data import Data, Dataset
from torch_geometric.loader import DataLoader

from pyg_prefetch import PrefetchLoader, pack


class MadeOnDemand(Dataset):
    """A data set that makes new tensors for each item, as one that reads files does."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.count, self.originals = count, graphs.molecules(1000)

    def len(self) -> int:
        return self.count

    def get(self, index: int) -> Data:
        return self.originals[index % len(self.originals)].clone()


def memory_status(name: str) -> int:
    """Returns this process's resident bytes: now for "VmRSS", and at their peak for "VmHWM"."""
    status = Path("/proc/self/status").read_text()
    return 1024 * int(re.findall(rf"{name}:\s+(\d+) kB", status)[0])


def milliseconds_for_an_epoch(loader: Iterable[object]) -> float:
    """Returns the time from `iter` to the end."""
    start = time.perf_counter()
    list(loader)
    return 1e3 * (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int, help="how many graphs to pack")
    parser.add_argument("--workers", type=int, default=0)
    args = parser.parse_args()

    dataset = MadeOnDemand(args.count)
    list(PrefetchLoader(DataLoader(pack(dataset[:100], log=False), 32), "cpu"))  # to warm up
    before, start = memory_status("VmRSS"), time.perf_counter()
    packed = pack(dataset, num_workers=args.workers, log=False)
    seconds, peak = time.perf_counter() - start, memory_status("VmHWM") - before
    tensors = [*packed._data.to_dict().values(), *packed.slices.values()]
    result = sum(tensor.nbytes for tensor in tensors)
    print(f"{args.count} graphs in {seconds:.0f} s: a result of {result / 1e6:.0f} MB")
    print(f"  peak {peak / 1e6:.0f} MB, which is {peak / result:.2f} times the result")
    print(f"  afterwards {(memory_status('VmRSS') - before) / 1e6:.0f} MB")

    few = torch.randint(args.count, (64,))
    ours = milliseconds_for_an_epoch(PrefetchLoader(DataLoader(packed[few], 32), "cpu"))
    stock = milliseconds_for_an_epoch(DataLoader(packed[few], 32))
    print(f"  a first epoch over 64 of them: stock {stock:.1f} ms, ours {ours:.1f} ms")


if __name__ == "__main__":
    main()
