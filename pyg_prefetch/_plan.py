"""How an epoch runs. `make_plan` is the only place that chooses, and it changes nothing.

Each path is a chain of steps. Read one from top to bottom to follow a batch.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch_geometric.typing
from torch_geometric import sampler as pyg

from ._compat.dataloaders import has_state
from ._compat.ranks import local_ranks
from ._compat.sharing import guard_pickling
from ._features.cached import cached, is_cacheable
from ._features.dense import dense
from ._features.feature import Kind
from ._features.live import live
from ._graph import build
from ._graph.attributes import attributes_of, is_small, moves_itself
from ._graph.build import Builder, WithLayout, guarded
from ._graph.loaders import GraphLoader, is_plain
from ._graph.sampler import NeighborSampler, refusal_for
from ._graph.sampling import EdgeOrder, HostSampling, hooked
from ._graph.sources import Tasks, open_outputs
from ._kept import Kept
from ._options import Options
from ._ordinary import Batches
from ._pipeline.cores import usable_cores
from ._pipeline.steps import Epoch, Place, Steps
from ._sampling.pyg import Hook, Output
from ._sampling.sample import Sample, Task
from ._state import Resumable
from ._stats import Stats, add
from ._transfer import memory
from ._transfer.streams import StreamTransfer
from ._transfer.transfer import Shipment, Transfer
from ._transfer.tree import detached_copy

CALLER, POOL, HAND_OVER = Place

# Past this, memory bandwidth is the limit, and each thread adds a batch in flight.
_MOST_THREADS = 8


class Request(NamedTuple):
    loader: Any
    options: Options
    transfer: Transfer
    mover: Callable[[object], object] | None  # a subclass's `non_blocking_transfer`
    kept: Kept


@dataclass(frozen=True)
class Plan:
    stats: Stats  # says which way was chosen, and why
    source: Callable[[bool], Epoch[Any]]  # is told whether the epoch is read ahead into
    steps: Steps[object]
    resumable: Resumable | str  # or why not
    setup: list[Callable[[], None]] = field(default_factory=list)  # runs before the source opens
    background_depth: int = 0  # batches that a thread of their own reads ahead
    no_cache: str = ""  # why a feature cache would have no effect


def make_plan(request: Request) -> Plan:
    loader, options, graph = request.loader, request.options, request.kept.graph
    if graph is None:
        reason = f"{type(loader).__name__} is not a PyG node or link loader"
        if options.fast_sampling:
            raise ValueError(f"fast_sampling=True cannot apply: {reason}")
        return _ordinary(request, lambda: loader, reason)

    swaps = _swaps_sampler(graph.sampler, options.fast_sampling)
    # In workers a sampler of the user's own choosing must keep drawing from their generators.
    is_ours = is_plain(graph.sampler, NeighborSampler)
    is_keyed = swaps or (is_ours and bool(options.fast_sampling or not loader.num_workers))
    if obstacle := graph.obstacle():
        return _ordinary(request, graph.with_built_in if swaps else lambda: loader, obstacle)
    is_light = request.transfer.device.type == "cpu" and options.num_threads is None
    is_light = is_light and not loader.num_workers and is_small(loader.data)
    threads = 0 if is_light else _threads(request)
    if is_keyed:
        return _graph_path(request, graph, _host_engine, threads, options.depth or max(1, threads))
    if _in_workers(loader, loader.transform):
        reason = "the loader's transform needs the features in its workers"
        return _ordinary(request, lambda: loader, reason)
    if is_light:
        reason = "on the CPU, a graph this small gains nothing from threads"
        plan = _ordinary(request, lambda: loader, reason)
        return replace(plan, setup=[graph.check], no_cache=_why_no_cache(request))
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
    has_back_end = torch_geometric.typing.WITH_PYG_LIB or torch_geometric.typing.WITH_TORCH_SPARSE
    if fast_sampling is False or (fast_sampling is None and has_back_end):
        return False
    if refusal := refusal_for(sampler):
        raise ValueError(refusal) if fast_sampling else ImportError(refusal)
    return True


def _threads(request: Request) -> int:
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
    stats = Stats(reason=reason, background=options.background, threads=_threads(request))
    is_ahead = options.background or isinstance(transfer, StreamTransfer)
    no_resume = (
        f"{type(loader).__name__} has no state_dict, and takes the ordinary path ({reason}). "
        "Use torchdata's StatefulDataLoader, or a node or link loader with fast_sampling=True"
    )
    return Plan(
        stats,
        source.open_ahead if is_ahead else source.open,
        _from_host_batches(request, stats, Steps[object](), depth),
        source if has_state(loader) else no_resume,
        background_depth=depth * options.background,
        no_cache=f"the loader takes the ordinary path ({reason})",
    )


def _from_host_batches(
    request: Request, stats: Stats, batches: Steps[object], depth: int
) -> Steps[object]:
    _, options, transfer, mover, _ = request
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
    return _handed_over(request, stats, sent.ahead(depth, serial=True))


def _handed_over(request: Request, stats: Stats, sent: Steps[Shipment]) -> Steps[object]:
    transfer, transform = request.transfer, request.options.transform

    def apply(shipment: Shipment) -> Shipment:
        assert transform is not None
        result = transfer.run(lambda: transform(transfer.receive(shipment)))
        result.include(shipment)
        return result

    def deliver(shipment: Shipment) -> object:
        add(stats, shipment.counts)
        return transfer.receive(shipment)

    if transform is not None and request.options.background:
        sent = sent.then("transform", apply, CALLER)
    if isinstance(transfer, StreamTransfer):
        sent = sent.then("throttle", transfer.throttle, HAND_OVER)
    if transform is not None and not request.options.background:
        sent = sent.then("transform", apply, HAND_OVER)
    return sent.then("", deliver, HAND_OVER)


# The graph path


class _Sampling(NamedTuple):
    """An engine's part of a plan."""

    name: str
    source: Callable[[bool], Epoch[Any]]
    samples: Steps[WithLayout[Sample]]
    setup: list[Callable[[], None]]
    resumable: Resumable | str
    in_lockstep: bool  # whether reading ahead would reorder the draws of the user's code
    remedy: str  # for when sampling is slow


