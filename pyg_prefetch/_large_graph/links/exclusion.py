"""Removes from a link batch the edges between its scored pairs, which would give them away.

That is `exclude_seed_edges`. It works in the host engine's scratch arrays, before the sample is
copied out of them, so that the ids and the counts per hop need no mending.
"""

from collections.abc import Callable, Collection

import numpy as np
import torch

from ..._kernels import columns
from ..._keys import EdgeType, NodeType, are_twins, end_types
from ..._prefetch.memory import Allocate
from ..graph.sample import Removal, Sample, SampleSpec, Seeds
from ..graph.topology import Topology

_NOTHING = np.empty(0, np.int64)


def exclusion_kernel(spec: SampleSpec) -> Callable[..., int]:
    """The kernel that removes edges from samples of this `spec`. The first call compiles it."""
    from ..._kernels.links import pair_remover

    return pair_remover("int64" if spec.subgraph_type == "induced" else "int32")


def types_that_fit(link_type: EdgeType, edge_types: Collection[EdgeType]) -> list[EdgeType]:
    """Those `edge_types` that join the same node types as `link_type`, in either direction."""
    ends = end_types(link_type)
    return [edge_type for edge_type in edge_types if end_types(edge_type) in (ends, ends[::-1])]


def removal_from(edge_types: Collection[EdgeType], link_type: EdgeType) -> Removal:
    """The removal of all scored pairs from `edge_types`, in each direction that fits."""
    ends = end_types(link_type)
    forward = tuple(each for each in edge_types if end_types(each) == ends)
    backward = tuple(each for each in edge_types if end_types(each) == ends[::-1])
    return Removal(forward, backward, only_edges=False)


def may_mix_with_others(covered: Collection[EdgeType], fitting: Collection[EdgeType]) -> bool:
    """Whether `to_bidirectional` may copy edges between `covered` and other `fitting` types.

    If so, removed edges could come back. A type shares edges with its twin. Without one, it shares
    with itself if its ends have one node type, and else with whichever type leads back.
    """
    for edge_type in fitting:
        source_type, target_type = end_types(edge_type)
        twins = [other for other in fitting if are_twins(edge_type, other)]
        if not twins and source_type != target_type:
            return len(covered) < len(fitting)
        if any((twin in covered) != (edge_type in covered) for twin in twins):
            return True
    return False


