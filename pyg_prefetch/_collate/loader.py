"""What the collate path asks of a `DataLoader`, and keeps about it."""

import itertools
import operator
import pickle
from collections import deque
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, Subset
from torch_geometric.data import Batch, Data, HeteroData, InMemoryDataset
from torch_geometric.loader.dataloader import Collater

from .. import _rng as generators
from .._compat import internals
from .._compat.dataloaders import has_state, only_next, overridden
from .._pipeline.steps import DeclinedError, Epoch
from .._samplers.links import draw_keys
from .._stats import Stats
from .._transfer.memory import Allocate
from .collator import Collator, Cut, Selection, has_own_init, held
from .graphs import IrregularError, Joined, Listed

_TRIAL_GRAPHS = 8
_DATASET_STEPS = ("get", "len", "indices", "__getitem__", "__len__")


def collates_graphs(loader: object) -> bool:
    """Whether it is worth telling the user why it does not take this path."""
    if not isinstance(loader, DataLoader):
        return False
    return isinstance(getattr(loader, "collate_fn", None), Collater) or "follow_batch" in vars(
        loader
    )


def why_not_collated(loader: Any) -> str | None:
    if step := overridden(loader, DataLoader, internals.TORCH_LOADER_STEPS):
        return f"{type(loader).__name__} overrides {step}"
    if has_state(loader):
        return f"{type(loader).__name__} has a state_dict of its own"
    if type(loader.collate_fn) is not Collater:
        return "the loader has its own collate_fn"
    if loader.batch_sampler is None:
        return "the loader has batch_size=None"
    if loader.num_workers and loader.worker_init_fn is not None:
        return "the loader has a worker_init_fn"
    dataset = _base_of(loader.dataset)
    if type(dataset) not in (list, tuple):
        if not isinstance(dataset, InMemoryDataset):
            return f"{type(dataset).__name__} is neither an InMemoryDataset nor a list"
        if dataset.transform is not None:
            return "the data set has a transform. A pre_transform would run only once"
        step = overridden(dataset, InMemoryDataset, _DATASET_STEPS)
        if step or hasattr(type(dataset), "__getitems__"):
            return f"{type(dataset).__name__} overrides {step or '__getitems__'}"
        if dataset.slices is None:
            return "the data set has only one graph"
    if not len(loader.dataset):
        return "the data set is empty"
    graph = _sample_of(dataset)
    if not isinstance(graph, Data | HeteroData) or isinstance(graph, Batch):
        return f"the data set holds {type(graph).__name__} objects, not Data or HeteroData"
    return None


def batch_bytes(loader: Any) -> float:
    """Roughly."""
    dataset = _base_of(loader.dataset)
    values = (v for store in _sample_of(dataset).stores for v in internals.contents(store).values())
    size = sum(v.numel() * v.itemsize for v in values if isinstance(v, Tensor))
    graphs = max(1, dataset.len()) if isinstance(dataset, InMemoryDataset) else 1
    return size / graphs * (getattr(loader.batch_sampler, "batch_size", None) or 32)


def _sample_of(dataset: Any) -> Any:
    return internals.joined_graphs(dataset) if isinstance(dataset, InMemoryDataset) else dataset[0]


def _base_of(dataset: Any) -> Any:
    return _base_of(dataset.dataset) if type(dataset) is Subset else dataset


def _view_of(dataset: Any) -> np.ndarray:
    """Where each of its items is in the list or in the joined tensors."""
    if type(dataset) is Subset:
        return _view_of(dataset.dataset)[np.asarray(dataset.indices)]  # type: ignore[no-any-return]
    ids = dataset.indices() if isinstance(dataset, InMemoryDataset) else range(len(dataset))
    return np.arange(ids.start, ids.stop, ids.step) if type(ids) is range else np.asarray(ids)


class KeptCollator:
    """What outlives an epoch."""

    signature: Hashable = None
    collator: Collator | None = None
    refused: np.ndarray | None = None  # the graphs of a batch that had to be left to PyG
    has_workers = False  # whether the bare loader's persistent ones would have started

    def clear(self) -> None:
        self.signature = self.collator = self.refused = None


class Whole(NamedTuple):
    """A batch that PyG has had to make after all."""

    batch: object


