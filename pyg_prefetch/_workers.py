"""Threads that stop on demand, stand still during a fork and never hold up the exit.

`ThreadPoolExecutor` joins its threads at exit, so one blocked loader would hang the process.
"""

import atexit
import ctypes
import logging
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")

GRACE = 1.0  # seconds that stopping waits for a thread inside the user's code
FORK_GRACE = 10.0

_log = logging.getLogger("pyg_prefetch")


class Workers:
    """Runs jobs on up to `count` threads, started on demand; with 0, on the calling thread."""

    def __init__(self, count: int, setup: Callable[[], None], name: str = "worker") -> None:
        self.count = count
        self._setup = setup
        self._name = f"pyg_prefetch-{name}"
        self._threads: list[threading.Thread] = []
        self._jobs: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        # Futures are never marked as running, so cancelling always wakes whoever waits.
        self._unfinished: set[Future[Any]] = set()
        self._lock = threading.RLock()
        self._stopped = False
        self._pid = os.getpid()

    def submit(self, job: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        if not self.count:
            _settle(future, job, (Exception, SystemExit))
            return future
        with self._lock:
            if self._stopped:
                future.cancel()
                return future
            self._unfinished.add(future)
            self._jobs.put((job, future))
            if len(self._threads) < min(self.count, len(self._unfinished)):
                thread = threading.Thread(target=self._serve, name=self._name, daemon=True)
                thread.start()
                self._threads.append(thread)
        return future

    def _serve(self) -> None:
        while (entry := self._jobs.get()) is not None:
            if not entry[1].cancelled():
                _settle(entry[1], partial(self._run, entry[0]), (BaseException,))
            self._unfinished.discard(entry[1])
            entry = None  # an idle thread must not keep a batch alive

    def _run(self, job: Callable[[], T]) -> T:
        self._setup()
        return job()

    def _cancel(self) -> None:
        with self._lock:
            self._stopped = True
            for future in self._unfinished.copy():
                future.cancel()
            for _ in self._threads:
                self._jobs.put(None)

    def _join(self, timeout: float | None) -> bool:
        others = [t for t in self._threads if t is not threading.current_thread()]
        for thread in others:
            thread.join(timeout)
        return not any(thread.is_alive() for thread in others)

    def _finish(self) -> None:
        self._join(None)


class Reader(Workers):
    """The one thread that runs the user's `loader`, which may block for ever."""

    def __init__(self, loader: object, setup: Callable[[], None]) -> None:
        super().__init__(1, setup, "background")
        self._loader_id = id(loader)
        self._is_stuck = False  # whether the present job has already been waited for in vain
        with _registry_lock:
            # Two iterations of one loader take turns: data sets are rarely thread-safe.
            peers = _readers_of(loader)
            self._inside: threading.RLock = peers[0]._inside if peers else threading.RLock()
            _readers.add(self)

    def _run(self, job: Callable[[], T]) -> T:
        with self._inside:
            self._is_stuck = False
            return super()._run(job)

    def _finish(self) -> None:
        if not self._join(GRACE):
            self._is_stuck = True
            _log.warning(
                "The background thread is still inside the wrapped loader. "
                "It will end when the loader returns."
            )

    def _idle(self, timeout: float | None) -> bool:
        if self._stopped:
            return self._join(timeout)
        if not self._unfinished or threading.current_thread() in self._threads:
            return True
        reached = threading.Event()
        self.submit(lambda: None).add_done_callback(lambda _: reached.set())
        return reached.wait(timeout) and (not self._stopped or self._join(timeout))


_readers: weakref.WeakSet[Reader] = weakref.WeakSet()
_registry_lock = threading.RLock()
_paused = threading.local()


def _all_readers() -> list[Reader]:
    with _registry_lock:
        return list(_readers)


def _readers_of(loader: object) -> list[Reader]:
    busy = (r for r in _all_readers() if not r._stopped or any(t.is_alive() for t in r._threads))
    return [reader for reader in busy if reader._loader_id == id(loader)]


def wait_until_unread(loader: object, timeout: float | None) -> None:
    """Returns once no background thread is inside `loader` or about to enter it."""
    if not all(reader._idle(timeout) for reader in _readers_of(loader)):
        raise TimeoutError(
            f"Waited {timeout} s for the background thread of an earlier epoch "
            "to leave the wrapped loader"
        )


def stop(crews: Iterable[Workers]) -> None:
    """Drops the queued jobs and waits for the running ones."""
    ours = [crew for crew in crews if crew._pid == os.getpid()]  # a fork copies no threads
    for crew in ours:
        crew._cancel()
    for crew in ours:
        crew._finish()


def _settle(
    future: Future[T], job: Callable[[], T], errors: tuple[type[BaseException], ...]
) -> None:
    with suppress(InvalidStateError):  # cancelled meanwhile: nobody wants the outcome
        try:
            result = job()
        except errors as error:
            future.set_exception(error)
        else:
            future.set_result(result)
    del future  # the error's traceback refers to this frame: avoid a cycle


def _before_fork() -> None:
    # A lock that the user's code holds now, such as a random generator's, would stay held in
    # the child for ever.
    _paused.locks = []
    for reader in _all_readers():
        if reader._inside.acquire(timeout=0 if reader._is_stuck else FORK_GRACE):
            _paused.locks.append(reader._inside)
        else:
            reader._is_stuck = True
            _log.warning("Forking while a background thread is blocked inside its loader.")


def _after_fork_in_parent() -> None:
    while _paused.locks:
        _paused.locks.pop().release()


def _after_fork_in_child() -> None:
    global _registry_lock
    _registry_lock = threading.RLock()
    _readers.clear()


@atexit.register
def _leave_torch() -> None:
    """A thread inside a torch operator at exit aborts the process; a blocked one is harmless."""
    readers = _all_readers()
    for reader in readers:
        reader._cancel()
    threads = [thread for reader in readers for thread in reader._threads if thread.is_alive()]
    for thread in threads:  # raised as soon as the thread is back in Python
        ident, error = ctypes.c_ulong(thread.ident or 0), ctypes.py_object(SystemExit)
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, error)
    for thread in threads:
        for _ in range(60):  # for as long as the process is computing
            before = time.process_time()
            thread.join(GRACE)
            if not thread.is_alive() or time.process_time() - before < GRACE / 20:
                break


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=_after_fork_in_parent,
        after_in_child=_after_fork_in_child,
    )
