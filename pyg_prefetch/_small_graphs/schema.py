"""Works out from one graph how PyG would join the attributes of graphs like it.

With this *schema*, the collate path handles an attribute of all a batch's graphs in a few calls,
where PyG asks each graph in turn.
"""

import operator
from collections.abc import Hashable, Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch_geometric.data import Batch, Data, HeteroData
from torch_geometric.data.storage import N_KEYS, NodeStorage

from .. import _internals as internals
from .._keys import Slot, StoreKey, end_types

AnyGraph: TypeAlias = Data | HeteroData

# Tensors are concatenated or stacked, Python numbers become a tensor, and the rest become a list.
JoinMethod: TypeAlias = Literal["concatenate", "stack", "numbers", "list"]

# All that a schema depends on in a tensor, unless the graph's class has its own `__cat_dim__`.
_traits_of = operator.attrgetter(
    "dtype", "ndim", "is_cpu", "layout", "requires_grad", "is_quantized", "is_nested"
)

# The methods of a graph's class that decide how it is joined. A notebook may replace them.
class_rules_of = operator.attrgetter("__inc__", "__cat_dim__", "num_nodes", "stores_as")


class CannotJoinError(Exception):
    """Raised when our batch might differ from PyG's, so PyG joins it. `stats.reason` says why."""


class AttributeRule(NamedTuple):
    """How the values of one attribute are joined."""

    slot: Slot
    method: JoinMethod
    dim: int  # along which the values are joined. It may be negative
    dtype: torch.dtype | None  # of the first graph's value, if that is a tensor
    is_followed: bool  # whether it is in the loader's `follow_batch`


class Schema(NamedTuple):
    """How a batch is joined. As in PyG, the first graph of the batch decides."""

    graph_class: type
    # The attribute names of each store, excluded ones too. All graphs of a batch must have these.
    names: tuple[tuple[StoreKey, tuple[str, ...]], ...]
    rules: tuple[AttributeRule, ...]
    # The stores that get a `batch` and a `ptr` vector.
    node_stores: tuple[StoreKey, ...]
    # The attribute that tells each of those stores' node count. None if the graphs must be asked.
    node_count_sources: tuple[Slot, ...] | None
    # The attributes that hold node indices. None if each graph's `__inc__` must be asked.
    node_indices: tuple[Slot, ...] | None


def is_single_graph(item: object) -> bool:
    """Whether a data set's item is one `Data` or `HeteroData`, and not itself a `Batch`."""
    return isinstance(item, (Data, HeteroData)) and not isinstance(item, Batch)


def has_own_version(graph_class: type, name: str) -> bool:
    """Whether a graph class overrides the method or property `name` of `Data` or `HeteroData`.

    If it does, our shortcuts for PyG's default behaviour may not hold.
    """
    return getattr(graph_class, name) not in (getattr(Data, name), getattr(HeteroData, name))


def is_ordinary_tensor(value: object) -> bool:
    """Whether a value is a dense CPU tensor that needs no gradient and is of no subclass.

    Only such tensors can be joined by copying their bytes.
    """
    return (
        type(value) is Tensor
        and value.is_cpu
        and value.layout is torch.strided
        and not (value.requires_grad or value.is_quantized or value.is_nested)
    )


def schema_of(graph: AnyGraph, follow_batch: set[str], exclude_keys: set[str]) -> Schema:
    """Returns the schema of a batch that starts with `graph`. It may raise `CannotJoinError`."""
    # PyG readies each batch with `stores_as`. We do so once, and copy it, maybe on the pool.
    for method_name in ("stores_as", "__copy__"):
        if has_own_version(type(graph), method_name):
            raise CannotJoinError(f"{type(graph).__name__} has a {method_name} of its own")
    stores = internals.keyed_stores(graph)
    names, rules, node_stores = [], [], []
    for key, store in stores.items():
        values = internals.contents(store)
        names.append((key, tuple(values)))
        for name, value in values.items():
            if name in exclude_keys or name == "ptr":  # PyG never joins a `ptr`
                continue
            if is_ordinary_tensor(value):
                method, dim = tensor_method(graph, store, name, value)
                dtype = value.dtype
            else:
                method, dim, dtype = non_tensor_method(name, value), 0, None
            rules.append(AttributeRule((key, name), method, dim, dtype, name in follow_batch))
        if isinstance(store, NodeStorage) and store.can_infer_num_nodes:
            node_stores.append(key)

    sources = _node_count_sources(graph, node_stores, rules)
    indices = None if sources is None else _node_indices(graph, node_stores, rules)
    return Schema(type(graph), tuple(names), tuple(rules), tuple(node_stores), sources, indices)


