"""The samplers that are not ours: PyG's own, with pyg-lib or torch-sparse, and the user's.

A *back end* is one of those two packages. The built-in sampler may *stand in* for PyG's
`NeighborSampler`, unless `fast_sampling=False`. A *mode* is a
departure from plain uniform sampling, such as "disjoint" or "weighted".
"""

from functools import cached_property, partial
from typing import Any

import torch_geometric.typing
from torch_geometric import sampler as pyg

from .._callers import warn
from .._facts import SamplerFacts
from .._keys import end_types
from .._memo import Identity, memos_of
from .._refusal import Refusal
from .graph.checks import check_attributes, check_edges, check_sorted_graph
from .graph.inputs import check_inputs
from .graph.sorting import sorted_graph_in
from .graph.topology import MissingCountError, SortedGraph, Topology, count_of
from .links.options import refuse_link_options
from .neighbor import BuiltInNeighbors, NeighborSampler, copy_of_pyg
from .neighbor_settings import NeighborSettings
from .node_link import NodeLinkSampler, base_sampler_of, is_unchanged
from .sampler import Sampler, Visits


class _PygSampler(NodeLinkSampler):
    """One of PyG's own samplers, unchanged. Its batches must equal those of the bare loader."""

    @cached_property
    def sorted_graph(self) -> SortedGraph:
        """The arrays that PyG's sampler has sorted the graph into."""
        return sorted_graph_in(self.base_sampler, self.graph)

    @cached_property
    def arrays_stamp(self) -> Identity:
        """A stamp of the arrays that the sampler holds, which the user could replace."""
        csc, weights = self.sorted_graph.csc, self.sorted_graph.weights
        return Identity(*(array for pair in csc.values() for array in pair), *weights.values())

    def check_graph(self) -> None:
        """Checks the sampler's arrays, unless these very ones have passed before."""
        refuse_link_options(self.loader)  # the sampler may have been assigned to our loader later
        # Kept with the sampler, so that loaders which share one share the work.
        memos_of(self.base_sampler).get("graph check", self.arrays_stamp, self._check_arrays)

    def _check_arrays(self) -> None:
        """Raises for ids, times or weights that a back end would silently misread."""
        check_edges(self.graph)
        is_read = self.reads_weights()
        sorted_graph = self.sorted_graph if is_read else self.sorted_graph._replace(weights={})
        check_sorted_graph(self.graph, sorted_graph)

    def reads_weights(self) -> bool:
        """Whether any edge is picked by weight, so that the weights have to be valid."""
        return False

    def describe(self) -> dict[str, object]:
        """Never called, since the decision refuses to resume such a loader."""
        raise NotImplementedError("PyG's samplers draw from RNGs that cannot be saved")


def _swap_refusal(base_sampler: object) -> Refusal:
    """The refusal to let the built-in sampler stand in for `base_sampler`."""
    name = type(base_sampler).__name__
    return Refusal(f"the loader's {name} is not PyG's unchanged NeighborSampler")


class PygNeighbors(_PygSampler):
    """PyG's `NeighborSampler`, for which the built-in one can stand in."""

    @classmethod
    def serves(cls, loader: object) -> bool:
        """Whether `loader` holds PyG's `NeighborSampler`, and not a subclass of it."""
        return is_unchanged(base_sampler_of(loader), pyg.NeighborSampler)

    @cached_property
    def _settings(self) -> NeighborSettings:
        """A reader of the sampler's modes and fan-outs."""
        theirs = self.base_sampler
        return NeighborSettings(theirs, theirs.is_temporal, theirs.edge_weight is not None)

    def facts(self) -> SamplerFacts:
        """Tells the decision whether a back end has these modes, and what our sampler could do."""
        modes, installed = self._settings.modes, torch_geometric.typing
        pyg_lib_can = installed.WITH_PYG_LIB and "induced" not in modes
        torch_sparse_can = installed.WITH_TORCH_SPARSE and not {"disjoint", "weighted"} & {*modes}
        facts = SamplerFacts(
            "PyG",
            is_built_in=False,
            has_back_end=bool(pyg_lib_can or torch_sparse_can),
            swap_refusal=self._refusal,
            device_refusal=self._settings.device_refusal(),
            pad_refusal=self._settings.pad_refusal(),
            estimated_batch_bytes=self._settings.estimated_batch_bytes(self),
        )
        return self.with_loader_facts(facts)

    def advise(self) -> None:
        if self._refusal is None:
            self.stand_in().advise()
        elif self._settings.refusal() is None:
            memos_of(self.loader).get("missing count", None, partial(warn, str(self._refusal)))

    @cached_property
    def _refusal(self) -> Refusal | None:
        """Why the built-in sampler cannot stand in."""
        graph = self.graph
        counts = {
            key: n for key, n in graph.node_counts.items() if key not in graph.uncounted_types
        }
        try:
            for edge_type in (
                (key for key, count in graph.edge_counts.items() if count)
                if graph.is_hetero and not graph.is_behind_user_code
                else ()
            ):
                count_of(counts, edge_type, end_types(edge_type)[0])
        except MissingCountError as error:
            return Refusal(str(error))
        return self._settings.refusal()

    def check_graph(self) -> None:
        if self._refusal == self._settings.refusal():  # pyg-lib needs no count of the sources
            super().check_graph()

    def has_hops(self) -> bool:
        """Whether there is a fan-out. If so, seeds that no edge type leads to get a warning."""
        return bool(self._settings.fanouts)

    def reads_weights(self) -> bool:
        """Whether the weights must be valid. Fan-outs of -1 take all edges, and read none."""
        return any(fanout >= 0 for fanout in self._settings.fanouts)

    def stand_in(self) -> Sampler:
        """The built-in sampler, on the arrays that PyG's has sorted and with its settings."""
        self.validate()
        self.check_graph()  # the arrays may have been replaced since
        topology = self.built_in_topology()
        scratch: list[Any] = self.memos.get("scratch space", Identity(topology), list)
        ours = BuiltInNeighbors(self.loader, self.memos)
        ours.base_sampler = copy_of_pyg(self.base_sampler, topology, scratch)
        ours.graph, ours.inputs = self.graph, self.inputs
        return ours

    def topology(self) -> Topology | None:
        return None if self._refusal else self.built_in_topology()

    def built_in_topology(self) -> Topology:
        """The sampler's arrays as our kernels read them, kept for as long as the sampler lives."""
        make_topology = partial(Topology, self.sorted_graph)
        return memos_of(self.base_sampler).get("topology", self.arrays_stamp, make_topology)

    def visits(self) -> Visits:
        """How often an epoch asks for each node, by which the feature cache ranks them.

        The built-in sampler works that out if it has these modes. Otherwise trial batches count.
        """
        # The built-in sampler has the same distribution, and leaves the global RNGs alone.
        return super().visits() if self._refusal else self.stand_in().visits()


