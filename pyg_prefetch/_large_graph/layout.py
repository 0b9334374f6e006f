"""The one way from a sample to a batch: `gather` reads its features, and `build` ends it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data.data import BaseData

from .._internals import contents, keyed_stores, set_directed_edges, shallow_copy, version
from .._keys import Slot
from .._prefetch.cloning import clone_batch
from .._prefetch.memory import Allocate
from .._prefetch.sharing import PicklingGuard
from .features.choice import light_feature
from .features.feature import Feature, LateFeature, Rows, is_dense_array, is_gatherable
from .graph.attribute import Attribute, Values
from .graph.sample import Sample
from .padding import zero_gaps
from .sampler import Sampler

Move = Callable[[Slot, Any], object]  # takes one of a batch's values to the device


@dataclass(slots=True)
class Gathered:
    """A sample, and all of its batch that could be read ahead."""

    layout: "Layout"
    sample: Sample
    versions: dict[Slot, object]  # of the graph's attributes, from before they were read
    values: Values  # those that are complete
    rows: dict[Slot, Rows] = field(default_factory=dict)
    unsent: list[Slot] = field(default_factory=list)  # `values` that need a gradient


class Layout:
    """What a loader's batches hold, for as long as its graph stays as it is. Threads share it.

    Args:
        sampler: Says what the graph is, and which attributes come from the sample.
        choose_feature: Gives the feature that reads an attribute's rows.
        clones: Whether a batch gets its own copy of what belongs to the graph as a whole.
    """

    def __init__(
        self,
        sampler: Sampler,
        choose_feature: Callable[[Attribute], Feature] = light_feature,
        clones: bool = False,
    ) -> None:
        if not sampler.graph.shows(sampler.loader.data):
            sampler.graph = sampler.read_graph()
        self.sampler, self.graph = sampler, sampler.graph
        self._choose_feature, self._clones = choose_feature, clones
        self._blank = sampler.blank()
        self._stores = {key: contents(store) for key, store in keyed_stores(self._blank).items()}
        self._counted_types = [key for key, store in self._stores.items() if "num_nodes" in store]
        self._completers = self.graph.contents.completers

        self._columns: list[tuple[Attribute, Feature]] = []  # with a row per node or per edge
        self._constants: Values = {}  # of the graph as a whole
        self._sent_constants: Values = {}
        self._watched: list[tuple[Slot, Any, int]] = []
        tensors = sampler.tensors()
        for attribute in sampler.attributes():
            slot, value = attribute.slot, attribute.value
            is_on_host = isinstance(value, Tensor) and is_gatherable(value)
            self._watched.append((slot, value, value.data_ptr() if is_on_host else 0))  # type: ignore[attr-defined]
            if attribute.level != "graph":
                self._columns.append((attribute, choose_feature(attribute)))
            else:
                self._constants[slot] = value
                if is_on_host and type(value) is Tensor and not clones:
                    self._sent_constants[slot] = value
            if isinstance(value, Tensor) and is_dense_array(value):
                tensors.append(value.detach())
        self.guard = PicklingGuard(tensors)  # its lock is held while the graph's memory is read
        self._edge_devices: dict[Slot, torch.device] = {
            (edge_type, "edge_index"): edge_index.device
            for edge_type, edge_index in self.graph.edge_indices.items()
            if not edge_index.is_cpu
        }

    def current(self) -> "Layout":
        """This layout, or a new one if the user has added, removed or replaced an attribute."""
        if self.graph.shows(self.sampler.loader.data):
            return self
        return Layout(self.sampler, self._choose_feature, self._clones)

    def versions(self) -> dict[Slot, object]:
        """A value for each attribute, which changes when it is replaced or edited in place."""
        return {
            slot: (id(value), address, version(value) if address else None)
            for slot, value, address in self._watched
        }

    def gather(self, sample: Sample, allocate: Allocate) -> Gathered:
        """Has every feature read its rows. Any thread may call it."""
        versions = self.versions()
        for adjacency in self.graph.adjacencies.values():
            sample = adjacency.sort(sample)
        values = self._sent_constants | self.sampler.fields(sample, self._stores)
        gathered = Gathered(self, sample, versions, values)
        with self.guard.lock():
            for attribute, feature in self._columns:
                if attribute.slot in values:  # the sample has one of that name, which wins
                    continue
                if (ids := self._ids_of(attribute, sample)) is not None:
                    gathered.rows[attribute.slot] = feature.read(ids, allocate)
        return gathered

    def build(self, gathered: Gathered, move: Move | None = None) -> BaseData:
        """The batch, as the graph is now. It runs on the user's thread and stream.

        Whatever was not read ahead, or was edited since, is read now and passed through `move`.
        """
        sample, values, rows = gathered.sample, gathered.values, gathered.rows
        move = move or self._leave
        for slot in gathered.unsent:
            values[slot] = move(slot, values[slot])
        features = self._columns
        if gathered.layout is not self or gathered.versions != self.versions():
            features = self._drop_edited(gathered, move)

        for attribute, feature in features:
            slot = attribute.slot
            if slot not in rows:  # as when the sampler could not say which edges it has taken
                values.setdefault(slot, None)
                continue
            value: Any = feature.finish(rows[slot])
            if feature.is_late:
                value = move(slot, value)
            if (padding := sample.padding) is not None:
                gaps = padding.nodes if attribute.level == "node" else padding.edges
                value = zero_gaps(value, attribute.dim, gaps[slot[0]])
            values[slot] = value
        for node_type in self._counted_types:
            if node_type in sample.node_ids:
                values[node_type, "num_nodes"] = sample.node_ids[node_type].shape[0]
        for slot, value in self._constants.items():
            if slot not in values:
                values[slot] = move(slot, clone_batch(value) if self._clones else value)
        for edge_type, adjacency in gathered.layout.graph.adjacencies.items():
            values[edge_type, "adj_t"] = move((edge_type, "adj_t"), adjacency.of_batch(sample))
        if move == self._leave:  # PyG gives `edge_index` on the device that the graph's is on
            for slot, device in self._edge_devices.items():
                if values.get(slot) is not None:
                    values[slot] = values[slot].to(device)
        return self._graph_of(values, sample)

    def host_batch(self, sample: Sample, allocate: Allocate) -> BaseData:
        """Both steps at once, for a batch that is not sent."""
        return self.build(self.gather(sample, allocate))

    @staticmethod
    def _leave(slot: Slot, value: object) -> object:
        return value

    def _ids_of(self, attribute: Attribute, sample: Sample) -> Tensor | None:
        key, name = attribute.slot
        if attribute.level == "edge":
            return sample.edge_ids.get(key)
        if sample.seed_ids is not None and name in self.sampler.seed_attributes:
            return sample.seed_ids.get(key)
        return sample.node_ids.get(key)

    def _drop_edited(self, gathered: Gathered, move: Move) -> list[tuple[Attribute, Feature]]:
        """Drops what the user has changed since `gather`. Gives the features to finish with."""
        before, now, sample = gathered.versions, self.versions(), gathered.sample
        edited = {slot for slot in now | before if now.get(slot) != before.get(slot)}
        for slot in edited:
            gathered.values.pop(slot, None)
            gathered.rows.pop(slot, None)
        for slot, value in self.sampler.fields(sample, self._stores).items():
            if slot in edited:
                gathered.values[slot] = move(slot, value)

        features = [each for each in gathered.layout._columns if each[0].slot not in edited]
        for attribute, _ in self._columns:
            if attribute.slot in edited and attribute.slot not in gathered.values:
                features.append((attribute, LateFeature(attribute)))
                if (ids := self._ids_of(attribute, sample)) is not None:
                    gathered.rows[attribute.slot] = Rows([], ids=ids)
        return features

    def _graph_of(self, values: Values, sample: Sample) -> BaseData:
        """A graph of the user's own class that holds `values`. No setter of that class runs."""
        for complete in self._completers:  # one may join a `TensorFrame` from its parts, say
            complete(values, sample)
        batch, stores = shallow_copy(self._blank)
        for (key, name), value in values.items():
            if value is not None:
                stores[key][name] = value
            elif name in stores[key]:
                del stores[key][name]
        for edge_type, edge_index in sample.directed.items():  # as `keep_orig_edges` asks
            set_directed_edges(keyed_stores(batch)[edge_type], edge_index)
        return batch
