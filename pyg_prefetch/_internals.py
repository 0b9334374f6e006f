"""Wraps every private name of torch and PyG that the package uses.

Each function has a test in tests/compat/test_internals.py, which shows what a new release of either
has changed.

A *joined* graph or store holds many graphs end to end, as a `Batch` and an `InMemoryDataset` do.
Its *records* are the private attributes by which PyG splits it again. The collate path, padding and
`pack` make such graphs without PyG's `collate`, so they read and write the records themselves.
"""

import copy
import math
import operator
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.profiler import record_function
from torch.utils import _pytree
from torch.utils.data import DataLoader, get_worker_info
from torch_geometric.data import Batch, Data, HeteroData
from torch_geometric.loader import ClusterData

# The methods through which loaders and samplers make a batch. If the user has overridden one, we
# cannot make their batches for them.
ITERATION_METHODS = ("__iter__", "_get_iterator")
TORCH_LOADER_METHODS = (*ITERATION_METHODS, "__len__", "_index_sampler")
LOADER_METHODS = (*TORCH_LOADER_METHODS, "collate_fn", "filter_fn")
SAMPLER_METHODS = ("sample_from_nodes", "sample_from_edges", "_sample")


def contents(store: Any) -> dict[str, Any]:
    """Returns the dict in which a PyG store keeps its attributes.

    It is the store's own dict, not a copy. Writing to it runs no property setter.
    """
    mapping: dict[str, Any] = store._mapping
    return mapping


def keyed_stores(data: Any) -> dict[Any, Any]:
    """Returns the stores of a graph by node or edge type. The global one is under None."""
    state = data.__dict__
    if "_store" in state:
        return {None: state["_store"]}
    return {None: state["_global_store"], **state["_node_store_dict"], **state["_edge_store_dict"]}


def shallow_copy(data: Any) -> tuple[Any, dict[Any, dict[str, Any]]]:
    """Returns `copy.copy` of a graph, and the `contents` of the copy's stores by their keys.

    PyG's own `__copy__` takes many calls, so it is used only if a subclass overrides it.
    """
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
    """Returns a shallow copy of `store`, which belongs to the graph that `parent` refers to."""
    clone = object.__new__(store.__class__)
    state = clone.__dict__
    state |= store.__dict__
    state["_mapping"] = {**state["_mapping"]}
    state["_parent"] = parent
    if "_cached_attr" in state:  # PyG's memo of which attributes belong to nodes or to edges
        del state["_cached_attr"]
    return clone


def contents_of_all(graphs: list[Any]) -> dict[Any, list[dict[str, Any]]]:
    """Returns, for each store's key, that store's `contents` in each of `graphs`.

    The collate path reads a batch's values from these, with no call of PyG's for each. The graphs
    are of one class. The result is empty unless they all have the same stores.
    """
    if "_store" in graphs[0].__dict__:
        return {None: list(map(operator.attrgetter("_store._mapping"), graphs))}
    stores_per_graph = list(map(keyed_stores, graphs))
    distinct_key_lists = set(map(tuple, stores_per_graph))
    if len(distinct_key_lists) != 1:
        return {}
    keys = stores_per_graph[0]
    return {key: [stores[key]._mapping for stores in stores_per_graph] for key in keys}


def stores_of_all(graphs: list[Any]) -> dict[Any, list[Any]]:
    """Returns each graph's store under each key, for graphs that have the same stores.

    The collate path needs the stores to ask for their `num_nodes`, and to call `__inc__`.
    """
    if "_store" in graphs[0].__dict__:
        return {None: [graph._store for graph in graphs]}
    each = list(map(keyed_stores, graphs))
    return {key: [stores[key] for stores in each] for key in each[0]}


def set_node_counts(store: Any, counts: list[int]) -> None:
    """Records in a joined store the `num_nodes` that each of its graphs states."""
    store.__dict__["_num_nodes"] = counts


def set_num_graphs(batch: Any, count: int) -> None:
    """Changes the `num_graphs` of a `Batch`, to which padding has added graphs."""
    keyed_stores(batch)[None].__dict__["_num_graphs"] = count


