"""What `state_dict` gives to Lightning and Accelerate, and what `load_state_dict` takes from them.

A *source* saves and loads the epoch position. Its `kind` is "graph" or "collate" on those paths,
and "loader" where the wrapped loader keeps its own state. The *envelope* of `_state.py` is the dict
around a source's state, which adds that kind, a version and the epoch's number.

The user's own call gets the envelope, or an error if the loader cannot resume.
Frameworks call the same two methods on anything that has them, and an error there would cost the
user the whole checkpoint. So the answer depends on who is asking:

- Lightning's Trainer saves all its loaders, though nobody asked it to. It gets the envelope, with
  the position after the last batch that it has trained on, or a whole new epoch if that batch ended
  one. A loader with a state of its own gives just that, so the checkpoint opens without the
  wrapper. One that cannot resume gives `{}`. Only loading warns, and it never raises.
- `fabric.save` and `accelerator.save_state` save a loader because the user said so. They get the
  envelope. If the loader cannot resume, they get `{}` and the user gets a warning.
- Accelerate's loader, which sits on top of ours, reads one batch ahead. It therefore takes a
  snapshot before every read. Making a state for each batch would be slow, so we only note the
  position, and make the state when `integrations.accelerate` is asked for it.

Loading accepts whatever any release has given to a framework: the envelope, the wrapped loader's
own state, or `{}`.
"""

import copy
from collections.abc import Callable, Mapping
from enum import Enum, auto
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from .._callers import OURS, frames, module_of, package_of, runs_method_of, warn
from .._dataloaders import has_state
from .._order import state as _state
from .._refusal import Refusal
from ._frameworks import ACCELERATE_PACKAGE, LIGHTNING_PACKAGES
from ._trainer import TrainerPosition, trainer_position

# An extra key of a saved state. Fabric's and Accelerate's loaders count epochs themselves, and
# pass their count to `set_epoch`. Unless it is restored, a resumed epoch has another order.
FRAMEWORK_EPOCH = "framework_epoch"

# The key with which a StatefulDataLoader's state says that the next `iter` starts a new epoch.
_FINISHED = "_iterator_finished"

# For each wrapper beneath Accelerate's loader, its position after the batch that the user has.
_snapshot_positions: WeakKeyDictionary[object, object] = WeakKeyDictionary()


class Asker(Enum):
    """Who has called `state_dict` or `load_state_dict`."""

    USER = auto()
    TRAINER_SWEEP = auto()
    FRAMEWORK_CHECKPOINT = auto()  # `fabric.save`, `accelerator.save_state` and their loads
    ACCELERATE_SNAPSHOT = auto()
    PREPARED_LOADER = auto()  # the result of `integrations.accelerate.prepare`


class StateRequest(NamedTuple):
    """A call of `state_dict` or `load_state_dict`, as the stack shows it."""

    asker: Asker
    through_subclass: bool  # whose override may add to the state, and get the additions back


def state_to_save(
    wrapper: object,
    loader: object,
    find_source: Callable[[], _state.Resumable | Refusal],
    positions: _state.Positions,
) -> dict[str, Any]:
    """Returns what `wrapper.state_dict()` gives to its present caller.

    Args:
        wrapper: The `PrefetchLoader`.
        loader: The loader that it wraps.
        find_source: Gives what makes the state, or the reason why the loader cannot resume.
        positions: The source's positions after the last batches that the wrapper delivered.
    """
    asker, through_subclass = _find_request(wrapper)
    position = positions.latest
    if asker is Asker.ACCELERATE_SNAPSHOT and not has_state(loader):
        _snapshot_positions[wrapper] = position
        return {}
    if asker is Asker.PREPARED_LOADER and wrapper in _snapshot_positions:
        position = _snapshot_positions[wrapper]
        if position is not None and position is positions.latest:
            position = positions.before(1)  # reading ahead failed, so the user never got that batch
    trainer = trainer_position(wrapper)
    if trainer is not None:
        position = positions.before(trainer.batches_held) if trainer.batches_done else None
    if isinstance(position, _state.Loaded) and not position.is_started:
        position = None  # the source still has that state

    source = find_source()
    is_unasked = asker in (Asker.TRAINER_SWEEP, Asker.ACCELERATE_SNAPSHOT)
    if isinstance(source, Refusal):
        if asker is Asker.USER:
            raise TypeError(f"This loader cannot resume: {source}")
        if not is_unasked:
            warn(f"The checkpoint holds no position for this loader, which cannot resume: {source}")
        return {}

    if asker is Asker.ACCELERATE_SNAPSHOT and source.kind == "collate":
        return {}
    if isinstance(position, _state.Loaded):
        saved = _state.envelope(position.source.kind, position.epoch, copy.deepcopy(position.state))
    else:
        saved = _state.envelope(source.kind, *source.state(position))
    if trainer is not None:
        saved = for_trainer(saved, trainer)
    if is_unasked and not through_subclass and source.kind == "loader":
        own_state: dict[str, Any] = saved["state"]
        # Loading would mistake these two for states of ours, so they stay in the envelope.
        if not (_is_empty(own_state) or _state.is_envelope(own_state)):
            return own_state
    if asker is Asker.FRAMEWORK_CHECKPOINT:
        _save_fabric_epoch(wrapper, saved, position)
    return saved


