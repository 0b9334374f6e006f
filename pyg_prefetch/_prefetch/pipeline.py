"""Runs epochs: reads each one's values, and takes them through its stages, in order and bounded.

An *item* is one batch under way. Its *route* is its epoch's list of stages, cut into *legs* and the
stages at hand-over. A leg is some stages on the caller, then some on the pool, and then a queue,
which lets the leg run a few batches ahead of the next.
"""

import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from threading import get_ident
from time import perf_counter
from typing import Any, NamedTuple

from .._stats import Stats
from .._weak import WeakList
from .background import Feed, Reader, submit_reads
from .lookahead import Lookahead, Timeout
from .stages import Chain, Epoch, Stage, split_chain
from .threads import Job, ThreadPool

# Gives a way to name a range in the profiler, or None while no profiler is running.
Profiler = Callable[[], Callable[[str], AbstractContextManager[object]] | None]

_END = object()


class Route:
    """What all the items of one epoch share: their stages, and the `stats` that they count in."""

    def __init__(self, chain: Chain, stats: Stats, profiler: Profiler) -> None:
        self.legs, self.at_hand_over = split_chain(chain)
        self.stats, self.profiler = stats, profiler


class RoutedEpoch(NamedTuple):
    """An epoch, and the route that its items take."""

    epoch: Epoch[Any]
    route: Route


class Item:
    """One batch on its way through the stages, with the time that each has taken."""

    __slots__ = ("_profiled", "_times", "position", "route", "value")

    def __init__(self, route: Route, value: object) -> None:
        self.route = route
        self.value: Any = value  # of whichever type the next stage takes
        self.position: object = None  # the epoch position after this batch
        self._times: list[tuple[str, float]] = []
        self._profiled: list[tuple[str, float, int]] = []  # with the thread that ran the stage

    def run(self, stages: tuple[Stage, ...]) -> "Item":
        """Replaces the value by what `stages` make of it."""
        named_range, start = self.route.profiler(), perf_counter()
        try:
            for timer, function, _ in stages:
                if named_range is None or not timer:
                    self.value = function(self.value)
                else:
                    with named_range(f"pyg_prefetch.{timer}"):
                        self.value = function(self.value)
                    self._profiled.append((timer, perf_counter() - start, get_ident()))
                if timer:
                    end = perf_counter()
                    self._times.append((timer + "_seconds", end - start))
                    start = end
        except StopIteration as error:  # it would pass for the end of the epoch
            raise RuntimeError(f"StopIteration was raised during {timer or 'loading'}") from error
        return self

    def count_as_delivered(self) -> None:
        """Adds the item's times to `stats`, which so ignore the batches that were never used."""
        stats = self.route.stats
        stats.batches += 1
        totals = stats.__dict__
        for name, seconds in self._times:
            totals[name] += seconds
        # By default the profiler sees only the thread that started it, so leave a mark there.
        for timer, seconds, thread in self._profiled:
            if thread != get_ident() and (named_range := self.route.profiler()):
                with named_range(f"pyg_prefetch.{timer} took {1e3 * seconds:.0f} ms on a thread"):
                    pass


