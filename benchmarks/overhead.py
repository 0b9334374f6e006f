"""What the core costs per batch on the host."""

import copy
import time
import timeit
from collections import deque
from collections.abc import Callable

import graphs
import torch
from timing import interleave, per_batch, report
from torch.utils.data import DataLoader
from torch_geometric.data import Batch, Data, HeteroData

from pyg_prefetch import PrefetchLoader
from pyg_prefetch._transfer.tree import Tree


def microseconds(code: Callable[[], object], calls: int, items: int = 1) -> Callable[[], float]:
    return lambda: 1e6 * timeit.timeit(code, number=calls) / calls / items


def many_small_tensors(types: int, each: int) -> HeteroData:
    data = HeteroData()
    for kind in range(types):
        for name in range(each):
            data[f"type{kind}"][f"attr{name}"] = torch.zeros(8)
    return data


def rebuild(batch: HeteroData) -> None:
    tree = Tree(batch)
    tree.build(tree.tensors)


def moved(batch: Data) -> Data:
    """The ordinary path's walk, with a device whose copies cost nothing."""
    return copy.copy(batch).to("meta")


def pause(_: object) -> None:
    time.sleep(0.02)


def main() -> None:
    source = list(range(100_000))
    wrapped = PrefetchLoader(source, "cpu")
    contenders = {
        "bare loader": microseconds(lambda: deque(source, 0), 1, len(source)),
        "passed through on the CPU": microseconds(lambda: deque(wrapped, 0), 1, len(source)),
    }
    for types, each in ((20, 10), (50, 4), (100, 2)):
        batch = many_small_tensors(types, each)
        label = f"{types} stores of {each} tensors"
        contenders[f"{label}: take apart and rebuild"] = microseconds(
            lambda batch=batch: rebuild(batch), 100
        )
        contenders[f"{label}: two passes of apply"] = microseconds(
            lambda batch=batch: batch.apply(lambda x: x).apply(lambda x: x), 100
        )
    batches = [Batch.from_data_list(graphs.molecules(128))] * 200
    on_meta = PrefetchLoader(batches, "meta")
    contenders["a collated batch to the meta device: .to()"] = microseconds(
        lambda: deque(map(moved, batches), 0), 1, 200
    )
    contenders["a collated batch to the meta device: ours"] = microseconds(
        lambda: deque(on_meta, 0), 1, 200
    )
    for name, value in interleave(contenders, 9).items():
        print(f"{name:<52}{value:8.2f} µs")

    cpu, loads = torch.device("cpu"), DataLoader(range(50), collate_fn=pause)
    overlapped = PrefetchLoader(loads, cpu, background=True)
    timers = {"bare": loads, "background=True": overlapped}
    times = interleave({name: per_batch(one, cpu, pause) for name, one in timers.items()}, 3)
    report("a 20 ms load and a 20 ms step", times, times["bare"])


if __name__ == "__main__":
    main()
