"""The bases of the samplers and loaders whose batches are those of PyG's node and link loaders."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data.data import BaseData
from torch_geometric.loader import (
    HGTLoader,
    LinkLoader,
    LinkNeighborLoader,
    NeighborLoader,
    NodeLoader,
)

from .._callers import warn
from .._dataloaders import first_overridden
from .._internals import LOADER_METHODS, SAMPLER_METHODS, allocate_for_process
from .._memo import fingerprint, memos_of
from .._order.rng import draw_rng_seeds
from .._order.sampled import visits_all
from .._prefetch.memory import Allocate, allocate_pageable
from .._source import Unsupported
from .bare import SamplingLoader
from .graph.attribute import Values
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
)
from .graph.sample import Sample
from .graph.topology import Topology
from .graph.view import GraphView, add_store, view_of
from .links.labels import check_labels
from .links.options import refuse_link_options
from .outputs import Output, by_type, from_output, to_output
from .sampler import Sampler, Stores


def base_sampler_of(loader: object) -> Any:
    """The `BaseSampler` that a node or link loader holds. None for any other loader."""
    if isinstance(loader, NodeLoader):
        return loader.node_sampler
    return loader.link_sampler if isinstance(loader, LinkLoader) else None


def is_unchanged(base_sampler: object, cls: type) -> bool:
    """Whether `base_sampler` is of exactly the class `cls`, with no sampling method replaced."""
    return type(base_sampler) is cls and not vars(base_sampler).keys() & SAMPLER_METHODS


class NodeLinkSampler(Sampler):
    """An algorithm in a node or link loader. A subclass writes `sample_inputs` and `describe`."""

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        self.base_sampler = base_sampler_of(loader)
        self.transform, self._hook = loader.transform, loader.transform_sampler_output
        self.inputs = read_inputs(loader.input_data, getattr(loader, "neg_sampling", None))
        self.runs_user_code = self._hook is not None or self.inputs.has_own_negatives

    def sample_inputs(
        self, inputs: Inputs, rng_seed: int, allocate: Allocate, gives_positions: bool = False
    ) -> Sample:
        """Samples from one batch's seeds.

        With `gives_positions`, an edge is known by its position in the topology, as in the output
        of PyG's samplers, and not by its id.
        """
        raise NotImplementedError

    def has_hops(self) -> bool:
        """Whether it is known to follow edges. If so, seeds that none leads to get a warning."""
        return False

    def sample(self, items: np.ndarray, rng_seed: int, allocate: Allocate) -> Sample:
        if self._hook is None or self.is_trial:
            return self._as_pyg(self.sample_inputs(self.inputs.take(items), rng_seed, allocate))
        output = self._hook(self.output(items, rng_seed))
        return self.read_output(output, self.topology.orders, allocate)

    def output(self, items: np.ndarray, rng_seed: int) -> Output:
        """A sample as PyG's samplers give it, for the user's code or PyG's."""
        inputs = self.inputs.take(items)
        return to_output(self.sample_inputs(inputs, rng_seed, allocate_pageable, True))

    def read_output(self, output: Output, orders: object, allocate: Allocate) -> Sample:
        """PyG's output as a sample. `orders` has the id of the edge at each position."""
        sample = from_output(output, [*self.graph.node_counts, *self.graph.edge_types], allocate)
        for edge_type, order in by_type(orders).items():
            if (positions := sample.edge_ids.get(edge_type)) is not None:
                sample.edge_ids[edge_type] = order.index_select(0, positions.long())
        return self._as_pyg(sample)

    def _as_pyg(self, sample: Sample) -> Sample:
        is_dropped = sample.directed and isinstance(self.inputs, LinkInputs)
        return sample._replace(directed={}) if is_dropped else sample

    def fields(self, sample: Sample, stores: Stores) -> Values:
        """The ids, the counts per hop, the seeds' metadata and the masks of `pad=True`."""
        has_seed_nodes, is_hetero = type(self.inputs) is NodeInputs, self.graph.is_hetero
        fields: Values = {}
        for node_type, ids in sample.node_ids.items():
            if "n_id" not in stores[node_type]:  # the graph's own is read like any feature
                fields[node_type, "n_id"] = ids
        for edge_type, edge_index in sample.edge_index.items():
            if "edge_index" in stores[edge_type]:
                fields[edge_type, "edge_index"] = edge_index
            if edge_type in sample.edge_ids and "e_id" not in stores[edge_type]:
                ids = sample.edge_ids[edge_type]
                # PyG widens `e_id` to int64, except in its link loader on a homogeneous graph.
                is_widened = ids.dtype != torch.int64 and (has_seed_nodes or is_hetero)
                fields[edge_type, "e_id"] = ids.long() if is_widened else ids

        for name, values in (
            ("batch", sample.groups),
            ("num_sampled_nodes", sample.nodes_per_hop),
            ("num_sampled_edges", sample.edges_per_hop),
        ):
            if not is_hetero:
                fields[None, name] = None
            for key in values:
                fields[key, name] = values[key]

        for slot, position in self.inputs.metadata_slots().items():
            fields[slot] = None if position is None else sample.metadata[position]
        if has_seed_nodes:
            fields[self.inputs.input_type, "batch_size"] = sample.metadata[0].shape[0]
        if sample.padding is not None:
            for node_type, gaps in sample.padding.nodes.items():
                fields[node_type, "pad_node_mask"] = gaps.mask
            for edge_type, gaps in sample.padding.edges.items():
                fields[edge_type, "pad_edge_mask"] = gaps.mask
        return fields

    def blank(self) -> BaseData:
        blank = self.graph.blank_batch()
        # The graph need not have the type of the links, nor one that the user has deleted since.
        keys = [key for key, _ in self.inputs.metadata_slots()]
        orders = self.base_sampler.edge_permutation
        for key in (*keys, *(orders if isinstance(orders, dict) else ())):
            add_store(blank, key)
        return blank

    def tensors(self) -> list[Tensor]:
        seeds = [tensor for tensor in self.inputs.tensors() if type(tensor) is Tensor]
        return seeds + self.topology.tensors()

    def valid_seeds(self) -> np.ndarray:
        return self.inputs.are_valid(self.topology.num_nodes)  # the counts that the kernels trust

    def is_users_choice(self) -> bool:
        """Whether the user has made the `BaseSampler`, perhaps of other edges than the graph's."""
        return not isinstance(self.loader, NeighborLoader | LinkNeighborLoader | HGTLoader)

    def check_supported(self) -> None:
        check_loader_methods(self.loader)
        if self.graph.path_refusal:
            raise Unsupported(self.graph.path_refusal)

    def start_epoch(self) -> None:
        self.check()
        if visits_all(self.loader.batch_sampler):  # another index sampler may avoid wrong seeds
            check = partial(self.inputs.check_range, self.graph.node_counts)
            memos_of(self.loader).get("range", fingerprint(self.loader.input_data), check)
        if self.has_hops() and (message := unreached_seeds(self.graph, self.inputs)):
            memos_of(self.loader).get("unreached seeds", None, partial(warn, message))

    def check(self) -> None:
        """Checks the graph and the seeds. What has passed before is checked only for changes."""
        loader, graph = self.loader, self.graph
        used = loader.input_data, self.base_sampler, loader.batch_sampler
        stamp = fingerprint(*used), id(loader.data)
        memos_of(loader).get("checks", stamp, self._check_once)
        if (topology := self.known_topology()) is not None:
            self._edit_watch(topology).check(graph)
        check_attributes(graph)

    def known_topology(self) -> Topology | None:
        return self.topology

    def _edit_watch(self, topology: Topology) -> EditWatch:
        names = {"times": "time_attr", "weights": "weight_attr"}
        given = {kind: getattr(self.base_sampler, name, None) for kind, name in names.items()}
        watch = partial(EditWatch, self.graph, topology, given, self.is_users_choice())
        return memos_of(self.loader).get("edit watch", fingerprint(topology), watch)

    def _check_once(self) -> None:
        graph, inputs, batch_sampler = self.graph, self.inputs, self.loader.batch_sampler
        check_pair_shape(getattr(self.loader, "edge_label_index", None))
        reads_all = visits_all(batch_sampler) and not batch_sampler.drop_last
        check_inputs(graph, inputs, reads_all)
        if isinstance(inputs, NodeInputs) and hasattr(self.loader, "input_nodes"):
            read_input_nodes(graph, self.loader.input_nodes)
        topology = self.known_topology()
        check_one_order(graph)
        if topology is not None:
            check_precision("The seeds' time", inputs.time)
            check_times(graph, topology, self._edit_watch(topology).time_attr)
        if isinstance(inputs, LinkInputs):
            check_labels(self.loader, graph, topology, inputs)


