"""The sources for a `DataLoader` over small graphs: we join them, or else the loader does."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from torch.utils.data import DataLoader, IterableDataset
from torch_geometric.data import Data

from .._dataloaders import altered_copy, first_overridden, has_state, without_restarting
from .._internals import ITERATION_METHODS, has_workers
from .._order.order import IndexBatch
from .._order.progress import Resumable
from .._prefetch.containers import ATOMS, classify
from .._prefetch.plain import PlainSource
from .._prefetch.sharing import guard_pickling
from .._prefetch.task import Task
from .._prefetch.transfer import Transfer
from .._prefetch.workers import InOneMessage, can_be_copied, kept_for_workers
from .._source import WORTH_A_THREAD, Context, Source, Unsupported
from .._stats import padding_counts
from .collator import GraphCollator, check_loader, estimate_batch_bytes, is_in_memory, needs_workers
from .corrections import with_true_ids
from .cut import Cut
from .items import with_own_items
from .join import Selection
from .pad import padder_for
from .pad_plan import most_graphs_of

_PACK = "pack(dataset), if the data set and its transform draw no random numbers"


class CollatedSource(Source):
    """Reads the graphs of PyG's `DataLoader` on the caller's thread, and joins them on any."""

    path = "collate"

    def __init__(self, context: Context, transfer: Transfer, reason: str) -> None:
        loader, options = context.loader, context.options
        check_loader(loader)
        if needs_workers(loader):
            raise Unsupported("the loader's workers run code of yours")
        check_can_pad(context)
        super().__init__(context, transfer, "")
        self._is_in_memory = is_in_memory(loader.dataset)
        if not self._is_in_memory:
            self.stats.remedies = {"source": _PACK}

        # On the CPU, threads only stand in for the workers that the loader asks for.
        wants_threads = self.gpu is not None or loader.num_workers > 0
        # Padding and the user's own way to move run their code, which no thread of ours does.
        may_use_threads = not options.pad and transfer.own_move is None
        self._is_heavy = (
            wants_threads and may_use_threads and estimate_batch_bytes(loader) >= WORTH_A_THREAD
        )
        if self._is_heavy:
            beyond_threads = options.background or self.gpu is not None
            usual = max(1, min(self.stats.threads, loader.num_workers)) + beyond_threads
            self.depth = (options.depth or usual) - options.background
        elif options.background:
            self.background_depth = options.depth or 1
        elif self.gpu is not None:
            self.depth = options.depth or 1

    def tasks(self, overlaps_previous: bool) -> Iterator[Task]:
        context, order = self.context, self.context.progress.collated
        self._collator = GraphCollator(self.loader, context.memos)
        self.stats.reason = self._collator.reason
        self._padder = padder_for(self.loader, context.memos) if self.options.pad else None
        self._allocate = (
            self.gpu.allocate if self.gpu and self._is_heavy else self.recycled_memory()
        )
        self._holds = self._is_heavy or (self.options.background and self._is_in_memory)
        if self._holds:
            guard_pickling()
        self.start, batches = order.open(overlaps_previous, self.options.background)
        # As part of `read`, a data set's `StopIteration` ends the epoch as it does in torch.
        return map(self._begin, self.read(map(self._select, batches)))

    def _select(self, indices: IndexBatch) -> tuple[object, object]:
        selected = self._collator.read(indices.as_given, indices.as_array)
        self.stats.reason = self._collator.reason
        return indices.position, selected

    def _begin(self, task: Task) -> Task:
        task.position, task.work = task.work
        if self._holds and type(task.work) in (Cut, Selection):
            task.work.hold()
            task.is_heavy = self._is_heavy and _has_only_builtin_values(task.work)
        return task

    def make(self, task: Task) -> None:
        work, gpu, padder, padding = task.work, self.gpu, self._padder, None
        if padder is not None and type(work) is Cut:
            padding = task.timed("gathering", padder.pad_cut, work)
        if gpu is not None and (padder is None or padding) and self._needs_no_host_batch(work):
            blocks = task.timed("staging", gpu.pin, work.shapes(), work.dtypes())
            task.timed("gathering", work.write, blocks.addresses)
            task.work = partial(work.build, task.timed("staging", gpu.send_pinned, task, blocks))
        else:
            if type(work) in (Cut, Selection):
                task.work = task.timed("gathering", work.join, self._allocate)
            if padder is not None and padding is None:
                padding = task.timed("gathering", padder.pad, task.work)
            if gpu is not None:
                task.work = gpu.send_batch(task, task.work)
        if padding is not None:
            task.counts += padding_counts(*padding)

    def _needs_no_host_batch(self, work: object) -> bool:
        """Whether the tensors that the kernel writes are just those that are to be moved."""
        if type(work) is not Cut or self.transfer.keep or self.transfer.own_move is not None:
            return False
        return work.is_all_written() and _has_only_builtin_values(work)

    def finish(self, task: Task) -> object:
        return task.work if self.gpu is None else task.work()

    def resumable_or_reason(self) -> Resumable:
        return self.context.progress.collated


def check_can_pad(context: Context) -> None:
    if context.options.pad and most_graphs_of(context.loader) is None:
        raise ValueError(
            "pad=True cannot apply: the loader's batch_sampler has no batch_size to fix the number "
            "of graphs. To batch by a budget, use pyg_prefetch.SizeBatchSampler"
        )


def remedies_for_workers(loader: Any) -> dict[str, str]:
    remedies = {}
    if not isinstance(loader.dataset, IterableDataset):  # which each worker might repeat
        remedies["source"] = "more num_workers in the loader"
    if loader.num_workers and not loader.persistent_workers:
        remedies["start"] = "persistent_workers=True in the loader"
    return remedies


def _has_only_builtin_values(selection: Cut | Selection) -> bool:
    """Whether the batch is an ordinary graph of tensors, numbers and strings."""
    others = selection.lists.values()
    is_ordinary = classify(type(selection.batch)) == classify(Data)
    return is_ordinary and all(type(value) in ATOMS for values in others for value in values)


class DataLoaderSource(PlainSource):
    """Reads any of torch's `DataLoader`s, and mends what PyG gets wrong in joining graphs."""

    def __init__(self, context: Context, transfer: Transfer, reason: str) -> None:
        # Some subclasses, such as our wrapper, never call the constructor of `DataLoader`.
        settings = vars(context.loader) if isinstance(context.loader, DataLoader) else {}
        if "num_workers" not in settings or "loader" in settings:
            raise Unsupported(reason)
        super().__init__(context, transfer, reason)
        self.stats.remedies = remedies_for_workers(self.loader)

    def iterable(self) -> Iterable[object]:
        """The loader, or a copy that reads an `OnDiskDataset` rightly and sends fewer messages."""
        loader: Any = self.loader
        dataset = loader.dataset if loader.batch_sampler is None else with_own_items(loader.dataset)
        if dataset is not loader.dataset and has_state(loader):  # a copy would keep its position
            raise ValueError(
                f"{type(loader).__name__} would read the first graphs of the file, and not those "
                "of the sliced or shuffled OnDiskDataset. Give it "
                "torch.utils.data.Subset(whole_dataset, indices) instead"
            )
        has_own_way = has_state(loader) or first_overridden(loader, DataLoader, ITERATION_METHODS)
        sends_messages = loader.num_workers and can_be_copied(loader)
        sends_messages = sends_messages and not (has_own_way or has_workers(loader))
        if dataset is loader.dataset and not sends_messages:
            return loader  # type: ignore[no-any-return]

        def make_copy() -> Any:
            copy = altered_copy(loader, dataset=dataset)
            if sends_messages:
                copy.collate_fn = InOneMessage(copy.collate_fn)
            return copy

        return kept_for_workers(loader, "sending", make_copy)  # type: ignore[no-any-return]

    def batches(self) -> Iterator[object]:
        return map(with_true_ids, without_restarting(super().batches()))
