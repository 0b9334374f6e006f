"""The device engine on one loader: whether it can serve it, its set-up, and its two steps."""

import importlib.util
from collections.abc import Callable, Collection
from functools import partial

import torch
from torch import Tensor

from .._assembly.assembler import Builder, Pad, WithLayout, send_here
from .._engines.device import LABEL_BYTES, MOST_FANOUT, DeviceEngine, Started
from .._engines.pyg import fanouts_of
from .._engines.structure import Structure, shared_structure, structure_bytes
from .._features.cache import is_out_of_memory
from .._features.column import is_gatherable, is_plain
from .._features.on_device import MIRRORED_ROW_BYTES, OnDevice
from .._features.pinned import is_pinned
from .._keys import Slot
from .._pipeline.steps import DeclinedError
from .._samplers.neighbor import modes_of
from .._stats import Stats, add
from .._transfer import memory
from .._transfer.streams import StreamTransfer
from .._transfer.transfer import Shipment
from .attributes import attributes_of
from .loaders import GraphLoader
from .sample import Seeds
from .sampling import HostSampling
from .trials import trial_tasks

_SHARE = 0.1  # of the free memory, which the engine may take unasked


def why_not_on_device(
    graph: GraphLoader, keep: Collection[str], cache_bytes: int, allow_learned: bool
) -> str:
    """What can be told without touching the device, with its remedy."""
    if modes := modes_of(graph.sampler):
        return f"{modes[0]} sampling runs on the host engine only"
    if any(count > MOST_FANOUT for count in fanouts_of(graph.sampler)):
        return f"it takes fan-outs up to {MOST_FANOUT}, and -1"
    for attribute in attributes_of(graph.loader.data):
        _, level, value, dim, _ = attribute
        name = _name(attribute.slot)
        if level == "graph" or (isinstance(value, Tensor) and is_plain(value) and not value.is_cpu):
            continue
        if not is_plain(value):
            return f"{name} is not a dense array, so only the host can index it"
        if not is_gatherable(value):
            if not allow_learned:
                return f"{name} is learned and on the host. Move it to the GPU"
        elif attribute.is_kept(keep):
            return f"keep_on_host asks for the rows of {name} on the host. Keep only ids there"
        elif value.nbytes > MIRRORED_ROW_BYTES * value.shape[dim] and not is_pinned(value):
            cache_bytes -= value.nbytes
            if cache_bytes < 0:
                return _pageable(attribute.slot)
    if not has_triton():
        return "it needs Triton, which comes with torch's GPU builds on Linux"
    return ""


def has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def _name(slot: Slot) -> str:
    return repr(slot[1]) if slot[0] is None else f"{slot[1]!r} of {slot[0]!r}"


def _pageable(slot: Slot) -> str:
    return (
        f"{_name(slot)} is in pageable host memory. Move it to the GPU, replace it with its "
        "pin_memory(), or pass a feature_cache that holds it whole"
    )


class KeptEngine:
    """What outlives an epoch."""

    engine: DeviceEngine | None = None
    settings: object = None  # those that it was made for
    verified: object = None  # the features' outlines, when a batch was last compared
    failure = ""  # it would only fail again


