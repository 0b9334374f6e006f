"""Estimates how often an epoch asks for each node."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric import sampler as pyg

from .._engines.host import HostEngine
from .._engines.pyg import by_type
from .._features.cached import is_cacheable
from .._features.dense import Dense
from .._keys import StoreKey, end_types
from .._rng import PrivateGenerators, seeded
from .._samplers.links import check_seeds, seed_ids
from .._samplers.neighbor import NeighborSampler, engine_of, modes_of, refusal_for
from .._transfer import memory
from .attributes import attributes_of
from .checks import edge_indices
from .inputs import flattened
from .loaders import GraphLoader
from .sample import Task
from .sampling import HostSampling, PygSampling
from .stores import node_counts
from .trials import epoch_shape, seed_chances, trial_tasks

Visits = dict[StoreKey, np.ndarray]
Trial = Callable[[Task], dict[StoreKey, Tensor]]  # gives the nodes of one batch

_MOST_TRIALS = 64


class CacheClient:
    """Tells a feature cache what one loader will ask for."""

    def __init__(self, graph: GraphLoader, keep: frozenset[str]) -> None:
        self._graph, self._keep = graph, keep

    def cacheable(self) -> list[Dense]:
        if self._graph.loader.transform is not None or self._graph.obstacle():
            return []
        attributes = attributes_of(self._graph.loader.data)
        return [Dense(attribute) for attribute in attributes if is_cacheable(attribute, self._keep)]

    def visits(self) -> Visits:
        """Takes less than an epoch, and leaves the user's generators and index sampler alone."""
        graph, loader, sampler = self._graph, self._graph.loader, self._graph.sampler
        graph.check()
        weights, (_, batches) = seed_chances(loader), epoch_shape(loader)
        is_stock = isinstance(sampler, pyg.NeighborSampler)
        is_ours = isinstance(sampler, NeighborSampler) or (is_stock and not refusal_for(sampler))
        if is_ours and not {"disjoint", "weighted"} & set(modes_of(sampler)):
            engine = engine_of(graph.built_in())
            fresh = _first_hop(loader, weights, engine.graph.num_nodes)
            chances = _propagate(engine, fresh, batches)
        else:
            chances = _try_out(loader, (_our_trials if is_ours else _pygs_trials)(graph), batches)
        return {kind: chance * np.float32(batches) for kind, chance in chances.items()}


def _first_hop(loader: Any, weights: np.ndarray, counts: dict[StoreKey, int]) -> Visits:
    """Sized by the sampler's `counts`, which the kernel trusts, and not by the features."""
    check_seeds(seed_ids(flattened(loader.input_data)), counts)
    rates = {kind: np.zeros(count) for kind, count in counts.items()}
    negatives = getattr(loader, "neg_sampling", None)
    for (kind, ids), end in zip(
        seed_ids(flattened(loader.input_data)), ("src", "dst"), strict=False
    ):
        count = len(rates[kind])
        rates[kind] += np.bincount(ids.numpy(), weights, count)
        if negatives is not None and (end == "dst" or negatives.is_binary()):
            bias = getattr(negatives, f"{end}_weight")
            spread = 1 / count if bias is None else (bias / bias.sum()).double().numpy(force=True)
            rates[kind] += weights.sum() * negatives.amount * spread
    return {kind: np.minimum(rate, 1).astype(np.float32) for kind, rate in rates.items()}


def _propagate(engine: HostEngine, fresh: Visits, batches: int) -> Visits:
    """Follows each hop in expectation, taking picks to be independent."""
    from .._kernels.cache import spread

    graph, spec = engine.graph, engine.spec
    seen = {kind: chance.copy() for kind, chance in fresh.items()}
    floor = 1 / (4 * batches)
    for fanouts in spec.fanouts.T:
        rates = {kind: np.zeros_like(chance) for kind, chance in seen.items()}
        for kind, relation, fanout in zip(graph.csc, graph.relations(), fanouts, strict=True):
            src, dst = end_types(kind)
            if fanout:
                spread(relation, fresh[dst], fanout, spec.replace, floor, rates[src])
        fresh = {kind: (seen[kind] - 1) * np.expm1(-rate) for kind, rate in rates.items()}
        for kind, chance in fresh.items():
            seen[kind] += chance
    return seen


def _our_trials(graph: GraphLoader) -> Trial:
    host = HostSampling(graph, memory.plain, None)
    host.open()
    return lambda task: host.engine.sample(host.trial_seeds(task), memory.plain).node_ids


def _pygs_trials(graph: GraphLoader) -> Trial:
    engine = PygSampling(graph, graph.sampler, None)
    private = PrivateGenerators(seeded(0))

    def trial(task: Task) -> dict[StoreKey, Tensor]:
        with private.as_globals():  # its samplers take no generator
            return by_type(engine(task.indices.tolist()).node)

    return trial


def _try_out(loader: Any, trial: Trial, batches: int) -> Visits:
    """For samplers that are not uniform. Out-degree orders the nodes that no trial tells apart."""
    counts = {kind: np.zeros(n, np.float32) for kind, n in node_counts(loader.data).items()}
    for kind, index in edge_indices(loader.data).items():
        count = counts[end_types(kind)[0]]
        degree = torch.bincount(index[0], minlength=len(count)).numpy(force=True)
        count += 0.5 * degree / (degree + max(1, degree.sum()) / max(1, len(degree)))
    trials = max(1, min(batches // 4, _MOST_TRIALS))
    for task in trial_tasks(loader, trials):
        for kind, ids in trial(task).items():
            np.add.at(counts[kind], ids.numpy(), np.float32(1))
    return {kind: count / np.float32(trials) for kind, count in counts.items()}
