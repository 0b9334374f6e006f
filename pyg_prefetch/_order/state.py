"""The envelope: the dict that `state_dict` returns, and the checks on one that is loaded.

An envelope holds the format's `version`, the `kind` of source that wrote it, the index sampler's
`epoch` number, and the source's own `state`. These names are stored in users' checkpoints, so they
cannot change. docs/api.md describes the format.

A *source* is the object that saves and loads the epoch position. Each path has its own.
"""

from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Protocol

from .._ranks import rank
from .._refusal import Refusal
from ..integrations._trainer import TrainerPosition

VERSION = 1
_ENVELOPE_KEYS = {"version", "kind", "epoch", "state"}


class Resumable(Protocol):
    """What saves and loads the epoch position, for one kind of source of batches."""

    kind: str  # names the layout of its state. A state loads only into a source of the same kind

    def state(self, position: Any) -> tuple[int, object]:
        """Returns the index sampler's epoch number and the source's own state at `position`.

        `position` is the epoch position that came with the last batch delivered. None stands for
        wherever the loader itself is now.
        """

    def check(self, state: Any) -> None:
        """Raises if it can tell that `state` is damaged or another loader's. It changes nothing."""

    def load(self, state: Any) -> None:
        """Makes the next epoch go on from `state`, which has passed `check`."""


class ReplayError(ValueError):
    """Raised when an epoch that is being resumed turns out not to be the one that was saved."""


@dataclass
class Loaded:
    """The epoch position after `load_state_dict`, until the user has a batch that follows it.

    Starting an epoch uses the source's copy of the state up. If Ctrl-C or an error comes before the
    first batch, this copy is what is saved, or loaded again.
    """

    source: Resumable
    epoch: int
    state: object
    trainer: TrainerPosition | None  # if Lightning's loaded it, for which resuming never raises
    is_started: bool = False


class Positions:
    """The epoch position after the last batch delivered, and after the few before it."""

    def __init__(self) -> None:
        self.latest: object = None  # None between epochs
        self._recent: deque[object] = deque([None], maxlen=3)  # the Trainer holds up to 2 batches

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


def envelope(kind: str, epoch: int, state: object) -> dict[str, Any]:
    """Returns the envelope around a source's own `state`."""
    return {"version": VERSION, "kind": kind, "epoch": epoch, "state": state}


def is_envelope(saved: object) -> bool:
    """Returns whether `saved` has all of an envelope's keys. A subclass may have added more.

    That tells our states from others in a framework's checkpoint, such as the bare loader's own.
    """
    return isinstance(saved, Mapping) and set(saved) >= _ENVELOPE_KEYS


def check_envelope(source: Resumable, saved: object) -> None:
    """Raises unless `saved` is an envelope that `source` can load."""
    if not isinstance(saved, Mapping):
        raise TypeError(f"Expected the dict that state_dict returned, got {type(saved).__name__}")
    if saved.get("version", VERSION) != VERSION:
        raise ValueError(
            f"The state has format version {saved['version']!r}, "
            f"but this pyg_prefetch reads version {VERSION}"
        )
    if missing := _ENVELOPE_KEYS - set(saved):
        raise ValueError(f"This is not the state of a PrefetchLoader: it lacks {sorted(missing)}")
    if saved["kind"] != source.kind:
        raise ValueError(
            f"The state does not match this loader: it is of kind {saved['kind']!r}, "
            f"not {source.kind!r}"
        )
    if not isinstance(saved["epoch"], Integral):  # `set_epoch` takes negative numbers too
        raise ValueError(f"The state is damaged: epoch is {saved['epoch']!r}")
    source.check(saved["state"])


def check_same_setting(name: str, saved: object, ours: object) -> None:
    """Raises unless the loader that saved a state had this loader's value for a setting."""
    if saved != ours:
        raise ValueError(
            f"The state does not match this loader: its {name} is {saved!r}, "
            f"but the loader's is {ours!r}"
        )


def check_saved_counts(under_way: Mapping[str, Any], path: str = "state.under_way") -> None:
    """Raises unless the numbers in a state's entry for an unfinished epoch are sound.

    They are the batches done, the checksum of those batches' indices, and the rank that saved it.
    """
    for name in ("done", "checksum", "rank"):
        value = under_way.get(name)
        if not isinstance(value, Integral) or int(value) < 0:
            raise ValueError(f"The state is damaged: {path}.{name} is {value!r}")


def check_skipped_batches(
    under_way: Mapping[str, Any], done: int, checksum: int, remedy: str = ""
) -> None:
    """Raises unless the `done` batches that resuming has skipped are those of the saved epoch."""
    # Another rank has other indices, but may load the state that rank 0 has saved.
    has_same_order = checksum == under_way["checksum"] or under_way["rank"] != rank()
    if done != under_way["done"] or not has_same_order:
        cause = (
            "The state does not match this loader: its index sampler does not repeat the "
            f"first {under_way['done']} batches of the saved epoch"
        )
        raise ReplayError(str(Refusal(cause, remedy)))


@contextmanager
def damaged_if_unreadable(path: str) -> Iterator[None]:
    """Turns any error in its block into one that says that the state is damaged at `path`."""
    try:
        yield
    except Exception as error:
        raise ValueError(f"The state is damaged: {path} cannot be read ({error!r})") from error
