"""Each graph's node counts, and by how much it shifts the indices of the graphs after it."""

from typing import Any

import numpy as np
from torch import Tensor
from torch_geometric.data import Data, HeteroData
from torch_geometric.data.storage import N_KEYS, NodeStorage

from .._compat.internals import contents, keyed_stores
from .._keys import Slot, StoreKey, end_types
from .graphs import Field, IrregularError, Joined, Listed, Part

# By graph: each store's nodes, and each attribute's `__inc__` unless it is always zero.
Answers = tuple[dict[StoreKey, np.ndarray], dict[Slot, np.ndarray]]
_IRREGULAR = "__inc__ does not give int64 of one shape for all graphs"


def counted_stores(graph: Any) -> dict[StoreKey, Any]:
    """Those that get a `batch` vector."""
    stores = keyed_stores(graph).items()
    return {key: s for key, s in stores if isinstance(s, NodeStorage) and s.can_infer_num_nodes}


class Derived:
    """PyG's own rules, applied to all the graphs of a batch at once."""

    def __init__(self, graph: Any, fields: list[Field], sources: dict[StoreKey, str]) -> None:
        self._sources = list(sources.items())
        self._shifted: dict[Slot, tuple[StoreKey, ...]] = {}
        for (key, name), kind, *_ in fields:
            if kind != "object" and isinstance(graph, Data) and ("index" in name or name == "face"):
                self._shifted[key, name] = (None,)
            elif kind != "object" and isinstance(key, tuple) and "index" in name:
                self._shifted[key, name] = end_types(key)

    def __call__(self, ids: np.ndarray, parts: dict[Slot, Part]) -> Answers:
        nodes = {
            key: np.array(parts[key, name].pieces)
            if name == "num_nodes"
            else parts[key, name].sizes
            for key, name in self._sources
        }
        shifts = {
            slot: nodes[None]
            if slot[0] is None
            else np.stack([nodes[k] for k in kinds], 1)[..., None]
            for slot, kinds in self._shifted.items()
        }
        return nodes, shifts


def node_count_sources(graph: Any) -> dict[StoreKey, str] | None:
    """The attribute that gives each store's node count, if PyG's plain rules hold for the graph."""
    base = Data if isinstance(graph, Data) else HeteroData
    rules = ("__inc__", "__cat_dim__", "num_nodes")
    if any(getattr(type(graph), name) is not getattr(base, name) for name in rules):
        return None
    if any("batch" in name for store in graph.stores for name in contents(store)):
        return None
    sources = {}
    for key, store in counted_stores(graph).items():
        values = contents(store)
        arrays = [name for name, value in values.items() if isinstance(value, Tensor | np.ndarray)]
        names = [n for n in values if n == "num_nodes"] + [n for n in arrays if n in N_KEYS]
        names += [name for name in arrays if "node" in name]
        if not names or not (
            type(values[names[0]]) is int
            or (type(values[names[0]]) is Tensor and values[names[0]].ndim)
        ):
            return None
        sources[key] = names[0]
    return sources


class Asked:
    """Asks each graph once, on the thread that reads the loader, and keeps the answers."""

    def __init__(self, graphs: Joined | Listed, first: Any, fields: list[Field]) -> None:
        self._graphs, self._counted = graphs, list(counted_stores(first))
        self._fields = [f for f in fields if f.kind != "object" and f.slot[1] != "num_nodes"]
        self._has_own_dims = type(first).__cat_dim__ not in (
            Data.__cat_dim__,
            HeteroData.__cat_dim__,
        )
        self._is_known = np.zeros(graphs.count, bool)
        self._tables: list[np.ndarray] = []  # for the counted stores, then for the fields

    def __call__(self, ids: np.ndarray, parts: dict[Slot, Part]) -> Answers:
        self._is_known[self._graphs.changed(ids)] = False
        if new := list(dict.fromkeys(ids[~self._is_known[ids]].tolist())):
            columns = list(map(_as_array, zip(*map(self._ask, new), strict=True)))
            shapes = [(len(self._is_known), *column.shape[1:]) for column in columns]
            self._tables = self._tables or [np.zeros(shape, np.int64) for shape in shapes]
            if shapes != [table.shape for table in self._tables]:
                raise IrregularError(_IRREGULAR)
            for table, column in zip(self._tables, columns, strict=True):
                table[new] = column
            self._is_known[new] = True
        found = (table[ids] for table in self._tables)
        nodes = dict(zip(self._counted, found, strict=False))
        return nodes, dict(zip((field.slot for field in self._fields), found, strict=True))

    def _ask(self, i: int) -> list[Any]:
        graph = self._graphs.graph(i)
        stores = keyed_stores(graph)
        answers = [stores[key].num_nodes or 0 for key in self._counted]
        for (key, name), kind, dim, _ in self._fields:
            store = stores[key]
            value = store[name]
            if kind == "tensor" and self._has_own_dims and dim_of(graph, name, value, store) != dim:
                raise IrregularError(f"__cat_dim__ of {name!r} differs from graph to graph")
            value = value.unsqueeze(0) if kind == "tensor" and dim is None else value
            answers.append(graph.__inc__(name, value, store))
        return answers


def _as_array(answers: tuple[Any, ...]) -> np.ndarray:
    if set(map(type, answers)) == {int}:
        return np.array(answers, np.int64)
    arrays = [a.numpy(force=True) if isinstance(a, Tensor) else np.asarray(a) for a in answers]
    if {(array.dtype, array.shape) for array in arrays} != {(np.dtype(np.int64), arrays[0].shape)}:
        raise IrregularError(_IRREGULAR)
    return np.stack(arrays)


def dim_of(graph: Any, name: str, value: Tensor, store: Any) -> int | None:
    dim = graph.__cat_dim__(name, value, store)
    return None if dim is None or not value.ndim else int(dim) % value.ndim
