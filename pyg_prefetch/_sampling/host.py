"""The host engine: runs the sampling kernel, with scratch space that follows the batch."""

import numpy as np
import torch

from .._kernels import columns
from .._transfer.memory import Allocate
from .pyg import from_output, to_output
from .sample import Sample, SampleSpec, Seeds
from .topology import Topology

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
        self.nbytes = sum(a.nbytes for a in vars(self).values() if isinstance(a, np.ndarray))


class HostEngine:
    """Safe to call from many threads at once. `idle` is scratch space that outlives it."""

    def __init__(self, graph: Topology, spec: SampleSpec, idle: list[Scratch]) -> None:
        from .._kernels.sample import collect, sample

        self.graph, self.spec = graph, spec
        self._idle, self._sample, self._collect = idle, sample, collect

    def __reduce__(self) -> tuple[object, ...]:
        return HostEngine, (self.graph, self.spec, [])

    def sample(self, seeds: Seeds, allocate: Allocate) -> Sample:
        graph, spec, seeded = self.graph, self.spec, len(seeds.ids)
        segments = np.zeros((seeded + spec.fanouts.size, columns.SEGMENT_COLUMNS), np.int64)
        end = 0
        for segment, (kind, ids) in zip(segments, seeds.ids.items(), strict=False):
            segment[columns.NODE_TYPE] = graph.node_types.index(kind)
            segment[columns.NODE_START], end = end, end + ids.shape[0]
            segment[columns.NODE_END] = end

        try:
            s = self._idle.pop()
        except IndexError:
            s = Scratch(graph.bases[-1], 1 << 16)
        needed = end + 1
        while needed:  # the same key makes the same draws, so a retry changes nothing
            if needed >= s.capacity:
                s = Scratch(graph.bases[-1], needed)
            np.concatenate([ids.numpy() for ids in seeds.ids.values()], out=s.nodes[:end])
            needed = self._sample(
                *(graph.relations(), spec.fanouts, spec.replace, np.uint64(seeds.key)),
                *(graph.bases, segments, seeded),
                *(s.nodes, s.slots, s.picks, s.sources, s.targets, s.labels, s.keys),
            )
        sample = self._collected(seeds, segments, s, allocate)
        if s.nbytes <= SCRATCH_LIMIT:
            self._idle.append(s)
        if spec.subgraph_type == "bidirectional":
            out = to_output(sample).to_bidirectional(keep_orig_edges=spec.keep_orig_edges)
            return from_output((), allocate, out)
        return sample

    def _collected(
        self, seeds: Seeds, segments: np.ndarray, s: Scratch, allocate: Allocate
    ) -> Sample:
        graph, hops, seeded = self.graph, self.spec.fanouts.shape[1], len(seeds.ids)
        node_counts = {kind: [0] * (hops + 1) for kind in graph.node_types}
        edge_counts = {kind: [0] * hops for kind in graph.edge_types}
        for i, row in enumerate(segments.tolist()):
            hop = 0 if i < seeded else 1 + (i - seeded) // len(graph.edge_types)
            added = row[columns.NODE_END] - row[columns.NODE_START]
            node_counts[graph.node_types[row[columns.NODE_TYPE]]][hop] += added
            if hop:
                found = row[columns.EDGE_END] - row[columns.EDGE_START]
                edge_counts[graph.edge_types[row[columns.RELATION]]][hop - 1] = found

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
        self._collect(segments, s.nodes, s.picks, s.sources, s.targets, node_out, edge_out)
        sample = Sample(nodes, pairs, edges, node_counts, edge_counts, seeds.metadata, {}, {})
        return graph.in_own_dtype(sample)
