"""Moves batches to a device that has no streams, such as the CPU.

`Transfer` is also the base of `StreamTransfer` in `streams.py`, which serves GPUs. The methods that
do nothing here are for it to override.
"""

import inspect
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from .cloning import clone_batch
from .task import Task
from .tree import BatchTree, copy_containers


class Transfer:
    """Moves one loop's batches to `device`.

    Args:
        device: Where they go.
        keep: The option `keep_on_host`.
        own_move: The user's override of `non_blocking_transfer`, which then moves every batch.
    """

    def __init__(
        self,
        device: torch.device,
        keep: Collection[str],
        own_move: Callable[[object], object] | None = None,
    ) -> None:
        self.device, self.keep, self.own_move = device, keep, own_move
        # MPS may abort if two threads run operators, so only the caller's uses such a device.
        self.needs_one_thread = device.type != "cpu"

    def open(self) -> None:
        """Prepares the device for an iteration. Nothing touches it before this."""

    def close(self) -> None:
        """Ends an iteration, by waiting for any copies that still read host memory."""

    def enter_thread(self) -> None:
        """Prepares one of our threads for using the device."""

    def current_stream_context(self) -> Callable[[], AbstractContextManager[None]]:
        """A context manager with which the background thread can use this thread's stream."""
        return nullcontext

    def clone_unsent(self, batch: object, may_be_refilled: bool = False) -> object:
        """A copy of the loader's `batch`, with clones of what moving it would not copy in time."""
        is_moved_too_late = may_be_refilled and self.needs_one_thread
        if self.device.type == "cpu" or self.own_move is not None or is_moved_too_late:
            return clone_batch(batch)
        return clone_batch(batch, attrgetter("is_cpu"), self.keep)

    def send_batch(self, task: Task, batch: object) -> Callable[[], object]:
        """Sends a whole batch. The function gives it, once `task.events` have passed."""
        if self.own_move is not None:
            batch = task.timed("staging", self.own_move, batch)
        elif self.device.type != "cpu":
            batch = task.timed("staging", self.move, batch, task)
        return lambda: batch

    def move(self, batch: object, task: Task | None = None) -> object:
        """Moves `batch` at once, on the current stream if there is one."""
        tree = BatchTree(batch, self.keep)
        if task is not None:
            sent = sum(tensor.nbytes for tensor in tree.tensors if tensor.device != self.device)
            task.counts.append(("bytes_sent", sent))
        movers = [self.call_to(path, copy_containers(obj)) for path, obj in tree.movers]
        return tree.build(self.move_tensors(tree.tensors), movers)

    def move_tensors(self, tensors: list[Tensor]) -> list[Tensor]:
        """Moves plain tensors at once, with `.to`, so that gradients flow back to the originals."""
        return [t if t.device == self.device else t.to(self.device) for t in tensors]

    def transform(self, task: Task, transform: Callable[[Any], object]) -> None:
        """Applies the wrapper's `transform`, and has `task.build` give the result."""
        batch = self.hand_over(task)
        if self.device.type == "cpu" and self.own_move is None:
            batch = copy_containers(batch)  # the transform may assign to the loader's own batch
        result = transform(batch)
        task.build = lambda: result

    def throttle(self, task: Task) -> None:
        """Keeps the loop from running far ahead of the device. It comes before each `hand_over`."""

    def hand_over(self, task: Task) -> object:
        """The task's batch, safe to read on the current stream."""
        assert task.build is not None
        return task.build()

    def call_to(self, path: str, obj: Any, non_blocking: bool = False) -> object:
        """Moves an object that we cannot move ourselves, by calling its own `.to`.

        `path` says where it lies in the batch, such as `batch['x']`, for error messages.
        """
        what = f"{type(obj).__name__}.to({str(self.device)!r})"
        options = {"non_blocking": True} if non_blocking and _takes_non_blocking(obj.to) else {}
        try:
            moved = obj.to(self.device, **options)
        except Exception as error:
            raise _error_like(error, f"Could not move {path}: {what} raised: {error}") from error
        if moved is None:
            raise TypeError(f"Could not move {path}: {what} returned None, not the moved object")
        return moved


def _takes_non_blocking(method: Callable[..., object]) -> bool:
    """Whether a `.to` method accepts the argument `non_blocking`."""
    if not inspect.ismethod(method):  # written in C, so without a signature
        return False
    parameters = inspect.signature(method).parameters
    return "non_blocking" in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def _error_like(error: Exception, message: str) -> Exception:
    """An error of the same type where that can be built: callers catch out-of-memory by type."""
    try:
        return type(error)(message)
    except TypeError:
        return RuntimeError(message)
