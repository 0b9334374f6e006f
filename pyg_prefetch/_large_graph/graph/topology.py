"""A graph as the sampling kernels read it: its edges sorted by target, and checked."""

from collections.abc import Collection, Mapping
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._kernels.columns import RELATION_COLUMNS
from ..._keys import EdgeType, NodeType, StoreKey, end_types, of_type
from ..._prefetch.memory import address_of
from .reuse import deduplicated, is_reusable
from .sample import Sample
from .times import ordinals

NARROW_LIMIT = 2**31  # up to so many nodes, their ids are stored as int32

TensorsByType = dict[StoreKey, Tensor]


class MissingCountError(IndexError, ValueError):
    """A node type has edges, but nothing says how many nodes it has."""


class Csc(NamedTuple):
    """One type's edges, sorted by target. Node i has the sources `row[colptr[i]:colptr[i + 1]]`."""

    colptr: Tensor
    row: Tensor


class SortedGraph(NamedTuple):
    """A graph as PyG's samplers hold it. What belongs to edges is in the order of `csc`."""

    node_counts: dict[NodeType, int]
    csc: dict[EdgeType, Csc]
    orders: TensorsByType  # the id of the edge at each position, unless the edges came sorted
    node_times: TensorsByType
    edge_times: TensorsByType
    weights: TensorsByType
    id_dtype: torch.dtype | None = None  # of a batch's ids, where it is not that of `colptr`


