"""`NeighborSampler`: the built-in sampler behind PyG's interface."""

import operator
from typing import Any

import numpy as np
from torch_geometric.sampler import BaseSampler, NumNeighbors
from torch_geometric.sampler.base import DataType, SubgraphType

from .._engines.host import HostEngine, Scratch
from .._engines.pyg import Output, by_type, to_output
from .._graph.sample import SampleSpec
from .._graph.topologies import read_graph, topology_of
from .._keys import StoreKey
from .._transfer import memory
from .links import draw_keys, seeds_of

_MOST_PICKS = 2**31  # more than any batch can hold, and no sum of them overflows
_SETTINGS = (
    "num_neighbors",
    "subgraph_type",
    "replace",
    "disjoint",
    "temporal_strategy",
    "keep_orig_edges",
)
_GET_PYG_LIB = (
    "PyG's own sampler does, with pyg-lib: see "
    "https://pytorch-geometric.readthedocs.io/en/latest/install/installation.html"
)


class NeighborSampler(BaseSampler):  # type: ignore[misc]
    """Neighbour sampling without pyg-lib, for PyG's `neighbor_sampler=` argument.

    The arguments mean what they do for PyG's class of this name. Each batch draws one number
    from torch's global generator.
    """

    # What a pickle from 0.1.0 lacks.
    disjoint, temporal_strategy, time_attr, _is_implicit = False, "uniform", None, False

    def __init__(
        self,
        data: Any,
        num_neighbors: Any,
        subgraph_type: SubgraphType | str = "directional",
        replace: bool = False,
        disjoint: bool = False,
        *,
        temporal_strategy: str = "uniform",
        time_attr: str | None = None,
        weight_attr: str | None = None,
        is_sorted: bool = False,
        share_memory: bool = False,
    ) -> None:
        try:
            DataType.from_data(data)
        except ValueError as error:
            raise TypeError(f"data is not a graph: {error}") from None
        self._graph = read_graph(data, time_attr, weight_attr, is_sorted, share_memory)
        self._scratch: list[Scratch] = []
        self.num_neighbors, self.subgraph_type = num_neighbors, SubgraphType(subgraph_type)
        self.replace, self.disjoint = replace, disjoint or self._graph.is_temporal
        self.temporal_strategy, self.time_attr = temporal_strategy, time_attr
        self.keep_orig_edges = False
        engine_of(self)  # compiles now, not in each worker

    @property
    def num_neighbors(self) -> NumNeighbors:
        return self._num_neighbors

    @num_neighbors.setter
    def num_neighbors(self, value: Any) -> None:
        value = value if isinstance(value, NumNeighbors) else NumNeighbors(value)
        self._fanouts = fanout_table(value, self._graph.edge_types)
        self._num_neighbors = value

    @property
    def edge_permutation(self) -> Any:
        orders = self._graph.orders
        return (
            orders.get(None)
            if None in self._graph.num_nodes
            else {k: orders.get(k) for k in self._graph.csc}
        )

    def sample_from_nodes(self, inputs: Any) -> Output:
        return self._sample_with(inputs, None)

    def sample_from_edges(self, inputs: Any, neg_sampling: Any = None) -> Output:
        return self._sample_with(inputs, neg_sampling)

    def _sample_with(self, inputs: Any, negatives: Any) -> Output:
        engine = engine_of(self)
        seeds = seeds_of(inputs, negatives, int(draw_keys(1)[0]), engine.graph, engine.spec)
        return to_output(engine.sample(seeds, memory.plain, as_positions=True))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_scratch": []}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_core" in state:  # from 0.1.0
            state = {"_graph": state.pop("_core"), "_scratch": [], **state}
            state["_graph"].orders = by_type(state.pop("_perm"))
        self.__dict__.update(state)


