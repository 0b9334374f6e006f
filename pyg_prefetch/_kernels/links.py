"""For link loaders: finds pairs of nodes among a graph's edges, and removes them from a sample.

An edge's position is its place among the graph's edges, which are sorted by target. In disjoint
sampling each link has a subgraph of its own, or group, and a pair is removed only from that.
"""

from collections.abc import Callable
from functools import cache

import numpy as np

from .jit import Array, kernel, prefetch, subroutine
from .labels import find_bucket, upper_bound


def _find_edges(
    colptr: Array,
    row: Array,
    hubs: Array,
    hub_starts: Array,
    by_source: Array,
    sources: Array,
    targets: Array,
    positions: Array,
) -> None:
    """Writes to `positions` where each pair's first edge is in `row`, or -1 if it has none.

    A target's edges are scanned, unless it is among the ascending `hubs`. Those of hub i are listed
    in the order of their sources, as offsets from its first, from `by_source[hub_starts[i]]` on.
    """
    colptr_address, row_address = np.int64(colptr.ctypes.data), np.int64(row.ctypes.data)
    last = len(targets) - 1
    for i in range(len(targets)):
        prefetch(colptr_address + 8 * targets[min(i + 16, last)])
        prefetch(row_address + row.itemsize * colptr[targets[min(i + 8, last)]])
        first, source = colptr[targets[i]], sources[i]
        column = row[first : colptr[targets[i] + 1]]
        positions[i] = -1

        hub = upper_bound(hubs, 0, len(hubs), targets[i]) - 1
        if hub >= 0 and hubs[hub] == targets[i]:
            offsets = by_source[hub_starts[hub] : hub_starts[hub + 1]]
            low, high = 0, len(offsets) - 1
            while low < high:
                middle = (low + high) >> 1
                if column[offsets[middle]] < source:
                    low = middle + 1
                else:
                    high = middle
            if column[offsets[low]] == source:
                positions[i] = first + offsets[low]
            continue

        is_edge = False
        for offset in range(len(column)):  # with no early exit, so that it is vectorised
            is_edge |= column[offset] == source
        if is_edge:
            offset = 0
            while column[offset] != source:
                offset += 1
            positions[i] = first + offset


@cache
def edge_finder(row_dtype: str) -> Callable[..., None]:
    signature = (
        f"void(int64[::1], {row_dtype}[::1], int64[::1], int64[::1], uint32[::1], int64[::1],"
        " int64[::1], int64[::1])"
    )
    return kernel(signature, f"looking pairs up among edges with {row_dtype} ids")(_find_edges)


@subroutine
def _hash_pairs(pairs: Array, id_bits: int) -> tuple[Array, Array]:
    """Returns a hash table of the pairs' targets, and one of the whole pairs.

    A target is entered with its group. A pair is entered as its target's bucket and its source.
    """
    size = 2
    while size < 4 * pairs.shape[1]:
        size *= 2
    target_table, pair_table = np.zeros(size, np.int64), np.zeros(size, np.int64)
    for i in range(pairs.shape[1]):
        source, target, group = pairs[0, i], pairs[1, i], pairs[2, i]
        target_entry = (group << id_bits) | target
        target_bucket = find_bucket(target_table, target_entry)
        target_table[target_bucket] = target_entry + 1
        pair_entry = (target_bucket << id_bits) | source
        pair_table[find_bucket(pair_table, pair_entry)] = pair_entry + 1
    return target_table, pair_table


def _remove_pairs(
    sources: Array,
    targets: Array,
    positions: Array,
    source_ids: Array,
    target_ids: Array,
    target_seeds: Array,
    seed_groups: Array,
    pairs: Array,
    id_bits: int,
    edge_times: Array,
    link_times: Array,
) -> int:
    """Moves the edges that stay to the front of the first three arrays, and returns their number.

    `sources` and `targets` hold labels, and `source_ids` and `target_ids` the id for each label.
    A label beyond those belongs to no pair. The rows of `pairs` are sources, targets and groups,
    and no id has more than `id_bits` bits.

    A group is an entry of the batch's `batch` vector, and a pair is removed only from its own. An
    edge is in the group `seed_groups[target_seeds[its target]]`, or in 0 if those two are empty.
    Unless `edge_times` is empty, an edge stays if the time at its position in the sorted graph is
    before the entry of `link_times` for its group.
    """
    target_table, pair_table = _hash_pairs(pairs, id_bits)
    kept, last_target, target_bucket, group = 0, -1, -1, 0
    for edge in range(len(sources)):
        source, target, position = sources[edge], targets[edge], positions[edge]
        if target != last_target:  # a target's edges lie together, so it is looked up once
            last_target, target_bucket = target, -1
            if target < len(target_ids):
                group = seed_groups[target_seeds[target]] if len(seed_groups) else 0
                bucket = find_bucket(target_table, (group << id_bits) | target_ids[target])
                target_bucket = bucket if target_table[bucket] else -1
        if target_bucket >= 0 and source < len(source_ids):
            bucket = find_bucket(pair_table, (target_bucket << id_bits) | source_ids[source])
            if pair_table[bucket]:
                is_history = len(edge_times) > 0 and edge_times[position] < link_times[group]
                if not is_history:
                    continue
        at = np.uint64(kept)
        sources[at], targets[at], positions[at] = source, target, position
        kept += 1
    return kept


@cache
def pair_remover(target_dtype: str) -> Callable[..., int]:
    """`target_dtype` is "int64" for induced subgraphs, and otherwise "int32"."""
    signature = (
        f"int64(int64[::1], {target_dtype}[::1], int64[::1], int64[::1], int64[::1], int64[::1],"
        " int64[::1], int64[:, ::1], int64, int64[::1], int64[::1])"
    )
    return kernel(signature, "exclude_seed_edges")(_remove_pairs)
