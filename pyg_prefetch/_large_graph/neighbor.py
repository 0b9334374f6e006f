"""Neighbour sampling: the public `NeighborSampler`, and the `Sampler` that the wrapper finds.

The *link options* are two that only our link loader has. `exclude_seed_edges` removes the edges
between a batch's scored pairs, and `true_negatives` redraws the negatives that are real links. A
*mode* is a departure from plain uniform sampling, such as "disjoint" or "weighted".
"""

from collections.abc import Iterable
from functools import cached_property, partial
from typing import Any

import numpy as np
from torch import Tensor
from torch_geometric.sampler import BaseSampler, NegativeSampling, NumNeighbors
from torch_geometric.sampler.base import SubgraphType

from .._facts import SamplerFacts
from .._memo import memos_of
from .._order.rng import draw_rng_seeds
from .._prefetch import memory
from .._prefetch.memory import Allocate
from .._refusal import Refusal
from .engine import Engine
from .graph.checks import check_one_order, check_pyg_keeps_edge_order, check_times
from .graph.inputs import Inputs, LinkInputs, read_inputs
from .graph.pairs import finder_of
from .graph.sample import SampleSpec, Task
from .graph.sorting import read_topology
from .graph.times import checked_window
from .graph.topology import Topology
from .graph.view import GraphView, view_of
from .host_engine import HostEngine, NeighborJob, Scratch
from .links.exclusion import exclusion_kernel
from .links.negatives import prepare_negatives
from .links.options import (
    LinkRules,
    describe_link_options,
    link_rules_of,
    name_our_link_loader,
    warn_if_most_edges_go,
)
from .neighbor_settings import NeighborSettings, fanout_table
from .node_link import NodeLinkSampler, base_sampler_of, is_unchanged
from .outputs import Output, by_type, sample_as_output, to_output
from .sampler import Visits, checksum_of
from .seeds import SeedDrawer, seeds_of
from .trials import epoch_size, seed_chances
from .visits import expected_visits