def batch_records(batch: Any, key: Any) -> tuple[dict[Any, Any], dict[Any, Any]]:
    """Returns a `Batch`'s records for the store `key`: two dicts by attribute name, not copies.

    The first says where each graph lies in an attribute, and the second what was added to it.
    Both are empty for a `Batch` that was not joined from graphs.
    """
    state = keyed_stores(batch)[None].__dict__
    slices, offsets = state.get("_slice_dict", {}), state.get("_inc_dict", {})
    if key is None:
        return slices, offsets
    return slices.get(key, {}), offsets.get(key, {})


def joined_graphs(dataset: Any) -> Any:
    """Returns the one graph in which an `InMemoryDataset` has joined all of its graphs.

    The public `data` gives a warning, and drops the data set's cache.
    """
    return dataset._data


def cached_graphs(dataset: Any) -> list[Any]:
    """Returns an `InMemoryDataset`'s cache of graphs, with None for those not yet read.

    The collate path bypasses the cache, so it first checks that the user has edited none of them.
    """
    return vars(dataset).get("_data_list") or []


class _UnfilledCache:
    """Stands in for an `InMemoryDataset`'s cache: it serves what that holds, and takes no more."""

    def __init__(self, cache: list[Any] | None) -> None:
        self._cache = cache

    def __getitem__(self, index: int) -> Any:
        return None if self._cache is None else self._cache[index]

    def __setitem__(self, index: int, graph: Any) -> None:
        pass


@contextmanager
def without_caching_graphs(dataset: Any) -> Iterator[None]:
    """Keeps an `InMemoryDataset` from caching an object for each graph that the block reads.

    The reads of `pack` and of trial batches should not cost the user that memory.
    """
    state = vars(dataset)
    cache = state.get("_data_list")
    state["_data_list"] = _UnfilledCache(cache)
    try:
        yield
    finally:
        state["_data_list"] = cache


_STORE_INTERNALS = frozenset(("_mapping", "_parent", "_key", "_cached_attr"))


def private_attributes(graph: Any) -> dict[Any, Any]:
    """Returns what the user has set on a graph under names like `_id`, by store key and name.

    An `InMemoryDataset` does not store these, so `pack` checks that it would lose none.
    """
    return {
        (key, name): value
        for key, store in keyed_stores(graph).items()
        for name, value in store.__dict__.items()
        if name not in _STORE_INTERNALS
    }


def node_counts_in(store: Any) -> list[int]:
    """Returns the `num_nodes` of each graph in a joined store, if the graphs had set it."""
    counts: list[int] = store._num_nodes
    return counts


def describe_batch(batch: Any, count: int, slices: object, increments: object) -> None:
    """Gives a `Batch` of `count` graphs the records that `to_data_list` needs to split it."""
    state = keyed_stores(batch)[None].__dict__
    state.update(_num_graphs=count, _slice_dict=slices, _inc_dict=increments)


def batch_state(batch: Any) -> list[object]:
    """Returns all that each store of a `Batch` holds, records too, to compare ours with PyG's."""
    stores = keyed_stores(batch).values()
    ignored = ("_parent", "_cached_attr")
    return [
        {name: value for name, value in vars(store).items() if name not in ignored}
        for store in stores
    ]


def blank_batch(graph_class: type) -> Any:
    """Returns the empty `Batch` from which PyG starts. It runs the constructor of `graph_class`."""
    return Batch(_base_cls=graph_class)


def rewrap_index(cls: Any, state: dict[str, Any]) -> Tensor:
    """Builds an `EdgeIndex` or `Index` from the `vars()` of one, after its tensors were moved.

    Their own `__tensor_flatten__` leaves out one of their caches.
    """
    index: Tensor = cls(state["_data"])
    vars(index).update(state)
    return index


def keep_devices_in_load() -> None:
    """Has the running `torch.load` leave an `EdgeIndex` or the like on the device it was saved on.

    Call it from a function given as `map_location`, with which torch would refuse such a tensor.
    """
    torch.serialization._serialization_tls.map_location = None


