"""Reads a loader's index sampler: which seeds go into each batch, as arrays of positions."""

import operator
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, SequentialSampler

from .._dataloaders import without_restarting
from .rng import draw_rng_seeds


def batches_of(batch_sampler: Any, generator: torch.Generator | None) -> Iterator[np.ndarray]:
    """Like `iter(batch_sampler)`, with the same draws. `generator` replaces the global RNG."""
    if visits_all(batch_sampler):
        size, drop_last = batch_sampler.batch_size, batch_sampler.drop_last
        return _slices(batch_sampler.sampler, size, drop_last, generator)
    return _as_arrays(iter(batch_sampler))


def is_predictable(batch_sampler: Any) -> bool:
    """Whether `batches_of` is known to draw from no global RNG for it, if given a generator.

    That holds for torch's plain and distributed samplers, and a list of indices. Any other index
    sampler may draw from any RNG, or repeat a seed, and callers have to guard against both.
    """
    index_sampler = batch_sampler.sampler if type(batch_sampler) is BatchSampler else batch_sampler
    return visits_all(batch_sampler) or type(index_sampler) in (DistributedSampler, list, range)


def visits_all(batch_sampler: Any) -> bool:
    """Whether it is torch's own batch sampler, and takes every seed once: in order or shuffled."""
    if type(batch_sampler) is not BatchSampler:
        return False
    index_sampler = batch_sampler.sampler
    if type(index_sampler) is RandomSampler:
        takes_all = len(index_sampler) == len(index_sampler.data_source)
        return takes_all and not index_sampler.replacement
    return type(index_sampler) is SequentialSampler


def _slices(
    index_sampler: Any, size: int, drop_last: bool, global_rng: torch.Generator | None
) -> Iterator[np.ndarray]:
    """The batches of a sequential or random sampler, as slices of one array.

    Iterating over it gives the same, but slowly, as it makes a Python int of every seed.
    """
    count, shuffled = len(index_sampler), None
    if isinstance(index_sampler, RandomSampler):
        generator = index_sampler.generator
        if generator is None:
            generator = torch.Generator().manual_seed(int(draw_rng_seeds(1, global_rng)[0]))
        shuffled = torch.randperm(count, generator=generator, device="cpu").numpy()
        if index_sampler.generator is not None:
            # torch draws a second permutation at the epoch's end, and drops it.
            torch.randperm(count, generator=generator, device="cpu")
    for start in range(0, count - size + 1 if drop_last else count, size):
        end = min(start + size, count)
        yield (
            np.arange(start, end, dtype=np.int64)
            if shuffled is None
            else shuffled[start:end].copy()
        )


def _as_arrays(batches: Iterator[Any]) -> Iterator[np.ndarray]:
    """Yields each batch of any index sampler as an int64 array."""
    for batch in without_restarting(batches):
        indices = batch.flatten().tolist() if isinstance(batch, torch.Tensor) else batch
        yield np.fromiter(map(operator.index, indices), np.int64)  # they may be on a GPU
