"""The source for PyG's `DataLoader` if its workers have to read the graphs: they join them too."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .._dataloaders import altered_copy
from .._internals import has_workers
from .._memo import Memos
from .._order.order import IndexBatch, Position
from .._order.progress import Resumable
from .._prefetch.plain import PlainSource
from .._prefetch.task import Task
from .._prefetch.transfer import Transfer
from .._prefetch.workers import InOneMessage, can_be_copied, kept_for_workers
from .._source import Context, Unsupported
from .._stats import padding_counts
from .collator import GraphCollator, check_loader
from .corrections import join_with_pyg
from .items import attributes_of, is_single_graph
from .pad import padder_for
from .source import check_can_pad, remedies_for_workers


class JoiningWorkersSource(PlainSource):
    """Reads a copy of the loader, whose `collate_fn` and `batch_sampler` are ours.

    torch manages the workers and seeds them as it would, so random transforms draw as they do bare.
    """

    path = "collate"

    def __init__(self, context: Context, transfer: Transfer, reason: str) -> None:
        check_loader(context.loader)
        if not context.loader.num_workers:
            raise Unsupported(reason)
        if not can_be_copied(context.loader):
            raise Unsupported(f"{type(context.loader).__name__} has a __del__ or a __getattr__")
        if has_workers(context.loader) and not context.options.pad:  # they have drawn numbers
            raise Unsupported(
                "the loader's persistent workers have started already. Wrap it before its first use"
            )
        check_can_pad(context)
        super().__init__(context, transfer, "")
        self.stats.remedies = remedies_for_workers(self.loader)

    def tasks(self, overlaps_previous: bool) -> Iterator[Task]:
        context, loader, order = self.context, self.loader, self.context.progress.collated
        self._padder = padder_for(loader, context.memos) if self.options.pad else None
        workers = kept_for_workers(loader, "joining", self._new_workers)
        self.start, batches = order.open(overlaps_previous, self.options.background, True)
        positions: deque[Position] = deque()
        workers.batch_sampler.indices = indices = _noting_positions(batches, positions)
        workers.generator.set_state(order.rng_for_workers)

        def arrived(task: Task) -> Task:
            if workers.batch_sampler.indices is not indices:
                raise RuntimeError(
                    "Another loop over this loader has taken over its persistent workers. Give "
                    "each loop a loader of its own"
                )
            task.position = positions.popleft()
            task.work, reason = task.work
            self.stats.reason = reason or self.stats.reason
            if self._padder is not None:
                task.counts += padding_counts(*task.timed("gathering", self._padder.pad, task.work))
            return self.take_apart(task)

        return map(arrived, self.read(iter(workers)))

    def _new_workers(self) -> Any:
        collator = _WorkerCollator(self.loader, Memos(), is_in_worker=True)
        return altered_copy(
            self.loader,
            dataset=collator.dataset,
            batch_sampler=_GivenIndices(),
            collate_fn=InOneMessage(collator.with_reason),
            generator=torch.Generator(),
            pin_memory=False,  # we pin what we send
        )

    def resumable_or_reason(self) -> Resumable | str:
        if not getattr(self.loader, "in_order", True):
            return "with in_order=False, the loader's batches come in any order"
        return self.context.progress.collated


class _GivenIndices:
    """A batch sampler that yields the epoch's `indices`, however often torch starts it."""

    indices: Iterator[Any] = iter(())

    def __iter__(self) -> Iterator[Any]:
        return self.indices


def _noting_positions(batches: Iterator[IndexBatch], positions: deque[Position]) -> Iterator[Any]:
    for batch in batches:
        positions.append(batch.position)
        yield batch.as_given


class _WorkerCollator(GraphCollator):
    def with_reason(self, items: Any) -> tuple[object, str]:
        batch = self(items)
        return batch, self.why_slower()

    def __call__(self, items: Any) -> object:
        batch = super().__call__(items)
        if not is_single_graph(items[0]):
            return batch
        # In a worker, PyG gives each attribute the first graph's dtype where we would promote it.
        joined = attributes_of(batch)
        for slot, value in attributes_of(items[0]).items():
            if (
                type(value) is Tensor
                and getattr(joined.get(slot, value), "dtype", 0) != value.dtype
            ):
                return join_with_pyg(list(items), self)
        return batch
