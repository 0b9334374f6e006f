"""Finds a batch's values in the storage of an `InMemoryDataset`, without an object per graph.

Such a data set stores each attribute as one long tensor or list, and its `slices` say where each
graph begins. The loader may have a subset, so the graph that it asks for by `index` is the
storage's graph `ids[index]`.
"""

import operator
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset
from torch_geometric.data import InMemoryDataset
from torch_geometric.data.separate import separate

from .. import _internals as internals
from .._dataloaders import first_overridden
from .._keys import Slot, StoreKey
from .._memo import fingerprint
from .._prefetch.memory import raw_dtype
from .._source import Unsupported
from .items import AnyGraph, attributes_of
from .join import LONG_VALUE, AttributeRule, AttributeValues, Selection
from .schema import (
    Schema,
    check_graph_class,
    check_values,
    default_increments,
    default_node_counts,
    join_methods_of,
    own_cat_dims,
)

_ITEM_METHODS = ("get", "len", "indices", "__getitem__", "__len__")


def innermost_dataset(dataset: Any) -> Any:
    while type(dataset) is Subset:
        dataset = dataset.dataset
    return dataset


def gives_plain_slices(dataset: object) -> bool:
    """Whether a data set is an `InMemoryDataset` that runs no code of the user's for an item."""
    return (
        isinstance(dataset, InMemoryDataset)
        and dataset.transform is None
        and not first_overridden(dataset, InMemoryDataset, _ITEM_METHODS)
        and not hasattr(type(dataset), "__getitems__")
    )


def storage_stamp(dataset: InMemoryDataset) -> object:
    """Returns a value that changes when the data set's `StoredGraphs` must be made again."""
    storage, attributes = internals.joined_graphs(dataset), _stored_attributes(dataset)
    parts = fingerprint(storage, *join_methods_of(type(storage)), *chain(*attributes.values()))
    return list(attributes), parts


def stored_ids(dataset: Any) -> np.ndarray:
    """The time that this takes follows the size of the subset, not that of the whole."""
    ids = np.arange(len(dataset))
    while type(dataset) is Subset:
        ids = _take(dataset.indices, ids)
        dataset = dataset.dataset
    ids = _take(dataset.indices(), ids)
    return _take(range(dataset.len()), ids)  # which also resolves negative ids


def _take(sequence: Sequence[int], indices: np.ndarray) -> np.ndarray:
    """Returns `sequence[indices]`, without converting all of the sequence."""
    if isinstance(sequence, range):
        if indices.min() < -len(sequence) or indices.max() >= len(sequence):
            raise Unsupported("the subset has an index that is out of range")
        return np.asarray(sequence.start + sequence.step * (indices % len(sequence)))
    if isinstance(sequence, (Tensor, np.ndarray)):
        taken = sequence[indices].tolist()
    else:
        taken = map(sequence.__getitem__, indices.tolist())
    return np.fromiter(map(operator.index, taken), np.int64, len(indices))


def _stored_attributes(dataset: InMemoryDataset) -> dict[Slot, tuple[Any, Any]]:
    """Returns the values and the slices of each attribute that the data set gives to its graphs."""
    if dataset.slices is None:
        raise Unsupported("the data set has only one graph")
    storage, attributes = internals.joined_graphs(dataset), {}
    for (key, name), values in attributes_of(storage).items():
        slices = dataset.slices if key is None else dataset.slices.get(key, {})
        if name == "num_nodes":
            store = internals.keyed_stores(storage)[key]
            attributes[key, name] = internals.node_counts_in(store), None
        elif name in slices:
            attributes[key, name] = values, slices[name]
    return attributes


