"""HGT: layer-wise sampling of a heterogeneous graph, with a fixed number of nodes of each type.

Each round adds up to `num_samples` nodes of each type, drawn among the in-neighbours of those so
far. The batch then gets the edges between its nodes.
"""

import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric import loader as pyg
from torch_geometric.data import HeteroData
from torch_geometric.sampler import BaseSampler

from .._kernels.columns import DST_TYPE, SRC_TYPE
from .._order.rng import draw_rng_seeds
from .._prefetch import memory
from .._prefetch.memory import Allocate
from .graph.inputs import (
    Inputs,
    check_seed_arguments,
    read_input_nodes,
    read_inputs,
    with_flat_columns,
)
from .graph.sample import Sample
from .graph.sorting import read_topology
from .graph.topology import Topology
from .graph.view import view_of
from .induced import Inducer, new_label_space
from .node_link import NodeLinkLoader, NodeLinkSampler, OtherSampler, is_unchanged
from .outputs import Output, to_output
from .sampler import checked_count, checksum_of

NumSamples = Sequence[int] | Mapping[str, Sequence[int]]

_MOST_EDGES = 50  # of one type into one node. As in PyG, more are thinned out at random


class Hgt(NodeLinkSampler):
    """The algorithm of a loader that holds an `HgtNodeSampler`."""

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        self.topology = self.base_sampler.topology
        self._quotas = _quota_table(self.base_sampler.num_samples, self.topology)

    def sample_inputs(
        self, inputs: Inputs, rng_seed: int, allocate: Allocate, gives_positions: bool = False
    ) -> Sample:
        return _sample(self.topology, self._quotas, inputs, rng_seed, allocate, gives_positions)

    def describe(self) -> dict[str, object]:
        return {
            "algorithm": "HGT",
            "num_samples": self._quotas.tolist(),
            "seed checksum": checksum_of(ids for _, ids in self.inputs.ends()),
        }

    def has_hops(self) -> bool:
        return bool(self._quotas.any())


def _sample(
    topology: Topology,
    quotas: np.ndarray,
    inputs: Inputs,
    rng_seed: int,
    allocate: Allocate,
    gives_positions: bool,
) -> Sample:
    """The sample for one batch's seeds, which come first among the nodes of their type."""
    inputs.check_range(topology.num_nodes)
    node_ids = _run_rounds(topology, quotas, inputs, rng_seed, allocate)
    space = new_label_space(max(topology.num_nodes.values()), max(map(len, node_ids.values())))
    inducer = Inducer(topology, {} if gives_positions else topology.orders, allocate)
    edges = inducer.edges_among(node_ids, space, _MOST_EDGES, np.random.default_rng(rng_seed))
    return Sample(node_ids, *edges, metadata=(inputs.input_id, inputs.time))


def _run_rounds(
    topology: Topology, quotas: np.ndarray, inputs: Inputs, rng_seed: int, allocate: Allocate
) -> dict[Any, Tensor]:
    """The ids of each type's nodes: the seeds, and then those that the rounds take."""
    from .._kernels.hgt import sample_rounds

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
    sample_rounds(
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
        ids = allocate((node_type, "n_id"), (int(end - start),), torch.int64)
        ids.numpy()[:] = nodes[start:end]
        node_ids[node_type] = ids
    return node_ids


class HgtNodeSampler(BaseSampler):  # type: ignore[misc]
    """The `node_sampler` of our `HGTLoader`. Each batch draws one number from torch's RNG."""

    def __init__(self, topology: Topology, num_samples: NumSamples) -> None:
        self.topology, self.num_samples = topology, num_samples

    @property
    def edge_permutation(self) -> Any:
        """The id of the edge at each position that an output's `edge` may name."""
        return self.topology.edge_permutation()

    def sample_from_nodes(self, inputs: Any) -> Output:
        quotas, rng_seed = _quota_table(self.num_samples, self.topology), int(draw_rng_seeds(1)[0])
        seeds, allocate = read_inputs(inputs), memory.allocate_pageable
        return to_output(_sample(self.topology, quotas, seeds, rng_seed, allocate, True))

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


class HGTLoader(NodeLinkLoader, pyg.HGTLoader):  # type: ignore[misc]
    """Samples a heterogeneous graph layer by layer, as PyG's class does, with no torch-sparse.

    Args:
        data: The graph.
        num_samples: How many nodes of each type each round adds. A dict gives a list for each type.
        input_nodes: The seeds: a node type, or a node type and its ids or mask.
        is_sorted: Whether each `edge_index` is sorted by target already.
        transform: Applied to each batch, on the host.
        transform_sampler_output: Applied to the sampled ids, before features are read.
        filter_per_worker: Whether the workers of a bare loader read the features too.
        **kwargs: Those of `torch.utils.data.DataLoader`, such as `batch_size` and `shuffle`.

    Example:
        >>> loader = HGTLoader(data, [512] * 4, ("paper", data["paper"].train_mask), batch_size=128)
        >>> for batch in PrefetchLoader(loader):
        ...     out = model(batch.x_dict, batch.edge_index_dict)["paper"]
    """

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
        Hgt(self).check()
        # These compile now, and not in each worker.
        importlib.import_module("pyg_prefetch._kernels.hgt")
        Inducer(topology, {}, memory.allocate_pageable)

    def own_sampler(self) -> Hgt | None:
        return Hgt(self) if is_unchanged(self.node_sampler, HgtNodeSampler) else None

    def make_sampler(self) -> NodeLinkSampler:
        return self.own_sampler() or OtherSampler(self)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        if is_unchanged(
            self.node_sampler, HgtNodeSampler
        ):  # as plain values, so that a pickle names no private class
            sampler = self.node_sampler
            state["node_sampler"] = sampler.topology.__getstate__(), sampler.num_samples
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if isinstance(state["node_sampler"], tuple):
            topology_state, num_samples = state["node_sampler"]
            topology = Topology.from_state(topology_state)
            self.node_sampler = HgtNodeSampler(topology, num_samples)
