"""Draws an epoch's tasks for the built-in samplers, and saves and restores the epoch position.

An epoch takes all that it needs from the global RNGs at one moment, when its first task is drawn.
So its tasks do not depend on how far they are read ahead, nor on what the training step draws in
between. To resume is to go back to the RNGs of that moment, and to skip the tasks that were done.

An index sampler of the user's may draw batch by batch. It is *isolated*: while it runs, private
RNGs stand in for the global ones. That stops once it has gone through an epoch without a draw.
"""

import copy
import itertools
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from .._dataloaders import (
    EpochCounter,
    has_only_torch_samplers,
    index_samplers_of,
    length_of,
    own_generators,
)
from .._prefetch.stages import Epoch
from .._ranks import rank
from . import rng as _rng
from .indices import batches_of, is_predictable, visits_all
from .rng import PrivateGenerators, RngState, draw_rng_seeds
from .state import (
    check_same_setting,
    check_saved_counts,
    check_skipped_batches,
    damaged_if_unreadable,
)

T = TypeVar("T")
Task = tuple[np.ndarray, int]  # a batch's indices and RNG seed
Saved = dict[str, Any]  # a part of a state dict

# The values of a state's entry "keys", by whether the tasks' RNG seeds come from the global RNG.
_RNG_SEED_ORIGINS = {
    True: "drawn by the loader's own sampler",
    False: "derived from the epoch's seed",
}

# How messages speak of the entries whose stored names would mislead.
_ENTRY_NAMES = {"keys": "keys entry (the batches' RNG seeds)", "sampler": "index sampler"}


class Bookmark(NamedTuple):
    """How many batches of an epoch are done. Resuming skips them, and checks they are the same."""

    done: int  # batches
    checksum: int  # of their indices


class Position(NamedTuple):
    """An epoch position: all that it takes to go on with an epoch."""

    epoch_number: int
    start: Saved  # the RNGs before the epoch's first draw
    bookmark: Bookmark


Bookmarked = Iterator[tuple[Bookmark, T]]  # values, each with the bookmark that follows it


