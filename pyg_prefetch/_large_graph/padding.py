"""Pads a sample's ids to a given shape, and zeroes the rows of features that padding adds.

In each hop, the real nodes and edges come first, and padding fills the gap up to the hop's size.
The last few nodes of a hop are spares, which are padding in every batch. Padding edges lead from
the spares of their own hop to those of the hop before, as real edges do. So `trim_to_layer` still
works, and edges stay sorted by target.

Each padded tensor is concatenated from slices of the sample's ids and of constant arrays. Slicing
launches nothing on a GPU, so the launches do not grow with the number of hops.
"""

from collections import defaultdict
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._keys import EdgeType, NodeType, StoreKey, end_types
from .._prefetch.memory import Allocate
from .._prefetch.upload import split_copy
from .graph.sample import Gaps, Padding, Sample
from .graph.topology import Topology

_FILLER_IDS = 64  # few enough for their rows to stay cached, and enough to spread their gradients
# The dtypes that `index_fill_` takes on every device.
_FILLABLE = {torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.bool, torch.uint8}
_FILLABLE |= {torch.int8, torch.int16, torch.int32, torch.int64}

PerHop = dict[StoreKey, list[int]]  # for each node type or edge type, a number for each hop
Array = Any  # a tensor on a GPU, and a NumPy array on the host, where torch would wake its threads
# For each hop of one type: where its real entries start and end in the sample, where they start in
# the padded sample, and the length of the gap after them.
_Hops = list[tuple[int, int, int, int]]
_Pending = tuple[torch.dtype, tuple[int, ...], list[Array]]  # a tensor's dtype, shape and slices
_Name = tuple[str, StoreKey]


