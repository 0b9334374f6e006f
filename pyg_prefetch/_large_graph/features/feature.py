"""Reads one attribute's rows by id: ahead of the training step if it can, or else at hand-over."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from ..._keys import slot_name
from ..._memo import fingerprint
from ..._prefetch.mapped import read_ahead_for
from ..._prefetch.memory import (
    Allocate,
    address_of,
    allocate_pageable,
    prefer_huge_pages,
    raw_dtype,
)
from ..._prefetch.tree import is_dense
from ..graph.attribute import Attribute

KERNEL_FROM = 1 << 20  # bytes. A smaller array is not worth importing numba for
_INDEXABLE_LAYOUTS = (torch.strided, torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)
_UNINDEXABLE_DTYPES = (torch.uint16, torch.uint32, torch.uint64)  # `index_select` lacks them


class Rows(NamedTuple):
    """What a feature has read ahead for one batch."""

    tensors: list[Tensor]  # these are sent to the device with the batch
    # Makes one tensor of them once they are there. It runs on the stream that has sent them.
    merge: Callable[[list[Tensor]], Tensor] | None = None
    counts: tuple[tuple[str, int | Tensor], ...] = ()  # amounts to add to fields of `stats`
    ids: Tensor | None = None  # for a feature that reads at hand-over; they are not sent


class Feature(ABC):
    """Reads the rows of one attribute by id. All threads share one."""

    is_late = False  # whether only `finish` reads the rows, which then still have to be moved

    @abstractmethod
    def read(self, ids: Tensor, allocate: Allocate) -> Rows:
        """Runs ahead of the training step, on any thread. Host memory comes from `allocate`."""

    def finish(self, rows: Rows) -> object:
        """Gives the batch's value at hand-over, once `rows` are on the device and merged."""
        return rows.tensors[0]


