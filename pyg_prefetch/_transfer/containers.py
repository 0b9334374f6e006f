"""How each type of container is taken apart and put together again."""

import copy
import dataclasses
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial
from types import MappingProxyType, MemberDescriptorType, SimpleNamespace
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch_geometric import EdgeIndex, Index
from torch_geometric.data.data import BaseData

from .._compat import internals

T = TypeVar("T", bound=type)

# Keys, children, and a function that builds a new container from new children. It is called at
# most once, and never reads the original again: the loader may have reused that by then.
Parts = tuple[Sequence[Any], list[Any], Callable[[list[Any]], Any]]
Splitter = Callable[[Any], Parts]

ATOMS = (str, bytes, bytearray, memoryview, int, float, complex, range, type(None), torch.Size)
_registered: dict[type, Splitter] = {}


def register_type(
    cls: T,
    flatten: Callable[[Any], tuple[Iterable[Any], Any]] | None = None,
    unflatten: Callable[[Any, Any], Any] | None = None,
) -> T:
    """Teaches `PrefetchLoader` to move the tensors in instances of `cls` and its subclasses.

    By default an instance is copied and its attributes are searched. Otherwise `flatten(obj)`
    returns `(children, context)`, and `unflatten(children, context)` builds a new instance.
    Returns `cls`, so it also serves as a class decorator.
    """
    if not isinstance(cls, type):
        raise TypeError(f"register_type needs a class, got {cls!r}")
    if flatten is None and unflatten is None:
        _registered[cls] = split_attributes
    elif callable(flatten) and callable(unflatten):
        _registered[cls] = partial(_split_custom, flatten, unflatten)
    else:
        raise TypeError(
            f"flatten and unflatten must both be functions, got {flatten!r} and {unflatten!r}"
        )
    _classify.cache_clear()
    return cls


def classify(cls: type) -> tuple[Splitter | None, bool]:
    """How to take instances of `cls` apart, if at all, and whether their `.to` has the say."""
    return _classify(cls, internals.is_pytree(cls))


@cache
def _classify(cls: type, is_pytree: bool) -> tuple[Splitter | None, bool]:
    for base in cls.__mro__:
        if base in _registered:
            return _registered[base], False
    if issubclass(cls, (*ATOMS, np.ndarray, np.generic)):
        return None, False
    if cls in (EdgeIndex, Index):
        return _split_index, False
    if issubclass(cls, Tensor):
        return None, True
    to = getattr(cls, "to", None)
    if issubclass(cls, BaseData):
        return _split_graph, to is not BaseData.to
    return _splitter(cls, is_pytree) or (split_attributes if callable(to) else None), callable(to)


def _splitter(cls: type, is_pytree: bool) -> Splitter | None:
    if cls in (list, tuple, set, frozenset):
        return lambda obj: (range(len(obj)), list(obj), cls)
    if cls is dict:
        return _split_dict
    if cls is MappingProxyType:
        return lambda obj: _split_dict(obj, MappingProxyType)
    if is_pytree:
        return internals.split_pytree
    if issubclass(cls, tuple):
        return _split_tuple
    is_record = dataclasses.is_dataclass(cls) or hasattr(cls, "__attrs_attrs__")
    if is_record or issubclass(cls, (Mapping, Sequence, SimpleNamespace)):
        return split_attributes
    return None


def _split_dict(obj: Mapping[Any, Any], make: Callable[[Any], Any] = lambda new: new) -> Parts:
    keys = list(obj)
    return keys, list(obj.values()), lambda new: make(dict(zip(keys, new, strict=True)))


def _split_custom(flatten: Callable[..., Any], unflatten: Callable[..., Any], obj: Any) -> Parts:
    children, context = flatten(obj)
    if isinstance(children, Mapping):
        return _split_dict(children, lambda new: unflatten(new, context))
    children = list(children)
    return range(len(children)), children, lambda new: unflatten(new, context)


def _split_tuple(obj: Any) -> Parts:
    cls, state = type(obj), dict(getattr(obj, "__dict__", {}))

    def build(new: list[Any]) -> Any:
        # A subclass's constructor may take anything; one written in C takes a sequence.
        out = cls(new) if hasattr(cls, "n_fields") else tuple.__new__(cls, new)
        getattr(out, "__dict__", {}).update(state)
        return out

    return getattr(obj, "_fields", range(len(obj))), list(obj), build


def split_attributes(obj: Any) -> Parts:
    """Writes into a shallow copy, below any `__setattr__` or `__setitem__` of the class."""
    clone = copy.copy(obj)
    if clone is obj:
        return (), [], lambda _: obj
    cells: list[tuple[Any, Any, Callable[[Any], None]]] = []
    for base in (dict, list, deque):
        if isinstance(obj, base):
            raw: Any = base
            items = raw.items(obj) if base is dict else enumerate(raw.__iter__(obj))
            cells += [(k, v, partial(raw.__setitem__, clone, k)) for k, v in items]
    state: Any = getattr(clone, "__dict__", {})
    if state is getattr(obj, "__dict__", None):  # a `__setstate__` adopted the original's
        state = {**vars(obj)}
        object.__setattr__(clone, "__dict__", state)
    cells += [(k, v, partial(state.__setitem__, k)) for k, v in state.items()]
    for name, slot in _slots(type(obj)):
        if hasattr(clone, name):
            cells.append((name, slot.__get__(clone), partial(slot.__set__, clone)))

    def build(new: list[Any]) -> Any:
        for (_, _, write), value in zip(cells, new, strict=True):
            write(value)
        return clone

    return [cell[0] for cell in cells], [cell[1] for cell in cells], build


def _slots(cls: type) -> list[tuple[str, Any]]:
    slotted = (vars(base) for base in cls.__mro__ if "__slots__" in vars(base))
    return [(k, v) for ns in slotted for k, v in ns.items() if isinstance(v, MemberDescriptorType)]


def _split_graph(data: Any) -> Parts:
    """Covers what `Data.to` covers, so a `Batch` keeps its slices on the host."""
    clone, stores = internals.shallow_copy(data)
    if len(stores) == 1:  # its attributes are the children, which spares a level
        (mapping,) = stores.values()
        keys, children = [*mapping], [*mapping.values()]

        def fill(new: list[Any]) -> Any:
            mapping.update(zip(keys, new, strict=True))
            return clone

        return keys, children, fill

    def build(new: list[Any]) -> Any:
        for mapping, moved in zip(stores.values(), new, strict=True):
            mapping.update(moved)
        return clone

    return list(stores), list(stores.values()), build


def _split_index(index: Tensor) -> Parts:
    return _split_dict(vars(index), partial(internals.rewrap_index, type(index)))


def split_sparse(tensor: Tensor) -> Parts:
    """Sparse tensors can be neither pinned nor recorded on a stream, but their parts can."""
    build: Callable[..., Tensor]
    if tensor.layout == torch.sparse_coo:
        parts = internals.coo_parts(tensor)
        build = partial(torch.sparse_coo_tensor, is_coalesced=tensor.is_coalesced())
    else:
        if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
            parts = [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
        else:
            parts = [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
        build = partial(torch.sparse_compressed_tensor, layout=tensor.layout)
    size = tensor.shape
    return (
        range(len(parts)),
        parts,
        lambda new: build(*new, size, device=new[0].device, check_invariants=False),
    )
