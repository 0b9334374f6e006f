"""Batches like an epoch's, made without the user's generators and index sampler."""

from typing import Any

import numpy as np
from torch.utils.data import SequentialSampler, SubsetRandomSampler, WeightedRandomSampler

from .._compat.dataloaders import length_of
from .sample import Task


def epoch_shape(loader: Any) -> tuple[int, int]:
    """The seeds in a batch and the batches in an epoch, or a guess."""
    count, size = len(loader.dataset), getattr(loader.batch_sampler, "batch_size", None)
    if isinstance(loader.batch_sampler, list | tuple):
        size = max(map(len, loader.batch_sampler), default=None)
    batches = max(1, length_of(loader) or count // (size or 1024))
    return min(size or -(-count // batches), count), batches


def seed_chances(loader: Any) -> np.ndarray:
    """How likely each seed is to be in a given batch."""
    order, count = getattr(loader.batch_sampler, "sampler", None), len(loader.dataset)
    weights: np.ndarray = np.ones(count)
    if isinstance(order, SubsetRandomSampler):
        weights = np.bincount(np.asarray(order.indices, np.int64), minlength=count) * 1.0
    elif isinstance(order, WeightedRandomSampler):
        weights = np.pad(np.array(order.weights.tolist()), (0, count - len(order.weights)))
    weights *= epoch_shape(loader)[0] / max(weights.sum(), 1e-30)
    return weights


def trial_tasks(loader: Any, count: int) -> list[Task]:
    """The same for every run, rank and device."""
    chances, (size, _) = seed_chances(loader), epoch_shape(loader)
    if not chances.any():
        return []
    rng = np.random.default_rng(0)
    if type(getattr(loader.batch_sampler, "sampler", None)) is SequentialSampler:
        starts = np.linspace(0, len(chances) - size, count).astype(np.int64)
        return [Task(np.arange(start, start + size), key) for key, start in enumerate(starts)]
    repeats = bool(np.count_nonzero(chances) < size or chances.max() > 1)
    weights = None if chances.min() == chances.max() else chances / size
    draws = (rng.choice(len(chances), size, repeats, weights) for _ in range(count))
    return [Task(indices, key) for key, indices in enumerate(draws)]
