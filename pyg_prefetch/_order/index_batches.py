"""`IndexBatches`: the indices of each batch, drawn as the bare loader draws them, and resumable.

torch draws an epoch's order at two moments: in `iter(loader)`, and when the first batch is asked
for. A saved epoch position holds a snapshot of the RNGs at each, and the number of batches
delivered. Resuming runs the index sampler again from those snapshots and skips that many batches,
so no skipped item is read. A checksum of the skipped indices tells whether they are the same again.

In a saved state, "under_way" is that position, or None between epochs. "now" is a snapshot from
the moment of saving, and "loader" has the settings that must match on loading. "ahead" is there
only if `cycle()` had read into later epochs, and has the position at the start of each.
"""

import copy
import inspect
import itertools
import operator
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .._callers import warn
from .._dataloaders import (
    EpochCounter,
    has_only_torch_samplers,
    length_of,
    without_restarting,
)
from .._prefetch.stages import Epoch
from .._ranks import rank
from . import rng as _rng
from .draws import RngSnapshot, SamplerDraws
from .state import (
    check_same_setting,
    check_saved_counts,
    check_skipped_batches,
    damaged_if_unreadable,
)

_END = object()
_REMEDY = (
    "To resume, it must draw each epoch's order at its start, from the global RNGs or from a "
    "torch.Generator in its `generator` attribute"
)


class IndexBatch(NamedTuple):
    """The indices of one batch."""

    as_given: Any  # by the index sampler. A map-style data set may take any keys
    as_array: np.ndarray | None  # None unless they are all integers


@dataclass
class _EpochStart:
    """The snapshots from which an epoch's order can be drawn again."""

    number: int  # as given to the sampler's `set_epoch`
    at_iter: RngSnapshot
    at_first_batch: RngSnapshot | None = None  # None until the first batch is asked for
    next: "_EpochStart | None" = None  # the epoch after it, once `cycle()` has drawn that

    def note_next(self, position: object) -> None:
        """Links the epoch that starts at `position` to this one, unless it took another path."""
        if isinstance(position, tuple) and isinstance(position[0], _EpochStart):
            self.next = position[0]


# An epoch, the number of its batches so far, and the checksum of their indices.
_Position = tuple[_EpochStart, int, int]


@dataclass
class _Cursor:
    """How far an epoch has been drawn. It may be ahead of the batches that the user has."""

    start: _EpochStart
    done: int = 0  # batches
    checksum: int = 0  # of their indices

    def position(self) -> _Position:
        """Returns the present epoch position, as a value that can travel with a batch."""
        return self.start, self.done, self.checksum


