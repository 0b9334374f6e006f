"""Refuses inputs that would run, but train on the wrong thing. Each error says what to write."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._keys import end_types, of_type
from .errors import find_clashes
from .inputs import Inputs, LinkInputs
from .pairs import are_edges, is_reverse, probes, share_of_edges
from .topology import Topology
from .view import GraphView

_PER_NODE = ("x", "y", "pos", "tf", "label")
_MASKS = {"train_mask", "val_mask", "test_mask"}
_OF_SOME = ("index", "idx", "ptr", "edge_label", "_nodes", "_ids")  # in names of lists of ids
_PER_EDGE = ("edge_attr", "edge_weight", "edge_type", "edge_time")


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


def given_labels(loader: Any, graph: GraphView, links: LinkInputs) -> Tensor | None:
    """The links' labels as the user gave them, or else as the graph has them, if that is known.

    With negatives, PyG's constructor may add one to them, and does not say whether it has.
    """
    used, stored = links.label, None
    if used is not None and (links.negatives is None or not (used == 1).any() or used.min() < 1):
        return used
    if used is not None and hasattr(loader, "has_raised_labels"):
        return used - 1 if loader.has_raised_labels else used
    pairs = _of_type(graph, "edge_label_index", links)
    if pairs is not None and pairs.ndim == 2 and np.array_equal(pairs[0].cpu(), links.sources):
        stored = _of_type(graph, "edge_label", links)
    if used is None or stored is None:
        return stored
    stored = stored.cpu()
    return stored if used.equal((stored + 1).to(used.dtype)) or used.equal(stored) else None


def _label_rows(links: LinkInputs, given: Tensor | None) -> np.ndarray:
    labels = links.label if given is None else given
    if labels is None or labels.shape[:1] != links.sources.shape or not labels.numel():
        return np.ones((len(links.sources), 1))
    return labels.detach().cpu().reshape(len(labels), -1).double().numpy()


def are_own_edges(topology: Topology, links: LinkInputs, given: Tensor | None) -> bool:
    """Whether most of the links are edges, apart from the negatives that a split has added."""
    chosen = np.flatnonzero(links.are_valid(topology.num_nodes))
    chosen = chosen[probes(len(chosen))]
    if not len(chosen):
        return False
    is_edge = are_edges(
        topology, links.input_type, *(ids.numpy()[chosen] for _, ids in links.ends())
    )
    # The negatives have whichever label is the most common among those that edges hardly have.
    label = np.unique(_label_rows(links, given)[chosen], axis=0, return_inverse=True)[1].ravel()
    counts, edge_counts = np.bincount(label), np.bincount(label, is_edge)
    negatives = (counts * (edge_counts < counts / 10)).max()
    return bool(is_edge.sum() > (len(chosen) - negatives) / 2 and negatives < len(chosen))


def _of_type(graph: GraphView, name: str, links: LinkInputs) -> Tensor | None:
    """The graph's tensor `name` for the links' type, if it has one."""
    of_nodes, of_edges = ({}, {}) if graph.is_behind_user_code else graph.find(name)
    value = (of_nodes | of_edges).get(links.input_type)
    return value if isinstance(value, Tensor) else None


def check_negatives(topology: Topology, links: LinkInputs, given: Tensor | None) -> None:
    """Raises if the loader adds negatives to links that have some already."""
    labels = _label_rows(links, given)
    if given is None and labels.min(initial=2) == 1:  # PyG may have added one
        labels = labels - 1
    is_zero = (labels == 0).all(axis=1) & links.are_valid(topology.num_nodes)
    if links.negatives is None or not 0 < is_zero.sum() < len(labels):
        return
    ends = (ids.numpy()[is_zero] for _, ids in links.ends())
    if share_of_edges(topology, links.input_type, *ends) > 0.5:
        return
    # Among held-out links, zero may be a class or a rating. A split's negatives come last.
    looks_split = np.isin(labels, (0, 1)).all() or is_zero[-is_zero.sum() :].all()
    if (looks_split and given is not None) or are_own_edges(topology, links, given):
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
