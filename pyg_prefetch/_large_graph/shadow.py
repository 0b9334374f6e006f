"""ShaDow: a batch joins one small subgraph for each seed, induced by a few hops around it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch_geometric import loader as pyg
from torch_geometric.data import Batch, Data

from .._internals import allocate_for_process
from .._memo import Memos
from .._order.rng import draw_rng_seeds
from .._prefetch.memory import Allocate
from .graph.attribute import Values
from .graph.inputs import seed_nodes
from .graph.sample import Sample, Task
from .graph.topology import Topology, check_ids
from .graph.view import GraphView, add_store
from .induced import edge_tensors
from .layout import ChooseFeature, Layout
from .sampler import checksum_of
from .subgraph import SubgraphLoader, SubgraphSampler, checked_count, topology_of
from .trials import epoch_size


class ShadowSpec(NamedTuple):
    """The settings of ShaDow, under the names of the loader's arguments."""

    depth: int
    num_neighbors: int
    replace: bool


class ShadowEngine:
    """Samples the subgraphs with the kernel in `_kernels/shadow.py`. Any thread may call it.

    Args:
        topology: The graph, with each target's edges sorted by source.
        spec: How to sample.
        seeds: The nodes among which a task's indices choose.
        allocate: Where the sample's ids go.
    """

    def __init__(
        self, topology: Topology, spec: ShadowSpec, seeds: np.ndarray, allocate: Allocate
    ) -> None:
        from .._kernels.shadow import shadow_kernel

        self._topology, self._spec, self._seeds, self._allocate = topology, spec, seeds, allocate
        self._kernel = shadow_kernel(f"int{8 * topology.csc[None].row.itemsize}")

    def __reduce__(self) -> tuple[object, ...]:
        return ShadowEngine, (self._topology, self._spec, self._seeds, self._allocate)

    def start(self, task: Task) -> Sample:
        """Does all the sampling of a task."""
        return self.sample_around(torch.from_numpy(self._seeds[task.indices]), task.rng_seed)

    def sample_around(self, seeds: Tensor, rng_seed: int) -> Sample:
        """A subgraph for each of `seeds`. Its metadata are the batch's `ptr` and `root_n_id`."""
        topology, spec, allocate, count = self._topology, self._spec, self._allocate, len(seeds)
        check_ids(seeds, topology.num_nodes[None], "A seed is")
        seeds = seeds.long()
        colptr, row = topology.csc[None]
        ptr = allocate("ptr", (count + 1,), torch.int64)
        roots = allocate("root_n_id", (count,), torch.int64)
        find_nodes, find_edges = self._kernel
        nodes = find_nodes(
            colptr.numpy(),
            row.numpy(),
            seeds.numpy(),
            spec.depth,
            spec.num_neighbors,
            spec.replace,
            np.uint64(rng_seed),
            ptr.numpy(),
            roots.numpy(),
        )
        sources, targets, positions = find_edges(colptr.numpy(), row.numpy(), nodes, ptr.numpy())
        edge_index, edge_ids = edge_tensors(
            None, sources, targets, positions, topology.orders, allocate
        )
        groups = allocate("batch", nodes.shape, torch.int64)
        groups.numpy()[:] = np.repeat(np.arange(count), np.diff(ptr.numpy()))
        return Sample(
            node_ids={None: torch.from_numpy(nodes)},
            edge_index={None: edge_index},
            edge_ids={None: edge_ids},
            nodes_per_hop={},
            edges_per_hop={},
            metadata=(ptr, roots),
            groups={None: groups},
            directed={},
            seed_ids={None: seeds},
        )

    def finish(self, sample: Sample) -> Sample:
        """The sample as it is, since `start` has left nothing to do."""
        return sample


class ShadowLayout(Layout):
    """ShaDow's batches: each is a `Batch` of subgraphs, whose `y` has a row for each seed."""

    def __init__(
        self, loader: Any, graph: GraphView, choose_feature: ChooseFeature, tensors: list[Tensor]
    ) -> None:
        own = add_store(graph.blank_batch(), None)
        own.pop("num_nodes", None)
        self._has_edge_index = "edge_index" in own or not graph.adjacencies
        first_names = ["batch", "ptr", "root_n_id", "edge_index"]
        if graph.adjacencies:
            first_names.append("adj_t")
        blank = Batch()
        add_store(blank, None).update(dict.fromkeys(first_names), **own)
        super().__init__(loader, graph, blank, graph.contents, choose_feature, tensors)
        for attribute, _ in self.columns:
            if attribute.slot == (None, "y") and attribute.level == "node":
                self.seed_slots = frozenset([attribute.slot])

    def fields(self, sample: Sample) -> Values:
        """The attributes that come from the sample itself. None leaves one out of the batch."""
        ptr, roots = sample.metadata
        return {
            (None, "batch"): sample.groups[None],
            (None, "ptr"): ptr,
            (None, "root_n_id"): roots,
            (None, "edge_index"): sample.edge_index[None] if self._has_edge_index else None,
        }


