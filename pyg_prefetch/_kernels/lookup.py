"""Searches that the sampling kernels share: in a sorted array, and in a hash table.

Here and in the other kernels, an index is cast to `np.uint64` where speed matters: numba then
leaves out its test for a negative index.
"""

import numpy as np

from .jit import subroutine
from .rng import mix

Array = np.ndarray


@subroutine
def upper_bound(values: Array, first: int, end: int, limit: float) -> int:
    """Returns the first position in the ascending `values[first:end]` above `limit`, or `end`."""
    left = end - first
    while left > 1:  # with no branch on the values, as the CPU could not predict it
        half = left >> 1
        first += half & -int(values[np.uint64(first + half - 1)] <= limit)
        left -= half
    return first + int(left == 1 and values[np.uint64(first)] <= limit)


@subroutine
def find_bucket(hash_table: Array, value: int) -> int:
    """Returns the bucket of a hash table that holds `value`, or else the free one where it belongs.

    A bucket holds its value plus one, or 0 if it is free. The table's size is a power of two, and
    it is never full.
    """
    mask = len(hash_table) - 1
    bucket = np.int64(mix(np.uint64(value))) & mask
    while hash_table[np.uint64(bucket)] != 0 and hash_table[np.uint64(bucket)] != value + 1:
        bucket = (bucket + 1) & mask
    return int(bucket)
