"""What the paths have in common: their interface, and the stages with which each of them ends."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

from .._decision import WORTH_A_THREAD, Decision
from .._facts import Facts
from .._options import Options
from .._order.progress import Resumable
from .._prefetch.cloning import clone_batch, makes_fresh_batches
from .._prefetch.memory import Allocate, Recycler
from .._prefetch.stages import Ahead, Chain, Epoch, Place, Stage
from .._prefetch.streams import Parcel, StreamTransfer
from .._prefetch.transfer import Shipment, Transfer
from .._prefetch.tree import copy_containers
from .._stats import Stats
from .context import Context


def epoch_of(start: object, values: Iterator[tuple[object, Any]]) -> Epoch[Any]:
    """The epoch that begins at position `start`. Each value comes with the position after it."""
    position = start

    def note_position(pair: tuple[object, Any]) -> Any:
        nonlocal position
        position, value = pair
        return value

    return Epoch(map(note_position, values), position=lambda: position, start=start)


class Destination(NamedTuple):
    """Where one iteration's batches go, and how."""

    transfer: Transfer
    own_move: Callable[[object], object] | None  # the user's override of `non_blocking_transfer`


class Path(ABC):
    """Carries out a `Decision`. Making one is cheap and touches no device; `open` does the work."""

    def __init__(
        self, context: Context, destination: Destination, facts: Facts, decision: Decision
    ) -> None:
        self.context, self.facts, self.decision = context, facts, decision
        self.loader: Any = context.loader
        self._destination, self.transfer = destination, destination.transfer
        self.gpu = self.transfer if isinstance(self.transfer, StreamTransfer) else None

    @abstractmethod
    def open(self, stats: Stats, overlaps_previous: bool) -> tuple[Epoch[Any], Chain]:
        """Sets an epoch up, or raises `ObstacleError`.

        It returns what the batches are made from (tasks, lists of indices, or the loader's own
        batches), and the stages that make a batch of each. `overlaps_previous` says that the epoch
        before it is still in use, as in `cycle()`.
        """

    @abstractmethod
    def position_keeper(self) -> Resumable | str:
        """What saves and loads the epoch position, unless the decision has a `resume_refusal`."""

    def batch_function(self) -> Callable[[Any], object]:
        """The function behind `wrapper(indices)`, which gives the host batch of those indices."""
        return self.loader  # type: ignore[no-any-return]

    def batch_memory(self, may_pin: bool = True) -> Allocate:
        """The allocator for batches' host tensors: pinned memory for a GPU, else reused blocks."""
        if self.gpu is not None and may_pin:
            return self.gpu.allocate
        recycler = self.context.memos.get("host memory", None, Recycler)
        # Blocks for the batches in flight, the one in use, and one that the loop has yet to drop.
        return partial(recycler.allocate, self.decision.depth + 2)

    def from_host_batches(self, stats: Stats, source: object = None) -> list[Stage | Ahead]:
        """The stages that take a whole host batch to the user.

        `source` is the user's loader or transform that has made them, and may own their memory.
        """
        options, decision = self.context.options, self.decision
        is_borrowed = source is not None and not makes_fresh_batches(source)
        is_read_ahead = bool(decision.sending_depth or decision.background_depth)
        sampler = self.facts.sampler
        is_stock_sampler = sampler is not None and sampler.path_refusal is None
        never_refills = is_stock_sampler or type(source) in (list, tuple)
        may_be_refilled = is_borrowed and is_read_ahead and not never_refills
        stages: list[Stage | Ahead] = []
        if is_borrowed:
            stages += _cloning_stages(options, self._destination, may_be_refilled)
        shipping = _shipping_stages(options, self._destination, may_be_refilled)
        if not shipping:
            return stages
        stages += shipping
        if not self.transfer.needs_one_thread:
            # Serial, because a loader may refill one buffer for every batch.
            stages.append(Ahead(decision.sending_depth, serial=True, is_worth_a_thread=_is_heavy))
        return stages + self.from_shipments(stats)

    def from_shipments(self, stats: Stats) -> list[Stage]:
        """The stages that take a `Shipment` to the user, through the wrapper's `transform`."""
        return _receiving_stages(self.context.options, self.transfer, stats)


