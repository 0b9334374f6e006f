"""What every kind of feature is."""

from collections.abc import Callable, Collection
from typing import Any, Literal, NamedTuple

from torch import Tensor

from .._sampling.sample import Key, Sample
from .._transfer.memory import Allocate

Level = Literal["node", "edge", "graph"]
Slot = tuple[Key, str]  # a store and a name in it


class Attribute(NamedTuple):
    slot: Slot
    level: Level
    value: Any
    dim: int  # along which its rows lie
    store: dict[str, Any]  # where the graph keeps it now

    def ids(self, sample: Sample) -> Tensor:
        return (sample.nodes if self.level == "node" else sample.edges)[self.slot[0]]

    def is_kept(self, keep: Collection[str]) -> bool:
        return self.slot[0] in keep or self.slot[1] in keep


class Rows(NamedTuple):
    """What a feature has read ahead."""

    tensors: list[Tensor]  # they travel with the batch
    merge: Callable[[list[Tensor]], Tensor] | None = None  # on the side stream, once they are there
    counts: tuple[tuple[str, int | Tensor], ...] = ()  # for `stats`


class Feature:
    """The rows of one attribute. It never changes, so all threads share it."""

    is_late = False  # whether `finish` makes the value, which then has yet to be moved

    def __init__(self, attribute: Attribute) -> None:
        self.attribute = attribute

    def read(self, sample: Sample, allocate: Allocate) -> Rows:
        """On any thread, ahead of the step."""
        return Rows([])

    def finish(self, tensors: list[Tensor], sample: Sample) -> object:
        """At hand-over, with the tensors that `read` gave, wherever they have gone."""
        return tensors[0]


# Gives the feature for an attribute, or None to leave it to the next kind.
Kind = Callable[[Attribute], Feature | None]
