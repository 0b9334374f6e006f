"""Finds all the edges between sampled nodes."""

from collections.abc import Callable
from functools import cache

import numpy as np

from .jit import kernel
from .labels import claim, clear, label_in_order, slot_of

Array = np.ndarray


def _induce(
    colptr: Array,
    row: Array,
    sources: Array,
    targets: Array,
    labels: Array,
    keys: Array,
    pairs: Array,
    edges: Array,
) -> int:
    """Counts them, and writes as many as `edges` holds. `labels` and `keys` are left zeroed."""
    slots, count = sources.copy(), 0
    claim(keys, slots)
    label_in_order(slots, labels)
    for target in range(len(targets)):
        for edge in range(colptr[targets[target]], colptr[targets[target] + 1]):
            label = labels[slot_of(keys, row[edge]) if len(keys) else row[edge]]
            if label and count < len(edges):
                pairs[0, count], pairs[1, count], edges[count] = label - 1, target, edge
            count += label != 0
    clear(slots, labels, keys)
    return count


@cache
def inducer(row_dtype: str) -> Callable[..., int]:
    return kernel(
        f"int64(int64[::1], {row_dtype}[::1], int64[::1], int64[::1], int32[::1], int64[::1],"
        " int64[:, ::1], int64[::1])"
    )(_induce)
