"""Picks which edges of each frontier node to sample.

Times narrow a node's edges to a range of eligible ones. Among those, edges are picked uniformly or
by weight. A mode that is not in use is passed as None, and numba then compiles none of its code.

`picks` holds the chosen edges' positions among the graph's sorted edges.
"""

import math

import numpy as np

from .jit import PREFETCH_DISTANCE, Array, prefetch, subroutine
from .labels import find_bucket, upper_bound
from .rng import RNG_INCREMENT, mix, random_below, random_fraction

_EARLIEST_TIME = np.iinfo(np.int64).min
_MOST_SCANNED = 128  # up to so many picks, scanning them finds a repeat sooner than a hash table
_LEAST_SHARE = 2.0**-32  # of the running sum, below which rounding has blurred the eligible edges


@subroutine
def _number_of_picks(degree: int, fanout: int, replace: bool) -> int:
    """How many edges are picked of a node that has so many eligible ones."""
    if fanout < 0 or degree == 0:
        return degree
    return fanout if replace else min(degree, fanout)


@subroutine
def pick_edges(
    colptr: Array,
    frontier: Array,
    first_label: int,
    fanout: int,
    replace: bool,
    rng_state: np.uint64,
    picks: Array,
    targets: Array,
    end: int,
    marks: Array,
    times: Array | None,
    time_limits: Array,
    window_starts: Array,
    groups: Array,
    takes_latest: bool,
    weights: Array | None,
) -> int:
    """Picks edges that lead to the nodes in `frontier`, whose labels start at `first_label`.

    Appends the edges' positions to `picks[:end]` and their targets' labels to `targets[:end]`, and
    returns the new end. If that lies beyond `picks`, the caller must try again with more room.
    `marks` is working space, in which no entry may exceed `end`.

    With `times`, which ascend among a node's edges, node i sees only the edges up to
    `time_limits[groups[i]]`, and from `window_starts[groups[i]]` on unless that array is empty.
    `groups[i]` is the seed that it was reached from. `takes_latest` takes the newest edges, and not
    random ones. `times` and `weights` are empty for an edge type that has none.
    """
    last_node, address = len(frontier) - 1, np.int64(colptr.ctypes.data)
    for i in range(len(frontier)):
        coming = frontier[min(i + PREFETCH_DISTANCE, last_node)]
        prefetch(address + 8 * coming)
        prefetch(address + 8 * (coming + 1))  # which may be on the next cache line
        first = column_start = colptr[np.uint64(frontier[i])]
        degree = colptr[np.uint64(frontier[i] + 1)] - first
        if times is not None and len(times):
            coming = frontier[min(i + PREFETCH_DISTANCE // 2, last_node)]
            prefetch(np.int64(times.ctypes.data) + 8 * colptr[coming])
            degree = upper_bound(times, first, first + degree, time_limits[groups[i]]) - first
            if len(window_starts) and window_starts[groups[i]] > _EARLIEST_TIME:
                start = upper_bound(times, first, first + degree, window_starts[groups[i]] - 1)
                first, degree = start, first + degree - start
            if takes_latest and 0 <= fanout < degree:
                first, degree = first + degree - fanout, fanout
        if weights is not None and weights.size:
            coming = frontier[min(i + PREFETCH_DISTANCE // 4, last_node)]
            sums_address = np.int64(weights.ctypes.data) + 8 * (weights.shape[1] + colptr[coming])
            for line in range(0, 8 * min(colptr[coming + 1] - colptr[coming], 64) + 56, 64):
                prefetch(sums_address + line)

        count, at = _number_of_picks(degree, fanout, replace), end
        end += count
        if end > len(picks):
            continue
        for j in range(count):
            targets[np.uint64(at + j)] = first_label + i
        if count == degree and (fanout < 0 or not replace):  # every eligible edge
            for j in range(count):
                picks[np.uint64(at + j)] = first + j
            continue
        if weights is not None and weights.size and count:
            rng_state += RNG_INCREMENT
            end = at + _pick_by_weight(
                weights, column_start, first, first + degree, replace, mix(rng_state), picks[at:end]
            )
            continue
        if replace:
            for j in range(count):
                rng_state += RNG_INCREMENT
                picks[np.uint64(at + j)] = first + random_below(rng_state, degree)
        elif count * count >= 16 * degree and degree > 64:  # selection sampling, in one pass
            for j in range(degree):
                rng_state += RNG_INCREMENT
                if random_below(rng_state, degree - j) < end - at:
                    picks[at] = first + j
                    at += 1
        elif degree <= len(marks):  # Floyd's algorithm, marking the picks with this node's `end`
            for j in range(count):
                rng_state += RNG_INCREMENT
                last = degree - count + j
                pick = random_below(rng_state, last + 1)
                pick = last if marks[np.uint64(pick)] == end else pick
                marks[np.uint64(pick)] = end
                picks[np.uint64(at + j)] = first + pick
        else:  # Floyd's algorithm, scanning the picks so far
            for j in range(count):
                rng_state += RNG_INCREMENT
                last = degree - count + j
                pick, is_repeat = first + random_below(rng_state, last + 1), False
                for earlier in range(at, at + j):
                    is_repeat |= picks[np.uint64(earlier)] == pick
                picks[np.uint64(at + j)] = first + last if is_repeat else pick
    return end


@subroutine
def _pick_by_weight(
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

    There are two exact methods. Drawing by binary search, and again after a repeat, is quick unless
    a few edges have most of the weight. So it gets a limited number of tries, and then a race over
    all the node's edges picks the rest.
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
