"""`pad=True` for batches of small graphs: adds graphs to a batch so that its shapes are fixed.

A padded batch has `batch_size + 1` graphs. The last one, the padding graph, holds all padding
nodes and edges. A short batch is first filled up with graphs that have no nodes.
"""

import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import SequentialSampler
from torch_geometric.data import Batch

from .. import _rng
from .._compat import internals
from .._keys import Slot, slot_name
from .items import read_items
from .join import batch_and_ptr
from .lengths import NODES, Lengths, Measurement, bounds_in, find_lengths, measure_batch
from .schema import AnyGraph, is_single_graph
from .totals import TotalsLadder

_TRIAL_BATCHES = 16
_LEAST_TRIAL_GRAPHS = 256


class PaddingReport(NamedTuple):
    """What padding one batch has added, for `stats`."""

    shape_id: int  # equal for batches of equal shapes
    padding: int  # nodes and edges
    entries: int  # nodes and edges, with the padding


class _TensorForm(NamedTuple):
    """The shape of a joined tensor, as some trial batch had it, and the dimension that varies."""

    shape: tuple[int, ...]
    dim: int


class BatchPadder:
    """Pads the batches of one loader. The constructor reads trial batches to choose the sizes."""

    def __init__(self, loader: Any) -> None:
        self._loader, self._settings = loader, _settings_of(loader)
        self._batch_size: int = loader.batch_sampler.batch_size
        self._measurements: list[Measurement] = []
        self._forms: dict[Slot, _TensorForm] = {}
        self._read_trial_batches()

    def suits(self, loader: Any) -> bool:
        """Whether the sizes were chosen for a loader that is set up as `loader` is now."""
        return self._settings == _settings_of(loader)

    # Choosing the sizes

    def _read_trial_batches(self) -> None:
        """Starts afresh from trial batches. A random transform draws from RNGs of their own."""
        loader = self._loader
        self._measurements, self._forms = [], {}
        with _rng.PrivateGenerators(_rng.seeded(0)).as_globals():
            for indices in _trial_indices(loader, self._batch_size):
                items = read_items(loader.dataset, indices)
                for item in items:
                    _check_single_graph(item)
                self._take_note_of(loader.collate_fn(items))
        if self._measurements:
            self._choose_sizes()

    def _take_note_of(self, batch: AnyGraph) -> None:
        """Adds a batch to those from which the sizes are chosen."""
        measurement = measure_batch(batch)
        if self._measurements:
            _check_same_attributes(set(measurement.sizes), set(self._measurements[0].sizes))
        self._measurements.append(measurement)
        stores = internals.keyed_stores(batch)
        for key, name in measurement.sizes:
            value = stores[key][name]
            if isinstance(value, Tensor) and (value.numel() or (key, name) not in self._forms):
                dim = batch.__cat_dim__(name, value, stores[key]) or 0
                self._forms[key, name] = _TensorForm(tuple(value.shape), dim % value.ndim)

    def _choose_sizes(self) -> None:
        """Works out the lengths and their ladder of totals from the batches noted so far."""
        self._lengths = lengths = find_lengths(self._measurements)
        trials = []
        for measurement in self._measurements:
            columns = [measurement.sizes[members[0]] for members in lengths.members]
            trials.append(np.array(columns).T if columns else np.zeros((1, 0), np.int64))
        graphs_per_batch = min(self._batch_size, len(self._loader.dataset))
        self._ladder = TotalsLadder(trials, graphs_per_batch, _indexed_by(lengths))

    def _is_as_expected(self, bounds: dict[Slot, np.ndarray]) -> bool:
        """Whether a batch has the known attributes, and their sizes go together as before."""
        if not self._measurements or bounds.keys() != self._measurements[0].sizes.keys():
            return False
        for members in self._lengths.members:
            if len({bounds[slot].tobytes() for slot in members}) > 1:
                return False
        for slot, size in self._lengths.per_graph.items():
            if (bounds[slot][1:] - bounds[slot][:-1] != size).any():
                return False
        return True

    def _learn_from(self, batch: AnyGraph, bounds: dict[Slot, np.ndarray]) -> None:
        """Chooses the sizes again, since the trial batches did not foresee `batch`."""
        if self._measurements and bounds.keys() != self._measurements[0].sizes.keys():
            self._read_trial_batches()  # the user may have changed the graphs or their transform
        self._take_note_of(batch)
        self._choose_sizes()

    # Padding

    def pad(self, batch: AnyGraph) -> PaddingReport:
        """Pads a newly joined batch in place, keeping the records that `to_data_list` needs."""
        if not isinstance(batch, Batch):
            _check_single_graph(batch)
        bounds = bounds_in(batch)
        if not self._is_as_expected(bounds):
            self._learn_from(batch, bounds)
        lengths, real_graphs = self._lengths, batch.num_graphs
        added_graphs = max(0, self._batch_size - real_graphs) + 1
        real_totals = [int(bounds[members[0]][-1]) for members in lengths.members]
        totals = self._ladder.totals_for(real_totals)

        # Indices come first, as they may have to ask the batch while it is still unchanged.
        index_ranges = {
            slot: _padding_range(batch, slot, targets, real_totals, totals)
            for slot, targets in lengths.targets.items()
        }
        padded_bounds: dict[Slot, np.ndarray] = {}
        for members, total in zip(lengths.members, totals, strict=True):
            extended = _extend(bounds[members[0]], added_graphs, size_of_each=0)
            extended[-1] = total
            padded_bounds.update(dict.fromkeys(members, extended))
        for slot, size in lengths.per_graph.items():
            padded_bounds[slot] = _extend(bounds[slot], added_graphs, size_of_each=size)

        stores, padding, entries = internals.keyed_stores(batch), 0, 0
        for slot, slot_bounds in padded_bounds.items():
            key, name = slot
            values = internals.contents(stores[key])
            real, total = int(slot_bounds[real_graphs]), int(slot_bounds[-1])
            if name == NODES:
                _pad_nodes(stores[key], slot_bounds)
            else:
                if type(values[name]) is list:
                    values[name] = values[name] + [None] * added_graphs
                else:
                    form, indices = self._forms[slot], index_ranges.get(slot)
                    values[name] = _padded_tensor(values[name], form, total - real, indices)
                _pad_records(batch, slot, values, slot_bounds, index_ranges.get(slot))
            if name in _MASKS:
                values[_MASKS[name]] = _mask(real, total)
                padding, entries = padding + total - real, entries + total
        num_graphs = real_graphs + added_graphs
        internals.contents(stores[None])["pad_graph_mask"] = _mask(real_graphs, num_graphs)
        internals.set_num_graphs(batch, num_graphs)
        return PaddingReport(hash((num_graphs, *totals)), padding, entries)


