"""Checks the options of `PrefetchLoader`."""

import math
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any


@dataclass(frozen=True)
class Options:
    """The options of one wrapper, checked. See `PrefetchLoader` for what they mean.

    A pickle from before an option was added falls back on its default.
    """

    depth: int | None = None
    num_threads: int | None = None
    background: bool = False
    timeout: float | None = None
    transform: Callable[[Any], object] | None = None
    keep_on_host: frozenset[str] = frozenset()
    fast_sampling: bool | None = None
    engine: str | None = None
    pad: bool = False

    def __post_init__(self) -> None:
        if self.depth is not None:
            check_count("depth", self.depth, 1)
        if self.num_threads is not None:
            check_count("num_threads", self.num_threads, 0)
        for name, flag in (("background", self.background), ("pad", self.pad)):
            if not isinstance(flag, bool):
                raise TypeError(f"{name} must be True or False, got {flag!r}")
        if not isinstance(self.fast_sampling, bool | None):
            raise TypeError(
                f"fast_sampling must be True, False or None, got {self.fast_sampling!r}"
            )
        if self.engine not in ("host", "device", None):
            raise ValueError(f"engine must be 'host', 'device' or None, got {self.engine!r}")
        if not (self.transform is None or callable(self.transform)):
            raise TypeError(f"transform must be callable, got {self.transform!r}")
        if self.timeout is not None:
            if isinstance(self.timeout, bool) or not isinstance(self.timeout, Real):
                raise TypeError(f"timeout must be a number of seconds, got {self.timeout!r}")
            if not 0 < self.timeout < math.inf:
                raise ValueError(f"timeout must be positive and finite, got {self.timeout!r}")

    @property
    def lock_timeout(self) -> float | None:
        """`timeout` as a float that is no larger than locks accept."""
        return None if self.timeout is None else float(min(self.timeout, threading.TIMEOUT_MAX / 2))


def key_set(keys: str | Iterable[str]) -> frozenset[str]:
    """The argument `keep_on_host`, which may be one key or several, as a set."""
    found = [keys] if isinstance(keys, str) or not isinstance(keys, Iterable) else list(keys)
    if not all(isinstance(key, str) for key in found):
        raise TypeError(f"keep_on_host must hold strings, got {keys!r}")
    return frozenset(found)


def check_count(name: str, value: object, least: int) -> None:
    """Raises unless the argument `name` is an integer of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, got {value!r}")
