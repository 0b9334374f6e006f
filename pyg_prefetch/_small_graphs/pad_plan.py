"""Learns from trial batches which sizes `pad=True` is to give a loader's batches.

Attributes that are equally long in every graph, as `edge_index` and `edge_attr` are, form a group,
and each group is padded to one total. Any other attribute, such as `y`, has one size in all graphs.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.utils.data import SequentialSampler, SubsetRandomSampler
from torch_geometric.data.storage import E_KEYS, N_KEYS

from .. import _internals as internals
from .._dataloaders import altered_copy, length_of
from .._keys import Slot, end_types, slot_name
from .._order import rng as _rng
from .._prefetch.tree import is_dense
from .collator import needs_workers
from .corrections import join_with_pyg
from .cut import MASK_NAMES, NODES
from .items import (
    AnyGraph,
    attributes_of,
    evenly_spread,
    is_single_graph,
    read_items,
    with_own_items,
    without_filling_caches,
)

SHAPELESS = (0,)  # `torch.tensor([])`, which does not tell the shape of an attribute's entries

_TRIAL_BATCHES = 16
_LEAST_TRIAL_GRAPHS = 256
_SIMULATED_BATCHES = 2000
_FITTING_SHARE = 0.997  # of shuffled batches, in the smallest totals. A higher one costs padding
_GROWTH = 1.15  # from one set of totals to the next
_INDICES_PER_SPARE = 128  # the most padding edges that one padding node may get


class Measurement(NamedTuple):
    """What one batch shows of each attribute."""

    sizes: dict[Slot, np.ndarray]  # in each graph
    increments: dict[Slot, np.ndarray]  # of each graph but the last, whose is not recorded
    shapes: dict[Slot, tuple[int, ...]]  # of the joined tensors
    cat_dims: dict[Slot, int]


class PaddingPlan:
    """How to pad batches whose attributes behave like the measured ones.

    `most_entries` has the totals that the batch sampler is known to keep. The others are estimated.
    """

    def __init__(
        self, measurements: list[Measurement], batch_size: int, most_entries: dict[Slot, int]
    ) -> None:
        self.measurements = measurements
        self.shapes: dict[Slot, tuple[int, ...]] = {}
        self.cat_dims: dict[Slot, int] = {}
        for measurement in measurements:
            _check_same_attributes(set(measurement.sizes), set(measurements[0].sizes))
            for slot, shape in measurement.shapes.items():
                if shape != SHAPELESS or slot not in self.shapes:
                    self.shapes[slot], self.cat_dims[slot] = shape, measurement.cat_dims[slot]
        self._shapeless = [slot for slot, shape in self.shapes.items() if shape == SHAPELESS]

        slots = measurements[0].sizes if measurements else {}  # the data set may be empty
        self.sizes = {slot: np.concatenate([m.sizes[slot] for m in measurements]) for slot in slots}
        self.groups: list[list[Slot]] = []
        for slot in filter(self._grows_with_graph, self.sizes):
            self._group_of(slot)
        # For each index attribute and each element of its `__inc__`, the group that it points into.
        self.targets = {
            slot: targets
            for slot in self.sizes
            if (targets := self._find_targets(slot)) is not None
        }
        grouped = {slot for group in self.groups for slot in group}
        self.per_graph = {s: int(sizes[0]) for s, sizes in self.sizes.items() if s not in grouped}
        # The group of each attribute that gets a mask.
        self.masked = {s: self._group_of(s) for name in MASK_NAMES for s in slots if s[1] == name}

        self._first_room = self._likely_totals(batch_size, most_entries)
        self._ladder: list[tuple[list[int], list[int]]] = []

    def fits(self, batch: AnyGraph, slices: dict[Slot, np.ndarray]) -> bool:
        """Whether a batch agrees with the measured ones, and shows nothing new."""
        if slices.keys() != self.sizes.keys():
            return False
        for group in self.groups:
            if len({slices[slot].tobytes() for slot in group}) > 1:
                return False
        for slot, size in self.per_graph.items():
            if (slices[slot][1:] - slices[slot][:-1] != size).any():
                return False
        values = (attributes_of(batch)[slot] for slot in self._shapeless)
        return all(getattr(value, "shape", SHAPELESS) == SHAPELESS for value in values)

    def totals_for(self, real_totals: list[int]) -> list[int]:
        """Returns each group's padded total: the first of a growing series that is enough."""
        step = 0
        while True:
            if step == len(self._ladder):
                self._ladder.append(self._room_and_totals(step))
            room, totals = self._ladder[step]
            if all(map(int.__le__, real_totals, room)):
                return totals
            step += 1

    def _grows_with_graph(self, slot: Slot) -> bool:
        """Whether an attribute varies in size, or goes with its store's nodes or edges."""
        (key, name), own = slot, self.sizes[slot]
        if name in (NODES, "edge_index") or (own != own[0]).any():
            return True
        # One entry per graph is taken for a value such as `y`, even if every graph has just one
        # node or edge, unless the name says that it belongs to nodes or edges.
        is_named_so = name in N_KEYS or name in E_KEYS or "node" in name or "edge" in name
        if key is None and own[0] == 1 and not is_named_so:
            return False
        nodes_and_edges = {(key, NODES), (key, "edge_index")} & self.sizes.keys()
        return any(np.array_equal(own, self.sizes[other]) for other in nodes_and_edges)

    def _group_of(self, slot: Slot) -> int:
        """Puts an attribute with those of equal sizes, and returns the number of their group."""
        for number, group in enumerate(self.groups):
            if np.array_equal(self.sizes[slot], self.sizes[group[0]]):
                if slot not in group:
                    group.append(slot)
                return number
        self.groups.append([slot])
        return len(self.groups) - 1

    def _find_targets(self, slot: Slot) -> np.ndarray | None:
        """Finds the groups that an attribute's indices point into, or None if it holds none.

        Indices are shifted by the size of what they point into, so that is what we look for. It
        gets a group even if its size is constant. The result is -1 where no attribute matches.
        """
        if not all(slot in m.increments for m in self.measurements):
            return None
        increments = np.concatenate([m.increments[slot] for m in self.measurements])
        if not increments.any():
            return None
        is_recorded = np.concatenate(
            [np.arange(len(m.sizes[slot])) < len(m.increments[slot]) for m in self.measurements]
        )
        (key, _), targets = slot, []
        for row, column in enumerate(increments.reshape(len(increments), -1).T):
            # Among several, the nodes that PyG would take it to point into come first.
            usual = (end_types(key)[min(row, 1)] if isinstance(key, tuple) else key), NODES
            candidates = [usual] if usual in self.sizes else []
            candidates += [*(group[0] for group in self.groups), *self.sizes]
            matches = [c for c in candidates if np.array_equal(self.sizes[c][is_recorded], column)]
            targets.append(self._group_of(matches[0]) if matches else -1)
        return np.array(targets).reshape(increments.shape[1:])

    def _likely_totals(self, batch_size: int, most_entries: dict[Slot, int]) -> np.ndarray:
        """Returns a total for each group, such that nearly all batches fit all of them.

        Graph sizes are skewed and the groups go together, so batches are simulated. All groups then
        get the same margin above their mean, counted in standard deviations.
        """
        if not self.groups:
            return np.zeros(0)
        slots = [group[0] for group in self.groups]
        sizes = np.stack([self.sizes[slot] for slot in slots], axis=1)
        rng, totals = np.random.default_rng(0), np.zeros((_SIMULATED_BATCHES, len(slots)))
        for _ in range(batch_size):
            totals += sizes[rng.integers(len(sizes), size=_SIMULATED_BATCHES)]
        mean, deviation = totals.mean(axis=0), totals.std(axis=0)
        margins = ((totals - mean) / np.maximum(deviation, 1e-9)).max(axis=1, initial=0)
        likely = mean + np.quantile(margins, _FITTING_SHARE) * deviation
        for number, group in enumerate(self.groups):
            known = [most_entries[slot] for slot in group if slot in most_entries]
            likely[number] = max(known, default=likely[number])
        # Unshuffled batches may differ more than random ones do, so each trial must fit as well.
        trials = [[m.sizes[slot][:batch_size].sum() for slot in slots] for m in self.measurements]
        return np.asarray(np.max([likely, *trials], axis=0))

    def _room_and_totals(self, step: int) -> tuple[list[int], list[int]]:
        """Returns the most real entries of each group, and the same with spares for padding."""
        first = self._first_room
        # A rare attribute grows as fast as an average one. Otherwise one outlier in it would need
        # so many steps that all the others blow up.
        base = np.maximum(first, max(1.0, first.sum() / max(1, len(first))))
        room = [math.ceil(n) for n in first + base * (_GROWTH**step - 1)]
        # The padding graph always has a node, and enough that none gets a huge degree.
        spares = [1] * len(room)
        for group, indices in zip(self.groups, room, strict=True):
            for target in (t for slot in group for t in np.ravel(self.targets.get(slot, -1))):
                if target >= 0:
                    spares[target] = max(spares[target], math.ceil(indices / _INDICES_PER_SPARE))
        return room, [real + spare for real, spare in zip(room, spares, strict=True)]


