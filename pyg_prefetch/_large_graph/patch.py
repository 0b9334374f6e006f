"""`patch_pyg`, which gives the built-in sampler to the loaders that other libraries build.

Libraries have long since imported PyG's class by name, so that class itself has to change. Only its
`__init__` is replaced. The new one moves each instance into a subclass, `PatchedSampler`, which
passes `isinstance`, has all of PyG's attributes, and samples with our kernel. Since the behaviour
belongs to the instance's class, it survives a copy, a pickle, a spawned worker and the patch's end.
"""

import functools
import inspect
import warnings
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from typing import Any, SupportsIndex

from torch_geometric import sampler as pyg
from torch_geometric.sampler.base import SubgraphType

from .._internals import SAMPLER_METHODS
from .graph.checks import (
    check_attributes,
    check_edges,
    check_new_weights,
    check_sorted_graph,
    check_times,
)
from .graph.edits import EditWatch
from .graph.sorting import sorted_arrays_in, sorted_graph_in
from .graph.topology import Topology
from .graph.view import view_of
from .host_engine import Scratch
from .neighbor import NeighborSampler, copy_of_pyg, why_not_built_in
from .node_link import is_unchanged
from .outputs import Output, by_type

_SIGNATURE = inspect.signature(pyg.NeighborSampler.__init__)
# The attributes in which PyG's sampler holds the graph, each as a tensor or as a dict of them.
_ARRAY_NAMES = (
    "colptr",
    "colptr_dict",
    "row",
    "row_dict",
    "perm",
    "node_time",
    "edge_time",
    "edge_weight",
)

# The `__init__` of the patch that is in force, if one is.
_active_inits: list[Callable[..., None]] = []
# For each patched sampler, its graph and what notices changes in it.
_watches: weakref.WeakKeyDictionary[Any, tuple[weakref.ref[Any], EditWatch]]
_watches = weakref.WeakKeyDictionary()


def patch_pyg() -> AbstractContextManager[object]:
    """Makes PyG's own `NeighborSampler` use the built-in sampler, so that it needs no back end.

    It applies to the samplers that are built from now on, whoever builds them, and whatever was
    imported before. Backward sampling, and subclasses that sample in their own way, are left alone.

    Returns:
        A context manager that undoes this call when it exits. If PyG was patched already, the call
        did nothing, and so there is nothing to undo.

    Example:
        >>> with patch_pyg():
        ...     loader = torch_geometric.loader.NeighborLoader(data, [10, 5])
    """
    undo = ExitStack()
    if _active_inits:
        return undo
    original_init = pyg.NeighborSampler.__init__

    @functools.wraps(original_init)  # Lightning's data modules read the signature
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        if init in _active_inits and _can_patch(self, _bind(self, *args, **kwargs)):
            self.__class__ = _patched_class(self.__class__)
            PatchedSampler.__init__(self, *args, **kwargs)
        else:
            original_init(self, *args, **kwargs)

    def restore() -> None:
        _active_inits.clear()
        if pyg.NeighborSampler.__init__ is init:  # else another patch wraps ours, and has to stay
            pyg.NeighborSampler.__init__ = original_init

    _active_inits.append(init)
    pyg.NeighborSampler.__init__ = init
    undo.callback(restore)
    return undo


def _bind(*args: Any, **kwargs: Any) -> dict[str, Any]:
    """The arguments of a call of PyG's `__init__` by name, with its defaults."""
    bound = _SIGNATURE.bind(*args, **kwargs)
    bound.apply_defaults()
    return bound.arguments


def _can_patch(sampler: object, arguments: dict[str, Any]) -> bool:
    """Whether the sampler would sample forward, and with PyG's own methods."""
    return arguments["sample_direction"] == "forward" and all(
        getattr(type(sampler), name) is getattr(pyg.NeighborSampler, name)
        for name in SAMPLER_METHODS
    )


@dataclass
class _Prepared:
    """What the built-in sampler needs of a `PatchedSampler`, kept between batches."""

    arrays: list[object]  # those of PyG's sampler, from which `topology` was made
    topology: Topology
    scratch: list[Scratch] = field(default_factory=list)

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "scratch": []}


