"""`IndexBatches`: the indices of each batch, drawn as the bare loader draws them, and resumable.

A saved position holds the RNG states from which the epoch was drawn, and the number of batches
delivered. Resuming runs the index sampler again from those states and skips that many batches, so
no skipped item is read. A checksum of the skipped indices tells whether the sampler has repeated.
"""

import copy
import itertools
import operator
import zlib
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from .. import _rng
from .._compat import internals
from .._compat.dataloaders import EpochCounter, index_samplers_of, length_of, without_restarting
from .._compat.ranks import rank
from .._pipeline.stages import Epoch
from .._state import check_saved_count, damaged_if_unreadable

# All that decides the sampler's next draws, in types that `torch.load(weights_only=True)` accepts.
RngSnapshot = dict[str, Any]

_END = object()


class IndexBatch(NamedTuple):
    """The indices of one batch."""

    as_given: Any  # by the index sampler. A map-style data set may take any keys
    as_array: np.ndarray | None  # None unless they are all integers


@dataclass
class _EpochStart:
    """The two moments at which torch's `DataLoader` draws an epoch's order."""

    number: int  # as given to the sampler's `set_epoch`
    at_iter: RngSnapshot
    at_first_batch: RngSnapshot | None = None  # None until the first batch is asked for


@dataclass
class _Cursor:
    """How far an epoch has been drawn."""

    start: _EpochStart
    done: int = 0  # batches
    checksum: int = 0  # of their indices

    def position(self) -> "_Position":
        return self.start, self.done, self.checksum


_Position = tuple[_EpochStart, int, int]