class IndexBatches:
    """Yields the indices of a `DataLoader`'s batches, and saves and loads the epoch position."""

    kind = "collate"

    def __init__(self, loader: Any, counter: EpochCounter) -> None:
        self._loader, self._counter, self._draws = loader, counter, SamplerDraws(loader)
        self.saved: dict[str, Any] | None = None  # a loaded state that the next epoch resumes
        self.why_not_resumable = ""  # set while the loader's epochs take another path
        self.must_repeat = True  # whether a resumed epoch that goes another way is an error
        self._ahead: list[dict[str, Any]] = []  # the loaded state's later epochs, yet to be opened

    def open(self, in_background: bool) -> Epoch[IndexBatch]:
        """Starts an epoch, with the draws of the bare loader's `iter`, or resumes the saved one."""
        saved, self.saved = self.saved, None
        if self._ahead and (saved is None or saved["under_way"] is None):
            drawn = self._ahead.pop(0)
            saved = {"now": drawn["at_iter"], "under_way": drawn}
        if saved is None:
            cursor, batches = self._begin()
        else:
            cursor, batches = self._resume(saved, in_background)
        if in_background:
            # On that thread, the step could draw between our snapshot and the sampler's draw.
            batches = _with_first_drawn(batches)
        return Epoch(
            _counted(batches, cursor),
            position=cursor.position,
            start=cursor.position(),
            resumed=saved is not None,
            note_next=cursor.start.note_next,
        )

    def _begin(self) -> tuple[_Cursor, Iterator[Any]]:
        """Starts an epoch from the RNGs as they are."""
        start = _EpochStart(self._counter.number, self._draws.snapshot())
        return _Cursor(start), self._noting_first_draw(start, self._draws.start_epoch())

    def _noting_first_draw(self, start: _EpochStart, batches: Iterator[Any]) -> Iterator[Any]:
        """Returns `batches`, changed so that `start` gets a snapshot just before the first."""

        def take_snapshot() -> Iterator[Any]:
            start.at_first_batch = self._draws.snapshot()
            if inspect.isgenerator(batches) and not self._loader.num_workers:
                # It has not run yet, and Lightning calls `set_epoch` after `iter`.
                start.number = self._counter.number
            yield from ()

        # `chain` calls `iter`, on which a sampler that is its own iterator would start again.
        return itertools.chain(take_snapshot(), without_restarting(batches))

    # Resuming

    def _resume(self, saved: dict[str, Any], in_background: bool) -> tuple[_Cursor, Iterator[Any]]:
        """Draws the saved epoch again, and skips the batches that it had delivered.

        Draws that were made before saving are repeated from private RNGs. So are those that were
        still to come, unless the user has restored the global RNGs: they then advance as before.
        """
        draws, now, under_way = self._draws, saved["now"], saved["under_way"]
        has_restored_globals = draws.are_globals_as_in(now)
        if under_way is None and has_restored_globals:
            draws.restore_all_but_globals(now)
            return self._begin()

        start = _EpochStart(self._counter.number, under_way["at_iter"] if under_way else now)
        cursor, private = _Cursor(start), _rng.PrivateGenerators(start.at_iter["global"])
        with private.as_globals():
            draws.restore_all_but_globals(start.at_iter)
            batches = self._noting_first_draw(start, draws.start_epoch())

        if under_way is not None:
            at_first_batch = under_way["at_first_batch"] or now
            draws.restore_all_but_globals(at_first_batch)
            if under_way["at_first_batch"] is None and has_restored_globals:
                return cursor, batches
            private.state = at_first_batch["global"]
        with private.as_globals():
            batches = _with_first_drawn(batches)
            after_first_batch = _rng.capture()
            if under_way is not None:
                _skip_delivered(batches, cursor, under_way)

        # The global RNGs cannot be swapped on the background thread, while the step may use them.
        if in_background or has_only_torch_samplers(self._loader):
            return cursor, batches
        # A sampler that draws in mid-epoch repeats the saved epoch only if no other code used the
        # global RNGs between its draws. That is so if the skipped batches drew and still matched
        # the checksum, or if the replay has left the RNGs as they were at saving.
        has_repeated_later_draws = not _rng.is_same(private.state, after_first_batch)
        nothing_else_drew = cursor.done == 0 or _rng.is_same(private.state, now["global"])
        may_draw = has_repeated_later_draws or nothing_else_drew
        return cursor, _drawn_from(private, batches, may_draw, self.must_repeat)

    # The `Resumable` interface

    def state(self, position: _Position | None) -> tuple[int, object]:
        """Returns the epoch's number and the state at `position`. None is between two epochs."""
        if self.saved is not None:
            return self._counter.number, copy.deepcopy(self.saved)
        state: dict[str, Any] = {"loader": self._settings(), "now": self._draws.snapshot()}
        number, state["under_way"], ahead = self._counter.number, None, []
        if position is not None:
            start = position[0]
            number, state["under_way"] = start.number, _saved_position(*position)
            while start.next is not None:
                start = start.next
                ahead.append(_saved_position(start))
        if ahead or self._ahead:
            state["ahead"] = ahead + self._ahead
        return number, copy.deepcopy(state)

    def check(self, state: Any) -> None:
        """Raises `ValueError` if `state` is damaged or comes from another loader."""
        with damaged_if_unreadable("state"):
            described, now, under_way = {**state["loader"]}, state["now"], state["under_way"]
        for name, ours in self._settings().items():
            check_same_setting(name, described.get(name), ours)
        self._draws.check_snapshot(now, "state.now")
        if under_way is not None:
            self._check_position(under_way, "state.under_way")
        with damaged_if_unreadable("state.ahead"):
            ahead = list(state.get("ahead", ()))
        for position in ahead:
            self._check_position(position, "state.ahead")

    def _check_position(self, position: Any, path: str) -> None:
        with damaged_if_unreadable(path):
            at_iter, at_first_batch = position["at_iter"], position["at_first_batch"]
        self._draws.check_snapshot(at_iter, f"{path}.at_iter")
        if at_first_batch is not None:
            self._draws.check_snapshot(at_first_batch, f"{path}.at_first_batch")
        check_saved_counts(position, path)

    def load(self, state: Any) -> None:
        """Makes the next epoch resume from `state`, which has passed `check`."""
        self.saved = copy.deepcopy(state)
        self._ahead = list(self.saved.get("ahead", ()))

    def _settings(self) -> dict[str, object]:
        """Returns the settings that must be the same for a position to mean the same batches."""
        loader = self._loader
        batch_size = getattr(loader.batch_sampler, "batch_size", None)
        return {
            "item count": length_of(loader.dataset),
            "batch_size": None if batch_size is None else int(batch_size),
            "drop_last": bool(getattr(loader.batch_sampler, "drop_last", False)),
            "sampler": type(loader.sampler).__name__,
            "batch_sampler": type(loader.batch_sampler).__name__,
        }


