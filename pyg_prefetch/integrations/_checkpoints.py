"""Saves, loads and resumes a wrapper's position, for the user or for a framework's checkpoint.

Frameworks call `state_dict` and `load_state_dict` on anything that has them, and an error there
would cost the user the whole checkpoint. So where the user gets a `TypeError` because the loader
cannot resume, a framework gets `{}`. It may hand back that, or the bare loader's own state.
Lightning's Trainer saves its loaders unasked, so it is warned only on loading, which never raises.

In each function, `order` is what saves and loads the position, or the reason why nothing can.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

from .._callers import frames, module_of, package_of, warn
from .._dataloaders import has_state
from .._order.order import ReplayError, Saved
from .._order.progress import (
    Loaded,
    Progress,
    Resumable,
    check_state_dict,
    is_state_dict,
    state_dict_of,
)
from ._frameworks import LIGHTNING_PACKAGES
from ._trainer import FINISHED, TrainerCounts

# An extra key of a saved state. Fabric's and Accelerate's loaders count epochs themselves, and
# pass their count to `set_epoch`. Unless it is restored, a resumed epoch has another order.
FRAMEWORK_EPOCH = "framework_epoch"

_NO_POSITION = "The checkpoint holds no position for it"

beneath_accelerate: WeakSet[object] = WeakSet()  # the wrappers that our `prepare` has made
_loaded_by_trainer: WeakKeyDictionary[Progress, TrainerCounts] = WeakKeyDictionary()


class _Framework(NamedTuple):
    """What a framework that is saving or loading a wrapper knows about its position."""

    is_unasked: bool = False  # it saves every loader that it has
    trainer: TrainerCounts | None = None
    fabric_loader: object = None  # the result of `fabric.setup_dataloaders(wrapper)`


def _calling_framework(wrapper: Any) -> _Framework | None:
    """The framework whose checkpoint is being saved or loaded, or None for the user's own call.

    Lightning gives a loader no hook, so this looks at the stack. Reading a frame's variables keeps
    them alive until it returns, so it reads only frames that end with the checkpoint.
    """
    # Accelerate itself saves a loader that has a state, before it reads each batch.
    found = _Framework(has_state(wrapper.loader)) if wrapper in beneath_accelerate else None
    for frame in frames():
        module, function = module_of(frame), frame.f_code.co_name
        if module == "accelerate.checkpointing":
            return found or _Framework()
        if package_of(frame) not in LIGHTNING_PACKAGES:
            continue
        if module.endswith(".combined_loader"):
            found = _Framework(is_unasked=True)
        # `setup_data` loads the loaders' states, and calls `iter`.
        if module.endswith(".fit_loop") and function in ("on_save_checkpoint", "setup_data"):
            fit_loop = frame.f_locals["self"]
            loaders = getattr(vars(fit_loop)["_combined_loader"], "flattened", ())
            is_ours = any(loader is wrapper for loader in loaders)
            return _Framework(True, TrainerCounts(fit_loop)) if is_ours else found
        if module.endswith(".fabric") and function in ("save", "load"):
            for value in (frame.f_locals.get("state") or {}).values():
                if getattr(value, "__dict__", {}).get("_dataloader") is wrapper:
                    return _Framework(fabric_loader=value)
            return _Framework()
    return found


def save_position(wrapper: Any, progress: Progress, order: Resumable | str) -> Saved:
    """Serves `wrapper.state_dict()`."""
    framework = _calling_framework(wrapper)
    is_unasked, trainer, fabric_loader = framework or _Framework()
    if isinstance(order, str):
        if framework is None:
            raise TypeError(f"This loader cannot resume: {order}")
        if not is_unasked:
            warn(f"The checkpoint holds no position for this loader, which cannot resume: {order}")
        return {}

    position = progress.latest
    if trainer is not None and not isinstance(position, Loaded):
        position = progress.before(trainer.batches_held) if trainer.batches_done else None
    elif wrapper in beneath_accelerate and not is_unasked and position is not None:
        position = progress.before(1)  # its loader reads one batch ahead
    saved = progress.save(order, position)

    if trainer is not None:
        saved = trainer.aligned(saved)
    if fabric_loader is not None:
        is_under_way = _is_under_way(saved, position)
        epochs_begun = vars(fabric_loader).get("_num_iter_calls", 0)
        saved[FRAMEWORK_EPOCH] = saved["epoch"] if is_under_way else epochs_begun
    if is_unasked and order.kind == "loader" and not _overrides_state_dict(wrapper):
        # With the loader's own state, the checkpoint opens without the wrapper too.
        own = saved["state"]
        return saved if _is_empty(own) or is_state_dict(own) else own
    return saved


def load_position(
    wrapper: Any, progress: Progress, order: Resumable | str, saved: Any, stop: Callable[[], None]
) -> None:
    """Serves `wrapper.load_state_dict(saved)`. It calls `stop` once `saved` has proved sound."""
    framework = _calling_framework(wrapper)
    _, trainer, fabric_loader = framework or _Framework()
    if trainer is not None:
        _loaded_by_trainer[progress] = trainer
    if framework is not None and not is_state_dict(saved):
        takes_own = not isinstance(order, str) and order.kind == "loader"
        # A subclass may have added keys of its own to the `{}`.
        if _is_empty(saved) or (_overrides_state_dict(wrapper) and not takes_own):
            if trainer is not None:
                cannot_resume = f"This loader cannot resume: {order}"
                trainer.warn_of_lost_position(
                    cannot_resume if isinstance(order, str) else _NO_POSITION
                )
            return
        saved = state_dict_of(
            "loader", trainer.epoch if trainer else progress.counter.number, saved
        )

    try:
        if isinstance(order, str):
            raise TypeError(f"This loader cannot resume: {order}")
        check_state_dict(order, saved)
        stop()
        progress.load(order, trainer.aligned(saved) if trainer else saved)
    except Exception as error:
        if trainer is None:
            raise
        trainer.warn_of_lost_position(error)
        return
    progress.collated.must_repeat = trainer is None
    if trainer is None:
        _loaded_by_trainer.pop(progress, None)
    if fabric_loader is not None and FRAMEWORK_EPOCH in saved:
        vars(fabric_loader)["_num_iter_calls"] = saved[FRAMEWORK_EPOCH]


def start_iteration(
    wrapper: Any, progress: Progress, start: Callable[[], Iterator[Any]]
) -> Iterator[Any]:
    """Serves `iter(wrapper)`. It drops a loaded position that `start` cannot go on from."""
    trainer = (_calling_framework(wrapper) or _Framework()).trainer
    if trainer is not None and trainer.is_restarting:
        if trainer.reenters_epoch:
            return iter(())  # it then ends that epoch, and calls `iter` again
        if progress not in _loaded_by_trainer:
            trainer.warn_of_lost_position(_NO_POSITION)
    loaded, trainer = progress.latest, _loaded_by_trainer.get(progress)
    if not isinstance(loaded, Loaded):
        return start()

    # A loader with a state of its own may refuse it with any error.
    mismatch = Exception if trainer and loaded.order.kind == "loader" else ReplayError
    try:
        return start()
    except mismatch as error:
        progress.restart(None)
        if trainer is None:
            raise
        trainer.warn_of_lost_position(error)
    if "next_iter_state" in getattr(wrapper.loader, "__dict__", ()):
        wrapper.loader.next_iter_state = None  # or a StatefulDataLoader would fail on it again
    return start()


def _is_under_way(saved: Saved, position: object) -> bool:
    has_begun = position.is_started if isinstance(position, Loaded) else position is not None
    if saved["kind"] == "loader" and isinstance(saved["state"], Mapping):
        return not saved["state"].get(FINISHED, not has_begun)
    return has_begun


def _overrides_state_dict(wrapper: object) -> bool:
    return sum("state_dict" in vars(cls) for cls in type(wrapper).__mro__) > 1


def _is_empty(state: object) -> bool:
    return isinstance(state, Mapping) and not state
