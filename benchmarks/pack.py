"""Measures the peak memory of `pack`, and the set-up of a loader over a few of the packed graphs.

Run it once for each count, as a process has only one peak. It needs Linux.
With `--path`, it reports the peak of anonymous memory, since the file's pages can be evicted.
"""

import argparse
import threading
import time
from functools import partial
from pathlib import Path

import graphs
import torch
from scale import megabytes
from timing import milliseconds
from torch_geometric.data import Data, Dataset
from torch_geometric.loader import DataLoader

from pyg_prefetch import PrefetchLoader, pack


class MadeOnDemand(Dataset):
    """A data set that makes new tensors for each item, as one that reads files does."""

    def __init__(self, count: int, nodes: int | None) -> None:
        super().__init__()
        self.count, self.originals = (
            count,
            [large_graph(nodes)] if nodes else graphs.molecules(1000),
        )

    def len(self) -> int:
        return self.count

    def get(self, index: int) -> Data:
        return self.originals[index % len(self.originals)].clone()


def large_graph(nodes: int) -> Data:
    """About 400 bytes a node."""
    return Data(x=torch.rand(nodes, 60), edge_index=torch.randint(nodes, (2, 10 * nodes)), y=1)


class AnonymousPeak(threading.Thread):
    """Samples this process's anonymous memory every 5 ms, as Linux keeps no peak of it."""

    megabytes = 0.0

    def run(self) -> None:
        while True:
            self.megabytes = max(self.megabytes, megabytes("RssAnon"))
            time.sleep(0.005)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int, help="how many graphs to pack")
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--nodes", type=int, help="in each graph, in place of molecules")
    parser.add_argument("--path", type=Path, help="a file to pack to, which is then deleted")
    args = parser.parse_args()

    dataset = MadeOnDemand(args.count, args.nodes)
    list(PrefetchLoader(DataLoader(pack(dataset[:2], log=False), 32), "cpu"))  # to warm up
    field, anonymous = "RssAnon" if args.path else "VmRSS", AnonymousPeak(daemon=True)
    if args.path:
        anonymous.start()
    before, start = megabytes(field), time.perf_counter()
    packed = pack(dataset, path=args.path, num_workers=args.workers, log=False)
    seconds = time.perf_counter() - start
    peak = (anonymous.megabytes if args.path else megabytes("VmHWM")) - before
    if args.path:
        args.path.unlink()
    tensors = [*packed._data.to_dict().values(), *packed.slices.values()]
    result = sum(tensor.nbytes for tensor in tensors) / 1e6
    print(f"{args.count} graphs in {seconds:.0f} s: a result of {result:.0f} MB")
    print(f"  peak {peak:.0f} MB on top of {before:.0f} MB: {peak / result:.2f} times the result")
    print(f"  afterwards {megabytes(field) - before:.0f} MB")

    few = torch.randint(args.count, (64,))
    ours = milliseconds(partial(list, PrefetchLoader(DataLoader(packed[few], 32), "cpu")))
    stock = milliseconds(partial(list, DataLoader(packed[few], 32)))
    print(f"  a first epoch over 64 of them: stock {stock:.1f} ms, ours {ours:.1f} ms")


if __name__ == "__main__":
    main()
