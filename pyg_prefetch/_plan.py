"""How an epoch runs. `make_plan` is the only place that chooses, and it changes nothing.

Each path is a chain of steps. Read one from top to bottom to follow a batch.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch_geometric.typing
from torch_geometric import sampler as pyg

from ._assembly import assembler as build
from ._assembly.adjacency import adjacency
from ._assembly.assembler import Builder, WithLayout, guarded
from ._collate.facts import CollateFacts, collate_facts
from ._collate.stages import CollateStages
from ._compat.dataloaders import has_state
from ._compat.ranks import local_ranks
from ._compat.sharing import guard_pickling
from ._engines.pyg import Hook, Output
from ._features.cached import cached, is_cacheable
from ._features.dense import dense, selected
from ._features.feature import Kind
from ._features.live import live
from ._features.on_device import on_device
from ._graph.attributes import attributes_of, is_beyond_pyg, is_small, moves_itself
from ._graph.indices import may_use_globals
from ._graph.loaders import GraphLoader, is_plain
from ._graph.on_device import DeviceSampling, why_not_on_device
from ._graph.padded import Padder, why_no_padding
from ._graph.sample import Sample, Seeds, Task
from ._graph.sampling import EdgeOrder, HostSampling
from ._graph.sources import Tasks, open_outputs
from ._graph.stores import is_remote
from ._kept import Kept
from ._options import Options
from ._ordinary import Batches
from ._pipeline.cores import usable_cores
from ._pipeline.steps import Epoch, Place, Steps
from ._samplers.neighbor import NeighborSampler, is_users_own, modes_of, refusal_for
from ._state import Resumable
from ._stats import Advice, Stats, add
from ._transfer import memory
from ._transfer.streams import WORTH_A_THREAD, StreamTransfer, Unpacked, UrgentTransfer
from ._transfer.transfer import Shipment, Transfer
from ._transfer.tree import detached_copy

CALLER, POOL, HAND_OVER = Place

# Past this, memory bandwidth is the limit, and each thread adds a batch in flight.
_MOST_THREADS = 8


class Request(NamedTuple):
    loader: Any
    options: Options
    transfer: Transfer
    kept: Kept
    mover: Callable[[object], object] | None  # a subclass's `non_blocking_transfer`
    declined: str = ""  # what the set-up of an earlier plan for this epoch has run into


@dataclass(frozen=True)
class Plan:
    stats: Stats  # says which way was chosen, and why
    source: Callable[[bool], Epoch[Any]]  # is told whether the epoch is read ahead into
    steps: Steps[object]
    resumable: Resumable | str  # or why not
    call: Callable[[Any], object]  # the host batch of some indices
    setup: list[Callable[[], object]] = field(default_factory=list)  # runs before the source opens
    background_depth: int = 0  # batches that a thread of their own reads ahead
    warnings: dict[str, str] = field(default_factory=dict)  # each topic's is given once


def make_plan(request: Request) -> Plan:
    plan, engine, graph = _host_plan(request), request.options.engine, request.kept.graph
    transfer = request.transfer
    if request.options.pad and (refusal := _why_not_padded(request, plan)):
        raise ValueError(f"pad=True cannot apply: {refusal}")
    if engine == "device" and not isinstance(transfer, StreamTransfer):
        plan.warnings["engine"] = (
            f"engine='device' needs a GPU, so on {transfer.device} the host samples"
        )
    if engine == "host" or not isinstance(transfer, StreamTransfer):
        return plan
    reason = _why_not_device(request, plan)
    if graph and not reason:
        return _device_engine(request, graph, transfer)
    has_failed = bool(request.declined and request.kept.device_engine.failure)
    if engine == "device":
        error = RuntimeError if has_failed else ValueError
        raise error(f"engine='device' cannot apply: {reason}")
    if plan.stats.path == "graph":
        plan.stats.reason = reason
    if has_failed:
        plan.warnings["engine"] = f"The host engine takes over: {reason}"
    return plan


def _why_not_padded(request: Request, host_plan: Plan) -> str | None:
    graph, facts = request.kept.graph, collate_facts(request.loader)
    if graph is not None:
        return _why_not_keyed(graph, host_plan) or why_no_padding(graph)
    if facts is None:
        return "it needs PyG's DataLoader, or one of PyG's node or link loaders"
    if host_plan.stats.path != "collate":
        return f"the loader takes the ordinary path, as {host_plan.stats.reason}"
    if facts.batch_size is None:
        return "the loader's batch_sampler has no batch_size, which fixes the number of graphs"
    return None


def _why_not_keyed(graph: GraphLoader | None, host_plan: Plan) -> str:
    """Padding and the device engine both need the built-in sampler's tasks."""
    if graph is None:
        return "it needs one of PyG's node or link loaders"
    if isinstance(host_plan.resumable, Tasks):
        return ""
    if obstacle := graph.obstacle():
        return f"{obstacle}. It needs PyG's unchanged loader"
    if isinstance(graph.sampler, NeighborSampler) and graph.loader.num_workers:
        return "the loader's workers run its sampler. Pass fast_sampling=True, or num_workers=0"
    return "it needs the built-in sampler. Pass fast_sampling=True"


