"""What a batch of a node or link loader holds, and where. Worked out once per epoch."""

import copy
import operator
from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import HeteroData

from .._compat.internals import contents, keyed_stores, shallow_copy
from .._compat.sharing import Guard
from .._features.column import is_plain
from .._features.feature import Feature, Kind
from .._graph.attributes import split_attributes
from .._graph.loaders import GraphLoader
from .._graph.sample import Sample
from .._graph.stores import RemoteFeatures, is_remote
from .._keys import Slot, end_types

_is_learned = operator.attrgetter("requires_grad")


class Layout:
    """The loader's graph as it stands at one moment. It never changes, so all threads share it."""

    def __init__(self, graph: GraphLoader, kinds: Sequence[Kind]) -> None:
        self._loader, data = graph.loader, graph.loader.data
        attributes, self._joins = split_attributes(data)
        self.features: list[Feature] = [
            next(filter(None, (kind(attribute) for kind in kinds))) for attribute in attributes
        ]
        self._tensors = [
            a.value for a in attributes if isinstance(a.value, Tensor) and is_plain(a.value)
        ]
        self.guard = Guard([*graph.tensors(), *map(Tensor.detach, self._tensors)])
        self._fingerprint = self._fingerprint_now()

        if is_remote(data):
            remote = RemoteFeatures(data, self._loader.custom_cls)
            data, self._joins = remote.blank, [remote.fill]
        self._blank = copy.copy(data)
        self._is_hetero = isinstance(data, HeteroData)
        self._is_link = hasattr(self._loader.input_data, "row")
        self._seed_names, self._dropped = _seed_names(graph)
        for key, _ in self._seed_names:
            if key is not None:
                self._blank[key]  # the type of the edges to predict need not be in the graph
        self._stores = {key: contents(s) for key, s in keyed_stores(self._blank).items()}
        edged = {key: store for key, store in self._stores.items() if "edge_index" in store}
        self.homes = {(key, "edge_index"): s["edge_index"].device for key, s in edged.items()}

    def is_current(self) -> bool:
        """Whether the loader's graph still holds the same objects, on the same memory."""
        return self._fingerprint_now() == self._fingerprint

    def _fingerprint_now(self) -> list[object]:
        data, tensors = self._loader.data, self._tensors
        if is_remote(data):
            return [(attr.group_name, attr.attr_name) for attr in data[0].get_all_tensor_attrs()]
        values = chain.from_iterable(map(dict.values, map(contents, keyed_stores(data).values())))
        return [*map(id, values), *map(Tensor.data_ptr, tensors), *map(_is_learned, tensors)]

    def fields(self, sample: Sample) -> dict[Slot, object]:
        """All that comes from the sample itself, in PyG's order. None removes an attribute."""
        stores, found = self._stores, dict[Slot, object]()
        for key, ids in sample.node_ids.items():
            if "num_nodes" in stores[key]:
                found[key, "num_nodes"] = ids.shape[0]
            if "n_id" not in stores[key]:
                found[key, "n_id"] = ids
        for key, index in sample.edge_index.items():
            if "edge_index" in stores[key]:
                found[key, "edge_index"] = index
            if key in sample.edge_ids and "e_id" not in stores[key]:
                ids = sample.edge_ids[key]  # PyG's link loader alone leaves narrow ones narrow
                is_kept = ids.dtype == torch.int64 or (self._is_link and not self._is_hetero)
                found[key, "e_id"] = ids if is_kept else ids.long()
        for name, part in (
            ("batch", sample.groups),
            ("num_sampled_nodes", sample.nodes_per_hop),
            ("num_sampled_edges", sample.edges_per_hop),
        ):
            if not self._is_hetero:
                found[None, name] = None
            for key in part:
                found[key, name] = part[key]
        for slot, index in self._seed_names.items():  # type: ignore[assignment]
            found[slot] = sample.metadata[index]
        if not self._is_link:
            found[slot[0], "batch_size"] = sample.metadata[0].shape[0]
        if sample.padding is not None:
            found |= {(key, "pad_node_mask"): g.mask for key, g in sample.padding.nodes.items()}
            found |= {(key, "pad_edge_mask"): g.mask for key, g in sample.padding.edges.items()}
        return found | self._dropped

    def batch(self, values: dict[Slot, object], sample: Sample) -> object:
        """A graph of the user's own class. Nothing goes through its setters."""
        for join in self._joins:
            join(values, sample)
        batch, mappings = shallow_copy(self._blank)
        for (key, name), value in values.items():
            if value is not None:
                mappings[key][name] = value
            elif name in mappings[key]:
                del mappings[key][name]
        for key in () if self._is_link else sample.directed:
            keyed_stores(batch)[key].__setattr__("_orig_edge_index", sample.directed[key])
        return batch


def _seed_names(graph: GraphLoader) -> tuple[dict[Slot, int], dict[Slot, Any]]:
    """Where each part of a sampler's metadata goes, and what it displaces."""
    inputs = graph.loader.input_data
    kind, names = (
        inputs.input_type,
        ("input_id", "edge_label_index", "edge_label", "edge_label_time"),
    )
    if hasattr(inputs, "node"):
        return {(kind, "input_id"): 0, (kind, "seed_time"): 1}, {}
    if graph.negatives is None or graph.negatives.is_binary():
        return {(kind, name): i for i, name in enumerate(names)}, {}
    src, dst = end_types(kind)
    slots = (kind, "input_id"), (src, "src_index"), (dst, "dst_pos_index"), (dst, "dst_neg_index")
    placed = {slot: i for i, slot in enumerate(slots)} | {
        (src, "seed_time"): 4,
        (dst, "seed_time"): 4,
    }
    return placed, {(kind, "edge_label_index"): None, (kind, "edge_label_time"): None}
