"""The iterator that users hold. Its threads do not refer to it, so dropping it stops them."""

import weakref
from collections.abc import Iterator
from concurrent.futures import CancelledError
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from ._item import Item
from ._pipeline import WaitTimeoutError
from ._stages import Stages
from ._stats import Stats
from ._workers import stop


@dataclass
class Progress:
    """What a loader's iterators have delivered last."""

    stats: Stats
    position: Any = None


class Iteration(Iterator[Any]):
    def __init__(self, stages: Stages, progress: Progress, forever: bool) -> None:
        self._stop = weakref.finalize(self, stop, stages.crews)
        self._stages, self._progress = stages, progress
        self._items: Iterator[Item] | None = None
        self._began: float | None = None
        try:
            epoch, self._items = stages.start(forever)
        except BaseException:
            self.close()
            raise
        self._stats = progress.stats = epoch.stats
        progress.position = epoch.start

    def __next__(self) -> Any:
        items = self._items
        if items is None:
            raise StopIteration
        start = perf_counter()
        if self._began is None:
            self._began = start
        try:
            item = next(items, None)
            batch = None if item is None else self._stages.deliver(item)
        except BaseException as error:
            if isinstance(error, WaitTimeoutError) and error.workers in self._stages.crews:
                raise  # the batch is still on its way, and the next call waits again
            if self._items is None and isinstance(error, CancelledError):
                raise StopIteration from None  # closed from another thread
            del items  # the traceback must not keep the loader's workers alive
            self.close()
            raise
        if item is not None and item.stats is not self._stats:
            self._stats.epoch_seconds = start - self._began
            self._stats, self._began = item.stats, start
        stats, end = self._stats, perf_counter()
        stats.wait_seconds += end - start
        stats.epoch_seconds = end - self._began
        if item is None:
            self._progress.position = None
            self.close()
            raise StopIteration
        item.settle()
        self._progress.stats, self._progress.position = stats, item.position
        return batch

    def close(self) -> None:
        """Stops the work in flight. Safe to call again, and from any thread."""
        items, self._items = self._items, None
        self._stop()
        del items  # only now, so that the loader's iterator is finalised on this thread
