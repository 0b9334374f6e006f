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
        """Holds the rows `ids`, which ascend, or all of them."""
        from .cache_kernel import split

        self._split = split
        self._dtype = column.dtype
        self._raw = raw_dtype(column.dtype)
        count = column.rows if ids is None else len(ids)
        if ids is not None and count >= 2**31:
            raise OverflowError(f"feature_cache cannot index {count} rows of {column.name}")
        self._directory = None if ids is None else _directory(ids, column.rows)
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
        if self._directory is None:
            return None
        bits = self._directory[:, 0].astype("<i8").view(np.uint8)
        return np.flatnonzero(np.unpackbits(bits, bitorder="little"))

    def split(
        self, column: Column, ids: Tensor, allocate: memory.Allocate
    ) -> tuple[tuple[Tensor, ...], int]:
        """On the host: what `merge` will need on the device, and the number of hits."""
        check_ids(ids, column.rows, "The batch has")
        if self._directory is None:
            return (ids,), len(ids)
        kinds = {"slots": torch.int32, "places": torch.int32, "missed": torch.int64}
        slots, places, missed = (allocate((column.name, k), ids.shape, t) for k, t in kinds.items())
        index = np.ascontiguousarray(ids.numpy(), np.int64)
        misses = self._split(self._directory, index, slots.numpy(), places.numpy(), missed.numpy())
        rows = column.gather(missed[:misses], allocate)
        return (slots, places[:misses], rows), len(ids) - misses

    def merge(self, parts: tuple[Tensor, ...], stream: Any) -> Tensor:
        """On `stream`, which is current and may be another loader's than the one that filled."""
        stream.wait_event(self._filled)
        self._rows.record_stream(stream)
        out = self._rows.index_select(0, parts[0])
        if len(parts) > 1 and len(parts[1]):
            out.index_copy_(0, parts[1].long(), parts[2].view(self._raw))
        return out.view(self._dtype)


def _directory(ids: np.ndarray, rows: int) -> np.ndarray:
    """Two bits a node, so lookups stay in the CPU's cache. `split` describes it."""
    held = np.zeros((-(-rows // 64), 64), bool)
    held.ravel()[ids] = True
    counts = held.sum(axis=1)
    bits = np.packbits(held, bitorder="little").view("<i8")
    return np.stack([bits, counts.cumsum() - counts], axis=1).astype(np.int64)


def _always_pinned(purpose: object, shape: Any, dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)
