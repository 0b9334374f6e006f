"""Lets Lightning and Accelerate treat the wrapper as a `DataLoader`. Neither is imported.

Lightning shards a loader by calling its class again, with the arguments that it finds in `vars()`
and with another index sampler. Accelerate would instead build a plain `DataLoader` from the
wrapper's attributes, and so drop the wrapper, which we refuse.

Both work through ordinary attributes and arguments, for which a user should get the ordinary result
or error. So several functions here look at who is calling.
"""

import inspect
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from .._callers import OURS, calling_package, frames, module_of, package_of, warn
from .._dataloaders import altered_copy, index_samplers_of
from .._ranks import world_size

T = TypeVar("T")

LIGHTNING_PACKAGES = ("lightning", "pytorch_lightning", "lightning_fabric")

# The attribute with which Accelerate marks what it has prepared.
PREPARED_FLAG = "_is_accelerate_prepared"
_ACCELERATE_ADVICE = (
    "Call pyg_prefetch.integrations.accelerate.prepare(accelerator, loader) on the "
    "unprepared loader instead"
)
# Accelerate reads these attributes only on its way to a new loader without the wrapper.
_ADVICE_BY_ATTRIBUTE = {
    PREPARED_FLAG: _ACCELERATE_ADVICE,
    "collate_fn": "In place of skip_first_batches, set loader.skip_batches for one epoch",
}

DATALOADER_ARGUMENTS = set(inspect.signature(DataLoader.__init__).parameters) - {"self"}


class _NoDataset(IterableDataset[Any]):
    """Shown to Lightning for a loader that has no data set, so that it tries no sharding."""

    def __iter__(self) -> Iterator[Any]:
        raise TypeError("The wrapped loader has no dataset")


# What Lightning reads from every DataLoader, for wrapped loaders that are not one.
_LIGHTNING_DEFAULTS = {
    "__dataset": None,
    "dataset": _NoDataset(),
    "sampler": None,
    "batch_sampler": None,
    "num_workers": 0,
    "persistent_workers": False,
    "pin_memory": False,
    "multiprocessing_context": None,
}


def wrapper_being_rebuilt(cls: type[T], loader: object) -> T | None:
    """Returns the wrapper around `loader` of which Lightning is making a copy, if it is.

    The copy takes its options from that wrapper, since Lightning passes only the arguments that a
    subclass's own signature names.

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
    """Raises if Accelerate is reading the attribute `name` in order to rebuild the wrapper."""
    if name in _ADVICE_BY_ATTRIBUTE and calling_package() == "accelerate":
        raise TypeError(f"Accelerate would drop the PrefetchLoader. {_ADVICE_BY_ATTRIBUTE[name]}")


def default_for_lightning(name: str, missing: AttributeError) -> Any:
    """A value for an attribute that the loader lacks. Anyone but Lightning gets `missing`."""
    if name in _LIGHTNING_DEFAULTS and calling_package() in LIGHTNING_PACKAGES:
        return _LIGHTNING_DEFAULTS[name]
    raise missing


def refuse_prepared(loader: object) -> None:
    if type(loader).__module__ == "accelerate.data_loader" and hasattr(loader, "gradient_state"):
        raise TypeError(
            "Reading ahead of a loader that Accelerate has prepared would break "
            f"gather_for_metrics and gradient accumulation. {_ACCELERATE_ADVICE}"
        )


def with_injected_sampler(loader: Iterable[Any], injected: dict[str, Any]) -> Iterable[Any]:
    """Returns `loader`, or a copy of it with the index sampler that Lightning has passed.

    `injected` holds the keyword arguments that `PrefetchLoader` itself does not know. Apart from
    the samplers, Lightning's only repeat what the loader says.
    """
    if not injected:
        return loader
    is_lightnings = injected.keys() >= {"sampler", "batch_sampler"}  # it always passes both
    if unknown := injected.keys() - (DATALOADER_ARGUMENTS if is_lightnings else ()):
        shown = ", ".join(f"{name}={injected[name]!r}" for name in sorted(unknown))
        raise TypeError(f"PrefetchLoader got unexpected arguments: {shown}")
    sampler, batch_sampler = injected["sampler"], injected["batch_sampler"]
    if sampler is None and batch_sampler is None:
        return loader

    if not (isinstance(loader, DataLoader) and "sampler" in vars(loader)):
        # `Trainer.predict` rebuilds a loader even when there is nothing to shard.
        own_sampler = getattr(loader, "sampler", None)
        if own_sampler is sampler or own_sampler is getattr(batch_sampler, "sampler", sampler):
            return loader
        raise TypeError(
            f"Lightning cannot shard {type(loader).__name__}, which is not a plain DataLoader. "
            "Shard it yourself and pass Trainer(use_distributed_sampler=False)"
        )

    _warn_of_own_iter(loader)
    if batch_sampler is None and loader.batch_sampler is not None:
        old: Any = loader.batch_sampler
        batch_sampler = BatchSampler(sampler, old.batch_size, old.drop_last)
    if sampler is None:
        sampler = getattr(batch_sampler, "sampler", loader.sampler)
    return altered_copy(loader, sampler=sampler, batch_sampler=batch_sampler)


def _warn_of_own_iter(loader: DataLoader[Any]) -> None:
    # The `__iter__` of our own loader classes only checks the inputs, and then calls its base's.
    others = (cls for cls in type(loader).__mro__ if cls.__module__.partition(".")[0] != OURS)
    owner = next(cls for cls in others if "__iter__" in vars(cls))
    if owner.__module__.partition(".")[0] not in ("torch", "torchdata"):
        warn(
            f"{owner.__name__} has its own __iter__, which may ignore the sampler that Lightning "
            "sets. If so, every rank reads all the data"
        )


def warn_if_unsharded(loader: object) -> None:
    """Lightning says nothing if it could not shard a loader over several ranks, so we do."""
    if world_size() == 1:
        return
    is_indexed = hasattr(loader, "dataset") and not isinstance(loader.dataset, IterableDataset)
    is_sharded = any(hasattr(sampler, "num_replicas") for sampler in index_samplers_of(loader))
    if not is_indexed and not is_sharded and calling_package() in LIGHTNING_PACKAGES:
        warn(
            f"Lightning cannot shard the wrapped {type(loader).__name__}, which has no indexed "
            "dataset. Unless it shards itself, every rank reads all the data"
        )
