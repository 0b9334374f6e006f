"""`Order`: an epoch's batches of indices, their RNG seeds, and the position among them.

A position is the state of the RNGs from which the epoch was drawn, and the number of batches since.
To resume is to run the index sampler again from those RNGs and to skip that many batches, so no
skipped item is read. A checksum of the skipped indices tells whether they are the same again.
"""

import copy
import itertools
import operator
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import torch

from .._dataloaders import EpochCounter, own_generators
from .._ranks import rank
from . import rng

# A part of a state dict, in types that `torch.load(weights_only=True)` accepts. Its keys are in
# users' checkpoints, so they cannot change.
Saved = dict[str, Any]

HOW_TO_REPEAT = (
    "To resume, it must draw each epoch's order at its start, from the global RNGs or from a "
    "torch.Generator in its `generator` attribute"
)


class ReplayError(ValueError):
    """An epoch that is being resumed turns out not to be the one that was saved."""


@dataclass
class Start:
    """All that it takes to draw an epoch again."""

    number: int  # as given to the index sampler's `set_epoch`
    snapshots: Saved  # of the RNGs, at each of the order's `moments`
    next: "Start | None" = None  # the epoch after it, if `cycle()` has drawn that already


# An epoch, the number of its batches so far, and the checksum of their indices.
Position = tuple[Start, int, int]


class IndexBatch(NamedTuple):
    """One batch of an order."""

    as_given: Any  # the indices. A map-style data set may take any keys
    as_array: Any  # the same as an int64 array, or None unless they are all integers
    rng_seed: int
    position: Position  # after this batch


class Order(ABC):
    """Draws one loader's epochs, and saves and loads a position. It lasts as long as the wrapper.

    The two subclasses differ in when they take numbers from the global RNGs. Seeded runs and saved
    states depend on that, so neither can take the other's way.
    """

    kind: str  # saved with a state, which loads only into an order of the same kind
    moments: tuple[str, ...]  # at which an epoch draws. It may not have got beyond the first

    def __init__(self, loader: Any, counter: EpochCounter) -> None:
        self.loader, self.counter = loader, counter
        self.loaded: Saved | None = None  # a state from which the next epoch goes on

    @abstractmethod
    def settings(self) -> Saved:
        """What must be the same for a saved position to mean the same batches."""

    def state(self, position: Position | None) -> tuple[int, Saved]:
        """The epoch's number and the state at `position`, where None is between two epochs."""
        number = self.counter.number if position is None else position[0].number
        under_way = None if position is None else saved_position(position)
        return number, {"loader": self.settings(), "under_way": under_way}

    def check(self, state: Any) -> None:
        """Raises `ValueError` if `state` is damaged or another loader's. It changes nothing."""
        with reading("state.loader"):
            saved = {**state.get("loader", {})}
        ours = self.settings()
        for name in ours | saved:
            check_same(name, saved.get(name), ours.get(name))
        with reading("state.under_way"):
            under_way = state["under_way"]
        if under_way is not None:
            self.check_position(under_way, "state.under_way")

    def load(self, state: Saved) -> None:
        """Makes the next epoch go on from `state`, which has passed `check`."""
        self.loaded = copy.deepcopy(state)

    def snapshot(self, global_rngs: rng.RngState | None = None) -> Saved:
        """The state of all RNGs that the index sampler is known to use."""
        own = [generator.get_state() for generator in own_generators(self.loader)]
        return {"global": global_rngs or rng.capture(), "own": own}

    def restore_own(self, snapshot: Saved) -> None:
        """Goes back to a snapshot, but leaves the global RNGs, which are the user's to restore."""
        for generator, state in zip(own_generators(self.loader), snapshot["own"], strict=True):
            generator.set_state(state.cpu())

    def check_snapshot(self, snapshot: Any, path: str) -> None:
        """Raises unless the snapshot at `path` in a saved state can be restored."""
        generators = own_generators(self.loader)
        with reading(f"{path}.own"):
            own = list(snapshot["own"])
            for generator, state in zip(generators, own, strict=False):
                torch.Generator(generator.device).set_state(state.cpu())
        if len(own) != len(generators):
            raise ValueError("The state does not match this loader: only one has a `generator`")
        for name, restore in rng.spare_generators().items():
            with reading(f"{path}.global.{name}"):
                restore(snapshot["global"][name])

    def check_position(self, position: Any, path: str) -> None:
        """Raises unless what lies at `path` in a saved state is a sound `saved_position`."""
        for moment in self.moments:
            with reading(f"{path}.{moment}"):
                snapshot = position[moment]
            if snapshot is not None or moment == self.moments[0]:
                self.check_snapshot(snapshot, f"{path}.{moment}")
        for name in ("done", "checksum", "rank"):
            value = position.get(name)
            if not isinstance(value, Integral) or int(value) < 0:
                raise ValueError(f"The state is damaged: {path}.{name} is {value!r}")


def saved_position(position: Position) -> Saved:
    """The form in which a state holds a position."""
    start, done, checksum = position
    return {**start.snapshots, "done": done, "checksum": checksum, "rank": rank()}


def counted(start: Start, batches: Iterator[Any], rng_seeds: Iterator[int]) -> Iterator[IndexBatch]:
    """Gives each of an epoch's batches of indices an RNG seed and a position."""
    checksum = 0
    for done, indices in enumerate(batches, 1):
        if type(indices) is not list and isinstance(indices, Iterator):
            indices = list(indices)  # they are read twice
        array = _int64_array(indices)
        checksum = zlib.crc32(repr(indices).encode() if array is None else array.data, checksum)
        yield IndexBatch(indices, array, next(rng_seeds), (start, done, checksum))


def _int64_array(indices: Any) -> np.ndarray | None:
    if type(indices) is np.ndarray and indices.dtype == np.int64 and indices.ndim == 1:
        return indices.copy()
    try:
        return np.fromiter(map(operator.index, indices), np.int64)
    except (TypeError, OverflowError):  # such keys are for the data set to read or refuse
        return None


def skip_delivered(start: Start, batches: Iterator[IndexBatch], saved: Saved | None) -> Position:
    """Skips the batches before a saved position, if any, and checks that they are the same ones."""
    position = start, 0, 0
    if saved is None:
        return position
    for batch in itertools.islice(batches, saved["done"]):
        position = batch.position
    _, done, checksum = position
    # Another rank has other indices, but may load the state that rank 0 has saved.
    if done != saved["done"] or (checksum != saved["checksum"] and saved["rank"] == rank()):
        raise ReplayError(
            "The state does not match this loader: its index sampler does not repeat the first "
            f"{saved['done']} batches of the saved epoch. {HOW_TO_REPEAT}"
        )
    return position


def check_same(name: str, saved: object, ours: object) -> None:
    """Raises unless the loader that saved a state had this loader's value for a setting."""
    if saved != ours:
        raise ValueError(
            f"The state does not match this loader: its {name} is {saved!r}, "
            f"but the loader's is {ours!r}"
        )


@contextmanager
def reading(path: str) -> Iterator[None]:
    """Turns any error in its block into one that says that the state is damaged at `path`."""
    try:
        yield
    except Exception as error:
        raise ValueError(f"The state is damaged: {path} cannot be read ({error!r})") from error
