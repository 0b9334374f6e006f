"""The source for loaders that sample from one graph: our threads sample, gather and send."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from .._keys import Slot
from .._memo import fingerprint
from .._order.order import IndexBatch
from .._order.rng import draw_rng_seeds
from .._order.sampled import SampledOrder
from .._prefetch.cloning import clone_batch
from .._prefetch.memory import Allocate, allocate_pageable
from .._prefetch.sharing import guard_pickling
from .._prefetch.streams import StreamTransfer
from .._prefetch.task import Task
from .._prefetch.transfer import Transfer
from .._prefetch.tree import tensors_in
from .._source import WORTH_A_THREAD, Context, Source, Unsupported
from .._stats import padding_counts
from .bare import SamplingLoader
from .features.choice import (
    cache_refusal,
    cached_feature,
    light_feature,
    pad_refusal,
    uncached_feature,
)
from .features.feature import Feature, Rows
from .graph.attribute import Attribute, is_kept
from .graph.sample import Sample
from .ladder import TRIALS, Ladder
from .layout import Gathered, Layout
from .neighbor import Neighbors
from .node_link import NodeLinkSampler, OtherSampler, positions_in
from .sampler import Sampler, description_of, items_at
from .stand_in import PygSampler, StandIn, sampler_of
from .trials import epoch_size, trial_samples

# Below both of these, a graph more or less stays in the CPU's caches. Its rows are copied so fast
# that a batch has to be much larger to gain from a thread.
_SMALL_FEATURE_BYTES, _SMALL_EDGE_COUNT = 64 << 20, 100_000
_WORTH_A_THREAD_IF_SMALL = 16 << 20
_BYTES_PER_EDGE = 24  # for `edge_index` and the edge's id


@dataclass(slots=True)
class Draft:
    """The `work` of a sampled batch's task."""

    drawn: IndexBatch
    layout: Layout  # the one that was current when the task was drawn
    gathered: Gathered | None = None
    queued: Any = None  # the device engine's sampling, between `tasks` and `make`
    has_fetched: bool = False  # whether that engine is copying ids back for `keep_on_host`


def supported_sampler(context: Context) -> Sampler:
    """The sampler with which we can make the loader's batches. Raises `Unsupported` if none can."""
    loader, fast_sampling = context.loader, context.options.fast_sampling
    sampler = sampler_of(loader)
    if sampler is None:
        reason = f"{type(loader).__name__} is not a PyG node or link loader"
        if fast_sampling:
            raise ValueError(f"fast_sampling=True cannot apply: {reason}")
        raise Unsupported(reason)
    if isinstance(sampler, OtherSampler) and fast_sampling:
        name = type(sampler.base_sampler).__name__
        reason = f"the loader's {name} is not PyG's unchanged NeighborSampler"
        raise ValueError(f"fast_sampling=True cannot apply: {getattr(sampler, 'reason', reason)}")
    if isinstance(sampler, PygSampler) and fast_sampling is None and not sampler.has_back_end():
        raise ImportError(f"No installed package can sample for this loader: {sampler.reason}")

    sampler.check_supported()
    if loader.batch_sampler is None:
        raise Unsupported("the loader has batch_size=None")
    if isinstance(sampler, StandIn) and fast_sampling is False:
        raise Unsupported("fast_sampling=False keeps PyG's sampler. Pass fast_sampling=True")
    if keeps_workers(context) and isinstance(sampler, Neighbors) and sampler.draws_as_bare():
        raise Unsupported(
            "the loader's workers run the sampler that it was given. "
            "Pass fast_sampling=True, or num_workers=0"
        )
    return sampler


def keeps_workers(context: Context) -> bool:
    """Whether the loader is PyG's own, with workers that the user has not agreed to do without."""
    may_drop = isinstance(context.loader, SamplingLoader) or context.options.fast_sampling
    return context.loader.num_workers > 0 and not may_drop


def order_of(context: Context, sampler: Sampler) -> SampledOrder:
    order = context.progress.sampled
    order.draws_as_bare = isinstance(sampler, Neighbors) and sampler.draws_as_bare()
    return order


