"""`FeatureCache`: decides which rows stay on the device, and when they are stale."""

import weakref
import zlib
from collections.abc import Hashable
from typing import Any, Protocol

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
        self._known: dict[int, tuple[weakref.ref[Any], Hashable]] = {}
        self._device: torch.device | None = None

    def __repr__(self) -> str:
        return f"{type(self).__name__}(max_bytes={self.max_bytes})"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.max_bytes,)

    def _join(self, client: Client) -> None:
        self._clients[client] = None

    def _table(self, column: Column) -> Table | None:
        known = self._known.get(id(column.value))
        return self._tables.get(id(column.value)) if known and known[0]() is column.value else None

    def _update(self, client: Client, transfer: Transfer) -> None:
        """Refills the cache if it has not seen the features of `client` as they are now."""
        if self._device not in (None, transfer.device):
            raise ValueError(
                f"This feature_cache is on {self._device}, but the loader is on {transfer.device}"
            )
        if all(self._is_current(column) for _, column in client.cacheable()):
            return
        self.clear()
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

    def _is_current(self, column: Column) -> bool:
        known = self._known.get(id(column.value))
        return known is not None and known[0]() is column.value and known[1] == _signature(column)

    def _fill(self, transfer: Transfer) -> None:
        wanted = {client: client.cacheable() for client in list(self._clients)}
        columns = {id(c.value): c for found in wanted.values() for _, c in found}
        plan: dict[int, np.ndarray | None] = {}
        left = self.max_bytes
        ranked = {i: column for i, column in columns.items() if is_ranked(column)}
        if 0 < left < sum(column.rows * column.row_bytes for column in ranked.values()):
            visits = {i: np.zeros(column.rows, np.float32) for i, column in ranked.items()}
            for client, found in wanted.items():
                by_type = client.visits() if any(is_ranked(c) for _, c in found) else {}
                for kind, column in found:
                    if is_ranked(column):
                        visits[id(column.value)] += by_type[kind]
            sizes = [column.row_bytes for column in ranked.values()]
            chosen = best_rows(list(visits.values()), sizes, left)
            for (i, column), ids in zip(ranked.items(), chosen, strict=True):
                left -= len(ids) * column.row_bytes
                if len(ids):
                    plan[i] = None if len(ids) == column.rows else ids
        for i, column in {**ranked, **columns}.items():
            if i not in plan and column.rows * column.row_bytes <= left:
                plan[i], left = None, left - column.rows * column.row_bytes

        for i, rows in plan.items():
            self._tables[i] = Table(columns[i], rows, transfer)
        self._known = {i: (weakref.ref(c.value), _signature(c)) for i, c in columns.items()}
        self._device = transfer.device


def is_cacheable(column: Column) -> bool:
    return not column.late and column.dim == 0 and column.rows * column.row_bytes > 0


def is_ranked(column: Column) -> bool:
    """Whether to cache it row by row. A label is cheaper to send than to look up."""
    return is_cacheable(column) and column.level == "node" and column.row_bytes > 8


def _signature(column: Column) -> Hashable:
    """Changes with any edit through torch, and with most others that touch every row."""
    value = column.value
    probe = torch.from_numpy(np.linspace(0, column.rows - 1, _PROBED_ROWS).astype(np.int64))
    rows = column.gather(probe, memory.plain).flatten().view(torch.uint8).numpy()
    edits = version(value) if isinstance(value, Tensor) else None
    return edits, tuple(value.shape), column.dtype, zlib.crc32(rows.data)
