"""The steps from indices to PyG's `Batch`: select, cut, finish."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData

from .._compat import internals
from .._compat.sharing import Guard
from .._keys import Slot, StoreKey
from .._transfer.memory import Allocate, plain
from .answers import Asked, Derived, dim_of, node_count_sources
from .graphs import Field, IrregularError, Joined, Listed, Part, kind_of


class Selection(NamedTuple):
    """All that the user's objects have to say about one batch."""

    graphs: int
    parts: dict[Slot, Part]
    nodes: dict[StoreKey, np.ndarray]
    shifts: dict[Slot, np.ndarray]
    reading: Callable[[], AbstractContextManager[object]] = nullcontext


class Cut(NamedTuple):
    graphs: int
    values: dict[Slot, object]
    slices: dict[Slot, Tensor]
    increments: dict[Slot, Tensor | None]
    node_counts: dict[StoreKey, list[int]]  # where the graphs state them


class Collator:
    """Raises `IrregularError` unless its batch of the graphs `trial` is `collate_fn`'s."""

    def __init__(self, graphs: Joined | Listed, collate_fn: Any, trial: np.ndarray) -> None:
        self.graphs, first = graphs, graphs.graph(int(trial[0]))
        self._followed, skipped = (
            set(collate_fn.follow_batch or ()),
            {*(collate_fn.exclude_keys or ()), "ptr"},
        )
        sources = node_count_sources(first)
        self._fields, self._read = list[Field](), list[Field]()
        for key, store in internals.keyed_stores(first).items():
            for name, value in internals.contents(store).items():
                if name in skipped and name != (sources or {}).get(key):
                    continue
                field = Field((key, name), kind_of(name, value), 0, 0)
                if field.kind == "tensor":
                    field = field._replace(dim=dim_of(first, name, value, store), ndim=value.ndim)
                self._read.append(field)
                self._fields += [] if name in skipped else [field]
        self._answers = (
            Asked(graphs, first, self._fields)
            if sources is None
            else Derived(first, self._fields, sources)
        )

        expected = collate_fn([graphs.graph(i) for i in trial.tolist()])
        self._first, self._blank = first, internals.blank_batch(first)
        # Copies of one blank would share whatever a constructor of the user's has made.
        self._is_own = has_own_init(first)
        ours = self.finish(self.cut(plain, self.select(trial)))
        if not _is_same(internals.batch_state(ours), internals.batch_state(expected)):
            raise IrregularError("a trial batch differed from PyG's own")

    def select(self, ids: np.ndarray) -> Selection:
        parts = self.graphs.parts(ids, self._read)
        return Selection(len(ids), parts, *self._answers(ids, parts))

    def cut(self, allocate: Allocate, selection: Selection) -> Cut:
        count, parts, nodes, shifts, reading = selection
        cut, pointers = Cut(count, {}, {}, {}, {}), dict[int, Tensor]()
        zeros = torch.zeros(count, dtype=torch.int64, device="cpu")
        for field in self._fields:
            slot, (key, name), sizes = field.slot, field.slot, parts[field.slot].sizes
            if name == "num_nodes":
                cut.node_counts[key] = parts[slot].pieces
                cut.values[slot] = sum(cut.node_counts[key])
                continue
            cut.increments[slot], increments = None if field.kind == "object" else zeros, None
            if slot in shifts:
                increments = _pointers(shifts[slot])[:-1]
                cut.increments[slot] = torch.from_numpy(increments)
                increments = increments if increments.ndim > 1 or increments[-1] else None
            with reading():
                value = _joined(field, parts[slot], increments, allocate)
            if id(sizes) not in pointers:
                pointers[id(sizes)] = torch.from_numpy(_pointers(sizes))
            cut.values[slot], cut.slices[slot] = value, pointers[id(sizes)]
            if name in self._followed:
                cut.values[key, f"{name}_batch"], cut.values[key, f"{name}_ptr"] = _membership(
                    sizes
                )
        for key, sizes in nodes.items():
            cut.values[key, "batch"], cut.values[key, "ptr"] = _membership(sizes)
        return cut

    def finish(self, cut: Cut) -> object:
        blank = internals.blank_batch(self._first) if self._is_own else self._blank
        batch, stores = internals.shallow_copy(blank)
        for (key, name), value in cut.values.items():
            stores[key][name] = value
        internals.describe_batch(
            batch, cut.graphs, _nested(cut.slices), _nested(cut.increments), cut.node_counts
        )
        return batch


