"""Copies the values of graph objects into a PyG `Batch`. No code of the user's runs here."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from .. import _internals as internals
from .._keys import Slot, StoreKey
from .._prefetch.memory import Allocate, allocate_pageable
from .._prefetch.sharing import PicklingGuard
from .corrections import NARROW_DTYPES, unwrapped
from .items import AnyGraph

# Tensors are concatenated or stacked, Python numbers become a tensor, and the rest become a list.
JoinMethod: TypeAlias = Literal["concatenate", "stack", "numbers", "list"]

# From this mean size on, one copy per graph is faster than one operator for all graphs.
_LONG_VALUE = 1024


class AttributeRule(NamedTuple):
    """How the values of one attribute are joined."""

    slot: Slot
    method: JoinMethod
    dim: int  # which may be negative
    dtype: torch.dtype | None  # of the first graph's value, if that is a tensor
    is_followed: bool  # whether it is in the loader's `follow_batch`


class AttributeValues(NamedTuple):
    """One attribute of all a batch's graphs."""

    sizes: np.ndarray  # of each graph's value, along the dimension in which they are joined
    values: Any  # one for each graph


@dataclass(slots=True)
class Selection:
    """The values that make up one batch, found but not yet copied. Any thread may join them."""

    rules: list[AttributeRule]
    num_graphs: int
    attributes: dict[Slot, AttributeValues]
    node_counts: dict[StoreKey, np.ndarray]  # of each graph
    increments: dict[Slot, np.ndarray]  # each graph's `__inc__`, for the attributes that have one
    batch: AnyGraph  # an empty `Batch`, for `join` to fill
    lock: Callable[[], AbstractContextManager[object]] = nullcontext

    @property
    def lists(self) -> dict[Slot, list[Any]]:
        """The values that are no tensors."""
        return {r.slot: self.attributes[r.slot].values for r in self.rules if r.dtype is None}

    def hold(self) -> None:
        """Keeps the tensors' memory in place until another thread has joined them.

        The user may meanwhile assign to a tensor's `data`, or pickle it for a worker.
        """
        tensors = []
        for rule in self.rules:
            attribute = self.attributes[rule.slot]
            if rule.dtype is not None:
                aliases = [tensor.detach() for tensor in attribute.values]
                self.attributes[rule.slot] = AttributeValues(attribute.sizes, aliases)
                tensors += aliases
        self.lock = PicklingGuard(tensors).lock

    def join(self, allocate: Allocate = allocate_pageable) -> AnyGraph:
        """Makes the batch that PyG would make, with the records that `to_data_list` needs.

        Each graph's values are shifted by an offset: the sum of the increments of the graphs before
        it. That is how its `edge_index` comes to point to its own nodes.
        """
        stores = internals.keyed_stores(self.batch)
        records = {}
        no_offsets = torch.from_numpy(np.zeros(self.num_graphs, np.int64))
        known_slices: dict[int, Tensor] = {}  # attributes often share one array of sizes

        with self.lock():
            for rule in self.rules:
                key, name = rule.slot
                attribute, contents = self.attributes[key, name], internals.contents(stores[key])
                if name == "num_nodes":
                    contents[name] = sum(attribute.values)
                    internals.set_node_counts(stores[key], attribute.values)
                    continue

                offsets = None
                recorded_offsets = None if rule.method == "list" else no_offsets
                if rule.slot in self.increments:
                    offsets = running_totals(self.increments[key, name])[:-1]
                    recorded_offsets = torch.from_numpy(offsets)

                if id(attribute.sizes) not in known_slices:
                    known_slices[id(attribute.sizes)] = torch.from_numpy(
                        running_totals(attribute.sizes)
                    )
                records[rule.slot] = known_slices[id(attribute.sizes)], recorded_offsets

                contents[name] = join_values(rule, attribute, offsets, allocate)
                if rule.is_followed:
                    contents[f"{name}_batch"], contents[f"{name}_ptr"] = batch_and_ptr(
                        attribute.sizes
                    )

        for key, node_counts in self.node_counts.items():
            contents = internals.contents(stores[key])
            contents["batch"], contents["ptr"] = batch_and_ptr(node_counts)
        put_records(self.batch, self.num_graphs, records)
        return self.batch


def put_records(
    batch: AnyGraph, num_graphs: int, records: dict[Slot, tuple[Tensor, Tensor | None]]
) -> None:
    """Tells `batch` where each graph lies in each attribute, and what was added to its values."""
    slice_dict: dict[Any, Any] = {}
    inc_dict: dict[Any, Any] = {}
    for (key, name), (slices, offsets) in records.items():
        if key is None:
            slice_dict[name], inc_dict[name] = slices, offsets
        else:
            slice_dict.setdefault(key, {})[name] = slices
            inc_dict.setdefault(key, {})[name] = offsets
    internals.describe_batch(batch, num_graphs, slice_dict, inc_dict)


