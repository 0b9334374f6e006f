"""Uniform neighbour sampling over any number of edge types, in one call that holds no GIL.

A *segment* is what one hop finds through one edge type; the seeds of each node type are segments
too. Segments lie one after another in the scratch arrays, and the nodes that one hop adds are the
next hop's frontier. Each hop makes three passes, so that each can prefetch what it will read.
"""

import numpy as np
from numba import carray

from .columns import (
    COLPTR,
    DST_TYPE,
    EDGE_END,
    EDGE_START,
    FIRST_LABEL,
    NODE_END,
    NODE_START,
    NODE_TYPE,
    NUM_EDGES,
    RELATION,
    ROW,
    ROW_BYTES,
    SRC_TYPE,
)
from .jit import kernel, pointer, prefetch, step

Array = np.ndarray
_AHEAD = 32
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_ONE = np.uint64(1)


@step
def _mix(state: np.uint64) -> np.uint64:
    """SplitMix64's output function."""
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))


@step
def _below(state: np.uint64, bound: int) -> np.int64:
    bits = _mix(state)
    if bound < 1 << 16:  # 48 bits leave a bias under 2**-32
        return np.int64(((bits >> np.uint64(16)) * np.uint64(bound)) >> np.uint64(48))
    return np.int64(bits % np.uint64(bound))


@step
def _count(degree: int, fanout: int, replace: bool) -> int:
    if fanout < 0 or degree == 0:
        return degree
    return fanout if replace else min(degree, fanout)


@step
def _choose(
    colptr: Array,
    frontier: Array,
    label: int,
    fanout: int,
    replace: bool,
    state: np.uint64,
    picks: Array,
    targets: Array,
    end: int,
) -> int:
    """Appends the chosen edges' positions and targets. Returns the new end, even if too far."""
    n, address = len(frontier), np.int64(colptr.ctypes.data)
    for i in range(n):
        prefetch(address + 8 * frontier[min(i + _AHEAD, n - 1)])
        first = colptr[frontier[i]]
        degree = colptr[frontier[i] + 1] - first
        count, at = _count(degree, fanout, replace), end
        end += count
        if end > len(picks):
            continue
        for j in range(count):
            targets[at + j] = label + i
        if count == degree and (fanout < 0 or not replace):
            for j in range(count):
                picks[at + j] = first + j
        elif replace:
            for j in range(count):
                state += _GOLDEN
                picks[at + j] = first + _below(state, degree)
        elif degree <= 64:  # Floyd's algorithm, with the picks so far in a bit mask
            taken = np.uint64(0)
            for j in range(count):
                state += _GOLDEN
                last = degree - count + j
                pick = _below(state, last + 1)
                pick = last if (taken >> np.uint64(pick)) & _ONE else pick
                taken |= _ONE << np.uint64(pick)
                picks[at + j] = first + pick
        elif count * count < 16 * degree:  # Floyd's algorithm, searching the picks so far
            for j in range(count):
                state += _GOLDEN
                last = degree - count + j
                pick, repeated = first + _below(state, last + 1), False
                for earlier in range(at, at + j):
                    repeated |= picks[earlier] == pick
                picks[at + j] = first + last if repeated else pick
        else:  # selection sampling: one pass over the neighbours
            for j in range(degree):
                state += _GOLDEN
                if _below(state, degree - j) < end - at:
                    picks[at] = first + j
                    at += 1
    return end


@step
def _load(row: Array, picks: Array, sources: Array, base: int) -> None:
    n, address = len(picks), np.int64(row.ctypes.data)
    for i in range(n):
        prefetch(address + row.itemsize * picks[min(i + 2 * _AHEAD, n - 1)])
        sources[i] = base + row[picks[i]]


@step
def _hash(keys: Array, nodes: Array) -> None:
    """Replaces node numbers by the slots that they have, or now claim, in `keys`."""
    n, address, mask = len(nodes), np.int64(keys.ctypes.data), len(keys) - 1
    for i in range(n):
        prefetch(address + 8 * (np.int64(_mix(np.uint64(nodes[min(i + _AHEAD, n - 1)]))) & mask))
        slot = np.int64(_mix(np.uint64(nodes[i]))) & mask
        while keys[slot] != 0 and keys[slot] != nodes[i] + 1:
            slot = (slot + 1) & mask
        keys[slot] = nodes[i] + 1
        nodes[i] = slot


@step
def _relabel(sources: Array, labels: Array, slots: Array, end: int, label: int) -> int:
    """Replaces slots by batch-local labels, and appends the new ones to `slots`. No branches."""
    n, address = len(sources), np.int64(labels.ctypes.data)
    for i in range(n):
        prefetch(address + 4 * sources[min(i + _AHEAD, n - 1)])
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
def _ids(slots: Array, keys: Array, base: int, out: Array) -> None:
    for i in range(len(slots)):
        out[i] = (keys[slots[i]] - 1 if len(keys) else slots[i]) - base


