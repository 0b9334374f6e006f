"""Works out how often uniform neighbour sampling visits each node, without sampling.

The feature cache ranks its rows by that. It takes much less than an epoch, and is as good as
counting the visits of hundreds of batches. Counting a few dozen takes longer, and loses several
points of the hit rate if batches are small or the seeds lie close together.
"""

import numpy as np

from .._keys import NodeType, end_types
from .graph.inputs import Inputs, LinkInputs
from .host_engine import NeighborJob
from .sampler import Visits


def expected_visits(job: NeighborJob, inputs: Inputs, chances: np.ndarray, batches: int) -> Visits:
    """How many of an epoch's `batches` are expected to hold each node.

    `chances` has each seed's chance to be in a given batch. Each hop is followed in expectation, as
    if all edges were picked independently.
    """
    from .._kernels.cache import spread

    topology, spec = job.topology, job.spec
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
