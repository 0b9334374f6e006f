"""Makes a `Topology`: by sorting a graph's edges, or from those that a PyG sampler has sorted."""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.data import Data
from torch_geometric.index import index2ptr
from torch_geometric.sampler.utils import sort_csc, to_csc
from torch_geometric.utils import index_sort

from ..._keys import EdgeType, NodeType, StoreKey, end_types, of_type
from .checks import check_edges, check_sorted_graph
from .reuse import made_once
from .times import ordinals
from .topology import Csc, SortedGraph, TensorsByType, Topology, count_of, row_dtype
from .view import GraphView, StoreView

# torch sorts fewer edges than this unstably, in an order that only its own code can give.
FEWEST_EDGES = 32_768


def read_topology(
    graph: GraphView,
    time_attr: str | None = None,
    weight_attr: str | None = None,
    is_sorted: bool = False,
    share_memory: bool = False,
) -> Topology:
    """Checks and sorts a graph. The order is that of PyG's sampler, so both give one result."""
    check_edges(graph)
    node_times, edge_times = _read_times(graph, time_attr)
    weights = _read_weights(graph, weight_attr)
    csc, orders = dict[EdgeType, Csc](), TensorsByType()
    if isinstance(graph, StoreView):
        csc, orders = graph.sorted_edges()
    else:
        for edge_type in graph.edge_types:
            times = node_times.get(end_types(edge_type)[0]), edge_times.get(edge_type)
            colptr, row, order = _sort_type(graph, edge_type, *times, is_sorted, share_memory)
            csc[edge_type] = Csc(colptr.cpu(), row.cpu())
            if order is not None:
                orders[edge_type] = order.cpu()
    for per_edge in (edge_times, weights):
        for edge_type in per_edge.keys() & orders.keys():
            per_edge[edge_type] = per_edge[edge_type].cpu()[orders[edge_type]]

    sorted_graph = SortedGraph(
        graph.node_counts, csc, orders, node_times, edge_times, weights, _id_dtype(graph)
    )
    check_sorted_graph(graph, sorted_graph, time_attr, weight_attr)
    topology = Topology(sorted_graph)
    if share_memory:
        topology.orders = {key: _in_shared_memory(order) for key, order in topology.orders.items()}
    return topology


def read_ordered_topology(graph: GraphView, is_reversed: bool = False) -> Topology:
    """Checks a homogeneous graph, and sorts its edges by target and each target's by source.

    ShaDow and GraphSAINT need that order. With `is_reversed`, every edge is first turned round, so
    that the topology leads along out-edges.
    """
    check_edges(graph)
    sources, targets = graph.edges(None)
    if is_reversed:
        sources, targets = targets, sources
    order = sources.argsort(stable=True)
    order = order[targets[order].argsort(stable=True)]
    csc = Csc(index2ptr(targets[order].long(), graph.node_counts[None]), sources[order])
    topology = Topology(SortedGraph(graph.node_counts, {None: csc}, {None: order}, {}, {}, {}))
    topology.is_reversed = is_reversed
    return topology


