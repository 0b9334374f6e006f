"""Between PyG's sampler output and a `Sample`."""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch_geometric.sampler import HeteroSamplerOutput, SamplerOutput

from .._graph.sample import Sample
from .._keys import StoreKey
from .._transfer.memory import Allocate

Output: TypeAlias = SamplerOutput | HeteroSamplerOutput
Hook = Callable[[Output], Output]  # a loader's `transform_sampler_output`


def by_type(part: Any) -> dict[StoreKey, Any]:
    found = part if isinstance(part, dict) else {None: part}
    return {key: value for key, value in found.items() if value is not None}


def to_output(sample: Sample) -> Output:
    is_hetero = None not in sample.node_ids
    parts: dict[str, dict[StoreKey, Any]] = {
        "node": sample.node_ids,
        "edge": {key: sample.edge_ids.get(key) for key in sample.edge_index},
        "batch": sample.groups,
        "num_sampled_nodes": sample.nodes_per_hop,
        "num_sampled_edges": sample.edges_per_hop,
    }
    for prefix, pairs in {"": sample.edge_index, "orig_": sample.directed}.items():
        parts[f"{prefix}row"] = {key: pair[0] for key, pair in pairs.items()}
        parts[f"{prefix}col"] = {key: pair[1] for key, pair in pairs.items()}
    if not is_hetero:
        return SamplerOutput(**{k: v.get(None) for k, v in parts.items()}, metadata=sample.metadata)
    found = {k: dict(v) if v or k in ("row", "col", "edge") else None for k, v in parts.items()}
    return HeteroSamplerOutput(**found, metadata=sample.metadata)


def from_output(types: Iterable[StoreKey], allocate: Allocate, out: Output) -> Sample:
    """As in PyG, those of the graph's `types` that a sampler leaves out get no ids."""
    if not isinstance(out, SamplerOutput | HeteroSamplerOutput):
        raise TypeError(f"Expected a sampler output, got {type(out).__name__}")
    nodes, rows, cols, edges = map(by_type, (out.node, out.row, out.col, out.edge))
    nothing = torch.empty(0, dtype=torch.long, device="cpu")
    for key in types if isinstance(out, HeteroSamplerOutput) else ():
        if isinstance(key, str):
            nodes.setdefault(key, nothing)
        elif key is not None and key not in rows:
            rows[key] = cols[key] = edges[key] = nothing

    def stacked(
        rows: dict[StoreKey, Tensor], cols: dict[StoreKey, Tensor]
    ) -> dict[StoreKey, Tensor]:
        pairs = {k: allocate((k, "pair"), (2, len(row)), row.dtype) for k, row in rows.items()}
        for key, pair in pairs.items():  # torch would wake its thread pool
            np.stack([rows[key].numpy(), cols[key].numpy()], out=pair.numpy())
        return pairs

    counts = by_type(out.num_sampled_nodes), by_type(out.num_sampled_edges)
    directed = stacked(by_type(out.orig_row), by_type(out.orig_col))
    groups = by_type(out.batch)
    return Sample(nodes, stacked(rows, cols), edges, *counts, out.metadata, groups, directed)


def fanouts_of(sampler: Any) -> list[int]:
    """Of all edge types and hops."""
    wanted = sampler.num_neighbors
    return [
        n for counts in (*by_type(wanted.values).values(), wanted.default or []) for n in counts
    ]
