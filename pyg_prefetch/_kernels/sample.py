"""Neighbour sampling over any number of edge types, in one call that holds no GIL.

A *segment* is what one hop finds through one edge type; the seeds of each node type are segments
too. Segments lie one after another in the scratch arrays, and the nodes that one hop adds are the
next hop's frontier. Each hop makes three passes, so that each can prefetch what it will read.
"""

from collections.abc import Callable
from functools import cache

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
    TIMES,
    WEIGHTS,
)
from .jit import kernel, pointer, prefetch, step
from .labels import claim, clear, label_in_order, relabel
from .pick import AHEAD, GOLDEN, choose, mix

Array = np.ndarray


@step
def _load(row: Array, picks: Array, sources: Array, base: int) -> None:
    n, address = len(picks), np.int64(row.ctypes.data)
    for i in range(n):
        prefetch(address + row.itemsize * picks[min(i + 2 * AHEAD, n - 1)])
        sources[i] = base + row[picks[i]]


@step
def _times(relation: Array, is_temporal: bool | None) -> Array | None:
    if is_temporal is None:
        return None
    return carray(pointer(relation[TIMES]), relation[NUM_EDGES] * (relation[TIMES] != 0), np.int64)  # type: ignore[no-any-return]


@step
def _weights(relation: Array, is_weighted: bool | None) -> Array | None:
    if is_weighted is None:
        return None
    size = relation[NUM_EDGES] * (relation[WEIGHTS] != 0)
    return carray(pointer(relation[WEIGHTS]), (2, size), np.float64)  # type: ignore[no-any-return]


def _sample(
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
    groups: Array,
    limits: Array,
    shift: int | None,
    latest: bool | None,
    is_weighted: bool | None,
) -> int:
    """Fills `segments` past the first `seeded`, whose ids are in `nodes`.

    `bases[t]` is the number of node type t's first node among all nodes. `labels` and `keys` are
    left zeroed. Returns 0, or the capacity that the scratch arrays would need to get further.

    The last three are None unless their mode is in use. Disjoint: `groups` gets the position of
    each node's seed, which `shift` moves past the node's number. Temporal: `limits` has each
    seed's time, and `latest` is the strategy.
    """
    counts = np.zeros(len(bases) - 1, np.int64)
    node_end = edge_end = needed = 0
    for s in range(seeded):
        kind, start = segments[s, NODE_TYPE], segments[s, NODE_START]
        node_end = segments[s, NODE_END]
        for i in range(start, node_end):
            slots[i] = bases[kind] + nodes[i]
            if shift is not None:
                slots[i], groups[i] = slots[i] | i << shift, i
        claim(keys, slots[start:node_end])
        label_in_order(slots[start:node_end], labels)
        counts[kind] = node_end - start

    room = len(picks) - node_end  # nodes cannot outnumber seeds and edges together
    frontier, s = 0, seeded
    for hop in range(fanouts.shape[1]):
        hop_start = s
        for r in range(len(relations)):
            relation, segment = relations[r], segments[s]
            src, dst = relation[SRC_TYPE], relation[DST_TYPE]
            colptr = carray(pointer(relation[COLPTR]), bases[dst + 1] - bases[dst] + 1, np.int64)
            row, size, start = pointer(relation[ROW]), relation[NUM_EDGES], edge_end
            for f in range(frontier, hop_start):
                if segments[f, NODE_TYPE] != dst or fanouts[r, hop] == 0:
                    continue
                key, begin = mix(key + GOLDEN), edge_end
                first, last = segments[f, NODE_START], segments[f, NODE_END]
                edge_end = choose(
                    colptr,
                    nodes[first:last],
                    segments[f, FIRST_LABEL],
                    fanouts[r, hop],
                    replace,
                    key,
                    picks[:room],
                    targets,
                    edge_end,
                    _times(relation, latest),
                    limits,
                    groups[first:last],
                    bool(latest),
                    _weights(relation, is_weighted),
                )
                if edge_end > room:
                    continue
                chosen, found = picks[begin:edge_end], sources[begin:edge_end]
                if relation[ROW_BYTES] == 4:
                    _load(carray(row, size, np.int32), chosen, found, bases[src])
                else:
                    _load(carray(row, size, np.int64), chosen, found, bases[src])
                if shift is not None:
                    for e in range(begin, edge_end):
                        sources[e] |= groups[first + targets[e] - segments[f, FIRST_LABEL]] << shift
            if edge_end > room:
                needed = edge_end + len(picks) - room
                break
            found = sources[start:edge_end]
            claim(keys, found)
            before, node_end = node_end, relabel(found, labels, slots, node_end, counts[src])
            for i in range(before, node_end):
                number = keys[slots[i]] - 1 if len(keys) else slots[i]
                if shift is not None:
                    groups[i], number = number >> shift, number & ~(-1 << shift)
                nodes[i] = number - bases[src]
            segment[NODE_TYPE], segment[RELATION], segment[FIRST_LABEL] = src, r, counts[src]
            segment[NODE_START], segment[NODE_END] = before, node_end
            segment[EDGE_START], segment[EDGE_END] = start, edge_end
            counts[src] += node_end - before
            s += 1
        if needed:
            break
        frontier = hop_start
    clear(slots[:node_end], labels, keys)
    return needed


@cache
def sampler(is_disjoint: bool, is_temporal: bool, is_weighted: bool) -> Callable[..., int]:
    """`_sample`, compiled for one mode."""
    modes = zip(
        (is_disjoint, is_temporal, is_weighted), ("int64", "boolean", "boolean"), strict=True
    )
    return kernel(
        "int64(int64[:, ::1], int64[:, ::1], boolean, uint64, int64[::1], int64[:, ::1], int64,"
        " int64[::1], int64[::1], int64[::1], int64[::1], int32[::1], int32[::1], int64[::1],"
        f" int64[::1], int64[::1], {', '.join(kind if used else 'none' for used, kind in modes)})"
    )(_sample)


@step
def _append(values: Array, address: int, at: int) -> None:
    out = carray(pointer(address + 8 * at), len(values), np.int64)
    for i in range(len(values)):
        out[i] = values[i]


@kernel(
    "void(int64[:, ::1], int64[::1], int64[::1], int64[::1], int64[::1], int32[::1],"
    " int64[:, ::1], int64[:, ::1])"
)
def collect(
    segments: Array,
    nodes: Array,
    groups: Array,
    picks: Array,
    sources: Array,
    targets: Array,
    node_out: Array,
    edge_out: Array,
) -> None:
    """Joins the segments by type, at each type's addresses: (id, group), (row, col, edge).

    The edges are positions, unless a fourth address, then a size, give their ids by position.
    """
    done = np.zeros(len(edge_out), np.int64)
    for segment in segments:
        kind, start, end = segment[NODE_TYPE], segment[NODE_START], segment[NODE_END]
        _append(nodes[start:end], node_out[kind, 0], segment[FIRST_LABEL])
        if len(groups):
            _append(groups[start:end], node_out[kind, 1], segment[FIRST_LABEL])
        r, start, end = segment[RELATION], segment[EDGE_START], segment[EDGE_END]
        if end > start:
            _append(sources[start:end], edge_out[r, 0], done[r])
            _append(targets[start:end], edge_out[r, 1], done[r])
            if edge_out[r, 3]:
                ids = carray(pointer(edge_out[r, 3]), edge_out[r, 4], np.int64)
                out = carray(pointer(edge_out[r, 2] + 8 * done[r]), end - start, np.int64)
                _load(ids, picks[start:end], out, 0)
            else:
                _append(picks[start:end], edge_out[r, 2], done[r])
            done[r] += end - start