def slices_in(batch: AnyGraph) -> dict[Slot, np.ndarray]:
    """Returns where each graph begins in each attribute, and where the last one ends."""
    found = {}
    for key, store in internals.keyed_stores(batch).items():
        values = internals.contents(store)
        slice_dict, _ = internals.batch_records(batch, key)
        for name, value in values.items():
            if name not in slice_dict:
                continue
            slices = slice_dict[name]
            can_pad = is_dense(value) if isinstance(value, Tensor) else type(value) is list
            if not (can_pad and isinstance(slices, Tensor)):
                raise ValueError(
                    f"pad=True cannot apply: the graphs' {slot_name((key, name))} is neither a "
                    "dense tensor nor a plain object. Pass it in the loader's exclude_keys"
                )
            found[key, name] = slices.numpy(force=True)
        if "ptr" in values:
            found[key, NODES] = values["ptr"].numpy(force=True)
    return found


def measure(batch: AnyGraph, num_graphs: int) -> Measurement:
    """Measures a batch's first `num_graphs`, from the records that PyG keeps for `to_data_list`."""
    measurement, stores = Measurement({}, {}, {}, {}), internals.keyed_stores(batch)
    for slot, slices in slices_in(batch).items():
        key, name = slot
        measurement.sizes[slot] = np.diff(slices)[:num_graphs]
        _, inc_dict = internals.batch_records(batch, key)
        value, offsets = stores[key][name], inc_dict.get(name)
        # The value's own dtype says nothing: one `torch.tensor([])` makes its indices float.
        if name != NODES and offsets is not None and not offsets.is_floating_point():
            measurement.increments[slot] = np.diff(offsets.numpy(force=True), axis=0)
        if isinstance(value, Tensor):
            measurement.shapes[slot] = tuple(value.shape)
            dim = batch.__cat_dim__(name, value, stores[key]) or 0
            measurement.cat_dims[slot] = dim % value.ndim
    return measurement