class Schedule:
    """The random draws of one loader's epochs. It lasts as long as the wrapper."""

    def __init__(self, loader: Any) -> None:
        self.epoch_rng_seed = 0  # of the latest epoch
        self.loaded: Saved | None = None  # a state from which the next epoch goes on
        self._loader = loader
        # A stamp of the index sampler's attributes in the last epoch in which it drew nothing.
        self._settings_without_draws: object = None
        # If the user resumes without restoring the global RNGs, later epochs draw from a copy of
        # the saved ones, until torch is given another seed.
        self._resumed_rngs: PrivateGenerators | None = None
        self._torch_seed_at_resume = 0

    def draw_epoch(
        self, overlaps_previous: bool, draws_as_bare: bool, may_isolate: bool
    ) -> tuple[Saved, Bookmark, Bookmarked[Task]]:
        """Returns the RNGs at the epoch's start, the bookmark at which it begins, and its tasks.

        Args:
            overlaps_previous: The epoch is drawn while the one before is still in use, as in
                `cycle()`. It must then depend on that one alone, and not on the global RNGs.
            draws_as_bare: Give the tasks the RNG seeds that the sampler would draw in a bare
                loader, in place of those that follow from the epoch's.
            may_isolate: The tasks are read on the user's thread, where the global RNGs may be
                swapped.
        """
        loader, loaded, self.loaded = self._loader, self.loaded, None
        may_draw = not is_predictable(loader.batch_sampler)
        private = self._private_rngs(loaded, overlaps_previous)
        start = self._with_own_generators(private.state if private else _rng.capture())
        settings = _index_sampler_settings(loader) if may_draw else None

        rngs: AbstractContextManager[torch.Generator | None] = nullcontext()
        if private is not None:
            rngs = private.as_globals() if may_draw else private.as_argument()
        with rngs as generator:
            # The same draws in the same order as torch's `DataLoader`, hence the same shuffle.
            batches = batches_of(loader.batch_sampler, generator)
            self.epoch_rng_seed = int(draw_rng_seeds(1, loader.generator or generator)[0])
            first_batch = list(itertools.islice(batches, 1))
            rng_seeds = draw_rng_seeds((length_of(loader) or 0) if draws_as_bare else 0, generator)

        may_draw_later = may_draw and not has_only_torch_samplers(loader)
        if may_isolate and may_draw_later and settings != self._settings_without_draws:
            batches = self._isolated(batches, self.epoch_rng_seed + 1, settings)
        tasks = _tasks(itertools.chain(first_batch, batches), rng_seeds, self.epoch_rng_seed)
        if loaded is not None and loaded["under_way"]:
            return start, _skip_done(tasks, loaded["under_way"]), tasks
        return start, Bookmark(0, 0), tasks

    def _isolated(
        self, batches: Iterator[np.ndarray], rng_seed: int, settings: object
    ) -> Iterator[np.ndarray]:
        """Reads `batches` with private RNGs as the global ones, and notes if they go unused."""
        unused = _rng.seeded(rng_seed)
        private = PrivateGenerators(unused)
        while True:
            with private.as_globals():
                indices = next(batches, None)
            if indices is None:
                has_drawn = not _rng.is_same(private.state, unused)
                self._settings_without_draws = None if has_drawn else settings
                return
            yield indices

    def _private_rngs(
        self, loaded: Saved | None, overlaps_previous: bool
    ) -> PrivateGenerators | None:
        """The RNGs that the next epoch draws from, or None if those are the global ones."""
        if loaded is not None:
            is_restored = torch.equal(loaded["global"]["torch"].cpu(), torch.get_rng_state())
            self._resumed_rngs = None if is_restored else PrivateGenerators(loaded["global"])
            self._torch_seed_at_resume = torch.initial_seed()
            self._settings_without_draws = None
            start = loaded["under_way"]["start"] if loaded["under_way"] else loaded
            for generator, state in zip(own_generators(self._loader), start["own"], strict=True):
                generator.set_state(state.cpu())
            if loaded["under_way"]:
                return PrivateGenerators(start["global"])
        if torch.initial_seed() != self._torch_seed_at_resume:
            self._resumed_rngs = None
        if overlaps_previous:
            return PrivateGenerators(_rng.seeded(self.epoch_rng_seed))
        return self._resumed_rngs

    def _with_own_generators(self, global_state: RngState) -> Saved:
        """The saved form of all RNGs: `global_state`, and the loader's generators as they are."""
        own = [generator.get_state() for generator in own_generators(self._loader)]
        return {"global": global_state, "own": own}

    def state(self, position: Position | None) -> Saved:
        """The RNGs as they are now and, if an epoch is under way, its `position`."""
        if self.loaded is not None:
            return {name: self.loaded[name] for name in ("global", "own", "under_way")}
        under_way = None
        if position is not None:
            under_way = {"start": position.start, **position.bookmark._asdict(), "rank": rank()}
        now = _rng.capture() if self._resumed_rngs is None else self._resumed_rngs.state
        return {**self._with_own_generators(now), "under_way": under_way}

    def check(self, state: Saved) -> None:
        """Raises if `state` is damaged, or does not fit the loader's generators."""
        self._check_rngs(state, "state")
        with damaged_if_unreadable("state.under_way"):
            if state["under_way"] is None:
                return
            under_way = {**state["under_way"]}
        self._check_rngs(under_way.get("start"), "state.under_way.start")
        check_saved_counts(under_way)
        has_exact_length = visits_all(self._loader.batch_sampler)  # others' may be guesses
        if has_exact_length and under_way["done"] > len(self._loader):
            raise ValueError("The state is damaged: state.under_way.done is past the end")

    def _check_rngs(self, state: Any, path: str) -> None:
        """Raises unless `state`, found at `path`, can be restored into this loader's RNGs."""
        with damaged_if_unreadable(f"{path}.own"):
            own = [torch.Generator().set_state(saved.cpu()) for saved in state["own"]]
        if len(own) != len(own_generators(self._loader)):
            raise ValueError("The state does not match this loader: only one has a `generator`")
        _rng.check(state.get("global"), f"{path}.global")


