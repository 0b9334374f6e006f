"""The envelope around a saved position. Its format is described in docs/api.md."""

from collections.abc import Mapping
from typing import Any

from ._source import Source

VERSION = 1
_KEYS = {"version", "kind", "epoch", "state"}


def save(source: Source, position: Any) -> dict[str, Any]:
    _require_resumable(source)
    epoch, state = source.state(position)
    return {"version": VERSION, "kind": source.kind, "epoch": epoch, "state": state}


def check(source: Source, saved: Any) -> None:
    _require_resumable(source)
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
    source.check(saved["state"])


def load(source: Source, saved: Mapping[str, Any]) -> None:
    source.load(saved["state"])
    source.set_epoch(saved["epoch"])


def around(source: Source, own: Mapping[str, Any]) -> dict[str, Any]:
    """Wraps a state that the bare loader saved."""
    return {"version": VERSION, "kind": source.kind, "epoch": source.epoch_number, "state": own}


def _require_resumable(source: Source) -> None:
    if reason := source.why_no_resume():
        raise TypeError(f"This loader cannot resume: {reason}")
