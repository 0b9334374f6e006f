"""Picks which edges of each frontier node to sample.

Times narrow a node's edges to a range of eligible ones. Among those, edges are picked uniformly or
by weight. A mode that is not in use is passed as None, and numba then compiles none of its code.

A *pick* is a chosen edge's position among the graph's sorted edges.
"""

import numpy as np

from .intrinsics import PREFETCH_DISTANCE, prefetch
from .jit import subroutine
from .lookup import upper_bound
from .pick_by_weight import pick_by_weight
from .rng import RNG_INCREMENT, mix, random_below

Array = np.ndarray
_ONE = np.uint64(1)
_EARLIEST_TIME = np.iinfo(np.int64).min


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

    With `times`, which ascend among a node's edges, node i sees only the edges up to
    `time_limits[groups[i]]`, and from `window_starts[groups[i]]` on unless that array is empty.
    `groups[i]` is the seed that it was reached from. `takes_latest` takes the newest edges, and not
    random ones. `times` and `weights` are empty for an edge type that has none.
    """
    last_node, address = len(frontier) - 1, np.int64(colptr.ctypes.data)
    for i in range(len(frontier)):
        prefetch(address + 8 * frontier[min(i + PREFETCH_DISTANCE, last_node)])
        first = column_start = colptr[frontier[i]]
        degree = colptr[frontier[i] + 1] - first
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
            targets[at + j] = first_label + i
        if count == degree and (fanout < 0 or not replace):  # every eligible edge
            for j in range(count):
                picks[at + j] = first + j
            continue
        if weights is not None and weights.size and count:
            rng_state += RNG_INCREMENT
            end = at + pick_by_weight(
                weights, column_start, first, first + degree, replace, mix(rng_state), picks[at:end]
            )
            continue
        if replace:
            for j in range(count):
                rng_state += RNG_INCREMENT
                picks[at + j] = first + random_below(rng_state, degree)
        elif degree <= 64:  # Floyd's algorithm, with the picks so far in a bit mask
            taken = np.uint64(0)
            for j in range(count):
                rng_state += RNG_INCREMENT
                last = degree - count + j
                pick = random_below(rng_state, last + 1)
                pick = last if (taken >> np.uint64(pick)) & _ONE else pick
                taken |= _ONE << np.uint64(pick)
                picks[at + j] = first + pick
        elif count * count < 16 * degree:  # Floyd's algorithm, scanning the picks so far
            for j in range(count):
                rng_state += RNG_INCREMENT
                last = degree - count + j
                pick, is_repeat = first + random_below(rng_state, last + 1), False
                for earlier in range(at, at + j):
                    is_repeat |= picks[earlier] == pick
                picks[at + j] = first + last if is_repeat else pick
        else:  # selection sampling: one pass over all the edges
            for j in range(degree):
                rng_state += RNG_INCREMENT
                if random_below(rng_state, degree - j) < end - at:
                    picks[at] = first + j
                    at += 1
    return end
