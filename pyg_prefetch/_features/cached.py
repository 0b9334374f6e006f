"""A dense feature of which the cache may hold rows."""

from collections.abc import Collection
from functools import partial

from .._graph.sample import Sample
from .._transfer.memory import Allocate
from .._transfer.streams import StreamTransfer
from .cache import CacheContents, is_ranked
from .column import is_gatherable
from .dense import Dense
from .feature import Attribute, Feature, Rows


class Cached(Dense):
    """The host has the ids, so it tells hits from misses with no synchronisation."""

    def __init__(
        self, attribute: Attribute, cache: CacheContents, transfer: StreamTransfer
    ) -> None:
        super().__init__(attribute)
        self._cache, self._stream, self._is_counted = cache, transfer.stream, is_ranked(self)

    def read(self, sample: Sample, allocate: Allocate) -> Rows:
        ids, held = self.attribute.ids(sample), self._cache.rows_of(self.column)
        if held is None:
            tensors, merge, hits = [self.column.gather(ids, allocate)], None, 0
        else:
            tensors, hits = held.split(self.column, ids, allocate)
            merge = partial(held.merge, self._stream)
        counts = ("cache_lookups", ids.shape[0]), ("cache_hits", hits)
        return Rows(tensors, merge, counts if self._is_counted else ())


def is_cacheable(attribute: Attribute, keep: Collection[str]) -> bool:
    _, level, value, dim, _ = attribute
    has_rows = level != "graph" and is_gatherable(value) and not dim % value.ndim and value.nbytes
    return bool(has_rows) and not attribute.is_kept(keep)


def cached(cache: CacheContents, transfer: StreamTransfer, attribute: Attribute) -> Feature | None:
    return Cached(attribute, cache, transfer) if is_cacheable(attribute, transfer.keep) else None