def coo_parts(tensor: Tensor) -> list[Tensor]:
    """Returns the indices and values of a sparse COO tensor.

    We need them to read an adjacency matrix, and to move a sparse tensor part by part. The public
    accessors refuse a tensor that is not coalesced.
    """
    return [tensor._indices(), tensor._values()]


def version(tensor: Tensor) -> int | None:
    """Returns a tensor's count of in-place edits, for stamps. An inference tensor gives None."""
    return None if tensor.is_inference() else tensor._version


def is_pytree(cls: type) -> bool:
    """Returns whether `cls` is registered with torch as a pytree node, for `split_pytree`."""
    return cls in _pytree.SUPPORTED_NODES


def split_pytree(obj: Any) -> tuple[list[Any], list[Any], Callable[[list[Any]], Any]]:
    """Returns a pytree node's keys, its children, and a function to build it from new ones.

    This is how the tensors in a batch of such a class are found, and replaced by moved ones.
    """
    node = _pytree.SUPPORTED_NODES[type(obj)]
    children, context = node.flatten_fn(obj)
    keys: list[Any] = list(range(len(children)))
    if node.flatten_with_keys_fn is not None:
        entries = (entry for entry, _ in node.flatten_with_keys_fn(obj)[0])
        # A mapping's entry has a `key`, an attribute's has a `name`, and a sequence's has neither.
        keys = [
            getattr(entry, "key", getattr(entry, "name", index))
            for index, entry in enumerate(entries)
        ]
    return keys, list(children), lambda new: node.unflatten_fn(new, context)


def with_row_count(frame: Any, count: int) -> Any:
    """Returns a shallow copy of PyTorch Frame's `TensorFrame`, to hold a batch's `count` rows.

    A frame stores its length only if it was given one, and so does the copy.
    """
    out = copy.copy(frame)
    out._num_rows = None if frame._num_rows is None else count
    return out


class ClusterDataBase(ClusterData):  # type: ignore[misc]
    """PyG's `ClusterData`, which leaves the partition to a subclass in place of its back end.

    Our `ClusterData` derives from it to use pymetis, and so needs neither pyg-lib nor torch-sparse.
    """

    def assign_parts(self, edge_index: Tensor, node_count: int) -> Tensor:
        """Partitions the graph, and returns the number of each node's part."""
        raise NotImplementedError

    def _metis(self, edge_index: Tensor, num_nodes: int) -> Tensor:
        """The private method with which PyG's class asks its back end for the parts."""
        return self.assign_parts(edge_index, num_nodes)


def has_workers(loader: DataLoader[Any]) -> bool:
    """Returns whether the loader's persistent workers have started.

    `iter(loader)` then draws no RNG seed for them, so the collate path must not draw one either.
    """
    return loader._iterator is not None


def forget_workers(loader: DataLoader[Any]) -> None:
    """Drops the loader's persistent workers. They end unless something else refers to them.

    This keeps a copy of a loader from sharing the original's, and ends those of a loader of ours.
    """
    loader._iterator = None


def profiler() -> type[record_function] | None:
    """Returns `record_function` while torch's profiler is running, and otherwise None.

    The pipeline names its stages in a profile with it. It costs microseconds even when nothing
    listens.
    """
    return record_function if torch.autograd.profiler._is_profiler_enabled else None


def set_directed_edges(store: Any, edge_index: Tensor) -> None:
    """Gives a batch's store its edges as they were before they were made bidirectional.

    PyG's `NodeLoader` does the same for a sampler that has `keep_orig_edges`.
    """
    store._orig_edge_index = edge_index


def allocate_for_process(purpose: object, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Allocates a host tensor for a batch that one of our loaders makes without the wrapper.

    In a worker it lies in shared memory, which spares a copy when the batch is sent. `purpose` is
    unused: it is there because all our allocators take it.
    """
    empty = torch.empty(0, dtype=dtype, device="cpu")
    size = math.prod(shape) * dtype.itemsize
    if get_worker_info() is None or size == 0:
        return empty.resize_(shape)
    return empty.set_(torch.UntypedStorage._new_shared(size), 0, shape)  # type: ignore[call-overload,no-any-return]
