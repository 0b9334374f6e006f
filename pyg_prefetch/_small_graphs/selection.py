"""`Selection`: the values that make up one batch, found but not yet copied.

An attribute's *pieces* are its parts, one from each graph, which `join.py` copies into one value.
"""

import pickle
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from .._keys import Slot, StoreKey
from .._prefetch.sharing import PicklingGuard
from .schema import AnyGraph, Schema

# From this mean length on, one copy per graph is faster than one operator for all graphs.
LONG_PIECE = 1024


class ListedPieces(NamedTuple):
    """One attribute of a batch's graphs, as one value per graph."""

    sizes: np.ndarray  # of each value, along the dimension in which they are joined
    values: list[Any]


class StoredPieces(NamedTuple):
    """One attribute of a batch's graphs, still inside the tensor of an `InMemoryDataset`."""

    sizes: np.ndarray
    entries: np.ndarray  # the positions in `tensor` of all the entries to copy, in order
    tensor: Tensor  # viewed as integers, since NumPy lacks some of torch's dtypes


Pieces = ListedPieces | StoredPieces


@dataclass(slots=True)
class Selection:
    """All that the user's objects have to say about one batch. Joining it runs no user code."""

    schema: Schema
    num_graphs: int
    pieces: dict[Slot, Pieces]
    # How many nodes each graph has, by store.
    node_counts: dict[StoreKey, np.ndarray]
    # Each graph's `__inc__`, by attribute. An attribute that is missing here is not shifted.
    increments: dict[Slot, np.ndarray]
    # An empty `Batch` of the right class, a copy of which gets the joined values.
    blank: AnyGraph = None
    # Whether a joined tensor keeps the dtype of the first graph's, where torch would promote it.
    keeps_dtypes: bool = False
    # Held while the tensors are read.
    lock: Callable[[], AbstractContextManager[object]] = nullcontext


def imitate_workers(selection: Selection) -> None:
    """Makes a selection give the batch that a worker process would have sent.

    A worker sends copies of the graphs' Python objects. And PyG joins into shared memory of the
    first graph's dtype there, so an int32 `edge_index` stays int32 when it is shifted.
    """
    selection.keeps_dtypes = True
    for rule in selection.schema.rules:
        pieces = selection.pieces[rule.slot]
        if rule.method == "list" and isinstance(pieces, ListedPieces):
            copies = pickle.loads(pickle.dumps(pieces.values))
            selection.pieces[rule.slot] = ListedPieces(pieces.sizes, copies)


def make_thread_safe(selection: Selection) -> None:
    """Lets another thread join a selection, by keeping its tensors' memory from being freed.

    The user may meanwhile assign to a tensor's `data`, or pickle it for a worker, which moves it.
    """
    tensors = []
    for rule in selection.schema.rules:
        pieces = selection.pieces[rule.slot]
        if isinstance(pieces, StoredPieces):
            tensors.append(pieces.tensor)
        elif rule.dtype is not None:
            # `tensor.data = ...` cannot take the memory from under an alias of our own.
            aliases = [tensor.detach() for tensor in pieces.values]
            selection.pieces[rule.slot] = ListedPieces(pieces.sizes, aliases)
            tensors += aliases
    selection.lock = PicklingGuard(tensors).lock
