"""Looks nodes up, and gives sampled ones their labels, which are their ids within the batch.

Nodes of all types are numbered in one range. In disjoint sampling, the position of a node's seed
is in the bits above its number. `labels[bucket]` holds a node's label plus one, or 0 if it has
none yet. If `hash_table` is empty, the bucket is simply the node's number. Otherwise it is the
number's place in that table, so that `labels` can be smaller than the graph.
"""

import numpy as np

from .jit import PREFETCH_DISTANCE, Array, prefetch, subroutine
from .rng import mix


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


@subroutine
def claim_buckets(hash_table: Array, nodes: Array) -> None:
    """Replaces node numbers by their buckets, and enters new ones in the hash table, if any."""
    if len(hash_table) == 0:
        return
    count, mask = len(nodes), len(hash_table) - 1
    address = np.int64(hash_table.ctypes.data)
    for i in range(count):
        coming = nodes[min(i + PREFETCH_DISTANCE, count - 1)]
        prefetch(address + 8 * (np.int64(mix(np.uint64(coming))) & mask))
        bucket = find_bucket(hash_table, nodes[i])
        hash_table[np.uint64(bucket)] = nodes[i] + 1
        nodes[i] = bucket


@subroutine
def label_in_order(buckets: Array, labels: Array) -> None:
    """Labels each node with its position in `buckets`. A repeated node gets its first position."""
    for i in range(len(buckets) - 1, -1, -1):
        labels[buckets[i]] = i + 1


@subroutine
def relabel(sources: Array, labels: Array, buckets: Array, end: int, next_label: int) -> int:
    """Replaces the buckets in `sources` by labels, and gives unlabelled nodes the next ones.

    The buckets of those new nodes are appended to `buckets[:end]`. Returns the new end.
    """
    count, address = len(sources), np.int64(labels.ctypes.data)
    for i in range(count):  # with no branch on whether a node is new, which is unpredictable
        coming = sources[np.uint64(min(i + 4 * PREFETCH_DISTANCE, count - 1))]
        prefetch(address + 4 * coming)
        bucket = np.uint64(sources[i])
        label_plus_one = labels[bucket]
        is_new = int(label_plus_one == 0)
        buckets[np.uint64(end)] = bucket
        end += is_new
        next_label += is_new
        label_plus_one += next_label & -is_new
        labels[bucket] = label_plus_one
        sources[i] = label_plus_one - 1
    return end


@subroutine
def clear_labels(buckets: Array, labels: Array, hash_table: Array) -> None:
    """Zeroes `labels` and `hash_table` for the next batch, given the buckets that this one used."""
    if 16 * len(buckets) > len(labels):  # most cache lines are dirty, so a sweep is faster
        labels[:] = 0
        hash_table[:] = 0
        return
    for bucket in buckets:
        labels[bucket] = 0
        if len(hash_table):
            hash_table[bucket] = 0
