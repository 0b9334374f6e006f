"""The interface through which every attribute's rows are read."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from ..._prefetch.memory import Allocate


class Rows(NamedTuple):
    """What a feature has read ahead for one batch."""

    tensors: list[Tensor]  # these are sent to the device with the batch
    # Makes one tensor of them once they are there. It runs on the stream that has sent them.
    merge: Callable[[list[Tensor]], Tensor] | None = None
    counts: tuple[tuple[str, int | Tensor], ...] = ()  # amounts to add to fields of `stats`
    ids: Tensor | None = None  # for a feature that reads at hand-over; they are not sent


class Feature:
    """Reads the rows of one attribute by id. All threads share one."""

    # Most features give their rows from `read`, as one tensor once any `merge` has run. A *late*
    # one cannot read ahead, because the step may change its rows or reading runs the user's code.
    # It gives them from `finish`, and they then still have to be moved.
    is_late = False

    def read(self, ids: Tensor, allocate: Allocate) -> Rows:
        """Reads the rows `ids` ahead of the training step, on any thread, into `allocate`'s memory.

        This default is for late features: it only keeps the ids for `finish`.
        """
        return Rows([], ids=ids)

    def finish(self, rows: Rows) -> object:
        """A late feature's value in the batch. It runs at hand-over, on the user's thread."""
        raise NotImplementedError(f"{type(self).__name__} has given its rows already")
