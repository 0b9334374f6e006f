"""Neighbour sampling on the host, over any number of edge types, in one call that holds no GIL.

A segment is what one hop finds through one edge type; the seeds of each node type are segments
too. Segments lie one after another in the scratch arrays, and the nodes that one hop adds are the
next hop's frontier. A hop picks edges, reads their sources and labels those in three separate
passes, so that each pass can prefetch what it will read.

A relation is an edge type's row in the table of `columns.py`, with its arrays' addresses. A
node's number is its id plus `bases[its type]`, and its bucket is its index in `labels`. In
disjoint sampling, its group is the position of the seed that it was reached from.

Hot loops index with `np.uint64`, which spares numba's check for a negative index.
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
from .jit import PREFETCH_DISTANCE, Array, kernel, pointer, prefetch, subroutine
from .labels import claim_buckets, clear_labels, label_in_order, relabel
from .pick import pick_edges
from .rng import RNG_INCREMENT, mix


@subroutine
def _take_plus_offset(values: Array, positions: Array, out: Array, offset: int) -> None:
    """Sets `out` to `values[positions] + offset`."""
    count, address = len(positions), np.int64(values.ctypes.data)
    for i in range(count):
        coming = positions[np.uint64(min(i + 2 * PREFETCH_DISTANCE, count - 1))]
        prefetch(address + values.itemsize * coming)
        out[i] = offset + values[np.uint64(positions[i])]


@subroutine
def _edge_times(relation: Array, temporal_mode: bool | None) -> Array | None:
    """Returns an edge type's times: empty if it has none, and None unless sampling is temporal."""
    if temporal_mode is None:
        return None
    size = relation[NUM_EDGES] if relation[TIMES] else 0
    return carray(pointer(relation[TIMES]), size, np.int64)  # type: ignore[no-any-return]


@subroutine
def _edge_weights(relation: Array, is_weighted: bool | None) -> Array | None:
    """Returns an edge type's weights: empty if it has none, and None in unweighted sampling."""
    if is_weighted is None:
        return None
    size = relation[NUM_EDGES] if relation[WEIGHTS] else 0
    return carray(pointer(relation[WEIGHTS]), (2, size), np.float64)  # type: ignore[no-any-return]


def _sample_segments(
    relations: Array,
    fanouts: Array,
    replace: bool,
    rng_seed: np.uint64,
    bases: Array,
    segments: Array,
    num_seed_segments: int,
    nodes: Array,
    buckets: Array,
    picks: Array,
    sources: Array,
    targets: Array,
    labels: Array,
    hash_table: Array,
    groups: Array,
    time_limits: Array,
    window_starts: Array,
    group_shift: int | None,
    takes_latest: bool | None,
    is_weighted: bool | None,
) -> int:
    """Samples one batch. Returns 0, or the capacity that the scratch arrays need to get further.

    `relations` and `segments` are the tables of `columns.py`. The seeds' segments are filled in
    already, and their ids are at the start of `nodes`. `fanouts` has a row per edge type and a
    column per hop. `bases[t]` is the number of nodes in the node types before type t.

    For each sampled node, `nodes` gets its id. For each sampled edge, `picks` gets its position in
    the graph, and `sources` and `targets` get the labels of its ends. `buckets`, `labels` and
    `hash_table` are working space (see `labels.py`), and the last two are left zeroed.

    The last three arguments are None unless their mode is in use. In disjoint sampling, `groups`
    gets the position of each node's seed, and `group_shift` is the bit of a node's number at which
    that position starts. In temporal sampling, `time_limits` has each seed's time,
    `window_starts` is empty or has the earliest time that it sees, and `takes_latest` says whether
    the strategy is "last".
    """
    node_counts = np.zeros(len(bases) - 1, np.int64)
    node_end = edge_end = needed = 0
    for seeds in segments[:num_seed_segments]:
        node_type, node_start, node_end = seeds[NODE_TYPE], seeds[NODE_START], seeds[NODE_END]
        for i in range(node_start, node_end):
            buckets[i] = bases[node_type] + nodes[i]
            if group_shift is not None:
                buckets[i] |= i << group_shift
                groups[i] = i
        claim_buckets(hash_table, buckets[node_start:node_end])
        label_in_order(buckets[node_start:node_end], labels)
        node_counts[node_type] = node_end - node_start

    edge_room = len(picks) - node_end  # so the nodes fit too, as each is a seed or an edge's source
    marks = np.zeros(1024, np.int32)  # enough for most nodes' edges, and it stays in the cache
    frontier_start, num_segments = 0, num_seed_segments
    for hop in range(fanouts.shape[1]):
        frontier_end = num_segments
        for edge_type in range(len(relations)):
            relation, fanout = relations[edge_type], fanouts[edge_type, hop]
            src, dst = relation[SRC_TYPE], relation[DST_TYPE]
            colptr = carray(pointer(relation[COLPTR]), bases[dst + 1] - bases[dst] + 1, np.int64)
            row_pointer, num_edges = pointer(relation[ROW]), relation[NUM_EDGES]
            edge_start = edge_end

            # Pick edges for each frontier segment of the target type, and read their sources.
            for index in range(frontier_start, frontier_end):
                frontier = segments[index]
                if frontier[NODE_TYPE] != dst or fanout == 0:
                    continue
                rng_seed = mix(rng_seed + RNG_INCREMENT)
                first_node, first_edge = frontier[NODE_START], edge_end
                edge_end = pick_edges(
                    colptr,
                    nodes[first_node : frontier[NODE_END]],
                    frontier[FIRST_LABEL],
                    fanout,
                    replace,
                    rng_seed,
                    picks[:edge_room],
                    targets,
                    edge_end,
                    marks,
                    _edge_times(relation, takes_latest),
                    time_limits,
                    window_starts,
                    groups[first_node : frontier[NODE_END]],
                    bool(takes_latest),
                    _edge_weights(relation, is_weighted),
                )
                if edge_end > edge_room:
                    continue
                picked, found = picks[first_edge:edge_end], sources[first_edge:edge_end]
                if relation[ROW_BYTES] == 4:
                    narrow_row = carray(row_pointer, num_edges, np.int32)
                    _take_plus_offset(narrow_row, picked, found, bases[src])
                else:
                    wide_row = carray(row_pointer, num_edges, np.int64)
                    _take_plus_offset(wide_row, picked, found, bases[src])
                if group_shift is not None:  # a source joins the group of its target
                    label_to_position = first_node - frontier[FIRST_LABEL]
                    for edge in range(first_edge, edge_end):
                        sources[edge] |= groups[label_to_position + targets[edge]] << group_shift
            if edge_end > edge_room:
                needed = edge_end + len(picks) - edge_room
                break

            # Label the sources. Those that had no label yet are the new segment's nodes.
            found, node_start = sources[edge_start:edge_end], node_end
            claim_buckets(hash_table, found)
            node_end = relabel(found, labels, buckets, node_start, node_counts[src])
            base = bases[src]
            for at in range(np.uint64(node_start), np.uint64(node_end)):
                number = hash_table[buckets[at]] - 1 if len(hash_table) else buckets[at]
                if group_shift is not None:
                    groups[at] = number >> group_shift
                    number &= ~(-1 << group_shift)
                nodes[at] = number - base

            segment = segments[num_segments]
            segment[NODE_TYPE], segment[RELATION] = src, edge_type
            segment[FIRST_LABEL] = node_counts[src]
            segment[NODE_START], segment[NODE_END] = node_start, node_end
            segment[EDGE_START], segment[EDGE_END] = edge_start, edge_end
            node_counts[src] += node_end - node_start
            num_segments += 1
        if needed:
            break
        frontier_start = frontier_end
    clear_labels(buckets[:node_end], labels, hash_table)
    return needed


