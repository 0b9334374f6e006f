"""Sends a batch to a GPU on the side stream, and hands it over to the consumer's stream."""

import math
from collections import deque
from collections.abc import Callable, Collection, Hashable, Sequence
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from .._stats import Stats, add
from .device import DeviceHelper, on_stream, own_stream
from .transfer import Shipment, Transfer
from .tree import BatchTree, copy_containers, tensors_in
from .upload import MAX_PACKED_BYTES, upload_all
from .user_code import SideStreamMode

T = TypeVar("T")


class Parcel(NamedTuple):
    """A batch's host tensors, ready for `StreamTransfer.send`, which any thread may call."""

    tensors: list[Tensor]
    # Takes their copies and the shipment, on the sending stream. Returns the shipment's `open`.
    unpack: Callable[[list[Tensor], Shipment], Callable[[], object]]
    shipment: Shipment


class Pace:
    """Where the user's stream stood at a wrapper's last hand-over.

    It outlasts the epoch, since an epoch may be too short to hold the loop back.
    """

    consumer: torch.Stream | None = None
    step_done: torch.Event | None = None  # of the step before that hand-over


class StreamTransfer(Transfer):
    """Moves one iteration's batches to the GPU that is current when it opens.

    Copies run on a *side stream* of ours. The *consumer* is the stream of the user's step.
    """

    stream: torch.Stream
    _current: torch.Stream  # the consumer of the hand-over under way

    def __init__(self, helper: DeviceHelper, keep: Collection[str], pace: Pace) -> None:
        super().__init__(helper.device, keep)
        self.module = helper.module
        self._helper, self._pace = helper, pace
        # Its own copy, since another iterator's last hand-over may be as recent as this one's.
        self._consumer, self._step_done = pace.consumer, pace.step_done
        self._is_capturing = getattr(self.module, "is_current_stream_capturing", bool)
        self._held: deque[tuple[torch.Event, object, Callable[[], object] | None]] = deque()

    def open(self) -> None:
        """Takes the side stream, and with it the device's index."""
        self._helper.maybe_init_stream()
        self.stream = self._helper.stream
        self.device = self.stream.device

    def on_engine_stream(self) -> "StreamTransfer":
        """A transfer for the device engine, which this one releases and closes.

        Its stream has a high priority, and never waits for the step, as the side stream may.
        """
        other = StreamTransfer(self._helper, self.keep, self._pace)
        other.device, other._held = self.device, self._held
        other.stream = own_stream(self.module, self.device, is_urgent=True)
        return other

    def close(self) -> None:
        """Waits until the device has read all that is held, and lets go of it."""
        for event, _, _ in list(self._held):
            event.synchronize()
        self._release()

    def hold(
        self, event: torch.Event, in_use: object, then: Callable[[], object] | None = None
    ) -> None:
        """Keeps what is `in_use` alive until `event` has passed, and `then` calls a function.

        torch knows nothing of what a Triton kernel reads, nor of a pinned tensor from NumPy.
        """
        self._held.append((event, in_use, then))

    def _release(self) -> None:
        """Lets go of all that is held for an event that has passed."""
        with suppress(IndexError):  # `close` may be called from another thread meanwhile
            while self._held and self._held[0][0].query():
                _, _, then = self._held.popleft()
                if then is not None:
                    then()

    def enter_thread(self) -> None:
        """Sets our device, or the threads of every rank would open a context on device 0."""
        self.module.set_device(self.device)

    def current_stream(self) -> torch.Stream:
        """The calling thread's stream on our device."""
        return self.module.current_stream(self.device.index)  # type: ignore[no-any-return]

    def current_stream_context(self) -> Callable[[], AbstractContextManager[None]]:
        """A context manager with which another thread can use this thread's stream."""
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
        """An empty pinned tensor. A small one is not pinned, as it is packed with others later."""
        if math.prod(shape) * dtype.itemsize <= MAX_PACKED_BYTES:
            return torch.empty(shape, dtype=dtype, device="cpu")
        with self.module.device(self.device.index):  # pinning opens a context on the current one
            return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)

    def parcel_of(self, batch: object) -> Parcel:
        """Takes any batch apart. The user's code in it, such as a custom `.to`, runs here."""
        tree = BatchTree(batch, self.keep)
        shipment = Shipment(tensors=[t for t in tree.tensors if t.device == self.device])
        if shipment.tensors:  # the loader may still be writing them on its stream
            shipment.events.append(self.current_stream().record_event())
        movers: list[Callable[[], object]] = []
        for path, mover in tree.movers:
            inside, move = tensors_in(mover), partial(self.call_to, path, copy_containers(mover))
            if any(tensor.requires_grad for tensor in inside):
                movers.append(move)  # at hand-over, like every learned tensor
            else:
                moved = self.run_user_code(
                    move, after_consumer=not all(tensor.is_cpu for tensor in inside)
                )
                shipment.include(moved)
                movers.append(moved.open)

        def unpack(copies: list[Tensor], _: Shipment) -> Callable[[], object]:
            return partial(self._rebuild, tree, copies, movers)

        return Parcel(tree.tensors, unpack, shipment)

    def _rebuild(
        self, tree: BatchTree, tensors: list[Tensor], movers: list[Callable[[], object]]
    ) -> object:
        """The batch around its copied tensors. The learned ones are only moved now."""
        return tree.build(super().move_tensors(tensors), movers and [move() for move in movers])

    def send(self, parcel: Parcel) -> Shipment:
        """Queues the copies of a parcel. Our stream must be current, as it is in `on_side`."""
        tensors, unpack, shipment = parcel
        pinned: list[Tensor] = []  # those that the copies read where they lie
        copies, allocations = upload_all(tensors, self.device, pinned.append)
        sent = [old.nbytes for old, new in zip(tensors, copies, strict=True) if old is not new]
        shipment.tensors += allocations
        shipment.counts += [("bytes_sent", sum(sent))]
        shipment.open = unpack(copies, shipment)
        self._seal(shipment, list(map(Tensor.detach, pinned)))  # `.data = ...` cannot free those
        return shipment

    def _seal(self, shipment: Shipment, in_use: object) -> None:
        """Marks the end of our stream's work on `shipment`. What is `in_use` is held till then."""
        event = self.stream.record_event()
        shipment.events += [event]
        if in_use:
            self.hold(event, in_use)

    def move_late(self, value: object) -> object:
        """Moves a value that could be read only at hand-over, on the consumer's stream."""
        if type(value) is Tensor and value.device == self.device:
            return value
        return self.move(value).open()

    def move_tensors(self, tensors: list[Tensor]) -> list[Tensor]:
        """Copies tensors through pinned memory, on the current stream."""
        with self.module.device(self.device):
            return super().move_tensors(upload_all(tensors, self.device, None)[0])

    def call_to(self, path: str, obj: Any, non_blocking: bool = True) -> object:
        """Calls an object's own `.to`, and by default asks it not to block."""
        return super().call_to(path, obj, non_blocking)

    def run_user_code(self, code: Callable[[], object], after_consumer: bool = True) -> Shipment:
        """Runs a `transform` or a custom way to move, with its kernels on the side stream."""
        consumer = self.current_stream()
        if after_consumer:  # it may read what the step has written
            self.stream.wait_stream(consumer)
        mode = SideStreamMode(self.module, self.stream, consumer)
        shipment = Shipment(lambda: result)
        try:
            with on_stream(self.module, self.stream), mode:
                result = code()
        finally:
            self._seal(shipment, mode.pinned)
        # Compiled code hides its calls, but not its result.
        shipment.tensors = mode.survivors(tensors_in(result))
        shipment.counts.append(("bytes_sent", mode.bytes_sent))
        return shipment

    def hand_over(self, stats: Stats, shipment: Shipment) -> object:
        """Receives a shipment on the stream that `throttle` has just found."""
        add(stats, shipment.counts)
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
        step_before_last, consumer = self._step_done, self._consumer
        self._step_done = None if consumer is None else consumer.record_event()
        self._consumer = self._current
        self._pace.step_done, self._pace.consumer = self._step_done, self._consumer
        if step_before_last is not None:
            step_before_last.synchronize()
        if self._held:
            self._release()
        return value