def _host_plan(request: Request) -> Plan:
    loader, options, graph = request.loader, request.options, request.kept.graph
    if graph is None:
        reason = f"{type(loader).__name__} is not a PyG node or link loader"
        if options.fast_sampling:
            raise ValueError(f"fast_sampling=True cannot apply: {reason}")
        facts = collate_facts(loader)
        if facts is not None and not (reason := _why_not_collated(facts, request.declined)):
            return _collate_path(request, facts)
        return _ordinary(request, lambda: loader, reason)

    sampler = graph.sampler
    swaps, is_ours = (
        _swaps_sampler(sampler, options.fast_sampling),
        is_plain(sampler, NeighborSampler),
    )
    # In workers a sampler of the user's own choosing must keep drawing from their generators.
    in_own_workers = loader.num_workers and is_users_own(sampler) and not options.fast_sampling
    is_keyed = swaps or (is_ours and not in_own_workers)
    if obstacle := graph.obstacle():
        return _whole_batches(request, graph, swaps, obstacle)
    is_light = request.transfer.device.type == "cpu" and options.num_threads is None
    is_light = is_light and not loader.num_workers and is_small(loader.data)
    threads = 0 if is_light else default_threads(request)
    if is_keyed:
        return _graph_path(request, graph, _host_engine, threads, options.depth or max(1, threads))
    if _in_workers(loader, loader.transform):
        reason = "the loader's transform needs the features in its workers"
        return _whole_batches(request, graph, False, reason)
    if is_remote(loader.data) and _in_workers(loader, loader.data):
        return _whole_batches(request, graph, False, "its workers read the FeatureStore")
    if is_light and not is_beyond_pyg(loader.data):
        reason = "on the CPU, a graph this small gains nothing from threads"
        plan = _whole_batches(request, graph, False, reason)
        return replace(plan, warnings=_cache_warning(request, _why_no_cache(request)))
    # Without workers, the caller's thread samples more slowly than one thread gathers.
    depth = options.depth or max(1, min(threads, loader.num_workers))
    return _graph_path(request, graph, _pyg_engine, threads, depth)


def _swaps_sampler(sampler: Any, fast_sampling: bool | None) -> bool:
    if not is_plain(sampler, pyg.NeighborSampler):
        if fast_sampling and not is_plain(sampler, NeighborSampler):
            raise ValueError(
                f"fast_sampling=True cannot apply: the loader's {type(sampler).__name__} is not "
                "PyG's unchanged NeighborSampler"
            )
        return False
    modes, installed = set(modes_of(sampler)), torch_geometric.typing
    works = installed.WITH_PYG_LIB and "induced" not in modes
    works = works or (installed.WITH_TORCH_SPARSE and not modes & {"disjoint", "weighted"})
    if fast_sampling is False or (fast_sampling is None and works):
        return False
    if refusal := refusal_for(sampler):
        raise ValueError(refusal) if fast_sampling else ImportError(refusal)
    return True


def default_threads(request: Request) -> int:
    if request.options.num_threads is not None:
        return request.options.num_threads
    share = usable_cores() / local_ranks(request.transfer.device)
    return max(1, min(int(share), _MOST_THREADS))


def _in_workers(loader: Any, code: object) -> bool:
    """Whether the bare loader would run this `code` of the user's in a worker."""
    return code is not None and bool(loader.num_workers and loader.filter_per_worker)


