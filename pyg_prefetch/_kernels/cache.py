"""The feature cache's loops: estimating how often nodes are sampled, and looking ids up."""

import numpy as np
from numba import carray

from .columns import COLPTR, NUM_EDGES, ROW, ROW_BYTES
from .jit import Array, count_bits, kernel, pointer, subroutine


@subroutine
def _spread_over_edges(
    colptr: Array, row: Array, chance: Array, fanout: int, replace: bool, floor: float, rate: Array
) -> None:
    """Does the work of `spread`, for a `row` of either dtype."""
    skipped_chance = 0.0
    for node in range(len(chance)):
        weight = np.float64(chance[node])
        if weight < floor:
            skipped_chance += weight
            if skipped_chance < floor:
                continue
            weight = np.float64(floor)
            skipped_chance -= floor
        first, end = colptr[node], colptr[node + 1]
        if fanout >= 0 and end > first:
            share = fanout / (end - first)
            weight *= share if replace else min(share, 1.0)
        for edge in range(first, end):
            rate[np.uint64(row[edge])] += np.float32(weight)


@kernel(
    "void(int64[::1], float32[::1], int64, boolean, float64, float32[::1])",
    "choosing the rows of the feature cache",
)
def spread(
    relation: Array, chance: Array, fanout: int, replace: bool, floor: float, rate: Array
) -> None:
    """Adds to `rate` how often one hop through one edge type is expected to pick each source node.

    `relation` is the edge type's row in the table of `columns.py`, with its arrays' addresses.
    `chance` is each target node's chance of being in the frontier. To bound the work, nodes with a
    chance below `floor` are skipped until their chances add up to it, and the last one then stands
    for them all.
    """
    colptr = carray(pointer(relation[COLPTR]), len(chance) + 1, np.int64)
    row_pointer, num_edges = pointer(relation[ROW]), relation[NUM_EDGES]
    if relation[ROW_BYTES] == 4:
        narrow_row = carray(row_pointer, num_edges, np.int32)
        _spread_over_edges(colptr, narrow_row, chance, fanout, replace, floor, rate)
    else:
        wide_row = carray(row_pointer, num_edges, np.int64)
        _spread_over_edges(colptr, wide_row, chance, fanout, replace, floor, rate)


@kernel(
    "int64(int64[:, ::1], int64[::1], int32[::1], int32[::1], int64[::1])",
    "looking ids up in the feature cache",
)
def split(
    directory: Array, ids: Array, cache_indices: Array, miss_positions: Array, missed_ids: Array
) -> int:
    """Splits `ids` into the cache's hits and misses, and returns the number of misses.

    `cache_indices` gets each id's row in the cache, or 0 for a miss. Each miss is appended to
    `missed_ids`, and its position in `ids` to `miss_positions`. `directory` has a row for every 64
    nodes: a word with a bit for each one that is cached, and the number cached before them.
    """
    misses = 0
    for i in range(len(ids)):  # with no branch on whether an id is cached, which is unpredictable
        word, bit = np.uint64(ids[i] >> 6), ids[i] & 63
        is_hit = (directory[word, 0] >> bit) & 1
        cached_before = directory[word, 1] + count_bits(directory[word, 0] & ~(-1 << bit))
        cache_indices[i] = cached_before & -is_hit
        miss_positions[np.uint64(misses)] = i
        missed_ids[np.uint64(misses)] = ids[i]
        misses += 1 - is_hit
    return misses
