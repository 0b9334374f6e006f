"""`adj_t`: a graph's edges as a sparse matrix with a row per target and a column per source.

If the user's graph has one, each batch gets a matrix of the same format for its own edges.
"""

from abc import ABC, abstractmethod

import numpy as np
import torch
from torch import Tensor
from torch_geometric.index import ptr2index
from torch_geometric.typing import SparseTensor

from ..._internals import coo_parts
from ..._keys import EdgeType, end_types, of_type
from .sample import Sample

_LAYOUTS = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)


class Adjacency(ABC):
    """The `adj_t` of one edge type. An edge's id is its position among the stored entries."""

    is_stored_by_source = False  # whether its entries lie column by column, as in CSC
    can_pyg_filter = False  # whether PyG's own loaders make batches of such a matrix

    def __init__(self, edge_type: EdgeType) -> None:
        self.edge_type = edge_type

    @abstractmethod
    def num_edges(self) -> int:
        """The number of stored entries."""

    @abstractmethod
    def edges(self) -> tuple[Tensor, Tensor]:
        """The sources and the targets, in the order in which they are stored."""

    @abstractmethod
    def of_batch(self, sample: Sample) -> object:
        """A batch's matrix, in the same format. `sample` must have been through `sort`."""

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

    def _outer_and_inner(self, sample: Sample) -> tuple[np.ndarray, np.ndarray]:
        """The ends by which the format sorts its edges first, and those that break the ties."""
        sources, targets = np.from_dlpack(sample.edge_index[self.edge_type]).astype(np.int64)
        return (sources, targets) if self.is_stored_by_source else (targets, sources)

    def _size(self, sample: Sample) -> tuple[int, int]:
        """The rows and the columns of a batch's matrix: its targets, and its sources."""
        source_type, target_type = end_types(self.edge_type)
        return len(sample.node_ids[target_type]), len(sample.node_ids[source_type])

    def _compressed(self, sample: Sample, device: torch.device) -> tuple[Tensor, Tensor]:
        """The pointers and the indices of a batch's matrix."""
        outer, inner = self._outer_and_inner(sample)
        targets, sources = self._size(sample)
        count = sources if self.is_stored_by_source else targets
        pointers = np.searchsorted(outer, np.arange(count + 1)).astype(np.int64)
        return torch.from_numpy(pointers).to(device), torch.from_numpy(inner).to(device)


class TorchAdjacency(Adjacency):
    """An `adj_t` in one of torch's own sparse layouts."""

    def __init__(self, edge_type: EdgeType, matrix: Tensor) -> None:
        if matrix.layout not in _LAYOUTS:
            raise TypeError(
                f"adj_t{of_type(edge_type)} must have the layout COO, CSR or CSC, not "
                f"{matrix.layout}. Pass its to_sparse_csr()"
            )
        super().__init__(edge_type)
        self._matrix = matrix
        self.is_stored_by_source = matrix.layout == torch.sparse_csc

    def num_edges(self) -> int:
        return len(self._stored_values())

    def _stored_values(self) -> Tensor:
        """The matrix's values, by edge id."""
        matrix = self._matrix
        return coo_parts(matrix)[1] if matrix.layout == torch.sparse_coo else matrix.values()

    def edges(self) -> tuple[Tensor, Tensor]:
        matrix = self._matrix
        if matrix.layout == torch.sparse_csr:
            return matrix.col_indices(), ptr2index(matrix.crow_indices())
        if matrix.layout == torch.sparse_csc:
            return ptr2index(matrix.ccol_indices()), matrix.row_indices()
        targets, sources = coo_parts(matrix)[0]
        return sources.contiguous(), targets.contiguous()

    def of_batch(self, sample: Sample) -> Tensor:
        layout, device = self._matrix.layout, self._matrix.device
        values = self._values(sample)
        size = (*self._size(sample), *values.shape[1:])
        if layout != torch.sparse_coo:
            pointers, indices = self._compressed(sample, device)
            return torch.sparse_compressed_tensor(
                pointers, indices, values, size, layout=layout, check_invariants=False
            )
        index = np.stack(self._outer_and_inner(sample))
        # Merging parallel edges would part the entries from `e_id` and the edge attributes, and
        # a false flag would make some of torch's operators wrong.
        has_parallel_edges = (index[:, 1:] == index[:, :-1]).all(axis=0).any()
        return torch.sparse_coo_tensor(
            torch.from_numpy(index).to(device),
            values,
            size,
            is_coalesced=not has_parallel_edges,
            check_invariants=False,
        )

    def _values(self, sample: Sample) -> Tensor:
        """The values of a batch's matrix: those of its edges, or ones if they are unknown."""
        matrix = self._matrix
        if self.edge_type not in sample.edge_ids:  # made bidirectional, so their ids are lost
            count = sample.edge_index[self.edge_type].shape[1]
            return torch.ones(count, dtype=matrix.dtype, device=matrix.device)
        return self._stored_values()[sample.edge_ids[self.edge_type].to(matrix.device)]


class SparseTensorAdjacency(Adjacency):
    """An `adj_t` that is a `SparseTensor` of the package torch-sparse."""

    can_pyg_filter = True

    def __init__(self, edge_type: EdgeType, matrix: SparseTensor) -> None:
        super().__init__(edge_type)
        self._matrix = matrix

    def num_edges(self) -> int:
        return int(self._matrix.nnz())

    def edges(self) -> tuple[Tensor, Tensor]:
        targets, sources, _ = self._matrix.coo()
        return sources, targets

    def of_batch(self, sample: Sample) -> object:
        device, values = self._matrix.device(), self._matrix.storage.value()
        edge_ids = sample.edge_ids.get(self.edge_type)
        pointers, indices = self._compressed(sample, device)
        return type(self._matrix)(
            rowptr=pointers,
            col=indices,
            value=None if values is None or edge_ids is None else values[edge_ids.to(device)],
            sparse_sizes=self._size(sample),
            is_sorted=True,
            trust_data=True,
        )
