"""Features that lie on the host, and are read ahead."""

from torch import Tensor

from .._graph.sample import Sample
from .._transfer.memory import Allocate
from .column import Column, is_gatherable
from .feature import Attribute, Feature, Rows


class Dense(Feature):
    def __init__(self, attribute: Attribute) -> None:
        super().__init__(attribute)
        self.column = Column(attribute.slot, attribute.value, attribute.dim)

    def read(self, sample: Sample, allocate: Allocate) -> Rows:
        return Rows([self.column.gather(self.attribute.ids(sample), allocate)])


class Selected(Feature):
    """Where we start no threads, torch's own can share the work of one batch."""

    def read(self, sample: Sample, allocate: Allocate) -> Rows:
        _, _, value, dim, _ = self.attribute
        return Rows([value.index_select(dim, self.attribute.ids(sample))])


class Whole(Feature):
    """A tensor that belongs to the graph as a whole, and so to every batch."""

    def read(self, sample: Sample, allocate: Allocate) -> Rows:
        return Rows([self.attribute.value])


def dense(attribute: Attribute) -> Feature | None:
    if not is_gatherable(attribute.value):
        return None
    if attribute.level != "graph":
        return Dense(attribute)
    return Whole(attribute) if isinstance(attribute.value, Tensor) else None


def selected(attribute: Attribute) -> Feature | None:
    _, level, value, *_ = attribute
    is_solid = type(value) is Tensor and is_gatherable(value) and value.is_contiguous()
    return Selected(attribute) if is_solid and level in ("node", "edge") else None
