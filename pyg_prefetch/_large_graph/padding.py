"""Pads a sample's ids to a given shape, and zeroes the rows of features that padding adds.

It serves `pad=True`, which gives batches few shapes, so that a compiled model is seldom recompiled.

Each hop's real nodes and edges come first, and a *gap* of padding fills the hop up to its size. The
last few nodes of a hop are *spare*: they are padding in every batch. Padding edges lead from the
spare nodes of their own hop to those of the hop before, as real edges do. So `trim_to_layer` still
works, and edges stay sorted by target.

A padded tensor is joined from *pieces*: slices of the sample's ids, and slices of constant
arrays. Slicing launches nothing on a GPU, so the launches do not grow with the number of hops.
A tensor's *recipe* lists its pieces, so that all tensors can be joined at once.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple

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


class PaddedShape(NamedTuple):
    """The numbers of nodes and edges in a padded batch."""

    size: Hashable  # what `Padding.size` reports: equal for equal shapes
    nodes: PerHop
    node_room: PerHop  # the most real nodes. The others are spare
    edges: PerHop


# One hop of one type in a sample: where its real entries start and end in the sample, where they
# start in the padded sample, and the length of the gap after them.
_Hop = tuple[int, int, int, int]
# The tensors to be made. Each is named by a type and a purpose, and has a dtype, shape and pieces.
_Name = tuple[StoreKey, str]
_Recipes = dict[_Name, tuple[torch.dtype, tuple[int, ...], list[Array]]]


class ShapePadder:
    """Pads samples on one device to one shape. It holds the constant arrays that fill the gaps."""

    def __init__(self, graph: Topology, shape: PaddedShape, device: torch.device) -> None:
        self._shape, self._device, self._dtype = shape, device, graph.dtype
        self._is_host = device.type == "cpu"
        self._num_nodes = {node_type: sum(sizes) for node_type, sizes in shape.nodes.items()}
        self._num_edges = {edge_type: sum(sizes) for edge_type, sizes in shape.edges.items()}
        longest = max(1, *self._num_nodes.values(), *self._num_edges.values())
        counting = np.arange(longest)
        self._counting = self._constant(counting, graph.dtype)
        self._zeros = self._constant(np.zeros(longest), graph.dtype)
        self._trues = self._constant(np.ones(longest), torch.bool)
        self._falses = self._constant(np.zeros(longest), torch.bool)

        # Padding repeats its type's first few ids, which are valid for reading features.
        cycles: dict[int, Array] = {}

        def filler_ids(num_ids: int) -> Array:
            period = max(1, min(num_ids, _FILLER_IDS))
            if period not in cycles:
                cycles[period] = self._constant(counting % period, graph.dtype)
            return cycles[period]

        self._node_fillers = {key: filler_ids(count) for key, count in graph.num_nodes.items()}
        self._edge_fillers = {key: filler_ids(len(row)) for key, (_, row) in graph.csc.items()}
        self._padding_edges = {
            edge_type: [self._edges_between_spares(edge_type, hop) for hop in range(len(sizes))]
            for edge_type, sizes in shape.edges.items()
        }

    def _constant(self, values: np.ndarray, dtype: torch.dtype) -> Array:
        """An array that all batches of this shape copy from, on the padder's device."""
        tensor = torch.from_numpy(values).to(self._device, dtype)
        return tensor.numpy() if self._is_host else tensor

    def _edges_between_spares(self, edge_type: EdgeType, hop: int) -> tuple[Array, Array]:
        """Returns the sources and the ascending targets of a whole hop of padding edges."""
        src, dst = end_types(edge_type)
        spare_sources, spare_targets = self._spare_nodes(src, hop + 1), self._spare_nodes(dst, hop)
        size = self._shape.edges[edge_type][hop]
        edges = np.arange(size)
        sources = spare_sources.start + edges % max(1, len(spare_sources))
        targets = spare_targets.start + edges * len(spare_targets) // max(1, size)
        return self._constant(sources, self._dtype), self._constant(targets, self._dtype)

    def _spare_nodes(self, node_type: NodeType, hop: int) -> range:
        """Returns the positions of a hop's spare nodes in the padded sample."""
        sizes = self._shape.nodes[node_type]
        hop_start = sum(sizes[:hop])
        return range(hop_start + self._shape.node_room[node_type][hop], hop_start + sizes[hop])

    def pad(self, allocate: Allocate, sample: Sample) -> Sample:
        """Returns `sample`, which must fit the shape, with padding."""
        shape, recipes = self._shape, _Recipes()
        node_hops = _split_into_hops(sample.nodes_per_hop, shape.nodes)
        edge_hops = _split_into_hops(sample.edges_per_hop, shape.edges)
        new_positions = self._new_positions(node_hops)
        node_spans, edge_spans = {}, {}
        for key, hops in node_hops.items():
            total, filler = self._num_nodes[key], self._node_fillers[key]
            self._plan_ids(recipes, (key, "node"), sample.node_ids[key], filler, hops, total)
            if key in sample.groups:  # the `batch` vector of disjoint sampling
                groups = sample.groups[key]
                self._plan_ids(recipes, (key, "group"), groups, self._zeros, hops, total)
            node_spans[key] = self._plan_gaps(recipes, (key, "node"), hops, total)
        for key, hops in edge_hops.items():
            total, filler = self._num_edges[key], self._edge_fillers[key]
            self._plan_ids(recipes, (key, "edge"), sample.edge_ids[key], filler, hops, total)
            edge_spans[key] = self._plan_gaps(recipes, (key, "edge"), hops, total)

        if self._is_host:
            made = _join_on_host(recipes, allocate)
            for key, hops in edge_hops.items():
                name, edge_index = (key, "edge_index"), sample.edge_index[key]
                made[name] = allocate(("padded", name), (2, self._num_edges[key]), edge_index.dtype)
                self._write_edge_index(made[name], key, edge_index, new_positions, hops)
        else:
            for key, hops in edge_hops.items():
                self._plan_edge_index(recipes, key, sample.edge_index[key], new_positions, hops)
            made = _join_on_gpu(recipes)

        padding = Padding(shape.size, nodes={}, edges={})
        padded = Sample({}, {}, {}, {}, {}, sample.metadata, {}, {}, padding)
        for key, spans in node_spans.items():
            padded.node_ids[key] = made[key, "node"]
            padded.nodes_per_hop[key] = list(shape.nodes[key])
            if key in sample.groups:
                padded.groups[key] = made[key, "group"]
            padding.nodes[key] = Gaps(made[key, "node mask"], spans, made.get((key, "node gaps")))
        for key, spans in edge_spans.items():
            padded.edge_ids[key] = made[key, "edge"]
            padded.edge_index[key] = made[key, "edge_index"]
            padded.edges_per_hop[key] = list(shape.edges[key])
            padding.edges[key] = Gaps(made[key, "edge mask"], spans, made.get((key, "edge gaps")))
        return padded

    def _new_positions(self, node_hops: dict[NodeType, list[_Hop]]) -> dict[NodeType, Array]:
        """Returns, for each node type, the position to which padding moves each real node."""
        pieces, bounds, total = list[Array](), {}, 0
        for node_type, hops in node_hops.items():
            first = total
            for start, end, new_start, _ in hops:
                pieces += [self._counting[new_start : new_start + end - start]]
                total += end - start
            bounds[node_type] = slice(first, total)
        joined = np.concatenate(pieces) if self._is_host else torch.cat(pieces)
        return {node_type: joined[bound] for node_type, bound in bounds.items()}

    def _plan_ids(
        self,
        recipes: _Recipes,
        name: _Name,
        ids: Tensor,
        filler: Array,
        hops: list[_Hop],
        total: int,
    ) -> None:
        """Adds the recipe for `ids` with `filler` in each gap."""
        real, pieces = ids.numpy() if self._is_host else ids, list[Array]()
        for start, end, _, gap in hops:
            pieces += [real[start:end], filler[:gap]]
        recipes[name] = ids.dtype, (total,), pieces or [real]  # `torch.cat` needs a tensor

    def _plan_gaps(
        self, recipes: _Recipes, name: _Name, hops: list[_Hop], total: int
    ) -> list[tuple[int, int]]:
        """Adds the recipes for one type's mask of real entries and, on a GPU, its gaps' positions.

        Returns the start and length of each gap. `zero_gaps` needs those, or the positions.
        """
        key, level = name
        mask, spans = list[Array](), list[tuple[int, int]]()
        positions, num_positions = [self._counting[:0]], 0
        for start, end, new_start, gap in hops:
            mask += [self._trues[: end - start], self._falses[:gap]]
            if gap:
                gap_start = new_start + end - start
                spans += [(gap_start, gap)]
                positions += [self._counting[gap_start : gap_start + gap]]
                num_positions += gap
        recipes[key, f"{level} mask"] = torch.bool, (total,), mask
        if not self._is_host:
            recipes[key, f"{level} gaps"] = self._dtype, (num_positions,), positions
        return spans

    def _padding_ends(self, edge_type: EdgeType, hop: int, gap: int) -> tuple[Array, Array]:
        """Returns the sources and the targets of the `gap` padding edges of one hop."""
        sources, targets = self._padding_edges[edge_type][hop]
        # A stride spreads even a short gap over the spare targets, and keeps their order.
        stride = self._shape.edges[edge_type][hop] // gap if gap else 1
        return sources[:gap], targets[: gap * stride : stride]

    def _write_edge_index(
        self,
        out: Tensor,
        edge_type: EdgeType,
        edge_index: Tensor,
        new_positions: dict[NodeType, Array],
        hops: list[_Hop],
    ) -> None:
        """Fills `out`, on the host, with an `edge_index` that follows the moved nodes.

        It looks positions up straight into `out`, since a pass over memory is what costs here.
        """
        old, new = edge_index.numpy(), out.numpy()
        for hop, (start, end, new_start, gap) in enumerate(hops):
            gap_start = new_start + end - start
            padding_ends = self._padding_ends(edge_type, hop, gap)
            for row, node_type in enumerate(end_types(edge_type)):
                real = new[row, new_start:gap_start]
                # In its default mode, `take` would first write to a buffer.
                new_positions[node_type].take(old[row, start:end], out=real, mode="clip")
                new[row, gap_start : gap_start + gap] = padding_ends[row]

    def _plan_edge_index(
        self,
        recipes: _Recipes,
        edge_type: EdgeType,
        edge_index: Tensor,
        new_positions: dict[NodeType, Array],
        hops: list[_Hop],
    ) -> None:
        """Adds the recipe, on a GPU, for an `edge_index` that follows the moved nodes."""
        src, dst = end_types(edge_type)
        if src == dst:  # one launch for both rows
            both = new_positions[src].index_select(0, edge_index.flatten())
            sources, targets = both[: edge_index.shape[1]], both[edge_index.shape[1] :]
        else:
            sources = new_positions[src].index_select(0, edge_index[0])
            targets = new_positions[dst].index_select(0, edge_index[1])

        first_row, second_row = list[Array](), list[Array]()
        for hop, (start, end, _, gap) in enumerate(hops):
            padding_sources, padding_targets = self._padding_ends(edge_type, hop, gap)
            first_row += [sources[start:end], padding_sources]
            second_row += [targets[start:end], padding_targets]
        shape = 2, self._num_edges[edge_type]
        recipes[edge_type, "edge_index"] = edge_index.dtype, shape, first_row + second_row


