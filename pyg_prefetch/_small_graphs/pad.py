"""`pad=True` for batches of small graphs: adds graphs to a batch so that its shapes are fixed.

A padded batch has `batch_size + 1` graphs. The last one holds all padding nodes and edges. A short
batch is first filled up with graphs that have no nodes. A batch that is cut from storage is padded
by the kernel that joins it, and any other afterwards, with the same result.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch_geometric import EdgeIndex, Index
from torch_geometric.data import Batch

from .. import _internals as internals
from .._dataloaders import length_of
from .._keys import Slot
from .._memo import Memos, fingerprint
from .._source import Unsupported
from .corrections import NARROW_DTYPES
from .cut import GRAPHS, MASK_NAMES, NODES, Cut, Cutter
from .items import AnyGraph
from .join import batch_and_ptr
from .pad_plan import (
    SHAPELESS,
    Measurement,
    PaddingPlan,
    all_indices,
    measure,
    measure_trials,
    most_graphs_of,
    not_a_graph,
    slices_in,
)


class _IdRange(NamedTuple):
    """The ids that an attribute's padding may point to. Both have the shape of its `__inc__`."""

    start: np.ndarray
    size: np.ndarray


def padder_for(loader: Any, memos: Memos) -> "BatchPadder":
    """Returns an earlier epoch's padder, unless something that its sizes depend on has changed."""
    batch_size = most_graphs_of(loader)
    if batch_size is None:
        raise Unsupported(
            "the loader's batch_sampler has no batch_size to fix the number of graphs"
        )
    collater, dataset = loader.collate_fn, loader.dataset
    keys = list(collater.follow_batch or ()), list(collater.exclude_keys or ())
    stamp = batch_size, keys, length_of(dataset), fingerprint(getattr(dataset, "transform", None))
    return memos.get("padder", stamp, lambda: BatchPadder(loader, batch_size))


class BatchPadder:
    """Pads the batches of one loader. The constructor reads trial batches to choose the sizes."""

    def __init__(self, loader: Any, batch_size: int) -> None:
        self._loader, self._batch_size = loader, batch_size
        self._make_plan(measure_trials(loader))

    def _make_plan(self, measurements: list[Measurement]) -> None:
        graphs_per_batch = min(self._batch_size, len(all_indices(self._loader)))
        most_entries = getattr(self._loader.batch_sampler, "most_entries", {})
        self._plan = PaddingPlan(measurements, graphs_per_batch, most_entries)
        self._rows: _RowPlan | None = None

    def _totals_for(self, real_graphs: int, real_totals: list[int]) -> tuple[int, list[int]]:
        """Chooses a padded batch's number of graphs, and the total of each of the plan's groups."""
        return max(self._batch_size, real_graphs) + 1, self._plan.totals_for(real_totals)

    def _counts(
        self, num_graphs: int, real_totals: list[int], totals: list[int]
    ) -> tuple[int, int, int]:
        entries = sum([totals[group] for group in self._plan.masked.values()])
        real = sum([real_totals[group] for group in self._plan.masked.values()])
        return hash((num_graphs, *totals)), entries - real, entries

    def pad_cut(self, cut: Cut) -> tuple[int, int, int] | None:
        """Has a cut come out padded, and returns what `pad` does. With None, it is left to that."""
        if self._rows is None or self._rows.cutter is not cut.cutter:
            self._rows = _RowPlan(self._plan, cut.cutter)
        if not self._rows.applies:
            return None
        real_totals = cut.slices[self._rows.of_groups, -1].tolist()
        num_graphs, totals = self._totals_for(len(cut.graphs), real_totals)
        slices = self._rows.extend(cut.slices, num_graphs, totals)
        if slices is None:
            return None
        cut.slices = slices
        return self._counts(num_graphs, real_totals, totals)

    def _plan_for(self, batch: AnyGraph, slices: dict[Slot, np.ndarray]) -> PaddingPlan:
        """Returns the plan from the trials, or a new one if this batch contradicts them."""
        if slices.keys() != self._plan.sizes.keys():  # the user may have changed the graphs
            self._make_plan(measure_trials(self._loader))
        if not self._plan.fits(batch, slices):
            self._make_plan([*self._plan.measurements, measure(batch, batch.num_graphs)])
        return self._plan

    def pad(self, batch: AnyGraph) -> tuple[int, int, int]:
        """Pads a newly joined batch in place, and adds the `pad_*_mask`s that mark what is real.

        Returns a hash of its shapes, the number of padding nodes and edges, and that of all.
        """
        if not isinstance(batch, Batch):
            raise not_a_graph(batch)
        real_graphs, real_slices = batch.num_graphs, slices_in(batch)
        plan = self._plan_for(batch, real_slices)
        real_totals = [int(real_slices[group[0]][-1]) for group in plan.groups]
        num_graphs, totals = self._totals_for(real_graphs, real_totals)
        # These come first, as they may have to take the batch apart while it is still unchanged.
        id_ranges = {
            slot: _padding_ids(batch, slot, targets, real_totals, totals)
            for slot, targets in plan.targets.items()
        }

        stores = internals.keyed_stores(batch)
        padded_slices = _padded_slices(real_slices, plan, totals, num_graphs - real_graphs)
        for slot, slices in padded_slices.items():
            key, name = slot
            values, id_range = internals.contents(stores[key]), id_ranges.get(slot)
            real, total = int(slices[real_graphs]), int(slices[-1])
            if name == NODES:
                _set_batch_and_ptr(values, "", slices)
                if "num_nodes" in values:
                    values["num_nodes"] = total
                    internals.set_node_counts(stores[key], np.diff(slices).tolist())
            elif type(values[name]) is list:
                values[name] = values[name] + [None] * (total - real)
            else:
                values[name] = _padded_tensor(values[name], plan, slot, total - real, id_range)
            _pad_records(batch, slot, values, slices, id_range)
        for (key, name), group in plan.masked.items():
            mask = _mask(real_totals[group], totals[group])
            internals.contents(stores[key])[MASK_NAMES[name]] = mask
        internals.contents(stores[None])["pad_graph_mask"] = _mask(real_graphs, num_graphs)
        internals.set_num_graphs(batch, num_graphs)
        return self._counts(num_graphs, real_totals, totals)


