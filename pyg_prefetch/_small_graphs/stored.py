"""Finds a batch's values in the storage of `InMemoryDataset`s, without an object per graph.

Such a data set stores each attribute as one long tensor or list, and its `slices` say where each
graph begins. The loader may have subsets of several of them, which we call shards.
"""

import gc
import math
import operator
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset
from torch_geometric.data import InMemoryDataset
from torch_geometric.data.separate import separate

from .. import _internals as internals
from .._dataloaders import first_overridden
from .._keys import Slot, StoreKey
from .._memo import fingerprint
from .._source import Unsupported
from .cut import Cut, Cutter, Increment
from .items import AnyGraph, attributes_of
from .join import AttributeRule, AttributeValues
from .schema import (
    Schema,
    check_graph_class,
    check_values,
    default_increments,
    default_node_counts,
    join_methods_of,
    own_cat_dims,
    schema_key,
)

_ITEM_METHODS = ("get", "len", "indices", "__getitem__", "__len__")


class Share(NamedTuple):
    """The graphs `ids` of one data set's storage, which the loader asks for by `indices`."""

    dataset: InMemoryDataset
    indices: np.ndarray
    ids: np.ndarray


def innermost_datasets(dataset: Any) -> list[Any]:
    if type(dataset) is Subset:
        return innermost_datasets(dataset.dataset)
    if type(dataset) is ConcatDataset:
        return [inner for part in dataset.datasets for inner in innermost_datasets(part)]
    return [dataset]


def gives_plain_slices(dataset: object) -> bool:
    """Whether a data set is an `InMemoryDataset` that runs no code of the user's for an item."""
    return (
        isinstance(dataset, InMemoryDataset)
        and dataset.transform is None
        and not first_overridden(dataset, InMemoryDataset, _ITEM_METHODS)
        and not hasattr(type(dataset), "__getitems__")
    )


def storage_stamp(share: Share) -> object:
    """Returns a value that changes when the `StoredGraphs` with this share must be made again."""
    storage, attributes = internals.joined_graphs(share.dataset), _stored_attributes(share.dataset)
    parts = fingerprint(storage, *join_methods_of(type(storage)), *chain(*attributes.values()))
    return list(attributes), parts, share.indices.tobytes(), share.ids.tobytes()


def shares_of(dataset: Any, indices: np.ndarray, ids: np.ndarray) -> Iterator[Share]:
    """Traces the items `ids` to their storage, in a time that follows their number alone."""
    if type(dataset) is Subset:
        yield from shares_of(dataset.dataset, indices, _take(dataset.indices, ids))
    elif type(dataset) is ConcatDataset:
        ids, firsts = _take(range(len(dataset)), ids), [0, *dataset.cumulative_sizes]
        order = ids.argsort(kind="stable")
        parts = np.split(order, ids[order].searchsorted(firsts[1:-1]))
        for part, first, own in zip(dataset.datasets, firsts, parts, strict=False):
            if len(own):
                yield from shares_of(part, indices[own], ids[own] - first)
    else:
        yield Share(dataset, indices, _take(range(dataset.len()), _take(dataset.indices(), ids)))


