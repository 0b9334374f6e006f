"""Notices when a graph no longer has the edges, times and weights that its sampler has sorted."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._internals import contents, keyed_stores
from ..._keys import EdgeType, Slot, StoreKey, of_type
from ..._memo import fingerprint
from .times import ordinals
from .topology import Topology
from .view import GraphView

_PROBES = 4096
_CHUNK = 1 << 22  # edges, so that comparing them needs little memory


class EditWatch:
    """Compares a graph with a topology: in a few places at first, and wholly after any edit.

    Args:
        graph: The loader's graph, when the loader is first checked.
        topology: What its sampler samples from.
        names: The attributes with the "times" and the "weights". PyG's sampler does not keep their
            names, so any attribute that has their values stands for them.
        may_differ: Whether the user may have made the sampler from other edges, on purpose.
    """

    def __init__(
        self, graph: GraphView, topology: Topology, names: dict[str, str | None], may_differ: bool
    ) -> None:
        self._topology = topology
        self._slots: dict[str, list[Slot]] = {"times": [], "weights": []}
        sampled_by = {"times": topology.node_times or topology.times, "weights": topology.weights}
        for kind, keys in sampled_by.items():
            for key in keys:
                stored, known = _attributes(graph, key), names.get(kind)
                slots = [(key, name) for name in stored if known not in stored or name == known]
                equal = [slot for slot in slots if self._has_values(graph, slot, kind, _PROBES)]
                named = [slot for slot in slots if kind.removesuffix("s") in slot[1]]
                if kind == "times" and named and not (equal or may_differ):
                    raise _changed(named[0])
                self._slots[kind] += [slot for slot in equal if slot in named] or equal
        self.time_attr = next((name for _, name in self._slots["times"]), None)

        changed = self._changed_edges(graph, _PROBES)
        if changed is not None:  # the sampler may have only some, such as the training edges
            has_fewer = sum(topology.edge_counts.values()) < sum(graph.edge_counts.values())
            if graph.types_with_edge_rows or not (may_differ or has_fewer):
                raise _changed(changed)
        self._watches_edges = changed is None
        self._fingerprint = self._fingerprint_of(graph)

    def check(self, graph: GraphView) -> None:
        """Raises if the graph has changed. Moving its tensors, or deleting them, is no change."""
        present = self._fingerprint_of(graph)
        if present == self._fingerprint:
            return
        if self._watches_edges and (changed := self._changed_edges(graph, None)):
            raise _changed(changed)
        for kind, slots in self._slots.items():
            for key, name in slots:
                is_deleted = name not in _attributes(graph, key)
                if not (is_deleted or self._has_values(graph, (key, name), kind, None)):
                    raise _changed((key, name))
        self._fingerprint = present

    def _fingerprint_of(self, graph: GraphView) -> object:
        slots = [(key, name) for key in graph.edge_types for name in ("edge_index", "adj_t")]
        slots += self._slots["times"] + self._slots["weights"]
        return fingerprint(*(_attributes(graph, key).get(name) for key, name in slots))

    def _changed_edges(self, graph: GraphView, probes: int | None) -> Slot | None:
        for edge_type in () if graph.is_behind_user_code else graph.edge_counts:
            if not self._has_edges(graph, edge_type, probes):
                return edge_type, "adj_t" if edge_type in graph.adjacencies else "edge_index"
        return None

    def _has_edges(self, graph: GraphView, edge_type: EdgeType, probes: int | None) -> bool:
        ends = list(map(np.from_dlpack, graph.edges(edge_type)))
        sources, targets = ends[::-1] if self._topology.is_reversed else ends
        if len(sources) != self._topology.edge_counts.get(edge_type, 0):
            return False
        for positions, ids in self._places(edge_type, len(sources), probes):
            colptr, row = (array.numpy() for array in self._topology.csc[edge_type])
            columns = targets[ids].clip(-1, len(colptr) - 1)
            starts, stops = colptr[columns], colptr.take(columns + 1, mode="clip")
            is_in_column = (starts <= positions) & (positions < stops)
            if not (is_in_column & (sources[ids] == row[positions])).all():
                return False
        return True

    def _has_values(self, graph: GraphView, slot: Slot, kind: str, probes: int | None) -> bool:
        topology, (key, name) = self._topology, slot
        values = _attributes(graph, key)[name]
        is_per_node = kind == "times" and bool(topology.node_times)
        if kind == "weights":
            expected = topology.weights[key][0]
        else:
            expected = (topology.node_times if is_per_node else topology.times)[key]
        if isinstance(values, np.ndarray) and values.dtype.kind in "iuf":
            values = torch.as_tensor(values) if values.size == len(expected) else None
        if not isinstance(values, Tensor) or values.numel() != len(expected):
            return False
        if values.layout != torch.strided or values.is_complex():
            return False
        values = values.detach().cpu().flatten()
        for positions, ids in self._places(key, len(expected), probes):
            found = values[positions if is_per_node else ids]
            found = ordinals(found, topology.has_float_times) if kind == "times" else found.double()
            if not torch.equal(found, expected[positions]):
                return False
        return True

    def _places(
        self, key: StoreKey, count: int, probes: int | None
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Positions in the topology, all of them or `probes` many, with the edge id at each."""
        step = 1 if probes is None else count // probes + 1
        order = self._topology.orders.get(key)
        ids = None if order is None or len(order) != count else order.numpy()
        for start in range(0, count, _CHUNK * step):
            positions = np.arange(start, min(start + _CHUNK * step, count), step)
            yield positions, positions if ids is None else ids[positions]


def _attributes(graph: GraphView, key: StoreKey) -> dict[str, Any]:
    """Those of the user's own graph, since each view may have new copies of some in `plain`."""
    stores = {} if graph.is_behind_user_code else keyed_stores(graph.data)
    return contents(stores[key]) if key in stores else {}


def _changed(slot: Slot) -> ValueError:
    return ValueError(
        f"The graph's {slot[1]!r}{of_type(slot[0])} is not the one that the loader's sampler was "
        "built with. Build a new loader after changing edges, times or weights"
    )
