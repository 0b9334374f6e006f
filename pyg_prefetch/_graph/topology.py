"""A graph as the kernels read it: its edges sorted by target, and checked."""

from collections.abc import Collection, Mapping
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._kernels.columns import RELATION_COLUMNS
from .._keys import StoreKey, end_types, of_type
from .._transfer.memory import prefer_huge_pages
from .sample import Sample
from .times import ordinals

NARROW_LIMIT = 2**31
Parts = dict[StoreKey, Tensor]


class MissingCountError(IndexError, ValueError):
    pass


class SortedGraph(NamedTuple):
    """As PyG's samplers hold a graph. What belongs to edges is by position in `csc`."""

    counts: dict[StoreKey, int]
    csc: dict[StoreKey, tuple[Tensor, Tensor]]  # each edge type's column pointers and sources
    orders: Parts  # each position's edge id, unless the edges came sorted
    node_times: Parts
    edge_times: Parts
    weights: Parts


class Topology:
    """Every id in it is in range, because the kernels check no bounds."""

    def __init__(self, graph: SortedGraph) -> None:
        self.num_nodes, self.orders = (
            graph.counts,
            {k: v.long().contiguous() for k, v in graph.orders.items()},
        )
        self.node_types, self.edge_types = list(graph.counts), list(graph.csc)
        self.bases = np.cumsum([0, *graph.counts.values()], dtype=np.int64)
        self.dtype = next((colptr.dtype for colptr, _ in graph.csc.values()), torch.int64)
        self.csc = {kind: self._checked(kind, *pair) for kind, pair in graph.csc.items()}
        given = [*graph.node_times.values(), *graph.edge_times.values()]
        self.is_temporal = bool(given)
        self.has_float_times = floats = any(times.is_floating_point() for times in given)
        self.node_times = {kind: ordinals(t, floats) for kind, t in graph.node_times.items()}
        self.times = {kind: ordinals(t, floats) for kind, t in graph.edge_times.items()}
        self.weights = {kind: weights.detach().flatten() for kind, weights in graph.weights.items()}
        for kind in self.csc:
            self._prepare(kind)

    def __setstate__(self, state: dict[str, object]) -> None:
        added: dict[str, Parts] = {
            name: {} for name in ("orders", "node_times", "times", "weights")
        }  # since 0.1.0
        vars(self).update(added, is_temporal=False, has_float_times=False)
        vars(self).update(state)

    def _checked(self, edge_type: StoreKey, colptr: Tensor, row: Tensor) -> tuple[Tensor, Tensor]:
        sources, targets = (
            count_of(self.num_nodes, edge_type, end) for end in end_types(edge_type)
        )
        check_ids(row, sources, f"An edge{of_type(edge_type)} starts at")
        colptr = colptr.long().contiguous()
        in_order = len(colptr) == targets + 1 and (colptr[:-1] <= colptr[1:]).all()
        if not (in_order and colptr[0] == 0 and colptr[-1] == len(row)):
            raise ValueError(
                f"The edges{of_type(edge_type)} do not fit {targets} target nodes: an id is out of "
                "range, or is_sorted=True was passed for edges that are not sorted by target"
            )
        prefer_huge_pages(colptr)
        if sources > NARROW_LIMIT:
            return colptr, row.long().contiguous()
        # Half the cache misses, on huge pages, and safe from later edits of `edge_index`.
        return colptr, torch.from_numpy(np.empty(len(row), np.int32)).copy_(row)

    def _prepare(self, kind: StoreKey) -> None:
        """Gives each edge its time, in order, and the running sum of its column's weights."""
        (colptr, row), source = self.csc[kind], end_types(kind)[0]
        if source in self.node_times:
            _check_length(
                self.node_times[source], self.num_nodes[source], f"times{of_type(source)}"
            )
            self.times[kind] = self.node_times[source].index_select(0, row)
        for name, part in (("times", self.times), ("weights", self.weights), ("ids", self.orders)):
            if kind in part:
                _check_length(part[kind], len(row), f"{name}{of_type(kind)}")
        if kind in self.times and not ascends_in_columns(self.times[kind], colptr):
            # As in `adj_t` and in a `GraphStore`, which are sorted without regard to time.
            columns = np.repeat(np.arange(len(colptr) - 1), np.diff(np.from_dlpack(colptr)))
            order = torch.from_numpy(np.lexsort([self.times[kind].numpy(), columns]))
            self.csc[kind] = colptr, row[order]
            self.orders.setdefault(kind, torch.arange(len(row), device="cpu"))
            for part in (self.orders, self.times, self.weights):
                part.update({kind: part[kind][order]} if kind in part else {})
        if kind in self.weights:
            from .._kernels.weights import accumulate

            table = torch.from_numpy(np.empty((2, len(row))))
            table[0], self.weights[kind] = self.weights[kind], table
            accumulate(np.require(np.from_dlpack(colptr), requirements="W"), table.numpy())
            if not table[1].isfinite().all():
                raise OverflowError(
                    f"The weights{of_type(kind)} of one node's edges add up to infinity"
                )

    def relations(self) -> np.ndarray:
        """Made anew if sharing a tensor with another process has moved it."""
        arrays = chain(*self.csc.values(), self.times.values(), self.weights.values())
        addresses, table = list(map(Tensor.data_ptr, arrays)), vars(self).get("_relations")
        if table is None or table[0] != addresses:
            rows = [self._relation(kind) for kind in self.csc]
            table = self._relations = (
                addresses,
                np.array(rows, np.int64).reshape(-1, RELATION_COLUMNS),
            )
        return table[1]

    def _relation(self, kind: StoreKey) -> list[int]:
        colptr, row = self.csc[kind]
        more = [part[kind].data_ptr() if kind in part else 0 for part in (self.times, self.weights)]
        kinds = map(self.node_types.index, end_types(kind))
        return [colptr.data_ptr(), row.data_ptr(), row.itemsize, len(row), *more, *kinds]

    def tensors(self) -> list[Tensor]:
        parts = self.orders, self.node_times, self.times, self.weights
        return [t for part in (*self.csc.values(), *(p.values() for p in parts)) for t in part]

    def in_own_dtype(self, sample: Sample, wide: Collection[StoreKey]) -> Sample:
        """As pyg-lib gives ids. Edge ids of the types `wide` came from `orders`, and stay so."""
        if self.dtype == torch.int64:
            return sample
        if max(self.num_nodes.values()) - 1 > torch.iinfo(self.dtype).max:
            raise OverflowError(f"Node ids do not fit the graph's index type {self.dtype}")
        nodes, pairs, edges, groups = (
            {kind: ids.to(self.dtype) for kind, ids in part.items()}
            for part in (sample.node_ids, sample.edge_index, sample.edge_ids, sample.groups)
        )
        edges |= {kind: sample.edge_ids[kind] for kind in wide}
        return sample._replace(node_ids=nodes, edge_index=pairs, edge_ids=edges, groups=groups)


