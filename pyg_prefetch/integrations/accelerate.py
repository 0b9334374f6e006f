"""Hugging Face Accelerate."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from torch.utils.data import DataLoader

from .._compat.dataloaders import altered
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
    return prepared


def _no_cycle() -> None:
    raise TypeError("cycle() would bypass Accelerate's shuffling across ranks: loop over epochs")
