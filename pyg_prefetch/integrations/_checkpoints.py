"""Saves, loads and resumes a wrapper's position, for the user or for a framework's checkpoint.

Frameworks call `state_dict` and `load_state_dict` on anything that has them, and an error there
would cost the user the whole checkpoint. So where the user gets a `TypeError` because the loader
cannot resume, a framework gets `{}`. It may hand back that, or the bare loader's own state.
Lightning's Trainer saves its loaders unasked, so it is warned only on loading, which never raises.

In each function, `order` is what saves and loads the position, or the reason why nothing can.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from .._callers import OURS, frames, module_of, package_of, warn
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

# An extra key of a saved state. Fabric's and Accelerate's loaders count epochs themselves, and
# pass their count to `set_epoch`. Unless it is restored, a resumed epoch has another order.
FRAMEWORK_EPOCH = "framework_epoch"
# The key with which a StatefulDataLoader's state says that the next `iter` starts a new epoch.
_FINISHED = "_iterator_finished"

_NO_POSITION = "The checkpoint holds no position for it"


class _TrainerCounts:
    """Where Lightning's Trainer is in its epoch, which is not always where the loader is.

    It never reads a loader that has a length to its `StopIteration`. It may also hold batches that
    it has not trained on: one read ahead of a loader without a length, and one whose step failed.
    """

    def __init__(self, fit_loop: Any) -> None:
        progress = fit_loop.epoch_loop.batch_progress
        current, total = progress.current, progress.total
        held = current.ready - current.processed
        is_over = progress.is_last_batch and held == 0

        fetcher = vars(fit_loop)["_data_fetcher"]
        if hasattr(fetcher, "batches"):  # otherwise it is gone, or the step fetches for itself
            held = max(fetcher.fetched - current.processed, len(fetcher.batches))
        elif (
            fetcher is None and fit_loop.max_batches == float("inf") and not progress.is_last_batch
        ):
            held += 1

        self.epoch = fit_loop.epoch_progress.current.completed + int(is_over)  # of its next batch
        self.batches_done = current.processed  # in this epoch
        self.batches_held = held  # taken from the loader, but not trained on
        self.is_in_mid_epoch = current.processed > 0 and not is_over
        self.is_restarting = fit_loop.restarting  # it is about to go on from a checkpoint
        # It then enters an epoch that is over once more, unless `on_train_batch_end` saved it.
        is_at_batch_end = total.ready == total.processed == total.completed + 1
        self.reenters_epoch = fit_loop.restarting and is_over and not is_at_batch_end

    def aligned(self, saved: Mapping[str, Any]) -> dict[str, Any]:
        """Our state dict `saved`, set to a whole new epoch unless the Trainer is within one."""
        if self.is_in_mid_epoch:
            return dict(saved)
        state = saved["state"]
        if saved["kind"] != "loader":
            state = {**state, "under_way": None}
        elif isinstance(state, Mapping) and _FINISHED in state:
            state = {**state, _FINISHED: True}
        return {**saved, "epoch": self.epoch, "state": state}

    def warn_of_lost_position(self, reason: object) -> None:
        """Warns that the loader starts afresh, if the Trainer is in the middle of an epoch."""
        if self.is_in_mid_epoch:
            warn(
                f"The Trainer resumes after batch {self.batches_done} of an epoch, but the loader "
                "starts that epoch afresh, so it may repeat some samples and leave out others. "
                f"{reason}"
            )


_loaded_by_trainer: WeakKeyDictionary[Progress, _TrainerCounts] = WeakKeyDictionary()


class _Framework(NamedTuple):
    """What the framework that is saving or loading a wrapper does with it."""

    is_unasked: bool = False  # it saves the loader though the user has not said so
    reads_ahead: bool = False  # by one batch, as the result of our `prepare` does
    trainer: _TrainerCounts | None = None
    fabric_loader: object = None  # the result of `fabric.setup_dataloaders(wrapper)`


def _calling_framework(wrapper: object) -> _Framework | None:
    """The framework whose checkpoint is being saved or loaded, or None for the user's own call.

    They give a loader no hook, so this looks at the stack. Reading a frame's variables keeps them
    alive until it returns, so it reads only frames that end with the checkpoint.
    """
    found = None
    for frame in frames():
        module, function = module_of(frame), frame.f_code.co_name
        if module == f"{OURS}.integrations.accelerate":
            return _Framework(reads_ahead=True)
        if module == "accelerate.data_loader":  # it saves a StatefulDataLoader before each batch
            return _Framework(is_unasked=True)
        if module == "accelerate.checkpointing":
            return _Framework()
        if package_of(frame) not in LIGHTNING_PACKAGES:
            continue
        if module.endswith(".combined_loader"):
            found = _Framework(is_unasked=True)
        # `setup_data` loads the loaders' states, and calls `iter`.
        if module.endswith(".fit_loop") and function in ("on_save_checkpoint", "setup_data"):
            fit_loop = frame.f_locals["self"]
            loaders = getattr(vars(fit_loop)["_combined_loader"], "flattened", ())
            if any(loader is wrapper for loader in loaders):
                return _Framework(is_unasked=True, trainer=_TrainerCounts(fit_loop))
        if module.endswith(".fabric") and function in ("save", "load"):
            for value in (frame.f_locals.get("state") or {}).values():
                if getattr(value, "__dict__", {}).get("_dataloader") is wrapper:
                    return _Framework(fabric_loader=value)
            return _Framework()
    return found


def save_position(wrapper: Any, progress: Progress, order: Resumable | str) -> Saved:
    """Serves `wrapper.state_dict()`."""
    framework = _calling_framework(wrapper)
    is_unasked, reads_ahead, trainer, fabric_loader = framework or _Framework()
    if isinstance(order, str):
        if framework is None:
            raise TypeError(f"This loader cannot resume: {order}")
        if not is_unasked:
            warn(f"The checkpoint holds no position for this loader, which cannot resume: {order}")
        return {}

    position = progress.latest
    if trainer is not None and not isinstance(position, Loaded):
        position = progress.before(trainer.batches_held) if trainer.batches_done else None
    elif reads_ahead and position is not None:
        position = progress.before(1)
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
    _, _, trainer, fabric_loader = framework or _Framework()
    if trainer is not None:
        _loaded_by_trainer[progress] = trainer
    refusal = f"This loader cannot resume: {order}" if isinstance(order, str) else None
    if framework is not None and not is_state_dict(saved):
        # A subclass may have added keys of its own to the `{}`.
        if _is_empty(saved) or (_overrides_state_dict(wrapper) and order is not progress.own):
            if trainer is not None:
                trainer.warn_of_lost_position(refusal or _NO_POSITION)
            return
        epoch = trainer.epoch if trainer else progress.counter.number
        saved = state_dict_of("loader", epoch, saved)

    try:
        if isinstance(order, str):
            raise TypeError(refusal)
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
        return not saved["state"].get(_FINISHED, not has_begun)
    return has_begun


def _overrides_state_dict(wrapper: object) -> bool:
    return sum("state_dict" in vars(cls) for cls in type(wrapper).__mro__) > 1


def _is_empty(state: object) -> bool:
    return isinstance(state, Mapping) and not state
