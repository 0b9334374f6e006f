"""Chooses the `Feature` that reads each attribute, and says what a graph's attributes rule out."""

from collections.abc import Collection

import numpy as np
from torch import Tensor

from ..._keys import Slot, slot_name
from ..._prefetch.streams import StreamTransfer
from ..graph.attribute import Attribute, is_kept
from ..graph.view import GraphView
from .cache import CacheContents, CachedFeature, Candidate
from .device import NARROW_ROW_BYTES, Placement, placement_of
from .feature import Feature, HostFeature, LateFeature, is_dense_array, is_gatherable


def host_array(attribute: Attribute) -> Tensor | np.ndarray | None:
    """The attribute's value, if it is a dense host array with rows that may be read ahead."""
    value = attribute.value
    if attribute.level != "graph" and isinstance(value, Tensor | np.ndarray):
        return value if is_gatherable(value) else None
    return None


def uncached_feature(attribute: Attribute, use_kernel: bool = True) -> Feature:
    """The feature that reads an attribute where it lies, given ids on the host."""
    if (array := host_array(attribute)) is None:
        return LateFeature(attribute)
    return HostFeature(attribute.slot, array, attribute.dim, use_kernel)


def light_feature(attribute: Attribute) -> Feature:
    """The same for bare loaders and small batches, which leave the gather to torch's threads."""
    return uncached_feature(attribute, use_kernel=False)


def cached_feature(cache: CacheContents, transfer: StreamTransfer, attribute: Attribute) -> Feature:
    """The feature that reads an attribute through `cache` if it can, given ids on the host."""
    candidate = cache_candidate(attribute, transfer.keep)
    if candidate is None:
        return uncached_feature(attribute)
    return CachedFeature(candidate.source, cache, transfer.stream, candidate.is_ranked)


def is_cacheable(attribute: Attribute, keep_on_host: Collection[str]) -> bool:
    array = host_array(attribute)
    if array is None or is_kept(attribute.slot, keep_on_host):
        return False
    return array.nbytes > 0 and attribute.dim % array.ndim == 0


def cache_candidate(attribute: Attribute, keep_on_host: Collection[str]) -> Candidate | None:
    """An attribute as a cache sees it, or None if no cache may hold it."""
    array = host_array(attribute)
    if array is None or not is_cacheable(attribute, keep_on_host):
        return None
    source = HostFeature(attribute.slot, array, attribute.dim)
    is_ranked = attribute.level == "node" and source.row_bytes > NARROW_ROW_BYTES
    return Candidate(source, attribute.slot[0], is_ranked)


def cache_refusal(attributes: list[Attribute], keep_on_host: Collection[str]) -> str:
    """Why a feature cache would be of no use for a graph with these `attributes`."""
    for attribute in attributes:
        if is_cacheable(attribute, keep_on_host):
            return ""
    return "all features are learned, on a device, or kept on the host"


def pad_refusal(graph: GraphView) -> str:
    """Why the batches of `graph` cannot have a fixed shape."""
    return graph.pad_refusal or _not_dense_refusal(graph, "it has no fixed shape")


def device_refusal(
    graph: GraphView, keep_on_host: Collection[str], cache_bytes: int, allows_learned: bool
) -> str:
    """Why the device engine could not read the rows of `graph`, as far as the host can tell.

    A learned tensor on the host is read only by waiting for the device, so that must be allowed.
    """
    if refusal := _not_dense_refusal(graph, "only the host can index it"):
        return refusal
    for attribute in graph.contents.attributes:
        name, array = slot_name(attribute.slot), host_array(attribute)
        if array is None:
            value = attribute.value
            is_learned_on_host = isinstance(value, Tensor) and value.is_cpu
            if attribute.level != "graph" and is_learned_on_host and not allows_learned:
                return f"{name} is learned and on the host. Move it to the GPU"
        elif is_kept(attribute.slot, keep_on_host):
            return f"keep_on_host asks for the rows of {name} on the host. Keep only ids there"
        elif placement_of(array, attribute.dim) is Placement.PAGEABLE:
            cache_bytes -= array.nbytes
            if cache_bytes < 0 or not is_cacheable(attribute, keep_on_host):
                return pageable_refusal(attribute)
    return ""


def pageable_refusal(attribute: Attribute) -> str:
    """The refusal of the device engine for an array that only the host can read."""
    remedy = "Move it to the GPU, or replace it with its pin_memory()"
    if is_cacheable(attribute, ()):
        remedy += ", or pass a feature_cache that holds it whole"
    return f"{slot_name(attribute.slot)} is in pageable host memory. {remedy}"


def _not_dense_refusal(graph: GraphView, consequence: str) -> str:
    """A refusal that names the first sparse matrix or list with rows in `graph`, if it has one."""
    slots: list[Slot] = [(edge_type, "adj_t") for edge_type in graph.adjacencies]
    for attribute in graph.contents.attributes:
        if attribute.level != "graph" and not is_dense_array(attribute.value):
            slots.append(attribute.slot)
    if not slots:
        return ""
    return f"{slot_name(slots[0])} is not a dense array, so {consequence}"
