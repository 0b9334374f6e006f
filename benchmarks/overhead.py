"""Measures what the wrapper itself costs per batch on the host, and what a thread can hide."""

import copy
import time
import timeit
from collections import deque
from collections.abc import Callable, Iterable

import graphs
import torch
from timing import interleave, per_batch, report
from torch.utils.data import DataLoader
from torch_geometric.data import Batch, Data, HeteroData

from pyg_prefetch import PrefetchLoader
from pyg_prefetch._prefetch.tree import BatchTree


def microseconds(code: Callable[[], object], calls: int, items: int = 1) -> Callable[[], float]:
    """Returns a timer that calls `code` `calls` times, and gives the microseconds per item.

    Each call handles `items` items.
    """
    return lambda: 1e6 * timeit.timeit(code, number=calls) / calls / items


def many_small_tensors(types: int, each: int) -> HeteroData:
    """Returns a graph of `types` node types, with `each` tiny tensors in each."""
    data = HeteroData()
    for type_number in range(types):
        for attribute_number in range(each):
            data[f"type{type_number}"][f"attr{attribute_number}"] = torch.zeros(8)
    return data


def rebuild(batch: HeteroData) -> None:
    """Takes `batch` apart and builds it again, as a transfer does, but copies no tensor."""
    tree = BatchTree(batch)
    tree.build(tree.tensors)


def moved(batch: Data) -> Data:
    """Moves a copy of `batch` with PyG's own `.to`, to a device on which copies cost nothing."""
    return copy.copy(batch).to("meta")


def pause(_: object) -> None:
    """Stands for 20 ms of loading or training that does not hold the GIL."""
    time.sleep(0.02)


def exhaust(batches: Iterable[object]) -> None:
    """Reads all of `batches` as cheaply as Python can."""
    deque(batches, maxlen=0)


def report_costs() -> None:
    """Prints the microseconds that passing a batch on, and walking through it, take."""
    source = list(range(100_000))
    wrapped = PrefetchLoader(source, "cpu")
    contenders = {
        "bare loader": microseconds(lambda: exhaust(source), 1, len(source)),
        "passed through on the CPU": microseconds(lambda: exhaust(wrapped), 1, len(source)),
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
        lambda: exhaust(map(moved, batches)), 1, len(batches)
    )
    contenders["a collated batch to the meta device: ours"] = microseconds(
        lambda: exhaust(on_meta), 1, len(batches)
    )
    for name, value in interleave(contenders, 9).items():
        print(f"{name:<52}{value:8.2f} µs")


def report_overlap() -> None:
    """Prints how well `background=True` overlaps a slow loader with an equally slow step."""
    cpu = torch.device("cpu")
    slow_loader = DataLoader(range(50), collate_fn=pause)
    overlapped = PrefetchLoader(slow_loader, cpu, background=True)
    timers = {
        "bare": per_batch(slow_loader, cpu, pause),
        "background=True": per_batch(overlapped, cpu, pause),
    }
    times = interleave(timers, 3)
    report("a 20 ms load and a 20 ms step", times, times["bare"])


def main() -> None:
    report_costs()
    report_overlap()


if __name__ == "__main__":
    main()
