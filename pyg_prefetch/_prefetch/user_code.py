"""Makes it safe to run the user's code on the side stream, by watching its torch calls."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .tree import dense_parts_of, is_dense
from .upload import upload


class SideStreamMode(TorchFunctionMode):
    """Intercepts each torch call of a `transform` or a `.to` method on the side stream.

    Such code may use tensors that are not in the batch, so only its calls reveal them all. The
    mode does four things:

    - It calls `record_stream` on each device tensor that the code reads, so that its memory is not
      reused before the side stream is done with it.
    - It notes the device tensors that the code makes. Those that survive need the same protection
      on the consumer's stream; see `survivors`.
    - It sends copies from the host through pinned memory, so that they do not block.
    - It runs the calls that autograd records on the consumer's stream. Their backward pass runs on
      the same stream, and on the side stream nothing would protect the gradients.

    Args:
        module: The device's module, such as `torch.cuda`.
        stream: The side stream, which is current while the code runs.
        consumer: The stream of the user's step.
    """

    def __init__(self, module: Any, stream: Any, consumer: Any) -> None:
        super().__init__()
        self.bytes_sent = 0
        self.pinned: list[Tensor] = []  # the user's own pinned tensors, which copies may be reading
        self._module = module
        self._stream = stream
        self._consumer = consumer
        self._device: torch.device = stream.device
        self._touched: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def survivors(self, results: Iterable[Tensor]) -> list[Tensor]:
        """Returns dense tensors that cover the device memory which the code has left behind.

        That is the memory of its `results`, and of every tensor that it touched and is still alive.
        """
        alive = [*self._touched.values(), *self._on_device(results)]
        parts = [part for tensor in alive for part in dense_parts_of(tensor)]
        return list(self._on_device(parts))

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

        inputs = list(_tensors_among((*args, *kwargs.values())))
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs):
            # Autograd records this call, so it runs on the consumer's stream, in order with ours.
            self._record_stream(inputs, self._consumer)
            self._consumer.wait_stream(self._stream)
            with self._module.stream(self._consumer):
                result = func(*args, **kwargs)
            self._stream.wait_stream(self._consumer)
            return result

        for tensor in self._on_device(inputs):
            if id(tensor) not in self._touched:
                self._touched[id(tensor)] = tensor
                self._record_stream([tensor], self._stream)
        if func is Tensor.to and self._is_upload(args[0], (*args[1:], kwargs.get("device"))):
            source = args[0]
            if source.is_pinned():  # it may be refilled, so its owner decides if the copy blocks
                self.pinned.append(source.detach())
            else:
                self.bytes_sent += source.nbytes
                args = (upload(source, self._device), *args[1:])
        result = func(*args, **kwargs)
        self._touched.update((id(tensor), tensor) for tensor in self._on_device((result,)))
        return result

    def _record_stream(self, tensors: list[Tensor], stream: Any) -> None:
        """Keeps the device memory of `tensors` from being reused until `stream` is done with it."""
        for tensor in self._on_device(tensors):
            for part in self._on_device(dense_parts_of(tensor)):
                part.record_stream(stream)

    def _is_upload(self, tensor: Tensor, arguments: tuple[Any, ...]) -> bool:
        """Returns whether `tensor.to(*arguments)` sends an ordinary host tensor to our device."""
        is_ordinary = type(tensor) is Tensor and is_dense(tensor) and not tensor.requires_grad
        names_our_device = any(
            isinstance(argument, torch.device) and argument == self._device
            for argument in arguments
        )
        return is_ordinary and tensor.is_cpu and names_our_device

    def _on_device(self, values: Iterable[Any]) -> Iterator[Tensor]:
        """Yields the tensors among `values` that are on our device."""
        return (tensor for tensor in _tensors_among(values) if tensor.device == self._device)


def _tensors_among(values: Iterable[Any]) -> Iterator[Tensor]:
    """Yields the tensors among `values`, looking inside lists and tuples."""
    for value in values:
        if isinstance(value, list | tuple):
            yield from _tensors_among(value)
        elif isinstance(value, Tensor):
            yield value