class Exclusion:
    """Removes the edges that join the scored pairs of one batch's `seeds`."""

    def __init__(self, topology: Topology, spec: SampleSpec, seeds: Seeds) -> None:
        assert seeds.scored is not None
        self._topology, self._scored = topology, seeds.scored
        self._remove_pairs = exclusion_kernel(spec)
        self._seed_ids, self._seed_types = seeds.ids, len(seeds.ids)
        self._seed_groups = _NOTHING if seeds.groups is None else seeds.groups
        self._id_bits = int(topology.bases[-1]).bit_length()

    def from_segments(
        self,
        edge_types: Collection[EdgeType],
        segments: np.ndarray,
        node_arrays: tuple[np.ndarray, np.ndarray],
        edge_arrays: tuple[np.ndarray, np.ndarray, np.ndarray],
    ) -> None:
        """Removes the scored pairs' edges of `edge_types` from scratch space, in place.

        `segments` has a row of bounds for each type of seeds, and then for each hop and edge type.
        These are shortened to match.

        `node_arrays` hold each node's id and, if disjoint, the position of its seed. `edge_arrays`
        hold each edge's source label, target label and position in the topology.
        """
        topology, rows = self._topology, segments.tolist()
        node_rows, edge_rows = rows, rows[self._seed_types :]
        if not len(self._seed_groups):
            # Both ends of a pair are seeds, and only the first hop has edges that lead to those.
            node_rows, edge_rows = rows[: self._seed_types], edge_rows[: len(topology.edge_types)]
        ids, seeds_of_nodes = {}, {}
        for node_type in self._seed_ids:
            ids[node_type], seeds_of_nodes[node_type] = self._by_label(
                node_type, node_rows, node_arrays
            )

        for number, row in enumerate(edge_rows, self._seed_types):
            edge_type = topology.edge_types[row[columns.RELATION]]
            start, end = row[columns.EDGE_START], row[columns.EDGE_END]
            if start < end and edge_type in edge_types:
                edges = [array[start:end] for array in edge_arrays]
                target_seeds = seeds_of_nodes[end_types(edge_type)[1]]
                kept = self._remove(edge_type, edges, ids, target_seeds)
                segments[number, columns.EDGE_END] = start + kept

    def _by_label(
        self, node_type: NodeType, rows: list[list[int]], arrays: tuple[np.ndarray, ...]
    ) -> list[np.ndarray]:
        """Each of `arrays`, cut to one type's nodes in the segments `rows`, so labels index it."""
        if len(self._topology.node_types) == 1:  # they lie together, and need no copy
            return [array[: rows[-1][columns.NODE_END]] for array in arrays]
        number = self._topology.node_types.index(node_type)
        spans = [
            slice(row[columns.NODE_START], row[columns.NODE_END])
            for row in rows
            if row[columns.NODE_TYPE] == number
        ]
        return [np.concatenate([array[span] for span in spans]) for array in arrays]

    def from_induced(self, sample: Sample, allocate: Allocate) -> Sample:
        """Removes the scored pairs' edges from a sample with `subgraph_type="induced"`.

        Its edges are found after sampling, so they lie in no segment. It has no groups or times.
        """
        ids = {  # of the seeds, which come first
            node_type: sample.node_ids[node_type].numpy()[: len(seeds)]
            for node_type, seeds in self._seed_ids.items()
        }
        for edge_type in self._scored.removal.edge_types:
            index = sample.edge_index[edge_type].numpy()
            edge_ids = sample.edge_ids[edge_type].numpy()
            kept = self._remove(edge_type, [index[0], index[1], edge_ids], ids, _NOTHING)
            new_index = allocate((edge_type, "kept edge_index"), (2, kept), torch.int64)
            new_ids = allocate((edge_type, "kept edge ids"), (kept,), torch.int64)
            new_index.numpy()[:], new_ids.numpy()[:] = index[:, :kept], edge_ids[:kept]
            sample.edge_index[edge_type], sample.edge_ids[edge_type] = new_index, new_ids
        return sample

    def _remove(
        self,
        edge_type: EdgeType,
        edges: list[np.ndarray],
        ids: dict[NodeType, np.ndarray],
        target_seeds: np.ndarray,
    ) -> int:
        """Moves the edges that stay to the front of `edges`, and returns their number.

        `edges` holds their sources, targets and positions. If edges have times, one from before its
        link's time stays, since it is history and gives nothing away.
        """
        topology, scored = self._topology, self._scored
        edge_times = link_times = _NOTHING
        if scored.link_times is not None and topology.has_edge_times(edge_type):
            edge_times, link_times = topology.times[edge_type].numpy(), scored.link_times
        source_type, target_type = end_types(edge_type)
        removal = scored.removal
        if edge_type not in removal.edge_types:  # it could hand the pairs to a type that is covered
            removal = removal_from([edge_type], scored.link_type)
        return self._remove_pairs(
            *edges,
            ids[source_type],
            ids[target_type],
            target_seeds,
            self._seed_groups,
            removal.as_edges(edge_type, scored.pairs),
            self._id_bits,
            edge_times,
            link_times,
        )


def with_edges_of(sample: Sample, other: Sample, edge_types: Collection[EdgeType]) -> Sample:
    """`sample`, with the edges of `other` for `edge_types`.

    It restores the types that are not covered, where they had to lose the scored pairs too.
    """
    changes = {}
    for name in ("edge_index", "edge_ids", "edges_per_hop", "directed"):
        own, others = getattr(sample, name), getattr(other, name)
        changes[name] = {key: others[key] if key in edge_types else own[key] for key in own}
    return sample._replace(**changes)  # type: ignore[arg-type]
