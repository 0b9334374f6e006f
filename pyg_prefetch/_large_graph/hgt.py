"""HGT: layer-wise sampling of a heterogeneous graph, with a fixed number of nodes of each type.

Each *round* adds up to `num_samples` nodes of each type, drawn among the in-neighbours of those so
far. The batch then gets the edges between its nodes. The *hook* is the loader's
`transform_sampler_output`.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch_geometric import loader as pyg
from torch_geometric.data import HeteroData
from torch_geometric.sampler import BaseSampler

from .._facts import SamplerFacts
from .._kernels.columns import DST_TYPE, SRC_TYPE
from .._memo import Memos
from .._order.rng import draw_rng_seeds
from .._prefetch import memory
from .._prefetch.memory import Allocate
from .._refusal import Refusal
from .bare import BareLoader
from .engine import Engine
from .graph.inputs import (
    Inputs,
    check_seed_arguments,
    read_input_nodes,
    read_inputs,
    with_flat_columns,
)
from .graph.sample import Sample, Task
from .graph.sorting import read_topology
from .graph.topology import Topology
from .graph.view import GraphView, view_of
from .induced import Inducer, new_label_space
from .node_link import NodeLinkSampler, base_sampler_of, is_unchanged
from .outputs import Output, sample_as_output, to_output
from .sampler import checksum_of
from .stand_in import CustomSampler
from .subgraph import checked_count
from .trials import epoch_size

NumSamples = Sequence[int] | Mapping[str, Sequence[int]]

_MOST_EDGES = 50  # of one type into one node. As in PyG, more are thinned out at random


class HgtJob(NamedTuple):
    """One loader's HGT sampling, in the terms that the kernel needs."""

    topology: Topology
    quotas: np.ndarray  # how many nodes to take, with a row per node type and a column per round
    inputs: Inputs  # the seeds among which a task's indices choose


class HgtEngine:
    """Samples nodes with the kernel in `_kernels/hgt.py`, then edges. Any thread may call it.

    Args:
        job: What to sample.
        allocate: Where the sample's ids go.
        gives_positions: Whether edges are known by their position in the sorted graph, as in the
            output of PyG's samplers, and not by their id.
    """

    def __init__(self, job: HgtJob, allocate: Allocate, gives_positions: bool = False) -> None:
        from .._kernels.hgt import sample_rounds

        self._job, self._allocate, self._gives_positions = job, allocate, gives_positions
        self._sample_rounds = sample_rounds
        orders = {} if gives_positions else job.topology.orders
        self._inducer = Inducer(job.topology, orders, allocate)

    def __reduce__(self) -> tuple[object, ...]:
        return HgtEngine, (self._job, self._allocate, self._gives_positions)

    def start(self, task: Task) -> Sample:
        """Does all the sampling of a task."""
        return self.sample_from(self._job.inputs.take(task.indices), task.rng_seed)

    def sample_from(self, inputs: Inputs, rng_seed: int) -> Sample:
        """The sample for one batch's seeds, which come first among the nodes of their type."""
        counts = self._job.topology.num_nodes
        inputs.check_range(counts)
        node_ids = self._sample_nodes(inputs, rng_seed)
        space = new_label_space(max(counts.values()), max(map(len, node_ids.values())))
        rng = np.random.default_rng(rng_seed)
        edge_index, edge_ids = self._inducer.edges_among(node_ids, space, _MOST_EDGES, rng)
        metadata = inputs.input_id, inputs.time
        return Sample(node_ids, edge_index, edge_ids, {}, {}, metadata, {}, {})

    def _sample_nodes(self, inputs: Inputs, rng_seed: int) -> dict[Any, Tensor]:
        """The ids of each type's nodes: the seeds, and then those that the rounds take."""
        topology, quotas = self._job.topology, self._job.quotas
        relations = topology.relations()
        ((seed_type, seeds),) = inputs.ends()
        seed_row = topology.node_types.index(seed_type)

        # The kernel checks no bounds, so each type gets room for the most that it could have.
        most_nodes = quotas.sum(axis=1)
        most_nodes[seed_row] += len(seeds)
        most_picks = np.zeros_like(most_nodes)
        np.add.at(most_picks, relations[:, SRC_TYPE], most_nodes[relations[:, DST_TYPE]])
        most_candidates = np.minimum(_MOST_EDGES * most_picks, np.diff(topology.bases))
        candidate_starts = np.append(0, most_candidates.cumsum()).astype(np.int64)
        starts = most_nodes.cumsum() - most_nodes
        ends = starts.copy()
        ends[seed_row] += len(seeds)
        nodes = np.empty(most_nodes.sum(), np.int64)
        nodes[starts[seed_row] : ends[seed_row]] = seeds.numpy(force=True)
        space = new_label_space(int(topology.bases[-1]), int(candidate_starts[-1]) + len(seeds))
        self._sample_rounds(
            relations,
            topology.bases,
            quotas,
            _MOST_EDGES,
            np.uint64(rng_seed),
            space.labels,
            space.hash_table,
            candidate_starts,
            nodes,
            starts,
            ends,
        )

        node_ids = {}
        for node_type, start, end in zip(topology.node_types, starts, ends, strict=True):
            ids = self._allocate((node_type, "n_id"), (int(end - start),), torch.int64)
            ids.numpy()[:] = nodes[start:end]
            node_ids[node_type] = ids
        return node_ids

    def finish(self, sample: Sample) -> Sample:
        """The sample as it is, since `start` has left nothing to do."""
        return sample


