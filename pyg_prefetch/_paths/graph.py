"""The graph path on the host: an engine samples ids, and our features read the rows.

We draw each batch's seed indices and RNG seed, so any thread can sample it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from .._decision import Decision
from .._facts import Facts
from .._internals import allocate_for_process
from .._large_graph.assembler import Assembler, Draft, Pad, counts_of_padding, leave_on_host, send
from .._large_graph.constants import clone_constants
from .._large_graph.features.choice import cached_feature, light_feature, uncached_feature
from .._large_graph.find import find_sampler
from .._large_graph.graph.sample import Task
from .._large_graph.ladder import TRIALS, Ladder
from .._large_graph.layout import ChooseFeature
from .._large_graph.sampler import Sampler
from .._large_graph.trials import epoch_size
from .._large_graph.workers import Bookmark, through_workers
from .._memo import Identity, Memos
from .._order.order import IndexBatch, Position
from .._order.rng import draw_rng_seeds
from .._order.sampled import SampledOrder
from .._prefetch import memory
from .._prefetch.sharing import guard_pickling
from .._prefetch.stages import Ahead, Chain, Epoch, Place, Stage
from .._prefetch.tree import tensors_in
from .._stats import Stats, add
from .context import Context
from .path import Destination, Path, epoch_of


class GraphPath(Path):
    """Samples and gathers on the host, with the engine that the loader's sampler gives."""

    def __init__(
        self,
        context: Context,
        destination: Destination,
        facts: Facts,
        decision: Decision,
        sampler: Sampler,
    ) -> None:
        super().__init__(context, destination, facts, decision)
        self._loaders_sampler = sampler
        self._sampler: Sampler | None = None  # made lazily, as `stand_in` checks the graph

    @property
    def sampler(self) -> Sampler:
        """The sampler that the epoch uses: the loader's own, or ours in place of PyG's.

        Ours stands in unless `fast_sampling=False`.
        """
        if self._sampler is None:
            own = self._loaders_sampler
            self._sampler = own.stand_in() if self.decision.swaps_sampler else own
        return self._sampler

    def open(self, stats: Stats, overlaps_previous: bool) -> tuple[Epoch[Any], Chain]:
        """Checks the inputs, and lists the stages: begin, sample, gather and send."""
        decision, sampler = self.decision, self.sampler
        sampler.validate()
        if decision.threads or decision.background_depth:
            guard_pickling()
        allocate = self.batch_memory()
        make_layout = partial(sampler.layout, self._feature_chooser())
        assembler = Assembler(make_layout, sampler.engine(allocate), allocate, self.padding())

        chain: list[Stage | Ahead] = [Stage("", assembler.begin)]
        chain.append(Stage("sampling", assembler.sample, Place.POOL))
        if not decision.making_depth:  # the user's hook may have changed the graph
            chain.append(Stage("", assembler.renew, Place.POOL))
        chain.append(Stage("gathering", assembler.gather, Place.POOL))
        if self.context.options.transform is not None:
            chain.append(Stage("", partial(clone_constants, self.transfer), Place.POOL))
        return self.open_tasks(overlaps_previous), chain + self._from_drafts(stats)

    def _feature_chooser(self) -> ChooseFeature:
        """The function that picks each attribute's feature. Any cache is filled first."""
        cache = self.context.cache
        if self.decision.uses_cache and cache is not None and self.gpu is not None:
            cache.update(self.gpu)
            return partial(cached_feature, cache, self.gpu)
        return light_feature if self.decision.leaves_gather_to_torch else uncached_feature

    def _from_drafts(self, stats: Stats) -> list[Stage | Ahead]:
        """The stages that take a gathered draft to the user.

        If the decision `is_direct`, its tensors are sent as they are, and become a batch at
        hand-over. Otherwise the batch is finished on the host first, as a loader's transform needs.
        """
        ahead = Ahead(self.decision.making_depth)
        if not self.decision.is_direct:
            place = Place.HAND_OVER if self._graph_needs_one_thread() else Place.CALLER
            finish = Stage("gathering", partial(_host_batch, stats), place)
            chain: list[Stage | Ahead] = [ahead, finish]
            if (transform := self.sampler.transform) is not None:
                chain.append(Stage("source", transform, place))
            return chain + self.from_host_batches(stats, source=transform)
        if self.gpu is None:
            ship = Stage("", leave_on_host, Place.POOL)
        else:
            ship = Stage("staging", partial(send, self.gpu), Place.POOL)
        return [ship, ahead, *self.from_shipments(stats)]

    def _graph_needs_one_thread(self) -> bool:
        """Whether finishing a batch uses a device such as MPS, as part of the graph lies there."""
        if not self.transfer.needs_one_thread:
            return False
        graph = self.sampler.graph
        values = [*graph.edge_indices.values(), *(each.value for each in graph.contents.attributes)]
        return not all(tensor.is_cpu for tensor in tensors_in(values))

    def open_tasks(self, overlaps_previous: bool) -> Epoch[Any]:
        """Opens an epoch whose values are its tasks."""
        order = self.order()
        if self.decision.draws_at_iter:
            start, batches = order.open(overlaps_previous, self.context.options.background)
            return epoch_of(start, map(_positioned_task, batches))
        lazy_start, batches = order.open_lazily(overlaps_previous)
        return epoch_of(lazy_start, map(_positioned_task, batches))

    def order(self) -> SampledOrder:
        """What draws each epoch's indices and RNG seeds."""
        order, facts = self.context.progress.sampled, self.facts.sampler
        assert facts is not None
        order.draws_as_bare = facts.is_users_choice
        return order

    def padding(self) -> Pad | None:
        """The function that pads each sample for `pad=True`, or None without that option.

        Its ladder is chosen from trial batches, and kept until the sampling settings change.
        """
        if not self.decision.pads:
            return None
        sampler = self.sampler
        topology, spec, _ = sampler.neighbor_job()

        def make_ladder() -> Ladder:
            engine, trials = sampler.trial_engine(), []
            for task in sampler.trial_tasks(TRIALS):
                sample = engine.finish(engine.start(task))
                trials.append(sample._replace(node_ids={}, edge_index={}, edge_ids={}, groups={}))
            return Ladder(topology, spec, trials)

        settings = spec._replace(fanouts=spec.fanouts.tobytes())  # type: ignore[arg-type]
        seeds = epoch_size(self.loader).seeds_per_batch, sampler.nodes_per_seed()
        stamp = Identity(topology), settings, seeds
        return self.context.memos.get("padded sizes", stamp, make_ladder).pad

    def position_keeper(self) -> SampledOrder:
        """What saves and loads the epoch position."""
        order = self.order()
        order.description = self.sampler.describe()
        return order

    def batch_function(self) -> Callable[[Any], object]:
        """The function behind `wrapper(indices)`: it makes one host batch on the calling thread."""
        sampler = self.sampler
        sampler.validate()
        make_layout = partial(sampler.layout, light_feature)
        assembler = Assembler(
            make_layout,
            sampler.engine(memory.allocate_pageable),
            memory.allocate_pageable,
            self.padding(),
        )

        def batch_of(indices: Any) -> object:
            if isinstance(indices, torch.Tensor):
                positions = indices.numpy(force=True)
            else:
                positions = np.array(indices, np.int64)
            rng_seed = int(draw_rng_seeds(1)[0])
            batch = assembler.make_batch(Task(positions, rng_seed))
            return batch if sampler.transform is None else sampler.transform(batch)

        return batch_of


