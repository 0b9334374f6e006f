"""Reads a host array's rows for the device engine, whose ids are on the device."""

import math
from enum import Enum

import numpy as np
import torch
from torch import Tensor

from ..._memo import Memos, fingerprint
from ..._prefetch.memory import Allocate
from ..._prefetch.streams import StreamTransfer
from .feature import Feature, HostFeature, Rows
from .resident import ResidentRows

NARROW_ROW_BYTES = 8  # a row up to this size is cheaper to send than to look up
# A program that waits for the bus holds its multiprocessor, so more of them starve the step.
_PROGRAMS, _BLOCK, _WARPS = 8, 2048, 4
_WORD_DTYPES = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}


class Placement(Enum):
    """Where the device engine finds the rows of a host array, unless they are in the cache."""

    MIRROR = "in a whole copy on the device"
    PINNED = "in pinned memory, which a kernel reads over the bus"
    PAGEABLE = "in pageable memory, which only the host can read"


def placement_of(array: Tensor | np.ndarray, dim: int, saves_memory: bool = False) -> Placement:
    """Chooses where the device engine reads a host array whose rows lie along `dim`.

    Narrow rows, such as `y` and masks, are mirrored, as they would use the bus poorly. If the
    engine `saves_memory` on the device, they are mirrored only where there is no other way.
    """
    is_narrow = array.nbytes <= NARROW_ROW_BYTES * array.shape[dim]
    if is_narrow and not saves_memory:
        return Placement.MIRROR
    if isinstance(array, Tensor) and not (array.is_conj() or array.is_neg()) and array.is_pinned():
        return Placement.PINNED
    return Placement.MIRROR if is_narrow else Placement.PAGEABLE


class DeviceFeature(Feature):
    """Reads the array `source` as `placement` says, on one thread, with `transfer.stream` current.

    Only `Placement.PAGEABLE` checks its ids. It waits for the device to fetch them, so it serves
    just the rest of an epoch in which an array was replaced, or has left the cache.
    """

    def __init__(self, source: HostFeature, placement: Placement, transfer: StreamTransfer) -> None:
        self.source, self.placement = source, placement
        self._transfer, self._memos = transfer, Memos()
        if placement is Placement.PINNED:
            self._prepare_kernel()

    def read(self, ids: Tensor, allocate: Allocate) -> Rows:
        if self.placement is Placement.MIRROR:
            return Rows([self.mirror().merge(self._transfer.stream, [ids])])
        if self.placement is Placement.PINNED:
            return Rows([self.gather(ids.long(), None, None)])
        return self.source.read(ids.cpu(), allocate)

    def read_cached(
        self, held: ResidentRows, ids: Tensor, allocate: Allocate
    ) -> tuple[Rows, int | Tensor]:
        """The rows `ids`, and the number that came from `held`: a tensor if the device counts."""
        stream = self._transfer.stream
        if held.is_whole:
            return Rows([held.merge(stream, [ids])]), ids.shape[0]
        if self.placement is not Placement.PINNED:  # only our kernel can read from two places
            return self.read(ids, allocate), 0
        cache_indices = held.cache_indices_on(stream)
        rows = self.gather(ids.long(), held.rows_on(stream), cache_indices)
        # The count travels to the host, and is read once the stream has got that far.
        hits = torch.empty((), dtype=torch.int64, device="cpu", pin_memory=True)
        hits.copy_((cache_indices.index_select(0, ids) >= 0).sum(), non_blocking=True)
        return Rows([rows]), hits

    def mirror(self) -> ResidentRows:
        """The whole array on the device. It is copied again if torch has counted an edit since."""
        stamp = fingerprint(self.source.original)
        return self._memos.get("", stamp, lambda: ResidentRows(self.source, None, self._transfer))

    def _prepare_kernel(self) -> None:
        """Views a pinned tensor of any dtype and strides as the widest words that it allows."""
        from ..._kernels.device import gather_rows

        source, self._gather_rows = self.source, gather_rows
        assert isinstance(source.value, Tensor)
        value = source.value.movedim(source.dim, 0)
        item_bytes = value.itemsize
        start, stride = value.storage_offset() * item_bytes, value.stride(0) * item_bytes
        has_contiguous_rows = value[:1].is_contiguous()
        run_bytes = source.row_bytes if has_contiguous_rows else item_bytes
        word_bytes = math.gcd(8, value.data_ptr(), start, stride, run_bytes)
        self._word_dtype = _WORD_DTYPES[word_bytes]
        self._stride, self._words_per_row = stride // word_bytes, source.row_bytes // word_bytes

        storage = value.untyped_storage()
        self._words = torch.empty(0, dtype=self._word_dtype, device="cpu")
        length = (storage.nbytes() - start) // word_bytes
        self._words.set_(storage, start // word_bytes, (length,))  # type: ignore[call-overload]
        self._offsets = None  # of each word within a row that has gaps
        if not has_contiguous_rows:
            strides = [each * item_bytes // word_bytes for each in value.stride()[1:]] + [1]
            positions = np.indices((*source.row_shape, item_bytes // word_bytes))
            offsets = np.array(strides) @ positions.reshape(len(strides), -1)
            self._offsets = torch.from_numpy(offsets).to(self._transfer.device)

    def gather(self, ids: Tensor, cached: Tensor | None, cache_indices: Tensor | None) -> Tensor:
        """The pinned rows `ids`. Row i is `cached[cache_indices[i]]`, unless that index is -1."""
        source, count = self.source, ids.shape[0]
        out = torch.empty((count, *source.row_shape), dtype=source.dtype, device=ids.device)
        if count and self._words_per_row:
            cached_words = None if cached is None else cached.view(-1).view(self._word_dtype)
            out_words = out.view(-1).view(self._word_dtype)
            arrays = self._words, self._offsets, cached_words, cache_indices, ids, out_words
            sizes = count, self._stride, self._words_per_row, _BLOCK
            self._gather_rows[(_PROGRAMS,)](*arrays, *sizes, num_warps=_WARPS)
        return out.movedim(0, source.dim).contiguous() if source.dim else out
