"""The source of the ordinary path: any iterable, taken as it is."""

import copy
from collections.abc import Callable, Iterable
from typing import Any

from ._compat.dataloaders import EpochCounter, has_state
from ._pipeline.steps import Epoch


class Batches:
    """Reads `iterable()`, which is the loader or a copy of it. It resumes if the loader does."""

    kind = "loader"

    def __init__(
        self, loader: Any, iterable: Callable[[], Iterable[object]], counter: EpochCounter
    ) -> None:
        self._loader, self._iterable, self._counter = loader, iterable, counter

    def open(self, follows: bool) -> Epoch[object]:
        resumed, self._counter.resumed = self._counter.resumed, False
        return Epoch(iter(self._iterable()), resumed=resumed)

    def open_ahead(self, follows: bool) -> Epoch[object]:
        """A loader that is read ahead is past the batch in use, so each needs its own position."""
        epoch = self.open(follows)
        if has_state(self._loader):
            epoch.position, epoch.start = self._snapshot, self._snapshot()
        return epoch

    def _snapshot(self) -> tuple[int, object] | Exception:
        try:
            return self._counter.number, copy.deepcopy(self._loader.state_dict())
        except Exception as error:  # `state` raises it: it concerns only those who ask
            return error

    def state(self, position: tuple[int, object] | Exception | None) -> tuple[int, object]:
        position = self._snapshot() if position is None else position
        if isinstance(position, Exception):
            raise position
        return copy.deepcopy(position)

    def check(self, state: object) -> None:
        """Only the loader could tell."""

    def load(self, state: object) -> None:
        self._loader.load_state_dict(copy.deepcopy(state))
        self._counter.resumed = True
