"""A topology in memory that the device's kernels can read. Loaders on one graph share it."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..._weak import WeakList
from ..graph.topology import Topology

_structures: WeakList["Structure"] = WeakList()


class PlacedEdges(NamedTuple):
    """One type's sorted edges, on the device or in pinned memory."""

    colptr: Tensor
    row: Tensor
    order: Tensor | None  # the id of the edge at each position, unless the edges came sorted


class Structure:
    """A copy of a topology's arrays, from which the device engine samples.

    `place` copies one array to the device, or into pinned memory if the device is full. It must
    block, so that any stream may read the result.
    """

    def __init__(
        self, topology: Topology, device: torch.device, place: Callable[[Tensor], Tensor]
    ) -> None:
        self.topology, self.device = topology, device
        self.csc = {}
        for edge_type, (colptr, row) in topology.csc.items():
            order = topology.orders.get(edge_type)
            if order is not None:
                order = place(order.to(_order_dtype(order)).contiguous())
            self.csc[edge_type] = PlacedEdges(place(colptr), place(row), order)
        self.is_on_host = any(edges.colptr.is_cpu for edges in self.csc.values())
        _structures.add(self)


def shared_structure(topology: Topology, device: torch.device) -> Structure | None:
    """The structure that another loader has made of the same graph on `device`, if one has.

    Graphs are compared by content, as each of PyG's loaders sorts the graph for itself.
    """
    for structure in _structures:
        if structure.device == device and _outline(structure.topology) == _outline(topology):
            pairs = zip(structure.topology.tensors(), topology.tensors(), strict=True)
            if all(theirs is ours or torch.equal(theirs, ours) for theirs, ours in pairs):
                return structure
    return None


def structure_bytes(topology: Topology) -> int:
    """The memory that a `Structure` of `topology` takes, so set-up can tell whether it fits."""
    orders = sum(len(order) * _order_dtype(order).itemsize for order in topology.orders.values())
    return orders + sum(colptr.nbytes + row.nbytes for colptr, row in topology.csc.values())


def _outline(topology: Topology) -> object:
    """What must be equal before two topologies' tensors are worth comparing."""
    counts = list(topology.num_nodes.items())
    return counts, topology.edge_types, topology.dtype, list(topology.orders)


def _order_dtype(order: Tensor) -> torch.dtype:
    """The narrowest dtype that holds the edge ids in `order`."""
    return torch.int32 if len(order) <= 2**31 else torch.int64
