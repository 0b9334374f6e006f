"""Turns a batch's indices into a `Cut` or `Selection`, or has PyG join them where we might differ.

All of this may run the user's code, so it belongs on the caller's thread. Before we join graphs
of a new kind, a trial joins a few of them in both ways and compares the results.
"""

from collections.abc import Hashable
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset
from torch_geometric.data import Batch
from torch_geometric.loader.dataloader import Collater

from .. import _internals as internals
from .._dataloaders import first_overridden, has_state
from .._memo import Memos
from .._source import Unsupported
from .corrections import NARROW_DTYPES, join_with_pyg, with_true_ids
from .cut import Cut
from .items import (
    AnyGraph,
    attributes_of,
    evenly_spread,
    have_equal_contents,
    is_single_graph,
    read_items,
    with_own_items,
)
from .join import Selection
from .schema import Schema, schema_key
from .stored import (
    Share,
    StoredGraphs,
    gives_plain_slices,
    innermost_datasets,
    shares_of,
    storage_stamp,
)

_MOST_SCHEMAS = 32  # each costs a trial, so a data set with more is left to PyG


def is_pyg_dataloader(loader: object) -> bool:
    # PyG's class sets `follow_batch`, which shows it even if its `collate_fn` was replaced.
    return isinstance(loader, DataLoader) and (
        isinstance(getattr(loader, "collate_fn", None), Collater) or "follow_batch" in vars(loader)
    )


def check_loader(loader: Any) -> None:
    """Raises `Unsupported` unless this is PyG's plain `DataLoader` over a map-style data set."""
    name = type(loader).__name__
    if not is_pyg_dataloader(loader):
        raise Unsupported(f"{name} is not PyG's DataLoader, nor a loader that samples a graph")
    if method := first_overridden(loader, DataLoader, internals.TORCH_LOADER_METHODS):
        raise Unsupported(f"{name} overrides {method}")
    if has_state(loader):
        raise Unsupported(f"{name} has a state_dict of its own")
    if type(loader.collate_fn) is not Collater:
        raise Unsupported("the loader has its own collate_fn")
    if isinstance(loader.dataset, IterableDataset):
        raise Unsupported(f"{type(loader.dataset).__name__} is an IterableDataset")
    if loader.batch_sampler is None:
        raise Unsupported("the loader has batch_size=None")


def is_in_memory(dataset: Any) -> bool:
    """Whether reading an item runs no code of the user's.

    Only then may another thread join a batch later: such code may reuse the items' memory.
    """
    parts = innermost_datasets(dataset)
    return all(type(part) in (list, tuple) or gives_plain_slices(part) for part in parts)


def needs_workers(loader: Any) -> bool:
    """Whether the loader has workers that run code of the user's, and so cannot be left out."""
    has_code = loader.worker_init_fn is not None or not is_in_memory(loader.dataset)
    return bool(loader.num_workers) and has_code


def estimate_batch_bytes(loader: Any) -> float:
    """Tells whether joining is worth a thread. It is 0 unless the data set `is_in_memory`."""
    if not is_in_memory(loader.dataset):
        return 0
    dataset = innermost_datasets(loader.dataset)[0]
    if gives_plain_slices(dataset):
        graph, count = internals.joined_graphs(dataset), max(1, dataset.len())
    elif dataset and is_single_graph(dataset[0]):
        graph, count = dataset[0], 1
    else:
        return 0
    tensors = [value for value in attributes_of(graph).values() if isinstance(value, Tensor)]
    total = sum(tensor.numel() * tensor.itemsize for tensor in tensors)
    return float(total / count * (getattr(loader.batch_sampler, "batch_size", None) or 32))


