"""The built-in sampler's tasks: seed indices and a random key per batch.

An epoch takes all that it needs from the global generators when its first task is drawn. So its
tasks do not depend on how far they are read ahead, and resuming is replaying from that moment.
"""

import itertools
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from .._loaders import length_of, samplers_of
from .dice import Dice, State, capture
from .order import batches_of
from .sampler import draw_keys


class Position(NamedTuple):
    start: State  # the generators before the epoch's first draw
    done: int  # batches
    checksum: int  # of their indices


class Task(NamedTuple):
    indices: np.ndarray
    key: int


class Schedule:
    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self._saved: State | None = None
        self.seed = 0
        # After a resume without the user's own RNG state, later epochs draw from the saved one.
        self._sequel: Dice | None = None
        self._sequel_of = 0

    def epoch(
        self, follows: bool, global_keys: bool, isolate: bool
    ) -> tuple[Position, Iterator[tuple[Task, Position]]]:
        """Draws an epoch; `follows` if it must depend on the one before alone.

        With `global_keys`, the keys are those that the sampler would draw in a bare loader.
        `isolate` allows swapping the global generators later on, so only on the caller's thread.
        """
        saved, self._saved = self._saved, None
        resumed = saved and saved["under_way"]
        dice = self._dice_for(saved, follows)
        with dice or nullcontext():
            start = self._generators(capture())
            # The same draws in the same order as torch's DataLoader, hence the same shuffle.
            order = batches_of(self._loader.batch_sampler)
            self.seed = seed = int(draw_keys(1, self._loader.generator)[0])
            batches = itertools.chain(list(itertools.islice(order, 1)), order)
            keys = draw_keys((length_of(self._loader) or 0) if global_keys else 0)
        # torch's samplers have made all their draws by now. Others get a generator of their own.
        is_eager = all(type(s).__module__.startswith("torch.") for s in samplers_of(self._loader))
        later = nullcontext() if is_eager or not isolate else Dice.seeded(seed + 1)
        position = Position(start, 0, 0)
        tasks = _tasks(batches, later, keys, seed, position)
        if resumed:
            for _, position in itertools.islice(tasks, resumed["done"]):  # noqa: B007
                pass
            same_order = position.checksum == resumed["checksum"] or resumed["rank"] != _rank()
            if position.done != resumed["done"] or not same_order:
                raise ValueError(
                    "The state does not match this loader: its sampler does not repeat the "
                    f"first {resumed['done']} batches of the saved epoch"
                )
        return position, tasks

    def _dice_for(self, saved: State | None, follows: bool) -> Dice | None:
        if saved is not None:
            restored = torch.equal(saved["global"]["torch"].cpu(), torch.get_rng_state())
            self._sequel = None if restored else Dice(saved["global"])
            self._sequel_of = torch.initial_seed()
            start = saved["under_way"]["start"] if saved["under_way"] else saved
            for generator, state in zip(self._own(), start["own"], strict=True):
                generator.set_state(state.cpu())
            if saved["under_way"]:
                return Dice(start["global"])
        if torch.initial_seed() != self._sequel_of:  # the user has seeded afresh
            self._sequel = None
        return Dice.seeded(self.seed) if follows else self._sequel

    def _own(self) -> list[torch.Generator]:
        owners = (self._loader, *samplers_of(self._loader))
        found = (getattr(owner, "generator", None) for owner in owners)
        return [generator for generator in found if isinstance(generator, torch.Generator)]

    def _generators(self, global_state: State) -> State:
        return {"global": global_state, "own": [g.get_state() for g in self._own()]}

    def state(self, position: Position | None) -> State:
        if self._saved is not None:
            return self._saved
        under_way = position and {**position._asdict(), "rank": _rank()}
        now = capture() if self._sequel is None else self._sequel.state
        return {**self._generators(now), "under_way": under_way}

    def check(self, state: State) -> None:
        if len(state["own"]) != len(self._own()):
            raise ValueError("The state does not match this loader: only one has a `generator`")

    def load(self, state: State) -> None:
        self._saved = state

    @property
    def is_resuming(self) -> bool:
        return self._saved is not None


def _tasks(
    batches: Iterator[Any],
    dice: AbstractContextManager[Any],
    keys: np.ndarray,
    seed: int,
    position: Position,
) -> Iterator[tuple[Task, Position]]:
    start, done, checksum = position
    while True:
        with dice:
            indices = next(batches, None)
        if indices is None:
            return
        key = int(keys[done]) if done < len(keys) else seed + done
        done, checksum = done + 1, zlib.crc32(indices.data, checksum)
        yield Task(indices, key), Position(start, done, checksum)


def _rank() -> int:
    return dist.get_rank() if dist.is_available() and dist.is_initialized() else 0
