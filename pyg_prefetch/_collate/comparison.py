"""Compares one of our batches with PyG's own, bit for bit."""

from numbers import Number
from typing import Any

import torch
from torch import Tensor

from .._compat import internals
from .schema import AnyGraph, CannotJoinError


def check_against_pyg(ours: AnyGraph, expected: AnyGraph) -> None:
    """Raises `CannotJoinError` unless the batches agree, in their private records too."""
    if not _is_exact_copy(internals.batch_state(ours), internals.batch_state(expected)):
        raise CannotJoinError("a batch that was made both ways differed from PyG's own")


def have_same_bits(a: Tensor, b: Tensor) -> bool:
    """Whether two dense tensors have the same dtype, shape and bits, so that NaN equals NaN."""
    if a.dtype != b.dtype or a.shape != b.shape:
        return False
    if a.numel() == 0:
        return True
    return torch.equal(_bytes_of(a), _bytes_of(b))


def _bytes_of(tensor: Tensor) -> Tensor:
    """The elements of a tensor that is not empty, as one row of bytes."""
    elements = tensor.contiguous()
    # A single element counts as contiguous whatever its stride, which `view` would refuse.
    return elements.as_strided((elements.numel(),), (1,)).view(torch.uint8)


def _is_exact_copy(a: Any, b: Any) -> bool:
    """Whether two nests of lists and dicts have equal types, order, tensors and objects."""
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if isinstance(a, Tensor):
        return have_same_bits(a, b)
    if isinstance(a, dict):
        return _is_exact_copy(list(a.items()), list(b.items()))
    if isinstance(a, (list, tuple)):
        return len(a) == len(b) and all(map(_is_exact_copy, a, b))
    return isinstance(a, (Number, str)) and bool(a == b)
