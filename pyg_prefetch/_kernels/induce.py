"""Finds all the graph's edges between sampled nodes, for induced subgraphs."""

from collections.abc import Callable
from functools import cache

import numpy as np

from .jit import kernel
from .labels import claim_slots, clear_labels, label_in_order
from .lookup import find_slot

Array = np.ndarray


def _find_induced_edges(
    colptr: Array,
    row: Array,
    sources: Array,
    targets: Array,
    labels: Array,
    hash_table: Array,
    edge_index: Array,
    edges: Array,
) -> int:
    """Returns the number of edges of one type that lead from any of `sources` to any of `targets`.

    It writes as many as fit: their positions to `edges`, and their batch-local ends to
    `edge_index`. `labels` and `hash_table` are working space (see `labels.py`), left zeroed.
    """
    slots, count = sources.copy(), 0
    claim_slots(hash_table, slots)
    label_in_order(slots, labels)
    for target in range(len(targets)):
        for edge in range(colptr[targets[target]], colptr[targets[target] + 1]):
            slot = find_slot(hash_table, row[edge]) if len(hash_table) else row[edge]
            label_plus_one = labels[slot]
            if label_plus_one and count < len(edges):
                edge_index[0, count] = label_plus_one - 1
                edge_index[1, count] = target
                edges[count] = edge
            count += label_plus_one != 0
    clear_labels(slots, labels, hash_table)
    return count


@cache
def inducer(row_dtype: str) -> Callable[..., int]:
    """Returns `_find_induced_edges`, compiled for a graph whose `row` is "int32" or "int64"."""
    signature = (
        f"int64(int64[::1], {row_dtype}[::1], int64[::1], int64[::1], int32[::1], int64[::1],"
        " int64[:, ::1], int64[::1])"
    )
    return kernel(signature, f"induced subgraphs with {row_dtype} ids")(_find_induced_edges)
