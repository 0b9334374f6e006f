"""Starts an epoch: gathers the facts, asks for the decision, and opens the path that it names."""

import torch
from torch.utils.data import DataLoader, IterableDataset

from .._advice import remedies_for
from .._callers import warn
from .._dataloaders import has_state
from .._decision import decide
from .._facts import DeviceFacts, Facts, GraphFacts, LoaderFacts
from .._internals import profiler
from .._large_graph.features.choice import cache_refusal, device_refusal, pad_refusal
from .._large_graph.find import find_sampler
from .._large_graph.graph.view import GraphView
from .._large_graph.sampler import Sampler
from .._prefetch import cores
from .._prefetch import device as devices
from .._prefetch.pipeline import Route, RoutedEpoch
from .._prefetch.streams import StreamTransfer
from .._prefetch.transfer import Transfer
from .._ranks import local_ranks
from .._refusal import Obstacle, ObstacleError
from .._small_graphs.facts import collate_facts
from .._stats import Advice, Stats
from .collate import CollatePath
from .context import Context
from .graph import GraphPath, WorkersPath
from .on_device import DeviceGraphPath
from .ordinary import OrdinaryPath
from .path import Destination, Path

# Below both of these, a graph more or less stays in the CPU's caches.
_SMALL_FEATURE_BYTES, _SMALL_EDGE_COUNT = 64 << 20, 100_000


def choose_path(
    context: Context, destination: Destination, obstacle: Obstacle | None = None
) -> Path:
    """The path that an epoch would take now. Raises if an option cannot apply."""
    sampler = find_sampler(context.loader, context.memos)
    facts = _gather_facts(context, destination, sampler, obstacle or context.failure)
    decision = decide(facts)
    arguments = context, destination, facts, decision
    if decision.path == "collate":
        return CollatePath(*arguments)
    if decision.path == "ordinary" and decision.draws_tasks and sampler is not None:
        return WorkersPath(*arguments, sampler)
    if decision.path == "ordinary" or sampler is None:
        return OrdinaryPath(*arguments, sampler)
    path_class = DeviceGraphPath if decision.engine == "device" else GraphPath
    return path_class(*arguments, sampler)


def open_epoch(
    context: Context, destination: Destination, overlaps_previous: bool
) -> tuple[Path, RoutedEpoch]:
    """Sets the next epoch up, and returns its path and its values with their `Route` (stages).

    If the set-up meets an obstacle, it decides again with that as one more fact.
    `overlaps_previous` says that the epoch before is still in use, as in `cycle()`.
    """
    obstacle = None
    while True:
        path = choose_path(context, destination, obstacle)
        stats = announce(path)
        try:
            epoch, chain = path.open(stats, overlaps_previous)
        except ObstacleError as error:
            obstacle = error.obstacle
            if obstacle.is_failure:
                context.failure = obstacle  # so that later epochs do not try again
        else:
            if (sampler := getattr(path, "sampler", None)) is not None:
                sampler.advise()
            return path, RoutedEpoch(epoch, Route(chain, stats, profiler))


def announce(path: Path) -> Stats:
    """Gives the decision's warnings, once for a wrapper. Returns new `Stats` that report it."""
    decision, facts, warned_of = path.decision, path.facts, path.context.warned_of
    for option, message in decision.warnings:
        if option not in warned_of:
            warned_of.add(option)
            warn(message)
    remedies = {
        timer: [remedy.value for remedy in found]
        for timer, found in remedies_for(facts, decision).items()
    }
    return Stats(
        decision.path,
        decision.reason,
        decision.sampler,
        facts.options.background,
        decision.threads,
        engine=decision.engine,
        advice=Advice(facts.device.has_streams, remedies),
    )


def _gather_facts(
    context: Context, destination: Destination, sampler: Sampler | None, obstacle: Obstacle | None
) -> Facts:
    """All that `decide` needs to know about a wrapper, as it stands now."""
    device, loader = _device_facts(destination.transfer), _loader_facts(context, destination)
    if sampler is None:
        collate = collate_facts(context.loader)
        return Facts(context.options, device, loader, collate=collate, obstacle=obstacle)
    sampler_facts, graph = sampler.facts(), GraphFacts()
    if sampler_facts.path_refusal is None:  # otherwise the graph may mean anything to the loader
        graph = _graph_facts(context, device, sampler.graph)
    return Facts(context.options, device, loader, sampler_facts, graph, obstacle=obstacle)


def _device_facts(transfer: Transfer) -> DeviceFacts:
    """The facts about the device that `transfer` goes to. It is not touched."""
    has_streams = isinstance(transfer, StreamTransfer)
    return DeviceFacts(
        transfer.device.type,
        has_streams,
        has_triton=has_streams and devices.has_triton(),
        is_rocm=torch.version.hip is not None,
        cores=cores.usable_cores() / local_ranks(transfer.device),
    )


def _loader_facts(context: Context, destination: Destination) -> LoaderFacts:
    """The facts that any loader has, whatever its class."""
    loader = context.loader
    # Some subclasses of `DataLoader`, such as our wrapper, never call its constructor.
    settings = vars(loader) if isinstance(loader, DataLoader) else {}
    is_streamed = isinstance(settings.get("dataset"), IterableDataset)
    return LoaderFacts(
        type(loader).__name__,
        can_use_workers="num_workers" in settings and not is_streamed,
        num_workers=settings.get("num_workers", 0),
        has_persistent_workers=bool(settings.get("persistent_workers")),
        has_worker_init_fn=settings.get("worker_init_fn") is not None,
        has_state=has_state(loader),
        has_cache=context.cache is not None,
        has_own_transfer=destination.own_move is not None,
    )


def _graph_facts(context: Context, device: DeviceFacts, graph: GraphView) -> GraphFacts:
    """The facts about a graph. Those that the device and the options make moot are left out."""
    options, attributes = context.options, graph.contents.attributes
    is_small = False
    if device.type == "cpu" and not graph.is_behind_user_code:
        has_few_edges = sum(graph.edge_counts.values()) < _SMALL_EDGE_COUNT
        is_small = has_few_edges and sum(graph.feature_bytes) < _SMALL_FEATURE_BYTES
    on_device = on_cache = None
    if device.has_streams:
        on_cache = cache_refusal(attributes, options.keep_on_host)
    if device.has_streams and options.engine != "host":
        cache_bytes = 0 if context.cache is None else context.cache.max_bytes
        on_device = device_refusal(
            graph, options.keep_on_host, cache_bytes, options.engine == "device"
        )
    return GraphFacts(
        is_small,
        graph.is_behind_user_code,
        graph.direct_refusal,
        pad_refusal(graph) if options.pad else None,
        on_device,
        on_cache,
    )
