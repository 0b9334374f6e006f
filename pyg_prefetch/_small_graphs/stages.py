"""The stages of the collate path. A batch passes through them in this order:

1. `read` takes the batch's indices, and reads the items unless they can stay in their storage.
2. `select` finds the values that make up the batch, or has PyG make the batch.
3. `hold` keeps those values' memory in place. It runs only if another thread joins the batch.
4. `join` copies the values into a `Batch`. It is the only stage that may run on the pool.
5. `pad` runs only with `pad=True`.

The *storage* is that of an `InMemoryDataset`: one long tensor per attribute, from which a batch
can be cut without making an object per graph.
"""

from functools import partial
from typing import Any

from .._dataloaders import length_of
from .._facts import CollateFacts
from .._memo import Identity, Memos
from .._order.collated import CollatedOrder
from .._order.order import IndexBatch
from .._prefetch.memory import Allocate
from .._refusal import ObstacleError, Refusal
from .._stats import Stats, add, padding_counts
from .collator import GraphCollator, ReadyBatch, describe_failure
from .from_storage import StoredGraphs
from .items import read_items, with_own_items
from .join import join_selection
from .pad import BatchPadder
from .schema import AnyGraph
from .selection import Selection, make_thread_safe
from .survey import check_can_be_padded
from .trials import open_storage, try_listed_items


class CollateStages:
    """The set-up and the stages of one epoch."""

    _collator: GraphCollator
    _padder: BatchPadder | None = None

    def __init__(
        self,
        loader: Any,
        facts: CollateFacts,
        memos: Memos,
        indices: CollatedOrder,
        allocate: Allocate,
        stats: Stats,
    ) -> None:
        self._loader, self._facts, self._memos, self._indices = loader, facts, memos, indices
        self._allocate, self._stats = allocate, stats
        self._dataset = with_own_items(loader.dataset)
        self._stored: StoredGraphs | None = None  # if batches are selected from storage

    def set_up(self) -> None:
        """Gets the collator, and checks on a trial batch that we can join the data set's graphs.

        The trial is made from storage, or from a list if the loader has workers. If it fails, the
        items are read one by one. But a loader's workers would be faster than that, so if it has
        any, this raises `ObstacleError`, and the epoch takes the ordinary path.
        """
        loader, indices = self._loader, self._indices
        collate_fn = loader.collate_fn
        follow_batch, exclude_keys = collate_fn.follow_batch or (), collate_fn.exclude_keys or ()
        settings = collate_fn, tuple(follow_batch), tuple(exclude_keys), loader.num_workers
        make_collator = partial(GraphCollator, collate_fn, has_workers=loader.num_workers > 0)
        self._collator = self._memos.get("collator", settings, make_collator)
        indices.why_not_resumable = ""

        dataset, batch_size = loader.dataset, self._facts.batch_size
        try:
            if self._facts.items_from == "storage":
                self._stored = open_storage(dataset, batch_size, self._collator, self._memos)
            elif loader.num_workers:
                try_listed_items(dataset, batch_size, self._collator)
        except Exception as error:  # an error of PyG's is raised again by the batch that has it
            reason = describe_failure(error)
            # Only this path can resume, so a loaded state keeps the epoch on it.
            if loader.num_workers and indices.loaded is None:
                cause = f"{reason}, so the loader's workers are needed"
                refusal = Refusal(cause, "Pass num_workers=0")
                indices.why_not_resumable = str(refusal)
                raise ObstacleError(refusal) from None
            self._stats.reason = f"the items are read one by one: {reason}"

    def read(self, indices: IndexBatch) -> Any:
        """Reads a batch's items as the bare loader does, or selects the batch from storage."""
        stored, positions = self._stored, indices.as_array
        if stored is not None and positions is not None:
            try:
                return self._collator.complete(stored.select(positions), stored.first_graph)
            except Exception as error:  # the data set gives these items, or raises its own error
                self._stats.reason = f"some items were read one by one: {describe_failure(error)}"
        return read_items(self._dataset, indices.as_given)

    def select(self, items: Any) -> Selection | ReadyBatch:
        """Selects a batch from the items that were read, or has PyG join them if we cannot."""
        if type(items) is Selection:  # `read` has selected it from storage
            return items
        selected = self._collator.select(items)
        if isinstance(selected, ReadyBatch) and selected.why_left_to_pyg:
            if self._padder is not None:  # the graphs that we join ourselves are all alike
                check_can_be_padded(items)
            self._stats.reason = f"PyG joined at least one batch: {selected.why_left_to_pyg}"
        return selected

    def hold(self, selected: Selection | ReadyBatch) -> Selection | ReadyBatch:
        """Keeps the selected tensors' memory from being moved or freed while a thread reads it."""
        if isinstance(selected, Selection):
            make_thread_safe(selected)
        return selected

    def join(self, selected: Selection | ReadyBatch) -> object:
        """Copies the selected values into a batch on the host, unless it is finished already."""
        if isinstance(selected, Selection):
            return join_selection(selected, self._allocate)
        return selected.batch

    def set_up_padding(self) -> None:
        """Chooses the padded sizes from trial batches, unless an earlier epoch has done so."""
        loader = self._loader
        # What the best sizes depend on, as far as that can be seen without reading an item.
        transform = Identity(getattr(loader.dataset, "transform", None))
        stamp = (self._collator, self._facts.batch_size, length_of(loader.dataset), transform)
        self._padder = self._memos.get("padded sizes", stamp, partial(BatchPadder, loader))

    def pad(self, batch: AnyGraph) -> object:
        """Pads a batch to fixed shapes, and counts the padding in `stats`."""
        assert self._padder is not None
        report = self._padder.pad(batch)
        add(self._stats, padding_counts(report.shape_id, report.padding, report.entries))
        return batch
