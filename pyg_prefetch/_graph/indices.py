"""The seed indices of each batch, as arrays."""

import operator
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, SequentialSampler

from .._compat.dataloaders import only_next
from .._samplers.links import draw_keys


def batches_of(batch_sampler: Any, generator: torch.Generator | None) -> Iterator[np.ndarray]:
    """Like `iter(batch_sampler)`, with the same draws. `generator` stands for torch's global."""
    if visits_all(batch_sampler):
        size, drop_last = batch_sampler.batch_size, batch_sampler.drop_last
        return _slices(batch_sampler.sampler, size, drop_last, generator)
    return _converted(iter(batch_sampler))


def may_use_globals(batch_sampler: Any) -> bool:
    """Whether `batches_of` may draw from a global generator although it is given another."""
    order = batch_sampler.sampler if type(batch_sampler) is BatchSampler else batch_sampler
    return not (visits_all(batch_sampler) or type(order) in (DistributedSampler, list, range))


def visits_all(batch_sampler: Any) -> bool:
    """Whether it is torch's own, in order or shuffled, over every seed."""
    order: Any = batch_sampler.sampler if type(batch_sampler) is BatchSampler else None
    is_shuffle = type(order) is RandomSampler and not order.replacement
    return type(order) is SequentialSampler or (is_shuffle and len(order) == len(order.data_source))


def _slices(
    order: Any, size: int, drop_last: bool, source: torch.Generator | None
) -> Iterator[np.ndarray]:
    """torch's own samplers would make a Python integer of every seed, on the caller's thread."""
    count, shuffled = len(order), None
    if isinstance(order, RandomSampler):
        generator = order.generator or torch.Generator().manual_seed(int(draw_keys(1, source)[0]))
        shuffled = torch.randperm(count, generator=generator, device="cpu").numpy()
        if order.generator is not None:  # torch draws a second one at the epoch's end, and drops it
            torch.randperm(count, generator=generator, device="cpu")
    for start in range(0, count - size + 1 if drop_last else count, size):
        end = min(start + size, count)
        yield np.arange(start, end) if shuffled is None else shuffled[start:end].copy()


def _converted(batches: Iterator[Any]) -> Iterator[np.ndarray]:
    for batch in only_next(batches):
        indices = batch.flatten().tolist() if isinstance(batch, torch.Tensor) else batch
        yield np.fromiter(map(operator.index, indices), np.int64)  # they may be on a GPU
