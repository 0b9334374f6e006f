"""`FeatureCache`: chooses the rows that stay on the device, and notices when they are stale."""

import re
import zlib
from fractions import Fraction
from functools import partial
from numbers import Integral
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from ..._keys import NodeType
from ..._memo import fingerprint
from ..._prefetch.memory import Allocate, allocate_pageable
from ..._prefetch.streams import StreamTransfer
from ..._public import PublicClass
from ..._weak import WeakList
from .device import DeviceFeature
from .feature import Feature, HostFeature, Rows
from .resident import ResidentRows

_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?)b|b)?\s*", re.IGNORECASE)
_PROBED_ROWS = 64
_BINS = 1 << 16


class FeatureCache(metaclass=PublicClass):
    """Keeps the most often sampled feature rows on the device, so that they need not be sent.

    The first epoch fills the cache for all the loaders that share it by then.

    Args:
        max_bytes: The most device memory that the rows may take: a number, or a string such as
            "4GB" or "512MiB".

    Example:
        >>> cache = FeatureCache("4GB")
        >>> train = PrefetchLoader(train_loader, feature_cache=cache)
        >>> valid = PrefetchLoader(valid_loader, feature_cache=cache)
    """

    def __init__(self, max_bytes: int | str) -> None:
        self._contents = CacheContents(_parse_size(max_bytes))

    @property
    def max_bytes(self) -> int:
        """The most device memory that the rows may take."""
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
    """The private side of a cache, through which the package fills and reads it."""
    return cache._contents


class Candidate(NamedTuple):
    """An array that the cache may hold."""

    source: HostFeature
    node_type: NodeType
    is_ranked: bool  # whether it may be held in part, by its most visited rows


class CacheClient(Protocol):
    """A loader that uses a cache, and tells it what it will ask for."""

    def candidates(self) -> list[Candidate]:
        """The loader's arrays that the cache may hold."""

    def visits(self) -> dict[NodeType, np.ndarray]:
        """An estimate of how often one epoch asks for each node."""


class _Observation(NamedTuple):
    """An array as it was when the last epoch began."""

    stamp: object  # `HostFeature.stamp`
    edits: object  # those that torch has counted
    checksum: int  # of some rows, which shows most of the other edits that touch them all


class CacheContents:
    """The rows that a `FeatureCache` holds. Arrays are known by the `id` of the user's object."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.clients: WeakList[CacheClient] = WeakList()
        self.clear()

    @property
    def nbytes(self) -> int:
        return sum(rows.nbytes for rows in self._held.values())

    def clear(self) -> None:
        self._held: dict[int, ResidentRows] = {}
        self._observed: dict[int, _Observation] = {}
        self._device: torch.device | None = None

    def rows_of(self, source: HostFeature) -> ResidentRows | None:
        """The rows held of `source`, unless it was edited or given other memory in this epoch."""
        rows, seen = self._held.get(id(source.original)), self._recall(source)
        return rows if seen and seen.edits == fingerprint(source.original) else None

    def _recall(self, source: HostFeature) -> _Observation | None:
        seen = self._observed.get(id(source.original))
        return seen if seen and seen.stamp == source.stamp else None

    def update(self, transfer: StreamTransfer) -> None:
        """Brings the cache in line with the features of all its loaders, as an epoch starts."""
        if self._device not in (None, transfer.device):
            raise ValueError(
                f"This feature_cache is on {self._device}, but the loader is on "
                f"{transfer.device}. Give each device a cache of its own"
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
        """Uploads what is missing or stale. Rows are ranked again only for a new array."""
        by_client = {client: client.candidates() for client in self.clients}
        candidates = [candidate for found in by_client.values() for candidate in found]
        sources = {id(each.source.original): each.source for each in candidates}
        ranked = {id(each.source.original): each.source for each in candidates if each.is_ranked}
        observed = {array_id: _observe(source) for array_id, source in sources.items()}

        if any(self._recall(source) is None for source in ranked.values()):
            self.clear()
            to_upload = self._choose_rows(by_client, ranked)
        else:
            stale = [key for key in self._held if self._observed[key] != observed.get(key)]
            edited = [key for key in stale if key in sources and self._recall(sources[key])]
            to_upload = {key: self._held[key].ids() for key in edited}
            self._held = {key: rows for key, rows in self._held.items() if key not in stale}
        for array_id, ids in to_upload.items():
            self._held[array_id] = ResidentRows(sources[array_id], ids, transfer)
        # What is left of the budget goes to whole arrays, the ranked ones first.
        for array_id, source in {**ranked, **sources}.items():
            if array_id not in self._held and self.nbytes + source.nbytes <= self.max_bytes:
                self._held[array_id] = ResidentRows(source, None, transfer)
        self._observed, self._device = observed, transfer.device

    def _choose_rows(
        self, by_client: dict[CacheClient, list[Candidate]], ranked: dict[int, HostFeature]
    ) -> dict[int, np.ndarray | None]:
        """The ids to hold of each ranked array, or None for all, if the budget forces a choice."""
        if not 0 < self.max_bytes < sum(source.nbytes for source in ranked.values()):
            return {}
        visits = {
            array_id: np.zeros(each.num_rows, np.float32) for array_id, each in ranked.items()
        }
        for client, candidates in by_client.items():
            own = [candidate for candidate in candidates if candidate.is_ranked]
            visits_by_type = client.visits() if own else {}
            for source, node_type, _ in own:
                # The features may have grown or shrunk since the sampler was built.
                counts = visits_by_type[node_type][: source.num_rows]
                visits[id(source.original)][: len(counts)] += counts
        row_bytes = [source.row_bytes for source in ranked.values()]
        best = best_rows(list(visits.values()), row_bytes, self.max_bytes)
        return {
            array_id: None if len(ids) == ranked[array_id].num_rows else ids
            for array_id, ids in zip(ranked, best, strict=True)
            if len(ids)
        }


class CachedFeature(Feature):
    """Takes the rows that `cache` holds from there, and the others from `inner`.

    The cache is asked for every batch, since it may be cleared, or the array edited, at any time.
    With `is_counted`, its lookups and hits appear in `stats`.
    """

    def __init__(
        self,
        inner: HostFeature | DeviceFeature,
        cache: CacheContents,
        stream: torch.Stream,
        is_counted: bool,
    ) -> None:
        self._inner, self._cache, self._stream, self._is_counted = inner, cache, stream, is_counted

    def read(self, ids: Tensor, allocate: Allocate) -> Rows:
        inner = self._inner
        held = self._cache.rows_of(inner.source if isinstance(inner, DeviceFeature) else inner)
        hits: int | Tensor
        if held is None:
            rows, hits = inner.read(ids, allocate), 0
        elif isinstance(inner, DeviceFeature):
            rows, hits = inner.read_cached(held, ids, allocate)
        else:  # only the misses are sent
            tensors, hits = held.split(inner, ids, allocate)
            rows = Rows(tensors, partial(held.merge, self._stream))
        if not self._is_counted:
            return rows
        counts = ("cache_lookups", ids.shape[0]), ("cache_hits", hits)
        return Rows(rows.tensors, rows.merge, counts)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether `error` says that memory ran out, which Triton and XPU say in their own types."""
    return isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error)


