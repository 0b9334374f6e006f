"""The graph path on the device engine: kernels sample and gather, queued from the user's thread.

A batch takes three stages. `start` queues its sampling. A batch later, `wait` finds that its sizes
have reached the host. `finish` then cuts its ids to those sizes, and queues the gathers.

Meanwhile `draft.work` holds first the task, and then the sampling that `start` has queued.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._large_graph.assembler import Assembler, Draft, parcel_of
from .._large_graph.constants import clone_constants
from .._large_graph.gpu.engine import DeviceEngine
from .._large_graph.graph.attribute import is_kept
from .._large_graph.graph.sample import Seeds, Task
from .._prefetch.sharing import guard_pickling
from .._prefetch.stages import Ahead, Chain, Epoch, Stage
from .._prefetch.streams import StreamTransfer
from .._prefetch.transfer import Shipment
from .._stats import Counts, Stats, add
from .device_setup import DeviceSetup
from .graph import GraphPath


class DeviceGraphPath(GraphPath):
    """Samples and gathers on the GPU, with no threads."""

    def open(self, stats: Stats, overlaps_previous: bool) -> tuple[Epoch[Any], Chain]:
        """Sets the device engine up, and lists its stages. It may raise `ObstacleError`."""
        context, decision, sampler = self.context, self.decision, self.sampler
        assert self.gpu is not None
        sampler.validate()
        transfer = self.gpu.on_engine_stream()
        if decision.uses_cache and context.cache is not None:
            context.cache.update(transfer)
        if decision.background_depth:
            guard_pickling()
        engine, assembler = DeviceSetup(context, sampler, transfer, self.padding()).run()
        has_transform = context.options.transform is not None
        device = DeviceStages(engine, assembler, transfer, stats, has_transform)

        with_seeds = partial(_with_seeds, sampler.neighbor_job().draw_seeds)
        chain: list[Stage | Ahead] = [Stage("", assembler.begin)]
        chain.append(Stage("source", partial(_draw_seeds, with_seeds)))
        sampling_depth = min(decision.making_depth, 1)
        chain += (
            Stage("sampling", device.start),
            Ahead(sampling_depth),
            Stage("sampling", device.wait),
            Stage("gathering", device.finish),
            Ahead(decision.making_depth - sampling_depth),
        )
        return self.open_tasks(overlaps_previous), chain + self.from_shipments(stats)


def _with_seeds(draw_seeds: Callable[[Task], Seeds], task: Task) -> Task:
    """The task with its seeds and negatives drawn."""
    return Task(task.indices, task.rng_seed, seeds=draw_seeds(task))


def _draw_seeds(with_seeds: Callable[[Task], Task], draft: Draft) -> Draft:
    """The stage that draws a draft's seeds, before the engine's stream is made current."""
    with draft.layout.guard.lock():
        draft.work = with_seeds(draft.work)
    return draft


class DeviceStages:
    """The `start`, `wait` and `finish` stages of one epoch.

    torch does not know which memory a Triton kernel reads, and could free it too early. So the
    stages have `transfer.hold` keep it alive until the kernel's event has passed.
    """

    def __init__(
        self,
        engine: DeviceEngine,
        assembler: Assembler,
        transfer: StreamTransfer,
        stats: Stats,
        has_transform: bool,
    ) -> None:
        self._has_transform = has_transform
        self._engine, self._assembler = engine, assembler
        self._transfer, self._stats = transfer, stats

    def start(self, draft: Draft) -> Draft:
        """Queues the sampling of a draft's task."""
        draft.work = self._transfer.on_side(self._engine.start, draft.work)
        self._transfer.hold(draft.work.sizes_ready, self._engine.structure)
        return draft

    def wait(self, draft: Draft) -> Draft:
        """Waits for the batch's sizes. It is a stage of its own so that it is timed as sampling."""
        draft.work.sizes_ready.synchronize()
        return draft

    def finish(self, draft: Draft) -> Shipment:
        """Queues the gathers of a sampled draft, and gives its shipment."""
        transfer, queued = self._transfer, draft.work
        try:
            with draft.layout.guard.lock():
                return transfer.on_side(self._gather_and_send, draft)
        except BaseException:
            transfer.hold(transfer.stream.record_event(), (self._engine, queued, draft))
            raise

    def _gather_and_send(self, draft: Draft) -> Shipment:
        """Does the work of `finish`, with the engine's stream current."""
        transfer = self._transfer
        draft.sample = self._engine.finish(draft.work)
        draft.work = None
        self._assembler.gather(draft)
        if self._has_transform:
            clone_constants(transfer, draft)
        made_here = _device_tensors(draft)
        has_fetched = bool(transfer.keep) and self._fetch_kept_ids(draft)
        shipment = transfer.send(parcel_of(transfer, draft))
        shipment.tensors += made_here  # the hand-over calls `record_stream` on these
        (event,) = shipment.events
        transfer.hold(event, (self._engine.structure, draft.layout))

        # A count that the device has made can be read only once it has reached the host.
        pending = [count for count in shipment.counts if type(count[1]) is Tensor]
        if has_fetched or pending:
            shipment.counts = [count for count in shipment.counts if type(count[1]) is not Tensor]
            shipment.open = partial(self._open_later, shipment.open, event, has_fetched, pending)
        return shipment

    def _fetch_kept_ids(self, draft: Draft) -> bool:
        """Queues copies to the host of the ids in `keep_on_host`. Returns whether there are any."""
        has_fetched = False
        for slot, ids in draft.fields.items():
            if type(ids) is Tensor and not ids.is_cpu and is_kept(slot, self._transfer.keep):
                on_host = torch.empty(ids.shape, dtype=ids.dtype, device="cpu", pin_memory=True)
                draft.fields[slot] = on_host.copy_(ids, non_blocking=True)
                has_fetched = True
        return has_fetched

    def _open_later(
        self, open_batch: Callable[[], object], event: torch.Event, waits: bool, pending: Counts
    ) -> object:
        """Gives the batch at hand-over, for a shipment that also copies values back to the host.

        Those arrive with `event`. It `waits` for them if they are ids in `keep_on_host`, which the
        user may read at once. The `pending` counts of cache hits join `stats` later, with no wait.
        """
        if waits:
            event.synchronize()
        self._transfer.hold(event, None, partial(_add_pending, self._stats, pending))
        return open_batch()


def _add_pending(stats: Stats, pending: Counts) -> None:
    """Adds to `stats` the counts that the device has made, now that they are on the host."""
    add(stats, [(name, int(amount)) for name, amount in pending])


def _device_tensors(draft: Draft) -> list[Tensor]:
    """The distinct tensors of a draft that the engine and the features have made on the device."""
    values = [*draft.fields.values(), *draft.sample.node_ids.values()]
    values += draft.sample.edge_ids.values()
    if (padding := draft.sample.padding) is not None:  # `zero_gaps` reads these at hand-over
        values += [gaps.positions for gaps in (*padding.nodes.values(), *padding.edges.values())]
    for _, rows in draft.rows:
        values += rows.tensors
    tensors = [value for value in values if type(value) is Tensor and not value.is_cpu]
    return list(dict(zip(map(id, tensors), tensors, strict=True)).values())