def outline_of(graph: AnyGraph) -> Hashable:
    """Returns a graph's class, attribute names and value types, which are quick to find.

    The collator caches schemas by outline. Graphs with equal outlines have the same schema, unless
    their class has its own `__cat_dim__`.
    """
    outline: list[object] = [type(graph), class_rules_of(type(graph))]
    for key, store in internals.keyed_stores(graph).items():
        values = internals.contents(store)
        outline += key, tuple(values)
        outline += [_traits_of(v) if type(v) is Tensor else type(v) for v in values.values()]
    return tuple(outline)


def tensor_method(graph: AnyGraph, store: Any, name: str, value: Tensor) -> tuple[JoinMethod, int]:
    """Says whether PyG concatenates or stacks tensors like `value`, and along which dimension."""
    dim = graph.__cat_dim__(name, value, store)
    if dim is None or value.ndim == 0:
        return "stack", 0
    return "concatenate", int(dim)


def non_tensor_method(name: str, value: object) -> JoinMethod:
    """Says how PyG joins values like `value`, which is not an ordinary tensor.

    Raises `CannotJoinError` for those that PyG treats specially, such as dicts and sparse tensors.
    """
    if isinstance(value, (int, float)):
        return "numbers"
    if type(value) is Tensor:
        raise CannotJoinError(f"the graphs' {name!r} is learned, sparse or on a device")
    first_element = value[0] if isinstance(value, (list, tuple)) and value else value
    is_tensor_like = hasattr(first_element, "to")
    if is_tensor_like or isinstance(value, Mapping):
        raise CannotJoinError(f"the graphs' {name!r} is of type {type(value).__name__}")
    return "list"


def _node_count_sources(
    graph: AnyGraph, node_stores: list[StoreKey], rules: list[AttributeRule]
) -> tuple[Slot, ...] | None:
    """Returns the attribute from which PyG infers each store's `num_nodes`, or None if unsure."""
    if has_own_version(type(graph), "__cat_dim__"):
        return None
    methods = {rule.slot: rule.method for rule in rules}
    stores = internals.keyed_stores(graph)
    sources = []
    for key in node_stores:
        names = internals.contents(stores[key])
        # In the order in which PyG looks.
        candidates = [name for name in names if name == "num_nodes"]
        candidates += [name for name in names if name in N_KEYS]
        candidates += [name for name in names if "node" in name]
        if not candidates:
            return None
        source = candidates[0]
        usable_method = "numbers" if source == "num_nodes" else "concatenate"
        if methods.get((key, source)) != usable_method:
            return None
        sources.append((key, source))
    return tuple(sources)


def _node_indices(
    graph: AnyGraph, node_stores: list[StoreKey], rules: list[AttributeRule]
) -> tuple[Slot, ...] | None:
    """Returns the attributes that `__inc__` shifts by node counts, or None if it may do more."""
    if has_own_version(type(graph), "__inc__") or has_own_version(type(graph), "num_nodes"):
        return None
    indices = []
    for rule in rules:
        key, name = rule.slot
        if rule.method == "list":
            continue
        if "batch" in name:  # PyG shifts these by their own largest value
            return None
        if isinstance(graph, Data):
            is_index = "index" in name or name == "face"
        else:
            is_index = "index" in name and isinstance(key, tuple)
        if is_index:
            if not set(end_types(key)) <= set(node_stores):
                return None
            indices.append(rule.slot)
    return tuple(indices)
