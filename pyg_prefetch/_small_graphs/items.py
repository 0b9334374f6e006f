"""Reads the items of a data set, looks into them, and compares them."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from numbers import Number
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Dataset, StackDataset
from torch_geometric.data import Batch, Data, HeteroData, InMemoryDataset, OnDiskDataset

from .. import _internals as internals
from .._dataloaders import altered_copy
from .._keys import Slot
from .._prefetch.tree import BatchTree

AnyGraph: TypeAlias = Data | HeteroData


def read_items(dataset: Any, indices: Any) -> Any:
    """Reads the items at `indices` once each and in order, as torch's `DataLoader` does."""
    read_many = getattr(dataset, "__getitems__", None)
    if read_many:
        return read_many(indices)
    return [dataset[index] for index in indices]


def evenly_spread(length: int, count: int) -> list[int]:
    """Chooses up to `count` indices for a trial, from the first to the last."""
    return sorted({round(index) for index in np.linspace(0, length - 1, count).tolist()})


def with_own_items(dataset: Any) -> Any:
    """Returns `dataset`, or a copy that is read item by item if it would give the wrong graphs.

    `OnDiskDataset.__getitems__` ignores slicing and shuffling: asked for item 0 of `dataset[6:]`,
    it gives the file's first graph. Wrappers such as `Subset` pass the call on. Indexing is right.
    """
    can_be_indexed = getattr(type(dataset), "__getitem__", None) not in (None, Dataset.__getitem__)
    if not (can_be_indexed and getattr(dataset, "__getitems__", None)):
        return dataset
    for inner in _datasets_within(dataset):
        if isinstance(inner, OnDiskDataset):
            indices = inner.indices()
            if not (isinstance(indices, range) and indices == range(inner.len())):
                return altered_copy(dataset, __getitems__=None)
    return dataset


@contextmanager
def without_filling_caches(dataset: object) -> Iterator[None]:
    """Lets `pack` and trials read a data set without leaving an object per graph in PyG's cache."""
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


def is_single_graph(item: object) -> bool:
    return isinstance(item, (Data, HeteroData)) and not isinstance(item, Batch)


def overrides(graph_class: type, name: str) -> bool:
    """Whether a subclass of `Data` or `HeteroData` has a method or property `name` of its own."""
    return getattr(graph_class, name) not in (getattr(Data, name), getattr(HeteroData, name))


def attributes_of(graph: AnyGraph) -> dict[Slot, Any]:
    return {
        (key, name): value
        for key, store in internals.keyed_stores(graph).items()
        for name, value in internals.contents(store).items()
    }


def is_ordinary_tensor(value: object) -> bool:
    """Whether a value is a tensor that can be joined by copying its bytes."""
    return (
        type(value) is Tensor
        and value.is_cpu
        and value.layout is torch.strided
        and not (value.requires_grad or value.is_quantized or value.is_nested)
    )


def have_equal_contents(a: Any, b: Any) -> bool:
    """Whether two values hold the same tensors, arrays, numbers and strings, bit for bit.

    Other objects count as equal if they are of one class. We have no sure way to compare them, and
    a false alarm would make `pack` refuse a good data set.
    """
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if isinstance(a, Tensor):
        dense_parts = BatchTree(a).tensors, BatchTree(b).tensors  # a sparse tensor has several
        return a.shape == b.shape and all(map(_have_same_bits, *dense_parts))
    if isinstance(a, np.ndarray) and a.dtype != object:
        return bool(a.shape == b.shape and a.tobytes() == b.tobytes())
    if isinstance(a, Mapping):
        return a.keys() == b.keys() and all(have_equal_contents(a[key], b[key]) for key in a)
    if isinstance(a, (list, tuple)):
        return len(a) == len(b) and all(map(have_equal_contents, a, b))
    if isinstance(a, (Number, str, bytes)):
        return repr(a) == repr(b)  # so that NaN equals NaN
    return True


def _have_same_bits(a: Tensor, b: Tensor) -> bool:
    """Unlike `torch.testing.assert_close`, this takes every dtype, and makes no temporaries."""
    if a.dtype != b.dtype or a.shape != b.shape:
        return False
    return a.numel() == 0 or torch.equal(_bytes_of(a), _bytes_of(b))


def _bytes_of(tensor: Tensor) -> Tensor:
    elements = tensor.detach().resolve_conj().resolve_neg().contiguous()
    # A single element counts as contiguous whatever its stride, which `view` would refuse.
    return elements.as_strided((elements.numel(),), (1,)).view(torch.uint8)
