"""The trial batches that decide, at set-up, how a data set that is already in memory is read.

The collator joins a few graphs both in our way and in PyG's, and compares the two. If they agree,
an `InMemoryDataset`'s batches are *selected* straight from its *storage*, the one long tensor that
it keeps per attribute, without an object per graph.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from .. import _internals as internals
from .._memo import Memos
from .._order import rng as _rng
from .collator import GraphCollator, ReadyBatch
from .from_storage import StoredGraphs, innermost_dataset, storage_ids, storage_stamp
from .item_cache import ItemCacheCheck
from .schema import CannotJoinError, has_own_version

_MOST_TRIAL_GRAPHS = 8


class _TriedStorage(NamedTuple):
    """What is kept between epochs about an `InMemoryDataset` that has passed its trial."""

    graphs: StoredGraphs
    cache_check: ItemCacheCheck


def open_storage(
    dataset: Any, batch_size: int | None, collator: GraphCollator, memos: Memos
) -> StoredGraphs:
    """Returns the stored graphs of an `InMemoryDataset`, or of a `Subset` of one, for one epoch.

    It raises if selecting from them would not give PyG's batches. The trial batch that shows this
    is made again only when the storage or the subset has changed.
    """
    positions = _trial_positions(dataset, batch_size)
    owner, ids = innermost_dataset(dataset), storage_ids(dataset)
    if owner.slices is None:
        raise CannotJoinError("the data set has only one graph")

    def try_storage() -> _TriedStorage:
        with _forbidding_draws(type(internals.joined_graphs(owner))):
            stored = StoredGraphs(owner, ids, collator.follow_batch, collator.exclude_keys)
            graphs = [stored.graph_at(position) for position in positions]
            collator.compare(stored.select(positions), graphs[0], collator.collate_fn(graphs))
        return _TriedStorage(stored, ItemCacheCheck(stored))

    stamp = (collator, storage_stamp(owner), ids.tobytes())
    tried = memos.get("stored graphs", stamp, try_storage)
    tried.cache_check.run(owner)
    return tried.graphs


def try_listed_items(dataset: Any, batch_size: int | None, collator: GraphCollator) -> None:
    """Raises `CannotJoinError` if a trial batch of a list's items has to be left to PyG.

    This is for a loader with workers, which should keep them unless we can join its graphs.
    """
    items = [dataset[position] for position in _trial_positions(dataset, batch_size).tolist()]
    with _forbidding_draws(type(items[0])):
        selected = collator.select(items)
    if isinstance(selected, ReadyBatch) and selected.why_left_to_pyg:
        raise CannotJoinError(selected.why_left_to_pyg)


def _trial_positions(dataset: Any, batch_size: int | None) -> np.ndarray:
    """Returns the indices of a few graphs, evenly spread over the data set."""
    if len(dataset) == 0:
        raise CannotJoinError("the data set is empty")
    # A small batch size suggests large graphs, of which the trial should copy few.
    count = min(max(2, (batch_size or 0) // 2), _MOST_TRIAL_GRAPHS)
    return np.linspace(0, len(dataset) - 1, count).astype(np.int64)


@contextmanager
def _forbidding_draws(item_class: type) -> Iterator[None]:
    """Hides the block from the global RNGs, and raises `CannotJoinError` if it draws from them.

    Without an object per graph, or in place of workers, we call a graph's constructor at other
    moments than the bare loader does. That gives the same batches only if it draws nothing. PyG's
    constructors never do, so only an `item_class` with one of its own is checked.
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