def running_totals(sizes: np.ndarray) -> np.ndarray:
    """Returns the cumulative sums of `sizes` along its first axis, with a leading zero."""
    totals = np.zeros((sizes.shape[0] + 1, *sizes.shape[1:]), np.int64)
    sizes.cumsum(0, out=totals[1:])
    return totals


def batch_and_ptr(sizes: np.ndarray) -> tuple[Tensor, Tensor]:
    """Returns PyG's `batch` vector (the graph of each entry) and `ptr` (where each begins)."""
    graph_of_entry = np.arange(sizes.shape[0], dtype=np.int64).repeat(sizes)
    return torch.from_numpy(graph_of_entry), torch.from_numpy(running_totals(sizes))


def join_values(
    rule: AttributeRule, attribute: AttributeValues, offsets: np.ndarray | None, allocate: Allocate
) -> Any:
    """Joins one attribute, and adds each graph's offset to its values."""
    if offsets is None or (offsets.ndim == 1 and offsets[-1] == 0):  # PyG then adds nothing
        return _join_listed(rule, attribute, None, allocate)
    joined = _join_listed(rule, attribute, offsets, allocate)
    if joined.dtype not in NARROW_DTYPES:
        return joined
    slices = torch.from_numpy(running_totals(attribute.sizes))
    return unwrapped(joined, rule.dim, slices, torch.from_numpy(offsets))


def _join_listed(
    rule: AttributeRule, attribute: AttributeValues, offsets: np.ndarray | None, allocate: Allocate
) -> Any:
    sizes, values, dim = attribute.sizes, attribute.values, rule.dim
    if rule.method == "list":
        return values
    if rule.method == "numbers":
        joined = torch.tensor(values)
        return joined if offsets is None else joined.add_(torch.from_numpy(offsets))
    if rule.method == "stack":
        joined = torch.stack(values)
    elif sizes.sum() >= _LONG_VALUE * len(values) and _fit_together(values, offsets, dim):
        return _join_long_values(rule, attribute, offsets, allocate)
    else:
        joined = torch.cat(values, dim)
    if offsets is None:
        return joined
    if _can_shift_in_place(joined, offsets, dim):
        return _shift_in_place(joined, offsets, sizes, dim)
    if rule.method == "stack":
        values = joined.split(1)
    # If the graphs' dtypes differ, no id may wrap round in one that the batch does not have.
    values = [v.to(joined.dtype) if v.dtype in NARROW_DTYPES else v for v in values]
    pairs = zip(values, torch.from_numpy(offsets), strict=True)
    return torch.cat([value + offset for value, offset in pairs], dim)


def _join_long_values(
    rule: AttributeRule, attribute: AttributeValues, offsets: np.ndarray | None, allocate: Allocate
) -> Tensor:
    """Copies each value into its place, and adds its offset in the same pass."""
    sizes, first = attribute.sizes.tolist(), attribute.values[0]
    shape = list(first.shape)
    shape[rule.dim] = sum(sizes)
    joined = allocate(rule.slot, shape, first.dtype)
    places = joined.split(sizes, rule.dim)
    for i, (value, place) in enumerate(zip(attribute.values, places, strict=True)):
        if offsets is None:
            place.copy_(value)
        else:
            torch.add(value, torch.from_numpy(offsets)[i], out=place)
    return joined


def _fit_together(values: list[Tensor], offsets: np.ndarray | None, dim: int) -> bool:
    """Whether shifting and concatenating would promote no dtype, and keep shapes and layout."""
    first = values[0]
    if offsets is not None and not _can_shift_in_place(first, offsets, dim):
        return False
    if first.ndim > 3 and not first.is_contiguous():  # `torch.cat` would keep channels last
        return False
    dim %= first.ndim
    return len({(v.dtype, v.ndim, v.shape[:dim], v.shape[dim + 1 :]) for v in values}) == 1


def _can_shift_in_place(ids: Tensor, offsets: np.ndarray, dim: int) -> bool:
    """Whether a graph's offset keeps the dtype and shape of `ids`, and is constant along `dim`."""
    offset_shape = offsets.shape[1:]
    if not offset_shape:
        return ids.dtype in (torch.int64, torch.int32)
    if ids.dtype != torch.int64 or len(offset_shape) > ids.ndim:
        return False
    offset_shape = (1,) * (ids.ndim - len(offset_shape)) + offset_shape
    pairs = zip(offset_shape, ids.shape, strict=True)
    return offset_shape[dim] == 1 and all(own in (1, size) for own, size in pairs)


def _shift_in_place(joined: Tensor, offsets: np.ndarray, sizes: np.ndarray, dim: int) -> Tensor:
    # Give the offsets as many axes as `joined` has, with the graphs along `dim`.
    missing_axes = (1,) * (joined.ndim - offsets.ndim + 1)
    aligned = offsets.reshape(-1, *missing_axes, *offsets.shape[1:])
    aligned = aligned.swapaxes(0, dim % joined.ndim + 1)[0]
    array = joined.numpy()
    array += aligned.repeat(sizes, dim)
    return joined
