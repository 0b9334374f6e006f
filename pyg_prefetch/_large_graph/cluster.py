"""Cluster-GCN's partition of a graph, with METIS from the package pymetis.

It has no `Sampler`: PyG's `ClusterLoader` joins the parts with plain torch, on the ordinary path.
"""

from numbers import Number
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.index import index2ptr, ptr2index
from torch_geometric.loader.cluster import Partition
from torch_geometric.utils import remove_self_loops, to_undirected

from .._callers import warn
from .._files import replacing
from .._internals import ClusterDataBase
from .._memo import content_hash
from .._public import PublicClass
from .features.feature import is_dense_array
from .graph.checks import check_attributes
from .graph.topology import check_ids
from .graph.view import GraphView, view_of
from .sampler import checked_count
from .subgraph import check_homogeneous


class ClusterData(ClusterDataBase, metaclass=PublicClass):
    """Cuts a graph into parts for PyG's `ClusterLoader`, as PyG's class does, with only pymetis.

    The graph may be directed, and have loops and parallel edges. The parts keep them all.

    Args:
        data: The graph.
        num_parts: The number of parts.
        recursive: Whether METIS bisects recursively.
        save_dir: A folder in which the partition is kept for later runs.
        filename: The file's name there. If another graph has taken it, a hash is added.
        log: Whether to print a line while METIS runs.
        keep_inter_cluster_edges: Whether a part keeps its edges to other parts.
        sparse_format: How the sorted edges are stored.

    Example:
        >>> parts = ClusterData(data, num_parts=1500)
        >>> loader = PrefetchLoader(torch_geometric.loader.ClusterLoader(parts, batch_size=20))
    """

    def __init__(  # type: ignore[no-untyped-def]
        self,
        data,
        num_parts: int,
        recursive: bool = False,
        save_dir: str | None = None,
        filename: str | None = None,
        log: bool = True,
        keep_inter_cluster_edges: bool = False,
        sparse_format: Literal["csr", "csc"] = "csr",
    ):
        check_homogeneous(data, "ClusterData")
        graph = view_of(data)
        if not graph.edge_indices:
            raise ValueError("ClusterData needs a graph that has an edge_index")
        check_ids(graph.edge_indices[None], graph.node_counts[None], "edge_index has")
        check_attributes(graph)
        data = _with_tensors_only(graph)

        self._saved_parts, path = None, None
        if save_dir is not None:
            folder = Path(save_dir, f"part_{num_parts}{'_recursive' * bool(recursive)}")
            path, self._saved_parts = _find_saved(
                folder / (filename or "metis.pt"), data, num_parts
            )
        is_new = self._saved_parts is None
        options = keep_inter_cluster_edges, sparse_format
        super().__init__(data, num_parts, recursive, None, None, log and is_new, *options)
        del self._saved_parts
        if path is not None and is_new:
            with replacing(path) as unfinished:
                torch.save(self.partition, unfinished)

        # PyG remembers these answers, and without the edges it could not tell what is per edge.
        self.data.edge_index = data.edge_index
        for attribute in graph.contents.attributes:
            self.data.is_edge_attr(attribute.slot[1])
        del self.data.edge_index

    def assign_parts(self, edge_index: Tensor, node_count: int) -> Tensor:
        """The number of each node's part. The base class calls it in place of PyG's METIS."""
        if self._saved_parts is not None:
            return self._saved_parts.to(edge_index.device)
        try:
            import pymetis
        except ImportError as error:
            raise ImportError(
                "ClusterData needs the package pymetis. Run: pip install pymetis"
            ) from error
        parts = checked_count("num_parts", self.num_parts, 1)
        if parts > node_count:
            raise ValueError(f"num_parts is {parts}, but the graph has only {node_count} nodes")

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


def _with_tensors_only(graph: GraphView) -> Data:
    """A shallow copy of the graph for PyG's `ClusterLoader`, which joins only tensors."""
    data = graph.blank_batch()
    data.edge_index = graph.edge_indices[None].long()
    if graph.adjacencies:
        raise ValueError("ClusterData would leave adj_t whole in every batch. Delete it")
    for (_, name), level, value, dim, _ in graph.contents.attributes:
        if level == "graph":
            continue
        if isinstance(value, list | tuple) and all(isinstance(each, Number) for each in value):
            value = np.array(value)
        is_readable = name in data and is_dense_array(value)
        if not is_readable or (dim - data.__cat_dim__(name, value)) % np.ndim(value):  # type: ignore[arg-type]
            raise ValueError(
                f"PyG's ClusterLoader cannot cut {name!r} into parts. Keep it outside the graph, "
                f"and index it by an attribute such as torch.arange(data.num_{level}s)"
            )
        if isinstance(value, np.ndarray):
            data[name] = torch.from_numpy(np.require(value, requirements=["C", "W"]))
    return data


def _find_saved(usual: Path, data: Data, parts: int) -> tuple[Path, Tensor | None]:
    """The file for this graph's partition, and each node's part if the file has them already.

    PyG's name for it says nothing of the graph. If that file is another's, it is left alone.
    """
    digest = content_hash(str(data.num_nodes), data.edge_index)
    own = usual.with_name(f"{usual.stem}_{digest}{usual.suffix}")
    for path in (usual, own):
        if path.exists() and (part_of_node := _parts_in(path, data, parts)) is not None:
            return path, part_of_node
    return own if usual.exists() else usual, None


def _parts_in(path: Path, data: Data, parts: int) -> Tensor | None:
    """Each node's part, if the file has a partition of the very nodes and edges of `data`."""
    try:
        with torch.serialization.safe_globals([Partition]):
            saved = torch.load(path, map_location="cpu", weights_only=True)
        ends = [saved.node_perm[ptr2index(saved.indptr)], saved.node_perm[saved.index]]
        edges = torch.stack(ends if saved.sparse_format == "csr" else ends[::-1])
        sizes = len(saved.node_perm), len(saved.edge_perm), len(saved.partptr) - 1
        if sizes != (data.num_nodes, data.edge_index.shape[1], parts):
            return None
        if not torch.equal(edges, data.edge_index.cpu()[:, saved.edge_perm]):
            return None
        return ptr2index(saved.partptr)[saved.node_perm.argsort()]  # type: ignore[no-any-return]
    except Exception as error:
        warn(f"{path} in save_dir cannot be read, so the graph is partitioned afresh: {error!r}")
        return None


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