def _hooks(loader: Any) -> tuple[Hook | None, Hook | None]:
    """`transform_sampler_output`, as it runs in the workers or on the caller's thread."""
    hook = loader.transform_sampler_output
    return (hook, None) if _in_workers(loader, hook) else (None, hook)


# The ordinary path


def _ordinary(request: Request, iterable: Callable[[], Any], reason: str) -> Plan:
    loader, options, transfer = request[:3]
    depth, source = options.depth or 1, Batches(loader, iterable, request.kept.counter)
    on_gpu, threads = isinstance(transfer, StreamTransfer), default_threads(request)
    stats = Stats("ordinary", reason, "", options.background, threads, advice=Advice(on_gpu))
    no_resume = (
        f"{type(loader).__name__} has no state_dict, and takes the ordinary path ({reason}). "
        "Use torchdata's StatefulDataLoader, or a node or link loader with fast_sampling=True"
    )
    return Plan(
        stats,
        source.open_ahead if options.background or on_gpu else source.open,
        _from_host_batches(request, stats, Steps[object](), depth),
        source if has_state(loader) else no_resume,
        lambda indices: iterable()(indices),
        background_depth=depth * options.background,
        warnings=_cache_warning(request, f"the loader takes the ordinary path ({reason})"),
    )


def _whole_batches(request: Request, graph: GraphLoader, swaps: bool, reason: str) -> Plan:
    """A node or link loader that makes its batches itself."""
    plan = _ordinary(request, graph.with_built_in if swaps else graph.with_own_sampler, reason)
    plan.stats.sampler = "built-in" if swaps else _sampler_name(graph.sampler)
    return replace(
        plan, setup=[graph.check] if swaps else [graph.check_leniently, graph.check_for_pyg]
    )


def _sampler_name(sampler: object) -> str:
    if isinstance(sampler, NeighborSampler):
        return "built-in"
    return "PyG" if type(sampler).__module__.startswith("torch_geometric.") else "custom"


def _from_host_batches(
    request: Request, stats: Stats, batches: Steps[object], depth: int
) -> Steps[object]:
    options, transfer, mover = request.options, request.transfer, request.mover
    if options.background or not isinstance(transfer, StreamTransfer):
        depth = 0
    if mover is not None:
        sent = batches.then("staging", lambda batch: transfer.run(partial(mover, batch)), CALLER)
    elif isinstance(transfer, StreamTransfer):
        sent = batches.then("staging", transfer.unpack, CALLER).then("staging", transfer.send, POOL)
    elif transfer.device.type != "cpu":
        sent = batches.then("staging", transfer.move, CALLER)
    elif options.transform is not None:  # which may assign to the loader's own batch
        sent = batches.then("", lambda batch: Shipment(partial(detached_copy, batch)), CALLER)
    else:
        return batches
    # Serial, because a loader may refill one buffer for every batch.
    return _handed_over(request, stats, sent.ahead(depth, serial=True, is_heavy=Unpacked.is_heavy))


def _handed_over(request: Request, stats: Stats, sent: Steps[Shipment]) -> Steps[object]:
    transfer, transform = request.transfer, request.options.transform

    def apply(shipment: Shipment) -> Shipment:
        assert transform is not None
        result = transfer.run(lambda: transform(transfer.receive(shipment)))
        result.include(shipment)
        return result

    def deliver(shipment: Shipment) -> object:
        add(stats, shipment.counts)
        return transfer.hand_over(shipment)

    if transform is not None and request.options.background:
        sent = sent.then("transform", apply, CALLER)
    if isinstance(transfer, StreamTransfer):
        sent = sent.then("throttle", transfer.throttle, HAND_OVER)
    if transform is not None and not request.options.background:
        sent = sent.then("transform", apply, HAND_OVER)
    return sent.then("", deliver, HAND_OVER)


# The collate path


def _why_not_collated(facts: CollateFacts, declined: str) -> str:
    remedy = "Use pack(dataset), or num_workers=0"
    if facts.customisation:
        return facts.customisation
    if facts.num_workers and facts.items_from == "code":
        return f"the loader's workers run the data set's code or its transform. {remedy}"
    return declined and f"{declined}, so the loader's workers are needed. Pass num_workers=0"


