"""Refuses inputs that would run, but train on the wrong thing. Each error says what to write."""

import numpy as np
from torch import Tensor

from .._keys import end_types, of_type
from .errors import find_clashes
from .inputs import Inputs, LinkInputs
from .pairs import is_reverse, share_of_edges
from .topology import Topology
from .view import GraphView

_PER_NODE = ("x", "y", "pos", "tf")
_PER_EDGE = ("edge_attr", "edge_weight", "edge_type", "edge_time")


def check_attributes(graph: GraphView) -> None:
    """Raises for an attribute that is meant to have a row per node or edge, but has not.

    It would be in every batch whole, so that node 20 would read row 0.
    """
    row_counts = graph.row_counts()
    for (key, name), rows in row_counts.items():
        nodes, edges = graph.node_counts.get(key), graph.edge_counts.get(key)
        lists_ids = any(word in name for word in ("index", "idx", "ptr", "edge_label"))
        is_per_graph = name == "y" and rows in (1, row_counts.get((key, "ptr"), 0) - 1)
        if rows in (0, nodes, edges) or lists_ids or is_per_graph:
            continue
        if row_counts.get((key, f"{name}_index")) == rows:  # it says whose rows they are
            continue
        for unit, count, names in (("nodes", nodes, _PER_NODE), ("edges", edges, _PER_EDGE)):
            is_near = count is not None and count > 10 and abs(rows - count) <= 1 + count // 1000
            if count is not None and (name in names or is_near):
                raise ValueError(
                    f"{name!r}{of_type(key)} has {rows} rows, but there are {count} {unit}, so its "
                    "rows cannot be sampled. Give it one row each, or keep it outside the graph"
                )


def check_one_order(graph: GraphView) -> None:
    """Raises if it is unclear whether the edges are those of `adj_t` or of `edge_index`."""
    with_attributes = {each.slot[0] for each in graph.contents.attributes if each.level == "edge"}
    for edge_type, message in find_clashes(graph).items():
        listed = graph.edges(edge_type), graph.edge_indices[edge_type].cpu()
        codes = [np.sort((row.long() << 32 | col.long()).numpy()) for row, col in listed]
        if edge_type in with_attributes or not np.array_equal(codes[0], codes[1]):
            raise ValueError(message)


def check_pyg_keeps_edge_order(graph: GraphView) -> None:
    """Raises if PyG's `filter_fn` would sort a batch's `adj_t`, but not the edges' attributes."""
    for (key, name), level, *_ in graph.contents.attributes:
        if level == "edge" and key in graph.adjacencies:
            raise ValueError(
                f"PyG's filter_fn would give {name!r}{of_type(key)} in another order than the "
                "batch's adj_t. Derive your loader from pyg_prefetch's class of the same name"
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
    """Raises if a floating time is so large that subtracting one does not change it."""
    is_floating = isinstance(times, Tensor) and times.is_floating_point()
    if is_floating and (times.isfinite() & (times - 1 == times)).any():  # type: ignore[attr-defined,operator]
        raise ValueError(
            f"{subject} has times too large for its floating dtype to tell t from t - 1, so the "
            "future would leak. Keep them as int64 from the start"
        )


def split_negatives(graph: GraphView, links: LinkInputs) -> np.ndarray:
    """Which of the links are labelled as negatives, as `RandomLinkSplit` labels its own.

    If the loader was given no labels, those are taken that the graph has for the same links.
    """
    labels = links.label
    if labels is None:
        pairs, labels = (
            _of_type(graph, name, links) for name in ("edge_label_index", "edge_label")
        )
        if pairs is None or pairs.ndim != 2 or not np.array_equal(pairs[0].cpu(), links.sources):
            labels = None
    if labels is None or labels.numel() != len(links.sources):
        return np.zeros(len(links.sources), bool)
    # With binary negatives, PyG has added one to labels that began at zero.
    is_shifted = links.label is not None and links.negatives is not None
    labels = labels.detach().cpu().flatten().double().numpy() - is_shifted
    is_zero = labels == 0
    # Zero may just be a class or a rating. A split's negatives come last.
    is_split = np.isin(labels, (0, 1)).all() or is_zero[-is_zero.sum() :].all()
    return is_zero & is_split & (labels.min(initial=0) == 0) & ~is_zero.all()  # type: ignore[no-any-return]


def _of_type(graph: GraphView, name: str, links: LinkInputs) -> Tensor | None:
    """The graph's tensor `name` for the links' type, if it has one."""
    of_nodes, of_edges = ({}, {}) if graph.is_behind_user_code else graph.find(name)
    value = (of_nodes | of_edges).get(links.input_type)
    return value if isinstance(value, Tensor) else None


def check_negatives(graph: GraphView, topology: Topology, inputs: Inputs) -> None:
    """Raises if the loader adds negatives to links that have some already."""
    if not isinstance(inputs, LinkInputs) or inputs.negatives is None:
        return
    is_negative = split_negatives(graph, inputs) & inputs.are_valid(topology.num_nodes)
    ends = (ids.numpy()[is_negative] for _, ids in inputs.ends())
    if is_negative.any() and share_of_edges(topology, inputs.input_type, *ends) < 0.5:
        raise ValueError(
            "edge_label has zeros for pairs that are not edges, and neg_sampling would turn those "
            "into positives. Pass add_negative_train_samples=False to RandomLinkSplit, or leave "
            "neg_sampling out"
        )


def unreached_seeds(graph: GraphView, inputs: Inputs) -> str:
    """A warning if no edge type ends at the seeds. Their batches are right, but have no edges."""
    target_types = {end_types(edge_type)[1] for edge_type in graph.edge_types}
    if not target_types.isdisjoint(node_type for node_type, _ in inputs.ends()):
        return ""
    return (
        f"No edge type ends at the seeds' type {inputs.ends()[0][0]!r}, so the batches have no "
        "edges. Add the reverse edges, as ToUndirected does"
    )
