"""Generates graphs as plain tensors, so that an environment without PyG can use them too."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class Shape(NamedTuple):
    """The size of a graph, and the fan-out with which it is sampled."""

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
    """Returns `count` sorted node ids, of which a few are very frequent, as hubs are.

    Each node's probability is a log-normal weight.
    """
    weights = rng.lognormal(sigma=1.2, size=nodes)
    return np.repeat(np.arange(nodes), rng.multinomial(count, weights / weights.sum()))


def generate(shape: Shape) -> tuple[Tensor, Tensor, Tensor]:
    """Returns a graph's `edge_index`, sorted by target, its features and its labels."""
    rng = np.random.default_rng(0)
    generator = torch.Generator().manual_seed(0)
    targets = skewed_ids(shape.nodes, shape.edges, rng)
    edge_index = torch.from_numpy(np.stack([rng.permutation(targets), targets]))
    x = torch.rand(shape.nodes, shape.features, generator=generator)
    return edge_index, x, torch.randint(40, (shape.nodes,), generator=generator)


def pick(among: int, count: int) -> Tensor:
    """Returns up to `count` distinct ids below `among`, the same ones on every call."""
    rng = np.random.default_rng(1)
    return torch.from_numpy(rng.choice(among, min(count, among), replace=False))