def has_own_init(graph: object) -> bool:
    return type(graph).__init__ not in (Data.__init__, HeteroData.__init__)


def held(selection: Selection) -> Selection:
    """Safe to cut on another thread, whatever happens to the user's tensors meanwhile."""
    parts = {
        slot: part._replace(pieces=[p.detach() if type(p) is Tensor else p for p in part.pieces])
        for slot, part in selection.parts.items()
    }
    guard = Guard([p for part in parts.values() for p in part.pieces if type(p) is Tensor])
    return selection._replace(parts=parts, reading=guard.lock)


def _pointers(sizes: np.ndarray) -> np.ndarray:
    out = np.zeros((len(sizes) + 1, *sizes.shape[1:]), np.int64)
    sizes.cumsum(0, out=out[1:])
    return out


def _membership(sizes: np.ndarray) -> tuple[Tensor, Tensor]:
    return torch.from_numpy(np.arange(len(sizes)).repeat(sizes)), torch.from_numpy(_pointers(sizes))


def _joined(field: Field, part: Part, increments: np.ndarray | None, allocate: Allocate) -> object:
    (sizes, pieces, cut), dim = part, field.dim
    if field.kind == "object":
        return pieces
    if field.kind == "number":
        value = torch.tensor(pieces)
    elif cut is not None:
        value = cut(pieces[0], allocate)
    elif dim is None:
        value = torch.stack(pieces)
    elif part.is_long and _are_alike(pieces, dim, increments):
        return _placed(field.slot, part, dim, increments, allocate)
    else:
        value = torch.cat(pieces, dim)
    return value if increments is None else _shifted(value, increments, sizes, dim or 0)


def _are_alike(pieces: list[Tensor], dim: int, increments: np.ndarray | None) -> bool:
    """Whether no type is promoted and no shape is broadcast."""
    first = pieces[0]
    if increments is not None:
        shape = np.broadcast_shapes(increments.shape[1:], first.shape)
        if first.dtype != torch.int64 or shape != first.shape:
            return False
    return len({(p.dtype, p.shape[:dim], p.shape[dim + 1 :]) for p in pieces}) == 1


def _placed(
    slot: Slot, part: Part, dim: int, increments: np.ndarray | None, allocate: Allocate
) -> Tensor:
    """Copies and shifts each piece in one pass."""
    sizes, first = part.sizes.tolist(), part.pieces[0]
    out = allocate(slot, (*first.shape[:dim], sum(sizes), *first.shape[dim + 1 :]), first.dtype)
    for i, (piece, place) in enumerate(zip(part.pieces, out.split(sizes, dim), strict=True)):
        if increments is None:
            place.copy_(piece)
        else:
            torch.add(piece, torch.from_numpy(increments)[i], out=place)
    return out


def _shifted(value: Tensor, increments: np.ndarray, sizes: np.ndarray, dim: int) -> Tensor:
    """As adding each graph's increment to its own piece would give, type promotion included."""
    shape = (1,) * (value.ndim - increments.ndim + 1) + increments.shape[1:]
    if len(shape) == value.ndim and shape[dim] == 1 and value.dtype == torch.int64:
        each = increments.reshape(-1, *shape).swapaxes(0, dim + 1)[0]
        if all(own in (1, size) for own, size in zip(shape, value.shape, strict=True)):
            array = value.numpy()
            array += each.repeat(sizes, dim)
            return value
    pieces = zip(value.split(sizes.tolist(), dim), torch.from_numpy(increments), strict=True)
    return torch.cat([piece + increment for piece, increment in pieces], dim)


def _nested(by_slot: dict[Slot, Any]) -> dict[object, Any]:
    found: dict[object, Any] = {}
    for (key, name), value in by_slot.items():
        (found if key is None else found.setdefault(key, {}))[name] = value
    return found


def _is_same(a: Any, b: Any) -> bool:
    if type(a) is not type(b):
        return False
    if isinstance(a, Tensor):
        raw = (t.flatten().view(torch.uint8) if t.numel() else t.flatten() for t in (a, b))
        return (a.dtype, a.shape) == (b.dtype, b.shape) and torch.equal(*raw)
    if isinstance(a, dict):
        return _is_same(list(a.items()), list(b.items()))
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(_is_same, a, b))
    return a is b or (isinstance(a, Number | str) and a == b)
