"""Tells a feature cache how often a loader visits each node, by which the cache ranks its rows."""

from collections.abc import Collection

import numpy as np
import torch

from .._keys import NodeType, end_types
from .._source import Unsupported
from .features.cache import Candidate
from .features.choice import cache_candidate
from .graph.inputs import Inputs, LinkInputs
from .neighbor import Neighbors
from .sampler import Sampler
from .stand_in import sampler_of
from .trials import epoch_size, seed_chances, trial_samples

Visits = dict[NodeType, np.ndarray]  # a number for each node

_MOST_TRIALS = 64


class LoaderClient:
    """What a feature cache asks of one of its loaders."""

    def __init__(self, loader: object, keep_on_host: Collection[str]) -> None:
        self._loader, self._keep_on_host = loader, keep_on_host

    def candidates(self) -> list[Candidate]:
        """The loader's arrays that the cache may hold. Empty if its batches bypass the cache."""
        sampler = sampler_of(self._loader)
        if sampler is None or sampler.transform is not None:
            return []
        try:
            sampler.check_supported()
        except Unsupported:  # the wrapper has warned that the cache has no effect
            return []
        found = (cache_candidate(each, self._keep_on_host) for each in sampler.attributes())
        return [candidate for candidate in found if candidate is not None]

    def visits(self) -> Visits:
        """An estimate of how often one of the loader's epochs asks for each node."""
        sampler = sampler_of(self._loader)
        assert sampler is not None  # or it would have had no candidates
        sampler.check()
        if isinstance(sampler, Neighbors) and not {"disjoint", "weighted"} & set(sampler.modes):
            return _expected_visits(sampler)
        return _counted_visits(sampler)


def _counted_visits(sampler: Sampler) -> Visits:
    """Counts the visits in trial batches. Out-degree orders the nodes that those leave level."""
    graph = sampler.graph
    counts = {key: np.zeros(n, np.float32) for key, n in graph.node_counts.items()}
    for edge_type, edge_index in graph.edge_indices.items():
        sources = counts[end_types(edge_type)[0]]
        degrees = torch.bincount(edge_index[0], minlength=len(sources)).numpy(force=True)
        mean_degree = max(1, degrees.sum()) / max(1, len(degrees))
        sources += 0.5 * degrees / (degrees + mean_degree)  # less than one visit

    batches = epoch_size(sampler.loader).batches
    trials = max(1, min(batches // 4, _MOST_TRIALS))
    for sample in trial_samples(sampler, trials):
        for node_type, ids in sample.node_ids.items():
            np.add.at(counts[node_type], ids.numpy(), np.float32(1))
    return {key: count * np.float32(batches / trials) for key, count in counts.items()}


def _expected_visits(sampler: Neighbors) -> Visits:
    """How many of an epoch's batches are expected to hold each node.

    Each hop is followed in expectation, as if all edges were picked independently. Counting a few
    dozen trial batches takes longer, and loses several points of the hit rate if batches are small
    or the seeds lie close together.
    """
    from .._kernels.cache import spread

    topology, spec, inputs = sampler.topology, sampler.spec, sampler.inputs
    chances = seed_chances(sampler.loader, sampler.valid_seeds())
    batches = epoch_size(sampler.loader).batches
    # For each node, the chance that a batch has it, and that the latest hop has added it.
    is_new = _start_chances(inputs, chances, topology.num_nodes)
    is_in_batch = {node_type: chance.copy() for node_type, chance in is_new.items()}
    negligible = 1 / (4 * batches)
    for fanouts in spec.fanouts.T:
        picks = {node_type: np.zeros_like(chance) for node_type, chance in is_new.items()}
        for edge_type, relation, fanout in zip(
            topology.csc, topology.relations(), fanouts, strict=True
        ):
            source_type, target_type = end_types(edge_type)
            if fanout:
                targets, sources = is_new[target_type], picks[source_type]
                spread(relation, targets, fanout, spec.replace, negligible, sources)
        for node_type, mean_picks in picks.items():
            is_picked = -np.expm1(-mean_picks)  # at least once, by Poisson's law
            is_new[node_type] = (1 - is_in_batch[node_type]) * is_picked
            is_in_batch[node_type] += is_new[node_type]
    return {node_type: chance * np.float32(batches) for node_type, chance in is_in_batch.items()}


def _start_chances(inputs: Inputs, chances: np.ndarray, counts: dict[NodeType, int]) -> Visits:
    """The chance of each node to be among a batch's seeds, or the ends of its negatives."""
    rates = {node_type: np.zeros(count) for node_type, count in counts.items()}
    is_drawn = chances > 0
    for node_type, ids in inputs.ends():
        drawn = ids.long().numpy()[is_drawn]
        rates[node_type] += np.bincount(drawn, chances[is_drawn], counts[node_type])
    if isinstance(inputs, LinkInputs) and (negatives := inputs.negatives) is not None:
        source_type, target_type = end_types(inputs.input_type)
        drawn_ends = [(target_type, negatives.dst_weight)]
        if negatives.is_binary():
            drawn_ends.append((source_type, negatives.src_weight))
        for node_type, weights in drawn_ends:
            shares = 1 / max(1, counts[node_type])
            if weights is not None:
                shares = (weights.double() / weights.double().sum()).numpy(force=True)
            rates[node_type] += chances.sum() * negatives.amount * shares
    return {node_type: np.minimum(rate, 1).astype(np.float32) for node_type, rate in rates.items()}
