"""Host memory for batches. Gathering is bound by page faults and TLB misses, not by copying."""

import ctypes
import math
import multiprocessing
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence

import numpy as np
import torch
from torch import Tensor

from .._staging import SMALL

# (what it is for, shape, dtype) -> an uninitialised host tensor
Allocate = Callable[[Hashable, Sequence[int], torch.dtype], Tensor]

_WORTH_REUSING = 128 << 10  # malloc maps and unmaps larger blocks afresh
_HUGE_PAGE = 2 << 20
_MADV_COLLAPSE = 25


def plain(purpose: Hashable, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu")


def pinned(purpose: Hashable, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """From torch's caching host allocator. Small tensors are packed later, so they stay plain."""
    large = math.prod(shape) * dtype.itemsize > SMALL
    return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=large)


class Recycler:
    """Reuses a block once every tensor on it is gone, keeping up to `spares` per purpose."""

    def __init__(self, spares: int) -> None:
        self._spares = spares
        self._free: dict[Hashable, list[np.ndarray]] = defaultdict(list)

    def __call__(self, purpose: Hashable, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size < _WORTH_REUSING:
            return plain(purpose, shape, dtype)
        block = self._take(purpose, size + 64)
        start = -block.ctypes.data % 64
        loan = block[start : start + size]  # the tensor's storage keeps this view alive
        weakref.finalize(loan, _give_back, weakref.ref(self), purpose, block).atexit = False
        storage = torch.from_numpy(loan).untyped_storage()
        return plain(purpose, (0,), dtype).set_(storage, 0, shape)  # type: ignore[call-overload,no-any-return]

    def _take(self, purpose: Hashable, size: int) -> np.ndarray:
        try:
            block = self._free[purpose].pop()
        except IndexError:
            block = None
        if block is None or not size <= len(block) <= 2 * size:
            # NumPy asks for huge pages. The headroom costs nothing until a batch needs it.
            block = np.empty(size + size // 4, np.uint8)
        return block


def _give_back(owner: "weakref.ref[Recycler]", purpose: Hashable, block: np.ndarray) -> None:
    recycler = owner()
    if recycler is not None and len(recycler._free[purpose]) < recycler._spares:
        recycler._free[purpose].append(block)


def prefer_huge_pages(tensor: Tensor) -> None:
    """Moves a large tensor onto huge pages, at the same address. Only a hint, so it may fail."""
    storage = tensor.untyped_storage()
    # Only memory from torch's allocator: a mapped file would be read whole, and NumPy's arrays
    # are on huge pages already.
    ours = tensor.is_cpu and storage.resizable() and not storage.is_shared()
    if sys.platform != "linux" or not ours or storage.nbytes() < 16 * _HUGE_PAGE:
        return
    if multiprocessing.active_children():  # they would keep the old pages: a second copy
        return
    start = storage.data_ptr() + -storage.data_ptr() % _HUGE_PAGE
    size = (storage.data_ptr() + storage.nbytes() - start) // _HUGE_PAGE * _HUGE_PAGE
    ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), _MADV_COLLAPSE)
