"""Builds a batch from a sample, exactly as the loader would.

PyG's own `filter_fn` decides what a batch holds. It runs on a skeleton of the graph in which each
attribute is a placeholder, so it copies nothing and calls none of the user's code. The
placeholders that survive are then filled.
"""

import copy
import dataclasses
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData
from torch_geometric.data.data import BaseData
from torch_geometric.sampler import HeteroSamplerOutput, SamplerOutput

from .._containers import ATOMS, classify
from .._internals import contents, keyed_stores
from .._loaders import altered
from .gather import Column, is_gatherable
from .memory import Allocate
from .subgraph import Output
from .topology import Key

Stores = dict[Key, dict[str, Any]]
SMALL_BYTES, SMALL_EDGES = 64 << 20, 100_000
_NO_IDS = torch.empty(0, dtype=torch.long, device="cpu")


@dataclasses.dataclass
class _Placeholder:
    value: Any
    level: str | None  # "node", "edge", "structure", or None for what every batch shares
    device = "cpu"  # `filter_fn` asks this of `edge_index`


class Request(NamedTuple):
    """The rows of a column that belong at `stores[key][name]`."""

    key: Key
    name: str
    column: Column
    ids: Tensor


def _attributes(data: Any) -> Iterator[tuple[Key, Any, str, Any, str | None]]:
    for key, store in keyed_stores(data).items():
        is_filtered = key is not None or isinstance(data, Data)
        for name, value in contents(store).items():
            level = None
            if is_filtered and name in ("num_nodes", "edge_index"):
                level = "structure"
            elif is_filtered and store.is_node_attr(name):
                level = "node"
            elif is_filtered and store.is_edge_attr(name):
                level = "edge"
            yield key, store, name, value, level


def why_no_layout(data: Any) -> str | None:
    if not isinstance(data, Data | HeteroData):
        return "the graph is in a FeatureStore"
    for cls in type(data).__mro__:
        is_users = not cls.__module__.startswith("torch_geometric.")
        if is_users and any(getattr(member, "fset", None) for member in vars(cls).values()):
            return f"{cls.__name__} has a property setter"
    for _, _, name, value, level in _attributes(data):
        if name in ("adj", "adj_t") or (level in ("node", "edge") and not is_gatherable(value)):
            return f"the graph's {name!r} is a {type(value).__name__}, not a dense array"
    return None


def is_small(data: Any) -> bool:
    """Whether a batch of this graph takes about as long to make as to hand to a thread."""
    size = edges = 0
    for store in keyed_stores(data).values():
        for name, value in contents(store).items():
            size += value.nbytes if is_gatherable(value) else 0
            edges += value.shape[1] if name == "edge_index" else 0
    return size < SMALL_BYTES and edges < SMALL_EDGES


def is_inert(data: Any, device: torch.device) -> bool:
    """Whether a batch of this graph reaches `device` without running any of the user's code."""
    if type(data).to is not BaseData.to or classify(type(data)) != classify(Data):
        return False
    return all(level or _is_inert(value, device) for *_, value, level in _attributes(data))


def _is_inert(value: Any, device: torch.device) -> bool:
    if type(value) in (list, tuple, dict):
        children = value.values() if type(value) is dict else value
        return all(_is_inert(child, device) for child in children)
    if isinstance(value, Tensor):
        is_near = value.device == device or (value.is_cpu and not value.requires_grad)
        return is_gatherable(value) and is_near
    return isinstance(value, (*ATOMS, np.ndarray, np.generic)) or classify(type(value))[0] is None


