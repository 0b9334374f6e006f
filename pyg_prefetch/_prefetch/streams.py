"""Sends a batch to a GPU on a side stream, and hands it over to the stream of the user's step.

A tensor that requires grad is not sent ahead, since the optimiser may still change it. It is moved
at hand-over.
"""

from __future__ import annotations  # or a nested function's are evaluated for every batch

import math
from collections import deque
from collections.abc import Callable, Collection, Hashable, Sequence
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from .cloning import clone_batch
from .device import DeviceHelper, has_pluggable_allocator, on_stream, own_stream
from .task import Task
from .transfer import Transfer
from .tree import BatchTree, copy_containers, tensors_in
from .upload import MAX_PACKED_BYTES, PinnedBlocks, upload_all
from .user_code import SideStreamMode

T = TypeVar("T")


class Pace:
    """What `StreamTransfer.throttle` needs to go on where the wrapper's last epoch left off.

    `throttle` waits for the step before last. In epochs of one or two batches, that step belongs to
    an earlier epoch, so without this record the loop would never wait.
    """

    consumer: torch.Stream | None = None  # the user's stream at the last hand-over
    step_done: torch.Event | None = None  # passes when the step before that hand-over is done


class StreamTransfer(Transfer):
    """Moves one iteration's batches to the GPU that is current when it opens.

    Copies run on a side stream of ours. The consumer is the stream of the user's step.

    Only `record_stream` makes it safe to use memory on another stream than the one it was allocated
    on. A pluggable allocator ignores that call, so with one, the consumer serves as our stream too.
    """

    stream: torch.Stream
    is_pluggable = False  # whether the device's allocator is
    _current: torch.Stream  # the consumer of the hand-over under way

    def __init__(
        self,
        helper: DeviceHelper,
        keep: Collection[str],
        own_move: Callable[[object], object] | None,
        pace: Pace,
    ) -> None:
        super().__init__(helper.device, keep, own_move)
        self.module, self.needs_one_thread = helper.module, False
        self._helper, self._pace = helper, pace
        # Copied, since another iterator of the same wrapper may write to `pace` meanwhile.
        self._consumer, self._step_done = pace.consumer, pace.step_done
        self._is_capturing = getattr(self.module, "is_current_stream_capturing", bool)
        self._held: deque[tuple[torch.Event, object, Callable[[], object] | None]] = deque()

    def open(self) -> None:
        """Gets the side stream for an iteration, which also settles the GPU's index."""
        self._helper.maybe_init_stream()
        self.stream = self._helper.stream
        self.device = self.stream.device
        self.is_pluggable = has_pluggable_allocator(self.module)
        if self.is_pluggable:
            self.stream = self.current_stream()

    def on_engine_stream(self) -> StreamTransfer:
        """A transfer like this one, but on the device engine's stream.

        That stream has a high priority, and never waits for the step, as the side stream may. The
        two transfers share what they `hold`, so only this one needs closing.
        """
        if self.is_pluggable:
            return self
        other = StreamTransfer(self._helper, self.keep, self.own_move, self._pace)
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
        """Makes our GPU current on a new thread, or every rank would open a context on GPU 0."""
        self.module.set_device(self.device)

    def current_stream(self) -> torch.Stream:
        """The calling thread's stream on our device."""
        return self.module.current_stream(self.device.index)  # type: ignore[no-any-return]

    def current_stream_context(self) -> Callable[[], AbstractContextManager[None]]:
        """A context manager with which another thread can use this thread's stream."""
        return partial(on_stream, self.module, self.current_stream())

    def on_side(self, function: Callable[..., T], *args: object) -> T:
        """Calls `function` with our device and stream current. It is a faster `on_stream`."""
        module, index = self.module, self.device.index
        with module.device(index):
            previous = module.current_stream(index)
            try:
                module.set_stream(self.stream)
                return function(*args)
            finally:
                module.set_stream(previous)

    def allocate(self, purpose: Hashable, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """An empty pinned tensor to make a batch in, so that it can be sent from where it lies.

        A small one is not pinned, since `send` copies all small ones into one pinned buffer.
        """
        if math.prod(shape) * dtype.itemsize <= MAX_PACKED_BYTES:
            return torch.empty(shape, dtype=dtype, device="cpu")
        with self.module.device(self.device.index):  # pinning opens a context on the current one
            return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)

    def take_apart(
        self, task: Task, batch: object
    ) -> tuple[list[Tensor], Callable[[list[Tensor]], object]]:
        """A batch's tensors for `send`, and a function that builds the batch from their copies.

        The user's code that moves a part of it, such as a `.to`, runs here.
        """
        if self.own_move is not None:
            moved = self._run_user_code(task, partial(self.own_move, batch))
            return [], lambda _: moved
        tree = BatchTree(batch, self.keep)
        if on_device := [tensor for tensor in tree.tensors if tensor.device == self.device]:
            task.allocations += on_device  # the loader may still be writing them on its stream
            task.events.append(self.current_stream().record_event())
        movers: list[Callable[[], object]] = []
        for path, mover in tree.movers:
            inside, move = tensors_in(mover), partial(self.call_to, path, copy_containers(mover))
            if any(tensor.requires_grad for tensor in inside):
                movers.append(move)
            else:
                after_consumer = not all(tensor.is_cpu for tensor in inside)
                movers.append(partial(_given, self._run_user_code(task, move, after_consumer)))
        return tree.tensors, partial(self._rebuild, tree, movers)

    def _rebuild(
        self, tree: BatchTree, movers: list[Callable[[], object]], copies: list[Tensor]
    ) -> object:
        return tree.build(super().move_tensors(copies), movers and [move() for move in movers])

    def send_batch(self, task: Task, batch: object) -> Callable[[], object]:
        tensors, rebuild = task.timed("staging", self.take_apart, task, batch)
        return partial(rebuild, task.timed("staging", self.send, task, tensors))

    def send(
        self, task: Task, tensors: list[Tensor], may_be_refilled: bool = False
    ) -> list[Tensor]:
        """Queues copies of `tensors` on our stream, and returns them. Any thread may call it.

        If the tensors `may_be_refilled` once this returns, even pinned ones are first copied.
        """
        return self.on_side(self.send_here, task, tensors, may_be_refilled)

    def send_here(
        self,
        task: Task,
        tensors: list[Tensor],
        may_be_refilled: bool = False,
        then: Callable[[list[Tensor]], None] | None = None,
    ) -> list[Tensor]:
        """`send`, with our stream current already. `then` may queue more work on the copies."""
        pinned: list[Tensor] = []  # those that the copies read where they lie
        hold = None if may_be_refilled else pinned.append
        copies, allocations = upload_all(tensors, self.device, hold)
        sent = [old.nbytes for old, new in zip(tensors, copies, strict=True) if old is not new]
        task.allocations += allocations
        task.counts.append(("bytes_sent", sum(sent)))
        if then is not None:
            then(copies)
        self._seal(task, list(map(Tensor.detach, pinned)))  # `.data = ...` cannot free those
        return copies

    def pin(self, shapes: Sequence[Sequence[int]], dtypes: Sequence[torch.dtype]) -> PinnedBlocks:
        """Memory to write a batch's tensors into, for `send_pinned`."""
        with self.module.device(self.device.index):  # pinning opens a context on the current one
            return PinnedBlocks(shapes, dtypes)

    def send_pinned(self, task: Task, blocks: PinnedBlocks) -> list[Tensor]:
        """`send`, for tensors that were written where they are sent from."""
        copies = self.on_side(blocks.upload, self.device)
        task.allocations += copies
        task.counts.append(("bytes_sent", blocks.nbytes))
        self._seal(task, None)  # torch reuses its own pinned memory only after the copies
        return copies

    def _seal(self, task: Task, in_use: object) -> None:
        """Adds an event that follows all that is queued, and holds `in_use` until then."""
        event = self.stream.record_event()
        task.events.append(event)
        if in_use:
            self.hold(event, in_use)

    def move_late(self, value: object) -> object:
        """Moves a value at hand-over, on the consumer's stream.

        A sampled source needs it for what cannot be read ahead, such as a learned tensor's rows.
        """
        if type(value) is Tensor and value.device == self.device:
            return value
        return self.move(value)

    def move_tensors(self, tensors: list[Tensor]) -> list[Tensor]:
        """Copies tensors through pinned memory, on the current stream."""
        with self.module.device(self.device):
            return super().move_tensors(upload_all(tensors, self.device, None)[0])

    def call_to(self, path: str, obj: Any, non_blocking: bool = True) -> object:
        """Calls an object's own `.to`, and by default asks it not to block."""
        return super().call_to(path, obj, non_blocking)

    def transform(self, task: Task, transform: Callable[[Any], object]) -> None:
        result = self._run_user_code(task, lambda: transform(self._receive(task, self.stream)))
        task.build = lambda: result

    def _run_user_code(
        self, task: Task, code: Callable[[], object], after_consumer: bool = True
    ) -> object:
        """Runs a `transform` or a custom way to move on the side stream.

        With `after_consumer`, its kernels first wait for all that the consumer has queued.
        """
        consumer = self.current_stream()
        if after_consumer:  # it may read what the step has written
            self.stream.wait_stream(consumer)
        mode = SideStreamMode(self.module, self.stream, consumer)
        try:
            with on_stream(self.module, self.stream), mode:
                result = code()
        finally:
            self._seal(task, mode.pinned)
        task.allocations += mode.survivors(tensors_in(result))  # compiled code hides its calls
        task.counts.append(("bytes_sent", mode.bytes_sent))
        return result

    def hand_over(self, task: Task) -> object:
        batch = self._receive(task, self._current)
        if not self.is_pluggable or self._current == self.stream:
            return batch
        # The user has changed streams since `iter`, and so needs memory from the new one.
        clone = clone_batch(batch, skip=lambda tensor: tensor.is_cpu)
        self.stream.wait_stream(self._current)  # before it can reuse the memory of `batch`
        return clone

    def _receive(self, task: Task, stream: torch.Stream) -> object:
        """The task's batch, made safe to use on `stream`.

        That stream waits for the copies, and torch reuses none of their memory while it may read.
        """
        for event in task.events:
            stream.wait_event(event)
        for tensor in task.allocations:
            tensor.record_stream(stream)
        return super().hand_over(task)

    def throttle(self, task: Task) -> None:
        task.timed("throttle", self._wait_for_step_before_last)

    def _wait_for_step_before_last(self) -> None:
        """Bounds the device memory that batches take.

        Without it, a loop that runs ahead of the GPU would fill the device with batches. It also
        notes the consumer for `hand_over`, and lets go of what no longer needs holding.
        """
        self._current = self.current_stream()
        if self._is_capturing():
            return
        step_before_last, consumer = self._step_done, self._consumer
        self._step_done = None if consumer is None else consumer.record_event()
        self._consumer = self._current
        self._pace.step_done, self._pace.consumer = self._step_done, self._consumer
        if step_before_last is not None:
            step_before_last.synchronize()
        if self._held:
            self._release()


def _given(value: T) -> T:
    return value
