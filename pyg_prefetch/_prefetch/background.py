"""The thread of `background=True`, which runs the user's loader and transform.

The caller's thread submits one job per batch to a `Reader`, in `submit_reads`. Each job takes the
next task from that epoch's `Feed`.

Unlike the pool's threads, this one runs the user's code. It may therefore block for ever, or hold
a lock of the user's, and three moments need care:

- Closing waits only briefly for the thread. A later epoch waits until it has left the loader.
- A fork waits for the job that is running, or the child would inherit its locks.
- The exit waits while the thread is computing, since one inside torch would abort the process.
"""

import atexit
import contextvars
import ctypes
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Generic, TypeVar

import torch

from .._weak import WeakList
from .lookahead import Gate
from .threads import GRACE_SECONDS, Job, ThreadPool
from .transfer import Transfer

T = TypeVar("T")

FORK_GRACE_SECONDS = 10.0  # seconds for which a fork waits for the thread to leave the loader
# The exit waits at most this many times `GRACE_SECONDS` for a thread that is computing.
_EXIT_ROUNDS = 60

_log = logging.getLogger("pyg_prefetch")
_readers: WeakList["Reader"] = WeakList()
_forking = threading.local()  # `.locks` holds the readers' locks while this thread forks


class Feed(Generic[T]):
    """One epoch's items, for the background thread to read one by one.

    `read` returns the next item, or None after the last. It is never called again after that, or
    after an error, though more jobs may already be queued.
    """

    def __init__(self, read: Callable[[], T | None]) -> None:
        self.items_read = 0
        self.has_ended = False
        self.has_failed = False
        self._read = read
        self._peeked: Job[T | None] | None = None

    def pull(self) -> T | None:
        """Returns the next item, or None after the last, or raises the error in its place."""
        self.peek()
        outcome = self._peeked
        self._peeked = None
        if outcome is None:
            return None
        if outcome.error is not None:
            self.has_failed = True
            self.has_ended = True
        return outcome.result()

    def peek(self) -> None:
        """Reads the next item and keeps it for `pull`, so that `has_ended` is up to date."""
        if self._peeked is not None or self.has_ended:
            return
        try:
            item = self._read()
        except BaseException as error:  # `pull` raises it
            self._peeked = Job[T | None]().finish(error)
            return
        self._peeked = Job()
        self._peeked.value = item
        if item is None:
            self.has_ended = True
        else:
            self.items_read += 1

    def clear(self) -> None:
        """Ends the epoch, and drops the item that `peek` has kept."""
        self.has_ended = True
        self._peeked = None


class Reader(ThreadPool):
    """The single thread that runs `loader` for one iteration."""

    def __init__(self, loader: object, setup: Callable[[], None]) -> None:
        super().__init__(1, setup, "background")
        self.loader_id = id(loader)
        self.is_stuck = False  # whether someone has already waited in vain for the present job
        # Held while a job runs. All readers of one loader share it, and so take turns: data sets
        # are rarely thread-safe.
        peers = _live_readers_of(loader)
        self.loader_lock: threading.RLock = peers[0].loader_lock if peers else threading.RLock()
        _readers.add(self)

    def run(self, function: Callable[[], T]) -> T:
        """Runs one job on the thread, while no other reader is inside the loader."""
        with self.loader_lock:
            self.is_stuck = False
            return function()

    def leave(self) -> None:
        """Waits briefly for the cancelled thread to end, and logs a warning if it does not."""
        if self.is_stuck or self.join(GRACE_SECONDS):
            return
        self.is_stuck = True
        _log.warning(
            "The background thread is still inside the wrapped loader. "
            "It will end when the loader returns."
        )

    def wait_until_idle(self, timeout: float | None) -> bool:
        """Waits until the thread has done all its jobs. Returns False if the time ran out."""
        if self.unfinished and threading.current_thread() not in self.threads:
            # Jobs run in order, so an empty one is done only after all that are queued now.
            marker = self.submit(lambda: None)
            if not marker.wait(timeout):
                return False
        if self.stopped:  # cancelling marks even a running job as done
            return self.join(timeout)
        return True


