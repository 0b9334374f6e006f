"""What a graph holds, as PyG's loaders see it."""

from typing import Any

import numpy as np
import torch
from torch_geometric.data import Data
from torch_geometric.data.data import BaseData
from torch_geometric.typing import TensorFrame

from .._assembly.frames import Join, split_frame
from .._compat.internals import contents, keyed_stores
from .._features.column import is_plain
from .._features.feature import Attribute, Level
from .._transfer.containers import ATOMS, classify
from .stores import edge_stores, is_remote

SMALL_BYTES, SMALL_EDGES = 64 << 20, 100_000


def attributes_of(data: Any) -> list[Attribute]:
    """All that has to be gathered or moved, with each `TensorFrame` in its parts."""
    return split_attributes(data)[0]


def split_attributes(data: Any) -> tuple[list[Attribute], list[Join]]:
    """Also the functions that put the frames together again."""
    found, joins = list[Attribute](), list[Join]()
    for key, store in {} if is_remote(data) else keyed_stores(data).items():
        is_filtered, values = key is not None or isinstance(data, Data), contents(store)
        for name, value in values.items():
            if isinstance(value, ATOMS) or (is_filtered and name in ("num_nodes", "edge_index")):
                continue
            level: Level = "graph"
            if is_filtered and name == "adj_t":
                level = "structure"
            elif is_filtered and (store.is_node_attr(name) or store.is_edge_attr(name)):
                level = "node" if store.is_node_attr(name) else "edge"
            dim = data.__cat_dim__(name, value, store) if level in ("node", "edge") else 0
            attribute = Attribute((key, name), level, value, dim, values)
            if type(value) is TensorFrame and level != "graph":
                parts, join = split_frame(attribute)
                found, joins = found + parts, [*joins, join]
            else:
                found.append(attribute)
    return found, joins


def why_no_layout(data: Any) -> str | None:
    for cls in () if is_remote(data) else type(data).__mro__:
        is_users = not cls.__module__.startswith(("torch_geometric.", "typing", "abc", "builtins"))
        if is_users and any(getattr(member, "fset", None) for member in vars(cls).values()):
            return f"{cls.__name__} has a property setter"
    if any("adj" in contents(store) for store in edge_stores(data).values()):
        return "the graph has 'adj', which PyG does not sample down. Use 'adj_t'"
    return None


def is_beyond_pyg(data: Any) -> bool:
    """Whether PyG's loaders would fail on an attribute, or read its rows wrongly."""
    for _, level, value, *_ in attributes_of(data):
        if level == "structure" and isinstance(value, torch.Tensor):
            return True
        is_sparse = isinstance(value, torch.Tensor) and value.layout != torch.strided
        is_odd = isinstance(value, list | tuple | np.ndarray) and not is_plain(value)
        if level in ("node", "edge") and (is_sparse or is_odd):
            return True
    return is_remote(data)


def is_small(data: Any) -> bool:
    """Whether a batch of this graph takes about as long to make as to hand to a thread."""
    size = sum(a.value.nbytes for a in attributes_of(data) if is_plain(a.value))
    edges = sum(store.num_edges for store in edge_stores(data).values())
    return size < SMALL_BYTES and edges < SMALL_EDGES and not is_remote(data)


def moves_itself(data: Any) -> bool:
    """Whether the user's code has a say in how a batch of this graph reaches the device."""
    return type(data).to is not BaseData.to or classify(type(data)) != classify(Data)


def features_device(data: Any, kind: str) -> torch.device | None:
    """The device of this `kind` that holds tensors of the graph, if there is just one."""
    stores = keyed_stores(data).values() if isinstance(data, BaseData) else ()
    values = (value for store in stores for value in contents(store).values())
    found = {v.device for v in values if isinstance(v, torch.Tensor) and v.device.type == kind}
    return found.pop() if len(found) == 1 else None
