"""Clones the tensors and NumPy arrays of a batch that would otherwise reach the user as they are.

Those are still the loader's memory. It may refill them while we read ahead, and a `transform` that
works in place would edit the user's data.
"""

from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, default_collate
from torch_geometric.loader.dataloader import Collater

from .._callers import OURS
from .containers import ATOMS, classify

# A `DataLoader` of these packages yields what its workers or its `collate_fn` have made.
_PLAIN_LOADERS = ("torch", "torchdata", "torch_geometric", "accelerate", OURS)


def makes_fresh_batches(loader: object) -> bool:
    """Whether every batch lies in new memory, because a worker or a known collation has made it."""
    if not isinstance(loader, DataLoader):
        return False
    if type(loader).__iter__.__module__.partition(".")[0] not in _PLAIN_LOADERS:
        return False
    collate_fn = getattr(loader, "collate_fn", None)
    is_collated = collate_fn is default_collate or type(collate_fn) is Collater
    return is_collated or getattr(loader, "num_workers", 0) > 0


def clone_batch(
    batch: object, skip: Callable[[Tensor], bool] | None = None, keep: Collection[str] = ()
) -> Any:
    """Returns a copy of `batch` with tensors and arrays of its own.

    A tensor that requires grad is never cloned, since the optimiser may yet change it.

    Args:
        batch: Any batch. It is not changed.
        skip: Says which tensors need no clone, as moving them will copy them anyway.
        keep: The keys that are not moved. `skip` does not apply under them, nor inside an object
            that has its own `.to`, which may leave any tensor where it is.
    """
    return _clone(batch, skip, keep, {})


def _clone(
    obj: Any,
    skip: Callable[[Tensor], bool] | None,
    keep: Collection[str],
    seen: dict[object, tuple[object, object]],
) -> object:
    """`seen` has each object met so far and its clone, so that a shared one stays shared."""
    if type(obj) in ATOMS:
        return obj
    name = id(obj), skip
    if name in seen:
        return seen[name][1]
    if isinstance(obj, torch.nn.Module) or (isinstance(obj, Tensor) and obj.requires_grad):
        return obj

    split, moves_itself = classify(type(obj))
    if split is not None:
        seen[name] = obj, obj  # a child's reference back to `obj` stays as it is
        keys, children, make = split(obj)
        for position, child in enumerate(children):
            may_stay = moves_itself or (keep and keys[position] in keep)
            children[position] = _clone(child, None if may_stay else skip, keep, seen)
        clone = make(children)
    elif isinstance(obj, np.ndarray):
        clone = obj.copy(order="K")
    elif isinstance(obj, Tensor) and not (skip and skip(obj)):
        clone = obj.clone()
    else:
        return obj
    seen[name] = obj, clone
    return clone
