"""From a batch of PyG's sampler input to seeds. Negatives are drawn from the batch's key."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.sampler import NegativeSampling, SamplerOutput
from torch_geometric.sampler.neighbor_sampler import edge_sample

from .sample import Key, Seeds, ends
from .topology import Topology, check_ids


def draw_keys(count: int, generator: torch.Generator | None = None) -> np.ndarray:
    """One call for many keys draws the same numbers as many calls for one."""
    return torch.empty(count, dtype=torch.int64, device="cpu").random_(generator=generator).numpy()


def seed_ids(inputs: Any) -> list[tuple[Key, Tensor]]:
    """The nodes, or the two ends of the links, with their types."""
    if hasattr(inputs, "node"):
        return [(inputs.input_type, inputs.node)]
    return list(zip(ends(inputs.input_type), (inputs.row, inputs.col), strict=True))


def check_seeds(seeds: list[tuple[Key, Tensor]], counts: dict[Key, int]) -> None:
    for kind, ids in seeds:
        if kind not in counts:
            raise ValueError(f"The seeds have the unknown node type {kind!r}")
        check_ids(ids, counts[kind], "A seed is")


def seeds_of(inputs: Any, negatives: Any, key: int, graph: Topology) -> Seeds:
    if hasattr(inputs, "node"):
        seeds = Seeds({inputs.input_type: inputs.node}, key, (inputs.input_id, inputs.time))
    else:
        seeds = _link_seeds(inputs, negatives, key, graph)
    if inputs.time is not None:
        raise ValueError("The seeds have times, but the sampler has no time_attr")
    check_seeds(list(seeds.ids.items()), graph.num_nodes)
    return seeds


def _link_seeds(inputs: Any, negatives: Any, key: int, graph: Topology) -> Seeds:
    """PyG's function wraps a sampling step, but what it adds depends on the seeds alone."""
    ids: dict[Key, Tensor] = {}

    def note(seeds: Any, times: Any) -> Any:
        ids.update(seeds if isinstance(seeds, dict) else {None: seeds})
        return SamplerOutput(None, None, None, None)

    if type(negatives) is NegativeSampling:
        negatives = _KeyedNegatives(negatives, key)
    sizes = graph.num_nodes.get(None, graph.num_nodes)
    return Seeds(ids, key, edge_sample(inputs, note, sizes, False, None, negatives).metadata)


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
