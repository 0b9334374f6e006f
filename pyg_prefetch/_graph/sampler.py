"""`NeighborSampler`: the built-in sampler behind PyG's interface."""

import operator
from typing import Any

import numpy as np
from torch_geometric.data import Data, HeteroData
from torch_geometric.sampler import BaseSampler, NumNeighbors
from torch_geometric.sampler.base import SubgraphType
from torch_geometric.sampler.utils import to_csc, to_hetero_csc

from .._sampling.host import HostEngine, Scratch
from .._sampling.pyg import Output, to_output
from .._sampling.sample import Key, SampleSpec
from .._sampling.seeds import draw_keys, seeds_of
from .._sampling.topology import Topology, check_edges, node_counts, topology_of
from .._transfer import memory

_MOST_PICKS = 2**31  # more than any batch can hold, and no sum of them overflows
GET_PYG_LIB = (
    "PyG's own sampler does, with pyg-lib: see "
    "https://pytorch-geometric.readthedocs.io/en/latest/install/installation.html"
)


class NeighborSampler(BaseSampler):  # type: ignore[misc]
    """Uniform neighbour sampling without pyg-lib, for PyG's `neighbor_sampler=` argument.

    The arguments mean what they do for PyG's class of this name. Each batch draws one number
    from torch's global generator. Temporal, weighted, disjoint and induced sampling are refused.
    """

    def __init__(
        self,
        data: Data | HeteroData,
        num_neighbors: Any,
        subgraph_type: SubgraphType | str = "directional",
        replace: bool = False,
        disjoint: bool = False,
        *,
        time_attr: str | None = None,
        weight_attr: str | None = None,
        is_sorted: bool = False,
        share_memory: bool = False,
    ) -> None:
        if not isinstance(data, Data | HeteroData):
            raise TypeError(f"data must be a Data or HeteroData, got {type(data).__name__}")
        kind = SubgraphType(subgraph_type)
        if refusal := _refusal(time_attr, weight_attr, disjoint, kind):
            raise ValueError(refusal)
        check_edges(data)
        convert = {"device": "cpu", "share_memory": share_memory, "is_sorted": is_sorted}
        if isinstance(data, HeteroData):
            colptr, row, perm = to_hetero_csc(data, **convert)
            csc = {name: (colptr[name], row[name]) for name in colptr}
        else:
            colptr, row, perm = to_csc(data, **convert)
            csc = {None: (colptr, row)}
        self._set_up(Topology(node_counts(data), csc), perm, num_neighbors, kind, replace)
        engine_of(self)  # compiles now, not in each worker

    def _set_up(
        self, graph: Topology, perm: Any, num_neighbors: Any, kind: Any, replace: bool
    ) -> None:
        self._graph, self._perm = graph, perm
        self._scratch: list[Scratch] = []
        self.num_neighbors = num_neighbors
        self.subgraph_type = kind
        self.replace = replace
        self.keep_orig_edges = False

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
        return self._perm

    def sample_from_nodes(self, inputs: Any) -> Output:
        return self._sample_with(inputs, None)

    def sample_from_edges(self, inputs: Any, neg_sampling: Any = None) -> Output:
        return self._sample_with(inputs, neg_sampling)

    def _sample_with(self, inputs: Any, negatives: Any) -> Output:
        seeds = seeds_of(inputs, negatives, int(draw_keys(1)[0]), self._graph)
        return to_output(engine_of(self).sample(seeds, memory.plain))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_scratch": []}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_core" in state:  # from 0.1.0
            state = {"_graph": state.pop("_core"), "_scratch": [], **state}
        self.__dict__.update(state)


def engine_of(sampler: NeighborSampler) -> HostEngine:
    """With the sampler's settings as they are now."""
    kind = SubgraphType(sampler.subgraph_type).value
    spec = SampleSpec(sampler._fanouts, bool(sampler.replace), kind, sampler.keep_orig_edges)
    return HostEngine(sampler._graph, spec, sampler._scratch)


def stand_in(stock: Any, data: Any, previous: NeighborSampler | None = None) -> NeighborSampler:
    """A built-in sampler with the graph and the present settings of one of PyG's."""
    graph = topology_of(stock, data)
    sampler = NeighborSampler.__new__(NeighborSampler)
    sampler._set_up(graph, stock.perm, stock.num_neighbors, stock.subgraph_type, stock.replace)
    sampler.keep_orig_edges = stock.keep_orig_edges
    if previous is not None and previous._graph is graph:
        sampler._scratch = previous._scratch
    return sampler


def modes_of(sampler: Any) -> list[str]:
    """How a sampler, ours or PyG's, differs from plain uniform sampling."""
    kind = SubgraphType(sampler.subgraph_type).value
    return [kind] if kind != "directional" else []


def refusal_for(stock: Any) -> str | None:
    """Why the built-in sampler cannot stand in for this one of PyG's, if it cannot."""
    if stock.sample_direction != "forward":
        return f"The built-in sampler does not do sample_direction='backward'. {GET_PYG_LIB}"
    kind = SubgraphType(stock.subgraph_type)
    return _refusal(stock.is_temporal or None, stock.edge_weight, stock.disjoint, kind)


def _refusal(time: object, weight: object, disjoint: bool, kind: SubgraphType) -> str | None:
    asked = {
        "temporal sampling (time_attr)": time is not None,
        "weighted sampling (weight_attr)": weight is not None,
        "disjoint sampling (disjoint=True)": disjoint,
        "induced subgraphs (subgraph_type='induced')": kind == SubgraphType.induced,
    }
    option = next((name for name, is_asked in asked.items() if is_asked), None)
    if option is None:
        return None
    also = "; this option needs torch-sparse as well" if "induced" in option else ""
    return f"The built-in sampler does not do {option}. {GET_PYG_LIB}{also}"


def fanout_table(wanted: NumNeighbors, edge_types: list[Key]) -> np.ndarray:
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