_Engine = Callable[[Request, GraphLoader, Builder, memory.Allocate], _Sampling]


def _graph_path(
    request: Request, graph: GraphLoader, engine: _Engine, threads: int, depth: int
) -> Plan:
    loader, options, transfer, _, kept = request
    gpu = transfer if isinstance(transfer, StreamTransfer) else None
    is_direct = _is_direct(request)
    # In flight, in use, and the one that the loop has yet to drop.
    allocate = gpu.allocate if gpu else partial(kept.recycler.allocate, depth + 2)
    kinds: list[Kind] = [dense, live]
    setup: list[Callable[[], None]] = [guard_pickling] if threads or options.background else []
    if kept.cache and gpu and is_direct:
        kinds.insert(0, partial(cached, kept.cache, gpu))
        setup.append(partial(kept.cache.update, gpu))
    builder = Builder(graph, kinds, allocate)
    sampling = engine(request, graph, builder, allocate)
    remedies = {"sampling": sampling.remedy} if sampling.remedy else {}
    stats = Stats("graph", "", sampling.name, options.background, threads, remedies=remedies)

    # The queues share the depth, so that together they never exceed it.
    last = int(options.background or bool(gpu and not is_direct))
    depth = 0 if sampling.in_lockstep or not (threads or gpu) else depth - last
    drafts = sampling.samples.then("gathering", builder.gather, POOL)
    if not is_direct:
        batches = drafts.ahead(depth).then("gathering", build.finish, CALLER)
        if loader.transform is not None:
            batches = batches.then("source", loader.transform, CALLER)
        steps = _from_host_batches(request, stats, batches, last)
    elif gpu:
        sent = drafts.then("staging", partial(build.send, gpu), POOL)
        steps = _handed_over(request, stats, sent.ahead(depth))
    else:
        steps = _handed_over(request, stats, drafts.then("", build.stay, POOL).ahead(depth))
    setup = [*sampling.setup, *setup, builder.open]
    ahead, no_cache = int(options.background), _why_no_cache(request)
    return Plan(stats, sampling.source, steps, sampling.resumable, setup, ahead, no_cache)


