"""`GraphCollator`: selects a batch from its items where that is known to give PyG's result.

A `Selection` holds a batch's values, found but not yet copied. Joining puts them into a copy of
its `blank`, an empty `Batch` of the right class. A `Schema` says how each attribute is joined.
"""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from torch_geometric.loader.dataloader import Collater

from .. import _internals as internals
from .._prefetch.memory import allocate_pageable
from .comparison import check_against_pyg
from .from_graphs import select_from_graphs
from .join import join_selection
from .narrow_ids import WideningCollater
from .schema import (
    AnyGraph,
    CannotJoinError,
    Schema,
    has_own_version,
    is_single_graph,
    outline_of,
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
    """Turns the items that were read for a batch into a `Selection`, or has PyG join them.

    The first batch of each schema is also made by PyG's `collate_fn`, and the two are compared.
    This object is kept between epochs so that it remembers which schemas have passed.
    """

    def __init__(self, collate_fn: Collater, has_workers: bool) -> None:
        self.collate_fn = WideningCollater(collate_fn)
        self.follow_batch = set(collate_fn.follow_batch or ())
        self.exclude_keys = set(collate_fn.exclude_keys or ())
        self._has_workers = has_workers  # whether the bare loader would join in worker processes
        # An empty batch for each schema that has passed. It is None if the graphs' class has a
        # constructor of its own, since copies of one blank would share whatever that has made.
        self._blanks: dict[Schema, AnyGraph | None] = {}
        self._failures: dict[Schema, str] = {}
        self._schemas_by_outline: dict[Hashable, Schema] = {}

    def select(self, items: Any) -> Selection | ReadyBatch:
        """Returns the selection of one batch's items, or the finished batch if it was made here."""
        if type(items) not in (list, tuple) or not items:  # as a `__getitems__` may return
            return ReadyBatch(self.collate_fn(items), "the data set gave no list of items")
        if not is_single_graph(items[0]):
            return self._join_nested(items)
        pygs_batch = None
        try:
            schema = self._schema_for(items[0])
            selection = select_from_graphs(schema, items)
            if schema not in self._blanks:
                self._check_worth_comparing(schema)
                pygs_batch = self.collate_fn(items)
                self.compare(selection, items[0], pygs_batch)
        except Exception as error:  # PyG makes this batch below, or raises its own error for it
            reason = describe_failure(error)
        else:
            if pygs_batch is not None and not self._has_workers:
                return ReadyBatch(pygs_batch)  # so that the graphs' constructor runs only once
            return self.complete(selection, items[0])
        if pygs_batch is None:
            pygs_batch = self.collate_fn(items)
        return ReadyBatch(pygs_batch, reason)

    def compare(self, selection: Selection, first_graph: AnyGraph, pygs_batch: AnyGraph) -> None:
        """Joins a selection, and raises unless that gives PyG's batch of the same graphs.

        It sets the selection's `blank`, and records whether the schema has passed or failed, so
        that later batches need no comparison.
        """
        if has_own_version(type(first_graph), "__init__"):
            selection.blank = pygs_batch  # an extra call of the user's constructor might be noticed
            blank = None
        else:
            selection.blank = blank = internals.blank_batch(first_graph)
        try:
            check_against_pyg(join_selection(selection, allocate_pageable), pygs_batch)
        except Exception as error:
            self._failures[selection.schema] = describe_failure(error)
            raise
        self._blanks[selection.schema] = blank

    def complete(self, selection: Selection, first_graph: AnyGraph) -> Selection:
        """Readies a selection whose schema has passed `compare` for joining, in place.

        It gets its `blank`. If the bare loader has workers, it is made to give the dtypes and the
        copied objects that a worker would send: PyG joins differently in a worker.
        """
        blank = self._blanks[selection.schema]
        selection.blank = internals.blank_batch(first_graph) if blank is None else blank
        if self._has_workers:
            imitate_workers(selection)
        return selection

    def _schema_for(self, first_graph: AnyGraph) -> Schema:
        """Returns a batch's schema, which is worked out only once for graphs that look alike."""
        outline, known = outline_of(first_graph), self._schemas_by_outline
        schema = known.get(outline)
        if schema is None:
            schema = schema_of(first_graph, self.follow_batch, self.exclude_keys)
            if len(known) < _MAX_SCHEMAS and not has_own_version(schema.graph_class, "__cat_dim__"):
                known[outline] = schema
        return schema

    def _check_worth_comparing(self, schema: Schema) -> None:
        """Raises `CannotJoinError` if a schema has failed before, or is one too many to try."""
        if schema in self._failures:
            raise CannotJoinError(self._failures[schema])
        if len(self._blanks) + len(self._failures) >= _MAX_SCHEMAS:
            raise CannotJoinError(f"the graphs come in more than {_MAX_SCHEMAS} different forms")

    def _join_nested(self, items: Any) -> ReadyBatch:
        """Joins items that are not graphs, such as tuples and dicts that hold some.

        The result carries the first reason, if any, why graphs in them were left to PyG.
        """
        reasons = []  # one for each list of graphs, which is "" if we have joined it

        def join_graphs(graphs: Any) -> object:
            selected = self.select(graphs)
            if isinstance(selected, Selection):
                selected = ReadyBatch(join_selection(selected, allocate_pageable))
            reasons.append(selected.why_left_to_pyg)
            return selected.batch

        batch = _NestedCollater(self.collate_fn, join_graphs)(items)
        if not reasons:
            item_type = type(items[0]).__name__
            return ReadyBatch(batch, f"the items, of type {item_type}, hold no Data or HeteroData")
        return ReadyBatch(batch, next((reason for reason in reasons if reason), ""))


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
    """Says why a batch could not be joined, in words for `stats.reason`."""
    if isinstance(error, CannotJoinError):
        return str(error)
    return f"joining the graphs raised {error!r}"