def described_order(context: Context, sampler: Sampler) -> SampledOrder:
    """The order, ready to save or load a position."""
    order = order_of(context, sampler)
    if isinstance(sampler, StandIn):
        sampler.check()
    order.description = description_of(sampler)
    return order


class SampledSource(Source):
    """Each batch has its own RNG seed, so any thread can sample it."""

    path = "graph"

    def __init__(self, context: Context, transfer: Transfer, reason: str) -> None:
        self.sampler = sampler = supported_sampler(context)
        if keeps_workers(context) and not context.options.pad and _workers_run_user_code(sampler):
            raise Unsupported(
                "the loader's workers run a sampler, transform, hook or FeatureStore of yours. "
                "Pass fast_sampling=True to sample on threads"
            )
        super().__init__(context, transfer, reason)
        self.stats.sampler = "built-in"
        if self.options.pad and (why := _why_not_padded(sampler)):
            raise ValueError(f"pad=True cannot apply: {why}")
        self.why_on_host = self._why_whole_on_host()
        self.runs_user_code_late = bool(self.why_on_host)
        self.sender = None if self.why_on_host else self.gpu  # what sends rows as they are gathered
        self._why_no_cache = self.why_on_host
        if self.sender is not None:
            self._why_no_cache = cache_refusal(sampler.attributes(), transfer.keep)
        # A script for the GPU runs quietly on the CPU.
        is_quiet = transfer.device.type == "cpu" and sampler.transform is None
        if context.cache is not None and self._why_no_cache and not is_quiet:
            context.warn_once("feature_cache", f"feature_cache has no effect: {self._why_no_cache}")

    def _why_whole_on_host(self) -> str:
        """Why each batch has to be built on the host before it is moved, if it does."""
        graph, device_type = self.sampler.graph, self.transfer.device.type
        if self.sampler.transform is not None:
            return (
                "the loader's transform needs the batch on the host. "
                "Pass it to the wrapper instead, which applies it on the device"
            )
        if self.transfer.own_move is not None:
            return "the wrapper's own non_blocking_transfer needs the batch on the host"
        if self.gpu is not None or graph.is_behind_user_code:
            return graph.direct_refusal
        return "" if device_type == "cpu" else f"{device_type} has no streams"

    def tasks(self, overlaps_previous: bool) -> Iterator[Task]:
        self.sampler.start_epoch()
        self.pad = self._padding()
        self.set_up()
        if self.stats.threads or self.options.background:
            guard_pickling()
        order, in_background = order_of(self.context, self.sampler), self.options.background
        if in_background or self.loader.num_workers:  # a loader with workers draws in `iter` too
            self.start, batches = order.open(overlaps_previous, in_background)
        else:
            self.start, batches = order.open_lazily(overlaps_previous)
        return map(self._begin, self.read(batches))

    def set_up(self) -> None:
        """Chooses the threads, the look-ahead and the features."""
        options, stats = self.options, self.stats
        is_light = self.transfer.device.type == "cpu" and options.num_threads is None
        is_light = is_light and gains_nothing_from_threads(self.context, self.sampler)
        stats.engine, stats.threads = "host", 0 if is_light else stats.threads
        if (stats.threads or self.gpu) and not self.sampler.runs_user_code:
            self.depth = (options.depth or max(1, stats.threads)) - options.background
        self.allocate = self.recycled_memory() if self.gpu is None else self.gpu.allocate

        choose_feature: Callable[[Attribute], Feature] = uncached_feature
        if self.sender is not None and self.fills_cache(self.sender):
            choose_feature = partial(cached_feature, self.context.cache, self.sender)
        elif is_light and not options.background:
            choose_feature = light_feature
        self.layout = Layout(self.sampler, choose_feature, clones=options.transform is not None)
        stats.remedies = self._remedies()

    def fills_cache(self, transfer: StreamTransfer) -> bool:
        """Brings the `feature_cache` up to date, if there is one that applies."""
        if self.context.cache is None or self._why_no_cache:
            return False
        self.context.cache.update(transfer)
        return True

    def _remedies(self) -> dict[str, str]:
        options, remedies = self.options, {}
        if self.sampler.graph.is_behind_user_code:
            return {}
        if not options.background:
            remedies = dict.fromkeys(("source", "transform"), "background=True")
        if self.sender is not None and not self._why_no_cache:
            remedies |= dict.fromkeys(("gathering", "staging"), "a feature_cache, or a larger one")
        if self.depth and options.depth is None and self.stats.threads + 1 <= self.cores:
            remedies |= dict.fromkeys(("sampling", "gathering"), "more num_threads")
        return remedies

    def _padding(self) -> Callable[[Allocate, Sample], Sample] | None:
        """Chooses padded sizes from trial batches, and keeps them while the settings stay."""
        sampler = self.sampler
        if not (self.options.pad and isinstance(sampler, Neighbors)):
            return None

        def make_ladder() -> Ladder:
            no_ids: Any = {name: {} for name in ("node_ids", "edge_index", "edge_ids", "groups")}
            trials = [sample._replace(**no_ids) for sample in trial_samples(sampler, TRIALS)]
            return Ladder(sampler.topology, sampler.spec, trials)

        settings = sampler.spec._replace(fanouts=sampler.spec.fanouts.tobytes())  # type: ignore[arg-type]
        seeds = epoch_size(self.loader).seeds_per_batch, sampler.inputs.nodes_per_seed
        stamp = fingerprint(sampler.topology), settings, seeds
        return self.context.memos.get("padded sizes", stamp, make_ladder).pad

    def _begin(self, task: Task) -> Task:
        task.position, task.is_heavy = task.work.position, True
        self.layout = layout = self.layout.current()
        task.work = Draft(task.work, layout)
        return task

    def make(self, task: Task) -> None:
        draft = task.work
        with draft.layout.guard.lock():
            items, rng_seed = items_at(self.loader, draft.drawn.as_array), draft.drawn.rng_seed
            sample = task.timed("sampling", self.sampler.sample, items, rng_seed, self.allocate)
        if self.sampler.runs_user_code:  # which may have changed the graph
            self.layout = draft.layout = self.layout.current()
        task.timed("gathering", self.gather, task, sample)
        if self.sender is not None:
            with draft.layout.guard.lock():
                task.timed("staging", self.sender.on_side, self.send, task, self.sender)

    def gather(self, task: Task, sample: Sample) -> None:
        if self.pad is not None:
            sample = self.pad(self.allocate, sample)
            task.counts += _padding_counts(sample)
        task.work.gathered = task.work.layout.gather(sample, self.allocate)

    def send(self, task: Task, transfer: StreamTransfer) -> None:
        """Queues the copies of what was gathered, and puts them in place of the originals."""
        gathered: Gathered = task.work.gathered
        values, rows, keep = gathered.values, gathered.rows, transfer.keep
        value_slots = [slot for slot in values if type(values[slot]) is Tensor]
        row_slots = list(rows)
        if keep:
            value_slots = [slot for slot in value_slots if not is_kept(slot, keep)]
            row_slots = [slot for slot in row_slots if not is_kept(slot, keep)]
        tensors = [values[slot] for slot in value_slots]
        for slot in row_slots:
            tensors += rows[slot].tensors
        distinct = {id(tensor): tensor for tensor in tensors}  # `n_id` may be among the rows' too

        def put_back(copies: list[Tensor]) -> None:
            copy_of = dict(zip(distinct, copies, strict=True))
            for slot in value_slots:
                values[slot] = copy_of[id(values[slot])]
                if values[slot].is_cpu:
                    gathered.unsent.append(slot)
            for slot in row_slots:
                read = rows[slot]
                parts = [copy_of[id(tensor)] for tensor in read.tensors]
                if read.merge is not None:
                    parts = [read.merge(parts)]
                    task.allocations += parts
                rows[slot] = Rows(parts, ids=read.ids)
                task.counts += read.counts

        transfer.send_here(task, list(distinct.values()), then=put_back)

    def finish(self, task: Task) -> object:
        self.layout = layout = self.layout.current()
        gathered, transform = task.work.gathered, self.sampler.transform
        if not self.why_on_host:
            return layout.build(gathered, None if self.sender is None else self._move)
        batch: object = task.timed("gathering", layout.build, gathered)
        if transform is None:
            return batch
        ours = {} if self.options.transform else {id(each): each for each in tensors_in(batch)}
        batch = task.timed("source", transform, batch)
        if self.gpu is None and not (self.options.background or self.options.transform):
            return batch
        # It may refill the tensors that it has added, and keep any that the wrapper's would edit.
        return task.timed("staging", clone_batch, batch, lambda tensor: id(tensor) in ours)

    def _move(self, slot: Slot, value: object) -> object:
        assert self.sender is not None
        return value if is_kept(slot, self.sender.keep) else self.sender.move_late(value)

    def remake_if_edited(self, task: Task) -> Task | None:
        gathered = task.work.gathered
        layout = self.layout.current()
        if gathered.layout is layout and gathered.versions == layout.versions():
            return None
        return self._begin(Task(self, task.work.drawn))

    def resumable_or_reason(self) -> SampledOrder:
        return described_order(self.context, self.sampler)

    def batch_of(self, index: Any) -> object:
        sampler = self.sampler
        sampler.check()
        pad, rng_seed = self._padding(), int(draw_rng_seeds(1)[0])
        sample = sampler.sample(
            items_at(self.loader, positions_in(index)), rng_seed, allocate_pageable
        )
        if pad is not None:
            sample = pad(allocate_pageable, sample)
        batch = Layout(sampler).host_batch(sample, allocate_pageable)
        return batch if sampler.transform is None else sampler.transform(batch)