def _collate_path(request: Request, facts: CollateFacts) -> Plan:
    loader, options, transfer, kept = request[:4]
    gpu = transfer if isinstance(transfer, StreamTransfer) else None
    # On the CPU, threads only stand in for the workers that the loader asks for.
    is_heavy = facts.estimated_batch_bytes >= WORTH_A_THREAD and bool(gpu or loader.num_workers)
    threads, last = default_threads(request), int(options.background or gpu is not None)
    depth = options.depth or (max(1, min(threads, loader.num_workers)) + last if is_heavy else 1)
    advice = Advice(gpu is not None, reads_items=facts.items_from == "code")
    stats = Stats("collate", "", "", options.background, threads, advice=advice)
    allocate = gpu.allocate if gpu and is_heavy else partial(kept.recycler.allocate, depth + 2)
    stages = CollateStages(loader, facts, kept.collate, allocate, stats)
    setup: list[Callable[[], object]] = [stages.set_up]
    items = Steps[Any]().then("source", stages.read, CALLER)
    selected = items.then("gathering", stages.select, CALLER)
    if is_heavy or (options.background and facts.items_from != "code"):
        selected, setup = selected.then("", stages.hold, CALLER), [*setup, guard_pickling]
    batches = selected.then("gathering", stages.join, POOL if is_heavy else CALLER)
    if is_heavy:
        batches, depth = batches.ahead(depth - last), last
    if options.pad:
        batches = batches.then("gathering", stages.pad, CALLER)
        setup.append(stages.set_up_padding)
    return Plan(
        stats,
        lambda follows: kept.collate.indices.open(options.background),
        _from_host_batches(request, stats, batches, depth),
        kept.collate.indices,
        loader,
        setup,
        depth * options.background,
        _cache_warning(request, "the loader takes the collate path"),
    )


# The graph path


class _Sampling(NamedTuple):
    """An engine's part of a plan."""

    name: str
    sampler: Callable[[], object]
    source: Callable[[bool], Epoch[Any]]
    samples: Steps[WithLayout[Sample]]
    setup: list[Callable[[], object]]
    resumable: Resumable | str
    in_lockstep: bool  # whether reading ahead would reorder the draws of the user's code
    tips: tuple[str, ...]


_Engine = Callable[[Request, GraphLoader, Builder, memory.Allocate], _Sampling]


def _graph_path(
    request: Request, graph: GraphLoader, engine: _Engine, threads: int, depth: int
) -> Plan:
    loader, options, transfer, kept = request[:4]
    gpu = transfer if isinstance(transfer, StreamTransfer) else None
    is_direct = _is_direct(request)
    # In flight, in use, and the one that the loop has yet to drop.
    allocate = gpu.allocate if gpu else partial(kept.recycler.allocate, depth + 2)
    kinds: list[Kind] = [adjacency, dense, live]
    if not (threads or options.num_threads == 0 or options.background):  # a small graph on the CPU
        kinds.insert(0, selected)
    setup: list[Callable[[], object]] = [guard_pickling] if threads or options.background else []
    if kept.cache and gpu and is_direct:
        kinds.insert(0, partial(cached, kept.cache, gpu))
        setup.append(partial(kept.cache.update, gpu))
    builder = Builder(graph, kinds, allocate)
    sampling = engine(request, graph, builder, allocate)
    is_uniform = not (isinstance(graph.sampler, pyg.HGTSampler) or modes_of(graph.sampler))
    tips = sampling.tips + ("the device engine",) * bool(gpu and is_uniform and not options.engine)
    advice = Advice(gpu is not None, tips)
    stats = Stats("graph", "", sampling.name, options.background, threads, advice=advice)
    stats.engine = "host"

    # The queues share the depth, so that together they never exceed it.
    last = int(options.background or bool(gpu and not is_direct))
    depth = 0 if sampling.in_lockstep or not (threads or gpu) else depth - last
    samples = sampling.samples
    pad: build.Pad = build.unpadded
    if options.pad:
        padder = Padder(graph, kept.ladder)
        pad, setup = padder.pad, [*setup, padder.open]
        samples = samples.then("gathering", guarded(partial(pad, allocate)), POOL)
    drafts = samples.then("gathering", builder.gather, POOL)
    if not is_direct:
        batches = drafts.ahead(depth).then("gathering", partial(_finish, stats), CALLER)
        if loader.transform is not None:
            batches = batches.then("source", loader.transform, CALLER)
        steps = _from_host_batches(request, stats, batches, last)
    elif gpu:
        sent = drafts.then("staging", partial(build.send, gpu), POOL)
        steps = _handed_over(request, stats, sent.ahead(depth))
    else:
        steps = _handed_over(request, stats, drafts.then("", build.stay, POOL).ahead(depth))
    call = partial(build.batch_of, graph, sampling.sampler, pad)
    setup = [*sampling.setup, *setup, builder.open]
    ahead, warnings = int(options.background), _cache_warning(request, _why_no_cache(request))
    return Plan(stats, sampling.source, steps, sampling.resumable, call, setup, ahead, warnings)


