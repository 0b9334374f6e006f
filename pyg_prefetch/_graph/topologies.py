"""Reads a `Topology` from a graph in any of PyG's forms, or from one of PyG's samplers."""

import weakref
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import HeteroData
from torch_geometric.index import index2ptr
from torch_geometric.sampler.utils import sort_csc, to_csc

from .._assembly.adjacency import entries
from .._engines.pyg import by_type, fanouts_of
from .._keys import StoreKey, end_types, of_type
from .checks import check_edges, check_sorted_graph
from .stores import edge_counts, edge_stores, is_remote, node_counts, node_stores, stored
from .topology import Parts, SortedGraph, Topology, count_of

# By sampler, so that loaders that share one share the work. Each is kept with its arrays.
_checked: weakref.WeakKeyDictionary[Any, SortedGraph] = weakref.WeakKeyDictionary()
_converted: weakref.WeakKeyDictionary[Any, Topology] = weakref.WeakKeyDictionary()


def read_graph(
    data: Any, time_attr: str | None, weight_attr: str | None, is_sorted: bool, share_memory: bool
) -> Topology:
    """Sorts as PyG's sampler does, so that the two give the same batches."""
    check_edges(data)
    counts, (node_times, edge_times) = node_counts(data), _attribute(data, "time_attr", time_attr)
    weights = _attribute(data, "weight_attr", weight_attr)[1]
    csc, orders = {}, {}
    if is_remote(data):
        rows, colptrs, orders = map(by_type, data[1].csc())
        csc = {kind: (colptrs[kind], rows[kind]) for kind in rows}
    for kind, store in edge_stores(data).items():
        if isinstance(store.get("adj_t"), Tensor):
            row, col, order = sort_csc(*entries(store["adj_t"])[:2])
            colptr = index2ptr(col, count_of(counts, kind, end_types(kind)[1]))
        else:
            times = (
                () if "adj" in store else (node_times.get(end_types(kind)[0]), edge_times.get(kind))
            )
            owner = data if kind is None else store  # a `Data` may have no edges at all
            colptr, row, order = to_csc(owner, "cpu", share_memory, is_sorted, *times)
        csc[kind] = colptr.cpu(), row.cpu()
        orders |= {} if order is None else {kind: order.cpu()}
    edge_times, weights = (
        {kind: v.cpu()[orders[kind]] if kind in orders else v.cpu() for kind, v in part.items()}
        for part in (edge_times, weights)
    )
    graph = SortedGraph(counts, csc, orders, node_times, edge_times, weights)
    check_sorted_graph(graph, data)
    return Topology(graph)


def _attribute(data: Any, option: str, name: str | None) -> tuple[Parts, Parts]:
    """The attribute `name` by node type, or by edge type."""
    if name is None:
        return {}, {}
    if is_remote(data):
        nodes, edges = stored(data, name)
    else:
        nodes, edges = (
            {kind: store[name] for kind, store in stores.items() if name in store}
            for stores in (node_stores(data), edge_stores(data))
        )
    if None in nodes and not isinstance(data, HeteroData | tuple | list):  # the one store has both
        is_node = option == "time_attr" and data.is_node_attr(name)
        nodes, edges = (nodes, {}) if is_node else ({}, edges)
    nodes = {} if option == "weight_attr" else nodes
    if bool(nodes) == bool(edges):
        found = (
            "both nodes and edges" if nodes else "no edges" + " or nodes" * (option == "time_attr")
        )
        raise ValueError(f"{option}={name!r} is an attribute of {found}")
    counts, part = (node_counts(data), nodes) if nodes else (edge_counts(data), edges)
    for kind in part:
        values = torch.as_tensor(part[kind]).detach()
        if values.numel() != (count := counts.get(kind, len(values))) or values.is_complex():
            raise ValueError(
                f"{option}={name!r}{of_type(kind)} needs one real number for each of {count} "
                f"{'nodes' if nodes else 'edges'}, but is {values.dtype} of shape "
                f"{list(values.shape)}"
            )
        part[kind] = values.flatten()
    return nodes, edges


def sorted_graph(sampler: Any, data: Any) -> SortedGraph:
    """What one of PyG's samplers holds."""
    if hasattr(sampler, "colptr_dict"):
        types = {"__".join(kind): kind for kind in sampler.edge_types}
        csc = {kind: (sampler.colptr_dict[k], sampler.row_dict[k]) for k, kind in types.items()}
    else:
        types, csc = {}, {None: (sampler.colptr, sampler.row)}
    counts = node_counts(data)
    if is_remote(data):  # PyG has the types in a set, whose order changes from run to run
        csc = {
            kind: csc[kind] for kind in (attr.edge_type for attr in data[1].get_all_edge_attrs())
        }
    elif hasattr(sampler, "num_nodes"):  # as they were when it was built
        built = (
            sampler.num_nodes if isinstance(sampler.num_nodes, dict) else {None: sampler.num_nodes}
        )
        counts = {kind: count or 0 for kind, count in built.items()}
    parts = (by_type(getattr(sampler, n, None)) for n in ("node_time", "edge_time", "edge_weight"))
    named = ({types.get(k, k): torch.as_tensor(v) for k, v in part.items()} for part in parts)  # type: ignore[arg-type]
    return SortedGraph(counts, csc, by_type(sampler.perm), *named)


def checked_graph(sampler: Any, data: Any) -> SortedGraph:
    graph = sorted_graph(sampler, data)
    if sampler not in _checked or _identity(_checked[sampler]) != _identity(graph):
        check_edges(data)
        is_drawn = not graph.weights or any(n >= 0 for n in fanouts_of(sampler))
        check_sorted_graph(graph if is_drawn else graph._replace(weights={}), data)
        _checked[sampler] = graph
        _converted.pop(sampler, None)
    return graph


def topology_of(sampler: Any, data: Any) -> Topology:
    graph = checked_graph(sampler, data)
    if sampler not in _converted:
        _converted[sampler] = Topology(graph)
    return _converted[sampler]


def _identity(graph: SortedGraph) -> list[tuple[StoreKey, int]]:
    parts = [(kind, tensor) for kind, pair in graph.csc.items() for tensor in pair]
    return [(kind, id(tensor)) for kind, tensor in (*parts, *graph.weights.items())]
