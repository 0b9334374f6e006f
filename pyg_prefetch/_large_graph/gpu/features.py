"""Features of host arrays for the device engine, whose ids are on the device.

All of them are read on one thread, with the engine's stream current. None but `PageableFeature`
checks its ids. A *mirror* is a copy of a whole array on the device.
"""

import math
from enum import Enum

import numpy as np
import torch
from torch import Tensor

from ..._memo import Memos, edit_stamp
from ..._prefetch.memory import Allocate
from ..._prefetch.streams import StreamTransfer
from ..features.cache import NARROW_ROW_BYTES
from ..features.feature import Feature, Rows
from ..features.host import HostFeature
from ..features.resident import ResidentRows
from ..features.through_cache import CachedFeature

# A program that waits for the bus holds its multiprocessor, so more of them starve the step.
_PROGRAMS, _BLOCK, _WARPS = 8, 2048, 4
_WORD_DTYPES = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}


class Placement(Enum):
    """Where the device engine finds the rows of a host array, unless they are in the cache."""

    MIRROR = "in a copy on the device"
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


class MirroredFeature(Feature):
    """Reads from a copy of the whole array on the device, which it renews after an edit."""

    def __init__(self, source: HostFeature, transfer: StreamTransfer) -> None:
        self._source, self._transfer, self._memos = source, transfer, Memos()

    def mirror(self) -> ResidentRows:
        """The copy on the device. It is made again if torch has counted an edit since."""
        return self._memos.get("mirror", edit_stamp(self._source.original), self._copy)

    def _copy(self) -> ResidentRows:
        """Uploads the whole array."""
        return ResidentRows(self._source, None, self._transfer)

    def read(self, ids: Tensor, allocate: Allocate) -> Rows:
        """The rows `ids`, selected from the mirror."""
        return Rows([self.mirror().merge(self._transfer.stream, [ids])])


class PageableFeature(Feature):
    """Fetches the ids and gathers on the host, which waits for the device and so is slow.

    It serves the rest of an epoch in which an array was replaced, or has left the cache.
    """

    def __init__(self, source: HostFeature) -> None:
        self._source = source

    def read(self, ids: Tensor, allocate: Allocate) -> Rows:
        """The rows `ids` in host memory, from where they are sent with the batch."""
        return self._source.read(ids.cpu(), allocate)


class PinnedFeature(Feature):
    """Has a kernel read pinned memory over the bus.

    The kernel sees a tensor of any dtype and strides as the widest words that its layout allows.
    """

    def __init__(self, source: HostFeature, device: torch.device) -> None:
        from ..._kernels.device import gather_rows

        assert isinstance(source.value, Tensor)
        self._source, self._gather_rows = source, gather_rows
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
            self._offsets = torch.from_numpy(offsets).to(device)

    def read(self, ids: Tensor, allocate: Allocate) -> Rows:
        """The rows `ids`, which a kernel copies to the device."""
        return Rows([self.gather(ids.long(), None, None)])

    def gather(self, ids: Tensor, cached: Tensor | None, cache_indices: Tensor | None) -> Tensor:
        """The rows `ids`. Row i comes from `cached[cache_indices[i]]`, unless that index is -1."""
        source, count = self._source, ids.shape[0]
        out = torch.empty((count, *source.row_shape), dtype=source.dtype, device=ids.device)
        if count and self._words_per_row:
            cached_words = None if cached is None else cached.view(-1).view(self._word_dtype)
            out_words = out.view(-1).view(self._word_dtype)
            arrays = self._words, self._offsets, cached_words, cache_indices, ids, out_words
            sizes = count, self._stride, self._words_per_row, _BLOCK
            self._gather_rows[(_PROGRAMS,)](*arrays, *sizes, num_warps=_WARPS)
        return out.movedim(0, source.dim).contiguous() if source.dim else out


class CachedDeviceFeature(CachedFeature):
    """Reads through the feature cache, for ids on the device. `inner` reads what is not cached.

    Of a partly cached array, only a pinned one can use the cache, as one kernel then reads both.
    """

    def _read_with(
        self, held: ResidentRows, ids: Tensor, allocate: Allocate
    ) -> tuple[Rows, int | Tensor]:
        """The rows `ids`, and the number of cache hits: a tensor if the device counts them."""
        if held.is_whole:
            return Rows([held.merge(self.stream, [ids])]), ids.shape[0]
        if not isinstance(self.inner, PinnedFeature):
            return self.inner.read(ids, allocate), 0
        cache_indices = held.cache_indices_on(self.stream)
        rows = self.inner.gather(ids.long(), held.rows_on(self.stream), cache_indices)
        # The count travels to the host, and is read once the stream has got that far.
        hits = torch.empty((), dtype=torch.int64, device="cpu", pin_memory=True)
        hits.copy_((cache_indices.index_select(0, ids) >= 0).sum(), non_blocking=True)
        return Rows([rows]), hits
