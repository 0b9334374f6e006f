"""Chooses the source of a loader's batches: the first that does not decline it."""

from ._large_graph.gpu.source import DeviceSource
from ._large_graph.own_batches import OwnBatchesSource, WorkersSource
from ._large_graph.source import SampledSource
from ._prefetch.plain import PlainSource
from ._prefetch.prefetcher import Epoch
from ._prefetch.streams import StreamTransfer
from ._prefetch.transfer import Transfer
from ._small_graphs.source import CollatedSource, DataLoaderSource
from ._small_graphs.workers import JoiningWorkersSource
from ._source import Context, Source, Unsupported

_SOURCES: tuple[type[Source], ...] = (
    # For a loader that samples from one graph:
    DeviceSource,
    SampledSource,
    WorkersSource,
    OwnBatchesSource,
    # For any other:
    CollatedSource,
    JoiningWorkersSource,
    DataLoaderSource,
    PlainSource,
)


def choose_source(context: Context, transfer: Transfer) -> Source:
    """The source that an epoch would have now. Raises if an option cannot apply to it."""
    options, has_gpu, reason = context.options, isinstance(transfer, StreamTransfer), ""
    for source_class in _SOURCES:
        try:
            if source_class in context.declined:
                raise Unsupported(context.declined[source_class])
            source = source_class(context, transfer, reason)
            break
        except Unsupported as error:
            reason = str(error)
        if source_class is DeviceSource and options.engine == "device" and has_gpu:
            raise ValueError(f"engine='device' cannot apply: {reason}")

    path = f"the loader takes the {source.path} path"
    if options.pad and source.path == "ordinary":
        raise ValueError(f"pad=True cannot apply: {path}, as {reason}")
    if options.engine == "device" and not has_gpu:
        message = f"engine='device' needs a GPU, so on {transfer.device.type} the host samples"
        context.warn_once("engine", message)
    if context.cache is not None and source.path != "graph":
        why = f" ({source.stats.reason})" if source.stats.reason else ""
        context.warn_once("feature_cache", f"feature_cache has no effect: {path}{why}")
    return source


def start_epoch(context: Context, transfer: Transfer, overlaps_previous: bool) -> Epoch:
    """Sets the next epoch up. A source that declines only now gives way to the next."""
    context.declined = {}
    while True:
        source = choose_source(context, transfer)
        try:
            return Epoch(source, source.tasks(overlaps_previous))
        except Unsupported as reason:
            context.declined[type(source)] = str(reason)