class _RowPlan:
    """A `PaddingPlan` in terms of a cutter's rows: each is a multiple of one that leads it."""

    def __init__(self, plan: PaddingPlan, cutter: Cutter) -> None:
        self.cutter, rows = cutter, cutter.padded_rows
        self.applies = (
            rows.keys() == plan.sizes.keys()
            and plan.targets.keys() <= cutter.increments.keys()
            and all(plan.targets[s].shape == cutter.increments[s].shape for s in plan.targets)
            and not cutter.has_replaced
            and all(rule.dtype is not None for rule in cutter.left_to_torch)
            and all(rule.slot not in plan.targets for rule in cutter.left_to_torch)
            and not any(cutter.increments[rule.slot].shape for rule in cutter.left_to_torch)
        )
        if not self.applies:
            return
        self.of_groups = np.array([rows[group[0]] for group in plan.groups], np.int64)
        self._unbounded = []  # the increments of ids that count something with no attribute
        leaders = {GRAPHS: (GRAPHS, 1)}
        leaders |= {rows[slot]: (GRAPHS, size) for slot, size in plan.per_graph.items()}
        leaders |= {rows[slot]: (rows[group[0]], 1) for group in plan.groups for slot in group}
        for slot, (first, shape) in cutter.increments.items():
            targets = plan.targets.get(slot)
            for element, row in enumerate(range(first, first + math.prod(shape))):
                if targets is None:
                    leaders[row] = GRAPHS, 0
                elif targets.min() >= 0:
                    leaders[row] = self.of_groups[targets.flat[element]], 1
                else:
                    leaders[row] = row, 1
                    self._unbounded.append(row)
        pairs = np.array([leaders[row] for row in range(len(leaders))], np.int64)
        self._leaders, self._factors = pairs[:, 0].copy(), pairs[:, 1:].copy()

    def extend(self, real: np.ndarray, num_graphs: int, totals: list[int]) -> np.ndarray | None:
        """Returns the slices with the added graphs, or None if `real` contradicts the plan."""
        slices, length = np.empty((len(real), num_graphs + 1), np.int64), real.shape[1]
        slices[:, :length], slices[:, length:] = real, real[:, -1:]
        slices[GRAPHS] = np.arange(num_graphs + 1)
        slices[self.of_groups, -1] = totals
        for row in self._unbounded:
            slices[row, -1] += 1
        slices = slices.take(self._leaders, 0)
        slices *= self._factors
        return slices if slices[:, :length].tobytes() == real.tobytes() else None


def _padded_slices(
    real_slices: dict[Slot, np.ndarray], plan: PaddingPlan, totals: list[int], added_graphs: int
) -> dict[Slot, np.ndarray]:
    slices = {}
    for group, total in zip(plan.groups, totals, strict=True):
        real = real_slices[group[0]]
        added = [real[-1]] * (added_graphs - 1) + [total]  # the last graph takes all the rest
        slices.update(dict.fromkeys(group, np.concatenate([real, added])))
    for slot, size in plan.per_graph.items():  # each added graph takes as much as a real one
        slices[slot] = size * np.arange(len(real_slices[slot]) + added_graphs, dtype=np.int64)
    return slices


