"""The stages of the collate path. A batch passes through them in this order:

1. `read`, on the caller's thread, gives a `Selection`, or a batch that PyG has joined.
2. `hold` keeps a selection's memory in place. It is needed only if another thread joins it.
3. `join`, on any thread, gives a `Batch` on the host. `BatchTree` takes that apart for a transfer.
4. `pad` runs on the caller's thread, as it may read trial batches and call `__inc__`.
"""

from typing import Any

from .._memo import Memos
from .._order.collated import CollatedOrder
from .._order.order import IndexBatch
from .._prefetch.memory import Allocate
from .._refusal import ObstacleError, Refusal
from .._source import Unsupported
from .._stats import Stats, add, padding_counts
from .collator import GraphCollator
from .join import Selection
from .pad import BatchPadder, padder_for


class CollateStages:
    """The set-up and the stages of one epoch."""

    _padder: BatchPadder

    def __init__(
        self, loader: Any, memos: Memos, indices: CollatedOrder, allocate: Allocate, stats: Stats
    ) -> None:
        self._loader, self._memos, self._allocate, self._stats = loader, memos, allocate, stats
        indices.why_not_resumable = ""
        try:
            self._collator = GraphCollator(loader, memos, is_resuming=indices.loaded is not None)
        except Unsupported as reason:
            indices.why_not_resumable = str(reason)
            cause, _, remedy = str(reason).rpartition(". ")
            raise ObstacleError(Refusal(cause, remedy)) from None
        stats.reason = self._collator.reason or stats.reason

    def read(self, indices: IndexBatch) -> object:
        selected = self._collator.read(indices.as_given, indices.as_array)
        self._stats.reason = self._collator.reason or self._stats.reason
        return selected

    def hold(self, selected: object) -> object:
        if type(selected) is Selection:
            selected.hold()
        return selected

    def join(self, selected: object) -> object:
        return selected.join(self._allocate) if type(selected) is Selection else selected

    def set_up_padding(self) -> None:
        self._padder = padder_for(self._loader, self._memos)

    def pad(self, batch: object) -> object:
        add(self._stats, padding_counts(*self._padder.pad(batch)))
        return batch