def _saved_position(start: _EpochStart, done: int = 0, checksum: int = 0) -> dict[str, Any]:
    return {
        "at_iter": start.at_iter,
        "at_first_batch": start.at_first_batch,
        "done": done,
        "checksum": checksum,
        "rank": rank(),
    }


def _counted(batches: Iterator[Any], cursor: _Cursor) -> Iterator[IndexBatch]:
    """Yields each batch's indices, and advances `cursor` past it."""
    for indices in batches:
        if type(indices) is not list and isinstance(indices, Iterator):
            indices = list(indices)  # they are read twice
        try:
            array = np.fromiter(map(operator.index, indices), np.int64)
        except (TypeError, OverflowError):  # such keys are for the data set to read or refuse
            array = None
        content = repr(indices).encode() if array is None else array.data
        cursor.checksum = zlib.crc32(content, cursor.checksum)
        cursor.done += 1
        yield IndexBatch(indices, array)


def _with_first_drawn(batches: Iterator[Any]) -> Iterator[Any]:
    """Draws the first batch now, and returns an iterator over all of them."""
    first = list(itertools.islice(batches, 1))
    return itertools.chain(first, batches)


def _skip_delivered(batches: Iterator[Any], cursor: _Cursor, under_way: dict[str, Any]) -> None:
    """Skips the batches that a saved epoch had delivered. It raises unless they are the same."""
    for _ in itertools.islice(_counted(batches, cursor), under_way["done"]):
        pass
    check_skipped_batches(under_way, cursor.done, cursor.checksum, _REMEDY)


def _drawn_from(
    private: _rng.PrivateGenerators, batches: Iterator[Any], may_draw: bool, must_repeat: bool
) -> Iterator[Any]:
    """Yields `batches` with `private` in place of the global RNGs, for a resumed epoch.

    Unless `may_draw`, a draw would not be the one that the saved epoch made. That is an error if
    the epoch `must_repeat`, and otherwise a warning.
    """
    while True:
        before = private.state
        with private.as_globals():
            indices = next(batches, _END)
        if indices is _END:
            return
        if not (may_draw or _rng.is_same(before, private.state)):
            message = (
                "The saved epoch cannot be repeated: the index sampler draws in mid-epoch, "
                f"from RNGs that other code uses too. {_REMEDY}"
            )
            if must_repeat:
                raise ValueError(message)
            warn(message)
            may_draw = True
        yield indices
