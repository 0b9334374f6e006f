"""Keeps a graph's memory in place while threads read it.

Starting a worker by spawn or forkserver pickles the graph, which moves its tensors to shared
memory and frees the old. That must not happen under a thread that is gathering from them.
"""

import io
import os
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from multiprocessing.reduction import ForkingPickler
from typing import TypeVar

from torch import Tensor, UntypedStorage

from .._pipeline.weak import WeakList

T = TypeVar("T")

_guards: WeakList["Guard"] = WeakList()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_guards.clear)


class Guard:
    """None of `tensors` moves while a thread holds its `lock()`."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self._tensors = tensors
        self._gate = threading.RLock()
        self._locks: dict[int, threading.RLock] = {}  # one per thread, so they never contend
        _guards.add(self)

    def lock(self) -> threading.RLock:
        thread = threading.get_ident()
        if thread not in self._locks:
            with self._gate:
                self._locks[thread] = threading.RLock()
        return self._locks[thread]

    def exclude_readers(self, storage: UntypedStorage, stack: ExitStack) -> None:
        if any(t.untyped_storage().data_ptr() == storage.data_ptr() for t in self._tensors):
            stack.enter_context(self._gate)
            for lock in list(self._locks.values()):
                stack.enter_context(lock)


def guard_pickling() -> None:
    """Puts the guards in front of whichever reducer is registered for storages."""
    reduce = ForkingPickler(io.BytesIO()).dispatch_table[UntypedStorage]
    if getattr(reduce, "func", None) is not _reduce:
        ForkingPickler.register(UntypedStorage, partial(_reduce, reduce))


def _reduce(reduce: Callable[[UntypedStorage], T], storage: UntypedStorage) -> T:
    with ExitStack() as stack:
        for guard in () if storage.is_shared() else _guards:
            guard.exclude_readers(storage, stack)
        return reduce(storage)
