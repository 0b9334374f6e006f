"""Host memory for batches. Gathering is bound by page faults and TLB misses, not by copying."""

import ctypes
import math
import mmap
import os
import sys
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence

import numpy as np
import torch
from torch import Tensor

# (what it is for, shape, dtype) -> an uninitialised host tensor
Allocate = Callable[[Hashable, Sequence[int], torch.dtype], Tensor]

_WORTH_REUSING = 128 << 10  # malloc maps and unmaps larger blocks afresh
_HUGE_PAGE = 2 << 20
_MADV_COLLAPSE = 25
_PAGE_MAP = "/proc/self/pagemap"
_PRESENT, _FILE_OR_SHARED, _EXCLUSIVE = 1 << 63, 1 << 61, 1 << 56


def plain(purpose: Hashable, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu")


class Recycler:
    """Reuses a block once every tensor on it is gone. It looks, as a finalizer swallows Ctrl-C."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._lent: dict[Hashable, list[tuple[np.ndarray, weakref.ref[np.ndarray]]]] = {}

    def allocate(
        self, spares: int, purpose: Hashable, shape: Sequence[int], dtype: torch.dtype
    ) -> Tensor:
        """Remembers the latest `spares` blocks for each purpose."""
        size = math.prod(shape) * dtype.itemsize
        if size < _WORTH_REUSING:
            return plain(purpose, shape, dtype)
        with self._lock:
            lent = self._lent.setdefault(purpose, [])
            free = [i for i, (_, loan) in enumerate(lent) if loan() is None]
            block = lent.pop(free[-1])[0] if free else None
            if block is None or not size + 64 <= len(block) <= 2 * size:
                # NumPy asks for huge pages. The headroom costs nothing until a batch needs it.
                block = np.empty(size + size // 4 + 64, np.uint8)
            start = -block.ctypes.data % 64
            loan = block[start : start + size]  # the tensor's storage keeps this view alive
            lent[:] = [*lent, (block, weakref.ref(loan))][-spares:]
        storage = torch.from_numpy(loan).untyped_storage()
        return plain(purpose, (0,), dtype).set_(storage, 0, shape)  # type: ignore[call-overload,no-any-return]

    def clear(self) -> None:
        self._lent = {}


def prefer_huge_pages(tensor: Tensor) -> None:
    """Moves a large tensor onto huge pages, at the same address. Only a hint, so it may fail."""
    storage = tensor.untyped_storage()
    if not (tensor.is_cpu and storage.nbytes() >= 16 * _HUGE_PAGE):
        return
    start = storage.data_ptr() + -storage.data_ptr() % _HUGE_PAGE
    size = (storage.data_ptr() + storage.nbytes() - start) // _HUGE_PAGE * _HUGE_PAGE
    if is_ours_alone(start, size):
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), _MADV_COLLAPSE)


def is_ours_alone(start: int, size: int) -> bool:
    """Moving a mapped file would read it whole, and moving pages that a fork shares copies them."""
    if sys.platform != "linux" or not os.access(_PAGE_MAP, os.R_OK):
        return False
    with open(_PAGE_MAP, "rb", buffering=0) as pages:
        samples = (address // mmap.PAGESIZE for address in range(start, start + size, size // 16))
        entries = [os.pread(pages.fileno(), 8, 8 * page) for page in samples]
    mask = _PRESENT | _FILE_OR_SHARED | _EXCLUSIVE
    return all(int.from_bytes(e, sys.byteorder) & mask == _PRESENT | _EXCLUSIVE for e in entries)
