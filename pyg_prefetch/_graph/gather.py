"""Reads features by id."""

import math
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._tree import is_dense
from .memory import Allocate, prefer_huge_pages

KERNEL_FROM = 1 << 20  # a smaller table lies in the caches, and is not worth importing numba for


def is_gatherable(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "biufc" and value.dtype.isnative
    return type(value) in (Tensor, torch.nn.Parameter) and is_dense(value)


def raw_dtype(dtype: torch.dtype) -> torch.dtype:
    """Rows are moved as integers, which every operator supports and none rounds."""
    sized = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    return sized.get(dtype.itemsize, dtype)


class Column:
    """A node or edge attribute, whose rows lie along `dim`. It is never copied whole."""

    def __init__(self, name: Hashable, value: Any, dim: int = 0, level: str = "edge") -> None:
        self.name, self.level = name, level
        self.value: Tensor | np.ndarray = value
        self.dim = dim % value.ndim
        self.rows: int = value.shape[self.dim]
        self.row_shape = (*value.shape[: self.dim], *value.shape[self.dim + 1 :])
        if isinstance(value, Tensor):
            self.dtype = value.dtype
            # These must be read at hand-over: on the consumer's stream, or after the optimiser.
            self.late = value.requires_grad or not value.is_cpu
        else:
            self.dtype, self.late = torch.from_numpy(np.empty(0, value.dtype)).dtype, False
        self.row_bytes: int = math.prod(self.row_shape) * self.dtype.itemsize
        self._kernel: Callable[..., int] | None = None
        if self.rows * self.row_bytes >= KERNEL_FROM and not self.late and self._has_solid_rows():
            from .gather_kernel import gather

            self._kernel = gather
            if isinstance(value, Tensor):
                prefer_huge_pages(value)

    def _has_solid_rows(self) -> bool:
        value = self.value
        if self.dim or isinstance(value, np.ndarray):
            return not self.dim and value[:1].flags.c_contiguous  # type: ignore[union-attr]
        return value[:1].is_contiguous() and not (value.is_conj() or value.is_neg())

    def gather(self, ids: Tensor, allocate: Allocate) -> Tensor:
        value, ids = self.value, ids.long().contiguous()
        shape = (*self.row_shape[: self.dim], len(ids), *self.row_shape[self.dim :])
        out = allocate(self.name, shape, self.dtype)
        if self._kernel is not None:
            if isinstance(value, Tensor):
                address, stride = value.data_ptr(), value.stride(0) * value.itemsize
            else:
                address, stride = value.ctypes.data, value.strides[0]
            rows = len(value)  # as it is now: the kernel has no other bound
            args = address, rows, stride, self.row_bytes, ids.data_ptr(), len(ids), out.data_ptr()
            if (bad := self._kernel(*args)) >= 0:
                raise IndexError(f"Id {int(ids[bad])} is out of range for {rows} rows: {self.name}")
        elif isinstance(value, Tensor) and value.is_contiguous():
            torch.index_select(value, self.dim, ids, out=out)
        else:  # `index_select` and `take` would first make the whole table contiguous
            before = (slice(None),) * self.dim
            if isinstance(value, np.ndarray):
                out.copy_(torch.from_numpy(value[(*before, ids.numpy())]))
            else:
                raw = value.dtype if value.is_conj() or value.is_neg() else raw_dtype(value.dtype)
                out.view(raw).copy_(value.view(raw)[(*before, ids)])
        return out
