"""The order of a loader that samples from one graph.

An epoch takes all that it needs from the global RNGs at one moment. So its batches depend neither
on how far they are read ahead, nor on what the training step draws in between.
"""

import itertools
import operator
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, SequentialSampler

from .._dataloaders import (
    EpochCounter,
    has_only_torch_samplers,
    index_samplers_of,
    length_of,
    without_restarting,
)
from . import rng
from .order import IndexBatch, Order, Position, Saved, Start, check_same, counted, skip_delivered


class SampledOrder(Order):
    """Shuffles as the bare loader does, and gives each batch an RNG seed to sample with."""

    kind = "graph"
    moments = ("start",)

    def __init__(self, loader: Any, counter: EpochCounter) -> None:
        super().__init__(loader, counter)
        self.description: Saved = {}  # of the sampling. The source sets it before a save or load
        # Whether batches get the RNG seeds that the sampler would draw in the bare loader, or ones
        # that count up from the epoch's. The source sets it.
        self.draws_as_bare = False
        self.epoch_rng_seed = 0  # of the latest epoch
        self._attributes_without_draws: object = None
        # If the user resumes without restoring the global RNGs, later epochs draw from a copy of
        # the saved ones, until torch is given another seed.
        self._resumed_rngs: rng.PrivateGenerators | None = None
        self._torch_seed_at_resume = 0

    def open(
        self, overlaps_previous: bool, in_background: bool
    ) -> tuple[Position, Iterator[IndexBatch]]:
        """Draws an epoch now, and returns the position before its first batch and the batches.

        Args:
            overlaps_previous: The epoch before is still in use, as in `cycle()`. This one must then
                depend on that one alone, and not on the global RNGs.
            in_background: The batches are read while the step runs, so no RNG may be swapped.
        """
        loader, loaded, self.loaded = self.loader, self.loaded, None
        private = self._private_rngs(loaded, overlaps_previous)
        snapshot = self.snapshot(private.state if private else None)
        start = Start(self.counter.number, {"start": snapshot})
        may_draw = not _is_predictable(loader.batch_sampler)
        attributes = _attributes_of_samplers(loader) if may_draw else None

        rngs: AbstractContextManager[torch.Generator | None] = nullcontext()
        if private is not None:
            rngs = private.as_globals() if may_draw else private.as_argument()
        with rngs as generator:
            # The same draws in the same order as torch's `DataLoader`, hence the same shuffle.
            indices = batches_of(loader.batch_sampler, generator)
            self.epoch_rng_seed = int(rng.draw_rng_seeds(1, loader.generator or generator)[0])
            first = list(itertools.islice(indices, 1))
            count = (length_of(loader) or 0) if self.draws_as_bare else 0
            drawn = rng.draw_rng_seeds(count, generator).tolist()
        rng_seeds = itertools.chain(drawn, itertools.count(self.epoch_rng_seed + count))

        may_draw_later = may_draw and not has_only_torch_samplers(loader)
        if may_draw_later and not in_background and attributes != self._attributes_without_draws:
            indices = self._isolated(indices, self.epoch_rng_seed + 1, attributes)
        batches = counted(start, itertools.chain(first, indices), rng_seeds)
        return skip_delivered(start, batches, loaded["under_way"] if loaded else None), batches

    def open_lazily(self, overlaps_previous: bool) -> tuple[Position | None, Iterator[IndexBatch]]:
        """Like `open`, but draws at the first `next`, as a loader without workers does."""
        if self.loaded is not None and self.loaded["under_way"]:  # it has been drawn before
            return self.open(overlaps_previous, in_background=False)

        def batches() -> Iterator[IndexBatch]:
            yield from self.open(overlaps_previous, in_background=False)[1]

        return None, batches()

    def _private_rngs(
        self, loaded: Saved | None, overlaps_previous: bool
    ) -> rng.PrivateGenerators | None:
        """The RNGs that the next epoch draws from, or None if those are the global ones."""
        if loaded is not None:
            is_restored = torch.equal(loaded["global"]["torch"].cpu(), torch.get_rng_state())
            self._resumed_rngs = None if is_restored else rng.PrivateGenerators(loaded["global"])
            self._torch_seed_at_resume = torch.initial_seed()
            self._attributes_without_draws = None
            if under_way := loaded["under_way"]:
                self.restore_own(under_way["start"])
                return rng.PrivateGenerators(under_way["start"]["global"])
            self.restore_own(loaded)
        if torch.initial_seed() != self._torch_seed_at_resume:
            self._resumed_rngs = None
        if overlaps_previous:
            return rng.PrivateGenerators(rng.seeded(self.epoch_rng_seed))
        return self._resumed_rngs

    def _isolated(
        self, batches: Iterator[np.ndarray], rng_seed: int, attributes: object
    ) -> Iterator[np.ndarray]:
        """Reads an index sampler that may draw as it goes, with private RNGs as the global ones.

        Other threads see that swap. So it stops once an epoch has gone by without a draw, until one
        of the sampler's `attributes`, such as its `epoch`, changes.
        """
        unused = rng.seeded(rng_seed)
        private = rng.PrivateGenerators(unused)
        while True:
            with private.as_globals():
                indices = next(batches, None)
            if indices is None:
                has_drawn = not rng.is_same(private.state, unused)
                self._attributes_without_draws = None if has_drawn else attributes
                return
            yield indices

    def settings(self) -> Saved:
        """The source's description of the sampling."""
        return self.description

    def state(self, position: Position | None) -> tuple[int, Saved]:
        """Adds the RNGs that the next epoch would draw from, and the origin of the RNG seeds."""
        number, state = super().state(position)
        now = self.snapshot(self._resumed_rngs.state if self._resumed_rngs else None)
        return number, {**state, **now, "keys": self._origin_of_rng_seeds()}

    def check(self, state: Any) -> None:
        """Also checks what `state` adds."""
        super().check(state)
        origin = self._origin_of_rng_seeds()  # release 0.1.0 did not save it
        check_same("keys entry (the batches' RNG seeds)", state.get("keys", origin), origin)
        self.check_snapshot(state, "state")
        has_exact_length = visits_all(self.loader.batch_sampler)  # others' may be guesses
        if (
            has_exact_length
            and state["under_way"]
            and state["under_way"]["done"] > len(self.loader)
        ):
            raise ValueError("The state is damaged: state.under_way.done is past the end")

    def _origin_of_rng_seeds(self) -> str:
        if self.draws_as_bare:
            return "drawn by the loader's own sampler"
        return "derived from the epoch's seed"