class PatchedSampler(pyg.NeighborSampler):  # type: ignore[misc]
    """PyG's `NeighborSampler` as it is built after `patch_pyg`: it uses the built-in sampler."""

    unpatched_class: type = pyg.NeighborSampler

    # Lightning's data modules find the sampler's options by its class's signature.
    @functools.wraps(pyg.NeighborSampler.__init__, assigned=())  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        from .._kernels.sample import sampling_kernel

        arguments = _bind(self, *args, **kwargs)
        graph = view_of(arguments["data"])
        check_edges(graph)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* without a 'pyg-lib' installation")
            try:
                super().__init__(*args, **kwargs)
            except ImportError as error:
                if "pyg-lib" not in str(error) or not hasattr(self, "perm"):
                    raise
                self._take_settings(arguments)
        if self.sample_direction != "forward":  # only if this class was called directly
            raise ValueError(why_not_built_in(self, []))

        sorted_graph = sorted_graph_in(self, graph)
        check_sorted_graph(graph, sorted_graph, arguments["time_attr"], arguments["weight_attr"])
        topology = Topology(sorted_graph)
        check_times(graph, topology, arguments["time_attr"])
        check_attributes(graph)
        if not graph.is_behind_user_code:
            watch = EditWatch(graph, topology, {"times": arguments["time_attr"]}, may_differ=False)
            _watches[self] = weakref.ref(graph.data), watch
        self._prepared = _Prepared(self._graph_arrays(), topology)
        # Compiled now, and not in each worker.
        sampling_kernel(bool(self.disjoint), topology.is_temporal, bool(topology.weights))

    def _take_settings(self, arguments: dict[str, Any]) -> None:
        """Finishes PyG's `__init__`, which asks for pyg-lib on seeing edge times or weights.

        By then it has sorted the graph, and only these settings are missing.
        """
        for name in ("num_neighbors", "replace", "disjoint", "temporal_strategy"):
            setattr(self, name, arguments[name])
        is_induced = not arguments.get("directed", True)  # PyG's old way to say it
        self.subgraph_type = SubgraphType("induced" if is_induced else arguments["subgraph_type"])
        self.keep_orig_edges = False

    def sample_from_nodes(self, inputs: Any) -> Output:
        return self._stand_in().sample_from_nodes(inputs)

    def sample_from_edges(
        self, inputs: Any, neg_sampling: pyg.NegativeSampling | None = None
    ) -> Output:
        return self._stand_in().sample_from_edges(inputs, neg_sampling)

    @property
    def edge_permutation(self) -> Any:
        """The id of the edge at each position that an output's `edge` may name.

        PyG's `perm` would miss that we sort the edges of an `adj_t` by time.
        """
        return self.current_topology().edge_permutation()

    def current_topology(self) -> Topology:
        return self._current().topology

    def _stand_in(self) -> NeighborSampler:
        """A built-in sampler with the settings that this one has now."""
        data, watch = _watches.get(self, (None, None))
        if data is not None and watch is not None and data() is not None:
            watch.check(view_of(data()))
        prepared = self._current()
        return copy_of_pyg(self, prepared.topology, prepared.scratch)

    def _current(self) -> _Prepared:
        """The topology and scratch space, remade if an array like `edge_weight` was replaced."""
        prepared, arrays = self._prepared, self._graph_arrays()
        if list(map(id, arrays)) != list(map(id, prepared.arrays)):
            earlier = prepared.topology
            sorted_graph = sorted_arrays_in(self, earlier.num_nodes, earlier.edge_types)
            check_new_weights(sorted_graph, "edge_weight")
            prepared = self._prepared = _Prepared(arrays, Topology(sorted_graph))
        return prepared

    def _graph_arrays(self) -> list[object]:
        """Every tensor in which PyG's sampler holds the graph."""
        arrays: list[object] = []
        for name in _ARRAY_NAMES:
            if (part := getattr(self, name, None)) is not None:
                arrays += by_type(part).values()
        return arrays

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        # A class from `_patched_class` cannot be found by name, so a pickle says how to make it.
        make, arguments, *state = super().__reduce_ex__(protocol)
        if type(self).__reduce__ is object.__reduce__:
            return _blank_sampler, (self.unpatched_class,), *state
        make = self.unpatched_class if make is type(self) else make
        return _rebuilt_sampler, (make, arguments), *state


@functools.cache
def _patched_class(cls: type) -> type[PatchedSampler]:
    """The class that an instance of `cls`, which is PyG's sampler or a subclass, is moved into.

    It has the name of `cls`, which PyG's messages show and some code tests.
    """
    bases = (PatchedSampler,) if cls is pyg.NeighborSampler else (cls, PatchedSampler)
    return type(cls.__name__, bases, {"unpatched_class": cls, "__module__": __name__})


def _blank_sampler(cls: type) -> PatchedSampler:
    """An instance for a pickle to fill. Pickles name this function, so it must not move."""
    return object.__new__(_patched_class(cls))


def _rebuilt_sampler(make: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    """The sampler that a subclass's own `__reduce__` describes. Pickles name this function too."""
    with patch_pyg():  # the process that loads the pickle may have no patch in force
        return make(*arguments)


def is_patched(sampler: object) -> bool:
    """Whether it is a `PatchedSampler` with none of its sampling methods replaced."""
    if not isinstance(sampler, PatchedSampler):
        return False
    return is_unchanged(sampler, _patched_class(sampler.unpatched_class))
