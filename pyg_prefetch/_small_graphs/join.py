"""Copies a `Selection` into a PyG `Batch`. No code of the user's runs here.

A selection has an empty batch to copy (`blank`), each graph's `__inc__` (`increments`), and each
attribute's *pieces*, one per graph. These are either *listed* as separate values, or still *stored*
in the one long tensor of an `InMemoryDataset`. The schema's *rule* says how they are joined.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import _internals as internals
from .._prefetch.memory import Allocate
from .narrow_ids import NARROW_DTYPES, with_true_ids
from .schema import AnyGraph, AttributeRule
from .selection import LONG_PIECE, ListedPieces, Selection, StoredPieces


def join_selection(selection: Selection, allocate: Allocate) -> AnyGraph:
    """Makes the batch that PyG would make of the selected graphs, with its `to_data_list` records.

    A graph's *offset* in an attribute is the sum of the increments of the graphs before it. It is
    added to the graph's values, which is how its `edge_index` comes to point to its own nodes.
    """
    batch, contents = internals.shallow_copy(selection.blank)
    # PyG's records of where each graph lies in an attribute, and of what was added to it.
    slice_dict: dict[Any, Any] = {}
    inc_dict: dict[Any, Any] = {}
    stated_node_counts = {}
    has_narrow_ids = False
    no_offsets = torch.from_numpy(np.zeros(selection.num_graphs, np.int64))
    slices_by_sizes: dict[int, Tensor] = {}  # attributes often share one array of sizes

    with selection.lock():
        for rule in selection.schema.rules:
            key, name = rule.slot
            pieces, store = selection.pieces[key, name], contents[key]
            if name == "num_nodes" and type(pieces) is ListedPieces:
                stated_node_counts[key] = pieces.values
                store[name] = sum(pieces.values)
                continue

            offsets = None
            recorded_offsets = None if rule.method == "list" else no_offsets
            if rule.slot in selection.increments:
                offsets = running_totals(selection.increments[key, name])[:-1]
                recorded_offsets = torch.from_numpy(offsets)
                if offsets.ndim == 1 and offsets[-1] == 0:  # PyG then adds nothing
                    offsets = None

            if isinstance(pieces, StoredPieces):
                value = _join_stored(rule, pieces, offsets, allocate)
            else:
                value = _join_listed(rule, pieces, offsets, allocate)
            if selection.keeps_dtypes and rule.dtype and torch.can_cast(value.dtype, rule.dtype):
                value = _narrowed_if_it_fits(value, rule.dtype)
            store[name] = value
            if offsets is not None and value.dtype in NARROW_DTYPES:
                has_narrow_ids = True

            sizes_id = id(pieces.sizes)
            if sizes_id not in slices_by_sizes:
                slices_by_sizes[sizes_id] = torch.from_numpy(running_totals(pieces.sizes))
            if key is None:
                slice_dict[name], inc_dict[name] = slices_by_sizes[sizes_id], recorded_offsets
            else:
                slice_dict.setdefault(key, {})[name] = slices_by_sizes[sizes_id]
                inc_dict.setdefault(key, {})[name] = recorded_offsets
            if rule.is_followed:
                store[f"{name}_batch"], store[f"{name}_ptr"] = batch_and_ptr(pieces.sizes)

    for key, node_counts in selection.node_counts.items():
        contents[key]["batch"], contents[key]["ptr"] = batch_and_ptr(node_counts)
    internals.describe_batch(batch, selection.num_graphs, slice_dict, inc_dict, stated_node_counts)
    return with_true_ids(batch) if has_narrow_ids else batch


def _narrowed_if_it_fits(value: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns `value` as `dtype`, unless that would make an integer wrap round."""
    narrowed = value.to(dtype)
    may_wrap = dtype in NARROW_DTYPES and narrowed is not value
    return value if may_wrap and not torch.equal(narrowed.to(value.dtype), value) else narrowed


def running_totals(sizes: np.ndarray) -> np.ndarray:
    """Returns the cumulative sums of `sizes` along its first axis, with a leading zero."""
    totals = np.zeros((sizes.shape[0] + 1, *sizes.shape[1:]), np.int64)
    sizes.cumsum(0, out=totals[1:])
    return totals


def batch_and_ptr(sizes: np.ndarray) -> tuple[Tensor, Tensor]:
    """Returns PyG's `batch` vector (the graph of each entry) and `ptr` (where each begins)."""
    graph_of_entry = np.arange(sizes.shape[0], dtype=np.int64).repeat(sizes)
    return torch.from_numpy(graph_of_entry), torch.from_numpy(running_totals(sizes))


