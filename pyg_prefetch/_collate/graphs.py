"""Where a data set keeps its graphs: joined into one tensor per attribute, or in a list."""

import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import InMemoryDataset
from torch_geometric.data.separate import separate

from .._compat import internals
from .._features.column import is_gatherable, raw_dtype
from .._keys import Slot, StoreKey
from .._transfer.memory import Allocate

Kind = Literal["tensor", "number", "object"]  # how PyG joins the values

_ROWS_PER_COPY = 1024


class IrregularError(Exception):
    """Says why a batch might differ from PyG's."""


class Field(NamedTuple):
    slot: Slot
    kind: Kind
    dim: int | None  # along which tensors are joined; None stacks them
    ndim: int


class Part(NamedTuple):
    """One attribute of a batch's graphs."""

    sizes: np.ndarray
    pieces: list[Any]  # a value per graph, or what `cut` takes
    cut: Callable[[Tensor, Allocate], Tensor] | None = None

    @property
    def is_long(self) -> bool:
        """Whether a copy per graph beats one operator for all."""
        return int(self.sizes.sum()) >= _ROWS_PER_COPY * len(self.sizes)


def kind_of(name: str, value: object) -> Kind:
    if type(value) is Tensor and is_gatherable(value):
        return "tensor"
    if isinstance(value, int | float):
        return "number"
    first = value[0] if isinstance(value, list | tuple) and value else value
    if hasattr(first, "to") or isinstance(value, Mapping):
        what = (
            "learned, sparse or on a device"
            if type(value) is Tensor
            else f"a {type(value).__name__}"
        )
        raise IrregularError(f"the graphs' {name!r} is {what}")
    return "object"


def _objects(field: Field, values: list[Any]) -> Part:
    if kind_of(field.slot[1], values[0]) != field.kind:
        raise IrregularError(f"the graphs' {field.slot[1]!r} differ in type")
    return Part(np.ones(len(values), np.int64), values)


class Listed:
    """Read afresh for every batch, so nothing is copied."""

    def __init__(self, graphs: Sequence[Any], first: int) -> None:
        self._graphs, self._type = graphs, type(graphs[first])
        stores = internals.keyed_stores(graphs[first])
        self._names = {key: tuple(internals.contents(store)) for key, store in stores.items()}
        self._asked: dict[int, tuple[list[int], list[object]]] = {}
        self.count, self._is_checked = len(graphs), False
        self.signature: Hashable = id(graphs), self.count, self._type, *self._names.items()

    def graph(self, i: int) -> Any:
        return self._graphs[i]

    def check(self, ids: np.ndarray) -> None:
        """Only once: each batch is checked too."""
        if not self._is_checked:
            self._stores(ids)
        self._is_checked = True

    def _stores(self, ids: np.ndarray) -> dict[StoreKey, list[dict[str, Any]]]:
        graphs = list(map(self._graphs.__getitem__, ids.tolist()))
        if set(map(type, graphs)) != {self._type}:
            raise IrregularError("the graphs are of different classes")
        stores = internals.contents_of_all(graphs)
        if [(key, *set(map(tuple, s))) for key, s in stores.items()] != list(self._names.items()):
            raise IrregularError("the graphs have different attributes")
        return stores

    def parts(self, ids: np.ndarray, fields: list[Field]) -> dict[Slot, Part]:
        stores, parts = self._stores(ids), {}
        for field in fields:
            key, name = field.slot
            values = list(map(operator.itemgetter(name), stores[key]))
            parts[field.slot] = (self._tensors if field.kind == "tensor" else _objects)(
                field, values
            )
        return parts

    def _tensors(self, field: Field, values: list[Any]) -> Part:
        first, dim = values[0], field.dim
        is_plain = set(map(type, values)) == {Tensor} and not any(map(_is_learned, values))
        try:
            if is_plain and first.ndim == field.ndim and is_gatherable(first):
                sizes = [1] * len(values) if dim is None else [v.shape[dim] for v in values]
                return Part(np.array(sizes), values)
        except IndexError:
            pass
        raise IrregularError(f"the graphs' {field.slot[1]!r} differ in type or in dimensions")

    def changed(self, ids: np.ndarray) -> list[int]:
        """Those whose attributes are not the ones that it last saw."""
        found, stores = [], self._stores(ids).values()
        for i, *own in zip(ids.tolist(), *stores, strict=True):
            values = [value for store in own for value in store.values()]
            stamp = [*map(id, values), *internals.versions(values)]
            if i not in self._asked or self._asked[i][0] != stamp:
                self._asked[i] = stamp, values  # held, so that no id is used again
                found.append(i)
        return found


