"""The feature cache's loops: spreading visit probabilities, and telling hits from misses."""

import numpy as np
from numba import carray

from .columns import COLPTR, NUM_EDGES, ROW, ROW_BYTES
from .jit import count_bits, kernel, pointer, step

Array = np.ndarray


@step
def _spread(
    colptr: Array, row: Array, chance: Array, fanout: int, replace: bool, floor: float, rate: Array
) -> None:
    owed = 0.0
    for node in range(len(chance)):
        weight = np.float64(chance[node])
        if weight < floor:  # too rare to follow: one stands for many, which bounds the work
            owed += weight
            if owed < floor:
                continue
            weight, owed = np.float64(floor), owed - floor
        first, last = colptr[node], colptr[node + 1]
        if fanout >= 0 and last > first:
            share = fanout / (last - first)
            weight *= share if replace else min(share, 1.0)
        for edge in range(first, last):
            rate[np.uint64(row[edge])] += np.float32(weight)


@kernel("void(int64[::1], float32[::1], int64, boolean, float64, float32[::1])")
def spread(
    relation: Array, chance: Array, fanout: int, replace: bool, floor: float, rate: Array
) -> None:
    """Adds to `rate` how often one hop picks each source, given each target's `chance`."""
    colptr = carray(pointer(relation[COLPTR]), len(chance) + 1, np.int64)
    row, size = pointer(relation[ROW]), relation[NUM_EDGES]
    if relation[ROW_BYTES] == 4:
        _spread(colptr, carray(row, size, np.int32), chance, fanout, replace, floor, rate)
    else:
        _spread(colptr, carray(row, size, np.int64), chance, fanout, replace, floor, rate)


@kernel("int64(int64[:, ::1], int64[::1], int32[::1], int32[::1], int64[::1])")
def split(directory: Array, ids: Array, slots: Array, places: Array, missed: Array) -> int:
    """Gives each id its slot, or slot 0, and lists the misses. Returns their number.

    `directory` has a row per 64 nodes: a bit for each that is held, and the count of those before.
    """
    misses = 0
    for i in range(len(ids)):
        word, bit = np.uint64(ids[i] >> 6), ids[i] & 63
        held = (directory[word, 0] >> bit) & 1
        slots[i] = (directory[word, 1] + count_bits(directory[word, 0] & ~(-1 << bit))) & -held
        places[np.uint64(misses)], missed[np.uint64(misses)] = i, ids[i]
        misses += 1 - held
    return misses
