"""Gives sampled nodes their labels, which are their ids within the batch.

A node's *number* is its position among the graph's nodes of all types. In disjoint sampling, the
position of its seed is in the bits above that. Its *bucket* is where the array `labels` holds its
label plus one, or 0 if it has none yet. If `hash_table` is empty, the bucket is simply the number.
Otherwise it is the number's bucket in that table, so that `labels` can be smaller than the graph.
"""

import numpy as np

from .intrinsics import PREFETCH_DISTANCE, prefetch
from .jit import subroutine
from .lookup import find_bucket
from .rng import mix

Array = np.ndarray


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
        prefetch(address + 4 * sources[min(i + PREFETCH_DISTANCE, count - 1)])
        bucket = np.uint64(sources[i])
        label_plus_one = labels[bucket]
        is_new = int(label_plus_one == 0)
        buckets[end] = bucket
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
