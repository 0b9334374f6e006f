"""Neighbour sampling: the public `NeighborSampler`, and the `Sampler` that the wrapper finds."""

import operator
from collections.abc import Iterable
from functools import cached_property, partial
from typing import Any

import numpy as np
from torch import Tensor
from torch_geometric.sampler import BaseSampler, NegativeSampling, NumNeighbors
from torch_geometric.sampler.base import SubgraphType

from .._assembly.layout import ChooseFeature, Layout
from .._engines.device import MOST_FANOUT
from .._engines.engine import Engine
from .._engines.host import HostEngine, NeighborJob, Scratch
from .._engines.pyg import Output, by_type, to_output
from .._facts import SamplerFacts
from .._graph.doubts import Times
from .._graph.inputs import Inputs, LinkInputs, read_inputs
from .._graph.sample import SampleSpec, Task
from .._graph.sorting import read_topology
from .._graph.topology import Topology
from .._graph.trials import epoch_size, seed_chances
from .._graph.view import view_of
from .._keys import EdgeType
from .._refusal import Refusal
from .._rng import draw_rng_seeds
from .._transfer import memory
from .._transfer.memory import Allocate
from .base import Visits, checksum_of
from .node_link import NodeLinkSampler, base_sampler_of, is_unchanged
from .seeds import SeedDrawer, seeds_of
from .visits import expected_visits

_MOST_PICKS = 2**31  # more than any batch can hold, and no sum of them overflows
_NO_INDICES = np.empty(0, np.int64)
_BYTES_PER_EDGE = 24  # for `edge_index` and `e_id`
# The attributes that our sampler and PyG's have in common, and that a user may change.
_SHARED_SETTINGS = (
    "num_neighbors",
    "subgraph_type",
    "replace",
    "disjoint",
    "temporal_strategy",
    "keep_orig_edges",
)


class NeighborSampler(BaseSampler):  # type: ignore[misc]
    """Neighbour sampling without pyg-lib, for PyG's `neighbor_sampler=` argument.

    The arguments mean what they do for `torch_geometric.sampler.NeighborSampler`. Each batch draws
    one number from torch's global RNG.
    """

    # The values of attributes that a pickle from an earlier release lacks.
    disjoint, temporal_strategy, time_attr = False, "uniform", None
    _is_implicit = False  # whether we made it, in place of the one that PyG would have made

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
        graph = view_of(data)
        self._topology = read_topology(graph, time_attr, weight_attr, is_sorted, share_memory)
        self._scratch: list[Scratch] = []
        self.num_neighbors, self.subgraph_type = num_neighbors, SubgraphType(subgraph_type)
        self.replace, self.disjoint = replace, disjoint or self._topology.is_temporal
        self.temporal_strategy, self.time_attr = temporal_strategy, time_attr
        self.keep_orig_edges = False
        self._engine()  # checks the settings, and compiles now and not in each worker

    @property
    def num_neighbors(self) -> NumNeighbors:
        """The fan-out of each hop. It may be changed between batches."""
        return self._num_neighbors

    @num_neighbors.setter
    def num_neighbors(self, value: Any) -> None:
        value = value if isinstance(value, NumNeighbors) else NumNeighbors(value)
        self._fanouts = _fanout_table(value, self._topology.edge_types)
        self._num_neighbors = value

    @property
    def edge_permutation(self) -> Any:
        """The id of the edge at each position that an output's `edge` may name."""
        orders = self._topology.orders
        if None in self._topology.num_nodes:
            return orders.get(None)
        return {edge_type: orders.get(edge_type) for edge_type in self._topology.edge_types}

    def sample_from_nodes(self, inputs: Any) -> Output:
        return self._sample_inputs(read_inputs(inputs))

    def sample_from_edges(
        self, inputs: Any, neg_sampling: NegativeSampling | None = None
    ) -> Output:
        return self._sample_inputs(read_inputs(inputs, neg_sampling))

    def _sample_inputs(self, inputs: Inputs) -> Output:
        inputs.check_time_shape()
        engine, rng_seed = self._engine(), int(draw_rng_seeds(1)[0])
        seeds = seeds_of(inputs, rng_seed, self._topology, self._is_disjoint())
        return to_output(engine.start(Task(_NO_INDICES, rng_seed, seeds=seeds)))

    def _engine(self) -> HostEngine:
        job = NeighborJob(self._topology, self._spec())
        return HostEngine(job, memory.allocate_pageable, self._scratch, gives_positions=True)

    def _is_disjoint(self) -> bool:
        return bool(self.disjoint or self._topology.is_temporal)

    def _settings(self) -> "NeighborSettings":
        return NeighborSettings(self, self._topology.is_temporal, bool(self._topology.weights))

    def _spec(self) -> SampleSpec:
        """The sampler's attributes as they are now, checked."""
        if self.temporal_strategy not in ("uniform", "last"):
            raise ValueError(
                f"temporal_strategy must be 'uniform' or 'last', got {self.temporal_strategy!r}"
            )
        if (refusal := self._settings().refusal()) is not None:
            raise ValueError(str(refusal))
        return SampleSpec(
            self._fanouts,
            bool(self.replace),
            SubgraphType(self.subgraph_type).value,
            self.keep_orig_edges,
            self._is_disjoint(),
            latest=self.temporal_strategy == "last",
        )

    def __getstate__(self) -> dict[str, Any]:
        # With the topology as a dict, a pickle names no class that is private.
        return {**vars(self), "_topology": self._topology.__getstate__(), "_scratch": []}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = {"_scratch": [], **state}
        if "_core" in state:  # release 0.1.0
            topology = state.pop("_core")
            topology.orders = by_type(state.pop("_perm"))
        elif "_graph" in state:  # release 0.2.0
            topology = state.pop("_graph")
        else:
            topology = Topology.__new__(Topology)
            topology.__setstate__(state["_topology"])
        self.__dict__.update(state, _topology=topology)