class Topology:
    """A `SortedGraph` in the kernels' dtypes. Every id in it is in range, as they check no bounds.

    Its arrays may be those of other topologies too, so none is ever written to.
    Pickles hold its attributes by name, so renaming one needs a step in `__setstate__`.
    """

    is_reversed = False  # whether it holds every edge turned round, to lead along out-edges

    def __init__(self, graph: SortedGraph) -> None:
        self.num_nodes = graph.node_counts
        self.node_types, self.edge_types = list(graph.node_counts), list(graph.csc)
        # The kernels number the nodes of all types in a row. These are each type's first number.
        self.bases = np.cumsum([0, *graph.node_counts.values()], dtype=np.int64)
        colptr_dtype = next((colptr.dtype for colptr, _ in graph.csc.values()), torch.int64)
        self.dtype = graph.id_dtype or colptr_dtype
        self.csc = {key: self._checked(key, *csc) for key, csc in graph.csc.items()}
        self.orders = {key: order.cpu().long().contiguous() for key, order in graph.orders.items()}

        all_times = [*graph.node_times.values(), *graph.edge_times.values()]
        self.is_temporal = bool(all_times)
        self.has_float_times = floats = any(times.is_floating_point() for times in all_times)
        self.node_times = {key: ordinals(times, floats) for key, times in graph.node_times.items()}
        # An edge's time is its own, or that of its source. All are int64, as `ordinals` gives them.
        self.times = {key: ordinals(times, floats) for key, times in graph.edge_times.items()}
        # Two rows for each weighted type: the weights, and their running sum within each target.
        self.weights = {
            key: weights.detach().cpu().flatten() for key, weights in graph.weights.items()
        }
        for edge_type in self.csc:
            self._prepare_times_and_weights(edge_type)
            self.csc[edge_type] = Csc(*map(deduplicated, self.csc[edge_type]))
        for part in (self.orders, self.node_times, self.times, self.weights):
            part.update({key: deduplicated(array) for key, array in part.items()})

    def __getstate__(self) -> dict[str, object]:
        state = {name: value for name, value in vars(self).items() if name != "_relations"}
        state["csc"] = {edge_type: tuple(pair) for edge_type, pair in self.csc.items()}
        return state

    def __setstate__(self, state: Mapping[str, object]) -> None:
        # Release 0.1.0 had no times and no weights, and kept the orders in the sampler.
        self.orders, self.node_times, self.times, self.weights = {}, {}, {}, {}
        self.is_temporal = self.has_float_times = False
        vars(self).update(state)
        self.csc = {edge_type: Csc(*pair) for edge_type, pair in self.csc.items()}

    @classmethod
    def from_state(cls, state: Mapping[str, object]) -> "Topology":
        """A topology from its `__getstate__`. Pickles hold that, so as not to name this class."""
        topology = cls.__new__(cls)
        topology.__setstate__(state)
        return topology

    def _checked(self, edge_type: EdgeType, colptr: Tensor, row: Tensor) -> Csc:
        """One type's edges in the kernels' dtypes, or an error if an id is out of range."""
        source_type, target_type = end_types(edge_type)
        sources = count_of(self.num_nodes, edge_type, source_type)
        targets = count_of(self.num_nodes, edge_type, target_type)
        check_ids(row, sources, f"An edge{of_type(edge_type)} starts at")
        colptr = colptr.cpu().long()
        if 0 < len(colptr) <= targets:  # a `GraphStore` with no size ends at its last target
            colptr = torch.cat([colptr, colptr[-1:].expand(targets + 1 - len(colptr))])
        ascends = len(colptr) == targets + 1 and (colptr[:-1] <= colptr[1:]).all()
        if not (ascends and colptr[0] == 0 and colptr[-1] == len(row)):
            raise ValueError(
                f"The edges{of_type(edge_type)} do not fit {targets} target nodes: an id is out "
                "of range, or is_sorted=True was passed for edges that are not sorted by target"
            )
        return Csc(_own_copy(colptr, "int64"), _own_copy(row, row_dtype(sources)))

    def _prepare_times_and_weights(self, edge_type: EdgeType) -> None:
        colptr, row = self.csc[edge_type]
        source_type = end_types(edge_type)[0]
        if source_type in self.node_times:
            source_times = self.node_times[source_type]
            _check_length(source_times, self.num_nodes[source_type], f"times{of_type(source_type)}")
            self.times[edge_type] = source_times.index_select(0, row)
        for name, part in (("times", self.times), ("weights", self.weights), ("ids", self.orders)):
            if edge_type in part:
                _check_length(part[edge_type], len(row), f"{name}{of_type(edge_type)}")
        if edge_type in self.times and not ascends_per_target(self.times[edge_type], colptr):
            self._sort_by_time(edge_type)
        if edge_type in self.weights:
            self._add_running_sums(edge_type)

    def _sort_by_time(self, edge_type: EdgeType) -> None:
        """Sorts each target's edges by time, which PyG does not do for `adj_t` or a store."""
        colptr, row = self.csc[edge_type]
        targets = np.repeat(np.arange(len(colptr) - 1), np.diff(np.from_dlpack(colptr)))
        order = torch.from_numpy(np.lexsort([self.times[edge_type].numpy(), targets]))
        self.csc[edge_type] = Csc(colptr, row[order])
        self.orders.setdefault(edge_type, torch.arange(len(row), device="cpu"))
        for part in (self.orders, self.times, self.weights):
            if edge_type in part:
                part[edge_type] = part[edge_type][order]

    def _add_running_sums(self, edge_type: EdgeType) -> None:
        """Adds to one type's weights the row of running sums by which edges are picked."""
        from ..._kernels.sort import running_sum_kernel

        colptr, row = self.csc[edge_type]
        table = torch.from_numpy(np.empty((2, len(row))))
        table[0] = self.weights[edge_type]
        running_sum_kernel()(np.require(np.from_dlpack(colptr), requirements="W"), table.numpy())
        if not table[1].isfinite().all():
            raise OverflowError(
                f"The weights{of_type(edge_type)} of one node's edges add up to infinity. "
                "Scale them down"
            )
        self.weights[edge_type] = table

    def relations(self) -> np.ndarray:
        """The table from which the kernels learn where each edge type's arrays are.

        It is made again if an array has moved, as it does when it is shared with a worker.
        """
        arrays = chain(*self.csc.values(), self.times.values(), self.weights.values())
        addresses = list(map(Tensor.data_ptr, arrays))
        known = self.__dict__.get("_relations")
        if known is None or known[0] != addresses:
            rows = [self._relation(edge_type) for edge_type in self.csc]
            known = addresses, np.array(rows, np.int64).reshape(-1, RELATION_COLUMNS)
            self._relations = known
        return known[1]

    def _relation(self, edge_type: EdgeType) -> list[int]:
        """One row of `relations`, in the order of the columns in `_kernels/columns.py`."""
        colptr, row = self.csc[edge_type]
        times = address_of(self.times[edge_type]) if edge_type in self.times else 0
        weights = address_of(self.weights[edge_type]) if edge_type in self.weights else 0
        ends = map(self.node_types.index, end_types(edge_type))
        return [address_of(colptr), address_of(row), row.itemsize, len(row), times, weights, *ends]

    def edge_permutation(self) -> Tensor | dict[EdgeType, Tensor | None] | None:
        """`orders` in the form of the `edge_permutation` of PyG's samplers."""
        if None in self.num_nodes:
            return self.orders.get(None)
        return {edge_type: self.orders.get(edge_type) for edge_type in self.edge_types}

    @property
    def edge_counts(self) -> dict[EdgeType, int]:
        return {edge_type: len(row) for edge_type, (_, row) in self.csc.items()}

    def has_edge_times(self, edge_type: EdgeType) -> bool:
        """Whether `times` says when these edges came to be, which their sources' times do not."""
        return edge_type in self.times and not self.node_times

    def tensors(self) -> list[Tensor]:
        """All the tensors that sampling reads."""
        found = list(chain.from_iterable(self.csc.values()))
        for part in (self.orders, self.node_times, self.times, self.weights):
            found += part.values()
        return found

    def in_own_dtype(self, sample: Sample, wide_types: Collection[EdgeType]) -> Sample:
        """`sample` with its ids in the dtype of the graph's `edge_index`, as pyg-lib gives them.

        The edge ids of `wide_types` were looked up in `orders`, and stay int64 as they do in PyG.
        """
        dtype = self.dtype
        if dtype == torch.int64:
            return sample
        if max(self.num_nodes.values()) - 1 > torch.iinfo(dtype).max:
            raise OverflowError(f"The node ids do not fit edge_index's {dtype}. Pass its long()")
        return sample._replace(
            node_ids={key: ids.to(dtype) for key, ids in sample.node_ids.items()},
            edge_index={key: index.to(dtype) for key, index in sample.edge_index.items()},
            edge_ids={
                key: ids if key in wide_types else ids.to(dtype)
                for key, ids in sample.edge_ids.items()
            },
            groups={key: groups.to(dtype) for key, groups in sample.groups.items()},
        )


