"""`adj_t`: a batch's edges as a sparse matrix of the graph's own kind, with a row per target."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.index import ptr2index

from .._compat.internals import coo_parts
from .._features.feature import Attribute, Feature, Rows
from .._graph.sample import Sample
from .._keys import end_types
from .._transfer.memory import Allocate


def entries(adj_t: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The sources, targets and values, in the order in which they are stored."""
    if adj_t.layout == torch.sparse_coo:
        index, values = coo_parts(adj_t)
        return index[1], index[0], values
    if adj_t.layout == torch.sparse_csr:
        return adj_t.col_indices(), ptr2index(adj_t.crow_indices()), adj_t.values()
    if adj_t.layout == torch.sparse_csc:
        return ptr2index(adj_t.ccol_indices()), adj_t.row_indices(), adj_t.values()
    raise TypeError(f"adj_t must have the layout COO, CSR or CSC, not {adj_t.layout}")


class Adjacency(Feature):
    is_late = True  # its values may be learned

    def __init__(self, attribute: Attribute) -> None:
        super().__init__(attribute)
        self._layout = attribute.value.layout if isinstance(attribute.value, Tensor) else None

    def read(self, sample: Sample, allocate: Allocate) -> Rows:
        """Sorts here, and leaves the result on the host: `finish` needs it there."""
        key = self.attribute.slot[0]
        index = np.from_dlpack(sample.edge_index[key]).astype(np.int64)
        major, minor = index if self._layout == torch.sparse_csc else index[::-1]
        order = np.argsort(major * (int(minor.max(initial=0)) + 1) + minor, kind="stable")
        return Rows(
            [],
            aside=(
                torch.from_numpy(major[order]),
                torch.from_numpy(minor[order]),
                torch.from_numpy(order),
            ),
        )

    def finish(self, rows: Rows, sample: Sample) -> object:
        (key, _), adj_t = self.attribute.slot, self.attribute.value
        major, minor, order = rows.aside
        size = [len(sample.node_ids[end]) for end in end_types(key)[::-1]]
        home: Any = adj_t.device if self._layout else adj_t.device()
        values = adj_t.storage.value() if self._layout is None else self._values(adj_t)
        if key not in sample.edge_ids:  # made bidirectional, so nobody knows which edges they were
            values = self._layout and torch.ones(len(order), dtype=adj_t.dtype, device=home)
        elif values is not None:
            values = values[sample.edge_ids[key][order].to(home)]
        if self._layout == torch.sparse_coo:
            index = torch.stack([major, minor]).to(home)
            return torch.sparse_coo_tensor(index, values, size, check_invariants=False)
        count = size[self._layout == torch.sparse_csc]
        pointers = torch.from_numpy(np.searchsorted(major.numpy(), np.arange(count + 1))).to(home)
        if self._layout is None:
            parts = {"rowptr": pointers, "col": minor.to(home), "value": values}
            return type(adj_t)(**parts, sparse_sizes=tuple(size), is_sorted=True, trust_data=True)
        return torch.sparse_compressed_tensor(
            pointers, minor.to(home), values, size, layout=self._layout, check_invariants=False
        )

    def _values(self, adj_t: Tensor) -> Any:
        return coo_parts(adj_t)[1] if self._layout == torch.sparse_coo else adj_t.values()


def adjacency(attribute: Attribute) -> Feature | None:
    return Adjacency(attribute) if attribute.level == "structure" else None
