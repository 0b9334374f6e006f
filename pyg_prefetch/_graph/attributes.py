"""What a graph holds, as PyG's loaders see it."""

from typing import Any

import torch
from torch_geometric.data import Data
from torch_geometric.data.data import BaseData

from .._compat.internals import contents, keyed_stores
from .._features.column import is_plain
from .._features.feature import Attribute, Level
from .._transfer.containers import ATOMS, classify

SMALL_BYTES, SMALL_EDGES = 64 << 20, 100_000
_STRUCTURE = ("num_nodes", "edge_index")


def attributes_of(data: Any) -> list[Attribute]:
    """All but the structure, and plain values that every batch shares."""
    found = []
    for key, store in keyed_stores(data).items():
        is_filtered, values = key is not None or isinstance(data, Data), contents(store)
        for name, value in values.items():
            if isinstance(value, ATOMS) or (is_filtered and name in _STRUCTURE):
                continue
            attribute = Attribute((key, name), "graph", value, 0, values)
            if is_filtered and (store.is_node_attr(name) or store.is_edge_attr(name)):
                dim = data.__cat_dim__(name, value, store)
                level: Level = "node" if store.is_node_attr(name) else "edge"
                attribute = Attribute((key, name), level, value, dim, values)
            found.append(attribute)
    return found


def why_no_layout(data: Any) -> str | None:
    for cls in type(data).__mro__:
        is_users = not cls.__module__.startswith(("torch_geometric.", "typing", "abc", "builtins"))
        if is_users and any(getattr(member, "fset", None) for member in vars(cls).values()):
            return f"{cls.__name__} has a property setter"
    if any(name in store for store in data.stores for name in ("adj", "adj_t")):
        return "the graph has 'adj_t' or 'adj'"
    for (_, name), level, value, *_ in attributes_of(data):
        if level != "graph" and not is_plain(value):
            return f"the graph's {name!r} is a {type(value).__name__}, not a dense array"
    return None


def is_small(data: Any) -> bool:
    """Whether a batch of this graph takes about as long to make as to hand to a thread."""
    size = edges = 0
    for store in keyed_stores(data).values():
        for name, value in contents(store).items():
            size += value.nbytes if is_plain(value) else 0
            edges += value.shape[1] if name == "edge_index" else 0
    return size < SMALL_BYTES and edges < SMALL_EDGES


def moves_itself(data: Any) -> bool:
    """Whether the user's code has a say in how a batch of this graph reaches the device."""
    return type(data).to is not BaseData.to or classify(type(data)) != classify(Data)


def features_device(data: Any, kind: str) -> torch.device | None:
    """The device of this `kind` that holds tensors of the graph, if there is just one."""
    stores = keyed_stores(data).values() if isinstance(data, BaseData) else ()
    values = (value for store in stores for value in contents(store).values())
    found = {v.device for v in values if isinstance(v, torch.Tensor) and v.device.type == kind}
    return found.pop() if len(found) == 1 else None