def _is_direct(request: Request) -> bool:
    """Whether rows can go straight to the device, as nothing needs the whole batch on the host."""
    loader, _, transfer, mover, _ = request
    if loader.transform is not None or mover is not None:
        return False
    if isinstance(transfer, StreamTransfer):
        return not moves_itself(loader.data)
    return transfer.device.type == "cpu"


def _why_no_cache(request: Request) -> str:
    loader, _, transfer, _, kept = request
    if loader.transform is not None:
        return "the loader's transform needs the features on the host"
    if kept.cache is None or transfer.device.type == "cpu":
        return ""
    if not _is_direct(request):
        return "the device, or a custom type or method, needs whole host batches"
    if any(
        a.level == "node" and is_cacheable(a, transfer.keep) for a in attributes_of(loader.data)
    ):
        return ""
    return "all node features are learned, on a device, or kept on the host"


def _host_engine(
    request: Request, graph: GraphLoader, builder: Builder, allocate: memory.Allocate
) -> _Sampling:
    loader, background = request.loader, request.options.background
    (worker_hook, hook), order = _hooks(loader), EdgeOrder(graph, allocate)
    engine = HostSampling(graph, memory.plain if loader.num_workers else allocate, worker_hook)
    tasks = Tasks(graph, request.kept.counter, isolate=not background)
    source: Callable[[bool], Epoch[Any]] = tasks.open if background else tasks.open_lazily
    in_lockstep = hook is not None or (graph.has_own_negatives and not loader.num_workers)
    if loader.num_workers or in_lockstep:
        samples = Steps[Sample]()
        if loader.num_workers:
            source = partial(tasks.open_in_workers, engine.sample)
        else:
            samples = Steps[Task]().then("sampling", engine.sample, CALLER)
        if hook is not None:
            samples = samples.then("source", partial(hooked, hook), CALLER)
        begun = samples.then("", builder.begin, CALLER)
    else:
        waiting = Steps[Task]().then("", builder.begin, CALLER)
        begun = waiting.then("sampling", guarded(engine.sample), POOL)
    ordered = begun.then("gathering", guarded(order.of_sample), POOL)
    remedy = "try num_workers=0: threads need no shared memory" if loader.num_workers else ""
    setup = [engine.open, order.open]
    return _Sampling("built-in", source, ordered, setup, tasks, in_lockstep, remedy)


def _pyg_engine(
    request: Request, graph: GraphLoader, builder: Builder, allocate: memory.Allocate
) -> _Sampling:
    loader = request.loader
    (worker_hook, hook), order = _hooks(loader), EdgeOrder(graph, allocate)
    outputs = Steps[Output]() if hook is None else Steps[Output]().then("source", hook, CALLER)
    begun = outputs.then("", builder.begin, CALLER)
    may_swap = hasattr(graph.sampler, "sample_direction") and refusal_for(graph.sampler) is None
    return _Sampling(
        "PyG",
        partial(open_outputs, graph, worker_hook),
        begun.then("gathering", guarded(order.of_output), POOL),
        [graph.check, order.open],
        "its sampler draws from generators that cannot be saved. Pass fast_sampling=True",
        in_lockstep=loader.transform is not None and (not loader.num_workers or hook is not None),
        remedy="try fast_sampling=True" if may_swap else "try more num_workers in the loader",
    )
