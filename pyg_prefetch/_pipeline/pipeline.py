"""Runs epochs: reads each source, and sends its values through the queues of its route."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial

from .background import Feed, Reader, pulls
from .item import Item, Route
from .lookahead import Lookahead, Patience
from .steps import Epoch, Place, Step
from .weak import WeakList
from .workers import Job, Workers

Run = tuple[Epoch[object], Route]
Read = Callable[[], Item | None]

_END = object()


class Pipeline:
    """The threads and queues of one iteration. Its items lack only the steps at hand-over."""

    def __init__(self, threads: int, setup: Callable[[], None], timeout: float | None) -> None:
        self.patience = Patience(timeout, "a thread to sample, gather or pin the next batch")
        self._setup = setup
        self._pool = Workers(threads, setup)
        self._reader: Reader | None = None
        self._queues: WeakList[Lookahead[Item] | Lookahead[Item | None] | Feed] = WeakList()

    def here(self, runs: Iterator[Run]) -> Iterator[Item]:
        """Reads across the end of an epoch, unless the next has other queues."""
        alike = itertools.groupby(runs, lambda run: [q[2:4] for q in run[1].queues])
        chains = (self._chain(group, self.patience) for _, group in alike)
        return itertools.chain.from_iterable(chains)

    def in_background(
        self,
        runs: Iterator[Run],
        loader: object,
        depth: int,
        length: int | None,
        within: Callable[[Read], Item | None],
    ) -> Iterator[Item]:
        """Starts at once. Each item is read `within` the caller's modes."""
        self._reader = Reader(loader, self._setup)
        what = f"the wrapped {type(loader).__name__} to give its next batch"
        self.patience = Patience(self.patience.seconds, what)

        def feed(run: Run) -> Feed:
            items = self._chain(iter([run]), Patience(None, ""))
            self._queues.add(feed := Feed(partial(within, partial(next, items, None))))
            return feed

        jobs = pulls(map(feed, runs), self._reader, length)
        ahead = Lookahead[Item | None](jobs, depth, self.patience)
        self._queues.add(ahead)
        ahead.fill(depth)
        return filter(None, ahead)

    def stop(self) -> None:
        """Drops the queued jobs and waits for the running ones."""
        self._pool.cancel()
        if self._reader is not None:
            self._reader.cancel()
            self._reader.leave()
        self._pool.join()
        for queue in self._queues:
            queue.clear()

    def _chain(self, runs: Iterator[Run], patience: Patience) -> Iterator[Item]:
        first = next(runs)
        items = _read(itertools.chain([first], runs))
        for index, (_, _, depth, serial, _) in enumerate(first[1].queues):
            started = map(partial(self._start, index), items)
            items = Lookahead(started, depth, patience, serial)
            self._queues.add(items)
        return items

    def _start(self, index: int, item: Item) -> Item | Job[Item]:
        first, pooled, _, _, is_heavy = item.route.queues[index]
        if first:
            item.run(first)
        if not pooled:
            return item
        if self._pool.count and (is_heavy is None or is_heavy(item.value)):
            return self._pool.submit(partial(item.run, pooled))
        return item.run(pooled)


def _read(runs: Iterator[Run]) -> Iterator[Item]:
    for epoch, route in runs:
        read = (Step(epoch.stage, partial(next, epoch.values), Place.CALLER),)
        while (item := Item(route, _END).run(read)).value is not _END:
            if epoch.position is not None:
                item.position = epoch.position()
            yield item
            del item  # or the batch would stay alive until the next is read
