"""The usual feature: a dense array in host memory, whose rows are gathered ahead."""

import math
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._prefetch.memory import Allocate, address_of, prefer_huge_pages, raw_dtype
from ..._prefetch.tree import is_dense
from .feature import Feature, Rows

KERNEL_FROM = 1 << 20  # bytes. A smaller array is not worth importing numba for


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


def can_torch_index(dtype: torch.dtype) -> bool:
    """Whether `index_select` takes this dtype. It takes none of the wider unsigned ones."""
    return dtype not in (torch.uint16, torch.uint32, torch.uint64)


class HostFeature(Feature):
    """An array whose rows lie along `dim`. It is never copied whole, so it may be a mapped file.

    `original` is the user's own object, and `name` names it in errors and to `allocate`.
    With `use_kernel`, a large array is gathered by our kernel, which numba has to load first.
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
        if isinstance(value, Tensor):
            self.dtype = value.dtype
            self._storage_bytes = value.untyped_storage().nbytes()
        else:
            self.dtype = torch.from_numpy(np.empty(0, value.dtype)).dtype
        self.row_bytes: int = math.prod(self.row_shape) * self.dtype.itemsize
        self.nbytes = self.num_rows * self.row_bytes

        self._kernel: Callable[..., int] | None = None
        if use_kernel and self.nbytes >= KERNEL_FROM and self._has_contiguous_rows():
            from ..._kernels.gather import UNCACHED_FROM, gather

            self._kernel, self._uncached_from = gather, UNCACHED_FROM
            if isinstance(value, Tensor):
                prefer_huge_pages(value)

    def _has_contiguous_rows(self) -> bool:
        """Whether each row is one run of plain bytes, as the kernel needs."""
        value = self.value
        if self.dim != 0:
            return False
        if isinstance(value, np.ndarray):
            return value[:1].flags.c_contiguous
        return value[:1].is_contiguous() and not (value.is_conj() or value.is_neg())

    def storage_stamp(self) -> object:
        """A stamp of the memory that is read, so that the cache notices `original.data = ...`.

        It does not keep that memory alive, and it is not the address, which may be given out again.
        """
        value = self.value
        if isinstance(value, np.ndarray):
            return None
        return weakref.ref(value.untyped_storage()), value.storage_offset(), value.stride()

    def read(self, ids: Tensor, allocate: Allocate) -> Rows:
        """The rows `ids`, gathered now."""
        return Rows([self.gather(ids, allocate)])

    def gather(self, ids: Tensor, allocate: Allocate) -> Tensor:
        """The rows `ids`, in memory from `allocate`."""
        value, count = self.value, ids.shape[0]
        ids = ids.long().contiguous()
        is_tensor = type(value) is Tensor
        if is_tensor and value.untyped_storage().nbytes() < self._storage_bytes:  # type: ignore[union-attr]
            raise ValueError(f"The memory of {self.name} has shrunk while it was being read")
        shape = (*self.row_shape[: self.dim], count, *self.row_shape[self.dim :])
        out = allocate(self.name, shape, self.dtype)
        if self._kernel is None:
            self._gather_without_kernel(ids, out)
            return out

        if isinstance(value, Tensor):
            address, stride = address_of(value), value.stride(0) * value.itemsize
        else:
            address, stride = value.ctypes.data, value.strides[0]
        table = address, self.num_rows, stride, self.row_bytes
        bad = self._kernel(*table, address_of(ids), count, address_of(out), self._uncached_from)
        if bad >= 0:
            raise IndexError(
                f"Id {int(ids[bad])} is out of range for {self.num_rows} rows: {self.name}"
            )
        return out

    def _gather_without_kernel(self, ids: Tensor, out: Tensor) -> None:
        """Has torch or NumPy write the rows `ids` into `out`."""
        value = self.value
        earlier_dims: Any = (slice(None),) * self.dim
        if isinstance(value, np.ndarray):  # `take` would first make the whole array contiguous
            out.copy_(torch.from_numpy(value[(*earlier_dims, ids.numpy())]))
            return
        if not can_torch_index(self.dtype):
            value, out = value.view(raw_dtype(self.dtype)), out.view(raw_dtype(self.dtype))
        if value.is_contiguous():
            torch.index_select(value, self.dim, ids, out=out)
        else:  # `index_select` would first make the whole tensor contiguous
            raw = value.dtype if value.is_conj() or value.is_neg() else raw_dtype(value.dtype)
            out.view(raw).copy_(value.view(raw)[(*earlier_dims, ids)])


class TorchFeature(Feature):
    """A contiguous host tensor that torch gathers, into memory of its own and on its own threads.

    It takes the fewest calls, which is what counts for batches too small for our threads.
    """

    def __init__(self, value: Tensor, dim: int) -> None:
        self._value, self._dim = value.detach(), dim

    def read(self, ids: Tensor, allocate: Allocate) -> Rows:
        """The rows `ids`, in a new tensor that does not come from `allocate`."""
        return Rows([self._value.index_select(self._dim, ids)])
