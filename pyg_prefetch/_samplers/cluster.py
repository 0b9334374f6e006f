"""Cluster-GCN's partition of a graph, with METIS from the package pymetis.

It has no `Sampler`: PyG's `ClusterLoader` joins the parts with plain torch, on the ordinary path.
"""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.index import index2ptr
from torch_geometric.utils import remove_self_loops, to_undirected

from .._compat.internals import ClusterDataBase
from .._graph.topology import check_ids
from .._graph.view import view_of
from .subgraph import check_homogeneous, checked_count


class ClusterData(ClusterDataBase):
    """`torch_geometric.loader.ClusterData`, with its arguments, that needs only pymetis.

    The graph may be directed, and have loops and parallel edges. The parts keep them all.
    """

    # This gives the class PyG's signature.
    @functools.wraps(ClusterDataBase.__init__, assigned=())  # type: ignore[misc]
    def __init__(self, data: Data, *args: Any, **kwargs: Any) -> None:
        check_homogeneous(data, "ClusterData")
        if not view_of(data).edge_indices:
            raise ValueError("ClusterData needs a graph that has an edge_index")
        super().__init__(data, *args, **kwargs)

    def assign_parts(self, edge_index: Tensor, node_count: int) -> Tensor:
        """The number of each node's part. The base class calls it in place of PyG's METIS."""
        try:
            import pymetis
        except ImportError as error:
            raise ImportError(
                "ClusterData needs the package pymetis. Run: pip install pymetis"
            ) from error
        parts = checked_count("num_parts", self.num_parts, 1)
        if parts > node_count:
            raise ValueError(f"num_parts is {parts}, but the graph has only {node_count} nodes")
        check_ids(edge_index, node_count, "edge_index has")

        # METIS crashes unless the graph is undirected, with no loops and no parallel edges.
        without_loops, _ = remove_self_loops(edge_index.cpu().long())
        sources, targets = to_undirected(without_loops, num_nodes=node_count)
        dtype = pymetis.zero_copy_dtype()
        adjacency = pymetis.CSRAdjacency(
            np.ascontiguousarray(index2ptr(sources, node_count).numpy(), dtype),
            np.ascontiguousarray(targets.numpy(), dtype),
        )
        partition = pymetis.part_graph(parts, adjacency, recursive=bool(self.recursive))
        part_of_node = np.array(partition.vertex_part, np.int64)
        _fill_empty_parts(part_of_node, parts)
        return torch.from_numpy(part_of_node).to(edge_index.device)


def _fill_empty_parts(part_of_node: np.ndarray, parts: int) -> None:
    """Moves a node from one of the largest parts into each empty part.

    METIS leaves some parts empty if they are small, and PyG's `ClusterLoader` fails on them.
    """
    sizes = np.bincount(part_of_node, minlength=parts)
    empty_parts = np.flatnonzero(sizes == 0)
    if len(empty_parts) == 0:
        return
    nodes_by_part = part_of_node.argsort(kind="stable")
    place_in_part = np.arange(len(part_of_node)) - np.repeat(sizes.cumsum() - sizes, sizes)
    # Only the largest parts have the highest places, and each part keeps its node at place 0.
    highest = place_in_part.argsort(kind="stable")[-len(empty_parts) :]
    part_of_node[nodes_by_part[highest]] = empty_parts
