"""Selects a batch straight from the storage of an `InMemoryDataset`, without an object per graph.

Such a data set stores each attribute as one long tensor or list, and its `slices` say where each
graph begins. A graph's `position` is its index in the loader's data set, which may be a subset.
Its `id` is its index in the storage.

To *select* is to find each attribute's *pieces*, the part that belongs to each graph of the batch,
and each graph's node counts and increments (its `__inc__`). `join.py` then does the copying.
"""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset
from torch_geometric.data import InMemoryDataset
from torch_geometric.data.separate import separate

from .. import _internals as internals
from .._keys import Slot, StoreKey
from .._memo import Identity, edit_stamp, memory_stamp
from .._prefetch.memory import raw_dtype
from .increments import ask_increments, ask_node_counts, derive_increments, derive_node_counts
from .schema import (
    AnyGraph,
    AttributeRule,
    CannotJoinError,
    class_rules_of,
    has_own_version,
    is_ordinary_tensor,
    non_tensor_method,
    schema_of,
)
from .selection import LONG_PIECE, ListedPieces, Pieces, Selection, StoredPieces


def innermost_dataset(dataset: Any) -> Any:
    """Returns the data set under any number of torch's `Subset`s."""
    while type(dataset) is Subset:
        dataset = dataset.dataset
    return dataset


def storage_ids(dataset: Any) -> np.ndarray:
    """Returns the id of each graph in an `InMemoryDataset` or a `Subset` of one.

    The time that it takes follows the size of the subset, not that of the whole.
    """
    ids = np.arange(len(dataset))
    while type(dataset) is Subset:
        ids = _take(dataset.indices, ids)
        dataset = dataset.dataset
    ids = _take(dataset.indices(), ids)
    return _take(range(dataset.len()), ids)  # which also resolves negative ids


def _take(indices: Sequence[int], positions: np.ndarray) -> np.ndarray:
    """Returns `indices[positions]` for any sequence of integers, without converting all of it."""
    if isinstance(indices, range):
        if positions.min() < -len(indices) or positions.max() >= len(indices):
            raise CannotJoinError("the subset has an index that is out of range")
        from_the_start = np.where(positions < 0, positions + len(indices), positions)
        return np.asarray(indices.start + indices.step * from_the_start)
    if isinstance(indices, (Tensor, np.ndarray)):
        taken = indices[positions].tolist()
    else:
        taken = map(indices.__getitem__, positions.tolist())
    return np.fromiter(map(operator.index, taken), np.int64, len(positions))


def storage_stamp(dataset: InMemoryDataset) -> object:
    """Returns a stamp that changes with the stored attributes, their slices, and their class.

    A `StoredGraphs` is kept from epoch to epoch for as long as this stays equal.
    """
    attributes = _stored_attributes(dataset)
    parts = [part for attribute in attributes.values() for part in attribute]
    tensors = [part for part in parts if is_ordinary_tensor(part)]
    storage = internals.joined_graphs(dataset)
    objects = Identity(storage, *class_rules_of(type(storage)), *parts)
    return list(attributes), objects, memory_stamp(tensors, []), list(map(edit_stamp, tensors))


class StoredAttribute(NamedTuple):
    """One attribute of all the graphs in an `InMemoryDataset`."""

    values: Any  # a tensor, or a list with one value per graph
    slices: Any


def _stored_attributes(dataset: InMemoryDataset) -> dict[Slot, StoredAttribute]:
    """Returns the storage of each attribute that the data set gives to its graphs."""
    attributes = {}
    for key, store in internals.keyed_stores(internals.joined_graphs(dataset)).items():
        slices = dataset.slices if key is None else dataset.slices.get(key, {})
        for name, values in internals.contents(store).items():
            if name == "num_nodes":
                attributes[key, name] = StoredAttribute(internals.node_counts_in(store), None)
            elif name in slices:
                attributes[key, name] = StoredAttribute(values, slices[name])
    return attributes


class _SlicedAlike(NamedTuple):
    """A group of stored tensors that have equal slices, such as `edge_index` and `edge_attr`.

    The entries that a batch takes from them are worked out once for the whole group.
    """

    starts: np.ndarray  # of each graph, by position
    sizes: np.ndarray
    tensors: list[tuple[AttributeRule, Tensor]]  # viewed as integers, as NumPy lacks some dtypes


