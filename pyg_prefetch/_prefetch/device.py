"""Chooses the device, and keeps our streams on it."""

import importlib.util
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch

# Importing PyG imports IPEX where it is installed, and survives a mismatched one. So from here
# on `torch.xpu` works, whichever of torch and IPEX provides it.
import torch_geometric  # noqa: F401

from .._callers import warn
from .._public import PublicClass

DeviceLike = torch.device | str | int | None

_PREFERRED = ("cuda", "xpu")
_STREAM_API = ("Stream", "Event", "stream", "current_stream", "device", "set_device")
_streams: dict[object, Any] = {}


class DeviceHelper(metaclass=PublicClass):
    """Picks a device (CUDA, then XPU, then the CPU) and has a side stream on it.

    A GPU that is absent gives a warning and the CPU. Nothing touches the device before
    `maybe_init_stream`. It has the interface of PyG's class of this name, for code that uses a
    wrapper's `device_helper`.

    Args:
        device: A device or its name. By default the first kind that is present.

    Example:
        >>> model = model.to(DeviceHelper().device)
    """

    def __init__(self, device: DeviceLike = None) -> None:
        self.device = _choose(device)
        module = getattr(torch, self.device.type, None)
        self.is_gpu = self.device.type != "cpu" and all(hasattr(module, a) for a in _STREAM_API)
        self.module: Any = module if self.is_gpu else None
        self.stream: Any = None
        self.stream_context: Callable[[], AbstractContextManager[Any]] = nullcontext

    def maybe_init_stream(self) -> None:
        """Takes the side stream of the target device, which is created on first use."""
        if not self.is_gpu:
            return
        # A launcher may set the rank's device after the loader is built.
        index = self.module.current_device() if self.device.index is None else self.device.index
        if self.stream is None or self.stream.device.index != index:
            self.stream = own_stream(self.module, torch.device(self.device.type, index))
            self.stream_context = partial(on_stream, self.module, self.stream)

    def maybe_wait_stream(self) -> None:
        """Makes the current stream wait for the work queued on the side stream."""
        if self.stream is not None:
            self.module.current_stream(self.stream.device).wait_stream(self.stream)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.device,)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self.device)!r})"


def own_stream(module: Any, device: torch.device, is_urgent: bool = False) -> Any:
    """This process's side stream on `device`, or the device engine's high-priority stream.

    All wrappers share them. torch caches memory per stream, so a new stream for each wrapper would
    leave another copy of its buffers reserved.
    """
    name = os.getpid(), module.Stream, device, is_urgent
    if name not in _streams:
        options = {"priority": -1} if is_urgent else {}
        _streams.setdefault(name, module.Stream(device, **options))  # another thread may be first
    return _streams[name]


def has_triton() -> bool:
    """Whether Triton, which the device engine needs, is installed. It is not imported."""
    return importlib.util.find_spec("triton") is not None


@contextmanager
def on_stream(module: Any, stream: Any) -> Iterator[None]:
    """Makes `stream` and its device current."""
    # Without the outer guard, leaving `stream` opens a context on the previous device.
    with module.device(stream.device), module.stream(stream):
        yield


def _present(device_type: str) -> bool:
    """Whether this machine has a device of that type."""
    is_available = getattr(getattr(torch, device_type, None), "is_available", None)
    return is_available is None or bool(is_available())  # "meta" has no module


def _choose(wanted: DeviceLike) -> torch.device:
    """The device that the user's argument stands for."""
    if isinstance(wanted, bool) or not isinstance(wanted, DeviceLike):
        raise TypeError(f"device must be a torch.device, a string or an index, got {wanted!r}")
    if wanted is None:
        return torch.device(next(filter(_present, _PREFERRED), "cpu"))
    try:
        if isinstance(wanted, int):
            device = torch.device(next(filter(_present, _PREFERRED), _PREFERRED[0]), wanted)
        else:
            device = torch.device(wanted)
    except RuntimeError as error:
        raise ValueError(f"device={wanted!r} is not a device: {error}") from error
    if not _present(device.type):
        warn(f"Device '{device}' is not available, so batches fall back to the CPU")
        return torch.device("cpu")
    count = getattr(getattr(torch, device.type, None), "device_count", None)
    if device.type != "cpu" and count and device.index is not None and device.index >= count():
        raise ValueError(
            f"device '{device}' does not exist: this process sees {count()} {device.type} device(s)"
        )
    return device


def has_pluggable_allocator(module: Any) -> bool:
    """Whether torch's allocator was replaced, by RMM's for example.

    `record_stream` then does nothing, and `memory_reserved` raises.
    """
    return (
        hasattr(module, "get_allocator_backend") and module.get_allocator_backend() == "pluggable"
    )
