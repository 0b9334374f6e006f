"""Finds each graph's node counts and increments.

A graph's increment for an attribute is what its `__inc__` returns: the amount by which it shifts
that attribute in the graphs after it. Where PyG's default rules hold, both follow from the sizes
of the attributes, for all graphs at once. Otherwise each graph is asked.

Joining needs the increments to shift indices, and the node counts for `batch` and `ptr`. An
attribute's *pieces* are its values and their sizes, one for each graph of the batch.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import _internals as internals
from .._keys import Slot, StoreKey, end_types
from .schema import AnyGraph, CannotJoinError, Schema
from .selection import ListedPieces, Pieces


def derive_node_counts(
    sources: tuple[Slot, ...], pieces: dict[Slot, Pieces]
) -> dict[StoreKey, np.ndarray]:
    """Reads each graph's node counts off the attributes that PyG would infer them from."""
    node_counts = {}
    for key, name in sources:
        source = pieces[key, name]
        if name == "num_nodes" and isinstance(source, ListedPieces):
            node_counts[key] = _as_int64(source.values, "num_nodes")
        else:
            node_counts[key] = source.sizes
    return node_counts


def derive_increments(
    node_indices: tuple[Slot, ...], node_counts: dict[StoreKey, np.ndarray]
) -> dict[Slot, np.ndarray]:
    """Works out what PyG's default `__inc__` gives for each graph and each index attribute."""
    increments: dict[Slot, np.ndarray] = {}
    for key, name in node_indices:
        if key is None:
            increments[key, name] = node_counts[None]
        else:  # a column of two: one for the row of sources, and one for the row of targets
            both_ends = [node_counts[end] for end in end_types(key)]
            increments[key, name] = np.stack(both_ends, axis=1)[:, :, None]
    return increments


def ask_node_counts(schema: Schema, graphs: list[AnyGraph]) -> dict[StoreKey, np.ndarray]:
    """Asks each graph's stores for their `num_nodes`."""
    stores = internals.stores_of_all(graphs)
    return {
        key: _as_int64([store.num_nodes or 0 for store in stores[key]], "num_nodes")
        for key in schema.node_stores
    }


def ask_increments(schema: Schema, graphs: list[AnyGraph]) -> dict[Slot, np.ndarray]:
    """Calls each graph's own `__inc__` for each attribute, as PyG does."""
    stores, contents = internals.stores_of_all(graphs), internals.contents_of_all(graphs)
    methods = [graph.__inc__ for graph in graphs]
    increments = {}
    for rule in schema.rules:
        key, name = rule.slot
        if rule.method == "list" or name == "num_nodes":
            continue
        values = [mapping[name] for mapping in contents[key]]
        if rule.method == "stack":
            values = [value.unsqueeze(0) for value in values]
        calls = zip(methods, values, stores[key], strict=True)
        answers = [method(name, value, store) for method, value, store in calls]
        increments[key, name] = _as_int64(answers, f"__inc__ of {name!r}")
    return increments


def _as_int64(answers: list[Any], question: str) -> np.ndarray:
    """Makes one array of the graphs' answers to `question`. They must be 64-bit integers."""
    if isinstance(answers[0], Tensor):
        array = torch.stack(answers).numpy(force=True)
    else:
        array = np.array(answers, np.int64 if set(map(type, answers)) == {int} else None)
    if array.dtype != np.int64:
        raise CannotJoinError(f"the graphs' {question} is {array.dtype}, not int64")
    return array
