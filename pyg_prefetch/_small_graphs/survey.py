"""`SizeSurvey`: learns from trial batches how `pad=True` is to pad a loader's batches.

A `length` is a size that varies from graph to graph, such as the number of nodes, and its `total`
is its sum over a batch. An attribute's `bounds` say where each graph begins and ends in it. Its
`form` is the shape of its tensor, which its padding must match.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.utils.data import SequentialSampler, SubsetRandomSampler

from .. import _internals as internals
from .._dataloaders import length_of
from .._keys import Slot, slot_name
from .._order import rng as _rng
from .items import read_items, with_own_items, without_filling_caches
from .lengths import Lengths, Measurement, find_lengths, lengths_pointing_into, measure_batch
from .narrow_ids import WideningCollater
from .schema import AnyGraph, is_single_graph
from .totals import TotalsLadder

_TRIAL_BATCHES = 16
_LEAST_TRIAL_GRAPHS = 256

# The shape of `torch.tensor([])`, which does not tell what shape the attribute's entries have.
FORMLESS = (0,)


class TensorForm(NamedTuple):
    """The shape that a joined tensor had in some batch, and the dimension in which it varies."""

    shape: tuple[int, ...]
    dim: int


class PaddingPlan(NamedTuple):
    """All that is needed to pad a batch whose attributes behave like the surveyed ones."""

    lengths: Lengths
    ladder: TotalsLadder
    forms: dict[Slot, TensorForm]


class SizeSurvey:
    """Measures trial batches of a loader, and any later batch that contradicts them."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self._measurements: list[Measurement] = []
        self._forms: dict[Slot, TensorForm] = {}
        self._formless: list[Slot] = []  # the tensors that have so far always been `FORMLESS`
        self._plan: PaddingPlan | None = None
        self._read_trial_batches()

    def plan_for(self, batch: AnyGraph, bounds: dict[Slot, np.ndarray]) -> PaddingPlan:
        """Returns the plan by which to pad `batch`, whose graphs lie at `bounds`.

        That is nearly always the plan made from the trial batches. It is made again if this batch
        has other attributes, has sizes that do not go together as theirs did, or is the first to
        show the form of an attribute that was `FORMLESS` in all of them.
        """
        if self._plan is not None and bounds.keys() != self._measurements[0].sizes.keys():
            self._read_trial_batches()  # the user may have changed the graphs or their transform
        shows_new_form = self._formless and self._shows_new_form(batch)
        if self._plan is None or shows_new_form or not self._plan.lengths.hold_for(bounds):
            self._measure(batch, batch.num_graphs)
            self._plan = self._make_plan()
        return self._plan

    def _shows_new_form(self, batch: AnyGraph) -> bool:
        """Whether a batch is the first to show the shape of some attribute's entries."""
        stores = internals.keyed_stores(batch)
        values = [stores[key].get(name) for key, name in self._formless if key in stores]
        return any(isinstance(value, Tensor) and value.shape != FORMLESS for value in values)

    def _read_trial_batches(self) -> None:
        """Forgets all measurements, measures new trial batches, and makes the plan from them.

        A random transform draws from private RNGs meanwhile.
        """
        loader = self._loader
        self._measurements, self._forms, self._plan = [], {}, None
        dataset, collate = with_own_items(loader.dataset), WideningCollater(loader.collate_fn)
        private = _rng.PrivateGenerators(_rng.seeded(0))
        with private.as_globals(), without_filling_caches(loader.dataset):
            for indices in _trial_indices(loader):
                items = read_items(dataset, indices)
                check_can_be_padded(items)
                # A graph's `__inc__` shows only in the graph after it, so one more is appended.
                self._measure(collate([*items, items[0]]), len(items))
        if self._measurements:
            self._plan = self._make_plan()

    def _measure(self, batch: AnyGraph, num_graphs: int) -> None:
        """Records the sizes of a batch's first `num_graphs`, and the forms of its tensors.

        Raises `ValueError` if it has other attributes than the batches measured before.
        """
        measurement = measure_batch(batch, num_graphs)
        if self._measurements:
            _check_same_attributes(set(measurement.sizes), set(self._measurements[0].sizes))
        self._measurements.append(measurement)
        stores = internals.keyed_stores(batch)
        for key, name in measurement.sizes:
            value, known = stores[key][name], self._forms.get((key, name))
            if not isinstance(value, Tensor):
                continue
            if value.numel() or known is None or known.shape == FORMLESS:
                dim = batch.__cat_dim__(name, value, stores[key]) or 0
                self._forms[key, name] = TensorForm(tuple(value.shape), dim % value.ndim)
        self._formless = [slot for slot, form in self._forms.items() if form.shape == FORMLESS]

    def _make_plan(self) -> PaddingPlan:
        """Works out the lengths, and their ladder of totals, from the batches measured so far."""
        lengths = find_lengths(self._measurements)
        trials = []
        for measurement in self._measurements:
            columns = [measurement.sizes[members[0]] for members in lengths.members]
            trials.append(np.array(columns).T if columns else np.zeros((1, 0), np.int64))
        graphs_per_batch = min(
            self._loader.batch_sampler.batch_size, len(_all_indices(self._loader))
        )
        ladder = TotalsLadder(trials, graphs_per_batch, lengths_pointing_into(lengths))
        return PaddingPlan(lengths, ladder, self._forms)


