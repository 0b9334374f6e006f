"""Asks the disk for a batch's pages all at once, if an array is a mapped file that is not in RAM.

Otherwise each row is a page fault, which waits alone and reads hundreds of kilobytes around it.
All of this is a hint, which changes neither the mapping nor what is read from it.
"""

import ctypes
import mmap
import os
import sys
from bisect import bisect
from collections.abc import Callable, Iterable

import numpy as np
from torch import Tensor

from .memory import is_private_memory

# Given some of a batch's items, returns the addresses where their pieces start and where they end.
Locate = Callable[[slice], tuple[np.ndarray, np.ndarray]]

_MAPS = "/proc/self/maps"
_NOT_ON_DISK = (b"/dev/", b"/memfd:", b"/SYSV")  # shared and pinned memory
_MIN_BYTES = 1 << 20  # a few page faults read all of a smaller array
_MIN_PROBES, _ITEMS_PER_PROBE = 16, 512
_MAX_UNPROBED_ITEMS = 8192


class ReadAhead:
    """Requests the pages of one array's rows, or of one data set's graphs. Threads share it.

    It first requests those of a few items, and goes on only if that has made the thread read from
    disk. `mincore` could not tell, as it calls every page of another user's file resident. The
    longer the items have been in RAM, the more small batches pass without that probe.
    """

    def __init__(self, nbytes: int) -> None:
        from .._kernels.gather import advise

        self._advise, self._nbytes = advise, nbytes
        self._read_at_first_miss: int | None = None
        self._warm_items = self._next_probe = 0  # a race only moves a probe

    def request(self, count: int, locate: Locate) -> None:
        """Starts to read a batch of `count` items from disk, unless they seem to be in RAM."""
        self._warm_items += count
        if self._warm_items <= self._next_probe:
            return
        step = min(count // _MIN_PROBES + 1, _ITEMS_PER_PROBE)
        before = _bytes_read(by_thread=True)
        self._will_need(*locate(slice(None, None, step)))
        if _bytes_read(by_thread=True) == before:
            self._next_probe = self._warm_items + min(self._warm_items // 2, _MAX_UNPROBED_ITEMS)
        else:
            self._warm_items = self._next_probe = 0
            if not self._is_worth_loading_whole():
                self._will_need(*locate(slice(None)))

    def _is_worth_loading_whole(self) -> bool:
        """Whether to leave a file to page faults, whose large reads load all of it 3x sooner.

        That pays if it fits in RAM, once a sixteenth has been needed. If it is still cold after
        twice its size was read, it does not fit after all, as under a container's limit.
        """
        total = _bytes_read(by_thread=False)
        if self._read_at_first_miss is None:
            self._read_at_first_miss = total
        fits = self._nbytes < 0.75 * os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
        return fits and self._nbytes / 16 < total - self._read_at_first_miss < 2 * self._nbytes

    def _will_need(self, starts: np.ndarray, ends: np.ndarray) -> None:
        # Sorting the two apart pairs them differently, but they still cover the same bytes.
        self._advise(_MADVISE, _WILL_NEED, mmap.PAGESIZE, np.sort(starts), np.sort(ends))


def read_ahead_for(arrays: Iterable[Tensor | np.ndarray]) -> ReadAhead | None:
    """Returns a `ReadAhead` if any of these host arrays is a large one in a mapped file."""
    if not _MADVISE:
        return None
    spans = [
        (array.data_ptr() if isinstance(array, Tensor) else array.ctypes.data, array.nbytes)
        for array in arrays
        if array.nbytes >= _MIN_BYTES
    ]
    # Listing the mappings takes milliseconds, so ordinary memory is ruled out first.
    addresses = [start for start, size in spans if not is_private_memory(start, size)]
    is_mapped = addresses and _is_any_in_a_file(addresses)
    return ReadAhead(sum(size for _, size in spans)) if is_mapped else None


def _is_any_in_a_file(addresses: list[int]) -> bool:
    with open(_MAPS, "rb") as maps:
        lines = maps.readlines()  # "start-end permissions offset device inode path", ascending
    for address in addresses:
        after = bisect(lines, address, key=lambda line: int(line.partition(b"-")[0], 16))
        path = lines[after - 1].split(maxsplit=5)[-1]
        if path.startswith(b"/") and not path.startswith(_NOT_ON_DISK):
            return True
    return False


def _bytes_read(by_thread: bool) -> int:
    assert sys.platform == "linux"
    who = resource.RUSAGE_THREAD if by_thread else resource.RUSAGE_SELF
    return 512 * resource.getrusage(who).ru_inblock


_MADVISE = _WILL_NEED = 0  # the function's address, and its advice
if sys.platform == "linux" and os.access(_MAPS, os.R_OK):
    import resource

    _MADVISE = ctypes.cast(ctypes.CDLL(None).madvise, ctypes.c_void_p).value or 0
    _WILL_NEED = mmap.MADV_WILLNEED
