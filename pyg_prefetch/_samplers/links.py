"""From a batch of PyG's sampler input to seeds. Negatives are drawn from the batch's key."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.sampler import NegativeSampling, SamplerOutput
from torch_geometric.sampler.neighbor_sampler import edge_sample

from .._engines.pyg import by_type
from .._graph.sample import SampleSpec, Seeds
from .._graph.times import limits
from .._graph.topology import Topology, check_ids
from .._keys import StoreKey, end_types, of_type


def draw_keys(count: int, generator: torch.Generator | None = None) -> np.ndarray:
    """One call for many keys draws the same numbers as many calls for one."""
    return torch.empty(count, dtype=torch.int64, device="cpu").random_(generator=generator).numpy()


def seed_ids(inputs: Any) -> list[tuple[StoreKey, Tensor]]:
    """The nodes, or the two ends of the links, with their types."""
    if hasattr(inputs, "node"):
        return [(inputs.input_type, inputs.node)]
    return list(zip(end_types(inputs.input_type), (inputs.row, inputs.col), strict=True))


def check_seeds(seeds: list[tuple[StoreKey, Tensor]], counts: dict[StoreKey, int]) -> None:
    for kind, ids in seeds:
        if kind not in counts:
            raise ValueError(f"The seeds have the unknown node type {kind!r}")
        check_ids(ids, counts[kind], "A seed is")


def seeds_of(inputs: Any, negatives: Any, key: int, graph: Topology, spec: SampleSpec) -> Seeds:
    if inputs.time is not None and not graph.is_temporal:
        raise ValueError("The seeds have times, but the sampler has no time_attr")
    times = None if inputs.time is None else limits(inputs.time, graph.has_float_times)
    if hasattr(inputs, "node"):
        metadata = inputs.input_id, inputs.time
        seeds = Seeds(
            {inputs.input_type: inputs.node},
            key,
            metadata,
            times if times is None else times.numpy(),
        )
    else:
        seeds = _link_seeds(inputs, times, negatives, key, graph, spec.disjoint)
    check_seeds(list(seeds.ids.items()), graph.num_nodes)
    if times is not None or not graph.is_temporal:
        return seeds
    if missing := [kind for kind in seeds.ids if kind not in graph.node_times]:
        raise ValueError(
            f"The seeds{of_type(missing[0])} have no time of their own. "
            "Pass input_time or edge_label_time"
        )
    own = [graph.node_times[kind].numpy()[ids.numpy()] for kind, ids in seeds.ids.items()]
    return seeds._replace(limits=np.concatenate(own))


def _link_seeds(
    inputs: Any, times: Tensor | None, negatives: Any, key: int, graph: Topology, disjoint: bool
) -> Seeds:
    """PyG's function wraps a sampling step, but what it adds depends on the seeds alone."""
    seen: list[dict[StoreKey, Tensor]] = []

    def note(*seeds_and_times: Any) -> Any:
        seen.extend(map(by_type, seeds_and_times))
        unused: object = {} if inputs.input_type else torch.empty(0, dtype=torch.long, device="cpu")
        return SamplerOutput(None, None, None, None, batch=unused)

    if type(negatives) is NegativeSampling:
        negatives = _KeyedNegatives(negatives, key)
    timed = copy.copy(inputs)
    timed.time = times
    sizes, node_times = (
        part if inputs.input_type else part.get(None)
        for part in (graph.num_nodes, {} if times is None else graph.node_times)
    )
    metadata = edge_sample(timed, note, sizes, disjoint, node_times, negatives).metadata
    seeds, pairs = Seeds(seen[0], key, metadata), len(inputs.row)
    if times is not None:  # the batch gets the times as they were given
        given = inputs.time[torch.arange(len(metadata[-1]), device="cpu") % pairs]
        found = np.concatenate([part.numpy() for part in seen[1].values()])
        seeds = seeds._replace(metadata=(*metadata[:-1], given), limits=found)
    if disjoint:  # PyG's own numbers part the ends of a pair if `amount` is not whole
        total = sum(len(ids) for ids in seeds.ids.values())
        sources = pairs if negatives is not None and negatives.is_triplet() else total // 2
        seeds = seeds._replace(groups=np.r_[:sources, : total - sources] % pairs)
    return seeds


class _KeyedNegatives(NegativeSampling):  # type: ignore[misc]
    """Draws from the batch's key instead of the global generator."""

    def __init__(self, original: NegativeSampling, key: int) -> None:
        super().__init__(original.mode, original.amount, original.src_weight, original.dst_weight)
        self._random = np.random.default_rng(key)

    def sample(self, num_samples: int, endpoint: str, num_nodes: int) -> Tensor:
        weight = self.src_weight if endpoint == "src" else self.dst_weight
        if weight is None:
            return torch.from_numpy(self._random.integers(num_nodes, size=num_samples))
        if len(weight) != num_nodes:
            raise ValueError(f"{endpoint}_weight has {len(weight)} entries for {num_nodes} nodes")
        generator = torch.Generator().manual_seed(int(self._random.integers(2**32)))
        return torch.multinomial(weight, num_samples, replacement=True, generator=generator)