def engine_of(sampler: NeighborSampler) -> HostEngine:
    """With the sampler's settings as they are now."""
    graph, kind = sampler._graph, SubgraphType(sampler.subgraph_type).value
    if sampler.temporal_strategy not in ("uniform", "last"):
        raise ValueError(
            f"temporal_strategy must be 'uniform' or 'last', got {sampler.temporal_strategy!r}"
        )
    if refusal := refusal_for(sampler):
        raise ValueError(refusal)
    disjoint, latest = (
        bool(sampler.disjoint or graph.is_temporal),
        sampler.temporal_strategy == "last",
    )
    spec = SampleSpec(
        sampler._fanouts, bool(sampler.replace), kind, sampler.keep_orig_edges, disjoint, latest
    )
    return HostEngine(graph, spec, sampler._scratch)


def stand_in(stock: Any, data: Any, previous: NeighborSampler | None = None) -> NeighborSampler:
    """A built-in sampler with the graph and the present settings of one of PyG's."""
    sampler = NeighborSampler.__new__(NeighborSampler)
    sampler._graph = topology_of(stock, data)
    is_same = previous is not None and previous._graph is sampler._graph
    sampler._scratch = previous._scratch if previous and is_same else []
    for name in _SETTINGS:
        setattr(sampler, name, getattr(stock, name))
    return sampler


def implicit(sampler: NeighborSampler) -> NeighborSampler:
    """Marks one that a loader class of ours has built, as a stand-in for PyG's."""
    sampler._is_implicit = True
    return sampler


def is_users_own(sampler: object) -> bool:
    """Whether the user chose it, so that its keys must be those that it draws in a bare loader."""
    return isinstance(sampler, NeighborSampler) and not sampler._is_implicit


def modes_of(sampler: Any) -> list[str]:
    """How a sampler, ours or PyG's, differs from plain uniform sampling."""
    if isinstance(sampler, NeighborSampler):
        is_temporal, is_weighted = sampler._graph.is_temporal, bool(sampler._graph.weights)
    else:
        is_temporal, is_weighted = sampler.is_temporal, sampler.edge_weight is not None
    kind = SubgraphType(sampler.subgraph_type).value
    modes = {"temporal": is_temporal, "disjoint": sampler.disjoint, "weighted": is_weighted}
    return [name for name, is_on in {**modes, kind: kind != "directional"}.items() if is_on]


def refusal_for(sampler: Any) -> str | None:
    """Why the built-in sampler cannot do what this one is asked to, if it cannot."""
    if getattr(sampler, "sample_direction", "forward") != "forward":
        return f"The built-in sampler does not do sample_direction='backward'. {_GET_PYG_LIB}"
    if {"induced", "disjoint"} <= set(modes_of(sampler)):
        return "subgraph_type='induced' cannot be combined with disjoint or temporal sampling"
    return None


def fanout_table(wanted: NumNeighbors, edge_types: list[StoreKey]) -> np.ndarray:
    """One row per edge type and one column per hop."""
    if isinstance(wanted.values, dict):
        if edge_types == [None]:
            raise ValueError(f"num_neighbors names edge types, but the graph has none: {wanted}")
        given = {name.to_tuple(): counts for name, counts in wanted.values.items()}
        if unknown := [name for name in given if name not in edge_types]:
            raise ValueError(f"num_neighbors names the unknown edge type {unknown[0]}")
        rows = {name: given.get(name, wanted.default) for name in edge_types}
    else:
        rows = dict.fromkeys(edge_types, wanted.values)
    table = []
    for name, counts in rows.items():
        if counts is None:
            raise ValueError(f"num_neighbors has no entry for edge type {name}")
        try:
            table.append([max(-1, min(operator.index(count), _MOST_PICKS)) for count in counts])
        except TypeError as error:
            raise TypeError(f"num_neighbors must be a list of integers, got {counts!r}") from error
        if len(counts) != wanted.num_hops:
            raise ValueError(
                f"num_neighbors for edge type {name} has {len(counts)} hops, "
                f"but others have {wanted.num_hops}"
            )
    return np.array(table, np.int64).reshape(len(rows), wanted.num_hops)
