"""What every kind of feature is."""

from collections.abc import Callable, Collection
from typing import Any, Literal, NamedTuple

from torch import Tensor

from .._graph.sample import Sample
from .._keys import Slot
from .._transfer.memory import Allocate

Level = Literal["node", "edge", "graph", "structure"]


class Attribute(NamedTuple):
    slot: Slot
    level: Level
    value: Any
    dim: int  # along which its rows lie
    store: dict[str, Any]  # where the graph keeps it now

    def ids(self, sample: Sample) -> Tensor:
        return (sample.node_ids if self.level == "node" else sample.edge_ids)[self.slot[0]]

    def is_kept(self, keep: Collection[str]) -> bool:
        return self.slot[0] in keep or self.slot[1].partition("[")[0] in keep  # or its part


class Rows(NamedTuple):
    """What a feature has read ahead."""

    tensors: list[Tensor]  # they travel with the batch
    merge: Callable[[list[Tensor]], Tensor] | None = None  # on the side stream, once they are there
    counts: tuple[tuple[str, int | Tensor], ...] = ()  # for `stats`
    aside: Any = None  # it stays on the host


class Feature:
    """The rows of one attribute. It never changes, so all threads share it."""

    is_late = False  # whether `finish` makes the value, which then has yet to be moved

    def __init__(self, attribute: Attribute) -> None:
        self.attribute = attribute

    def read(self, sample: Sample, allocate: Allocate) -> Rows:
        """On any thread, ahead of the step."""
        return Rows([])

    def finish(self, rows: Rows, sample: Sample) -> object:
        """At hand-over, with what `read` gave, wherever its tensors have gone."""
        return rows.tensors[0]


# Gives the feature for an attribute, or None to leave it to the next kind.
Kind = Callable[[Attribute], Feature | None]