def _padding_ids(
    batch: AnyGraph, slot: Slot, targets: np.ndarray, real_totals: list[int], totals: list[int]
) -> _IdRange:
    """Returns ids that touch nothing real: for `edge_index`, those of the padding graph's nodes."""
    if targets.min() >= 0:
        start = np.array(real_totals)[targets]
        return _IdRange(start, np.array(totals)[targets] - start)
    # The indices count something that the graphs have no attribute for, such as clusters. All
    # padding then points to the first id after the real ones.
    key, name = slot
    _, inc_dict = internals.batch_records(batch, key)
    last_graph = batch.get_example(batch.num_graphs - 1)
    store = internals.keyed_stores(last_graph)[key]
    increment = torch.as_tensor(last_graph.__inc__(name, store[name], store)).cpu()
    start = (inc_dict[name][-1].cpu() + increment).numpy().reshape(targets.shape)
    return _IdRange(start, np.ones_like(start))


def _padded_tensor(
    value: Tensor, plan: PaddingPlan, slot: Slot, count: int, id_range: _IdRange | None
) -> Tensor:
    """Returns `value` with `count` more entries: zeros, or indices spread evenly over a range."""
    if isinstance(value, (EdgeIndex, Index)):
        padded = _padded_tensor(value.as_tensor(), plan, slot, count, id_range)
        return _with_class_of(value, padded, id_range)
    shape = list(plan.shapes[slot] if value.shape == SHAPELESS else value.shape)
    dim = plan.cat_dims[slot]
    shape[dim] = count
    if id_range is None:
        return torch.cat([value, value.new_zeros(shape)], dim)
    # The padded total decides, so that batches of one shape also have one dtype.
    if value.dtype in NARROW_DTYPES:
        last_id = np.max(id_range.start + id_range.size) - 1
        value = value.long() if last_id > torch.iinfo(value.dtype).max else value
    along_dim = [1] * len(shape)
    along_dim[dim] = count
    ids = np.empty(shape, np.int64)
    ids[...] = id_range.start + np.arange(count).reshape(along_dim) * id_range.size // max(1, count)
    return torch.cat([value, torch.from_numpy(ids).to(value.device, value.dtype)], dim)


def _with_class_of(real: Any, padded: Tensor, id_range: _IdRange | None) -> Tensor:
    """Makes `padded` an `EdgeIndex` or `Index` like `real`, with all that is still true of it.

    Padding ids ascend from the end of the real ones, so they keep any order. Within one set of
    nodes, padding edges are self-loops, so they keep a graph undirected. PyG's record of each
    graph's own size is left out: `torch.compile` would compile anew whenever that differs.
    """
    is_shifted = id_range is not None
    start, size = id_range or (np.array(0), np.array(1))
    index: Tensor
    if isinstance(real, Index):
        dim_size = None if real.dim_size is None else max(real.dim_size, (start + size).item())
        index = Index(padded, dim_size=dim_size, is_sorted=real.is_sorted and is_shifted)
    else:
        firsts, ends = (np.broadcast_to(a, (2, 1)).ravel().tolist() for a in (start, start + size))
        sizes = zip(real.sparse_size(), ends, strict=True)
        index = EdgeIndex(
            padded,
            sparse_size=tuple(None if own is None else max(own, end) for own, end in sizes),
            sort_order=real.sort_order if is_shifted else None,
            is_undirected=real.is_undirected and firsts[0] == firsts[1] and ends[0] == ends[1],
        )
    return index


def _pad_records(
    batch: AnyGraph,
    slot: Slot,
    values: dict[str, Any],
    slices: np.ndarray,
    id_range: _IdRange | None,
) -> None:
    """Extends what `to_data_list` and `follow_batch` know of an attribute to the added graphs."""
    key, name = slot
    slice_dict, inc_dict = internals.batch_records(batch, key)
    if name not in slice_dict:  # PyG's own `batch` vector has no records
        return
    if f"{name}_ptr" in values and f"{name}_ptr" not in slice_dict:
        _set_batch_and_ptr(values, f"{name}_", slices)
    slice_dict[name] = torch.from_numpy(slices)
    if inc_dict[name] is not None:
        real_offsets = inc_dict[name].numpy(force=True)
        real_graphs, *offset_shape = real_offsets.shape
        offsets = np.empty((len(slices) - 1, *offset_shape), real_offsets.dtype)
        offsets[:real_graphs] = real_offsets
        offsets[real_graphs:] = 0 if id_range is None else id_range.start
        inc_dict[name] = torch.from_numpy(offsets)


def _set_batch_and_ptr(values: dict[str, Any], prefix: str, slices: np.ndarray) -> None:
    device = values[f"{prefix}ptr"].device
    graph_of_entry, ptr = batch_and_ptr(slices[1:] - slices[:-1])
    values[f"{prefix}batch"], values[f"{prefix}ptr"] = graph_of_entry.to(device), ptr.to(device)


def _mask(real: int, total: int) -> Tensor:
    mask = np.zeros(total, bool)
    mask[:real] = True
    return torch.from_numpy(mask)