_is_learned = operator.attrgetter("requires_grad")
_outline = operator.attrgetter("ndim", "requires_grad")


class Joined:
    """An `InMemoryDataset`'s own tensors, and the slices that say where each graph lies."""

    def __init__(self, dataset: InMemoryDataset, first: int) -> None:
        self._dataset, self._data = dataset, internals.joined_graphs(dataset)
        self._stores = internals.keyed_stores(self._data)
        self._values: dict[Slot, Any] = {}
        self._slices: dict[Slot, Any] = {}
        self._cut: dict[Slot, tuple[np.ndarray, Tensor]] = {}
        # The cached graphs, their stores and their values, as `check` last found them.
        self._items, self._cached, self._seen = list[Any](), list[dict[str, Any]](), list[Any]()
        for key, store in self._stores.items():
            slices = dataset.slices if key is None else dataset.slices.get(key, {})
            for name, value in internals.contents(store).items():
                if name == "num_nodes":
                    self._values[key, name] = internals.node_counts_in(store)
                elif name in slices:
                    self._values[key, name], self._slices[key, name] = value, slices[name]
        held = [*self._values.values(), *self._slices.values()]
        edits = [
            (internals.version(v), v.data_ptr())
            for v in held
            if type(v) is Tensor and is_gatherable(v)
        ]
        self.count = dataset.len()
        self.signature: Hashable = id(self._data), *self._values, *map(id, held), *edits

    def graph(self, i: int) -> Any:
        """As the data set would give it, but without filling its cache."""
        return separate(type(self._data), self._data, i, self._dataset.slices, decrement=False)

    def changed(self, ids: np.ndarray) -> list[int]:
        return []  # or its signature would have

    def parts(self, ids: np.ndarray, fields: list[Field]) -> dict[Slot, Part]:
        parts, shared = {}, dict[int, tuple[np.ndarray, np.ndarray, list[np.ndarray]]]()
        for field in fields:
            if field.kind != "tensor":
                values = self._values[field.slot]
                parts[field.slot] = _objects(field, [values[i] for i in ids.tolist()])
                continue
            bounds, raw = self._cut.get(field.slot) or self._prepare(field)
            if id(bounds) not in shared:
                shared[id(bounds)] = bounds[ids], bounds[ids + 1] - bounds[ids], []
            (starts, sizes, index), dtype = shared[id(bounds)], self._values[field.slot].dtype
            part = Part(
                sizes, [raw], partial(_cut, field.slot, field.dim or 0, dtype, starts, sizes, index)
            )
            if field.dim is not None and part.is_long:
                spans = zip(starts.tolist(), sizes.tolist(), strict=True)
                part = Part(sizes, [raw.view(dtype).narrow(field.dim, *span) for span in spans])
            parts[field.slot] = part
        return parts

    def _prepare(self, field: Field) -> tuple[np.ndarray, Tensor]:
        (key, name), value = field.slot, self._values[field.slot]
        dim = self._data.__cat_dim__(name, value, self._stores[key])
        bounds = np.array(torch.as_tensor(self._slices[field.slot]).tolist(), np.int64)
        is_same = (
            dim is None if field.dim is None else dim is not None and dim % value.ndim == field.dim
        )
        is_inside = (
            bounds.shape == (self.count + 1,)
            and (np.diff([0, *bounds, value.shape[dim or 0]]) >= 0).all()
        )
        keeps_format = value.ndim > 3 and not value.is_contiguous()  # as `cat` does channels last
        if not (is_same and is_inside) or keeps_format or value.is_conj() or value.is_neg():
            raise IrregularError(f"the joined {name!r} is not laid out as its graphs' are")
        # Attributes with the same slices share them, and so one index for each batch.
        bounds = next((b for b, _ in self._cut.values() if np.array_equal(b, bounds)), bounds)
        self._cut[field.slot] = bounds, value.detach().view(raw_dtype(value.dtype))
        return self._cut[field.slot]

    def check(self, ids: np.ndarray) -> None:
        """PyG serves a graph from its cache once it has been read, whatever has changed since."""
        cache = internals.cached_graphs(self._dataset)
        items = list(map(cache.__getitem__, ids.tolist())) if cache else []
        if _are_same(items, self._items) and _are_same(_values_in(self._cached), self._seen):
            return
        held = [i for i, item in zip(ids.tolist(), items, strict=False) if item is not None]
        stores = internals.contents_of_all([cache[i] for i in held]) if held else {}
        expected = internals.contents_of_all([self.graph(held[0])]) if held else {}
        for key, (fresh,) in expected.items():
            is_same = set(map(tuple, stores.get(key, ()))) == {tuple(fresh)}
            if not (
                is_same
                and all(self._are_views((key, n), fresh[n], held, stores[key]) for n in fresh)
            ):
                raise IrregularError("the data set's cached graphs differ from its joined tensors")
        self._items, self._cached = items, list(chain.from_iterable(stores.values()))
        self._seen = _values_in(self._cached)

    def _are_views(
        self, slot: Slot, fresh: Any, ids: list[int], stores: list[dict[str, Any]]
    ) -> bool:
        values, whole = list(map(operator.itemgetter(slot[1]), stores)), self._values[slot]
        if type(whole) is not Tensor:
            return all(
                value is whole[i] or value == whole[i] for i, value in zip(ids, values, strict=True)
            )
        if set(map(type, values)) != {Tensor} or set(map(_outline, values)) != {_outline(fresh)}:
            return False
        dim = self._data.__cat_dim__(slot[1], whole, self._stores[slot[0]])
        bounds = np.array(self._slices[slot].tolist())
        starts, shapes = bounds[ids], np.tile(fresh.shape, (len(ids), 1))
        if dim is not None:
            shapes[:, dim] = np.diff(bounds)[ids]
        places = whole.data_ptr() + starts * whole.stride(dim or 0) * whole.itemsize
        is_there = (np.array(list(map(Tensor.data_ptr, values))) == places) | ~shapes.all(axis=1)
        layouts = set(map(Tensor.stride, values))
        return (
            bool(is_there.all())
            and layouts == {fresh.stride()}
            and np.array_equal([v.shape for v in values], shapes)
        )


