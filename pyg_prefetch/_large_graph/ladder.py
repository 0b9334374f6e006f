"""Chooses the shape to which `pad=True` pads each batch.

A sample has a count of nodes for each node type and hop, and of edges for each edge type and hop.
Trial batches give each count a usual size, and nearly every batch fits all of those. Above each
lies a ladder of larger sizes, about 15% apart. A batch that does not fit climbs one rung in every
count, so that most such batches share a second shape. A count that still does not fit climbs
further alone. So a batch's shape depends on that batch and the trials, and on no other.
"""

import math
import operator
from functools import lru_cache, partial
from itertools import islice

import numpy as np
import torch

from .._keys import StoreKey, end_types, of_type
from .._prefetch.memory import Allocate
from .graph.sample import Sample, SampleSpec
from .graph.topology import Topology
from .padding import PerHop, ShapePadder

TRIALS = 16  # the number of trial batches that a `Ladder` should be given
_DEVIATIONS = 4.5  # above the trials' mean, which about one batch in a thousand exceeds
_GROWTH = 1.15  # from one rung to the next
_LEAST_GROWTH = 32  # so that the noise in a small count does not make many shapes
_EDGES_PER_SPARE_NODE = 128  # at most, if all the edges of a usual hop are padding
_PADDERS_KEPT = 4  # each takes about as much memory as a batch's ids

# A size for each count of a sample: first the node types', then the edge types', hop by hop.
Sizes = tuple[int, ...]


class Ladder:
    """Pads the samples of one loader to a few shapes. Many threads may use it at once."""

    def __init__(self, graph: Topology, spec: SampleSpec, trials: list[Sample]) -> None:
        self._graph, self._hops = graph, spec.fanouts.shape[1]
        has_nodes, has_edges = _reachable(graph, spec, trials)
        nodes = _usual_sizes(has_nodes, [trial.nodes_per_hop for trial in trials])
        edges = _usual_sizes(has_edges, [trial.edges_per_hop for trial in trials])
        self._usual = tuple(size for sizes in (*nodes.values(), *edges.values()) for size in sizes)
        self._padder = lru_cache(_PADDERS_KEPT)(partial(_make_padder, graph, self._hops, edges))

    def pad(self, allocate: Allocate, sample: Sample) -> Sample:
        """Returns `sample` with padding. On the host, its tensors come from `allocate`."""
        counts, sizes = self._counts_of(sample), self._usual
        if any(map(operator.gt, counts, sizes)):
            sizes = tuple(map(_climb, sizes, counts))
        device = next(iter(sample.node_ids.values())).device
        return self._padder(sizes, device).pad(allocate, sample)

    def _counts_of(self, sample: Sample) -> list[int]:
        """Lists a sample's counts in the order of `Sizes`, and checks that they match its ids."""
        counts: list[int] = []
        for keys, ids, per_hop, length in (
            (self._graph.num_nodes, sample.node_ids, sample.nodes_per_hop, self._hops + 1),
            (self._graph.csc, sample.edge_ids, sample.edges_per_hop, self._hops),
        ):
            for key in keys:
                found = per_hop.get(key, [])
                if key not in ids or len(found) != length or sum(found) != ids[key].shape[0]:
                    raise ValueError(
                        f"pad=True needs counts per hop, but those of the sample{of_type(key)} do "
                        "not match its ids. Have transform_sampler_output update "
                        "num_sampled_nodes and num_sampled_edges, or pass pad=False"
                    )
                counts += found
        return counts


def _reachable(
    graph: Topology, spec: SampleSpec, trials: list[Sample]
) -> tuple[dict[StoreKey, list[bool]], dict[StoreKey, list[bool]]]:
    """Says for each node type, and each edge type, in which hops a sample can have any."""
    hops = spec.fanouts.shape[1]
    has_nodes = {node_type: [False] * (hops + 1) for node_type in graph.num_nodes}
    has_edges = {edge_type: [False] * hops for edge_type in graph.csc}
    for node_type, in_hop in has_nodes.items():
        in_hop[0] = any(trial.nodes_per_hop[node_type][0] for trial in trials)
    for hop, fanouts in enumerate(spec.fanouts.T):
        for (edge_type, (_, row)), fanout in zip(graph.csc.items(), fanouts, strict=True):
            src, dst = end_types(edge_type)
            if fanout and len(row) and has_nodes[dst][hop]:
                has_edges[edge_type][hop] = has_nodes[src][hop + 1] = True
    return has_nodes, has_edges


def _usual_sizes(reachable: dict[StoreKey, list[bool]], trials: list[PerHop]) -> PerHop:
    """Returns sizes that lie well above the trials' counts, and are 0 where nothing can be."""
    sizes = {}
    for key, is_reachable in reachable.items():
        rows = [trial[key] for trial in trials] or [[0] * len(is_reachable)]
        counts = np.array(rows, float)
        mean = counts.mean(axis=0)
        measured = counts.std(axis=0, ddof=1) if len(rows) > 1 else 0.0
        # A count that was the same in every trial may still vary by about its square root.
        deviation = np.maximum(measured, np.sqrt(mean + 4) / 2)
        size = np.maximum(mean + _DEVIATIONS * deviation, counts.max(axis=0))
        sizes[key] = np.ceil(size * is_reachable).astype(np.int64).tolist()
    return sizes


def _climb(usual_size: int, count: int) -> int:
    """Returns the first rung above `usual_size` that holds `count`. An unused count stays 0."""
    size = usual_size
    while size < count or 0 < size == usual_size:
        size = max(math.ceil(size * _GROWTH), size + _LEAST_GROWTH)
    return size


def _make_padder(
    graph: Topology, hops: int, usual_edges: PerHop, sizes: Sizes, device: torch.device
) -> ShapePadder:
    """Makes the padder for `sizes`, adding the spare nodes between which padding edges run."""
    remaining = iter(sizes)
    nodes = {key: list(islice(remaining, hops + 1)) for key in graph.num_nodes}
    edges = {key: list(islice(remaining, hops)) for key in graph.csc}
    spares = {key: [0] * (hops + 1) for key in nodes}
    for edge_type, edges_per_hop in edges.items():
        src, dst = end_types(edge_type)
        for hop in np.flatnonzero(edges_per_hop):
            # By the usual size, so that a hub's many edges do not inflate the hop before it.
            needed = max(1, math.ceil(usual_edges[edge_type][hop] / _EDGES_PER_SPARE_NODE))
            spares[src][hop + 1] = max(spares[src][hop + 1], needed)
            spares[dst][hop] = max(spares[dst][hop], needed)
    return ShapePadder(graph, nodes, spares, edges, device)
