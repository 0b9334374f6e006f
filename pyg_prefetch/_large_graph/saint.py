"""GraphSAINT: each batch is the subgraph that some randomly drawn nodes induce.

The three samplers differ only in how they draw those nodes. Walks follow the edges forwards, and
PyG sorts a batch's edges by source, so the topology here holds every edge turned round: `colptr`
goes by source, and `row` has the targets.

The *norms* are `node_norm` and `edge_norm`, with which a model corrects for how often each node and
edge is drawn. As in PyG, `sample_coverage` asks for them.
"""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch_geometric import loader as pyg
from torch_geometric.data import Data
from tqdm import tqdm

from .._callers import warn
from .._files import replacing
from .._internals import allocate_for_process
from .._memo import Memos, content_hash
from .._order.rng import draw_rng_seeds
from .._prefetch.memory import Allocate
from .._ranks import rank
from .graph.attribute import Attribute, Values
from .graph.sample import Sample, Task
from .graph.topology import Topology, check_ids
from .graph.view import GraphView, add_store
from .induced import Inducer, new_label_space
from .layout import ChooseFeature, Layout
from .subgraph import SubgraphLoader, SubgraphSampler, checked_count, topology_of

Strategy = Literal["node", "edge", "walk"]

# PyG's constants for the norms.
_NORM_WITHOUT_VISITS = 0.1
_MOST_EDGE_NORM = 10_000


