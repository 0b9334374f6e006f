"""`loader.stats`: where an epoch's time went, and what to do about it."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, fields
from typing import Any

_HARMLESS_WAIT = 0.05  # as a share of the epoch
_STAGES = ("source", "sampling", "gathering", "staging", "transform")

Counts = list[tuple[str, Any]]  # amounts to add to the fields of those names


@dataclass
class Stats:
    """Totals over the batches delivered in one epoch.

    Times are on the host's clock, so taking them never synchronises the device. Those of the
    stages add up all threads, and so may exceed `epoch_seconds`.
    """

    path: str = "ordinary"  # or "graph" or "collate"
    # On the ordinary path, why no faster one. On the collate path, what was left to PyG. On the
    # graph path, why not the device engine.
    reason: str = ""
    sampler: str = ""  # of a loader that samples: "built-in", "PyG" or "custom"
    background: bool = False
    threads: int = 0
    batches: int = 0
    bytes_sent: int = 0
    epoch_seconds: float = 0.0
    wait_seconds: float = 0.0
    source_seconds: float = 0.0
    sampling_seconds: float = 0.0
    gathering_seconds: float = 0.0
    staging_seconds: float = 0.0
    transform_seconds: float = 0.0
    cache_hits: int = 0
    cache_lookups: int = 0
    throttle_seconds: float = 0.0
    engine: str = ""  # on the graph path: "host" or "device"

    def __post_init__(self) -> None:
        self.is_on_gpu = False
        self.remedies: dict[str, str] = {}  # by stage. Each completes the words "try ..."
        self._start_seconds = 0.0  # in `iter`
        self._sizes: list[Hashable] = []  # the shape of each padded batch
        self._padded = self._entries = 0  # nodes and edges: those that are padding, and all

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__post_init__()  # for what a pickle from an earlier release lacks
        vars(self).update(state)
        vars(self).pop("_advice", None)

    @property
    def shapes(self) -> int:
        """The number of different shapes among padded batches. Each needs its own CUDA graph."""
        return len(set(self._sizes))

    @property
    def padding_share(self) -> float:
        """The share of padding among all nodes and edges."""
        return self._padded / self._entries if self._entries else 0.0

    @property
    def wait_share(self) -> float:
        """The share of the epoch that the loop has spent waiting for us."""
        return self.wait_seconds / self.epoch_seconds if self.epoch_seconds else 0.0

    @property
    def cache_hit_rate(self) -> float:
        """The share of node feature rows that came from the cache."""
        return self.cache_hits / self.cache_lookups if self.cache_lookups else 0.0

    def as_dict(self) -> dict[str, float]:
        """The numbers, flat, for experiment loggers."""
        names = [field.name for field in fields(self) if field.type in (int, float)]
        names += ["wait_share", "cache_hit_rate", "shapes", "padding_share"]
        return {name: getattr(self, name) for name in names}

    def __str__(self) -> str:
        lines = [f"{self.path} path: {self._describe_path()}"]
        if self.path == "graph" and self.reason:
            lines.append(f"not the device engine: {self.reason}")
        if not self.batches:
            return "\n".join([*lines, "no batches yet"])
        seconds = {
            "waited": self.wait_seconds,
            "throttled": self.throttle_seconds,
            **self._stage_seconds(),
        }
        times = [
            f"{name} {1e3 * each / self.batches:.2f}" for name, each in seconds.items() if each
        ]
        lines += self._describe_totals(), f"ms per batch: {', '.join(times)}", self._advise()
        return "\n".join(lines)

    def _describe_path(self) -> str:
        """What follows the path's name in the summary's first line."""
        if self.path == "ordinary":
            return self.reason
        if self.path == "collate":
            return self.reason or "graphs joined in a few calls per attribute"
        parts = [f"{self.sampler} sampler"]
        if self.engine:
            parts.append(f"{self.engine} engine")
        if self.threads:
            parts.append(f"on {self.threads} threads")
        return ", ".join(parts)

    def _describe_totals(self) -> str:
        """The summary's line of totals over the epoch."""
        parts = [f"{self.batches} batches in {self.epoch_seconds:.2f} s"]
        parts.append(f"{self.bytes_sent / 1e6:.1f} MB sent")
        if self.cache_lookups:
            parts.append(f"{self.cache_hit_rate:.0%} cache hits")
        if self.shapes:
            parts.append(f"{self.padding_share:.0%} padding in {self.shapes} shape(s)")
        return ", ".join(parts)

    def _stage_seconds(self) -> dict[str, float]:
        stages = {stage: getattr(self, f"{stage}_seconds") for stage in _STAGES}
        return {**stages, "start": self._start_seconds}

    def _advise(self) -> str:
        """One line that names the slowest stage, and what would speed it up."""
        waited, seconds = f"waited {self.wait_share:.0%} of the epoch", self._stage_seconds()
        slowest = max(seconds, key=lambda stage: seconds[stage])
        if self.wait_share >= _HARMLESS_WAIT:
            subject = "the start of the epoch" if slowest == "start" else slowest
            suggestion = f": try {self.remedies[slowest]}" if slowest in self.remedies else ""
            return f"{waited}, mostly on {subject}{suggestion}"
        if self.is_on_gpu:
            return f"{waited}, but loading may still slow a step that is bound by Python"
        return f"{waited}: loading is not the bottleneck"


def add(stats: Stats, counts: Iterable[tuple[str, object]]) -> None:
    """Adds each amount in `counts` to the field of its name."""
    totals = stats.__dict__
    for name, amount in counts:
        totals[name] += amount


def start_counts(seconds: float) -> Counts:
    """What to `add` to the stats for the time that `iter` has taken."""
    return [("_start_seconds", seconds), ("wait_seconds", seconds), ("epoch_seconds", seconds)]


def padding_counts(shape: Hashable, padded: int, entries: int) -> Counts:
    """What to `add` for a batch of `entries` nodes and edges, of which `padded` are padding."""
    return [("_sizes", [shape]), ("_padded", padded), ("_entries", entries)]
