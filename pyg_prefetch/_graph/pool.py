"""Lets topologies share their large arrays, so that several loaders on a graph hold one copy.

The pool holds each array weakly, so it is freed with the last loader that uses it. An array in the
pool is never written to, and is never one of the user's, who could edit it.
"""

import torch
from torch import Tensor

from .._pipeline.weak import WeakList

_SMALLEST = 1 << 15  # entries. A smaller array is not worth looking for

_arrays: WeakList[Tensor] = WeakList()


def is_pooled(array: Tensor) -> bool:
    """Whether this very tensor is in the pool."""
    return any(other is array for other in _arrays)


def pooled(array: Tensor) -> Tensor:
    """An array from the pool that equals `array`, or else `array`, which then joins the pool."""
    if array.numel() < _SMALLEST or is_pooled(array):
        return array
    for other in _arrays:
        if _can_replace(other, array):
            return other
    _arrays.add(array)
    return array


def _can_replace(other: Tensor, array: Tensor) -> bool:
    if (other.shape, other.dtype) != (array.shape, array.dtype):
        return False
    if array.is_shared() and not other.is_shared():
        return False
    if array.dtype == torch.float64:  # bit for bit, as the checksums in saved states see them
        return torch.equal(other.view(torch.int64), array.view(torch.int64))
    return torch.equal(other, array)
