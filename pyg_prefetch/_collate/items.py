"""Reads the items of a map-style data set, for the collate path and for `pack`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch.utils.data import ConcatDataset, Dataset
from torch_geometric.data import InMemoryDataset

from .._compat import internals


def read_items(dataset: Any, indices: Any) -> Any:
    """Reads the items at `indices` once each and in order, as torch's `DataLoader` does."""
    read_many = getattr(dataset, "__getitems__", None)
    if read_many:
        return read_many(indices)
    return [dataset[index] for index in indices]


@contextmanager
def without_filling_caches(dataset: object) -> Iterator[None]:
    """Lets the block read a data set without leaving an object per graph in PyG's caches.

    An `InMemoryDataset` keeps each graph that is read from it, also through a wrapper. The reads
    of `pack` and of trial batches should not cost the user that memory.
    """
    with ExitStack() as stack:
        for inner in _datasets_within(dataset):
            if isinstance(inner, InMemoryDataset):
                stack.enter_context(internals.without_caching_graphs(inner))
        yield


def _datasets_within(dataset: object) -> list[object]:
    """Returns a data set and all those that it wraps, such as the one under a `Subset`."""
    found, pending = {id(dataset): dataset}, [dataset]
    while pending:
        outer = pending.pop()
        candidates = list(getattr(outer, "__dict__", {}).values())
        if isinstance(outer, ConcatDataset):
            candidates += outer.datasets
        for candidate in candidates:
            if isinstance(candidate, Dataset) and id(candidate) not in found:
                found[id(candidate)] = candidate
                pending.append(candidate)
    return list(found.values())
