"""Runs the sampling kernel: scratch space in, PyG's sampler output out."""

from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch_geometric.sampler import HeteroSamplerOutput, SamplerOutput

from . import tables
from .memory import Allocate
from .topology import Key, Topology, check_ids

Output: TypeAlias = SamplerOutput | HeteroSamplerOutput

DENSE_LIMIT = 2**24  # nodes up to which a label per node (64 MB) beats a hash table
SCRATCH_LIMIT = 256 * 10**6
_LABEL_LIMIT = 2**31 - 1


class Scratch:
    """What one thread needs to sample. It grows with the batch, not with the graph."""

    def __init__(self, num_nodes: int, capacity: int) -> None:
        if capacity > _LABEL_LIMIT:
            raise OverflowError(f"A batch of {capacity} nodes and edges is too large to sample")
        self.capacity = capacity = min(capacity + capacity // 4 + 1, _LABEL_LIMIT)
        self.nodes, self.slots, self.picks, self.sources = (
            np.empty(capacity, np.int64) for _ in range(4)
        )
        self.targets = np.empty(capacity, np.int32)
        hashed = 0 if num_nodes <= DENSE_LIMIT else 1 << (capacity * 3 // 2).bit_length()
        self.labels = np.zeros(hashed or num_nodes, np.int32)
        self.keys = np.zeros(hashed, np.int64)

    @property
    def nbytes(self) -> int:
        return sum(a.nbytes for a in vars(self).values() if isinstance(a, np.ndarray))


class SubgraphSampler:
    """Safe to call from many threads at once."""

    def __init__(self, topology: Topology) -> None:
        from . import sample_kernel

        self.topology = topology
        self._kernels = sample_kernel.sample, sample_kernel.collect
        self._idle: list[Scratch] = []

    def __reduce__(self) -> tuple[object, ...]:
        return SubgraphSampler, (self.topology,)

    def sample(
        self,
        seeds: dict[Key, Tensor],
        fanouts: np.ndarray,
        replace: bool,
        key: int,
        allocate: Allocate,
    ) -> Output:
        graph = self.topology
        segments = np.zeros((len(seeds) + fanouts.size, tables.SEGMENT_COLUMNS), np.int64)
        end = 0
        for segment, (kind, ids) in zip(segments, seeds.items(), strict=False):
            if kind not in graph.num_nodes:
                raise ValueError(f"The seeds have the unknown node type {kind!r}")
            check_ids(ids, graph.num_nodes[kind], "A seed is")
            segment[tables.NODE_TYPE] = graph.node_types.index(kind)
            segment[tables.NODE_START], end = end, end + len(ids)
            segment[tables.NODE_END] = end

        try:
            s = self._idle.pop()
        except IndexError:
            s = Scratch(graph.bases[-1], 1 << 16)
        needed = end + 1
        while needed:  # the same key makes the same draws, so a retry changes nothing
            if needed >= s.capacity:
                s = Scratch(graph.bases[-1], needed)
            np.concatenate([ids.numpy() for ids in seeds.values()], out=s.nodes[:end])
            needed = self._kernels[0](
                *(graph.relations(), fanouts, replace, np.uint64(key)),
                *(graph.bases, segments, len(seeds)),
                *(s.nodes, s.slots, s.picks, s.sources, s.targets, s.labels, s.keys),
            )
        out = self._collect(segments, len(seeds), fanouts.shape[1], s, allocate)
        if s.nbytes <= SCRATCH_LIMIT:
            self._idle.append(s)
        return out

    def _collect(
        self, segments: np.ndarray, seeded: int, hops: int, s: Scratch, allocate: Allocate
    ) -> Output:
        graph = self.topology
        node_counts = {kind: [0] * (hops + 1) for kind in graph.node_types}
        edge_counts = {kind: [0] * hops for kind in graph.edge_types}
        for i, row in enumerate(segments.tolist()):
            hop = 0 if i < seeded else 1 + (i - seeded) // len(graph.edge_types)
            added = row[tables.NODE_END] - row[tables.NODE_START]
            node_counts[graph.node_types[row[tables.NODE_TYPE]]][hop] += added
            if hop:
                found = row[tables.EDGE_END] - row[tables.EDGE_START]
                edge_counts[graph.edge_types[row[tables.RELATION]]][hop - 1] = found

        long = torch.int64
        nodes = {k: allocate((k, "node"), (sum(n),), long) for k, n in node_counts.items()}
        pairs = {k: allocate((k, "pair"), (2, sum(n)), long) for k, n in edge_counts.items()}
        edges = {k: allocate((k, "edge"), (sum(n),), long) for k, n in edge_counts.items()}
        node_out = np.array([ids.data_ptr() for ids in nodes.values()], np.int64)
        edge_out = np.array(
            [
                (pair.data_ptr(), pair.data_ptr() + edge.nbytes, edge.data_ptr())
                for pair, edge in zip(pairs.values(), edges.values(), strict=True)
            ],
            np.int64,
        ).reshape(-1, 3)
        self._kernels[1](segments, s.nodes, s.picks, s.sources, s.targets, node_out, edge_out)

        if graph.dtype != long:  # as pyg-lib does
            limit = torch.iinfo(graph.dtype).max
            if max(graph.num_nodes.values()) - 1 > limit:
                raise OverflowError(f"Node ids do not fit the graph's index type {graph.dtype}")
            nodes, pairs, edges = (
                {k: v.to(graph.dtype) for k, v in part.items()} for part in (nodes, pairs, edges)
            )
        rows, cols = {k: v[0] for k, v in pairs.items()}, {k: v[1] for k, v in pairs.items()}
        parts = (nodes, rows, cols, edges, node_counts, edge_counts)
        cls = SamplerOutput if None in nodes else HeteroSamplerOutput
        *ids, per_node, per_edge = (part[None] for part in parts) if None in nodes else parts
        return cls(*ids, num_sampled_nodes=per_node, num_sampled_edges=per_edge)