def _take(sequence: Sequence[int], indices: np.ndarray) -> np.ndarray:
    """Returns `sequence[indices]`, without converting all of the sequence."""
    if isinstance(sequence, range):
        if indices.min() < -len(sequence) or indices.max() >= len(sequence):
            raise Unsupported("the subset has an index that is out of range")
        positions = np.where(indices < 0, indices + len(sequence), indices)
        return np.asarray(sequence.start + sequence.step * positions)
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
    """All the graphs of a loader, from which it selects batches.

    One table has a line for each graph: its shard, its id there, and where it starts in each
    attribute, how large it is, and its increments. Equal columns are kept only once.
    """

    def __init__(
        self, shares: list[Share], follow_batch: list[str], exclude_keys: list[str]
    ) -> None:
        self._shards = shards = list(map(_Shard, shares))
        self._first_graph = first = shards[0].graph(shares[0].ids[0])
        self._schema = schema = Schema(first, follow_batch, exclude_keys)
        for shard, share in zip(shards[1:], shares[1:], strict=True):
            if schema_key(shard.graph(share.ids[0])) != schema_key(first):
                raise Unsupported("the data sets' graphs differ in their attributes")

        order = np.concatenate([share.indices for share in shares]).argsort(kind="stable")
        numbers = np.arange(len(shares)).repeat([len(share.ids) for share in shares])
        columns = [numbers[order], np.concatenate([share.ids for share in shares])[order]]
        known: dict[bytes, int] = {}

        def column_of(values: np.ndarray | None) -> int:
            """None stands for what the graphs have yet to be asked."""
            if values is None:
                columns.append(np.zeros(len(order), np.int64))
                return len(columns) - 1
            number = known.setdefault(values.tobytes(), len(columns))
            if number == len(columns):
                columns.append(values)
            return number

        row_columns = [column_of(np.ones(len(order), np.int64))]

        def new_row(values: np.ndarray | None) -> int:
            row_columns.append(column_of(values))
            return len(row_columns) - 1

        attributes, starts, rows = {}, {}, {}
        for rule in schema.rules:
            spans = np.concatenate([shard.spans(rule) for shard in shards], axis=1)[:, order]
            if rule.dtype is not None:
                starts[rule.slot] = column_of(spans[0])
            if rule.slot[1] == "num_nodes":
                counts = self._listed(rule, columns[0], columns[1])
                attributes[rule.slot] = AttributeValues(spans[1], counts)
            else:
                attributes[rule.slot] = AttributeValues(spans[1], None)
                rows[rule.slot] = new_row(spans[1])

        self._was_asked: np.ndarray | None = None  # None if PyG's default rules hold
        if schema.node_count_sources is None or schema.node_indices is None:
            self._was_asked = np.zeros(len(order), bool)
            node_counts, increments = self._ask([shards[columns[0][0]].graph(columns[1][0])])
        else:
            node_counts = default_node_counts(schema.node_count_sources, attributes)
            increments = default_increments(schema.node_indices, node_counts)
        is_known = self._was_asked is None
        node_rows = {key: new_row(each if is_known else None) for key, each in node_counts.items()}
        increment_rows = {}
        for slot, values in increments.items():
            increment_rows[slot] = Increment(len(row_columns), values.shape[1:])
            for element in values.reshape(len(values), -1).T:
                new_row(element if is_known else None)

        self._table, self._row_columns = np.stack(columns, axis=1), np.array(row_columns)
        tensors = [shard.tensors(schema.rules) for shard in shards]
        self._cutter = Cutter(schema.rules, tensors, starts, rows, node_rows, increment_rows)
        self._list_rules = [rule for rule in schema.rules if rule.dtype is None]
        if not is_known:
            self._record(np.zeros(1, np.int64), node_counts, increments)

    def graph_at(self, index: int) -> AnyGraph:
        """Returns the graph that the data set would give, without filling the data set's cache."""
        return self._shards[self._table[index, 0]].graph(self._table[index, 1])

    def select(self, indices: np.ndarray) -> Cut:
        """Finds the values of the graphs at `indices`. It may raise `Unsupported`."""
        if len(indices) == 0:
            raise Unsupported("a batch has no graphs")
        if self._was_asked is not None and not self._was_asked[indices].all():
            new = np.unique(indices[~self._was_asked[indices]])
            self._record(new, *self._ask(list(map(self.graph_at, new.tolist()))))
        graphs = self._table.take(indices, 0)
        slices = np.zeros((len(self._row_columns), len(indices) + 1), np.int64)
        np.add.accumulate(graphs.T[self._row_columns], 1, out=slices[:, 1:])
        lists = {r.slot: self._listed(r, graphs[:, 0], graphs[:, 1]) for r in self._list_rules}
        return Cut(self._cutter, graphs, slices, lists, self._schema.empty_batch(self._first_graph))

    def check_caches(self, shares: list[Share]) -> None:
        for shard, share in zip(self._shards, shares, strict=True):
            shard.check_cache(internals.cached_graphs(share.dataset), self._schema)

    def _listed(self, rule: AttributeRule, numbers: np.ndarray, ids: np.ndarray) -> list[Any]:
        if len(self._shards) == 1:
            stored, _ = self._shards[0].stored[rule.slot]
            values = [stored[i] for i in ids.tolist()]
        else:
            pairs = zip(numbers.tolist(), ids.tolist(), strict=True)
            values = [self._shards[number].stored[rule.slot][0][i] for number, i in pairs]
        check_values(rule, values)
        return values

    def _ask(
        self, graphs: list[AnyGraph]
    ) -> tuple[dict[StoreKey, np.ndarray], dict[Slot, np.ndarray]]:
        if len(set(map(own_cat_dims, [self._first_graph, *graphs]))) > 1:
            raise Unsupported("__cat_dim__ differs from graph to graph")
        schema, contents = self._schema, internals.contents_of_all(graphs)
        return schema.ask_node_counts(graphs), schema.ask_increments(graphs, contents)

    def _record(
        self,
        indices: np.ndarray,
        node_counts: dict[StoreKey, np.ndarray],
        increments: dict[Slot, np.ndarray],
    ) -> None:
        """Notes what graphs have said of themselves, so that each is asked only once."""
        assert self._was_asked is not None
        for key, row in self._cutter.node_rows.items():
            self._table[indices, self._row_columns[row]] = node_counts[key]
        for slot, (row, shape) in self._cutter.increments.items():
            if increments[slot].shape[1:] != shape:
                raise Unsupported("the shape of __inc__ differs from graph to graph")
            if increments[slot].min(initial=0) < 0:  # PyG adds none if they happen to sum to zero
                raise Unsupported(f"the graphs' __inc__ of {slot[1]!r} is negative")
            columns = self._row_columns[row : row + math.prod(shape)]
            self._table[indices[:, None], columns] = increments[slot].reshape(len(indices), -1)
        self._was_asked[indices] = True


