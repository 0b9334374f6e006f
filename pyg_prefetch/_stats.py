"""Where an epoch's time went, and what to do about it."""

from collections.abc import Iterable
from dataclasses import InitVar, dataclass, fields
from typing import NamedTuple

_HARMLESS_WAIT = 0.05


class Advice(NamedTuple):
    """What the plan knows that the figures do not show."""

    on_gpu: bool = False
    tips: tuple[str, ...] = ()  # they would help, whichever stage is the slowest
    reads_items: bool = False  # whether the collate path runs the data set's code for each item


@dataclass
class Stats:
    """Totals over the batches delivered in one epoch.

    Times are on the host's clock, so taking them never synchronises the device. The stages add
    up the time of all threads and may exceed `epoch_seconds`.
    """

    path: str = "ordinary"  # or "graph" or "collate"
    reason: str = ""  # why not a faster path, or on a GPU why not the device engine
    sampler: str = ""  # of a node or link loader: "built-in", "PyG" or "custom"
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
    advice: InitVar[Advice | None] = None

    def __post_init__(self, advice: Advice | None) -> None:
        self._known = advice or Advice()
        self._sizes: list[int] = []
        self._padded = self._entries = 0

    @property
    def shapes(self) -> int:
        """How many different ones padded batches had."""
        return len(set(self._sizes))

    @property
    def padding_share(self) -> float:
        """Of all nodes and edges."""
        return self._padded / self._entries if self._entries else 0.0

    @property
    def wait_share(self) -> float:
        return self.wait_seconds / self.epoch_seconds if self.epoch_seconds else 0.0

    @property
    def cache_hit_rate(self) -> float:
        return self.cache_hits / self.cache_lookups if self.cache_lookups else 0.0

    def as_dict(self) -> dict[str, float]:
        """The numbers, flat, for experiment loggers."""
        names = [f.name for f in fields(self) if f.type in (int, float)]
        names += ["wait_share", "cache_hit_rate", "shapes", "padding_share"]
        return {name: getattr(self, name) for name in names}

    def __str__(self) -> str:
        route = self.reason or "graphs joined in a few calls per attribute"
        if self.path == "graph":
            route = f"{self.sampler} sampler" + f", {self.engine} engine" * bool(self.engine)
            route += f", on {self.threads} threads" * bool(self.threads)
        lines = [f"{self.path} path: {route}"]
        if self.path == "graph" and self.reason:
            lines.append(f"not the device engine: {self.reason}")
        if not self.batches:
            return f"{lines[0]}\nno batches yet"
        totals = f"{self.batches} batches in {self.epoch_seconds:.2f} s"
        totals += f", {self.bytes_sent / 1e6:.1f} MB sent"
        if self.cache_lookups:
            totals += f", {self.cache_hit_rate:.0%} cache hits"
        if self.shapes:
            totals += f", {self.padding_share:.0%} padding in {self.shapes} shape(s)"
        stages = {"waited": self.wait_seconds, "throttled": self.throttle_seconds, **self._stages()}
        each = (f"{k} {1e3 * v / self.batches:.2f}" for k, v in stages.items() if v)
        return "\n".join([*lines, totals, f"ms per batch: {', '.join(each)}", self._advice()])

    def _stages(self) -> dict[str, float]:
        names = ("source", "sampling", "gathering", "staging", "transform")
        return {name: getattr(self, f"{name}_seconds") for name in names}

    def _advice(self) -> str:
        waited = f"waited {self.wait_share:.0%} of the epoch"
        on_gpu, tips = self._known.on_gpu, self._known.tips
        if self.wait_share < _HARMLESS_WAIT:
            if not on_gpu:
                return f"{waited}: loading is not the bottleneck"
            caveat = "loading may still slow a step that is bound by Python, on any thread"
            return f"{waited}, but {caveat}" + f": try {', and '.join(tips)}" * bool(tips)
        stages = self._stages()
        stage = max(stages, key=lambda name: stages[name])
        remedies = {
            "source": "try more num_workers in the loader"
            if self.background
            else "try background=True, or more num_workers in the loader",
            "sampling": "try more num_threads if cores are free, or a smaller fan-out",
            "gathering": "try more num_threads if cores are free, or features of a smaller dtype",
            "staging": "send less, with keep_on_host or a smaller dtype that transform casts",
            "transform": "make it cheaper" if self.background else "try background=True",
        }
        if self.engine == "device":
            remedies["source"] = "try a cheaper index sampler, or fewer negatives"
            remedies["sampling"] = "try a smaller fan-out"
            remedies["gathering"] = "keep the features on the GPU, or try a larger feature_cache"
        if self.path == "collate":
            remedies["source"] = remedies["gathering"] = "try a larger batch_size, or fewer keys"
        if self._known.reads_items:
            remedies["source"] = (
                "try pack(dataset), which reads each item only once, "
                "if the data set and its transform draw no random numbers"
            )
        remedy = f"try {', and '.join(tips)}" if tips and stage != "transform" else remedies[stage]
        if tips and stage == "source":
            remedy = f"{remedies[stage]}; or {remedy}"
        return f"{waited}, mostly on {stage}: {remedy}"


def add(stats: Stats, amounts: Iterable[tuple[str, object]]) -> None:
    totals = stats.__dict__
    for name, amount in amounts:
        totals[name] += amount


def padding_counts(size: object, padded: int, entries: int) -> list[tuple[str, object]]:
    return [("_sizes", [size]), ("_padded", padded), ("_entries", entries)]