class PygHgt(_PygSampler):
    """PyG's `HGTSampler`, which needs torch-sparse."""

    @classmethod
    def serves(cls, loader: object) -> bool:
        """Whether `loader` holds PyG's `HGTSampler`, and not a subclass of it."""
        return is_unchanged(base_sampler_of(loader), pyg.HGTSampler)

    def facts(self) -> SamplerFacts:
        """Tells the decision that the sampler is PyG's, and that none of ours can stand in."""
        refusal = _swap_refusal(self.base_sampler)
        facts = SamplerFacts("PyG", is_built_in=False, swap_refusal=refusal, has_fanout=False)
        return self.with_loader_facts(facts)

    def check_graph(self) -> None:
        """Also raises if torch-sparse would give edges the attributes of others."""
        super().check_graph()
        attributes = self.graph.contents.attributes
        for edge_type in {each.slot[0] for each in attributes if each.level == "edge"}:
            if (self.sorted_graph.csc[edge_type].colptr.diff() > 50).any():
                raise ValueError(
                    f"A node has over 50 edges of type {edge_type}, and PyG's HGTLoader then gives "
                    "them other edges' attributes. Import HGTLoader from pyg_prefetch"
                )


class CustomSampler(NodeLinkSampler):
    """Any other sampler in a node or link loader. The loader then makes its batches itself."""

    @classmethod
    def serves(cls, loader: object) -> bool:
        """Whether `loader` is a node or link loader at all. It is asked last."""
        return base_sampler_of(loader) is not None

    def facts(self) -> SamplerFacts:
        """Tells the decision to refuse the graph path, as we cannot know what the output means."""
        sampler_class = type(self.base_sampler)
        is_pygs = sampler_class.__module__.startswith("torch_geometric.")
        is_ours = issubclass(sampler_class, NeighborSampler)
        # The name is only for `stats`, where a subclass of our sampler shows as "built-in" too.
        # `is_built_in` would let the wrapper sample in its place, and skip the user's changes.
        facts = SamplerFacts(
            "built-in" if is_ours else "PyG" if is_pygs else "custom",
            is_built_in=False,
            path_refusal=Refusal(f"{sampler_class.__name__} is a custom sampler"),
            swap_refusal=_swap_refusal(self.base_sampler),
        )
        return self.with_loader_facts(facts)

    def check_graph(self) -> None:
        """Does nothing, since only the sampler knows what its edges mean."""

    def validate(self) -> None:
        self.check_arguments()

    def check_arguments(self) -> None:
        """Checks what PyG's loader reads. A distributed sampler's stores hold only a part."""
        refuse_link_options(self.loader)
        if not self.graph.is_behind_user_code:
            check_inputs(self.graph, self.inputs, reads_all=False)
            check_attributes(self.graph)

    def can_assemble(self) -> bool:
        """Whether we have to make a bare loader's batches, because PyG's code cannot."""
        return not self.graph.can_pyg_filter()  # its output may mean more to PyG than to us

    def describe(self) -> dict[str, object]:
        """Never called, since the decision refuses to resume such a loader."""
        raise NotImplementedError("A custom sampler draws from RNGs that cannot be saved")