def implicit_sampler(data: object, num_neighbors: object, **options: Any) -> NeighborSampler:
    """The sampler that a loader class of ours makes, where PyG's class would make PyG's."""
    sampler = NeighborSampler(data, num_neighbors, **options)
    sampler._is_implicit = True
    return sampler


def copy_of_pyg(theirs: object, topology: Topology, scratch: list[Scratch]) -> NeighborSampler:
    """A built-in sampler with the present settings of PyG's sampler `theirs`."""
    sampler = NeighborSampler.__new__(NeighborSampler)
    sampler._topology, sampler._scratch, sampler._is_implicit = topology, scratch, True
    for name in _SHARED_SETTINGS:
        setattr(sampler, name, getattr(theirs, name))
    return sampler


def _fanout_table(wanted: NumNeighbors, edge_types: list[EdgeType]) -> np.ndarray:
    """The fan-outs as the kernels read them: a row per edge type, and a column per hop."""
    rows: dict[EdgeType, Any] = dict.fromkeys(edge_types, wanted.values)
    if isinstance(wanted.values, dict):
        if edge_types == [None]:
            raise ValueError(f"num_neighbors names edge types, but the graph has none: {wanted}")
        for name in wanted.values:
            if name.to_tuple() not in rows:
                raise ValueError(f"num_neighbors names the unknown edge type {name.to_tuple()}")
        try:  # on a copy, since PyG's class caches its answer
            rows = NumNeighbors(wanted.values, wanted.default).get_values(edge_types)
        except ValueError as error:
            remedy = "Give num_neighbors a list of the same length for every edge type"
            raise ValueError(f"{error}. {remedy}") from None
    table = []
    for fanouts in rows.values():
        try:
            table.append([max(-1, min(operator.index(each), _MOST_PICKS)) for each in fanouts])
        except TypeError as error:
            raise TypeError(f"num_neighbors must be a list of integers, got {fanouts!r}") from error
    hops = len(table[0]) if table else wanted.num_hops
    return np.array(table, np.int64).reshape(len(table), hops)


