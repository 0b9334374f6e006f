"""The host engine of neighbour sampling. It runs a numba kernel, on any number of threads.

The kernel writes into reusable arrays, the scratch space, in segments: the seeds of one type,
or what one hop has found through one edge type. A second kernel copies those into tensors.
"""

from collections.abc import Collection

import numpy as np
import torch
from torch import Tensor

from .._kernels import columns
from .._keys import EdgeType, NodeType
from .._prefetch.memory import Allocate, address_of
from .graph.sample import Sample, SampleSpec, Seeds
from .graph.topology import TensorsByType, Topology
from .induced import Inducer, LabelSpace
from .links.exclusion import Exclusion, may_mix_with_others, types_that_fit, with_edges_of
from .outputs import from_output, to_output

DENSE_LIMIT = 2**24  # nodes up to which a label per node (64 MB) beats a hash table
SCRATCH_LIMIT = 256 * 10**6  # bytes. More scratch space than this is not kept between batches
_FIRST_CAPACITY = 1 << 16
_LABEL_LIMIT = 2**31 - 1
_NO_LIMITS = np.empty(0, np.int64)


class Scratch:
    """The arrays that one thread needs to sample. They grow with the batch, not with the graph."""

    def __init__(self, num_nodes: int, capacity: int, disjoint: bool = False) -> None:
        if capacity > _LABEL_LIMIT:
            raise OverflowError(
                f"A batch of {capacity} nodes and edges is too large to sample. "
                "Lower the batch size or the fan-out"
            )
        self.capacity = capacity = min(capacity + capacity // 4 + 1, _LABEL_LIMIT)
        self.disjoint = disjoint
        # An entry per sampled node:
        self.nodes = np.empty(capacity, np.int64)
        self.buckets = np.empty(capacity, np.int64)  # where its label is
        self.groups = np.empty(capacity if disjoint else 0, np.int64)
        # An entry per sampled edge:
        self.picks = np.empty(capacity, np.int64)  # its position in the sorted graph
        self.sources = np.empty(capacity, np.int64)
        self.targets = np.empty(capacity, np.int32)
        # A node's label is its position in the batch. It is found by its id, or by a hash table.
        is_hashed = disjoint or num_nodes > DENSE_LIMIT
        table_size = 1 << (capacity * 3 // 2).bit_length() if is_hashed else 0
        self.hash_table = np.zeros(table_size, np.int64)
        self.labels = np.zeros(table_size if is_hashed else num_nodes, np.int32)
        self.nbytes = sum(a.nbytes for a in vars(self).values() if isinstance(a, np.ndarray))


class HostEngine:
    """Samples neighbours with the kernel in `_kernels/sample.py`. Any thread may call it.

    Args:
        topology: The graph.
        spec: How to sample.
        allocate: Where the sample's ids go.
        idle: Scratch space that no thread is using. It outlives the engine.
        gives_positions: Whether edges are known by their position in the sorted graph, as in the
            output of PyG's samplers, and not by their id.
    """

    def __init__(
        self,
        topology: Topology,
        spec: SampleSpec,
        allocate: Allocate,
        idle: list[Scratch],
        gives_positions: bool = False,
    ) -> None:
        from .._kernels.sample import collect, sampling_kernel

        self._topology, self._spec, self._allocate, self._idle = topology, spec, allocate, idle
        self._orders: TensorsByType = {} if gives_positions else topology.orders
        self._total_nodes = int(topology.bases[-1])
        self._sample = sampling_kernel(spec.disjoint, topology.is_temporal, bool(topology.weights))
        self._collect = collect
        # The kernel is compiled without the code of a mode that it gets None for.
        self._modes = (
            self._total_nodes.bit_length() if spec.disjoint else None,
            spec.latest if topology.is_temporal else None,
            True if topology.weights else None,
        )
        if spec.subgraph_type == "induced":
            self._inducer = Inducer(topology, self._orders, allocate)

    def sample(self, seeds: Seeds) -> Sample:
        """Samples in scratch space that no other thread is using."""
        segments, scratch = self._run_kernel(seeds)
        if seeds.scored is None:
            sample = self._collect_sample(seeds, segments, scratch)
            if self._spec.subgraph_type != "directional" or self._topology.dtype != torch.int64:
                sample = self._in_final_form(sample, scratch)
        else:
            sample = self._without_scored_pairs(seeds, segments, scratch)
        if scratch.nbytes <= SCRATCH_LIMIT:
            self._idle.append(scratch)
        return sample

    def _in_final_form(
        self, sample: Sample, scratch: Scratch, exclusion: Exclusion | None = None
    ) -> Sample:
        """A collected sample with the edges of its `subgraph_type`, and in the graph's dtype."""
        if self._spec.subgraph_type == "induced":
            sample = self._induce(sample, scratch)
            if exclusion is not None:
                sample = exclusion.from_induced(sample, self._allocate)
        sample = self._topology.in_own_dtype(sample, self._orders)
        if self._spec.subgraph_type == "bidirectional":
            keep_orig_edges = self._spec.keep_orig_edges
            output = to_output(sample).to_bidirectional(keep_orig_edges=keep_orig_edges)
            return from_output(output, (), self._allocate)
        return sample

    def _without_scored_pairs(self, seeds: Seeds, segments: np.ndarray, scratch: Scratch) -> Sample:
        """The sample in its final form, without the edges between its scored pairs.

        They would give the answers away, so our link loader's `exclude_seed_edges` removes them
        from the edge types that it covers. That is done in scratch space, except for an induced
        subgraph, whose edges are found only in `_in_final_form`.
        """
        assert seeds.scored is not None
        exclusion = Exclusion(self._topology, self._spec, seeds)

        def collected() -> Sample:
            sample = self._collect_sample(seeds, segments, scratch)
            return self._in_final_form(sample, scratch, exclusion)

        def remove(edge_types: Collection[EdgeType]) -> None:
            edges = scratch.sources, scratch.targets, scratch.picks
            exclusion.from_segments(edge_types, segments, (scratch.nodes, scratch.groups), edges)

        if self._spec.subgraph_type == "induced":
            return collected()
        # Removal comes before `to_bidirectional`, which drops the ids that give edges their times.
        covered = seeds.scored.removal.edge_types
        if self._spec.subgraph_type == "bidirectional":
            fitting = types_that_fit(seeds.scored.link_type, self._topology.edge_types)
            if may_mix_with_others(covered, fitting):
                # `to_bidirectional` would copy the pairs back from a reverse type that is not
                # covered. So they are removed from every type that could hold them, and the types
                # that are not covered then get their edges from the whole sample.
                whole = collected()
                remove(fitting)
                return with_edges_of(collected(), whole, set(fitting) - set(covered))
        remove(covered)
        return collected()

    def _run_kernel(self, seeds: Seeds) -> tuple[np.ndarray, Scratch]:
        """Samples into scratch space. Returns a table of the segments' bounds, and that space."""
        topology, spec, seed_types = self._topology, self._spec, len(seeds.ids)
        segments = np.zeros((seed_types + spec.fanouts.size, columns.SEGMENT_COLUMNS), np.int64)
        seed_count = 0
        for segment, (node_type, ids) in zip(segments, seeds.ids.items(), strict=False):
            segment[columns.NODE_TYPE] = topology.node_types.index(node_type)
            segment[columns.NODE_START] = seed_count
            seed_count += ids.shape[0]
            segment[columns.NODE_END] = seed_count
        if spec.disjoint and seed_count << self._total_nodes.bit_length() >= 2**63:
            raise OverflowError(
                f"{seed_count} seeds are too many for disjoint sampling on this graph. "
                "Lower the batch size"
            )

        try:
            scratch = self._idle.pop()
        except IndexError:
            scratch = Scratch(self._total_nodes, _FIRST_CAPACITY, spec.disjoint)
        seed_ids = list(map(Tensor.numpy, seeds.ids.values()))
        limits = _NO_LIMITS if seeds.limits is None else seeds.limits
        earliest = _NO_LIMITS if seeds.earliest is None else seeds.earliest
        needed = seed_count + 1
        while needed:  # the same RNG seed makes the same draws, so a retry changes nothing
            if needed >= scratch.capacity or scratch.disjoint != spec.disjoint:
                scratch = Scratch(self._total_nodes, needed, spec.disjoint)
            np.concatenate(seed_ids, out=scratch.nodes[:seed_count])
            needed = self._sample(
                topology.relations(),
                spec.fanouts,
                spec.replace,
                np.uint64(seeds.rng_seed),
                topology.bases,
                segments,
                seed_types,
                scratch.nodes,
                scratch.buckets,
                scratch.picks,
                scratch.sources,
                scratch.targets,
                scratch.labels,
                scratch.hash_table,
                scratch.groups,
                limits,
                earliest,
                *self._modes,
            )
        return segments, scratch

    def _collect_sample(self, seeds: Seeds, segments: np.ndarray, scratch: Scratch) -> Sample:
        """Joins the segments of each type into tensors of their own."""
        nodes_per_hop, edges_per_hop = self._count_per_hop(segments, len(seeds.ids))
        sample = Sample({}, {}, {}, nodes_per_hop, edges_per_hop, seeds.metadata, {}, {})
        allocate = self._allocate

        # The kernel takes the tensors by address, in a table with a row per type.
        node_rows, edge_rows = [], []
        for node_type, counts in nodes_per_hop.items():
            shape, groups_address = (sum(counts),), 0
            ids = sample.node_ids[node_type] = allocate((node_type, "n_id"), shape, torch.int64)
            if scratch.disjoint:
                sample.groups[node_type] = allocate((node_type, "batch"), shape, torch.int64)
                groups_address = sample.groups[node_type].data_ptr()
            node_rows += [(ids.data_ptr(), groups_address)]
        for edge_type, counts in edges_per_hop.items():
            count = sum(counts)
            index = allocate((edge_type, "edge_index"), (2, count), torch.int64)
            ids = allocate((edge_type, "edge ids"), (count,), torch.int64)
            sample.edge_index[edge_type], sample.edge_ids[edge_type] = index, ids
            order = address_of(self._orders[edge_type]) if edge_type in self._orders else 0
            sources, total = index.data_ptr(), self._topology.csc[edge_type].row.shape[0]
            edge_rows += [(sources, sources + ids.nbytes, ids.data_ptr(), order, total)]
        self._collect(
            segments,
            scratch.nodes,
            scratch.groups,
            scratch.picks,
            scratch.sources,
            scratch.targets,
            np.array(node_rows, np.int64),
            np.array(edge_rows, np.int64).reshape(-1, 5),
        )
        if seeds.groups is not None:  # the kernel groups by seed, but a link's ends share a group
            for positions in sample.groups.values():
                positions.numpy()[:] = seeds.groups[positions.numpy()]
        return sample

    def _count_per_hop(
        self, segments: np.ndarray, seed_types: int
    ) -> tuple[dict[NodeType, list[int]], dict[EdgeType, list[int]]]:
        """The number of nodes, and of edges, that each hop has found of each type."""
        node_types, edge_types = self._topology.node_types, self._topology.edge_types
        hops, segments_per_hop = self._spec.fanouts.shape[1], len(edge_types)
        nodes_per_hop = {node_type: [0] * (hops + 1) for node_type in node_types}
        edges_per_hop = {edge_type: [0] * hops for edge_type in edge_types}
        for position, segment in enumerate(segments.tolist()):
            hop = 0
            if position >= seed_types:
                hop = 1 + (position - seed_types) // segments_per_hop
                edges = segment[columns.EDGE_END] - segment[columns.EDGE_START]
                edges_per_hop[edge_types[segment[columns.RELATION]]][hop - 1] = edges
            nodes = segment[columns.NODE_END] - segment[columns.NODE_START]
            nodes_per_hop[node_types[segment[columns.NODE_TYPE]]][hop] += nodes
        return nodes_per_hop, edges_per_hop

    def _induce(self, sample: Sample, scratch: Scratch) -> Sample:
        """Replaces the sampled edges by all those between the sampled nodes, which have no hop."""
        label_space = LabelSpace(scratch.labels, scratch.hash_table)
        edge_index, edge_ids = self._inducer.edges_among(sample.node_ids, label_space)
        return sample._replace(
            edge_index=edge_index, edge_ids=edge_ids, nodes_per_hop={}, edges_per_hop={}
        )
