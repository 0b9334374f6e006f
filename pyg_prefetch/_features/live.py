"""Features that are read at hand-over: fresh, on the consumer's stream, and seen by autograd."""

import numpy as np
import torch
from torch import Tensor

from .._graph.sample import Sample
from .._transfer.memory import Allocate
from .column import is_plain
from .feature import Attribute, Feature, Rows


class Live(Feature):
    """A tensor that is learned, or on a device."""

    is_late = True

    def read(self, sample: Sample, allocate: Allocate) -> Rows:
        return Rows([] if self.attribute.value.is_cpu else [self.attribute.ids(sample)])

    def finish(self, rows: Rows, sample: Sample) -> object:
        slot, _, value, dim, store = self.attribute
        value = store.get(slot[1], value)
        ids = rows.tensors[0] if rows.tensors else self.attribute.ids(sample)
        return value.index_select(dim, ids.to(value.device))


class Indexed(Feature):
    """Anything else with rows. Indexing it may run the user's code."""

    is_late = True

    def finish(self, rows: Rows, sample: Sample) -> object:
        (_, _, value, dim, _), ids = self.attribute, self.attribute.ids(sample).long()
        if isinstance(value, list | tuple):
            return (list if isinstance(value, list) else tuple)(value[i] for i in ids.tolist())
        if isinstance(value, np.ndarray):  # of strings, say
            return value.take(ids.numpy(), dim)
        ids = ids.to(value.device or "cpu")
        if not isinstance(value, Tensor):
            return value[ids]
        if value.layout == torch.sparse_csr and dim == 0:
            return _csr_rows(value, ids)
        return value.index_select(dim, ids)


def _csr_rows(matrix: Tensor, ids: Tensor) -> Tensor:
    """torch has no `index_select` for this layout."""
    starts = matrix.crow_indices()[ids]
    sizes = matrix.crow_indices()[ids + 1] - starts
    pointers = torch.cat([sizes.new_zeros(1), sizes.cumsum(0, dtype=sizes.dtype)])
    taken = (starts - pointers[:-1]).repeat_interleave(sizes)
    taken += torch.arange(len(taken), device=taken.device)
    parts = pointers, matrix.col_indices()[taken], matrix.values()[taken]
    return torch.sparse_csr_tensor(*parts, (len(ids), *matrix.shape[1:]), check_invariants=False)


class Shared(Feature):
    """Whatever else belongs to the graph as a whole."""

    is_late = True

    def finish(self, rows: Rows, sample: Sample) -> object:
        return self.attribute.value


def live(attribute: Attribute) -> Feature:
    if attribute.level == "graph":
        return Shared(attribute)
    return Live(attribute) if is_plain(attribute.value) else Indexed(attribute)