def check_can_be_padded(items: Any) -> None:
    """Raises `ValueError` unless a batch's items are single graphs with the same types.

    PyG drops a node or edge type that the first graph lacks. If a later graph lacks it, the edges
    of the graphs after that one point to the wrong nodes.
    """
    for item in items:
        if not is_single_graph(item):
            raise ValueError(
                f"pad=True cannot apply: the data set's items are of type {type(item).__name__}, "
                "and only single graphs are padded. Put all of an item's values into one Data or "
                "HeteroData"
            )
    types = [
        {key for key, store in internals.keyed_stores(item).items() if key and len(store)}
        for item in items
    ]
    if odd_types := set.union(*types) - set.intersection(*types):
        names = ", ".join(sorted(map(repr, odd_types)))
        raise ValueError(
            f"pad=True cannot apply: only some graphs have {names}. Give every graph each node and "
            "edge type, with empty tensors where it has none, such as "
            "edge_index=torch.empty(2, 0, dtype=torch.long)"
        )


def _check_same_attributes(these: set[Slot], those: set[Slot]) -> None:
    """Raises `ValueError`, naming the attributes that only one of two batches has."""
    if these != those:
        names = ", ".join(sorted(slot_name(slot) for slot in these ^ those))
        raise ValueError(
            f"pad=True cannot apply: only some graphs have {names}, so batches cannot have one "
            "shape. Give it to every graph, as an empty tensor if need be, or pass it in the "
            "loader's exclude_keys"
        )


def _all_indices(loader: Any) -> Sequence[Any]:
    """Returns the indices that a loader's batches are made of, without running its sampler."""
    sampler: Any = getattr(loader.batch_sampler, "sampler", None)
    if isinstance(sampler, SubsetRandomSampler):
        return sampler.indices
    if _is_index_list(sampler):
        listed: Sequence[Any] = sampler
        return listed
    length = length_of(loader.dataset)
    if length is None:
        raise ValueError(
            "pad=True cannot apply: the data set has no length, so no trial batches can be chosen "
            "from it. Give it a __len__"
        )
    return range(length)


def _is_index_list(sampler: Any) -> bool:
    """Whether an index sampler is simply the indices, in the order in which they are read."""
    return isinstance(sampler, (Sequence, np.ndarray, Tensor))


def _trial_indices(loader: Any) -> list[list[Any]]:
    """Returns each trial batch's indices: random ones, or the loader's own if it keeps order."""
    indices = _all_indices(loader)
    length = len(indices)
    if length == 0:
        return []
    size = loader.batch_sampler.batch_size
    count = max(_TRIAL_BATCHES, math.ceil(_LEAST_TRIAL_GRAPHS / size))
    sampler = getattr(loader.batch_sampler, "sampler", None)
    if type(sampler) is SequentialSampler or _is_index_list(sampler):
        # These are spread from the first batch to the last, as the graphs may be sorted by size.
        last_full_batch = max(0, length // size - 1)
        numbers = np.unique(np.linspace(0, last_full_batch, count).round().astype(int)).tolist()
        batches = [list(range(n * size, min((n + 1) * size, length))) for n in numbers]
    else:
        chosen = np.random.default_rng(0).choice(length, min(length, count * size), replace=False)
        batches = [chosen[start : start + size].tolist() for start in range(0, len(chosen), size)]
    return [[indices[position] for position in batch] for batch in batches]
