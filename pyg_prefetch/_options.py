"""Checks the options of `PrefetchLoader` and fills in their defaults."""

import math
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from numbers import Integral, Real
from pathlib import Path
from typing import Any

# Past this, memory bandwidth is the limit, and each thread adds a batch in flight.
_MOST_THREADS = 8


@dataclass(frozen=True)
class Options:
    depth: int | None
    num_threads: int | None
    background: bool
    timeout: float | None
    transform: Callable[[Any], Any] | None
    keep_on_host: frozenset[str]
    fast_sampling: bool | None

    def __post_init__(self) -> None:
        _check_count("depth", self.depth, 1)
        _check_count("num_threads", self.num_threads, 0)
        if not isinstance(self.background, bool):
            raise TypeError(f"background must be True or False, got {self.background!r}")
        if not isinstance(self.fast_sampling, bool | None):
            raise TypeError(
                f"fast_sampling must be True, False or None, got {self.fast_sampling!r}"
            )
        if not (self.transform is None or callable(self.transform)):
            raise TypeError(f"transform must be callable, got {self.transform!r}")
        if self.timeout is not None:
            if isinstance(self.timeout, bool) or not isinstance(self.timeout, Real):
                raise TypeError(f"timeout must be a number of seconds, got {self.timeout!r}")
            if not 0 < self.timeout < math.inf:
                raise ValueError(f"timeout must be positive and finite, got {self.timeout!r}")

    def threads(self) -> int:
        if self.num_threads is not None:
            return self.num_threads
        return min(usable_cores(), _MOST_THREADS)


def key_set(keys: str | Iterable[str]) -> frozenset[str]:
    found = [keys] if isinstance(keys, str) or not isinstance(keys, Iterable) else list(keys)
    if not all(isinstance(key, str) for key in found):
        raise TypeError(f"keep_on_host must hold strings, got {keys!r}")
    return frozenset(found)


def _check_count(name: str, value: Any, least: int) -> None:
    if value is None:
        return
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, got {value!r}")


def usable_cores(root: Path = Path("/")) -> int:
    """This process's share of the cores that its affinity and its container allow."""
    machine = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else machine
    ranks = os.environ.get("LOCAL_WORLD_SIZE") or "1"
    if not ranks.isdecimal() or int(ranks) < 1:
        raise ValueError(f"LOCAL_WORLD_SIZE must be a positive integer, got {ranks!r}")
    return max(1, int(min(allowed, *_quotas(root)) / int(ranks)))


@cache
def _quotas(root: Path) -> list[float]:
    """The CPU limits of this process's control groups and their parents, v1 or v2."""
    listing, limits = root / "proc/self/cgroup", [math.inf]
    for line in listing.read_text().splitlines() if os.access(listing, os.R_OK) else []:
        _, controllers, group = line.split(":", 2)
        names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        leaf = Path(group.lstrip("/"))
        for folder in (leaf, *leaf.parents):
            files = [root / "sys/fs/cgroup" / controllers / folder / name for name in names]
            if all(os.access(file, os.R_OK) for file in files):
                quota, period = " ".join(file.read_text() for file in files).split()
                if quota.isdecimal():  # "max" and -1 mean no limit
                    limits.append(int(quota) / int(period))
    return limits
