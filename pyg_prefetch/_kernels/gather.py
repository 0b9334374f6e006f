"""Gathers a batch's feature rows from a large host array of any dtype, without the GIL."""

from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import carray, extending, types

from .jit import Array, copy_line_uncached, kernel, memcpy, memory_fence, pointer, prefetch

_LINE_BYTES = 64
_PREFETCH_BYTES = 8192  # how far ahead of the current row the loop prefetches
_BUFFER_BYTES = 8192
_ADVISED_BYTES = (
    128 << 10
)  # Linux cuts a request down to what the disk reads ahead, by default this

# A result of at least this many bytes is written past the CPU's caches, which saves a tenth with
# two threads. A smaller one is worth leaving in them. On Intel's Skylake servers and their
# refreshes, such stores are always slower.
_IS_SKYLAKE = binding.get_host_cpu_name() in ("skylake-avx512", "cascadelake", "cooperlake")
UNCACHED_FROM = 1 << 62 if _IS_SKYLAKE else 16 << 20


@kernel("int64(int64, int64, int64, int64, int64, int64, int64, int64)", "gathering features")
def gather(
    source: int,
    num_rows: int,
    stride: int,
    row_bytes: int,
    ids_address: int,
    count: int,
    out: int,
    uncached_from: int,
) -> int:
    """Copies the rows with `count` given ids from the address `source` to the address `out`.

    `stride` is in bytes. A result of `uncached_from` bytes or more is written past the CPU's
    caches. Returns -1, or the position of an id that is out of range, having copied nothing.
    """
    ids = carray(pointer(ids_address), count, np.int64)
    for i in range(count):
        if not 0 <= ids[i] < num_rows:
            return i
    if row_bytes == 8:  # labels and edge ids: a constant size compiles to one move
        for i in range(count):
            prefetch(source + ids[min(i + 64, count - 1)] * stride)
            memcpy(out + 8 * i, source + ids[i] * stride, 8)
        return -1

    # To pass the caches, rows collect in a small buffer and leave it as whole cache lines.
    is_uncached = (
        count * row_bytes >= uncached_from and out % _LINE_BYTES == 0 and row_bytes <= _BUFFER_BYTES
    )
    buffer = np.empty(2 * _BUFFER_BYTES + _LINE_BYTES, np.uint8)
    buffer_address, filled = np.int64(buffer.ctypes.data), 0
    rows_ahead = min(max(_PREFETCH_BYTES // row_bytes, 2), 48)
    prefetched_bytes = min(row_bytes, _PREFETCH_BYTES // 4)
    for i in range(count):
        coming = source + ids[min(i + rows_ahead, count - 1)] * stride
        for address in range(coming & -_LINE_BYTES, coming + prefetched_bytes, _LINE_BYTES):
            prefetch(address)
        if not is_uncached:
            memcpy(out + i * row_bytes, source + ids[i] * stride, row_bytes)
            continue
        memcpy(buffer_address + filled, source + ids[i] * stride, row_bytes)
        filled += row_bytes
        if filled >= 1024:
            flushed = filled & -_LINE_BYTES
            for offset in range(0, flushed, _LINE_BYTES):
                copy_line_uncached(out + offset, buffer_address + offset)
            out, filled = out + flushed, filled - flushed
            memcpy(buffer_address, buffer_address + flushed, _LINE_BYTES)
    memcpy(out, buffer_address, filled)
    memory_fence()
    buffer[0] = 0  # keeps the buffer alive until here, as the loop knows it only by its address
    return -1


@extending.intrinsic  # type: ignore[untyped-decorator]
def _call_madvise(typing_context: Any, function: Any, start: Any, size: Any, advice: Any) -> Any:
    """Calls it by its address, since its name would not link on a system that lacks it."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        function_type = ir.FunctionType(ir.IntType(32), [arg.type for arg in args[1:]])
        return builder.call(builder.inttoptr(args[0], function_type.as_pointer()), args[1:])

    return types.int32(types.int64, types.int64, types.int64, types.int32), emit


@kernel("void(int64, int64, int64, int64[::1], int64[::1])", "reading mapped files")
def advise(madvise: int, advice: int, page_bytes: int, starts: Array, ends: Array) -> None:
    """Gives `advice` on ascending ranges of addresses, and joins those whose pages touch."""
    i = 0
    while i < len(starts):
        start, end = starts[i] & -page_bytes, ends[i]
        i += 1
        while i < len(starts) and starts[i] & -page_bytes < end + page_bytes:
            end = ends[i]
            i += 1
        for address in range(start, end, _ADVISED_BYTES):
            _call_madvise(madvise, address, min(end - address, _ADVISED_BYTES), advice)
