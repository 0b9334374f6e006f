"""The iterator that a `for` loop holds: it keeps a source's next few batches under way."""

import itertools
import os
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

from .._dataloaders import length_of, without_restarting
from .._source import Context, Source
from .._stats import add, start_counts
from .._weak import WeakList
from .background import Feed, Reader, ThreadModes, submit_reads, wait_for_background_threads
from .cores import unbind_thread
from .lookahead import Lookahead, Timeout
from .task import Task
from .threads import Job, ThreadPool
from .transfer import Transfer

# The user's code may raise it, and it must not pass for the end of the epoch.
_STRAY_STOP = "StopIteration was raised while a batch was being made"


class Epoch(NamedTuple):
    source: Source
    tasks: Iterator[Task]


class Prefetcher(Iterator[Any]):
    """One loop over a wrapper. No thread refers to it, so dropping it stops them.

    Args:
        context: The wrapper's loader, options and position.
        transfer: Sends the batches to the device.
        start_epoch: Chooses a source and calls its `tasks`, with the argument that it is given.
        forever: Whether one epoch follows the other, as in `cycle()`.
    """

    def __init__(
        self,
        context: Context,
        transfer: Transfer,
        start_epoch: Callable[[bool], Epoch],
        forever: bool,
    ) -> None:
        began, progress = perf_counter(), context.progress
        wait_for_background_threads(context.loader, context.options.lock_timeout)
        transfer.open()
        is_resumed = progress.prepare_epoch()
        if forever:  # `cycle()` calls the index sampler's `set_epoch` for the first epoch too
            progress.counter.set(progress.counter.number)
        first = start_epoch(False)
        if not is_resumed:  # a loaded position lasts until the first batch
            progress.restart(first.source.start)

        self._context = context
        self._stats = context.stats = first.source.stats
        self._epoch_began: float | None = None
        self._tasks: Iterator[Task] | None = None  # None once it is closed
        self._threads = threads = _Threads(first.source)
        self._finalizer = weakref.finalize(self, threads.stop)
        epochs = _endless(first, is_resumed, start_epoch) if forever else iter([first])
        if context.options.background:
            self._tasks = threads.in_background(first.source, epochs, forever)
        else:
            self._tasks = threads.on_this_thread(epochs)
        add(self._stats, start_counts(perf_counter() - began))

    def __next__(self) -> Any:
        tasks = self._tasks
        if tasks is None:
            raise StopIteration
        start = perf_counter()
        if self._epoch_began is None:  # `iter` counts, but not the time between it and this call
            self._epoch_began = start - self._stats.epoch_seconds
        try:
            task = next(tasks, None)
            batch = None if task is None else self._threads.hand_over(task)
        except BaseException as error:
            if self._threads.timeout.ran_out(error):
                raise  # the batch is still on its way, and the next call waits again
            if self._tasks is None and isinstance(error, CancelledError):
                raise StopIteration from None  # closed from another thread
            tasks = task = None  # the traceback must not keep the loader's workers alive
            self.close()
            if isinstance(error, StopIteration):
                raise RuntimeError(_STRAY_STOP) from error
            raise

        self._count(task, start, self._epoch_began)
        if task is None:
            if self._tasks is not None:  # the epoch has ended, and was not cut short by `close`
                self._context.progress.latest = None
            self.close()
            raise StopIteration
        self._context.stats = self._stats
        self._context.progress.advance(task.position)
        return batch

    def _count(self, task: Task | None, start: float, epoch_began: float) -> None:
        """Adds to the stats a call of `next` that began at `start`."""
        if task is not None and task.source.stats is not self._stats:  # the next epoch of a cycle
            self._stats.epoch_seconds = start - epoch_began
            self._stats = task.source.stats
            self._epoch_began = epoch_began = start
        stats, throttled_before = self._stats, self._stats.throttle_seconds
        if task is not None:
            task.count_as_delivered(stats)
        end = perf_counter()
        stats.wait_seconds += end - start - (stats.throttle_seconds - throttled_before)
        stats.epoch_seconds = end - epoch_began

    def close(self) -> None:
        """Stops the work in flight. It is safe to call again, and from any thread."""
        tasks, self._tasks = self._tasks, None
        # Not by calling the finalizer, which must still run if Ctrl-C cuts this short.
        if self._finalizer.alive:
            self._threads.stop()
            self._finalizer.detach()
        del tasks  # only now, so that the loader's iterator is finalised on this thread