class HostFeature(Feature):
    """A dense host array with rows along `dim`. It is never copied whole, so it may be a file.

    `original` is the user's own object, and `name` names it in errors and to `allocate`. With
    `use_kernel`, our kernel gathers a large array. Without, torch and its threads do.
    """

    def __init__(
        self, name: Hashable, original: Tensor | np.ndarray, dim: int = 0, use_kernel: bool = True
    ) -> None:
        self.name, self.original = name, original
        # An alias of our own, whose memory and sizes `original.data = ...` cannot take away.
        self.value = value = original.detach() if isinstance(original, Tensor) else original[...]
        self.dim = dim % value.ndim
        self.num_rows: int = value.shape[self.dim]
        self.row_shape = (*value.shape[: self.dim], *value.shape[self.dim + 1 :])
        self._read_ahead = read_ahead_for([value])
        if self._read_ahead:
            self._stride, self._row_start, self._row_end = _row_extent(value, self.dim)
            if self._row_end - self._row_start > abs(self._stride):  # the rows are interleaved
                self._read_ahead = None
        self._select: Callable[[int, Tensor], Tensor] | None = None
        if isinstance(value, Tensor):
            self.dtype = value.dtype
            self._storage_bytes = value.untyped_storage().nbytes()
            # The fewest calls, which is what counts for small batches. It ignores `allocate`, so a
            # worker, which gathers into shared memory, cannot use it.
            is_simple = value.is_contiguous() and value.dtype not in _UNINDEXABLE_DTYPES
            if is_simple and not use_kernel and get_worker_info() is None:
                self._select = value.index_select
        else:
            self.dtype = torch.from_numpy(np.empty(0, value.dtype)).dtype
        self.row_bytes: int = math.prod(self.row_shape) * self.dtype.itemsize
        self.nbytes = self.num_rows * self.row_bytes
        # Equal for all features that read the same object in the same memory.
        self.stamp = self.dtype, self.dim, fingerprint(original, with_edits=False)

        self._kernel: Callable[..., int] | None = None
        if use_kernel and self.nbytes >= KERNEL_FROM and self._has_contiguous_rows():
            from ..._kernels.gather import UNCACHED_FROM, gather

            self._kernel, self._uncached_from = gather, UNCACHED_FROM
            if isinstance(value, Tensor):
                prefer_huge_pages(value)

    def _has_contiguous_rows(self) -> bool:
        value = self.value
        if self.dim != 0:
            return False
        if isinstance(value, np.ndarray):
            return value[:1].flags.c_contiguous
        return value[:1].is_contiguous() and not (value.is_conj() or value.is_neg())

    def read(self, ids: Tensor, allocate: Allocate) -> Rows:
        if self._select is None:
            return Rows([self.gather(ids, allocate)])
        if self._read_ahead:
            self._read_ahead.request(ids.shape[0], partial(self._locate, ids))
        return Rows([self._select(self.dim, ids)])

    def _locate(self, ids: Tensor, part: slice) -> tuple[np.ndarray, np.ndarray]:
        rows = self._address() + ids.numpy()[part].astype(np.int64) * self._stride
        return rows + self._row_start, rows + self._row_end

    def _address(self) -> int:
        return address_of(self.value) if isinstance(self.value, Tensor) else self.value.ctypes.data

    def gather(self, ids: Tensor, allocate: Allocate) -> Tensor:
        """The rows `ids`, in memory from `allocate`."""
        value, count = self.value, ids.shape[0]
        ids = ids.long().contiguous()
        is_tensor = type(value) is Tensor
        if is_tensor and value.untyped_storage().nbytes() < self._storage_bytes:  # type: ignore[union-attr]
            raise ValueError(f"The memory of {self.name} has shrunk while it was being read")
        shape = (*self.row_shape[: self.dim], count, *self.row_shape[self.dim :])
        out = allocate(self.name, shape, self.dtype)
        if self._read_ahead:
            self._read_ahead.request(count, partial(self._locate, ids))
        if self._kernel is None:
            self._gather_without_kernel(ids, out)
            return out

        stride = value.stride(0) * value.itemsize if isinstance(value, Tensor) else value.strides[0]
        table = self._address(), self.num_rows, stride, self.row_bytes
        bad = self._kernel(*table, address_of(ids), count, address_of(out), self._uncached_from)
        if bad >= 0:
            raise IndexError(
                f"Id {int(ids[bad])} is out of range for {self.num_rows} rows: {self.name}"
            )
        return out

    def _gather_without_kernel(self, ids: Tensor, out: Tensor) -> None:
        value = self.value
        earlier_dims: Any = (slice(None),) * self.dim
        if isinstance(value, np.ndarray):  # `take` would first make the whole array contiguous
            out.copy_(torch.from_numpy(value[(*earlier_dims, ids.numpy())]))
            return
        if self.dtype in _UNINDEXABLE_DTYPES:
            value, out = value.view(raw_dtype(self.dtype)), out.view(raw_dtype(self.dtype))
        if value.is_contiguous():
            torch.index_select(value, self.dim, ids, out=out)
        else:  # `index_select` would first make the whole tensor contiguous
            raw = value.dtype if value.is_conj() or value.is_neg() else raw_dtype(value.dtype)
            out.view(raw).copy_(value.view(raw)[(*earlier_dims, ids)])


class LateFeature(Feature):
    """Reads any attribute at hand-over: afresh, on the user's thread and stream, seen by autograd.

    The step may change a tensor that is learned or on a device, and indexing a list or a sparse
    matrix may run the user's code. A host array is read so if it was edited after it was gathered.
    """

    is_late = True

    def __init__(self, attribute: Attribute) -> None:
        value = attribute.value
        if isinstance(value, Tensor) and value.layout not in _INDEXABLE_LAYOUTS:
            raise TypeError(
                f"The rows of {slot_name(attribute.slot)} cannot be read, as it has the layout "
                f"{value.layout}. Pass its to_sparse_coo()"
            )
        self._attribute = attribute
        self._step_may_change_it = is_dense_array(value) and not is_gatherable(value)
        self._sends_ids = isinstance(value, Tensor) and is_dense_array(value) and not value.is_cpu

    def read(self, ids: Tensor, allocate: Allocate) -> Rows:
        return Rows([ids]) if self._sends_ids else Rows([], ids=ids)

    def finish(self, rows: Rows) -> object:
        attribute, ids = self._attribute, rows.tensors[0] if rows.ids is None else rows.ids
        value: Any = attribute.value
        if self._step_may_change_it:
            value = attribute.store.get(attribute.slot[1], value)  # or even replace it
            return _select_dense(value, attribute.dim, ids.to(value.device))
        if is_gatherable(value):
            host = HostFeature(attribute.slot, value, attribute.dim, use_kernel=False)
            return host.gather(ids.cpu(), allocate_pageable)
        return _select_any(value, attribute.dim, ids.cpu().long())


