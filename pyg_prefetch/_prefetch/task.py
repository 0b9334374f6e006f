"""`Task`: one batch on its way from a source to the user."""

from collections.abc import Callable
from threading import get_ident
from time import perf_counter
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._internals import profiler
from .._stats import Counts, Stats

T = TypeVar("T")


class Task:
    """Carries a batch through its source's steps. Only one thread has it at a time."""

    __slots__ = (
        "_profiled",
        "allocations",
        "build",
        "counts",
        "events",
        "is_heavy",
        "position",
        "source",
        "work",
    )

    def __init__(self, source: Any, work: object = None) -> None:
        self.source = source
        self.work: Any = work  # what one step of the source leaves for the next
        self.position: object = None  # in the epoch, after this batch
        self.is_heavy = False  # whether `make` is worth the trip to a thread
        self.events: list[torch.Event] = []  # what was sent is on the device after these
        self.allocations: list[Tensor] = []  # a tensor for each block of device memory in the batch
        self.build: Callable[[], object] | None = None  # gives the batch, once `events` have passed
        self.counts: Counts = []  # for `stats`, which gets them only if the batch is delivered
        self._profiled: tuple[tuple[str, float, int], ...] = ()

    def timed(self, stage: str, function: Callable[..., T], *args: object) -> T:
        """Calls `function`, and counts its time as that of `stage` in `stats` and in profiles."""
        named_range, start = profiler(), perf_counter()
        if named_range is None:
            result = function(*args)
        else:
            with named_range(f"pyg_prefetch.{stage}"):
                result = function(*args)
            self._profiled += ((stage, perf_counter() - start, get_ident()),)
        self.counts.append((stage + "_seconds", perf_counter() - start))
        return result

    def count_as_delivered(self, stats: Stats) -> None:
        stats.batches += 1
        totals = stats.__dict__
        for name, amount in self.counts:
            totals[name] += amount
        # By default the profiler sees only the thread that started it, so leave a mark there.
        for stage, seconds, thread in self._profiled:
            if thread != get_ident() and (named_range := profiler()):
                with named_range(f"pyg_prefetch.{stage} took {1e3 * seconds:.0f} ms on a thread"):
                    pass
