"""Ordered, bounded look-ahead."""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple, TypeVar

from .workers import Job

T = TypeVar("T")


class WaitTimeoutError(TimeoutError):
    """The pipeline whose `Patience` ran out may wait again; to any other it is a plain error."""

    patience: "Patience | None" = None


class Patience(NamedTuple):
    seconds: float | None
    what: str

    def error(self) -> WaitTimeoutError:
        error = WaitTimeoutError(f"Waited {self.seconds} s for {self.what}")
        error.patience = self
        return error

    def ran_out(self, error: BaseException | None) -> bool:
        return isinstance(error, WaitTimeoutError) and error.patience is self


class Gate(NamedTuple):
    """A job without a result, which must be done before more is started."""

    job: Job[None]


class Lookahead(Iterator[T]):
    """Yields what `started` yields, or the results of its jobs, with at most `depth` more begun.

    `started` is advanced only on the thread that calls `next`. An error, from a job or from
    `started` itself, takes its place in the order. With `serial`, it stands still while a job runs.
    """

    def __init__(
        self,
        started: Iterator[T | Job[T] | Gate],
        depth: int,
        patience: Patience,
        serial: bool = False,
    ) -> None:
        self._source: Iterator[T | Job[T] | Gate] | None = _caught(started)
        self._depth, self._patience, self._serial = depth, patience, serial
        self._gate: Job[T] | Job[None] | None = None
        self._queue: deque[T | Job[T]] = deque()

    def fill(self, count: int) -> None:
        queue = self._queue
        while (source := self._source) is not None and len(queue) < count:
            if (gate := self._gate) is not None:
                if not gate.done and len(queue) > 1 and not self._serial:
                    return  # there are results to hand out first
                if not gate.wait(self._patience.seconds):
                    raise self._patience.error()
                self._gate = None
            entry = next(source, None)
            if entry is None:
                self._source = None
            elif type(entry) is Gate:
                self._gate = entry.job
            elif type(entry) is not Job:
                queue.append(entry)  # type: ignore[arg-type]
            elif self._patience.ran_out(entry.error):
                entry.result()  # raises it, and the next call waits again
            else:
                queue.append(entry)
                self._gate = entry if self._serial else None
                if entry.error is not None:
                    self._source = None

    def __next__(self) -> T:
        self.fill(self._depth + 1)
        try:
            entry = self._queue.popleft()
        except IndexError:
            raise StopIteration from None
        if type(entry) is not Job:
            return entry  # type: ignore[return-value]
        if not entry.wait(self._patience.seconds):
            self._queue.appendleft(entry)
            raise self._patience.error()
        if entry.error is not None:
            self.clear()
        return entry.result()

    def clear(self) -> None:
        """An error's traceback refers to this object, which must then hold nothing."""
        self._source = self._gate = None
        self._queue.clear()


def _caught(started: Iterator[T | Job[T] | Gate]) -> Iterator[T | Job[T] | Gate]:
    """Turns an error into a failed job.

    Only in a generator does its traceback not lead back to the user's iterator, which `break`
    could then not drop.
    """
    while True:
        try:
            outcome = [next(started)]
        except StopIteration:
            return
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            outcome = [Job[T]().finish(error)]
        yield outcome.pop()  # so that this frame holds nothing meanwhile
