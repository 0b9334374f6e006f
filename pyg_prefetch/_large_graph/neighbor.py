"""Neighbour sampling: the public `NeighborSampler`, and the algorithm of a loader with one."""

import operator
from functools import cached_property, partial
from typing import Any

import numpy as np
from torch_geometric.sampler import BaseSampler, NegativeSampling, NumNeighbors
from torch_geometric.sampler.base import SubgraphType

from .._keys import EdgeType
from .._memo import memos_of
from .._order.rng import draw_rng_seeds
from .._prefetch import memory
from .._prefetch.memory import Allocate
from .._public import PublicClass
from .graph.checks import check_one_order, check_times
from .graph.inputs import Inputs, LinkInputs, read_inputs
from .graph.pairs import finder_of
from .graph.sample import Sample, SampleSpec, Seeds
from .graph.sorting import read_topology
from .graph.times import checked_window
from .graph.topology import Topology
from .graph.view import view_of
from .host_engine import HostEngine, Scratch
from .links.exclusion import exclusion_kernel
from .links.negatives import prepare_negatives
from .links.options import (
    LinkOptions,
    LinkRules,
    describe_link_options,
    link_rules_of,
    name_our_link_loader,
    warn_if_most_edges_go,
)
from .node_link import NodeLinkSampler
from .outputs import Output, by_type, to_output
from .sampler import checksum_of
from .seeds import seeds_of
from .trials import trial_indices

_MOST_PICKS = 2**31  # more than any batch can hold, and no sum of them overflows
# The attributes that our sampler and PyG's have in common, and that a user may change.
_SHARED_SETTINGS = (
    "num_neighbors",
    "subgraph_type",
    "replace",
    "disjoint",
    "temporal_strategy",
    "keep_orig_edges",
)


class NeighborSampler(BaseSampler, metaclass=PublicClass):  # type: ignore[misc]
    """Neighbour sampling without pyg-lib, for PyG's `neighbor_sampler=` argument.

    Each batch draws one number from torch's global RNG.

    Args:
        data: A `Data`, a `HeteroData`, or a `FeatureStore` and a `GraphStore`.
        num_neighbors: How many in-neighbours a node takes in each hop, where -1 takes all. A dict
            gives a list for each edge type.
        subgraph_type: "directional" keeps the sampled edges, "bidirectional" adds their reverses,
            and "induced" has all edges between the sampled nodes.
        replace: Whether a neighbour may be drawn twice.
        disjoint: Whether each seed gets a subgraph of its own. With times it always does.
        temporal_strategy: "uniform" draws among the neighbours up to the seed's time, and "last"
            takes the latest of them.
        time_attr: The name of the nodes' or the edges' times.
        weight_attr: The name of the edges' weights, in proportion to which they are drawn.
        is_sorted: Whether `edge_index` is sorted by target already, and then by time.
        share_memory: Whether to put the sorted edges into shared memory at once, for workers.
        time_window: With `time_attr`, how long before the seed's time a neighbour's may be.

    Example:
        >>> sampler = NeighborSampler(data, [10, 5])
        >>> loader = torch_geometric.loader.NodeLoader(data, sampler, batch_size=512)
    """

    # The values of attributes that a pickle from an earlier release lacks.
    disjoint, temporal_strategy, time_attr, weight_attr = False, "uniform", None, None
    time_window: int | float | None = None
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
        time_window: int | float | None = None,
    ) -> None:
        if time_window is not None:  # before the edges are sorted, which may take long
            self.time_window = checked_window(time_window, time_attr is not None)
        graph = view_of(data)
        self._topology = read_topology(graph, time_attr, weight_attr, is_sorted, share_memory)
        check_one_order(graph)
        check_times(graph, self._topology, time_attr)
        self._scratch: list[Scratch] = []
        self.num_neighbors, self.subgraph_type = num_neighbors, SubgraphType(subgraph_type)
        self.replace, self.disjoint = replace, disjoint or self._topology.is_temporal
        self.temporal_strategy, self.time_attr = temporal_strategy, time_attr
        self.weight_attr, self.keep_orig_edges = weight_attr, False
        # This checks the settings, and compiles now and not in each worker.
        HostEngine(self._topology, self._spec(), memory.allocate_pageable, self._scratch)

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
        return self._topology.edge_permutation()

    def sample_from_nodes(self, inputs: Any) -> Output:
        """Samples the neighbours of the seed nodes in a `NodeSamplerInput`."""
        return self._sample_inputs(read_inputs(inputs))

    def sample_from_edges(
        self, inputs: Any, neg_sampling: NegativeSampling | None = None
    ) -> Output:
        """Samples the neighbours of both ends of some links, and of their negatives."""
        return self._sample_inputs(read_inputs(inputs, neg_sampling))

    def _sample_inputs(self, inputs: Inputs) -> Output:
        inputs.check_time_shape()
        topology, spec, rng_seed = self._topology, self._spec(), int(draw_rng_seeds(1)[0])
        engine = HostEngine(topology, spec, memory.allocate_pageable, self._scratch, True)
        return to_output(engine.sample(seeds_of(inputs, rng_seed, topology, spec, None)))

    def _modes(self) -> list[str]:
        return modes_of(self, self._topology.is_temporal, bool(self._topology.weights))

    def _spec(self) -> SampleSpec:
        """The sampler's attributes as they are now, checked."""
        if self.temporal_strategy not in ("uniform", "last"):
            raise ValueError(
                f"temporal_strategy must be 'uniform' or 'last', got {self.temporal_strategy!r}"
            )
        if reason := why_not_built_in(self, self._modes()):
            raise ValueError(reason)
        window = self.time_window
        if window is not None:
            window = checked_window(window, self._topology.is_temporal)
        return SampleSpec(
            self._fanouts,
            bool(self.replace),
            SubgraphType(self.subgraph_type).value,
            self.keep_orig_edges,
            bool(self.disjoint or self._topology.is_temporal),
            latest=self.temporal_strategy == "last",
            time_window=window,
        )

    def __getattr__(self, name: str) -> Any:
        """An attribute of PyG's sampler that this one replaces, which a loader's code may read."""
        if name.startswith("_") or "_replaces" not in vars(self):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(vars(self)["_replaces"], name)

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
            topology = Topology.from_state(state["_topology"])
        self.__dict__.update(state, _topology=topology)


