"""Samples ShaDow's subgraphs: for each seed, the one that a few hops around it induce.

The graph's edges are sorted by target, and each target's by source. A subgraph has few nodes, so
they are found in a sorted list, and nothing here is as large as the graph.

A table of edges has a column per edge. Its rows are the labels of the SOURCE and the TARGET, and
the edge's POSITION in the sorted graph.
"""

from collections.abc import Callable
from functools import cache

import numpy as np

from .induce import POSITION, SOURCE, TARGET, with_room
from .jit import Array, kernel, prefetch, subroutine
from .labels import upper_bound
from .rng import mix, pick_few, skip_draws

# A filter by an id's low bits rules out most nodes before a search. It fits the fastest CPU cache.
_FILTER_SIZE = 1 << 14
_EDGES_PER_SEARCH = 12  # a binary search takes about as long as reading so many edges


@subroutine
def _longer(values: Array, count: int, needed: int) -> Array:
    """Grows a full buffer: returns one with over `needed` entries, and the first `count` copied."""
    longer = np.empty(2 * needed + 1, np.int64)
    for i in range(count):
        longer[i] = values[i]
    return longer


@subroutine
def _sort_without_repeats(values: Array) -> int:
    """Moves the distinct `values` to the front in ascending order, and returns their number."""
    gap = 1  # Shell's sort, which is quick for a few values, and quick to compile
    while gap < len(values) // 9:
        gap = 3 * gap + 1
    while gap:
        for i in range(gap, len(values)):
            value, at = values[i], i
            while at >= gap and values[np.uint64(at - gap)] > value:
                values[np.uint64(at)] = values[np.uint64(at - gap)]
                at -= gap
            values[np.uint64(at)] = value
        gap //= 3
    count = 1
    for i in range(1, len(values)):
        values[count] = values[i]
        count += values[count] != values[count - 1]
    return count


@subroutine
def _nodes_around(
    colptr: Array,
    row: Array,
    seeds: Array,
    depth: int,
    fanout: int,
    replace: bool,
    rng_state: np.uint64,
    ptr: Array,
) -> Array:
    """Returns the nodes of all subgraphs in a row, and writes to `ptr` where each one's start."""
    nodes, end = np.empty(32 * len(seeds), np.int64), 0
    for number in range(len(seeds)):
        start = ptr[number] = end
        if end == len(nodes):
            nodes = _longer(nodes, end, end)
        nodes[end] = seeds[number]
        hop_start, end = end, end + 1
        for _ in range(depth):  # as in PyG, a node that is reached twice is expanded twice
            hop_end = end
            for i in range(hop_start, hop_end):
                first = colptr[nodes[i]]
                degree = colptr[nodes[i] + 1] - first
                count = min(degree, fanout)
                if end + count > len(nodes):
                    nodes = _longer(nodes, end, end + count)
                if degree > fanout:
                    pick_few(first, degree, replace, rng_state, nodes[end : end + count])
                    rng_state = skip_draws(rng_state, count)
                else:
                    for j in range(count):
                        nodes[end + j] = first + j
                end += count
            # The hop has picked edges. Looking up all their sources at once overlaps cache misses.
            for i in range(hop_end, end):
                nodes[i] = row[nodes[i]]
            hop_start = hop_end
        end = start + _sort_without_repeats(nodes[start:end])
    ptr[len(seeds)] = end
    return nodes[:end]


