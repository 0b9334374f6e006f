"""Works out from one graph how PyG would join graphs like it, and finds their values.

We then handle an attribute of all a batch's graphs in a few calls, where PyG asks each in turn.
"""

import functools
import operator
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.data.storage import N_KEYS, NodeStorage

from .. import _internals as internals
from .._keys import Slot, StoreKey, end_types
from .._order import rng as _rng
from .._source import Unsupported
from .items import AnyGraph, attributes_of, is_ordinary_tensor, overrides
from .join import AttributeRule, AttributeValues, JoinMethod, Selection

# The methods of a graph's class that decide how it is joined. A notebook may replace them.
join_methods_of = operator.attrgetter("__inc__", "__cat_dim__", "num_nodes", "stores_as")

_requires_grad = operator.attrgetter("requires_grad")
_traits_of = operator.attrgetter(
    "dtype", "ndim", "is_cpu", "layout", "requires_grad", "is_quantized", "is_nested"
)


class Schema:
    """How a batch that starts with `graph` is joined. As in PyG, the first graph decides.

    The constructor raises `Unsupported` if only PyG can join such graphs.
    """

    def __init__(self, graph: AnyGraph, follow_batch: list[str], exclude_keys: list[str]) -> None:
        self.graph_class = type(graph)
        check_graph_class(self.graph_class)
        stores = internals.keyed_stores(graph)
        # All graphs of a batch must have these attributes, the excluded ones too.
        self.names = {key: tuple(internals.contents(store)) for key, store in stores.items()}
        self.rules = []
        for (key, name), value in attributes_of(graph).items():
            if name in exclude_keys or name == "ptr":  # PyG never joins a `ptr`
                continue
            if is_ordinary_tensor(value):
                method, dim = tensor_method(graph, stores[key], name, value)
                dtype = value.dtype
            else:
                method, dim, dtype = non_tensor_method(name, value), 0, None
            self.rules.append(AttributeRule((key, name), method, dim, dtype, name in follow_batch))

        # The stores that get a `batch` and a `ptr` vector.
        self.node_stores = [
            key
            for key, store in stores.items()
            if isinstance(store, NodeStorage) and store.can_infer_num_nodes
        ]
        self.node_count_sources = self._find_node_count_sources()
        self.node_indices = self._find_node_indices()
        self._blank: AnyGraph = None

    def select(self, graphs: list[AnyGraph]) -> Selection:
        """Collects the values of `graphs`. Raises `Unsupported` unless all fit this schema."""
        contents, attributes = self.contents_of(graphs), {}
        # Attributes of equal sizes share one array, so that joining sums it up only once.
        size_arrays: dict[tuple[int, ...], np.ndarray] = {}
        for rule in self.rules:
            (key, name), dim = rule.slot, rule.dim
            values = list(map(operator.itemgetter(name), contents[key]))
            check_values(rule, values)
            if rule.method == "concatenate":
                sizes = tuple([value.shape[dim] for value in values])
            else:
                sizes = (1,) * len(values)
            if sizes not in size_arrays:
                size_arrays[sizes] = np.array(sizes, np.int64)
            attributes[key, name] = AttributeValues(size_arrays[sizes], values)

        if self.node_count_sources is None:
            node_counts = self.ask_node_counts(graphs)
        else:
            node_counts = default_node_counts(self.node_count_sources, attributes)
        if self.node_indices is None:
            increments = self.ask_increments(graphs, contents)
        else:
            increments = default_increments(self.node_indices, node_counts)
        batch = self.empty_batch(graphs[0])
        return Selection(self.rules, len(graphs), attributes, node_counts, increments, batch)

    def contents_of(self, graphs: list[AnyGraph]) -> dict[StoreKey, list[Any]]:
        """Returns each graph's dict of attributes, having checked that all have the same names."""
        if set(map(type, graphs)) != {self.graph_class}:
            raise Unsupported("the graphs are of different classes")
        contents = internals.contents_of_all(graphs)
        for key, names in self.names.items():
            if set(map(tuple, contents.get(key, ()))) != {names}:
                raise Unsupported("the graphs have different attributes, or in different orders")
        return contents

    def ask_node_counts(self, graphs: list[AnyGraph]) -> dict[StoreKey, np.ndarray]:
        stores = internals.stores_of_all(graphs)
        return {
            key: _as_int64([store.num_nodes or 0 for store in stores[key]], "num_nodes")
            for key in self.node_stores
        }

    def ask_increments(
        self, graphs: list[AnyGraph], contents: dict[StoreKey, list[Any]]
    ) -> dict[Slot, np.ndarray]:
        stores, increments = internals.stores_of_all(graphs), {}
        methods = [graph.__inc__ for graph in graphs]
        for rule in self.rules:
            key, name = rule.slot
            if rule.method == "list" or name == "num_nodes":
                continue
            values = [mapping[name] for mapping in contents[key]]
            if rule.method == "stack":
                values = [value.unsqueeze(0) for value in values]
            calls = zip(methods, values, stores[key], strict=True)
            answers = [method(name, value, store) for method, value, store in calls]
            increments[key, name] = _as_int64(answers, f"__inc__ of {name!r}")
        return increments

    def empty_batch(self, first_graph: AnyGraph) -> AnyGraph:
        """Returns a new `Batch` of the right class, to be filled. Copying one is the fastest."""
        if overrides(self.graph_class, "__init__"):  # copies would share whatever that has made
            return internals.blank_batch(self.graph_class).stores_as(first_graph)
        if self._blank is None:
            self._blank = internals.blank_batch(self.graph_class).stores_as(first_graph)
        return internals.shallow_copy(self._blank)[0]

    def _find_node_count_sources(self) -> list[Slot] | None:
        """The attribute that gives each store its `num_nodes`, or None if graphs must be asked."""
        if overrides(self.graph_class, "__cat_dim__"):
            return None
        methods = {rule.slot: rule.method for rule in self.rules}
        sources = []
        for key in self.node_stores:
            # In the order in which PyG looks.
            candidates = [name for name in self.names[key] if name == "num_nodes"]
            candidates += [name for name in self.names[key] if name in N_KEYS]
            candidates += [name for name in self.names[key] if "node" in name]
            if not candidates:
                return None
            source = key, candidates[0]
            usable_method = "numbers" if candidates[0] == "num_nodes" else "concatenate"
            if methods.get(source) != usable_method:
                return None
            sources.append(source)
        return sources

    def _find_node_indices(self) -> list[Slot] | None:
        """The attributes that `__inc__` shifts by node counts, or None if graphs must be asked."""
        has_own_rules = any(overrides(self.graph_class, name) for name in ("__inc__", "num_nodes"))
        if has_own_rules or self.node_count_sources is None:
            return None
        indices = []
        for key, name in (rule.slot for rule in self.rules if rule.method != "list"):
            if "batch" in name:  # PyG shifts these by their own largest value
                return None
            if issubclass(self.graph_class, Data):
                is_index = "index" in name or name == "face"
            else:
                is_index = "index" in name and isinstance(key, tuple)
            if is_index:
                if not set(end_types(key)) <= set(self.node_stores):
                    return None
                indices.append((key, name))
        return indices