def deliver_one(options: Options, destination: Destination, batch: object) -> object:
    """Moves and transforms one host batch at once, for `wrapper(indices)`, outside any epoch."""
    stages = _cloning_stages(options, destination) + _shipping_stages(options, destination)
    if not stages:
        return batch
    try:
        for stage in stages + _receiving_stages(options, destination.transfer, Stats()):
            batch = stage.function(batch)
    finally:
        destination.transfer.close()
    return batch


def _cloning_stages(
    options: Options, destination: Destination, may_be_refilled: bool = False
) -> list[Stage]:
    """The stage, if one is needed, that clones what moving a loader's batch would only pass on."""
    transfer, own_move = destination
    if not may_be_refilled and options.transform is None:
        return []
    is_moved_too_late = may_be_refilled and transfer.needs_one_thread
    if transfer.device.type == "cpu" or own_move is not None or is_moved_too_late:
        clone = partial(clone_batch)
    else:
        clone = partial(clone_batch, skip=attrgetter("is_cpu"), keep=transfer.keep)
    return [Stage("staging", clone, Place.CALLER if may_be_refilled else _place_for(transfer))]


def _place_for(transfer: Transfer) -> Place:
    """Where a stage may run that uses the device."""
    return Place.HAND_OVER if transfer.needs_one_thread else Place.CALLER


def _shipping_stages(
    options: Options, destination: Destination, may_be_refilled: bool = False
) -> list[Stage]:
    """The stages that make a `Shipment` of a host batch. Empty if the user can have it as it is."""
    transfer, own_move = destination
    place = _place_for(transfer)
    if own_move is not None:
        return [
            Stage("staging", lambda batch: transfer.run_user_code(partial(own_move, batch)), place)
        ]
    if isinstance(transfer, StreamTransfer):
        send = partial(transfer.on_side, partial(transfer.send, may_be_refilled=may_be_refilled))
        return [Stage("staging", transfer.parcel_of), Stage("staging", send, Place.POOL)]
    if transfer.device.type != "cpu":
        return [Stage("staging", transfer.move, place)]
    if options.transform is not None:  # it may assign to the loader's own batch
        return [Stage("", lambda batch: Shipment(partial(copy_containers, batch)))]
    return []


def _receiving_stages(options: Options, transfer: Transfer, stats: Stats) -> list[Stage]:
    """The stages from a `Shipment` to the user: the wait for the GPU, `transform`, hand-over."""
    stages = []
    is_in_background = options.background and not transfer.needs_one_thread
    if options.transform is not None and is_in_background:
        stages.append(Stage("transform", partial(_transform, transfer, options.transform)))
    if isinstance(transfer, StreamTransfer):
        stages.append(Stage("throttle", transfer.throttle, Place.HAND_OVER))
    if options.transform is not None and not is_in_background:
        apply = partial(_transform, transfer, options.transform)
        stages.append(Stage("transform", apply, Place.HAND_OVER))
    return [*stages, Stage("", partial(transfer.hand_over, stats), Place.HAND_OVER)]


def _is_heavy(parcel: Parcel) -> bool:
    """Whether a parcel is large enough to be worth sending from one of our threads."""
    return sum([tensor.nbytes for tensor in parcel.tensors if tensor.is_cpu]) >= WORTH_A_THREAD


def _transform(
    transfer: Transfer, transform: Callable[[Any], object], shipment: Shipment
) -> Shipment:
    """Applies the wrapper's `transform` to a shipped batch, and ships the result."""
    transformed = transfer.run_user_code(lambda: transform(transfer.receive(shipment)))
    transformed.include(shipment)
    return transformed
