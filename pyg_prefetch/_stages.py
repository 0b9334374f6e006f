"""Chains the stages of one iteration: source -> prepare -> stage -> background -> deliver."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from ._ambient import Ambient
from ._background import Feed, read_in_background
from ._item import Item
from ._loaders import length_of
from ._options import Options
from ._pipeline import Lookahead
from ._source import Epoch, Run, Source
from ._transfer import Parcel, Transfer
from ._tree import detached_copy
from ._workers import Reader, Workers, wait_until_unread

Mover = Callable[[Any], Any]


class Stages:
    """`items` yields the batches in order, and `deliver` makes each ready for the consumer.

    The depth is shared out among the stages that read ahead, so together they never exceed it.
    """

    def __init__(
        self, source: Source, options: Options, transfer: Transfer, mover: Mover | None
    ) -> None:
        self._source, self._transfer, self._mover = source, transfer, mover
        self._transform = options.transform
        self._options = options
        is_light = options.num_threads is None and source.is_light(transfer)
        threads = 0 if is_light else options.threads()
        self._depth = options.depth or source.default_depth(threads)
        self._last_share = 1 if source.prepares else self._depth
        self._moves = transfer.device.type != "cpu" or mover is not None
        self._run = Run(
            options,
            transfer,
            Workers(threads, transfer.enter_thread),
            self._depth,
            None if options.background else options.timeout,
            ahead=options.background or transfer.stream is not None,
            is_light=is_light,
            sends=mover is None and source.can_send(transfer),
        )
        self.crews: list[Workers] = [self._run.pool]

    def start(self, forever: bool) -> tuple[Epoch, Iterator[Item]]:
        wait_until_unread(self._source.loader, self._options.timeout)
        if forever:
            self._source.set_epoch(self._source.epoch_number)
        first = self._open()
        epochs = self._forever(first) if forever else iter([first])
        if self._options.background:
            return first, self._in_background(epochs, forever)
        items = _chain(epochs) if forever else first.items
        return first, self._assemble(items, self._depth)

    def deliver(self, item: Item) -> Any:
        if self._transform is not None and not self._options.background:
            self._apply_transform(item)
        if type(item.value) is not Parcel:
            return item.value
        item.add("bytes_sent", item.value.bytes_sent)
        return self._transfer.receive(item.value)

    def _open(self, follows: bool = False) -> Epoch:
        epoch = self._source.open(self._run, follows)
        epoch.stats.background, epoch.stats.threads = self._options.background, self._run.pool.count
        return epoch

    def _forever(self, epoch: Epoch) -> Iterator[Epoch]:
        while True:
            epoch.items = _not_empty(epoch.items, may_be_empty=epoch.resumed)
            yield epoch
            self._source.set_epoch(self._source.epoch_number + 1)
            epoch = self._open(follows=True)

    def _assemble(self, items: Iterator[Item], depth: int) -> Iterator[Item]:
        if self._run.sends or not self._moves:
            return self._source.prepare(items, self._run, depth)
        inline = self._transfer.stream is None or self._options.background
        own = 0 if inline else self._last_share
        batches = self._source.prepare(items, self._run, depth - own)
        # Serial, because a loader may refill one buffer for every batch.
        jobs = map(self._take, batches)
        return Lookahead(jobs, self._run.pool, own, self._run.timeout, "a batch to be pinned", True)

    def _take(self, item: Item) -> Callable[[], Item]:
        transfer = self._transfer
        send: Callable[[], Parcel]
        if self._mover is not None:
            parcel = item.timed("staging", transfer.run, partial(self._mover, item.value))
            send = lambda: parcel  # noqa: E731
        elif transfer.stream is None:
            send = partial(transfer.move, item.value)
        else:
            send = item.timed("staging", transfer.take, item.value)

        def job() -> Item:
            item.value = item.timed("staging", send)
            return item

        return job

    def _apply_transform(self, item: Item) -> None:
        transform, value = self._transform, item.value
        assert transform is not None
        # On the CPU this is the loader's own batch, to which the transform may assign.
        sent = value if type(value) is Parcel else Parcel(lambda: detached_copy(value))
        parcel = item.timed(
            "transform", self._transfer.run, lambda: transform(self._transfer.receive(sent))
        )
        parcel.include(sent)
        item.value = parcel

    def _in_background(self, epochs: Iterator[Epoch], forever: bool) -> Iterator[Item]:
        loader, own = self._source.loader, self._last_share
        reader = Reader(loader, self._transfer.enter_thread)
        self.crews.insert(0, reader)
        ambient = Ambient(self._transfer)
        finish = (lambda _: None) if self._transform is None else self._apply_transform
        feeds = (Feed(self._assemble(e.items, self._depth - own), ambient, finish) for e in epochs)
        what = f"the wrapped {type(loader).__name__} to give its next batch"
        length = length_of(loader) if forever else None
        return read_in_background(feeds, reader, own, self._options.timeout, what, length)


def _chain(epochs: Iterator[Epoch]) -> Iterator[Item]:
    for epoch in epochs:
        yield from epoch.items


def _not_empty(items: Iterator[Item], may_be_empty: bool) -> Iterator[Item]:
    for item in items:
        may_be_empty = True
        yield item
    if not may_be_empty:
        raise ValueError(
            "cycle() needs a batch in every epoch, but the wrapped loader is empty "
            "(or is an iterator that can be read only once)"
        )
