"""`pack`: reads any data set of graphs once, into an `InMemoryDataset`."""

import itertools
import pickle
from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset
from torch_geometric.data import InMemoryDataset
from torch_geometric.data.data import BaseData
from tqdm import tqdm

from .. import _internals as internals
from .._keys import slot_name
from .._options import check_count
from .._order import rng as _rng
from .comparison import have_equal_contents
from .items import read_items, with_own_items, without_filling_caches
from .packer import Packer
from .schema import AnyGraph

_MOST_ITEMS_PER_CHUNK = 256
_LEAST_CHUNKS_PER_WORKER = 32  # so that large graphs are shared out evenly, a few at a time
_ITEMS_READ_AGAIN = 16  # enough to notice a transform that changes only every other graph
_SECOND_READ_RNG_SEED = 0x5EC0D  # any that the user is unlikely to have chosen

_REMEDY_FOR_RANDOM = (
    "pack keeps one version of each graph, so a random augmentation would be frozen. Pack the data "
    "set without it, and then set it as the result's transform, or apply it to the whole batch. "
    "If one draw is what you want, pass allow_random=True"
)


def pack(
    dataset: Any, *, num_workers: int = 0, log: bool = True, allow_random: bool = False
) -> InMemoryDataset:
    """Reads every graph of `dataset` once, with its transform, and stores them all in memory.

    A `PrefetchLoader` cuts batches straight out of the result, without an object per graph.

    Args:
        dataset: Any data set or iterable of `Data` or `HeteroData` with the same attributes.
        num_workers: Processes that read the items. With 0, this process reads them.
        log: Whether to show a progress bar.
        allow_random: Whether to keep one draw of a data set that gives random graphs.

    Returns:
        An `InMemoryDataset` with no transform.

    Raises:
        ValueError: If the graphs differ in their attributes, or one has an id outside itself.
            Without `allow_random`, also if reading draws from a global RNG, or if one of a few
            items that are read again comes out differently.
    """
    _check_arguments(dataset, num_workers)
    if type(dataset) in (list, tuple):  # sending it to workers would cost more than reading it
        num_workers = 0
    dataset = with_own_items(dataset)
    length = len(dataset) if _is_indexed(dataset) else None
    progress = tqdm(desc="Packing", total=length, disable=not log)
    with progress, without_filling_caches(dataset):
        packer = None
        for chunk in _packed_chunks(dataset, int(num_workers), allow_random):
            if packer is None:
                packer = chunk
            else:
                packer.extend(chunk)
            progress.update(packer.count - progress.n)
        if packer is None:
            raise ValueError("pack needs at least one graph, but the data set is empty")
        packed = packer.take_dataset()
        if not (isinstance(dataset, Iterator) or allow_random):
            _check_second_read(dataset, packed)
    return packed


def _check_arguments(dataset: object, num_workers: int) -> None:
    """Raises if `pack` can tell, before it reads an item, that its arguments will not do."""
    check_count("num_workers", num_workers, 0)
    if isinstance(dataset, BaseData) or not (_is_indexed(dataset) or isinstance(dataset, Iterable)):
        raise TypeError(f"pack needs a data set of graphs, got {type(dataset).__name__}")
    if num_workers and not _is_indexed(dataset):
        raise ValueError(
            f"pack cannot share out a {type(dataset).__name__} among workers, as it has no "
            "indices. Pass num_workers=0"
        )


def _is_indexed(dataset: object) -> bool:
    """Whether a data set is map-style: it has a length, and gives items by index."""
    has_items = hasattr(dataset, "__getitem__") or hasattr(dataset, "__getitems__")
    return has_items and isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset)


def _packed_chunks(dataset: Any, num_workers: int, allow_random: bool) -> Iterator[Packer]:
    """Yields the data set's items in order, a few hundred at a time, and packed."""
    if not _is_indexed(dataset):
        items = itertools.chain(dataset)  # which calls `iter` only when its draws are watched
        for start in itertools.count(0, _MOST_ITEMS_PER_CHUNK):
            with _refusing_draws(allow_random):
                chunk = _pack_items(start, itertools.islice(items, _MOST_ITEMS_PER_CHUNK))
            if chunk is None:
                return
            yield chunk
    chunks = _Chunks(dataset, num_workers, allow_random)
    if num_workers == 0:
        yield from map(chunks.__getitem__, range(len(chunks)))
        return
    workers = DataLoader(
        chunks,
        batch_size=None,
        num_workers=num_workers,
        collate_fn=_pickled,
        generator=torch.Generator(),
    )
    yield from map(pickle.loads, workers)


def _pickled(chunk: Any) -> bytes:
    """Turns a `Packer` into the bytes that a worker sends.

    Left to the worker's queue, each tensor in a list or dict would keep a file open for good, and
    a value that cannot be pickled would make `pack` wait for ever.
    """
    try:
        return pickle.dumps(chunk)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        last_index = chunk.first_index + chunk.count - 1
        raise TypeError(
            f"pack cannot send items {chunk.first_index} to {last_index} from a worker: {error}. "
            "Pass num_workers=0"
        ) from error


