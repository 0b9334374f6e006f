"""`background=True`: reads each epoch's items on one thread, a batch at a time."""

from collections.abc import Callable, Iterator

from .item import Item
from .lookahead import Gate
from .reader import Reader
from .workers import Job


class Feed:
    """One epoch as the background thread sees it. It is not read past its end or an error."""

    def __init__(self, read: Callable[[], Item | None]) -> None:
        self.count = 0
        self.ended = self.failed = False
        self._read = read
        self._peeked: Job[Item | None] | None = None

    def pull(self) -> Item | None:
        """The next item, or None after the last."""
        self.peek()
        outcome, self._peeked = self._peeked, None
        if outcome is None:
            return None
        if outcome.error is not None:
            self.failed = self.ended = True
        return outcome.result()

    def peek(self) -> None:
        if self._peeked is None and not self.ended:
            try:
                item = self._read()
            except BaseException as error:  # `pull` raises it
                self._peeked = Job[Item | None]().finish(error)
                return
            self._peeked = Job()
            self._peeked.value, self.ended = item, item is None
            self.count += item is not None

    def clear(self) -> None:
        self.ended, self._peeked = True, None


def pulls(
    feeds: Iterator[Feed], reader: Reader, length: int | None
) -> Iterator[Job[Item | None] | Gate]:
    """`feeds` is advanced on the caller's thread, as an epoch may fork workers.

    With a `length`, that thread learns of an epoch's end a step early and starts the next in time.
    """
    for feed in feeds:
        asked = 0
        while not feed.ended:
            if asked == length:
                yield Gate(reader.submit(feed.peek))
                length = None
            else:
                asked += 1
                yield reader.submit(feed.pull)
        if feed.failed:
            return
        length = feed.count
