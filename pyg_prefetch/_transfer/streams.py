"""Sends a batch to a GPU on the side stream, and hands it over to the consumer's stream."""

import math
from collections import deque
from collections.abc import Callable, Collection, Hashable, Sequence
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from .device import DeviceHelper, on_stream
from .transfer import Shipment, Transfer
from .tree import Tree, detached_copy, tensors_in
from .upload import SMALL, upload_all
from .user_code import SideStreamMode

T = TypeVar("T")

WORTH_A_THREAD = 1 << 20  # bytes. Copying fewer takes less time than handing them over


class Unpacked(NamedTuple):
    """A batch whose user code has run, so that any thread may send its tensors."""

    tree: Tree
    movers: list[Callable[[], object]]
    shipment: Shipment

    def is_heavy(self) -> bool:
        return sum([t.nbytes for t in self.tree.tensors if t.is_cpu]) >= WORTH_A_THREAD


class DeviceState:
    """What outlives an epoch."""

    # Where the consumer stood at the last hand-over: epochs may be too short to hold it back.
    consumer: torch.Stream | None = None
    stepped: torch.Event | None = None
    urgent: torch.Stream | None = None  # the allocator caches per stream, so there is only one


class StreamTransfer(Transfer):
    """To the device that is current when it opens."""

    stream: torch.Stream
    _current: torch.Stream

    def __init__(self, helper: DeviceHelper, keep: Collection[str], state: DeviceState) -> None:
        super().__init__(helper.device, keep)
        self.module = helper.module
        self._helper, self._state = helper, state
        # Its own copy: another iterator's latest hand-over may be as late as this one's.
        self._consumer, self._stepped = state.consumer, state.stepped
        self._is_capturing = getattr(self.module, "is_current_stream_capturing", bool)
        self._held: deque[tuple[torch.Event, object, Callable[[], object]]] = deque()

    def open(self) -> None:
        self._helper.maybe_init_stream()
        self.stream = self._helper.stream
        self.device = self.stream.device

    def close(self) -> None:
        for event, _, _ in list(self._held):
            event.synchronize()
        self._release()

    def hold(self, event: torch.Event, read: object, then: Callable[[], object] = bool) -> None:
        """Keeps what is `read` alive until `event` has passed, and `then` calls a function.

        torch knows nothing of what a Triton kernel reads, nor of a pinned tensor from NumPy.
        """
        self._held.append((event, read, then))

    def _release(self) -> None:
        with suppress(IndexError):  # `close` may be called from another thread meanwhile
            while self._held and self._held[0][0].query():
                self._held.popleft()[2]()

    def enter_thread(self) -> None:
        """Without this, the threads of every rank would open a context on device 0."""
        self.module.set_device(self.device)

    def current_stream(self) -> torch.Stream:
        return self.module.current_stream(self.device.index)  # type: ignore[no-any-return]

    def current_stream_context(self) -> Callable[[], AbstractContextManager[None]]:
        return partial(on_stream, self.module, self.current_stream())

    def on_side(self, function: Callable[..., T], *args: object) -> T:
        """Calls `function` with our device and stream current, in half the calls of `on_stream`."""
        module, index = self.module, self.device.index
        with module.device(index):
            previous = module.current_stream(index)
            try:
                module.set_stream(self.stream)
                return function(*args)
            finally:
                module.set_stream(previous)

    def allocate(self, purpose: Hashable, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """From torch's caching host allocator. Small tensors are packed later, so stay plain."""
        if math.prod(shape) * dtype.itemsize <= SMALL:
            return torch.empty(shape, dtype=dtype, device="cpu")
        with self.module.device(self.device.index):  # pinning opens a context on the current one
            return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)

    def unpack(self, batch: object) -> Unpacked:
        """Runs the user's code in `batch`."""
        tree = Tree(batch, self.keep)
        shipment = Shipment(bool, [t for t in tree.tensors if t.device == self.device])
        if shipment.tensors:  # the loader may still be writing them on its stream
            shipment.events.append(self.current_stream().record_event())
        movers: list[Callable[[], object]] = []
        for path, mover in tree.movers:
            held, move = tensors_in(mover), partial(self.call_to, path, detached_copy(mover))
            if any(t.requires_grad for t in held):
                movers.append(move)  # at hand-over, like every learned tensor
            else:
                moved = self.run(move, after_consumer=not all(t.is_cpu for t in held))
                shipment.include(moved)
                movers.append(moved.open)
        return Unpacked(tree, movers, shipment)

    def send(self, unpacked: Unpacked) -> Shipment:
        tree, movers, shipment = unpacked
        pinned: list[Tensor] = []
        tensors = self.on_side(self.upload, tree.tensors, shipment, pinned.append)
        self.seal(shipment, list(map(Tensor.detach, pinned)))  # `.data = ...` cannot free those
        shipment.open = partial(self._open, tree, tensors, movers)
        return shipment

    def _open(
        self, tree: Tree, tensors: list[Tensor], movers: list[Callable[[], object]]
    ) -> object:
        return tree.build(super().move_tensors(tensors), movers and [move() for move in movers])

    def upload(
        self, tensors: list[Tensor], shipment: Shipment, hold: Callable[[Tensor], object]
    ) -> list[Tensor]:
        moved, owners = upload_all(tensors, self.device, hold)
        shipment.tensors += owners
        sent = [old.nbytes for old, new in zip(tensors, moved, strict=True) if old is not new]
        shipment.counts.append(("bytes_sent", sum(sent)))
        return moved

    def seal(self, shipment: Shipment, read: object = None) -> None:
        """Ends the side stream's work on `shipment`, and holds what that `read`s meanwhile."""
        event = self.stream.record_event()
        shipment.events.append(event)
        if read:
            self.hold(event, read)

    def move_tensors(self, tensors: list[Tensor]) -> list[Tensor]:
        with self.module.device(self.device):
            return super().move_tensors(upload_all(tensors, self.device, None)[0])

    def call_to(self, path: str, obj: Any, non_blocking: bool = True) -> object:
        return super().call_to(path, obj, non_blocking)

    def run(self, code: Callable[[], object], after_consumer: bool = True) -> Shipment:
        """Runs the user's `code` on this thread, with its kernels on the side stream."""
        consumer = self.current_stream()
        if after_consumer:  # it may read what the step has written
            self.stream.wait_stream(consumer)
        mode = SideStreamMode(self.module, self.stream, consumer)
        shipment = Shipment(lambda: result)
        try:
            with on_stream(self.module, self.stream), mode:
                result = code()
        finally:
            self.seal(shipment, mode.pinned)
        # Compiled code hides its calls, but not its result.
        shipment.tensors = mode.survivors(tensors_in(result))
        shipment.counts.append(("bytes_sent", mode.bytes_sent))
        return shipment

    def hand_over(self, shipment: Shipment) -> object:
        """`receive`, on the stream that `throttle` has just found."""
        return self.receive(shipment, self._current)

    def receive(self, shipment: Shipment, stream: torch.Stream | None = None) -> object:
        """The batch, complete for the current stream, and not reused while that may read it."""
        stream = self.current_stream() if stream is None else stream
        for event in shipment.events:
            stream.wait_event(event)
        for tensor in shipment.tensors:
            tensor.record_stream(stream)
        return shipment.open()

    def throttle(self, value: T) -> T:
        """Waits for the step before last, or the loop would fill the device with batches."""
        self._current = self.current_stream()
        if self._is_capturing():
            return value
        before_last, consumer = self._stepped, self._consumer
        self._stepped = self._state.stepped = None if consumer is None else consumer.record_event()
        self._consumer = self._state.consumer = self._current
        if before_last is not None:
            before_last.synchronize()
        if self._held:
            self._release()
        return value


class UrgentTransfer(StreamTransfer):
    """The device engine's. Its stream goes first, and never waits for the step as `main`'s may."""

    def __init__(self, main: StreamTransfer) -> None:
        vars(self).update(vars(main))  # so `main` releases what this one holds
        self._main = main

    def open(self) -> None:
        self.device, urgent = self._main.device, self._state.urgent
        if urgent is None or urgent.device != self.device:
            urgent = self._state.urgent = self.module.Stream(self.device, priority=-1)
        self.stream = urgent
