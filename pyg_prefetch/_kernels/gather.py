"""Copies rows by id, for any dtype."""

import numpy as np
from llvmlite import binding
from numba import carray

from .jit import copy, fence, kernel, pointer, prefetch, stream_line

_LINE = 64
_AHEAD_BYTES = 8192
_BUFFER = 8192
# The size from which a result passes the caches: a smaller one is worth leaving in them. On Intel's
# Skylake servers and their refreshes, such stores are always the slower ones.
_IS_SKYLAKE = binding.get_host_cpu_name() in ("skylake-avx512", "cascadelake", "cooperlake")
STREAM_FROM = 1 << 62 if _IS_SKYLAKE else 16 << 20


@kernel("int64(int64, int64, int64, int64, int64, int64, int64, int64)")
def gather(
    source: int, rows: int, stride: int, width: int, index: int, n: int, out: int, stream_from: int
) -> int:
    """Takes addresses and sizes in bytes. Returns the position of a bad id, or -1."""
    ids = carray(pointer(index), n, np.int64)
    for i in range(n):
        if not 0 <= ids[i] < rows:
            return i
    if width == 8:  # labels and edge ids: a constant size compiles to one move
        for i in range(n):
            prefetch(source + ids[min(i + 64, n - 1)] * stride)
            copy(out + 8 * i, source + ids[i] * stride, 8)
        return -1

    # Rows collect in a small buffer and leave it as whole lines, so `out` is never read.
    streams = n * width >= stream_from and out % _LINE == 0 and width <= _BUFFER
    buffer = np.empty(2 * _BUFFER + _LINE, np.uint8)
    start, filled = np.int64(buffer.ctypes.data), 0
    ahead, span = min(max(_AHEAD_BYTES // width, 2), 48), min(width, _AHEAD_BYTES // 4)
    for i in range(n):
        coming = source + ids[min(i + ahead, n - 1)] * stride
        for address in range(coming & -_LINE, coming + span, _LINE):
            prefetch(address)
        if not streams:
            copy(out + i * width, source + ids[i] * stride, width)
            continue
        copy(start + filled, source + ids[i] * stride, width)
        filled += width
        if filled >= 1024:
            whole = filled & -_LINE
            for offset in range(0, whole, _LINE):
                stream_line(out + offset, start + offset)
            out, filled = out + whole, filled - whole
            copy(start, start + whole, _LINE)
    copy(out, start, filled)
    fence()
    buffer[0] = 0  # keeps it alive: the loop knows it only by address
    return -1
