"""The order of a `DataLoader` over small graphs.

We never call `iter(loader)`, yet must give the same order and leave the RNGs as that would. torch
draws at two moments: in `iter`, and when the first batch is asked for. The user's own index sampler
may also draw as it goes.
"""

import inspect
import itertools
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from .. import _internals as internals
from .._callers import warn
from .._dataloaders import EpochCounter, has_only_torch_samplers, length_of, without_restarting
from . import rng
from .order import (
    HOW_TO_REPEAT,
    IndexBatch,
    Order,
    Position,
    Saved,
    Start,
    counted,
    reading,
    saved_position,
    skip_delivered,
)

# For each loader, whether its persistent workers would have started if it were read bare.
_workers_started: Any = WeakIdKeyDictionary()


class CollatedOrder(Order):
    """Makes just the draws of the bare loader, at the same moments."""

    kind = "collate"
    moments = ("at_iter", "at_first_batch")

    def __init__(self, loader: Any, counter: EpochCounter) -> None:
        super().__init__(loader, counter)
        self.must_repeat = True  # whether a resumed epoch that goes another way is an error
        self.rng_for_workers = torch.get_rng_state()  # the state that seeds the latest epoch's
        self._is_read_ahead = False
        self._latest: Start | None = None
        self._ahead: list[Saved] = []  # later epochs that a saved `cycle()` had drawn already

    def open(
        self, overlaps_previous: bool, in_background: bool, for_workers: bool = False
    ) -> tuple[Position, Iterator[IndexBatch]]:
        """Starts an epoch, and returns the position before its first batch and the batches.

        The first arguments are those of `SampledOrder.open`. `for_workers` says that torch will
        read the batches ahead, which we otherwise do in its place.
        """
        self._is_read_ahead = for_workers
        loaded, self.loaded = self.loaded, None
        if self._ahead and (loaded is None or loaded["under_way"] is None):
            drawn = self._ahead.pop(0)
            loaded = {"now": drawn["at_iter"], "under_way": drawn}
        position, batches = self._resume(loaded, in_background) if loaded else self._begin()
        if in_background:
            # On that thread, the step could draw between our snapshot and the sampler's draw.
            batches = _with_first_drawn(batches)
        if overlaps_previous and self._latest is not None:
            self._latest.next = position[0]
        self._latest = position[0]
        return position, batches

    def _begin(self) -> tuple[Position, Iterator[IndexBatch]]:
        """Starts an epoch from the RNGs as they are."""
        start = Start(self.counter.number, {"at_iter": self.snapshot(), "at_first_batch": None})
        indices = self._iter_batch_sampler()

        def batches() -> Iterator[IndexBatch]:
            start.snapshots["at_first_batch"] = self.snapshot()
            if inspect.isgenerator(indices) and not self.loader.num_workers:
                # It has not run yet, and Lightning calls `set_epoch` after `iter`.
                start.number = self.counter.number
            yield from counted(start, without_restarting(indices), itertools.repeat(0))

        return (start, 0, 0), batches()

    def _iter_batch_sampler(self) -> Iterator[Any]:
        """Returns the batch sampler's iterator, having drawn all that `iter(loader)` draws."""
        loader = self.loader
        batches: Iterator[Any] = iter(loader.batch_sampler)
        if loader.num_workers:
            self.rng_for_workers = (loader.generator or torch.default_generator).get_state()
        if not self._have_workers_started():
            # A new iterator of torch's draws a seed for its workers, even if it has none.
            torch.empty((), dtype=torch.int64).random_(generator=loader.generator)
            if loader.num_workers:  # torch starts the sampler again once its workers are up
                batches = iter(loader.batch_sampler)
        _workers_started[loader] = loader.persistent_workers
        if not loader.num_workers:
            return batches
        batches = without_restarting(batches)
        ahead = deque(itertools.islice(batches, loader.prefetch_factor * loader.num_workers))
        return (
            itertools.chain(ahead, batches)
            if self._is_read_ahead
            else _staying_ahead(ahead, batches)
        )

    def _have_workers_started(self) -> bool:
        return _workers_started.get(self.loader, False) or internals.has_workers(self.loader)

    def _resume(self, loaded: Saved, in_background: bool) -> tuple[Position, Iterator[IndexBatch]]:
        """Draws the saved epoch again, and skips the batches that it had delivered.

        Draws that were made before saving are repeated from private RNGs. So are those that were
        still to come, unless the user has restored the global RNGs: they then advance as before.
        """
        now, under_way = loaded["now"], loaded["under_way"]
        is_restored = self._are_globals_as_in(now)
        at_iter = under_way["at_iter"] if under_way else now
        self.restore_own(at_iter)
        if under_way is None and is_restored:
            return self._begin()
        private = rng.PrivateGenerators(at_iter["global"])
        with private.as_globals():
            position, batches = self._begin()

        if under_way is not None:
            at_first_batch = under_way["at_first_batch"] or now
            self.restore_own(at_first_batch)
            if under_way["at_first_batch"] is None and is_restored:
                return position, batches
            private.state = at_first_batch["global"]
        with private.as_globals():
            batches = _with_first_drawn(batches)
            after_first_batch = rng.capture()
            position = skip_delivered(position[0], batches, under_way)

        if in_background or has_only_torch_samplers(self.loader):
            return position, batches
        # A sampler that draws in mid-epoch repeats the saved epoch only if no other code used the
        # global RNGs between its draws. That is so if the skipped batches drew and still matched
        # the checksum, or if the replay has left the RNGs as they were at saving.
        has_repeated_later_draws = not rng.is_same(private.state, after_first_batch)
        nothing_else_drew = position[1] == 0 or rng.is_same(private.state, now["global"])
        may_draw = has_repeated_later_draws or nothing_else_drew
        return position, self._drawn_from(private, batches, may_draw)

    def _are_globals_as_in(self, snapshot: Saved) -> bool:
        saved = snapshot["global"]
        if not torch.equal(saved["torch"].cpu(), torch.get_rng_state()):
            return False
        return has_only_torch_samplers(self.loader) or rng.is_same(saved, rng.capture())

    def _drawn_from(
        self, private: rng.PrivateGenerators, batches: Iterator[IndexBatch], may_draw: bool
    ) -> Iterator[IndexBatch]:
        """Yields a resumed epoch's `batches`, with `private` in place of the global RNGs."""
        while True:
            before = private.state
            with private.as_globals():
                batch = next(batches, None)
            if batch is None:
                return
            if not (may_draw or rng.is_same(before, private.state)):
                message = (
                    "The saved epoch cannot be repeated: the index sampler draws in mid-epoch, "
                    f"from RNGs that other code uses too. {HOW_TO_REPEAT}"
                )
                if self.must_repeat:
                    raise ValueError(message)
                warn(message)
                may_draw = True
            yield batch

    def settings(self) -> Saved:
        """The data set's length, and how it is cut into batches."""
        loader = self.loader
        batch_size = getattr(loader.batch_sampler, "batch_size", None)
        return {
            "item count": length_of(loader.dataset),
            "batch_size": None if batch_size is None else int(batch_size),
            "drop_last": bool(getattr(loader.batch_sampler, "drop_last", False)),
            "sampler": type(loader.sampler).__name__,
            "batch_sampler": type(loader.batch_sampler).__name__,
        }

    def state(self, position: Position | None) -> tuple[int, Saved]:
        """Adds the RNGs as they are now, and any later epochs that `cycle()` has drawn."""
        number, state = super().state(position)
        state["now"], ahead = self.snapshot(), []
        later = None if position is None else position[0].next
        while later is not None:
            ahead.append(saved_position((later, 0, 0)))
            later = later.next
        if ahead or self._ahead:
            state["ahead"] = ahead + self._ahead
        return number, state

    def check(self, state: Any) -> None:
        """Also checks what `state` adds."""
        super().check(state)
        self.check_snapshot(state.get("now"), "state.now")
        with reading("state.ahead"):
            ahead = list(state.get("ahead", ()))
        for position in ahead:
            self.check_position(position, "state.ahead")

    def load(self, state: Saved) -> None:
        """Also makes the epochs after the next one repeat, if `state` has them."""
        super().load(state)
        self._ahead = list(state.get("ahead", ()))

    def snapshot(self, global_rngs: rng.RngState | None = None) -> Saved:
        """Adds whether persistent workers have started, after which `iter` draws no seed."""
        started = self._have_workers_started()
        return {**super().snapshot(global_rngs), "workers_started": started}

    def restore_own(self, snapshot: Saved) -> None:
        """Also restores what `snapshot` adds."""
        super().restore_own(snapshot)
        _workers_started[self.loader] = (
            self.loader.persistent_workers and snapshot["workers_started"]
        )

    def check_snapshot(self, snapshot: Any, path: str) -> None:
        """Also checks what `snapshot` adds."""
        super().check_snapshot(snapshot, path)
        with reading(f"{path}.workers_started"):
            bool(snapshot["workers_started"])


def _staying_ahead(ahead: deque[Any], batches: Iterator[Any]) -> Iterator[Any]:
    """Keeps the sampler as far ahead as workers would, so that it draws at the same moments."""
    while ahead:
        ahead.extend(itertools.islice(batches, 1))
        yield ahead.popleft()


def _with_first_drawn(batches: Iterator[IndexBatch]) -> Iterator[IndexBatch]:
    first = list(itertools.islice(batches, 1))
    return itertools.chain(first, batches)
