"""Notices when a graph no longer has the edges, times and weights that its sampler has sorted."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._internals import contents, keyed_stores
from ..._keys import EdgeType, StoreKey, of_type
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
        self._names: dict[tuple[StoreKey, str], list[str]] = {}
        for key, kind in self._sampled_by():
            stored = _attributes(graph, key)
            known = names.get(kind)
            candidates = [known] if known and known in stored else list(stored)
            equal = [n for n in candidates if self._has_values(key, kind, stored[n], _PROBES)]
            named = [name for name in candidates if kind.removesuffix("s") in name]
            self._names[key, kind] = [name for name in equal if name in named] or equal
            if kind == "times" and named and not (equal or may_differ):
                raise _changed(f"{named[0]!r}{of_type(key)}")
        # A sampler may be made of other edges, such as the training edges alone.
        has_fewer = sum(topology.edge_counts.values()) < sum(_edge_counts(graph).values())
        has_edge_rows = any(each.level == "edge" for each in graph.contents.attributes)
        self._watches_edges = True
        if (changed := self._changed_edges(graph, _PROBES)) is not None:
            if has_edge_rows or not (may_differ or has_fewer):
                raise changed
            self._watches_edges = False
        self._stamp = self._stamp_of(graph)

    @property
    def time_attr(self) -> str | None:
        """The name of the attribute that has the times."""
        found = (names for (_, kind), names in self._names.items() if kind == "times")
        return next((names[0] for names in found if names), None)

    def check(self, graph: GraphView) -> None:
        """Raises if the graph has changed. Moving its tensors, or deleting them, is no change."""
        stamp = self._stamp_of(graph)
        if stamp == self._stamp:
            return
        if self._watches_edges and (changed := self._changed_edges(graph, None)) is not None:
            raise changed
        for (key, kind), names in self._names.items():
            stored = _attributes(graph, key)
            left = [stored[name] for name in names if name in stored]
            if not all(self._has_values(key, kind, values, None) for values in left):
                raise _changed(f"{names[0]!r}{of_type(key)}")
        self._stamp = stamp

    def _sampled_by(self) -> Iterator[tuple[StoreKey, str]]:
        topology = self._topology
        yield from ((key, "times") for key in topology.node_times or topology.times)
        yield from ((key, "weights") for key in topology.weights)

    def _stamp_of(self, graph: GraphView) -> object:
        slots = [(key, name) for key in graph.edge_types for name in ("edge_index", "adj_t")]
        slots += [(key, name) for (key, _), names in self._names.items() for name in names]
        return fingerprint(*(_attributes(graph, key).get(name) for key, name in slots))

    def _changed_edges(self, graph: GraphView, probes: int | None) -> ValueError | None:
        for edge_type in _edge_counts(graph):
            if not self._has_edges(edge_type, *graph.edges(edge_type), probes):
                name = "adj_t" if edge_type in graph.adjacencies else "edge_index"
                return _changed(f"{name}{of_type(edge_type)}")
        return None

    def _has_edges(
        self, edge_type: EdgeType, sources: Tensor, targets: Tensor, probes: int | None
    ) -> bool:
        if len(sources) != self._topology.edge_counts.get(edge_type, 0):
            return False
        if self._topology.is_reversed:
            sources, targets = targets, sources
        for positions, ids in self._places(edge_type, len(sources), probes):
            colptr, row = (array.numpy() for array in self._topology.csc[edge_type])
            ends = np.from_dlpack(targets)[ids].clip(-1, len(colptr) - 1)
            is_in_column = (colptr[ends] <= positions) & (
                positions < colptr.take(ends + 1, mode="clip")
            )
            if not (is_in_column & (np.from_dlpack(sources)[ids] == row[positions])).all():
                return False
        return True

    def _has_values(self, key: StoreKey, kind: str, values: Any, probes: int | None) -> bool:
        topology = self._topology
        is_per_node = kind == "times" and bool(topology.node_times)
        if kind == "weights":
            expected = topology.weights[key][0]
        else:
            expected = (topology.node_times if is_per_node else topology.times)[key]
        if not isinstance(values, Tensor | np.ndarray) or np.prod(values.shape) != len(expected):
            return False
        if isinstance(values, np.ndarray) and values.dtype.kind not in "iuf":
            return False
        values = torch.as_tensor(values).detach().cpu()
        if values.layout != torch.strided or values.is_complex():
            return False
        for positions, ids in self._places(key, len(expected), probes):
            found = values.flatten()[positions if is_per_node else ids]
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
        for start in range(0, count, _CHUNK * step):
            positions = np.arange(start, min(start + _CHUNK * step, count), step)
            is_ordered = order is not None and len(order) == count
            yield positions, order.numpy()[positions] if is_ordered else positions  # type: ignore[union-attr]


def _attributes(graph: GraphView, key: StoreKey) -> dict[str, Any]:
    stores = {} if graph.is_behind_user_code else keyed_stores(graph.data)
    return contents(stores[key]) if key in stores else {}


def _edge_counts(graph: GraphView) -> dict[EdgeType, int]:
    return {} if graph.is_behind_user_code else graph.edge_counts


def _changed(subject: str) -> ValueError:
    return ValueError(
        f"The graph's {subject} is not the one that the loader's sampler was built with. "
        "Build a new loader after changing edges, times or weights"
    )
