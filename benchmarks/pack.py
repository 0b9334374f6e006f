"""Measures the peak memory of `pack`, and the set-up of a loader over a few of the packed graphs.

Run it once for each count, as a process has only one peak. It needs Linux.
"""

import argparse
import time
from functools import partial

import graphs
import torch
from scale import megabytes
from timing import milliseconds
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int, help="how many graphs to pack")
    parser.add_argument("--workers", type=int, default=0)
    args = parser.parse_args()

    dataset = MadeOnDemand(args.count)
    list(PrefetchLoader(DataLoader(pack(dataset[:100], log=False), 32), "cpu"))  # to warm up
    before, start = megabytes("VmRSS"), time.perf_counter()
    packed = pack(dataset, num_workers=args.workers, log=False)
    seconds, peak = time.perf_counter() - start, megabytes("VmHWM") - before
    tensors = [*packed._data.to_dict().values(), *packed.slices.values()]
    result = sum(tensor.nbytes for tensor in tensors) / 1e6
    print(f"{args.count} graphs in {seconds:.0f} s: a result of {result:.0f} MB")
    print(f"  peak {peak:.0f} MB, which is {peak / result:.2f} times the result")
    print(f"  afterwards {megabytes('VmRSS') - before:.0f} MB")

    few = torch.randint(args.count, (64,))
    ours = milliseconds(partial(list, PrefetchLoader(DataLoader(packed[few], 32), "cpu")))
    stock = milliseconds(partial(list, DataLoader(packed[few], 32)))
    print(f"  a first epoch over 64 of them: stock {stock:.1f} ms, ours {ours:.1f} ms")


if __name__ == "__main__":
    main()
