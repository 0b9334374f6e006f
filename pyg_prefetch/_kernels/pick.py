"""Which of a node's edges to take: a range of eligible ones, and a way to pick among them.

A mode that is not in use is passed as None, and numba then compiles none of its code.
"""

import math

import numpy as np

from .jit import prefetch, step

Array = np.ndarray
AHEAD = 32
GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_ONE = np.uint64(1)


@step
def mix(state: np.uint64) -> np.uint64:
    """SplitMix64's output function."""
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))


@step
def _below(state: np.uint64, bound: int) -> np.int64:
    bits = mix(state)
    if bound < 1 << 16:  # 48 bits leave a bias under 2**-32
        return np.int64(((bits >> np.uint64(16)) * np.uint64(bound)) >> np.uint64(48))
    return np.int64(bits % np.uint64(bound))


@step
def _count(degree: int, fanout: int, replace: bool) -> int:
    if fanout < 0 or degree == 0:
        return degree
    return fanout if replace else min(degree, fanout)


@step
def _unit(state: np.uint64) -> float:
    return float(mix(state) >> np.uint64(11)) * 2.0**-53


@step
def _up_to(values: Array, first: int, end: int, limit: float) -> int:
    """Where those of the ascending `values[first:end]` end that are at most `limit`."""
    left = end - first
    while left > 1:  # with no branch on the values, which could not be predicted
        half = left >> 1
        first += half & -int(values[np.uint64(first + half - 1)] <= limit)
        left -= half
    return first + int(left == 1 and values[np.uint64(first)] <= limit)


@step
def _by_weight(
    weights: Array, start: int, first: int, end: int, replace: bool, state: np.uint64, out: Array
) -> int:
    """Fills `out` from the edges `first:end` of a column, or as far as they have any weight.

    `weights` has each edge's own, and below it their running sum from the column's `start`.
    """
    count, found, own, sums = len(out), 0, weights[0], weights[1]
    low = sums[first - 1] if first > start else 0.0
    # Drawing again after a repeat is exact, and quick unless few edges have most of the weight.
    tries = count if replace else 6 * count if count <= 32 or count**2 < 8 * (end - first) else 0
    total = sums[end - 1] - low
    while found < count and tries and total > 0:
        state, tries = state + GOLDEN, tries - 1
        pick = _up_to(sums, first, end, low + _unit(state) * total)
        if pick == end:  # only through rounding
            pick -= 1
            while own[pick] == 0:
                pick -= 1
        is_new = True
        for earlier in range(0 if replace else found):
            is_new &= out[np.uint64(earlier)] != pick
        out[np.uint64(found)] = pick
        found += is_new
    if replace or found == count:
        return found

    # The rest are the first to finish a race in which each edge's speed is its weight.
    finishes, drawn = np.empty(count), found
    for edge in range(first, end):
        state += GOLDEN
        if own[edge] == 0:
            continue
        finish = -math.log(1 - _unit(state)) / own[edge]
        is_new = found < count or finish < finishes[count - 1]
        for earlier in range(drawn if is_new else 0):
            is_new &= out[earlier] != edge
        if is_new:
            found = min(found + 1, count)
            at = found - 1
            while at > drawn and finishes[at - 1] > finish:
                finishes[at], out[at], at = finishes[at - 1], out[at - 1], at - 1
            finishes[at], out[at] = finish, edge
    return found


@step
def choose(
    colptr: Array,
    frontier: Array,
    label: int,
    fanout: int,
    replace: bool,
    state: np.uint64,
    picks: Array,
    targets: Array,
    end: int,
    times: Array | None,
    limits: Array,
    groups: Array,
    latest: bool,
    weights: Array | None,
) -> int:
    """Appends the chosen edges' positions and targets. Returns the new end, even if too far.

    With `times`, which ascend in each column, node i sees those up to `limits[groups[i]]`.
    `times` and `weights` are empty for an edge type that has none.
    """
    n, address = len(frontier), np.int64(colptr.ctypes.data)
    for i in range(n):
        prefetch(address + 8 * frontier[min(i + AHEAD, n - 1)])
        first = start = colptr[frontier[i]]
        degree = colptr[frontier[i] + 1] - first
        if times is not None and len(times):
            prefetch(np.int64(times.ctypes.data) + 8 * colptr[frontier[min(i + AHEAD // 2, n - 1)]])
            degree = _up_to(times, first, first + degree, limits[groups[i]]) - first
            if latest and 0 <= fanout < degree:
                first, degree = first + degree - fanout, fanout
        if weights is not None and weights.size:
            coming = frontier[min(i + AHEAD // 4, n - 1)]
            sums = np.int64(weights.ctypes.data) + 8 * (weights.shape[1] + colptr[coming])
            for line in range(0, 8 * min(colptr[coming + 1] - colptr[coming], 64) + 56, 64):
                prefetch(sums + line)
        count, at = _count(degree, fanout, replace), end
        end += count
        if end > len(picks):
            continue
        for j in range(count):
            targets[at + j] = label + i
        if count == degree and (fanout < 0 or not replace):
            for j in range(count):
                picks[at + j] = first + j
            continue
        if weights is not None and weights.size and count:
            state += GOLDEN
            out = picks[at:end]
            end = at + _by_weight(weights, start, first, first + degree, replace, mix(state), out)
            continue
        if replace:
            for j in range(count):
                state += GOLDEN
                picks[at + j] = first + _below(state, degree)
        elif degree <= 64:  # Floyd's algorithm, with the picks so far in a bit mask
            taken = np.uint64(0)
            for j in range(count):
                state += GOLDEN
                last = degree - count + j
                pick = _below(state, last + 1)
                pick = last if (taken >> np.uint64(pick)) & _ONE else pick
                taken |= _ONE << np.uint64(pick)
                picks[at + j] = first + pick
        elif count * count < 16 * degree:  # Floyd's algorithm, searching the picks so far
            for j in range(count):
                state += GOLDEN
                last = degree - count + j
                pick, repeated = first + _below(state, last + 1), False
                for earlier in range(at, at + j):
                    repeated |= picks[earlier] == pick
                picks[at + j] = first + last if repeated else pick
        else:  # selection sampling: one pass over the neighbours
            for j in range(degree):
                state += GOLDEN
                if _below(state, degree - j) < end - at:
                    picks[at] = first + j
                    at += 1
    return end
