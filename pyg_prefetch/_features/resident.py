"""The rows of one column that are kept on the device."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from .._graph.topology import check_ids
from .._transfer import memory
from .._transfer.streams import StreamTransfer
from .column import Column, raw_dtype

CHUNK_BYTES = 16 << 20


class ResidentRows:
    """Never changes once it is filled, so any thread and any stream may read it."""

    def __init__(self, column: Column, ids: np.ndarray | None, transfer: StreamTransfer) -> None:
        """Holds the rows `ids`, which ascend, or all of them."""
        from .._kernels.cache import split

        self._split = split
        self._dtype = column.dtype
        self._raw = raw_dtype(column.dtype)
        count = column.rows if ids is None else len(ids)
        if ids is not None and count >= 2**31:
            raise OverflowError(f"feature_cache cannot index {count} rows of {column.name}")
        self._directory = None if ids is None else _directory(ids, column.rows)
        self._count, self._dim = column.rows, column.dim
        self._slots: Tensor | None = None
        self._rows = transfer.on_side(self._filled_with, column, ids, count, transfer.device)
        self._filled = transfer.stream.record_event()
        self.nbytes = self._rows.nbytes

    def _filled_with(
        self, column: Column, ids: np.ndarray | None, count: int, device: torch.device
    ) -> Tensor:
        shape = (*column.row_shape[: column.dim], count, *column.row_shape[column.dim :])
        rows = torch.empty(shape, dtype=self._raw, device=device)
        step = max(1, CHUNK_BYTES // max(1, column.row_bytes))
        for start in range(0, count, step):
            end = min(start + step, count)
            chunk = torch.from_numpy(np.arange(start, end) if ids is None else ids[start:end])
            gathered = column.gather(chunk, _always_pinned).view(self._raw)
            rows.narrow(column.dim, start, end - start).copy_(gathered, non_blocking=True)
        return rows

    @property
    def is_whole(self) -> bool:
        return self._directory is None

    def rows_on(self, stream: torch.Stream) -> Tensor:
        """`stream` may be another loader's than the one that filled them."""
        stream.wait_event(self._filled)
        self._rows.record_stream(stream)
        return self._rows

    def slots_on(self, stream: torch.Stream) -> Tensor:
        """Each node's place among the rows, or -1, for a kernel to look up."""
        if self._slots is None:
            ids, slots = self.ids(), np.full(self._count, -1, np.int32)
            slots[ids] = np.arange(len(self._rows))
            self._slots = torch.from_numpy(slots).to(stream.device)  # blocks, so needs no event
        self._slots.record_stream(stream)
        return self._slots

    def ids(self) -> np.ndarray | None:
        if self._directory is None:
            return None
        bits = self._directory[:, 0].astype("<i8").view(np.uint8)
        return np.flatnonzero(np.unpackbits(bits, bitorder="little"))

    def split(
        self, column: Column, ids: Tensor, allocate: memory.Allocate
    ) -> tuple[list[Tensor], int]:
        """On the host: what `merge` will need on the device, and the number of hits."""
        check_ids(ids, self._count, "The batch has")
        if self._directory is None:
            return [ids], len(ids)
        kinds = {"slots": torch.int32, "places": torch.int32, "missed": torch.int64}
        slots, places, missed = (allocate((column.name, k), ids.shape, t) for k, t in kinds.items())
        index = np.ascontiguousarray(ids.numpy(), np.int64)
        misses = self._split(self._directory, index, slots.numpy(), places.numpy(), missed.numpy())
        rows = column.gather(missed[:misses], allocate)
        return [slots, places[:misses], rows], len(ids) - misses

    def merge(self, stream: torch.Stream, parts: list[Tensor]) -> Tensor:
        """On `stream`, which is current."""
        out = self.rows_on(stream).index_select(self._dim, parts[0])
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


def _always_pinned(purpose: object, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)
