"""What all the samplers have in common that run in PyG's `NodeLoader` or `LinkLoader`.

The *hook* is such a loader's `transform_sampler_output`.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from torch import Tensor
from torch_geometric.loader import (
    HGTLoader,
    LinkLoader,
    LinkNeighborLoader,
    NeighborLoader,
    NodeLoader,
)

from .._callers import warn
from .._dataloaders import altered_copy, first_overridden
from .._facts import SamplerFacts
from .._internals import LOADER_METHODS, SAMPLER_METHODS
from .._keys import NodeType
from .._memo import Identity, Memos, attributes_stamp, memos_of
from .._order import rng as _rng
from .._order.sampled import visits_all
from .._prefetch import memory
from .._prefetch.memory import Allocate
from .._refusal import Refusal
from .engine import Engine
from .graph.checks import check_attributes, check_one_order, check_precision, check_times
from .graph.edits import EditWatch
from .graph.inputs import (
    Inputs,
    LinkInputs,
    NodeInputs,
    check_inputs,
    check_pair_shape,
    read_input_nodes,
    read_inputs,
    unreached_seeds,
    with_flat_columns,
)
from .graph.sample import Task
from .graph.topology import Topology
from .graph.view import GraphView, view_of
from .layout import ChooseFeature, Layout, NodeLinkLayout
from .links.labels import check_label_shift, check_negatives, given_labels
from .outputs import Output, PygEngine, by_type
from .sampler import Sampler
from .workers import kept_for_workers


def base_sampler_of(loader: object) -> Any:
    """The `BaseSampler` that a node or link loader holds. None for any other loader."""
    if isinstance(loader, NodeLoader):
        return loader.node_sampler
    return loader.link_sampler if isinstance(loader, LinkLoader) else None


def is_unchanged(base_sampler: object, cls: type) -> bool:
    """Whether `base_sampler` is of exactly the class `cls`, with no sampling method replaced.

    Only then do we know how it samples, and may run it in our own way.
    """
    return type(base_sampler) is cls and not vars(base_sampler).keys() & SAMPLER_METHODS


class NodeLinkSampler(Sampler):
    """A sampler that one of PyG's node or link loaders holds as a `BaseSampler`."""

    def __init__(self, loader: Any, memos: Memos) -> None:
        super().__init__(loader, memos)
        self.base_sampler = base_sampler_of(loader)

    @abstractmethod
    def check_graph(self) -> None:
        """Raises for a graph that the sampler would crash on, or give false edges of."""

    def has_hops(self) -> bool:
        """Whether the sampler is known to follow edges from the seeds.

        If so, validation warns when no edge type ends at the seeds, as the batches get no edges.
        """
        return False

    def tensors(self) -> list[Tensor]:
        """The tensors that sampling reads. The layout keeps pickling from moving them meanwhile."""
        orders = by_type(self.base_sampler.edge_permutation).values()
        return [tensor for tensor in (*self.inputs.tensors(), *orders) if type(tensor) is Tensor]

    @cached_property
    def inputs(self) -> Inputs:
        """All the loader's seeds, with their times and labels."""
        return read_inputs(self.loader.input_data, getattr(self.loader, "neg_sampling", None))

    def read_graph(self) -> GraphView:
        """A new view of the loader's graph, which knows the loader's `custom_cls`."""
        sampler = self.base_sampler
        rows: dict[Any, Tensor] = by_type(
            getattr(sampler, "row_dict", None) or getattr(sampler, "row", None)
        )
        counts: dict[Any, int] = {
            tuple(key.split("__")) if key else None: len(row) for key, row in rows.items()
        }
        return view_of(self.loader.data, self.loader.custom_cls, counts)

    def with_loader_facts(self, facts: SamplerFacts) -> SamplerFacts:
        """Adds to the algorithm's own `facts` those of the loader around it."""
        loader = self.loader
        return replace(
            facts,
            path_refusal=self._path_refusal(facts),
            is_our_class=hasattr(loader, "_node_link_sampler"),
            is_given=self.is_users_choice(),
            has_transform=loader.transform is not None,
            has_hook=loader.transform_sampler_output is not None,
            has_own_negatives=self.inputs.has_own_negatives,
            filters_in_workers=bool(loader.num_workers and loader.filter_per_worker),
        )

    def _path_refusal(self, facts: SamplerFacts) -> Refusal | None:
        """Why only the loader's own code can make its batches."""
        loader = self.loader
        base = NodeLoader if isinstance(loader, NodeLoader) else LinkLoader
        if method := first_overridden(loader, base, LOADER_METHODS):
            return Refusal(f"{type(loader).__name__} overrides {method}")
        if facts.path_refusal is not None:
            return facts.path_refusal
        if loader.batch_sampler is None:
            return Refusal("the loader has batch_size=None")
        return self.graph.path_refusal

    def topology(self) -> Topology | None:
        """The sampler's edges as our kernels read them, if they are known."""
        return None

    def validate(self) -> None:
        """Checks all that an epoch needs. An index sampler may avoid the seeds out of range."""
        self.check_arguments()
        if visits_all(self.loader.batch_sampler):
            check = partial(self.inputs.check_range, self.graph.node_counts)
            memos_of(self.loader).get("range", Identity(self.loader.input_data), check)

    def advise(self) -> None:
        if self.has_hops() and (message := unreached_seeds(self.graph, self.inputs)):
            memos_of(self.loader).get("unreached seeds", None, partial(warn, message))

    def check_arguments(self) -> None:
        """Checks the graph and the seeds. What has passed before is checked only for changes."""
        loader, graph = self.loader, self.graph
        stamp = Identity(loader.input_data, base_sampler_of(loader)), id(loader.data)
        memos_of(loader).get("validation", stamp, self._check_once)
        if (topology := self.topology()) is not None:
            self._edit_watch(topology).check(graph)
        check_attributes(graph)

    def _edit_watch(self, topology: Topology) -> EditWatch:
        sampler = self.base_sampler
        names = {"times": "time_attr", "weights": "weight_attr"}
        given = {kind: getattr(sampler, name, None) for kind, name in names.items()}
        watch = partial(EditWatch, self.graph, topology, given, self.is_users_choice())
        return memos_of(self.loader).get("edit watch", Identity(topology), watch)

    def is_users_choice(self) -> bool:
        """Whether the user has made the sampler, perhaps of other edges than the graph's."""
        return not isinstance(self.loader, NeighborLoader | LinkNeighborLoader | HGTLoader)

    def _check_once(self) -> None:
        graph, inputs, batch_sampler = self.graph, self.inputs, self.loader.batch_sampler
        check_pair_shape(getattr(self.loader, "edge_label_index", None))
        check_inputs(
            graph, inputs, reads_all=visits_all(batch_sampler) and not batch_sampler.drop_last
        )
        if isinstance(inputs, NodeInputs) and hasattr(self.loader, "input_nodes"):
            read_input_nodes(graph, self.loader.input_nodes)
        self.check_graph()
        check_one_order(graph)
        if (topology := self.topology()) is not None:
            check_precision("The seeds' time", inputs.time)
            check_times(graph, topology, self._edit_watch(topology).time_attr)
        if isinstance(inputs, LinkInputs) and inputs.negatives is not None:
            given = given_labels(self.loader, graph, inputs)
            if topology is not None:
                check_negatives(topology, inputs, given)
            if given is not None and inputs.label is not None:
                check_label_shift(given.cpu(), inputs.label)

    def valid_seeds(self) -> np.ndarray:
        """Which seeds are in range, and have their time and label. Trial batches use only those."""
        return self.inputs.are_valid(self.graph.node_counts)

    def settings_stamp(self) -> object:
        """A stamp of the loader, its seeds, its sampler and its negatives.

        Calling the wrapper for a single batch reuses its set-up while this stays equal.
        """
        loader, base_sampler = self.loader, self.base_sampler
        holders = loader, loader.input_data, base_sampler, getattr(loader, "neg_sampling", None)
        fanouts = repr(getattr(base_sampler, "num_neighbors", None))  # a list may be edited
        return attributes_stamp(*holders), fanouts

    def nodes_per_seed(self) -> float:
        """How many nodes a seed starts from, for estimating the size of a batch.

        That is one for a seed node. For a link, it is its two ends and those of its negatives.
        """
        return self.inputs.nodes_per_seed

    @property
    def transform(self) -> Callable[[Any], object] | None:
        """The loader's own `transform`."""
        return self.loader.transform  # type: ignore[no-any-return]

    def layout(self, choose_feature: ChooseFeature) -> Layout:
        """The layout of the batches that PyG's node and link loaders give."""
        graph = self.current_graph()
        layout = NodeLinkLayout(self.loader, graph, self.inputs, choose_feature, self.tensors())
        if isinstance(orders := self.base_sampler.edge_permutation, dict):
            layout.add_stores(orders)  # the sampler still has a type that the user has deleted
        return layout

    def engine(self, allocate: Allocate) -> Engine[Any]:
        """An engine that reads the `BaseSampler`'s output, unless a subclass can sample a task."""
        return self.engine_without_hook(allocate)

    def engine_with_hook(
        self, sample_output: Callable[[Task], Output], allocate: Allocate
    ) -> PygEngine:
        """An engine around `sample_output` that runs the loader's hook."""
        orders, hook = self.base_sampler.edge_permutation, self.loader.transform_sampler_output
        return PygEngine(sample_output, orders, self.graph, allocate, hook)

    def trial_engine(self) -> Engine[Any]:
        """An engine for trial batches, which calls the loader's `BaseSampler` and not its hook."""
        return self.engine_without_hook(memory.allocate_pageable)

    def engine_without_hook(self, allocate: Allocate) -> PygEngine:
        """An engine that calls the `BaseSampler` but no hook, for trial batches and bare loaders.

        It looks the edge ids up without our gather kernel.
        """
        call = _BaseSamplerCall(self.base_sampler, self.inputs, self.graph.node_counts)
        orders = self.base_sampler.edge_permutation
        return PygEngine(call, orders, self.graph, allocate, use_kernel=False)

    def can_assemble(self) -> bool:
        """Whether our assembler should make the batches of a bare loader, and not PyG's code."""
        return self.graph.path_refusal is None or not self.graph.can_pyg_filter()

    def whole_batch_loader(self) -> Iterable[object]:
        """The loader, checked, for the ordinary path, on which it makes its batches itself."""
        self.validate()
        return self.loader_with(base_sampler_of(self.loader))

    def whole_batch_copy(self) -> Any:
        """A copy of the loader that has this sampler, for workers to make batches with."""
        name = "node_sampler" if isinstance(self.loader, NodeLoader) else "link_sampler"
        return altered_copy(self.loader, **{name: self.base_sampler})

    def loader_with(self, base_sampler: object) -> Iterable[object]:
        """The loader with `base_sampler`, and with seeds of shape [n, 1] flattened.

        If that changes anything it is a copy, so that the user's loader stays as it is.
        """
        loader = self.loader
        changes = {"input_data": with_flat_columns(loader.input_data)}
        if not hasattr(loader, "_node_link_sampler"):  # so PyG's code reads the graph
            changes["data"] = self.graph.plain
        changes["node_sampler" if isinstance(loader, NodeLoader) else "link_sampler"] = base_sampler
        if all(getattr(loader, name) is value for name, value in changes.items()):
            return loader  # type: ignore[no-any-return]
        purpose = f"a copy with a {type(base_sampler)}"
        return kept_for_workers(
            self.memos, purpose, loader, lambda: altered_copy(loader, **changes)
        )


class _BaseSamplerCall:
    """Samples a task with a `BaseSampler`, which draws from the global RNGs and not by its seed."""

    def __init__(
        self, base_sampler: object, inputs: Inputs, node_counts: dict[NodeType, int]
    ) -> None:
        self._base_sampler, self._inputs, self._node_counts = base_sampler, inputs, node_counts

    def __call__(self, task: Task) -> Output:
        inputs = self._inputs.take(task.indices)
        inputs.check_range(self._node_counts)  # pyg-lib would read past its arrays
        if not task.is_trial:
            return inputs.sample_with(self._base_sampler)
        with _rng.PrivateGenerators(_rng.seeded(task.rng_seed)).as_globals():
            return inputs.sample_with(self._base_sampler)
