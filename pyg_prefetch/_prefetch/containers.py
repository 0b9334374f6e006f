"""Takes one container of a batch apart, and builds a copy of it around new children.

That is how the tensors in a batch of any type are found, and replaced by their copies on the
device. `classify` picks the *splitter* for a type: a function that gives a container's
`ContainerParts`. It opens a single level, and `tree.py` does the recursion. No splitter changes
the user's object.
"""

# Otherwise the nested functions' annotations are evaluated for each container of each batch.
from __future__ import annotations

import copy
import dataclasses
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial
from types import MappingProxyType, MemberDescriptorType, SimpleNamespace
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch_geometric import EdgeIndex, Index
from torch_geometric.data.data import BaseData

from .. import _internals as internals

T = TypeVar("T", bound=type)

# A container's keys, its children, and a function that builds a new container from new children.
# That function is called at most once. It never reads the original again, which the loader may
# have reused by then. This is a bare tuple because a NamedTuple would cost a call per container.
ContainerParts = tuple[Sequence[Any], list[Any], Callable[[list[Any]], Any]]
Splitter = Callable[[Any], ContainerParts]

# Types that hold no tensor, though some are sequences.
ATOMS = (str, bytes, bytearray, memoryview, int, float, complex, range, type(None), torch.Size)
_registered_splitters: dict[type, Splitter] = {}


class Handling(NamedTuple):
    """How the instances of one type are treated when a batch is moved."""

    split: Splitter | None  # None if we do not look inside them
    moves_itself: bool  # whether their own `.to` moves them, even if we can look inside


def register_type(
    cls: T,
    flatten: Callable[[Any], tuple[Iterable[Any], Any]] | None = None,
    unflatten: Callable[[Any, Any], Any] | None = None,
) -> T:
    """Teaches `PrefetchLoader` to move the tensors in instances of `cls` and its subclasses.

    It returns `cls`, so it also serves as a class decorator.

    Args:
        cls: Your batch class. By default an instance is copied and its attributes are searched.
        flatten: Takes an instance, and returns `(children, context)`.
        unflatten: Takes the moved children and that context, and builds a new instance.

    Example:
        >>> @register_type
        ... class Pair:
        ...     def __init__(self, query, answer):
        ...         self.query, self.answer = query, answer
    """
    if not isinstance(cls, type):
        raise TypeError(f"register_type needs a class, got {cls!r}")
    if flatten is None and unflatten is None:
        _registered_splitters[cls] = _split_object
    elif callable(flatten) and callable(unflatten):
        _registered_splitters[cls] = partial(_split_custom, flatten, unflatten)
    else:
        raise TypeError(
            f"flatten and unflatten must both be functions, got {flatten!r} and {unflatten!r}"
        )
    _handling_of.cache_clear()
    return cls


def classify(cls: type) -> Handling:
    """Returns how to take instances of `cls` apart, and whether their own `.to` moves them."""
    # A class may be registered as a pytree node at any time, so that is part of the cache's key.
    return _handling_of(cls, internals.is_pytree(cls))


@cache
def _handling_of(cls: type, is_pytree: bool) -> Handling:
    """Works out the answer of `classify`. The first rule that fits `cls` wins."""
    for base in cls.__mro__:
        if base in _registered_splitters:
            return Handling(_registered_splitters[base], moves_itself=False)
    if issubclass(cls, (*ATOMS, np.ndarray, np.generic)):
        return Handling(None, moves_itself=False)
    if cls in (EdgeIndex, Index):
        return Handling(_split_index, moves_itself=False)
    if issubclass(cls, Tensor):  # `BatchTree` takes the ordinary ones without asking
        return Handling(None, moves_itself=True)

    to_method = getattr(cls, "to", None)
    if issubclass(cls, BaseData):
        return Handling(_split_graph, moves_itself=to_method is not BaseData.to)
    moves_itself = callable(to_method)
    split = _builtin_splitter(cls, is_pytree)
    if split is None and moves_itself:
        split = _split_object  # to find its tensors, and to copy it before `.to` is called
    return Handling(split, moves_itself)


def _builtin_splitter(cls: type, is_pytree: bool) -> Splitter | None:
    """Returns the splitter for Python's containers, records and pytree nodes, or else None."""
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
        return _split_object
    return None


def _split_dict(
    obj: Mapping[Any, Any], make: Callable[[Any], Any] = lambda new: new
) -> ContainerParts:
    """Splits a mapping. `make` turns the new dict into the container that is wanted."""
    keys = list(obj)

    def build(new: list[Any]) -> Any:
        return make(dict(zip(keys, new, strict=True)))

    return keys, list(obj.values()), build


