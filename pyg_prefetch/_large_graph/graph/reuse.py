"""Lets the loaders on one graph share its sorted edges, and all else that is made from them.

Inputs are recognised by their content. So the graphs of a split share one result even if each has
its own copy of the edges, and no edit goes unseen, not even one through NumPy. A result is held
weakly, and freed with its last loader. It must never be written to, nor be one of the user's.
"""

import weakref
from collections.abc import Callable, Hashable

import numpy as np
import torch
from torch import Tensor

from ..._memo import content_hash

_KERNEL_FROM = 1 << 15  # entries. A smaller array is not worth loading a kernel for

_results: dict[Hashable, list[weakref.ref[Tensor]]] = {}


def made_once(make: Callable[[], list[Tensor]], *inputs: Hashable) -> list[Tensor]:
    """What `make` gives, or what it gave for equal `inputs` if that is still in use."""
    key = tuple(_content_of(each) if isinstance(each, Tensor) else each for each in inputs)
    if arrays := _recall(key):
        return arrays
    # Dead entries go here, and not in a callback of their references, which could lose a Ctrl-C.
    for old_key, references in list(_results.items()):
        if references[0]() is None:
            _results.pop(old_key, None)
    arrays = make()
    _results[key] = [weakref.ref(array) for array in arrays]
    return arrays


def is_reusable(array: Tensor) -> bool:
    """Whether this very tensor came from `made_once`, so that it is safe to keep without a copy."""
    return any(reference() is array for result in list(_results.values()) for reference in result)


def deduplicated(array: Tensor) -> Tensor:
    """An equal array that another loader uses already, or else `array`."""
    return array if is_reusable(array) else made_once(lambda: [array], array)[0]


def _recall(key: Hashable) -> list[Tensor]:
    references = _results.get(key, [])
    alive = [array for reference in references if (array := reference()) is not None]
    return alive if len(alive) == len(references) else []


def _content_of(array: Tensor) -> Hashable:
    """A key for a host array of 32 or 64 bits an entry."""
    if array.numel() < _KERNEL_FROM:
        return array.shape, array.dtype, content_hash(array)

    from ..._kernels.sort import hashing_kernel

    bits = np.from_dlpack(array.view(torch.int64) if array.is_floating_point() else array)
    return array.shape, array.dtype, hashing_kernel(bits.dtype.name)(bits.reshape(-1))
