"""Samples HGT's nodes: in each round, a fixed number of each type, by their budgets.

Each new node spreads a budget of 1 evenly over its in-edges of each type. The sources of those
edges are candidates until they are taken.

A node's number is its id plus `bases[its type]`. Its bucket is its index in `labels`: the
number itself, or the number's place in `hash_table` if that is not empty. Here a label only says
whether a node is unseen, a candidate or taken. A relation is an edge type's row in the table of
`columns.py`, with its arrays' addresses.
"""

import numpy as np
from numba import carray

from .columns import COLPTR, DST_TYPE, NUM_EDGES, ROW, ROW_BYTES, SRC_TYPE
from .jit import Array, kernel, pointer, subroutine
from .labels import find_bucket
from .rng import RNG_INCREMENT, mix, pick_few, random_fraction, skip_draws

_UNSEEN, _TAKEN = 0, -1  # any other label is a candidate's position plus one


@subroutine
def _bucket_of(number: int, hash_table: Array) -> int:
    """The bucket of the node `number`, which is entered in the hash table if there is one."""
    if len(hash_table) == 0:
        return number
    bucket = find_bucket(hash_table, number)
    hash_table[bucket] = number + 1
    return bucket


@subroutine
def _spread_budget(
    relation: Array,
    bases: Array,
    targets: Array,
    picks: Array,
    rng_state: np.uint64,
    labels: Array,
    hash_table: Array,
    candidates: Array,
    budgets: Array,
    end: int,
) -> int:
    """Adds to the budgets of the sources of one type's edges into `targets`.

    Of each target's edges, at most `len(picks)` count. New candidates are appended to
    `candidates[:end]`, and the new end is returned.
    """
    target_type, base = relation[DST_TYPE], bases[relation[SRC_TYPE]]
    target_count = bases[target_type + 1] - bases[target_type]
    colptr = carray(pointer(relation[COLPTR]), target_count + 1, np.int64)
    narrow_row = carray(pointer(relation[ROW]), relation[NUM_EDGES], np.int32)
    wide_row = carray(pointer(relation[ROW]), relation[NUM_EDGES], np.int64)
    is_narrow = relation[ROW_BYTES] == 4
    for target in targets:
        first = colptr[target]
        degree = colptr[target + 1] - first
        is_thinned = degree > len(picks)
        if is_thinned:
            pick_few(first, degree, False, rng_state, picks)
            rng_state, degree = skip_draws(rng_state, len(picks)), len(picks)
        for i in range(degree):
            position = picks[i] if is_thinned else first + i
            source = np.int64(narrow_row[position]) if is_narrow else wide_row[position]
            bucket = _bucket_of(base + source, hash_table)
            if labels[bucket] == _UNSEEN:
                candidates[end], budgets[end] = source, 0
                end += 1
                labels[bucket] = end
            if labels[bucket] != _TAKEN:
                budgets[labels[bucket] - 1] += 1 / degree
    return end


@subroutine
def _draw(budgets: Array, rng_state: np.uint64, winners: Array) -> int:
    """Draws without replacement, in proportion to the squared budgets. Returns how many it drew.

    It is a race: each candidate takes an exponential time with that rate, and the positions of the
    fastest go to `winners`. Until the end they form a heap with the slowest at its root.
    """
    size = len(winners)
    times = np.full(size, np.inf)
    runners = 0
    for candidate in range(len(budgets) if size else 0):
        rate = budgets[candidate] * budgets[candidate]
        if rate == 0:  # it has been taken
            continue
        runners += 1
        fraction = random_fraction(rng_state + np.uint64(candidate + 1) * RNG_INCREMENT)
        if fraction >= times[0] * rate:  # the logarithm below is at least `fraction`
            continue
        time = -np.log1p(-fraction) / rate
        if time >= times[0]:
            continue
        at, child = 0, 1
        while child < size:
            child += child + 1 < size and times[child + 1] > times[child]
            if times[child] <= time:
                break
            times[at], winners[at] = times[child], winners[child]
            at, child = child, 2 * child + 1
        times[at], winners[at] = time, candidate
    if runners >= size:
        return size
    count = 0
    for i in range(size):
        if times[i] < np.inf:
            winners[count] = winners[i]
            count += 1
    return count


@kernel(
    "void(int64[:, ::1], int64[::1], int64[:, ::1], int64, uint64, int32[::1], int64[::1],"
    " int64[::1], int64[::1], int64[::1], int64[::1])",
    "HGT's nodes",
)
def sample_rounds(
    relations: Array,
    bases: Array,
    quotas: Array,
    most_edges: int,
    rng_seed: np.uint64,
    labels: Array,
    hash_table: Array,
    candidate_starts: Array,
    nodes: Array,
    starts: Array,
    ends: Array,
) -> None:
    """Takes `quotas[t, r]` nodes of each type t in each round r, or all that have a budget.

    The ids of type t are `nodes[starts[t]:ends[t]]`. At first those are the seeds, and each round
    appends to them. Its candidates have the room from `candidate_starts[t]` to the next start.
    `labels` and `hash_table` must be zeroed, and are left dirty.
    """
    type_count, rng_state = len(starts), mix(rng_seed)
    candidates = np.empty(candidate_starts[-1], np.int64)
    budgets = np.empty(candidate_starts[-1], np.float64)
    candidate_ends = candidate_starts.copy()
    picks, newest = np.empty(most_edges, np.int64), starts.copy()
    for node_type in range(type_count):
        for seed in nodes[starts[node_type] : ends[node_type]]:
            labels[_bucket_of(bases[node_type] + seed, hash_table)] = _TAKEN

    for round_number in range(quotas.shape[1]):
        for edge_type in range(len(relations)):
            relation = relations[edge_type]
            source_type, target_type = relation[SRC_TYPE], relation[DST_TYPE]
            rng_state += RNG_INCREMENT
            candidate_ends[source_type] = _spread_budget(
                relation,
                bases,
                nodes[newest[target_type] : ends[target_type]],
                picks,
                mix(rng_state),
                labels,
                hash_table,
                candidates,
                budgets,
                candidate_ends[source_type],
            )
        for node_type in range(type_count):
            first, last = candidate_starts[node_type], candidate_ends[node_type]
            end = newest[node_type] = ends[node_type]
            winners = nodes[end : end + min(quotas[node_type, round_number], last - first)]
            rng_state += RNG_INCREMENT
            count = _draw(budgets[first:last], mix(rng_state), winners)
            for i in range(count):
                candidate = first + winners[i]
                budgets[candidate], winners[i] = 0, candidates[candidate]
                labels[_bucket_of(bases[node_type] + winners[i], hash_table)] = _TAKEN
            ends[node_type] += count
