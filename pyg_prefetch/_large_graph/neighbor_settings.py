"""Reads the settings of a neighbour sampler, be it ours or PyG's.

The decision learns from them which engines can sample, whether `pad=True` can apply, and whether a
batch is large enough to gain from threads.
"""

import operator
from typing import Any

import numpy as np
from torch_geometric.sampler import NumNeighbors
from torch_geometric.sampler.base import SubgraphType

from .._keys import EdgeType
from .._refusal import Refusal
from .gpu.engine import MOST_FANOUT
from .node_link import NodeLinkSampler
from .outputs import by_type
from .trials import guessed_batch_size

_MOST_PICKS = 2**31  # more than any batch can hold, and no sum of them overflows


def fanout_table(wanted: NumNeighbors, edge_types: list[EdgeType]) -> np.ndarray:
    """The fan-outs as the kernels read them: a row per edge type, and a column per hop."""
    rows: dict[EdgeType, Any] = dict.fromkeys(edge_types, wanted.values)
    if isinstance(wanted.values, dict):
        if edge_types == [None]:
            raise ValueError(f"num_neighbors names edge types, but the graph has none: {wanted}")
        for name in wanted.values:
            if name.to_tuple() not in rows:
                raise ValueError(f"num_neighbors names the unknown edge type {name.to_tuple()}")
        try:  # on a copy, since PyG's class caches its answer
            rows = NumNeighbors(wanted.values, wanted.default).get_values(edge_types)
        except ValueError as error:
            remedy = "Give num_neighbors a list of the same length for every edge type"
            raise ValueError(f"{error}. {remedy}") from None
    table = []
    for fanouts in rows.values():
        try:
            table.append([max(-1, min(operator.index(each), _MOST_PICKS)) for each in fanouts])
        except TypeError as error:
            raise TypeError(f"num_neighbors must be a list of integers, got {fanouts!r}") from error
    hops = len(table[0]) if table else wanted.num_hops
    return np.array(table, np.int64).reshape(len(table), hops)


class NeighborSettings:
    """What follows from the settings of a neighbour sampler, be it ours or PyG's."""

    def __init__(self, base_sampler: Any, is_temporal: bool, is_weighted: bool) -> None:
        self._base_sampler = base_sampler
        subgraph_type = SubgraphType(base_sampler.subgraph_type).value
        is_on = {
            "temporal": is_temporal,
            "disjoint": base_sampler.disjoint,
            "weighted": is_weighted,
            subgraph_type: subgraph_type != "directional",
        }
        # The ways in which it differs from plain uniform sampling.
        self.modes = [mode for mode in is_on if is_on[mode]]

    @property
    def _fanout_lists(self) -> list[list[int]]:
        """Each edge type's fan-outs by hop, and then those for the types not named."""
        wanted = self._base_sampler.num_neighbors
        return [*by_type(wanted.values).values(), wanted.default or []]

    @property
    def fanouts(self) -> list[int]:
        """The fan-outs of all edge types and hops."""
        return [fanout for fanouts in self._fanout_lists for fanout in fanouts]

    def refusal(self) -> Refusal | None:
        """Why the built-in sampler cannot sample with these settings."""
        if getattr(self._base_sampler, "sample_direction", "forward") != "forward":
            return Refusal(
                "the built-in sampler does not do sample_direction='backward'",
                "PyG's own sampler does, with pyg-lib: see "
                "https://pytorch-geometric.readthedocs.io/en/latest/install/installation.html",
            )
        if "induced" in self.modes and {"disjoint", "temporal"} & set(self.modes):
            return Refusal(
                "subgraph_type='induced' cannot be combined with disjoint or temporal sampling"
            )
        return None

    def device_refusal(self) -> Refusal | None:
        """Why the device engine cannot sample with these settings."""
        if self.modes:
            return Refusal(f"{self.modes[0]} sampling runs on the host engine only")
        if max(self.fanouts, default=0) > MOST_FANOUT:
            return Refusal(f"it takes fan-outs up to {MOST_FANOUT}, and -1")
        return None

    def pad_refusal(self) -> Refusal | None:
        """Why samples with these settings cannot be padded."""
        for mode in ("induced", "bidirectional"):
            if mode in self.modes:
                return Refusal(f"{mode} subgraphs have no counts per hop")
        return None

    def estimated_batch_bytes(self, sampler: NodeLinkSampler) -> float:
        """The size of one of the sampler's batches, if every node had the mean degree."""
        graph = sampler.graph
        if graph.is_behind_user_code:  # counting its edges would fetch them all
            return float("inf")
        all_nodes, all_edges = sum(graph.node_counts.values()), sum(graph.edge_counts.values())
        mean_degree = all_edges / max(1, all_nodes)
        edge_types_per_node = max(1, len(graph.edge_types) / max(1, len(graph.node_counts)))

        frontier = guessed_batch_size(sampler.loader) * sampler.nodes_per_seed()
        nodes, edges, lists = frontier, 0.0, self._fanout_lists
        for hop in range(max(map(len, lists))):
            of_hop = [fanouts[hop] for fanouts in lists if hop < len(fanouts)]
            widest = mean_degree if min(of_hop) < 0 else max(of_hop) * edge_types_per_node
            frontier *= widest if self._base_sampler.replace else min(widest, mean_degree)
            if "disjoint" not in self.modes and not self._base_sampler.replace:
                frontier = min(frontier, max(0, all_edges - edges))
            nodes, edges = nodes + frontier, edges + frontier
        if "disjoint" not in self.modes:
            nodes = min(nodes, all_nodes)
        return sampler.estimated_bytes(nodes, edges)