class IndexBatches:
    """Yields the indices of a `DataLoader`'s batches, epoch by epoch, and saves its position."""

    kind = "collate"

    def __init__(self, loader: Any, counter: EpochCounter) -> None:
        self._loader, self._counter = loader, counter
        # Whether the bare loader's persistent workers would have started by now.
        self._have_workers_started = False
        self.saved: dict[str, Any] | None = None  # a loaded state that the next epoch resumes
        self.why_not_resumable = ""  # set while the loader's epochs take another path

    def open(self, in_background: bool) -> Epoch[IndexBatch]:
        """Starts an epoch, with the draws of the bare loader's `iter`, or resumes the saved one."""
        saved, self.saved = self.saved, None
        if saved is None:
            cursor, batches = self._begin()
        else:
            cursor, batches = self._resume(saved, in_background)
        if in_background:
            # On that thread, the step could draw between our snapshot and the sampler's draw.
            batches = itertools.chain(list(itertools.islice(batches, 1)), batches)
        return self._as_epoch(cursor, batches, resumed=saved is not None)

    def _begin(self) -> tuple[_Cursor, Iterator[Any]]:
        """Starts an epoch from the RNGs as they are."""
        start = _EpochStart(self._counter.number, self._snapshot())
        return _Cursor(start), self._noting_first_draw(start, self._start_sampler())

    def _start_sampler(self) -> Iterator[Any]:
        """Calls `iter` on the batch sampler and draws a base seed, as torch's `DataLoader` does."""
        loader = self._loader
        batches: Iterator[Any] = iter(loader.batch_sampler)
        if not (self._have_workers_started or internals.has_workers(loader)):
            torch.empty((), dtype=torch.int64, device="cpu").random_(generator=loader.generator)
            if loader.num_workers:
                batches = iter(loader.batch_sampler)
        self._have_workers_started = loader.persistent_workers
        if not loader.num_workers:
            return batches
        # Workers run ahead, and a sampler may draw as it goes and at its end.
        batches = without_restarting(batches)
        ahead = deque(itertools.islice(batches, loader.prefetch_factor * loader.num_workers))
        return _staying_ahead(ahead, batches)

    def _noting_first_draw(self, start: _EpochStart, batches: Iterator[Any]) -> Iterator[Any]:
        """Yields `batches`, and takes a snapshot just before the first. Most samplers draw then."""

        def note() -> Iterator[Any]:
            start.at_first_batch = self._snapshot()
            yield from ()

        # `chain` calls `iter`, on which a sampler that is its own iterator would start again.
        return itertools.chain(note(), iter(batches.__next__, _END))

    def _as_epoch(
        self, cursor: _Cursor, batches: Iterator[Any], resumed: bool
    ) -> Epoch[IndexBatch]:
        values = _counted(batches, cursor)
        return Epoch(values, position=cursor.position, start=cursor.position(), resumed=resumed)

    # Resuming

    def _resume(self, saved: dict[str, Any], in_background: bool) -> tuple[_Cursor, Iterator[Any]]:
        """Draws the saved epoch again, from RNGs of its own, and skips its delivered batches."""
        now, under_way = saved["now"], saved["under_way"]
        # If the user has restored the global RNGs, draws that are still to come go to those.
        is_restored = self._has_global_state(now["global"])
        if under_way is None:
            if is_restored:
                self._restore_own(now)
                return self._begin()
            under_way = {"at_iter": now, "at_first_batch": None, "done": 0}

        start = _EpochStart(self._counter.number, under_way["at_iter"])
        private = _rng.PrivateGenerators(start.at_iter["global"])
        with private.as_globals():
            self._restore_own(start.at_iter)
            batches = self._start_sampler()
        at_first_batch = under_way["at_first_batch"]
        if at_first_batch is None and saved["under_way"] is not None:
            if is_restored:
                self._restore_own(now)
                return _Cursor(start), self._noting_first_draw(start, batches)
            at_first_batch = now
        if at_first_batch is not None:
            private.state = at_first_batch["global"]
            self._restore_own(at_first_batch)

        cursor = _Cursor(start)
        with private.as_globals():
            batches = self._noting_first_draw(start, batches)
            batches = itertools.chain(list(itertools.islice(batches, 1)), batches)
            after_first_batch = _rng.capture()
            deque(itertools.islice(_counted(batches, cursor), under_way["done"]), maxlen=0)
        self._check_replay(cursor, under_way)
        if in_background or self._has_only_torch_samplers():
            return cursor, batches
        # Later draws are the saved epoch's only if nothing else was drawing between them.
        has_repeated_later_draws = not _rng.is_same(private.state, after_first_batch)
        nothing_else_drew = cursor.done == 0 or _rng.is_same(private.state, now["global"])
        return cursor, _drawn_from(private, batches, has_repeated_later_draws or nothing_else_drew)

    def _check_replay(self, cursor: _Cursor, under_way: dict[str, Any]) -> None:
        """Raises unless the skipped batches are the ones that were delivered before saving."""
        done = under_way["done"]
        if done == 0:
            return
        is_same_order = cursor.checksum == under_way["checksum"]
        is_other_rank = under_way["rank"] != rank()  # all ranks may load the state of rank 0
        if cursor.done != done or not (is_same_order or is_other_rank):
            raise ValueError(
                "The state does not match this loader: its index sampler does not repeat the "
                f"first {done} batches of the saved epoch. {_REMEDY}"
            )

    def _has_only_torch_samplers(self) -> bool:
        """Whether the index samplers are torch's, which draw only from torch, and only at first."""
        return all(type(s).__module__.startswith("torch.") for s in index_samplers_of(self._loader))

    def _has_global_state(self, state: _rng.RngState) -> bool:
        """Whether the global RNGs that the index sampler may use are now in `state`."""
        if not torch.equal(state["torch"].cpu(), torch.get_rng_state()):
            return False
        return self._has_only_torch_samplers() or _rng.is_same(state, _rng.capture())

    def _own_generators(self) -> list[torch.Generator]:
        """The `generator` of the loader and of its index samplers, where they have one."""
        owners = [self._loader, *index_samplers_of(self._loader)]
        found = [getattr(owner, "generator", None) for owner in owners]
        return [generator for generator in found if isinstance(generator, torch.Generator)]

    def _snapshot(self) -> RngSnapshot:
        return {
            "global": _rng.capture(),
            "own": [generator.get_state() for generator in self._own_generators()],
            "workers_started": self._have_workers_started or internals.has_workers(self._loader),
        }

    def _restore_own(self, snapshot: RngSnapshot) -> None:
        """Restores all of a snapshot but the global RNGs, which are the user's to restore."""
        for generator, state in zip(self._own_generators(), snapshot["own"], strict=True):
            generator.set_state(state.cpu())
        self._have_workers_started = self._loader.persistent_workers and snapshot["workers_started"]

    # The `Resumable` interface

    def state(self, position: _Position | None) -> tuple[int, object]:
        """The epoch's number and the state at `position`, where None is between two epochs."""
        self._check_resumable()
        if self.saved is not None:
            return self._counter.number, copy.deepcopy(self.saved)
        state: dict[str, Any] = {"loader": self._describe(), "now": self._snapshot()}
        if position is None:
            return self._counter.number, {**state, "under_way": None}
        start, done, checksum = position
        state["under_way"] = {
            "at_iter": start.at_iter,
            "at_first_batch": start.at_first_batch,
            "done": done,
            "checksum": checksum,
            "rank": rank(),
        }
        return start.number, copy.deepcopy(state)

    def check(self, state: Any) -> None:
        """Raises `ValueError` if `state` is damaged or comes from another loader."""
        self._check_resumable()
        with damaged_if_unreadable("state"):
            described, now, under_way = {**state["loader"]}, state["now"], state["under_way"]
        for name, ours in self._describe().items():
            if described.get(name) != ours:
                raise ValueError(
                    f"The state does not match this loader: its {name} is "
                    f"{described.get(name)!r}, but the loader's is {ours!r}"
                )
        self._check_snapshot(now, "state.now")
        if under_way is None:
            return
        with damaged_if_unreadable("state.under_way"):
            at_iter, at_first_batch = under_way["at_iter"], under_way["at_first_batch"]
        self._check_snapshot(at_iter, "state.under_way.at_iter")
        if at_first_batch is not None:
            self._check_snapshot(at_first_batch, "state.under_way.at_first_batch")
        for name in ("done", "checksum", "rank"):
            check_saved_count(under_way.get(name), f"state.under_way.{name}")

    def load(self, state: Any) -> None:
        """Makes the next epoch resume from `state`, which has passed `check`."""
        self.saved = copy.deepcopy(state)

    def _check_resumable(self) -> None:
        if self.why_not_resumable:
            raise TypeError(f"This loader cannot resume: {self.why_not_resumable}")

    def _check_snapshot(self, snapshot: Any, path: str) -> None:
        with damaged_if_unreadable(path):
            own = [torch.Generator().set_state(state.cpu()) for state in snapshot["own"]]
            global_state, _ = snapshot["global"], snapshot["workers_started"]
        if len(own) != len(self._own_generators()):
            raise ValueError("The state does not match this loader: only one has a `generator`")
        _rng.check(global_state, f"{path}.global")

    def _describe(self) -> dict[str, object]:
        """What must be the same for a saved position to mean the same batches."""
        loader = self._loader
        batch_size = getattr(loader.batch_sampler, "batch_size", None)
        return {
            "item count": length_of(loader.dataset),
            "batch_size": None if batch_size is None else int(batch_size),
            "drop_last": bool(getattr(loader.batch_sampler, "drop_last", False)),
            "sampler": type(loader.sampler).__name__,
            "batch_sampler": type(loader.batch_sampler).__name__,
        }


_REMEDY = (
    "To resume, it must draw each epoch's order at its start, from the global RNGs or from a "
    "torch.Generator in its `generator` attribute"
)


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


def _staying_ahead(ahead: deque[Any], batches: Iterator[Any]) -> Iterator[Any]:
    """Yields those `ahead` and then `batches`, drawing one more for each that it yields."""
    while ahead:
        ahead.extend(itertools.islice(batches, 1))
        yield ahead.popleft()


def _drawn_from(
    private: _rng.PrivateGenerators, batches: Iterator[Any], may_draw: bool
) -> Iterator[Any]:
    """Yields `batches` with `private` in place of the global RNGs, for a resumed epoch.

    Unless `may_draw`, a draw is an error, as it would not be the one that the saved epoch made.
    """
    while True:
        before = private.state
        with private.as_globals():
            indices = next(batches, _END)
        if indices is _END:
            return
        if not (may_draw or _rng.is_same(before, private.state)):
            raise ValueError(
                "The saved epoch cannot be repeated: the index sampler draws in mid-epoch, "
                f"from RNGs that other code uses too. {_REMEDY}"
            )
        yield indices