def _split_custom(
    flatten: Callable[..., Any], unflatten: Callable[..., Any], obj: Any
) -> ContainerParts:
    """Splits `obj` with the two functions that the user gave to `register_type`."""
    children, context = flatten(obj)
    if isinstance(children, Mapping):
        return _split_dict(children, lambda new: unflatten(new, context))
    children = list(children)
    return range(len(children)), children, lambda new: unflatten(new, context)


def _split_tuple(obj: Any) -> ContainerParts:
    """Splits an instance of a tuple's subclass, such as a named tuple."""
    cls = type(obj)
    attributes = dict(getattr(obj, "__dict__", {}))

    def build(new: list[Any]) -> Any:
        # A subclass's constructor may take any arguments, so it is bypassed. That is not allowed
        # for those written in C, such as the result of `torch.max`, but they all take a sequence.
        is_written_in_c = hasattr(cls, "n_fields")
        clone = cls(new) if is_written_in_c else tuple.__new__(cls, new)
        getattr(clone, "__dict__", {}).update(attributes)
        return clone

    keys = getattr(obj, "_fields", range(len(obj)))
    return keys, list(obj), build


def _split_object(obj: Any) -> ContainerParts:
    """Splits any object into its items, its attributes and its `__slots__`.

    The new children are written straight into a shallow copy. That bypasses the class's own
    `__setattr__` and `__setitem__`, which may be frozen or have side effects.
    """
    clone = copy.copy(obj)
    if clone is obj:  # a singleton, which must not be changed
        return (), [], lambda _: obj

    # For each child: its key, its value, and a function that writes a new value into the copy.
    cells: list[tuple[Any, Any, Callable[[Any], None]]] = []
    for base in (dict, list, deque):
        if isinstance(obj, base):
            builtin: Any = base
            items = builtin.items(obj) if base is dict else enumerate(builtin.__iter__(obj))
            cells += [
                (key, value, partial(builtin.__setitem__, clone, key)) for key, value in items
            ]

    attributes: Any = getattr(clone, "__dict__", {})
    if attributes is getattr(obj, "__dict__", None):  # a `__setstate__` adopted the original's
        attributes = {**vars(obj)}
        object.__setattr__(clone, "__dict__", attributes)
    cells += [
        (name, value, partial(attributes.__setitem__, name)) for name, value in attributes.items()
    ]

    for name, slot in _slots(type(obj)):
        if hasattr(clone, name):
            cells.append((name, slot.__get__(clone), partial(slot.__set__, clone)))

    def build(new: list[Any]) -> Any:
        for (_, _, write), value in zip(cells, new, strict=True):
            write(value)
        return clone

    keys = [key for key, _, _ in cells]
    children = [value for _, value, _ in cells]
    return keys, children, build


def _slots(cls: type) -> list[tuple[str, Any]]:
    """Returns the name and descriptor of each entry in the `__slots__` of `cls` and its bases."""
    namespaces = (vars(base) for base in cls.__mro__ if "__slots__" in vars(base))
    return [
        (name, member)
        for namespace in namespaces
        for name, member in namespace.items()
        if isinstance(member, MemberDescriptorType)
    ]


def _split_graph(data: Any) -> ContainerParts:
    """Splits a PyG graph into its stores, or into its attributes if it has a single store.

    This covers what `Data.to` covers and no more, so a `Batch` keeps `_slice_dict` on the host.
    """
    clone, stores = internals.shallow_copy(data)
    if len(stores) == 1:  # skipping the level of the stores saves calls
        (mapping,) = stores.values()
        keys, children = [*mapping], [*mapping.values()]

        def build_from_attributes(new: list[Any]) -> Any:
            mapping.update(zip(keys, new, strict=True))
            return clone

        return keys, children, build_from_attributes

    def build_from_stores(new: list[Any]) -> Any:
        for mapping, moved in zip(stores.values(), new, strict=True):
            mapping.update(moved)
        return clone

    return list(stores), list(stores.values()), build_from_stores


def _split_index(index: Tensor) -> ContainerParts:
    """Splits PyG's `EdgeIndex` or `Index` into its data and the tensors that it has cached."""
    return _split_dict(vars(index), partial(internals.rewrap_index, type(index)))


def split_sparse(tensor: Tensor) -> ContainerParts:
    """Splits a sparse tensor into its dense indices and values.

    A sparse tensor can be neither pinned nor recorded on a stream, but those parts can.
    """
    constructor: Callable[..., Tensor]
    if tensor.layout == torch.sparse_coo:
        parts = internals.coo_parts(tensor)
        constructor = partial(torch.sparse_coo_tensor, is_coalesced=tensor.is_coalesced())
    else:
        if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
            parts = [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
        else:
            parts = [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
        constructor = partial(torch.sparse_compressed_tensor, layout=tensor.layout)
    size = tensor.shape

    def build(new: list[Any]) -> Tensor:
        return constructor(*new, size, device=new[0].device, check_invariants=False)

    return range(len(parts)), parts, build
