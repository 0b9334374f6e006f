"""Picks some of one node's edges in proportion to their weights, for sampling by `weight_attr`.

There are two exact methods. Drawing by binary search, and again after a repeat, is quick unless a
few edges have most of the weight. So it gets a limited number of tries, and then a race over all
the node's edges picks the rest.
"""

import math

import numpy as np

from .jit import subroutine
from .lookup import find_bucket, upper_bound
from .rng import RNG_INCREMENT, mix, random_fraction

Array = np.ndarray
_MOST_SCANNED = 128  # up to so many picks, scanning them finds a repeat sooner than a hash table
_LEAST_SHARE = 2.0**-32  # of the running sum, below which rounding has blurred the eligible edges


@subroutine
def pick_by_weight(
    weights: Array,
    column_start: int,
    first: int,
    end: int,
    replace: bool,
    rng_state: np.uint64,
    picks: Array,
) -> int:
    """Fills `picks` with positions in `range(first, end)`, and returns how many it found.

    That is fewer than `picks` holds if too few edges have any weight. `weights` has each edge's
    weight, and below it their running sum from the node's first edge, `column_start`.
    """
    count, found = len(picks), 0
    edge_weights, sums = weights[0], weights[1]
    sum_before = sums[first - 1] if first > column_start else 0.0
    total = sums[end - 1] - sum_before
    if total < _LEAST_SHARE * sum_before:  # edges that are too old have nearly all the weight
        if replace:
            return _race_for_each(edge_weights, first, end, rng_state, picks)
        tries = 0
    elif replace:
        tries = count
    elif count <= 32 or count**2 < 8 * (end - first):
        tries = 6 * count
    else:
        tries = 0

    is_hashed = count > _MOST_SCANNED and not replace and tries > 0
    hash_table = _hash_table_for(count) if is_hashed else picks[:0]
    while found < count and tries and total > 0:
        rng_state += RNG_INCREMENT
        tries -= 1
        pick = upper_bound(sums, first, end, sum_before + random_fraction(rng_state) * total)
        if pick == end:  # only through rounding
            pick -= 1
            while edge_weights[pick] == 0:
                pick -= 1
        is_new = True
        if is_hashed:
            bucket = find_bucket(hash_table, pick)
            is_new = hash_table[bucket] == 0
            hash_table[bucket] = pick + 1
        elif not replace:
            for earlier in range(found):
                is_new &= picks[np.uint64(earlier)] != pick
        picks[np.uint64(found)] = pick
        found += is_new
    if replace or found == count:
        return found
    return found + _race(edge_weights, first, end, rng_state, picks[:found], picks[found:])


@subroutine
def _hash_table_for(count: int) -> Array:
    """Returns an empty hash table that `count` values fill at most half."""
    size = 2
    while size < 2 * count:
        size *= 2
    return np.zeros(size, np.int64)


@subroutine
def _race(
    edge_weights: Array, first: int, end: int, rng_state: np.uint64, taken: Array, winners: Array
) -> int:
    """Fills `winners` with the first edges to finish a race, in order, and returns their number.

    An edge's finishing time is exponential, with its weight as the rate. Edges that are `taken`
    already, or have no weight, do not run. Of two that tie, the earlier edge comes first.
    """
    is_taken = np.zeros(end - first, np.bool_)
    for edge in taken:
        is_taken[edge - first] = True

    # The best so far form a heap. It starts full of placeholders that every real edge beats.
    count, found = len(winners), 0
    times = np.empty(count)
    for i in range(count):
        times[i], winners[i] = math.inf, end
    for edge in range(first, end):
        rng_state += RNG_INCREMENT
        if edge_weights[edge] == 0 or is_taken[edge - first]:
            continue
        time = -math.log(1 - random_fraction(rng_state)) / edge_weights[edge]
        if found < count or time < times[0]:
            found = min(found + 1, count)
            _replace_slowest(times, winners, count, time, edge)

    for size in range(count - 1, 0, -1):  # heapsort, which leaves the placeholders at the end
        slowest = winners[0]
        _replace_slowest(times, winners, size, times[size], winners[size])
        winners[size] = slowest
    return found


@subroutine
def _race_for_each(
    edge_weights: Array, first: int, end: int, rng_state: np.uint64, winners: Array
) -> int:
    """Picks with replacement, by one race for each entry of `winners`. Returns their number."""
    found = 0
    for i in range(len(winners)):
        rng_state += RNG_INCREMENT
        found += _race(edge_weights, first, end, mix(rng_state), winners[:0], winners[i : i + 1])
    return found


@subroutine
def _replace_slowest(times: Array, edges: Array, size: int, time: float, edge: int) -> None:
    """Replaces the root of a max-heap of `size` (time, edge) pairs, and restores the heap."""
    at, child = 0, 1
    while child < size:
        other = min(child + 1, size - 1)
        if _is_slower(times[other], edges[other], times[child], edges[child]):
            child = other
        if not _is_slower(times[child], edges[child], time, edge):
            break
        times[at], edges[at] = times[child], edges[child]
        at, child = child, 2 * child + 1
    times[at], edges[at] = time, edge


@subroutine
def _is_slower(time: float, edge: int, other_time: float, other_edge: int) -> bool:
    """Whether an edge has lost the race to another. A tie goes to the earlier edge."""
    return (time > other_time) | ((time == other_time) & (edge > other_edge))