def _finish(stats: Stats, draft: build.Draft) -> object:
    add(stats, build.counts_of(draft))
    return build.finish(draft)


def _is_direct(request: Request) -> bool:
    """Whether rows can go straight to the device, as nothing needs the whole batch on the host."""
    loader, transfer, mover = request.loader, request.transfer, request.mover
    if loader.transform is not None or mover is not None or is_remote(loader.data):
        return False
    if isinstance(transfer, StreamTransfer):
        return not moves_itself(loader.data)
    return transfer.device.type == "cpu"


def _cache_warning(request: Request, reason: str) -> dict[str, str]:
    message = f"feature_cache has no effect: {reason}"
    return {"feature_cache": message} if reason and request.kept.cache else {}


def _why_no_cache(request: Request) -> str:
    loader, _, transfer, kept = request[:4]
    if loader.transform is not None:
        return "the loader's transform needs the features on the host"
    if kept.cache is None or transfer.device.type == "cpu":
        return ""
    if not _is_direct(request):
        return "the device, a FeatureStore, or a custom type or method needs whole host batches"
    if any(
        a.level == "node" and is_cacheable(a, transfer.keep) for a in attributes_of(loader.data)
    ):
        return ""
    return "all node features are learned, on a device, or kept on the host"


def _host_engine(
    request: Request, graph: GraphLoader, builder: Builder, allocate: memory.Allocate
) -> _Sampling:
    loader, background = request.loader, request.options.background
    (worker_hook, hook), order = _hooks(loader), EdgeOrder(graph, graph.built_in, allocate)
    engine = HostSampling(graph, memory.plain if loader.num_workers else allocate, worker_hook)
    tasks = Tasks(graph, request.kept.counter, isolate=not background)
    source: Callable[[bool], Epoch[Any]] = tasks.open if background else tasks.open_lazily
    in_lockstep = hook is not None or (graph.has_own_negatives and not loader.num_workers)
    setup: list[Callable[[], object]] = [graph.check, engine.open]
    if loader.transform_sampler_output is not None:
        outputs = Steps[Output]()
        if loader.num_workers:
            source = partial(tasks.open_in_workers, engine.output)
        else:
            outputs = Steps[Task]().then("sampling", engine.output, CALLER)
        samples = _from_outputs(outputs, hook, builder, order)
        setup.append(order.open)
    elif loader.num_workers:
        source = partial(tasks.open_in_workers, engine.sample)
        samples = Steps[Sample]().then("", builder.begin, CALLER)
    else:
        begun = Steps[Task]().then("", builder.begin, CALLER)
        samples = begun.then("sampling", guarded(engine.sample), POOL)
    tips = ("num_workers=0, as threads need no shared memory",) if loader.num_workers else ()
    return _Sampling("built-in", graph.built_in, source, samples, setup, tasks, in_lockstep, tips)


def _from_outputs(
    outputs: Steps[Output], hook: Hook | None, builder: Builder, order: EdgeOrder
) -> Steps[WithLayout[Sample]]:
    if hook is not None:
        outputs = outputs.then("source", hook, CALLER)
    begun = outputs.then("", builder.begin, CALLER)
    return begun.then("gathering", guarded(order.of_output), POOL)


