"""A weak collection that never loses a Ctrl-C, to keep track of live queues, threads and such."""

import weakref
from collections.abc import Iterator
from typing import Generic, TypeVar

T = TypeVar("T")


class WeakList(Generic[T]):
    """Lists objects in the order added, without keeping them alive. Any thread may use it.

    `weakref.WeakSet` runs a Python callback when a member dies, and a Ctrl-C that arrives inside
    such a callback is printed and ignored. This class has no callbacks: `add` drops the dead.
    """

    def __init__(self) -> None:
        # A dict serves as an ordered set. Loops go over a copy, as another thread may add to it.
        self._references: dict[weakref.ref[T], None] = {}

    def add(self, member: T) -> None:
        """Adds `member`, and drops the references to those that have died."""
        for reference in list(self._references):
            if reference() is None:
                self._references.pop(reference, None)
        self._references[weakref.ref(member)] = None

    def clear(self) -> None:
        """Forgets all members."""
        self._references.clear()

    def __iter__(self) -> Iterator[T]:
        references = list(self._references)
        return iter([member for reference in references if (member := reference()) is not None])