def implicit_sampler(data: object, num_neighbors: object, **options: Any) -> NeighborSampler:
    """The sampler that our loader classes make when they are given no `neighbor_sampler`.

    It is marked as not the user's own choice, so the wrapper may run it on threads in place of the
    loader's workers.
    """
    sampler = NeighborSampler(data, num_neighbors, **options)
    sampler._is_implicit = True
    return sampler


def copy_of_pyg(theirs: object, topology: Topology, scratch: list[Scratch]) -> NeighborSampler:
    """A built-in sampler with the present settings of PyG's sampler `theirs`, to replace it."""
    sampler = NeighborSampler.__new__(NeighborSampler)
    sampler._topology, sampler._scratch, sampler._is_implicit = topology, scratch, True
    sampler.__dict__["_replaces"] = theirs
    for name in _SHARED_SETTINGS:
        setattr(sampler, name, getattr(theirs, name))
    return sampler


class Neighbors(NodeLinkSampler):
    """The algorithm of a loader that holds our `NeighborSampler`."""

    @cached_property
    def built_in(self) -> NeighborSampler:
        return self.base_sampler  # type: ignore[no-any-return]

    @cached_property
    def topology(self) -> Topology:  # type: ignore[override]
        return self.built_in._topology

    @cached_property
    def modes(self) -> list[str]:
        return self.built_in._modes()

    @cached_property
    def spec(self) -> SampleSpec:
        return self.built_in._spec()

    @cached_property
    def rules(self) -> LinkRules | None:
        """What `exclude_seed_edges` and `true_negatives` ask for, if the loader has them."""
        return link_rules_of(self.loader, self.topology)

    def seeds(self, inputs: Inputs, rng_seed: int) -> Seeds:
        """The nodes to start from. For links, it draws the negatives."""
        if self.is_trial and isinstance(inputs, LinkInputs) and inputs.has_own_negatives:
            theirs: NegativeSampling = inputs.negatives  # which would draw from the user's RNGs
            inputs.negatives = NegativeSampling(theirs.mode, theirs.amount)
        return seeds_of(inputs, rng_seed, self.topology, self.spec, self.rules)

    def sample_inputs(
        self, inputs: Inputs, rng_seed: int, allocate: Allocate, gives_positions: bool = False
    ) -> Sample:
        scratch = self.built_in._scratch
        engine = HostEngine(self.topology, self.spec, allocate, scratch, gives_positions)
        return engine.sample(self.seeds(inputs, rng_seed))

    def describe(self) -> dict[str, object]:
        topology, spec, inputs = self.topology, self.spec, self.inputs
        description: dict[str, object] = {"disjoint": True} if spec.disjoint else {}
        if topology.is_temporal:
            seed_times = [] if inputs.time is None else [inputs.time]
            times = [*topology.times.values(), *seed_times, *topology.node_times.values()]
            description["temporal_strategy"] = "last" if spec.latest else "uniform"
            description["time checksum"] = checksum_of(times)
        if spec.time_window is not None:
            description["time_window"] = spec.time_window
        description |= describe_link_options(self.loader, topology)
        if topology.weights:
            weights = (table[0] for table in topology.weights.values())
            description["weight checksum"] = checksum_of(weights)

        negatives = None
        if isinstance(inputs, LinkInputs) and inputs.negatives is not None:
            negatives = [inputs.negatives.mode.value, float(inputs.negatives.amount)]
        return description | {
            "num_neighbors": spec.fanouts.tolist(),
            "replace": spec.replace,
            "subgraph_type": spec.subgraph_type,
            "neg_sampling": negatives,
            "seed checksum": checksum_of(ids for _, ids in inputs.ends()),
        }

    def has_hops(self) -> bool:
        return bool(fanouts_of(self.base_sampler))

    def removes_links(self) -> bool:
        rules = self.rules if isinstance(self.loader, LinkOptions) else None
        return rules is not None and rules.removal is not None

    def draws_as_bare(self) -> bool:
        """Whether the user has passed our sampler to the loader, and expects its bare batches."""
        return type(self.base_sampler) is NeighborSampler and not self.base_sampler._is_implicit

    def is_users_choice(self) -> bool:
        return self.draws_as_bare() or super().is_users_choice()

    def start_epoch(self) -> None:
        """Also makes what all batches need, now and not in each thread or worker."""
        super().start_epoch()
        topology, spec, rules, links = self.topology, self.spec, self.rules, self.inputs
        HostEngine(topology, spec, memory.allocate_pageable, [])
        if not isinstance(links, LinkInputs):
            return
        if rules is not None and rules.removal is not None:
            exclusion_kernel(spec)
            finder_of(topology, links.input_type)
        prepare_negatives(links, topology, rules is not None and rules.known_links is not None)
        memos_of(self.loader).get("advice", None, partial(self._warn_of_poor_learning, links))

    def _warn_of_poor_learning(self, links: LinkInputs) -> None:
        if self.rules is None:
            name_our_link_loader(self.loader, self.graph, self.topology, links)
        elif self.rules.removal is not None and not self.spec.disjoint:
            warn_if_most_edges_go(self.topology, links, self.rules.removal, trial_indices(self, 4))


