"""Finds the graph's edges between sampled nodes, for induced subgraphs, HGT and GraphSAINT.

`labels` holds each source's label plus one, or 0, at its *bucket*: the node's id, or its place in
`hash_table` if that is not empty.
"""

from collections.abc import Callable
from functools import cache

import numpy as np

from .jit import Array, kernel, prefetch, subroutine
from .labels import claim_buckets, clear_labels, find_bucket, label_in_order
from .rng import pick_few, skip_draws

# The rows of a table of edges, which has a column for each edge.
SOURCE, TARGET, POSITION = 0, 1, 2  # its ends' labels, and where it is in the sorted graph

_TARGETS_AHEAD = 4  # for how many targets the edges are loaded ahead


@subroutine
def with_room(edges: Array, count: int, needed: int) -> Array:
    """Returns a larger table of edges, with over `needed` columns and the first `count` as here."""
    larger = np.empty((3, 2 * needed + 1), np.int64)
    for line in range(3):
        for i in range(count):
            larger[line, i] = edges[line, i]
    return larger


@subroutine
def _label_plus_one(node: int, labels: Array, hash_table: Array) -> int:
    """The label of `node` plus one, or 0 if it is not in the batch."""
    bucket = find_bucket(hash_table, node) if len(hash_table) else node
    return int(labels[np.uint64(bucket)])


def _find_induced_edges(
    colptr: Array,
    row: Array,
    sources: Array,
    targets: Array,
    labels: Array,
    hash_table: Array,
    most_edges: int,
    rng_state: np.uint64,
) -> Array:
    """Returns a table of the edges of one type that lead from any of `sources` to any of `targets`.

    Unless `most_edges` is 0, it looks at only so many of each target's edges, picked at random.
    `labels` and `hash_table` are working space (see `labels.py`), left zeroed.
    """
    buckets = sources.copy()
    claim_buckets(hash_table, buckets)
    label_in_order(buckets, labels)
    edges, count = np.empty((3, 4 * len(targets) + 1), np.int64), 0
    picks = np.empty(most_edges, np.int64)
    colptr_address, row_address = np.int64(colptr.ctypes.data), np.int64(row.ctypes.data)
    last_target = len(targets) - 1
    for target in range(len(targets)):
        prefetch(colptr_address + 8 * targets[min(target + 2 * _TARGETS_AHEAD, last_target)])
        coming = targets[min(target + _TARGETS_AHEAD, last_target)]
        prefetch(row_address + row.itemsize * colptr[coming])
        first = colptr[targets[target]]
        degree = colptr[targets[target] + 1] - first
        is_thinned = 0 < most_edges < degree
        if is_thinned:
            pick_few(first, degree, False, rng_state, picks)
            rng_state, degree = skip_draws(rng_state, most_edges), most_edges
        if count + degree >= edges.shape[1]:
            edges = with_room(edges, count, count + degree)

        # Every edge is written, and the next one overwrites it unless its source is in the batch.
        # That needs no branch, which the CPU could not predict.
        start = count
        for i in range(degree):
            position = picks[i] if is_thinned else first + i
            label_plus_one = _label_plus_one(row[np.uint64(position)], labels, hash_table)
            edges[SOURCE, np.uint64(count)] = label_plus_one - 1
            edges[POSITION, np.uint64(count)] = position
            count += label_plus_one != 0
        for i in range(start, count):
            edges[TARGET, i] = target
    clear_labels(buckets, labels, hash_table)
    return edges[:, :count]


@cache
def inducer(row_dtype: str) -> Callable[..., Array]:
    """Returns `_find_induced_edges`, compiled for a graph whose `row` is "int32" or "int64"."""
    signature = (
        f"int64[:, :](int64[::1], {row_dtype}[::1], int64[::1], int64[::1], int32[::1],"
        " int64[::1], int64, uint64)"
    )
    return kernel(signature, f"induced subgraphs with {row_dtype} ids")(_find_induced_edges)