def default_node_counts(
    sources: list[Slot], attributes: dict[Slot, AttributeValues]
) -> dict[StoreKey, np.ndarray]:
    """Reads each graph's node counts off the attributes that PyG would infer them from."""
    node_counts = {}
    for key, name in sources:
        attribute = attributes[key, name]
        node_counts[key] = (
            _as_int64(attribute.values, name) if name == "num_nodes" else attribute.sizes
        )
    return node_counts


def default_increments(
    node_indices: list[Slot], node_counts: dict[StoreKey, np.ndarray]
) -> dict[Slot, np.ndarray]:
    """Works out what PyG's own `__inc__` gives, for all graphs at once."""
    increments: dict[Slot, np.ndarray] = {}
    for key, name in node_indices:
        if key is None:
            increments[key, name] = node_counts[None]
        else:  # one for the row of sources, and one for the row of targets
            both_ends = [node_counts[end] for end in end_types(key)]
            increments[key, name] = np.stack(both_ends, axis=1)[:, :, None]
    return increments


def _as_int64(answers: list[Any], question: str) -> np.ndarray:
    if isinstance(answers[0], Tensor):
        array = torch.stack(answers).numpy(force=True)
    else:
        array = np.array(answers, np.int64 if set(map(type, answers)) == {int} else None)
    if array.dtype != np.int64:
        raise Unsupported(f"the graphs' {question} is {array.dtype}, not int64")
    return array


