"""Tells where Lightning's Trainer is in its epoch, which is not always where the loader is.

The Trainer counts batches, and never reads a loader that has a length to its `StopIteration`. It
may also hold batches that it has not trained on: one that it reads ahead of a loader without a
length, and one whose step has failed. It tells a loader none of this, so we read its counters.
"""

from collections.abc import Mapping
from typing import Any

from .._callers import warn

# The key with which a StatefulDataLoader's state says that the next `iter` starts a new epoch.
FINISHED = "_iterator_finished"


class TrainerCounts:
    """The counters of a fit loop, as it saves them or as it has just loaded them."""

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
        elif isinstance(state, Mapping) and FINISHED in state:
            state = {**state, FINISHED: True}
        return {**saved, "epoch": self.epoch, "state": state}

    def warn_of_lost_position(self, reason: object) -> None:
        """Warns that the loader starts afresh, if the Trainer is in the middle of an epoch."""
        if self.is_in_mid_epoch:
            warn(
                f"The Trainer resumes after batch {self.batches_done} of an epoch, but the loader "
                "starts that epoch afresh, so it may repeat some samples and leave out others. "
                f"{reason}"
            )