def _own_copy(ids: Tensor, dtype: str) -> Tensor:
    """`ids` where the user's later edits cannot reach them, and on NumPy's huge pages."""
    if is_reusable(ids) and ids.dtype == getattr(torch, dtype):
        return ids
    return torch.from_numpy(np.empty(len(ids), dtype)).copy_(ids)


def row_dtype(num_sources: int) -> str:
    """The dtype in which a topology stores sources. The narrow one halves the cache misses."""
    return "int32" if num_sources <= NARROW_LIMIT else "int64"


def ascends_per_target(values: Tensor, colptr: Tensor) -> bool:
    """Whether `values`, one for each sorted edge, ascend among the edges of every target.

    Temporal sampling needs that of the times, as it finds a node's eligible edges by binary search.
    """
    falls = torch.zeros(len(values) + 1, dtype=torch.bool, device="cpu")
    falls[1:-1] = values[1:] < values[:-1]
    falls[colptr] = False
    return not falls.any()


def check_ids(ids: Tensor, count: int, subject: str) -> None:
    """Raises unless all `ids` are integers below `count`. The message starts with `subject`."""
    if 0 in ids.shape:  # `torch.tensor([])` has a floating dtype
        return
    if ids.dtype.is_floating_point or ids.dtype == torch.bool:
        raise TypeError(f"{subject} an id of dtype {ids.dtype}, but ids must be integers")
    # NumPy wakes no thread pool. DLPack, unlike `numpy()`, leaves the storage resizable.
    values = np.from_dlpack(ids) if type(ids) is Tensor and ids.is_cpu else ids
    for extreme in (int(values.min()), int(values.max())):
        if not 0 <= extreme < count:
            raise IndexError(f"{subject} node {extreme}, which is out of range for {count} nodes")


def count_of(counts: Mapping[NodeType, int], edge_type: EdgeType, node_type: NodeType) -> int:
    """The number of nodes at one end of `edge_type`, or an error that says how to state it."""
    if node_type not in counts:
        raise MissingCountError(
            f"The node type {node_type!r} of the edges {edge_type} has no features and no count. "
            f"Set data[{node_type!r}].num_nodes"
        )
    return counts[node_type]


def _check_length(values: Tensor, count: int, what: str) -> None:
    if values.numel() != count:
        raise ValueError(f"There are {values.numel()} {what}, where {count} are needed")
