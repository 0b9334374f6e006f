"""A weak collection without callbacks."""

import weakref
from collections.abc import Iterator
from typing import Generic, TypeVar

T = TypeVar("T")


class WeakList(Generic[T]):
    """Safe on any thread. `WeakSet` runs Python code when a member dies, which swallows Ctrl-C."""

    def __init__(self) -> None:
        self._refs: dict[weakref.ref[T], None] = {}

    def add(self, member: T) -> None:
        for ref in list(self._refs):
            if ref() is None:
                self._refs.pop(ref, None)
        self._refs[weakref.ref(member)] = None

    def clear(self) -> None:
        self._refs.clear()

    def __iter__(self) -> Iterator[T]:
        return iter([member for ref in list(self._refs) if (member := ref()) is not None])
