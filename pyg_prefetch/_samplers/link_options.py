"""Reads and checks the options that our link loader has beyond PyG's.

`exclude_seed_edges` removes the edges between a batch's scored pairs, which would give the answers
away. `true_negatives` redraws the negatives that are real links. Both belong to the loader and not
to its sampler, which several loaders may share.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

from .._compat.callers import warn
from .._engines.exclusion import types_that_fit
from .._graph.doubts import is_reverse
from .._graph.inputs import read_inputs
from .._graph.topology import Topology
from .._graph.view import view_of
from .._keys import EdgeType, are_twins
from .._memo import Identity, edit_stamp, memos_of
from .known_links import KnownLinks


class LinkOptions:
    """Marks a loader as having the options. A pickle from an earlier release gets these values."""

    exclude_seed_edges: bool | list[tuple[str, str, str]] = False
    true_negatives: bool = False


class LinkRules(NamedTuple):
    """A loader's options, worked out for its graph and its links."""

    excluded_types: tuple[EdgeType, ...]  # those that lose the pairs that a batch scores
    known_links: KnownLinks | None  # what a negative must not be

    def describe(self) -> dict[str, object]:
        """The options as a saved state records them, so that resuming notices a change.

        An option that is not in use has no entry.
        """
        description: dict[str, object] = {}
        if self.excluded_types == (None,):
            description["exclude_seed_edges"] = True
        elif self.excluded_types:
            description["exclude_seed_edges"] = sorted(map(str, self.excluded_types))
        if self.known_links is not None:
            description["true_negatives"] = True
        return description


def link_options_in_use(loader: object) -> list[str]:
    """The names of the options that `loader` has switched on."""
    if not isinstance(loader, LinkOptions):
        return []
    _check_types(loader)
    return [name for name in ("exclude_seed_edges", "true_negatives") if getattr(loader, name)]


def _check_types(loader: LinkOptions) -> None:
    """Raises unless both options have values of a type that they accept."""
    if not isinstance(loader.true_negatives, bool):
        raise TypeError(f"true_negatives must be True or False, got {loader.true_negatives!r}")
    given = loader.exclude_seed_edges
    is_list = isinstance(given, list | tuple) and all(map(_is_edge_type, given))
    if not (is_list or isinstance(given, bool)):
        raise TypeError(
            "exclude_seed_edges must be True, False or a list of edge types such as "
            f"[('user', 'buys', 'item')], got {given!r}"
        )


def _is_edge_type(given: object) -> bool:
    """Whether `given` is three strings, as an edge type is."""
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


def check_link_options(loader: Any) -> None:
    """Raises if the options do not fit the loader's graph, and warns if links could still leak."""
    _check_has_negatives(loader)
    graph, link_type = view_of(loader.data), loader.input_data.input_type
    excluded = _excluded_types(loader.exclude_seed_edges, link_type, graph.edge_types)
    if loader.exclude_seed_edges is not True:
        return
    for edge_type in graph.edge_types:
        if edge_type not in excluded and is_reverse(graph, edge_type, link_type):
            warn(
                f"The edges {edge_type} look like the reverse of {link_type}, but "
                "exclude_seed_edges=True does not cover them, so they give the links away. "
                f"Pass exclude_seed_edges={[*excluded, edge_type]}"
            )


def _check_has_negatives(loader: Any) -> None:
    """Raises if `true_negatives=True` is set on a loader that draws no negatives."""
    if loader.true_negatives and loader.neg_sampling is None:
        raise ValueError("true_negatives=True has no negatives to redraw. Pass neg_sampling too")


def _excluded_types(
    given: bool | list[tuple[str, str, str]], link_type: EdgeType, edge_types: Collection[EdgeType]
) -> tuple[EdgeType, ...]:
    """Those of the graph's `edge_types` from which `exclude_seed_edges=given` removes edges.

    True means the links' own type, and its reverse as `ToUndirected` names it.
    """
    if not given:
        return ()
    fitting = types_that_fit(link_type, edge_types)
    if given is True:
        return tuple(each for each in fitting if each == link_type or are_twins(each, link_type))
    if link_type is None:
        raise ValueError("exclude_seed_edges names edge types, but the graph has none. Pass True")
    named = [tuple(edge_type) for edge_type in given]
    for edge_type in named:
        if edge_type not in edge_types:
            raise ValueError(
                f"exclude_seed_edges names the unknown edge type {edge_type}. "
                f"The graph has {list(edge_types)}"
            )
        if edge_type not in fitting:
            raise ValueError(
                f"exclude_seed_edges names {edge_type}, which cannot hold links between "
                f"{link_type[0]!r} and {link_type[-1]!r}. Leave it out"
            )
    return tuple(edge_type for edge_type in fitting if edge_type in named)


def link_rules_of(loader: Any, topology: Topology) -> LinkRules | None:
    """The rules for the loader's options as they are now, or None if it uses none."""
    if not link_options_in_use(loader):
        return None
    _check_has_negatives(loader)
    links = loader.input_data
    excluded = _excluded_types(loader.exclude_seed_edges, links.input_type, topology.edge_types)
    if not loader.true_negatives:
        return LinkRules(excluded, None)

    def index_links() -> KnownLinks:
        return KnownLinks(topology, read_inputs(links), has_workers=loader.num_workers > 0)

    stamp = Identity(topology, links.row, links.col), edit_stamp(links.row), edit_stamp(links.col)
    return LinkRules(excluded, memos_of(loader).get("known links", stamp, index_links))
