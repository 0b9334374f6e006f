"""Threads that stop on demand and survive Ctrl-C.

`ThreadPoolExecutor` joins its threads at exit, so one blocked loader would hang the process. And
Ctrl-C can leave the `Condition` in a `Future` or in `Thread.start` locked for ever, so the
caller's thread touches only primitives that are written in C.
"""

import _thread
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError
from queue import Empty, SimpleQueue
from typing import Generic, TypeVar

T = TypeVar("T")

GRACE = 1.0  # seconds to wait for a thread that may never come


class Job(Generic[T]):
    """The outcome of a function, for one thread to wait for."""

    __slots__ = ("_finished", "done", "error", "value")
    value: T

    def __init__(self) -> None:
        self.done = False
        self.error: BaseException | None = None
        self._finished: SimpleQueue[None] = SimpleQueue()

    def finish(self, error: BaseException | None = None) -> "Job[T]":
        if not self.done:  # or it was cancelled, and nobody wants the outcome
            self.error, self.done = error, True
            self._finished.put(None)
        return self

    def wait(self, timeout: float | None) -> bool:
        try:
            if not self.done:
                self._finished.get(timeout=timeout)
        except Empty:
            return False
        return True

    def result(self) -> T:
        if self.error is None:
            return self.value
        try:
            raise self.error
        finally:
            self.error = None  # its traceback refers to this job, and a cycle would hold a batch


class Workers:
    """Runs functions on up to `count` threads, which start on demand and first call `setup`."""

    def __init__(self, count: int, setup: Callable[[], None], name: str = "worker") -> None:
        self.count = count
        self.stopped = False
        self.threads: dict[threading.Thread, _thread.LockType] = {}  # locked until it has started
        self.unfinished: set[Job[object]] = set()
        self._setup = setup
        self._name = f"pyg_prefetch-{name}"
        self._queue: SimpleQueue[tuple[Callable[[], object], Job[object]] | None] = SimpleQueue()

    def submit(self, function: Callable[[], T]) -> Job[T]:
        job: Job[object] = Job()
        self.unfinished.add(job)
        self._queue.put((function, job))
        if self.stopped:
            job.finish(CancelledError())
        elif len(self.threads) < self.count and len(self.threads) < len(self.unfinished):
            thread = threading.Thread(target=self._serve, name=self._name, daemon=True)
            starting = threading.Lock()
            starting.acquire()
            _thread.start_new_thread(self._start, (thread, starting))  # out of reach of Ctrl-C
            self.threads[thread] = starting
        return job  # type: ignore[return-value]

    def cancel(self) -> None:
        """Drops the queued jobs, and wakes whoever waits for one."""
        self.stopped = True
        self._queue.put(None)
        for job in list(self.unfinished):
            job.finish(CancelledError())
        self.unfinished.clear()

    def join(self, timeout: float | None = None) -> bool:
        """Whether the threads have ended."""
        threads = dict(self.threads)
        others = [thread for thread in threads if thread.ident != threading.get_ident()]
        for thread in others:
            if threads[thread].acquire(timeout=GRACE):
                threads[thread].release()
            if thread.is_alive():
                thread.join(timeout)
        return not any(thread.is_alive() for thread in others)

    def _start(self, thread: threading.Thread, starting: _thread.LockType) -> None:
        try:
            thread.start()
        except RuntimeError as error:  # the system has no more threads to give
            for job in list(self.unfinished):
                job.finish(error)
        finally:
            starting.release()

    def _serve(self) -> None:
        is_set_up = False
        while (entry := self._queue.get()) is not None:
            try:
                if not is_set_up:
                    self._setup()
                    is_set_up = True
                if not entry[1].done:
                    entry[1].value = self.run(entry[0])
            except BaseException as error:  # `result` raises it
                entry[1].finish(error)
            self.unfinished.discard(entry[1].finish())
            entry = None  # an idle thread must not keep a batch alive
        self._queue.put(None)  # for the next thread

    def run(self, function: Callable[[], T]) -> T:
        return function()
