"""Checks, for `pack`, that a graph's ids point into that graph.

Ids are the integers that `__inc__` shifts. One that is negative, or not below `__inc__`, would
point into another graph of its batch, and no error would show it.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor, strided
from torch_geometric import EdgeIndex, Index

from .. import _internals as internals
from .._keys import StoreKey, slot_name
from .schema import AnyGraph, has_own_version


def check_id_ranges(index: int, graph: AnyGraph) -> None:
    """Raises `ValueError` if item `index` has an id that lies outside it."""
    for key, store in internals.keyed_stores(graph).items():
        for name, value in internals.contents(store).items():
            _check_value(index, graph, key, store, name, value)


def _check_value(
    index: int, graph: AnyGraph, key: StoreKey, store: Any, name: str, value: Any
) -> None:
    if isinstance(value, Mapping):  # PyG shifts each part as if it were an attribute
        for part_name, part in value.items():
            _check_value(index, graph, key, store, str(part_name), part)
    elif isinstance(value, (list, tuple)) and value and isinstance(value[0], Tensor):
        for part in value:
            _check_value(index, graph, key, store, name, part)
    # What is named like `batch` is shifted by its own largest value.
    elif "batch" not in name and name != "num_nodes" and _holds_integers(value):
        counts = graph.__inc__(name, value, store)
        # An increment of 0 means "not ids", except for the edges of a graph that has no nodes.
        are_edges = name == "edge_index" and not has_own_version(type(graph), "__inc__")
        if type(counts) is int and counts == 0 and not are_edges:
            return
        ids, counts = _as_array(value), _as_array(counts)
        is_outside = ((ids < 0) | (ids >= counts)) & ((counts > 0) | are_edges)
        if is_outside.any():
            bad_id, count = (
                np.broadcast_to(a, is_outside.shape)[is_outside][0] for a in (ids, counts)
            )
            raise ValueError(
                f"pack found {bad_id} in {slot_name((key, name))} of item {index}, whose ids must "
                f"be at least 0 and below {count}. In a batch it would point into another graph. "
                "Count ids from 0, or set num_nodes. If these are not ids, give them a name "
                "without 'index', or an __inc__ of 0, since PyG would shift them"
            )


def _holds_integers(value: object) -> bool:
    if not isinstance(value, Tensor):
        return type(value) is int
    is_dense = value.layout is strided and not (value.is_nested or value.is_quantized)
    return is_dense and not (value.is_floating_point() or value.is_complex()) and value.numel() > 0


def _as_array(value: Any) -> np.ndarray:
    if isinstance(value, (EdgeIndex, Index)):
        value = value.as_tensor()
    return value.numpy(force=True) if isinstance(value, Tensor) else np.asarray(value)