_MASKS = {NODES: "pad_node_mask", "edge_index": "pad_edge_mask"}


def _settings_of(loader: Any) -> Hashable:
    """What the best sizes depend on, as far as that can be seen without reading an item."""
    transform = getattr(loader.dataset, "transform", None)
    return loader.batch_sampler.batch_size, len(loader.dataset), id(transform)


def _trial_indices(loader: Any, batch_size: int) -> list[list[int]]:
    """The indices of the trial batches. The loader's own index sampler is left alone."""
    length = len(loader.dataset)
    if length <= 1:
        return [[0, 0]] * length
    size = max(2, batch_size)  # only two graphs in a row show by how much an index is shifted
    count = max(_TRIAL_BATCHES, math.ceil(_LEAST_TRIAL_GRAPHS / size))
    if type(getattr(loader.batch_sampler, "sampler", None)) is SequentialSampler:
        # Some of its real batches, as the graphs may be sorted by size.
        last_full_batch = max(0, length // size - 1)
        numbers = np.unique(np.linspace(0, last_full_batch, count).round().astype(int))
        return [list(range(n * size, min((n + 1) * size, length))) for n in numbers.tolist()]
    chosen = np.random.default_rng(0).choice(length, min(length, count * size), replace=False)
    return [chosen[start : start + size].tolist() for start in range(0, len(chosen), size)]


def _check_single_graph(item: object) -> None:
    if not is_single_graph(item):
        raise ValueError(
            f"pad=True cannot apply: the data set's items are of type {type(item).__name__}, and "
            "only single graphs are padded. Put all of an item's values into one Data or HeteroData"
        )


def _check_same_attributes(these: set[Slot], those: set[Slot]) -> None:
    if these != those:
        names = ", ".join(sorted(slot_name(slot) for slot in these ^ those))
        raise ValueError(
            f"pad=True cannot apply: only some graphs have {names}, so batches cannot have one "
            "shape. Give it to every graph, or pass it in the loader's exclude_keys"
        )


def _indexed_by(lengths: Lengths) -> list[list[int]]:
    """For each length, the lengths of the attributes whose indices point into it."""
    indexed_by: list[list[int]] = [[] for _ in lengths.members]
    for source, members in enumerate(lengths.members):
        for slot in members:
            for target in np.ravel(lengths.targets.get(slot, [])).tolist():
                if target >= 0:
                    indexed_by[target].append(source)
    return indexed_by


class _IndexRange(NamedTuple):
    """The ids that an attribute's padding may point to. Both have the shape of its `__inc__`."""

    start: np.ndarray
    size: np.ndarray


def _padding_range(
    batch: AnyGraph, slot: Slot, targets: np.ndarray, real_totals: list[int], totals: list[int]
) -> _IndexRange:
    """The padding graph's part of the lengths `targets`, into which an attribute points."""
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


def _extend(bounds: np.ndarray, added_graphs: int, size_of_each: int) -> np.ndarray:
    """`bounds` with those of more graphs, which all have the same size."""
    return np.concatenate([bounds, bounds[-1] + size_of_each * np.arange(1, added_graphs + 1)])


def _padded_tensor(
    value: Tensor, form: _TensorForm, count: int, indices: _IndexRange | None
) -> Tensor:
    """`value` and `count` more entries: zeros, or indices that are spread evenly over a range."""
    dim = form.dim
    # If every graph had `torch.tensor([])`, the batch does not show the shape of an entry.
    shape = list(form.shape if value.shape == (0,) else value.shape)
    shape[dim] = count
    if indices is None:
        filler = value.new_zeros(shape)
    else:
        along_dim = [-1 if axis == dim else 1 for axis in range(len(shape))]
        steps = np.arange(count).reshape(along_dim)
        ids = np.empty(shape, np.int64)
        ids[...] = indices.start + steps * indices.size // max(1, count)
        filler = torch.from_numpy(ids).to(value.device, value.dtype)
    return torch.cat([value, filler], dim)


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
    indices: _IndexRange | None,
) -> None:
    """Extends what a batch records about one attribute to the added graphs.

    That is its slices and offsets, and in its store's `values` the vectors of `follow_batch`.
    """
    key, name = slot
    slice_dict, inc_dict = internals.batch_records(batch, key)
    if f"{name}_ptr" in values and f"{name}_ptr" not in slice_dict:
        _set_batch_and_ptr(values, f"{name}_batch", f"{name}_ptr", bounds[1:] - bounds[:-1])
    slice_dict[name] = torch.from_numpy(bounds)
    if inc_dict[name] is not None:
        real_offsets = inc_dict[name].numpy(force=True)
        offsets = np.empty((len(bounds) - 1, *real_offsets.shape[1:]), real_offsets.dtype)
        offsets[: len(real_offsets)] = real_offsets
        offsets[len(real_offsets) :] = 0 if indices is None else indices.start
        inc_dict[name] = torch.from_numpy(offsets)


def _set_batch_and_ptr(
    values: dict[str, Any], batch_name: str, ptr_name: str, sizes: np.ndarray
) -> None:
    """Replaces a pair of `batch` and `ptr` vectors, on the device where they are."""
    device = values[ptr_name].device
    graph_of_entry, ptr = batch_and_ptr(sizes)
    values[batch_name], values[ptr_name] = graph_of_entry.to(device), ptr.to(device)


def _mask(real: int, total: int) -> Tensor:
    """A vector of `total` booleans, of which the first `real` are true."""
    mask = np.zeros(total, bool)
    mask[:real] = True
    return torch.from_numpy(mask)
