"""The interface of a sampling algorithm. The rest of the package knows no other side of one."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._dataloaders import altered_copy, length_of
from .._facts import SamplerFacts
from .._keys import NodeType, end_types
from .._memo import Memos, attributes_stamp
from .._prefetch import memory
from .._prefetch.memory import Allocate
from .engine import Engine
from .graph.sample import Task
from .graph.view import GraphView, view_of
from .host_engine import NeighborJob
from .layout import ChooseFeature, Layout
from .trials import epoch_size, trial_tasks

Visits = dict[NodeType, np.ndarray]  # a number for each node

_MOST_RANKING_TRIALS = 64
_BYTES_PER_EDGE = 24  # for `edge_index` and the edge's id


class Sampler(ABC):
    """The algorithm with which one loader samples its graph. A new one is made for each epoch.

    To add an algorithm, write a subclass in a file of its own, and list it in `find.py`. With the
    abstract methods alone, it gets threads, the fast gather, the cache and resuming.

    Args:
        loader: A `DataLoader` that has its graph as `data`. It is never changed.
        memos: Where to keep what should outlast the epoch.
    """

    def __init__(self, loader: Any, memos: Memos) -> None:
        self.loader, self.memos = loader, memos

    @classmethod
    @abstractmethod
    def serves(cls, loader: object) -> bool:
        """Whether this is the algorithm of `loader`."""

    @abstractmethod
    def facts(self) -> SamplerFacts:
        """What the decision needs to know. It must be cheap, and must not touch a device."""

    @abstractmethod
    def validate(self) -> None:
        """Raises for inputs that are wrong, and warns of doubtful ones, before any kernel runs."""

    @abstractmethod
    def engine(self, allocate: Allocate) -> Engine[Any]:
        """An engine that samples on the host. It is pickled if workers are spawned."""

    @abstractmethod
    def layout(self, choose_feature: ChooseFeature) -> Layout:
        """What the batches hold, made from `current_graph()`."""

    @abstractmethod
    def describe(self) -> dict[str, object]:
        """What must be equal for a saved epoch position to mean the same batches.

        An entry that a later release adds must be absent where its feature is not in use.
        """

    @cached_property
    def graph(self) -> GraphView:
        """The loader's graph as it was when the epoch began."""
        return self.read_graph()

    def read_graph(self) -> GraphView:
        """A new view of the loader's graph, which reads any form of graph in the same way."""
        return view_of(self.loader.data)

    def current_graph(self) -> GraphView:
        """`graph`, which is first read again if the user has changed it. A layout needs this."""
        if not self.graph.shows(self.loader.data):
            self.graph = self.read_graph()
        return self.graph

    @property
    def transform(self) -> Callable[[Any], object] | None:
        """What the loader applies to each finished batch."""
        return None

    def describe_loader(self) -> dict[str, object]:
        """The entries of `describe` that every algorithm has."""
        loader = self.loader
        return {
            "node count": list(self.graph.node_counts.values()),
            "seed count": len(loader.dataset),
            "batch_size": loader.batch_size,
            "length": length_of(loader),
            "sampler": type(loader.sampler).__name__,
        }

    def estimated_bytes(self, nodes: float, edges: float) -> float:
        """The size of a batch with so many nodes and edges, and all their features.

        Subclasses report it in `facts`, so that batches too small to gain from threads use none.
        """
        graph = self.graph
        node_bytes, edge_bytes = graph.feature_bytes
        per_node = node_bytes / max(1, sum(graph.node_counts.values()))
        per_edge = _BYTES_PER_EDGE + edge_bytes / max(1, sum(graph.edge_counts.values()))
        return nodes * per_node + edges * per_edge

    def settings_stamp(self) -> object:
        """A stamp of the settings by which the loader samples. The user may change them.

        Calling the wrapper for a single batch reuses its set-up while this stays equal.
        """
        return attributes_stamp(self.loader)

    def advise(self) -> None:  # noqa: B027
        """Warns, once and when an epoch starts, of a set-up that is right but learns poorly."""

    def nodes_per_seed(self) -> float:
        """How many nodes the sampling starts from, for each index in a batch.

        The estimated size of a batch, and the sizes for `pad=True`, depend on it.
        """
        return 1

    def stand_in(self) -> "Sampler":
        """Our own sampler with this one's settings, for when the decision is to swap samplers.

        PyG's `NeighborSampler` has one. Any other sampler stands in for itself.
        """
        return self

    def whole_batch_loader(self) -> Iterable[object]:
        """The loader as the ordinary path reads it, when it has to make its batches itself."""
        self.validate()
        return self.loader  # type: ignore[no-any-return]

    def whole_batch_copy(self) -> Any:
        """A copy of the loader that has this sampler, for workers to make batches with."""
        return altered_copy(self.loader)

    def neighbor_job(self) -> NeighborJob:
        """What padding and the device engine need. It is asked for only if `facts` allow them."""
        raise NotImplementedError(f"{type(self).__name__} does not sample hop by hop")

    def valid_seeds(self) -> np.ndarray:
        """Which of the loader's seeds could be sampled. Trial batches avoid the others."""
        return np.ones(len(self.loader.dataset), bool)

    def trial_tasks(self, count: int) -> list[Task]:
        """`count` tasks for trial batches, which any of this sampler's engines can sample."""
        return trial_tasks(self.loader, self.valid_seeds(), count)

    def trial_engine(self) -> Engine[Any]:
        """An engine on the host for trial batches, which runs none of the user's code."""
        return self.engine(memory.allocate_pageable)

    def visits(self) -> Visits:
        """Estimates how often an epoch asks for each node, so that the cache can rank them.

        It counts them in trial batches. Out-degree orders the nodes that those do not tell apart.
        """
        counts = {key: np.zeros(n, np.float32) for key, n in self.graph.node_counts.items()}
        for edge_type, edge_index in self.graph.edge_indices.items():
            sources = counts[end_types(edge_type)[0]]
            degrees = torch.bincount(edge_index[0], minlength=len(sources)).numpy(force=True)
            mean_degree = max(1, degrees.sum()) / max(1, len(degrees))
            sources += 0.5 * degrees / (degrees + mean_degree)  # less than one visit

        batches = epoch_size(self.loader).batches
        trials = max(1, min(batches // 4, _MOST_RANKING_TRIALS))
        engine = self.trial_engine()
        for task in self.trial_tasks(trials):
            for node_type, ids in engine.finish(engine.start(task)).node_ids.items():
                np.add.at(counts[node_type], ids.numpy(), np.float32(1))
        return {key: count * np.float32(batches / trials) for key, count in counts.items()}


def checksum_of(arrays: Iterable[Tensor]) -> int:
    """A checksum for `describe`, of a few thousand evenly spaced values from each array."""
    probes = [array[:: len(array) // 2048 + 1].tolist() for array in arrays]
    return zlib.crc32(repr(probes).encode())
