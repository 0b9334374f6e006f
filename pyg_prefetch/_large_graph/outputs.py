"""The engine for code that speaks PyG's `SamplerOutput`: its own samplers, and the user's hooks."""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch_geometric.sampler import HeteroSamplerOutput, SamplerOutput

from .._keys import EdgeType, StoreKey
from .._prefetch.memory import Allocate
from .engine import Engine
from .features.feature import HostFeature
from .graph.sample import Sample, Task
from .graph.view import GraphView

Output: TypeAlias = SamplerOutput | HeteroSamplerOutput
Hook = Callable[[Output], Output]  # such as a loader's `transform_sampler_output`


class PygEngine:
    """Has `sample_output` sample as a PyG sampler does, and turns the result into a `Sample`.

    Args:
        sample_output: Gives a task's output, whose edges are positions in the sorted graph.
        orders: The sampler's `edge_permutation`, which has the edge id at each such position.
        graph: The graph that is sampled.
        allocate: Where the sample's ids go.
        hook: Applied to the output in `finish`.
        use_kernel: Whether the edge ids are looked up with our numba kernel for gathering rows.
    """

    def __init__(
        self,
        sample_output: Callable[[Task], Output],
        orders: object,
        graph: GraphView,
        allocate: Allocate,
        hook: Hook | None = None,
        use_kernel: bool = True,
    ) -> None:
        self._sample_output, self._allocate = sample_output, allocate
        self._store_keys = [*graph.node_counts, *graph.edge_types]
        self._hook = hook
        self._orders = {
            edge_type: HostFeature((edge_type, "e_id"), order, use_kernel=use_kernel)
            for edge_type, order in by_type(orders).items()
        }

    def start(self, task: Task) -> Output:
        """Samples a task, and gives PyG's output, whose edges are still positions."""
        return self._sample_output(task)

    def finish(self, output: Output) -> Sample:
        """Turns PyG's output into a sample, with the graph's own edge ids."""
        if self._hook is not None:
            output = self._hook(output)
        sample = from_output(output, self._store_keys, self._allocate)
        for edge_type in self._orders.keys() & sample.edge_ids:
            positions = sample.edge_ids[edge_type]
            sample.edge_ids[edge_type] = self._orders[edge_type].gather(positions, self._allocate)
        return sample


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


def sample_as_output(engine: Engine[Sample], task: Task) -> Output:
    """Has one of our host engines sample a task, and gives the result as PyG's samplers would."""
    return to_output(engine.start(task))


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
