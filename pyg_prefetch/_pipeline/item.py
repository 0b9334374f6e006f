"""One batch on its way through the steps, with the time that it has taken so far."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from threading import get_ident
from time import perf_counter
from typing import Any

from .._stats import Stats, add
from .steps import Place, Step, Steps

# Gives a way to name a range in the profiler, or None while none is running.
Profiler = Callable[[], Callable[[str], AbstractContextManager[object]] | None]


class Route:
    """What the items of one epoch share."""

    def __init__(self, steps: Steps[object], stats: Stats, profiler: Profiler) -> None:
        early = tuple(step for step in steps.last if step.place is not Place.HAND_OVER)
        self.hand_over = steps.last[len(early) :]
        self.queues = (Steps(steps.queues, early).ahead(0) if early else steps).queues
        self.stats, self.profiler = stats, profiler


class Item:
    """Its times reach `stats` only on delivery, so the figures ignore the look-ahead."""

    __slots__ = ("_profiled", "_times", "position", "route", "value")

    def __init__(self, route: Route, value: object) -> None:
        self.route = route
        self.value: Any = value  # of whichever type the next step takes
        self.position: object = None  # where the source stands after this batch
        self._times: list[tuple[str, float]] = []
        self._profiled: list[tuple[str, float, int]] = []

    def run(self, steps: tuple[Step, ...]) -> "Item":
        named, start = self.route.profiler(), perf_counter()
        try:
            for stage, function, _ in steps:
                if named is None or not stage:
                    self.value = function(self.value)
                else:
                    with named(f"pyg_prefetch.{stage}"):
                        self.value = function(self.value)
                    self._profiled.append((stage, perf_counter() - start, get_ident()))
                if stage:
                    end = perf_counter()
                    self._times.append((stage + "_seconds", end - start))
                    start = end
        except StopIteration as error:  # it would pass for the end of the epoch
            raise RuntimeError(f"StopIteration was raised during {stage or 'loading'}") from error
        return self

    def settle(self) -> None:
        self.route.stats.batches += 1
        add(self.route.stats, self._times)
        # By default the profiler sees only the thread that started it, so leave a mark there.
        for stage, seconds, thread in self._profiled:
            if thread != get_ident() and (named := self.route.profiler()):
                with named(f"pyg_prefetch.{stage} took {1e3 * seconds:.0f} ms on a thread"):
                    pass
