"""The source for any iterable: it makes its own batches, and we move them."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from .._dataloaders import has_state
from .._order.progress import Resumable
from .._source import WORTH_A_THREAD, Context, Source
from .cloning import makes_fresh_batches
from .task import Task
from .transfer import Transfer


class PlainSource(Source):
    """Reads the loader as a `for` loop would, and pins and sends a batch while the step runs."""

    path = "ordinary"
    is_serial = True  # a loader may refill the buffer that a thread is still pinning

    def __init__(self, context: Context, transfer: Transfer, reason: str) -> None:
        super().__init__(context, transfer, reason)
        self.background_depth = self.options.depth or 1
        if not self.options.background:
            self.depth = self.background_depth if self.gpu else 0
            remedy = "background=True, if the loader may run on another thread"
            self.stats.remedies = dict.fromkeys(("source", "transform"), remedy)
        self.loader_keeps_batches = not makes_fresh_batches(
            self.loader
        )  # whether the loader still does
        self.may_refill = self.loader_keeps_batches and type(self.loader) not in (list, tuple)

    def iterable(self) -> Iterable[object]:
        """What makes the batches. A subclass may give a copy of the loader."""
        return self.loader  # type: ignore[no-any-return]

    def batches(self) -> Iterator[object]:
        return iter(self.iterable())

    def tasks(self, overlaps_previous: bool) -> Iterator[Task]:
        tasks = self.read(self.batches())
        if self._is_read_ahead() and has_state(self.loader):
            self.start = self.context.progress.own.position()
            tasks = map(self._with_position, tasks)
        is_untouched = self.gpu is None and not (self._is_read_ahead() or self._is_shared())
        return tasks if is_untouched else map(self.take_apart, tasks)

    def _is_read_ahead(self) -> bool:
        return bool(self.depth or self.options.background)

    def _is_shared(self) -> bool:
        """Whether the wrapper's `transform` could edit tensors that are still the loader's."""
        return self.loader_keeps_batches and self.options.transform is not None

    def _with_position(self, task: Task) -> Task:
        """Notes the loader's own state, as the loader will be further on at hand-over."""
        task.position = self.context.progress.own.position()
        return task

    def take_apart(self, task: Task) -> Task:
        """Finds the tensors to send in the batch that `task` has."""
        transfer, may_refill = self.transfer, self.may_refill and self._is_read_ahead()
        if may_refill or (self._is_shared() and not transfer.needs_one_thread):
            task.work = task.timed("staging", transfer.clone_unsent, task.work, may_refill)
        if self.gpu is not None:
            task.work = tensors, _ = task.timed("staging", self.gpu.take_apart, task, task.work)
            task.is_heavy = sum([each.nbytes for each in tensors if each.is_cpu]) >= WORTH_A_THREAD
        return task

    def make(self, task: Task) -> None:
        if self.gpu is not None:
            tensors, rebuild = task.work
            copies = task.timed("staging", self.gpu.send, task, tensors, self.may_refill)
            task.work = partial(rebuild, copies)

    def finish(self, task: Task) -> object:
        if self.gpu is not None:
            return task.work()
        if self.transfer.needs_one_thread and self._is_shared():
            return self.transfer.clone_unsent(task.work)
        return task.work

    def resumable_or_reason(self) -> Resumable | str:
        if has_state(self.loader):
            return self.context.progress.own
        return (
            f"{type(self.loader).__name__} has no state_dict, as torchdata's StatefulDataLoader "
            f"does, and takes the ordinary path: {self.stats.reason}"
        )

    def batch_of(self, index: Any) -> object:
        call: Callable[[Any], object] = self.iterable()  # type: ignore[assignment]
        return call(index)
