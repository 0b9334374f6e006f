"""The device engine of neighbour sampling. Its samples are the host engine's, bit for bit.

It queues the launches of a `Workspace`, which `launches.py` explains, and later cuts the ids that
they have found to size.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from ..._keys import NodeType, end_types
from ..graph.sample import Sample, SampleSpec, Seeds
from . import launches
from .launches import WANTED_EDGES, Workspace, grid
from .structure import Structure

MOST_FANOUT = 256  # it is compiled into the kernel, and more takes too long to compile
LABEL_BYTES = 8  # per node of the graph, for the two batches that are being sampled
_MASK = 2**64 - 1


class Queued(NamedTuple):
    """A batch whose sampling kernels are queued."""

    seeds: Seeds
    workspace: Workspace  # its own, so a batch that is never finished leaves nothing to clean
    sizes_ready: torch.Event


class DeviceEngine:
    """Samples neighbours with the kernels in `_kernels/device.py`.

    `stream` must be current in all calls. The seeds are drawn before, since that may run the
    user's code, which has no business on that stream.
    """

    def __init__(self, structure: Structure, spec: SampleSpec, stream: torch.Stream) -> None:
        from ..._kernels.device import write_edges, write_nodes

        self.structure, self._spec, self._stream = structure, spec, stream
        self._write_edges, self._write_nodes = write_edges, write_nodes
        # These only grow, and are replaced when they do. So a workspace that has others is stale.
        self._seed_room: dict[NodeType, int] = {}
        self._edge_room: dict[int, int] = {}
        self._idle: list[Workspace] = []

    def start(self, seeds: Seeds) -> Queued:
        """Queues the sampling kernels of a batch, and the copy of their sizes to the host."""
        for node_type, ids in seeds.ids.items():
            if ids.shape[0] >= self._seed_room.get(node_type, 0):
                self._make_room_for(seeds)
        workspace = self._take_workspace()
        _write_inputs(workspace, seeds)
        for launch in workspace.launches:
            launch()
        return Queued(seeds, workspace, self._stream.record_event())

    def finish(self, queued: Queued) -> Sample:
        """Waits for a batch's sizes, and queues the kernels that cut its ids to them."""
        seeds, workspace, sizes_ready = queued
        sizes_ready.synchronize()
        marks = workspace.outputs.tolist()
        more_room = {}
        for expansion in workspace.expansions:
            wanted = marks[expansion.first_mark + WANTED_EDGES]
            if wanted > expansion.room:
                room = self._edge_room.get(expansion.first_mark, 0)
                more_room[expansion.first_mark] = max(room, wanted + wanted // 4)
        if more_room:  # the same RNG seed makes the same draws, so a retry changes nothing
            self._edge_room = self._edge_room | more_room
            return self.finish(self.start(seeds))

        sample = Sample({}, {}, {}, {}, {}, seeds.metadata, {}, {})
        self._cut_edges(workspace, marks, sample)
        self._cut_nodes(workspace, marks, sample)  # last, as it resets the labels
        self._idle.append(workspace)
        topology = self.structure.topology
        return topology.in_own_dtype(sample, topology.orders)

    def _cut_edges(self, workspace: Workspace, marks: list[int], sample: Sample) -> None:
        """Fills in the sample's edges, in tensors of the sizes that `marks` holds."""
        device = self.structure.device
        for edge_type, placed in self.structure.csc.items():
            totals = [marks[mark] for mark in workspace.edge_marks[edge_type]]
            count = totals[-1]
            index = torch.empty((2, count), dtype=torch.int64, device=device)
            ids = torch.empty(count, dtype=torch.int64, device=device)
            if count:
                labels = workspace.labels[end_types(edge_type)[0]]
                arrays = *workspace.edges[edge_type], labels, placed.order, index, ids
                self._write_edges[grid(count)](*arrays, count, launches.BLOCK)
            sample.edge_index[edge_type], sample.edge_ids[edge_type] = index, ids
            sample.edges_per_hop[edge_type] = [end - start for start, end in pairwise(totals)]

    def _cut_nodes(self, workspace: Workspace, marks: list[int], sample: Sample) -> None:
        """Fills in the sample's nodes, in tensors of the sizes that `marks` holds."""
        for node_type, labels in workspace.labels.items():
            totals = [0] + [marks[mark] for mark in workspace.node_marks[node_type]]
            count = totals[-1]
            ids = torch.empty(count, dtype=torch.int64, device=self.structure.device)
            if count:
                arrays = workspace.nodes[node_type], labels, ids
                self._write_nodes[grid(count)](*arrays, count, launches.BLOCK)
            sample.node_ids[node_type] = ids
            sample.nodes_per_hop[node_type] = [end - start for start, end in pairwise(totals)]

    def reserve(self) -> None:
        """Takes workspaces for two batches like the last, so a lack of memory shows at set-up."""
        self._idle = [self._take_workspace(), self._take_workspace()]

    def _make_room_for(self, seeds: Seeds) -> None:
        """Raises the room for seeds in later workspaces, so that `seeds` fit.

        It leaves some to spare, as the number of distinct link ends varies from batch to batch.
        """
        room = {}
        for node_type, ids in seeds.ids.items():
            wanted = len(ids) + len(ids) // 16 + 1
            room[node_type] = max(wanted, self._seed_room.get(node_type, 0))
        self._seed_room = room

    def _take_workspace(self) -> Workspace:
        """An idle workspace that has the present room, or else a new one."""
        while True:
            try:
                workspace = self._idle.pop()
            except IndexError:
                with torch.inference_mode(False):  # later epochs write to it, in any mode
                    return Workspace(self.structure, self._spec, self._seed_room, self._edge_room)
            if workspace.seed_room is self._seed_room and workspace.edge_room is self._edge_room:
                return workspace


def _write_inputs(workspace: Workspace, seeds: Seeds) -> None:
    """Writes a batch's seeds and RNG seeds into the pinned array that the first launch sends."""
    inputs, start = workspace.inputs, workspace.num_marks
    for mark, (node_type, ids) in enumerate(seeds.ids.items(), 1):
        inputs[mark] = ids.shape[0]
        inputs[start : start + ids.shape[0]] = ids.numpy()
        start += workspace.seed_room[node_type]
    unsigned_inputs, rng_seed = inputs.view(np.uint64), seeds.rng_seed
    for rng_mark in workspace.rng_marks:
        rng_seed = _next_rng_seed(rng_seed)
        if rng_mark is not None:
            unsigned_inputs[rng_mark] = rng_seed


def _next_rng_seed(rng_seed: int) -> int:
    """One step of SplitMix64, as the host's kernel takes from one expansion to the next."""
    mixed = (rng_seed + 0x9E3779B97F4A7C15) & _MASK
    mixed = (mixed ^ mixed >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    mixed = (mixed ^ mixed >> 27) * 0x94D049BB133111EB & _MASK
    return mixed ^ mixed >> 31
