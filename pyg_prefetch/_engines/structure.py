"""A graph's structure where the device's kernels can read it. Loaders on one graph share it."""

from collections.abc import Callable

import torch
from torch import Tensor

from .._graph.topology import Topology
from .._pipeline.weak import WeakList

_shared: WeakList["Structure"] = WeakList()


class Structure:
    """`place` must block, so that any stream may read the result."""

    def __init__(
        self,
        graph: Topology,
        device: torch.device,
        place: Callable[[Tensor], Tensor],
    ) -> None:
        self.graph, self.device, orders = graph, device, graph.orders
        self.csc = {
            kind: (
                place(colptr),
                place(row),
                place(_narrow(orders[kind])) if kind in orders else None,
            )
            for kind, (colptr, row) in graph.csc.items()
        }
        _shared.add(self)


def shared_structure(graph: Topology, device: torch.device) -> Structure | None:
    """By content, as each of PyG's loaders sorts the graph for itself."""
    for known in _shared:
        if known.device == device and _outline(known.graph) == _outline(graph):
            pairs = zip(known.graph.tensors(), graph.tensors(), strict=True)
            if all(a is b or torch.equal(a, b) for a, b in pairs):
                return known
    return None


def structure_bytes(graph: Topology) -> int:
    narrowed = sum(len(order) * _dtype(order).itemsize for order in graph.orders.values())
    return narrowed + sum(tensor.nbytes for pair in graph.csc.values() for tensor in pair)


def _outline(graph: Topology) -> object:
    return list(graph.num_nodes.items()), graph.edge_types, graph.dtype, list(graph.orders)


def _narrow(order: Tensor) -> Tensor:
    return order.to(_dtype(order)).contiguous()


def _dtype(order: Tensor) -> torch.dtype:
    return torch.int32 if len(order) <= 2**31 else torch.int64