def check_values(rule: AttributeRule, values: list[Any]) -> None:
    """Raises `Unsupported` unless PyG would join these values as `rule` says."""
    _, name = rule.slot
    if rule.dtype is None:  # PyG goes by the first value, and by what is first inside a list
        if non_tensor_method(name, values[0]) != rule.method:
            raise Unsupported(f"the graphs' {name!r} differ in type")
    elif set(map(type, values)) != {Tensor} or any(map(_requires_grad, values)):
        raise Unsupported(f"the graphs' {name!r} is not always a tensor without a gradient")
    elif rule.method == "stack" and len({value.shape for value in values}) > 1:
        raise Unsupported(f"the graphs' {name!r} differ in shape")


def schema_key(graph: AnyGraph) -> Hashable:
    """Returns all that a graph's `Schema` depends on, which is much quicker to find."""
    parts: list[object] = [type(graph), join_methods_of(type(graph)), own_cat_dims(graph)]
    for key, store in internals.keyed_stores(graph).items():
        values = internals.contents(store)
        parts += key, tuple(values)
        parts += [_traits_of(v) if type(v) is Tensor else type(v) for v in values.values()]
    return tuple(parts)


def own_cat_dims(graph: AnyGraph) -> object:
    """What a class's own `__cat_dim__` says of each tensor. It may differ from graph to graph."""
    if not overrides(type(graph), "__cat_dim__"):
        return None
    stores = internals.keyed_stores(graph)
    return tuple(
        tensor_method(graph, stores[key], name, value)
        for (key, name), value in attributes_of(graph).items()
        if is_ordinary_tensor(value)
    )


def tensor_method(graph: AnyGraph, store: Any, name: str, value: Tensor) -> tuple[JoinMethod, int]:
    """Says whether PyG concatenates or stacks tensors like `value`, and along which dimension."""
    dim = graph.__cat_dim__(name, value, store)
    if dim is None or value.ndim == 0:
        return "stack", 0
    return "concatenate", int(dim)


def non_tensor_method(name: str, value: object) -> JoinMethod:
    """Says how PyG joins a value that is no ordinary tensor, or raises if it is a special one."""
    if isinstance(value, (int, float)):
        return "numbers"
    if type(value) is Tensor:
        raise Unsupported(f"the graphs' {name!r} is learned, sparse or on a device")
    first_element = value[0] if isinstance(value, (list, tuple)) and value else value
    is_tensor_like = hasattr(first_element, "to")
    if is_tensor_like or isinstance(value, Mapping):
        raise Unsupported(f"the graphs' {name!r} is of type {type(value).__name__}")
    return "list"


def check_graph_class(graph_class: type) -> None:
    """Raises `Unsupported` if it would matter that we make other graph objects than PyG does."""
    for name in ("stores_as", "__copy__"):
        if overrides(graph_class, name):
            raise Unsupported(f"{graph_class.__name__} has a {name} of its own")
    if overrides(graph_class, "__init__") and _constructor_draws(graph_class):
        raise Unsupported("the graphs' constructor draws random numbers")


@functools.lru_cache
def _constructor_draws(graph_class: type) -> bool:
    unused = _rng.seeded(0)
    private = _rng.PrivateGenerators(unused)
    with private.as_globals():
        internals.blank_batch(graph_class)
    return not _rng.is_same(private.state, unused)
