"""Mends, or refuses, the batches that PyG joins wrongly.

PyG adds each graph's offset in the ids' own dtype, so in uint8 node 99 of the third graph of 100
nodes becomes 43. The batch records the offsets, so the true ids can be worked out afterwards.
"""

import copy
from collections import defaultdict
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Batch
from torch_geometric.loader.dataloader import Collater

from .. import _internals as internals
from .._keys import Slot
from .items import AnyGraph, attributes_of

NARROW_DTYPES = frozenset((torch.uint8, torch.int8, torch.int16, torch.int32))

# Below this offset, an int32 id wraps round only in a graph of over a billion nodes.
_SAFE_INT32_OFFSET = 2**30


def join_with_pyg(graphs: list[AnyGraph], collater: Collater) -> AnyGraph:
    """Joins graphs as `collater` does, except that no id wraps round and no type is lost."""
    _check_same_types(graphs)
    batch = Batch.from_data_list(
        _with_common_dtypes(graphs),
        follow_batch=collater.follow_batch,
        exclude_keys=collater.exclude_keys,
    )
    return with_true_ids(batch)


def _check_same_types(graphs: list[AnyGraph]) -> None:
    """Raises where PyG would drop a node or edge type, or shift its edges into other graphs."""
    types = [
        {key for key, store in internals.keyed_stores(graph).items() if key and len(store)}
        for graph in graphs
    ]
    if odd_types := set.union(*types) - set.intersection(*types):
        names = ", ".join(sorted(map(repr, odd_types)))
        raise ValueError(
            f"A batch cannot be joined, as only some graphs have {names}. Give every graph each "
            "node and edge type, with empty tensors where it has none, such as "
            "edge_index=torch.empty(2, 0, dtype=torch.long)"
        )


def _with_common_dtypes(items: list[AnyGraph]) -> list[AnyGraph]:
    """Gives narrow tensors the dtype that joining will give them, in copies of their graphs.

    Otherwise one graph's ids could wrap round in a dtype of which the batch shows no trace.
    """
    graphs = list(items)
    tensors: dict[Slot, dict[int, Tensor]] = defaultdict(dict)
    for position, graph in enumerate(graphs):
        for slot, value in attributes_of(graph).items():
            if isinstance(value, Tensor):
                tensors[slot][position] = value
    for (key, name), by_position in tensors.items():
        dtypes = {value.dtype for value in by_position.values()}
        if len(dtypes) == 1 or dtypes.isdisjoint(NARROW_DTYPES):
            continue
        common = reduce(torch.promote_types, dtypes)
        for position, value in by_position.items():
            if value.dtype in NARROW_DTYPES:
                graphs[position], contents = internals.shallow_copy(graphs[position])
                contents[key][name] = value.to(common)
    return graphs


def with_true_ids(value: Any) -> Any:
    """Returns a `Batch`, or a tuple, list or dict of them, with int64 for ids that wrapped round.

    If none did, that is `value` itself. Otherwise it is a copy.
    """
    if isinstance(value, Batch):
        return _batch_with_true_ids(value)
    if isinstance(value, dict):
        return _with_parts(value, {key: with_true_ids(part) for key, part in value.items()})
    if isinstance(value, (list, tuple)):
        return _with_parts(value, dict(enumerate(map(with_true_ids, value))))
    return value


def _with_parts(container: Any, parts: dict[Any, Any]) -> Any:
    """Returns `container` if it holds `parts` already, and otherwise a copy that does."""
    if all(container[key] is part for key, part in parts.items()):
        return container
    if isinstance(container, tuple):
        return getattr(container, "_make", type(container))(parts.values())
    container = copy.copy(container)
    for key, part in parts.items():
        container[key] = part
    return container


def _batch_with_true_ids(batch: AnyGraph) -> AnyGraph:
    for key, store in internals.keyed_stores(batch).items():
        slices, offsets = internals.batch_records(batch, key)
        for name, value in internals.contents(store).items():
            if type(value) is Tensor and value.dtype not in NARROW_DTYPES:
                continue
            ids = _true_ids(batch, store, name, value, slices.get(name), offsets.get(name))
            if ids is not value:
                batch, contents = internals.shallow_copy(batch)
                contents[key][name] = ids
    return batch


def _true_ids(batch: AnyGraph, store: Any, name: str, value: Any, slices: Any, offsets: Any) -> Any:
    """Returns one attribute of a batch, widened if it has wrapped round.

    PyG joins a dict or list of tensors part by part, and its records then have the same form.
    """
    if isinstance(offsets, dict) and isinstance(value, dict):
        parts = {
            key: _true_ids(batch, store, str(key), part, slices.get(key), offsets.get(key))
            for key, part in value.items()
        }
        return _with_parts(value, parts)
    if isinstance(offsets, list) and isinstance(value, list):
        records = enumerate(zip(value, slices, offsets, strict=False))
        return _with_parts(value, {i: _true_ids(batch, store, name, *each) for i, each in records})
    if isinstance(offsets, Tensor) and isinstance(value, Tensor) and value.dtype in NARROW_DTYPES:
        return unwrapped(value, batch.__cat_dim__(name, value, store) or 0, slices, offsets)
    return value


def unwrapped(ids: Tensor, dim: int, slices: Tensor, offsets: Tensor) -> Tensor:
    """Takes each graph's offset off in the narrow dtype, which undoes a wrap, and adds it in int64.

    Ids that no longer fit the records were edited after joining, and are returned as they are.
    """
    least_risky_offset = _SAFE_INT32_OFFSET if ids.dtype == torch.int32 else 1
    if offsets.max() < least_risky_offset or ids.ndim == 0 or ids.shape[dim] != slices[-1]:
        return ids
    # An id that wrapped round lies less than its offset above the dtype's least value.
    if ids.numel() == 0 or int(ids.min()) >= torch.iinfo(ids.dtype).min + int(offsets.max()):
        return ids
    offsets = offsets.to(ids.device)
    parts = zip(ids.long().split(slices.diff().tolist(), dim), offsets, strict=True)
    true_parts = [(part - offset).to(ids.dtype).long() + offset for part, offset in parts]
    true_ids = torch.cat(true_parts, dim)
    if torch.equal(true_ids, ids.long()):
        return ids
    ends = zip(true_parts, offsets[1:], strict=False)
    return true_ids if all((part < end).all() for part, end in ends) else ids
