"""The decorators that compile functions with numba."""

import logging
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from numba.core import event

F = TypeVar("F", bound=Callable[..., Any])


class _CompileNotice(event.Listener):  # type: ignore[misc]
    """Tells the user why the program pauses, once for a kernel and all the functions that it calls.

    numba calls it only when it really compiles, and not when it loads a kernel from its cache.
    """

    def __init__(self, purpose: str) -> None:
        self._purpose = purpose
        self._is_printed = False

    def on_start(self, _: object) -> None:
        """Called by numba when it begins to compile a function."""
        if not self._is_printed:
            self._is_printed = True
            print(f"pyg_prefetch: compiling a kernel for {self._purpose}", file=sys.stderr)

    def on_end(self, _: object) -> None:
        """Called by numba when it has finished. There is nothing more to say then."""
        pass


def kernel(signature: str, purpose: str) -> Callable[[F], F]:
    """Compiles a function that Python calls. It runs without the GIL, and is cached on disk.

    `purpose` completes the notice "compiling a kernel for ...". The function is compiled at once
    and not at its first call, so that none of our threads holds numba's lock when a loader forks.
    """

    def compile_now(function: F) -> F:
        with event.install_listener("numba:compile", _CompileNotice(purpose)):
            try:
                return cast(F, numba.njit(signature, nogil=True, cache=True)(function))
            except (RuntimeError, OSError) as error:
                logging.getLogger("pyg_prefetch").info("Compiling without a cache: %s", error)
                return cast(F, numba.njit(signature, nogil=True)(function))

    return compile_now


def subroutine(function: F) -> F:
    """Marks a function that only kernels call. It is compiled and cached as a part of each.

    numba renews its cache only when the kernel's own file changes. After editing a subroutine in
    another file, delete this folder's `__pycache__`.
    """
    return cast(F, numba.njit(nogil=True, error_model="numpy")(function))