def is_dense_array(value: object) -> bool:
    """Whether `value` is a dense tensor or ndarray of numbers, with no code of its own."""
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "biufc" and value.dtype.isnative
    return type(value) in (Tensor, torch.nn.Parameter) and is_dense(value)  # type: ignore[arg-type]


def is_gatherable(value: object) -> bool:
    """Whether `value` is a dense array on the host whose rows may be read ahead.

    Those of a learned tensor may not, since the optimiser changes them with every step.
    """
    if isinstance(value, Tensor) and (not value.is_cpu or value.requires_grad):
        return False
    return is_dense_array(value)


def is_scipy_matrix(value: object) -> bool:
    return type(value).__module__.startswith("scipy.sparse")


def _row_extent(array: Tensor | np.ndarray, dim: int) -> tuple[int, int, int]:
    """The bytes from a row's first element to the next row's, to its lowest one, and to its end."""
    strides = (
        array.strides
        if isinstance(array, np.ndarray)
        else [s * array.itemsize for s in array.stride()]
    )
    reaches = [(array.shape[i] - 1) * stride for i, stride in enumerate(strides) if i != dim]
    below, above = sum(min(each, 0) for each in reaches), sum(max(each, 0) for each in reaches)
    return strides[dim], below, above + array.itemsize


def _select_dense(tensor: Tensor, dim: int, ids: Tensor) -> Tensor:
    if tensor.dtype in _UNINDEXABLE_DTYPES:
        return tensor.view(raw_dtype(tensor.dtype)).index_select(dim, ids).view(tensor.dtype)
    return tensor.index_select(dim, ids)


def _select_any(value: Any, dim: int, ids: Tensor) -> object:
    """The rows `ids` of a list, a sparse matrix or the like, in a value of the same type."""
    if isinstance(value, list | tuple):
        items = [value[position] for position in ids.tolist()]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, np.ndarray):  # of strings, say
        return value.take(ids.numpy(), dim)
    if is_scipy_matrix(value):
        return value.tocsr()[ids.numpy()].asformat(value.format)
    ids = ids.to(value.device or "cpu")
    if not isinstance(value, Tensor):
        return value[ids]
    if value.layout == torch.sparse_csr and dim == 0:
        return _csr_rows(value, ids)
    if value.layout in (torch.sparse_csr, torch.sparse_csc):  # which torch cannot index
        return value.to_sparse_coo().index_select(dim, ids).to_sparse(layout=value.layout)
    return value.index_select(dim, ids)


def _csr_rows(matrix: Tensor, ids: Tensor) -> Tensor:
    """The rows `ids` of a CSR matrix, at a cost that follows the batch and not the matrix."""
    starts = matrix.crow_indices()[ids]
    lengths = matrix.crow_indices()[ids + 1] - starts
    pointers = torch.cat([lengths.new_zeros(1), lengths.cumsum(0, dtype=lengths.dtype)])
    entries = (starts - pointers[:-1]).repeat_interleave(lengths)
    entries += torch.arange(len(entries), device=entries.device)
    return torch.sparse_csr_tensor(
        pointers,
        matrix.col_indices()[entries],
        matrix.values()[entries],
        (len(ids), *matrix.shape[1:]),
        check_invariants=False,
    )