_NO_INDICES = np.empty(0, np.int64)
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

    Args:
        time_window: With `time_attr`, how long before the seed's time a neighbour's may be.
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
        self._engine(self._spec())  # checks the settings, and compiles now and not in each worker

    @property
    def num_neighbors(self) -> NumNeighbors:
        """The fan-out of each hop. It may be changed between batches."""
        return self._num_neighbors

    @num_neighbors.setter
    def num_neighbors(self, value: Any) -> None:
        value = value if isinstance(value, NumNeighbors) else NumNeighbors(value)
        self._fanouts = fanout_table(value, self._topology.edge_types)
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

    def _sample_inputs(self, inputs: Inputs, rules: LinkRules | None = None) -> Output:
        """Samples one batch, with an RNG seed from torch's global RNG."""
        inputs.check_time_shape()
        spec, rng_seed = self._spec(), int(draw_rng_seeds(1)[0])
        seeds = seeds_of(inputs, rng_seed, self._topology, spec, rules)
        return to_output(self._engine(spec).start(Task(_NO_INDICES, rng_seed, seeds=seeds)))

    def _engine(self, spec: SampleSpec) -> HostEngine:
        """An engine whose edges are positions in the sorted graph, as PyG's loaders expect."""
        job = NeighborJob(self._topology, spec)
        return HostEngine(job, memory.allocate_pageable, self._scratch, gives_positions=True)

    def _is_disjoint(self) -> bool:
        """Whether each seed gets a subgraph of its own, as it always does with times."""
        return bool(self.disjoint or self._topology.is_temporal)

    def _settings(self) -> NeighborSettings:
        """A reader of the sampler's present modes and fan-outs."""
        return NeighborSettings(self, self._topology.is_temporal, bool(self._topology.weights))

    def _spec(self) -> SampleSpec:
        """The sampler's attributes as they are now, checked."""
        if self.temporal_strategy not in ("uniform", "last"):
            raise ValueError(
                f"temporal_strategy must be 'uniform' or 'last', got {self.temporal_strategy!r}"
            )
        if (refusal := self._settings().refusal()) is not None:
            raise ValueError(str(refusal))
        window = self.time_window
        if window is not None:
            window = checked_window(window, self._topology.is_temporal)
        return SampleSpec(
            self._fanouts,
            bool(self.replace),
            SubgraphType(self.subgraph_type).value,
            self.keep_orig_edges,
            self._is_disjoint(),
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


def sample_links(loader: Any, index: Tensor | list[int]) -> Output:
    """Samples the links at `index` for a bare link loader that has a link option on."""
    sampler: NeighborSampler = loader.link_sampler
    inputs = read_inputs(loader.input_data[index], loader.neg_sampling)
    return sampler._sample_inputs(inputs, link_rules_of(loader, sampler._topology))


def copy_of_pyg(theirs: object, topology: Topology, scratch: list[Scratch]) -> NeighborSampler:
    """A built-in sampler with the present settings of PyG's sampler `theirs`, to replace it."""
    sampler = NeighborSampler.__new__(NeighborSampler)
    sampler._topology, sampler._scratch, sampler._is_implicit = topology, scratch, True
    sampler.__dict__["_replaces"] = theirs
    for name in _SHARED_SETTINGS:
        setattr(sampler, name, getattr(theirs, name))
    return sampler


class BuiltInNeighbors(NodeLinkSampler):
    """The built-in `NeighborSampler`: a loader's own, or one that stands in for PyG's."""

    base_sampler: NeighborSampler

    @classmethod
    def serves(cls, loader: object) -> bool:
        """Whether `loader` holds our `NeighborSampler`, and not a subclass of it."""
        return is_unchanged(base_sampler_of(loader), NeighborSampler)

    @cached_property
    def _settings(self) -> NeighborSettings:
        """A reader of the sampler's modes and fan-outs."""
        return self.base_sampler._settings()

    @cached_property
    def _rules(self) -> LinkRules | None:
        """What `exclude_seed_edges` and `true_negatives` ask for, or None if both are off."""
        return link_rules_of(self.loader, self.base_sampler._topology)

    def facts(self) -> SamplerFacts:
        """Tells the decision what the modes, the fan-outs and the link options allow."""
        device_refusal = self._settings.device_refusal()
        if self._rules is not None and self._rules.removal is not None:
            cause = "leaving the links out of their batch runs on the host engine only"
            remedy = "Hold the links out of the graph, or pass exclude_seed_edges=False"
            device_refusal = device_refusal or Refusal(cause, remedy)
        facts = SamplerFacts(
            is_users_choice=not self.base_sampler._is_implicit,
            device_refusal=device_refusal,
            pad_refusal=self._settings.pad_refusal(),
            estimated_batch_bytes=self._settings.estimated_batch_bytes(self),
        )
        return self.with_loader_facts(facts)

    def validate(self) -> None:
        """Checks the inputs, and prepares what the link options and the negatives need."""
        super().validate()
        # What all batches need is made now, and not by each thread or worker.
        if self._rules is not None and self._rules.removal is not None:
            exclusion_kernel(self.base_sampler._spec())
            finder_of(self.topology(), self.inputs.input_type)
        if isinstance(self.inputs, LinkInputs):
            redraws = self._rules is not None and self._rules.known_links is not None
            prepare_negatives(self.inputs, self.base_sampler._topology, redraws)

    def advise(self) -> None:
        super().advise()
        if isinstance(self.inputs, LinkInputs):
            memos_of(self.loader).get("advice", None, partial(self._advise_on_links, self.inputs))

    def _advise_on_links(self, links: LinkInputs) -> None:
        topology, rules = self.topology(), self._rules
        if rules is None:
            name_our_link_loader(self.loader, self.graph, topology, links)
        elif rules.removal is not None and not self.base_sampler._is_disjoint():
            batches = [task.indices for task in self.trial_tasks(4)]
            warn_if_most_edges_go(topology, links, rules.removal, batches)

    def check_graph(self) -> None:
        """Does nothing, since the sampler checked its graph when it was made."""

    def has_hops(self) -> bool:
        """Whether there is a fan-out. If so, seeds that no edge type leads to get a warning."""
        return bool(self._settings.fanouts)

    def topology(self) -> Topology:
        return self.base_sampler._topology

    def read_graph(self) -> GraphView:
        return view_of(self.loader.data, self.loader.custom_cls, self.topology().edge_counts)

    def is_users_choice(self) -> bool:
        return not self.base_sampler._is_implicit or super().is_users_choice()

    def tensors(self) -> list[Tensor]:
        """The seeds and the topology's arrays, which are guarded against pickling while read."""
        return super().tensors() + self.base_sampler._topology.tensors()

    def neighbor_job(self) -> NeighborJob:
        """What engines and padding need: the topology, the settings, and how to get seeds."""
        topology, spec = self.base_sampler._topology, self.base_sampler._spec()
        return NeighborJob(topology, spec, SeedDrawer(self.inputs, topology, spec, self._rules))

    def engine(self, allocate: Allocate) -> Engine[Any]:
        """The host engine, inside one that runs `transform_sampler_output` if there is one."""
        job, scratch = self.neighbor_job(), self.base_sampler._scratch
        if self.loader.transform_sampler_output is None:
            return HostEngine(job, allocate, scratch)
        # The hook expects what PyG's samplers give.
        engine = HostEngine(job, memory.allocate_pageable, scratch, gives_positions=True)
        return self.engine_with_hook(partial(sample_as_output, engine), allocate)

    def trial_engine(self) -> Engine[Any]:
        """The host engine for trial batches, without the loader's `transform_sampler_output`."""
        return HostEngine(self.neighbor_job(), memory.allocate_pageable, self.base_sampler._scratch)

    def whole_batch_loader(self) -> Iterable[object]:
        """The loader for the ordinary path, or a copy that has this sampler in place of PyG's."""
        self.validate()
        if not hasattr(self.loader, "_node_link_sampler"):  # so PyG's code reads the graph
            check_pyg_keeps_edge_order(self.graph)
        return self.loader_with(self.base_sampler)

    def valid_seeds(self) -> np.ndarray:
        """Which seeds are in range, and have their time and label. Trial batches use only those."""
        # By the sampler's own counts, which the kernels trust, and not by the graph's.
        return self.inputs.are_valid(self.base_sampler._topology.num_nodes)

    def visits(self) -> Visits:
        """How often an epoch asks for each node, by which the feature cache ranks them.

        It is calculated for uniform sampling, and counted in trial batches otherwise.
        """
        if {"disjoint", "weighted"} & set(self._settings.modes):
            return super().visits()
        chances = seed_chances(self.loader, self.valid_seeds())
        batches = epoch_size(self.loader).batches
        return expected_visits(self.neighbor_job(), self.inputs, chances, batches)

    def describe(self) -> dict[str, object]:
        """The settings and checksums that must be equal for a saved epoch position to apply."""
        topology, spec, inputs = self.base_sampler._topology, self.base_sampler._spec(), self.inputs
        description: dict[str, object] = {}
        if spec.disjoint:
            description["disjoint"] = True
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