def gains_nothing_from_threads(context: Context, sampler: Sampler) -> bool:
    """Whether a trial batch is so small that making it costs less than the trip to a thread."""
    graph = sampler.graph
    if graph.is_behind_user_code:
        return False

    def counts() -> list[tuple[int, int]]:
        samples = trial_samples(sampler, 1)
        return [(_total(each.node_ids), _total(each.edge_index) // 2) for each in samples]

    all_nodes, all_edges = sum(graph.node_counts.values()), sum(graph.edge_counts.values())
    node_bytes, edge_bytes = graph.feature_bytes
    per_node, per_edge = node_bytes / max(1, all_nodes), edge_bytes / max(1, all_edges)
    trials = context.memos.get("batch size", sampler.describe(), counts)
    size = sum(nodes * per_node + edges * (per_edge + _BYTES_PER_EDGE) for nodes, edges in trials)
    is_small = all_edges < _SMALL_EDGE_COUNT and node_bytes + edge_bytes < _SMALL_FEATURE_BYTES
    return size < (_WORTH_A_THREAD_IF_SMALL if is_small else WORTH_A_THREAD)


def _total(tensors: dict[Any, Tensor]) -> int:
    return sum(tensor.numel() for tensor in tensors.values())


def _workers_run_user_code(sampler: Sampler) -> bool:
    assert isinstance(sampler, NodeLinkSampler)
    loader = sampler.loader
    has_code = loader.transform is not None or loader.transform_sampler_output is not None
    has_code = has_code or sampler.graph.is_behind_user_code
    return sampler.is_users_choice() or bool(has_code and loader.filter_per_worker)


def _why_not_padded(sampler: Sampler) -> str:
    if not isinstance(sampler, Neighbors):
        return f"{type(sampler.loader).__name__}'s subgraphs have no counts per hop"
    for mode in {"induced", "bidirectional"} & set(sampler.modes):
        return f"{mode} subgraphs have no counts per hop"
    return pad_refusal(sampler.graph)


def _padding_counts(sample: Sample) -> list[tuple[str, object]]:
    assert sample.padding is not None
    padded = entries = 0
    for gaps in (*sample.padding.nodes.values(), *sample.padding.edges.values()):
        padded += sum([length for _, length in gaps.spans])
        entries += gaps.mask.shape[0]
    seeds = sample.metadata[0].shape[0]  # a short last batch has a shorter `input_id`
    return padding_counts((sample.padding.size, seeds), padded, entries)