def measure_trials(loader: Any) -> list[Measurement]:
    """Reads and measures trial batches. A random transform draws from private RNGs meanwhile.

    If the loader's workers read the items, they do so here too. A file or database that the data
    set opens at first use must not be open in the process that they are forked from.
    """
    dataset, trials = with_own_items(loader.dataset), _trial_indices(loader)
    measure_items = partial(_measure_items, loader.collate_fn)
    with _rng.PrivateGenerators(_rng.seeded(0)).as_globals(), without_filling_caches(dataset):
        if not needs_workers(loader):
            return [measure_items(read_items(dataset, indices)) for indices in trials]
        changes = {"generator": None, "persistent_workers": False, "pin_memory": False}
        return list(
            altered_copy(
                loader,
                dataset=dataset,
                batch_sampler=trials,
                collate_fn=measure_items,
                in_order=True,
                **changes,
            )
        )


def _measure_items(collater: Any, items: list[AnyGraph]) -> Measurement:
    for item in items:
        if not is_single_graph(item):
            raise not_a_graph(item)
    # A graph's `__inc__` shows only in the graph after it, so one more is appended.
    return measure(join_with_pyg([*items, items[0]], collater), len(items))


def not_a_graph(item: object) -> ValueError:
    return ValueError(
        f"pad=True cannot apply: the data set's items are of type {type(item).__name__}, and only "
        "single graphs are padded. Put all of an item's values into one Data or HeteroData"
    )


def _check_same_attributes(these: set[Slot], those: set[Slot]) -> None:
    if these != those:
        names = ", ".join(sorted(slot_name(slot) for slot in these ^ those))
        raise ValueError(
            f"pad=True cannot apply: only some graphs have {names}, so batches cannot have one "
            "shape. Give it to every graph, as an empty tensor if need be, or pass it in the "
            "loader's exclude_keys"
        )


def most_graphs_of(loader: Any) -> int | None:
    """Asks by attribute, as Lightning's `predict` puts a proxy around a `SizeBatchSampler`."""
    batch_size = getattr(loader.batch_sampler, "batch_size", None)
    return getattr(loader.batch_sampler, "most_graphs", batch_size)


def all_indices(loader: Any) -> Any:
    """Returns the indices that a loader's batches are made of, without running its sampler."""
    sampler = getattr(loader.batch_sampler, "sampler", None)
    if isinstance(sampler, SubsetRandomSampler):
        return sampler.indices
    if isinstance(sampler, (Sequence, np.ndarray, Tensor)):
        return sampler
    length = length_of(loader.dataset)
    if length is None:
        raise ValueError(
            "pad=True cannot apply: the data set has no length, so no trial batches can be chosen "
            "from it. Give it a __len__"
        )
    return range(length)


def _trial_indices(loader: Any) -> list[list[Any]]:
    """Returns each trial batch's indices: random ones, or the loader's own if it keeps order."""
    indices, size = all_indices(loader), most_graphs_of(loader) or 1
    length, count = len(indices), max(_TRIAL_BATCHES, math.ceil(_LEAST_TRIAL_GRAPHS / size))
    if hasattr(loader.batch_sampler, "trial_batches"):
        return list(loader.batch_sampler.trial_batches(count))
    sampler = getattr(loader.batch_sampler, "sampler", None)
    if type(sampler) is SequentialSampler or sampler is indices:
        # These are spread from the first batch to the last, as the graphs may be sorted by size.
        order: Sequence[int] = range(length)
        numbers = evenly_spread(max(1, length // size), count)
    else:
        rng = np.random.default_rng(0)
        order = rng.choice(length, min(length, count * size), replace=False).tolist()
        numbers = list(range(count))
    batches = [order[n * size : (n + 1) * size] for n in numbers]
    return [[indices[position] for position in batch] for batch in batches if batch]