def _join_on_gpu(recipes: _Recipes) -> dict[_Name, Tensor]:
    """Makes all tensors of one dtype with two operators, each tensor in memory of its own."""
    by_dtype: dict[torch.dtype, dict[_Name, tuple[int, ...]]] = {}
    for name, (dtype, shape, _) in recipes.items():
        by_dtype.setdefault(dtype, {})[name] = shape
    made: dict[_Name, Tensor] = {}
    for dtype, shapes in by_dtype.items():
        pieces = [piece for name in shapes for piece in recipes[name][2]]
        # A narrow graph's edge ids may be wide, while the constants have the graph's dtype.
        joined = torch.cat(pieces).to(dtype)
        made.update(zip(shapes, split_copy(joined, list(shapes.values())), strict=True))
    return made


def _join_on_host(recipes: _Recipes, allocate: Allocate) -> dict[_Name, Tensor]:
    """Makes each tensor in memory of its own, so that keeping one does not keep the others."""
    made = {}
    for name, (dtype, shape, pieces) in recipes.items():
        made[name] = allocate(("padded", name), shape, dtype)
        if pieces:
            np.concatenate(pieces, out=made[name].numpy(), casting="unsafe")
    return made


def _split_into_hops(counts: PerHop, sizes: PerHop) -> dict[StoreKey, list[_Hop]]:
    """Works out where each hop of each type lies, given its real count and its padded size."""
    found: dict[StoreKey, list[_Hop]] = {}
    for key, sizes_per_hop in sizes.items():
        found[key] = []
        start = new_start = 0
        for count, size in zip(counts[key], sizes_per_hop, strict=True):
            found[key] += [(start, start + count, new_start, size - count)]
            start += count
            new_start += size
    return found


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
