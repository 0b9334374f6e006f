"""Cuts a batch out of stored graphs with one kernel, and builds the `Batch` around its tensors.

All that differs between batches is a matrix of `slices`. Each row holds running totals over the
batch's graphs: of an attribute's sizes, of a store's nodes, or of one element of an `__inc__`. They
give the tensors' shapes, the offsets of ids, and PyG's records. Padding only extends the rows.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import _internals as internals
from .._keys import Slot, StoreKey
from .._prefetch.mapped import read_ahead_for
from .._prefetch.memory import Allocate, allocate_pageable
from .._prefetch.sharing import PicklingGuard
from .._source import Unsupported
from .items import AnyGraph
from .join import AttributeRule, AttributeValues, join_values, put_records

NODES = "batch"  # a store's nodes are measured as the attribute of this name, PyG's vector of them
MASK_NAMES = {NODES: "pad_node_mask", "edge_index": "pad_edge_mask"}
GRAPHS = 0  # the row that counts the graphs

_FEW_ELEMENTS = 8192  # no allocator reuses or pins so small a tensor, and asking doubles the cost
_CPU = torch.device("cpu")


class Increment(NamedTuple):
    """Where the running totals of an attribute's `__inc__` are: in a row for each element."""

    row: int
    shape: tuple[int, ...]

    def offsets(self, slices: np.ndarray) -> np.ndarray:
        if not self.shape:
            return slices[self.row, :-1]
        rows = slices[self.row : self.row + math.prod(self.shape), :-1]
        return rows.T.copy().reshape(-1, *self.shape)


class _Output(NamedTuple):
    """A tensor that the kernel writes. Its entries lie between the sizes `before` and `after`."""

    slot: Slot
    row: int | None  # that counts its entries. A `ptr` has none
    dtype: torch.dtype
    before: tuple[int, ...] = ()
    after: tuple[int, ...] = ()


class Cutter:
    """What is the same for all the batches of some stored graphs.

    Args:
        rules: How each attribute is joined.
        shards: For each data set, the stored tensor of every rule that has a dtype.
        starts: For each such rule, the column of `Cut.graphs` that says where a graph starts in it.
        rows: The row of each attribute's sizes.
        node_rows: The row of each store's node counts.
        increments: Of the attributes that have any.
    """

    def __init__(
        self,
        rules: list[AttributeRule],
        shards: list[list[Tensor]],
        starts: dict[Slot, int],
        rows: dict[Slot, int],
        node_rows: dict[StoreKey, int],
        increments: dict[Slot, Increment],
    ) -> None:
        from .._kernels import join as kernel

        self.write_batch = kernel.write_batch
        self.rules, self.rows, self.node_rows, self.increments = rules, rows, node_rows, increments
        self.outputs: list[_Output] = []
        self.slots: list[Slot] = []  # of a batch, in PyG's order
        self.left_to_torch = [r for r in rules if r.method == "numbers" and r.slot in rows]
        forms: list[Sequence[int]] = []

        stored_rules = [rule for rule in rules if rule.dtype is not None]
        for rule, tensor in zip(stored_rules, shards[0], strict=True):
            before, after = _around_entries(tensor, rule.dim)
            shift = _kernel_shift(increments.get(rule.slot), tensor.dtype, before, after)
            if shift is None and rule.slot in increments:
                self.left_to_torch.append(rule)
            sizes = math.prod(before), math.prod(after), tensor.itemsize
            where = rows[rule.slot], starts[rule.slot]
            forms.append((kernel.VALUES, *where, *sizes, *(shift or (kernel.NO_SHIFT, 0))))
            self.outputs.append(_Output(rule.slot, rows[rule.slot], tensor.dtype, before, after))
        self.shards = [list(map(_as_planes, each, self.outputs)) for each in shards]
        self.sources = np.zeros((len(shards), len(stored_rules), 5), np.int64)
        for shard, tensors in zip(self.sources, self.shards, strict=True):
            for source, tensor in zip(shard, tensors, strict=True):
                source[1:] = tensor.shape[1], *(s * tensor.itemsize for s in tensor.stride())
        self.read_ahead = read_ahead_for(tensor for shard in shards for tensor in shard)

        def add(slot: Slot, kind: int, row: int) -> Slot:
            dtype = torch.bool if kind == kernel.MASK else torch.int64
            self.outputs.append(_Output(slot, None if kind == kernel.PTR else row, dtype))
            forms.append((kind, row, 0, 0, 0, 0, 0, 0))
            return slot

        def add_batch_and_ptr(key: StoreKey, prefix: str, row: int) -> None:
            self.slots.append(add((key, f"{prefix}batch"), kernel.BATCH, row))
            self.slots.append(add((key, f"{prefix}ptr"), kernel.PTR, row))

        for rule in rules:
            self.slots.append(rule.slot)
            if rule.is_followed and rule.slot in rows:
                add_batch_and_ptr(rule.slot[0], f"{rule.slot[1]}_", rows[rule.slot])
        for key, row in node_rows.items():
            add_batch_and_ptr(key, "", row)
        self.unpadded_outputs = list(self.outputs)
        # Graphs may have a `batch` of their own, which PyG replaces, and only keeps records of.
        made = {output.slot for output in self.outputs[len(stored_rules) :]}
        self.left_to_torch = [rule for rule in self.left_to_torch if rule.slot not in made]
        self.has_replaced = len(set(self.slots)) < len(self.slots)
        if any(r.slot in made and (r.dtype is None or r.slot[1] != NODES) for r in rules):
            raise Unsupported("PyG would replace an attribute of the graphs with one of its own")

        self.padded_rows = rows | {(key, NODES): row for key, row in node_rows.items()}
        for measured, mask in MASK_NAMES.items():
            for (key, name), row in self.padded_rows.items():
                if name == measured:
                    add((key, mask), kernel.MASK, row)
        add((None, "pad_graph_mask"), kernel.MASK, GRAPHS)
        self.forms = np.array(forms, np.int64)


