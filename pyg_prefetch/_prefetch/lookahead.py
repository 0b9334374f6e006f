"""A queue that keeps a few batches under way, and yields them in order."""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple, TypeVar

from .threads import Job

T = TypeVar("T")


class WaitTimeoutError(TimeoutError):
    """Raised when a batch is not ready within the user's `timeout`.

    The pipeline that raised it is unharmed, and waits again at the next call. It may also pass
    through another pipeline, if one wrapper wraps another, and is an ordinary error there.
    `timeout` tells the two apart.
    """

    timeout: "Timeout | None" = None


class Timeout(NamedTuple):
    """One pipeline's timeout, with the words for what it waits for."""

    seconds: float | None
    waiting_for: str

    def error(self) -> WaitTimeoutError:
        """Returns the error to raise when the time has run out."""
        error = WaitTimeoutError(f"Waited {self.seconds} s for {self.waiting_for}")
        error.timeout = self
        return error

    def ran_out(self, error: BaseException | None) -> bool:
        """Returns whether `error` came from this very timeout."""
        return isinstance(error, WaitTimeoutError) and error.timeout is self


class Gate(NamedTuple):
    """A job without a result, which must be done before a `Lookahead` starts anything more.

    With `background=True`, one waits to learn whether the epoch has ended, so that no jobs are
    queued past its end.
    """

    job: Job[None]


class Lookahead(Iterator[T]):
    """Yields values in order, while up to `depth` later ones are being made.

    Taking an entry from `started` is what starts the work on it. That happens only on the thread
    that calls `next` or `fill`. An error, from a job or from `started` itself, is raised after
    the values before it, and ends the iteration. A timeout does not end it.

    Args:
        started: Yields finished values, jobs that will give a value, or gates. It never yields
            None.
        depth: How many entries to start beyond the one that is being returned.
        timeout: How long to wait for a job.
        serial: Leave `started` alone while a job runs. A loader may refill the buffer that the
            job is still reading.
    """

    def __init__(
        self,
        started: Iterator[T | Job[T] | Gate],
        depth: int,
        timeout: Timeout,
        serial: bool = False,
    ) -> None:
        # None once it has ended or failed.
        self._source: Iterator[T | Job[T] | Gate] | None = _errors_as_jobs(started)
        self._depth = depth
        self._timeout = timeout
        self._serial = serial
        self._blocker: Job[T] | Job[None] | None = None  # must be done before the source goes on
        self._queue: deque[T | Job[T]] = deque()

    def fill(self, count: int) -> None:
        """Starts entries until `count` are queued, or the source has ended or has to wait."""
        queue = self._queue
        # `clear` may be called from another thread, so each attribute is read once per round.
        while (source := self._source) is not None and len(queue) < count:
            blocker = self._blocker
            if blocker is not None:
                if not blocker.done and len(queue) > 1 and not self._serial:
                    return  # there are results to hand out first
                if not blocker.wait(self._timeout.seconds):
                    raise self._timeout.error()
                self._blocker = None

            entry = next(source, None)
            if entry is None:
                self._source = None
            elif type(entry) is Gate:
                self._blocker = entry.job
            elif type(entry) is not Job:
                queue.append(entry)  # type: ignore[arg-type]
            elif self._timeout.ran_out(entry.error):
                # An earlier queue of this pipeline timed out. That takes no place in the order:
                # `result` raises it now, and the next call waits again.
                entry.result()
            else:
                queue.append(entry)
                if self._serial:
                    self._blocker = entry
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
        if not entry.wait(self._timeout.seconds):
            self._queue.appendleft(entry)
            raise self._timeout.error()
        if entry.error is not None:
            self.clear()  # the error's traceback refers to this object, and so to all it holds
        return entry.result()

    def clear(self) -> None:
        """Ends the iteration, and drops the source and all that is queued."""
        self._source = None
        self._blocker = None
        queue = self._queue
        if self._depth:
            # A `fill` on another thread may yet add an entry, which would come out of turn. It
            # goes to the old queue. At depth 0 it is the very entry that is being waited for.
            self._queue = deque()
        queue.clear()


def _errors_as_jobs(started: Iterator[T | Job[T] | Gate]) -> Iterator[T | Job[T] | Gate]:
    """Yields what `started` yields, and a failed job in place of each error that it raises.

    The error is caught in a generator for the sake of its traceback. An ordinary function's frame
    refers to its callers, among them the user's iterator. A queued error would then keep that
    iterator alive after a `break`. A suspended generator's frame refers to no caller.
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
        # The entry is popped from a list so that no variable holds a batch while we are suspended.
        yield outcome.pop()
