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

from .. import _rng as generators
from .._compat.dataloaders import length_of, samplers_of
from .._compat.ranks import rank
from .._rng import PrivateGenerators, State
from .._samplers.links import draw_keys
from .._state import check_count, reading
from .indices import batches_of, may_use_globals, visits_all
from .sample import Task


class Mark(NamedTuple):
    done: int  # batches
    checksum: int  # of their indices


class Position(NamedTuple):
    start: State  # the generators before the epoch's first draw
    mark: Mark


class Schedule:
    def __init__(self, loader: Any) -> None:
        self.seed = 0
        self.saved: State | None = None
        self._loader = loader
        self._quiet: object = None  # the index sampler's settings in an epoch without a draw
        # After a resume without the user's own RNG state, later epochs draw from the saved one.
        self._sequel: PrivateGenerators | None = None
        self._sequel_of = 0

    def epoch(
        self, follows: bool, global_keys: bool, isolate: bool
    ) -> tuple[Position, Iterator[tuple[Mark, Task]]]:
        """Draws an epoch; `follows` if it must depend on the one before alone.

        With `global_keys`, the keys are those that the sampler would draw in a bare loader.
        `isolate` allows swapping the global generators later on, so only on the caller's thread.
        """
        loader, saved, self.saved = self._loader, self.saved, None
        private, may_draw = self._private(saved, follows), may_use_globals(loader.batch_sampler)
        start = self._generators(private.state if private else generators.capture())
        settings = _settings(loader) if may_draw else None
        source: AbstractContextManager[torch.Generator | None] = nullcontext()
        if private:
            source = private.as_globals() if may_draw else private.as_argument()
        with source as generator:
            # The same draws in the same order as torch's DataLoader, hence the same shuffle.
            order = batches_of(loader.batch_sampler, generator)
            self.seed = seed = int(draw_keys(1, loader.generator or generator)[0])
            first = list(itertools.islice(order, 1))
            keys = draw_keys((length_of(loader) or 0) if global_keys else 0, generator)
        # torch's samplers have made all their draws by now.
        is_eager = all(type(s).__module__.startswith("torch.") for s in samplers_of(loader))
        if isolate and may_draw and not is_eager and settings != self._quiet:
            order = self._isolated(order, seed + 1, settings)
        tasks, mark = _tasks(itertools.chain(first, order), keys.tolist(), seed), Mark(0, 0)
        if resumed := saved and saved["under_way"]:
            for mark, _ in itertools.islice(tasks, resumed["done"]):  # noqa: B007
                pass
            same_order = mark.checksum == resumed["checksum"] or resumed["rank"] != rank()
            if mark.done != resumed["done"] or not same_order:
                raise ValueError(
                    "The state does not match this loader: its sampler does not repeat the "
                    f"first {resumed['done']} batches of the saved epoch"
                )
        return Position(start, mark), tasks

    def _isolated(
        self, order: Iterator[np.ndarray], seed: int, settings: object
    ) -> Iterator[np.ndarray]:
        """Gives a sampler that draws as it goes generators of its own, and sees if it does."""
        private = PrivateGenerators(unused := generators.seeded(seed))
        while True:
            with private.as_globals():
                indices = next(order, None)
            if indices is None:
                self._quiet = settings if generators.is_same(private.state, unused) else None
                return
            yield indices

    def _private(self, saved: State | None, follows: bool) -> PrivateGenerators | None:
        if saved is not None:
            restored = torch.equal(saved["global"]["torch"].cpu(), torch.get_rng_state())
            self._sequel = None if restored else PrivateGenerators(saved["global"])
            self._sequel_of, self._quiet = torch.initial_seed(), None
            start = saved["under_way"]["start"] if saved["under_way"] else saved
            for generator, state in zip(self._own(), start["own"], strict=True):
                generator.set_state(state.cpu())
            if saved["under_way"]:
                return PrivateGenerators(start["global"])
        if torch.initial_seed() != self._sequel_of:  # the user has seeded afresh
            self._sequel = None
        return PrivateGenerators(generators.seeded(self.seed)) if follows else self._sequel

    def _own(self) -> list[torch.Generator]:
        owners = (self._loader, *samplers_of(self._loader))
        found = (getattr(owner, "generator", None) for owner in owners)
        return [generator for generator in found if isinstance(generator, torch.Generator)]

    def _generators(self, global_state: State) -> State:
        return {"global": global_state, "own": [g.get_state() for g in self._own()]}

    def state(self, position: Position | None) -> State:
        if self.saved is not None:
            return {key: self.saved[key] for key in ("global", "own", "under_way")}
        under_way = position and {
            "start": position.start,
            **position.mark._asdict(),
            "rank": rank(),
        }
        now = generators.capture() if self._sequel is None else self._sequel.state
        return {**self._generators(now), "under_way": under_way}

    def check(self, state: State) -> None:
        self._check_generators(state, "state")
        with reading("state.under_way"):
            under_way = state["under_way"] if state["under_way"] is None else {**state["under_way"]}
        if under_way is not None:
            self._check_generators(under_way.get("start"), "state.under_way.start")
            for name in ("done", "checksum", "rank"):
                check_count(under_way.get(name), f"state.under_way.{name}")
            is_exact = visits_all(self._loader.batch_sampler)  # others' lengths may be guesses
            if is_exact and under_way["done"] > len(self._loader):
                raise ValueError("The state is damaged: state.under_way.done is past the end")

    def _check_generators(self, state: Any, path: str) -> None:
        with reading(f"{path}.own"):
            own = [torch.Generator().set_state(saved.cpu()) for saved in state["own"]]
        if len(own) != len(self._own()):
            raise ValueError("The state does not match this loader: only one has a `generator`")
        generators.check(state.get("global"), f"{path}.global")


def _settings(loader: Any) -> list[object]:
    """With others, such as a later `epoch`, a sampler that did not draw may begin to."""
    values = (
        v for sampler in samplers_of(loader) for v in getattr(sampler, "__dict__", {}).values()
    )
    return [value if isinstance(value, int | float | str) else id(value) for value in values]


def _tasks(
    batches: Iterator[np.ndarray], keys: list[int], seed: int
) -> Iterator[tuple[Mark, Task]]:
    checksum = 0
    for done, indices in enumerate(batches):
        checksum = zlib.crc32(indices.data, checksum)
        key = keys[done] if done < len(keys) else seed + done
        yield Mark(done + 1, checksum), Task(indices, key)
