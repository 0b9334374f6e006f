"""Keeps a graph's memory in place while threads read it.

Starting a worker by spawn or forkserver pickles the graph. That moves its tensors to shared memory
and frees the old memory, which must not happen under a thread that is gathering from it.

So a thread holds its lock of the graph's `PicklingGuard` while it reads. `guard_pickling` wraps the
function with which multiprocessing pickles a storage. For a guarded storage, the wrapper first
takes all of that guard's locks. This is the package's one global hook.

A storage that is mapped from a file does not move at all, as it may be larger than memory. The new
process maps the file too, and so has what a forked one would have.
"""

import io
import os
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from multiprocessing.reduction import ForkingPickler
from typing import Any

from torch import Tensor, UntypedStorage

from .._weak import WeakList
from .remapping import place_in_file

_guards: WeakList["PicklingGuard"] = WeakList()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_guards.clear)


class PicklingGuard:
    """A readers-writer lock over `tensors`: none moves while a thread holds its `lock()`."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self._tensors = tensors
        self._new_reader_lock = threading.RLock()  # needed to add an entry to `_locks`
        self._locks: dict[int, threading.RLock] = {}  # one per thread, so they never contend
        _guards.add(self)

    def lock(self) -> threading.RLock:
        """Returns the calling thread's lock, which it must hold while it reads the tensors."""
        thread = threading.get_ident()
        if thread not in self._locks:
            with self._new_reader_lock:
                self._locks[thread] = threading.RLock()
        return self._locks[thread]

    def exclude_readers(self, storage: UntypedStorage, stack: ExitStack) -> None:
        """Waits for all readers and keeps them out until `stack` exits, if `storage` is guarded."""
        address = storage.data_ptr()
        if any(tensor.untyped_storage().data_ptr() == address for tensor in self._tensors):
            stack.enter_context(self._new_reader_lock)
            for lock in list(self._locks.values()):
                stack.enter_context(lock)


def guard_pickling() -> None:
    """Wraps the reducer that is registered for storages, unless it is our wrapper already."""
    reduce = ForkingPickler(io.BytesIO()).dispatch_table[UntypedStorage]
    if getattr(reduce, "func", None) is not _reduce_guarded:
        ForkingPickler.register(UntypedStorage, partial(_reduce_guarded, reduce))


def _reduce_guarded(reduce: Callable[[UntypedStorage], Any], storage: UntypedStorage) -> Any:
    """Calls `reduce`, the earlier reducer, while no thread is reading `storage`."""
    if place := place_in_file(storage):
        return _part_of_file, (*place, storage.nbytes())
    with ExitStack() as stack:
        if not storage.is_shared():  # one that is in shared memory already does not move
            for guard in _guards:
                guard.exclude_readers(storage, stack)
        return reduce(storage)


def _part_of_file(whole: UntypedStorage, offset: int, size: int) -> UntypedStorage:
    guard_pickling()  # a rank may spawn workers of its own
    part: UntypedStorage = whole[offset : offset + size]
    return part
