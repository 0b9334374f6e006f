"""`background=True`: reads the stages below it on one thread, a batch at a time."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future

from ._ambient import Ambient
from ._item import Item
from ._pipeline import Lookahead
from ._workers import Reader


class Feed:
    """One epoch as the background thread sees it. It is not read past its end or an error."""

    def __init__(
        self, items: Iterator[Item], ambient: Ambient, finish: Callable[[Item], None]
    ) -> None:
        self.count = 0
        self.ended = self.failed = False
        self._items, self._ambient, self._finish = items, ambient, finish
        self._peeked: Item | BaseException | None = None

    def pull(self) -> Item | None:
        """The next item, or None after the last."""
        self.peek()
        outcome, self._peeked = self._peeked, None
        if isinstance(outcome, BaseException):
            self.failed = self.ended = True
            raise outcome
        return outcome

    def peek(self) -> None:
        if self._peeked is None and not self.ended:
            try:
                self._peeked = self._ambient.run(self._read)
            except BaseException as error:  # `pull` raises it
                self._peeked = error
            self.ended = self._peeked is None

    def _read(self) -> Item | None:
        item = next(self._items, None)
        if item is not None:
            self._finish(item)
            self.count += 1
        return item


def read_in_background(
    feeds: Iterator[Feed],
    reader: Reader,
    depth: int,
    timeout: float | None,
    what: str,
    length: int | None,
) -> Iterator[Item]:
    """Starts at once. `feeds` is advanced on the caller's thread, as an epoch may fork workers.

    With a `length`, that thread learns of an epoch's end a step early and starts the next in time.
    """

    def pulls(length: int | None) -> Iterator[Callable[[], Item | None] | Future[None]]:
        for feed in feeds:
            asked = 0
            while not feed.ended:
                if asked == length:
                    yield reader.submit(feed.peek)
                    length = None
                else:
                    asked += 1
                    yield feed.pull
            if feed.failed:
                return
            length = feed.count

    ahead = Lookahead(pulls(length), reader, depth, timeout, what)
    ahead.fill(depth)
    return filter(None, ahead)
