"""The iterator that users hold. Its threads do not refer to it, so dropping it stops them."""

import os
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import Any

from ._compat.dataloaders import length_of, only_next
from ._compat.internals import profiler
from ._pipeline.background import wait_until_unread
from ._pipeline.cores import unbind_thread
from ._pipeline.item import Item, Route
from ._pipeline.pipeline import Pipeline, Run
from ._pipeline.steps import DeclinedError
from ._plan import Plan, Request, default_threads
from ._stats import Stats
from ._transfer.thread_modes import ThreadModes
from ._transfer.transfer import Transfer


@dataclass
class Progress:
    """What a loader's iterators have delivered last."""

    stats: Stats | None = None
    position: object = None


class Iteration(Iterator[Any]):
    def __init__(
        self,
        request: Request,
        planner: Callable[[Request], Plan],
        progress: Progress,
        forever: bool,
    ) -> None:
        loader, options, transfer, kept = request[:4]
        wait_until_unread(loader, options.patience)
        transfer.open()
        if forever:
            kept.counter.set(kept.counter.number)
        plan, first = _open(request, planner, follows=False)
        epoch, route = first
        runs = _forever(first, request, planner) if forever else iter([first])

        self._progress, self._stats = progress, route.stats
        progress.stats, progress.position = route.stats, epoch.start
        self._began: float | None = None
        self._items: Iterator[Item] | None = None
        self._pipeline = Pipeline(
            default_threads(request), partial(_enter, transfer), options.patience
        )
        self._stop = weakref.finalize(self, _stop, self._pipeline, transfer, os.getpid())
        if plan.background_depth:
            length, within = length_of(loader) if forever else None, ThreadModes(transfer).run
            depth = plan.background_depth
            self._items = self._pipeline.in_background(runs, loader, depth, length, within)
        else:
            self._items = self._pipeline.here(runs)

    def __next__(self) -> Any:
        items = self._items
        if items is None:
            raise StopIteration
        start = perf_counter()
        if self._began is None:
            self._began = start
        try:
            item = next(items, None)
            if item is not None and item.route.hand_over:
                item.run(item.route.hand_over)
        except BaseException as error:
            if self._pipeline.patience.ran_out(error):
                raise  # the batch is still on its way, and the next call waits again
            if self._items is None and isinstance(error, CancelledError):
                raise StopIteration from None  # closed from another thread
            items = item = None  # the traceback must not keep the loader's workers alive
            self.close()
            raise
        if item is not None and item.route.stats is not self._stats:
            self._stats.epoch_seconds = start - self._began
            self._stats, self._began = item.route.stats, start
        stats, throttled = self._stats, self._stats.throttle_seconds
        if item is not None:
            item.settle()
        end = perf_counter()
        stats.wait_seconds += end - start - (stats.throttle_seconds - throttled)
        stats.epoch_seconds = end - self._began
        if item is None:
            if self._items is not None:
                self._progress.position = None
            self.close()
            raise StopIteration
        self._progress.stats, self._progress.position = stats, item.position
        batch, item.value = item.value, None
        return batch

    def close(self) -> None:
        """Stops the work in flight. Safe to call again, and from any thread."""
        items, self._items = self._items, None
        # Not by calling the finalizer, which must still run if Ctrl-C cuts this short.
        if pending := self._stop.peek():
            _stop(*pending[2])
            self._stop.detach()
        del items  # only now, so that the loader's iterator is finalised on this thread


def _open(request: Request, planner: Callable[[Request], Plan], follows: bool) -> tuple[Plan, Run]:
    """Some obstacles show only on trying. The plan is then made again, knowing of them."""
    while True:
        plan = planner(request)
        try:
            for prepare in plan.setup:
                prepare()
        except DeclinedError as error:
            request = request._replace(declined=str(error))
        else:
            return plan, (plan.source(follows), Route(plan.steps, plan.stats, profiler))


def _forever(run: Run, request: Request, planner: Callable[[Request], Plan]) -> Iterator[Run]:
    counter = request.kept.counter
    while True:
        run[0].values = _not_empty(run[0].values, run[0].resumed)
        yield run
        counter.set(counter.number + 1)
        run = _open(request, planner, follows=True)[1]


def _not_empty(values: Iterator[object], may_be_empty: bool) -> Iterator[object]:
    for value in only_next(values):
        may_be_empty = True
        yield value
    if not may_be_empty:
        raise ValueError(
            "cycle() needs a batch in every epoch, but the wrapped loader is empty "
            "(or is an iterator that can be read only once)"
        )


def _enter(transfer: Transfer) -> None:
    unbind_thread()
    transfer.enter_thread()


def _stop(pipeline: Pipeline, transfer: Transfer, pid: int) -> None:
    if pid == os.getpid():  # a fork copies no threads, and cannot use the device
        pipeline.stop()
        transfer.close()
