"""Reads a link loader's labels: which links are positives, and whether negatives would spoil them.

With `neg_sampling`, PyG labels the negatives zero, and adds one to labels that begin at zero.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..graph.inputs import LinkInputs
from ..graph.pairs import are_edges, probes, share_of_edges
from ..graph.topology import Topology
from ..graph.view import GraphView


def labels_beside_negatives(labels: Tensor, shifted: Tensor) -> Tensor:
    """The labels of links that get binary negatives, which are labelled zero.

    If `labels` began at zero, PyG has `shifted` them up by one. That is right only for classes.
    """
    if labels.shape[1:].numel() > 1:  # rows of flags or values, which differ from a row of zeros
        return labels
    values = labels.detach().double()
    is_class = (values == values.round()).all() and torch.equal(shifted.double(), values + 1)
    if (values == 0).any() and not is_class:
        raise ValueError(
            "edge_label has zeros, which is the label of neg_sampling's negatives, and is no list "
            "of classes that could be raised by one. Shift it yourself, or leave neg_sampling out"
        )
    return shifted


def check_labels(
    loader: Any, graph: GraphView, topology: Topology | None, links: LinkInputs
) -> None:
    """Raises if the loader's negatives do not go with its labels."""
    if links.negatives is None:
        return
    given, used = _given_labels(loader, graph, links), links.label
    if topology is not None:
        _check_no_negatives_yet(topology, links, given)
    if given is None or used is None or used.shape != given.shape:
        return
    if labels_beside_negatives(given.cpu(), used) is not used and (used == given.cpu() + 1).all():
        raise ValueError(
            "PyG's link loader has added one to the rows of edge_label, which corrupts them. "
            "Import LinkNeighborLoader from pyg_prefetch"
        )


def predicts_own_edges(
    loader: Any, graph: GraphView, topology: Topology, links: LinkInputs
) -> bool:
    return _are_own_edges(topology, links, _given_labels(loader, graph, links))


def _given_labels(loader: Any, graph: GraphView, links: LinkInputs) -> Tensor | None:
    """The links' labels as the user gave them, or else as the graph has them, if that is known.

    PyG's constructor does not say whether it has added one to them.
    """
    used = links.label
    if used is not None and (links.negatives is None or not (used == 1).any() or used.min() < 1):
        return used
    if used is not None and hasattr(loader, "has_raised_labels"):
        return used - 1 if loader.has_raised_labels else used
    store = graph.stores.get(links.input_type, {})
    pairs, stored = store.get("edge_label_index"), store.get("edge_label")
    if not (isinstance(pairs, Tensor) and isinstance(stored, Tensor)):
        return None
    if pairs.ndim != 2 or not np.array_equal(pairs[0].cpu(), links.sources):
        return None
    stored = stored.cpu()
    is_same = used is None or used.equal((stored + 1).to(used.dtype)) or used.equal(stored)
    return stored if is_same else None


def _check_no_negatives_yet(topology: Topology, links: LinkInputs, given: Tensor | None) -> None:
    labels = _label_rows(links, given)
    if given is None and labels.min(initial=2) == 1:  # PyG may have added one
        labels = labels - 1
    is_zero = (labels == 0).all(axis=1) & links.are_valid(topology.num_nodes)
    if not 0 < is_zero.sum() < len(labels):
        return
    ends = (ids.numpy()[is_zero] for _, ids in links.ends())
    if share_of_edges(topology, links.input_type, *ends) > 0.5:
        return
    # Among held-out links, zero may be a class or a rating. A split's negatives come last.
    looks_split = np.isin(labels, (0, 1)).all() or is_zero[-is_zero.sum() :].all()
    if (looks_split and given is not None) or _are_own_edges(topology, links, given):
        raise ValueError(
            "edge_label has zeros for pairs that are not edges, and neg_sampling would turn those "
            "into positives. Pass add_negative_train_samples=False to RandomLinkSplit, or leave "
            "neg_sampling out"
        )


def _are_own_edges(topology: Topology, links: LinkInputs, given: Tensor | None) -> bool:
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


def _label_rows(links: LinkInputs, given: Tensor | None) -> np.ndarray:
    labels = links.label if given is None else given
    if labels is None or labels.shape[:1] != links.sources.shape or not labels.numel():
        return np.ones((len(links.sources), 1))
    return labels.detach().cpu().reshape(len(labels), -1).double().numpy()
