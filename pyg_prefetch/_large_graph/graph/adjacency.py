"""`adj_t`: a graph's edges as a sparse matrix with a row per target and a column per source."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.index import ptr2index

from ..._internals import coo_parts
from ..._keys import EdgeType, end_types, of_type
from .sample import Sample


class Adjacency:
    """Reads the `adj_t` of one edge type, and gives each batch one of the same format.

    An edge's id is its position among the stored entries.
    """

    def __init__(self, edge_type: EdgeType, matrix: Any) -> None:
        self.edge_type, self._matrix = edge_type, matrix
        # None stands for the `SparseTensor` of the package torch-sparse.
        self.layout = matrix.layout if isinstance(matrix, Tensor) else None
        if self.layout not in (None, torch.sparse_coo, torch.sparse_csr, torch.sparse_csc):
            raise TypeError(
                f"adj_t{of_type(edge_type)} must have the layout COO, CSR or CSC, not "
                f"{self.layout}. Pass its to_sparse_csr()"
            )

    def num_edges(self) -> int:
        return int(self._matrix.nnz()) if self.layout is None else len(self._stored_values())

    def edges(self) -> tuple[Tensor, Tensor]:
        """The sources and the targets, in the order in which they are stored."""
        matrix = self._matrix
        if self.layout == torch.sparse_csr:
            return matrix.col_indices(), ptr2index(matrix.crow_indices())
        if self.layout == torch.sparse_csc:
            return ptr2index(matrix.ccol_indices()), matrix.row_indices()
        targets, sources = matrix.coo()[:2] if self.layout is None else coo_parts(matrix)[0]
        return sources.contiguous(), targets.contiguous()

    def sort(self, sample: Sample) -> Sample:
        """A copy of `sample` whose edges of this type are in the order that the format needs."""
        edge_type = self.edge_type
        index = np.from_dlpack(sample.edge_index[edge_type])
        outer, inner = self._outer_and_inner(sample)
        order = np.argsort(outer * (int(inner.max(initial=0)) + 1) + inner, kind="stable")
        edge_index = {**sample.edge_index, edge_type: torch.from_numpy(index.take(order, axis=1))}
        edge_ids = dict(sample.edge_ids)
        if edge_type in edge_ids:
            edge_ids[edge_type] = torch.from_numpy(np.from_dlpack(edge_ids[edge_type])[order])
        return sample._replace(edge_index=edge_index, edge_ids=edge_ids)

    def of_batch(self, sample: Sample) -> object:
        """A batch's matrix. `sample` must have been through `sort`."""
        matrix, layout = self._matrix, self.layout
        device = matrix.device() if layout is None else matrix.device
        columns, rows = (len(sample.node_ids[end]) for end in end_types(self.edge_type))
        outer, inner = self._outer_and_inner(sample)
        values = self._values_of(sample, device)
        if layout == torch.sparse_coo:
            index = np.stack([outer, inner])
            # Merging parallel edges would part the entries from `e_id` and the edge attributes,
            # and a false flag would make some of torch's operators wrong.
            has_parallel_edges = (index[:, 1:] == index[:, :-1]).all(axis=0).any()
            return torch.sparse_coo_tensor(
                torch.from_numpy(index).to(device),
                values,
                (rows, columns, *values.shape[1:]),
                is_coalesced=not has_parallel_edges,
                check_invariants=False,
            )

        starts = outer.searchsorted(
            np.arange((columns if layout == torch.sparse_csc else rows) + 1)
        )
        pointers, indices = (torch.from_numpy(part).long().to(device) for part in (starts, inner))
        if layout is None:
            parts = {"rowptr": pointers, "col": indices, "value": values}
            return type(matrix)(
                **parts, sparse_sizes=(rows, columns), is_sorted=True, trust_data=True
            )
        size = rows, columns, *values.shape[1:]
        return torch.sparse_compressed_tensor(
            pointers, indices, values, size, layout=layout, check_invariants=False
        )

    def _outer_and_inner(self, sample: Sample) -> tuple[np.ndarray, np.ndarray]:
        """The ends by which the format sorts its edges first, and those that break the ties."""
        sources, targets = np.from_dlpack(sample.edge_index[self.edge_type]).astype(np.int64)
        return (sources, targets) if self.layout == torch.sparse_csc else (targets, sources)

    def _stored_values(self) -> Any:
        """The matrix's values by edge id. A `SparseTensor` may have None."""
        matrix = self._matrix
        if self.layout is None:
            return matrix.storage.value()
        return coo_parts(matrix)[1] if self.layout == torch.sparse_coo else matrix.values()

    def _values_of(self, sample: Sample, device: torch.device) -> Any:
        # Edges that were made bidirectional have lost their ids, and so their values.
        stored, ids = self._stored_values(), sample.edge_ids.get(self.edge_type)
        if stored is not None and ids is not None:
            return stored[ids.to(device)]
        count = sample.edge_index[self.edge_type].shape[1]
        return None if self.layout is None else stored.new_ones(count)
