"""Trial batches: like those of an epoch, but made at set-up, and the same on every run and rank.

They use neither the user's RNGs nor the loader's index sampler. Padding takes its sizes from them,
the cache its ranking, and the device engine its check against the host.
"""

import copy
from collections.abc import Iterator
from numbers import Integral
from typing import Any, NamedTuple, TypeVar

import numpy as np
from torch.utils.data import SequentialSampler, SubsetRandomSampler, WeightedRandomSampler

from .._dataloaders import length_of
from .._prefetch.memory import allocate_pageable
from .graph.sample import Sample
from .sampler import Sampler, items_at

_GUESSED_BATCH_SIZE = 1024

SamplerT = TypeVar("SamplerT", bound=Sampler)


class EpochSize(NamedTuple):
    """How large a loader's batches are, and how many of them an epoch has."""

    seeds_per_batch: int
    batches: int


def stated_batch_size(loader: Any) -> int | None:
    """The seeds in a batch, if the batch sampler says so. None of the user's code runs."""
    batch_sampler = loader.batch_sampler
    if isinstance(batch_sampler, list | tuple):
        return max(map(len, batch_sampler), default=None)
    size = getattr(batch_sampler, "batch_size", None)
    return int(size) if isinstance(size, Integral) else None


def epoch_size(loader: Any) -> EpochSize:
    """The size of a loader's epochs, or a guess where its index sampler does not tell."""
    seeds, batch_size = len(loader.dataset), stated_batch_size(loader)
    batches = max(1, length_of(loader) or seeds // (batch_size or _GUESSED_BATCH_SIZE))
    return EpochSize(min(batch_size or -(-seeds // batches), seeds), batches)


def seed_chances(loader: Any, is_valid: np.ndarray) -> np.ndarray:
    """How likely each seed is to be in a given batch, for trial batches and the cache's ranking.

    `is_valid` marks the seeds that can be sampled. The others get 0, as drawing one would raise.
    """
    index_sampler, count = getattr(loader.batch_sampler, "sampler", None), len(is_valid)
    weights: np.ndarray = np.ones(count)
    if isinstance(index_sampler, SubsetRandomSampler):
        weights = np.bincount(np.asarray(index_sampler.indices, np.int64), minlength=count) * 1.0
    elif isinstance(index_sampler, WeightedRandomSampler):
        given = np.array(index_sampler.weights.tolist())
        weights = np.pad(given, (0, max(0, count - len(given))))
    weights = weights[:count]
    weights[~is_valid] = 0
    weights *= epoch_size(loader).seeds_per_batch / max(weights.sum(), 1e-30)
    return weights


def trial_indices(sampler: Sampler, count: int) -> list[np.ndarray]:
    """`count` batches of indices like the loader's. There are none if no seed is valid."""
    loader, is_valid = sampler.loader, sampler.valid_seeds()
    chances, size = seed_chances(loader, is_valid), epoch_size(loader).seeds_per_batch
    if not chances.any():
        return []
    if type(getattr(loader.batch_sampler, "sampler", None)) is SequentialSampler:
        # Neighbouring seeds are often alike, so such batches differ from shuffled ones.
        valid = np.flatnonzero(is_valid)
        starts = np.linspace(0, max(0, len(valid) - size), count).astype(np.int64)
        batches = [valid[start : start + size] for start in starts]
    else:
        rng = np.random.default_rng(0)
        repeats = bool(np.count_nonzero(chances) < size or chances.max() > 1)
        weights = None if chances.min() == chances.max() else chances / size
        batches = [rng.choice(len(chances), size, repeats, weights) for _ in range(count)]
    return batches


def trial_samples(sampler: Sampler, count: int) -> Iterator[Sample]:
    """Samples the batches of `trial_indices`, with their numbers as their RNG seeds."""
    trial = for_trials(sampler)
    for number, indices in enumerate(trial_indices(sampler, count)):
        yield trial.sample(items_at(sampler.loader, indices), number, allocate_pageable)


def for_trials(sampler: SamplerT) -> SamplerT:
    trial = copy.copy(sampler)
    trial.is_trial = True
    return trial
