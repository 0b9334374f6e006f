"""Estimates how often an epoch asks for each node."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric import sampler as pyg

from .._features.cached import is_cacheable
from .._features.dense import Dense
from .._sampling.host import HostEngine
from .._sampling.pyg import by_type
from .._sampling.sample import Key, Task, ends
from .._sampling.seeds import check_seeds, seed_ids
from .._transfer import memory
from .attributes import attributes_of
from .checks import edge_indices
from .generators import PrivateGenerators, seeded
from .inputs import flattened
from .loaders import GraphLoader
from .sampler import NeighborSampler, engine_of, modes_of, refusal_for
from .sampling import HostSampling, PygSampling
from .stores import node_counts
from .trials import epoch_shape, seed_chances, trial_tasks

Visits = dict[Key, np.ndarray]
Trial = Callable[[Task], dict[Key, Tensor]]  # gives the nodes of one batch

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


def _first_hop(loader: Any, weights: np.ndarray, counts: dict[Key, int]) -> Visits:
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
            src, dst = ends(kind)
            if fanout:
                spread(relation, fresh[dst], fanout, spec.replace, floor, rates[src])
        fresh = {kind: (seen[kind] - 1) * np.expm1(-rate) for kind, rate in rates.items()}
        for kind, chance in fresh.items():
            seen[kind] += chance
    return seen


def _our_trials(graph: GraphLoader) -> Trial:
    host = HostSampling(graph, memory.plain, None)
    host.open()
    return lambda task: host.engine.sample(host.trial_seeds(task), memory.plain).nodes


def _pygs_trials(graph: GraphLoader) -> Trial:
    engine = PygSampling(graph, graph.sampler, None)
    private = PrivateGenerators(seeded(0))

    def trial(task: Task) -> dict[Key, Tensor]:
        with private.as_globals():  # its samplers take no generator
            return by_type(engine(task.indices.tolist()).node)

    return trial


def _try_out(loader: Any, trial: Trial, batches: int) -> Visits:
    """For samplers that are not uniform. Out-degree orders the nodes that no trial tells apart."""
    counts = {kind: np.zeros(n, np.float32) for kind, n in node_counts(loader.data).items()}
    for kind, index in edge_indices(loader.data).items():
        count = counts[ends(kind)[0]]
        degree = torch.bincount(index[0], minlength=len(count)).numpy(force=True)
        count += 0.5 * degree / (degree + max(1, degree.sum()) / max(1, len(degree)))
    trials = max(1, min(batches // 4, _MOST_TRIALS))
    for task in trial_tasks(loader, trials):
        for kind, ids in trial(task).items():
            np.add.at(counts[kind], ids.numpy(), np.float32(1))
    return {kind: count / np.float32(trials) for kind, count in counts.items()}