def ascends_in_columns(values: Tensor, colptr: Tensor) -> bool:
    falls = torch.zeros(len(values) + 1, dtype=torch.bool, device="cpu")
    falls[1:-1] = values[1:] < values[:-1]
    falls[colptr] = False
    return not falls.any()


def check_ids(ids: Tensor, count: int, what: str) -> None:
    if 0 in ids.shape:  # `torch.tensor([])` has a floating dtype
        return
    if ids.dtype.is_floating_point or ids.dtype == torch.bool:
        raise TypeError(f"{what} an id of dtype {ids.dtype}, but ids must be integers")
    # NumPy wakes no thread pool. DLPack, unlike `numpy()`, leaves the storage resizable.
    values = np.from_dlpack(ids) if type(ids) is Tensor and ids.is_cpu else ids
    for bad in (int(values.min()), int(values.max())):
        if not 0 <= bad < count:
            raise IndexError(f"{what} node {bad}, which is out of range for {count} nodes")


def count_of(counts: Mapping[StoreKey, int], edge_type: StoreKey, node_type: StoreKey) -> int:
    if node_type not in counts:
        raise MissingCountError(
            f"The node type {node_type!r} of the edges {edge_type} has no features and no count. "
            f"Set data[{node_type!r}].num_nodes"
        )
    return counts[node_type]


def _check_length(values: Tensor, count: int, what: str) -> None:
    if values.numel() != count:
        raise ValueError(f"There are {values.numel()} {what}, where {count} are needed")
