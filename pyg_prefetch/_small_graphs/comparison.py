"""Two comparisons: a strict one of our batches with PyG's, and a lenient one for `pack`."""

from collections.abc import Mapping
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import _internals as internals
from .._prefetch.tree import BatchTree
from .schema import AnyGraph, CannotJoinError


def check_against_pyg(ours: AnyGraph, expected: AnyGraph) -> None:
    """Raises `CannotJoinError` unless a batch that we have joined is PyG's, bit for bit.

    The private records that `to_data_list` reads must agree too. The collator checks the first
    batch of each schema in this way, before it trusts itself with the rest.
    """
    if not _is_exact_copy(internals.batch_state(ours), internals.batch_state(expected)):
        raise CannotJoinError("a batch that was made both ways differed from PyG's own")


def have_equal_contents(a: Any, b: Any) -> bool:
    """Whether two values hold equal tensors, arrays, numbers and strings.

    `pack` uses this to notice a random transform, or a private attribute that it would lose. A
    false alarm would refuse a good data set. So two objects of the same class count as
    equal if we have no sure way to compare that class.
    """
    if type(a) is not type(b):
        return False
    if isinstance(a, Tensor):
        # A sparse tensor has several dense parts.
        parts_of_a, parts_of_b = BatchTree(a).tensors, BatchTree(b).tensors
        return a.shape == b.shape and all(map(_have_same_bits, parts_of_a, parts_of_b))
    if isinstance(a, np.ndarray) and a.dtype != object:
        return bool(a.shape == b.shape and a.tobytes() == b.tobytes())
    if isinstance(a, Mapping):
        return a.keys() == b.keys() and all(have_equal_contents(a[key], b[key]) for key in a)
    if isinstance(a, (list, tuple)):
        return len(a) == len(b) and all(map(have_equal_contents, a, b))
    if isinstance(a, (Number, str, bytes)):
        return repr(a) == repr(b)  # so that NaN equals NaN
    return True


def _have_same_bits(a: Tensor, b: Tensor) -> bool:
    """Whether two dense tensors have the same dtype, shape and bits, so that NaN equals NaN."""
    if a.dtype != b.dtype or a.shape != b.shape:
        return False
    if a.numel() == 0:
        return True
    return torch.equal(_bytes_of(a), _bytes_of(b))


def _bytes_of(tensor: Tensor) -> Tensor:
    """The elements of a tensor that is not empty, as one row of bytes."""
    elements = tensor.detach().resolve_conj().resolve_neg().contiguous()
    # A single element counts as contiguous whatever its stride, which `view` would refuse.
    return elements.as_strided((elements.numel(),), (1,)).view(torch.uint8)


def _is_exact_copy(a: Any, b: Any) -> bool:
    """Whether two nests of lists and dicts have equal types, order, tensors, numbers and strings.

    Any other object must be the very same one in both.
    """
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if isinstance(a, Tensor):
        return _have_same_bits(a, b)
    if isinstance(a, dict):
        return _is_exact_copy(list(a.items()), list(b.items()))
    if isinstance(a, (list, tuple)):
        return len(a) == len(b) and all(map(_is_exact_copy, a, b))
    return isinstance(a, (Number, str)) and bool(a == b)
