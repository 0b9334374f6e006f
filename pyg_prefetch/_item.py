"""One batch on its way through the stages, with what it has cost so far."""

from collections.abc import Callable
from threading import get_ident
from time import perf_counter
from typing import Any, TypeVar

from torch.profiler import record_function

from ._internals import profiling
from ._stats import Stats

T = TypeVar("T")

END: Any = object()  # a default for `next` that no loader yields


class Item:
    """Its costs reach `stats` only on delivery, so the figures ignore the look-ahead."""

    __slots__ = ("_threads", "costs", "position", "stats", "value")

    def __init__(self, stats: Stats) -> None:
        self.stats = stats
        self.value: Any = None
        self.position: Any = None  # where the source stands after this batch
        self.costs: dict[str, float] = {}
        self._threads: dict[str, int] = {}

    def add(self, field: str, amount: float) -> None:
        self.costs[field] = self.costs.get(field, 0) + amount

    def timed(self, stage: str, code: Callable[..., T], *args: Any) -> T:
        start = perf_counter()
        try:
            if profiling():
                self._threads[stage] = get_ident()
                with record_function(f"pyg_prefetch.{stage}"):
                    result = code(*args)
            else:
                result = code(*args)
        except StopIteration as error:  # it would pass for the end of the epoch
            raise RuntimeError(f"StopIteration was raised during {stage}") from error
        self.add(f"{stage}_seconds", perf_counter() - start)
        return result

    def settle(self) -> None:
        totals = vars(self.stats)
        totals["batches"] += 1
        for field, amount in self.costs.items():
            totals[field] += amount
        # By default the profiler sees only the thread that started it, so leave a mark there.
        for stage, thread in self._threads.items():
            if thread != get_ident():
                ms = 1e3 * self.costs[f"{stage}_seconds"]
                with record_function(f"pyg_prefetch.{stage} took {ms:.0f} ms on a thread"):
                    pass
