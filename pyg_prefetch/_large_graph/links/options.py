"""Reads and checks the options that our link loader has beyond PyG's.

`exclude_seed_edges` removes the edges between a batch's scored pairs, which would give the answers
away. `true_negatives` redraws the negatives that are real links. Both belong to the loader and not
to its sampler, which several loaders may share.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from ..._callers import warn
from ..._keys import EdgeType, are_twins, end_types
from ..._memo import fingerprint, memos_of
from ..graph.inputs import LinkInputs, read_inputs
from ..graph.pairs import finder_of, is_reverse
from ..graph.sample import Removal
from ..graph.sorting import read_topology
from ..graph.topology import Topology
from ..graph.view import GraphView, view_of
from .exclusion import removal_from, types_that_fit
from .labels import predicts_own_edges
from .negatives import KnownLinks


class LinkOptions:
    """Marks a loader as having the options. A pickle from an earlier release gets these values."""

    exclude_seed_edges: bool | list[tuple[str, str, str]] | None = False
    true_negatives: bool | None = False


class LinkRules(NamedTuple):
    """A loader's options, worked out for its graph and its links."""

    removal: Removal | None
    known_links: KnownLinks | None  # what a negative must not be


def describe_link_options(loader: Any, topology: Topology) -> dict[str, object]:
    """The options as a saved state records them: only those that the user has asked for.

    So a state moves between PyG's class and ours.
    """
    asked, description = link_options_in_use(loader), dict[str, object]()
    link_type, given = loader.input_data.input_type, getattr(loader, "exclude_seed_edges", False)
    if "exclude_seed_edges" in asked:
        named = [each for each in topology.csc if each == link_type or are_twins(each, link_type)]
        named = named if given is True else _named_types(given, link_type, topology.edge_types)
        if named:
            description["exclude_seed_edges"] = named == [None] or sorted(map(str, named))
    if "true_negatives" in asked:
        description["true_negatives"] = True
    return description


def link_options_in_use(loader: object) -> list[str]:
    """The names of the options that the user has switched on."""
    if not isinstance(loader, LinkOptions):
        return []
    _check_types(loader)
    return [name for name in ("exclude_seed_edges", "true_negatives") if getattr(loader, name)]


def _check_types(loader: LinkOptions) -> None:
    if not isinstance(loader.true_negatives, bool | None):
        raise TypeError(
            f"true_negatives must be True or False, or None, got {loader.true_negatives!r}"
        )
    given = loader.exclude_seed_edges
    is_list = isinstance(given, list | tuple) and all(map(_is_edge_type, given))
    if not (is_list or isinstance(given, bool | None)):
        raise TypeError(
            "exclude_seed_edges must be True, False, None or a list of edge types such as "
            f"[('user', 'buys', 'item')], got {given!r}"
        )


def _is_edge_type(given: object) -> bool:
    is_triple = isinstance(given, list | tuple) and len(given) == 3
    return is_triple and all(isinstance(part, str) for part in given)  # type: ignore[attr-defined]


def refuse_link_options(loader: Any) -> None:
    """Raises if `loader`, whose sampler is not the built-in one, has an option switched on."""
    if options := link_options_in_use(loader):
        sampler_class = type(loader.link_sampler)
        raise ValueError(
            f"{options[0]} cannot apply, as the loader's {sampler_class.__module__}."
            f"{sampler_class.__name__} is not the unchanged built-in sampler. Leave "
            "neighbor_sampler out, or pass a pyg_prefetch.NeighborSampler"
        )


def link_rules_of(loader: Any, topology: Topology) -> LinkRules | None:
    """The rules for the loader's options as they are now, or None if it has none."""
    if not isinstance(loader, LinkOptions):
        return None
    _check_types(loader)
    given, negatives = loader.input_data, loader.neg_sampling  # type: ignore[attr-defined]
    options = repr(loader.exclude_seed_edges), loader.true_negatives, type(negatives)
    links = fingerprint(topology, given.row, given.col)
    return memos_of(loader).get("rules", (options, links), partial(_make_rules, loader, topology))


def _make_rules(loader: Any, topology: Topology) -> LinkRules:
    graph, links = view_of(loader.data), read_inputs(loader.input_data, loader.neg_sampling)
    assert isinstance(links, LinkInputs)
    if loader.true_negatives and links.negatives is None:
        raise ValueError("true_negatives=True has no negatives to redraw. Pass neg_sampling too")
    known_links = None
    we_draw = links.negatives is not None and not links.has_own_negatives
    if loader.true_negatives or (loader.true_negatives is None and we_draw):
        edges = graph.edge_indices.get(links.input_type)
        are_all_edges = edges is not None and all(
            ids.shape == row.shape and torch.equal(ids, row.cpu())
            for (_, ids), row in zip(links.ends(), edges, strict=True)
        )
        known_links = KnownLinks(topology, links, are_all_edges, loader.num_workers > 0)
    return LinkRules(_removal(loader, graph, topology, links), known_links)


