"""Each graph's node counts, and by how much it shifts the indices of the graphs after it."""

from typing import Any

import numpy as np
from torch import Tensor
from torch_geometric.data import Data, HeteroData
from torch_geometric.data.storage import N_KEYS, NodeStorage

from .._compat.internals import contents, keyed_stores
from .._features.feature import Slot
from .._sampling.sample import Key, ends
from .graphs import Field, IrregularError, Joined, Listed, Part

# By graph: each store's nodes, and each attribute's `__inc__` unless it is always zero.
Answers = tuple[dict[Key, np.ndarray], dict[Slot, np.ndarray]]


def counted_stores(graph: Any) -> dict[Key, Any]:
    """Those that get a `batch` vector."""
    stores = keyed_stores(graph).items()
    return {key: s for key, s in stores if isinstance(s, NodeStorage) and s.can_infer_num_nodes}


class Derived:
    """PyG's own rules, applied to all the graphs of a batch at once."""

    def __init__(self, graph: Any, fields: list[Field], sources: dict[Key, str]) -> None:
        self._sources = list(sources.items())
        self._shifted: dict[Slot, tuple[Key, ...]] = {}
        for (key, name), kind, *_ in fields:
            if kind != "object" and isinstance(graph, Data) and ("index" in name or name == "face"):
                self._shifted[key, name] = (None,)
            elif kind != "object" and isinstance(key, tuple) and "index" in name:
                self._shifted[key, name] = ends(key)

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


def node_count_sources(graph: Any) -> dict[Key, str] | None:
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

    def __init__(self, graphs: Joined | Listed, fields: list[Field]) -> None:
        self._graphs, self._fields = (
            graphs,
            [f for f in fields if f.kind != "object" and f.slot[1] != "num_nodes"],
        )
        self._is_known = np.zeros(graphs.count, bool)
        self._nodes: dict[Key, np.ndarray] = {}
        self._shifts: dict[Slot, np.ndarray] = {}

    def __call__(self, ids: np.ndarray, parts: dict[Slot, Part]) -> Answers:
        self._is_known[self._graphs.changed(ids)] = False
        for i in dict.fromkeys(ids[~self._is_known[ids]].tolist()):
            self._ask(i)
            self._is_known[i] = True
        return {k: n[ids] for k, n in self._nodes.items()}, {
            k: n[ids] for k, n in self._shifts.items()
        }

    def _ask(self, i: int) -> None:
        graph = self._graphs.graph(i)
        stores = keyed_stores(graph)
        for key, store in counted_stores(graph).items():
            self._note(self._nodes, key, i, store.num_nodes or 0)
        for slot, kind, dim, _ in self._fields:
            store, name = stores[slot[0]], slot[1]
            value = store[name]
            if kind == "tensor" and dim_of(graph, name, value, store) != dim:
                raise IrregularError(f"__cat_dim__ of {name!r} differs from graph to graph")
            value = value.unsqueeze(0) if kind == "tensor" and dim is None else value
            self._note(self._shifts, slot, i, graph.__inc__(name, value, store))

    def _note(self, table: dict[Any, np.ndarray], key: object, i: int, answer: Any) -> None:
        found = answer.numpy(force=True) if isinstance(answer, Tensor) else np.asarray(answer)
        if key not in table:
            table[key] = np.zeros((len(self._is_known), *found.shape), np.int64)
        if found.dtype != np.int64 or found.shape != table[key].shape[1:]:
            raise IrregularError(f"__inc__ gives {answer!r}, not int64 of one shape for all graphs")
        table[key][i] = found


def dim_of(graph: Any, name: str, value: Tensor, store: Any) -> int | None:
    dim = graph.__cat_dim__(name, value, store)
    return None if dim is None or not value.ndim else int(dim) % value.ndim
