"""`SamplerDraws`: runs a `DataLoader`'s index sampler with the random draws of the bare loader.

The collate path never calls `iter(loader)`, yet must give the same order and leave the RNGs as that
would. A *snapshot* of the RNGs goes into `state_dict`, so that a resumed epoch can draw its order
again.
"""

import itertools
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch

from .. import _internals as internals
from .._dataloaders import (
    has_only_torch_samplers,
    own_generators,
    without_restarting,
)
from . import rng as _rng
from .state import damaged_if_unreadable

# All that decides the sampler's next draws, in types that `torch.load(weights_only=True)` accepts:
# "global" has the global RNGs, "own" the loader's generators, and "workers_started" is a flag.
RngSnapshot = dict[str, Any]


class SamplerDraws:
    """Starts a loader's epochs without starting its workers, and takes snapshots of its RNGs."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        # Whether the bare loader's persistent workers would have started by now.
        self._have_workers_started = False

    def start_epoch(self) -> Iterator[Any]:
        """Returns the batch sampler's iterator, having drawn all that `iter(loader)` draws."""
        loader = self._loader
        batches: Iterator[Any] = iter(loader.batch_sampler)
        if not (self._have_workers_started or internals.has_workers(loader)):
            # A new iterator of torch's draws a seed for its workers, even if it has none.
            torch.empty((), dtype=torch.int64).random_(generator=loader.generator)
            if loader.num_workers:  # torch starts the sampler again once its workers are up
                batches = iter(loader.batch_sampler)
        self._have_workers_started = loader.persistent_workers
        if not loader.num_workers:
            return batches
        # Workers run ahead, and a sampler may draw as it goes and at its end.
        batches = without_restarting(batches)
        ahead = deque(itertools.islice(batches, loader.prefetch_factor * loader.num_workers))
        return _staying_ahead(ahead, batches)

    def snapshot(self) -> RngSnapshot:
        """Records the present state of all the RNGs that the index sampler is known to use."""
        return {
            "global": _rng.capture(),
            "own": [generator.get_state() for generator in own_generators(self._loader)],
            "workers_started": self._have_workers_started or internals.has_workers(self._loader),
        }

    def restore_all_but_globals(self, snapshot: RngSnapshot) -> None:
        """Goes back to a snapshot, but leaves the global RNGs, which are the user's to restore."""
        for generator, state in zip(own_generators(self._loader), snapshot["own"], strict=True):
            generator.set_state(state.cpu())
        self._have_workers_started = self._loader.persistent_workers and snapshot["workers_started"]

    def are_globals_as_in(self, snapshot: RngSnapshot) -> bool:
        """Whether the global RNGs that the index sampler may use are now as in a snapshot.

        On resuming, this tells whether the user has restored them from the checkpoint too.
        """
        saved = snapshot["global"]
        if not torch.equal(saved["torch"].cpu(), torch.get_rng_state()):
            return False
        return has_only_torch_samplers(self._loader) or _rng.is_same(saved, _rng.capture())

    def check_snapshot(self, snapshot: Any, path: str) -> None:
        """Raises `ValueError` if the snapshot at `path` in a saved state could not be restored."""
        generators = own_generators(self._loader)
        with damaged_if_unreadable(path):
            global_state, own_states = snapshot["global"], list(snapshot["own"])
            bool(snapshot["workers_started"])
            for generator, state in zip(generators, own_states, strict=False):
                torch.Generator(generator.device).set_state(state.cpu())
        if len(own_states) != len(generators):
            raise ValueError("The state does not match this loader: only one has a `generator`")
        _rng.check(global_state, f"{path}.global")


def _staying_ahead(ahead: deque[Any], batches: Iterator[Any]) -> Iterator[Any]:
    """Yields the batches `ahead` and then the other `batches`, drawing one more for each.

    The sampler thus stays as far ahead as it would with workers, and draws at the same moments.
    """
    while ahead:
        ahead.extend(itertools.islice(batches, 1))
        yield ahead.popleft()
