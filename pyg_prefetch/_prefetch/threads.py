"""A thread pool that stops on demand and survives Ctrl-C.

`concurrent.futures` would not do, for two reasons:

- `ThreadPoolExecutor` joins its threads at exit, so one blocked loader would hang the process.
- Ctrl-C can interrupt the caller's thread between any two Python instructions. `Future` and
  `Thread.start` use a `threading.Condition`, which is written in Python and can then stay locked
  for ever.

So the caller's thread submits and waits only through primitives that are written in C:
`SimpleQueue`, plain locks and `_thread.start_new_thread`. Keep it so when you change this file.
"""

import _thread
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError
from queue import Empty, SimpleQueue
from typing import Generic, TypeVar

T = TypeVar("T")

GRACE_SECONDS = 1.0  # seconds to wait for a thread that may never start or end


class Job(Generic[T]):
    """The outcome of a function that runs on another thread: a `Future` for a single waiter."""

    __slots__ = ("_finished", "done", "error", "value")
    value: T  # set before `finish`, unless there is an error

    def __init__(self) -> None:
        self.done = False
        self.error: BaseException | None = None
        self._finished: SimpleQueue[None] = SimpleQueue()  # gets one entry, to wake the waiter

    def finish(self, error: BaseException | None = None) -> "Job[T]":
        """Marks the job as done, or as failed with `error`, and returns it.

        Only the first call counts. So a job that is cancelled while it runs stays cancelled.
        """
        if not self.done:
            self.error = error
            self.done = True
            self._finished.put(None)
        return self

    def wait(self, timeout: float | None) -> bool:
        """Waits until the job is done. Returns False if the time ran out."""
        try:
            if not self.done:
                self._finished.get(timeout=timeout)
        except Empty:
            return False
        return True

    def result(self) -> T:
        """Returns the value of a job that is done, or raises its error. Call it only once."""
        if self.error is None:
            return self.value
        try:
            raise self.error
        finally:
            self.error = None  # its traceback refers to this job, and a cycle would hold a batch


class ThreadPool:
    """Runs functions on up to `count` threads, which start on demand and first call `setup`."""

    def __init__(self, count: int, setup: Callable[[], None], name: str = "pool") -> None:
        self.count = count
        self.stopped = False
        # Each thread has a lock, which is held until the thread has started or failed to.
        self.threads: dict[threading.Thread, _thread.LockType] = {}
        self.unfinished: set[Job[object]] = set()
        self._setup = setup
        self._name = f"pyg_prefetch-{name}"
        # An entry of None tells the threads to end.
        self._queue: SimpleQueue[tuple[Callable[[], object], Job[object]] | None] = SimpleQueue()

    def submit(self, function: Callable[[], T]) -> Job[T]:
        """Queues `function`, and starts one more thread if all are busy and `count` allows."""
        job: Job[object] = Job()
        self.unfinished.add(job)
        self._queue.put((function, job))
        if self.stopped:  # checked last, so that a `cancel` on another thread cannot miss the job
            job.finish(CancelledError())
        elif len(self.threads) < self.count and len(self.threads) < len(self.unfinished):
            thread = threading.Thread(target=self._serve, name=self._name, daemon=True)
            starting = threading.Lock()
            starting.acquire()
            # Ctrl-C reaches only the main thread, so a short-lived one calls `thread.start()`.
            _thread.start_new_thread(self._start, (thread, starting))
            self.threads[thread] = starting
        return job  # type: ignore[return-value]

    def run(self, function: Callable[[], T]) -> T:
        """Calls a job's function on one of the threads. A subclass may do more around it."""
        return function()

    def cancel(self) -> None:
        """Fails all unfinished jobs, and tells the threads to end. It does not wait for them."""
        self.stopped = True
        self._queue.put(None)
        for job in list(self.unfinished):
            job.finish(CancelledError())
        self.unfinished.clear()

    def join(self, timeout: float | None = None) -> bool:
        """Waits up to `timeout` for each cancelled thread, and returns whether all have ended.

        The calling thread is left out: garbage collection may close a loader on one of ours.
        """
        threads = dict(self.threads)
        others = [thread for thread in threads if thread.ident != threading.get_ident()]
        for thread in others:
            starting = threads[thread]
            # A thread cannot be joined before it has started.
            if starting.acquire(timeout=GRACE_SECONDS):
                starting.release()
            if thread.is_alive():
                thread.join(timeout)
        return not any(thread.is_alive() for thread in others)

    def _start(self, thread: threading.Thread, starting: _thread.LockType) -> None:
        """Starts `thread` and releases its lock. If it cannot start, the waiting jobs fail."""
        try:
            thread.start()
        except RuntimeError as error:  # the system has no more threads to give
            for job in list(self.unfinished):
                job.finish(error)
        finally:
            starting.release()

    def _serve(self) -> None:
        """Runs queued jobs until `cancel` is called. This is the body of each thread."""
        is_set_up = False
        while (entry := self._queue.get()) is not None:
            function, job = entry
            try:
                if not is_set_up:  # done here so that a job carries any error to the caller
                    self._setup()
                    is_set_up = True
                if not job.done:
                    job.value = self.run(function)
            except BaseException as error:  # `Job.result` raises it
                job.finish(error)
            job.finish()
            self.unfinished.discard(job)
            del entry, function, job  # an idle thread must not keep a batch alive
        self._queue.put(None)  # passes the signal to end on to the next thread