def _pyg_engine(
    request: Request, graph: GraphLoader, builder: Builder, allocate: memory.Allocate
) -> _Sampling:
    loader = request.loader
    (worker_hook, hook), order = _hooks(loader), EdgeOrder(graph, lambda: graph.sampler, allocate)
    outputs = Steps[Output]()
    if graph.mislabels_repeats and may_use_globals(loader.batch_sampler) and not worker_hook:
        outputs = outputs.then("", graph.watch_for_repeats, CALLER)
    may_swap = not isinstance(graph.sampler, pyg.HGTSampler) and not refusal_for(graph.sampler)
    swap = "fast_sampling=True" + " with num_workers=0" * bool(loader.num_workers)
    return _Sampling(
        _sampler_name(graph.sampler),
        lambda: graph.sampler,
        partial(open_outputs, graph, worker_hook),
        _from_outputs(outputs, hook, builder, order),
        [graph.check, graph.check_for_pyg, order.open],
        "its sampler draws from generators that cannot be saved. Pass fast_sampling=True",
        in_lockstep=loader.transform is not None and (not loader.num_workers or hook is not None),
        tips=(swap,) if may_swap else ("more num_workers in the loader",),
    )


# The device engine


def _why_not_device(request: Request, host_plan: Plan) -> str:
    """The cause and the remedy, given the way that the host would take."""
    loader, options, transfer, kept = request[:4]
    if (reason := _why_not_keyed(kept.graph, host_plan)) or kept.graph is None:
        return reason
    if options.engine is None and transfer.device.type != "cuda":
        return f"it has never run on {transfer.device.type}. Pass engine='device' to try it"
    if is_remote(loader.data):
        return "a FeatureStore is read on the host"
    if not _is_direct(request) or loader.transform_sampler_output is not None:
        return (
            "the loader's transform or transform_sampler_output, or a custom .to or "
            "non_blocking_transfer, needs the batch on the host. Use the wrapper's transform"
        )
    cache_bytes = kept.cache.max_bytes if kept.cache else 0
    learned = options.engine == "device"  # reading those on the host waits for the step
    return request.declined or why_not_on_device(kept.graph, transfer.keep, cache_bytes, learned)


def _device_engine(request: Request, graph: GraphLoader, transfer: StreamTransfer) -> Plan:
    loader, options, _, kept = request[:4]
    urgent, background = UrgentTransfer(transfer), options.background
    stats = Stats("graph", "", "built-in", background, advice=Advice(True), engine="device")
    host = HostSampling(graph, memory.plain, None)
    tasks, padder = Tasks(graph, kept.counter, not background), Padder(graph, kept.ladder)
    resident = partial(on_device, kept.cache, urgent, lambda: host.engine.graph)
    builder = Builder(graph, [resident, dense, live], urgent.allocate)
    insists = options.engine == "device"
    pad = padder.pad if options.pad else build.unpadded
    engine = DeviceSampling(graph, host, builder, urgent, kept.device_engine, insists, pad, stats)

    source: Callable[[bool], Epoch[Any]] = tasks.open if background else tasks.open_lazily
    seeds = (
        Steps[Task]().then("", builder.begin, CALLER).then("source", guarded(host.seeds), CALLER)
    )
    depth = (options.depth or 2 + background) - background
    if loader.num_workers and (graph.has_own_negatives or loader.worker_init_fn):
        source = partial(tasks.open_in_workers, host.seeds)
        seeds = Steps[Seeds]().then("", builder.begin, CALLER)
    elif graph.has_own_negatives:  # in lockstep, as on the host
        depth = 0
    sent = (
        seeds.then("sampling", engine.start, CALLER)
        .ahead(min(depth, 1))  # so that its sizes are on the host by the time they are needed
        .then("sampling", engine.wait, CALLER)
        .then("gathering", engine.finish, CALLER)
        .ahead(max(depth - 1, 0))
    )
    setup: list[Callable[[], object]] = [graph.check, urgent.open, host.open]
    setup += [partial(kept.cache.update, urgent)] if kept.cache else []
    setup += [padder.open] if options.pad else []
    setup += [guard_pickling] if background else []
    steps, warnings = (
        _handed_over(request, stats, sent),
        _cache_warning(request, _why_no_cache(request)),
    )
    call = partial(build.batch_of, graph, graph.built_in, pad)
    return Plan(stats, source, steps, tasks, call, [*setup, engine.open], int(background), warnings)