class TaskSource:
    """Opens a schedule's epochs for the pipeline, and saves and loads the graph path's state.

    Args:
        schedule: Draws the loader's epochs.
        counter: Holds the number that the index sampler's `set_epoch` was given.
        describe: Gives what must be equal for a saved position to mean the same batches.
        draws_as_bare: See `Schedule.draw_epoch`.
        may_isolate: See `Schedule.draw_epoch`.
    """

    kind = "graph"  # saved with a state, so that another path does not load it

    def __init__(
        self,
        schedule: Schedule,
        counter: EpochCounter,
        describe: Callable[[], dict[str, object]],
        draws_as_bare: bool,
        may_isolate: bool,
    ) -> None:
        self._schedule, self._counter, self._describe = schedule, counter, describe
        self._draws_as_bare, self._may_isolate = draws_as_bare, may_isolate

    def open(
        self,
        overlaps_previous: bool,
        through: Callable[[Bookmarked[Task], int], Bookmarked[Any]] | None = None,
    ) -> Epoch[Any]:
        """Draws an epoch now. Its tasks may go `through` workers, which get its RNG seed too."""
        schedule, number = self._schedule, self._counter.number
        resumed = schedule.loaded is not None
        start, bookmark, bookmarked = schedule.draw_epoch(
            overlaps_previous, self._draws_as_bare, self._may_isolate
        )
        if through is not None:
            bookmarked = through(bookmarked, schedule.epoch_rng_seed)

        def take_bookmark(pair: tuple[Bookmark, T]) -> T:
            """Notes the bookmark for `position`, and passes the value on."""
            nonlocal bookmark
            bookmark, value = pair
            return value

        def position() -> Position:
            return Position(number, start, bookmark)

        return Epoch(map(take_bookmark, bookmarked), "source", position, position(), resumed)

    def open_lazily(self, overlaps_previous: bool) -> Epoch[Task]:
        """An epoch that is drawn by its first `next`, as that of a loader without workers is.

        One that was saved under way has been drawn before, so it is repeated and checked at once.
        """
        loaded = self._schedule.loaded
        if loaded is not None and loaded["under_way"]:
            return self.open(overlaps_previous)

        def tasks() -> Iterator[Task]:
            drawn = self.open(overlaps_previous)
            positions.append(drawn.position)
            yield from drawn.values

        positions: list[Any] = []
        return Epoch(tasks(), position=lambda: positions[0](), resumed=loaded is not None)

    def state(self, position: Position | None) -> tuple[int, object]:
        """The epoch's number and the state at `position`, where None is between two epochs."""
        number = self._counter.number if position is None else position.epoch_number
        state = {"loader": self._describe(), "keys": _RNG_SEED_ORIGINS[self._draws_as_bare]}
        return number, copy.deepcopy({**state, **self._schedule.state(position)})

    def check(self, state: Any) -> None:
        """Raises if `state` is damaged, or describes a loader with other batches."""
        ours = {**self._describe(), "keys": _RNG_SEED_ORIGINS[self._draws_as_bare]}
        with damaged_if_unreadable("state.loader"):  # release 0.1.0 had no entry "keys"
            saved = {**state.get("loader", {}), "keys": state.get("keys", ours["keys"])}
        for name in {**ours, **saved}:
            check_same_setting(_ENTRY_NAMES.get(name, name), saved.get(name), ours.get(name))
        self._schedule.check(state)

    def load(self, state: Any) -> None:
        """Makes the next epoch go on from `state`."""
        self._schedule.loaded = copy.deepcopy(state)


def _index_sampler_settings(loader: Any) -> list[object]:
    """A stamp of the index samplers' attributes.

    One that drew nothing may begin to once an attribute such as `epoch` changes, so it is then
    isolated again.
    """
    values: list[object] = []
    for index_sampler in index_samplers_of(loader):
        values += getattr(index_sampler, "__dict__", {}).values()
    return [value if isinstance(value, int | float | str) else id(value) for value in values]


def _tasks(
    batches: Iterator[np.ndarray], drawn: np.ndarray, epoch_rng_seed: int
) -> Bookmarked[Task]:
    """Gives each batch an RNG seed: one of those `drawn`, or else one from the epoch's."""
    checksum, rng_seeds = 0, drawn.tolist()
    num_drawn = len(rng_seeds)
    for done, indices in enumerate(batches):
        checksum = zlib.crc32(indices.data, checksum)
        rng_seed = rng_seeds[done] if done < num_drawn else epoch_rng_seed + done
        yield Bookmark(done + 1, checksum), (indices, rng_seed)


def _skip_done(tasks: Bookmarked[Task], under_way: Saved) -> Bookmark:
    """Skips the tasks that a saved epoch had done, and checks that they are the same ones."""
    bookmark = Bookmark(0, 0)
    for bookmark, _ in itertools.islice(tasks, under_way["done"]):  # noqa: B007
        pass
    check_skipped_batches(under_way, bookmark.done, bookmark.checksum)
    return bookmark
