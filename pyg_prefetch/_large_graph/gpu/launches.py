"""The device memory and the kernel launches with which the device engine samples one batch.

An expansion takes the nodes that one hop has added through one edge type. No launch may wait to
learn a size, so all sizes live in the array `marks` on the device, and a launch is told at which
positions to read and write them. It holds:

    a zero
    the number of seeds of each node type
    for each expansion: its RNG seed, the edges that it wanted, the edges so far, the nodes so far
    the seeds themselves

One copy brings the RNG seeds and the seeds there, and another brings the sizes back. Memory is
allocated before the sizes are known, so the engine samples a batch again, in a larger workspace,
if an expansion wanted more edges than it had room for.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..._keys import EdgeType, NodeType, end_types
from ..graph.sample import SampleSpec
from .structure import Structure

BLOCK = 1024  # elements for each program of a kernel
_FIRST_FANOUT = 8  # the most edges per node that there is room for, until a batch needs more
_UNSEEN = 2**31 - 1  # the label of a node that is not in the batch
_ZERO_MARK = 0
# An expansion's marks, as offsets from its first.
WANTED_EDGES, _EDGES_AFTER, _NODES_AFTER, _MARKS_PER_EXPANSION = 1, 2, 3, 4


class _Frontier(NamedTuple):
    """A run of nodes that one hop has added, by the marks that hold its bounds."""

    node_type: NodeType
    begin_mark: int
    end_mark: int
    most_nodes: int


class Expansion(NamedTuple):
    """Takes one frontier through one edge type, in four launches."""

    edge_type: EdgeType
    fanout: int
    frontier: _Frontier
    nodes_mark: int  # holds the number of source nodes before it
    edges_mark: int  # holds the number of edges before it
    first_mark: int  # the first of its own
    room: int  # for edges


class Workspace:
    """The memory and the launches for one batch at a time.

    Args:
        structure: The graph.
        spec: How to sample.
        seed_room: The most seeds of each type.
        edge_room: The edges to make room for, by the first mark of the expansions that have
            needed more than the default.
    """

    def __init__(
        self,
        structure: Structure,
        spec: SampleSpec,
        seed_room: dict[NodeType, int],
        edge_room: dict[int, int],
    ) -> None:
        self._structure, self.seed_room, self.edge_room = structure, seed_room, edge_room
        self.expansions: list[Expansion] = []
        # The marks that hold each type's total before the first hop, and after each.
        self.node_marks = {key: [_ZERO_MARK] for key in structure.topology.num_nodes}
        self.edge_marks = {key: [_ZERO_MARK] for key in structure.csc}
        # Where each of a batch's successive RNG seeds goes. None stands for an expansion that can
        # find nothing: it is not launched, but the host's kernel spends an RNG seed on it.
        self.rng_marks: list[int | None] = []
        self.num_marks = 1 + len(seed_room)  # without the seeds
        most_nodes, most_edges = self._lay_out(spec)
        if max(most_nodes.values()) + max(most_edges.values(), default=0) > _UNSEEN:
            raise OverflowError(
                "A batch has too many nodes and edges to sample. Lower the batch size or fan-out"
            )

        self.nodes = {node_type: self._empty(count) for node_type, count in most_nodes.items()}
        self.edges = {  # their positions in the sorted graph, their sources and their targets
            edge_type: (
                self._empty(count),
                self._empty(count, structure.topology.csc[edge_type].row.dtype),
                self._empty(count, torch.int32),
            )
            for edge_type, count in most_edges.items()
        }
        self.labels = {
            node_type: self._empty(count, torch.int32).fill_(_UNSEEN)
            for node_type, count in structure.topology.num_nodes.items()
        }
        pinned_zeros = partial(torch.zeros, dtype=torch.int64, device="cpu", pin_memory=True)
        inputs = pinned_zeros(self.num_marks + sum(seed_room.values()))
        self.inputs, self.outputs = inputs.numpy(), pinned_zeros(self.num_marks)
        self.launches = self._prepare_launches(inputs, spec.replace)

    def _empty(self, count: int, dtype: torch.dtype = torch.int64) -> Tensor:
        """An array on the device. It has at least one element, so a kernel gets an address."""
        return torch.empty(max(count, 1), dtype=dtype, device=self._structure.device)

    def _lay_out(self, spec: SampleSpec) -> tuple[dict[NodeType, int], dict[EdgeType, int]]:
        """Lists the expansions in the order of the host's kernel.

        Returns the most nodes and the most edges that each type can then have.
        """
        topology = self._structure.topology
        most_nodes = dict.fromkeys(topology.num_nodes, 0) | self.seed_room
        most_edges = dict.fromkeys(topology.csc, 0)
        frontiers = []
        for mark, (node_type, count) in enumerate(self.seed_room.items(), 1):
            self.node_marks[node_type] = [mark]
            frontiers.append(_Frontier(node_type, _ZERO_MARK, mark, count))

        for fanouts in spec.fanouts.T.tolist():
            for marks in (*self.node_marks.values(), *self.edge_marks.values()):
                marks.append(marks[-1])
            next_frontiers = []
            for edge_type, fanout in zip(topology.csc, fanouts, strict=True):
                source_type, target_type = end_types(edge_type)
                begin_mark, edges = self.node_marks[source_type][-1], 0
                for frontier in frontiers:
                    if frontier.node_type == target_type and fanout != 0:
                        edges += self._add_expansion(edge_type, fanout, frontier)
                nodes = min(edges, topology.num_nodes[source_type])
                most_edges[edge_type] += edges
                most_nodes[source_type] += nodes
                end_mark = self.node_marks[source_type][-1]
                next_frontiers.append(_Frontier(source_type, begin_mark, end_mark, nodes))
            frontiers = next_frontiers
        return most_nodes, most_edges

    def _add_expansion(self, edge_type: EdgeType, fanout: int, frontier: _Frontier) -> int:
        """Gives an expansion its marks. Returns its room for edges."""
        topology = self._structure.topology
        source_type, target_type = end_types(edge_type)
        num_edges = len(topology.csc[edge_type].row)
        if not (frontier.most_nodes and num_edges):
            self.rng_marks.append(None)
            return 0
        mean_degree = -(-num_edges // topology.num_nodes[target_type])
        per_node = min(mean_degree, _FIRST_FANOUT, fanout if fanout > 0 else mean_degree)
        first_mark = self.num_marks
        room = self.edge_room.get(first_mark, frontier.most_nodes * per_node)
        before = self.node_marks[source_type][-1], self.edge_marks[edge_type][-1]
        self.expansions.append(Expansion(edge_type, fanout, frontier, *before, first_mark, room))
        self.rng_marks.append(first_mark)
        self.edge_marks[edge_type][-1] = first_mark + _EDGES_AFTER
        self.node_marks[source_type][-1] = first_mark + _NODES_AFTER
        self.num_marks += _MARKS_PER_EXPANSION
        return room

    def _prepare_launches(self, inputs: Tensor, replace: bool) -> list[Callable[[], object]]:
        """The calls that sample one batch. Their arguments are the same for every batch."""
        from ..._kernels.device import label_seeds

        marks = self._empty(len(inputs))
        launches: list[Callable[[], object]] = [partial(marks.copy_, inputs, non_blocking=True)]
        seed_ids = marks[self.num_marks :].split(list(self.seed_room.values()))
        for mark, (node_type, ids) in enumerate(zip(self.seed_room, seed_ids, strict=True), 1):
            arrays = ids, self.nodes[node_type], self.labels[node_type], marks
            launches.append(partial(label_seeds[grid(len(ids))], *arrays, mark, BLOCK))
        for expansion in self.expansions:
            launches += self._expansion_launches(expansion, marks, replace)
        launches.append(partial(self.outputs.copy_, marks[: self.num_marks], non_blocking=True))
        return launches

    def _expansion_launches(
        self, expansion: Expansion, marks: Tensor, replace: bool
    ) -> list[Callable[[], object]]:
        """Counts and chooses the edges of a frontier, then counts and labels their new sources."""
        from ..._kernels import device as kernels

        edge_type, fanout, frontier, nodes_mark, edges_mark, first_mark, room = expansion
        source_type, target_type = end_types(edge_type)
        colptr, row, _ = self._structure.csc[edge_type]
        target_ids, source_ids = self.nodes[target_type], self.nodes[source_type]
        labels, edges = self.labels[source_type], self.edges[edge_type]

        # A program takes some nodes of the frontier, each with `width` lanes for its edges.
        width = 128 if fanout < 0 else 1 << (fanout - 1).bit_length()
        nodes_per_program = max(2, min(256, BLOCK // width))
        by_node, by_edge = grid(frontier.most_nodes, nodes_per_program), grid(room)
        sums = self._empty(*by_node), self._empty(*by_node)  # of each program's edges and draws
        new_node_sums = self._empty(*by_edge)
        bounds = frontier.begin_mark, frontier.end_mark
        totals = nodes_mark, edges_mark, first_mark
        constants = fanout, replace, nodes_per_program

        counting = colptr, target_ids, marks, *sums, *bounds, *constants
        choosing = colptr, row, target_ids, labels, marks, *sums, *edges, *bounds, *totals, room
        bids = edges[1], labels  # edges bid in `labels` to be the first with their source
        finding = marks, new_node_sums, *totals, BLOCK
        return [
            partial(kernels.count_edges[by_node], *counting),
            partial(kernels.choose_edges[by_node], *choosing, *constants, width),
            partial(kernels.count_nodes[by_edge], *bids, *finding),
            partial(kernels.label_nodes[by_edge], *bids, source_ids, *finding),
        ]


def grid(count: int, per_program: int | None = None) -> tuple[int]:
    """The launch grid that covers `count` elements."""
    return (-(-count // (per_program or BLOCK)),)
