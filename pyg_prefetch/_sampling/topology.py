"""A checked view of the CSC arrays that PyG's samplers hold, as the kernels read it."""

import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData

from .._kernels.columns import RELATION_COLUMNS
from .._transfer.memory import prefer_huge_pages
from .sample import Key, Sample, ends

NARROW_LIMIT = 2**31


class Topology:
    """Every id in it is in range, because the kernels check no bounds."""

    def __init__(self, num_nodes: dict[Key, int], csc: dict[Key, tuple[Tensor, Tensor]]) -> None:
        self.num_nodes = num_nodes
        self.node_types, self.edge_types = list(num_nodes), list(csc)
        self.bases = np.cumsum([0, *num_nodes.values()], dtype=np.int64)
        self.dtype = next((colptr.dtype for colptr, _ in csc.values()), torch.int64)
        self.csc = {kind: self._checked(kind, *pair) for kind, pair in csc.items()}

    def _checked(self, edge_type: Key, colptr: Tensor, row: Tensor) -> tuple[Tensor, Tensor]:
        sources, targets = (_size(self.num_nodes, edge_type, end) for end in ends(edge_type))
        check_ids(row, sources, f"An edge{_of(edge_type)} starts at")
        colptr = colptr.long().contiguous()
        in_order = len(colptr) == targets + 1 and (colptr[:-1] <= colptr[1:]).all()
        if not (in_order and colptr[0] == 0 and colptr[-1] == len(row)):
            raise ValueError(
                f"The edges{_of(edge_type)} do not fit {targets} target nodes: an id is out of "
                "range, or is_sorted=True was passed for edges that are not sorted by target"
            )
        prefer_huge_pages(colptr)
        if sources > NARROW_LIMIT:
            return colptr, row.long().contiguous()
        # Half the cache misses, on huge pages, and safe from later edits of `edge_index`.
        return colptr, torch.from_numpy(np.empty(len(row), np.int32)).copy_(row)

    def relations(self) -> np.ndarray:
        """Made for each call, since sharing a tensor with another process moves it."""
        table = np.empty((len(self.csc), RELATION_COLUMNS), np.int64)
        for r, (edge_type, (colptr, row)) in enumerate(self.csc.items()):
            kinds = map(self.node_types.index, ends(edge_type))
            table[r] = (colptr.data_ptr(), row.data_ptr(), row.itemsize, row.numel(), *kinds)
        return table

    def tensors(self) -> list[Tensor]:
        return [tensor for pair in self.csc.values() for tensor in pair]

    def in_own_dtype(self, sample: Sample) -> Sample:
        """As pyg-lib gives ids."""
        if self.dtype == torch.int64:
            return sample
        if max(self.num_nodes.values()) - 1 > torch.iinfo(self.dtype).max:
            raise OverflowError(f"Node ids do not fit the graph's index type {self.dtype}")
        names = ("nodes", "edge_index", "edges", "groups")
        parts = {name: getattr(sample, name).items() for name in names}
        return sample._replace(**{n: {k: v.to(self.dtype) for k, v in parts[n]} for n in names})  # type: ignore[arg-type]


_known: weakref.WeakKeyDictionary[Any, tuple[list[Tensor], Topology]] = weakref.WeakKeyDictionary()


def topology_of(sampler: Any, data: Any) -> Topology:
    """For one of PyG's samplers. Loaders that share the sampler share the result."""
    if sampler.is_hetero:
        names = sampler.to_rel_type
        csc = {k: (sampler.colptr_dict[v], sampler.row_dict[v]) for k, v in names.items()}
        num_nodes = {kind: count or 0 for kind, count in sampler.num_nodes.items()}
    else:
        csc, num_nodes = {None: (sampler.colptr, sampler.row)}, {None: sampler.num_nodes}
    tensors = [tensor for pair in csc.values() for tensor in pair]
    if sampler not in _known or list(map(id, _known[sampler][0])) != list(map(id, tensors)):
        check_edges(data)
        _known[sampler] = tensors, Topology(num_nodes, csc)
    return _known[sampler][1]


def prefer_huge_csc(sampler: Any) -> None:
    """PyG's back ends read these at random too."""
    for name in ("colptr", "row"):
        arrays = getattr(sampler, f"{name}_dict", None) or {None: getattr(sampler, name, None)}
        for tensor in arrays.values():
            if type(tensor) is Tensor:
                prefer_huge_pages(tensor)


def node_counts(data: Data | HeteroData) -> dict[Key, int]:
    stores = data.node_items() if isinstance(data, HeteroData) else [(None, data)]
    return {kind: store.num_nodes or 0 for kind, store in stores}


def edge_indices(data: Data | HeteroData) -> dict[Key, Tensor]:
    stores = data.edge_items() if isinstance(data, HeteroData) else [(None, data)]
    return {kind: store.edge_index for kind, store in stores if "edge_index" in store}


def check_edges(data: Any) -> None:
    """PyG's conversion to CSC hides a target that is out of range, or writes past its array."""
    if not isinstance(data, Data | HeteroData):
        return
    counts = node_counts(data)
    for edge_type, index in edge_indices(data).items():
        for ids, end, verb in zip(index, ends(edge_type), ("starts", "ends"), strict=True):
            check_ids(ids, _size(counts, edge_type, end), f"An edge{_of(edge_type)} {verb} at")


def check_ids(ids: Tensor, count: int, what: str) -> None:
    if ids.is_floating_point() or ids.dtype == torch.bool:
        raise TypeError(f"{what} an id of dtype {ids.dtype}, but ids must be integers")
    if ids.numel():
        # NumPy wakes no thread pool. DLPack, unlike `numpy()`, leaves the storage resizable.
        values = np.from_dlpack(ids) if type(ids) is Tensor and ids.is_cpu else ids
        for bad in (int(values.min()), int(values.max())):
            if not 0 <= bad < count:
                raise IndexError(f"{what} node {bad}, which is out of range for {count} nodes")


def _size(counts: dict[Key, int], edge_type: Key, node_type: Key) -> int:
    if node_type not in counts:
        raise ValueError(f"Edge type {edge_type} has the unknown node type {node_type!r}")
    return counts[node_type]


def _of(edge_type: Key) -> str:
    return "" if edge_type is None else f" of type {edge_type}"
