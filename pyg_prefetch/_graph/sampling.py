"""The sampling steps of the graph path. They hold no features, so workers can run them."""

from typing import Any

import torch
from torch_geometric.sampler import NegativeSampling

from .._compat.internals import keyed_stores
from .._features.column import Column
from .._sampling.host import HostEngine
from .._sampling.pyg import Hook, Output, by_type, from_output, to_output
from .._sampling.sample import Key, Sample, Seeds, Task
from .._sampling.seeds import seeds_of
from .._transfer import memory
from .loaders import GraphLoader
from .sampler import engine_of


class HostSampling:
    """The host engine on the seeds of one loader."""

    engine: HostEngine

    def __init__(self, graph: GraphLoader, allocate: memory.Allocate, hook: Hook | None) -> None:
        self._graph, self._allocate, self._hook = graph, allocate, hook
        self._inputs, self._negatives = graph.loader.input_data, graph.negatives

    def open(self) -> None:
        self.engine = engine_of(self._graph.built_in())

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_graph": None}

    def seeds(self, task: Task) -> Seeds:
        inputs = self._inputs[torch.from_numpy(task.indices)]
        return seeds_of(inputs, self._negatives, task.key, self.engine.graph)

    def trial_seeds(self, task: Task) -> Seeds:
        """Without the user's own way to draw negatives, which would use their generators."""
        negatives = self._negatives and NegativeSampling(
            self._negatives.mode, self._negatives.amount
        )
        inputs = self._inputs[torch.from_numpy(task.indices)]
        return seeds_of(inputs, negatives, task.key, self.engine.graph)

    def sample(self, task: Task) -> Sample:
        sample = self.engine.sample(self.seeds(task), self._allocate)
        return sample if self._hook is None else hooked(self._hook, sample)


def hooked(hook: Hook, sample: Sample) -> Sample:
    return from_output([*sample.nodes, *sample.edge_index], memory.plain, hook(to_output(sample)))


class EdgeOrder:
    """Turns positions in a sampler's sorted arrays into the graph's own edge ids."""

    def __init__(self, graph: GraphLoader, allocate: memory.Allocate) -> None:
        self._graph, self._allocate = graph, allocate
        self._orders: dict[Key, Column] = {}
        self._types: list[Key] = []

    def open(self) -> None:
        orders = by_type(self._graph.sampler.edge_permutation)
        self._orders = {key: Column((key, "e_id"), order) for key, order in orders.items()}
        self._types = list(keyed_stores(self._graph.loader.data))

    def of_sample(self, sample: Sample) -> Sample:
        orders, edges = self._orders, {**sample.edges}
        for key in orders.keys() & edges:
            edges[key] = orders[key].gather(edges[key], self._allocate)
        return sample._replace(edges=edges)

    def of_output(self, out: Output) -> Sample:
        return self.of_sample(from_output(self._types, self._allocate, out))
