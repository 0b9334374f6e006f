"""Finds a loader's algorithm, and has the built-in sampler stand in for PyG's where it can."""

from functools import cached_property, partial
from typing import Any

import torch_geometric.typing
from torch_geometric import sampler as pyg

from .._callers import warn
from .._keys import end_types
from .._memo import fingerprint, memos_of
from .._source import Unsupported
from .bare import SamplingLoader
from .graph.checks import check_edges, check_sorted_graph
from .graph.sorting import sorted_graph_in
from .graph.topology import MissingCountError, SortedGraph, Topology, count_of
from .graph.view import GraphView
from .links.options import refuse_link_options
from .neighbor import (
    Neighbors,
    NeighborSampler,
    copy_of_pyg,
    fanouts_of,
    modes_of,
    why_not_built_in,
)
from .node_link import (
    NodeLinkSampler,
    OtherSampler,
    base_sampler_of,
    check_loader_methods,
    graph_beside,
    is_unchanged,
)
from .patch import is_patched
from .sampler import Sampler


def sampler_of(loader: object) -> Sampler | None:
    """The algorithm of `loader`, or None if it does not sample from a graph."""
    if isinstance(loader, SamplingLoader):
        return loader.make_sampler()
    return None if base_sampler_of(loader) is None else node_link_sampler_of(loader)


def node_link_sampler_of(loader: Any) -> NodeLinkSampler:
    """The algorithm of a node or link loader, by the `BaseSampler` that it holds."""
    given = base_sampler_of(loader)
    if is_unchanged(given, NeighborSampler):
        return Neighbors(loader)
    if is_unchanged(given, pyg.NeighborSampler) or is_patched(given):
        sampler = StandIn(loader)
        try:
            _check_source_counts(sampler.graph)
        except MissingCountError as error:
            return PygSampler(loader, str(error), lacks_count=True)
        reason = why_not_built_in(given, sampler.modes)
        return PygSampler(loader, reason) if reason else sampler
    if is_unchanged(given, pyg.HGTSampler):
        return PygSampler(loader, "the loader's HGTSampler is not PyG's unchanged NeighborSampler")
    return OtherSampler(loader)


class StandIn(Neighbors):
    """The built-in sampler, on the arrays that PyG's `NeighborSampler` has sorted."""

    @cached_property
    def modes(self) -> list[str]:
        theirs = self.base_sampler
        return modes_of(theirs, theirs.is_temporal, theirs.edge_weight is not None)

    @cached_property
    def built_in(self) -> NeighborSampler:
        """Made at first use, since it checks and copies the edges."""
        theirs, memos = self.base_sampler, memos_of(self.base_sampler)
        refuse_link_options(self.loader)  # PyG's sampler may have been assigned to our loader
        arrays, stamp = _checked_arrays(theirs, self.graph)
        if is_patched(theirs):
            topology = theirs.current_topology()
        else:
            topology = memos.get("topology", stamp, partial(Topology, arrays))
        return copy_of_pyg(theirs, topology, memos.get("scratch", fingerprint(topology), list))

    def read_graph(self) -> GraphView:
        return graph_beside(self.base_sampler, self.loader)


class PygSampler(OtherSampler):
    """One of PyG's samplers for which ours cannot stand in, for the given `reason`."""

    def __init__(self, loader: Any, reason: str, lacks_count: bool = False) -> None:
        super().__init__(loader)
        self.reason, self._lacks_count = reason, lacks_count

    def check_supported(self) -> None:
        check_loader_methods(self.loader)
        raise Unsupported(self.reason)

    def has_back_end(self) -> bool:
        """Whether pyg-lib or torch-sparse is there to sample with its settings."""
        theirs, installed = self.base_sampler, torch_geometric.typing
        if not isinstance(theirs, pyg.NeighborSampler):
            return True
        modes = set(modes_of(theirs, theirs.is_temporal, theirs.edge_weight is not None))
        pyg_lib_can = installed.WITH_PYG_LIB and "induced" not in modes
        torch_sparse_can = installed.WITH_TORCH_SPARSE and not modes & {"disjoint", "weighted"}
        return bool(pyg_lib_can or torch_sparse_can)

    def start_epoch(self) -> None:
        NodeLinkSampler.start_epoch(self)

    def known_topology(self) -> None:
        return None

    def check(self) -> None:
        refuse_link_options(self.loader)
        NodeLinkSampler.check(self)
        if self._lacks_count:  # pyg-lib needs no count of the sources
            memos_of(self.loader).get("missing count", None, partial(warn, self.reason))
            return
        arrays, _ = _checked_arrays(self.base_sampler, self.graph)
        if not isinstance(self.base_sampler, pyg.HGTSampler):
            return
        for edge_type in {each.slot[0] for each in self.attributes() if each.level == "edge"}:
            if (arrays.csc[edge_type].colptr.diff() > 50).any():
                raise ValueError(
                    f"A node has over 50 edges of type {edge_type}, and PyG's HGTLoader then gives "
                    "them other edges' attributes. Import HGTLoader from pyg_prefetch"
                )


def _check_source_counts(graph: GraphView) -> None:
    if graph.is_hetero and not graph.is_behind_user_code:
        counts = {k: n for k, n in graph.node_counts.items() if k not in graph.uncounted_types}
        for edge_type, count in graph.edge_counts.items():
            if count:
                count_of(counts, edge_type, end_types(edge_type)[0])


def _checked_arrays(theirs: Any, graph: GraphView) -> tuple[SortedGraph, object]:
    """The arrays in PyG's sampler and their stamp. Raises for what a back end would misread."""
    arrays = sorted_graph_in(theirs, graph)
    held = *(array for pair in arrays.csc.values() for array in pair), *arrays.weights.values()
    stamp = list(map(id, held))

    def check() -> object:
        check_edges(graph)
        # Fan-outs of -1 take all edges, and read no weight.
        reads_weights = hasattr(theirs, "num_neighbors") and max(fanouts_of(theirs) or [-1]) >= 0
        check_sorted_graph(graph, arrays if reads_weights else arrays._replace(weights={}))
        return held  # which keeps the ids in the stamp from being reused

    memos_of(theirs).get("graph check", stamp, check)  # loaders that share a sampler share this
    return arrays, stamp
