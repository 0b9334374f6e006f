"""Reads the rows of a host array by id."""

import math
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._transfer.memory import Allocate, prefer_huge_pages
from .._transfer.tree import is_dense

KERNEL_FROM = 1 << 20  # a smaller table lies in the caches, and is not worth importing numba for


def is_plain(value: object) -> bool:
    """Whether it is a dense array of numbers, with no code of its own."""
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "biufc" and value.dtype.isnative
    return type(value) in (Tensor, torch.nn.Parameter) and is_dense(value)  # type: ignore[arg-type]


def is_gatherable(value: object) -> bool:
    """Whether it may be read early: a learned row must wait for the optimiser."""
    is_still = not isinstance(value, Tensor) or (value.is_cpu and not value.requires_grad)
    return is_still and is_plain(value)


def raw_dtype(dtype: torch.dtype) -> torch.dtype:
    """Rows are moved as integers, which every operator supports and none rounds."""
    sized = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    return sized.get(dtype.itemsize, dtype)


class Column:
    """An array whose rows lie along `dim`. It is never copied whole."""

    def __init__(self, name: Hashable, original: Tensor | np.ndarray, dim: int = 0) -> None:
        self.name, self.original = name, original
        # An alias of our own, whose memory and sizes `original.data = ...` cannot take away.
        self.value = value = original.detach() if isinstance(original, Tensor) else original[...]
        self.dim = dim % value.ndim
        self.rows: int = value.shape[self.dim]
        self.row_shape = (*value.shape[: self.dim], *value.shape[self.dim + 1 :])
        if isinstance(value, Tensor):
            self.dtype, self._extent = value.dtype, value.untyped_storage().nbytes()
            # Not its address, which a later tensor may be given.
            self.place = (
                weakref.ref(value.untyped_storage()),
                value.storage_offset(),
                value.stride(),
            )
        else:
            self.dtype = torch.from_numpy(np.empty(0, value.dtype)).dtype
        self.row_bytes: int = math.prod(self.row_shape) * self.dtype.itemsize
        self.nbytes = self.rows * self.row_bytes
        self._kernel: Callable[..., int] | None = None
        if self.nbytes >= KERNEL_FROM and self._has_solid_rows():
            from .._kernels.gather import STREAM_FROM, gather

            self._kernel, self._stream_from = gather, STREAM_FROM
            if isinstance(value, Tensor):
                prefer_huge_pages(value)

    def _has_solid_rows(self) -> bool:
        value = self.value
        if self.dim or isinstance(value, np.ndarray):
            return not self.dim and value[:1].flags.c_contiguous  # type: ignore[union-attr]
        return value[:1].is_contiguous() and not (value.is_conj() or value.is_neg())

    def gather(self, ids: Tensor, allocate: Allocate) -> Tensor:
        value, ids, n = self.value, ids.long().contiguous(), ids.shape[0]
        if isinstance(value, Tensor) and value.untyped_storage().nbytes() < self._extent:
            raise ValueError(f"The memory of {self.name} has shrunk while it was being read")
        shape = (*self.row_shape[: self.dim], n, *self.row_shape[self.dim :])
        out = allocate(self.name, shape, self.dtype)
        if self._kernel is not None:
            if isinstance(value, Tensor):
                address, stride = value.data_ptr(), value.stride(0) * value.itemsize
            else:
                address, stride = value.ctypes.data, value.strides[0]
            args = address, self.rows, stride, self.row_bytes, ids.data_ptr(), n, out.data_ptr()
            if (bad := self._kernel(*args, self._stream_from)) >= 0:
                raise IndexError(
                    f"Id {int(ids[bad])} is out of range for {self.rows} rows: {self.name}"
                )
        elif isinstance(value, Tensor) and value.is_contiguous():
            torch.index_select(value, self.dim, ids, out=out)
        else:  # `index_select` and `take` would first make the whole table contiguous
            before: Any = (slice(None),) * self.dim
            if isinstance(value, np.ndarray):
                out.copy_(torch.from_numpy(value[(*before, ids.numpy())]))
            else:
                raw = value.dtype if value.is_conj() or value.is_neg() else raw_dtype(value.dtype)
                out.view(raw).copy_(value.view(raw)[(*before, ids)])
        return out
