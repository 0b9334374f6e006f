"""Compiling kernels, and the machine instructions that numba does not expose."""

import logging
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils, event
from numba.extending import intrinsic

F = TypeVar("F", bound=Callable[..., Any])

_BYTES = ir.IntType(8).as_pointer()
_INT = ir.IntType(32)


class _Notice(event.Listener):  # type: ignore[misc]
    """numba tells it of real compiling only, not of loading from its cache."""

    is_given = False

    def on_start(self, _: object) -> None:
        if not _Notice.is_given:
            _Notice.is_given = True
            print("pyg_prefetch: compiling its kernels. Later runs reuse them", file=sys.stderr)

    def on_end(self, _: object) -> None:
        pass


def kernel(signature: str) -> Callable[[F], F]:
    """Compiles at once, so that no library thread holds numba's lock when a loader forks."""

    def compile_(function: F) -> F:
        with event.install_listener("numba:compile", _Notice()):
            try:
                return cast(F, numba.njit(signature, nogil=True, cache=True)(function))
            except (RuntimeError, OSError) as error:
                logging.getLogger("pyg_prefetch").info("Compiling without a cache: %s", error)
                return cast(F, numba.njit(signature, nogil=True)(function))

    return compile_


def step(function: F) -> F:
    """A part of a kernel, compiled and cached with it."""
    return cast(F, numba.njit(nogil=True, error_model="numpy")(function))


def _prefetch(typing_context: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [_BYTES, _INT, _INT, _INT])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        # For reading, into every level of the data cache. A bad address is ignored.
        builder.call(function, [builder.inttoptr(args[0], _BYTES), _INT(0), _INT(3), _INT(1)])

    return types.void(types.int64), emit


def _pointer(typing_context: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], _BYTES)

    return types.voidptr(types.int64), emit


def _copy(typing_context: Any, to: Any, source: Any, size: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        ends = [builder.inttoptr(address, _BYTES) for address in args[:2]]
        cgutils.raw_memcpy(builder, *ends, args[2], 1)

    return types.void(types.int64, types.int64, types.int64), emit


def _stream_line(typing_context: Any, to: Any, source: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        line = ir.VectorType(ir.IntType(64), 8).as_pointer()
        value = builder.load(builder.inttoptr(args[1], line), align=1)
        store = builder.store(value, builder.inttoptr(args[0], line), align=64)
        store.set_metadata("nontemporal", builder.module.add_metadata([_INT(1)]))

    return types.void(types.int64, types.int64), emit


def _fence(typing_context: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.fence("seq_cst")

    return types.void(), emit


def _count_bits(typing_context: Any, word: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.ctpop(args[0])

    return types.int64(types.int64), emit


count_bits = intrinsic(_count_bits)  # (word)
prefetch = intrinsic(_prefetch)  # (address)
pointer = intrinsic(_pointer)  # (address), for `numba.carray`
copy = intrinsic(_copy)  # (to, source, size)
stream_line = intrinsic(_stream_line)  # (to, source): 64 aligned bytes, past the caches
fence = intrinsic(_fence)  # (): makes streamed lines visible to other cores and to the device
