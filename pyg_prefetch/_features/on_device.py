"""A host feature for the device engine, whose ids are on the device."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from .._graph.sample import Sample
from .._graph.topology import Topology
from .._transfer.memory import Allocate
from .._transfer.streams import StreamTransfer
from .cache import CacheContents, edits, is_ranked
from .column import is_gatherable
from .dense import Dense
from .feature import Attribute, Feature, Rows
from .pinned import PinnedRows, is_pinned
from .resident import ResidentRows

MIRRORED_ROW_BYTES = 8


class OnDevice(Dense):
    """Reads its rows where they lie: in the cache, in pinned memory, or in a mirror of its own.

    It is read on one thread, with the engine's stream current. Its ids lie below `count`.
    """

    def __init__(
        self,
        attribute: Attribute,
        cache: CacheContents | None,
        transfer: StreamTransfer,
        count: int,
    ) -> None:
        super().__init__(attribute)
        self.is_short = self.column.rows < count  # no kernel checks its ids
        self._cache, self._transfer = cache, transfer
        self._is_counted = cache is not None and is_ranked(self)
        self._pinned = (
            PinnedRows(self.column, transfer.device) if is_pinned(attribute.value) else None
        )
        self._mirror: tuple[Hashable, ResidentRows] | None = None

    @property
    def is_direct(self) -> bool:
        """Whether it needs no mirror."""
        held = self._cache and self._cache.rows_of(self.column)
        return self._pinned is not None or bool(held and held.is_whole)

    @property
    def is_mirrored(self) -> bool:
        return not self.is_direct and self.column.row_bytes <= MIRRORED_ROW_BYTES

    def outline(self) -> Hashable:
        """What decides which kernel reads it."""
        column, held = self.column, self._cache and self._cache.rows_of(self.column)
        strides = self._pinned and self.attribute.value.stride()
        return column.name, column.dtype, column.row_shape, strides, held and held.is_whole

    def mirror(self) -> ResidentRows:
        now = edits(self.column)
        if self._mirror is None or self._mirror[0] != now:
            self._mirror = None  # frees the old one first
            self._mirror = now, ResidentRows(self.column, None, self._transfer)
        return self._mirror[1]

    def read(self, sample: Sample, allocate: Allocate) -> Rows:
        ids, column, stream = self.attribute.ids(sample), self.column, self._transfer.stream
        held, hits = self._cache and self._cache.rows_of(column), 0
        if self.is_short:
            rows = column.gather(ids.cpu(), allocate)
        elif held and held.is_whole:
            rows, hits = held.merge(stream, [ids]), ids.shape[0]
        elif self._pinned and held:
            slots = held.slots_on(stream)
            rows = self._pinned.gather(ids.long(), held.rows_on(stream), slots)
            return Rows([rows], None, self._counts(ids, _hits(slots, ids)))
        elif self._pinned:
            rows = self._pinned.gather(ids.long(), None, None)
        elif column.row_bytes <= MIRRORED_ROW_BYTES:
            rows = self.mirror().merge(stream, [ids])
        else:  # edited, replaced or dropped from the cache in mid-epoch: slow, until the next plan
            rows = column.gather(ids.cpu(), allocate)
        return Rows([rows], None, self._counts(ids, hits))

    def _counts(self, ids: Tensor, hits: int | Tensor) -> tuple[tuple[str, int | Tensor], ...]:
        return (("cache_lookups", ids.shape[0]), ("cache_hits", hits)) if self._is_counted else ()


def _hits(slots: Tensor, ids: Tensor) -> Tensor:
    """On its way to the host, to be read once the stream has got there."""
    count = torch.empty((), dtype=torch.int64, device="cpu", pin_memory=True)
    return count.copy_((slots.index_select(0, ids) >= 0).sum(), non_blocking=True)


def on_device(
    cache: CacheContents | None,
    transfer: StreamTransfer,
    topology: Callable[[], Topology],
    attribute: Attribute,
) -> Feature | None:
    if attribute.level == "graph" or not is_gatherable(attribute.value):
        return None
    graph, key = topology(), attribute.slot[0]
    if attribute.level == "node":
        return OnDevice(attribute, cache, transfer, graph.num_nodes.get(key, 0))
    return OnDevice(attribute, cache, transfer, len(graph.csc[key][1]) if key in graph.csc else 0)