class ShapePadder:
    """Pads samples on `device` to `real_nodes` plus `spares` nodes, and `edges` edges, per hop."""

    def __init__(
        self,
        graph: Topology,
        real_nodes: PerHop,
        spares: PerHop,
        edges: PerHop,
        device: torch.device,
    ) -> None:
        self._device, self._dtype, self._is_host = device, graph.dtype, device.type == "cpu"
        self._nodes = {key: np.add(real_nodes[key], spares[key]).tolist() for key in real_nodes}
        self._spares, self._edges = spares, edges
        self._size = tuple(tuple(sizes) for sizes in (*self._nodes.values(), *edges.values()))

        counting = np.arange(max(1, *map(sum, self._size)))
        self._counting = self._constant(counting, graph.dtype)
        self._zeros = self._constant(np.zeros_like(counting), graph.dtype)
        self._trues = self._constant(np.ones_like(counting), torch.bool)
        self._falses = self._constant(np.zeros_like(counting), torch.bool)

        # Padding repeats its type's first few ids, which are valid for reading features.
        @cache
        def cycle(period: int) -> Array:
            return self._constant(counting % max(1, period), graph.dtype)

        self._node_fillers = {key: cycle(min(n, _FILLER_IDS)) for key, n in graph.num_nodes.items()}
        self._edge_fillers = {
            key: cycle(min(len(row), _FILLER_IDS)) for key, (_, row) in graph.csc.items()
        }
        self._padding_edges = {
            edge_type: [self._edges_between_spares(edge_type, hop) for hop in range(len(sizes))]
            for edge_type, sizes in edges.items()
        }

    def _constant(self, values: np.ndarray, dtype: torch.dtype) -> Array:
        tensor = torch.from_numpy(values).to(self._device, dtype)
        return tensor.numpy() if self._is_host else tensor

    def _edges_between_spares(self, edge_type: EdgeType, hop: int) -> tuple[Array, Array]:
        """The sources and the ascending targets of a whole hop of padding edges."""
        src, dst = end_types(edge_type)
        spare_sources, spare_targets = self._spare_nodes(src, hop + 1), self._spare_nodes(dst, hop)
        edges = np.arange(self._edges[edge_type][hop])
        sources = spare_sources.start + edges % max(1, len(spare_sources))
        targets = spare_targets.start + edges * len(spare_targets) // max(1, len(edges))
        return self._constant(sources, self._dtype), self._constant(targets, self._dtype)

    def _spare_nodes(self, node_type: NodeType, hop: int) -> range:
        end = sum(self._nodes[node_type][: hop + 1])
        return range(end - self._spares[node_type][hop], end)

    def pad(self, allocate: Allocate, sample: Sample) -> Sample:
        """Returns `sample`, which must fit the shape, with padding."""
        nodes = {key: _hops(sample.nodes_per_hop[key], each) for key, each in self._nodes.items()}
        edges = {key: _hops(sample.edges_per_hop[key], each) for key, each in self._edges.items()}
        new_positions = self._new_positions(nodes)

        pending: dict[_Name, _Pending] = {}
        for key, hops in nodes.items():
            pending["n_id", key] = self._filled(sample.node_ids[key], self._node_fillers[key], hops)
            if key in sample.groups:
                pending["batch", key] = self._filled(sample.groups[key], self._zeros, hops)
            pending["node mask", key] = self._mask(hops)
        for key, hops in edges.items():
            pending["e_id", key] = self._filled(sample.edge_ids[key], self._edge_fillers[key], hops)
            pending["edge mask", key] = self._mask(hops)

        if self._is_host:
            made = _concatenate_on_host(pending, allocate)
            for key, hops in edges.items():
                name, index = ("edge_index", key), sample.edge_index[key]
                made[name] = allocate(("padded", name), (2, _length(hops)), index.dtype)
                self._write_edge_index(made[name], key, index, new_positions, hops)
        else:
            for key, hops in nodes.items():
                pending["node gaps", key] = self._gap_positions(hops)
            for key, hops in edges.items():
                pending["edge gaps", key] = self._gap_positions(hops)
                index = sample.edge_index[key]
                pending["edge_index", key] = self._edge_index(key, index, new_positions, hops)
            made = _concatenate_on_gpu(pending)

        return sample._replace(
            node_ids={key: made["n_id", key] for key in nodes},
            groups={key: made["batch", key] for key in sample.groups},
            edge_ids={key: made["e_id", key] for key in edges},
            edge_index={key: made["edge_index", key] for key in edges},
            nodes_per_hop={key: list(sizes) for key, sizes in self._nodes.items()},
            edges_per_hop={key: list(sizes) for key, sizes in self._edges.items()},
            padding=Padding(self._size, _gaps("node", nodes, made), _gaps("edge", edges, made)),
        )

    def _new_positions(self, nodes: dict[NodeType, _Hops]) -> dict[NodeType, Array]:
        """For each node type, the position to which padding moves each real node."""
        slices, bounds, total = [], {}, 0
        for node_type, hops in nodes.items():
            first = total
            for start, end, new_start, _ in hops:
                slices.append(self._counting[new_start : new_start + end - start])
                total += end - start
            bounds[node_type] = slice(first, total)
        joined = np.concatenate(slices) if self._is_host else torch.cat(slices)
        return {node_type: joined[bound] for node_type, bound in bounds.items()}

    def _filled(self, ids: Tensor, filler: Array, hops: _Hops) -> _Pending:
        real, slices = ids.numpy() if self._is_host else ids, list[Array]()
        for start, end, _, gap in hops:
            slices += real[start:end], filler[:gap]
        return ids.dtype, (_length(hops),), slices or [real]  # there may be no hop

    def _mask(self, hops: _Hops) -> _Pending:
        slices = list[Array]()
        for start, end, _, gap in hops:
            slices += self._trues[: end - start], self._falses[:gap]
        return torch.bool, (_length(hops),), slices or [self._trues[:0]]

    def _gap_positions(self, hops: _Hops) -> _Pending:
        spans = _spans(hops)
        slices = [self._counting[start : start + gap] for start, gap in spans]
        return self._dtype, (sum(gap for _, gap in spans),), slices or [self._counting[:0]]

    def _padding_ends(self, edge_type: EdgeType, hop: int, gap: int) -> tuple[Array, Array]:
        """The sources and the targets of the `gap` padding edges of one hop."""
        sources, targets = self._padding_edges[edge_type][hop]
        # A stride spreads even a short gap over the spare targets, and keeps their order.
        stride = self._edges[edge_type][hop] // gap if gap else 1
        return sources[:gap], targets[: gap * stride : stride]

    def _edge_index(
        self, edge_type: EdgeType, index: Tensor, new_positions: dict[NodeType, Array], hops: _Hops
    ) -> _Pending:
        """On a GPU: an `edge_index` that follows the moved nodes."""
        src, dst = end_types(edge_type)
        if src == dst:  # one launch for both rows
            both = new_positions[src].index_select(0, index.flatten())
            sources, targets = both[: index.shape[1]], both[index.shape[1] :]
        else:
            sources = new_positions[src].index_select(0, index[0])
            targets = new_positions[dst].index_select(0, index[1])
        first_row, second_row = list[Array](), list[Array]()
        for hop, (start, end, _, gap) in enumerate(hops):
            padding_sources, padding_targets = self._padding_ends(edge_type, hop, gap)
            first_row += sources[start:end], padding_sources
            second_row += targets[start:end], padding_targets
        return index.dtype, (2, _length(hops)), first_row + second_row

    def _write_edge_index(
        self,
        out: Tensor,
        edge_type: EdgeType,
        index: Tensor,
        new_positions: dict[NodeType, Array],
        hops: _Hops,
    ) -> None:
        """On the host: the same, looked up straight into `out`, which saves a pass over memory."""
        old, new = index.numpy(), out.numpy()
        for hop, (start, end, new_start, gap) in enumerate(hops):
            gap_start = new_start + end - start
            padding_ends = self._padding_ends(edge_type, hop, gap)
            for row, node_type in enumerate(end_types(edge_type)):
                real = new[row, new_start:gap_start]
                # In its default mode, `take` would first write to a buffer.
                new_positions[node_type].take(old[row, start:end], out=real, mode="clip")
                new[row, gap_start : gap_start + gap] = padding_ends[row]