class DeviceSampling:
    """Unless it `insists`, its set-up takes only a share of the free memory."""

    _engine: DeviceEngine

    def __init__(
        self,
        graph: GraphLoader,
        host: HostSampling,
        builder: Builder,
        transfer: StreamTransfer,
        kept: KeptEngine,
        insists: bool,
        pad: Pad,
        stats: Stats,
    ) -> None:
        self._graph, self._host, self._builder, self._transfer = graph, host, builder, transfer
        self._kept, self._insists, self._pad, self._stats = kept, insists, pad, stats

    def open(self) -> None:
        kept, transfer = self._kept, self._transfer
        try:
            if not (reason := kept.failure or transfer.on_side(self._set_up)):
                return
        except Exception as error:
            transfer.stream.synchronize()  # a kernel may still read what is about to be freed
            kept.engine = None
            if not is_out_of_memory(error):
                reason = kept.failure = (
                    f"it failed on {transfer.device} ({error!r}). Triton needs a C compiler at "
                    "run time. `python -m pyg_prefetch` prints what a bug report needs"
                )
            elif self._insists:
                raise
            else:
                reason = f"{transfer.device} ran out of memory during its set-up. Free some"
        # Outside the handler, whose traceback would keep the memory allocated.
        kept.engine = None
        raise DeclinedError(reason)

    def _set_up(self) -> str:
        """Returns the obstacle, if there is one."""
        self._builder.open()
        features = [f for f in self._builder.layout.features if isinstance(f, OnDevice)]
        for feature in features:
            if feature.is_short:
                return f"{_name(feature.attribute.slot)} has fewer rows than the graph needs"
            if not (feature.is_direct or feature.is_mirrored):
                return _pageable(feature.attribute.slot)
        mirrored, kept = [feature for feature in features if feature.is_mirrored], self._kept
        graph, spec, device = self._host.engine.graph, self._host.engine.spec, self._transfer.device
        settings = graph, device, spec.fanouts.tobytes(), spec.replace
        if kept.engine is None or kept.settings != settings:
            structure = shared_structure(graph, device)
            needed = sum(f.column.nbytes for f in mirrored) + LABEL_BYTES * int(graph.bases[-1])
            needed += 0 if structure else structure_bytes(graph)
            if not self._insists and needed > _SHARE * self._free_bytes():
                return (
                    f"it would take {needed / 1e6:.0f} MB, over {_SHARE:.0%} of the free "
                    f"memory of {device}. Pass engine='device' to allow that"
                )
            structure = structure or self._placed(partial(Structure, graph, device))
            kept.engine = DeviceEngine(structure, spec, self._transfer.stream)
            kept.settings, kept.verified = settings, None
        self._engine = kept.engine
        for feature in mirrored:
            feature.mirror()
        if kept.verified != (outlines := [feature.outline() for feature in features]):
            self._verify(features)
            kept.verified = outlines
        return ""

    def _free_bytes(self) -> int:
        return int(self._transfer.module.mem_get_info(self._transfer.device)[0])

    def _placed(self, structure: "partial[Structure]") -> Structure:
        try:
            return structure(partial(Tensor.to, device=self._transfer.device))
        except torch.OutOfMemoryError:
            if not self._insists:
                raise
        return structure(Tensor.pin_memory)

    def _verify(self, features: list[OnDevice]) -> None:
        """Few machines have run these kernels, so the host makes one batch too."""
        for task in trial_tasks(self._graph.loader, 1):
            seeds = self._host.trial_seeds(task)
            theirs = self._host.engine.sample(seeds, memory.plain)
            ours = self._engine.finish(self._engine.start(seeds))
            if (ours.nodes_per_hop, ours.edges_per_hop) != (
                theirs.nodes_per_hop,
                theirs.edges_per_hop,
            ):
                raise AssertionError("its counts differ from the host's")
            for name in ("node_ids", "edge_index", "edge_ids"):
                for key, ids in getattr(ours, name).items():
                    if not torch.equal(ids.cpu(), getattr(theirs, name)[key].long()):
                        raise AssertionError(f"its {name} differ from the host's")
            for feature in features:
                (rows,) = feature.read(ours, memory.plain).tensors
                expected = feature.column.gather(feature.attribute.ids(theirs), memory.plain)
                if not torch.equal(_bytes(rows.cpu()), _bytes(expected)):
                    raise AssertionError(
                        f"its {_name(feature.attribute.slot)} differs from the host's"
                    )
            self._engine.reserve()

    def start(self, begun: WithLayout[Seeds]) -> WithLayout[Started]:
        started = self._transfer.on_side(self._engine.start, begun.value)
        self._transfer.hold(started.sized, self._engine.structure)
        return WithLayout(begun.layout, started)

    def wait(self, begun: WithLayout[Started]) -> WithLayout[Started]:
        """A step of its own, so that `stats` books it as sampling."""
        begun.value.sized.synchronize()
        return begun

    def finish(self, begun: WithLayout[Started]) -> Shipment:
        try:
            return self._transfer.on_side(self._finish, begun)
        except BaseException:
            self._transfer.hold(self._transfer.stream.record_event(), (self._engine, begun))
            raise

    def _finish(self, begun: WithLayout[Started]) -> Shipment:
        transfer, keep = self._transfer, self._transfer.keep
        graph, sample = self._host.engine.graph, self._engine.finish(begun.value)
        sample = self._pad(memory.plain, graph.in_own_dtype(sample, graph.orders))
        draft = self._builder.gather(WithLayout(begun.layout, sample))
        made = [*draft.fields.values(), *sample.node_ids.values(), *sample.edge_ids.values()]
        made += [tensor for rows in draft.rows.values() for tensor in rows.tensors]
        ours = {id(t): t for t in made if type(t) is Tensor and not t.is_cpu}
        fetched = [
            slot
            for slot, value in (draft.fields.items() if keep else ())
            if (slot[0] in keep or slot[1] in keep) and id(value) in ours
        ]
        for slot in fetched:
            ids = ours[id(draft.fields[slot])]
            copy = torch.empty(ids.shape, dtype=ids.dtype, device="cpu", pin_memory=True)
            draft.fields[slot] = copy.copy_(ids, non_blocking=True)
        shipment = send_here(transfer, draft)
        shipment.tensors += ours.values()
        (event,) = shipment.events
        transfer.hold(event, (self._engine.structure, begun.layout))
        later = [(name, n) for name, n in shipment.counts if type(n) is Tensor]
        if fetched or later:
            shipment.counts = [(name, n) for name, n in shipment.counts if type(n) is not Tensor]
            shipment.open = partial(self._arrive, shipment.open, event, bool(fetched), later)
        return shipment

    def _arrive(
        self,
        open_: Callable[[], object],
        event: torch.Event,
        waits: bool,
        later: list[tuple[str, Tensor]],
    ) -> object:
        if waits:  # for the ids that are kept on the host
            event.synchronize()
        stats = self._stats
        self._transfer.hold(event, None, lambda: add(stats, [(name, int(n)) for name, n in later]))
        return open_()


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.flatten().view(torch.uint8) if tensor.numel() else tensor