class NeighborSettings:
    """What follows from the settings of a neighbour sampler, be it ours or PyG's."""

    def __init__(self, base_sampler: Any, is_temporal: bool, is_weighted: bool) -> None:
        self._base_sampler = base_sampler
        subgraph_type = SubgraphType(base_sampler.subgraph_type).value
        is_on = {
            "temporal": is_temporal,
            "disjoint": base_sampler.disjoint,
            "weighted": is_weighted,
            subgraph_type: subgraph_type != "directional",
        }
        # The ways in which it differs from plain uniform sampling.
        self.modes = [mode for mode in is_on if is_on[mode]]

    @property
    def _fanout_lists(self) -> list[list[int]]:
        wanted = self._base_sampler.num_neighbors
        return [*by_type(wanted.values).values(), wanted.default or []]

    @property
    def fanouts(self) -> list[int]:
        """The fan-outs of all edge types and hops."""
        return [fanout for fanouts in self._fanout_lists for fanout in fanouts]

    def refusal(self) -> Refusal | None:
        """Why the built-in sampler cannot sample so."""
        if getattr(self._base_sampler, "sample_direction", "forward") != "forward":
            return Refusal(
                "the built-in sampler does not do sample_direction='backward'",
                "PyG's own sampler does, with pyg-lib: see "
                "https://pytorch-geometric.readthedocs.io/en/latest/install/installation.html",
            )
        if "induced" in self.modes and {"disjoint", "temporal"} & set(self.modes):
            return Refusal(
                "subgraph_type='induced' cannot be combined with disjoint or temporal sampling"
            )
        return None

    def device_refusal(self) -> Refusal | None:
        if self.modes:
            return Refusal(f"{self.modes[0]} sampling runs on the host engine only")
        if max(self.fanouts, default=0) > MOST_FANOUT:
            return Refusal(f"it takes fan-outs up to {MOST_FANOUT}, and -1")
        return None

    def pad_refusal(self) -> Refusal | None:
        for mode in ("induced", "bidirectional"):
            if mode in self.modes:
                return Refusal(f"{mode} subgraphs have no counts per hop")
        return None

    def estimated_batch_bytes(self, sampler: NodeLinkSampler) -> float:
        """The size of one of the sampler's batches, if every node had the mean degree."""
        graph = sampler.graph
        if graph.is_behind_user_code:  # counting its edges would fetch them all
            return float("inf")
        all_nodes, all_edges = sum(graph.node_counts.values()), sum(graph.edge_counts.values())
        mean_degree = all_edges / max(1, all_nodes)
        edge_types_per_node = max(1, len(graph.edge_types) / max(1, len(graph.node_counts)))

        frontier = epoch_size(sampler.loader).seeds_per_batch * sampler.nodes_per_seed()
        nodes, edges, lists = frontier, 0.0, self._fanout_lists
        for hop in range(max(map(len, lists))):
            of_hop = [fanouts[hop] for fanouts in lists if hop < len(fanouts)]
            widest = mean_degree if min(of_hop) < 0 else max(of_hop) * edge_types_per_node
            frontier *= widest if self._base_sampler.replace else min(widest, mean_degree)
            if "disjoint" not in self.modes and not self._base_sampler.replace:
                frontier = min(frontier, max(0, all_edges - edges))
            nodes, edges = nodes + frontier, edges + frontier
        if "disjoint" not in self.modes:
            nodes = min(nodes, all_nodes)
        node_bytes, edge_bytes = graph.feature_bytes
        bytes_per_node = node_bytes / max(1, all_nodes)
        return nodes * bytes_per_node + edges * (_BYTES_PER_EDGE + edge_bytes / max(1, all_edges))


