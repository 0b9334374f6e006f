"""Writes a file so that it appears whole or not at all."""

import gc
import os
import shutil
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import torch

_BLOCK_BYTES = 4 << 20


@contextmanager
def folder_beside(path: Path) -> Iterator[Path]:
    """Gives a hidden temporary folder on the same disk as `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as outer:
        (folder := Path(outer, "open")).mkdir()
        try:
            yield folder
        finally:  # workers outlive an error for a while, and must not add files during the removal
            folder.rename(Path(outer, "closed"))


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a path in a temporary folder. If the block leaves a file there, that becomes `path`."""
    with folder_beside(path) as folder:
        yield (unfinished := folder / path.name)
        if unfinished.exists():
            if path.exists():
                shutil.copymode(path, unfinished)
            unfinished.replace(path)


def file_stamp(path: Path) -> tuple[int, int] | None:
    """Returns a value that changes when the file is replaced, or None if there is none."""
    if not path.exists():
        return None
    status = path.stat()
    return status.st_ino, status.st_mtime_ns


def has_same_bytes(path: Path, other: BinaryIO) -> bool:
    with path.open("rb") as file:
        while (block := file.read(_BLOCK_BYTES)) == other.read(_BLOCK_BYTES):
            if not block:
                return True
    return False


def save_to_disk(value: object, path: Path) -> None:
    """Is `torch.save`, except that a full disk raises `OSError`, and that Ctrl-C is safe.

    An exception inside torch's writer turns into another, or aborts the process. So it runs on a
    thread, which gets no signals, and writes to something that never fails.
    """
    with path.open("wb") as file, ThreadPoolExecutor(1) as thread:
        sink: Any = _Sink(file)
        try:
            thread.submit(torch.save, value, sink).result()
        finally:
            sink.is_wanted = False
            del value  # whose mapped files a traceback would keep on the disk
            gc.collect()  # as would a cycle in torch 2.7's writer
        if sink.error is not None:
            raise sink.error
        file.flush()
        os.fsync(file.fileno())  # some file systems report a full disk only now


class _Sink:
    """Passes bytes on to a file, until they are not wanted any more or there is an `error`."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self.is_wanted = file, True
        self.error: OSError | None = None

    def write(self, data: memoryview) -> None:
        for start in range(0, len(data), _BLOCK_BYTES):
            if self.error is not None or not self.is_wanted:
                return
            try:
                self._file.write(data[start : start + _BLOCK_BYTES])
            except OSError as error:
                self.error = error.with_traceback(None)  # whose frame would outlive torch's buffer

    def flush(self) -> None:
        pass
