"""The thread of `background=True`. It runs the user's loader, so it may block for ever."""

import atexit
import ctypes
import logging
import os
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from .weak import WeakList
from .workers import GRACE, Workers

T = TypeVar("T")

FORK_GRACE = 10.0

_log = logging.getLogger("pyg_prefetch")
_readers: WeakList["Reader"] = WeakList()
_paused = threading.local()


class Reader(Workers):
    def __init__(self, loader: object, setup: Callable[[], None]) -> None:
        super().__init__(1, setup, "background")
        self.loader_id = id(loader)
        self.is_stuck = False  # whether the present job has already been waited for in vain
        # Two iterations of one loader take turns: data sets are rarely thread-safe.
        peers = _readers_of(loader)
        self.inside: threading.RLock = peers[0].inside if peers else threading.RLock()
        _readers.add(self)

    def run(self, function: Callable[[], T]) -> T:
        with self.inside:
            self.is_stuck = False
            return function()

    def leave(self) -> None:
        if not (self.is_stuck or self.join(GRACE)):
            self.is_stuck = True
            _log.warning(
                "The background thread is still inside the wrapped loader. "
                "It will end when the loader returns."
            )

    def wait_until_idle(self, timeout: float | None) -> bool:
        is_busy = self.unfinished and threading.current_thread() not in self.threads
        if is_busy and not self.submit(lambda: None).wait(timeout):
            return False
        return not self.stopped or self.join(timeout)


def _readers_of(loader: object) -> list[Reader]:
    busy = (r for r in _readers if not r.stopped or any(t.is_alive() for t in list(r.threads)))
    return [reader for reader in busy if reader.loader_id == id(loader)]


def wait_until_unread(loader: object, timeout: float | None) -> None:
    """Returns once no background thread is inside `loader` or about to enter it."""
    if not all(reader.wait_until_idle(timeout) for reader in _readers_of(loader)):
        raise TimeoutError(
            f"Waited {timeout} s for the background thread of an earlier epoch "
            "to leave the wrapped loader"
        )


def _before_fork() -> None:
    # A lock that the user's code holds now, such as a random generator's, would stay held in
    # the child for ever.
    _paused.locks = []
    for reader in _readers:
        if reader.inside.acquire(timeout=0 if reader.is_stuck else FORK_GRACE):
            _paused.locks.append(reader.inside)
        else:
            reader.is_stuck = True
            _log.warning("Forking while a background thread is blocked inside its loader.")


def _after_fork() -> None:
    while _paused.locks:
        _paused.locks.pop().release()


@atexit.register
def _leave_torch() -> None:
    """A thread inside a torch operator at exit aborts the process; a blocked one is harmless."""
    for reader in _readers:
        reader.cancel()
    threads = [thread for reader in _readers for thread in reader.threads if thread.is_alive()]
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
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_readers.clear
    )
