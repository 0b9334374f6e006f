"""Makes a `Topology`: by sorting a graph's edges, or from those that a PyG sampler has sorted."""

from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Data

from ..._keys import EdgeType, NodeType, StoreKey, of_type
from .errors import check_edges, check_sorted_graph
from .topology import Csc, SortedGraph, TensorsByType, Topology
from .view import GraphView, view_of


def read_topology(
    graph: GraphView,
    time_attr: str | None = None,
    weight_attr: str | None = None,
    is_sorted: bool = False,
    share_memory: bool = False,
) -> Topology:
    """Checks and sorts a graph. The order is that of PyG's sampler, so both give one result."""
    check_edges(graph)
    node_times, edge_times = read_times(graph, time_attr)
    weights = _read_weights(graph, weight_attr)
    csc, orders = graph.sort_by_target(is_sorted, share_memory, node_times, edge_times)
    sorted_graph = SortedGraph(
        graph.node_counts,
        csc,
        orders,
        node_times,
        _in_sorted_order(edge_times, orders),
        _in_sorted_order(weights, orders),
        _id_dtype(graph),
    )
    check_sorted_graph(graph, sorted_graph)
    return Topology(sorted_graph)


def _id_dtype(graph: GraphView) -> torch.dtype | None:
    """The dtype of a batch's ids, if an `edge_index` decides it. As in PyG, the first type does."""
    first_types = graph.edge_types[:1]
    if not first_types or first_types[0] not in graph.sampled_by_edge_index:
        return None
    is_wide = graph.edge_indices[first_types[0]].dtype == torch.int64
    return torch.int64 if is_wide else torch.int32


def _in_sorted_order(per_edge: TensorsByType, orders: TensorsByType) -> TensorsByType:
    """Per-edge values on the CPU, in the order of the sorted edges."""
    found = {edge_type: values.cpu() for edge_type, values in per_edge.items()}
    for edge_type in found.keys() & orders.keys():
        found[edge_type] = found[edge_type][orders[edge_type]]
    return found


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
    edge_index = torch.stack([sources[order].long(), targets[order].long()])
    ordered = view_of(Data(edge_index=edge_index, num_nodes=graph.node_counts[None]))
    topology = read_topology(ordered, is_sorted=True)
    topology.orders, topology.is_reversed = {None: order}, is_reversed
    return topology


def read_times(graph: GraphView, name: str | None) -> tuple[TensorsByType, TensorsByType]:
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
