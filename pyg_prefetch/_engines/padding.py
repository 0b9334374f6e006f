"""Pads a sample's ids so that each hop has a fixed number of nodes and of edges, per type.

The last few nodes of a hop are always padding. Padding edges lead from those of their own hop to
those of the hop before, as real edges do, so trimming and the order by target still hold.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._graph.sample import Gaps, Padding, Sample, SampleSpec
from .._graph.topology import Topology
from .._keys import StoreKey, end_types
from .._transfer.memory import Allocate

TRIALS = 16
_DEVIATIONS = 4.5  # above the trials' mean, which about one batch in a thousand exceeds
_GROWTH = 1.15  # from one size of the ladder to the next
_EDGES_PER_NODE = 128  # at most, if all of a hop's edges are padding
_FILLERS = 64  # distinct ids: few enough to stay cached, and enough for their gradients

Counts = dict[StoreKey, list[int]]


class _Shape(NamedTuple):
    """One size of the ladder. The counts are per type and hop."""

    node_room: Counts  # the most real nodes
    nodes: Counts
    edges: Counts


class Ladder:
    """A batch's size on it depends on that batch alone."""

    def __init__(self, graph: Topology, spec: SampleSpec, trials: list[Sample]) -> None:
        self._graph = graph
        hops = spec.fanouts.shape[1]
        seeded = {kind for trial in trials for kind, n in trial.nodes_per_hop.items() if n[0]}
        nodes = {kind: [kind in seeded] + [False] * hops for kind in graph.num_nodes}
        edges = {kind: [False] * hops for kind in graph.csc}
        for hop, fanouts in enumerate(spec.fanouts.T):  # what can be reached at all
            for (kind, (_, row)), fanout in zip(graph.csc.items(), fanouts, strict=True):
                if fanout and len(row) and nodes[end_types(kind)[1]][hop]:
                    edges[kind][hop] = nodes[end_types(kind)[0]][hop + 1] = True
        self._nodes = _first_size(nodes, [trial.nodes_per_hop for trial in trials])
        self._edges = _first_size(edges, [trial.edges_per_hop for trial in trials])
        self._shapes: dict[int, _Shape] = {}
        self._stock: dict[tuple[int, torch.device], _Stock] = {}

    def pad(self, allocate: Allocate, sample: Sample) -> Sample:
        size = 0
        while not self._fits(sample, self._shapes.get(size) or self._shape(size)):
            size += 1
        shape, device = self._shapes[size], next(iter(sample.node_ids.values())).device
        if (size, device) not in self._stock:
            self._stock[size, device] = _Stock(self._graph, shape, device)
        return self._stock[size, device].pad(sample, size, allocate)

    def _shape(self, size: int) -> _Shape:
        growth = _GROWTH**size

        def grown(first: dict[StoreKey, np.ndarray]) -> Counts:
            # The rare types grow by the mean too, or one of them would blow up all the others.
            sizes = np.concatenate([[], *first.values()])
            step = (growth - 1) * sizes.sum() / max(1, np.count_nonzero(sizes))
            more = {kind: n * growth + (n > 0) * step for kind, n in first.items()}
            return {kind: np.ceil(n).astype(np.int64).tolist() for kind, n in more.items()}

        room, edges = grown(self._nodes), grown(self._edges)
        nodes = {kind: list(counts) for kind, counts in room.items()}
        for kind, counts in edges.items():
            for hop, count in enumerate(counts):
                for end, at in zip(end_types(kind), (hop + 1, hop), strict=True):
                    spare = math.ceil(count / _EDGES_PER_NODE)
                    nodes[end][at] = max(nodes[end][at], room[end][at] + spare)
        return self._shapes.setdefault(size, _Shape(room, nodes, edges))

    def _fits(self, sample: Sample, shape: _Shape) -> bool:
        fits = True
        for ids, counts, room in (
            (sample.node_ids, sample.nodes_per_hop, shape.node_room),
            (sample.edge_ids, sample.edges_per_hop, shape.edges),
        ):
            for kind in room:
                pairs = list(zip(counts.get(kind, ()), room[kind], strict=False))
                is_whole = kind in ids and sum(counts.get(kind, ())) == ids[kind].shape[0]
                if (
                    not is_whole
                    or len(pairs) != len(room[kind])
                    or any(n and not most for n, most in pairs)
                ):
                    raise ValueError(
                        "pad=True needs counts per hop, but a hook has changed the sample"
                    )
                fits = fits and all(count <= most for count, most in pairs)
        return fits


def _first_size(
    reached: dict[StoreKey, list[bool]], trials: list[Counts]
) -> dict[StoreKey, np.ndarray]:
    found = {}
    for kind, is_reached in reached.items():
        seen = np.array([trial[kind] for trial in trials] or [[0] * len(is_reached)] * 2, float)
        mean = seen.mean(axis=0)
        # A count that no trial has moved may still move by about its root.
        deviation = np.maximum(seen.std(axis=0, ddof=1), np.sqrt(mean + 4) / 2)
        found[kind] = np.maximum(mean + _DEVIATIONS * deviation, seen.max(axis=0)) * is_reached
    return found


