"""Selects a batch from graph objects, as any data set gives them.

A `Selection` has all that joining needs, so that joining can run on any thread: each attribute's
*pieces* (its value in each graph), and each graph's node counts and increments (its `__inc__`).
"""

import operator
from typing import Any

import numpy as np
from torch import Tensor

from .. import _internals as internals
from .._keys import Slot
from .increments import ask_increments, ask_node_counts, derive_increments, derive_node_counts
from .schema import AnyGraph, AttributeRule, CannotJoinError, Schema, non_tensor_method
from .selection import ListedPieces, Pieces, Selection

_requires_grad = operator.attrgetter("requires_grad")


def select_from_graphs(schema: Schema, graphs: list[AnyGraph]) -> Selection:
    """Collects the values of `graphs`. Raises `CannotJoinError` unless all fit `schema`."""
    if set(map(type, graphs)) != {schema.graph_class}:
        raise CannotJoinError("the graphs are of different classes")
    contents = internals.contents_of_all(graphs)
    for key, names in schema.names:
        if set(map(tuple, contents.get(key, ()))) != {names}:
            raise CannotJoinError("the graphs have different attributes, or in different orders")

    pieces: dict[Slot, Pieces] = {}
    # Attributes of equal sizes share one array, so that joining sums it up only once.
    size_arrays: dict[tuple[int, ...], np.ndarray] = {}
    for rule in schema.rules:
        key, name = rule.slot
        values = list(map(operator.itemgetter(name), contents[key]))
        if rule.dtype is not None:
            _check_tensors(rule, values)
        elif non_tensor_method(name, values[0]) != rule.method:  # it also looks inside a list
            raise CannotJoinError(f"the graphs' {name!r} differ in type")
        if rule.method == "concatenate":
            dim = rule.dim
            sizes = tuple([value.shape[dim] for value in values])
        else:
            sizes = (1,) * len(values)
        if sizes not in size_arrays:
            size_arrays[sizes] = np.array(sizes, np.int64)
        pieces[key, name] = ListedPieces(size_arrays[sizes], values)

    if schema.node_count_sources is None:
        node_counts = ask_node_counts(schema, graphs)
    else:
        node_counts = derive_node_counts(schema.node_count_sources, pieces)
    if schema.node_indices is None:
        increments = ask_increments(schema, graphs)
    else:
        increments = derive_increments(schema.node_indices, node_counts)
    return Selection(schema, len(graphs), pieces, node_counts, increments)


def _check_tensors(rule: AttributeRule, values: list[Any]) -> None:
    """Raises `CannotJoinError` unless every graph's value is a tensor that `rule` can join."""
    _, name = rule.slot
    if set(map(type, values)) != {Tensor} or any(map(_requires_grad, values)):
        raise CannotJoinError(f"the graphs' {name!r} is not always a tensor without a gradient")
    if rule.method == "stack" and len({value.shape for value in values}) > 1:
        raise CannotJoinError(f"the graphs' {name!r} differ in shape")