class _Chunks(Dataset[Packer]):
    """A data set whose items are packed runs of another's items, for workers to make."""

    def __init__(self, dataset: Any, num_workers: int, allow_random: bool) -> None:
        self._dataset, self._length, self._allow_random = dataset, len(dataset), allow_random
        even_share = self._length // (_LEAST_CHUNKS_PER_WORKER * max(1, num_workers))
        self._chunk_size = max(1, min(even_share, _MOST_ITEMS_PER_CHUNK))

    def __len__(self) -> int:
        return len(range(0, self._length, self._chunk_size))

    def __getitem__(self, number: int) -> Packer:
        start = number * self._chunk_size
        indices = list(range(start, min(start + self._chunk_size, self._length)))
        with _refusing_draws(self._allow_random):
            if getattr(self._dataset, "__getitems__", None):
                items = self._dataset.__getitems__(indices)
            else:  # one at a time, as the data set may reuse a buffer for the next
                items = (self._read_item(index) for index in indices)
            chunk = _pack_items(start, items)
        if chunk is None or chunk.count != len(indices):
            raise ValueError(
                f"pack asked __getitems__ for the {len(indices)} items from {start} on, but got "
                f"{chunk.count if chunk else 0}. It must return one graph per index"
            )
        return chunk

    def _read_item(self, index: int) -> Any:
        """Reads one item, and explains the error of a data set whose keys are not indices."""
        try:
            return self._dataset[index]
        except KeyError as error:
            if error.args != (index,):
                raise
            raise TypeError(
                f"pack reads items by the indices from 0 on, but this "
                f"{type(self._dataset).__name__} raised KeyError for {index}. If it has other "
                "keys, pass a list of its graphs"
            ) from error


def _pack_items(first_index: int, items: Iterable[AnyGraph]) -> Packer | None:
    """Copies consecutive items into a new `Packer`'s buffers. Returns None if there are none."""
    packer = None
    for item in items:
        if packer is None:
            packer = Packer(first_index, item)
        else:
            packer.append(item)
    return packer


@contextmanager
def _refusing_draws(allow_random: bool) -> Iterator[None]:
    """Raises `ValueError` if the block moves a global RNG of its process, unless allowed to."""
    before = _rng.capture()
    yield
    if not (allow_random or _rng.is_same(before, _rng.capture())):
        raise ValueError(f"Reading the data set draws random numbers. {_REMEDY_FOR_RANDOM}")


def _check_second_read(dataset: Any, packed: InMemoryDataset) -> None:
    """Reads a few items again, and raises if one differs, as a generator of its own may cause."""
    if _is_indexed(dataset):
        indices = np.unique(np.linspace(0, len(packed) - 1, _ITEMS_READ_AGAIN).astype(int)).tolist()
        items: Iterator[tuple[int, Any]] = (
            (index, read_items(dataset, [index])[0]) for index in indices
        )
    else:
        items = _first_items(dataset)
    private = _rng.PrivateGenerators(_rng.seeded(_SECOND_READ_RNG_SEED))
    with private.as_globals(), without_filling_caches(packed):
        differences = [(index, _first_difference(packed[index], again)) for index, again in items]
    for index, difference in differences:
        if difference:
            raise ValueError(
                f"Reading item {index} twice gave different graphs, in {difference}. "
                f"{_REMEDY_FOR_RANDOM}"
            )


def _first_items(dataset: Iterable[Any]) -> Iterator[tuple[int, Any]]:
    yield from zip(range(_ITEMS_READ_AGAIN), dataset, strict=False)


def _first_difference(packed: AnyGraph, again: AnyGraph) -> str:
    """Names an attribute in which a graph read again differs from the packed one, or gives ""."""
    packed_stores = internals.keyed_stores(packed)
    for key, store in internals.keyed_stores(again).items():
        stored_values = internals.contents(packed_stores[key]) if key in packed_stores else {}
        values = internals.contents(store)
        for name in {**values, **stored_values}:
            if not _is_stored_as(values.get(name), stored_values.get(name)):
                return slot_name((key, name))
    return ""


def _is_stored_as(value: Any, stored: Any) -> bool:
    """Whether a value that was read again equals the `stored` one, but for what packing changes.

    Packing turns a scalar into a tensor of one element, and may give an empty tensor another shape
    or dtype. Neither is a sign of a random transform.
    """
    if type(stored) is Tensor and isinstance(value, (int, float)):
        value = torch.tensor(value, dtype=stored.dtype, device="cpu")
    if type(stored) is Tensor and type(value) is Tensor:
        if value.numel() == stored.numel() == 0:
            return True
        if value.ndim == 0 and stored.numel() == 1:
            value = value.reshape(stored.shape)
    return have_equal_contents(value, stored)
