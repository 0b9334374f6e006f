"""`FeatureCache`: decides which rows stay on the device, and notices when they are stale.

Node attributes with wide rows are *ranked*: they may be held in part, and the rows with the most
*visits* win. A row's visits are how often an epoch is expected to read it.
"""

import weakref
import zlib
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from ..._keys import NodeType
from ..._memo import edit_stamp
from ..._prefetch import memory
from ..._prefetch.streams import StreamTransfer
from ..._weak import WeakList
from .budget import best_rows, parse_size
from .host import HostFeature
from .resident import ResidentRows

NARROW_ROW_BYTES = 8  # a row up to this size is cheaper to send than to look up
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
    node_type: NodeType  # whose visits rank its rows, if it is ranked
    is_ranked: bool  # if not, it is held whole or not at all


class CacheClient(Protocol):
    """A loader that uses a cache, and tells it what it will ask for."""

    def candidates(self) -> list[Candidate]:
        """The loader's arrays that the cache may hold."""

    def visits(self) -> dict[NodeType, np.ndarray]:
        """An estimate of how often one epoch asks for each node."""


class _Observation(NamedTuple):
    """An array as it was when the cache last looked at it."""

    original: weakref.ref[Tensor | np.ndarray]
    form: object  # its shape and dtype
    edits: object  # a stamp of its memory, and of the edits that torch has counted
    checksum: int  # of some rows, which shows most of the other edits that touch them all


class CacheContents:
    """The rows that a `FeatureCache` holds. Arrays are known by the `id` of the user's object."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.clients: WeakList[CacheClient] = WeakList()
        self.clear()

    @property
    def nbytes(self) -> int:
        """The device memory that the held rows take."""
        return sum(rows.nbytes for rows in self._held.values())

    def clear(self) -> None:
        """Drops all rows, and forgets the arrays and the device that they were for."""
        self._held: dict[int, ResidentRows] = {}
        self._observed: dict[int, _Observation] = {}
        self._device: torch.device | None = None

    def rows_of(self, source: HostFeature, storage_stamp: object) -> ResidentRows | None:
        """The rows held of `source`, unless it was edited or given other memory in this epoch.

        `storage_stamp` is what `source.storage_stamp()` gave when the caller was made.
        """
        rows, seen = self._held.get(id(source.original)), self._recall(source)
        if seen is None or seen.edits != (edit_stamp(source.original), storage_stamp):
            return None
        return rows

    def _recall(self, source: HostFeature) -> _Observation | None:
        """The last observation of `source`, if it was of this very array in its present shape."""
        seen = self._observed.get(id(source.original))
        if seen is None or seen.original() is not source.original:
            return None
        return seen if seen.form == (source.num_rows, source.row_shape, source.dtype) else None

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
            to_upload = self._drop_stale_rows(sources, observed)
        for array_id, ids in to_upload.items():
            self._held[array_id] = ResidentRows(sources[array_id], ids, transfer)
        # What is left of the budget goes to whole arrays, the ranked ones first.
        for array_id, source in {**ranked, **sources}.items():
            if array_id not in self._held and self.nbytes + source.nbytes <= self.max_bytes:
                self._held[array_id] = ResidentRows(source, None, transfer)
        self._observed, self._device = observed, transfer.device

    def _drop_stale_rows(
        self, sources: dict[int, HostFeature], observed: dict[int, _Observation]
    ) -> dict[int, np.ndarray | None]:
        """Drops the arrays that are gone or edited. Returns the ids that the edited ones had."""
        still_held, edited = {}, {}
        for array_id, rows in self._held.items():
            before = self._recall(sources[array_id]) if array_id in sources else None
            if before is None:
                continue
            now = observed[array_id]
            if (before.edits, before.checksum) == (now.edits, now.checksum):
                still_held[array_id] = rows
            else:
                edited[array_id] = rows.ids()
        self._held = still_held
        return edited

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


def is_out_of_memory(error: BaseException) -> bool:
    """Whether `error` says that memory ran out, which Triton and XPU say in their own types.

    Callers then say what did not fit, or fall back to the host engine.
    """
    return isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error)


def _observe(source: HostFeature) -> _Observation:
    """Records an array's present state, so that the next epoch can tell if it has changed."""
    probed = torch.from_numpy(np.linspace(0, source.num_rows - 1, _PROBED_ROWS).astype(np.int64))
    rows = source.gather(probed, memory.allocate_pageable).flatten().view(torch.uint8).numpy()
    return _Observation(
        weakref.ref(source.original),
        form=(source.num_rows, source.row_shape, source.dtype),
        edits=(edit_stamp(source.original), source.storage_stamp()),
        checksum=zlib.crc32(rows.data),
    )
