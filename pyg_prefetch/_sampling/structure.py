"""A graph's structure where the device's kernels can read it. Loaders on one graph share it."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from .._pipeline.weak import WeakList
from .sample import Key
from .topology import Topology

_shared: WeakList["Structure"] = WeakList()


class Structure:
    """`place` must block, so that any stream may read the result."""

    def __init__(
        self,
        graph: Topology,
        orders: dict[Key, Tensor],
        device: torch.device,
        place: Callable[[Tensor], Tensor],
    ) -> None:
        self.graph, self.orders, self.device = graph, orders, device
        self.verified: set[Hashable] = set()  # the settings whose first batch was the host's
        self.csc = {
            kind: (
                place(colptr),
                place(row),
                place(_narrow(orders[kind])) if kind in orders else None,
            )
            for kind, (colptr, row) in graph.csc.items()
        }
        _shared.add(self)


def shared_structure(
    graph: Topology, orders: dict[Key, Tensor], device: torch.device
) -> Structure | None:
    """By content, as each of PyG's loaders sorts the graph for itself."""

    def outline(graph: Topology, orders: dict[Key, Tensor]) -> object:
        return list(graph.num_nodes.items()), graph.edge_types, graph.dtype, list(orders)

    for known in _shared:
        if known.device == device and outline(known.graph, known.orders) == outline(graph, orders):
            theirs = [*known.graph.tensors(), *known.orders.values()]
            pairs = zip(theirs, [*graph.tensors(), *orders.values()], strict=True)
            if all(a is b or torch.equal(a, b) for a, b in pairs):
                return known
    return None


def structure_bytes(graph: Topology, orders: dict[Key, Tensor]) -> int:
    narrowed = sum(len(order) * _dtype(order).itemsize for order in orders.values())
    return narrowed + sum(tensor.nbytes for tensor in graph.tensors())


def _narrow(order: Tensor) -> Tensor:
    return order.to(_dtype(order)).contiguous()


def _dtype(order: Tensor) -> torch.dtype:
    return torch.int32 if len(order) <= 2**31 else torch.int64
