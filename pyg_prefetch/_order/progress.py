"""`Progress`: where a wrapper's user has got to, and the dict of `state_dict` that says so."""

import copy
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from .._dataloaders import EpochCounter
from .collated import CollatedOrder
from .order import Order, Saved
from .sampled import SampledOrder

VERSION = 1
_KEYS = {"version", "kind", "epoch", "state"}  # docs/api.md describes them


class OwnState:
    """Takes the place of an `Order` for a loader that has a `state_dict` of its own."""

    kind = "loader"

    def __init__(self, loader: Any, counter: EpochCounter) -> None:
        self._loader, self._counter = loader, counter

    def position(self) -> tuple[int, object] | Exception:
        """The epoch's number and the loader's state now, before reading ahead moves them on."""
        try:
            return self._counter.number, copy.deepcopy(self._loader.state_dict())
        except Exception as error:  # `state` raises it: it concerns only those who ask for one
            return error

    def state(self, position: Any) -> tuple[int, object]:
        """Returns `position`. None means that the loader is not ahead of the user."""
        found = self.position() if position is None else position
        if isinstance(found, Exception):
            raise found
        return found

    def check(self, state: object) -> None:
        """Does nothing. Only the loader can tell whether `state` is sound, when it loads it."""

    def load(self, state: object) -> None:
        """Hands `state` to the loader."""
        self._loader.load_state_dict(copy.deepcopy(state))


Resumable = Order | OwnState


@dataclass
class Loaded:
    """The position after `load_state_dict`, until the user has a batch that follows it.

    Starting an epoch uses the order's copy of the state up. If Ctrl-C or an error comes before the
    first batch, this copy is what is saved, or loaded again.
    """

    order: Resumable
    epoch: int
    state: Any
    is_started: bool = False


class Progress:
    """One loader's orders, and the position after the last batch delivered.

    The source, and with it the order in use, may change from one epoch to the next.
    """

    def __init__(self, loader: Any) -> None:
        self.counter = EpochCounter(loader)
        self.sampled = SampledOrder(loader, self.counter)
        self.collated = CollatedOrder(loader, self.counter)
        self.own = OwnState(loader, self.counter)
        self.latest: object = None  # None between epochs
        self._recent: deque[object] = deque([None], maxlen=3)  # frameworks hold up to 2 batches

    def restart(self, position: object) -> None:
        """Forgets the batches so far, and goes to `position`."""
        self._recent.clear()
        self.advance(position)

    def advance(self, position: object) -> None:
        """Notes the position after one more batch."""
        self.latest = position
        self._recent.append(position)

    def before(self, batches: int) -> object:
        """The position before the last `batches` were delivered, even if the epoch has ended."""
        return self._recent[max(0, len(self._recent) - 1 - batches)]

    def save(self, order: Resumable, position: Any) -> Saved:
        """The dict that `state_dict` returns at `position`."""
        if isinstance(position, Loaded):
            order, state = position.order, position.state
            epoch = position.epoch if position.is_started else self.counter.number
        else:
            epoch, state = order.state(position)
        return state_dict_of(order.kind, epoch, copy.deepcopy(state))

    def load(self, order: Resumable, saved: Mapping[str, Any]) -> None:
        """Makes the next epoch go on from `saved`, which has passed `check_state_dict`."""
        loaded = Loaded(order, saved["epoch"], copy.deepcopy(saved["state"]))
        order.load(loaded.state)
        self.counter.set(loaded.epoch)
        self.restart(loaded)

    def prepare_epoch(self) -> bool:
        """Call it before an iteration opens its first epoch. Returns whether that one resumes."""
        loaded = self.latest
        if not isinstance(loaded, Loaded):
            return False
        if loaded.is_started:  # by an iteration that gave no batch
            loaded.order.load(loaded.state)
            self.counter.set(loaded.epoch)
        loaded.epoch, loaded.is_started = self.counter.number, True
        return True


def state_dict_of(kind: str, epoch: int, state: object) -> Saved:
    """Adds to an order's `state` what all of our state dicts have."""
    return {"version": VERSION, "kind": kind, "epoch": epoch, "state": state}


def is_state_dict(saved: object) -> bool:
    """Whether `saved` is ours, and not the bare loader's, say. A subclass may have added keys."""
    return isinstance(saved, Mapping) and set(saved) >= _KEYS


def check_state_dict(order: Resumable, saved: object) -> None:
    """Raises unless `order` can load `saved`."""
    if not isinstance(saved, Mapping):
        raise TypeError(f"Expected the dict that state_dict returned, got {type(saved).__name__}")
    if saved.get("version", VERSION) != VERSION:
        raise ValueError(
            f"The state has format version {saved['version']!r}, "
            f"but this pyg_prefetch reads version {VERSION}"
        )
    if missing := _KEYS - set(saved):
        raise ValueError(f"This is not the state of a PrefetchLoader: it lacks {sorted(missing)}")
    if saved["kind"] != order.kind:
        raise ValueError(
            f"The state does not match this loader: it is of kind {saved['kind']!r}, "
            f"not {order.kind!r}"
        )
    if not isinstance(saved["epoch"], Integral):  # `set_epoch` takes negative numbers too
        raise ValueError(f"The state is damaged: epoch is {saved['epoch']!r}")
    order.check(saved["state"])
