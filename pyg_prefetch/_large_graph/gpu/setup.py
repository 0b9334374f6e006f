"""Sets the device engine up for an epoch, and declines for what only trying can show."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._keys import slot_name
from ..._memo import fingerprint, memos_of
from ..._prefetch import memory
from ..._prefetch.streams import StreamTransfer
from ..._source import Context, Unsupported
from ..features.cache import CachedFeature
from ..features.choice import (
    cache_candidate,
    host_array,
    pageable_refusal,
    uncached_feature,
)
from ..features.device import DeviceFeature, Placement, placement_of
from ..features.feature import Feature, HostFeature
from ..graph.attribute import Attribute
from ..graph.sample import Sample
from ..layout import Layout
from ..neighbor import Neighbors
from ..trials import for_trials, trial_indices
from .engine import LABEL_BYTES, DeviceEngine
from .structure import Structure, shared_structure, structure_bytes

_MEMORY_SHARE = 0.1  # of the free memory, which the engine may take without being asked for
_LEAST_CAPABILITY = 7  # Triton compiles the kernels for no older CUDA GPU
ENGINE = "device engine"  # its name in the memos


class _Placed(NamedTuple):
    """A host array, and how the device engine reads it."""

    attribute: Attribute
    source: HostFeature
    placement: Placement
    uncached: DeviceFeature
    feature: Feature  # the same, or a cache around it


class DeviceSetup:
    """The set-up of one epoch. Unless the user insists on the engine, it takes little memory."""

    def __init__(self, context: Context, sampler: Neighbors, transfer: StreamTransfer) -> None:
        self._context, self._sampler, self._transfer = context, sampler, transfer
        self._user_insists = context.options.engine == "device"
        self._placed_at_set_up: list[_Placed] | None = None  # while the first layout is made

    def run(self) -> tuple[DeviceEngine, Layout]:
        """The engine, checked against the host's, and the layout. Its stream must be current."""
        topology, spec = self._sampler.topology, self._sampler.spec
        self._refuse_unreadable_arrays()
        stamp = fingerprint(topology), self._transfer.stream, spec.fanouts.tobytes(), spec.replace
        engine = self._context.memos.get(ENGINE, stamp, self._make_engine)

        choose_feature = partial(self._choose_feature, engine.structure.is_on_host)
        placed = self._placed_at_set_up = list[_Placed]()
        layout = Layout(self._sampler, choose_feature, self._context.options.transform is not None)
        self._placed_at_set_up = None
        for each in placed:
            is_mirrored = not self._is_cached_whole(each.source)
            if each.placement is Placement.MIRROR and is_mirrored:
                each.uncached.mirror()  # now, so that a lack of memory shows now
        outlines = list(map(self._outline, placed))
        memos_of(engine).get("comparison", outlines, partial(self._compare, engine, placed))
        return engine, layout

    def _choose_feature(self, saves_memory: bool, attribute: Attribute) -> Feature:
        """The feature for an attribute, in the first layout or in one that replaces it.

        With `saves_memory`, an array is mirrored only if a kernel could not read it otherwise.
        """
        array = host_array(attribute)
        if array is None:
            return uncached_feature(attribute)
        placed = self._place(attribute, array, saves_memory)
        if self._placed_at_set_up is not None:
            self._placed_at_set_up.append(placed)
        return placed.feature

    def _host_arrays(self) -> Iterator[tuple[Attribute, HostFeature, Placement]]:
        """The arrays on the host that the cache does not hold whole."""
        for attribute in self._sampler.graph.contents.attributes:
            if (array := host_array(attribute)) is not None:
                source = HostFeature(attribute.slot, array, attribute.dim)
                if not self._is_cached_whole(source):
                    yield attribute, source, placement_of(array, attribute.dim)

    def _is_cached_whole(self, source: HostFeature) -> bool:
        """Whether the feature cache holds every row of `source`."""
        cache = self._context.cache
        held = None if cache is None else cache.rows_of(source)
        return held is not None and held.is_whole

    def _has_all_rows(self, attribute: Attribute, source: HostFeature) -> bool:
        """Whether every id that the engine can give is in range. No kernel checks that."""
        topology, (key, _) = self._sampler.topology, attribute.slot
        if attribute.level == "node":
            return source.num_rows >= topology.num_nodes.get(key, 0)
        return key not in topology.csc or source.num_rows >= len(topology.csc[key].row)

    def _refuse_unreadable_arrays(self) -> None:
        """Declines for a host array that is too short, or that no kernel can read."""
        for attribute, source, placement in self._host_arrays():
            if not self._has_all_rows(attribute, source):
                name = slot_name(attribute.slot)
                raise Unsupported(f"{name} has fewer rows than the graph needs")
            if placement is Placement.PAGEABLE:
                raise Unsupported(pageable_refusal(attribute))

    def _place(
        self, attribute: Attribute, array: Tensor | np.ndarray, saves_memory: bool
    ) -> _Placed:
        """Decides how a host array is read, for as long as the layout lasts."""
        transfer, cache = self._transfer, self._context.cache
        source = HostFeature(attribute.slot, array, attribute.dim)
        if not self._has_all_rows(attribute, source):  # the host's gather checks its ids
            uncached = DeviceFeature(source, Placement.PAGEABLE, transfer)
            return _Placed(attribute, source, Placement.PAGEABLE, uncached, uncached)
        placement = placement_of(array, attribute.dim, saves_memory)
        uncached = DeviceFeature(source, placement, transfer)
        feature: Feature = uncached
        if cache is not None and (candidate := cache_candidate(attribute, transfer.keep)):
            feature = CachedFeature(uncached, cache, transfer.stream, candidate.is_ranked)
        return _Placed(attribute, source, placement, uncached, feature)

    def _make_engine(self) -> DeviceEngine:
        """A new engine, on the structure of another loader if there is one for this graph."""
        topology, device = self._sampler.topology, self._transfer.device
        structure = shared_structure(topology, device)
        if not self._user_insists:
            self._refuse_old_gpu()
            self._refuse_much_memory(0 if structure else structure_bytes(topology))
        if structure is None:
            structure = self._make_structure()
        return DeviceEngine(structure, self._sampler.spec, self._transfer.stream)

    def _refuse_old_gpu(self) -> None:
        """Declines if the kernels would not compile for this GPU."""
        gpu = self._transfer.module.get_device_properties(self._transfer.device)
        if gpu.major < _LEAST_CAPABILITY:
            cause = (
                f"its kernels need compute capability {_LEAST_CAPABILITY}.0, "
                f"and {gpu.name} has {gpu.major}.{gpu.minor}"
            )
            raise Unsupported(cause)

    def _refuse_much_memory(self, for_structure: int) -> None:
        """Declines if the engine would take more than its share of the free memory.

        `for_structure` is the bytes of a new structure, or 0 if another loader's is shared.
        """
        module, device = self._transfer.module, self._transfer.device
        needed = for_structure + LABEL_BYTES * sum(self._sampler.topology.num_nodes.values())
        for _, source, placement in self._host_arrays():
            needed += source.nbytes if placement is Placement.MIRROR else 0
        # The driver counts torch's cache as taken, but torch gives it back when memory runs short.
        cached = 0
        if not self._transfer.is_pluggable:  # which keeps no such figures
            cached = module.memory_reserved(device) - module.memory_allocated(device)
        if needed > _MEMORY_SHARE * (module.mem_get_info(device)[0] + cached):
            cause = (
                f"it would take {needed / 1e6:.0f} MB, over {_MEMORY_SHARE:.0%} of the free "
                f"memory of {device}"
            )
            raise Unsupported(f"{cause}. Pass engine='device' to allow that")

    def _make_structure(self) -> Structure:
        """Puts the topology on the device or, if that is full and the user insists, pins it."""
        topology, device = self._sampler.topology, self._transfer.device
        try:
            return Structure(topology, device, partial(Tensor.to, device=device))
        except torch.OutOfMemoryError:
            if not self._user_insists:
                raise
        return Structure(topology, device, Tensor.pin_memory)

    def _outline(self, placed: _Placed) -> object:
        """A stamp of all that decides which kernel reads an array. A new one repeats `_compare`."""
        source, cache = placed.source, self._context.cache
        held = None if cache is None else cache.rows_of(source)
        strides = source.value.stride() if isinstance(source.value, Tensor) else None
        form = source.name, source.dtype, source.row_shape, strides
        return form, placed.placement, None if held is None else held.is_whole

    def _compare(self, engine: DeviceEngine, placed: list[_Placed]) -> None:
        """Raises unless a trial batch equals the host's, since few machines have run the kernels.

        It also reserves the engine's scratch memory, so that a lack of it shows now.
        """
        host = for_trials(self._sampler)
        for indices in trial_indices(host, 1):
            expected = host.sample(indices, 0, memory.allocate_pageable)
            sample = engine.finish(engine.start(host.seeds(host.inputs.take(indices), 0)))
            _compare_samples(sample, expected)
            for each in placed:
                key = each.attribute.slot[0]
                name = "node_ids" if each.attribute.level == "node" else "edge_ids"
                (rows,) = each.feature.read(
                    getattr(sample, name)[key], memory.allocate_pageable
                ).tensors
                expected_rows = each.source.gather(
                    getattr(expected, name)[key], memory.allocate_pageable
                )
                if not torch.equal(_as_bytes(rows.cpu()), _as_bytes(expected_rows)):
                    subject = slot_name(each.attribute.slot)
                    raise AssertionError(f"its {subject} differs from the host's")
            engine.reserve()


def _compare_samples(sample: Sample, expected: Sample) -> None:
    """Raises unless the device's `sample` equals the one that the host has given."""
    counts = sample.nodes_per_hop, sample.edges_per_hop
    if counts != (expected.nodes_per_hop, expected.edges_per_hop):
        raise AssertionError("its counts differ from the host's")
    for name in ("node_ids", "edge_index", "edge_ids"):
        for key, ids in getattr(sample, name).items():
            if not torch.equal(ids.cpu(), getattr(expected, name)[key]):
                raise AssertionError(f"its {name} differ from the host's")


def _as_bytes(tensor: Tensor) -> Tensor:
    """The tensor's bytes, so that NaN equals NaN."""
    return tensor.flatten().view(torch.uint8) if tensor.numel() else tensor
