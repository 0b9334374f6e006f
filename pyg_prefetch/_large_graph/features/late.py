"""Features that are read at hand-over: fresh, on the user's thread and stream, seen by autograd."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._prefetch.memory import Allocate, allocate_pageable, raw_dtype
from .feature import Feature, Rows
from .host import can_torch_index

_INDEXABLE_LAYOUTS = (torch.strided, torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)


def is_scipy_matrix(value: object) -> bool:
    return type(value).__module__.startswith("scipy.sparse")


class LiveFeature(Feature):
    """A dense tensor that is learned or on a device, so that a training step may change it."""

    is_late = True

    def __init__(self, store: Mapping[str, Any], name: str, value: Tensor, dim: int) -> None:
        self._store, self._name, self._value, self._dim = store, name, value, dim

    def read(self, ids: Tensor, allocate: Allocate) -> Rows:
        """Reads nothing yet, but has the ids sent ahead if the tensor is on a device."""
        if self._value.is_cpu:
            return Rows([], ids=ids)
        return Rows([ids])

    def finish(self, rows: Rows) -> Tensor:
        """Selects the rows from the tensor as it is now, after the last step."""
        value: Tensor = self._store.get(self._name, self._value)  # the step may have replaced it
        ids = (rows.tensors[0] if rows.ids is None else rows.ids).to(value.device)
        if can_torch_index(value.dtype):
            return value.index_select(self._dim, ids)
        return value.view(raw_dtype(value.dtype)).index_select(self._dim, ids).view(value.dtype)


class IndexedFeature(Feature):
    """Any other value with rows, such as a list or a sparse matrix.

    It is read at hand-over because indexing it may run the user's code.
    """

    is_late = True

    def __init__(self, subject: str, value: Any, dim: int) -> None:
        if isinstance(value, Tensor) and value.layout not in _INDEXABLE_LAYOUTS:
            raise TypeError(
                f"The rows of {subject} cannot be read, as it has the layout {value.layout}. "
                "Pass its to_sparse_coo()"
            )
        self._value, self._dim = value, dim

    def finish(self, rows: Rows) -> object:
        """Selects the rows, in a value of the same type as the whole."""
        assert rows.ids is not None
        value, dim, ids = self._value, self._dim, rows.ids.long()
        if isinstance(value, list | tuple):
            items = [value[position] for position in ids.tolist()]
            return items if isinstance(value, list) else tuple(items)
        if isinstance(value, np.ndarray):  # of strings, say
            return value.take(ids.numpy(), dim)
        if is_scipy_matrix(value):
            return value.tocsr()[ids.numpy()].asformat(value.format)
        ids = ids.to(value.device or "cpu")
        if not isinstance(value, Tensor):
            return value[ids]
        if value.layout == torch.sparse_csr and dim == 0:
            return _csr_rows(value, ids)
        if value.layout in (torch.sparse_csr, torch.sparse_csc):  # which torch cannot index
            return value.to_sparse_coo().index_select(dim, ids).to_sparse(layout=value.layout)
        return value.index_select(dim, ids)


class ReadLate(Feature):
    """Has any feature read at hand-over, because the rows that were read ahead are out of date."""

    is_late = True

    def __init__(self, feature: Feature) -> None:
        self._feature = feature

    def finish(self, rows: Rows) -> object:
        assert rows.ids is not None
        read = self._feature.read(rows.ids.cpu(), allocate_pageable)
        return self._feature.finish(read) if self._feature.is_late else read.tensors[0]


def _csr_rows(matrix: Tensor, ids: Tensor) -> Tensor:
    """The rows `ids` of a CSR matrix, at a cost that follows the batch and not the matrix."""
    starts = matrix.crow_indices()[ids]
    lengths = matrix.crow_indices()[ids + 1] - starts
    pointers = torch.cat([lengths.new_zeros(1), lengths.cumsum(0, dtype=lengths.dtype)])
    entries = (starts - pointers[:-1]).repeat_interleave(lengths)
    entries += torch.arange(len(entries), device=entries.device)
    return torch.sparse_csr_tensor(
        pointers,
        matrix.col_indices()[entries],
        matrix.values()[entries],
        (len(ids), *matrix.shape[1:]),
        check_invariants=False,
    )
