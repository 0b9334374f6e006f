"""`FeatureCache`: decides which rows stay on the device, and when they are stale."""

import weakref
import zlib
from collections.abc import Hashable
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from .._compat.internals import version
from .._keys import StoreKey
from .._pipeline.weak import WeakList
from .._transfer import memory
from .._transfer.streams import StreamTransfer
from .budget import best_rows, parse_size
from .column import Column
from .dense import Dense
from .resident import ResidentRows

_PROBED_ROWS = 64


class FeatureCache:
    """Keeps up to `max_bytes` of the most visited feature rows on the device.

    `max_bytes` is a number, or a string such as "4GB" or "512MiB". The first epoch fills the
    cache for all the loaders that share it by then.
    """

    def __init__(self, max_bytes: int | str) -> None:
        self._contents = CacheContents(parse_size(max_bytes))

    @property
    def max_bytes(self) -> int:
        return self._contents.max_bytes

    @property
    def nbytes(self) -> int:
        """The device memory in use."""
        return self._contents.nbytes

    def clear(self) -> None:
        """Frees the device memory. The next epoch reads the features afresh."""
        self._contents.clear()

    def __repr__(self) -> str:
        return f"{type(self).__name__}(max_bytes={self.max_bytes})"

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.max_bytes,)


def contents_of(cache: FeatureCache) -> "CacheContents":
    return cache._contents


class Client(Protocol):
    def cacheable(self) -> list[Dense]: ...

    def visits(self) -> dict[StoreKey, np.ndarray]: ...


class _Known(NamedTuple):
    """Features as they were when the cache last looked."""

    original: weakref.ref[Tensor | np.ndarray]
    shape: Hashable
    edits: Hashable  # made through torch
    probe: int  # a checksum of some rows, which shows most other edits that touch them all


class CacheContents:
    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.clients: WeakList[Client] = WeakList()
        self.clear()

    @property
    def nbytes(self) -> int:
        return sum(rows.nbytes for rows in self._held.values())

    def clear(self) -> None:
        self._held: dict[int, ResidentRows] = {}  # like `_known`, by the id of the features
        self._known: dict[int, _Known] = {}
        self._device: torch.device | None = None

    def rows_of(self, column: Column) -> ResidentRows | None:
        """None also if the features were edited since the epoch began."""
        rows, known = self._held.get(id(column.original)), self._recall(column)
        return rows if known is not None and known.edits == edits(column) else None

    def _recall(self, column: Column) -> _Known | None:
        known = self._known.get(id(column.original))
        if known and known.original() is column.original and known.shape == _shape(column):
            return known
        return None

    def update(self, transfer: StreamTransfer) -> None:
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
            if not is_out_of_memory(error):
                raise
            cause = str(error)
        # Outside the handler, whose traceback would keep the half-filled rows allocated.
        raise torch.OutOfMemoryError(
            f"feature_cache of {self.max_bytes} bytes does not fit on {transfer.device}; "
            f"choose a smaller size. {cause}"
        )

    def _fill(self, transfer: StreamTransfer) -> None:
        wanted = {client: client.cacheable() for client in self.clients}
        features = [feature for found in wanted.values() for feature in found]
        columns = {id(f.column.original): f.column for f in features}
        ranked = {id(f.column.original): f.column for f in features if is_ranked(f)}
        now = {i: _observe(column) for i, column in columns.items()}
        before = {i: known for i, c in columns.items() if (known := self._recall(c)) is not None}
        if ranked.keys() - before.keys():
            self.clear()
            fill = self._rank(wanted, ranked)
        else:  # the same matrices, so the same rows of those that have changed
            held = [i for i in self._held if i in before]
            fill = {i: self._held[i].ids() for i in held if before[i][1:] != now[i][1:]}
            self._held = {i: self._held[i] for i in held if i not in fill}
        for i, ids in fill.items():
            self._held[i] = ResidentRows(columns[i], ids, transfer)
        for i, column in {**ranked, **columns}.items():
            if i not in self._held and self.nbytes + column.nbytes <= self.max_bytes:
                self._held[i] = ResidentRows(column, None, transfer)
        self._known, self._device = now, transfer.device

    def _rank(
        self, wanted: dict[Client, list[Dense]], ranked: dict[int, Column]
    ) -> dict[int, np.ndarray | None]:
        """The rows to hold of each matrix, unless all of them fit, or none."""
        if not 0 < self.max_bytes < sum(column.nbytes for column in ranked.values()):
            return {}
        visits = {i: np.zeros(column.rows, np.float32) for i, column in ranked.items()}
        for client, found in wanted.items():
            own = list(filter(is_ranked, found))
            by_type = client.visits() if own else {}
            for feature in own:  # the features may have grown since the sampler was built
                counts = by_type[feature.attribute.slot[0]][: feature.column.rows]
                visits[id(feature.column.original)][: len(counts)] += counts
        sizes = [column.row_bytes for column in ranked.values()]
        chosen = zip(ranked, best_rows(list(visits.values()), sizes, self.max_bytes), strict=True)
        return {i: None if len(ids) == ranked[i].rows else ids for i, ids in chosen if len(ids)}


def is_ranked(feature: Dense) -> bool:
    """Whether to cache it row by row. A label is cheaper to send than to look up."""
    return feature.attribute.level == "node" and feature.column.row_bytes > 8


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error)


def edits(column: Column) -> Hashable:
    """Changes when torch sees an edit: in place, or by `.data = ...`."""
    original = column.original
    return (version(original), column.place) if isinstance(original, Tensor) else None


def _shape(column: Column) -> Hashable:
    return column.rows, column.row_shape, column.dtype


def _observe(column: Column) -> _Known:
    probe = torch.from_numpy(np.linspace(0, column.rows - 1, _PROBED_ROWS).astype(np.int64))
    rows = column.gather(probe, memory.plain).flatten().view(torch.uint8).numpy()
    return _Known(
        weakref.ref(column.original), _shape(column), edits(column), zlib.crc32(rows.data)
    )
