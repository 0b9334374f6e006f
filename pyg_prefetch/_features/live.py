"""Features that are read at hand-over: fresh, on the consumer's stream, and seen by autograd."""

from torch import Tensor

from .._sampling.sample import Sample
from .._transfer.memory import Allocate
from .feature import Attribute, Feature, Rows


class Live(Feature):
    """A tensor that is learned, or on a device."""

    is_late = True

    def read(self, sample: Sample, allocate: Allocate) -> Rows:
        return Rows([] if self.attribute.value.is_cpu else [self.attribute.ids(sample)])

    def finish(self, tensors: list[Tensor], sample: Sample) -> object:
        slot, _, value, dim, store = self.attribute
        value = store.get(slot[1], value)
        ids = tensors[0] if tensors else self.attribute.ids(sample)
        return value.index_select(dim, ids.to(value.device))


class Shared(Feature):
    """Whatever else belongs to the graph as a whole."""

    is_late = True

    def finish(self, tensors: list[Tensor], sample: Sample) -> object:
        return self.attribute.value


def live(attribute: Attribute) -> Feature:
    return Shared(attribute) if attribute.level == "graph" else Live(attribute)