class HgtNodeSampler(BaseSampler):  # type: ignore[misc]
    """The `node_sampler` of our `HGTLoader`. Each batch draws one number from torch's RNG."""

    def __init__(self, topology: Topology, num_samples: NumSamples) -> None:
        self.topology, self.num_samples = topology, num_samples

    @property
    def edge_permutation(self) -> Any:
        """The id of the edge at each position that an output's `edge` may name."""
        return self.topology.edge_permutation()

    def job(self, inputs: Inputs) -> HgtJob:
        """The sampling from `inputs` with `num_samples` as it is now, checked."""
        return HgtJob(self.topology, _quota_table(self.num_samples, self.topology), inputs)

    def sample_from_nodes(self, inputs: Any) -> Output:
        """Samples one batch for the bare loader."""
        job = self.job(read_inputs(inputs))
        engine = HgtEngine(job, memory.allocate_pageable, gives_positions=True)
        return to_output(engine.sample_from(job.inputs, int(draw_rng_seeds(1)[0])))

    def sample_from_edges(self, inputs: Any, neg_sampling: Any = None) -> Output:
        raise NotImplementedError("HGT samples from nodes only. Use LinkNeighborLoader for links")


def _quota_table(num_samples: NumSamples, topology: Topology) -> np.ndarray:
    """`num_samples` as the kernel reads it: a row per node type, and a column per round."""
    by_type: Mapping[Any, Any] = dict.fromkeys(topology.node_types, num_samples)
    if isinstance(num_samples, Mapping):
        by_type = num_samples
    if by_type.keys() != topology.num_nodes.keys():
        raise ValueError(
            f"num_samples names the node types {list(by_type)}, but the graph has "
            f"{topology.node_types}. Give each a list, with zeros to take none"
        )
    table = []
    for node_type, node_count in topology.num_nodes.items():
        wanted = by_type[node_type]
        if not isinstance(wanted, list | tuple):
            raise TypeError(f"num_samples needs a list with a count per round, got {wanted!r}")
        quotas = [checked_count("Each entry of num_samples", each, 0) for each in wanted]
        table.append([min(quota, node_count) for quota in quotas])
    if len(set(map(len, table))) > 1:
        raise ValueError(f"num_samples needs lists of one length, got {num_samples}")
    return np.array(table, np.int64).reshape(len(table), len(table[0]))