def _values_in(stores: list[dict[str, Any]]) -> list[Any]:
    return list(chain.from_iterable(map(dict.values, stores)))


def _are_same(a: list[Any], b: list[Any]) -> bool:
    return len(a) == len(b) and all(map(operator.is_, a, b))


def _cut(
    slot: Slot,
    dim: int,
    dtype: torch.dtype,
    starts: np.ndarray,
    sizes: np.ndarray,
    index: list[np.ndarray],
    raw: Tensor,
    allocate: Allocate,
) -> Tensor:
    """With NumPy, which wakes no thread pool. `index` is filled by the first part to need it."""
    if not index:
        ends = sizes.cumsum()
        index.append((starts - ends + sizes).repeat(sizes) + np.arange(ends[-1]))
    out = allocate(slot, (*raw.shape[:dim], len(index[0]), *raw.shape[dim + 1 :]), dtype)
    if out.nbytes:
        target = (out if dtype == raw.dtype else out.view(raw.dtype)).numpy()
        source = np.from_dlpack(raw)
        if source.flags.c_contiguous:
            source.take(index[0], dim, target, "clip")  # "raise" would copy it twice
        else:  # such as a `TUDataset`'s x, which `take` would first copy whole
            target.swapaxes(0, dim)[...] = source.swapaxes(0, dim)[index[0]]
    return out