class ShaDowKHopSampler(SubgraphLoader, pyg.ShaDowKHopSampler):  # type: ignore[misc]
    """`torch_geometric.loader.ShaDowKHopSampler`, with its arguments, that needs no torch-sparse.

    Each seed in `node_idx` takes up to `num_neighbors` in-neighbours, for `depth` hops.
    """

    def __init__(
        self,
        data: Data,
        depth: int,
        num_neighbors: int,
        node_idx: Tensor | None = None,
        replace: bool = False,
        **kwargs: Any,
    ) -> None:
        self._topology = topology_of(data, type(self).__name__)
        self.data = data
        self.depth, self.num_neighbors, self.replace = depth, num_neighbors, replace
        self.node_idx = _seed_ids(node_idx, self._topology.num_nodes[None])
        kwargs.pop("dataset", None)  # Lightning passes it when it rebuilds a loader
        super().__init__(self.node_idx.numpy(force=True).astype(np.int64), **kwargs)
        self.algorithm().validate()
        self.algorithm().trial_engine()  # checks the settings, and compiles now and not in workers

    def algorithm(self) -> "Shadow":
        """The `Sampler` that has the loader's present settings."""
        return Shadow(self, Memos())

    def __collate__(self, n_id: Sequence[int]) -> Any:
        """The batch of the seeds `n_id`. It has PyG's name, for subclasses that override it."""
        seeds = torch.from_numpy(np.array(n_id).reshape(-1))
        engine = self.algorithm().engine(allocate_for_process)
        return self.assemble(engine.sample_around(seeds, int(draw_rng_seeds(1)[0])))

    def collate_fn(self, n_id: Sequence[int]) -> Any:
        """Makes the bare loader's batch, through the `__collate__` that a subclass may override."""
        return self.__collate__(n_id)


def _seed_ids(node_idx: object, node_count: int) -> Tensor:
    """The seeds that the argument `node_idx` names, checked."""
    if node_idx is None:
        return torch.arange(node_count, device="cpu")
    seeds = seed_nodes("node_idx", node_idx, node_count)
    if seeds.dtype == torch.bool:
        return seeds.nonzero().flatten()
    check_ids(seeds, node_count, "node_idx has")
    return seeds


class Shadow(SubgraphSampler):
    """The algorithm of `ShaDowKHopSampler`, whether that is wrapped or bare."""

    name = "ShaDow"
    loader_class = ShaDowKHopSampler
    loader_methods = ("__collate__",)
    has_fanout = True

    @property
    def topology(self) -> Topology:
        """The edges, as they were when the loader was made."""
        return self.loader._topology  # type: ignore[no-any-return]

    def _spec(self) -> ShadowSpec:
        """The loader's settings as they are now, checked."""
        loader = self.loader
        return ShadowSpec(
            checked_count("depth", loader.depth, 0),
            checked_count("num_neighbors", loader.num_neighbors, 0),
            bool(loader.replace),
        )

    def settings(self) -> dict[str, object]:
        """The checked arguments that must be equal for a saved epoch position to apply."""
        seeds = torch.from_numpy(self.loader.dataset)
        return {
            "algorithm": "ShaDow",
            **self._spec()._asdict(),
            "seed checksum": checksum_of([seeds]),
        }

    def estimated_nodes(self) -> float:
        """About how many nodes a batch has, which decides whether threads are worth using."""
        spec, nodes = self._spec(), self.topology.num_nodes[None]
        fanout = min(spec.num_neighbors, len(self.topology.csc[None].row) / max(1, nodes))
        per_seed = 1.0
        for _ in range(spec.depth):
            per_seed = min(1 + fanout * per_seed, nodes)
        return epoch_size(self.loader).seeds_per_batch * per_seed

    def engine(self, allocate: Allocate) -> ShadowEngine:
        """An engine that samples on the host, with the loader's present settings."""
        return ShadowEngine(self.topology, self._spec(), self.loader.dataset, allocate)

    def layout(self, choose_feature: ChooseFeature) -> Layout:
        """What the batches hold. It is told which tensors sampling reads, so that none is moved."""
        tensors = self.topology.tensors()
        return ShadowLayout(self.loader, self.current_graph(), choose_feature, tensors)