def for_trainer(saved: Mapping[str, Any], trainer: TrainerPosition) -> dict[str, Any]:
    """Returns the envelope `saved`, set to a whole new epoch unless the Trainer is within one."""
    if trainer.is_in_mid_epoch:
        return dict(saved)
    state = saved["state"]
    if saved["kind"] != "loader":
        state = {**state, "under_way": None}
    elif isinstance(state, Mapping) and _FINISHED in state:
        state = {**state, _FINISHED: True}
    return {**saved, "epoch": trainer.epoch, "state": state}


def holds_no_position(wrapper: object, source: _state.Resumable | Refusal, saved: object) -> bool:
    """Returns whether a framework is handing back the `{}` that it got in place of a state.

    `load_state_dict` then does nothing. A subclass may have added keys of its own to that `{}`.
    `source` is what would load it, or the reason why the loader cannot resume.
    """
    asker, through_subclass = _find_request(wrapper)
    if asker is Asker.USER or _state.is_envelope(saved):
        return False
    # Up to release 0.3.0, the collate path gave the Trainer no state either.
    got_nothing = isinstance(source, Refusal) or source.kind == "collate"
    may_have_added_keys = through_subclass and got_nothing
    return _is_empty(saved) or may_have_added_keys


def state_to_load(wrapper: object, saved: Mapping[str, Any], epoch: int) -> Mapping[str, Any]:
    """Returns `saved`, in an envelope if it is the wrapped loader's own state from a framework.

    Such a state has no epoch number, so it gets `epoch`.
    """
    if _state.is_envelope(saved) or _find_request(wrapper).asker is Asker.USER:
        return saved
    return _state.envelope("loader", epoch, saved)


def after_load(wrapper: object, saved: Mapping[str, Any]) -> None:
    """Brings the framework's loader around `wrapper` in line with the envelope just loaded.

    Accelerate's last snapshot is now stale, and Fabric's loader gets back its count of epochs.
    """
    _snapshot_positions.pop(wrapper, None)
    if FRAMEWORK_EPOCH in saved:
        fabric_loader = _find_fabric_loader(wrapper)
        if fabric_loader is not None:
            vars(fabric_loader)["_num_iter_calls"] = saved[FRAMEWORK_EPOCH]


def drop_refused_state(loader: object) -> None:
    """Takes from a StatefulDataLoader the state on which its `iter` failed, and would again."""
    if "next_iter_state" in getattr(loader, "__dict__", ()):
        vars(loader)["next_iter_state"] = None


def _find_request(wrapper: object) -> StateRequest:
    """Tells who is asking, by the nearest caller that is neither ours nor the wrapper's method."""
    through_subclass = False
    for frame in frames():
        module, package = module_of(frame), package_of(frame)
        if module == f"{OURS}.integrations.accelerate":
            return StateRequest(Asker.PREPARED_LOADER, through_subclass)
        if module == "accelerate.data_loader":
            return StateRequest(Asker.ACCELERATE_SNAPSHOT, through_subclass)
        if package in LIGHTNING_PACKAGES and module.endswith(".combined_loader"):
            return StateRequest(Asker.TRAINER_SWEEP, through_subclass)
        if package in LIGHTNING_PACKAGES or package == ACCELERATE_PACKAGE:
            return StateRequest(Asker.FRAMEWORK_CHECKPOINT, through_subclass)
        if package != OURS:
            if not runs_method_of(frame, type(wrapper)):
                break
            through_subclass = True
    return StateRequest(Asker.USER, through_subclass)


def _save_fabric_epoch(wrapper: object, saved: dict[str, Any], position: object) -> None:
    """Adds to `saved` the number of the epoch with which Fabric's loader must go on, if any."""
    fabric_loader = _find_fabric_loader(wrapper)
    if fabric_loader is None:
        return
    epochs_begun = vars(fabric_loader).get("_num_iter_calls", 0)
    is_under_way = position is not None
    if saved["kind"] == "loader" and isinstance(saved["state"], Mapping):
        is_under_way = not saved["state"].get(_FINISHED, not is_under_way)
    saved[FRAMEWORK_EPOCH] = saved["epoch"] if is_under_way else epochs_begun


def _find_fabric_loader(wrapper: object) -> object | None:
    """Returns the result of `fabric.setup_dataloaders(wrapper)`, if it is being saved or loaded.

    Fabric unwraps it before calling us, so it is found only in the `state` argument of
    `Fabric.save` or `Fabric.load`. Reading that frame's variables keeps them alive until it
    returns, which it does as soon as the checkpoint is done.
    """
    for frame in frames():
        is_fabric = package_of(frame) in LIGHTNING_PACKAGES and module_of(frame).endswith(".fabric")
        if is_fabric and frame.f_code.co_name in ("save", "load"):
            for value in (frame.f_locals.get("state") or {}).values():
                if getattr(value, "__dict__", {}).get("_dataloader") is wrapper:
                    fabric_loader: object = value
                    return fabric_loader
    return None


def _is_empty(state: object) -> bool:
    """Returns whether `state` is the `{}` that stands for no position."""
    return isinstance(state, Mapping) and not state