class Collation:
    """The source and the steps of one epoch."""

    _collator: Collator
    _view: np.ndarray

    def __init__(self, loader: Any, kept: KeptCollator, allocate: Allocate, stats: Stats) -> None:
        self._loader, self._kept, self._allocate, self._stats = loader, kept, allocate, stats

    def set_up(self) -> None:
        try:
            self._set_up()
        except IrregularError as error:
            raise DeclinedError(str(error)) from None
        except Exception as error:  # if it is PyG's, the ordinary path raises it in its place
            raise DeclinedError(f"a trial batch raised {error!r}") from None

    def _set_up(self) -> None:
        kept, collate_fn = self._kept, self._loader.collate_fn
        dataset, view = _base_of(self._loader.dataset), _view_of(self._loader.dataset)
        graphs = (Joined if isinstance(dataset, InMemoryDataset) else Listed)(dataset, int(view[0]))
        options = (tuple(keys or ()) for keys in (collate_fn.follow_batch, collate_fn.exclude_keys))
        signature = graphs.signature, *options
        if signature != kept.signature or kept.collator is None:
            kept.signature, kept.collator, kept.refused = signature, None, None
            size = (getattr(self._loader.batch_sampler, "batch_size", None) or 0) // 2
            trial = view[
                np.linspace(0, len(view) - 1, min(max(2, size), _TRIAL_GRAPHS)).astype(np.int64)
            ]
            if isinstance(graphs, Listed):  # which names the cause better than the trial would
                graphs.check(view)
            with _without_draws() if has_own_init(_sample_of(dataset)) else nullcontext():
                collator = Collator(graphs, collate_fn, trial)
            kept.collator = collator
        if kept.refused is not None:
            kept.collator.select(kept.refused)  # raises, unless they have been mended
            kept.refused = None
        kept.collator.graphs.check(view)
        self._collator, self._view = kept.collator, view

    def open(self, follows: bool) -> Epoch[Any]:
        """Draws what the bare loader's `iter` would."""
        loader, kept = self._loader, self._kept
        order: Iterator[Any] = iter(loader.batch_sampler)
        if not (kept.has_workers or internals.has_workers(loader)):
            draw_keys(1, loader.generator)
            order = iter(loader.batch_sampler) if loader.num_workers else order
        kept.has_workers = loader.persistent_workers
        if not loader.num_workers:
            return Epoch(order)
        batches, count = only_next(order), loader.prefetch_factor * loader.num_workers
        return Epoch(_behind(deque(itertools.islice(batches, count)), batches))

    def select(self, indices: Any) -> Selection | Whole:
        indices = list(indices)
        if self._kept.refused is None and (places := _integers(indices)):
            ids = self._view[places]
            try:
                return self._collator.select(ids)
            except IrregularError as error:
                self._kept.refused, self._stats.reason = ids, str(error)
        return Whole(self._loader.collate_fn([self._loader.dataset[i] for i in indices]))

    def hold(self, selected: Selection | Whole) -> Selection | Whole:
        return selected if isinstance(selected, Whole) else held(selected)

    def cut(self, selected: Selection | Whole) -> Cut | Whole:
        return (
            selected
            if isinstance(selected, Whole)
            else self._collator.cut(self._allocate, selected)
        )

    def finish(self, cut: Cut | Whole) -> object:
        if isinstance(cut, Whole):
            return cut.batch
        if self._loader.num_workers:  # which would send copies of the graphs' own objects
            lists = {slot: value for slot, value in cut.values.items() if type(value) is list}
            cut.values.update(pickle.loads(pickle.dumps(lists)))
        return self._collator.finish(cut)


@contextmanager
def _without_draws() -> Iterator[None]:
    """PyG runs a graph's constructor at other moments than we do, so it must not draw."""
    private = generators.PrivateGenerators(unused := generators.seeded(0))
    try:
        with private.as_globals():
            yield
    except IrregularError:
        if generators.is_same(private.state, unused):  # or the draws are the cause to name
            raise
    if not generators.is_same(private.state, unused):
        raise IrregularError("the graphs' constructor draws random numbers")


def _integers(indices: list[Any]) -> list[int]:
    """Empty unless all are, as anything else is for the data set to read or refuse."""
    try:
        return list(map(operator.index, indices))
    except TypeError:
        return []


def _behind(taken: deque[Any], batches: Iterator[Any]) -> Iterator[Any]:
    """Keeps the sampler as far ahead as workers would, since its end may draw too."""
    while taken:
        taken.extend(itertools.islice(batches, 1))
        yield taken.popleft()
