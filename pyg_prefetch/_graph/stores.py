"""A graph's stores, whether they are in a `Data` or behind a `FeatureStore` and a `GraphStore`."""

import copy
from typing import Any

import torch
from torch_geometric.data import Data, HeteroData, remote_backend_utils

from .._assembly.adjacency import entries
from .._compat.internals import contents
from .._keys import Slot, StoreKey, end_types
from .sample import Sample


def is_remote(data: object) -> bool:
    return not isinstance(data, Data | HeteroData)


def node_stores(data: Any) -> dict[StoreKey, Any]:
    if isinstance(data, HeteroData):
        return dict(data.node_items())
    return {} if is_remote(data) else {None: data.stores[0]}


def edge_stores(data: Any) -> dict[StoreKey, Any]:
    return dict(data.edge_items()) if isinstance(data, HeteroData) else node_stores(data)


def node_counts(data: Any) -> dict[StoreKey, int]:
    if not is_remote(data):
        return {kind: store.num_nodes or 0 for kind, store in node_stores(data).items()}
    edges = data[1].get_all_edge_attrs()
    if edges[0].edge_type is None:
        return {None: max(edges[0].size)}
    kinds = [attr.group_name for attr in data[0].get_all_tensor_attrs()]
    kinds += [end for attr in edges for end in end_types(attr.edge_type)]
    named = dict.fromkeys(kind for kind in kinds if isinstance(kind, str))
    return {kind: remote_backend_utils.num_nodes(*data, kind) for kind in named}


def edge_counts(data: Any) -> dict[StoreKey, int]:
    """PyG's own count may trust an attribute's length instead."""
    found = {}
    for kind, store in edge_stores(data).items():
        if "edge_index" in store:
            found[kind] = store["edge_index"].shape[1]
        elif isinstance(adj_t := store.get("adj_t"), torch.Tensor):
            found[kind] = len(entries(adj_t)[0])
        else:
            found[kind] = store.num_edges
    return found


def stored_edge_count(data: Any) -> int:
    """Of a homogeneous `GraphStore`, which has to fetch them all for it."""
    return max(map(len, data[1].get_edge_index(data[1].get_all_edge_attrs()[0])))


def stored(data: Any, name: str) -> tuple[dict[StoreKey, Any], dict[StoreKey, Any]]:
    """The whole of a `FeatureStore`'s attribute, by node type and by edge type."""
    found: tuple[dict[StoreKey, Any], dict[StoreKey, Any]] = {}, {}
    for (key, own), (attr, is_edge) in _stored_attributes(data).items():
        if own == name:
            found[is_edge][key] = data[0].get_tensor(_at(attr, None))
    return found


def _stored_attributes(data: Any) -> dict[Slot, tuple[Any, bool]]:
    """Each `TensorAttr`, and whether it has a row per edge."""
    features, graph = data
    edges, found = graph.get_all_edge_attrs(), {}
    for attr in features.get_all_tensor_attrs():
        key, is_edge = attr.group_name, isinstance(attr.group_name, tuple)
        if edges[0].edge_type is None:
            rows, nodes = features.get_tensor_size(attr)[0], max(edges[0].size)
            if rows != nodes or "edge" in attr.attr_name:
                is_edge = is_edge or rows == stored_edge_count(data)
            key = None
        found[key, attr.attr_name] = attr, is_edge
    return found


def _at(attr: Any, index: torch.Tensor | None) -> Any:
    attr = copy.copy(attr)
    attr.index = index
    return attr


class RemoteFeatures:
    """Reads a `FeatureStore` with one request per batch, as PyG does."""

    def __init__(self, data: Any, cls: Any) -> None:
        self._store, self._attributes = data[0], _stored_attributes(data)
        types = dict.fromkeys(attr.edge_type for attr in data[1].get_all_edge_attrs())
        # An empty batch, in the order of PyG's.
        self.blank = (cls or (Data if None in types else HeteroData))()
        slots: list[Slot] = [(key, "edge_index") for key in types]
        for (key, name), (_, is_edge) in self._attributes.items():
            slots += [(key, name)] if is_edge else [(key, "num_nodes"), (key, name)]
        slots += [(key, "") for key in node_counts(data)]
        for key, name in slots:
            store = self.blank.stores[0] if key is None else self.blank[key]
            contents(store).update({name: torch.empty(0, device="cpu")} if name else {})

    def fill(self, values: dict[Slot, object], sample: Sample) -> None:
        wanted = {}
        for slot, (attr, is_edge) in self._attributes.items():
            ids = (sample.edge_ids if is_edge else sample.node_ids).get(slot[0])
            if slot not in values and ids is not None:
                wanted[slot] = _at(attr, ids)
            values.setdefault(slot, None)
        values.update(zip(wanted, self._store.multi_get_tensor([*wanted.values()]), strict=True))
