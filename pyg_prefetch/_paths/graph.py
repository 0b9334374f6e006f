"""The graph path on the host: an engine samples ids, and our features read the rows.

If the decision `draws_tasks`, we draw each batch's seed indices and RNG seed, so any thread can
sample it. Otherwise the sampler draws from the global RNGs, as it does in the bare loader.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from .._assembly.assembler import Assembler, Draft, Pad, counts_of_padding, leave_on_host, send
from .._assembly.features import cached_feature, light_feature, uncached_feature
from .._assembly.layout import ChooseFeature
from .._compat.sharing import guard_pickling
from .._decision import Decision
from .._engines.engine import Engine
from .._engines.ladder import TRIALS, Ladder
from .._facts import Facts
from .._graph.processes import in_loaders_order, through_workers
from .._graph.sample import Task
from .._graph.schedule import TaskSource
from .._graph.trials import epoch_size
from .._memo import Identity
from .._pipeline.stages import Ahead, Chain, Epoch, Place, Stage
from .._rng import draw_rng_seeds
from .._samplers.base import Sampler
from .._stats import Stats, add
from .._transfer import memory
from .._transfer.memory import Allocate
from .context import Context
from .path import Destination, Path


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

        Ours stands in with `fast_sampling=True`, or if PyG's has no back end installed.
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
        engine = self._engine(allocate)
        make_layout = partial(sampler.layout, self._feature_chooser())
        assembler = Assembler(make_layout, engine, allocate, self.padding())

        chain: list[Stage | Ahead] = []
        if (check_output := sampler.output_check()) is not None:
            chain.append(Stage("", check_output))
        chain.append(Stage("", assembler.begin))
        place = Place.CALLER if decision.samples_on_caller else Place.POOL
        if decision.draws_tasks and not decision.starts_workers:
            chain.append(Stage("sampling", assembler.sample, place))
        else:
            chain.append(Stage("gathering", assembler.finish_sampling, place))
        if decision.samples_on_caller:  # the user's hook may have changed the graph
            chain.append(Stage("", assembler.renew))
        chain.append(Stage("gathering", assembler.gather, Place.POOL))
        chain += self._from_drafts(stats)

        if decision.draws_tasks:
            return self.open_tasks(overlaps_previous, engine.start), chain
        outputs = in_loaders_order(self.context.memos, self.loader, engine.start)
        return Epoch(outputs, "sampling"), chain

    def _engine(self, allocate: Allocate) -> Engine[Any]:
        """The engine that samples by our tasks, or the one that draws as the bare loader does."""
        if not self.decision.draws_tasks:
            return self.sampler.bare_engine(allocate)
        # What a worker has sampled is copied to this process anyway.
        return self.sampler.engine(
            memory.allocate_pageable if self.decision.starts_workers else allocate
        )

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
            chain: list[Stage | Ahead] = [ahead, Stage("gathering", partial(_host_batch, stats))]
            if (transform := self.sampler.transform) is not None:
                chain.append(Stage("source", transform))
            return chain + self.from_host_batches(stats)
        if self.gpu is None:
            ship = Stage("", leave_on_host, Place.POOL)
        else:
            ship = Stage("staging", partial(send, self.gpu), Place.POOL)
        return [ship, ahead, *self.from_shipments(stats)]

    def open_tasks(
        self, overlaps_previous: bool, in_workers: Callable[[Task], object]
    ) -> Epoch[Any]:
        """Opens an epoch whose values are its tasks.

        If the loader's workers start, they call `in_workers` on each task, and the values are the
        results.
        """
        source = self.position_keeper()
        if self.decision.starts_workers:
            through = partial(through_workers, self.context.memos, self.loader, in_workers)
            return source.open(overlaps_previous, through)
        if self.decision.draws_at_iter:
            return source.open(overlaps_previous)
        return source.open_lazily(overlaps_previous)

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

    def position_keeper(self) -> TaskSource:
        """What saves and loads the epoch position: the object that draws each epoch's tasks."""
        context, facts = self.context, self.facts.sampler
        assert facts is not None
        return TaskSource(
            context.schedule,
            context.counter,
            lambda: self.sampler.describe(),
            draws_as_bare=facts.is_users_choice,
            may_isolate=not context.options.background,
        )

    def batch_function(self) -> Callable[[Any], object]:
        """The function behind `wrapper(indices)`: it makes one host batch on the calling thread."""
        sampler, draws_tasks = self.sampler, self.decision.draws_tasks
        sampler.validate()
        make_layout = partial(sampler.layout, light_feature)
        assembler = Assembler(
            make_layout,
            self._engine(memory.allocate_pageable),
            memory.allocate_pageable,
            self.padding(),
        )

        def batch_of(indices: Any) -> object:
            if isinstance(indices, torch.Tensor):
                positions = indices.numpy(force=True)
            else:
                positions = np.array(indices, np.int64)
            # A built-in sampler draws one number for each batch. PyG's draws for itself.
            rng_seed = int(draw_rng_seeds(1)[0]) if draws_tasks else 0
            batch = assembler.make_batch(Task(positions, rng_seed))
            return batch if sampler.transform is None else sampler.transform(batch)

        return batch_of


def _host_batch(stats: Stats, draft: Draft) -> object:
    """The stage that finishes a draft on the host, for code that needs the batch there."""
    if draft.sample.padding is not None:
        add(stats, counts_of_padding(draft.sample))
    return draft.finish()
