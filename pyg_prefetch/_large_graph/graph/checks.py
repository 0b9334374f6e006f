"""Refuses graphs that would crash a kernel, or train on the wrong thing. Errors say what to do."""

from collections.abc import Collection

import numpy as np
import torch
from torch import Tensor

from ..._keys import EdgeType, StoreKey, end_types, of_type
from .pairs import is_reverse
from .topology import SortedGraph, Topology, ascends_per_target, check_ids, count_of
from .view import GraphView

_PER_NODE = ("x", "y", "pos", "tf", "label")
_MASKS = {"train_mask", "val_mask", "test_mask"}
_OF_SOME = ("index", "idx", "ptr", "edge_label", "_nodes", "_ids")  # in names of lists of ids
_PER_EDGE = ("edge_attr", "edge_weight", "edge_type", "edge_time")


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


def check_attributes(graph: GraphView) -> None:
    """Raises for an attribute that is meant to have a row per node or edge, but has not.

    It would be in every batch whole, so that node 20 would read row 0.
    """
    row_counts = graph.row_counts()
    for (key, name), rows in row_counts.items():
        nodes, edges = graph.node_counts.get(key), graph.edge_counts.get(key)
        lists_ids = any(word in name for word in _OF_SOME)
        is_per_graph = name in ("y", "label") and rows in (1, row_counts.get((key, "ptr"), 0) - 1)
        if rows in (0, nodes, edges) or lists_ids or is_per_graph:
            continue
        if row_counts.get((key, f"{name}_index")) == rows:  # it says whose rows they are
            continue
        is_mask = name in _MASKS and getattr(graph.stores[key][name], "dtype", None) == torch.bool
        for unit, count, has_the_name in (
            ("nodes", nodes, name in _PER_NODE or is_mask),
            ("edges", edges, name in _PER_EDGE),
        ):
            is_near = count is not None and count > 10 and abs(rows - count) <= 1 + count // 1000
            if count is not None and (has_the_name or is_near):
                raise ValueError(
                    f"{name!r}{of_type(key)} has {rows} rows, but there are {count} {unit}, so its "
                    "rows cannot be sampled. Give it one row each, or keep it outside the graph"
                )


def check_one_order(graph: GraphView, ordered_types: Collection[EdgeType] = ()) -> None:
    """Raises if it is unclear whether the edges are those of `adj_t` or of `edge_index`.

    Their order matters only for types with edge attributes, and for `ordered_types`.
    """
    for edge_type in graph.adjacencies.keys() & graph.edge_indices.keys():
        listed = graph.edges(edge_type), graph.edge_indices[edge_type].cpu()
        codes = [(row.long() << 32 | col.long()).numpy() for row, col in listed]
        if edge_type not in ordered_types and edge_type not in graph.types_with_edge_rows:
            codes = [np.sort(each) for each in codes]
        if not np.array_equal(codes[0], codes[1]):
            raise ValueError(
                f"adj_t and edge_index{of_type(edge_type)} do not list the same edges in the same "
                "order, so it is unclear which the edges' attributes follow. Delete the other"
            )


def check_pyg_keeps_edge_order(graph: GraphView) -> None:
    """Raises if PyG's `filter_fn` would sort a batch's `adj_t`, but not the edges' attributes."""
    for (key, name), level, *_ in graph.contents.attributes:
        if level == "edge" and key in graph.adjacencies:
            raise ValueError(
                f"PyG's filter_fn would give {name!r}{of_type(key)} in another order than the "
                "batch's adj_t. Derive your loader from pyg_prefetch's class of the same name"
            )


def check_sorted_graph(
    graph: GraphView,
    sorted_graph: SortedGraph,
    time_attr: str | None = None,
    weight_attr: str | None = None,
) -> None:
    """Raises for times or weights that cannot be sampled by, and for a false `is_sorted=True`."""
    if ordered_types := sorted_graph.edge_times.keys() | sorted_graph.weights.keys():
        check_one_order(graph, ordered_types)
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


def check_times(graph: GraphView, topology: Topology, name: str | None) -> None:
    """Raises for times through which the future would leak. `name` is their attribute."""
    if name is not None:
        of_nodes, of_edges = graph.find(name)
        for times in (of_nodes | of_edges).values():
            check_precision(f"time_attr={name!r}", times)
        is_ambiguous = None in of_nodes and "node" not in name
        if is_ambiguous and topology.edge_counts[None] == topology.num_nodes[None]:
            raise ValueError(
                f"The graph has as many edges as nodes, so {name!r} may be the times of either. "
                "Name it 'edge_time' or 'node_time'"
            )
    if topology.node_times:
        return
    for timeless in topology.csc.keys() - topology.times.keys():
        for timed in topology.times:
            if len(topology.csc[timeless].row) and is_reverse(topology, timeless, timed):
                raise ValueError(
                    f"The edges {timeless} reverse {timed}, but lack its times, so the future "
                    f"would leak. Give them {name or 'time_attr'!r} too"
                )


def check_precision(subject: str, times: object) -> None:
    """Raises if floating times are so large that subtracting one does not change them.

    One such value on either side stands for "always" or "never".
    """
    if not (isinstance(times, Tensor) and times.is_floating_point()):
        return
    coarse = times[times.isfinite() & (times - 1 == times)].unique()
    if (coarse > 0).sum() > 1 or (coarse < 0).sum() > 1:
        raise ValueError(
            f"{subject} has times too large for its floating dtype to tell t from t - 1, so the "
            "future would leak. Keep them as int64 from the start"
        )
