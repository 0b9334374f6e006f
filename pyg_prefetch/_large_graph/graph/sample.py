"""The values that go into an engine, and the one that comes out."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ..._keys import EdgeType, NodeType

_EMPTY: Any = {}  # a default that is never written to


class SampleSpec(NamedTuple):
    """The settings of neighbour sampling, as the engines read them."""

    fanouts: np.ndarray  # a row per edge type and a column per hop
    replace: bool
    subgraph_type: str = "directional"
    keep_orig_edges: bool = False  # whether a bidirectional sample keeps its `directed` edges too
    disjoint: bool = False  # always true if the graph has times
    latest: bool = False  # whether the temporal strategy is "last"
    time_window: int | float | None = None  # how much older than its seed a neighbour may be


class Removal(NamedTuple):
    """From which edge types `exclude_seed_edges` removes a batch's scored pairs."""

    forward: tuple[EdgeType, ...]  # those that lose the edges from a pair's source to its target
    backward: tuple[EdgeType, ...]  # those that lose the edges from its target to its source
    only_edges: bool  # whether a pair counts only if it is an edge of the links' own type

    @property
    def edge_types(self) -> set[EdgeType]:
        return {*self.forward, *self.backward}

    def as_edges(self, edge_type: EdgeType, pairs: np.ndarray) -> np.ndarray:
        """`pairs`, whose first rows are sources and targets, as the edges that one type loses."""
        parts = [pairs if edge_type in self.forward else pairs[:, :0]]
        if edge_type in self.backward:
            parts.append(pairs[[1, 0, *range(2, len(pairs))]])
        return np.ascontiguousarray(np.concatenate(parts, axis=1))


class ScoredPairs(NamedTuple):
    """The links and negatives of one batch, for a link loader with `exclude_seed_edges`.

    That option removes the edges between them from the batch, as they give the answer away.
    """

    link_type: EdgeType
    removal: Removal
    # The rows are the sources' ids, the targets' ids, and their entries in `batch` or else zeros.
    pairs: np.ndarray
    # Each link's time, as an int64 of the same order. An edge whose own time is earlier stays.
    link_times: np.ndarray | None


class Seeds(NamedTuple):
    """The nodes from which one batch is sampled. For links, they are the links' ends."""

    ids: dict[NodeType, Tensor]
    rng_seed: int
    metadata: tuple[Any, ...]  # as in PyG's sampler output
    # These three have an entry per seed, counted across all node types. Times are int64 ordinals.
    limits: np.ndarray | None = None  # the latest time that the seed may see
    groups: np.ndarray | None = None  # its entry in PyG's `batch` vector, if not its position
    earliest: np.ndarray | None = None  # the earliest time that it may see, if there is a window
    scored: ScoredPairs | None = None  # if their edges are to be left out


class Gaps(NamedTuple):
    """Where the padding lies among the nodes, or the edges, of one type in a padded sample."""

    mask: Tensor  # true for what is real
    spans: list[tuple[int, int]]  # the start and length of each run of padding
    positions: Tensor | None = None  # every position in those spans, if the sample is on a GPU


class Padding(NamedTuple):
    """What `pad=True` has added to a sample."""

    size: Hashable  # equal for two samples of a loader exactly if their padded shapes are
    nodes: dict[NodeType, Gaps]
    edges: dict[EdgeType, Gaps]


class Sample(NamedTuple):
    """The ids of one batch's nodes and edges, by type. It holds no features."""

    node_ids: dict[NodeType, Tensor]
    edge_index: dict[EdgeType, Tensor]  # positions in `node_ids`
    edge_ids: dict[EdgeType, Tensor]  # a type is missing if its edges were made bidirectional
    nodes_per_hop: dict[NodeType, list[int]] = _EMPTY  # empty if the algorithm has no hops
    edges_per_hop: dict[EdgeType, list[int]] = _EMPTY
    metadata: tuple[Any, ...] = ()  # what else the sampler's `fields` needs
    groups: dict[NodeType, Tensor] = (
        _EMPTY  # in disjoint sampling, the seed that each node belongs to
    )
    directed: dict[EdgeType, Tensor] = _EMPTY  # `edge_index` before it was made bidirectional
    padding: Padding | None = None
    seed_ids: dict[NodeType, Tensor] | None = None  # if some attribute has rows only for the seeds
