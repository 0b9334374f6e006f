"""`GraphCollator`: selects batches in the fastest way that is known to give PyG's result."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from torch_geometric.loader.dataloader import Collater

from .. import _rng
from .._compat import internals
from .._transfer.memory import allocate_pageable
from .comparison import check_against_pyg
from .from_graphs import select_from_graphs
from .from_storage import StoredGraphs, innermost_dataset, storage_fingerprint, storage_ids
from .item_cache import ItemCacheCheck
from .join import join_selection
from .schema import (
    AnyGraph,
    CannotJoinError,
    Schema,
    has_own_version,
    is_single_graph,
    schema_of,
)
from .selection import Selection, imitate_workers

# Each new schema costs a batch that is made twice. A data set with more is left to PyG.
_MAX_SCHEMAS = 32


class ReadyBatch(NamedTuple):
    """A batch that is already joined, so that the stages for a `Selection` pass it on."""

    batch: object
    why_left_to_pyg: str = ""


class GraphCollator:
    """Turns a loader's items, or positions in its `InMemoryDataset`, into a `Selection`.

    The first batch of each schema is also made by PyG's `collate_fn`, and the two are compared.
    The results of those comparisons are the reason to keep this object between epochs.
    """

    def __init__(self, collate_fn: Collater, has_workers: bool) -> None:
        self._collate_fn, self._has_workers = collate_fn, has_workers
        self._follow_batch = set(collate_fn.follow_batch or ())
        self._exclude_keys = set(collate_fn.exclude_keys or ())
        # An empty batch for each schema that has passed. It is None if the graphs' class has a
        # constructor of its own, since copies of one blank would share whatever that has made.
        self._blanks: dict[Schema, AnyGraph | None] = {}
        self._failures: dict[Schema, str] = {}
        self._stored: StoredGraphs | None = None
        self._storage_fingerprint: Hashable = None

    # From items

    def select_items(self, items: Any) -> Selection | ReadyBatch:
        """The selection of the items read for one batch, or PyG's batch if we cannot join them."""
        if type(items) not in (list, tuple) or not items:  # as a `__getitems__` may return
            return ReadyBatch(self._collate_fn(items), "the data set gave no list of items")
        if not is_single_graph(items[0]):
            return self._join_nested(items)
        expected = None
        try:
            schema = schema_of(items[0], self._follow_batch, self._exclude_keys)
            selection = select_from_graphs(schema, items)
            if schema not in self._blanks:
                self._refuse_hopeless(schema)
                expected = self._collate_fn(items)
                self._compare(selection, items[0], expected)
        except Exception as error:  # PyG makes this batch, or raises its own error for it
            reason = describe_failure(error)
        else:
            if expected is not None and not self._has_workers:
                return ReadyBatch(expected)  # so that the graphs' constructor runs only once
            return self._complete(selection, items[0])
        return ReadyBatch(self._collate_fn(items) if expected is None else expected, reason)

    def _join_nested(self, items: Any) -> ReadyBatch:
        """Joins items that are not graphs, such as tuples and dicts that hold some."""
        reasons = []

        def join_graphs(graphs: Any) -> object:
            selected = self.select_items(graphs)
            if isinstance(selected, Selection):
                selected = ReadyBatch(join_selection(selected, allocate_pageable))
            reasons.append(selected.why_left_to_pyg)
            return selected.batch

        batch = _NestedCollater(self._collate_fn, join_graphs)(items)
        if not reasons:
            what = type(items[0]).__name__
            return ReadyBatch(batch, f"the items, of type {what}, hold no Data or HeteroData")
        return ReadyBatch(batch, next(filter(None, reasons), ""))

    def _refuse_hopeless(self, schema: Schema) -> None:
        """Raises `CannotJoinError` if a schema has failed before, or is one too many to try."""
        if schema in self._failures:
            raise CannotJoinError(self._failures[schema])
        if len(self._blanks) + len(self._failures) >= _MAX_SCHEMAS:
            raise CannotJoinError(f"the graphs come in more than {_MAX_SCHEMAS} different forms")

    def _compare(self, selection: Selection, first_graph: AnyGraph, expected: AnyGraph) -> None:
        """Joins `selection`, compares it with PyG's batch, and remembers how its schema fared."""
        if has_own_version(type(first_graph), "__init__"):
            selection.blank = expected  # an extra call of the user's constructor might be noticed
            blank = None
        else:
            selection.blank = blank = internals.blank_batch(first_graph)
        try:
            check_against_pyg(join_selection(selection, allocate_pageable), expected)
        except Exception as error:
            self._failures[selection.schema] = describe_failure(error)
            raise
        self._blanks[selection.schema] = blank

    def _complete(self, selection: Selection, first_graph: AnyGraph) -> Selection:
        """Gives a selection its empty batch, and makes it stand in for a worker's if need be."""
        blank = self._blanks[selection.schema]
        selection.blank = internals.blank_batch(first_graph) if blank is None else blank
        if self._has_workers:
            imitate_workers(selection)
        return selection

    def try_items(self, items: list[Any]) -> None:
        """Raises `CannotJoinError` if a trial batch of `items` has to be left to PyG."""
        with _forbidding_draws(type(items[0])):
            selected = self.select_items(items)
        if isinstance(selected, ReadyBatch) and selected.why_left_to_pyg:
            raise CannotJoinError(selected.why_left_to_pyg)

    # From the storage of an `InMemoryDataset`

    def open_storage(self, dataset: Any, trial_positions: np.ndarray) -> StoredGraphs:
        """The stored graphs for one epoch's `select_stored`. It raises if they cannot be read.

        `dataset` is an `InMemoryDataset` or a `Subset` of one.
        """
        owner, ids = innermost_dataset(dataset), storage_ids(dataset)
        if owner.slices is None:
            raise CannotJoinError("the data set has only one graph")
        fingerprint = storage_fingerprint(owner)
        is_unchanged = fingerprint == self._storage_fingerprint
        if self._stored is None or not (is_unchanged and np.array_equal(ids, self._stored.ids)):
            self._stored = None
            with _forbidding_draws(type(internals.joined_graphs(owner))):
                stored = StoredGraphs(owner, ids, self._follow_batch, self._exclude_keys)
                graphs = [stored.graph_at(position) for position in trial_positions]
                self._compare(stored.select(trial_positions), graphs[0], self._collate_fn(graphs))
            self._stored, self._storage_fingerprint = stored, fingerprint
            self._cache_check = ItemCacheCheck(stored)
        self._cache_check.run(owner)
        return self._stored

    def select_stored(self, stored: StoredGraphs, positions: np.ndarray) -> Selection:
        """The selection of the stored graphs at `positions`. It may raise `CannotJoinError`."""
        return self._complete(stored.select(positions), stored.first_graph)