def _hops(counts: list[int], sizes: list[int]) -> _Hops:
    hops, start, new_start = [], 0, 0
    for count, size in zip(counts, sizes, strict=True):
        hops.append((start, start + count, new_start, size - count))
        start += count
        new_start += size
    return hops


def _length(hops: _Hops) -> int:
    start, end, new_start, gap = hops[-1] if hops else (0, 0, 0, 0)
    return new_start + end - start + gap


def _spans(hops: _Hops) -> list[tuple[int, int]]:
    """The start and the length of each gap."""
    return [(new_start + end - start, gap) for start, end, new_start, gap in hops if gap]


def _gaps(
    level: str, by_type: dict[StoreKey, _Hops], made: dict[_Name, Tensor]
) -> dict[StoreKey, Gaps]:
    return {
        key: Gaps(made[f"{level} mask", key], _spans(hops), made.get((f"{level} gaps", key)))
        for key, hops in by_type.items()
    }


def _concatenate_on_gpu(pending: dict[_Name, _Pending]) -> dict[_Name, Tensor]:
    """Makes all tensors of one dtype with two operators, each tensor in memory of its own."""
    by_dtype: dict[torch.dtype, dict[_Name, tuple[int, ...]]] = defaultdict(dict)
    for name, (dtype, shape, _) in pending.items():
        by_dtype[dtype][name] = shape
    made: dict[_Name, Tensor] = {}
    for dtype, shapes in by_dtype.items():
        # A narrow graph's edge ids may be wide, while the constants have the graph's dtype.
        joined = torch.cat([each for name in shapes for each in pending[name][2]]).to(dtype)
        made.update(zip(shapes, split_copy(joined, list(shapes.values())), strict=True))
    return made


def _concatenate_on_host(pending: dict[_Name, _Pending], allocate: Allocate) -> dict[_Name, Tensor]:
    made = {}
    for name, (dtype, shape, slices) in pending.items():
        made[name] = allocate(("padded", name), shape, dtype)
        np.concatenate(slices, out=made[name].numpy(), casting="unsafe")
    return made


def zero_gaps(rows: Tensor, dim: int, gaps: Gaps) -> Tensor:
    """Zeroes, in place, the rows along `dim` that belong to padding, and returns `rows`.

    They may be on any device, of any dtype, and learned. Zeroed rows pass no gradient back.
    """
    positions = gaps.positions
    if positions is not None and positions.device == rows.device and rows.dtype in _FILLABLE:
        return rows.index_fill_(dim, positions.long(), 0)  # one launch for all hops

    is_plain_memory = rows.is_cpu and not rows.requires_grad and rows.is_contiguous()
    if is_plain_memory and dim % rows.ndim == 0 and rows.numel() > 1:
        # Through NumPy, as torch would wake its threads, and as bytes, as NumPy lacks some dtypes.
        row_bytes = rows.view(-1).view(torch.uint8).numpy().reshape(rows.shape[0], -1)
        for start, length in gaps.spans:
            row_bytes[start : start + length].fill(0)
    else:
        for start, length in gaps.spans:
            rows.narrow(dim, start, length).zero_()
    return rows
