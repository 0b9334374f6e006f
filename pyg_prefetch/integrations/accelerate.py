"""Hugging Face Accelerate."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader

from .._compat.checkpoints import FRAMEWORK_EPOCH
from .._compat.dataloaders import altered, has_state, samplers_of
from .._compat.frameworks import PREPARED
from .._loader import PrefetchLoader, rewrapped

__all__ = ["prepare"]


def prepare(accelerator: Any, loader: Iterable[Any], **options: Any) -> Any:
    """Use in place of `accelerator.prepare(loader)`; `options` go to `PrefetchLoader`.

    Prefetching goes beneath Accelerate's loader, which can then still tell the last batch of an
    epoch. The `PrefetchLoader` is the result's `base_dataloader`.
    """
    if hasattr(loader, "base_dataloader"):
        raise TypeError("Pass the loader itself, not one that is already prepared")
    wrap: Callable[..., PrefetchLoader] = PrefetchLoader
    if isinstance(loader, PrefetchLoader):
        options = {"device": vars(loader)["device"], **options}
        wrap, loader = partial(rewrapped, loader), loader.loader
    if not isinstance(loader, DataLoader):
        raise TypeError(f"Accelerate can shard only a DataLoader, got {type(loader).__name__}")
    if options.get("device") is None:
        options["device"] = accelerator.device
    prepared = accelerator.prepare_data_loader(loader, device_placement=False)
    shard = prepared.base_dataloader
    if hasattr(loader, "filter_fn"):
        # Accelerate rebuilds every loader as a plain one, which loses PyG's second step.
        if hasattr(shard, "state_dict"):
            raise ValueError(
                f"use_stateful_dataloader=True does not work with {type(loader).__name__}"
            )
        shard = altered(loader, batch_sampler=shard.batch_sampler, sampler=shard.sampler)
    prepared.base_dataloader = wrap(shard, **options)
    setattr(prepared, PREPARED, True)  # a later `accelerator.prepare` then leaves it alone
    prepared.cycle = _no_cycle
    if not has_state(shard):  # Accelerate itself saves a StatefulDataLoader
        _create_sampler_generator(shard)
        prepared.state_dict = partial(_save_prepared, prepared)
        prepared.load_state_dict = partial(_load_prepared, prepared)
    return prepared


def _create_sampler_generator(shard: object) -> None:
    """Gives Accelerate's seedable index sampler the generator that it would create on first use.

    A saved state holds that generator, and does not load into a loader that has none yet. The
    sampler seeds it afresh in every epoch, so the order stays the same.
    """
    for sampler in samplers_of(shard):
        if type(sampler).__name__ == "SeedableRandomSampler" and sampler.generator is None:
            sampler.generator = torch.Generator(device=torch.get_default_device())


def _save_prepared(prepared: Any) -> Any:
    """Returns the state of a prepared loader: the wrapper's, and Accelerate's count of epochs."""
    state = prepared.base_dataloader.state_dict()
    if not (isinstance(state, dict) and state):
        return state
    epoch = prepared.iteration
    # During the step on an epoch's last batch, the wrapper has already ended the epoch, but
    # Accelerate has yet to count it.
    if prepared.end_of_dataloader and prepared.gradient_state.active_dataloader is prepared:
        epoch += 1
    return {**state, FRAMEWORK_EPOCH: epoch}


def _load_prepared(prepared: Any, state: Any) -> None:
    """Loads what `_save_prepared` returned."""
    epoch = prepared.iteration
    if isinstance(state, Mapping):
        state = dict(state)
        epoch = state.pop(FRAMEWORK_EPOCH, epoch)
        state.pop("_iterator_finished", None)  # Accelerate's addition to what 0.2.0 saved
    prepared.base_dataloader.load_state_dict(state)
    prepared.iteration = epoch
    prepared.end_of_dataloader = False


def _no_cycle() -> None:
    raise TypeError("cycle() would bypass Accelerate's shuffling across ranks: loop over epochs")
