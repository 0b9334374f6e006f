"""Every private name of torch and PyG that the package uses. Each has a test of its own."""

import copy
import operator
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.profiler import record_function
from torch.utils import _pytree
from torch.utils.data import DataLoader
from torch_geometric.data import Batch, Data, HeteroData

# The methods through which torch and PyG loaders make a batch.
TORCH_LOADER_STEPS = ("__iter__", "__len__", "_get_iterator", "_index_sampler")
LOADER_STEPS = (*TORCH_LOADER_STEPS, "collate_fn", "filter_fn")
SAMPLER_STEPS = ("sample_from_nodes", "sample_from_edges", "_sample")


def contents(store: Any) -> dict[str, Any]:
    """The live attributes of a PyG store. Writing to it runs no property setter."""
    mapping: dict[str, Any] = store._mapping
    return mapping


def keyed_stores(data: Any) -> dict[Any, Any]:
    """The stores of a graph by node or edge type; the global one is under None."""
    state = data.__dict__
    if "_store" in state:
        return {None: state["_store"]}
    return {None: state["_global_store"], **state["_node_store_dict"], **state["_edge_store_dict"]}


def shallow_copy(data: Any) -> tuple[Any, dict[Any, dict[str, Any]]]:
    """`copy.copy` of a graph, and the contents of its stores. PyG's own takes many calls."""
    cls, state = type(data), data.__dict__
    if cls.__copy__ is Data.__copy__:
        clone = object.__new__(cls)
        store = _store_like(state["_store"], weakref.ref(clone))
        clone.__dict__.update(state, _store=store)
        return clone, {None: store._mapping}
    if cls.__copy__ is HeteroData.__copy__:
        clone = object.__new__(cls)
        parent, own = weakref.ref(clone), clone.__dict__
        own.update(state, _global_store=_store_like(state["_global_store"], parent))
        for name in ("_node_store_dict", "_edge_store_dict"):
            own[name] = {key: _store_like(store, parent) for key, store in state[name].items()}
    else:
        clone = copy.copy(data)
    return clone, {key: store._mapping for key, store in keyed_stores(clone).items()}


def _store_like(store: Any, parent: object) -> Any:
    clone, state = object.__new__(store.__class__), store.__dict__
    own = clone.__dict__
    own |= state
    own["_mapping"], own["_parent"] = {**state["_mapping"]}, parent
    if "_cached_attr" in own:
        del own["_cached_attr"]
    return clone


def contents_of_all(graphs: list[Any]) -> dict[Any, list[dict[str, Any]]]:
    """By store, for graphs of one class. It is empty unless they have the same stores."""
    if "_store" in graphs[0].__dict__:
        return {None: list(map(operator.attrgetter("_store._mapping"), graphs))}
    each = list(map(keyed_stores, graphs))
    keys = each[0] if len(set(map(tuple, each))) == 1 else {}
    return {key: [stores[key]._mapping for stores in each] for key in keys}


def joined_graphs(dataset: Any) -> Any:
    """An `InMemoryDataset`'s. The public `data` warns, and drops the cache."""
    return dataset._data


def cached_graphs(dataset: Any) -> list[Any]:
    return vars(dataset).get("_data_list") or []


def node_counts_in(store: Any) -> list[int]:
    """Of each graph in a joined store, where they state them."""
    counts: list[int] = store._num_nodes
    return counts


def describe_batch(
    batch: Any, count: int, slices: object, increments: object, node_counts: dict[Any, list[int]]
) -> None:
    """Gives a `Batch` what it needs to be taken apart again."""
    stores = keyed_stores(batch)
    for key, counts in node_counts.items():
        stores[key].__dict__["_num_nodes"] = counts
    stores[None].__dict__.update(_num_graphs=count, _slice_dict=slices, _inc_dict=increments)


def batch_state(batch: Any) -> list[object]:
    """All that a `Batch` holds."""
    stores = keyed_stores(batch).values()
    return [
        {k: v for k, v in vars(s).items() if k not in ("_parent", "_cached_attr")} for s in stores
    ]


def blank_batch(graph: Any) -> Any:
    """The empty `Batch` that PyG starts from for such graphs. It runs their class's constructor."""
    return Batch(_base_cls=type(graph)).stores_as(graph)


def rewrap_index(cls: Any, state: dict[str, Any]) -> Tensor:
    """An `EdgeIndex` or `Index` from `vars()` of one. Their own flattening omits a cache."""
    index: Tensor = cls(state["_data"])
    vars(index).update(state)
    return index


def coo_parts(tensor: Tensor) -> list[Tensor]:
    """The public accessors refuse a tensor that is not coalesced."""
    return [tensor._indices(), tensor._values()]


def version(tensor: Tensor) -> int | None:
    """Counts in-place edits. Inference tensors keep no count."""
    return None if tensor.is_inference() else tensor._version


def versions(values: list[Any]) -> list[int]:
    """Of those that are tensors and keep one."""
    return [
        value._version for value in values if type(value) is Tensor and not value.is_inference()
    ]


def is_pytree(cls: type) -> bool:
    return cls in _pytree.SUPPORTED_NODES


def split_pytree(obj: Any) -> tuple[list[Any], list[Any], Callable[[list[Any]], Any]]:
    """The keys and children of one pytree node, and a function that builds it from new ones."""
    node = _pytree.SUPPORTED_NODES[type(obj)]
    children, context = node.flatten_fn(obj)
    keys: list[Any] = list(range(len(children)))
    if node.flatten_with_keys_fn is not None:
        entries = (entry for entry, _ in node.flatten_with_keys_fn(obj)[0])
        keys = [getattr(e, "key", getattr(e, "name", i)) for i, e in enumerate(entries)]
    return keys, list(children), lambda new: node.unflatten_fn(new, context)


def with_row_count(frame: Any, count: int) -> Any:
    """A copy of a `TensorFrame`, which stores its length only if it was given one."""
    out = copy.copy(frame)
    out._num_rows = None if frame._num_rows is None else count
    return out


def has_workers(loader: DataLoader[Any]) -> bool:
    """Whether its persistent ones have started."""
    return loader._iterator is not None


def forget_workers(loader: DataLoader[Any]) -> None:
    """Its persistent ones end, unless another loader or an iterator has them too."""
    loader._iterator = None


def profiler() -> type[record_function] | None:
    """`record_function` costs microseconds even when nothing listens."""
    return record_function if torch.autograd.profiler._is_profiler_enabled else None