def _removal(
    loader: Any, graph: GraphView, topology: Topology, links: LinkInputs
) -> Removal | None:
    """What the loader's `exclude_seed_edges` removes, if anything."""
    link_type, given = links.input_type, loader.exclude_seed_edges
    if not (given or (given is None and predicts_own_edges(loader, graph, topology, links))):
        return None
    if isinstance(given, list | tuple):
        named = _named_types(given, link_type, topology.edge_types)
    else:
        reverses = [each for each in topology.csc if is_reverse(topology, each, link_type)]
        own = [link_type] if link_type in topology.csc else []
        if given is None:
            return Removal(tuple(own), tuple(reverses), only_edges=True)
        named = [*own, *reverses]
    return removal_from(named, link_type) if named else None


def refuse_leak(loader: Any) -> None:
    """Raises if the links are the graph's edges, and the user's sampler would leave them in."""
    graph, links = view_of(loader.data), read_inputs(loader.input_data)
    if loader.exclude_seed_edges is not None or graph.is_behind_user_code:
        return
    assert isinstance(links, LinkInputs)
    if predicts_own_edges(loader, graph, read_topology(graph), links):
        raise ValueError(
            "The links are edges of the graph, and the given neighbor_sampler would leave them in "
            "their own batch. Leave neighbor_sampler out, or pass exclude_seed_edges=False"
        )


def _named_types(given: Any, link_type: EdgeType, edge_types: list[EdgeType]) -> list[EdgeType]:
    """The edge types in a list that was given as `exclude_seed_edges`, checked."""
    if link_type is None:
        raise ValueError("exclude_seed_edges names edge types, but the graph has none. Pass True")
    named, fitting = [tuple(each) for each in given], types_that_fit(link_type, edge_types)
    for edge_type in named:
        if edge_type not in edge_types:
            raise ValueError(
                f"exclude_seed_edges names the unknown edge type {edge_type}. "
                f"The graph has {edge_types}"
            )
        if edge_type not in fitting:
            raise ValueError(
                f"exclude_seed_edges names {edge_type}, which cannot hold links between "
                f"{link_type[0]!r} and {link_type[-1]!r}. Leave it out"
            )
    return [edge_type for edge_type in fitting if edge_type in named]


def warn_if_most_edges_go(
    topology: Topology, links: LinkInputs, removal: Removal, batches: list[np.ndarray]
) -> None:
    """Warns if in these batches the links' sources, or their targets, lose most of their edges.

    The one edge that each end loses in any batch does not count.
    """
    for side, (node_type, _) in enumerate(links.ends()):
        lost = total = 0
        for indices in batches:
            ends = [ids.numpy()[indices].astype(np.int64) for _, ids in links.ends()]
            nodes, edges, removed = np.unique(ends[side]), 0, 0
            for edge_type, (colptr, _) in topology.csc.items():
                if end_types(edge_type)[1] != node_type:
                    continue
                edges += (colptr.numpy()[nodes + 1] - colptr.numpy()[nodes]).sum()
                pairs = removal.as_edges(edge_type, np.stack(ends))
                pairs = pairs[:, np.isin(pairs[1], nodes)]
                if pairs.size:
                    positions = finder_of(topology, edge_type).positions(*pairs)
                    removed += int((np.unique(positions) >= 0).sum())
            unavoidable = min(removed, len(nodes))
            lost += removed - unavoidable
            total += edges - unavoidable
        if lost > total / 2:
            warn(
                "Leaving a batch's links out removes most edges of their ends, so the model sees "
                "little of the graph. Pass shuffle=True, a smaller batch_size, or disjoint=True"
            )
            return


def name_our_link_loader(
    loader: Any, graph: GraphView, topology: Topology, links: LinkInputs
) -> None:
    """Warns if PyG's link loader trains link prediction with the answers among its inputs."""
    if links.negatives is not None and predicts_own_edges(loader, graph, topology, links):
        warn(
            "PyG's link loader leaves the links to predict among their own batch's edges. Import "
            "LinkNeighborLoader from pyg_prefetch, which leaves them out"
        )
