"""What Lightning and Accelerate expect of a `DataLoader`. Neither is imported.

They probe and rebuild loaders through plain attributes, where our users should get an error. So
these answers depend on who is asking.
"""

import sys
import warnings
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

import torch.distributed as dist
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from ._loaders import altered, samplers_of

_LIGHTNING = ("lightning", "pytorch_lightning", "lightning_fabric")
_ACCELERATE = ("accelerate",)
_ACCELERATE_ADVICE = (
    "Call pyg_prefetch.integrations.accelerate.prepare(accelerator, loader) on the "
    "unprepared loader instead"
)
PREPARED = "_is_accelerate_prepared"
_REBUILDING = {
    PREPARED: _ACCELERATE_ADVICE,
    "collate_fn": "In place of skip_first_batches, set loader.skip_batches for one epoch",
}
_INJECTED = {"sampler", "batch_sampler"}
# Lightning passes these too. They restate the two above, or the loader's own settings.
_RESTATED = {"dataset", "shuffle", "batch_size", "drop_last", "multiprocessing_context"}


class _Unshardable(IterableDataset[Any]):
    def __iter__(self) -> Iterator[Any]:
        raise TypeError("The wrapped loader has no dataset")


# What Lightning reads from every DataLoader, for wrapped loaders that are not one.
_STAND_INS = {
    "__dataset": None,
    "dataset": _Unshardable(),
    "sampler": None,
    "batch_sampler": None,
    "num_workers": 0,
    "persistent_workers": False,
    "pin_memory": False,
    "multiprocessing_context": None,
}


def _caller() -> str:
    """The top-level package of the nearest caller that is not this one."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        package: str = frame.f_globals.get("__name__", "").partition(".")[0]
        if package != __package__:
            return package
        frame = frame.f_back
    return ""


def is_calling() -> bool:
    return _caller() in (*_LIGHTNING, *_ACCELERATE)


def refuse_rebuilding(name: str) -> None:
    """Accelerate reads these attributes only to make a plain loader without the wrapper."""
    if name in _REBUILDING and _caller() in _ACCELERATE:
        raise TypeError(f"Accelerate would drop the PrefetchLoader. {_REBUILDING[name]}")


def stand_in(name: str, missing: AttributeError) -> Any:
    """For an attribute that neither the wrapper nor the loader has."""
    if name in _STAND_INS and _caller() in _LIGHTNING:
        return _STAND_INS[name]
    raise missing


def refuse_prepared(loader: object) -> None:
    if type(loader).__module__ == "accelerate.data_loader" and hasattr(loader, "gradient_state"):
        raise TypeError(
            "Reading ahead of a loader that Accelerate has prepared would break "
            f"gather_for_metrics and gradient accumulation. {_ACCELERATE_ADVICE}"
        )


def with_injected(loader: Iterable[Any], injected: dict[str, Any]) -> Iterable[Any]:
    """Lightning shards a loader by calling its constructor again with another sampler."""
    if not injected:
        return loader
    unknown = set(injected) - (_INJECTED | _RESTATED if set(injected) >= _INJECTED else set())
    if unknown:
        shown = ", ".join(f"{name}={injected[name]!r}" for name in sorted(unknown))
        raise TypeError(f"PrefetchLoader got unexpected arguments: {shown}")
    sampler, batches = injected["sampler"], injected["batch_sampler"]
    if sampler is None and batches is None:
        return loader
    if not (isinstance(loader, DataLoader) and "sampler" in vars(loader)):
        own = getattr(loader, "sampler", None)
        if own is sampler or own is getattr(batches, "sampler", sampler):
            return loader  # `predict` rebuilds loaders even when there is nothing to shard
        raise TypeError(
            f"Lightning cannot shard {type(loader).__name__}, which is not a plain DataLoader. "
            "Shard it yourself and pass Trainer(use_distributed_sampler=False)"
        )
    owner = next(cls for cls in type(loader).__mro__ if "__iter__" in vars(cls))
    if owner.__module__.partition(".")[0] not in ("torch", "torchdata"):
        warnings.warn(
            f"{owner.__name__} has its own __iter__, which may ignore the sampler that Lightning "
            "sets. If so, every rank reads all the data",
            stacklevel=3,
        )
    if batches is None and loader.batch_sampler is not None:
        old: Any = loader.batch_sampler
        batches = BatchSampler(sampler, old.batch_size, old.drop_last)
    if sampler is None:
        sampler = getattr(batches, "sampler", loader.sampler)
    return altered(loader, sampler=sampler, batch_sampler=batches)


def warn_if_unsharded(loader: object) -> None:
    """Lightning passes over what it cannot shard without a word."""
    if not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
        return
    streams = isinstance(getattr(loader, "dataset", _STAND_INS["dataset"]), IterableDataset)
    sharded = any(hasattr(sampler, "num_replicas") for sampler in samplers_of(loader))
    if streams and not sharded and _caller() in _LIGHTNING:
        warnings.warn(
            f"Lightning cannot shard the wrapped {type(loader).__name__}, which has no indexed "
            "dataset. Unless it shards itself, every rank reads all the data",
            stacklevel=4,
        )
