"""Finds the edges between sampled nodes, for HGT, GraphSAINT and `subgraph_type="induced"`.

An edge's position is its place in the topology. `orders` turns that into the graph's own edge id.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._keys import EdgeType, end_types
from .._prefetch.memory import Allocate
from .graph.topology import TensorsByType, Topology

# Zeroing a label for every node beats a hash table, until the graph is so many times the batch.
_DENSE_RATIO = 32


class LabelSpace(NamedTuple):
    """Zeroed arrays in which a kernel labels one batch's nodes. See `_kernels/labels.py`."""

    labels: np.ndarray
    hash_table: np.ndarray  # empty if `labels` has an entry for every node


def new_label_space(node_count: int, most_labels: int) -> LabelSpace:
    """Room to label `most_labels` of a graph's nodes. Its size follows the batch, not the graph."""
    if node_count <= _DENSE_RATIO * most_labels:
        return LabelSpace(np.zeros(node_count, np.int32), np.empty(0, np.int64))
    size = 4 << most_labels.bit_length()
    return LabelSpace(np.zeros(size, np.int32), np.zeros(size, np.int64))


class Inducer:
    """Finds the edges of `topology` between given nodes. Any thread may call it.

    Args:
        topology: The graph.
        orders: The id of the edge at each position. A type without one gives the positions.
        allocate: Where the edges go.
        is_reversed: Whether `topology` holds every edge turned round. They are turned back.
    """

    def __init__(
        self,
        topology: Topology,
        orders: TensorsByType,
        allocate: Allocate,
        is_reversed: bool = False,
    ) -> None:
        from .._kernels.induce import inducer

        self._topology, self._orders = topology, orders
        self._allocate, self._is_reversed = allocate, is_reversed
        self._kernels = {
            edge_type: inducer(f"int{8 * csc.row.itemsize}")
            for edge_type, csc in topology.csc.items()
        }

    def edges_among(
        self,
        node_ids: TensorsByType,
        space: LabelSpace,
        most_edges: int = 0,
        rng: np.random.Generator | None = None,
    ) -> tuple[TensorsByType, TensorsByType]:
        """Each type's `edge_index` and edge ids, in the order of their targets in `node_ids`.

        With `most_edges`, only so many edges of each target and type count, which `rng` picks.
        """
        edge_index, edge_ids = {}, {}
        for edge_type, (colptr, row) in self._topology.csc.items():
            source_type, target_type = end_types(edge_type)
            sources, targets, positions = self._kernels[edge_type](
                colptr.numpy(),
                row.numpy(),
                node_ids[source_type].numpy(),
                node_ids[target_type].numpy(),
                space.labels,
                space.hash_table,
                most_edges,
                np.uint64(0 if rng is None else rng.integers(2**63)),
            )
            if self._is_reversed:
                sources, targets = targets, sources
            edge_index[edge_type], edge_ids[edge_type] = edge_tensors(
                edge_type, (sources, targets, positions), self._orders, self._allocate
            )
        return edge_index, edge_ids


def edge_tensors(
    edge_type: EdgeType,
    found: tuple[np.ndarray, np.ndarray, np.ndarray],
    orders: TensorsByType,
    allocate: Allocate,
) -> tuple[Tensor, Tensor]:
    """The `edge_index` and the ids of the sources, targets and positions that a kernel found."""
    sources, targets, positions = found
    count = len(positions)
    edge_index = allocate((edge_type, "induced edge_index"), (2, count), torch.int64)
    ids = allocate((edge_type, "induced edge ids"), (count,), torch.int64)
    ends = edge_index.numpy()  # NumPy copies them, since torch would wake its thread pool
    ends[0], ends[1] = sources, targets
    if edge_type in orders:
        positions = np.from_dlpack(orders[edge_type]).take(positions)
    ids.numpy()[:] = positions
    return edge_index, ids
