"""The graph path with the built-in sampler, which can resume."""

import copy
import zlib
from collections import deque
from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import Tensor
from torch_geometric.sampler import NegativeSampling

from .._item import END, Item
from .._loaders import length_of
from .._source import Epoch, Run
from .._stats import Stats
from .build import Builder, PlainBuilder
from .cache import FeatureCache
from .sampler import NeighborSampler, stand_in
from .sampling import Sampling, seeds_of
from .schedule import Position, Schedule, Task
from .source import GraphSource
from .topology import node_counts


class FastSource(GraphSource):
    """Samples too on the library's threads, or in the loader's workers if it has any."""

    def __init__(self, loader: Any, keep: frozenset[str], cache: FeatureCache | None) -> None:
        super().__init__(loader, keep, cache)
        self._schedule = Schedule(loader)
        self._stand_in: NeighborSampler | None = None

    def _sampler(self) -> NeighborSampler:
        if isinstance(self._stock, NeighborSampler):
            return self._stock
        self._stand_in = stand_in(self._stock, self.loader.data, self._stand_in)
        return self._stand_in

    def new_stats(self) -> Stats:
        stats = Stats(path="graph", sampler="built-in")
        if self.loader.num_workers:
            stats._remedies["sampling"] = "try num_workers=0: threads need no shared memory"
        return stats

    def default_depth(self, threads: int) -> int:
        return max(1, threads)

    def _passes_through(self, run: Run) -> bool:
        return False

    def _in_lockstep(self) -> bool:
        """The user's code around the sampler may draw numbers, so `depth` must not move it."""
        negatives = getattr(self.loader, "neg_sampling", None)
        is_custom = negatives is not None and type(negatives) is not NegativeSampling
        return self._hooks()[1] is not None or (is_custom and not self.loader.num_workers)

    def open(self, run: Run, follows: bool = False) -> Epoch:
        sampler, stats = self._sampler(), self.new_stats()
        resumed = self._schedule.is_resuming
        builder = (
            PlainBuilder(self.loader, sampler) if run.is_light else self._builder(run, sampler)
        )
        draw = partial(self._draw, run, follows, sampler, builder, stats)
        # As in a bare loader, an epoch is drawn by its first `next`, unless others will read it.
        if self.loader.num_workers or run.options.background:
            start, items = draw()
            return Epoch(stats, items, start, resumed)
        return Epoch(stats, (item for _ in [0] for item in draw()[1]), None, resumed)

    def _draw(
        self,
        run: Run,
        follows: bool,
        sampler: NeighborSampler,
        builder: Builder | PlainBuilder,
        stats: Stats,
    ) -> tuple[Any, Iterator[Item]]:
        number = self.epoch_number
        start, tasks = self._schedule.epoch(
            follows, global_keys=sampler is self._stock, isolate=not run.options.background
        )
        samples = self._workers(sampler, keyed=True) if self.loader.num_workers else None
        # Persistent workers serve every iterator of the loader, so their positions are shared.
        positions: deque[Position] = deque() if samples is None else samples.positions
        positions.clear()

        def noted() -> Iterator[Task]:
            for task, position in tasks:
                positions.append(position)
                yield task

        if samples is not None:
            outs = samples.of_tasks(noted(), self._schedule.seed)
            items = self._sampled(outs, builder, stats)
        elif self._in_lockstep():
            items = self._sampled(
                map(Sampling(self.loader, sampler, None), noted()), builder, stats
            )
        else:
            items = _deferred(noted(), Sampling(self.loader, sampler, None), builder, stats)

        def placed(item: Item) -> Item:
            item.position = number, positions.popleft()
            return item

        return (number, start), map(placed, items)

    def why_no_resume(self) -> str | None:
        return None

    def state(self, position: Any) -> tuple[int, Any]:
        number, place = position or (self.epoch_number, None)
        return number, copy.deepcopy({"loader": self._describe(), **self._schedule.state(place)})

    def check(self, state: Any) -> None:
        saved = state.get("loader", {})
        for name, value in self._describe().items():
            if saved.get(name) != value:
                raise ValueError(
                    f"The state does not match this loader: its {name} is "
                    f"{saved.get(name)!r}, but the loader's is {value!r}"
                )
        self._schedule.check(state)

    def load(self, state: Any) -> None:
        self._schedule.load(copy.deepcopy(state))

    def close(self) -> None:
        super().close()
        self._stand_in = None  # and with it the scratch space

    def _describe(self) -> dict[str, Any]:
        """What must be the same for a saved position to mean the same batches."""
        loader, sampler = self.loader, self._sampler()
        rows = [row for _, row in sampler._core.topology.csc.values()]
        negatives = getattr(loader, "neg_sampling", None)
        return {
            "node count": list(node_counts(loader.data).values()),
            "edge count": [len(row) for row in rows],
            "edge checksum": _checksum(rows),
            "seed count": len(loader.dataset),
            "seed checksum": _checksum([ids for _, ids in seeds_of(loader.input_data)]),
            "batch_size": loader.batch_size,
            "length": length_of(loader),
            "sampler": type(loader.sampler).__name__,
            "num_neighbors": sampler._fanouts.tolist(),
            "replace": bool(sampler.replace),
            "subgraph_type": getattr(sampler.subgraph_type, "value", sampler.subgraph_type),
            "neg_sampling": negatives and [negatives.mode.value, float(negatives.amount)],
        }


def _checksum(arrays: list[Tensor]) -> int:
    """Of a few thousand evenly spaced values from each."""
    return zlib.crc32(repr([ids[:: len(ids) // 2048 + 1].tolist() for ids in arrays]).encode())


def _deferred(
    tasks: Iterator[Task], sampling: Sampling, builder: Builder | PlainBuilder, stats: Stats
) -> Iterator[Item]:
    while True:
        item = Item(stats)
        task = item.timed("source", next, tasks, END)
        if task is END:
            return
        item.value = builder.job(partial(sampling, task))
        yield item
