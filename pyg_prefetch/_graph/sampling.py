"""The sampling steps of the graph path. They hold no features, so workers can run them."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch_geometric.sampler import NegativeSampling

from .._engines.host import HostEngine
from .._engines.pyg import Hook, Output, by_type, from_output, to_output
from .._features.column import Column
from .._keys import StoreKey
from .._samplers.links import check_seeds, seed_ids, seeds_of
from .._samplers.neighbor import engine_of
from .._transfer import memory
from .loaders import GraphLoader
from .sample import Sample, Seeds, Task
from .stores import edge_stores, node_counts, node_stores


class HostSampling:
    """The host engine on the seeds of one loader."""

    engine: HostEngine

    def __init__(self, graph: GraphLoader, allocate: memory.Allocate, hook: Hook | None) -> None:
        self._graph: GraphLoader = weakref.proxy(graph)  # it keeps the workers, which keep us
        self._allocate, self._hook = allocate, hook
        self._inputs, self._negatives = graph.inputs, graph.negatives

    def open(self) -> None:
        self.engine = engine_of(self._graph.built_in())

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_graph": None}

    def seeds(self, task: Task) -> Seeds:
        inputs = self._inputs[torch.from_numpy(task.indices)]
        return seeds_of(inputs, self._negatives, task.rng_seed, self.engine.graph, self.engine.spec)

    def trial_seeds(self, task: Task) -> Seeds:
        """Without the user's own way to draw negatives, which would use their generators."""
        negatives = self._negatives
        if negatives is not None and type(negatives) is not NegativeSampling:
            negatives = NegativeSampling(negatives.mode, negatives.amount)
        inputs = self._inputs[torch.from_numpy(task.indices)]
        return seeds_of(inputs, negatives, task.rng_seed, self.engine.graph, self.engine.spec)

    def sample(self, task: Task) -> Sample:
        return self.engine.sample(self.seeds(task), self._allocate)

    def output(self, task: Task) -> Output:
        """For a hook, which expects what PyG's samplers give."""
        out = to_output(self.engine.sample(self.seeds(task), memory.plain, as_positions=True))
        return out if self._hook is None else self._hook(out)


class PygSampling:
    """A sampler that is called as PyG's loaders call it, and so draws its own numbers."""

    def __init__(self, graph: GraphLoader, sampler: Any, hook: Hook | None) -> None:
        self._sampler, self._hook, self._counts = sampler, hook, node_counts(graph.loader.data)
        self._inputs, self._negatives = graph.inputs, graph.negatives

    def __call__(self, indices: list[int] | Tensor) -> Output:
        inputs = self._inputs[indices]
        check_seeds(seed_ids(inputs), self._counts)  # pyg-lib would read past its arrays
        if hasattr(inputs, "node"):
            out = self._sampler.sample_from_nodes(inputs)
        else:
            out = self._sampler.sample_from_edges(inputs, neg_sampling=self._negatives)
        return out if self._hook is None else self._hook(out)


class EdgeOrder:
    """Turns positions in a sampler's sorted arrays into the graph's own edge ids."""

    def __init__(
        self, graph: GraphLoader, sampler: Callable[[], Any], allocate: memory.Allocate
    ) -> None:
        self._graph, self._sampler, self._allocate = graph, sampler, allocate
        self._orders: dict[StoreKey, Column] = {}
        self._types: list[StoreKey] = []

    def open(self) -> None:
        orders = by_type(self._sampler().edge_permutation)
        self._orders = {key: Column((key, "e_id"), order) for key, order in orders.items()}
        data = self._graph.loader.data
        self._types = [*node_stores(data), *edge_stores(data)]

    def of_output(self, out: Output) -> Sample:
        sample = from_output(self._types, self._allocate, out)
        for key in self._orders.keys() & sample.edge_ids:
            sample.edge_ids[key] = self._orders[key].gather(sample.edge_ids[key], self._allocate)
        return sample
