"""Cluster-GCN's partition of a graph, with METIS from the package pymetis.

It has no `Sampler`: PyG's `ClusterLoader` joins the parts with plain torch, on the ordinary path.
"""

import numpy as np
import torch
from torch import Tensor
from torch_geometric.index import index2ptr
from torch_geometric.utils import remove_self_loops, to_undirected

from .._compat.internals import ClusterDataBase
from .._graph.topology import check_ids
from .subgraph import checked_count


class ClusterData(ClusterDataBase):
    """`torch_geometric.loader.ClusterData`, with its arguments, that needs only pymetis.

    The graph may be directed, and have loops and parallel edges. The parts keep them all.
    """

    def assign_parts(self, edge_index: Tensor, node_count: int) -> Tensor:
        """The number of each node's part."""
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
        return torch.from_numpy(np.array(partition.vertex_part, np.int64)).to(edge_index.device)