def _sort_type(
    graph: GraphView,
    edge_type: EdgeType,
    source_times: Tensor | None,
    edge_times: Tensor | None,
    is_sorted: bool,
    share_memory: bool,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """One type's `colptr` and `row`, and the id of the edge at each position if any has moved."""
    source_type, target_type = end_types(edge_type)
    num_targets = count_of(graph.node_counts, edge_type, target_type)
    store, edge_index = graph.stores[edge_type], graph.edge_indices.get(edge_type)
    is_unsorted_index = not is_sorted and edge_type in graph.sampled_by_edge_index
    if is_unsorted_index and _suits_kernel(graph.edge_indices[edge_type]):
        times = edge_times if source_times is None else source_times
        inputs = (
            *graph.edges(edge_type),
            None if times is None else ordinals(times, times.is_floating_point()),
            source_times is not None,
            num_targets,
            row_dtype(count_of(graph.node_counts, edge_type, source_type)),
        )
        colptr, row, order = made_once(lambda: _counting_sort(*inputs, share_memory), *inputs)
        return colptr, row, order
    if isinstance(store.get("adj_t"), Tensor):  # PyG's `to_csc` takes only torch-sparse's class
        row, col, order = sort_csc(*graph.adjacencies[edge_type].edges())
        return index2ptr(col, num_targets), row, order

    edges = Data(adj=store.get("adj"), adj_t=store.get("adj_t"), num_nodes=num_targets)
    if edge_index is not None:
        # An `EdgeIndex` knows whether it is sorted. PyG's sorting refuses rows that have gaps.
        is_usable = isinstance(store["edge_index"], EdgeIndex) and edge_index.stride(1) == 1
        edges.edge_index = store["edge_index"] if is_usable else edge_index.contiguous()
    if "adj" in store:  # PyG cannot sort those by time, so `Topology` does
        source_times = edge_times = None
    colptr, row, order = to_csc(edges, "cpu", False, is_sorted, source_times, edge_times)
    return colptr, row, order


def _suits_kernel(edge_index: Tensor) -> bool:
    """Whether the counting sort gives PyG's order for these edges. If not, PyG has to sort them."""
    is_plain = type(edge_index) is Tensor and edge_index.dtype in (torch.int32, torch.int64)
    is_large = edge_index.shape[1] >= FEWEST_EDGES
    return is_plain and edge_index.is_cpu and is_large and _pyg_sorts_stably()


@cache
def _pyg_sorts_stably() -> bool:
    """Whether PyG keeps the order of ties in a large array. That depends on how torch was built."""
    targets = torch.arange(FEWEST_EDGES, device="cpu") % 101
    _, order = index_sort(targets)
    return torch.equal(order, targets.argsort(stable=True))


def _counting_sort(
    sources: Tensor,
    targets: Tensor,
    times: Tensor | None,
    are_source_times: bool,
    num_targets: int,
    dtype: str,
    share_memory: bool,
) -> list[Tensor]:
    """The `colptr`, `row` and order of the edges, sorted by target, then time, then id."""
    from ..._kernels.sort import target_sorting_kernel, time_sorting_kernel

    # NumPy's arrays get huge pages. A forked worker reads them in place.
    colptr, row = np.empty(num_targets + 1, np.int64), np.empty(len(sources), dtype)
    order = torch.from_numpy(np.empty(len(sources), np.int64))
    if share_memory:
        order.share_memory_()
    ends = np.from_dlpack(sources), np.from_dlpack(targets)
    target_sorting_kernel(ends[0].dtype.name, dtype)(*ends, colptr, row, order.numpy())
    if times is not None:
        time_sorting_kernel(dtype)(times.numpy(), are_source_times, colptr, row, order.numpy())
    return [torch.from_numpy(colptr), torch.from_numpy(row), order]


def _in_shared_memory(array: Tensor) -> Tensor:
    """`array`, or a copy in shared memory. It is not moved, as another loader may be reading it."""
    if array.is_shared():
        return array
    return made_once(lambda: [array.clone().share_memory_()], array, "in shared memory")[0]


def _id_dtype(graph: GraphView) -> torch.dtype | None:
    """The dtype of a batch's ids, if an `edge_index` decides it. As in PyG, the first type does."""
    first_types = graph.edge_types[:1]
    if not first_types or first_types[0] not in graph.sampled_by_edge_index:
        return None
    is_wide = graph.edge_indices[first_types[0]].dtype == torch.int64
    return torch.int64 if is_wide else torch.int32


def _read_times(graph: GraphView, name: str | None) -> tuple[TensorsByType, TensorsByType]:
    """The times in the attribute `name`: those of node types, and those of edge types."""
    if name is None:
        return {}, {}
    of_nodes, of_edges = graph.find(name)
    subject = f"time_attr={name!r}"
    if of_nodes and of_edges:
        raise ValueError(f"{subject} is an attribute of both nodes and edges. Rename one of them")
    if of_nodes:
        return _one_number_each(subject, of_nodes, graph.node_counts, "nodes"), {}
    if of_edges:
        return {}, _one_number_each(subject, of_edges, graph.edge_counts, "edges")
    raise ValueError(f"{subject} is an attribute of no edges or nodes")


def _read_weights(graph: GraphView, name: str | None) -> TensorsByType:
    """The sampling weights in the edge attribute `name`, for each type that has it."""
    if name is None:
        return {}
    of_nodes, of_edges = graph.find(name)
    if not graph.is_hetero:  # with as many edges as nodes, PyG may take them for the nodes'
        of_edges = of_edges or of_nodes
    subject = f"weight_attr={name!r}"
    if not of_edges:
        raise ValueError(f"{subject} is an attribute of no edges")
    return _one_number_each(subject, of_edges, graph.edge_counts, "edges")


def _one_number_each(
    subject: str, found: dict[StoreKey, object], counts: dict[StoreKey, int], unit: str
) -> TensorsByType:
    """The values in `found` as flat tensors, which must have the lengths in `counts`."""
    flat = {}
    for key, given in found.items():
        values = torch.as_tensor(given).detach()
        count = counts.get(key, values.numel())
        if values.numel() != count or values.is_complex():
            raise ValueError(
                f"{subject}{of_type(key)} needs one real number for each of {count} {unit}, "
                f"but is {values.dtype} of shape {list(values.shape)}"
            )
        flat[key] = values.flatten()
    return flat


def sorted_graph_in(sampler: Any, graph: GraphView) -> SortedGraph:
    """The arrays that PyG's `NeighborSampler` or `HGTSampler` has made of `graph`.

    With them we can check the sampler, or stand in for it, without sorting the edges again.
    """
    counts = graph.node_counts
    if hasattr(sampler, "num_nodes") and not graph.is_behind_user_code:  # as when it was built
        built = sampler.num_nodes if graph.is_hetero else {None: sampler.num_nodes}
        counts = {node_type: count or 0 for node_type, count in built.items()}
    edge_types = graph.edge_types
    # PyG has a store's types in a set, whose order varies, so those are taken from the graph.
    if hasattr(sampler, "colptr_dict") and not graph.is_behind_user_code:
        edge_types = sampler.edge_types
    return sorted_arrays_in(sampler, counts, edge_types)


def sorted_arrays_in(
    sampler: Any, counts: dict[NodeType, int], edge_types: list[Any]
) -> SortedGraph:
    """The arrays of one of PyG's samplers, for a graph with these node counts and edge types."""
    if hasattr(sampler, "colptr_dict"):
        by_name: dict[Any, EdgeType] = {"__".join(key): key for key in edge_types}
        csc = {
            edge_type: Csc(sampler.colptr_dict[name], sampler.row_dict[name])
            for name, edge_type in by_name.items()
        }
    else:
        by_name, csc = {}, {None: Csc(sampler.colptr, sampler.row)}

    def tensors_in(name: str) -> TensorsByType:
        part = getattr(sampler, name, None)
        values = part if isinstance(part, dict) else {None: part}
        return {
            by_name.get(key, key): value if isinstance(value, Tensor) else torch.as_tensor(value)
            for key, value in values.items()
            if value is not None
        }

    return SortedGraph(
        counts,
        csc,
        orders=tensors_in("perm"),
        node_times=tensors_in("node_time"),
        edge_times=tensors_in("edge_time"),
        weights=tensors_in("edge_weight"),
    )
