"""What all numba kernels are built with: two decorators, and instructions that numba lacks."""

import logging
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils, event

F = TypeVar("F", bound=Callable[..., Any])
Array = np.ndarray

PREFETCH_DISTANCE = 32  # how many items ahead of the current one a loop prefetches
_BYTE_POINTER = ir.IntType(8).as_pointer()
_INT32 = ir.IntType(32)


class _CompileNotice(event.Listener):  # type: ignore[misc]
    """Tells the user why the program pauses, once for a kernel and all the functions that it calls.

    numba calls it only when it really compiles, and not when it loads a kernel from its cache.
    """

    def __init__(self, purpose: str) -> None:
        self._purpose = purpose
        self._is_printed = False

    def on_start(self, _: object) -> None:
        if not self._is_printed:
            self._is_printed = True
            print(f"pyg_prefetch: compiling a kernel for {self._purpose}", file=sys.stderr)

    def on_end(self, _: object) -> None:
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


# numba calls an intrinsic with its arguments' types. It returns its signature, and an `emit` that
# writes the LLVM code. Addresses are plain integers.
_intrinsic: Callable[[Callable[..., Any]], Callable[..., Any]] = extending.intrinsic


@_intrinsic
def prefetch(typing_context: Any, address: Any) -> Any:
    """Starts to load the cache line at `address`. An invalid address is ignored."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        function_type = ir.FunctionType(ir.VoidType(), [_BYTE_POINTER, _INT32, _INT32, _INT32])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        for_reading, into_all_levels, as_data = _INT32(0), _INT32(3), _INT32(1)
        target = builder.inttoptr(args[0], _BYTE_POINTER)
        builder.call(function, [target, for_reading, into_all_levels, as_data])

    return types.void(types.int64), emit


@_intrinsic
def pointer(typing_context: Any, address: Any) -> Any:
    """Turns an address into the pointer that `numba.carray` takes."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], _BYTE_POINTER)

    return types.voidptr(types.int64), emit


@_intrinsic
def memcpy(typing_context: Any, to: Any, source: Any, size: Any) -> Any:
    """Copies `size` bytes from one address to another."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        to_pointer = builder.inttoptr(args[0], _BYTE_POINTER)
        source_pointer = builder.inttoptr(args[1], _BYTE_POINTER)
        cgutils.raw_memcpy(builder, to_pointer, source_pointer, args[2], 1)

    return types.void(types.int64, types.int64, types.int64), emit


@_intrinsic
def count_bits(typing_context: Any, word: Any) -> Any:
    """Counts the bits that are set in a 64-bit word."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.ctpop(args[0])

    return types.int64(types.int64), emit


@_intrinsic
def copy_line_uncached(typing_context: Any, to: Any, source: Any) -> Any:
    """Copies 64 bytes to an aligned address with a non-temporal store, past the CPU's caches."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        line_pointer = ir.VectorType(ir.IntType(64), 8).as_pointer()
        line = builder.load(builder.inttoptr(args[1], line_pointer), align=1)
        store = builder.store(line, builder.inttoptr(args[0], line_pointer), align=64)
        store.set_metadata("nontemporal", builder.module.add_metadata([_INT32(1)]))

    return types.void(types.int64, types.int64), emit


@_intrinsic
def memory_fence(typing_context: Any) -> Any:
    """Makes earlier non-temporal stores visible to other cores and to the GPU."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.fence("seq_cst")

    return types.void(), emit
