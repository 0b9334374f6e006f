"""`pad=True` for batches of small graphs: adds graphs to a batch so that its shapes are fixed.

A padded batch has `batch_size + 1` graphs. The last one, the padding graph, holds all padding
nodes and edges. A short batch is first filled up with graphs that have no nodes.

An attribute's `bounds` say where each graph begins in it, and where the last one ends. Padding
first extends those to the added graphs, and then makes each attribute as long as its bounds say.
A `length` is a size that varies from graph to graph, and that several attributes may share, such
as the number of edges. Its `total` is its sum over a batch. An attribute's `targets` are the
lengths that its indices point into, as those of `edge_index` point into the nodes. Its `form`
is the shape that it had in the trial batches, and the dimension along which it is joined.
`FORMLESS` is the shape of `torch.tensor([])`.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch_geometric import EdgeIndex, Index
from torch_geometric.data import Batch

from .. import _internals as internals
from .._keys import Slot
from .join import batch_and_ptr
from .lengths import NODES, Lengths, bounds_in
from .narrow_ids import NARROW_DTYPES
from .schema import AnyGraph
from .survey import FORMLESS, SizeSurvey, TensorForm, check_can_be_padded

# The attributes that count as a store's nodes and as its edges, and the mask that each gets.
_MASK_NAMES = {NODES: "pad_node_mask", "edge_index": "pad_edge_mask"}


class PaddingReport(NamedTuple):
    """What padding one batch has added, for `stats`."""

    shape_id: int  # equal for batches of equal shapes
    padding: int  # nodes and edges
    entries: int  # nodes and edges, with the padding


class _IndexRange(NamedTuple):
    """The ids that an attribute's padding may point to. Both have the shape of its `__inc__`."""

    start: np.ndarray
    size: np.ndarray


class BatchPadder:
    """Pads the batches of one loader. The constructor reads trial batches to choose the sizes."""

    def __init__(self, loader: Any) -> None:
        self._batch_size: int = loader.batch_sampler.batch_size
        self._survey = SizeSurvey(loader)

    def pad(self, batch: AnyGraph) -> PaddingReport:
        """Pads a newly joined batch in place, and adds the `pad_*_mask`s that mark what is real.

        The records that `to_data_list` needs are extended to the added graphs.
        """
        if not isinstance(batch, Batch):
            check_can_be_padded([batch])
        real_graphs, real_bounds = batch.num_graphs, bounds_in(batch)
        plan = self._survey.plan_for(batch, real_bounds)
        real_totals = [int(real_bounds[members[0]][-1]) for members in plan.lengths.members]
        totals = plan.ladder.totals_for(real_totals)
        num_graphs = max(self._batch_size, real_graphs) + 1
        bounds = _padded_bounds(real_bounds, plan.lengths, totals, num_graphs - real_graphs)
        # These come first, as they may have to take the batch apart while it is still unchanged.
        index_ranges = {
            slot: _padding_range(batch, slot, targets, real_totals, totals)
            for slot, targets in plan.lengths.targets.items()
        }

        stores, padding, entries = internals.keyed_stores(batch), 0, 0
        for slot, slot_bounds in bounds.items():
            key, name = slot
            values, index_range = internals.contents(stores[key]), index_ranges.get(slot)
            real, total = int(slot_bounds[real_graphs]), int(slot_bounds[-1])
            if name == NODES:
                _pad_nodes(stores[key], slot_bounds)
            elif type(values[name]) is list:
                values[name] = values[name] + [None] * (total - real)
            else:
                value, form = values[name], plan.forms[slot]
                values[name] = _padded_tensor(value, form, total - real, index_range)
                if isinstance(value, (EdgeIndex, Index)):
                    values[name] = _with_class_of(value, values[name], index_range)
            _pad_records(batch, slot, values, slot_bounds, index_range)
            if name in _MASK_NAMES:
                values[_MASK_NAMES[name]] = _mask(real, total)
                padding += total - real
                entries += total
        internals.contents(stores[None])["pad_graph_mask"] = _mask(real_graphs, num_graphs)
        internals.set_num_graphs(batch, num_graphs)
        return PaddingReport(hash((num_graphs, *totals)), padding, entries)


def _padded_bounds(
    real_bounds: dict[Slot, np.ndarray], lengths: Lengths, totals: list[int], added_graphs: int
) -> dict[Slot, np.ndarray]:
    """Returns each attribute's bounds with those of the added graphs.

    In an attribute that has a length, the padding graph takes all that is missing to its total. In
    a per-graph attribute, every added graph takes as much as a real one.
    """
    bounds = {}
    for members, total in zip(lengths.members, totals, strict=True):
        real = real_bounds[members[0]]
        added = [real[-1]] * (added_graphs - 1) + [total]
        bounds.update(dict.fromkeys(members, np.concatenate([real, added])))
    for slot, size in lengths.per_graph.items():
        bounds[slot] = size * np.arange(len(real_bounds[slot]) + added_graphs, dtype=np.int64)
    return bounds


