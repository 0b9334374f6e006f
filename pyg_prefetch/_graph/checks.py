"""Errors in a graph that would crash a kernel or, worse, train on false edges."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric import EdgeIndex

from .._assembly.adjacency import entries
from .._keys import StoreKey, end_types, of_type
from .stores import edge_stores, node_stores
from .topology import SortedGraph, ascends_in_columns, check_ids, count_of


def edge_indices(data: Any) -> dict[StoreKey, Tensor]:
    stores = edge_stores(data).items()
    return {kind: store["edge_index"] for kind, store in stores if "edge_index" in store}


def check_edges(data: Any) -> None:
    """PyG's conversion to CSC hides a target that is out of range, or writes past its array."""
    stores = node_stores(data)
    for kind, index in edge_indices(data).items():
        counts = {end: stores[end].num_nodes for end in end_types(kind) if end in stores}
        known = {end: n or 0 for end, n in counts.items() if n is not None or not index.numel()}
        for ids, end, verb in zip(index, end_types(kind), ("starts", "ends"), strict=True):
            check_ids(ids, count_of(known, kind, end), f"An edge{of_type(kind)} {verb} at")


def clashes(data: Any) -> dict[StoreKey, str]:
    """Edges are numbered as in `adj_t`, but their attributes would follow an `edge_index`."""
    found = {}
    for kind, index in edge_indices(data).items():
        if (adj_t := edge_stores(data)[kind].get("adj_t")) is not None:
            pairs = entries(adj_t)[:2] if isinstance(adj_t, Tensor) else adj_t.coo()[1::-1]
            if not torch.equal(torch.stack(pairs).cpu().long(), _plain(index).long()):
                found[kind] = (
                    f"adj_t and edge_index{of_type(kind)} do not list the same edges in the same order, "
                    "so it is unclear which the edges' attributes follow. Delete the other"
                )
    return found


def _plain(index: Tensor) -> Tensor:
    """An `EdgeIndex` wraps its tensor, and has no memory of its own."""
    return (index.as_tensor() if isinstance(index, EdgeIndex) else index).cpu()


def check_sorted_graph(graph: SortedGraph, data: Any) -> None:
    for kind, clash in clashes(data).items():
        if kind in graph.edge_times or kind in graph.weights:
            raise ValueError(clash)
    for kind, times in (graph.node_times | graph.edge_times).items():
        _check_values(data, kind, times, Tensor.isnan, "time_attr", "NaN")
    for kind, weights in graph.weights.items():
        what = "negative, infinite or NaN"
        _check_values(data, kind, weights, lambda w: ~w.isfinite() | (w < 0), "weight_attr", what)
    for kind, index in edge_indices(data).items():
        store = edge_stores(data)[kind]
        if kind in graph.orders or kind not in graph.csc or "adj_t" in store or "adj" in store:
            continue
        (colptr, row), index = graph.csc[kind], _plain(index)
        targets = np.from_dlpack(index[1])
        if (targets[1:] < targets[:-1]).any() and torch.equal(row, index[0]):
            raise ValueError(
                f"is_sorted=True, but the edges{of_type(kind)} are not sorted by target"
            )
        own, of_sources = graph.edge_times.get(kind), graph.node_times.get(end_types(kind)[0])
        by_edge = own if of_sources is None else of_sources.cpu()[row]
        if by_edge is not None and not ascends_in_columns(by_edge.flatten().cpu(), colptr):
            raise ValueError(
                f"is_sorted=True, but the edges{of_type(kind)} of each target are not sorted by time, "
                "so the future would leak"
            )


def _check_values(
    data: Any,
    kind: StoreKey,
    values: Tensor,
    is_bad: Callable[[Tensor], Tensor],
    option: str,
    what: str,
) -> None:
    if not is_bad(values).any():
        return
    # PyG's sampler does not keep the attribute's name, so look for one that fits.
    store = (node_stores(data) | edge_stores(data)).get(kind, {})
    alike = {n: v for n, v in store.items() if type(v) is Tensor and v.numel() == values.numel()}
    names = [repr(n) for n, v in alike.items() if v.dtype == values.dtype and is_bad(v).any()]
    raise ValueError(f"The {option} {' or '.join(names)}{of_type(kind)} has a value that is {what}")