@cache
def sampling_kernel(is_disjoint: bool, is_temporal: bool, is_weighted: bool) -> Callable[..., int]:
    """Returns `_sample_segments`, compiled for one combination of modes."""
    group_shift_type = "int64" if is_disjoint else "none"
    takes_latest_type = "boolean" if is_temporal else "none"
    is_weighted_type = "boolean" if is_weighted else "none"
    signature = (
        "int64(int64[:, ::1], int64[:, ::1], boolean, uint64, int64[::1], int64[:, ::1], int64,"
        " int64[::1], int64[::1], int64[::1], int64[::1], int32[::1], int32[::1], int64[::1],"
        " int64[::1], int64[::1], int64[::1],"
        f" {group_shift_type}, {takes_latest_type}, {is_weighted_type})"
    )
    modes = {"disjoint": is_disjoint, "temporal": is_temporal, "weighted": is_weighted}
    in_use = ", ".join(mode for mode, is_used in modes.items() if is_used)
    return kernel(signature, f"{in_use or 'uniform'} neighbour sampling")(_sample_segments)


@subroutine
def _write_at(values: Array, address: int, position: int) -> None:
    """Copies `values` into the int64 array at `address`, from `position` on."""
    out = carray(pointer(address + 8 * position), len(values), np.int64)
    for i in range(len(values)):
        out[i] = values[i]


@kernel(
    "void(int64[:, ::1], int64[::1], int64[::1], int64[::1], int64[::1], int32[::1],"
    " int64[:, ::1], int64[:, ::1])",
    "collecting a sample's ids",
)
def collect(
    segments: Array,
    nodes: Array,
    groups: Array,
    picks: Array,
    sources: Array,
    targets: Array,
    node_outputs: Array,
    edge_outputs: Array,
) -> None:
    """Copies a sample from the scratch arrays into tensors for each node type and edge type.

    `node_outputs` has a row per node type, with the addresses for its ids and its groups.
    `edge_outputs` has a row per edge type, with the addresses for its sources, targets and edge
    ids, and then the address and length of an array that maps an edge's position to its id. If that
    address is 0, the positions are the ids.
    """
    edges_written = np.zeros(len(edge_outputs), np.int64)
    for segment in segments:
        ids_out, groups_out = node_outputs[segment[NODE_TYPE]]
        start, end = segment[NODE_START], segment[NODE_END]
        _write_at(nodes[start:end], ids_out, segment[FIRST_LABEL])
        if len(groups):
            _write_at(groups[start:end], groups_out, segment[FIRST_LABEL])

        edge_type, start, end = segment[RELATION], segment[EDGE_START], segment[EDGE_END]
        if end <= start:
            continue
        sources_out, targets_out, edges_out, id_map_address, num_edges = edge_outputs[edge_type]
        position = edges_written[edge_type]
        _write_at(sources[start:end], sources_out, position)
        _write_at(targets[start:end], targets_out, position)
        if id_map_address:
            id_map = carray(pointer(id_map_address), num_edges, np.int64)
            out = carray(pointer(edges_out + 8 * position), end - start, np.int64)
            _take_plus_offset(id_map, picks[start:end], out, 0)
        else:
            _write_at(picks[start:end], edges_out, position)
        edges_written[edge_type] += end - start