class Pipeline:
    """The threads and queues of one iteration. Its items lack only the stages at hand-over.

    Args:
        threads: The most threads in its pool.
        setup: Called by each of its threads, before anything else.
        timeout: The longest wait for a thread, in seconds.
    """

    def __init__(self, threads: int, setup: Callable[[], None], timeout: float | None) -> None:
        self.timeout = Timeout(timeout, "a thread to sample, gather or pin the next batch")
        self._setup = setup
        self._pool = ThreadPool(threads, setup)
        self._reader: Reader | None = None
        self._queues: WeakList[Lookahead[Item] | Lookahead[Item | None] | Feed[Item]] = WeakList()

    def here(self, epochs: Iterator[RoutedEpoch]) -> Iterator[Item]:
        """The items of `epochs`, read on the thread that calls `next`: without `background=True`.

        It reads ahead across the end of an epoch, unless the next one needs other queues.
        """
        alike = itertools.groupby(self._until_stopped(epochs), _queue_settings)
        return itertools.chain.from_iterable(
            self._through_legs(group, self.timeout) for _, group in alike
        )

    def in_background(
        self,
        epochs: Iterator[RoutedEpoch],
        loader: object,
        depth: int,
        length: int | None,
        within: Callable[[Callable[[], Item | None]], Item | None],
    ) -> Iterator[Item]:
        """The items of `epochs`, read `depth` ahead by one more thread, which starts at once.

        That thread reads each item through `within`, which applies the settings of the user's
        thread, such as grad mode. `length` is the first epoch's number of batches, if that is
        known and other epochs follow.
        """
        self._reader = Reader(loader, self._setup)
        what = f"the wrapped {type(loader).__name__} to give its next batch"
        self.timeout = Timeout(self.timeout.seconds, what)

        def feed_of(epoch: RoutedEpoch) -> Feed[Item]:
            items = self._through_legs(iter([epoch]), Timeout(None, ""))
            feed = Feed(partial(within, partial(next, items, None)))
            self._queues.add(feed)
            return feed

        jobs = submit_reads(map(feed_of, epochs), self._reader, length)
        ahead = Lookahead[Item | None](jobs, depth, self.timeout)
        self._queues.add(ahead)
        ahead.fill(depth)
        return filter(None, ahead)

    def stop(self) -> None:
        """Drops the queued jobs, waits for the running ones, and ends the threads and queues."""
        self._pool.cancel()
        if self._reader is not None:
            self._reader.cancel()
            self._reader.leave()
        self._pool.join()
        for queue in self._queues:
            queue.clear()

    def _until_stopped(self, epochs: Iterator[RoutedEpoch]) -> Iterator[RoutedEpoch]:
        """Opens no more epochs after `stop`, whose emptied queues look like an epoch's end."""
        while not self._pool.stopped and (epoch := next(epochs, None)) is not None:
            yield epoch

    def _through_legs(self, epochs: Iterator[RoutedEpoch], timeout: Timeout) -> Iterator[Item]:
        """The items of `epochs` after all their legs. It chains one queue for each leg.

        The epochs share those queues, so their `_queue_settings` must be equal.
        """
        first = next(epochs)
        items = _items_of(itertools.chain([first], epochs))
        for number, leg in enumerate(first.route.legs):
            started = map(partial(self._start_leg, number), items)
            items = Lookahead(started, leg.ahead.depth, timeout, leg.ahead.serial)
            self._queues.add(items)
        return items

    def _start_leg(self, number: int, item: Item) -> Item | Job[Item]:
        """Runs one leg of an item's route: here, or in a job on the pool."""
        on_caller, on_pool, ahead = item.route.legs[number]
        if on_caller:
            item.run(on_caller)
        if not on_pool:
            return item
        is_worth_a_thread = ahead.is_worth_a_thread
        if self._pool.count and (is_worth_a_thread is None or is_worth_a_thread(item.value)):
            return self._pool.submit(partial(item.run, on_pool))
        return item.run(on_pool)


def _queue_settings(routed: RoutedEpoch) -> list[tuple[int, bool]]:
    """What two epochs must share for their items to go through the same queues."""
    return [(leg.ahead.depth, leg.ahead.serial) for leg in routed.route.legs]


def _items_of(epochs: Iterator[RoutedEpoch]) -> Iterator[Item]:
    """An item for each value of each epoch. Reading the value is timed like a stage."""
    for epoch, route in epochs:
        # As a stage, this calls `next(values, _END)`.
        read = (Stage(epoch.timer, partial(next, epoch.values)),)
        while (item := Item(route, _END).run(read)).value is not _END:
            if epoch.position is not None:
                item.position = epoch.position()
            yield item
            del item  # or the batch would stay alive until the next is read