def modes_of(sampler: Any, is_temporal: bool, is_weighted: bool) -> list[str]:
    """The ways in which a neighbour sampler, ours or PyG's, departs from plain uniform sampling."""
    subgraph_type = SubgraphType(sampler.subgraph_type).value
    is_on = {
        "temporal": is_temporal,
        "disjoint": sampler.disjoint,
        "weighted": is_weighted,
        subgraph_type: subgraph_type != "directional",
    }
    return [mode for mode in is_on if is_on[mode]]


def fanouts_of(sampler: Any) -> list[int]:
    """A neighbour sampler's fan-outs, of all edge types and hops."""
    wanted = sampler.num_neighbors
    lists = *by_type(wanted.values).values(), wanted.default or []
    return [fanout for fanouts in lists for fanout in fanouts]


def why_not_built_in(sampler: Any, modes: list[str]) -> str:
    """Why the built-in sampler cannot sample with the settings of `sampler`, if it cannot."""
    if getattr(sampler, "sample_direction", "forward") != "forward":
        return (
            "the built-in sampler does not do sample_direction='backward'. PyG's own sampler does, "
            "with pyg-lib: see "
            "https://pytorch-geometric.readthedocs.io/en/latest/install/installation.html"
        )
    if "induced" in modes and {"disjoint", "temporal"} & set(modes):
        return "subgraph_type='induced' cannot be combined with disjoint or temporal sampling"
    return ""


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