class BuiltInNeighbors(NodeLinkSampler):
    """The built-in `NeighborSampler`: a loader's own, or one that stands in for PyG's."""

    base_sampler: NeighborSampler

    @classmethod
    def serves(cls, loader: object) -> bool:
        return is_unchanged(base_sampler_of(loader), NeighborSampler)

    @cached_property
    def _settings(self) -> NeighborSettings:
        return self.base_sampler._settings()

    def facts(self) -> SamplerFacts:
        facts = SamplerFacts(
            is_users_choice=not self.base_sampler._is_implicit,
            device_refusal=self._settings.device_refusal(),
            pad_refusal=self._settings.pad_refusal(),
            estimated_batch_bytes=self._settings.estimated_batch_bytes(self),
        )
        return self.with_loader_facts(facts)

    def check_graph(self) -> None:
        """The sampler has checked its graph when it was made."""

    def has_hops(self) -> bool:
        return bool(self._settings.fanouts)

    def times(self) -> Times:
        name = self.base_sampler.time_attr
        if name is None:
            return Times("", {}, {})
        of_nodes, of_edges = (
            {key: times for key, times in found.items() if isinstance(times, Tensor)}
            for found in self.graph.find(name)
        )
        return Times(name, of_nodes, of_edges)

    def tensors(self) -> list[Tensor]:
        return super().tensors() + self.base_sampler._topology.tensors()

    def neighbor_job(self) -> NeighborJob:
        topology, spec = self.base_sampler._topology, self.base_sampler._spec()
        return NeighborJob(topology, spec, SeedDrawer(self.inputs, topology, spec.disjoint))

    def engine(self, allocate: Allocate) -> Engine[Any]:
        job, scratch = self.neighbor_job(), self.base_sampler._scratch
        if self.loader.transform_sampler_output is None:
            return HostEngine(job, allocate, scratch)
        # The hook expects what PyG's samplers give.
        engine = HostEngine(job, memory.allocate_pageable, scratch, gives_positions=True)
        return self.engine_with_hook(partial(_sample_output, engine), allocate)

    def trial_engine(self) -> Engine[Any]:
        return HostEngine(self.neighbor_job(), memory.allocate_pageable, self.base_sampler._scratch)

    def layout(self, choose_feature: ChooseFeature) -> Layout:
        layout = super().layout(choose_feature)
        # A sampler that the user gave to PyG's loader has to give that loader's bare batches.
        is_in_pygs_loader = type(self.loader).filter_fn.__module__.startswith("torch_geometric.")
        layout.follows_adjacency = self.base_sampler._is_implicit or not is_in_pygs_loader
        return layout

    def whole_batch_loader(self) -> Iterable[object]:
        self.validate()
        return self.loader_with(self.base_sampler)

    def valid_seeds(self) -> np.ndarray:
        # By the sampler's own counts, which the kernels trust, and not by the graph's.
        return self.inputs.are_valid(self.base_sampler._topology.num_nodes)

    def visits(self) -> Visits:
        if {"disjoint", "weighted"} & set(self._settings.modes):
            return super().visits()
        chances = seed_chances(self.loader, self.valid_seeds())
        batches = epoch_size(self.loader).batches
        return expected_visits(self.neighbor_job(), self.inputs, chances, batches)

    def describe(self) -> dict[str, object]:
        topology, spec, inputs = self.base_sampler._topology, self.base_sampler._spec(), self.inputs
        description: dict[str, object] = {}
        if spec.disjoint:
            description["disjoint"] = True
        if topology.is_temporal:
            seed_times = [] if inputs.time is None else [inputs.time]
            times = [*topology.times.values(), *seed_times, *topology.node_times.values()]
            description["temporal_strategy"] = "last" if spec.latest else "uniform"
            description["time checksum"] = checksum_of(times)
        if topology.weights:
            weights = (table[0] for table in topology.weights.values())
            description["weight checksum"] = checksum_of(weights)

        negatives = None
        if isinstance(inputs, LinkInputs) and inputs.negatives is not None:
            negatives = [inputs.negatives.mode.value, float(inputs.negatives.amount)]
        rows = [csc.row for csc in topology.csc.values()]
        return description | {
            "edge count": [len(row) for row in rows],
            "edge checksum": checksum_of(rows),
            "num_neighbors": spec.fanouts.tolist(),
            "replace": spec.replace,
            "subgraph_type": spec.subgraph_type,
            "neg_sampling": negatives,
            "seed checksum": checksum_of(ids for _, ids in inputs.ends()),
            **self.describe_loader(),
        }


def _sample_output(engine: HostEngine, task: Task) -> Output:
    return to_output(engine.start(task))
