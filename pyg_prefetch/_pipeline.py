"""Ordered, bounded look-ahead. Imports no torch."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent import futures
from concurrent.futures import Future
from typing import Any, TypeVar

from ._workers import Workers

T = TypeVar("T")


class WaitTimeoutError(TimeoutError):
    """The iteration that owns `workers` may wait again; to any other it is a plain error."""

    workers: Workers | None = None


class Lookahead(Iterator[T]):
    """Yields the results of `jobs` in order, with at most `depth` more of them started.

    `jobs` is advanced only on the thread that calls `next`. An error, from a job or from `jobs`
    itself, takes its place in the order. With `serial`, `jobs` is not advanced while a job runs.
    In place of a job, `jobs` may yield a future, which must be done before it is advanced again.
    """

    def __init__(
        self,
        jobs: Iterator[Callable[[], T] | Future[Any]],
        workers: Workers,
        depth: int,
        timeout: float | None,
        what: str,
        serial: bool = False,
    ) -> None:
        self._jobs: Iterator[Any] | None = jobs
        self._gate: Future[Any] | None = None
        self._workers = workers
        self._depth = depth
        self._timeout = timeout
        self._what = what
        self._serial = serial
        self._started: deque[Future[T]] = deque()

    def fill(self, count: int) -> None:
        while self._jobs is not None and len(self._started) < count:
            if self._gate is not None:
                if not self._gate.done() and len(self._started) > 1 and not self._serial:
                    return  # there are results to hand out first
                self._wait(self._gate)
                self._gate = None
            try:
                job = next(self._jobs)
            except StopIteration:
                self._jobs = None
            except BaseException as error:
                is_ours = isinstance(error, WaitTimeoutError) and error.workers is self._workers
                if is_ours or isinstance(error, KeyboardInterrupt):
                    raise
                self._jobs = None
                self._started.append(Future())
                self._started[-1].set_exception(error)
            else:
                if isinstance(job, Future):
                    self._gate = job
                else:
                    self._started.append(self._workers.submit(job))
                    self._gate = self._started[-1] if self._serial else None

    def _wait(self, future: Future[Any]) -> None:
        try:
            future.exception(self._timeout)
        except futures.TimeoutError:
            raise self._timed_out() from None

    def _timed_out(self) -> WaitTimeoutError:
        error = WaitTimeoutError(f"Waited {self._timeout} s for {self._what}")
        error.workers = self._workers
        return error

    def __next__(self) -> T:
        if not self._depth:  # nothing to overlap with, so spare the trip to a thread
            assert self._jobs is not None
            job: Callable[[], T] = next(self._jobs)
            return job()
        self.fill(self._depth + 1)
        if not self._started:
            raise StopIteration
        self._wait(self._started[0])
        if self._started[0].exception() is not None:
            # The traceback will refer to this object: let go of the source and the batches.
            self._jobs, self._gate, self._started = None, None, deque([self._started[0]])
        return self._started.popleft().result()
