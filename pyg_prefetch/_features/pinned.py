"""Reads rows of pinned host memory from the device, over the bus."""

import math

import numpy as np
import torch
from torch import Tensor

from .column import Column

# A program that waits for the bus holds its multiprocessor, so more of them starve the step.
_PROGRAMS, _BLOCK, _WARPS = 8, 2048, 4
_WORDS = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}


def is_pinned(value: object) -> bool:
    return (
        isinstance(value, Tensor) and not (value.is_conj() or value.is_neg()) and value.is_pinned()
    )


class PinnedRows:
    """A tensor of any dtype and strides, as the widest words that its layout allows."""

    def __init__(self, column: Column, device: torch.device) -> None:
        from .._kernels.device import gather_rows

        assert isinstance(column.value, Tensor)
        self._column, self._gather_rows = column, gather_rows
        value = column.value.movedim(column.dim, 0)
        size, start = value.itemsize, value.storage_offset() * value.itemsize
        is_solid, stride = value[:1].is_contiguous(), value.stride(0) * size
        word = math.gcd(8, value.data_ptr(), start, stride, column.row_bytes if is_solid else size)
        self._dtype, self._stride = _WORDS[word], stride // word
        self._words = column.row_bytes // word
        storage = value.untyped_storage()
        flat = torch.empty(0, dtype=self._dtype, device="cpu")
        self._table = flat.set_(storage, start // word, ((storage.nbytes() - start) // word,))  # type: ignore[call-overload]
        self._offsets = None
        if not is_solid:
            steps = np.array([*(step * size // word for step in value.stride()[1:]), 1])
            places = np.indices((*column.row_shape, size // word)).reshape(len(steps), -1)
            self._offsets = torch.from_numpy(steps @ places).to(device)

    def gather(self, ids: Tensor, cache: Tensor | None, slots: Tensor | None) -> Tensor:
        """The kernel takes a row from `cache` where `slots` gives it a place there."""
        column, count = self._column, ids.shape[0]
        out = torch.empty((count, *column.row_shape), dtype=column.dtype, device=ids.device)
        if count and self._words:
            held = None if cache is None else cache.view(-1).view(self._dtype)
            arrays = self._table, self._offsets, held, slots, ids, out.view(-1).view(self._dtype)
            sizes = count, self._stride, self._words, _BLOCK
            self._gather_rows[(_PROGRAMS,)](*arrays, *sizes, num_warps=_WARPS)
        return out.movedim(0, column.dim).contiguous() if column.dim else out
