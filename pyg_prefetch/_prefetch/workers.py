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

from .._internals import allocate_for_process, forget_workers
from .._memo import Memos
from .sharing import guard_pickling
from .tree import is_dense

_MOST_BYTES = 512 << 10  # copying a larger tensor takes longer than giving it a file of its own
_KEPT = "_pyg_prefetch_workers"
_MOST_PIPED_BYTES = 4000  # a pipe takes so many in one piece


class InOneMessage:
    """A `collate_fn` around another. The loader still yields what that one gives."""

    def __init__(self, collate_fn: Callable[[Any], object]) -> None:
        self._collate_fn = collate_fn

    def __call__(self, items: Any) -> object:
        # Pickled here, where an error reaches the user. torch's queue would drop it, and hang.
        _Pickler(file := io.BytesIO()).dump(self._collate_fn(items))
        return _Message(file.getbuffer())


class _Message:
    """Turns into the batch when the training process takes it from the queue.

    A long one goes through shared memory. If its worker died with it half written to the queue's
    pipe, the training process would wait for the rest for ever.
    """

    def __init__(self, pickled: memoryview) -> None:
        self._pickled: bytes | Tensor
        if len(pickled) <= _MOST_PIPED_BYTES:
            self._pickled = bytes(pickled)
        else:
            self._pickled = allocate_for_process(None, [len(pickled)], torch.uint8)
            self._pickled.numpy().data[:] = pickled

    def __reduce__(self) -> tuple[object, ...]:
        return _unpickled, (self._pickled,)


def _unpickled(pickled: bytes | Tensor) -> object:
    return pickle.loads(pickled if isinstance(pickled, bytes) else pickled.numpy().data)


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


def can_be_copied(loader: object) -> bool:
    """Whether a copy neither closes the loader's files when it is dropped, nor fails to be made."""
    return not (hasattr(type(loader), "__del__") or hasattr(type(loader), "__getattr__"))


def kept_for_workers(
    loader: Any, purpose: str, make: Callable[[], DataLoader[Any]], memos: Memos | None = None
) -> Any:
    """The loader that `make` gives in place of the user's.

    With `persistent_workers`, it lasts as long as the user's, whichever wrapper reads that. So it
    is kept there, as torch keeps its own workers. From a table of ours, a `collate_fn` that refers
    to the loader would keep both alive for ever.

    PyG's sampling loaders are freed only by the garbage collector, which takes seconds to end a
    worker. So theirs are kept in the wrapper's `memos`.
    """
    guard_pickling()  # so that spawned workers map a mapped data set, and do not copy it
    if not loader.persistent_workers:
        return make()
    if memos is not None:
        return memos.get(
            "workers", (purpose, id(loader)), lambda: _WorkerOwner(make(), purpose)
        ).loader
    kept = vars(loader).get(_KEPT)
    if kept is None or kept.purpose != (purpose, id(loader)):  # a copy may have inherited it
        end_workers(loader)
        kept = vars(loader)[_KEPT] = _WorkerOwner(make(), (purpose, id(loader)))
    return kept.loader


def end_workers(loader: object) -> None:
    """Ends the persistent workers that we have started for `loader`."""
    if isinstance(loader, DataLoader):
        vars(loader).pop(_KEPT, None)


class _WorkerOwner:
    """Ends a loader's persistent workers as soon as it is dropped itself.

    PyG's loaders refer to themselves, so their workers would wait for the garbage collector, and
    then stall it for seconds.
    """

    def __init__(self, loader: DataLoader[Any], purpose: object) -> None:
        self.loader, self.purpose = loader, purpose

    def __reduce__(self) -> tuple[object, ...]:
        return type(None), ()  # a pickle of the user's loader has no workers

    def __del__(self) -> None:
        forget_workers(self.loader)