@subroutine
def _all_edges_within(colptr: Array, row: Array, nodes: Array, ptr: Array) -> Array:
    """Returns a table of the edges within each subgraph, sorted by target."""
    edges, count = np.empty((3, 2 * len(nodes) + 1), np.int64), 0
    id_filter = np.zeros(_FILTER_SIZE, np.uint8)
    colptr_address, row_address = np.int64(colptr.ctypes.data), np.int64(row.ctypes.data)
    for number in range(len(ptr) - 1):
        start, end = ptr[number], ptr[number + 1]
        for i in range(start, end):
            id_filter[nodes[i] & (_FILTER_SIZE - 1)] = 1
        for target in range(start, end):
            prefetch(colptr_address + 8 * nodes[min(target + 8, len(nodes) - 1)])
            coming = row_address + row.itemsize * colptr[nodes[min(target + 4, len(nodes) - 1)]]
            for line in range(0, 192, 64):
                prefetch(coming + line)
            first, last = colptr[nodes[target]], colptr[nodes[target] + 1]
            if count + last - first >= edges.shape[1]:
                edges = with_room(edges, count, count + last - first)
            first_found = count
            if last - first > _EDGES_PER_SEARCH * (end - start):  # a hub: look for each node
                for source in range(start, end):
                    position = upper_bound(row, first, last, nodes[source] - 1)
                    while position < last and row[position] == nodes[source]:
                        edges[SOURCE, count], edges[POSITION, count] = source, position
                        count, position = count + 1, position + 1
            else:
                for position in range(first, last):
                    node = np.int64(row[np.uint64(position)])
                    if id_filter[np.uint64(node & (_FILTER_SIZE - 1))]:
                        source = upper_bound(nodes, start, end, int(node)) - 1
                        if source >= start and nodes[source] == node:
                            edges[SOURCE, count], edges[POSITION, count] = source, position
                            count += 1
            for i in range(first_found, count):
                edges[TARGET, i] = target
        for i in range(start, end):
            id_filter[nodes[i] & (_FILTER_SIZE - 1)] = 0
    return edges[:, :count]


@subroutine
def _sorted_by_source(edges: Array, node_count: int) -> Array:
    """Returns the table of edges in PyG's order, by a counting sort that keeps ties in order."""
    starts = np.zeros(node_count + 1, np.int64)
    for i in range(edges.shape[1]):
        starts[edges[SOURCE, i] + 1] += 1
    for node in range(node_count):
        starts[node + 1] += starts[node]
    ordered = np.empty((3, edges.shape[1]), np.int64)
    for i in range(edges.shape[1]):
        at = starts[edges[SOURCE, i]]
        starts[edges[SOURCE, i]] += 1
        for line in range(3):
            ordered[line, at] = edges[line, i]
    return ordered


def _sample_nodes(
    colptr: Array,
    row: Array,
    seeds: Array,
    depth: int,
    fanout: int,
    replace: bool,
    rng_seed: np.uint64,
    ptr: Array,
    roots: Array,
) -> Array:
    """Returns the nodes of a subgraph for each seed.

    Subgraph i gets the nodes from `ptr[i]` to `ptr[i + 1]`, with its seed at `roots[i]`.
    """
    nodes = _nodes_around(colptr, row, seeds, depth, fanout, replace, mix(rng_seed), ptr)
    for number in range(len(seeds)):
        roots[number] = upper_bound(nodes, ptr[number], ptr[number + 1], seeds[number]) - 1
    return nodes


def _edges_within(colptr: Array, row: Array, nodes: Array, ptr: Array) -> Array:
    """Returns a table of the edges of the subgraphs that `_sample_nodes` has given."""
    return _sorted_by_source(_all_edges_within(colptr, row, nodes, ptr), len(nodes))


@cache
def shadow_kernel(row_dtype: str) -> tuple[Callable[..., Array], Callable[..., Array]]:
    """Returns `_sample_nodes` and `_edges_within`, compiled for a `row` of "int32" or "int64".

    They are two because numba turns Ctrl-C into a `SystemError` if a kernel returns a tuple.
    """
    graph, purpose = f"int64[::1], {row_dtype}[::1]", f"ShaDow's subgraphs with {row_dtype} ids"
    of_nodes = f"({graph}, int64[::1], int64, int64, boolean, uint64, int64[::1], int64[::1])"
    of_edges = f"({graph}, int64[::1], int64[::1])"
    return kernel(of_nodes, purpose)(_sample_nodes), kernel(of_edges, purpose)(_edges_within)
