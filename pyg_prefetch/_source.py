"""Where batches come from. This is the ordinary path: any iterable, taken as it is."""

import copy
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from ._item import END, Item
from ._loaders import has_state, samplers_of
from ._options import Options
from ._stats import Stats
from ._transfer import Transfer
from ._workers import Workers


@dataclass
class Run:
    """What the stages of one iteration share."""

    options: Options
    transfer: Transfer
    pool: Workers
    depth: int
    timeout: float | None
    ahead: bool  # whether whole batches are read ahead of the consumer
    is_light: bool  # whether to make batches on the spot, in the loader's own way
    sends: bool  # whether the source itself sends its batches to the device


@dataclass
class Epoch:
    stats: Stats
    items: Iterator[Item]
    start: Any = None  # the position before the first batch
    resumed: bool = False


class Source:
    """Opens epochs of a loader, and saves and restores positions within them.

    A position of None stands for wherever the loader itself is, which is right whenever nothing
    has been read ahead.
    """

    kind = "loader"  # in saved states
    prepares = False  # whether `prepare` has work to do ahead

    def __init__(self, loader: Iterable[Any], reason: str) -> None:
        self.loader = loader
        self.reason = reason
        self._epoch_number = 0
        self._resumed = self._told = False

    def new_stats(self) -> Stats:
        return Stats(reason=self.reason)

    def default_depth(self, threads: int) -> int:
        return 1

    def is_light(self, transfer: Transfer) -> bool:
        """Whether batches are too cheap to be worth a thread."""
        return False

    def can_send(self, transfer: Transfer) -> bool:
        """Whether `prepare` can yield parcels instead of batches."""
        return False

    def open(self, run: Run, follows: bool = False) -> Epoch:
        """Starts an epoch on the caller's thread; `follows` if it is read ahead into."""
        stats, batches = self.new_stats(), iter(self._iterable())
        track = run.ahead and has_state(self.loader)
        resumed, self._resumed = self._resumed, False
        start = self._snapshot() if track else None
        return Epoch(stats, self._items(batches, stats, track), start, resumed)

    def prepare(self, items: Iterator[Item], run: Run, depth: int) -> Iterator[Item]:
        """Turns what `open` yields into batches, or with `run.sends` into parcels."""
        return items

    def close(self) -> None:
        """Lets go of whatever outlives an epoch."""

    def _iterable(self) -> Iterable[Any]:
        return self.loader

    def _items(self, batches: Iterator[Any], stats: Stats, track: bool) -> Iterator[Item]:
        while True:
            item = Item(stats)
            item.value = item.timed("source", next, batches, END)
            if item.value is END:
                return
            if track:
                item.position = self._snapshot()
            yield item

    def _snapshot(self) -> Any:
        try:
            return self.epoch_number, copy.deepcopy(self.loader.state_dict())  # type: ignore[attr-defined]
        except Exception as error:  # `state` raises it: it concerns only those who ask
            return error

    @property
    def epoch_number(self) -> int:
        numbers = (getattr(s, "epoch", None) for s in samplers_of(self.loader))
        return next((n for n in numbers if isinstance(n, int)), self._epoch_number)

    def set_epoch(self, number: int) -> None:
        self._epoch_number = number
        for sampler in samplers_of(self.loader):
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(number)

    def why_no_cache(self) -> str | None:
        return f"the loader takes the ordinary path ({self.reason})"

    def decline_cache(self, reason: str) -> None:
        if not self._told:
            self._told = True
            warnings.warn(f"feature_cache has no effect: {reason}", stacklevel=5)

    def why_no_resume(self) -> str | None:
        if has_state(self.loader):
            return None
        return (
            f"{type(self.loader).__name__} has no state_dict, and takes the ordinary path "
            f"({self.reason}). Use torchdata's StatefulDataLoader, or a node or link loader "
            "with fast_sampling=True"
        )

    def state(self, position: Any) -> tuple[int, Any]:
        """The sampler's epoch number and the source's own state at `position`."""
        position = self._snapshot() if position is None else position
        if isinstance(position, Exception):
            raise position
        return copy.deepcopy(position)  # type: ignore[no-any-return]

    def check(self, state: Any) -> None:
        """Raises if it can tell that `state` is another loader's."""

    def load(self, state: Any) -> None:
        self.loader.load_state_dict(copy.deepcopy(state))  # type: ignore[attr-defined]
        self._resumed = True
