"""Finds what is certainly wrong in a graph or its seeds, before a kernel can crash on it."""

import numpy as np
import torch

from ..._keys import EdgeType, StoreKey, end_types, of_type
from .inputs import Inputs, NodeInputs, looks_like_mask
from .topology import SortedGraph, ascends_per_target, check_ids, count_of
from .view import GraphView


def check_edges(graph: GraphView) -> None:
    """Raises unless every `edge_index` joins nodes that exist.

    This has to come before PyG's sorting, which hides a target that is out of range, or writes
    past its array.
    """
    edge_indices = graph.edge_indices
    uncounted = graph.uncounted_types
    counted = {key: count for key, count in graph.node_counts.items() if key not in uncounted}
    for edge_type, edge_index in edge_indices.items():
        counts = counted if edge_index.numel() else graph.node_counts
        ends = zip(edge_index, end_types(edge_type), ("starts", "ends"), strict=True)
        for ids, node_type, verb in ends:
            count = count_of(counts, edge_type, node_type)
            check_ids(ids, count, f"An edge{of_type(edge_type)} {verb} at")


def find_clashes(graph: GraphView) -> dict[EdgeType, str]:
    """A message for each type whose `adj_t` and `edge_index` list different edges."""
    clashes = {}
    for edge_type in graph.adjacencies:
        if edge_type not in graph.edge_indices:
            continue
        in_matrix = torch.stack(graph.edges(edge_type)).long()
        if not torch.equal(in_matrix, graph.edge_indices[edge_type].cpu().long()):
            clashes[edge_type] = (
                f"adj_t and edge_index{of_type(edge_type)} do not list the same edges in the same "
                "order, so it is unclear which the edges' attributes follow. Delete the other"
            )
    return clashes


def check_sorted_graph(
    graph: GraphView,
    sorted_graph: SortedGraph,
    time_attr: str | None = None,
    weight_attr: str | None = None,
) -> None:
    """Raises for times or weights that cannot be sampled by, and for a false `is_sorted=True`."""
    for edge_type, clash in find_clashes(graph).items():
        if edge_type in sorted_graph.edge_times or edge_type in sorted_graph.weights:
            raise ValueError(clash)
    for key, times in (sorted_graph.node_times | sorted_graph.edge_times).items():
        if times.isnan().any():
            raise ValueError(f"{_subject('time_attr', time_attr, key)} has a value that is NaN")
    check_new_weights(sorted_graph, weight_attr)
    for edge_type in graph.sampled_by_edge_index:
        if edge_type in sorted_graph.csc and edge_type not in sorted_graph.orders:
            _check_claimed_order(graph, sorted_graph, edge_type)


def check_new_weights(sorted_graph: SortedGraph, weight_attr: str | None = None) -> None:
    for key, weights in sorted_graph.weights.items():
        if not (weights.isfinite() & (weights >= 0)).all():
            subject = _subject("weight_attr", weight_attr, key)
            raise ValueError(f"{subject} has a value that is negative, infinite or NaN")


def _subject(argument: str, name: str | None, key: StoreKey) -> str:
    """PyG's sampler keeps its times and weights without their name."""
    return f"The {argument}{'' if name is None else f' {name!r}'}{of_type(key)}"


def _check_claimed_order(graph: GraphView, sorted_graph: SortedGraph, edge_type: EdgeType) -> None:
    """Raises unless edges that were passed with `is_sorted=True` are sorted by target and time."""
    colptr, row = sorted_graph.csc[edge_type]
    sources, targets = graph.edges(edge_type)
    target_ids = np.from_dlpack(targets)
    # If the sources differ, the graph has other edges now than the sampler was built with.
    if (target_ids[1:] < target_ids[:-1]).any() and torch.equal(row, sources):
        raise ValueError(
            f"is_sorted=True, but the edges{of_type(edge_type)} are not sorted by target. "
            "Leave is_sorted out"
        )
    times = sorted_graph.edge_times.get(edge_type)
    if (source_times := sorted_graph.node_times.get(end_types(edge_type)[0])) is not None:
        times = source_times.cpu()[row]
    if times is not None and not ascends_per_target(times.flatten().cpu(), colptr):
        raise ValueError(
            f"is_sorted=True, but the edges{of_type(edge_type)} of each target are not sorted by "
            "time, so the future would leak. Leave is_sorted out"
        )


def check_inputs(graph: GraphView, inputs: Inputs, reads_all: bool) -> None:
    """Raises for seeds that cannot be sampled, or that would get another's time or label.

    Unless an epoch `reads_all` of them, too few times or labels may be harmless.
    """
    for _, ids in inputs.ends():
        if ids.ndim != 1:
            raise ValueError(f"The seeds have shape {list(ids.shape)}, but must be a list of ids")
    inputs.check_time_shape()
    seed_type, seeds = inputs.ends()[0]
    if isinstance(inputs, NodeInputs) and looks_like_mask(seeds, graph.node_counts.get(seed_type)):
        raise ValueError(
            "input_nodes is a mask, which PyG's loader has read as nodes 0 and 1 many times over. "
            "Pass a tensor of dtype bool"
        )
    for name, values in inputs.extras().items():
        if len(values) > len(seeds) or (len(values) < len(seeds) and reads_all):
            raise ValueError(
                f"{name} has {len(values)} entries for {len(seeds)} seeds. "
                "Select it as you did the seeds"
            )