class GraphCollator(Collater):  # type: ignore[misc]
    """Reads one epoch's batches of a loader. PyG's `Collater` takes tuples and dicts apart for it.

    The constructor raises `Unsupported` if the loader's workers have to join the graphs. For those
    workers, it is made with `is_in_worker`. `memos` keeps the trials' results between epochs.
    """

    def __init__(self, loader: Any, memos: Memos, is_in_worker: bool = False) -> None:
        self._replaces_workers = loader.num_workers > 0 and not is_in_worker
        pygs = loader.collate_fn
        follow_batch, exclude_keys = list(pygs.follow_batch or ()), list(pygs.exclude_keys or ())
        super().__init__(with_own_items(loader.dataset), follow_batch, exclude_keys)
        self.reason = ""  # why some of the epoch's batches were made in a slower way, for `stats`
        self._settings = follow_batch, exclude_keys, self._replaces_workers
        # Each schema that has passed its trial, and for the others the reason.
        self._schemas: dict[Hashable, Schema | str] = memos.get("schemas", self._settings, dict)
        self._stored: StoredGraphs | None = None
        self._has_met_graphs = False

        self._may_use_pyg = False  # for a trial, which would only take time and random numbers
        try:
            if not is_in_worker:
                self._try_dataset(getattr(loader.batch_sampler, "batch_size", None), memos)
        except Exception as error:  # an error of PyG's is raised again by the batch that has it
            if self._replaces_workers:
                raise Unsupported(_describe(error)) from None
            self.reason = f"the items are read one by one: {_describe(error)}"
        self._may_use_pyg = True

    def read(self, indices: Any, as_array: np.ndarray | None) -> Cut | Selection | Any:
        """Returns a `Cut` or `Selection`, for any thread to join, or else the finished batch.

        `indices` are as the batch sampler gave them. `as_array` holds them if they are integers.
        """
        if self._stored is not None and as_array is not None:
            try:
                return self._stored.select(as_array)
            except Exception as error:  # the data set gives these items, or raises its own error
                self.reason = f"some items were read one by one: {_describe(error)}"
        selected = self._select_or_join(read_items(self.dataset, indices))
        self.reason = self.why_slower()
        return selected

    def why_slower(self) -> str:
        """The `reason`, once some items have been joined."""
        if self._has_met_graphs:
            return self.reason
        return "PyG joins the batches: the data set's items hold no Data or HeteroData"

    def __call__(self, items: Any) -> object:
        selected = self._select_or_join(items)
        return selected.join() if type(selected) is Selection else selected

    def _select_or_join(self, items: Any) -> object:
        if not is_single_graph(items[0]):
            batch = super().__call__(items)  # which calls this object for each part of the items
            return with_true_ids(batch) if isinstance(batch, Batch) else batch
        self._has_met_graphs = True
        graphs = items if type(items) is list else list(items)
        try:
            return self._schema_for(graphs).select(graphs)
        except Exception as error:  # PyG makes this batch below, or raises its own error for it
            if not self._may_use_pyg:
                raise
            self.reason = f"PyG joined at least one batch: {_describe(error)}"
        return join_with_pyg(graphs, self)

    def _schema_for(self, graphs: list[AnyGraph]) -> Schema:
        key = schema_key(graphs[0])
        schema = self._schemas.get(key)
        if schema is None:
            if len(self._schemas) >= _MOST_SCHEMAS:
                raise Unsupported(f"the graphs come in more than {_MOST_SCHEMAS} different forms")
            schema = Schema(graphs[0], self.follow_batch, self.exclude_keys)
            few = graphs[: _trial_size(len(graphs))]
            schema = self._difference_from_pyg(schema.select(few), few) or schema
            self._schemas[key] = schema
        if isinstance(schema, str):
            raise Unsupported(schema)
        return schema

    def _try_dataset(self, batch_size: int | None, memos: Memos) -> None:
        """Tries an `InMemoryDataset`'s storage, or a list for which workers could be started."""
        dataset = self.dataset
        if not is_in_memory(dataset):
            return
        if len(dataset) == 0:
            raise Unsupported("the data set is empty")
        for_trial = partial(evenly_spread, len(dataset), _trial_size(batch_size))
        if all(map(gives_plain_slices, innermost_datasets(dataset))):
            everything = np.arange(len(dataset))
            shares = list(shares_of(dataset, everything, everything))
            stamp = self._settings, list(map(storage_stamp, shares))
            stored = memos.get("storage", stamp, lambda: self._try_storage(shares, for_trial()))
            stored.check_caches(shares)
            self._stored = stored
        elif self._replaces_workers:
            self(read_items(dataset, for_trial()))
            if not self._has_met_graphs:
                raise Unsupported("the data set's items hold no Data or HeteroData")

    def _try_storage(self, shares: list[Share], indices: list[int]) -> StoredGraphs:
        stored = StoredGraphs(shares, self.follow_batch, self.exclude_keys)
        graphs = list(map(stored.graph_at, indices))
        if difference := self._difference_from_pyg(stored.select(np.array(indices)), graphs):
            raise Unsupported(difference)
        return stored

    def _difference_from_pyg(self, selection: Cut | Selection, graphs: list[AnyGraph]) -> str:
        """Says how joining `selection` differs from what the bare loader does, or gives ""."""
        batches = selection.join(), join_with_pyg(graphs, self)
        if self._replaces_workers:
            for rule in selection.rules:
                key, name = rule.slot
                offsets = internals.batch_records(batches[0], key)[1].get(name)
                if rule.dtype in NARROW_DTYPES and offsets is not None and offsets.ndim > 1:
                    return f"the graphs' {name!r} is {rule.dtype}, which only a worker would keep"
                is_list = rule.method == "list"
                if is_list and not isinstance(selection.lists[rule.slot][0], (str, bytes)):
                    return f"the graphs' {name!r} is an object, which only a worker would copy"
        if not have_equal_contents(*map(internals.batch_state, batches)):
            return "a batch that was made both ways differed from PyG's own"
        return ""


def _trial_size(batch_size: int | None) -> int:
    """Small batches suggest large graphs, which take long to join."""
    return min(max(2, (batch_size or 0) // 2), 8)


def _describe(error: Exception) -> str:
    return str(error) if isinstance(error, Unsupported) else f"joining the graphs raised {error!r}"
