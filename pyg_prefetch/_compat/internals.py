"""Every private name of torch and PyG that the package uses. Each has a test of its own."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.profiler import record_function
from torch.utils import _pytree
from torch.utils.data import DataLoader

# The methods through which torch and PyG loaders make a batch.
LOADER_STEPS = ("__iter__", "__len__", "_get_iterator", "_index_sampler", "collate_fn", "filter_fn")
SAMPLER_STEPS = ("sample_from_nodes", "sample_from_edges", "_sample")


def contents(store: Any) -> dict[str, Any]:
    """The live attributes of a PyG store. Writing to it runs no property setter."""
    mapping: dict[str, Any] = store._mapping
    return mapping


def keyed_stores(data: Any) -> dict[Any, Any]:
    """The stores of a graph by node or edge type; the global one is under None."""
    state = vars(data)
    if "_store" in state:
        return {None: state["_store"]}
    return {None: state["_global_store"], **state["_node_store_dict"], **state["_edge_store_dict"]}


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


def forget_workers(loader: DataLoader[Any]) -> None:
    """Keeps a copied loader from sharing the original's persistent workers."""
    loader._iterator = None


def profiler() -> type[record_function] | None:
    """`record_function` costs microseconds even when nothing listens."""
    return record_function if torch.autograd.profiler._is_profiler_enabled else None
