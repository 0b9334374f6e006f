"""What Lightning and Accelerate expect of a `DataLoader`. Neither is imported.

They probe and rebuild loaders through plain attributes, where our users should get an error. So
these answers depend on who is asking.
"""

import inspect
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from .callers import calling_package, frames, module_of, package_of, warn
from .dataloaders import altered, samplers_of
from .ranks import world_size

T = TypeVar("T")

LIGHTNING_PACKAGES = ("lightning", "pytorch_lightning", "lightning_fabric")
ACCELERATE_PACKAGE = "accelerate"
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
SETTINGS = set(inspect.signature(DataLoader.__init__).parameters) - {"self"}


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


def being_rebuilt(cls: type[T], loader: object) -> T | None:
    """Returns the wrapper around `loader` of which Lightning is making a copy, if it is.

    Reading a frame's variables keeps them alive until it returns. So this reads only those of
    Lightning's functions that rebuild a loader, which return at once.
    """
    for frame in frames():
        if package_of(frame) in LIGHTNING_PACKAGES and module_of(frame).endswith(".utilities.data"):
            for value in frame.f_locals.values():
                if type(value) is cls and vars(value).get("loader") is loader:
                    return value
    return None


def refuse_rebuilding(name: str) -> None:
    """Accelerate reads these attributes only to make a plain loader without the wrapper."""
    if name in _REBUILDING and calling_package() == ACCELERATE_PACKAGE:
        raise TypeError(f"Accelerate would drop the PrefetchLoader. {_REBUILDING[name]}")


def stand_in(name: str, missing: AttributeError) -> Any:
    """For an attribute that neither the wrapper nor the loader has."""
    if name in _STAND_INS and calling_package() in LIGHTNING_PACKAGES:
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
    unknown = set(injected) - (SETTINGS if set(injected) >= _INJECTED else set())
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
        warn(
            f"{owner.__name__} has its own __iter__, which may ignore the sampler that Lightning "
            "sets. If so, every rank reads all the data"
        )
    if batches is None and loader.batch_sampler is not None:
        old: Any = loader.batch_sampler
        batches = BatchSampler(sampler, old.batch_size, old.drop_last)
    if sampler is None:
        sampler = getattr(batches, "sampler", loader.sampler)
    return altered(loader, sampler=sampler, batch_sampler=batches)


def warn_if_unsharded(loader: object) -> None:
    """Lightning passes over what it cannot shard without a word."""
    if world_size() == 1:
        return
    streams = isinstance(getattr(loader, "dataset", _STAND_INS["dataset"]), IterableDataset)
    sharded = any(hasattr(sampler, "num_replicas") for sampler in samplers_of(loader))
    if streams and not sharded and calling_package() in LIGHTNING_PACKAGES:
        warn(
            f"Lightning cannot shard the wrapped {type(loader).__name__}, which has no indexed "
            "dataset. Unless it shards itself, every rank reads all the data"
        )