class _Shard:
    """One `InMemoryDataset`'s storage, of which the loader has the graphs `share.ids`."""

    def __init__(self, share: Share) -> None:
        self._ids, self.stored = share.ids, _stored_attributes(share.dataset)
        self._storage, self._slices = internals.joined_graphs(share.dataset), share.dataset.slices
        check_graph_class(type(self._storage))
        # The stores' dicts of the cached graphs when they were last checked, and all they held.
        self._cached_contents: list[dict[str, Any]] = []
        self._cached_objects = np.empty(0, object)

    def graph(self, graph_id: Any) -> AnyGraph:
        storage = self._storage
        return separate(type(storage), storage, int(graph_id), self._slices, decrement=False)

    def tensors(self, rules: list[AttributeRule]) -> list[Tensor]:
        return [self.stored[rule.slot][0] for rule in rules if rule.dtype is not None]

    def spans(self, rule: AttributeRule) -> np.ndarray:
        """Returns each graph's start and size in an attribute, if the kernel can cut that."""
        tensor, slices = self.stored[rule.slot]
        if not isinstance(tensor, Tensor):
            if rule.dtype is not None:
                raise Unsupported(f"the stored {rule.slot[1]!r} is a list of tensors")
            return np.stack([self._ids, np.ones_like(self._ids)])
        bounds = np.from_dlpack(torch.as_tensor(slices).cpu())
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
        return np.stack([starts, sizes]).astype(np.int64, casting="safe", copy=False)

    def _stored_dim(self, slot: Slot, tensor: Tensor) -> Any:
        """Returns the dimension in which PyG slices a stored tensor, or None if it was stacked."""
        key, name = slot
        return self._storage.__cat_dim__(name, tensor, internals.keyed_stores(self._storage)[key])

    def check_cache(self, cache: list[AnyGraph | None], schema: Schema) -> None:
        """Raises `Unsupported` if a graph in the data set's cache differs from the stored one.

        PyG serves a graph from that cache once it has been read. If the user then replaces a stored
        tensor, or edits a cached graph, the bare loader yields the cached values, and so must we.
        """
        if not cache:
            return
        if self._objects_in(cache).tobytes() == self._cached_objects.tobytes():  # their addresses
            return
        ids = [i for i in self._ids.tolist() if cache[i] is not None]
        contents = schema.contents_of([cache[i] for i in ids]) if ids else {}
        for key, name in (rule.slot for rule in schema.rules):
            if ids and not self._are_stored((key, name), ids, [c[name] for c in contents[key]]):
                raise Unsupported("the data set's cached graphs differ from its stored tensors")
        self._cached_contents = list(chain(*contents.values()))
        self._cached_objects = self._objects_in(cache)

    def _objects_in(self, cache: list[AnyGraph | None]) -> np.ndarray:
        objects = gc.get_referents(*self._cached_contents)  # all their values, in a single call
        objects += map(cache.__getitem__, self._ids.tolist())
        return np.fromiter(objects, object, len(objects))

    def _are_stored(self, slot: Slot, ids: list[int], values: list[Any]) -> bool:
        """Whether each value is the very object, or the very memory, that is stored for its id."""
        stored, slices = self.stored[slot]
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
