"""`FeatureCache`: decides which rows stay on the device, and when they are stale."""

import weakref
import zlib
from collections.abc import Hashable
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from .._internals import version
from .._transfer import Transfer
from . import memory
from .budget import best_rows, parse_size
from .gather import Column
from .table import Table
from .topology import Key

_PROBED_ROWS = 64


class Client(Protocol):
    def cacheable(self) -> list[tuple[Key, Column]]: ...

    def visits(self) -> dict[Key, np.ndarray]: ...


class _Known(NamedTuple):
    """Features as they were when the cache last looked."""

    value: weakref.ref[Any]
    shape: Hashable
    edits: int | None  # made through torch
    probe: int  # a checksum of some rows, which shows most other edits that touch them all


class FeatureCache:
    """Keeps up to `max_bytes` of the most visited feature rows on the device.

    `max_bytes` is a number, or a string such as "4GB" or "512MiB". The first epoch fills the
    cache for all the loaders that share it by then.
    """

    def __init__(self, max_bytes: int | str) -> None:
        self._max_bytes = parse_size(max_bytes)
        self._clients: weakref.WeakKeyDictionary[Client, None] = weakref.WeakKeyDictionary()
        self.clear()

    @property
    def max_bytes(self) -> int:
        return self._max_bytes

    @property
    def nbytes(self) -> int:
        """The device memory in use."""
        return sum(table.nbytes for table in self._tables.values())

    def clear(self) -> None:
        """Frees the device memory. The next epoch reads the features afresh."""
        self._tables: dict[int, Table] = {}  # like `_known`, by the id of the features
        self._known: dict[int, _Known] = {}
        self._device: torch.device | None = None

    def __repr__(self) -> str:
        return f"{type(self).__name__}(max_bytes={self.max_bytes})"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.max_bytes,)

    def _join(self, client: Client) -> None:
        self._clients[client] = None

    def _table(self, column: Column) -> Table | None:
        """None also if the features were edited since the epoch began."""
        table, known = self._tables.get(id(column.value)), self._recall(column)
        return table if known is not None and known.edits == _edits(column) else None

    def _recall(self, column: Column) -> _Known | None:
        known = self._known.get(id(column.value))
        if known is not None and known.value() is column.value and known.shape == _shape(column):
            return known
        return None

    def _update(self, transfer: Transfer) -> None:
        """Brings the cache in line with the features of all its loaders."""
        if self._device not in (None, transfer.device):
            raise ValueError(
                f"This feature_cache is on {self._device}, but the loader is on {transfer.device}"
            )
        try:
            self._fill(transfer)
            return
        except BaseException as error:
            self.clear()
            cause = str(error)
            if not isinstance(error, torch.OutOfMemoryError) and "out of memory" not in cause:
                raise
        # Outside the handler, whose traceback would keep the half-filled table allocated.
        raise torch.OutOfMemoryError(
            f"feature_cache of {self.max_bytes} bytes does not fit on {transfer.device}; "
            f"choose a smaller size. {cause}"
        )

    def _fill(self, transfer: Transfer) -> None:
        wanted = {client: client.cacheable() for client in list(self._clients)}
        columns = {id(c.value): c for found in wanted.values() for _, c in found}
        now = {i: _observe(column) for i, column in columns.items()}
        before = {i: known for i, c in columns.items() if (known := self._recall(c)) is not None}
        if any(is_ranked(column) and i not in before for i, column in columns.items()):
            self.clear()
            plan = self._rank(wanted, {i: c for i, c in columns.items() if is_ranked(c)})
        else:  # the same matrices, so the same rows of those that have changed
            held = [i for i in self._tables if i in before]
            plan = {i: self._tables[i].ids() for i in held if before[i][1:] != now[i][1:]}
            self._tables = {i: self._tables[i] for i in held if i not in plan}
        for i, rows in plan.items():
            self._tables[i] = Table(columns[i], rows, transfer)
        for i, column in sorted(columns.items(), key=lambda entry: not is_ranked(entry[1])):
            if i not in self._tables and self.nbytes + _nbytes(column) <= self.max_bytes:
                self._tables[i] = Table(column, None, transfer)
        self._known, self._device = now, transfer.device

    def _rank(
        self, wanted: dict[Client, list[tuple[Key, Column]]], ranked: dict[int, Column]
    ) -> dict[int, np.ndarray | None]:
        """The rows to hold of each matrix, unless all of them fit, or none."""
        if not 0 < self.max_bytes < sum(map(_nbytes, ranked.values())):
            return {}
        visits = {i: np.zeros(column.rows, np.float32) for i, column in ranked.items()}
        for client, found in wanted.items():
            own = [(kind, id(column.value)) for kind, column in found if is_ranked(column)]
            by_type = client.visits() if own else {}
            for kind, i in own:
                visits[i] += by_type[kind]
        sizes = [column.row_bytes for column in ranked.values()]
        chosen = zip(ranked, best_rows(list(visits.values()), sizes, self.max_bytes), strict=True)
        return {i: None if len(ids) == ranked[i].rows else ids for i, ids in chosen if len(ids)}


def is_cacheable(column: Column) -> bool:
    return not column.late and column.dim == 0 and _nbytes(column) > 0


def is_ranked(column: Column) -> bool:
    """Whether to cache it row by row. A label is cheaper to send than to look up."""
    return is_cacheable(column) and column.level == "node" and column.row_bytes > 8


def _nbytes(column: Column) -> int:
    return column.rows * column.row_bytes


def _shape(column: Column) -> Hashable:
    return column.rows, column.row_shape, column.dtype


def _edits(column: Column) -> int | None:
    return version(column.value) if isinstance(column.value, Tensor) else None


def _observe(column: Column) -> _Known:
    probe = torch.from_numpy(np.linspace(0, column.rows - 1, _PROBED_ROWS).astype(np.int64))
    rows = column.gather(probe, memory.plain).flatten().view(torch.uint8).numpy()
    return _Known(weakref.ref(column.value), _shape(column), _edits(column), zlib.crc32(rows.data))
