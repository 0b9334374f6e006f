"""The values that go into an engine, and the one that comes out."""

from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

# A node or edge type. A homogeneous graph has one of each, both None, like its store.
Key = str | tuple[str, str, str] | None


def ends(edge_type: Key) -> tuple[Key, Key]:
    return (None, None) if edge_type is None else (edge_type[0], edge_type[-1])


class SampleSpec(NamedTuple):
    fanouts: np.ndarray  # a row per edge type and a column per hop
    replace: bool
    subgraph_type: str = "directional"
    keep_orig_edges: bool = False
    disjoint: bool = False  # always, if the graph has times
    latest: bool = False  # whether the temporal strategy is "last"


class Task(NamedTuple):
    indices: np.ndarray  # into the loader's seeds
    key: int  # the same key gives the same sample, on any thread and engine


class Seeds(NamedTuple):
    ids: dict[Key, Tensor]
    key: int
    metadata: tuple[Any, ...]  # as in PyG's sampler output
    # By position among the seeds of all types:
    limits: np.ndarray | None = None  # the latest time that each may see
    groups: np.ndarray | None = None  # its number in `batch`, unless that is the position itself


class Gaps(NamedTuple):
    mask: Tensor  # true for what is real
    spans: list[tuple[int, int]]  # the start and length of each run of padding


class Padding(NamedTuple):
    size: int  # on the ladder
    nodes: dict[Key, Gaps]
    edges: dict[Key, Gaps]


class Sample(NamedTuple):
    """A batch's ids, by type."""

    nodes: dict[Key, Tensor]
    edge_index: dict[Key, Tensor]
    edges: dict[Key, Tensor]  # their ids, where known
    node_counts: dict[Key, list[int]]  # per hop, where known
    edge_counts: dict[Key, list[int]]
    metadata: tuple[Any, ...]
    groups: dict[Key, Tensor]  # in disjoint sampling, the seed that each node belongs to
    directed: dict[Key, Tensor]  # `edge_index` before it was made bidirectional, if asked for
    padding: Padding | None = None
