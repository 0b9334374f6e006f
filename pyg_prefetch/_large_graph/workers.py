"""Makes the batches of our tasks in the worker processes that a loader asks for.

We start them through a `DataLoader` of our own, with the settings of the user's. A task travels
with its *bookmark*, which says how far the epoch has got after it, so that the epoch position can
be saved. `Bookmarked` is an iterator of such (bookmark, value) pairs.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset

from .._internals import forget_workers
from .._memo import Memos
from .graph.sample import Task

T = TypeVar("T")
Bookmark = tuple[int, int]  # the number of batches so far, and the checksum of their indices
Bookmarked = Iterator[tuple[Bookmark, T]]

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
    """The loader that `make` builds to run in place of the user's `original`.

    With `persistent_workers`, it is kept between epochs so that its workers are too, until one with
    another `purpose` is asked for.
    """
    if not original.persistent_workers:
        return make()
    return memos.get("persistent workers", purpose, lambda: _WorkerOwner(make())).loader


def through_workers(
    memos: Memos, loader: Any, work: Callable[[Task], T], tasks: Bookmarked[Task], rng_seed: int
) -> Bookmarked[T]:
    """Does `work` for each of `tasks` in workers like the loader's, which `rng_seed` seeds."""

    def make() -> DataLoader[Any]:
        return DataLoader(
            _Relay(),
            sampler=_Relay(),
            batch_size=None,
            generator=torch.Generator(),
            collate_fn=partial(_work_on_task, work),
            **_worker_arguments(loader),
        )

    workers: Any = kept_for_workers(memos, type(work).__name__, loader, make)
    workers.sampler.tasks = tasks
    workers.generator.manual_seed(rng_seed)
    return iter(workers)  # type: ignore[no-any-return]


class _Relay(Dataset[tuple[Bookmark, Task]]):
    """Gets our tasks to a `DataLoader`'s workers, by posing as its index sampler and data set.

    As the first it yields the present epoch's tasks for indices. As the second it returns them.
    """

    tasks: Bookmarked[Task] = iter(())

    def __iter__(self) -> Bookmarked[Task]:
        return self.tasks

    def __getitem__(self, bookmarked: tuple[Bookmark, Task]) -> tuple[Bookmark, Task]:
        return bookmarked


def _worker_arguments(loader: Any) -> dict[str, Any]:
    """The arguments that give a new `DataLoader` workers like those of `loader`."""
    names = ("timeout", *_WORKER_ARGUMENTS) if loader.num_workers else ("timeout",)
    return {name: getattr(loader, name) for name in names}


def _work_on_task(
    work: Callable[[Task], T], bookmarked: tuple[Bookmark, Task]
) -> tuple[Bookmark, T]:
    """A `collate_fn` that does `work` for one task, and returns the result with its bookmark."""
    bookmark, task = bookmarked
    return bookmark, work(task)
