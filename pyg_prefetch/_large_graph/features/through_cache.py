"""The feature that reads through a `FeatureCache`, and leaves the misses to another feature."""

from abc import ABC, abstractmethod
from functools import partial

import torch
from torch import Tensor

from ..._prefetch.memory import Allocate
from .cache import CacheContents
from .feature import Feature, Rows
from .host import HostFeature
from .resident import ResidentRows


class CachedFeature(Feature, ABC):
    """Wraps `inner`, which reads the array `source` when the cache does not hold a row.

    The cache is asked for every batch, since it may be cleared, or the array edited, at any time.
    With `is_counted`, its lookups and hits appear in `stats`.
    """

    def __init__(
        self,
        inner: Feature,
        source: HostFeature,
        cache: CacheContents,
        stream: torch.Stream,
        is_counted: bool,
    ) -> None:
        self.inner, self._source, self._cache = inner, source, cache
        self.stream, self._is_counted = stream, is_counted
        self._storage_stamp = source.storage_stamp()

    def read(self, ids: Tensor, allocate: Allocate) -> Rows:
        """The rows `ids`, from the cache where it has them, with the counts for `stats`."""
        held = self._cache.rows_of(self._source, self._storage_stamp)
        hits: int | Tensor
        if held is None:
            rows, hits = self.inner.read(ids, allocate), 0
        else:
            rows, hits = self._read_with(held, ids, allocate)
        if not self._is_counted:
            return rows
        counts = ("cache_lookups", ids.shape[0]), ("cache_hits", hits)
        return Rows(rows.tensors, rows.merge, counts)

    @abstractmethod
    def _read_with(
        self, held: ResidentRows, ids: Tensor, allocate: Allocate
    ) -> tuple[Rows, int | Tensor]:
        """The rows `ids`, taken from `held` where it has them, and the number of such hits."""


class CachedHostFeature(CachedFeature):
    """Reads through the cache for ids on the host, so that only the missed rows are sent.

    The host tells hits from misses by itself, without waiting for the device.
    """

    def _read_with(self, held: ResidentRows, ids: Tensor, allocate: Allocate) -> tuple[Rows, int]:
        """Gathers the misses now. They are merged with the hits once they are on the device."""
        tensors, hits = held.split(self._source, ids, allocate)
        return Rows(tensors, partial(held.merge, self.stream)), hits
