"""The iterator that users hold. Its threads do not refer to it, so dropping it stops them.

The pipeline gives it *items*, each a batch that lacks only the stages at hand-over. An item's
*route* holds what it shares with the rest of its epoch: the stages, and the `stats`.
"""

import os
import weakref
from collections.abc import Iterator
from concurrent.futures import CancelledError
from functools import partial
from time import perf_counter
from typing import Any

from ._back_ends import add_replacement_hint
from ._dataloaders import length_of, without_restarting
from ._paths.choose import open_epoch
from ._paths.context import Context
from ._paths.path import Destination
from ._prefetch.background import wait_for_background_threads
from ._prefetch.cores import unbind_thread
from ._prefetch.pipeline import Item, Pipeline, RoutedEpoch
from ._prefetch.thread_modes import ThreadModes
from ._prefetch.transfer import Transfer
from ._stats import add, start_counts


class Iteration(Iterator[Any]):
    """One `for` loop over a wrapper: a single epoch, or with `forever` one after the other."""

    def __init__(self, context: Context, destination: Destination, forever: bool) -> None:
        began = perf_counter()
        loader, transfer = context.loader, destination.transfer
        timeout = context.options.lock_timeout
        wait_for_background_threads(loader, timeout)
        transfer.open()
        progress = context.progress
        resumed = progress.prepare_epoch()
        if forever:  # `cycle()` calls the index sampler's `set_epoch` for the first epoch too
            progress.counter.set(progress.counter.number)
        try:
            path, first = open_epoch(context, destination, overlaps_previous=False)
        except ImportError as error:
            add_replacement_hint(error)
            raise
        epochs = _endless_epochs(first, resumed, context, destination) if forever else iter([first])

        self._context = context
        self._stats = context.stats = first.route.stats
        if not resumed:  # a loaded position lasts until the first batch
            progress.restart(first.epoch.start)
        self._epoch_began: float | None = None
        self._items: Iterator[Item] | None = None  # None once it is closed
        self._pipeline = Pipeline(path.decision.threads, partial(_enter_thread, transfer), timeout)
        self._finalizer = weakref.finalize(self, _stop, self._pipeline, transfer, os.getpid())
        if depth := path.decision.background_depth:
            length = length_of(loader) if forever else None
            within = ThreadModes(transfer).run
            self._items = self._pipeline.in_background(epochs, loader, depth, length, within)
        else:
            self._items = self._pipeline.here(epochs)
        add(self._stats, start_counts(perf_counter() - began))

    def __next__(self) -> Any:
        """Hands the next batch over, and updates the `stats` and the epoch position."""
        items = self._items
        if items is None:
            raise StopIteration
        start = perf_counter()
        if self._epoch_began is None:  # `iter` counts, but not the time between it and this call
            self._epoch_began = start - self._stats.epoch_seconds
        try:
            item = next(items, None)
            if item is not None and item.route.at_hand_over:
                item.run(item.route.at_hand_over)
        except BaseException as error:
            if self._pipeline.timeout.ran_out(error):
                raise  # the batch is still on its way, and the next call waits again
            if self._items is None and isinstance(error, CancelledError):
                raise StopIteration from None  # closed from another thread
            add_replacement_hint(error)
            items = item = None  # the traceback must not keep the loader's workers alive
            self.close()
            raise

        if item is not None and item.route.stats is not self._stats:  # the next epoch of a cycle
            self._stats.epoch_seconds = start - self._epoch_began
            self._stats, self._epoch_began = item.route.stats, start
        stats, throttled_before = self._stats, self._stats.throttle_seconds
        if item is not None:
            item.count_as_delivered()
        end = perf_counter()
        stats.wait_seconds += end - start - (stats.throttle_seconds - throttled_before)
        stats.epoch_seconds = end - self._epoch_began

        if item is None:
            if self._items is not None:  # the epoch has ended, and was not cut short by `close`
                self._context.progress.latest = None
            self.close()
            raise StopIteration
        self._context.stats = stats
        self._context.progress.advance(item.position)
        batch, item.value = item.value, None
        return batch

    def close(self) -> None:
        """Stops the work in flight. It is safe to call again, and from any thread."""
        items, self._items = self._items, None
        # Not by calling the finalizer, which must still run if Ctrl-C cuts this short.
        if pending := self._finalizer.peek():
            _, stop, arguments, _ = pending
            stop(*arguments)
            self._finalizer.detach()
        del items  # only now, so that the loader's iterator is finalised on this thread


def _endless_epochs(
    routed: RoutedEpoch, resumed: bool, context: Context, destination: Destination
) -> Iterator[RoutedEpoch]:
    """The epochs of `cycle()`: `routed`, and then new ones, each after a call of `set_epoch`."""
    counter = context.progress.counter
    while True:
        epoch = routed.epoch
        epoch.values = _not_empty(epoch.values, may_be_empty=resumed)
        yield routed
        resumed = False
        counter.set(counter.number + 1)
        _, routed = open_epoch(context, destination, overlaps_previous=True)


def _not_empty(values: Iterator[object], may_be_empty: bool) -> Iterator[object]:
    """Yields `values`, and raises if there are none, since `cycle()` would then spin for ever.

    A resumed epoch `may_be_empty`: its state may have been saved after its last batch.
    """
    for value in without_restarting(values):
        may_be_empty = True
        yield value
    if not may_be_empty:
        raise ValueError(
            "cycle() needs a batch in every epoch, but the wrapped loader is empty "
            "(or is an iterator that can be read only once)"
        )


def _enter_thread(transfer: Transfer) -> None:
    """Lets a new thread of ours run on any of the process's cores, and sets its GPU."""
    unbind_thread()
    transfer.enter_thread()


def _stop(pipeline: Pipeline, transfer: Transfer, pid: int) -> None:
    """Ends an iteration's threads and copies, unless this is a fork, which has neither."""
    if pid == os.getpid():
        pipeline.stop()
        transfer.close()
