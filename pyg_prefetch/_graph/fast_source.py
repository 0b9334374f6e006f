"""The graph path with the built-in sampler, which can resume."""

import copy
import zlib
from collections import deque
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from torch_geometric.sampler import NegativeSampling

from .._item import END, Item
from .._loaders import length_of
from .._source import Epoch, Run
from .._stats import Stats
from .build import PlainBuilder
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
        self, run: Run, follows: bool, sampler: NeighborSampler, builder: Any, stats: Stats
    ) -> tuple[Any, Iterator[Item]]:
        number = self.epoch_number
        start, tasks = self._schedule.epoch(
            follows, global_keys=sampler is self._stock, isolate=not run.options.background
        )
        positions: deque[Position] = deque()

        def noted() -> Iterator[Task]:
            for task, position in tasks:
                positions.append(position)
                yield task

        if self.loader.num_workers:
            outs = self._workers(sampler, keyed=True).of_tasks(noted(), self._schedule.seed)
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

    def load(self, state: Any) -> None:
        saved = state.get("loader", {})
        for name, value in self._describe().items():
            if saved.get(name) != value:
                raise ValueError(
                    f"The state does not match this loader: its {name} is "
                    f"{saved.get(name)!r}, but the loader's is {value!r}"
                )
        self._schedule.load(copy.deepcopy(state))

    def _describe(self) -> dict[str, Any]:
        """What must be the same for a saved position to mean the same batches."""
        loader, sampler = self.loader, self._sampler()
        seeds = [ids[:: len(ids) // 4096 + 1].long() for _, ids in seeds_of(loader.input_data)]
        negatives = getattr(loader, "neg_sampling", None)
        return {
            "node count": list(node_counts(loader.data).values()),
            "edge count": [len(row) for _, row in sampler._core.topology.csc.values()],
            "seed count": len(loader.dataset),
            "seed checksum": zlib.crc32(np.concatenate(seeds).data),
            "batch_size": loader.batch_size,
            "length": length_of(loader),
            "sampler": type(loader.sampler).__name__,
            "num_neighbors": sampler._fanouts.tolist(),
            "replace": bool(sampler.replace),
            "subgraph_type": getattr(sampler.subgraph_type, "value", sampler.subgraph_type),
            "neg_sampling": negatives and [negatives.mode.value, float(negatives.amount)],
        }


def _deferred(
    tasks: Iterator[Task], sampling: Sampling, builder: Any, stats: Stats
) -> Iterator[Item]:
    while True:
        item = Item(stats)
        task = item.timed("source", next, tasks, END)
        if task is END:
            return
        item.value = partial(builder.build, partial(sampling, task))
        yield item
