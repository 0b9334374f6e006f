"""Maps again the file that a storage lies in, here or in a process that is being spawned.

Linux tells which file is behind an address, and which of its pages this process has written to.
A file is passed on as a descriptor and never by name, since the name may lead to another by then.
"""

import ctypes
import functools
import mmap
import os
import re
import sys
import weakref
from collections.abc import Iterator
from multiprocessing import reduction
from multiprocessing.context import get_spawning_popen
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import torch
from torch import UntypedStorage

from .._internals import keep_devices_in_load

CAN_REMAP = os.access("/proc/self/pagemap", os.R_OK)

# Without it, Linux refuses a private mapping that is larger than memory. Python 3.13 has the name.
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)
_PRESENT_OR_SWAPPED, _OF_A_FILE = np.uint64(3 << 62), np.uint64(1 << 61)  # in /proc/self/pagemap
_PAGES_PER_READ = 1 << 16
_SHARED_BY_TORCH = re.compile(r"/dev/shm/torch(_\d+)+( \(deleted\))?")  # it passes these on itself


class Region(NamedTuple):
    """The addresses from `start` to `end`, which show a file from `offset` on."""

    start: int
    end: int
    offset: int
    name: str
    inode: int
    writes_through: bool

    def offset_of(self, address: int) -> int:
        return self.offset + address - self.start


def map_file(descriptor: int, writes_through: bool = False) -> UntypedStorage:
    """Maps a whole file, which stays open while the storage or a slice of it lives."""
    if writes_through:
        mapping = mmap.mmap(descriptor, 0)
    elif _NO_RESERVE:
        mapping = mmap.mmap(descriptor, 0, mmap.MAP_PRIVATE | _NO_RESERVE)
    else:
        mapping = mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY)
    return torch.frombuffer(mapping, dtype=torch.uint8).untyped_storage()


def load_mapped(path: Path, same_bytes: BinaryIO) -> Any:
    """Is `torch.load(path, mmap=True)`, with the tensors mapped from the open file `same_bytes`.

    torch's own private mapping cannot be larger than memory, and keeps no descriptor to pass on.
    So we have it make a shared one, which only tells us where each storage is.
    """
    if not CAN_REMAP:
        return torch.load(path, mmap=True, weights_only=False)
    whole, regions = map_file(same_bytes.fileno()), functools.cache(_file_regions)

    def move(storage: Any, location: str) -> Any:
        keep_devices_in_load()
        if location != "cpu":
            return None  # which leaves it to torch
        if (region := _region_of(storage, regions())) is None:  # it is empty
            return storage.clone()
        offset = region.offset_of(storage.data_ptr())
        return whole[offset : offset + storage.nbytes()]

    with torch.serialization.set_default_mmap_options(mmap.MAP_SHARED):
        return torch.load(path, move, mmap=True, weights_only=False)


def _file_regions() -> list[Region]:
    regions = []
    for line in os.fsdecode(Path("/proc/self/maps").read_bytes()).split("\n")[:-1]:
        addresses, permissions, offset, _, inode, *name = line.split(maxsplit=5)
        if name and name[0].startswith("/"):
            start, end = (int(address, 16) for address in addresses.split("-"))
            where = start, end, int(offset, 16)
            regions.append(Region(*where, name[0], int(inode), permissions == "rw-s"))
    return regions


def _region_of(storage: UntypedStorage, regions: list[Region]) -> Region | None:
    start, end = storage.data_ptr(), storage.data_ptr() + storage.nbytes()
    return next((each for each in regions if each.start <= start < end <= each.end), None)


class SentFile:
    """An open file. Unpickled in the process that is being spawned, it is a mapping of it all."""

    def __init__(self, file: BinaryIO, writes_through: bool) -> None:
        self.descriptor, self._writes_through = file.fileno(), writes_through
        weakref.finalize(self, file.close)

    def __reduce__(self) -> tuple[object, ...]:
        return _map_received, (reduction.DupFd(self.descriptor), self._writes_through)


def _map_received(sent: Any, writes_through: bool) -> UntypedStorage:
    descriptor = sent.detach()
    try:
        return map_file(descriptor, writes_through)
    finally:
        os.close(descriptor)


# A descriptor must stay open until its process has started, which is after it has been pickled.
_sent_by_process: weakref.WeakKeyDictionary[object, dict[Region, SentFile | None]]
_sent_by_process = weakref.WeakKeyDictionary()


def place_in_file(storage: UntypedStorage) -> tuple[SentFile, int] | None:
    """The file and offset at which the process that is being spawned finds the storage's bytes."""
    process = get_spawning_popen()
    if process is None or not CAN_REMAP or storage.device.type != "cpu":
        return None
    if process not in _sent_by_process:
        _sent_by_process[process] = dict.fromkeys(_file_regions())
    sent = _sent_by_process[process]
    region = _region_of(storage, list(sent))
    if region is None or _SHARED_BY_TORCH.fullmatch(region.name):
        return None
    file = sent[region] = sent[region] or _reopen(region)
    if file is None or _is_edited(storage, region, file.descriptor):
        return None
    return file, region.offset_of(storage.data_ptr())


def _reopen(region: Region) -> SentFile | None:
    """Finds the file by its name or, if it has lost that, among those that we have open."""
    access, mode = (os.R_OK | os.W_OK, "r+b") if region.writes_through else (os.R_OK, "rb")
    for path in (region.name, *map(str, Path("/proc/self/fd").iterdir())):
        if os.path.isfile(path) and os.access(path, access) and _leads_to(path, region):
            file: Any = open(path, mode)  # noqa: SIM115
            if _leads_to(f"/proc/self/fd/{file.fileno()}", region):  # it was not replaced just now
                return SentFile(file, region.writes_through)
            file.close()
    return None


def _leads_to(path: str, region: Region) -> bool:
    try:
        name = os.readlink(path) if os.path.islink(path) else path
        return (name, os.stat(path).st_ino) == (region.name, region.inode)
    except FileNotFoundError:  # another thread has closed it
        return False


def _is_edited(storage: UntypedStorage, region: Region, descriptor: int) -> bool:
    """Compares the copied pages with the file. One may also be copied for a neighbor's edit."""
    start, end = storage.data_ptr(), storage.data_ptr() + storage.nbytes()
    for page in _copied_pages(start // mmap.PAGESIZE, -(-end // mmap.PAGESIZE)):
        first = max(start, page * mmap.PAGESIZE)
        size = min(end, (page + 1) * mmap.PAGESIZE) - first
        if ctypes.string_at(first, size) != os.pread(descriptor, size, region.offset_of(first)):
            return True
    return False


def _copied_pages(first: int, end: int) -> Iterator[int]:
    with open("/proc/self/pagemap", "rb", buffering=0) as table:
        for page in range(first, end, _PAGES_PER_READ):
            count = min(_PAGES_PER_READ, end - page)
            entries = np.frombuffer(os.pread(table.fileno(), 8 * count, 8 * page), np.uint64)
            is_copied = (entries & _PRESENT_OR_SWAPPED != 0) & (entries & _OF_A_FILE == 0)
            yield from (page + np.flatnonzero(is_copied)).tolist()
