"""Inspects the user's loader, and makes altered copies of it. The loader is never changed."""

import copy
import inspect
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader

from ._callers import OURS
from ._internals import forget_workers

T = TypeVar("T")


def has_state(loader: object) -> bool:
    """Returns whether `loader` saves and loads its own epoch position, like StatefulDataLoader."""
    return all(hasattr(loader, name) for name in ("state_dict", "load_state_dict"))


def length_of(loader: Any) -> int | None:
    """Returns `len(loader)`, or None if the loader does not know its length."""
    try:
        return len(loader)
    except (TypeError, NotImplementedError, ValueError):  # the ways to say "unknown"
        return None


def index_samplers_of(loader: object) -> list[Any]:
    """The loader's distinct index samplers and batch samplers, nested ones included."""
    found: dict[int, Any] = {}
    owners = [loader]
    while owners:
        owner = owners.pop()
        for name in ("sampler", "batch_sampler"):
            sampler = getattr(owner, name, None)
            if sampler is not None and id(sampler) not in found:
                found[id(sampler)] = sampler
                owners.append(sampler)
    return list(found.values())


def has_only_torch_samplers(loader: object) -> bool:
    """Whether all index samplers are torch's, which use no global RNG after the first batch."""
    modules = (type(sampler).__module__ for sampler in index_samplers_of(loader))
    return all(module.startswith("torch.") for module in modules)


def own_generators(loader: object) -> list[torch.Generator]:
    """Returns the generators that the user gave to `loader` and to its index samplers."""
    owners = (loader, *index_samplers_of(loader))
    found = (getattr(owner, "generator", None) for owner in owners)
    return [generator for generator in found if isinstance(generator, torch.Generator)]


def altered_copy(loader: T, **changes: Any) -> T:
    """A shallow copy with other attributes, even those that torch freezes. It has no workers."""
    clone = copy.copy(loader)
    state = vars(clone)
    for name, value in state.items():
        # PyG's loaders keep a method of their own as `collate_fn`. It must be bound to the copy.
        if inspect.ismethod(value) and value.__self__ is loader:
            state[name] = value.__func__.__get__(clone)
    state.update(changes)
    if isinstance(clone, DataLoader):
        forget_workers(clone)
    return clone


class EpochCounter:
    """Reads and sets the epoch number of a loader's index samplers, as `set_epoch` takes it.

    A `DistributedSampler` shuffles by that number, so `cycle` advances it and a state holds it.
    """

    def __init__(self, loader: object) -> None:
        self._loader = loader
        self._last_set = 0

    @property
    def number(self) -> int:
        """The `epoch` of the first index sampler that has one, or else the number last set."""
        for sampler in index_samplers_of(self._loader):
            epoch = getattr(sampler, "epoch", None)
            if isinstance(epoch, int):
                return epoch
        return self._last_set

    def set(self, number: int) -> None:
        """Calls `set_epoch(number)` on every index sampler that has the method."""
        self._last_set = number
        for sampler in index_samplers_of(self._loader):
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(number)


def first_overridden(loader: object, base: type, names: Iterable[str]) -> str | None:
    """Returns the first of the methods `names` that the user has replaced, or None.

    A method counts as replaced, in a subclass or on `loader` itself, if it is neither that of
    `base` nor one of this package. The faster paths would bypass it, so they must not be taken.
    """
    for name in names:
        method = vars(loader).get(name, getattr(type(loader), name))
        function = getattr(method, "__func__", method)
        is_ours = getattr(function, "__module__", "").partition(".")[0] == OURS
        if function is not getattr(base, name) and not is_ours:
            return name
    return None


def without_restarting(values: Iterator[T]) -> Iterator[T]:
    """Yields the rest of `values` without calling `iter` on it, as a `for` loop would.

    Some loaders and index samplers are their own iterators, and start again on a second `iter`.
    """
    end = object()
    while (value := next(values, end)) is not end:
        yield value  # type: ignore[misc]