class _Threads:
    """The threads and queues of one prefetcher. They give tasks that lack only the hand-over."""

    def __init__(self, first: Source) -> None:
        self._transfer, self._pid = first.transfer, os.getpid()
        what = "a thread to sample, gather or pin the next batch"
        self.timeout = Timeout(first.options.lock_timeout, what)
        self._enter_thread = partial(_enter_thread, first.transfer)
        self._pool = ThreadPool(first.stats.threads, self._enter_thread)
        self._reader: Reader | None = None
        self._queues: WeakList[Lookahead[Any] | Feed[Task]] = WeakList()
        self._finishes_early = not first.transfer.needs_one_thread
        self._has_user_code = not (first.options.transform is first.transfer.own_move is None)
        self._passes_on = first.transfer.device.type == "cpu" and not self._has_user_code

    def on_this_thread(self, epochs: Iterator[Epoch]) -> Iterator[Task]:
        """Draws the tasks on the thread that calls `next`.

        It reads ahead across the end of an epoch, unless the next one needs another queue.
        """
        alike = itertools.groupby(self._until_stopped(epochs), _queue_settings)
        return itertools.chain.from_iterable(
            self._make_ahead(itertools.chain.from_iterable(each.tasks for each in group), *settings)
            for settings, group in alike
        )

    def in_background(
        self, first: Source, epochs: Iterator[Epoch], forever: bool
    ) -> Iterator[Task]:
        """Draws the tasks on one more thread, which starts at once."""
        self._reader = Reader(first.loader, self._enter_thread)
        what = f"the wrapped {type(first.loader).__name__} to give its next batch"
        self.timeout = Timeout(self.timeout.seconds, what)
        modes = ThreadModes(self._transfer)

        def feed_of(epoch: Epoch) -> Feed[Task]:
            made = map(self._finish_early, self._make_ahead(epoch.tasks, *_queue_settings(epoch)))
            feed = Feed(partial(modes.run, partial(next, made, None)))
            self._queues.add(feed)
            return feed

        length = length_of(first.loader) if forever else None
        jobs = submit_reads(map(feed_of, epochs), self._reader, length)
        ahead = Lookahead[Task | None](jobs, first.background_depth, self.timeout)
        self._queues.add(ahead)
        ahead.fill(first.background_depth)
        return filter(None, ahead)

    def _until_stopped(self, epochs: Iterator[Epoch]) -> Iterator[Epoch]:
        """Starts no more epochs after `stop`, whose emptied queues look like an epoch's end."""
        while not self._pool.stopped and (epoch := next(epochs, None)) is not None:
            yield epoch

    def _make_ahead(self, tasks: Iterator[Task], depth: int, is_serial: bool) -> Iterator[Task]:
        """`tasks` after `make`, which runs up to `depth` ahead."""
        timeout = self.timeout if self._reader is None else Timeout(None, "")
        start = self._submit if depth and self._pool.count else _make
        queue = Lookahead(map(start, tasks), depth, timeout, is_serial)
        self._queues.add(queue)
        return queue

    def _submit(self, task: Task) -> Task | Job[Task]:
        return self._pool.submit(partial(_make, task)) if task.is_heavy else _make(task)

    def _finish_early(self, task: Task) -> Task:
        """Runs the user's transforms on the background thread, so that they overlap the step."""
        if self._finishes_early and (self._has_user_code or task.source.runs_user_code_late):
            try:
                _move_and_transform(task)
            except StopIteration as error:
                raise RuntimeError(_STRAY_STOP) from error
        return task

    def hand_over(self, task: Task) -> object:
        """The batch, safe to use on the current stream."""
        transfer = self._transfer
        if self._passes_on and task.build is None:
            batch, task.work = task.source.finish(task), None
            return batch
        if task.build is not None and (fresh := task.source.remake_if_edited(task)) is not None:
            # The step changes the data, so from now on batches are finished after it.
            self._finishes_early = False
            assert self._reader is not None
            task.counts = fresh.counts
            task = self._reader.run(lambda: _move_and_transform(_make(fresh)))
        transfer.throttle(task)
        if task.build is None:
            _move_and_transform(task)
        batch = transfer.hand_over(task)
        task.work = task.build = None  # an idle thread or queue may still hold the task
        task.allocations = []
        return batch

    def stop(self) -> None:
        """Drops the queued jobs, and waits for the running ones and for the copies."""
        if self._pid != os.getpid():  # a fork has neither
            return
        self._pool.cancel()
        if self._reader is not None:
            self._reader.cancel()
            self._reader.leave()
        self._pool.join()
        for queue in self._queues:
            queue.clear()
        self._transfer.close()


def _make(task: Task) -> Task:
    try:
        task.source.make(task)
    except StopIteration as error:
        raise RuntimeError(_STRAY_STOP) from error
    return task


def _move_and_transform(task: Task) -> Task:
    """Does what is left to do before the hand-over, but for waiting until the copies are done."""
    source = task.source
    if task.events:  # `finish` needs the tensors that `make` has sent
        task.build = partial(source.finish, task)
    else:
        task.build = source.transfer.send_batch(task, source.finish(task))
    if source.options.transform is not None:
        task.timed("transform", source.transfer.transform, task, source.options.transform)
    return task


def deliver_one(context: Context, transfer: Transfer, batch: object) -> object:
    """Moves and transforms one host batch at once, outside any epoch."""
    task, transform = Task(None), context.options.transform
    try:
        batch = batch if transform is None else transfer.clone_unsent(batch)
        task.build = transfer.send_batch(task, batch)
        transfer.throttle(task)
        if transform is not None:
            transfer.transform(task, transform)
        return transfer.hand_over(task)
    finally:
        transfer.close()


def _queue_settings(epoch: Epoch) -> tuple[int, bool]:
    return epoch.source.depth, epoch.source.is_serial


def _enter_thread(transfer: Transfer) -> None:
    unbind_thread()
    transfer.enter_thread()


def _endless(
    epoch: Epoch, is_resumed: bool, start_epoch: Callable[[bool], Epoch]
) -> Iterator[Epoch]:
    """The epochs of `cycle()`: `epoch`, and then new ones, each after a call of `set_epoch`."""
    counter = epoch.source.context.progress.counter
    while True:
        yield Epoch(epoch.source, _not_empty(epoch.tasks, may_be_empty=is_resumed))
        counter.set(counter.number + 1)
        epoch, is_resumed = start_epoch(True), False


def _not_empty(tasks: Iterator[Task], may_be_empty: bool) -> Iterator[Task]:
    """Yields `tasks`, and raises if there are none, since `cycle()` would then spin for ever.

    A resumed epoch `may_be_empty`: its state may have been saved after its last batch.
    """
    for task in without_restarting(tasks):
        may_be_empty = True
        yield task
    if not may_be_empty:
        raise ValueError(
            "cycle() needs a batch in every epoch, but the wrapped loader is empty "
            "(or is an iterator that can be read only once)"
        )
