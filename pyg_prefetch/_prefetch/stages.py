"""What the pipeline runs: an epoch's values, and a plain list of stages to make each a batch."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, Generic, NamedTuple, TypeVar

T = TypeVar("T")


@dataclass
class Epoch(Generic[T]):
    """The values that one epoch's batches are made from, such as lists of indices."""

    values: Iterator[T]
    timer: str = "source"  # in `stats`, for the time that reading a value takes
    # If the epoch can be resumed and is read ahead, these give the epoch position:
    position: Callable[[], object] | None = None  # after the latest value
    start: object = None  # before the first


class Place(Enum):
    """Where a stage runs."""

    CALLER = "where the loader is read: the user's thread, or the background thread"
    POOL = "the library's threads"
    HAND_OVER = "the user's thread, when it gets this very batch"


class Stage(NamedTuple):
    """A function that takes the result of the stage before it."""

    timer: str  # its name in `stats` and in profiles, or "" if it is not timed
    function: Callable[[Any], Any]
    place: Place = Place.CALLER


class Ahead(NamedTuple):
    """In a list of stages, lets those before it run `depth` batches ahead of those after it."""

    depth: int
    # Whether the next value is read only once the pool is done with this one. A loader may refill
    # the buffer that the pool is reading.
    serial: bool = False
    # Whether to send a value to the pool, and not run its stages at once. By default all are sent.
    is_worth_a_thread: Callable[[Any], bool] | None = None


Chain = Sequence[Stage | Ahead]  # all that happens to each of an epoch's values, in order


class Leg(NamedTuple):
    """The stages of a chain up to one `Ahead`: first some on the caller, then some on the pool.

    The pipeline puts one queue behind each leg, with the depth that `ahead` gives.
    """

    on_caller: tuple[Stage, ...]
    on_pool: tuple[Stage, ...]
    ahead: Ahead


def split_chain(chain: Chain) -> tuple[list[Leg], tuple[Stage, ...]]:
    """Cuts a chain at each `Ahead` for the pipeline: into legs, and the stages at hand-over."""
    entries, at_hand_over = list(chain), list[Stage]()
    while entries and isinstance(last := entries[-1], Stage) and last.place is Place.HAND_OVER:
        at_hand_over.insert(0, last)
        entries.pop()
    if entries and isinstance(entries[-1], Stage):
        entries.append(Ahead(0))

    legs, on_caller, on_pool = [], list[Stage](), list[Stage]()
    for entry in entries:
        if isinstance(entry, Ahead):
            if entry.depth == 0:  # with nothing to overlap, the trip to a thread is spared
                on_caller, on_pool = on_caller + on_pool, []
            legs.append(Leg(tuple(on_caller), tuple(on_pool), entry))
            on_caller, on_pool = [], []
        elif entry.place is Place.POOL:
            on_pool.append(entry)
        elif entry.place is Place.CALLER and not on_pool:
            on_caller.append(entry)
        else:
            raise ValueError(
                f"{entry} is out of order: only an Ahead leads back from the pool to the caller, "
                "and the stages at hand-over come last"
            )
    return legs, tuple(at_hand_over)
