"""Follows the user's code on the side stream, to learn which tensors need protecting."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .tree import is_dense, storages_of
from .upload import upload


class SideStreamMode(TorchFunctionMode):
    """Sees each torch call of a `transform` or a `.to` method, wherever its tensors are kept.

    The tensors that the code reads are held until `stream` is done with them. The copies that it
    asks for go through pinned memory. Calls that autograd records run on the `consumer` stream:
    their backward pass will too, and nothing would protect the gradients that it allocates.
    """

    def __init__(self, module: Any, stream: Any, consumer: Any) -> None:
        super().__init__()
        self.bytes_sent = 0
        self.pinned: list[Tensor] = []  # which its copies may still be reading
        self._module, self._stream, self._consumer = module, stream, consumer
        self._device: torch.device = stream.device
        self._seen: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def survivors(self, more: Iterable[Tensor]) -> list[Tensor]:
        """The device memory behind `more`, and behind what the code touched and kept."""
        alive = [*self._seen.values(), *self._on_device(more)]
        return list(self._on_device([part for tensor in alive for part in storages_of(tensor)]))

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        inputs = list(_tensors((*args, *kwargs.values())))
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs):
            self._hold(inputs, self._consumer)
            self._consumer.wait_stream(self._stream)
            with self._module.stream(self._consumer):
                result = func(*args, **kwargs)
            self._stream.wait_stream(self._consumer)
            return result
        for tensor in self._on_device(inputs):
            if id(tensor) not in self._seen:
                self._seen[id(tensor)] = tensor
                self._hold([tensor], self._stream)
        if func is Tensor.to and self._is_upload(args[0], (*args[1:], kwargs.get("device"))):
            if args[0].is_pinned():  # it may be refilled, so its owner decides if the copy blocks
                self.pinned.append(args[0].detach())
            else:
                self.bytes_sent += args[0].nbytes
                args = (upload(args[0], self._device), *args[1:])
        result = func(*args, **kwargs)
        self._seen.update((id(tensor), tensor) for tensor in self._on_device((result,)))
        return result

    def _hold(self, tensors: list[Tensor], stream: Any) -> None:
        for tensor in self._on_device(tensors):
            for part in self._on_device(storages_of(tensor)):
                part.record_stream(stream)

    def _is_upload(self, tensor: Tensor, targets: tuple[Any, ...]) -> bool:
        plain = type(tensor) is Tensor and is_dense(tensor) and not tensor.requires_grad
        to_us = any(isinstance(t, torch.device) and t == self._device for t in targets)
        return plain and tensor.is_cpu and to_us

    def _on_device(self, values: Iterable[Any]) -> Iterator[Tensor]:
        return (tensor for tensor in _tensors(values) if tensor.device == self._device)


def _tensors(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from _tensors(value)
        elif isinstance(value, Tensor):
            yield value