def visits_all(batch_sampler: Any) -> bool:
    """Whether it is torch's own batch sampler, and takes every seed once: in order or shuffled."""
    if type(batch_sampler) is not BatchSampler:
        return False
    index_sampler = batch_sampler.sampler
    if type(index_sampler) is RandomSampler:
        takes_all = len(index_sampler) == len(index_sampler.data_source)
        return takes_all and not index_sampler.replacement
    return type(index_sampler) is SequentialSampler


def batches_of(batch_sampler: Any, generator: torch.Generator | None) -> Iterator[np.ndarray]:
    """Like `iter(batch_sampler)`, with the same draws. `generator` replaces the global RNG."""
    if visits_all(batch_sampler):
        return _slices(batch_sampler, generator)
    return map(_integer_array, without_restarting(iter(batch_sampler)))


def _slices(batch_sampler: Any, global_rng: torch.Generator | None) -> Iterator[np.ndarray]:
    """Cuts the batches from one array. The sampler itself makes a Python int of every seed."""
    index_sampler, size = batch_sampler.sampler, batch_sampler.batch_size
    count, shuffled = len(index_sampler), None
    if isinstance(index_sampler, RandomSampler):
        generator = index_sampler.generator
        if generator is None:
            generator = torch.Generator().manual_seed(int(rng.draw_rng_seeds(1, global_rng)[0]))
        shuffled = torch.randperm(count, generator=generator, device="cpu").numpy()
        if index_sampler.generator is not None:
            # torch draws a second permutation at the epoch's end, and drops it.
            torch.randperm(count, generator=generator, device="cpu")
    for start in range(0, count - size + 1 if batch_sampler.drop_last else count, size):
        end = min(start + size, count)
        yield np.arange(start, end, dtype=np.int64) if shuffled is None else shuffled[start:end]


def _integer_array(batch: Any) -> np.ndarray:
    indices = batch.flatten().tolist() if isinstance(batch, torch.Tensor) else batch
    return np.fromiter(map(operator.index, indices), np.int64)


def _is_predictable(batch_sampler: Any) -> bool:
    """Whether `batches_of` is known to draw from no global RNG, if it is given a generator."""
    index_sampler = batch_sampler.sampler if type(batch_sampler) is BatchSampler else batch_sampler
    return visits_all(batch_sampler) or type(index_sampler) in (DistributedSampler, list, range)


def _attributes_of_samplers(loader: Any) -> list[object]:
    values: list[object] = []
    for index_sampler in index_samplers_of(loader):
        values += getattr(index_sampler, "__dict__", {}).values()
    return [value if isinstance(value, int | float | str) else id(value) for value in values]