class ThreadModes:
    """A record of the settings that torch and Python keep per thread, as they are at creation.

    They are grad mode, inference mode, autocast, the current stream and context variables. With
    them, the user's code behaves on the background thread as it would on the caller's.
    """

    def __init__(self, transfer: Transfer) -> None:
        self._context = contextvars.copy_context()
        self._is_grad_enabled = torch.is_grad_enabled()
        self._is_inference = torch.is_inference_mode_enabled()
        self._autocast_dtypes = {
            device_type: torch.get_autocast_dtype(device_type)
            for device_type in {"cpu", transfer.device.type}
            if torch.amp.is_autocast_available(device_type)
            and torch.is_autocast_enabled(device_type)
        }
        self._stream_context = transfer.current_stream_context()

    def run(self, code: Callable[[], T]) -> T:
        """Calls `code` on this thread, under the recorded settings."""
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(self._is_inference))
            stack.enter_context(torch.set_grad_enabled(self._is_grad_enabled))
            for device_type, dtype in self._autocast_dtypes.items():
                stack.enter_context(torch.autocast(device_type, dtype))
            stack.enter_context(self._stream_context())
            return self._context.run(code)


def submit_reads(
    feeds: Iterator[Feed[T]], reader: Reader, length: int | None
) -> Iterator[Job[T | None] | Gate]:
    """Submits a job to `reader` for each item of each epoch, and yields the jobs.

    This runs on the caller's thread, since advancing `feeds` starts an epoch, which may fork
    workers. That thread does not know where an epoch ends until the reader has got there. So
    it may submit a few jobs too many, whose result is None.

    Those jobs would use up the look-ahead, and the next epoch would start late. To avoid that,
    `length` says how many batches to expect. After so many, we wait for the reader to see whether
    the epoch has ended: a `Gate` has the queue that reads us wait for that job. Each later epoch
    is expected to be as long as the one before.
    """
    for feed in feeds:
        submitted = 0
        while not feed.has_ended:
            if submitted == length:
                yield Gate(reader.submit(feed.peek))
                length = None
            else:
                submitted += 1
                yield reader.submit(feed.pull)
        if feed.has_failed:
            return
        length = feed.items_read


def wait_for_background_threads(loader: object, timeout: float | None) -> None:
    """Returns once no background thread is inside `loader` or about to enter it.

    The wrapper calls it before it starts an iteration or loads a state, as both touch the loader.
    """
    if not all(reader.wait_until_idle(timeout) for reader in _live_readers_of(loader)):
        raise TimeoutError(
            f"Waited {timeout} s for the background thread of an earlier epoch "
            "to leave the wrapped loader"
        )


def _live_readers_of(loader: object) -> list[Reader]:
    """Returns the readers of `loader` that take jobs, or whose thread has yet to end."""
    live = (
        reader
        for reader in _readers
        if not reader.stopped or any(thread.is_alive() for thread in list(reader.threads))
    )
    return [reader for reader in live if reader.loader_id == id(loader)]


def _before_fork() -> None:
    """Holds every background thread between two jobs, until the fork is done.

    A lock that the user's code holds during a fork, such as an RNG's, stays held in the child
    for ever.
    """
    _forking.locks = []
    for reader in _readers:
        timeout = 0 if reader.is_stuck else FORK_GRACE_SECONDS
        if reader.loader_lock.acquire(timeout=timeout):
            _forking.locks.append(reader.loader_lock)
        else:
            reader.is_stuck = True
            _log.warning("Forking while a background thread is blocked inside its loader.")


def _after_fork() -> None:
    """Lets the parent's background threads go on."""
    while _forking.locks:
        _forking.locks.pop().release()


@atexit.register
def _end_threads_at_exit() -> None:
    """Gets the background threads out of torch before the interpreter shuts down.

    A thread that is inside a torch operator at that time aborts the process. One that is blocked,
    on a socket for example, is harmless, and must not hold up the exit.
    """
    for reader in _readers:
        reader.cancel()
    threads = [thread for reader in _readers for thread in reader.threads if thread.is_alive()]
    for thread in threads:
        # The thread raises SystemExit as soon as it is back in Python code.
        thread_id = ctypes.c_ulong(thread.ident or 0)
        ctypes.pythonapi.PyThreadState_SetAsyncExc(thread_id, ctypes.py_object(SystemExit))
    for thread in threads:
        _join_while_computing(thread)


def _join_while_computing(thread: threading.Thread) -> None:
    """Waits for `thread` to end, but only for as long as the process is using the CPU."""
    for _ in range(_EXIT_ROUNDS):
        cpu_seconds_before = time.process_time()
        thread.join(GRACE_SECONDS)
        is_blocked = time.process_time() - cpu_seconds_before < GRACE_SECONDS / 20
        if is_blocked or not thread.is_alive():
            return


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_readers.clear
    )
