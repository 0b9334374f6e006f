"""Keeps a graph's memory in place while threads read it.

Starting a worker by spawn or forkserver pickles the graph, which moves its tensors to shared
memory and frees the old. That must not happen under a thread that is gathering from them.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.multiprocessing.reductions import reduce_storage


class _Guard:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._changed = threading.Condition()
        self._readers = 0

    @contextmanager
    def reading(self) -> Iterator[None]:
        with self._changed:
            self._readers += 1
        try:
            yield
        finally:
            with self._changed:
                self._readers -= 1
                self._changed.notify_all()

    def reduce(self, storage: torch.UntypedStorage) -> Any:
        """torch's own reducer, at a moment when nothing reads."""
        if storage.device.type != "cpu" or storage.is_shared():
            return reduce_storage(storage)
        with self._changed:
            self._changed.wait_for(lambda: not self._readers)
            return reduce_storage(storage)


_guard = _Guard()
reading = _guard.reading
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_guard.reset)


def guard_pickling() -> None:
    ForkingPickler.register(torch.UntypedStorage, _guard.reduce)
