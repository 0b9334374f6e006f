"""GraphSAINT: each batch is the subgraph that some randomly drawn nodes induce.

The three samplers differ only in how they draw those nodes. Walks follow the edges forwards, and
PyG sorts a batch's edges by source, so the topology here holds every edge turned round: `colptr`
goes by source, and `row` has the targets.

The norms are `node_norm` and `edge_norm`, with which a model corrects for how often each node and
edge is drawn. As in PyG, `sample_coverage` asks for them.
"""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from torch import Tensor
from torch_geometric import loader as pyg
from torch_geometric.data import Data
from tqdm import tqdm

from .._callers import warn
from .._files import replacing
from .._internals import allocate_for_process
from .._memo import content_hash
from .._order.rng import draw_rng_seeds
from .._prefetch.memory import Allocate
from .._ranks import rank
from .graph.attribute import Attribute, Values
from .graph.sample import Sample
from .graph.topology import Topology, check_ids
from .graph.view import add_store
from .induced import Inducer, new_label_space
from .sampler import Stores, checked_count
from .subgraph import SubgraphLoader, SubgraphSampler

Strategy = Literal["node", "edge", "walk"]

# PyG's constants for the norms.
_NORM_WITHOUT_VISITS = 0.1
_MOST_EDGE_NORM = 10_000


