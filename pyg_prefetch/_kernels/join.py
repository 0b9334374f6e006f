"""Cuts all the tensors of a batch of small graphs out of a data set's storage, without the GIL.

Whatever its shape, a tensor counts as `planes` times `entries` times `width` elements, and graphs
follow one another along the entries. So `x` has one plane, and `edge_index` has two.
"""

import numpy as np
from numba import carray

from .jit import Array, kernel, memcpy, pointer, prefetch, subroutine

# What a tensor holds: an attribute's values, PyG's `batch` or `ptr`, or a mask of the real entries.
VALUES, BATCH, PTR, MASK = range(4)
NO_SHIFT = -1

_LINE_BYTES = 64
_GRAPHS_AHEAD = 4  # how far ahead of the current graph the loop prefetches
_PREFETCH_BYTES = 1024


@subroutine
def _copy_strided(
    out: int, first: int, count: int, width: int, itemsize: int, stride: int, step: int
) -> None:
    run = max(width, 1) if step == itemsize else 1  # how many elements lie side by side
    for entry in range(count):
        for element in range(0, width, run):
            to = out + (entry * width + element) * itemsize
            memcpy(to, first + entry * stride + element * step, run * itemsize)


@subroutine
def _write_plane(
    out: int, column: int, plane: int, form: Array, sources: Array, graphs: Array, slices: Array
) -> bool:
    row, start_at, width, itemsize = form[1], form[2], form[4], form[5]
    is_shifted, shift_row = form[6] != NO_SHIFT, form[6] + plane * form[7]
    real, total, entry_bytes = len(graphs), slices[row, -1], width * itemsize
    for place in range(real):
        coming = min(place + _GRAPHS_AHEAD, real - 1)
        shard = graphs[coming, 0]
        first = sources[shard, column, 0] + plane * sources[shard, column, 2]
        first += graphs[coming, start_at] * sources[shard, column, 3]
        size = min((slices[row, coming + 1] - slices[row, coming]) * entry_bytes, _PREFETCH_BYTES)
        for address in range(first & -_LINE_BYTES, first + size, _LINE_BYTES):
            prefetch(address)

        shard, start = graphs[place, 0], graphs[place, start_at]
        count = slices[row, place + 1] - slices[row, place]
        if not 0 <= start <= sources[shard, column, 1] - count:
            return False
        stride, step = sources[shard, column, 3], sources[shard, column, 4]
        first = sources[shard, column, 0] + plane * sources[shard, column, 2] + start * stride
        to = out + slices[row, place] * entry_bytes
        if stride == entry_bytes and (step == itemsize or width == 1):
            memcpy(to, first, count * entry_bytes)
        else:
            _copy_strided(to, first, count, width, itemsize, stride, step)
        if is_shifted:
            ids, offset = carray(pointer(to), count * width, np.int64), slices[shift_row, place]
            for i in range(count * width):
                ids[np.uint64(i)] += offset

    # Padding is zeros, or ids that are spread evenly over those of the last graph.
    to, count = out + slices[row, real] * entry_bytes, total - slices[row, real]
    if is_shifted:
        ids, lowest = carray(pointer(to), count * width, np.int64), slices[shift_row, -2]
        for i in range(count * width):
            ids[i] = lowest + i // width * (slices[shift_row, -1] - lowest) // count
    else:
        raw = carray(pointer(to), count * entry_bytes, np.uint8)
        for i in range(count * entry_bytes):
            raw[np.uint64(i)] = 0
    return True


@kernel(
    "boolean(int64[::1], int64[:, ::1], int64[:, :, ::1], int64[:, ::1], int64[:, ::1])",
    "joining graphs",
)
def write_batch(targets: Array, forms: Array, sources: Array, graphs: Array, slices: Array) -> bool:
    """Fills a batch's tensors. Returns False, rather than copy anything that is out of bounds.

    Args:
        targets: The address of each tensor, which has as many entries as its row of `slices` says.
        forms: For each tensor: what it holds, its row of `slices`, its column of `graphs`, its
            planes, width and item size, the row by which its first plane is shifted, and how many
            rows further on the next plane's is.
        sources: For each shard and attribute: the address, the entries, and the bytes from one
            plane, entry and element to the next.
        graphs: For each real graph: its shard, and then where it starts in the stored tensors.
        slices: Rows that say where each graph begins in the batch, and where the last one ends. The
            graphs after the real ones are padding.
    """
    real, count = len(graphs), slices.shape[1] - 1
    for place in range(real):
        if not (place < count and 0 <= graphs[place, 0] < len(sources)):
            return False
    for column in range(len(targets)):
        out, kind, row = targets[column], forms[column, 0], forms[column, 1]
        total = slices[row, count]
        for place in range(count):
            if not 0 <= slices[row, place] <= slices[row, place + 1]:
                return False
        if kind == VALUES:
            plane_bytes = total * forms[column, 4] * forms[column, 5]
            for plane in range(forms[column, 3]):
                to = out + plane * plane_bytes
                if not _write_plane(to, column, plane, forms[column], sources, graphs, slices):
                    return False
        elif kind == BATCH:
            graph_of_entry = carray(pointer(out), total, np.int64)
            for place in range(count):
                for i in range(slices[row, place], slices[row, place + 1]):
                    graph_of_entry[np.uint64(i)] = place
        elif kind == PTR:
            ptr = carray(pointer(out), count + 1, np.int64)
            for place in range(count + 1):
                ptr[place] = slices[row, place]
        else:
            mask, real_total = carray(pointer(out), total, np.uint8), slices[row, real]
            for i in range(total):
                mask[np.uint64(i)] = i < real_total
    return True