class WorkersPath(GraphPath):
    """Has the loader's workers make whole batches of our tasks, so that the epoch can resume."""

    def open(self, stats: Stats, overlaps_previous: bool) -> tuple[Epoch[Any], Chain]:
        """Starts the workers, and lists the stages that move their batches."""
        self.sampler.validate()
        work = _InWorker(self.sampler.whole_batch_copy())
        order = self.order()
        start, batches = order.open(overlaps_previous, self.context.options.background)
        # A position's first part holds the RNGs, which are too large to send with every task.
        tasks = ((position[1:], task) for position, task in map(_positioned_task, batches))
        made = through_workers(self.context.memos, self.loader, work, tasks, order.epoch_rng_seed)

        def positioned(pair: tuple[Bookmark, object]) -> tuple[Position, object]:
            return (start[0], *pair[0]), pair[1]

        return epoch_of(start, map(positioned, made)), self.from_host_batches(stats)


def _positioned_task(batch: IndexBatch) -> tuple[Position, Task]:
    return batch.position, Task(batch.as_array, batch.rng_seed)


class _InWorker:
    """Makes a task's batch in a worker, for a loader that has the built-in sampler."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self._assembler: Assembler | None = None

    def __call__(self, task: Task) -> object:
        if self._assembler is None:
            sampler = find_sampler(self._loader, Memos())
            assert sampler is not None
            make_layout, allocate = partial(sampler.layout, light_feature), allocate_for_process
            self._assembler = Assembler(make_layout, sampler.engine(allocate), allocate)
        batch = self._assembler.make_batch(Task(*task))
        return batch if self._loader.transform is None else self._loader.transform(batch)


def _host_batch(stats: Stats, draft: Draft) -> object:
    """The stage that finishes a draft on the host, for code that needs the batch there."""
    if draft.sample.padding is not None:
        add(stats, counts_of_padding(draft.sample))
    return draft.finish()