@dataclass(slots=True)
class Cut:
    """One batch of stored graphs, found but not yet copied. Any thread may join it."""

    cutter: Cutter
    graphs: np.ndarray  # for each: its shard, and more columns that say where it is stored
    slices: np.ndarray
    lists: dict[Slot, list[Any]]  # the values that are no tensors
    batch: AnyGraph  # an empty `Batch`, for `build` to fill
    lock: Callable[[], AbstractContextManager[object]] = nullcontext

    @property
    def rules(self) -> list[AttributeRule]:
        return self.cutter.rules

    @property
    def is_padded(self) -> bool:
        return len(self.slices[GRAPHS]) > len(self.graphs) + 1

    def hold(self) -> None:
        """Keeps the storage in place, even if the user pickles it before a thread has read it."""
        shards = map(self.cutter.shards.__getitem__, self._shard_numbers())
        self.lock = PicklingGuard([tensor for shard in shards for tensor in shard]).lock

    def join(self, allocate: Allocate = allocate_pageable) -> AnyGraph:
        """Makes the batch that PyG would make, on the host."""
        forms = zip(self._outputs(), self.shapes(), strict=True)
        tensors = [
            allocate(output.slot, shape, output.dtype)
            if math.prod(shape) > _FEW_ELEMENTS
            else torch.empty(*shape, dtype=output.dtype, device=_CPU)
            for output, shape in forms
        ]
        self.write([tensor.data_ptr() for tensor in tensors])
        return self.build(tensors)

    def shapes(self) -> list[tuple[int, ...]]:
        totals, length = self.slices[:, -1].tolist(), self.slices.shape[1]
        return [
            (length,) if row is None else (*before, totals[row], *after)
            for _, row, _, before, after in self._outputs()
        ]

    def dtypes(self) -> list[torch.dtype]:
        return [output.dtype for output in self._outputs()]

    def is_all_written(self) -> bool:
        """Whether `write` leaves nothing to compute, so that `build` takes any device's tensors."""
        set_by_constructor = map(internals.contents, internals.keyed_stores(self.batch).values())
        return not (self._left_to_torch() or any(set_by_constructor))

    def write(self, addresses: list[int]) -> None:
        """Fills contiguous host tensors of the `shapes` and `dtypes`."""
        cutter = self.cutter
        sources, targets = cutter.sources.copy(), np.array(addresses, np.int64)
        with self.lock():
            # Addresses are read for each batch, as sharing a tensor with a process moves it.
            for shard in self._shard_numbers():
                sources[shard, :, 0] = [tensor.data_ptr() for tensor in cutter.shards[shard]]
            if cutter.read_ahead:
                cutter.read_ahead.request(len(self.graphs), partial(self._locate, sources))
            if not cutter.write_batch(targets, cutter.forms, sources, self.graphs, self.slices):
                raise IndexError("The data set's slices point outside its stored tensors")

    def _locate(self, sources: np.ndarray, part: slice) -> tuple[np.ndarray, np.ndarray]:
        """The addresses between which some of the graphs lie, in each plane of each tensor."""
        forms = self.cutter.forms[: sources.shape[1]]
        tensors, planes = np.nonzero(np.arange(forms[:, 3].max()) < forms[:, 3:4])
        _, rows, start_columns, _, widths, itemsizes, _, _ = forms[tensors].T
        graphs = self.graphs[part]
        addresses, _, plane_strides, strides, steps = sources[graphs[:, :1], tensors].transpose(
            2, 0, 1
        )
        counts = np.diff(self.slices[rows, : len(self.graphs) + 1]).T[part]
        starts = addresses + planes * plane_strides + graphs[:, start_columns] * strides
        entry_bytes = (widths - 1) * steps + itemsizes
        # An entry of a transposed matrix is spread over all of it, so that is left to page faults.
        is_compact = (counts > 0) & (widths > 0) & (entry_bytes <= strides)
        return starts[is_compact], (starts + (counts - 1) * strides + entry_bytes)[is_compact]

    def _left_to_torch(self) -> list[AttributeRule]:
        """Python numbers, and the ids that are to be shifted in a way that the kernel lacks."""
        increments, slices = self.cutter.increments, self.slices
        return [
            rule
            for rule in self.cutter.left_to_torch
            if rule.dtype is None or (inc := increments[rule.slot]).shape or slices[inc.row, -1]
        ]

    def build(self, tensors: list[Tensor]) -> AnyGraph:
        """Puts the written tensors into the batch, with the records that `to_data_list` needs."""
        cutter, slices, count = self.cutter, self.slices, self.slices.shape[1] - 1
        stores, outputs = internals.keyed_stores(self.batch), self._outputs()
        values: dict[Slot, Any] = dict.fromkeys(cutter.slots)
        values.update(zip([output.slot for output in outputs], tensors, strict=True))
        for (key, name), listed in self.lists.items():
            if name != "num_nodes":
                added = int(slices[cutter.rows[key, name], -1]) - len(listed)
                values[key, name] = listed + [None] * added
                continue
            if self.is_padded and key in cutter.node_rows:
                listed = np.diff(slices[cutter.node_rows[key]]).tolist()
            values[key, name] = sum(listed)
            internals.set_node_counts(stores[key], listed)
        for rule in self._left_to_torch():
            values[rule.slot] = self._join_with_torch(rule, values[rule.slot])
        for (key, name), value in values.items():
            internals.contents(stores[key])[name] = value

        records, no_offsets = {}, torch.from_numpy(np.zeros(count, np.int64))
        for slot, method, _, _, _ in cutter.rules:
            if slot in cutter.rows:
                offsets = None if method == "list" else no_offsets
                if slot in cutter.increments:
                    offsets = torch.from_numpy(cutter.increments[slot].offsets(slices))
                records[slot] = torch.from_numpy(slices[cutter.rows[slot]]), offsets
        put_records(self.batch, count, records)
        return self.batch

    def _join_with_torch(self, rule: AttributeRule, value: Any) -> Any:
        increment = self.cutter.increments.get(rule.slot)
        sizes = np.diff(self.slices[self.cutter.rows[rule.slot]])
        if rule.dtype is not None:
            rule, value = rule._replace(method="concatenate"), value.split(sizes.tolist(), rule.dim)
        offsets = increment.offsets(self.slices) if increment else None
        return join_values(rule, AttributeValues(sizes, value), offsets, allocate_pageable)

    def _outputs(self) -> list[_Output]:
        return self.cutter.outputs if self.is_padded else self.cutter.unpadded_outputs

    def _shard_numbers(self) -> set[int]:
        return {0} if len(self.cutter.shards) == 1 else set(self.graphs[:, 0].tolist())


