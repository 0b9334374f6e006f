"""The envelope around a saved position. Its format is described in docs/api.md."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from numbers import Integral
from typing import Any, Protocol

VERSION = 1
_KEYS = {"version", "kind", "epoch", "state"}


class Resumable(Protocol):
    """A source whose position can be saved. None stands for wherever the loader itself is."""

    kind: str

    def state(self, position: Any) -> tuple[int, object]:
        """The sampler's epoch number and the source's own state."""

    def check(self, state: Any) -> None:
        """Raises if it can tell that `state` is damaged or another loader's."""

    def load(self, state: Any) -> None: ...


def envelope(kind: str, epoch: int, state: object) -> dict[str, Any]:
    return {"version": VERSION, "kind": kind, "epoch": epoch, "state": state}


def is_envelope(saved: object) -> bool:
    return isinstance(saved, Mapping) and set(saved) >= _KEYS


def check(source: Resumable, saved: object) -> None:
    if not isinstance(saved, Mapping):
        raise TypeError(f"Expected the dict that state_dict returned, got {type(saved).__name__}")
    if saved.get("version", VERSION) != VERSION:
        raise ValueError(
            f"The state has format version {saved['version']!r}, "
            f"but this pyg_prefetch reads version {VERSION}"
        )
    if missing := _KEYS - set(saved):
        raise ValueError(f"This is not the state of a PrefetchLoader: it lacks {sorted(missing)}")
    if saved["kind"] != source.kind:
        raise ValueError(
            f"The state does not match this loader: it is of kind {saved['kind']!r}, "
            f"not {source.kind!r}"
        )
    check_count(saved["epoch"], "epoch")
    source.check(saved["state"])


def check_count(value: object, path: str) -> None:
    if not isinstance(value, Integral) or (int(value) < 0 and path != "epoch"):
        raise ValueError(f"The state is damaged: {path} is {value!r}")


@contextmanager
def reading(path: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise ValueError(f"The state is damaged: {path} cannot be read ({error!r})") from error
