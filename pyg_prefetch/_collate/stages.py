"""The stages of the collate path. A batch passes through them in this order:

1. `read` takes the batch's indices, and reads the items unless they can stay in their storage.
2. `select` finds the values that make up the batch, or has PyG make the batch.
3. `hold` runs only if another thread joins the batch.
4. `join` copies the values into a `Batch`. It is the only stage that may run on the pool.
5. `pad` runs only with `pad=True`.
"""

from functools import partial
from typing import Any

import numpy as np

from .._facts import CollateFacts
from .._memo import Memos
from .._refusal import ObstacleError, Refusal
from .._stats import Stats, add, padding_counts
from .._transfer.memory import Allocate
from .collator import GraphCollator, ReadyBatch, describe_failure
from .from_storage import StoredGraphs
from .indices import IndexBatch, IndexBatches
from .items import read_items
from .join import join_selection
from .pad import BatchPadder
from .schema import AnyGraph, CannotJoinError
from .selection import Selection, make_thread_safe

_MOST_TRIAL_GRAPHS = 8


class CollateStages:
    """The set-up and the stages of one epoch."""

    _collator: GraphCollator
    _padder: BatchPadder

    def __init__(
        self,
        loader: Any,
        facts: CollateFacts,
        memos: Memos,
        indices: IndexBatches,
        allocate: Allocate,
        stats: Stats,
    ) -> None:
        self._loader, self._facts, self._memos, self._indices = loader, facts, memos, indices
        self._allocate, self._stats = allocate, stats
        self._stored: StoredGraphs | None = None  # if batches are selected from storage

    def set_up(self) -> None:
        """Makes a trial batch where that reads no item of the user's. It may decline the path.

        If the trial fails, the items are read as usual. But with workers, the loader's own are
        then faster than PyG on the caller's thread, so this raises `ObstacleError`.
        """
        loader, indices = self._loader, self._indices
        collate_fn = loader.collate_fn
        follow_batch, exclude_keys = collate_fn.follow_batch or (), collate_fn.exclude_keys or ()
        settings = collate_fn, tuple(follow_batch), tuple(exclude_keys), loader.num_workers
        make_collator = partial(GraphCollator, collate_fn, has_workers=loader.num_workers > 0)
        self._collator = self._memos.get("collator", settings, make_collator)
        indices.why_not_resumable = ""

        try:
            if self._facts.items_from == "storage":
                self._stored = self._collator.open_storage(loader.dataset, self._trial_positions())
            elif loader.num_workers:
                self._collator.try_items([loader.dataset[i] for i in self._trial_positions()])
        except Exception as error:  # an error of PyG's is raised again by the batch that has it
            reason = describe_failure(error)
            if loader.num_workers and indices.saved is None:
                indices.why_not_resumable = f"{reason}. Pass num_workers=0"
                cause = f"{reason}, so the loader's workers are needed"
                raise ObstacleError(Refusal(cause, "Pass num_workers=0")) from None
            self._stats.reason = f"the items are read one by one: {reason}"

    def _trial_positions(self) -> np.ndarray:
        """Those of a few graphs, evenly spread over the data set. Large graphs are few a batch."""
        count = min(max(2, (self._facts.batch_size or 0) // 2), _MOST_TRIAL_GRAPHS)
        length = len(self._loader.dataset)
        if length == 0:
            raise CannotJoinError("the data set is empty")
        return np.linspace(0, length - 1, count).astype(np.int64)

    def read(self, indices: IndexBatch) -> Any:
        """The batch's items, read as the bare loader reads them, or its selection from storage."""
        positions = indices.as_array
        if self._stored is not None and positions is not None:
            try:
                return self._collator.select_stored(self._stored, positions)
            except Exception as error:  # the data set gives these items, or raises its own error
                self._stats.reason = f"some items were read one by one: {describe_failure(error)}"
        return read_items(self._loader.dataset, indices.as_given)

    def select(self, items: Any) -> Selection | ReadyBatch:
        """The selection of the items that were read, or PyG's batch if we cannot join them."""
        if type(items) is Selection:
            return items
        selected = self._collator.select_items(items)
        if isinstance(selected, ReadyBatch) and selected.why_left_to_pyg:
            self._stats.reason = f"PyG joined at least one batch: {selected.why_left_to_pyg}"
        return selected

    def hold(self, selected: Selection | ReadyBatch) -> Selection | ReadyBatch:
        """Protects the selected tensors from changes while another thread reads them."""
        if isinstance(selected, Selection):
            make_thread_safe(selected)
        return selected

    def join(self, selected: Selection | ReadyBatch) -> object:
        """The finished batch, on the host."""
        if isinstance(selected, Selection):
            return join_selection(selected, self._allocate)
        return selected.batch

    def set_up_padding(self) -> None:
        """Chooses the padded sizes from trial batches, unless an earlier epoch has done so."""
        stamp, make_padder = self._collator, partial(BatchPadder, self._loader)
        if not self._memos.get("padded sizes", stamp, make_padder).suits(self._loader):
            self._memos.drop("padded sizes")
        self._padder = self._memos.get("padded sizes", stamp, make_padder)

    def pad(self, batch: AnyGraph) -> object:
        """The batch, padded to fixed shapes."""
        report = self._padder.pad(batch)
        add(self._stats, padding_counts(report.shape_id, report.padding, report.entries))
        return batch
