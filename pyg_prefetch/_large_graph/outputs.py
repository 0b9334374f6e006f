"""Turns a sample into PyG's `SamplerOutput` and back, for PyG's own code and the user's hooks."""

from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch_geometric.sampler import HeteroSamplerOutput, SamplerOutput

from .._keys import EdgeType, StoreKey
from .._prefetch.memory import Allocate
from .graph.sample import Sample

Output: TypeAlias = SamplerOutput | HeteroSamplerOutput


def by_type(part: object) -> dict[StoreKey, Any]:
    """One of PyG's values as a dict by type, so that one code serves both kinds of graph.

    A homogeneous graph's value gets the key None. Values that are None are left out.
    """
    found = part if isinstance(part, dict) else {None: part}
    return {key: value for key, value in found.items() if value is not None}


def to_output(sample: Sample) -> Output:
    """A sample as PyG's samplers give it, for PyG's own code or the user's hook."""
    parts: dict[str, dict[StoreKey, Any]] = {
        "node": sample.node_ids,
        "edge": {edge_type: sample.edge_ids.get(edge_type) for edge_type in sample.edge_index},
        "batch": sample.groups,
        "num_sampled_nodes": sample.nodes_per_hop,
        "num_sampled_edges": sample.edges_per_hop,
    }
    for prefix, edge_indices in (("", sample.edge_index), ("orig_", sample.directed)):
        parts[f"{prefix}row"] = {key: index[0] for key, index in edge_indices.items()}
        parts[f"{prefix}col"] = {key: index[1] for key, index in edge_indices.items()}
    if None in sample.node_ids:
        untyped = {name: part.get(None) for name, part in parts.items()}
        return SamplerOutput(**untyped, metadata=sample.metadata)
    required = ("row", "col", "edge")
    typed = {name: dict(part) for name, part in parts.items() if part or name in required}
    return HeteroSamplerOutput(**typed, metadata=sample.metadata)


def from_output(output: Output, store_keys: Iterable[StoreKey], allocate: Allocate) -> Sample:
    """PyG's output as a sample. As in PyG, the types in `store_keys` that it lacks are empty."""
    if not isinstance(output, SamplerOutput | HeteroSamplerOutput):
        raise TypeError(
            f"A sampler or transform_sampler_output gave a {type(output).__name__}, "
            "not a sampler output"
        )
    nodes, rows, cols, edges = map(by_type, (output.node, output.row, output.col, output.edge))
    if isinstance(output, HeteroSamplerOutput):
        nothing = torch.empty(0, dtype=torch.long, device="cpu")
        for key in store_keys:
            if isinstance(key, str):
                nodes.setdefault(key, nothing)
            elif key is not None and key not in rows:
                rows[key] = cols[key] = edges[key] = nothing
    return Sample(
        node_ids=nodes,
        edge_index=_stacked(rows, cols, allocate),
        edge_ids=edges,
        nodes_per_hop=by_type(output.num_sampled_nodes),
        edges_per_hop=by_type(output.num_sampled_edges),
        metadata=output.metadata,
        groups=by_type(output.batch),
        directed=_stacked(by_type(output.orig_row), by_type(output.orig_col), allocate),
    )


def _stacked(
    rows: dict[EdgeType, Tensor], cols: dict[EdgeType, Tensor], allocate: Allocate
) -> dict[EdgeType, Tensor]:
    """Each type's `edge_index`, made of the sources and targets that PyG gives apart."""
    edge_indices = {}
    for edge_type, row in rows.items():
        edge_index = allocate((edge_type, "edge_index"), (2, len(row)), row.dtype)
        # With NumPy, since torch would wake its thread pool.
        np.stack([row.numpy(), cols[edge_type].numpy()], out=edge_index.numpy())
        edge_indices[edge_type] = edge_index
    return edge_indices
