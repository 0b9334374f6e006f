"""Has a `DataLoader`'s workers send each batch as one message, through a copy of the loader.

torch sends every tensor through a shared-memory file of its own. That costs the training process a
third of a millisecond, and a file descriptor for as long as the tensor lives. A batch of graphs has
dozens of small tensors, so we put their bytes into the pickle itself.
"""

import ctypes
import io
import pickle
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.utils.data import DataLoader

from .._internals import forget_workers
from .._source import Context
from .tree import is_dense

_MOST_BYTES = 512 << 10  # a larger tensor arrives sooner through shared memory than through a pipe


class InOneMessage:
    """A `collate_fn` around another. The loader still yields what that one gives."""

    def __init__(self, collate_fn: Callable[[Any], object]) -> None:
        self._collate_fn = collate_fn

    def __call__(self, items: Any) -> object:
        # Pickled here, where an error reaches the user. torch's queue would drop it, and hang.
        _Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(self._collate_fn(items))
        return _Message(file.getvalue())


class _Message:
    """Turns into the batch when the training process takes it from the queue."""

    def __init__(self, pickled: bytes) -> None:
        self._pickled = pickled

    def __reduce__(self) -> tuple[object, ...]:
        return pickle.loads, (self._pickled,)


class _Pickler(ForkingPickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is Tensor and value.is_cpu and is_dense(value) and not value.requires_grad:
            if value.nbytes > _MOST_BYTES:
                return NotImplemented
            value = value.resolve_conj().resolve_neg()
            value = value if value.is_contiguous() else value.clone()  # which closes any gaps
            data = ctypes.string_at(value.data_ptr(), value.nbytes)
            return _tensor_of, (data, value.shape, value.stride(), value.dtype)
        # torch takes every other kind of tensor apart down to its storages.
        is_host_storage = type(value) is UntypedStorage and value.device.type == "cpu"
        if is_host_storage and value.nbytes() <= _MOST_BYTES:
            return _storage_of, (ctypes.string_at(value.data_ptr(), value.nbytes()),)
        return NotImplemented


def _tensor_of(data: bytes, shape: torch.Size, strides: tuple[int, ...], dtype: Any) -> Tensor:
    tensor = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
    ctypes.memmove(tensor.data_ptr(), data, len(data))
    return tensor


def _storage_of(data: bytes) -> UntypedStorage:
    return _tensor_of(data, torch.Size([len(data)]), (1,), torch.uint8).untyped_storage()


def kept_for_workers(context: Context, stamp: object, make: Callable[[], DataLoader[Any]]) -> Any:
    """The loader that `make` gives in place of the user's.

    With `persistent_workers`, it is kept between epochs so that its workers are too.
    """
    if not context.loader.persistent_workers:
        return make()
    return context.memos.get("persistent workers", stamp, lambda: _WorkerOwner(make())).loader


class _WorkerOwner:
    """Ends a loader's persistent workers as soon as it is dropped itself.

    PyG's loaders refer to themselves, so their workers would wait for the garbage collector, and
    then stall it for seconds.
    """

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.loader = loader

    def __del__(self) -> None:
        forget_workers(self.loader)