def _join_stored(
    rule: AttributeRule, pieces: StoredPieces, offsets: np.ndarray | None, allocate: Allocate
) -> Tensor:
    """Gathers entries from a stored tensor, with NumPy, which wakes no thread pool."""
    assert rule.dtype is not None
    # The view is made for each batch, as sharing a tensor with a process moves its memory.
    source = np.from_dlpack(pieces.tensor)
    shape = list(source.shape)
    shape[rule.dim] = pieces.entries.shape[0]
    joined = allocate(rule.slot, shape, rule.dtype)
    if joined.nbytes:
        is_integer = rule.dtype == pieces.tensor.dtype
        target = (joined if is_integer else joined.view(pieces.tensor.dtype)).numpy()
        if source.flags.c_contiguous:
            source.take(pieces.entries, rule.dim, target, "clip")  # "raise" would copy twice
        else:  # such as a `TUDataset`'s x, which `take` would first copy whole
            target.swapaxes(0, rule.dim)[...] = source.swapaxes(0, rule.dim)[pieces.entries]
    if offsets is None or _add_offsets_at_once(joined, offsets, pieces.sizes, rule.dim):
        return joined
    return _add_offsets_one_by_one(joined.split(pieces.sizes.tolist(), rule.dim), offsets, rule.dim)


def _join_listed(
    rule: AttributeRule, pieces: ListedPieces, offsets: np.ndarray | None, allocate: Allocate
) -> Any:
    """Joins one value per graph into a tensor, or leaves them in their list."""
    values, dim = pieces.values, rule.dim
    if rule.method == "list":
        return values
    if rule.method == "numbers":
        joined = torch.tensor(values)
        return joined if offsets is None else joined.add_(torch.from_numpy(offsets))
    if rule.method == "stack":
        joined = torch.stack(values)
    elif pieces.sizes.sum() >= LONG_PIECE * len(values) and _fit_together(values, dim, offsets):
        return _join_long_pieces(rule, pieces, offsets, allocate)
    else:
        joined = torch.cat(values, dim)
    if offsets is None or _add_offsets_at_once(joined, offsets, pieces.sizes, dim):
        return joined
    if rule.method == "stack":
        values = [value.unsqueeze(0) for value in values]
    # If the graphs' dtypes differ, no id may wrap round in one that the batch does not have.
    values = [v.to(joined.dtype) if v.dtype in NARROW_DTYPES else v for v in values]
    return _add_offsets_one_by_one(values, offsets, dim)


def _add_offsets_at_once(joined: Tensor, offsets: np.ndarray, sizes: np.ndarray, dim: int) -> bool:
    """Adds each graph's offset to its entries of `joined`, in place, and returns whether it could.

    It cannot where the sum would have another dtype or shape than `joined` has.
    """
    if joined.dtype != torch.int64 or not _broadcasts_across(offsets, joined, dim):
        return False
    # Give the offsets as many axes as `joined` has, with the graphs along `dim`.
    missing_axes = (1,) * (joined.ndim - offsets.ndim + 1)
    aligned = offsets.reshape(-1, *missing_axes, *offsets.shape[1:])
    aligned = aligned.swapaxes(0, dim % joined.ndim + 1)[0]
    array = joined.numpy()
    array += aligned.repeat(sizes, dim)
    return True


def _broadcasts_across(offsets: np.ndarray, tensor: Tensor, dim: int) -> bool:
    """Whether one graph's offset broadcasts to `tensor`, and is the same all along `dim`."""
    offset_shape = offsets.shape[1:]
    if not offset_shape:
        return True
    if len(offset_shape) > tensor.ndim:
        return False
    offset_shape = (1,) * (tensor.ndim - len(offset_shape)) + offset_shape
    pairs = zip(offset_shape, tensor.shape, strict=True)
    return offset_shape[dim] == 1 and all(own in (1, size) for own, size in pairs)


def _add_offsets_one_by_one(values: Any, offsets: np.ndarray, dim: int) -> Tensor:
    """Adds each graph's offset to its value and concatenates them, promoting types as PyG does."""
    pairs = zip(values, torch.from_numpy(offsets), strict=True)
    return torch.cat([value + offset for value, offset in pairs], dim)


def _fit_together(values: list[Tensor], dim: int, offsets: np.ndarray | None) -> bool:
    """Whether shifting and concatenating `values` would promote no type and broadcast no shape.

    Only then does `_join_long_pieces` give what PyG's `torch.cat` gives.
    """
    first = values[0]
    if offsets is not None and not (
        first.dtype == torch.int64 and _broadcasts_across(offsets, first, dim)
    ):
        return False
    if first.ndim > 3 and not first.is_contiguous():  # `torch.cat` would keep channels last
        return False
    dim %= first.ndim
    return len({(v.dtype, v.ndim, v.shape[:dim], v.shape[dim + 1 :]) for v in values}) == 1


def _join_long_pieces(
    rule: AttributeRule, pieces: ListedPieces, offsets: np.ndarray | None, allocate: Allocate
) -> Tensor:
    """Copies each piece into its place, and adds its offset in the same pass.

    For long pieces, that is faster than `torch.cat` and a second pass for the offsets.
    """
    sizes, first = pieces.sizes.tolist(), pieces.values[0]
    shape = list(first.shape)
    shape[rule.dim] = sum(sizes)
    joined = allocate(rule.slot, shape, first.dtype)
    places = joined.split(sizes, rule.dim)
    for i, (value, place) in enumerate(zip(pieces.values, places, strict=True)):
        if offsets is None:
            place.copy_(value)
        else:
            torch.add(value, torch.from_numpy(offsets)[i], out=place)
    return joined