class _NestedCollater(Collater):  # type: ignore[misc]
    """PyG's `Collater`, which takes tuples and dicts apart, with our way to join graphs."""

    def __init__(self, original: Collater, join_graphs: Callable[[Any], object]) -> None:
        super().__init__(original.dataset, original.follow_batch, original.exclude_keys)
        self._join_graphs = join_graphs

    def __call__(self, items: Any) -> object:
        if is_single_graph(items[0]):
            return self._join_graphs(items)
        return super().__call__(items)  # it calls this method for each part of the items


def describe_failure(error: Exception) -> str:
    """Why a batch could not be joined, in words for `stats.reason`."""
    if isinstance(error, CannotJoinError):
        return str(error)
    return f"joining the graphs raised {error!r}"


@contextmanager
def _forbidding_draws(item_class: type) -> Iterator[None]:
    """Hides the block from the global RNGs, and raises `CannotJoinError` if it draws from them.

    Without an object per graph, or in place of workers, we call a graph's constructor at other
    moments than the bare loader does. That gives the same batches only if it draws nothing.
    """
    if not has_own_version(item_class, "__init__"):
        yield
        return
    unused = _rng.seeded(0)
    private = _rng.PrivateGenerators(unused)
    try:
        with private.as_globals():
            yield
    except CannotJoinError:
        if _rng.is_same(private.state, unused):  # otherwise the draws are the cause to name
            raise
    if not _rng.is_same(private.state, unused):
        raise CannotJoinError("the graphs' constructor draws random numbers")
