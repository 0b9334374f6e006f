"""Keeps rows of one host array on the device, for the feature cache or the device engine."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..._prefetch.memory import Allocate, raw_dtype
from ..._prefetch.streams import StreamTransfer
from .feature import HostFeature

CHUNK_BYTES = 16 << 20  # the most pinned memory that filling takes at a time


class ResidentRows:
    """Holds the rows `ids` of `source`, which must ascend, or all of them if `ids` is None.

    A row's cache index is its position among those held. Nothing changes after the constructor,
    so any thread and any stream may read them.
    """

    def __init__(
        self, source: HostFeature, ids: np.ndarray | None, transfer: StreamTransfer
    ) -> None:
        from ..._kernels.cache import split

        if ids is not None and len(ids) >= 2**31:
            raise OverflowError(f"feature_cache cannot index {len(ids)} rows of {source.name}")
        self._split = split
        self._dtype, self._raw_dtype = source.dtype, raw_dtype(source.dtype)
        self._source_rows, self._dim = source.num_rows, source.dim
        self._directory = None if ids is None else _directory(ids, source.num_rows)
        self._cache_indices: Tensor | None = None
        self._rows = transfer.on_side(self._upload, source, ids, transfer.device)
        self._filled = transfer.stream.record_event()
        self.is_whole = ids is None
        self.nbytes = self._rows.nbytes

    def _upload(self, source: HostFeature, ids: np.ndarray | None, device: torch.device) -> Tensor:
        """Copies the rows to the device, a chunk at a time, on the current stream."""
        count = source.num_rows if ids is None else len(ids)
        shape = (*source.row_shape[: source.dim], count, *source.row_shape[source.dim :])
        rows = torch.empty(shape, dtype=self._raw_dtype, device=device)
        rows_per_chunk = max(1, CHUNK_BYTES // max(1, source.row_bytes))
        for start in range(0, count, rows_per_chunk):
            end = min(start + rows_per_chunk, count)
            chunk = torch.from_numpy(
                np.arange(start, end, dtype=np.int64) if ids is None else ids[start:end]
            )
            gathered = source.gather(chunk, _allocate_pinned).view(self._raw_dtype)
            rows.narrow(source.dim, start, end - start).copy_(gathered, non_blocking=True)
        return rows

    def rows_on(self, stream: torch.Stream) -> Tensor:
        """The rows, made safe to read on `stream`, which need not be the one that filled them."""
        stream.wait_event(self._filled)
        self._rows.record_stream(stream)
        return self._rows

    def cache_indices_on(self, stream: torch.Stream) -> Tensor:
        """The cache index of each of the array's rows, or -1, for a kernel on `stream`."""
        if self._cache_indices is None:
            cache_indices = np.full(self._source_rows, -1, np.int32)
            cache_indices[self.ids()] = np.arange(len(self._rows))
            # This copy blocks, so it needs no event.
            self._cache_indices = torch.from_numpy(cache_indices).to(stream.device)
        self._cache_indices.record_stream(stream)
        return self._cache_indices

    def ids(self) -> np.ndarray | None:
        """The ids of the rows that are held, or None if all are."""
        if self._directory is None:
            return None
        bits = self._directory[:, 0].astype("<i8").view(np.uint8)
        return np.flatnonzero(np.unpackbits(bits, bitorder="little"))

    def split(
        self, source: HostFeature, ids: Tensor, allocate: Allocate
    ) -> tuple[list[Tensor], int]:
        """Tells hits from misses on the host. Returns what `merge` needs, and the number of hits.

        `merge` needs each id's cache index and, unless all rows are held, the positions of the
        misses in the batch and their rows.
        """
        count, index = ids.shape[0], np.ascontiguousarray(ids.numpy(), np.int64)
        if count and not 0 <= index.min() <= index.max() < self._source_rows:
            raise IndexError(f"An id is out of range for {self._source_rows} rows: {source.name}")
        if self._directory is None:
            return [ids], count
        cache_indices = allocate((source.name, "cache_indices"), ids.shape, torch.int32)
        positions = allocate((source.name, "positions"), ids.shape, torch.int32)
        missed = allocate((source.name, "missed"), ids.shape, torch.int64)
        misses = self._split(
            self._directory, index, cache_indices.numpy(), positions.numpy(), missed.numpy()
        )
        missed_rows = source.gather(missed[:misses], allocate)
        return [cache_indices, positions[:misses], missed_rows], count - misses

    def merge(self, stream: torch.Stream, parts: list[Tensor]) -> Tensor:
        """A batch's rows, from the device's copy of what `split` gave. `stream` is current."""
        cache_indices, *misses = parts
        out = self.rows_on(stream).index_select(self._dim, cache_indices)
        if misses and misses[0].shape[0]:
            positions, rows = misses
            out.index_copy_(0, positions.long(), rows.view(self._raw_dtype))
        return out.view(self._dtype)


def _directory(ids: np.ndarray, num_rows: int) -> np.ndarray:
    """A table from id to cache index. At two bits a row, it stays in the CPU's cache.

    It has a line for every 64 rows: a bit for each that is held, and the number held before them.
    """
    is_held = np.zeros((-(-num_rows // 64), 64), bool)
    is_held.ravel()[ids] = True
    counts = is_held.sum(axis=1)
    bits = np.packbits(is_held, bitorder="little").view("<i8")
    return np.stack([bits, counts.cumsum() - counts], axis=1).astype(np.int64)


def _allocate_pinned(purpose: object, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)
