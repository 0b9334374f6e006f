"""Runs the sampling in the worker processes that a loader asks for. They never see a feature."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from .._compat.internals import forget_workers
from .._memo import Memos
from .sample import Task
from .schedule import Bookmark, Marked

T = TypeVar("T")

_WORKER_ARGUMENTS = (
    "num_workers",
    "worker_init_fn",
    "multiprocessing_context",
    "prefetch_factor",
    "persistent_workers",
)


class _WorkerOwner:
    """Ends a loader's persistent workers as soon as it is dropped itself.

    PyG's loaders refer to themselves, so their workers would wait for the garbage collector, and
    then stall it for seconds.
    """

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.loader = loader

    def __del__(self) -> None:
        forget_workers(self.loader)


def kept_for_workers(
    memos: Memos, purpose: str, original: Any, make: Callable[[], DataLoader[Any]]
) -> DataLoader[Any]:
    """A loader of ours in place of `original`: the same in each epoch if its workers persist."""
    if not original.persistent_workers:
        return make()
    return memos.get("persistent workers", purpose, lambda: _WorkerOwner(make())).loader


def in_loaders_order(memos: Memos, loader: Any, work: Callable[[Task], T]) -> Iterator[T]:
    """Does `work` for each batch where the bare loader would sample, and with its random draws."""

    def make() -> DataLoader[Any]:
        return DataLoader(
            loader.dataset,
            batch_sampler=loader.batch_sampler,
            generator=loader.generator,
            in_order=loader.in_order,
            collate_fn=partial(_work_on_indices, work),
            **_worker_arguments(loader),
        )

    return iter(kept_for_workers(memos, "the loader's own order", loader, make))


def through_workers(
    memos: Memos, loader: Any, work: Callable[[Task], T], tasks: Marked[Task], rng_seed: int
) -> Marked[T]:
    """Does `work` for each of `tasks` in workers like the loader's, which `rng_seed` seeds."""

    def make() -> DataLoader[Any]:
        return DataLoader(
            _Relay(),
            sampler=_Relay(),
            batch_size=None,
            generator=torch.Generator(),
            collate_fn=partial(_work_on_marked, work),
            **_worker_arguments(loader),
        )

    workers: Any = kept_for_workers(memos, type(work).__name__, loader, make)
    workers.sampler.tasks = tasks
    workers.generator.manual_seed(rng_seed)
    return iter(workers)  # type: ignore[no-any-return]


class _Relay(Dataset[tuple[Bookmark, Task]]):
    """As an index sampler it yields the present epoch's tasks. As a data set it passes them on."""

    tasks: Marked[Task] = iter(())

    def __iter__(self) -> Marked[Task]:
        return self.tasks

    def __getitem__(self, marked: tuple[Bookmark, Task]) -> tuple[Bookmark, Task]:
        return marked


def _worker_arguments(loader: Any) -> dict[str, Any]:
    """The arguments that give a new `DataLoader` workers like those of `loader`."""
    names = ("timeout", *_WORKER_ARGUMENTS) if loader.num_workers else ("timeout",)
    return {name: getattr(loader, name) for name in names}


def _work_on_indices(work: Callable[[Task], T], indices: list[int]) -> T:
    """A `collate_fn` that does `work` for one batch of indices."""
    return work(Task(np.array(indices, np.int64), rng_seed=0))  # the sampler draws for itself


def _work_on_marked(work: Callable[[Task], T], marked: tuple[Bookmark, Task]) -> tuple[Bookmark, T]:
    """A `collate_fn` that does `work` for one task, and passes its bookmark on."""
    bookmark, task = marked
    return bookmark, work(task)
