"""Generated graphs as plain tensors, so that an environment without PyG can use them too."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class Shape(NamedTuple):
    nodes: int
    edges: int
    features: int
    fanout: list[int]


SHAPES = {
    "large": Shape(2_449_029, 61_859_140, 100, [15, 10, 5]),  # ogbn-products
    "small": Shape(169_343, 2_315_598, 128, [10, 10]),  # ogbn-arxiv
}
BATCH_SIZE = 1024


def skewed_ids(nodes: int, count: int, rng: np.random.Generator) -> np.ndarray:
    """Sorted ids whose frequencies are multinomial over log-normal weights."""
    weights = rng.lognormal(sigma=1.2, size=nodes)
    return np.repeat(np.arange(nodes), rng.multinomial(count, weights / weights.sum()))


def generate(shape: Shape) -> tuple[Tensor, Tensor, Tensor]:
    """Returns edge_index (sorted by target), features and labels."""
    rng, generator = np.random.default_rng(0), torch.Generator().manual_seed(0)
    targets = skewed_ids(shape.nodes, shape.edges, rng)
    edge_index = torch.from_numpy(np.stack([rng.permutation(targets), targets]))
    x = torch.rand(shape.nodes, shape.features, generator=generator)
    return edge_index, x, torch.randint(40, (shape.nodes,), generator=generator)


def pick(among: int, count: int) -> Tensor:
    return torch.from_numpy(np.random.default_rng(1).choice(among, min(count, among), False))
