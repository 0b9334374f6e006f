"""The sampled source of the device engine: kernels sample and gather, with no thread of ours.

`tasks` queues a batch's sampling. A batch later, `make` finds that its sizes have reached the host,
cuts its ids to them, and queues the gathers.

torch does not know which memory a Triton kernel reads, and could free it too early. So the transfer
is told to `hold` that memory until the kernel's event has passed.
"""

from collections.abc import Iterator
from functools import partial
from subprocess import CalledProcessError

import torch
from torch import Tensor

from ..._prefetch import device as devices
from ..._prefetch.lookahead import Lookahead, Timeout
from ..._prefetch.streams import StreamTransfer
from ..._prefetch.task import Task
from ..._prefetch.transfer import Transfer
from ..._source import Context, Unsupported
from ..._stats import Counts, Stats, add
from ..features.cache import is_out_of_memory
from ..features.choice import device_refusal
from ..graph.attribute import is_kept
from ..layout import Gathered
from ..neighbor import Neighbors, fanouts_of
from ..source import SampledSource
from .engine import MOST_FANOUT
from .setup import ENGINE, DeviceSetup


class DeviceSource(SampledSource):
    sampler: Neighbors
    sender: StreamTransfer

    def __init__(self, context: Context, transfer: Transfer, reason: str) -> None:
        if not isinstance(transfer, StreamTransfer) or context.options.engine == "host":
            raise Unsupported("")
        super().__init__(context, transfer, reason)
        self._user_insists = self.options.engine == "device"
        self._failures = context.memos.get("device engine's failures", None, list[str])
        if why := self._why_not_these_settings() or self._why_not_this_device():
            raise Unsupported(why)
        self.stats.threads = 0

    def _why_not_these_settings(self) -> str:
        """What has no remedy comes first, so that no remedy is in vain."""
        sampler, cache = self.sampler, self.context.cache
        if not isinstance(sampler, Neighbors):
            return f"{type(self.loader).__name__} runs on the host engine only"
        if sampler.modes:
            return f"{sampler.modes[0]} sampling runs on the host engine only"
        if max(fanouts_of(sampler.base_sampler), default=0) > MOST_FANOUT:
            return f"it takes fan-outs up to {MOST_FANOUT}, and -1"
        if sampler.removes_links():
            return "leaving the links out of their batch runs on the host engine only"
        if sampler.graph.direct_refusal:
            return sampler.graph.direct_refusal
        if self.loader.transform_sampler_output is not None:
            return "the loader's transform_sampler_output needs the sample on the host"
        cache_bytes, keep = 0 if cache is None else cache.max_bytes, self.transfer.keep
        return self.why_on_host or device_refusal(
            sampler.graph, keep, cache_bytes, self._user_insists
        )

    def _why_not_this_device(self) -> str:
        device_type = self.transfer.device.type
        if not devices.has_triton():
            return "it needs Triton, which comes with torch's GPU builds on Linux"
        if not self._user_insists and torch.version.hip is not None:
            return "it has never run on ROCm, where its cached gather does not compile"
        if not self._user_insists and device_type != "cuda":
            return f"it has never run on {device_type.upper()}. Pass engine='device' to try it"
        return self._failures[0] if self._failures else ""

    def set_up(self) -> None:
        """Any error makes it decline, unless the user insists on the engine."""
        options = self.options
        self.sender = transfer = self.sender.on_engine_stream()
        self.allocate, self.stats.engine = transfer.allocate, "device"
        # By default one batch is being sampled, and one gathered.
        ahead = options.depth - options.background if options.depth else 2
        ahead = 0 if self.sampler.runs_user_code else ahead
        self._sampling_depth = min(ahead, 1)
        self.depth = ahead - self._sampling_depth
        self.fills_cache(transfer)
        try:
            setup = DeviceSetup(self.context, self.sampler, transfer)
            self._engine, self.layout = transfer.on_side(setup.run)
            return
        except Exception as error:
            transfer.stream.synchronize()  # a kernel may still read what is about to be freed
            self.context.memos.drop(ENGINE)
            reason = self._reason_for(error)
        raise Unsupported(reason)  # outside the handler, whose traceback would hold the memory

    def _reason_for(self, error: Exception) -> str:
        device = self.sender.device
        if isinstance(error, Unsupported):
            return str(error)
        if is_out_of_memory(error):
            if self._user_insists:
                raise error
            return f"{device} ran out of memory during its set-up. Free some"
        # Triton builds its launcher with a C compiler, the first time that it runs.
        if isinstance(error, CalledProcessError) or "C compiler" in str(error):
            remedy = "Triton needs a C compiler and Python's headers at run time: install them"
        else:
            remedy = "Please report it, with what `python -m pyg_prefetch` prints"
        reason = f"it failed on {device} with {error!r}. {remedy}"
        if self._user_insists:
            raise RuntimeError(f"engine='device' cannot apply: {reason}") from error
        self._failures.append(reason)  # so that later epochs do not try again
        self.context.warn_once("engine", f"The host engine takes over: {reason}")
        return reason

    def tasks(self, overlaps_previous: bool) -> Iterator[Task]:
        started = map(self._start, super().tasks(overlaps_previous))
        return Lookahead(started, self._sampling_depth, Timeout(None, ""))

    def remake_if_edited(self, task: Task) -> Task | None:
        fresh = super().remake_if_edited(task)
        return None if fresh is None else self._start(fresh)

    def _start(self, task: Task) -> Task:
        draft, transfer = task.work, self.sender
        with draft.layout.guard.lock():  # the user's negatives are not drawn on our stream
            inputs = self.sampler.inputs.take(draft.drawn.as_array)
            seeds = task.timed("source", self.sampler.seeds, inputs, draft.drawn.rng_seed)
        draft.queued = task.timed("sampling", transfer.on_side, self._engine.start, seeds)
        transfer.hold(draft.queued.sizes_ready, self._engine.structure)
        return task

    def make(self, task: Task) -> None:
        draft, transfer = task.work, self.sender
        task.timed("sampling", draft.queued.sizes_ready.synchronize)
        try:
            with draft.layout.guard.lock():
                task.timed("gathering", transfer.on_side, self._gather_and_send, task)
        except BaseException:
            transfer.hold(transfer.stream.record_event(), (self._engine, draft))
            raise
        draft.queued = None

    def _gather_and_send(self, task: Task) -> None:
        draft, transfer = task.work, self.sender
        self.gather(task, self._engine.finish(draft.queued))
        task.allocations += _device_tensors(draft.gathered)
        draft.has_fetched = bool(transfer.keep) and self._fetch_kept_ids(draft.gathered)
        self.send(task, transfer)
        transfer.hold(task.events[0], (self._engine.structure, draft.layout))

    def _fetch_kept_ids(self, gathered: Gathered) -> bool:
        """Queues copies to the host of the ids in `keep_on_host`. Returns whether there are any."""
        has_fetched = False
        for slot, ids in gathered.values.items():
            if type(ids) is Tensor and not ids.is_cpu and is_kept(slot, self.sender.keep):
                on_host = torch.empty(ids.shape, dtype=ids.dtype, device="cpu", pin_memory=True)
                gathered.values[slot] = on_host.copy_(ids, non_blocking=True)
                has_fetched = True
        return has_fetched

    def finish(self, task: Task) -> object:
        event = task.events[0]
        if task.work.has_fetched:  # the user may read those ids at once
            event.synchronize()
        # The device's count of cache hits joins `stats` once it has reached the host.
        if pending := [count for count in task.counts if type(count[1]) is Tensor]:
            task.counts[:] = [count for count in task.counts if type(count[1]) is not Tensor]
            self.sender.hold(event, None, partial(_add_pending, self.stats, pending))
        return super().finish(task)


def _add_pending(stats: Stats, pending: Counts) -> None:
    add(stats, [(name, int(amount)) for name, amount in pending])


def _device_tensors(gathered: Gathered) -> list[Tensor]:
    """The distinct tensors that the engine and the features have made on the device."""
    sample = gathered.sample
    values = [*gathered.values.values(), *sample.node_ids.values(), *sample.edge_ids.values()]
    if (padding := sample.padding) is not None:  # `zero_gaps` reads these at hand-over
        values += [gaps.positions for gaps in (*padding.nodes.values(), *padding.edges.values())]
    for rows in gathered.rows.values():
        values += rows.tensors
    found = {id(value): value for value in values if type(value) is Tensor and not value.is_cpu}
    return list(found.values())
