"""Questions to, and altered copies of, the user's loader. The loader itself is never changed."""

import copy
import inspect
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from torch.utils.data import DataLoader

from .callers import OURS
from .internals import forget_workers

T = TypeVar("T")


def has_state(loader: object) -> bool:
    return all(hasattr(loader, name) for name in ("state_dict", "load_state_dict"))


def length_of(loader: Any) -> int | None:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):  # the two ways in which loaders say "unknown"
        return None


def samplers_of(loader: object) -> list[Any]:
    """The distinct objects that decide the order of an epoch."""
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


def altered(loader: T, **changes: Any) -> T:
    """A shallow copy of `loader` with other attributes, even those that torch freezes."""
    clone = copy.copy(loader)
    state = vars(clone)
    for name, value in state.items():
        if inspect.ismethod(value) and value.__self__ is loader:  # PyG's `collate_fn`
            state[name] = value.__func__.__get__(clone)
    state.update(changes)
    if isinstance(clone, DataLoader):
        forget_workers(clone)
    return clone


class EpochCounter:
    """The number that the loader's samplers were last given with `set_epoch`."""

    def __init__(self, loader: object) -> None:
        self.resumed = False  # whether the loader has just been given a saved state
        self._loader, self._number = loader, 0

    @property
    def number(self) -> int:
        numbers = (getattr(s, "epoch", None) for s in samplers_of(self._loader))
        return next((n for n in numbers if isinstance(n, int)), self._number)

    def set(self, number: int) -> None:
        self._number = number
        for sampler in samplers_of(self._loader):
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(number)


def overridden(loader: object, base: type, names: Iterable[str]) -> str | None:
    """The first of `names` that the loader's class, or the loader itself, has from the user."""
    for name in names:
        own = vars(loader).get(name, getattr(type(loader), name))
        function = getattr(own, "__func__", own)
        is_ours = getattr(function, "__module__", "").partition(".")[0] == OURS
        if function is not getattr(base, name) and not is_ours:
            return name
    return None


def only_next(values: Iterator[T]) -> Iterator[T]:
    """Some loaders and samplers are their own iterators, and start again on a second `iter`."""
    end = object()
    while (value := next(values, end)) is not end:
        yield value  # type: ignore[misc]