def _padding_range(
    batch: AnyGraph, slot: Slot, targets: np.ndarray, real_totals: list[int], totals: list[int]
) -> _IndexRange:
    """Returns the ids to which an index attribute's padding may point, so as to touch nothing real.

    They are the padding graph's own ids in the lengths `targets`: its nodes, for `edge_index`.
    """
    if targets.min() >= 0:
        start = np.array(real_totals)[targets]
        return _IndexRange(start, np.array(totals)[targets] - start)
    # The indices count something that the graphs have no attribute for, such as clusters. All
    # padding then points to the first id after the real ones.
    key, name = slot
    _, inc_dict = internals.batch_records(batch, key)
    last_graph = batch.get_example(batch.num_graphs - 1)
    store = internals.keyed_stores(last_graph)[key]
    increment = torch.as_tensor(last_graph.__inc__(name, store[name], store)).cpu()
    start = (inc_dict[name][-1].cpu() + increment).numpy().reshape(targets.shape)
    return _IndexRange(start, np.ones_like(start))


def _padded_tensor(
    value: Tensor, form: TensorForm, count: int, index_range: _IndexRange | None
) -> Tensor:
    """Returns `value` with `count` more entries: zeros, or indices spread evenly over a range."""
    if isinstance(value, (EdgeIndex, Index)):
        value = value.as_tensor()
    # If every graph had `torch.tensor([])`, the batch does not show the shape of an entry.
    shape = list(form.shape if value.shape == FORMLESS else value.shape)
    shape[form.dim] = count
    if index_range is None:
        filler = value.new_zeros(shape)
    else:
        # The padded total decides, so that batches of one shape also have one dtype.
        last_id = np.max(index_range.start + index_range.size) - 1
        if value.dtype in NARROW_DTYPES and last_id > torch.iinfo(value.dtype).max:
            value = value.long()
        along_dim = [1] * len(shape)
        along_dim[form.dim] = count
        entry_numbers = np.arange(count).reshape(along_dim)
        ids = np.empty(shape, np.int64)
        ids[...] = index_range.start + entry_numbers * index_range.size // max(1, count)
        filler = torch.from_numpy(ids).to(value.device, value.dtype)
    return torch.cat([value, filler], form.dim)


def _with_class_of(real: Any, padded: Tensor, index_range: _IndexRange | None) -> Any:
    """Makes `padded` an `EdgeIndex` or `Index` like `real`, with all that is still true of it.

    Padding ids ascend from the end of the real ones, so they keep any order. Within one set of
    nodes, padding edges are self-loops, so they keep a graph undirected. PyG's record of each
    graph's own size is left out: `torch.compile` would compile anew whenever that differs.
    """
    is_shifted = index_range is not None
    start, size = index_range or (np.array(0), np.array(1))
    if isinstance(real, Index):
        dim_size = None if real.dim_size is None else max(real.dim_size, (start + size).item())
        return Index(padded, dim_size=dim_size, is_sorted=real.is_sorted and is_shifted)

    firsts, ends = (np.broadcast_to(a, (2, 1)).ravel().tolist() for a in (start, start + size))
    sizes = zip(real.sparse_size(), ends, strict=True)
    return EdgeIndex(
        padded,
        sparse_size=tuple(None if own is None else max(own, end) for own, end in sizes),
        sort_order=real.sort_order if is_shifted else None,
        is_undirected=real.is_undirected and firsts[0] == firsts[1] and ends[0] == ends[1],
    )


def _pad_nodes(store: Any, bounds: np.ndarray) -> None:
    """Gives a store the `batch`, `ptr` and `num_nodes` of graphs whose nodes have `bounds`."""
    values, node_counts = internals.contents(store), bounds[1:] - bounds[:-1]
    _set_batch_and_ptr(values, "batch", "ptr", node_counts)
    if "num_nodes" in values:
        values["num_nodes"] = int(bounds[-1])
        internals.set_node_counts(store, node_counts.tolist())


def _pad_records(
    batch: AnyGraph,
    slot: Slot,
    values: dict[str, Any],
    bounds: np.ndarray,
    index_range: _IndexRange | None,
) -> None:
    """Extends what a batch records about one attribute to the added graphs.

    That is its slices and offsets, and in its store's `values` the vectors of `follow_batch`.
    """
    key, name = slot
    slice_dict, inc_dict = internals.batch_records(batch, key)
    if name not in slice_dict:  # PyG's own `batch` vector has no records
        return
    if f"{name}_ptr" in values and f"{name}_ptr" not in slice_dict:
        _set_batch_and_ptr(values, f"{name}_batch", f"{name}_ptr", bounds[1:] - bounds[:-1])
    slice_dict[name] = torch.from_numpy(bounds)
    if inc_dict[name] is not None:
        real_offsets = inc_dict[name].numpy(force=True)
        real_graphs, *offset_shape = real_offsets.shape
        offsets = np.empty((len(bounds) - 1, *offset_shape), real_offsets.dtype)
        offsets[:real_graphs] = real_offsets
        offsets[real_graphs:] = 0 if index_range is None else index_range.start
        inc_dict[name] = torch.from_numpy(offsets)


def _set_batch_and_ptr(
    values: dict[str, Any], batch_name: str, ptr_name: str, sizes: np.ndarray
) -> None:
    """Replaces a pair of `batch` and `ptr` vectors by those for graphs of `sizes`."""
    device = values[ptr_name].device
    graph_of_entry, ptr = batch_and_ptr(sizes)
    values[batch_name], values[ptr_name] = graph_of_entry.to(device), ptr.to(device)


def _mask(real: int, total: int) -> Tensor:
    """Returns a vector of `total` booleans, of which the first `real` are true."""
    mask = np.zeros(total, bool)
    mask[:real] = True
    return torch.from_numpy(mask)
