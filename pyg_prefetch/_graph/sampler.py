"""The built-in sampler, with PyG's own code around the sampling step."""

import operator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData
from torch_geometric.sampler import BaseSampler, NegativeSampling, NumNeighbors
from torch_geometric.sampler.base import SubgraphType
from torch_geometric.sampler.neighbor_sampler import edge_sample, node_sample
from torch_geometric.sampler.utils import to_csc, to_hetero_csc

from . import memory
from .subgraph import Output, SubgraphSampler
from .topology import Topology, check_edges, node_counts, topology_of

_MOST_PICKS = 2**31  # more than any batch can hold, and no sum of them overflows
GET_PYG_LIB = (
    "PyG's own sampler does, with pyg-lib: `pip install pyg-lib -f https://data.pyg.org/whl/"
    f"torch-{torch.__version__}.html` or `conda install -c conda-forge pyg-lib`"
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
        self._set_up(
            SubgraphSampler(Topology(node_counts(data), csc)), perm, num_neighbors, kind, replace
        )

    def _set_up(
        self, core: SubgraphSampler, perm: Any, num_neighbors: Any, kind: Any, replace: bool
    ) -> None:
        self._core, self._perm = core, perm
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
        self._fanouts = fanout_table(value, self._core.topology.edge_types)
        self._num_neighbors = value

    @property
    def edge_permutation(self) -> Any:
        return self._perm

    def sample_from_nodes(self, inputs: Any) -> Output:
        return sample_with_key(self, inputs, None, int(draw_keys(1)[0]), memory.plain)

    def sample_from_edges(self, inputs: Any, neg_sampling: Any = None) -> Output:
        return sample_with_key(self, inputs, neg_sampling, int(draw_keys(1)[0]), memory.plain)


def draw_keys(count: int, generator: torch.Generator | None = None) -> np.ndarray:
    """One call for many keys draws the same numbers as many calls for one."""
    return torch.empty(count, dtype=torch.int64, device="cpu").random_(generator=generator).numpy()


def sample_with_key(
    sampler: NeighborSampler, inputs: Any, negatives: Any, key: int, allocate: memory.Allocate
) -> Output:
    """The same `key` gives the same result, on any thread."""
    sample = partial(_sample, sampler, key, allocate)
    if hasattr(inputs, "node"):
        out = node_sample(inputs, sample)
    else:
        sizes = sampler._core.topology.num_nodes
        if type(negatives) is NegativeSampling:
            negatives = _KeyedNegatives(negatives, key)
        out = edge_sample(inputs, sample, sizes.get(None, sizes), False, None, negatives)
    if SubgraphType(sampler.subgraph_type) == SubgraphType.bidirectional:
        out = out.to_bidirectional(keep_orig_edges=sampler.keep_orig_edges)
    return out


def _sample(
    sampler: NeighborSampler, key: int, allocate: memory.Allocate, seed: Any, seed_time: Any
) -> Output:
    if seed_time is not None:
        raise ValueError(_refusal("seed times", None, False, SubgraphType.directional))
    seeds = seed if isinstance(seed, dict) else {None: seed}
    return sampler._core.sample(seeds, sampler._fanouts, bool(sampler.replace), key, allocate)


class _KeyedNegatives(NegativeSampling):  # type: ignore[misc]
    """Draws from the batch's key instead of the global generator."""

    def __init__(self, original: NegativeSampling, key: int) -> None:
        super().__init__(original.mode, original.amount, original.src_weight, original.dst_weight)
        self._random = np.random.default_rng(key)

    def sample(self, num_samples: int, endpoint: str, num_nodes: int) -> Tensor:
        weight = self.src_weight if endpoint == "src" else self.dst_weight
        if weight is None:
            return torch.from_numpy(self._random.integers(num_nodes, size=num_samples))
        if len(weight) != num_nodes:
            raise ValueError(f"{endpoint}_weight has {len(weight)} entries for {num_nodes} nodes")
        generator = torch.Generator().manual_seed(int(self._random.integers(2**32)))
        return torch.multinomial(weight, num_samples, replacement=True, generator=generator)


def stand_in(stock: Any, data: Any, previous: NeighborSampler | None = None) -> NeighborSampler:
    """A built-in sampler with the graph and the present settings of one of PyG's."""
    topology = topology_of(stock, data)
    same = previous is not None and previous._core.topology is topology
    core = previous._core if previous is not None and same else SubgraphSampler(topology)
    sampler = NeighborSampler.__new__(NeighborSampler)
    sampler._set_up(core, stock.perm, stock.num_neighbors, stock.subgraph_type, stock.replace)
    sampler.keep_orig_edges = stock.keep_orig_edges
    return sampler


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


def fanout_table(wanted: NumNeighbors, edge_types: list[Any]) -> np.ndarray:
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
