"""The rows of one column that are kept on the device."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._transfer import Transfer
from . import memory
from .gather import Column, raw_dtype
from .topology import check_ids

CHUNK_BYTES = 16 << 20


class Table:
    """Never changes once it is filled, so any thread and any stream may read it."""

    def __init__(self, column: Column, ids: np.ndarray | None, transfer: Transfer) -> None:
        """Holds the rows `ids`, or all of them."""
        from .cache_kernel import split

        self._split = split
        self._dtype = column.dtype
        self._raw = raw_dtype(column.dtype)
        count = column.rows if ids is None else len(ids)
        self._slots: np.ndarray | None = None  # by node: its place in the table, or -1
        if ids is not None:
            if count >= 2**31:
                raise OverflowError(f"feature_cache cannot index {count} rows of {column.name}")
            self._slots = np.full(column.rows, -1, np.int32)
            self._slots[ids] = np.arange(count, dtype=np.int32)
        step = max(1, CHUNK_BYTES // column.row_bytes)
        with transfer.on_side_stream():
            shape = (count, *column.row_shape)
            self._rows = torch.empty(shape, dtype=self._raw, device=transfer.device)
            for start in range(0, count, step):
                end = min(start + step, count)
                chunk = torch.from_numpy(np.arange(start, end) if ids is None else ids[start:end])
                rows = column.gather(chunk, _always_pinned)
                self._rows[start:end].copy_(rows.view(self._raw), non_blocking=True)
            self._filled = transfer.stream.record_event()
        self.nbytes = self._rows.nbytes

    def ids(self) -> np.ndarray | None:
        return None if self._slots is None else np.flatnonzero(self._slots >= 0)

    def split(
        self, column: Column, ids: Tensor, allocate: memory.Allocate
    ) -> tuple[tuple[Tensor, ...], int]:
        """On the host: what `merge` will need on the device, and the number of hits."""
        check_ids(ids, column.rows, "The batch has")
        if self._slots is None:
            return (ids,), len(ids)
        slots = allocate((column.name, "slots"), ids.shape, torch.int32)
        places, missed = np.empty(len(ids), np.int32), np.empty(len(ids), np.int64)
        index = np.ascontiguousarray(ids.numpy(), np.int64)
        misses = self._split(self._slots, index, slots.numpy(), places, missed)
        where = allocate((column.name, "places"), (misses,), torch.int32)
        where.numpy()[:] = places[:misses]
        rows = column.gather(torch.from_numpy(missed[:misses]), allocate)
        return (slots, where, rows), len(ids) - misses

    def merge(self, parts: tuple[Tensor, ...], stream: Any) -> Tensor:
        """On `stream`, which is current and may be another loader's than the one that filled."""
        stream.wait_event(self._filled)
        self._rows.record_stream(stream)
        out = self._rows.index_select(0, parts[0])
        if len(parts) > 1 and len(parts[1]):
            out.index_copy_(0, parts[1].long(), parts[2].view(self._raw))
        return out.view(self._dtype)


def _always_pinned(purpose: object, shape: Any, dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)
