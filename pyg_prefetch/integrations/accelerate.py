"""Prefetching for Hugging Face Accelerate: `prepare` replaces `accelerator.prepare(loader)`."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader

from .._dataloaders import altered_copy, has_state, index_samplers_of
from .._loader import PrefetchLoader, rewrapped
from ._checkpoints import FRAMEWORK_EPOCH
from ._frameworks import PREPARED_FLAG

__all__ = ["prepare"]


def prepare(accelerator: Any, loader: Iterable[Any], **options: Any) -> Any:
    """Shards `loader` with Accelerate and prefetches from it. Use it for `accelerator.prepare`.

    The wrapper goes beneath Accelerate's loader, which must see an epoch's last batch to trim
    `gather_for_metrics` and to end gradient accumulation.

    Args:
        accelerator: The `Accelerator`.
        loader: A `DataLoader`, or a `PrefetchLoader` around one, whose options then carry over.
        options: Arguments of `PrefetchLoader`. The device is by default the accelerator's.

    Returns:
        Accelerate's loader. The `PrefetchLoader` is its `base_dataloader`.
    """
    if hasattr(loader, "base_dataloader"):
        raise TypeError(
            "Accelerate has already prepared this loader. Pass the loader itself instead"
        )
    wrap: Callable[..., PrefetchLoader] = PrefetchLoader
    if isinstance(loader, PrefetchLoader):
        options = {"device": vars(loader)["device"], **options}
        wrap = partial(rewrapped, loader)
        loader = loader.loader
    if not isinstance(loader, DataLoader):
        raise TypeError(f"Accelerate can shard only a DataLoader, got {type(loader).__name__}")
    if options.get("device") is None:
        options["device"] = accelerator.device

    prepared = accelerator.prepare_data_loader(loader, device_placement=False)
    shard = _shard_of(loader, prepared.base_dataloader)
    prepared.base_dataloader = wrap(shard, **options)
    setattr(prepared, PREPARED_FLAG, True)  # a later `accelerator.prepare` then leaves it alone
    prepared.cycle = _no_cycle
    if not has_state(shard):  # Accelerate itself saves a StatefulDataLoader
        _create_sampler_generator(shard)
        vars(prepared)["_update_state_dict"] = _take_no_state
        prepared.state_dict = partial(_save_prepared, prepared)
        prepared.load_state_dict = partial(_load_prepared, prepared)
    return prepared


def _shard_of(loader: DataLoader[Any], rebuilt: DataLoader[Any]) -> DataLoader[Any]:
    """Returns the loader of this rank's share of `loader`, which Accelerate has `rebuilt`.

    Accelerate rebuilds every loader as a plain `DataLoader`. PyG's node and link loaders would
    lose their `filter_fn` that way, so they are copied, and take only the new index samplers.
    """
    if not hasattr(loader, "filter_fn"):
        return rebuilt
    if has_state(rebuilt):
        raise ValueError(
            f"use_stateful_dataloader=True does not work with {type(loader).__name__}. Leave it "
            "off, and pass the prepared loader to accelerator.register_for_checkpointing"
        )
    return altered_copy(loader, batch_sampler=rebuilt.batch_sampler, sampler=rebuilt.sampler)


def _create_sampler_generator(shard: object) -> None:
    """Gives Accelerate's seedable index sampler the generator that it would create on first use.

    A saved state holds that generator, and does not load into a loader that has none yet. The
    sampler seeds it afresh in every epoch, so the order stays the same.
    """
    for sampler in index_samplers_of(shard):
        if type(sampler).__name__ == "SeedableRandomSampler" and sampler.generator is None:
            sampler.generator = torch.Generator(device=torch.get_default_device())


def _take_no_state() -> None:
    """Accelerate would take a state before every batch, which is slow. The wrapper keeps track."""


def _save_prepared(prepared: Any) -> Any:
    """The wrapper's state, and Accelerate's count of epochs."""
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