class Layout:
    """The loader's graph as it stands at one moment. Safe to use from any thread."""

    def __init__(self, loader: Any, permutation: Any) -> None:
        data, self._graph = loader.data, copy.copy(loader.data)
        self._loader, self._identities = loader, _identities(data)
        self._hetero = isinstance(data, HeteroData)
        self.columns: dict[tuple[Key, str], Column] = {}
        self._homes: dict[Key, torch.device] = {}
        skeleton = HeteroData() if self._hetero else Data()
        for key in keyed_stores(data):
            if key is not None:
                skeleton[key]  # creates the store, even an empty one
        bones = {key: contents(store) for key, store in keyed_stores(skeleton).items()}
        for key, store, name, value, level in _attributes(data):
            bones[key][name] = _Placeholder(value, level)
            if level == "structure" and name == "edge_index":
                self._homes[key] = value.device
            if level in ("node", "edge"):
                dim = data.__cat_dim__(name, value, store)
                self.columns[key, name] = Column((key, name), value, dim, level)
        orders = permutation if isinstance(permutation, dict) else {None: permutation}
        self._orders = {k: Column((k, "order"), v) for k, v in orders.items() if v is not None}
        unpermuted = SimpleNamespace(edge_permutation=None)
        self._filter = altered(
            loader,
            data=skeleton,
            node_sampler=unpermuted,
            link_sampler=unpermuted,
            transform=None,
            transform_sampler_output=None,
        ).filter_fn

    def is_current(self) -> bool:
        """Whether the loader's graph still holds the same objects."""
        return _identities(self._loader.data) == self._identities

    def live_value(self, request: Request) -> Any:
        store = keyed_stores(self._loader.data)[request.key]
        return contents(store).get(request.name, request.column.value)

    def outline(self, out: Output, allocate: Allocate) -> tuple[Stores, list[Request]]:
        """Everything in the batch but the rows of its columns, and which rows those are."""
        if not isinstance(out, SamplerOutput | HeteroSamplerOutput):
            raise TypeError(f"Expected a sampler output, got {type(out).__name__}")
        nodes, rows, cols, edges = (
            dict(part or {}) if self._hetero else {None: part}
            for part in (out.node, out.row, out.col, out.edge)
        )
        for key, ids in edges.items():
            if ids is not None and key in self._orders:
                edges[key] = self._orders[key].gather(ids, allocate)
        hollow = copy.copy(out)
        if self._hetero:  # `filter_fn` adds the missing types to these
            hollow.node, hollow.edge, hollow.row, hollow.col = nodes, edges, {}, {}
        else:
            hollow.edge, hollow.row, hollow.col = edges[None], _NO_IDS, _NO_IDS
        batch = self._filter(hollow)

        stores = {key: contents(store) for key, store in keyed_stores(batch).items()}
        requests = []
        for key, store in stores.items():
            for name, value in list(store.items()):
                if type(value) is not _Placeholder:
                    continue
                ids = (nodes if value.level == "node" else edges).get(key)
                if value.level is None:
                    store[name] = value.value
                elif ids is None:
                    del store[name]
                else:
                    requests.append(Request(key, name, self.columns[key, name], ids))
            if key in self._homes and key in rows:
                store["edge_index"] = _stack(rows[key], cols[key], key, allocate)
        return stores, requests

    def graph(self, stores: Stores, at_home: bool) -> Any:
        """A graph of the user's own class. With `at_home`, edges go where the original's are."""
        batch = copy.copy(self._graph)
        for key in stores:
            if key is not None:
                batch[key]  # the type of the edges to predict need not be in the graph
        for key, store in keyed_stores(batch).items():
            contents(store).clear()
            contents(store).update(stores[key])
            if at_home and key in self._homes and self._homes[key].type != "cpu":
                store["edge_index"] = store["edge_index"].to(self._homes[key])
        return batch


def _identities(data: Any) -> list[int]:
    return [id(value) for s in keyed_stores(data).values() for value in contents(s).values()]


def _stack(row: Tensor, col: Tensor, key: Key, allocate: Allocate) -> Tensor:
    n, storage = len(row), row.untyped_storage()
    solid = row.is_contiguous() and col.is_contiguous() and storage.nbytes() == 2 * row.nbytes
    if n and solid and (row.data_ptr(), col.data_ptr() - row.nbytes) == (storage.data_ptr(),) * 2:
        # The built-in sampler wrote them side by side.
        return row.new_empty(0).set_(storage, 0, (2, n))  # type: ignore[call-overload,no-any-return]
    out = allocate((key, "pair"), (2, n), row.dtype)
    np.stack([row.numpy(), col.numpy()], out=out.numpy())  # torch would wake its thread pool
    return out
