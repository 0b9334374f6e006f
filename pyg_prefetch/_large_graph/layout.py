"""What a batch holds, and where each part comes from. It is worked out once, not for each batch."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch_geometric.data.data import BaseData

from .._internals import contents, keyed_stores, set_directed_edges, shallow_copy
from .._keys import Slot, StoreKey
from .._memo import edit_stamp
from .._prefetch.sharing import PicklingGuard
from .features.feature import Feature, is_dense_array, is_gatherable
from .graph.attribute import Attribute, Values
from .graph.inputs import Inputs, NodeInputs
from .graph.sample import Sample
from .graph.view import Contents, GraphView, add_store

ChooseFeature = Callable[[Attribute], Feature]


class Column(NamedTuple):
    """An attribute with a row per node or per edge, and the feature that reads those rows."""

    attribute: Attribute
    feature: Feature


class Layout(ABC):
    """The batches of one loader, for as long as its graph stays as it is. All threads share it.

    A batch starts as a copy of `blank`. Its *fields*, such as `n_id`, come from the sample itself,
    and a subclass says which they are. Its *columns* are read by id. Whatever belongs to the graph
    as a whole is in every batch.

    Args:
        loader: The loader, whose `data` the user may replace at any time.
        graph: A view of that data.
        blank: A graph of the batches' class, which gives their stores and their attributes' order.
        graph_contents: The attributes that the batches get.
        choose_feature: Gives the feature for each attribute that has rows.
        sampler_tensors: What sampling reads. `guard` keeps pickling from moving these tensors, and
            the features, into shared memory while a thread reads them.
    """

    # The node attributes of which a batch has only the rows of its seeds.
    seed_slots: frozenset[Slot] = frozenset()

    def __init__(
        self,
        loader: Any,
        graph: GraphView,
        blank: BaseData,
        graph_contents: Contents,
        choose_feature: ChooseFeature,
        sampler_tensors: Sequence[Tensor],
    ) -> None:
        self.loader, self.graph, self._blank = loader, graph, blank
        self._completers = graph_contents.completers
        self.adjacencies = list(graph.adjacencies.values())

        self.columns: list[Column] = []
        self.constants: Values = {}  # host tensors of the whole graph, which are sent ahead
        self.late_constants: Values = {}  # its other values, which are moved at hand-over
        tensors = list(sampler_tensors)
        for attribute in graph_contents.attributes:
            value = attribute.value
            if attribute.level != "graph":
                self.columns.append(Column(attribute, choose_feature(attribute)))
            elif type(value) is Tensor and is_gatherable(value):
                self.constants[attribute.slot] = value
            else:
                self.late_constants[attribute.slot] = value
            if isinstance(value, Tensor) and is_dense_array(value):
                tensors.append(value.detach())
        self.guard = PicklingGuard(tensors)
        self._watched: list[tuple[Slot, Any, int | None]] = [
            (
                slot,
                value,
                value.data_ptr() if isinstance(value, Tensor) and is_gatherable(value) else None,
            )
            for slot, _, value, _, _ in graph_contents.attributes
        ]

        # A bare loader gives each `edge_index` on the device that the graph has its own on.
        self.edge_index_devices: dict[Slot, torch.device] = {
            (edge_type, "edge_index"): edge_index.device
            for edge_type, edge_index in graph.edge_indices.items()
            if not edge_index.is_cpu
        }

    def versions(self) -> dict[Slot, object]:
        """A value for each attribute, which changes when it is replaced or edited in place."""
        return {
            slot: (id(value), address, edit_stamp(value) if address else None)
            for slot, value, address in self._watched
        }

    def ids_of(self, attribute: Attribute, sample: Sample) -> Tensor | None:
        """The rows of `attribute` that a batch has. None if the sampler could not tell."""
        ids = sample.node_ids if attribute.level == "node" else sample.edge_ids
        if attribute.slot in self.seed_slots and sample.seed_ids is not None:
            ids = sample.seed_ids
        return ids.get(attribute.slot[0])

    @abstractmethod
    def fields(self, sample: Sample) -> Values:
        """The attributes that come from the sample itself. None removes one from the batch."""

    def batch(self, values: Values, sample: Sample) -> BaseData:
        """A graph of the user's own class that holds `values`. No setter of that class runs."""
        for complete in self._completers:  # one may join a `TensorFrame` from its parts, say
            complete(values, sample)
        batch, stores = shallow_copy(self._blank)
        for (key, name), value in values.items():
            if value is not None:
                stores[key][name] = value
            elif name in stores[key]:
                del stores[key][name]
        return batch


