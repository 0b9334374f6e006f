"""Turns a batch's inputs into the nodes from which neighbour sampling starts.

For links, those are their ends and the ends of their negatives. In disjoint sampling, a link's ends
and its negatives share one subgraph, and so one number in the batch's `batch` vector.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch_geometric.sampler import SamplerOutput
from torch_geometric.sampler.neighbor_sampler import edge_sample

from .._keys import NodeType, end_types, of_type
from .graph.inputs import Inputs, LinkInputs, NodeInputs, check_seed_ids
from .graph.pairs import finder_of
from .graph.sample import Removal, SampleSpec, ScoredPairs, Seeds
from .graph.times import earliest, limits, times_of
from .graph.topology import Topology
from .links.negatives import draw_negatives
from .links.options import LinkRules
from .outputs import by_type


def seeds_of(
    inputs: Inputs, rng_seed: int, topology: Topology, spec: SampleSpec, rules: LinkRules | None
) -> Seeds:
    """The seeds for one batch's `inputs`, checked, and with the times that each may see."""
    if inputs.time is not None and not topology.is_temporal:
        raise ValueError("The seeds have times, but the sampler has no time_attr. Pass one")
    if type(inputs) is NodeInputs:
        seeds = Seeds({inputs.input_type: inputs.nodes}, rng_seed, (inputs.input_id, inputs.time))
    else:
        assert isinstance(inputs, LinkInputs)
        seeds = _link_seeds(inputs, rng_seed, topology, spec.disjoint, rules)
    check_seed_ids(seeds.ids.items(), topology.num_nodes)
    if not topology.is_temporal:
        return seeds

    times, as_floats = inputs.time, topology.has_float_times
    if times is None:
        latest = _own_times(seeds.ids, topology)
    else:
        if seeds.groups is not None:  # a link's ends, and those of its negatives, have its time
            times = times[torch.from_numpy(seeds.groups)]
        latest = limits(times, as_floats).numpy()
    if spec.time_window is None:
        return seeds._replace(limits=latest)
    if times is None:
        times = times_of(latest, as_floats)
    return seeds._replace(limits=latest, earliest=earliest(times, spec.time_window, as_floats))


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
    inputs: LinkInputs, rng_seed: int, topology: Topology, disjoint: bool, rules: LinkRules | None
) -> Seeds:
    """The seeds of a batch of links, as PyG's `edge_sample` makes them.

    That function adds the negatives, calls a sampler, and then labels the output. Neither part
    depends on what is sampled, so it is given a sampler that only records its arguments. It is
    given no times, since each seed simply has the time of its group's link.
    """
    is_hetero = inputs.input_type is not None
    ids: dict[NodeType, Tensor] = {}

    def record(seed_ids: object, _: object) -> SamplerOutput:
        ids.update(by_type(seed_ids))
        no_groups: object = {} if is_hetero else torch.empty(0, dtype=torch.long, device="cpu")
        return SamplerOutput(None, None, None, None, batch=no_groups)

    known_links = None if rules is None else rules.known_links
    negatives = draw_negatives(inputs, rng_seed, topology, disjoint, known_links)
    node_counts = topology.num_nodes if is_hetero else topology.num_nodes[None]
    given = replace(inputs, time=None).to_pyg()
    metadata = edge_sample(given, record, node_counts, disjoint, None, negatives).metadata
    if negatives is not None and negatives.is_triplet():  # PyG cuts its three from one tensor
        indices = (torch.from_numpy(index.numpy().copy()) for index in metadata[1:4])
        metadata = (metadata[0], *indices, metadata[4])
    groups = None
    if disjoint:  # PyG would put a pair's ends in different groups if `amount` is not whole
        links, total = len(inputs.sources), sum(len(part) for part in ids.values())
        sources = links if negatives is not None and negatives.is_triplet() else total // 2
        groups = (
            np.concatenate([np.arange(n, dtype=np.int64) for n in (sources, total - sources)])
            % links
        )
        if inputs.time is not None:
            metadata = (*metadata[:-1], inputs.time[torch.from_numpy(groups[:sources])])
    seeds = Seeds(ids, rng_seed, metadata, groups=groups)
    if rules is not None and rules.removal is not None:
        return seeds._replace(scored=_scored_pairs(inputs, seeds, topology, rules.removal))
    return seeds


def _scored_pairs(
    inputs: LinkInputs, seeds: Seeds, topology: Topology, removal: Removal
) -> ScoredPairs:
    """The pairs whose edges `exclude_seed_edges` is to remove.

    They are read from the very indices by which the model will score them.
    """
    if inputs.negatives is not None and inputs.negatives.is_triplet():
        sources, positives, negatives = (index.numpy() for index in seeds.metadata[1:4])
        targets = np.column_stack([positives, negatives])
        sources, targets = sources.repeat(targets.shape[1]), targets.ravel()
    else:
        sources, targets = seeds.metadata[1].numpy()
    source_type, target_type = end_types(inputs.input_type)
    pairs = np.zeros((3, len(sources)), np.int64)
    pairs[0] = seeds.ids[source_type].numpy()[sources]
    pairs[1] = seeds.ids[target_type].numpy()[targets]
    if seeds.groups is not None:
        pairs[2] = seeds.groups[sources]
    if removal.only_edges:
        pairs = pairs[:, finder_of(topology, inputs.input_type).positions(*pairs[:2]) >= 0]
    link_times = None
    if inputs.time is not None:
        link_times = earliest(inputs.time, 0, topology.has_float_times)
    return ScoredPairs(inputs.input_type, removal, pairs, link_times)