class GraphSaint(SubgraphSampler):
    loader: "SaintLoader"

    def __init__(self, loader: Any, topology: Topology) -> None:
        super().__init__(loader, topology)
        self._walk_length = checked_count("walk_length", loader.walk_length, 0)
        self._rank = rank()  # ranks that are seeded alike must not draw alike

    def sample(self, items: np.ndarray, rng_seed: int, allocate: Allocate) -> Sample:
        rng = np.random.default_rng([rng_seed, 0 if self.is_trial else self._rank])
        return self.induce(self.draw_nodes(self.loader._batch_size, rng), allocate)

    def draw_nodes(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """The nodes of `count` draws, with repeats. It is plain NumPy, since a batch takes few."""
        strategy, weight_sums = self.loader._strategy, self.loader._weight_sums
        colptr, row = (array.numpy() for array in self.topology.csc[None])
        if strategy == "walk":
            return _walk(colptr, row, count, self._walk_length, rng)
        # The draws are sorted, which makes the binary searches below faster.
        if weight_sums is None:
            edges = np.sort(rng.integers(len(row), size=count))
        else:
            sums = weight_sums.numpy()
            edges = sums.searchsorted(np.sort(rng.integers(sums[-1], size=count)), side="right")
        sources = colptr.searchsorted(edges, side="right") - 1
        return sources if strategy == "node" else np.concatenate([sources, row[edges]])

    def induce(self, drawn: np.ndarray, allocate: Allocate) -> Sample:
        """The subgraph of the nodes in `drawn`, which it has once each and in ascending order."""
        drawn = np.sort(drawn)  # `unique` would hash, which is slower
        is_first = np.ones(len(drawn), bool)
        is_first[1:] = drawn[1:] != drawn[:-1]
        nodes, topology = torch.from_numpy(drawn[is_first]), self.topology
        space = new_label_space(topology.num_nodes[None], len(nodes))
        inducer = Inducer(topology, topology.orders, allocate, is_reversed=True)
        return Sample({None: nodes}, *inducer.edges_among({None: nodes}, space))

    def fields(self, sample: Sample, stores: Stores) -> Values:
        has_edge_index = stores[None]["edge_index"] is not None or not self.graph.adjacencies
        return {(None, "edge_index"): sample.edge_index[None] if has_edge_index else None}

    def describe(self) -> dict[str, object]:
        return {
            "algorithm": f"GraphSAINT by {self.loader._strategy}",
            "number of draws": self.loader._batch_size,
            "walk_length": self._walk_length,
        }

    def blank(self) -> Data:
        store = add_store(blank := self.graph.blank_batch(), None)
        in_pygs_order = {"num_nodes": None, "edge_index": None, **store}
        store.clear()
        store.update(in_pygs_order)
        return blank

    def attributes(self) -> list[Attribute]:
        """Adds the norms, if there are any, so that batches get their rows like a feature's."""
        loader = self.loader
        if not (loader.sample_coverage > 0 and hasattr(loader, "node_norm")):
            return super().attributes()
        return [
            *super().attributes(),
            Attribute((None, "node_norm"), "node", loader.node_norm, 0, vars(loader)),
            Attribute((None, "edge_norm"), "edge", loader.edge_norm, 0, vars(loader)),
        ]

    def tensors(self) -> list[Tensor]:
        weight_sums = self.loader._weight_sums
        return super().tensors() + ([] if weight_sums is None else [weight_sums])


def _walk(
    colptr: np.ndarray, row: np.ndarray, count: int, length: int, rng: np.random.Generator
) -> np.ndarray:
    """The nodes of `count` walks from uniform starts. A walk ends at a node with no out-edge."""
    nodes = rng.integers(len(colptr) - 1, size=count)
    visited = [nodes]
    for _ in range(length):
        firsts = colptr[nodes]
        degrees = colptr[nodes + 1] - firsts
        can_go_on = degrees > 0
        nodes = row[firsts[can_go_on] + rng.integers(degrees[can_go_on])].astype(np.int64)
        visited.append(nodes)
    return np.concatenate(visited)


def _weight_sums(topology: Topology) -> Tensor | None:
    """The running sum of the edges' weights, or None if all are zero and so none is preferred.

    As in PyG, an edge weighs the in-degree of its source plus the out-degree of its target.
    """
    colptr, row = (array.numpy() for array in topology.csc[None])
    out_degrees = np.diff(colptr)
    in_degrees = np.bincount(row, minlength=len(out_degrees))
    sums = np.repeat(in_degrees.astype(np.int64), out_degrees)
    sums += out_degrees[row]
    np.cumsum(sums, out=sums)
    return torch.from_numpy(sums) if sums[-1] else None


class SaintLoader(SubgraphLoader):
    """The base of the three GraphSAINT loaders. Its methods have the roles that PyG's have."""

    sampler_class = GraphSaint
    follows_out_edges = True
    batch_methods = ("collate_fn", "_sample_nodes", "__getitem__", "_collate")
    _strategy: ClassVar[Strategy]
    walk_length = 0

    def __init__(
        self,
        data: Data,
        batch_size: int,
        num_steps: int = 1,
        sample_coverage: int = 0,
        save_dir: str | os.PathLike[str] | None = None,
        log: bool = True,
        **kwargs: Any,
    ) -> None:
        name = type(self).__name__
        self._batch_size = checked_count("batch_size", batch_size, 1)
        if batch_size == 1 and kwargs.get("batch_sampler") is not None:
            # `Trainer.predict` rebuilds a loader like this, and the batches would have one draw.
            raise ValueError(
                f"{name} got a batch_sampler and batch_size=1. If Lightning is rebuilding it, "
                "your batch_size is lost: give Lightning PrefetchLoader(loader) instead"
            )
        steps = range(checked_count("num_steps", num_steps, 1))
        super().__init__(data, steps, batch_size=1, **kwargs)
        topology = self.make_sampler().topology
        self.N, self.E = topology.num_nodes[None], len(topology.csc[None].row)
        self.sample_coverage, self.save_dir, self.log = sample_coverage, save_dir, log
        if self.N == 0 or (self.E == 0 and self._strategy != "walk"):
            raise ValueError(f"{name} cannot draw from {self.N} nodes and {self.E} edges")
        for norm in ("node_norm", "edge_norm"):
            if norm in data:
                raise ValueError(f"The graph has {norm!r}, which is {name}'s name. Rename it")
        self._weight_sums = _weight_sums(topology) if self._strategy == "edge" else None

        self._rank = 0  # so that ranks which are seeded alike get the same norms
        self.make_sampler().check()
        Inducer(topology, {}, allocate_for_process)  # compiles now, and not in each worker
        if sample_coverage > 0:
            self.node_norm, self.edge_norm = self._saved_or_new_norms()
        self._rank = rank()

    @property
    def num_steps(self) -> int:
        """The number of batches in an epoch, on all ranks together if they are shared out."""
        return len(self.dataset)  # type: ignore[arg-type]

    def __iter__(self) -> Any:
        self._rank = rank()  # a spawned worker could not tell
        return super().__iter__()

    def _sample_nodes(self, batch_size: int) -> Tensor:
        """Draws one batch's nodes, with repeats."""
        rng = np.random.default_rng([int(draw_rng_seeds(1)[0]), self._rank])
        return torch.from_numpy(self.make_sampler().draw_nodes(batch_size, rng))

    def __getitem__(self, step: int) -> tuple[Tensor, Sample]:
        """Draws a subgraph. Gives its nodes, and what `_collate` needs to make it a batch."""
        drawn = self._sample_nodes(self._batch_size).flatten()
        check_ids(drawn, self.make_sampler().topology.num_nodes[None], "_sample_nodes gave")
        sample = self.make_sampler().induce(drawn.long().numpy(force=True), allocate_for_process)
        return sample.node_ids[None], sample

    def _collate(self, subgraphs: Sequence[tuple[Tensor, Sample]]) -> Any:
        """Makes a batch, with its features, of the one subgraph that `__getitem__` has drawn."""
        ((_, sample),) = subgraphs
        batch = self.batch_from_sample(sample)
        devices = [each.device for _, each in self.data if isinstance(each, Tensor)]
        elsewhere = [device for device in devices if device.type != "cpu"]
        return batch.to(elsewhere[0], "node_norm", "edge_norm") if elsewhere else batch

    def collate_fn(self, items: Sequence[int]) -> Any:
        """Draws and makes the bare loader's batch, by the methods that a subclass may override."""
        return self._collate([self[step] for step in items])

    def _saved_or_new_norms(self) -> tuple[Tensor, Tensor]:
        """`node_norm` and `edge_norm`. With `save_dir`, they are read from there or saved there."""
        if self.save_dir is None:
            return self._compute_norm()
        # Norms cannot be checked, so the file's name stands for all that they depend on.
        settings = self._batch_size, self.walk_length, self.num_steps, self.sample_coverage
        digest = content_hash(repr(settings), *self.make_sampler().topology.tensors())
        path = Path(self.save_dir, f"{type(self).__name__.lower()}_{digest}.pt")
        if path.exists():
            try:
                return torch.load(path, weights_only=True)  # type: ignore[no-any-return]
            except Exception as error:
                warn(f"{path} cannot be read, so the norms are computed afresh: {error!r}")
                return self._compute_norm()
        norms = self._compute_norm()
        with replacing(path) as unfinished:
            torch.save(norms, unfinished)
        return norms

    def _compute_norm(self) -> tuple[Tensor, Tensor]:
        """Counts the visits in whole epochs, until the mean node has `sample_coverage` of them."""
        node_visits, edge_visits = np.zeros(self.N, np.float32), np.zeros(self.E, np.float32)
        wanted, seen, batches = self.N * self.sample_coverage, 0, 0
        with tqdm(total=wanted, desc="Computing GraphSAINT's norms", disable=not self.log) as bar:
            while seen < wanted:
                for step in range(self.num_steps):
                    nodes, sample = self[step]
                    node_visits[nodes.numpy()] += 1
                    edge_visits[sample.edge_ids[None].numpy()] += 1
                    seen += len(nodes)
                    bar.update(len(nodes))
                batches += self.num_steps

        sources, _ = self.make_sampler().graph.edges(None)
        of_nodes, of_edges = torch.from_numpy(node_visits), torch.from_numpy(edge_visits)
        edge_norm = (of_nodes[sources.long()] / of_edges).clamp(max=_MOST_EDGE_NORM)
        of_nodes[of_nodes == 0] = _NORM_WITHOUT_VISITS
        return batches / of_nodes / self.N, edge_norm.nan_to_num(nan=_NORM_WITHOUT_VISITS)


class GraphSAINTNodeSampler(SaintLoader, pyg.GraphSAINTNodeSampler):  # type: ignore[misc]
    """Gives the subgraphs of random nodes, each the source of a uniformly drawn edge.

    It takes the place of PyG's class of this name, and needs no torch-sparse.

    Args:
        data: The graph.
        batch_size: The number of draws in a batch.
        num_steps: The number of batches in an epoch.
        sample_coverage: If positive, batches get `node_norm` and `edge_norm`, which correct for how
            often each node and edge is drawn. They are counted until the mean node has been drawn
            so many times.
        save_dir: A folder in which the norms are kept for later runs.
        log: Whether to show a progress bar while they are counted.
        **kwargs: Those of `torch.utils.data.DataLoader`, such as `num_workers`.

    Example:
        >>> loader = GraphSAINTNodeSampler(data, 6000, num_steps=30, sample_coverage=100)
        >>> for batch in PrefetchLoader(loader):
        ...     loss = (loss_per_node(batch) * batch.node_norm).sum()
    """

    _strategy = "node"


class GraphSAINTEdgeSampler(SaintLoader, pyg.GraphSAINTEdgeSampler):  # type: ignore[misc]
    """Gives the subgraphs of the ends of random edges.

    They are drawn with replacement, in proportion to the in-degree of the source plus the
    out-degree of the target.

    It takes the place of PyG's class of this name, and needs no torch-sparse.

    Args:
        data: The graph.
        batch_size: The number of edges drawn in a batch.
        num_steps: The number of batches in an epoch.
        sample_coverage: If positive, batches get `node_norm` and `edge_norm`, which correct for how
            often each node and edge is drawn. They are counted until the mean node has been drawn
            so many times.
        save_dir: A folder in which the norms are kept for later runs.
        log: Whether to show a progress bar while they are counted.
        **kwargs: Those of `torch.utils.data.DataLoader`, such as `num_workers`.

    Example:
        >>> loader = GraphSAINTEdgeSampler(data, 4000, num_steps=30, sample_coverage=100)
        >>> for batch in PrefetchLoader(loader):
        ...     loss = (loss_per_node(batch) * batch.node_norm).sum()
    """

    _strategy = "edge"


class GraphSAINTRandomWalkSampler(SaintLoader, pyg.GraphSAINTRandomWalkSampler):  # type: ignore[misc]
    """Gives the subgraphs of the nodes on random walks, from uniform starts.

    It takes the place of PyG's class of this name, and needs no torch-sparse.

    Args:
        data: The graph.
        batch_size: The number of walks in a batch.
        walk_length: The number of edges in a walk.
        num_steps: The number of batches in an epoch.
        sample_coverage: If positive, batches get `node_norm` and `edge_norm`, which correct for how
            often each node and edge is drawn. They are counted until the mean node has been drawn
            so many times.
        save_dir: A folder in which the norms are kept for later runs.
        log: Whether to show a progress bar while they are counted.
        **kwargs: Those of `torch.utils.data.DataLoader`, such as `num_workers`.

    Example:
        >>> loader = GraphSAINTRandomWalkSampler(data, 2000, 2, num_steps=30, sample_coverage=100)
        >>> for batch in PrefetchLoader(loader):
        ...     loss = (loss_per_node(batch) * batch.node_norm).sum()
    """

    _strategy = "walk"

    def __init__(
        self,
        data: Data,
        batch_size: int,
        walk_length: int,
        num_steps: int = 1,
        sample_coverage: int = 0,
        save_dir: str | os.PathLike[str] | None = None,
        log: bool = True,
        **kwargs: Any,
    ) -> None:
        self.walk_length = walk_length
        super().__init__(data, batch_size, num_steps, sample_coverage, save_dir, log, **kwargs)
