"""What an epoch is made of: a source of values, and the steps that turn each into a batch."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum
from typing import Any, Generic, NamedTuple, TypeVar

T = TypeVar("T")
U = TypeVar("U")


class DeclinedError(Exception):
    """A plan's set-up has found why its way cannot be taken."""


@dataclass
class Epoch(Generic[T]):
    values: Iterator[T]
    stage: str = "source"  # in `stats`, for the time that reading a value takes
    position: Callable[[], object] | None = None  # after the latest value, if it was read ahead
    start: object = None  # the position before the first
    resumed: bool = False


class Place(Enum):
    CALLER = "where the loader is read: the caller's thread, or the background thread"
    POOL = "the library's threads"
    HAND_OVER = "the caller's thread, when it gets this very batch"


class Step(NamedTuple):
    stage: str  # in `stats`, or "" if it is not timed
    function: Callable[[Any], Any]  # `Steps.then` has checked that the types fit
    place: Place


class Queue(NamedTuple):
    """Steps that run up to `depth` batches early."""

    first: tuple[Step, ...]
    pooled: tuple[Step, ...]
    depth: int
    serial: bool  # whether the source must stand still while the pool works
    is_heavy: Callable[[Any], bool] | None  # whether a value is worth the trip to a thread


@dataclass(frozen=True)
class Steps(Generic[T]):
    """A chain of steps that ends in a `T`."""

    queues: tuple[Queue, ...] = ()
    last: tuple[Step, ...] = ()  # those behind the last queue

    def then(self, stage: str, function: Callable[[T], U], place: Place) -> "Steps[U]":
        return Steps(self.queues, (*self.last, Step(stage, function, place)))

    def ahead(
        self, depth: int, serial: bool = False, is_heavy: Callable[[Any], bool] | None = None
    ) -> "Steps[T]":
        """Lets the steps so far run `depth` batches ahead of those that follow."""
        # With nothing to overlap, the trip to a thread is spared.
        pooled = tuple(step for step in self.last if step.place is Place.POOL and depth)
        first = self.last[: len(self.last) - len(pooled)]
        return Steps((*self.queues, Queue(first, pooled, depth, serial, is_heavy)))