class StoredGraphs:
    """The graphs `ids` of an `InMemoryDataset`, from which it selects batches."""

    def __init__(
        self,
        dataset: InMemoryDataset,
        ids: np.ndarray,
        follow_batch: list[str],
        exclude_keys: list[str],
    ) -> None:
        self._ids, self._stored = ids, _stored_attributes(dataset)
        self._storage, self._slices = internals.joined_graphs(dataset), dataset.slices
        check_graph_class(type(self._storage))
        self._first_graph = self.graph_at(0)
        self._schema = Schema(self._first_graph, follow_batch, exclude_keys)

        # Each graph's start and size, and the tensors that share them, as `edge_attr` and
        # `edge_index` do. The entries that a batch takes are worked out once for such a group.
        self._groups: list[tuple[np.ndarray, np.ndarray, list[tuple[AttributeRule, Tensor]]]] = []
        self._lists: list[tuple[AttributeRule, Sequence[Any]]] = []
        for rule in self._schema.rules:
            values, slices = self._stored[rule.slot]
            if isinstance(values, Tensor):
                self._add_tensor(rule, values, torch.as_tensor(slices))
            elif rule.dtype is None:
                self._lists.append((rule, values))
            else:
                raise Unsupported(f"the stored {rule.slot[1]!r} is a list of tensors")

        # What the graphs have said of themselves, if PyG's default rules do not hold for them.
        self._was_asked = np.zeros(len(ids), bool)
        self._node_counts: dict[StoreKey, np.ndarray] = {}
        self._increments: dict[Slot, np.ndarray] = {}

        # The stores' dicts of the cached graphs when they were last checked, and all they held.
        self._cached_contents: list[dict[str, Any]] = []
        self._cached_objects: list[object] = []

    def graph_at(self, index: int) -> AnyGraph:
        """Returns the graph that the data set would give, without filling the data set's cache."""
        graph_id = int(self._ids[index])
        return separate(type(self._storage), self._storage, graph_id, self._slices, decrement=False)

    def _stored_dim(self, slot: Slot, tensor: Tensor) -> Any:
        """Returns the dimension in which PyG slices a stored tensor, or None if it was stacked."""
        key, name = slot
        return self._storage.__cat_dim__(name, tensor, internals.keyed_stores(self._storage)[key])

    def _add_tensor(self, rule: AttributeRule, tensor: Tensor, slices: Tensor) -> None:
        bounds = np.from_dlpack(slices.cpu())
        starts = bounds[self._ids].astype(np.int64, copy=False)
        sizes = bounds[self._ids + 1] - starts

        dim = self._stored_dim(rule.slot, tensor)
        if dim is None:
            is_joined_alike = rule.method == "stack" and bool((sizes == 1).all())
        else:
            is_joined_alike = rule.method == "concatenate" and (dim - rule.dim) % tensor.ndim == 0
        is_in_range = min(starts.min(), sizes.min()) >= 0
        is_in_range = is_in_range and (starts + sizes).max() <= tensor.shape[dim or 0]
        may_be_channels_last = tensor.ndim > 3 and not tensor.is_contiguous()  # `cat` keeps that
        is_lazy_view = tensor.is_conj() or tensor.is_neg()
        if not (is_joined_alike and is_in_range) or may_be_channels_last or is_lazy_view:
            raise Unsupported(f"the stored {rule.slot[1]!r} is not laid out as its graphs' are")

        as_integers = tensor.detach().view(raw_dtype(tensor.dtype))  # NumPy lacks some dtypes
        for group_starts, group_sizes, members in self._groups:
            if np.array_equal(group_sizes, sizes) and np.array_equal(group_starts, starts):
                members.append((rule, as_integers))
                return
        self._groups.append((starts, sizes, [(rule, as_integers)]))

    def select(self, indices: np.ndarray) -> Selection:
        """Finds the values of the graphs at `indices`. It may raise `Unsupported`."""
        schema, attributes = self._schema, self._find_values(indices)
        if schema.node_count_sources is None or schema.node_indices is None:
            self._ask_once(indices)
            node_counts = {key: table[indices] for key, table in self._node_counts.items()}
            increments = {slot: table[indices] for slot, table in self._increments.items()}
        else:
            node_counts = default_node_counts(schema.node_count_sources, attributes)
            increments = default_increments(schema.node_indices, node_counts)
        batch = schema.empty_batch(self._first_graph)
        return Selection(schema.rules, len(indices), attributes, node_counts, increments, batch)

    def _find_values(self, indices: np.ndarray) -> dict[Slot, AttributeValues]:
        attributes = {}
        for all_starts, all_sizes, members in self._groups:
            starts, sizes = all_starts[indices], all_sizes[indices]
            ends_in_batch = sizes.cumsum()
            total = ends_in_batch[-1]
            if total >= LONG_VALUE * len(indices):
                for rule, tensor in members:
                    views = _views(rule, tensor, starts, sizes)
                    attributes[rule.slot] = AttributeValues(sizes, views)
                continue
            # For each entry of the batch: how far its graph moves, plus its place in the batch.
            entries = (starts - ends_in_batch + sizes).repeat(sizes)
            entries += np.arange(total)
            for rule, tensor in members:
                attributes[rule.slot] = AttributeValues(sizes, tensor, entries)
        if self._lists:
            ids, one_each = self._ids[indices].tolist(), np.ones(len(indices), np.int64)
            for rule, stored in self._lists:
                values = [stored[i] for i in ids]
                check_values(rule, values)
                attributes[rule.slot] = AttributeValues(one_each, values)
        return attributes

    def _ask_once(self, indices: np.ndarray) -> None:
        """Records the node counts and increments of new graphs, which takes an object for each."""
        new = np.unique(indices[~self._was_asked[indices]])
        if len(new) == 0:
            return
        graphs = list(map(self.graph_at, new.tolist()))
        if len(set(map(own_cat_dims, [self._first_graph, *graphs]))) > 1:
            raise Unsupported("__cat_dim__ differs from graph to graph")
        schema, contents = self._schema, internals.contents_of_all(graphs)
        self._record(self._node_counts, new, schema.ask_node_counts(graphs))
        self._record(self._increments, new, schema.ask_increments(graphs, contents))
        self._was_asked[new] = True

    def _record(self, tables: dict[Any, Any], indices: np.ndarray, rows: dict[Any, Any]) -> None:
        for key in rows:
            shape = (len(self._ids), *rows[key].shape[1:])
            if key not in tables:
                tables[key] = np.zeros(shape, np.int64)
            if tables[key].shape != shape:
                raise Unsupported("the shape of __inc__ differs from graph to graph")
            tables[key][indices] = rows[key]

    def check_cache(self, cache: list[AnyGraph | None]) -> None:
        """Raises `Unsupported` if a graph in the data set's cache differs from the stored one.

        PyG serves a graph from that cache once it has been read. If the user then replaces a stored
        tensor, or edits a cached graph, the bare loader yields the cached values, and so must we.
        """
        if not cache:
            return
        entries = list(map(cache.__getitem__, self._ids.tolist()))
        objects, checked = [*entries, *_values_in(self._cached_contents)], self._cached_objects
        if len(objects) == len(checked) and all(map(operator.is_, objects, checked)):
            return
        ids = [i for i in self._ids.tolist() if cache[i] is not None]
        contents = self._schema.contents_of([cache[i] for i in ids]) if ids else {}
        for key, name in (rule.slot for rule in self._schema.rules):
            if ids and not self._are_stored((key, name), ids, [c[name] for c in contents[key]]):
                raise Unsupported("the data set's cached graphs differ from its stored tensors")
        self._cached_contents = list(chain(*contents.values()))
        self._cached_objects = [*entries, *_values_in(self._cached_contents)]

    def _are_stored(self, slot: Slot, ids: list[int], values: list[Any]) -> bool:
        """Whether each value is the very object, or the very memory, that is stored for its id."""
        stored, slices = self._stored[slot]
        if not isinstance(stored, Tensor):
            pairs = zip(values, (stored[i] for i in ids), strict=True)
            return all(a is b or (type(a) in (int, str) and a == b) for a, b in pairs)
        dim, slices = self._stored_dim(slot, stored), torch.as_tensor(slices)
        starts, ends = slices[ids].tolist(), slices[1:][ids].tolist()
        for value, start, end in zip(values, starts, ends, strict=True):
            view = stored[start] if dim is None else stored.narrow(dim, start, end - start)
            if type(value) is not Tensor or value.requires_grad or not value.is_set_to(view):
                return False
        return True


def _views(rule: AttributeRule, tensor: Tensor, starts: np.ndarray, sizes: np.ndarray) -> list[Any]:
    assert rule.dtype is not None
    tensor = tensor.view(rule.dtype)
    spans = zip(starts.tolist(), sizes.tolist(), strict=True)
    return [tensor.narrow(rule.dim, start, size) for start, size in spans]


def _values_in(contents: list[dict[str, Any]]) -> "chain[Any]":
    return chain.from_iterable(map(dict.values, contents))