class _Stock:
    """What all batches of one shape are padded with. On the host it works through NumPy."""

    def __init__(self, graph: Topology, shape: _Shape, device: torch.device) -> None:
        self._shape, self._is_host = shape, device.type == "cpu"

        def placed(values: np.ndarray, dtype: torch.dtype = graph.dtype) -> Any:
            return self._view(torch.from_numpy(values).to(device, dtype))

        longest = max(n for part in shape[1:] for counts in part.values() for n in [0, *counts])
        self._true, self._false = (placed(np.full(longest, v), torch.bool) for v in (True, False))
        self._zeros = placed(np.zeros(longest))
        self._places = placed(np.arange(max(map(sum, shape.nodes.values()))))
        limits = {("node", k): n for k, n in graph.num_nodes.items()}
        limits |= {("edge", k): len(row) for k, (_, row) in graph.csc.items()}
        cycles = {
            n: placed(np.arange(longest) % max(1, n))
            for n in {min(n, _FILLERS) for n in limits.values()}
        }
        self._fillers = {name: cycles[min(n, _FILLERS)] for name, n in limits.items()}
        self._ends: dict[StoreKey, list[tuple[Any, Any]]] = {}
        for kind, counts in shape.edges.items():
            self._ends[kind] = []
            for hop, count in enumerate(counts):
                (src, many), (dst, few) = (
                    self._spare(e, h) for e, h in zip(end_types(kind), (hop + 1, hop), strict=True)
                )
                edges = np.arange(count)
                self._ends[kind].append(
                    (placed(src + edges % max(1, many)), placed(dst + edges * few // max(1, count)))
                )

    def _spare(self, kind: StoreKey, hop: int) -> tuple[int, int]:
        """Where the nodes start that are always padding, and their number."""
        nodes, room = self._shape.nodes[kind], self._shape.node_room[kind][hop]
        return sum(nodes[:hop]) + room, nodes[hop] - room

    def _view(self, tensor: Tensor) -> Any:
        return tensor.numpy() if self._is_host else tensor  # torch would wake its thread pool

    def _take(self, values: Any, index: Any) -> Any:
        return values.take(index, mode="clip") if self._is_host else values.index_select(0, index)

    def pad(self, sample: Sample, size: int, allocate: Allocate) -> Sample:
        def joined(purpose: object, pieces: list[Any], dtype: torch.dtype) -> Tensor:
            if not pieces:
                pieces = [self._zeros[:0]]
            if not self._is_host:
                return torch.cat(pieces).to(dtype)
            out = allocate(("padded", purpose), (sum(map(len, pieces)),), dtype)
            np.concatenate(pieces, out=out.numpy(), casting="unsafe")
            return out

        def filled(purpose: object, ids: Tensor, hops: list[_Hop], filler: Any) -> Tensor:
            real = self._view(ids)
            pieces = [p for a, b, _, gap in hops for p in (real[a:b], filler[:gap])]
            return joined(purpose, pieces, ids.dtype)

        def gaps(purpose: object, hops: list[_Hop]) -> Gaps:
            pieces = [p for a, b, _, gap in hops for p in (self._true[: b - a], self._false[:gap])]
            spans = [(at + b - a, gap) for a, b, at, gap in hops if gap]
            return Gaps(joined((purpose, "mask"), pieces, torch.bool), spans)

        shape, padding = self._shape, Padding(size, {}, {})
        nodes, edges = ({kind: list(n) for kind, n in part.items()} for part in shape[1:])
        out, places = Sample({}, {}, {}, nodes, edges, sample.metadata, {}, {}, padding), {}
        for kind, ids in sample.node_ids.items():
            hops = list(_hops(sample.nodes_per_hop[kind], shape.nodes[kind]))
            out.node_ids[kind] = filled((kind, "node"), ids, hops, self._fillers["node", kind])
            padding.nodes[kind] = gaps((kind, "node"), hops)
            pieces = [self._places[at : at + b - a] for a, b, at, _ in hops]
            places[kind] = self._view(joined((kind, "place"), pieces, ids.dtype))
            if kind in sample.groups:
                out.groups[kind] = filled((kind, "group"), sample.groups[kind], hops, self._zeros)
        for kind, index in sample.edge_index.items():
            hops, rows = (
                list(_hops(sample.edges_per_hop[kind], shape.edges[kind])),
                self._view(index),
            )
            out.edge_ids[kind] = filled(
                (kind, "edge"), sample.edge_ids[kind], hops, self._fillers["edge", kind]
            )
            padding.edges[kind] = gaps((kind, "edge"), hops)
            sources, targets = (
                self._take(places[end], rows[i]) for i, end in enumerate(end_types(kind))
            )
            starts, stops = list[Any](), list[Any]()
            for (a, b, _, gap), (src, dst) in zip(hops, self._ends[kind], strict=True):
                starts += sources[a:b], src[:gap]
                stops += targets[a:b], dst[:: (b - a + gap) // gap if gap else 1][:gap]
            pair = joined((kind, "pair"), starts + stops, index.dtype)
            out.edge_index[kind] = pair.view(2, pair.shape[0] // 2)
        return out


class _Hop(NamedTuple):
    start: int  # of its real entries, in the sample
    end: int
    at: int  # where they go
    gap: int  # the padding after them


def _hops(counts: list[int], sizes: list[int]) -> Iterator[_Hop]:
    start = at = 0
    for count, size in zip(counts, sizes, strict=True):
        yield _Hop(start, start + count, at, size - count)
        start, at = start + count, at + size


def zero_gaps(rows: Tensor, dim: int, gaps: Gaps) -> Tensor:
    """In place."""
    is_plain = rows.is_cpu and not rows.requires_grad and rows.numel() and dim % rows.ndim == 0
    for start, length in gaps.spans:
        if is_plain:  # torch would wake its thread pool
            rows[start : start + length].view(-1).view(torch.uint8).numpy().fill(0)
        else:
            rows.narrow(dim, start, length).zero_()
    return rows
