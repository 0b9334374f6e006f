"""Moves batches to a device that has no streams, such as the CPU.

`Transfer` is also the base of `StreamTransfer` in `streams.py`, which serves GPUs. The methods that
do nothing here are for it to override.
"""

import inspect
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .._stats import Counts, Stats, add
from .tree import BatchTree, copy_containers


def _not_sent_yet() -> object:
    """Stands for a shipment's `open` until it has been sent."""
    raise RuntimeError("A shipment was opened before it was sent")


@dataclass(slots=True)
class Shipment:
    """A batch whose copies are queued. Only `Transfer.receive` makes it safe to read."""

    open: Callable[[], object] = _not_sent_yet  # gives the batch
    tensors: list[Tensor] = field(default_factory=list)  # at least one per device allocation
    events: list[torch.Event] = field(default_factory=list)  # the batch is complete after these
    counts: Counts = field(default_factory=list)  # for `stats`

    def include(self, other: "Shipment") -> None:
        """Adds the tensors, events and counts of `other`, from which this batch is made."""
        self.tensors += other.tensors
        self.events += other.events
        self.counts += other.counts


class Transfer:
    """Moves one iteration's batches to `device`, except for the keys in `keep` (`keep_on_host`)."""

    def __init__(self, device: torch.device, keep: Collection[str]) -> None:
        self.device, self.keep = device, keep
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

    def move(self, batch: object) -> Shipment:
        """Moves `batch` at once, on the current stream if there is one."""
        tree = BatchTree(batch, self.keep)
        sent = sum(t.nbytes for t in tree.tensors if t.device != self.device)
        movers = [self.call_to(path, copy_containers(obj)) for path, obj in tree.movers]
        moved = tree.build(self.move_tensors(tree.tensors), movers)
        return Shipment(lambda: moved, counts=[("bytes_sent", sent)])

    def move_tensors(self, tensors: list[Tensor]) -> list[Tensor]:
        """Moves plain tensors at once, with `.to`, so that gradients flow back to the originals."""
        return [t if t.device == self.device else t.to(self.device) for t in tensors]

    def run_user_code(self, code: Callable[[], object]) -> Shipment:
        """Runs a `transform` or a custom way to move, and ships its result for `receive`."""
        result = code()
        return Shipment(lambda: result)

    def receive(self, shipment: Shipment) -> object:
        """The batch in `shipment`, safe to read on the current stream."""
        return shipment.open()

    def hand_over(self, stats: Stats, shipment: Shipment) -> object:
        """The batch in `shipment`, as the user gets it. Only now does it count in `stats`."""
        if shipment.counts:
            add(stats, shipment.counts)
        return shipment.open()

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
