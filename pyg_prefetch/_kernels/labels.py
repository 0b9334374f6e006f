"""Gives nodes their batch-local labels, through an array or, if `keys` has any size, a hash table.

A node is known by its number among the nodes of all types. In disjoint sampling, the position of
its seed is in the bits above that.
"""

import numpy as np

from .jit import prefetch, step
from .pick import AHEAD, mix

Array = np.ndarray


@step
def slot_of(keys: Array, node: int) -> int:
    """The slot that `node` has, or would claim."""
    mask = len(keys) - 1
    slot = np.int64(mix(np.uint64(node))) & mask
    while keys[np.uint64(slot)] != 0 and keys[np.uint64(slot)] != node + 1:
        slot = (slot + 1) & mask
    return int(slot)


@step
def claim(keys: Array, nodes: Array) -> None:
    """Replaces node numbers by their slots."""
    n, address, mask = len(nodes), np.int64(keys.ctypes.data), len(keys) - 1
    for i in range(n if len(keys) else 0):
        prefetch(address + 8 * (np.int64(mix(np.uint64(nodes[min(i + AHEAD, n - 1)]))) & mask))
        slot = slot_of(keys, nodes[i])
        keys[np.uint64(slot)] = nodes[i] + 1
        nodes[i] = slot


@step
def label_in_order(slots: Array, labels: Array) -> None:
    for i in range(len(slots) - 1, -1, -1):  # a repeated seed keeps its first label
        labels[slots[i]] = i + 1


@step
def relabel(sources: Array, labels: Array, slots: Array, end: int, label: int) -> int:
    """Replaces slots by batch-local labels, and appends the new ones to `slots`. No branches."""
    n, address = len(sources), np.int64(labels.ctypes.data)
    for i in range(n):
        prefetch(address + 4 * sources[min(i + AHEAD, n - 1)])
        slot = np.uint64(sources[i])
        known = labels[slot]  # the label plus one, or 0
        is_new = int(known == 0)
        slots[end] = slot
        end += is_new
        label += is_new
        known += label & -is_new
        labels[slot] = known
        sources[i] = known - 1
    return end


@step
def clear(slots: Array, labels: Array, keys: Array) -> None:
    if 16 * len(slots) > len(labels):  # most cache lines are dirty, so a sweep is faster
        labels[:] = 0
        keys[:] = 0
        return
    for slot in slots:
        labels[slot] = 0
        if len(keys):
            keys[slot] = 0
