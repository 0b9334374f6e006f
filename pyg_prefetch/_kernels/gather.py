"""Gathers a batch's feature rows from a large host array of any dtype, without the GIL."""

import numpy as np
from numba import carray

from .jit import kernel, memcpy, pointer, prefetch

_LINE_BYTES = 64
_PREFETCH_BYTES = 8192  # how far ahead of the current row the loop prefetches


@kernel("int64(int64, int64, int64, int64, int64, int64, int64)", "gathering features")
def gather(
    source: int, num_rows: int, stride: int, row_bytes: int, ids_address: int, count: int, out: int
) -> int:
    """Copies the rows with `count` given ids from the address `source` to the address `out`.

    `stride` is in bytes. Returns -1, or the position of an id that is out of range, having copied
    nothing.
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

    rows_ahead = min(max(_PREFETCH_BYTES // row_bytes, 2), 48)
    prefetched_bytes = min(row_bytes, _PREFETCH_BYTES // 4)
    for i in range(count):
        coming = source + ids[min(i + rows_ahead, count - 1)] * stride
        for address in range(coming & -_LINE_BYTES, coming + prefetched_bytes, _LINE_BYTES):
            prefetch(address)
        memcpy(out + i * row_bytes, source + ids[i] * stride, row_bytes)
    return -1