class OtherSampler(NodeLinkSampler):
    """A `BaseSampler` that only the loader can call. We only check it and read its output."""

    def check_supported(self) -> None:
        check_loader_methods(self.loader)
        raise Unsupported(f"{type(self.base_sampler).__name__} is a custom sampler")

    def check(self) -> None:
        """Checks what PyG's loader reads. A distributed sampler's stores hold only a part."""
        refuse_link_options(self.loader)
        if not self.graph.is_behind_user_code:
            check_inputs(self.graph, self.inputs, reads_all=False)
            check_attributes(self.graph)

    def start_epoch(self) -> None:
        self.check()

    def tensors(self) -> list[Tensor]:
        return []

    def read_graph(self) -> GraphView:
        return graph_beside(self.base_sampler, self.loader)


def graph_beside(base_sampler: object, loader: Any) -> GraphView:
    """The loader's graph, with the edge counts that a sampler has if it keeps them as PyG's do."""
    rows: dict[Any, Tensor] = by_type(
        getattr(base_sampler, "row_dict", None) or getattr(base_sampler, "row", None)
    )
    counts: dict[Any, int] = {
        tuple(key.split("__")) if key else None: len(row) for key, row in rows.items()
    }
    return view_of(loader.data, loader.custom_cls, counts)


def check_loader_methods(loader: object) -> None:
    base = NodeLoader if isinstance(loader, NodeLoader) else LinkLoader
    if method := first_overridden(loader, base, LOADER_METHODS):
        raise Unsupported(f"{type(loader).__name__} overrides {method}")


