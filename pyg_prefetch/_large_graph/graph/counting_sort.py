"""Sorts a large `edge_index` by target, in PyG's order, once for all the loaders that use it.

Edges are recognised by their content, and not by their tensor. So the graphs of a split share one
result even if each has its own copy, and no edit goes unseen, not even one through NumPy.
"""

import weakref
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch_geometric.utils import index_sort

from .interning import interned
from .times import ordinals
from .topology import row_dtype

# torch sorts fewer edges than this unstably, in an order that only its own code can give.
FEWEST_EDGES = 32_768


class SortedEdges(NamedTuple):
    """One type's edges, sorted by target, in the dtypes that a `Topology` keeps."""

    colptr: Tensor
    row: Tensor
    order: Tensor  # the id of the edge at each position


class Unsorted(NamedTuple):
    """One type's edges, whose ids have been checked, and all else that their order depends on."""

    edge_index: Tensor
    num_sources: int
    num_targets: int
    source_times: Tensor | None
    edge_times: Tensor | None


# Weak references to the arrays of each result, by a stamp of what was sorted.
_results: dict[object, list[weakref.ref[Tensor]]] = {}


def can_sort(edge_index: Tensor) -> bool:
    """Whether `sort_once` gives PyG's order for these edges. If not, PyG has to sort them."""
    is_plain = type(edge_index) is Tensor and edge_index.dtype in (torch.int32, torch.int64)
    is_large = edge_index.shape[1] >= FEWEST_EDGES
    return is_plain and edge_index.is_cpu and is_large and _pyg_sorts_stably()


@cache
def _pyg_sorts_stably() -> bool:
    """Whether PyG keeps the order of ties in a large array. That depends on how torch was built."""
    targets = torch.arange(FEWEST_EDGES, device="cpu") % 101
    _, order = index_sort(targets)
    return torch.equal(order, targets.argsort(stable=True))


def sort_once(edges: Unsorted, share_memory: bool) -> SortedEdges:
    """The edges sorted by target, then time, then id. A result that is still in use is reused.

    Times are sorted as *ordinals*: int64 values that compare as the times do.
    """
    times = edges.edge_times if edges.source_times is None else edges.source_times
    time_ordinals = None if times is None else ordinals(times, times.is_floating_point()).numpy()
    stamp = _stamp(edges, time_ordinals)
    result = _recall(stamp)
    if result is None:
        result = _sort(edges, time_ordinals, share_memory)
    if share_memory:
        result = SortedEdges(_in_shared(result.colptr), result.row, _in_shared(result.order))
    result = SortedEdges(*map(interned, result))
    _remember(stamp, result)
    return result


def _stamp(edges: Unsorted, time_ordinals: np.ndarray | None) -> object:
    """A stamp of everything that the result depends on."""
    from ..._kernels.sort import fingerprint_kernel

    arrays = list(np.from_dlpack(edges.edge_index))
    if time_ordinals is not None:
        arrays.append(time_ordinals)
    hashes = [(len(array), fingerprint_kernel(array.dtype.name)(array)) for array in arrays]
    return *hashes, row_dtype(edges.num_sources), edges.num_targets, edges.source_times is None


def _recall(stamp: object) -> SortedEdges | None:
    """The result that was remembered under `stamp`, if all its arrays are still alive."""
    references = _results.get(stamp, [])
    alive = [array for reference in references if (array := reference()) is not None]
    return SortedEdges(*alive) if alive and len(alive) == len(references) else None


def _remember(stamp: object, result: SortedEdges) -> None:
    """Keeps `result` under `stamp`, weakly, so that it is freed with its last loader."""
    # Dead entries go here, and not in a callback of their references, which could lose a Ctrl-C.
    for old_stamp in list(_results):
        if _recall(old_stamp) is None:
            _results.pop(old_stamp, None)
    _results[stamp] = [weakref.ref(array) for array in result]


def _sort(edges: Unsorted, time_ordinals: np.ndarray | None, share_memory: bool) -> SortedEdges:
    """Sorts the edges by target and, if there are times, each target's edges by time."""
    from ..._kernels.sort import target_sorting_kernel, time_sorting_kernel

    sources, targets = np.from_dlpack(edges.edge_index)
    # `row` is read the most, so it gets NumPy's huge pages in any case. A forked worker reads it
    # in place, and pickling it for a spawned one moves it to shared memory.
    row = np.empty(len(sources), row_dtype(edges.num_sources))
    colptr = _allocate(edges.num_targets + 1, share_memory)
    order = _allocate(len(sources), share_memory)

    outputs = colptr.numpy(), row, order.numpy()
    target_sorting_kernel(sources.dtype.name, row.dtype.name)(sources, targets, *outputs)
    if time_ordinals is not None:
        are_of_sources = edges.source_times is not None
        time_sorting_kernel(row.dtype.name)(time_ordinals, are_of_sources, *outputs)
    return SortedEdges(colptr, torch.from_numpy(row), order)


def _allocate(length: int, share_memory: bool) -> Tensor:
    """An uninitialised int64 array, in shared memory if workers are to read it."""
    array = torch.from_numpy(np.empty(length, np.int64))
    return array.share_memory_() if share_memory else array


def _in_shared(array: Tensor) -> Tensor:
    """`array`, or a copy in shared memory. It is not moved, as another loader may be reading it."""
    return array if array.is_shared() else _allocate(len(array), share_memory=True).copy_(array)