def _observe(source: HostFeature) -> _Observation:
    probed = torch.from_numpy(np.linspace(0, source.num_rows - 1, _PROBED_ROWS).astype(np.int64))
    rows = source.gather(probed, allocate_pageable).flatten().view(torch.uint8).numpy()
    return _Observation(source.stamp, fingerprint(source.original), zlib.crc32(rows.data))


def _parse_size(size: object) -> int:
    """The number of bytes in a size such as 4096, 4e9, "4GB" or "512MiB"."""
    if isinstance(size, str):
        match = _SIZE.fullmatch(size)
        if match is None:
            raise ValueError(f"feature_cache must be a size like '4GB' or '512MiB', got {size!r}")
        number, prefix, binary = match.groups()
        power = " kmgt".index((prefix or " ").lower())
        return int(Fraction(number) * (1024 if binary else 1000) ** power)
    if isinstance(size, float) and size.is_integer():
        size = int(size)
    if isinstance(size, bool) or not isinstance(size, Integral):
        raise TypeError(
            f"feature_cache must be a whole number of bytes or a size like '4GB', got {size!r}"
        )
    if int(size) < 0:
        raise ValueError(f"feature_cache must not be negative, got {size!r}")
    return int(size)


def best_rows(visits: list[np.ndarray], row_bytes: list[int], budget: int) -> list[np.ndarray]:
    """The ids of the rows to cache of each array, ascending, within `budget` bytes in all.

    `visits` says how often an epoch is expected to read each row. A cached byte saves one byte per
    visit, however wide its row. So the most visited rows win.
    """
    # The leading bits of a float order it, and counting those is much faster than sorting.
    bins = [_leading_bits(each) for each in visits]
    bytes_per_bin = np.zeros(_BINS, np.int64)
    for row_bins, size in zip(bins, row_bytes, strict=True):
        bytes_per_bin += np.bincount(row_bins, minlength=_BINS) * size
    bytes_from_top = np.cumsum(bytes_per_bin[::-1])
    whole_bins = int(np.searchsorted(bytes_from_top, budget, side="right"))
    if whole_bins == _BINS:
        return [np.arange(len(each)) for each in visits]

    partial_bin = _BINS - 1 - whole_bins  # its rows share what the bins above it leave
    bytes_left = budget - (int(bytes_from_top[whole_bins - 1]) if whole_bins else 0)
    chosen = []
    for row_bins, size in zip(bins, row_bytes, strict=True):
        is_chosen = row_bins > partial_bin
        ties = np.flatnonzero(row_bins == partial_bin)[: bytes_left // size]
        is_chosen[ties] = True
        bytes_left -= len(ties) * size
        chosen.append(np.flatnonzero(is_chosen))
    return chosen


def _leading_bits(visits: np.ndarray) -> np.ndarray:
    """The first 16 bits after the sign of each float32: a bin that grows with the value."""
    bits: np.ndarray = np.abs(visits, dtype=np.float32).view(np.uint32)
    leading: np.ndarray = (bits >> 15).astype(np.uint16)
    return leading