class StoredGraphs:
    """The graphs `ids` of an `InMemoryDataset`, from which it selects batches.

    The constructor raises `CannotJoinError` if they are stored in a way that it cannot read.
    """

    def __init__(
        self,
        dataset: InMemoryDataset,
        ids: np.ndarray,
        follow_batch: set[str],
        exclude_keys: set[str],
    ) -> None:
        self.ids = ids
        self.storage, self._slices = internals.joined_graphs(dataset), dataset.slices
        self.attributes = _stored_attributes(dataset)
        self._follow_batch, self._exclude_keys = follow_batch, exclude_keys
        self.first_graph = self.graph_at(0)
        self.schema = schema_of(self.first_graph, follow_batch, exclude_keys)

        self._groups: list[_SlicedAlike] = []
        self._lists: list[tuple[AttributeRule, Sequence[Any]]] = []
        for rule in self.schema.rules:
            values, slices = self.attributes[rule.slot]
            if not isinstance(values, Tensor):
                self._lists.append((rule, values))
            else:
                self._add_tensor(rule, values, torch.as_tensor(slices))

        # The graphs' own node counts and increments by position, if PyG's defaults do not hold.
        self._was_asked = np.zeros(len(ids), bool)
        self._node_counts: dict[StoreKey, np.ndarray] = {}
        self._increments: dict[Slot, np.ndarray] = {}

    def graph_at(self, position: int) -> AnyGraph:
        """Returns the graph that the data set would give, without filling the data set's cache."""
        graph_id = int(self.ids[position])
        return separate(type(self.storage), self.storage, graph_id, self._slices, decrement=False)

    def stored_dim(self, slot: Slot) -> int | None:
        """Returns the dimension in which PyG slices a stored tensor, or None if it was stacked."""
        key, name = slot
        store = internals.keyed_stores(self.storage)[key]
        dim: int | None = self.storage.__cat_dim__(name, self.attributes[slot].values, store)
        return dim

    def _add_tensor(self, rule: AttributeRule, tensor: Tensor, slices: Tensor) -> None:
        """Notes where each graph lies in a stored tensor, having checked that we can copy it."""
        bounds = np.from_dlpack(slices.cpu())
        starts = bounds[self.ids].astype(np.int64, copy=False)
        sizes = bounds[self.ids + 1] - starts

        stored_dim = self.stored_dim(rule.slot)
        if stored_dim is None:
            is_joined_alike = rule.method == "stack" and bool((sizes == 1).all())
        else:
            is_same_dim = (stored_dim - rule.dim) % tensor.ndim == 0
            is_joined_alike = rule.method == "concatenate" and is_same_dim
        is_in_range = min(starts.min(), sizes.min()) >= 0
        is_in_range = is_in_range and (starts + sizes).max() <= tensor.shape[stored_dim or 0]
        may_be_channels_last = tensor.ndim > 3 and not tensor.is_contiguous()  # `cat` keeps that
        is_lazy_view = tensor.is_conj() or tensor.is_neg()
        if not (is_joined_alike and is_in_range) or may_be_channels_last or is_lazy_view:
            _, name = rule.slot
            raise CannotJoinError(f"the stored {name!r} is not laid out as its graphs' are")

        as_integers = tensor.detach().view(raw_dtype(tensor.dtype))
        for group in self._groups:
            if np.array_equal(group.sizes, sizes) and np.array_equal(group.starts, starts):
                group.tensors.append((rule, as_integers))
                return
        self._groups.append(_SlicedAlike(starts, sizes, [(rule, as_integers)]))

    def select(self, positions: np.ndarray) -> Selection:
        """Returns the selection of the graphs at `positions`. It may raise `CannotJoinError`."""
        count, schema = len(positions), self.schema
        pieces: dict[Slot, Pieces] = {}
        for group in self._groups:
            starts, sizes = group.starts[positions], group.sizes[positions]
            ends_in_batch = sizes.cumsum()
            total = ends_in_batch[-1]
            if total >= LONG_PIECE * count:
                for rule, tensor in group.tensors:
                    pieces[rule.slot] = _as_views(rule, tensor, starts, sizes)
                continue
            # For each entry of the batch: how far its graph moves, plus its place in the batch.
            entries = (starts - ends_in_batch + sizes).repeat(sizes)
            entries += np.arange(total)
            for rule, tensor in group.tensors:
                pieces[rule.slot] = StoredPieces(sizes, entries, tensor)
        if self._lists:
            ids, one_each = self.ids[positions].tolist(), np.ones(count, np.int64)
            for rule, stored in self._lists:
                values = [stored[i] for i in ids]
                # A list may hold anything, and PyG goes by the first value in the batch.
                _, name = rule.slot
                if non_tensor_method(name, values[0]) != rule.method:
                    raise CannotJoinError(f"the graphs' {name!r} differ in type")
                pieces[rule.slot] = ListedPieces(one_each, values)

        if schema.node_count_sources is None or schema.node_indices is None:
            self._ask_once(positions)
            node_counts = {key: table[positions] for key, table in self._node_counts.items()}
            increments = {slot: table[positions] for slot, table in self._increments.items()}
        else:
            node_counts = derive_node_counts(schema.node_count_sources, pieces)
            increments = derive_increments(schema.node_indices, node_counts)
        return Selection(schema, count, pieces, node_counts, increments)

    def _ask_once(self, positions: np.ndarray) -> None:
        """Records the node counts and increments of those graphs that have none on record yet.

        Where PyG's default rules do not hold, only a graph object can tell them. Making one is
        slow, so each graph is asked once, and not in every epoch.
        """
        new = np.unique(positions[~self._was_asked[positions]])
        if len(new) == 0:
            return
        graphs = [self.graph_at(position) for position in new.tolist()]
        if has_own_version(self.schema.graph_class, "__cat_dim__"):
            for graph in graphs:
                if schema_of(graph, self._follow_batch, self._exclude_keys) != self.schema:
                    raise CannotJoinError("__cat_dim__ differs from graph to graph")
        self._record(self._node_counts, new, ask_node_counts(self.schema, graphs))
        self._record(self._increments, new, ask_increments(self.schema, graphs))
        self._was_asked[new] = True

    def _record(
        self, tables: dict[Any, np.ndarray], positions: np.ndarray, answers: dict[Any, np.ndarray]
    ) -> None:
        """Writes the answers of the graphs at `positions` into tables that have a row per graph."""
        for key, rows in answers.items():
            shape = (len(self.ids), *rows.shape[1:])
            if key not in tables:
                tables[key] = np.zeros(shape, np.int64)
            if tables[key].shape != shape:
                raise CannotJoinError("the shape of __inc__ differs from graph to graph")
            tables[key][positions] = rows


def _as_views(
    rule: AttributeRule, tensor: Tensor, starts: np.ndarray, sizes: np.ndarray
) -> ListedPieces:
    """Returns a view of a stored tensor for each graph. Long pieces are copied faster this way."""
    assert rule.dtype is not None
    tensor = tensor.view(rule.dtype)
    spans = zip(starts.tolist(), sizes.tolist(), strict=True)
    return ListedPieces(sizes, [tensor.narrow(rule.dim, start, size) for start, size in spans])
