"""ShaDow: a batch joins one small subgraph for each seed, induced by a few hops around it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric import loader as pyg
from torch_geometric.data import Batch, Data

from .._prefetch.memory import Allocate
from .graph.attribute import Values
from .graph.inputs import checked_node_ids
from .graph.sample import Sample
from .graph.topology import Topology, check_ids
from .graph.view import add_store
from .induced import edge_tensors
from .sampler import Stores, checked_count, checksum_of
from .subgraph import SubgraphLoader, SubgraphSampler, check_homogeneous


class Shadow(SubgraphSampler):
    seed_attributes = ("y",)

    def __init__(self, loader: Any, topology: Topology) -> None:
        from .._kernels.shadow import shadow_kernel

        super().__init__(loader, topology)
        self._kernel = shadow_kernel(f"int{8 * topology.csc[None].row.itemsize}")
        self._settings = {
            "depth": checked_count("depth", loader.depth, 0),
            "num_neighbors": checked_count("num_neighbors", loader.num_neighbors, 0),
            "replace": bool(loader.replace),
        }

    def sample(self, items: np.ndarray, rng_seed: int, allocate: Allocate) -> Sample:
        seeds = torch.from_numpy(items)
        check_ids(seeds, self.topology.num_nodes[None], "A seed is")
        seeds, (find_nodes, find_edges) = seeds.long(), self._kernel
        edges = [array.numpy() for array in self.topology.csc[None]]
        ptr = allocate("ptr", (len(seeds) + 1,), torch.int64)
        roots = allocate("root_n_id", (len(seeds),), torch.int64)
        settings = *self._settings.values(), np.uint64(rng_seed)
        nodes = find_nodes(*edges, seeds.numpy(), *settings, ptr.numpy(), roots.numpy())
        found: Any = find_edges(*edges, nodes, ptr.numpy())
        edge_index, edge_ids = edge_tensors(None, found, self.topology.orders, allocate)
        groups = allocate("batch", nodes.shape, torch.int64)
        groups.numpy()[:] = np.repeat(np.arange(len(seeds)), np.diff(ptr.numpy()))
        return Sample(
            node_ids={None: torch.from_numpy(nodes)},
            edge_index={None: edge_index},
            edge_ids={None: edge_ids},
            metadata=(ptr, roots),
            groups={None: groups},
            seed_ids={None: seeds},
        )

    def fields(self, sample: Sample, stores: Stores) -> Values:
        has_edge_index = stores[None]["edge_index"] is not None or not self.graph.adjacencies
        return {
            (None, "batch"): sample.groups[None],
            (None, "ptr"): sample.metadata[0],
            (None, "root_n_id"): sample.metadata[1],
            (None, "edge_index"): sample.edge_index[None] if has_edge_index else None,
        }

    def describe(self) -> dict[str, object]:
        seeds = torch.from_numpy(self.loader.dataset)
        return {"algorithm": "ShaDow", **self._settings, "seed checksum": checksum_of([seeds])}

    def blank(self) -> Batch:
        own = add_store(self.graph.blank_batch(), None)
        own.pop("num_nodes", None)
        first_names = ["batch", "ptr", "root_n_id", "edge_index"]
        first_names += ["adj_t"] if self.graph.adjacencies else []
        add_store(blank := Batch(), None).update(dict.fromkeys(first_names), **own)
        return blank


class ShaDowKHopSampler(SubgraphLoader, pyg.ShaDowKHopSampler):  # type: ignore[misc]
    """Gives batches with a small subgraph around each seed, as PyG's class does.

    It needs no torch-sparse. `root_n_id` says where each seed is, and `y` has a row for each seed.

    Args:
        data: The graph.
        depth: The number of hops.
        num_neighbors: How many in-neighbours each node takes in a hop.
        node_idx: The seeds, as ids or a mask. By default all nodes.
        replace: Whether a neighbour may be drawn twice.
        **kwargs: Those of `torch.utils.data.DataLoader`, such as `batch_size` and `shuffle`.

    Example:
        >>> loader = ShaDowKHopSampler(data, 2, 5, node_idx=data.train_mask, batch_size=256)
        >>> for batch in PrefetchLoader(loader):
        ...     out = model(batch.x, batch.edge_index)[batch.root_n_id]
    """

    sampler_class = Shadow
    batch_methods = ("collate_fn", "__collate__")

    def __init__(
        self,
        data: Data,
        depth: int,
        num_neighbors: int,
        node_idx: Tensor | None = None,
        replace: bool = False,
        **kwargs: Any,
    ) -> None:
        check_homogeneous(data, type(self).__name__)
        self.depth, self.num_neighbors, self.replace = depth, num_neighbors, replace
        self.node_idx = checked_node_ids("node_idx", node_idx, data.num_nodes or 0)
        super().__init__(data, self.node_idx, **kwargs)
        self.make_sampler().check()

    def __collate__(self, n_id: Sequence[int]) -> Any:
        """The batch of the seeds `n_id`. It has PyG's name, for subclasses that override it."""
        return super().collate_fn(n_id)

    def collate_fn(self, items: Sequence[int]) -> Any:
        return self.__collate__(items)
