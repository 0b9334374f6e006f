"""Where an epoch's time went, and what to do about it."""

from collections.abc import Iterable, Mapping
from dataclasses import InitVar, dataclass, fields

_HARMLESS_WAIT = 0.05


@dataclass
class Stats:
    """Totals over the batches delivered in one epoch.

    Times are on the host's clock, so taking them never synchronises the device. The stages add
    up the time of all threads and may exceed `epoch_seconds`.
    """

    path: str = "ordinary"  # or "graph"
    reason: str = ""  # why not the graph path
    sampler: str = ""  # on the graph path: "built-in" or "PyG"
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
    remedies: InitVar[Mapping[str, str] | None] = None  # by stage, from the plan

    def __post_init__(self, remedies: Mapping[str, str] | None) -> None:
        self._remedies = remedies or {}

    @property
    def wait_share(self) -> float:
        return self.wait_seconds / self.epoch_seconds if self.epoch_seconds else 0.0

    @property
    def cache_hit_rate(self) -> float:
        return self.cache_hits / self.cache_lookups if self.cache_lookups else 0.0

    def as_dict(self) -> dict[str, float]:
        """The numbers, flat, for experiment loggers."""
        names = [f.name for f in fields(self) if f.type in (int, float)]
        return {name: getattr(self, name) for name in (*names, "wait_share", "cache_hit_rate")}

    def __str__(self) -> str:
        route = f"{self.sampler} sampler" if self.path == "graph" else self.reason
        threads = f", on {self.threads} threads" if self.path == "graph" and self.threads else ""
        lines = [f"{self.path} path: {route}{threads}"]
        if not self.batches:
            return f"{lines[0]}\nno batches yet"
        totals = f"{self.batches} batches in {self.epoch_seconds:.2f} s"
        totals += f", {self.bytes_sent / 1e6:.1f} MB sent"
        if self.cache_lookups:
            totals += f", {self.cache_hit_rate:.0%} cache hits"
        stages = {"waited": self.wait_seconds, "throttled": self.throttle_seconds, **self._stages()}
        each = (f"{k} {1e3 * v / self.batches:.2f}" for k, v in stages.items() if v)
        return "\n".join([*lines, totals, f"ms per batch: {', '.join(each)}", self._advice()])

    def _stages(self) -> dict[str, float]:
        names = ("source", "sampling", "gathering", "staging", "transform")
        return {name: getattr(self, f"{name}_seconds") for name in names}

    def _advice(self) -> str:
        waited = f"waited {self.wait_share:.0%} of the epoch"
        if self.wait_share < _HARMLESS_WAIT:
            return f"{waited}: loading is not the bottleneck"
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
            **self._remedies,
        }
        return f"{waited}, mostly on {stage}: {remedies[stage]}"


def add(stats: Stats, amounts: Iterable[tuple[str, float]]) -> None:
    totals = stats.__dict__
    for name, amount in amounts:
        totals[name] += amount
