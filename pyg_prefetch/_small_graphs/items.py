"""Reads the items of a map-style data set, for the collate path and for `pack`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch.utils.data import ConcatDataset, Dataset, StackDataset
from torch_geometric.data import InMemoryDataset, OnDiskDataset

from .. import _internals as internals
from .._dataloaders import altered_copy


def with_own_items(dataset: Any) -> Any:
    """Returns `dataset`, or a copy that is read item by item if it would give the wrong graphs.

    `OnDiskDataset.__getitems__` ignores slicing and shuffling: asked for item 0 of `dataset[6:]`,
    it gives the file's first graph. Wrappers such as `Subset` pass the call on. Indexing is right.
    """
    can_be_indexed = getattr(type(dataset), "__getitem__", None) not in (None, Dataset.__getitem__)
    if not (can_be_indexed and getattr(dataset, "__getitems__", None)):
        return dataset
    if any(map(_is_slice_on_disk, _datasets_within(dataset))):
        return altered_copy(dataset, __getitems__=None)
    return dataset


def _is_slice_on_disk(dataset: Any) -> bool:
    return isinstance(dataset, OnDiskDataset) and not _is_whole(dataset.indices(), dataset.len())


def _is_whole(indices: object, length: int) -> bool:
    return isinstance(indices, range) and indices == range(length)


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
            # Without slices, a subclass keeps its graphs in its own way, perhaps in that cache.
            if isinstance(inner, InMemoryDataset) and getattr(inner, "slices", None) is not None:
                stack.enter_context(internals.without_caching_graphs(inner))
        yield


def _datasets_within(dataset: object) -> list[object]:
    """Returns a data set and all those that it wraps, such as the one under a `Subset`."""
    found, pending = {id(dataset): dataset}, [dataset]
    while pending:
        outer = pending.pop()
        candidates = list(getattr(outer, "__dict__", {}).values())
        if isinstance(outer, (ConcatDataset, StackDataset)):
            parts = outer.datasets
            candidates += parts.values() if isinstance(parts, dict) else parts
        for candidate in candidates:
            if isinstance(candidate, Dataset) and id(candidate) not in found:
                found[id(candidate)] = candidate
                pending.append(candidate)
    return list(found.values())
