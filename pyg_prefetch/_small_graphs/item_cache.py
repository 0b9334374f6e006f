"""Checks that the graphs in an `InMemoryDataset`'s cache still agree with its storage.

Once a graph has been read, PyG serves it from a cache. If the user then replaces a stored tensor,
or edits a cached graph, the bare loader yields the cached values, and so must we. So the check
runs before each epoch that would cut its batches from the storage. If it fails, the items are read
from the data set instead.
"""

import operator
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import InMemoryDataset

from .. import _internals as internals
from .._keys import Slot
from .from_storage import StoredGraphs
from .schema import AnyGraph, CannotJoinError


class ItemCacheCheck:
    """Compares the cached graphs with the storage, and again only when the cache has changed."""

    def __init__(self, stored: StoredGraphs) -> None:
        self._stored = stored
        # The cache as it was last found to be right: its entries, their stores, and their values.
        self._entries: list[AnyGraph | None] = []
        self._contents: list[dict[str, Any]] = []
        self._values: list[Any] = []

    def run(self, dataset: InMemoryDataset) -> None:
        """Raises `CannotJoinError` if a cached graph differs from the stored one."""
        cache = internals.cached_graphs(dataset)
        if not cache:
            return
        ids = self._stored.ids.tolist()
        entries = list(map(cache.__getitem__, ids))
        has_same_graphs = _are_identical(entries, self._entries)
        if has_same_graphs and _are_identical(_values_in(self._contents), self._values):
            return

        cached_ids = [i for i, graph in zip(ids, entries, strict=True) if graph is not None]
        contents = internals.contents_of_all([cache[i] for i in cached_ids]) if cached_ids else {}
        if cached_ids and not self._agrees(cached_ids, contents):
            raise CannotJoinError("the data set's cached graphs differ from its stored tensors")
        self._entries = entries
        self._contents = list(chain.from_iterable(contents.values()))
        self._values = _values_in(self._contents)

    def _agrees(self, ids: list[int], contents: dict[Any, list[dict[str, Any]]]) -> bool:
        """Whether the cached graphs `ids`, whose stores hold `contents`, are the stored ones."""
        for key, names in self._stored.schema.names:
            if set(map(tuple, contents.get(key, ()))) != {names}:
                return False
        for rule in self._stored.schema.rules:
            key, name = rule.slot
            values = [mapping[name] for mapping in contents[key]]
            if not self._are_stored_values(rule.slot, ids, values):
                return False
        return True

    def _are_stored_values(self, slot: Slot, ids: list[int], values: list[Any]) -> bool:
        """Whether each value is the very object, or the very memory, that is stored for its id."""
        stored, slices = self._stored.attributes[slot]
        if not isinstance(stored, Tensor):
            pairs = zip(values, (stored[i] for i in ids), strict=True)
            return all(a is b or (type(a) in (int, str) and a == b) for a, b in pairs)

        dim = self._stored.stored_dim(slot)
        slices = torch.as_tensor(slices)
        starts, ends = slices[ids].tolist(), slices[1:][ids].tolist()
        for value, start, end in zip(values, starts, ends, strict=True):
            view = stored[start] if dim is None else stored.narrow(dim, start, end - start)
            if type(value) is not Tensor or value.requires_grad or not value.is_set_to(view):
                return False
        return True


def _values_in(contents: list[dict[str, Any]]) -> list[Any]:
    """The values of all the dicts, in one list."""
    return list(chain.from_iterable(map(dict.values, contents)))


def _are_identical(these: list[Any], those: list[Any]) -> bool:
    """Whether two lists hold the very same objects, in the same order."""
    return len(these) == len(those) and all(map(operator.is_, these, those))
