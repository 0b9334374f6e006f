"""Answers which pairs of nodes are edges, and which edge types reverse each other."""

from functools import partial

import numpy as np

from ..._keys import EdgeType, are_twins, end_types
from ..._memo import memos_of
from .topology import Topology

_LONGEST_SCAN = 512  # edges into one node. More than these get an index
_PROBES = 2048  # the pairs from which a share is estimated
_NEARLY_ALL = 0.9


class EdgeFinder:
    """Looks pairs up among the edges of one type, which need not be in the graph."""

    def __init__(self, topology: Topology, edge_type: EdgeType, indexes_hubs: bool) -> None:
        from ..._kernels.links import edge_finder

        self._csc = topology.csc.get(edge_type)
        if self._csc is None:
            return
        colptr, row = (array.numpy() for array in self._csc)
        self._kernel = edge_finder(row.dtype.name)
        hubs = np.flatnonzero(np.diff(colptr) > _LONGEST_SCAN) if indexes_hubs else colptr[:0]
        starts = np.append(0, np.cumsum(colptr[hubs + 1] - colptr[hubs])).astype(np.int64)
        by_source = np.empty(starts[-1], np.uint32)
        for hub, start, end in zip(hubs, starts, starts[1:], strict=False):
            by_source[start:end] = row[colptr[hub] : colptr[hub + 1]].argsort(kind="stable")
        self._index = hubs, starts, by_source

    def positions(self, sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Where each pair's earliest edge is in the topology, or -1. All ids must be in range."""
        positions = np.full(len(sources), -1, np.int64)
        if self._csc is not None:
            ends = (np.require(ids, np.int64, ["C", "W"]) for ids in (sources, targets))
            self._kernel(*(array.numpy() for array in self._csc), *self._index, *ends, positions)
        return positions


def finder_of(topology: Topology, edge_type: EdgeType) -> EdgeFinder:
    """The finder for use in every batch. Loaders that share a topology share its index."""
    make = partial(EdgeFinder, topology, edge_type, indexes_hubs=True)
    return memos_of(topology).get(f"finder of {edge_type}", None, make)


def are_edges(
    topology: Topology, edge_type: EdgeType, sources: np.ndarray, targets: np.ndarray
) -> np.ndarray:
    """Which of a few pairs are edges of `edge_type`."""
    return EdgeFinder(topology, edge_type, indexes_hubs=False).positions(sources, targets) >= 0


def share_of_edges(
    topology: Topology, edge_type: EdgeType, sources: np.ndarray, targets: np.ndarray
) -> float:
    """Estimates which share of the given pairs are edges of `edge_type`."""
    chosen = probes(len(sources))
    if not len(chosen):
        return 0.0
    return float(are_edges(topology, edge_type, sources[chosen], targets[chosen]).mean())


def is_reverse(topology: Topology, edge_type: EdgeType, other: EdgeType) -> bool:
    """Whether `edge_type` holds the edges of `other` turned round, and so gives them away.

    A type that is its own reverse is undirected.
    """
    if end_types(edge_type) != end_types(other)[::-1]:
        return False
    # Either may have lost some edges to a split.
    return are_twins(edge_type, other) or any(
        _mirrored_share(topology, part, whole) > _NEARLY_ALL
        for part, whole in {(edge_type, other), (other, edge_type)}
    )


def _mirrored_share(topology: Topology, part: EdgeType, whole: EdgeType) -> float:
    """Estimates which share of the edges of `part` are in `whole` when they are turned round."""
    if part not in topology.csc:
        return 0.0
    colptr, row = (array.numpy() for array in topology.csc[part])
    positions = probes(len(row))
    sources, targets = row[positions], colptr.searchsorted(positions, "right") - 1
    if part == whole:  # a loop is its own mirror image, in a directed graph too
        sources, targets = sources[sources != targets], targets[sources != targets]
    return share_of_edges(topology, whole, targets, sources)


def probes(count: int) -> np.ndarray:
    """Positions below `count`: all of them, or the same random few every time."""
    if count <= _PROBES:
        return np.arange(count)
    return np.random.default_rng(0).integers(count, size=_PROBES)