class NodeDraw(NamedTuple):
    """One of GraphSAINT's ways to draw nodes. It is plain NumPy, since a batch takes few draws."""

    topology: Topology
    strategy: Strategy
    walk_length: int
    weight_sums: Tensor | None  # the edge sampler's running sum of the edges' weights

    def nodes(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """The nodes of `count` draws, with repeats."""
        colptr, row = (array.numpy() for array in self.topology.csc[None])
        if self.strategy == "walk":
            return _walk(colptr, row, count, self.walk_length, rng)
        # The draws are sorted, which makes the binary searches below faster.
        if self.weight_sums is None:
            edges = np.sort(rng.integers(len(row), size=count))
        else:
            sums = self.weight_sums.numpy()
            edges = sums.searchsorted(np.sort(rng.integers(sums[-1], size=count)), side="right")
        sources = colptr.searchsorted(edges, side="right") - 1
        return sources if self.strategy == "node" else np.concatenate([sources, row[edges]])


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


class SaintEngine:
    """Draws a task's nodes, and finds the edges between them. Any thread may call it.

    Args:
        draw: How the nodes are drawn.
        batch_size: How many draws a batch takes.
        own_rank: This process's rank. Ranks that are seeded alike must not draw alike.
        allocate: Where the sample's ids go.
    """

    def __init__(self, draw: NodeDraw, batch_size: int, own_rank: int, allocate: Allocate) -> None:
        self._draw, self._batch_size = draw, batch_size
        self._rank, self._allocate = own_rank, allocate
        self._inducer = Inducer(draw.topology, draw.topology.orders, allocate, is_reversed=True)

    def __reduce__(self) -> tuple[object, ...]:
        return SaintEngine, (self._draw, self._batch_size, self._rank, self._allocate)

    def start(self, task: Task) -> Sample:
        """Does all the sampling of a task."""
        rng = np.random.default_rng([task.rng_seed, 0 if task.is_trial else self._rank])
        return self.induce(self._draw.nodes(self._batch_size, rng))

    def induce(self, drawn: np.ndarray) -> Sample:
        """The subgraph of the nodes in `drawn`, which it has once each and in ascending order."""
        drawn = np.sort(drawn)  # `unique` would hash, which is slower
        is_first = np.ones(len(drawn), bool)
        is_first[1:] = drawn[1:] != drawn[:-1]
        nodes = torch.from_numpy(drawn[is_first])
        space = new_label_space(self._draw.topology.num_nodes[None], len(nodes))
        edge_index, edge_ids = self._inducer.edges_among({None: nodes}, space)
        return Sample({None: nodes}, edge_index, edge_ids, {}, {}, (), {}, {})

    def finish(self, sample: Sample) -> Sample:
        """The sample as it is, since `start` has left nothing to do."""
        return sample


class SaintLayout(Layout):
    """GraphSAINT's batches: graphs of the user's class, with `num_nodes` and `edge_index` first."""

    def __init__(
        self, loader: Any, graph: GraphView, choose_feature: ChooseFeature, tensors: list[Tensor]
    ) -> None:
        blank = graph.blank_batch()
        store = add_store(blank, None)
        in_pygs_order = {"num_nodes": None, "edge_index": None, **store}
        self._has_edge_index = "edge_index" in store or not graph.adjacencies
        store.clear()
        store.update(in_pygs_order)
        super().__init__(loader, graph, blank, graph.contents, choose_feature, tensors)
        devices = [each.device for each in store.values() if isinstance(each, Tensor)]
        for device in [device for device in devices if device.type != "cpu"][:1]:
            self.edge_index_devices |= {(None, "node_norm"): device, (None, "edge_norm"): device}

    def fields(self, sample: Sample) -> Values:
        """The attributes that come from the sample itself. None leaves one out of the batch."""
        return {
            (None, "num_nodes"): sample.node_ids[None].shape[0],
            (None, "edge_index"): sample.edge_index[None] if self._has_edge_index else None,
        }


class SaintLoader(SubgraphLoader):
    """The base of the three GraphSAINT loaders. Its methods have the roles that PyG's have."""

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
        self._topology = topology = topology_of(data, name, is_reversed=True)
        self.data, self.N, self.E = data, topology.num_nodes[None], len(topology.csc[None].row)
        self.sample_coverage, self.save_dir, self.log = sample_coverage, save_dir, log
        if self.N == 0 or (self.E == 0 and self._strategy != "walk"):
            raise ValueError(f"{name} cannot draw from {self.N} nodes and {self.E} edges")
        for norm in ("node_norm", "edge_norm"):
            if norm in data:
                raise ValueError(f"The graph has {norm!r}, which is {name}'s name. Rename it")
        self._weight_sums = _weight_sums(topology) if self._strategy == "edge" else None
        kwargs.pop("dataset", None)  # Lightning passes it when it rebuilds a loader
        super().__init__(steps, batch_size=1, **kwargs)

        self._rank = 0  # so that ranks which are seeded alike get the same norms
        self.algorithm().validate()
        self.algorithm().trial_engine()  # checks the settings, and compiles now and not in workers
        if sample_coverage > 0:
            self.node_norm, self.edge_norm = self._saved_or_new_norms()
        self._rank = rank()

    @property
    def num_steps(self) -> int:
        """The number of batches in an epoch, on all ranks together if they are shared out."""
        return len(self.dataset)  # type: ignore[arg-type]

    def algorithm(self) -> "GraphSaint":
        """The `Sampler` that has the loader's present settings."""
        return GraphSaint(self, Memos())

    def __iter__(self) -> Any:
        self._rank = rank()  # a spawned worker could not tell
        return super().__iter__()

    def _sample_nodes(self, batch_size: int) -> Tensor:
        """Draws one batch's nodes, with repeats."""
        rng = np.random.default_rng([int(draw_rng_seeds(1)[0]), self._rank])
        return torch.from_numpy(self.algorithm().draw().nodes(batch_size, rng))

    def __getitem__(self, step: int) -> tuple[Tensor, Sample]:
        """Draws a subgraph. Gives its nodes, and what `_collate` needs to make it a batch."""
        drawn = self._sample_nodes(self._batch_size).flatten()
        check_ids(drawn, self._topology.num_nodes[None], "_sample_nodes gave")
        engine = self.algorithm().engine(allocate_for_process)
        sample = engine.induce(drawn.long().numpy(force=True))
        return sample.node_ids[None], sample

    def _collate(self, subgraphs: Sequence[tuple[Tensor, Sample]]) -> Any:
        """Makes a batch, with its features, of the one subgraph that `__getitem__` has drawn."""
        ((_, sample),) = subgraphs
        return self.assemble(sample)

    def collate_fn(self, steps: Sequence[int]) -> Any:
        """Draws and makes the bare loader's batch, by the methods that a subclass may override."""
        return self._collate([self[step] for step in steps])

    def _saved_or_new_norms(self) -> tuple[Tensor, Tensor]:
        """`node_norm` and `edge_norm`. With `save_dir`, they are read from there or saved there."""
        if self.save_dir is None:
            return self._compute_norm()
        # Norms cannot be checked, so the file's name stands for all that they depend on.
        settings = self._batch_size, self.walk_length, self.num_steps, self.sample_coverage
        digest = content_hash(repr(settings), *self._topology.tensors())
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

        sources, _ = self.algorithm().graph.edges(None)
        of_nodes, of_edges = torch.from_numpy(node_visits), torch.from_numpy(edge_visits)
        edge_norm = (of_nodes[sources.long()] / of_edges).clamp(max=_MOST_EDGE_NORM)
        of_nodes[of_nodes == 0] = _NORM_WITHOUT_VISITS
        return batches / of_nodes / self.N, edge_norm.nan_to_num(nan=_NORM_WITHOUT_VISITS)


class GraphSAINTNodeSampler(SaintLoader, pyg.GraphSAINTNodeSampler):  # type: ignore[misc]
    """`torch_geometric.loader.GraphSAINTNodeSampler`, that needs no torch-sparse.

    A batch has the sources of `batch_size` uniformly drawn edges.
    """

    _strategy = "node"


class GraphSAINTEdgeSampler(SaintLoader, pyg.GraphSAINTEdgeSampler):  # type: ignore[misc]
    """`torch_geometric.loader.GraphSAINTEdgeSampler`, that needs no torch-sparse.

    A batch has both ends of `batch_size` edges. They are drawn with replacement, in proportion to
    the in-degree of the source plus the out-degree of the target.
    """

    _strategy = "edge"


class GraphSAINTRandomWalkSampler(SaintLoader, pyg.GraphSAINTRandomWalkSampler):  # type: ignore[misc]
    """`torch_geometric.loader.GraphSAINTRandomWalkSampler`, that needs no torch-sparse.

    A batch has the nodes of `batch_size` walks of `walk_length` edges, from uniform starts.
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


class GraphSaint(SubgraphSampler):
    """The algorithm of the three GraphSAINT loaders, whether they are wrapped or bare."""

    name = "GraphSAINT"
    loader_class = SaintLoader
    loader_methods = ("_sample_nodes", "__getitem__", "_collate")
    has_fanout = False

    loader: SaintLoader

    @property
    def topology(self) -> Topology:
        """The edges, turned round, as they were when the loader was made."""
        return self.loader._topology

    def draw(self) -> NodeDraw:
        """The loader's way to draw nodes, with its settings as they are now."""
        loader = self.loader
        walk_length = checked_count("walk_length", loader.walk_length, 0)
        return NodeDraw(self.topology, loader._strategy, walk_length, loader._weight_sums)

    def settings(self) -> dict[str, object]:
        """The checked arguments that must be equal for a saved epoch position to apply."""
        draw = self.draw()
        return {
            "algorithm": f"GraphSAINT by {draw.strategy}",
            "number of draws": self.loader._batch_size,
            "walk_length": draw.walk_length,
        }

    def estimated_nodes(self) -> float:
        """About how many nodes a batch has, which decides whether threads are worth using."""
        draw = self.draw()
        per_draw = 2 if draw.strategy == "edge" else 1 + draw.walk_length
        return min(self.loader._batch_size * per_draw, self.loader.N)

    def added_attributes(self) -> list[Attribute]:
        """The norms, if there are any, so that batches get their rows as they do a feature's."""
        loader = self.loader
        if not (loader.sample_coverage > 0 and hasattr(loader, "node_norm")):
            return []
        return [
            Attribute((None, "node_norm"), "node", loader.node_norm, 0, vars(loader)),
            Attribute((None, "edge_norm"), "edge", loader.edge_norm, 0, vars(loader)),
        ]

    def engine(self, allocate: Allocate) -> SaintEngine:
        """An engine that samples on the host, with the loader's present settings."""
        return SaintEngine(self.draw(), self.loader._batch_size, rank(), allocate)

    def layout(self, choose_feature: ChooseFeature) -> Layout:
        """What the batches hold. It is told which tensors sampling reads, so that none is moved."""
        tensors = self.topology.tensors()
        if (weight_sums := self.draw().weight_sums) is not None:
            tensors.append(weight_sums)
        return SaintLayout(self.loader, self.current_graph(), choose_feature, tensors)
