"""The device engine: `start` queues a batch and waits for nothing, `finish` cuts it to size.

Its samples are the host engine's, bit for bit. All calls must have the same stream current.
"""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._graph.sample import Sample, SampleSpec, Seeds
from .._keys import StoreKey, end_types
from .structure import Structure

MOST_FANOUT = 256  # it is compiled into the kernel, and more takes too long to compile
LABEL_BYTES = 8  # per node of the graph, for the two batches that are being sampled
_BLOCK = 1024
_FIRST_FANOUT = 8  # the most that scratch space allows for until a batch needs more
_LABEL_LIMIT = 2**31 - 1
_MASK = 2**64 - 1


class _Expansion(NamedTuple):
    """One frontier segment through one edge type. `marks` are indices into the array of sizes."""

    relation: StoreKey
    fanout: int
    frontier: int  # the most nodes that it can have
    marks: tuple[int, int, int, int, int]  # its begin and end, nodes and edges so far, its own
    room: int  # for edges


class _Scratch:
    """The memory and the launches for one batch at a time.

    `marks` holds a zero, each seed type's count, then for each expansion its key, the edges that
    it wanted, and the edges and nodes after it; then the seeds.
    """

    def __init__(
        self,
        structure: Structure,
        spec: SampleSpec,
        seeds: dict[StoreKey, int],
        rooms: dict[int, int],
    ) -> None:
        self.seeds, self.rooms = seeds, rooms
        self.keyed: list[int | None] = []  # where each of a batch's successive keys goes
        self.expansions: list[_Expansion] = []
        self._structure = structure
        node_room, edge_room = self._lay_out(spec)
        if max([*node_room.values()]) + max([0, *edge_room.values()]) > _LABEL_LIMIT:
            raise OverflowError("A batch has too many nodes and edges to sample")
        self.nodes = {kind: self._new(room) for kind, room in node_room.items()}
        self.edges = {
            r: (self._new(n), self._new(n, structure.csc[r][1].dtype), self._new(n, torch.int32))
            for r, n in edge_room.items()
        }
        self.labels = {
            kind: self._new(count, torch.int32).fill_(_LABEL_LIMIT)
            for kind, count in structure.graph.num_nodes.items()
        }
        sizes = self.size + sum(seeds.values()), self.size
        inputs, self.outputs = (
            torch.zeros(size, dtype=torch.int64, device="cpu", pin_memory=True) for size in sizes
        )
        self.inputs = inputs.numpy()
        self.launches = self._launches(inputs, spec.replace)

    def _new(self, count: int, dtype: torch.dtype = torch.int64) -> Tensor:
        return torch.empty(max(count, 1), dtype=dtype, device=self._structure.device)

    def _lay_out(self, spec: SampleSpec) -> tuple[dict[StoreKey, int], dict[StoreKey, int]]:
        """Follows the host's kernel through its segments. Returns the room for nodes and edges."""
        graph = self._structure.graph
        first = {kind: 1 + i for i, kind in enumerate(self.seeds)}
        node_mark = {kind: first.get(kind, 0) for kind in graph.num_nodes}
        node_room = {kind: self.seeds.get(kind, 0) for kind in graph.num_nodes}
        edge_mark, edge_room = dict.fromkeys(graph.csc, 0), dict.fromkeys(graph.csc, 0)
        frontier = [(kind, 0, first[kind], most) for kind, most in self.seeds.items()]
        self.hops, own = [(dict(node_mark), dict(edge_mark))], 1 + len(self.seeds)
        for fanouts in spec.fanouts.T.tolist():
            found = []
            for (relation, (_, row)), fanout in zip(graph.csc.items(), fanouts, strict=True):
                (src, dst), added = end_types(relation), 0
                before = node_mark[src]
                for kind, begin, end, most in frontier:
                    if kind != dst or fanout == 0:
                        continue
                    self.keyed.append(own if most and len(row) else None)
                    if most and len(row):
                        degree = min(-(-len(row) // graph.num_nodes[dst]), _FIRST_FANOUT)
                        each = degree if fanout < 0 else min(fanout, degree)
                        room = self.rooms.get(own, most * each)
                        marks = begin, end, node_mark[src], edge_mark[relation], own
                        self.expansions.append(_Expansion(relation, fanout, most, marks, room))
                        edge_mark[relation], node_mark[src] = own + 2, own + 3
                        edge_room[relation] += room
                        added, own = added + room, own + 4
                added = min(added, graph.num_nodes[src])
                node_room[src] += added
                found.append((src, before, node_mark[src], added))
            frontier = found
            self.hops.append((dict(node_mark), dict(edge_mark)))
        self.size = own
        return node_room, edge_room

    def _launches(self, inputs: Tensor, replace: bool) -> list[Callable[[], object]]:
        from .._kernels import device as kernels

        marks = self._new(len(inputs))
        launches: list[Callable[[], object]] = [partial(marks.copy_, inputs, non_blocking=True)]
        seeds = zip(self.seeds, marks[self.size :].split([*self.seeds.values()]), strict=True)
        for mark, (kind, ids) in enumerate(seeds, 1):
            arrays = ids, self.nodes[kind], self.labels[kind], marks
            launches += [partial(kernels.label_seeds[_grid(len(ids))], *arrays, mark, _BLOCK)]
        for relation, fanout, most, at, room in self.expansions:
            (src, dst), (colptr, row, _) = end_types(relation), self._structure.csc[relation]
            width = 128 if fanout < 0 else 1 << (fanout - 1).bit_length()
            rows = max(2, min(256, _BLOCK // width))
            blocks, spans, how = _grid(most, rows), _grid(room), (fanout, replace, rows)
            sums, wins = (self._new(*blocks), self._new(*blocks)), self._new(*spans)
            frontier, labels, edges = self.nodes[dst], self.labels[src], self.edges[relation]
            chosen = colptr, row, frontier, labels, marks, *sums, *edges
            labelled = edges[1], labels, self.nodes[src], marks, wins
            launches += [
                partial(kernels.count_edges[blocks], colptr, frontier, marks, *sums, *at[:2], *how),
                partial(kernels.choose_edges[blocks], *chosen, *at, room, *how, width),
                partial(kernels.count_nodes[spans], edges[1], labels, marks, wins, *at[2:], _BLOCK),
                partial(kernels.label_nodes[spans], *labelled, *at[2:], _BLOCK),
            ]
        return [*launches, partial(self.outputs.copy_, marks[: self.size], non_blocking=True)]


class Started(NamedTuple):
    seeds: Seeds
    scratch: _Scratch  # its own, so a batch that is never finished leaves nothing to clean
    sized: torch.Event


class DeviceEngine:
    def __init__(self, structure: Structure, spec: SampleSpec, stream: torch.Stream) -> None:
        from .._kernels.device import write_edges, write_nodes

        self.structure, self.spec, self._stream = structure, spec, stream
        self._write_edges, self._write_nodes = write_edges, write_nodes
        # They only grow, and are replaced when they do, so older scratch space is known by them.
        self._seeds: dict[StoreKey, int] = {}
        self._rooms: dict[int, int] = {}
        self._idle: list[_Scratch] = []

    def start(self, seeds: Seeds) -> Started:
        counts = {kind: ids.shape[0] for kind, ids in seeds.ids.items()}
        if any(count >= self._seeds.get(kind, 0) for kind, count in counts.items()):
            self._seeds = {
                k: max(n + n // 16 + 1, self._seeds.get(k, 0)) for k, n in counts.items()
            }
        scratch = self._scratch()
        inputs, at, key = scratch.inputs, scratch.size, seeds.rng_seed
        for mark, kind in enumerate(counts, 1):
            inputs[mark], inputs[at : at + counts[kind]] = counts[kind], seeds.ids[kind].numpy()
            at += scratch.seeds[kind]
        keys = inputs.view(np.uint64)
        for own in scratch.keyed:
            key = _next_key(key)
            if own is not None:
                keys[own] = key
        for launch in scratch.launches:
            launch()
        return Started(seeds, scratch, self._stream.record_event())

    def finish(self, started: Started) -> Sample:
        """The edges have the graph's own ids."""
        seeds, scratch, sized = started
        sized.synchronize()
        marks = scratch.outputs.tolist()
        wanted = {
            at[4]: marks[at[4] + 1]
            for *_, at, room in scratch.expansions
            if marks[at[4] + 1] > room
        }
        if wanted:  # the same key makes the same draws, so a retry changes nothing
            rooms = {own: max(n + n // 4, self._rooms.get(own, 0)) for own, n in wanted.items()}
            self._rooms = self._rooms | rooms
            return self.finish(self.start(seeds))

        sample = Sample({}, {}, {}, {}, {}, seeds.metadata, {}, {})
        new = partial(torch.empty, dtype=torch.int64, device=self.structure.device)
        for relation, (_, _, order) in self.structure.csc.items():
            upto = [marks[edges[relation]] for _, edges in scratch.hops]
            sample.edges_per_hop[relation], count = [b - a for a, b in pairwise(upto)], upto[-1]
            sample.edge_index[relation], sample.edge_ids[relation] = out = new(2, count), new(count)
            if count:
                arrays = (
                    *scratch.edges[relation],
                    scratch.labels[end_types(relation)[0]],
                    order,
                    *out,
                )
                self._write_edges[_grid(count)](*arrays, count, _BLOCK)
        for kind, labels in scratch.labels.items():
            upto = [0] + [marks[nodes[kind]] for nodes, _ in scratch.hops]
            sample.nodes_per_hop[kind], count = [b - a for a, b in pairwise(upto)], upto[-1]
            sample.node_ids[kind] = ids = new(count)
            if count:
                self._write_nodes[_grid(count)](scratch.nodes[kind], labels, ids, count, _BLOCK)
        self._idle.append(scratch)
        return sample

    def reserve(self) -> None:
        """Takes the scratch space for two batches like the last, so that a lack of it shows now."""
        self._idle = [self._scratch(), self._scratch()]

    def _scratch(self) -> _Scratch:
        while True:
            try:
                scratch = self._idle.pop()
            except IndexError:
                with torch.inference_mode(False):  # later epochs write to it, in any mode
                    return _Scratch(self.structure, self.spec, self._seeds, self._rooms)
            if scratch.seeds is self._seeds and scratch.rooms is self._rooms:
                return scratch


def _grid(count: int, block: int = _BLOCK) -> tuple[int]:
    return (-(-count // block),)


def _next_key(key: int) -> int:
    """SplitMix64, as the host's kernel moves from one segment to the next."""
    z = (key + 0x9E3779B97F4A7C15) & _MASK
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    z = (z ^ z >> 27) * 0x94D049BB133111EB & _MASK
    return z ^ z >> 31
