"""Estimates how often an epoch asks for each node."""

from typing import Any

import numpy as np
import torch
from torch.utils.data import SubsetRandomSampler, WeightedRandomSampler
from torch_geometric import sampler as pyg

from .._loaders import length_of
from .dice import Dice
from .sampler import NeighborSampler, refusal_for, stand_in
from .sampling import Sampling, check_seeds, seeds_of
from .topology import Key, edge_indices, ends, node_counts

Visits = dict[Key, np.ndarray]

_MOST_TRIALS = 64


def expected_visits(loader: Any, sampler: Any) -> Visits:
    """Takes less than an epoch, and leaves the user's generators and index sampler alone."""
    check_seeds(loader)
    weights = _seed_weights(loader)
    size = getattr(loader.batch_sampler, "batch_size", None)
    batches = max(1, length_of(loader) or len(weights) // (size or 1024))
    size = min(size or -(-len(weights) // batches), len(weights))
    weights *= size / max(weights.sum(), 1e-30)  # now the chance to be in a given batch
    if isinstance(sampler, pyg.NeighborSampler) and refusal_for(sampler) is None:
        sampler = stand_in(sampler, loader.data)
    if isinstance(sampler, NeighborSampler):
        chances = _propagate(sampler, _seed_chances(loader, weights), batches)
    else:
        chances = _try_out(loader, sampler, weights, size, batches)
    return {kind: chance * np.float32(batches) for kind, chance in chances.items()}


def _seed_weights(loader: Any) -> np.ndarray:
    order = getattr(loader.batch_sampler, "sampler", None)
    count = len(loader.dataset)
    if isinstance(order, SubsetRandomSampler):
        return np.bincount(np.asarray(order.indices, np.int64), minlength=count).astype(np.float64)
    if isinstance(order, WeightedRandomSampler):
        return np.pad(np.array(order.weights.tolist()), (0, count - len(order.weights)))
    return np.ones(count)


def _seed_chances(loader: Any, weights: np.ndarray) -> Visits:
    rates = {kind: np.zeros(count) for kind, count in node_counts(loader.data).items()}
    negatives = getattr(loader, "neg_sampling", None)
    for (kind, ids), end in zip(seeds_of(loader.input_data), ("src", "dst"), strict=False):
        count = len(rates[kind])
        rates[kind] += np.bincount(ids.numpy(), weights, count)
        if negatives is not None and (end == "dst" or negatives.is_binary()):
            bias = getattr(negatives, f"{end}_weight")
            spread = 1 / count if bias is None else (bias / bias.sum()).double().numpy(force=True)
            rates[kind] += weights.sum() * negatives.amount * spread
    return {kind: np.minimum(rate, 1).astype(np.float32) for kind, rate in rates.items()}


def _propagate(sampler: NeighborSampler, fresh: Visits, batches: int) -> Visits:
    """Follows each hop in expectation, taking picks to be independent."""
    from .cache_kernel import spread

    graph = sampler._core.topology
    seen = {kind: chance.copy() for kind, chance in fresh.items()}
    floor = 1 / (4 * batches)
    for fanouts in sampler._fanouts.T:
        rates = {kind: np.zeros_like(chance) for kind, chance in seen.items()}
        for kind, relation, fanout in zip(graph.csc, graph.relations(), fanouts, strict=True):
            src, dst = ends(kind)
            if fanout:
                spread(relation, fresh[dst], fanout, bool(sampler.replace), floor, rates[src])
        fresh = {kind: (seen[kind] - 1) * np.expm1(-rate) for kind, rate in rates.items()}
        for kind, chance in fresh.items():
            seen[kind] += chance
    return seen


def _try_out(loader: Any, sampler: Any, weights: np.ndarray, size: int, batches: int) -> Visits:
    """For samplers that are not uniform. Out-degree orders the nodes that no trial tells apart."""
    counts = {kind: np.zeros(n, np.float32) for kind, n in node_counts(loader.data).items()}
    for kind, index in edge_indices(loader.data).items():
        count = counts[ends(kind)[0]]
        degree = torch.bincount(index[0], minlength=len(count)).numpy(force=True)
        count += 0.5 * degree / (degree + max(1, degree.sum()) / max(1, len(degree)))
    trials = max(1, min(batches // 4, _MOST_TRIALS))
    sample = Sampling(loader, sampler, None)
    if weights.any():
        draws = np.random.default_rng(0).choice(len(weights), (trials, size), p=weights / size)
        with Dice.seeded(0):
            for indices in draws:
                nodes = sample(indices.tolist()).node
                for kind, ids in nodes.items() if isinstance(nodes, dict) else [(None, nodes)]:
                    counts[kind] += np.bincount(ids.numpy(), minlength=len(counts[kind]))
    return {kind: count / np.float32(trials) for kind, count in counts.items()}