@kernel(
    "int64(int64[:, ::1], int64[:, ::1], boolean, uint64, int64[::1], int64[:, ::1], int64,"
    " int64[::1], int64[::1], int64[::1], int64[::1], int32[::1], int32[::1], int64[::1])"
)
def sample(
    relations: Array,
    fanouts: Array,
    replace: bool,
    key: np.uint64,
    bases: Array,
    segments: Array,
    seeded: int,
    nodes: Array,
    slots: Array,
    picks: Array,
    sources: Array,
    targets: Array,
    labels: Array,
    keys: Array,
) -> int:
    """Fills `segments` past the first `seeded`, whose ids are in `nodes`.

    `bases[t]` is the number of node type t's first node among all nodes. `labels` is indexed by
    that number, or through the hash table `keys` if it has any size; both are left zeroed.
    Returns 0, or the capacity that the scratch arrays would need to get further.
    """
    counts = np.zeros(len(bases) - 1, np.int64)
    node_end = edge_end = needed = 0
    for s in range(seeded):
        kind, start, node_end = (
            segments[s, NODE_TYPE],
            segments[s, NODE_START],
            segments[s, NODE_END],
        )
        for i in range(start, node_end):
            slots[i] = bases[kind] + nodes[i]
        if len(keys):
            _hash(keys, slots[start:node_end])
        for i in range(node_end - 1, start - 1, -1):  # a repeated seed keeps its first label
            labels[slots[i]] = i - start + 1
        counts[kind] = node_end - start

    room = len(picks) - node_end  # nodes cannot outnumber seeds and edges together
    frontier, s = 0, seeded
    for hop in range(fanouts.shape[1]):
        hop_start = s
        for r in range(len(relations)):
            relation, segment = relations[r], segments[s]
            src, dst = relation[SRC_TYPE], relation[DST_TYPE]
            colptr = carray(pointer(relation[COLPTR]), bases[dst + 1] - bases[dst] + 1, np.int64)
            start = edge_end
            for f in range(frontier, hop_start):
                if segments[f, NODE_TYPE] == dst and fanouts[r, hop] != 0:
                    key = _mix(key + _GOLDEN)
                    edge_end = _choose(
                        colptr,
                        nodes[segments[f, NODE_START] : segments[f, NODE_END]],
                        segments[f, FIRST_LABEL],
                        fanouts[r, hop],
                        replace,
                        key,
                        picks[:room],
                        targets,
                        edge_end,
                    )
            if edge_end > room:
                needed = edge_end + len(picks) - room
                break
            chosen, found = picks[start:edge_end], sources[start:edge_end]
            row, size = pointer(relation[ROW]), relation[NUM_EDGES]
            if relation[ROW_BYTES] == 4:
                _load(carray(row, size, np.int32), chosen, found, bases[src])
            else:
                _load(carray(row, size, np.int64), chosen, found, bases[src])
            if len(keys):
                _hash(keys, found)
            before, node_end = node_end, _relabel(found, labels, slots, node_end, counts[src])
            _ids(slots[before:node_end], keys, bases[src], nodes[before:node_end])
            segment[NODE_TYPE], segment[RELATION], segment[FIRST_LABEL] = src, r, counts[src]
            segment[NODE_START], segment[NODE_END] = before, node_end
            segment[EDGE_START], segment[EDGE_END] = start, edge_end
            counts[src] += node_end - before
            s += 1
        if needed:
            break
        frontier = hop_start

    if 16 * node_end > len(labels):  # most cache lines are dirty, so a sweep is faster
        labels[:] = 0
        keys[:] = 0
    else:
        for slot in slots[:node_end]:
            labels[slot] = 0
            if len(keys):
                keys[slot] = 0
    return needed


@step
def _append(values: Array, address: int, at: int) -> None:
    out = carray(pointer(address + 8 * at), len(values), np.int64)
    for i in range(len(values)):
        out[i] = values[i]


@kernel(
    "void(int64[:, ::1], int64[::1], int64[::1], int64[::1], int32[::1], int64[::1], int64[:, ::1])"
)
def collect(
    segments: Array,
    nodes: Array,
    picks: Array,
    sources: Array,
    targets: Array,
    node_out: Array,
    edge_out: Array,
) -> None:
    """Joins the segments by type, at the addresses of each type's ids and (row, col, position)."""
    done = np.zeros(len(edge_out), np.int64)
    for segment in segments:
        ids = nodes[segment[NODE_START] : segment[NODE_END]]
        _append(ids, node_out[segment[NODE_TYPE]], segment[FIRST_LABEL])
        r, start, end = segment[RELATION], segment[EDGE_START], segment[EDGE_END]
        if end > start:
            _append(sources[start:end], edge_out[r, 0], done[r])
            _append(targets[start:end], edge_out[r, 1], done[r])
            _append(picks[start:end], edge_out[r, 2], done[r])
            done[r] += end - start
