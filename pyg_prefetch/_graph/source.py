"""The graph path with one of PyG's samplers."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from .._item import END, Item
from .._pipeline import Lookahead
from .._source import Epoch, Run, Source
from .._stats import Stats
from .._transfer import Transfer
from .build import Builder, PlainBuilder
from .cache import FeatureCache, is_cacheable
from .gather import Column
from .layout import Layout, is_inert, is_small
from .memory import Recycler
from .ranking import expected_visits
from .sampler import refusal_for
from .sampling import Samples, Sampling, check_seeds, sampler_attribute
from .topology import Key, check_edges, prefer_huge_csc


class GraphSource(Source):
    """Gathers on the library's threads. PyG's sampler runs where the bare loader would run it."""

    kind = "graph"
    prepares = True

    def __init__(self, loader: Any, keep: frozenset[str], cache: FeatureCache | None) -> None:
        super().__init__(loader, "")
        self.loader: Any = loader
        self._keep, self._cache = keep, cache
        self._samples: Samples | None = None  # kept only for persistent workers
        self._recycler: Recycler | None = None
        self._checked = False
        if cache is not None:
            cache._join(self)

    @property
    def _stock(self) -> Any:
        return getattr(self.loader, sampler_attribute(self.loader))

    def new_stats(self) -> Stats:
        stats = Stats(path="graph", sampler="PyG")
        may_swap = hasattr(self._stock, "sample_direction") and refusal_for(self._stock) is None
        stats._remedies["sampling"] = (
            "try fast_sampling=True" if may_swap else "try more num_workers in the loader"
        )
        return stats

    def default_depth(self, threads: int) -> int:
        # Without workers, the caller's thread samples more slowly than one thread gathers.
        return max(1, min(threads, self.loader.num_workers))

    def is_light(self, transfer: Transfer) -> bool:
        is_local = transfer.device.type == "cpu" and not self.loader.num_workers
        return is_local and is_small(self.loader.data)

    def can_send(self, transfer: Transfer) -> bool:
        if self.loader.transform is not None:
            return False
        if transfer.stream is None:
            return transfer.device.type == "cpu"
        return is_inert(self.loader.data, transfer.device)

    def open(self, run: Run, follows: bool = False) -> Epoch:
        if not self._checked:  # pyg-lib would read past its arrays
            check_edges(self.loader.data)
            check_seeds(self.loader)
            prefer_huge_csc(self._stock)
            self._checked = True
        if self._passes_through(run):
            stats = Stats(reason="on the CPU, a graph this small gains nothing from threads")
            return Epoch(stats, self._items(iter(self.loader), stats, track=False))
        stats, builder = self.new_stats(), self._builder(run, self._stock)
        outs = self._workers(self._stock, keyed=False).of_loader()
        return Epoch(stats, self._sampled(outs, builder, stats))

    def prepare(self, items: Iterator[Item], run: Run, depth: int) -> Iterator[Item]:
        if self._passes_through(run):
            return items
        if self._in_lockstep() or not (run.pool.count or run.transfer.stream is not None):
            depth = 0
        jobs = map(lambda item: partial(item.value, item), items)  # noqa: C417
        built = Lookahead(jobs, run.pool, depth, run.timeout, "a batch to be sampled and gathered")
        return built if run.sends else map(partial(_on_host, self.loader.transform), built)

    def close(self) -> None:
        self._samples = self._recycler = None

    def _passes_through(self, run: Run) -> bool:
        return run.is_light

    def _in_lockstep(self) -> bool:
        """Whether reading ahead would reorder the random draws of sampler and transform."""
        draws_here = not self.loader.num_workers or self._hooks()[1] is not None
        return self.loader.transform is not None and draws_here

    def _hooks(self) -> tuple[Any, Any]:
        """`transform_sampler_output`, as it runs with the sampler or after it."""
        hook = self.loader.transform_sampler_output
        in_worker = self.loader.num_workers and self.loader.filter_per_worker
        return (hook, None) if in_worker else (None, hook)

    def _workers(self, sampler: Any, keyed: bool) -> Samples:
        samples = self._samples
        if samples is None:
            samples = Samples(self.loader, Sampling(self.loader, sampler, self._hooks()[0]), keyed)
        self._samples = samples if self.loader.persistent_workers else None
        return samples

    def _sampled(
        self, outs: Iterator[Any], builder: Builder | PlainBuilder, stats: Stats
    ) -> Iterator[Item]:
        hook = self._hooks()[1]
        while True:
            item = Item(stats)
            out = item.timed("sampling", next, outs, END)
            if out is END:
                return
            if hook is not None:
                out = item.timed("source", hook, out)
            item.value = builder.job(out)
            yield item

    def _builder(self, run: Run, sampler: Any) -> Builder:
        if self._recycler is None:  # in flight, in use, and the one that the loop has yet to drop
            self._recycler = Recycler(run.depth + 2)
        lay_out = partial(Layout, self.loader, sampler.edge_permutation)
        return Builder(lay_out, run, self._recycler, self._ready_cache(run))

    def _ready_cache(self, run: Run) -> FeatureCache | None:
        if self._cache is None or run.transfer.device.type == "cpu":
            return None
        if reason := self.why_no_cache():
            self.decline_cache(reason)
        elif not run.sends:
            self.decline_cache("the device, or a custom type or method, needs whole host batches")
        elif not any(column.level == "node" for _, column in self.cacheable()):
            self.decline_cache("all node features are learned, on a device, or kept on the host")
            self._cache._update(run.transfer)  # frees what was cached before they were
        else:
            self._cache._update(run.transfer)
            return self._cache
        return None

    def why_no_cache(self) -> str | None:
        if self.loader.transform is not None:
            return "the loader's transform needs the features on the host"
        return None

    def cacheable(self) -> list[tuple[Key, Column]]:
        if self.loader.transform is not None:
            return []
        columns = Layout(self.loader, None).columns.items()
        return [(k, c) for (k, n), c in columns if is_cacheable(c) and not {k, n} & self._keep]

    def visits(self) -> dict[Key, np.ndarray]:
        return expected_visits(self.loader, self._stock)

    def why_no_resume(self) -> str | None:
        return "its sampler draws from generators that cannot be saved. Pass fast_sampling=True"


def _on_host(transform: Any, item: Item) -> Item:
    item.value = item.value.open()
    if transform is not None:
        item.value = item.timed("source", transform, item.value)
    return item