def _around_entries(tensor: Tensor, dim: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    dim %= tensor.ndim
    return tuple(tensor.shape[:dim]), tuple(tensor.shape[dim + 1 :])


def _as_planes(tensor: Tensor, output: _Output) -> Tensor:
    """Views a stored tensor as the kernel reads it. The view outlasts an assignment to `data`."""
    name, dim = output.slot[1], len(output.before)
    if (tensor.dtype, *_around_entries(tensor, dim)) != (output.dtype, output.before, output.after):
        raise Unsupported(f"the data sets' {name!r} differ in dtype or shape")
    shape = math.prod(output.before), tensor.shape[dim], math.prod(output.after)
    try:
        return tensor.detach().view(shape)
    except RuntimeError:
        raise Unsupported(f"the stored {name!r} is not laid out as its graphs' are") from None


def _kernel_shift(
    increment: Increment | None, dtype: torch.dtype, before: tuple[int, ...], after: tuple[int, ...]
) -> tuple[int, int] | None:
    """The row that shifts the first plane, and the step to the next's, if the kernel can shift."""
    if increment is None or dtype != torch.int64:
        return None
    if increment.shape == (*before, 1, *(1 for _ in after)):
        return increment.row, 1
    is_one_number = math.prod(increment.shape) == 1
    fits = len(increment.shape) <= len(before) + 1 + len(after)
    return (increment.row, 0) if is_one_number and fits else None
