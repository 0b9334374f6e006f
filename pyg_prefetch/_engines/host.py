"""The host engine: runs the sampling kernel, with scratch space that follows the batch."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from .._graph.sample import Sample, SampleSpec, Seeds
from .._graph.topology import Parts, Topology
from .._kernels import columns
from .._keys import end_types
from .._transfer.memory import Allocate
from .pyg import from_output, to_output

DENSE_LIMIT = 2**24  # nodes up to which a label per node (64 MB) beats a hash table
SCRATCH_LIMIT = 256 * 10**6
_LABEL_LIMIT = 2**31 - 1
_NO_LIMITS = np.empty(0, np.int64)


class Scratch:
    """What one thread needs to sample. It grows with the batch, not with the graph."""

    def __init__(self, num_nodes: int, capacity: int, disjoint: bool = False) -> None:
        if capacity > _LABEL_LIMIT:
            raise OverflowError(f"A batch of {capacity} nodes and edges is too large to sample")
        self.capacity = capacity = min(capacity + capacity // 4 + 1, _LABEL_LIMIT)
        self.nodes, self.slots, self.picks, self.sources = (
            np.empty(capacity, np.int64) for _ in range(4)
        )
        self.targets = np.empty(capacity, np.int32)
        self.disjoint, self.groups = disjoint, np.empty(capacity * disjoint, np.int64)
        is_dense = num_nodes <= DENSE_LIMIT and not disjoint
        hashed = 0 if is_dense else 1 << (capacity * 3 // 2).bit_length()
        self.labels = np.zeros(hashed or num_nodes, np.int32)
        self.keys = np.zeros(hashed, np.int64)
        self.nbytes = sum(a.nbytes for a in vars(self).values() if isinstance(a, np.ndarray))


class HostEngine:
    """Safe to call from many threads at once. `idle` is scratch space that outlives it."""

    def __init__(self, graph: Topology, spec: SampleSpec, idle: list[Scratch]) -> None:
        from .._kernels.sample import collect, sampler

        self.graph, self.spec = graph, spec
        self._idle, self._collect = idle, collect
        self._sample = sampler(spec.disjoint, graph.is_temporal, bool(graph.weights))
        self._mode = (
            int(graph.bases[-1]).bit_length() if spec.disjoint else None,
            spec.latest if graph.is_temporal else None,
            True if graph.weights else None,
        )
        if spec.subgraph_type == "induced":
            from .._kernels.induce import inducer

            self._inducers = {
                k: inducer(f"int{8 * row.itemsize}") for k, (_, row) in graph.csc.items()
            }

    def __reduce__(self) -> tuple[object, ...]:
        return HostEngine, (self.graph, self.spec, [])

    def sample(self, seeds: Seeds, allocate: Allocate, as_positions: bool = False) -> Sample:
        """The edges have the graph's own ids, or as from PyG's samplers their sorted positions."""
        orders = {} if as_positions else self.graph.orders
        graph, spec, seeded = self.graph, self.spec, len(seeds.ids)
        segments = np.zeros((seeded + spec.fanouts.size, columns.SEGMENT_COLUMNS), np.int64)
        end = 0
        for segment, (kind, ids) in zip(segments, seeds.ids.items(), strict=False):
            segment[columns.NODE_TYPE] = graph.node_types.index(kind)
            segment[columns.NODE_START], end = end, end + ids.shape[0]
            segment[columns.NODE_END] = end

        if spec.disjoint and end << int(graph.bases[-1]).bit_length() >= 2**63:
            raise OverflowError(f"{end} seeds are too many for disjoint sampling on this graph")
        try:
            s = self._idle.pop()
        except IndexError:
            s = Scratch(graph.bases[-1], 1 << 16, spec.disjoint)
        needed, relations = end + 1, graph.relations()
        while needed:  # the same key makes the same draws, so a retry changes nothing
            if needed >= s.capacity or s.disjoint != spec.disjoint:
                s = Scratch(graph.bases[-1], needed, spec.disjoint)
            np.concatenate([ids.numpy() for ids in seeds.ids.values()], out=s.nodes[:end])
            needed = self._sample(
                *(relations, spec.fanouts, spec.replace, np.uint64(seeds.rng_seed)),
                *(graph.bases, segments, seeded),
                *(s.nodes, s.slots, s.picks, s.sources, s.targets, s.labels, s.keys),
                *(s.groups, _NO_LIMITS if seeds.limits is None else seeds.limits, *self._mode),
            )
        sample = self._collected(seeds, relations, segments, s, orders, allocate)
        if spec.subgraph_type == "induced":
            sample = self._induced(sample, s, orders, allocate)
        if s.nbytes <= SCRATCH_LIMIT:
            self._idle.append(s)
        sample = graph.in_own_dtype(sample, orders)
        if spec.subgraph_type == "bidirectional":
            out = to_output(sample).to_bidirectional(keep_orig_edges=spec.keep_orig_edges)
            return from_output((), allocate, out)
        return sample

    def _collected(
        self,
        seeds: Seeds,
        relations: np.ndarray,
        segments: np.ndarray,
        s: Scratch,
        orders: Parts,
        allocate: Allocate,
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
        groups = {k: allocate((k, "group"), v.shape, long) for k, v in nodes.items() if s.disjoint}
        node_out = np.array(
            [(nodes[k].data_ptr(), groups[k].data_ptr() if groups else 0) for k in nodes], np.int64
        )
        edge_out = np.zeros((len(pairs), 5), np.int64)
        edge_out[:, 0] = list(map(Tensor.data_ptr, pairs.values()))
        edge_out[:, 1] = edge_out[:, 0] + [ids.nbytes for ids in edges.values()]
        edge_out[:, 2] = list(map(Tensor.data_ptr, edges.values()))
        edge_out[:, 3] = [orders[k].data_ptr() if k in orders else 0 for k in pairs]
        edge_out[:, 4] = relations[:, columns.NUM_EDGES]
        self._collect(
            segments, s.nodes, s.groups, s.picks, s.sources, s.targets, node_out, edge_out
        )
        for positions in groups.values() if seeds.groups is not None else ():
            positions.numpy()[:] = seeds.groups[positions.numpy()]  # type: ignore[index]
        return Sample(nodes, pairs, edges, node_counts, edge_counts, seeds.metadata, groups, {})

    def _induced(self, sample: Sample, s: Scratch, orders: Parts, allocate: Allocate) -> Sample:
        """All the graph's edges between the sampled nodes. They belong to no hop."""
        pairs, edges = {}, {}
        for kind, (colptr, row) in self.graph.csc.items():
            nodes = [sample.node_ids[end].numpy() for end in end_types(kind)]
            induce = partial(
                self._inducers[kind], colptr.numpy(), row.numpy(), *nodes, s.labels, s.keys
            )
            count = induce(np.empty((2, 0), np.int64), np.empty(0, np.int64))
            pairs[kind] = allocate((kind, "induced pair"), (2, count), torch.int64)
            edges[kind] = allocate((kind, "induced edge"), (count,), torch.int64)
            induce(pairs[kind].numpy(), edges[kind].numpy())
            if kind in orders:
                edges[kind].numpy()[:] = np.from_dlpack(orders[kind])[edges[kind].numpy()]
        return sample._replace(edge_index=pairs, edge_ids=edges, nodes_per_hop={}, edges_per_hop={})
