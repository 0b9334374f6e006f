"""Sends a batch to the device on the side stream, and hands it over to the consumer's stream."""

import inspect
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor

from ._device import DeviceHelper, on_stream
from ._staging import upload_all
from ._tree import Tree, detached_copy, tensors_in
from ._watch import Watch


@dataclass
class Parcel:
    """A batch whose copies are queued. Only `Transfer.receive` makes it safe to read."""

    open: Callable[[], Any]
    tensors: list[Tensor] = field(default_factory=list)  # at least one per device allocation
    events: list[Any] = field(default_factory=list)
    bytes_sent: int = 0

    def include(self, other: "Parcel") -> None:
        self.tensors += other.tensors
        self.events += other.events
        self.bytes_sent += other.bytes_sent


class Transfer:
    """The moves of one iteration, to the device that is current when it starts."""

    def __init__(self, helper: DeviceHelper, keep: Collection[str]) -> None:
        helper.maybe_init_stream()
        self.keep = keep
        self.stream = helper.stream  # None on a device without streams
        self.device = helper.device if self.stream is None else self.stream.device
        self.on_side_stream = helper.stream_context
        self._module = helper.module

    def enter_thread(self) -> None:
        """Without this, the threads of every rank would open a context on device 0."""
        if self.stream is not None:
            self._module.set_device(self.device)

    def current_stream(self) -> Any:
        return self._module.current_stream(self.device)

    def current_stream_context(self) -> Callable[[], AbstractContextManager[None]]:
        """A way for another thread to use the stream that is current here."""
        if self.stream is None:
            return nullcontext
        return partial(on_stream, self._module, self.current_stream())

    def take(self, batch: Any) -> Callable[[], Parcel]:
        """Runs the user's code in `batch` now. Returns the rest as a job for any thread."""
        tree = Tree(batch, self.keep)
        parcel = Parcel(lambda: None)
        parcel.tensors = [t for t in tree.tensors if t.device == self.device]
        if parcel.tensors:  # the loader may still be writing them on its stream
            parcel.events.append(self.current_stream().record_event())
        movers: list[Callable[[], Any]] = []
        for path, mover in tree.movers:
            held, move = tensors_in(mover), partial(self._call_to, path, detached_copy(mover))
            if any(t.requires_grad for t in held):
                movers.append(move)  # at hand-over, like every learned tensor
            else:
                moved = self.run(move, after_consumer=not all(t.is_cpu for t in held))
                parcel.include(moved)
                movers.append(moved.open)
        return partial(self._send, tree, movers, parcel)

    def _send(self, tree: Tree, movers: list[Callable[[], Any]], parcel: Parcel) -> Parcel:
        with self.on_side_stream():
            tensors = self.upload(tree.tensors, parcel)
            parcel.events.append(self.stream.record_event())
        parcel.open = lambda: tree.build(self._move_rest(tensors), [move() for move in movers])
        return parcel

    def upload(self, tensors: list[Tensor], parcel: Parcel) -> list[Tensor]:
        """Replaces those that can travel early by copies queued on the current stream.

        A learned tensor cannot: the optimiser changes it between now and its step.
        """
        early = [t for t in tensors if t.is_cpu and not t.requires_grad]
        copies, owners = upload_all(early, self.device)
        parcel.tensors += owners
        parcel.bytes_sent += sum(t.nbytes for t in early)
        new = dict(zip(map(id, early), copies, strict=True))
        return [new.get(id(t), t) for t in tensors]

    def _move_rest(self, tensors: list[Tensor]) -> list[Tensor]:
        return [t if t.device == self.device else t.to(self.device) for t in tensors]

    def move(self, batch: Any) -> Parcel:
        """Moves `batch` on the current stream, or with blocking copies where there is none."""
        tree = Tree(batch, self.keep)
        parcel = Parcel(lambda: moved)
        if self.stream is None:
            tensors = tree.tensors
            parcel.bytes_sent = sum(t.nbytes for t in tensors if t.device != self.device)
        else:
            with self._module.device(self.device):
                tensors = self.upload(tree.tensors, parcel)
        movers = [self._call_to(path, detached_copy(obj)) for path, obj in tree.movers]
        moved = tree.build(self._move_rest(tensors), movers)
        return parcel

    def run(self, code: Callable[[], Any], after_consumer: bool = True) -> Parcel:
        """Runs the user's `code` here, with its kernels on the side stream."""
        if self.stream is None:
            result = code()
            return Parcel(lambda: result)
        consumer = self.current_stream()
        if after_consumer:  # it may read what the step has written
            self.stream.wait_stream(consumer)
        with self.on_side_stream():
            with Watch(self._module, self.stream, consumer) as watch:
                result = code()
            event = self.stream.record_event()
        returned = tensors_in(result)  # compiled code hides its calls, but not its result
        return Parcel(lambda: result, watch.survivors(returned), [event], watch.bytes_sent)

    def receive(self, parcel: Parcel) -> Any:
        """The batch, complete for the current stream, and not reused while that may read it."""
        if parcel.events:
            stream = self.current_stream()
            for event in parcel.events:
                stream.wait_event(event)
            for tensor in parcel.tensors:
                tensor.record_stream(stream)
        return parcel.open()

    def _call_to(self, path: str, obj: Any) -> Any:
        what = f"{type(obj).__name__}.to({str(self.device)!r})"
        non_blocking = self.stream is not None and _takes_non_blocking(obj.to)
        try:
            moved = obj.to(self.device, non_blocking=True) if non_blocking else obj.to(self.device)
        except Exception as error:
            raise _like(error, f"Could not move {path}: {what} raised: {error}") from error
        if moved is None:
            raise TypeError(f"Could not move {path}: {what} returned None, not the moved object")
        return moved


def _takes_non_blocking(method: Callable[..., Any]) -> bool:
    if not inspect.ismethod(method):  # written in C, so without a signature
        return False
    parameters = inspect.signature(method).parameters
    return "non_blocking" in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def _like(error: Exception, message: str) -> Exception:
    """An error of the same type where that can be built: callers catch out-of-memory by type."""
    try:
        return type(error)(message)
    except TypeError:
        return RuntimeError(message)
