"""Prepares a graph for sampling: sorts its edges by target and time, and sums their weights.

Each public function returns a kernel, compiled for the dtypes that it is given by name. The kernels
read the user's `edge_index` where it lies, so they take arrays that are strided or read-only.
"""

from collections.abc import Callable
from functools import cache

import numpy as np

from .jit import PREFETCH_DISTANCE, Array, kernel, prefetch, subroutine
from .rng import RNG_INCREMENT, mix

_INSERTION_LIMIT = 64  # up to so many edges of one target, an insertion sort beats a merge sort


def _any_vector(dtype: str) -> str:
    """numba's name for a 1-D array that may be strided or read-only."""
    return f"Array({dtype}, 1, 'A', readonly=True)"


def _hash(values: Array) -> np.uint64:
    """Returns a 64-bit hash of an array, several times faster than hashlib would.

    `mix` is one-to-one, so changing a single value always changes the hash.
    """
    total = np.uint64(0)
    for position in range(len(values)):
        total += mix(np.uint64(values[position]) + np.uint64(position) * RNG_INCREMENT)
    return total


@cache
def hashing_kernel(dtype: str) -> Callable[[Array], np.uint64]:
    return kernel(f"uint64({_any_vector(dtype)})", "recognising a graph")(_hash)


def _sort_by_target(
    sources: Array, targets: Array, colptr: Array, row: Array, order: Array
) -> None:
    """Fills `colptr`, and gives `row` the source and `order` the id of the edge at each position.

    It is a stable counting sort, which needs no other memory. All targets must be in range.
    """
    # A node's cursor is the position of its next edge. It starts where the node's edges start, and
    # ends where they end, which is what `colptr` has to hold in that place.
    colptr[:] = 0
    cursors, last = colptr[1:], len(targets) - 1
    cursors_address = np.int64(cursors.ctypes.data)
    for edge in range(len(targets)):
        prefetch(cursors_address + 8 * targets[min(edge + 2 * PREFETCH_DISTANCE, last)])
        cursors[targets[edge]] += 1
    start = 0
    for node in range(len(cursors)):
        degree = cursors[node]
        cursors[node] = start
        start += degree

    row_address, order_address = np.int64(row.ctypes.data), np.int64(order.ctypes.data)
    for edge in range(len(targets)):
        prefetch(cursors_address + 8 * targets[min(edge + 2 * PREFETCH_DISTANCE, last)])
        coming = cursors[targets[min(edge + PREFETCH_DISTANCE, last)]]
        prefetch(row_address + row.itemsize * coming)
        prefetch(order_address + 8 * coming)

        target = targets[edge]
        position = cursors[target]
        cursors[target] = position + 1
        row[position] = sources[edge]
        order[position] = edge


@cache
def target_sorting_kernel(id_dtype: str, row_dtype: str) -> Callable[..., None]:
    ids = _any_vector(id_dtype)
    signature = f"void({ids}, {ids}, int64[::1], {row_dtype}[::1], int64[::1])"
    return kernel(signature, "sorting edges")(_sort_by_target)


@subroutine
def _insertion_sort(times: Array, row: Array, order: Array) -> None:
    """Sorts all three arrays by `times`, stably."""
    for unsorted in range(1, len(times)):
        time, source, edge = times[unsorted], row[unsorted], order[unsorted]
        gap = unsorted
        while gap > 0 and times[gap - 1] > time:
            times[gap], row[gap], order[gap] = times[gap - 1], row[gap - 1], order[gap - 1]
            gap -= 1
        times[gap], row[gap], order[gap] = time, source, edge


@subroutine
def _permute(values: Array, positions: Array, buffer: Array) -> None:
    """Sets `values` to `values[positions]`, by way of `buffer`."""
    for i in range(len(values)):
        buffer[i] = values[positions[i]]
    for i in range(len(values)):
        values[i] = buffer[i]


def _sort_by_time(
    times: Array, are_of_sources: bool, colptr: Array, row: Array, order: Array
) -> None:
    """Sorts the edges of each target by time, stably. `times` are by edge id, or by source.

    Temporal sampling needs that order, to find the edges that a seed may see by binary search.
    """
    largest_degree = 0
    for node in range(len(colptr) - 1):
        largest_degree = max(largest_degree, colptr[node + 1] - colptr[node])
    buffer = np.empty(largest_degree, np.int64)

    times_address, last = np.int64(times.ctypes.data), len(row) - 1
    for node in range(len(colptr) - 1):
        start, end = colptr[node], colptr[node + 1]
        own_times = buffer[: end - start]
        for position in range(start, end):
            coming = min(position + PREFETCH_DISTANCE, last)
            prefetch(times_address + 8 * (row[coming] if are_of_sources else order[coming]))
            index = row[position] if are_of_sources else order[position]
            own_times[position - start] = times[index]
        if end - start <= _INSERTION_LIMIT:
            _insertion_sort(own_times, row[start:end], order[start:end])
        else:
            positions = np.argsort(own_times, kind="mergesort")
            _permute(row[start:end], positions, buffer)
            _permute(order[start:end], positions, buffer)


@cache
def time_sorting_kernel(row_dtype: str) -> Callable[..., None]:
    signature = f"void(int64[::1], boolean, int64[::1], {row_dtype}[::1], int64[::1])"
    return kernel(signature, "sorting edges by time")(_sort_by_time)


def _accumulate(colptr: Array, weights: Array) -> None:
    """Fills `weights[1]` with the running sum of `weights[0]` among each target's edges."""
    for node in range(len(colptr) - 1):
        total = 0.0  # afresh for each node: a sum over the whole graph would round small ones away
        for edge in range(colptr[node], colptr[node + 1]):
            total += weights[0, edge]
            weights[1, edge] = total


@cache
def running_sum_kernel() -> Callable[[Array, Array], None]:
    return kernel("void(int64[::1], float64[:, ::1])", "preparing edge weights")(_accumulate)
