"""Allocates host memory for batches, and moves large feature tensors onto huge pages.

Gathering rows is bound by page faults and TLB misses, not by copying. Reusing a batch's memory
avoids the first, and huge pages reduce the second.
"""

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

# Returns an uninitialised host tensor, given its purpose, shape and dtype. The purpose is any value
# that stays the same from batch to batch, such as an attribute's name.
Allocate = Callable[[Hashable, Sequence[int], torch.dtype], Tensor]

_MIN_RECYCLED_BYTES = 128 << 10  # malloc reuses smaller blocks itself, but unmaps larger ones
_CACHE_LINE = 64
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by size
_HUGE_PAGE = 2 << 20
_MADV_COLLAPSE = 25  # Linux's advice to move a range onto huge pages now

# This file has a 64-bit entry for each page of the process, with these bits among others.
_PAGE_MAP = "/proc/self/pagemap"
_PRESENT = 1 << 63
_FILE_OR_SHARED = 1 << 61
_EXCLUSIVE = 1 << 56


def allocate_pageable(purpose: Hashable, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Allocates a fresh, pageable host tensor. This is the simplest `Allocate`."""
    return torch.empty(shape, dtype=dtype, device="cpu")


class Recycler:
    """Allocates host tensors in blocks, and reuses a block once every tensor on it is gone.

    Each tensor is made from a NumPy view of its block, the loan, which the tensor's storage keeps
    alive. A dead weak reference to the loan thus means that the block is free, however many views
    of the tensor the user has made. `allocate` checks those references: a finalizer would be
    simpler, but a Ctrl-C that arrives inside one is lost.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        # For each purpose, its blocks from oldest to newest, each with a reference to its loan.
        self._lent: dict[Hashable, list[tuple[np.ndarray, weakref.ref[np.ndarray]]]] = {}

    def allocate(
        self, spares: int, purpose: Hashable, shape: Sequence[int], dtype: torch.dtype
    ) -> Tensor:
        """Returns an uninitialised tensor, and remembers the latest `spares` blocks per purpose.

        With `spares` bound, this is an `Allocate`.
        """
        size = math.prod(shape) * dtype.itemsize
        if size < _MIN_RECYCLED_BYTES:
            return allocate_pageable(purpose, shape, dtype)
        with self._lock:
            lent = self._lent.setdefault(purpose, [])
            free = [index for index, (_, loan) in enumerate(lent) if loan() is None]
            block = None
            if free:
                block, _ = lent.pop(free[-1])
            if block is None or not size + _CACHE_LINE <= len(block) <= 2 * size:
                # NumPy asks for huge pages. The headroom costs nothing until a batch needs it.
                headroom = size // 4
                block = np.empty(size + headroom + _CACHE_LINE, np.uint8)
            start = -block.ctypes.data % _CACHE_LINE  # the first aligned byte
            loan = block[start : start + size]
            lent += [(block, weakref.ref(loan))]
            del lent[:-spares]
        storage = torch.from_numpy(loan).untyped_storage()
        tensor = allocate_pageable(purpose, (0,), dtype)
        tensor.set_(storage, 0, shape)  # type: ignore[call-overload]
        return tensor


def prefer_huge_pages(tensor: Tensor) -> None:
    """Moves a large tensor onto huge pages, at the same address. Only a hint, so it may fail."""
    storage = tensor.untyped_storage()
    if not (tensor.is_cpu and storage.nbytes() >= 16 * _HUGE_PAGE):
        return
    # Only the whole huge pages that lie inside the storage can be moved.
    first_byte = storage.data_ptr()
    start = (first_byte + _HUGE_PAGE - 1) // _HUGE_PAGE * _HUGE_PAGE
    end = (first_byte + storage.nbytes()) // _HUGE_PAGE * _HUGE_PAGE
    size = end - start
    if is_private_memory(start, size):
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), _MADV_COLLAPSE)


def is_private_memory(start: int, size: int) -> bool:
    """Returns whether a range of addresses is in RAM, and shared with no file or other process.

    Moving a mapped file onto huge pages would read all of it, and moving pages that a fork shares
    would copy them. The answer rests on about 16 evenly spaced pages.
    """
    if sys.platform != "linux" or not os.access(_PAGE_MAP, os.R_OK):
        return False
    with open(_PAGE_MAP, "rb", buffering=0) as page_map:
        for address in range(start, start + size, size // 16):
            page = address // mmap.PAGESIZE
            entry = int.from_bytes(os.pread(page_map.fileno(), 8, 8 * page), sys.byteorder)
            if entry & _FILE_OR_SHARED or not (entry & _PRESENT and entry & _EXCLUSIVE):
                return False
    return True


def address_of(tensor: Tensor) -> int:
    """The address at which a numba kernel finds a tensor. A device's would crash the process."""
    if not tensor.is_cpu:
        raise RuntimeError(f"A kernel on the host was given a tensor on {tensor.device}")
    return tensor.data_ptr()


def raw_dtype(dtype: torch.dtype) -> torch.dtype:
    """The integer dtype of the same size, in which rows of any dtype can be copied bit for bit."""
    return _INTEGERS.get(dtype.itemsize, dtype)
