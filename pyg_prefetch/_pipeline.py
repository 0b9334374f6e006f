"""Ordered, bounded look-ahead. Imports no torch."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent import futures
from concurrent.futures import Future
from typing import Any, TypeVar

from ._workers import Workers

T = TypeVar("T")


class WaitTimeoutError(TimeoutError):
    """Our own `timeout` ran out, as opposed to a `TimeoutError` of the user's code."""


def wait(future: Future[Any], timeout: float | None, what: str) -> None:
    try:
        future.exception(timeout)
    except futures.TimeoutError:
        raise WaitTimeoutError(f"Waited {timeout} s for {what}") from None


class Lookahead(Iterator[T]):
    """Yields the results of `jobs` in order, with at most `depth` more of them started.

    `jobs` is advanced only on the thread that calls `next`. An error, from a job or from `jobs`
    itself, takes its place in the order. With `serial`, `jobs` is not advanced while a job runs.
    """

    def __init__(
        self,
        jobs: Iterator[Callable[[], T]],
        workers: Workers,
        depth: int,
        timeout: float | None,
        what: str,
        serial: bool = False,
    ) -> None:
        self._jobs: Iterator[Callable[[], T]] | None = jobs
        self._workers = workers
        self._depth = depth
        self._timeout = timeout
        self._what = what
        self._serial = serial
        self._started: deque[Future[T]] = deque()

    def fill(self, count: int) -> None:
        while self._jobs is not None and len(self._started) < count:
            if self._serial and self._started:
                wait(self._started[-1], self._timeout, self._what)
            try:
                job = next(self._jobs)
            except StopIteration:
                self._jobs = None
            except KeyboardInterrupt:
                raise
            except BaseException as error:
                self._jobs = None
                self._started.append(Future())
                self._started[-1].set_exception(error)
            else:
                self._started.append(self._workers.submit(job))

    def __next__(self) -> T:
        if not self._depth:  # nothing to overlap with, so spare the trip to a thread
            assert self._jobs is not None
            return next(self._jobs)()
        self.fill(self._depth + 1)
        if not self._started:
            raise StopIteration
        wait(self._started[0], self._timeout, self._what)
        if self._started[0].exception() is not None:
            # The traceback will refer to this object: let go of the source and the batches.
            self._jobs, self._started = None, deque([self._started[0]])
        return self._started.popleft().result()
