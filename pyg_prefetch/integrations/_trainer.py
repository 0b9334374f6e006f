"""Tells where Lightning's Trainer is in its epoch, which is not always where the loader is.

The Trainer counts batches, and never reads a loader that has a length to its `StopIteration`. It
may also hold batches that it has not trained on: one that it reads ahead of a loader without a
length, and one whose step has failed. It tells a loader none of this, so we read its counters.
"""

from typing import Any, NamedTuple

from .._callers import frames, module_of, package_of, warn
from ._frameworks import LIGHTNING_PACKAGES

# The fit loop saves its loaders in the first. In the second it loads them, and calls `iter`.
_FIT_LOOP_METHODS = ("on_save_checkpoint", "setup_data")


class TrainerPosition(NamedTuple):
    """The Trainer's own counts, as it saves them or as it has just loaded them."""

    epoch: int  # the number of the one that its next batch belongs to
    batches_done: int  # in this epoch
    batches_held: int  # taken from the loader, but not trained on
    is_epoch_over: bool
    is_restarting: bool  # whether it is about to go on from a checkpoint
    # Whether it would then take its next batch for one more of the epoch that is over.
    reenters_epoch: bool

    @property
    def is_in_mid_epoch(self) -> bool:
        """Whether the epoch has both batches that are done and batches that are not."""
        return self.batches_done > 0 and not self.is_epoch_over

    def warn_of_lost_position(self, reason: object) -> None:
        """Warns that the loader starts afresh, if the Trainer is in the middle of an epoch."""
        if self.is_in_mid_epoch:
            warn(
                f"The Trainer resumes after batch {self.batches_done} of an epoch, but the loader "
                "starts that epoch afresh, so it may repeat some samples and leave out others. "
                f"{reason}"
            )


def trainer_position(wrapper: object) -> TrainerPosition | None:
    """Returns the position of the Trainer that is saving or setting up `wrapper`, if one is.

    Reading a frame's variables keeps them alive until it returns, which these do at once.
    """
    for frame in frames():
        is_lightning = package_of(frame) in LIGHTNING_PACKAGES
        is_fit_loop = is_lightning and module_of(frame).endswith(".fit_loop")
        if is_fit_loop and frame.f_code.co_name in _FIT_LOOP_METHODS:
            fit_loop = frame.f_locals["self"]
            loaders = getattr(vars(fit_loop)["_combined_loader"], "flattened", ())
            return _read(fit_loop) if any(each is wrapper for each in loaders) else None
    return None


def _read(fit_loop: Any) -> TrainerPosition:
    progress = fit_loop.epoch_loop.batch_progress
    current, total = progress.current, progress.total
    held = current.ready - current.processed
    is_over = progress.is_last_batch and held == 0

    fetcher = vars(fit_loop)["_data_fetcher"]
    if hasattr(fetcher, "batches"):  # otherwise it is gone, or the step fetches for itself
        held = max(fetcher.fetched - current.processed, len(fetcher.batches))
    elif fetcher is None and fit_loop.max_batches == float("inf") and not progress.is_last_batch:
        held += 1

    # Only from a checkpoint of `on_train_batch_end` does it go straight to the next epoch.
    is_at_batch_end = total.ready == total.processed == total.completed + 1
    return TrainerPosition(
        epoch=fit_loop.epoch_progress.current.completed + int(is_over),
        batches_done=current.processed,
        batches_held=held,
        is_epoch_over=is_over,
        is_restarting=fit_loop.restarting,
        reenters_epoch=fit_loop.restarting and is_over and not is_at_batch_end,
    )
