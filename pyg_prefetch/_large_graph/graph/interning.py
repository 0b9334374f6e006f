"""Lets topologies share their large arrays, so that several loaders on a graph hold one copy.

It works as `sys.intern` does for strings. An interned array is held weakly, so it is freed with the
last loader that uses it. It is never written to, and is never one of the user's, who could edit it.
"""

import torch
from torch import Tensor

from ..._weak import WeakList

_SMALLEST = 1 << 15  # entries. A smaller array is not worth looking for

_arrays: WeakList[Tensor] = WeakList()


def is_interned(array: Tensor) -> bool:
    """Whether this very tensor has been interned, so that it is safe to keep without a copy."""
    return any(other is array for other in _arrays)


def interned(array: Tensor) -> Tensor:
    """An interned array that equals `array`, or else `array` itself, which is then interned."""
    if array.numel() < _SMALLEST or is_interned(array):
        return array
    for other in _arrays:
        if _can_replace(other, array):
            return other
    _arrays.add(array)
    return array


def _can_replace(other: Tensor, array: Tensor) -> bool:
    """Whether `other` equals `array`, and is in shared memory if `array` is."""
    if (other.shape, other.dtype) != (array.shape, array.dtype):
        return False
    if array.is_shared() and not other.is_shared():
        return False
    if array.dtype == torch.float64:  # bit for bit, as the checksums in saved states see them
        return torch.equal(other.view(torch.int64), array.view(torch.int64))
    return torch.equal(other, array)
