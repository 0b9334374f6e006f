"""Turns a batch's inputs into the nodes from which neighbour sampling starts.

For links, those are their ends and the ends of their negatives.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.sampler import NegativeSampling, SamplerOutput
from torch_geometric.sampler.neighbor_sampler import edge_sample

from .._engines.pyg import by_type
from .._graph.inputs import Inputs, LinkInputs, NodeInputs, check_seed_ids
from .._graph.sample import Seeds, Task
from .._graph.times import limits
from .._graph.topology import Topology
from .._keys import NodeType, of_type


class SeedDrawer:
    """Gives the seeds of each task, from the `inputs` of a whole loader."""

    def __init__(self, inputs: Inputs, topology: Topology, disjoint: bool) -> None:
        self._inputs, self._topology, self._disjoint = inputs, topology, disjoint

    def __call__(self, task: Task) -> Seeds:
        inputs = self._inputs.take(task.indices)
        if task.is_trial and isinstance(inputs, LinkInputs) and inputs.has_own_negatives:
            # The user's own way to draw negatives would use their RNGs.
            theirs: NegativeSampling = inputs.negatives
            inputs.negatives = NegativeSampling(theirs.mode, theirs.amount)
        return seeds_of(inputs, task.rng_seed, self._topology, self._disjoint)


def seeds_of(inputs: Inputs, rng_seed: int, topology: Topology, disjoint: bool) -> Seeds:
    """The seeds for one batch's `inputs`, checked, and with the latest time that each may see."""
    times = None
    if inputs.time is not None:
        if not topology.is_temporal:
            raise ValueError("The seeds have times, but the sampler has no time_attr. Pass one")
        times = limits(inputs.time, topology.has_float_times)
    if type(inputs) is NodeInputs:
        ids, metadata = {inputs.input_type: inputs.nodes}, (inputs.input_id, inputs.time)
        seeds = Seeds(ids, rng_seed, metadata, None if times is None else times.numpy())
    else:
        assert isinstance(inputs, LinkInputs)
        seeds = _link_seeds(inputs, times, rng_seed, topology, disjoint)
    check_seed_ids(seeds.ids.items(), topology.num_nodes)
    if times is None and topology.is_temporal:
        return seeds._replace(limits=_own_times(seeds.ids, topology))
    return seeds


def _own_times(ids_by_type: dict[NodeType, Tensor], topology: Topology) -> np.ndarray:
    """The node times of seeds that were given no time."""
    times = []
    for node_type, ids in ids_by_type.items():
        if node_type not in topology.node_times:
            raise ValueError(
                f"The seeds{of_type(node_type)} have no time of their own. "
                "Pass input_time or edge_label_time"
            )
        times.append(topology.node_times[node_type].numpy()[ids.numpy()])
    return np.concatenate(times)


def _link_seeds(
    inputs: LinkInputs, times: Tensor | None, rng_seed: int, topology: Topology, disjoint: bool
) -> Seeds:
    """The seeds of a batch of links, as PyG's `edge_sample` makes them.

    That function adds the negatives, calls a sampler, and then labels the output. Neither part
    depends on what is sampled, so it is given a sampler that only records its arguments.
    """
    is_hetero = inputs.input_type is not None
    recorded: dict[str, dict[NodeType, Tensor]] = {}

    def record(ids: object, seed_times: object) -> SamplerOutput:
        recorded.update(ids=by_type(ids), times=by_type(seed_times))
        no_groups: object = {} if is_hetero else torch.empty(0, dtype=torch.long, device="cpu")
        return SamplerOutput(None, None, None, None, batch=no_groups)

    negatives = inputs.negatives
    if type(negatives) is NegativeSampling:
        negatives = _SeededNegatives(negatives, rng_seed)
    node_counts: Any = topology.num_nodes
    node_times: Any = {} if times is None else topology.node_times
    if not is_hetero:
        node_counts, node_times = node_counts[None], node_times.get(None)
    given = replace(inputs, time=times).to_pyg()
    metadata = edge_sample(given, record, node_counts, disjoint, node_times, negatives).metadata

    links = len(inputs.sources)
    seeds = Seeds(recorded["ids"], rng_seed, metadata)
    if inputs.time is not None:  # the batch gets the times as they were given, not our ordinals
        label_times = inputs.time[torch.arange(len(metadata[-1]), device="cpu") % links]
        seed_limits = np.concatenate([part.numpy() for part in recorded["times"].values()])
        seeds = seeds._replace(metadata=(*metadata[:-1], label_times), limits=seed_limits)
    if disjoint:  # PyG's own numbers part the ends of a pair if `amount` is not whole
        total = sum(len(ids) for ids in seeds.ids.values())
        sources = links if negatives is not None and negatives.is_triplet() else total // 2
        positions = np.concatenate([np.arange(sources), np.arange(total - sources)])
        seeds = seeds._replace(groups=positions % links)
    return seeds


class _SeededNegatives(NegativeSampling):  # type: ignore[misc]
    """Draws negatives from a batch's RNG seed, and not from the global RNG."""

    def __init__(self, original: NegativeSampling, rng_seed: int) -> None:
        super().__init__(original.mode, original.amount, original.src_weight, original.dst_weight)
        self._rng = np.random.default_rng(rng_seed)

    def sample(self, num_samples: int, endpoint: str, num_nodes: int) -> Tensor:
        weight = self.src_weight if endpoint == "src" else self.dst_weight
        if weight is None:
            return torch.from_numpy(self._rng.integers(num_nodes, size=num_samples))
        if len(weight) != num_nodes:
            raise ValueError(f"{endpoint}_weight has {len(weight)} entries for {num_nodes} nodes")
        generator = torch.Generator().manual_seed(int(self._rng.integers(2**32)))
        return torch.multinomial(weight, num_samples, replacement=True, generator=generator)