class HGTLoader(BareLoader, pyg.HGTLoader):  # type: ignore[misc]
    """`torch_geometric.loader.HGTLoader`, with its arguments, that needs no torch-sparse."""

    def __init__(
        self,
        data: HeteroData,
        num_samples: NumSamples,
        input_nodes: str | tuple[str, Tensor | None],
        is_sorted: bool = False,
        transform: Callable[[Any], Any] | None = None,
        transform_sampler_output: Callable[[Any], Any] | None = None,
        filter_per_worker: bool | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(data, HeteroData):
            raise TypeError(
                f"HGTLoader needs a HeteroData, not a {type(data).__name__}. "
                "A Data gives one with to_heterogeneous()"
            )
        graph = view_of(data)
        check_seed_arguments(graph, {**kwargs, "input_nodes": input_nodes})
        share_memory = kwargs.get("num_workers", 0) > 0
        topology = read_topology(graph, is_sorted=is_sorted, share_memory=share_memory)
        kwargs.pop("node_sampler", None)  # Lightning passes it when it rebuilds a loader
        # Not `super()`, which would reach PyG's `HGTLoader` and so ask for torch-sparse.
        pyg.NodeLoader.__init__(
            self,
            graph.plain,
            HgtNodeSampler(topology, num_samples),
            read_input_nodes(graph, input_nodes),
            transform=transform,
            transform_sampler_output=transform_sampler_output,
            filter_per_worker=filter_per_worker,
            **kwargs,
        )
        self.data, self.input_data = data, with_flat_columns(self.input_data)
        BuiltInHgt(self, Memos()).check_arguments()
        # This checks the settings, and compiles now and not in each worker.
        BuiltInHgt(self, Memos()).trial_engine()

    def _node_link_sampler(self, memos: Memos) -> NodeLinkSampler:
        """The `Sampler` for bare use: ours, unless the user has changed `node_sampler`."""
        sampler_class = BuiltInHgt if BuiltInHgt.serves(self) else CustomSampler
        return sampler_class(self, memos)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        if BuiltInHgt.serves(self):  # as plain values, so that a pickle names no private class
            sampler = self.node_sampler
            state["node_sampler"] = sampler.topology.__getstate__(), sampler.num_samples
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if isinstance(state["node_sampler"], tuple):
            topology_state, num_samples = state["node_sampler"]
            topology = Topology.from_state(topology_state)
            self.node_sampler = HgtNodeSampler(topology, num_samples)


class BuiltInHgt(NodeLinkSampler):
    """The algorithm of our `HGTLoader`, through which the wrapper runs that loader."""

    base_sampler: HgtNodeSampler

    @classmethod
    def serves(cls, loader: object) -> bool:
        """Whether `loader` holds an unchanged `HgtNodeSampler`."""
        return is_unchanged(base_sampler_of(loader), HgtNodeSampler)

    def _job(self) -> HgtJob:
        """The sampling from all the loader's seeds."""
        return self.base_sampler.job(self.inputs)

    def facts(self) -> SamplerFacts:
        """Tells the decision that HGT has no device engine and no padding, and what it costs."""
        nodes = epoch_size(self.loader).seeds_per_batch + int(self._job().quotas.sum())
        facts = SamplerFacts(
            device_refusal=Refusal("HGT runs on the host engine only"),
            pad_refusal=Refusal("HGT's subgraphs have no counts per hop"),
            has_fanout=False,
            # The rounds take far longer than copying the batch. So it counts by the edges that
            # they may read, which decide whether a thread is worth its while.
            estimated_batch_bytes=self.estimated_bytes(nodes, edges=_MOST_EDGES * nodes),
        )
        return self.with_loader_facts(facts)

    def check_graph(self) -> None:
        """Does nothing, since the loader checked its graph when it was made."""

    def has_hops(self) -> bool:
        """Whether any round takes nodes. If so, seeds that no edge type leads to get a warning."""
        return bool(self._job().quotas.any())

    def topology(self) -> Topology:
        return self.base_sampler.topology

    def read_graph(self) -> GraphView:
        return view_of(self.loader.data, self.loader.custom_cls, self.topology().edge_counts)

    def tensors(self) -> list[Tensor]:
        """The seeds and the topology's arrays, which are guarded against pickling while read."""
        return super().tensors() + self.base_sampler.topology.tensors()

    def valid_seeds(self) -> np.ndarray:
        """Which seeds are in range. Trial batches avoid the others."""
        return self.inputs.are_valid(self.base_sampler.topology.num_nodes)

    def engine(self, allocate: Allocate) -> Engine[Any]:
        """The HGT engine, inside one that runs the hook if there is one."""
        if self.loader.transform_sampler_output is None:
            return HgtEngine(self._job(), allocate)
        # The hook expects what PyG's samplers give.
        engine = HgtEngine(self._job(), memory.allocate_pageable, gives_positions=True)
        return self.engine_with_hook(partial(sample_as_output, engine), allocate)

    def trial_engine(self) -> Engine[Any]:
        """The HGT engine without the hook, for trial batches."""
        return HgtEngine(self._job(), memory.allocate_pageable)

    def describe(self) -> dict[str, object]:
        """What must be equal for a saved epoch position to mean the same batches."""
        job = self._job()
        rows = [csc.row for csc in job.topology.csc.values()]
        return {
            "algorithm": "HGT",
            "num_samples": job.quotas.tolist(),
            "edge count": [len(row) for row in rows],
            "edge checksum": checksum_of(rows),
            "seed checksum": checksum_of(ids for _, ids in job.inputs.ends()),
            **self.describe_loader(),
        }
