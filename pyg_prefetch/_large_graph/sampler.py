"""`Sampler`: what one algorithm has to say, for bare loaders and the wrapper to do the rest."""

import operator
import zlib
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from torch import Tensor
from torch_geometric.data.data import BaseData

from .._dataloaders import length_of
from .._keys import StoreKey
from .._prefetch.memory import Allocate
from .graph.attribute import Attribute, Values
from .graph.sample import Sample
from .graph.topology import Topology
from .graph.view import GraphView, view_of

Stores = dict[StoreKey, dict[str, Any]]  # a graph's attributes by node or edge type, and by name


class Sampler:
    """One algorithm, with a loader's present settings. It never changes the loader.

    A subclass writes `sample`, `fields` and `describe`. It derives from `SubgraphSampler`, as in
    `shadow.py`, or from `NodeLinkSampler` if its batches are those of PyG's node and link loaders.
    A new one is made for each epoch, and for each batch of a bare loader, so that must be cheap.
    """

    seed_attributes: ClassVar[tuple[str, ...]] = ()  # batches get only the seeds' rows of these
    is_trial = False  # if so, `sample` runs none of the user's code, and is the same on all ranks
    transform: Callable[[Any], object] | None = None  # the loader's own
    runs_user_code = False  # whether `sample` does, and so must run on the caller's thread
    topology: Topology  # the graph's edges, sorted as the kernels read them

    def __init__(self, loader: Any) -> None:
        self.loader = loader

    def sample(self, items: np.ndarray, rng_seed: int, allocate: Allocate) -> Sample:
        """The node and edge ids of the batch that has these `items` of the loader's data set.

        Any thread may call it, and all its random numbers must come from `rng_seed`. Tensors from
        `allocate` reach the GPU with one copy less.
        """
        raise NotImplementedError

    def fields(self, sample: Sample, stores: Stores) -> Values:
        """The batch's attributes that come from the sample itself, such as `edge_index`.

        `stores` are those of `blank`. None removes an attribute. Features and `num_nodes` are
        added for you.
        """
        raise NotImplementedError

    def describe(self) -> dict[str, object]:
        """The settings that must be equal for a saved epoch position to mean the same batches.

        An entry that a later release adds must be absent where its feature is not in use.
        """
        raise NotImplementedError

    def blank(self) -> BaseData:
        """The graph that each batch starts as. It gives the class and the attributes' order."""
        return self.graph.blank_batch()

    def attributes(self) -> list[Attribute]:
        """The features that batches get."""
        return self.graph.contents.attributes

    def check(self) -> None:
        """Raises for inputs that are wrong, before any kernel runs."""

    def check_supported(self) -> None:
        """Raises `Unsupported` if only the loader's own code can make its batches."""

    def start_epoch(self) -> None:
        """Runs on the caller's thread before each epoch, whether the loader is wrapped or bare."""
        self.check()

    def valid_seeds(self) -> np.ndarray:
        """Which indices could be sampled. Trial batches avoid the others."""
        return np.ones(len(self.loader.dataset), bool)

    def tensors(self) -> list[Tensor]:
        """The tensors that `sample` reads, which pickling must not move meanwhile."""
        return self.topology.tensors()

    @cached_property
    def graph(self) -> GraphView:
        """The loader's graph, as it was at first use or when a layout was last made."""
        return self.read_graph()

    def read_graph(self) -> GraphView:
        custom_cls = getattr(self.loader, "custom_cls", None)
        return view_of(self.loader.data, custom_cls, self.topology.edge_counts)


def items_at(loader: Any, indices: np.ndarray) -> np.ndarray:
    """Looks indices up in a sampling loader's data set, which is an array or a `range(n)`."""
    return loader.dataset[indices] if type(loader.dataset) is np.ndarray else indices


def description_of(sampler: Sampler) -> dict[str, object]:
    """Adds to a sampler's `describe` what every saved state has of the graph and the loader."""
    loader, rows = sampler.loader, [csc.row for csc in sampler.topology.csc.values()]
    return sampler.describe() | {
        "edge count": [len(row) for row in rows],
        "edge checksum": checksum_of(rows),
        "node count": list(sampler.graph.node_counts.values()),
        "seed count": len(loader.dataset),
        "batch_size": loader.batch_size,
        "length": length_of(loader),
        "sampler": type(loader.sampler).__name__,
    }


def checksum_of(arrays: Iterable[Tensor]) -> int:
    """A checksum for `describe`, of a few thousand evenly spaced values from each array."""
    probes = [array[:: len(array) // 2048 + 1].tolist() for array in arrays]
    return zlib.crc32(repr(probes).encode())


def checked_count(name: str, value: Any, least: int) -> int:
    """The argument `name` as an int, or an error unless it is an integer of at least `least`."""
    try:
        count = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {value!r}") from None
    if count < least:
        raise ValueError(f"{name} must be at least {least}, got {count}")
    return count
