"""Looks pairs of nodes up among a graph's edges, which are sorted by target."""

from collections.abc import Callable
from functools import cache

import numpy as np

from .intrinsics import prefetch
from .jit import kernel
from .lookup import upper_bound

Array = np.ndarray


def _find_edges(
    colptr: Array,
    row: Array,
    hubs: Array,
    hub_starts: Array,
    by_source: Array,
    sources: Array,
    targets: Array,
    positions: Array,
) -> None:
    """Writes to `positions` where each pair's first edge is in `row`, or -1 if it has none.

    A target's edges are scanned, unless it is among the ascending `hubs`. Those of hub i are listed
    in the order of their sources, as offsets from its first, from `by_source[hub_starts[i]]` on.
    """
    colptr_address, row_address = np.int64(colptr.ctypes.data), np.int64(row.ctypes.data)
    last = len(targets) - 1
    for i in range(len(targets)):
        prefetch(colptr_address + 8 * targets[min(i + 16, last)])
        prefetch(row_address + row.itemsize * colptr[targets[min(i + 8, last)]])
        first, source = colptr[targets[i]], sources[i]
        column = row[first : colptr[targets[i] + 1]]
        positions[i] = -1

        hub = upper_bound(hubs, 0, len(hubs), targets[i]) - 1
        if hub >= 0 and hubs[hub] == targets[i]:
            offsets = by_source[hub_starts[hub] : hub_starts[hub + 1]]
            low, high = 0, len(offsets) - 1
            while low < high:
                middle = (low + high) >> 1
                if column[offsets[middle]] < source:
                    low = middle + 1
                else:
                    high = middle
            if column[offsets[low]] == source:
                positions[i] = first + offsets[low]
            continue

        is_edge = False
        for offset in range(len(column)):  # with no early exit, so that it is vectorised
            is_edge |= column[offset] == source
        if is_edge:
            offset = 0
            while column[offset] != source:
                offset += 1
            positions[i] = first + offset


@cache
def edge_finder(row_dtype: str) -> Callable[..., None]:
    signature = (
        f"void(int64[::1], {row_dtype}[::1], int64[::1], int64[::1], uint32[::1], int64[::1],"
        " int64[::1], int64[::1])"
    )
    return kernel(signature, f"looking pairs up among edges with {row_dtype} ids")(_find_edges)