def positions_in(index: Any) -> np.ndarray:
    """The argument of `loader(index)` as an array."""
    positions = index.numpy(force=True) if isinstance(index, Tensor) else index
    return np.array(positions, np.int64)


class NodeLinkLoader(SamplingLoader):
    """Goes with PyG's node or link loaders, whose `filter_fn` is slow and misreads some graphs."""

    input_data: Any
    filter_per_worker: bool
    transform: Any
    transform_sampler_output: Any

    def own_sampler(self) -> NodeLinkSampler | None:
        """The loader's algorithm, if its `BaseSampler` is ours and unchanged."""
        raise NotImplementedError

    def __iter__(self) -> Iterator[Any]:
        return self.checked_epoch(lambda _: super(NodeLinkLoader, self).__iter__())  # type: ignore[misc]

    def collate_fn(self, index: Tensor | list[int]) -> Any:
        """Samples the seeds at `index`. With `filter_per_worker`, it makes their batch too."""
        sampler = self.own_sampler()
        if sampler is None:
            return super().collate_fn(index)  # type: ignore[misc]
        arguments = positions_in(index), int(draw_rng_seeds(1)[0])
        is_replaced = first_overridden(self, NodeLinkLoader, ["filter_fn"])
        if not self.filter_per_worker:
            return sampler.output(*arguments)
        if is_replaced or self.transform_sampler_output or self.current_layout().graph.path_refusal:
            return self.filter_fn(sampler.output(*arguments))
        return self._transformed(
            self.batch_from_sample(sampler.sample(*arguments, allocate_for_process))
        )

    def filter_fn(self, out: Output) -> Any:
        """Turns a sampler's output into a batch."""
        sampler = self.current_layout().sampler
        assert isinstance(sampler, NodeLinkSampler)
        # A custom sampler's output, or an odd graph, may mean more to PyG than to us.
        is_odd = type(sampler) is OtherSampler or bool(sampler.graph.path_refusal)
        if is_odd and sampler.graph.can_pyg_filter():
            return super().filter_fn(out)  # type: ignore[misc]
        if self.transform_sampler_output is not None:
            out = self.transform_sampler_output(out)
        orders = sampler.base_sampler.edge_permutation
        sample = sampler.read_output(out, orders, allocate_for_process)
        return self._transformed(self.batch_from_sample(sample))

    def _transformed(self, batch: object) -> object:
        return batch if self.transform is None else self.transform(batch)