class NodeLinkLayout(Layout):
    """The batches of PyG's `NodeLoader` and `LinkLoader`, with their attributes in PyG's order."""

    def __init__(
        self,
        loader: Any,
        graph: GraphView,
        inputs: Inputs,
        choose_feature: ChooseFeature,
        sampler_tensors: Sequence[Tensor],
    ) -> None:
        blank = graph.blank_batch()
        super().__init__(loader, graph, blank, graph.contents, choose_feature, sampler_tensors)
        self._is_hetero, self._input_type = graph.is_hetero, inputs.input_type
        self._has_seed_nodes = isinstance(inputs, NodeInputs)
        self._metadata_slots = inputs.metadata_slots()
        self._stores = {key: contents(store) for key, store in keyed_stores(blank).items()}
        # The type of the links to predict need not be in the graph.
        self.add_stores(key for key, _ in self._metadata_slots)
        # PyG widens `e_id` to int64, except in its link loader on a homogeneous graph.
        self._widens_edge_ids = self._has_seed_nodes or self._is_hetero

    def add_stores(self, keys: Iterable[StoreKey]) -> None:
        """Gives the batches a store for each of `keys`, even if the graph has none."""
        for key in keys:
            if key not in self._stores:
                self._stores[key] = add_store(self._blank, key)

    def fields(self, sample: Sample) -> Values:
        """The ids, the counts per hop, the seeds' metadata and the masks of `pad=True`."""
        stores = self._stores
        fields: Values = {}
        for node_type, ids in sample.node_ids.items():
            if "num_nodes" in stores[node_type]:
                fields[node_type, "num_nodes"] = ids.shape[0]
            if "n_id" not in stores[node_type]:  # the graph's own is read like any feature
                fields[node_type, "n_id"] = ids
        for edge_type, edge_index in sample.edge_index.items():
            if "edge_index" in stores[edge_type]:
                fields[edge_type, "edge_index"] = edge_index
            if edge_type in sample.edge_ids and "e_id" not in stores[edge_type]:
                ids = sample.edge_ids[edge_type]
                is_widened = self._widens_edge_ids and ids.dtype != torch.int64
                fields[edge_type, "e_id"] = ids.long() if is_widened else ids

        for name, by_type in (
            ("batch", sample.groups),
            ("num_sampled_nodes", sample.nodes_per_hop),
            ("num_sampled_edges", sample.edges_per_hop),
        ):
            if not self._is_hetero:
                fields[None, name] = None
            for key in by_type:
                fields[key, name] = by_type[key]

        for slot, position in self._metadata_slots.items():
            fields[slot] = None if position is None else sample.metadata[position]
        if self._has_seed_nodes:
            fields[self._input_type, "batch_size"] = sample.metadata[0].shape[0]
        if sample.padding is not None:
            for node_type, gaps in sample.padding.nodes.items():
                fields[node_type, "pad_node_mask"] = gaps.mask
            for edge_type, gaps in sample.padding.edges.items():
                fields[edge_type, "pad_edge_mask"] = gaps.mask
        return fields

    def batch(self, values: Values, sample: Sample) -> BaseData:
        """The batch, with the directed edges that `keep_orig_edges` has asked for."""
        batch = Layout.batch(self, values, sample)
        if sample.directed and self._has_seed_nodes:  # PyG's link loader drops them
            for edge_type, edge_index in sample.directed.items():
                set_directed_edges(keyed_stores(batch)[edge_type], edge_index)
        return batch
