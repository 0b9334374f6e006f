"""`pack`: reads any data set of graphs once, into an `InMemoryDataset`."""

import itertools
import os
import pickle
from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset
from torch_geometric.data import InMemoryDataset
from torch_geometric.data.data import BaseData
from tqdm import tqdm

from .._files import file_stamp, folder_beside, has_same_bytes, replacing, save_to_disk
from .._keys import slot_name
from .._options import check_count
from .._order import rng as _rng
from .._prefetch.remapping import CAN_REMAP, load_mapped
from .._prefetch.sharing import guard_pickling
from .items import (
    attributes_of,
    evenly_spread,
    have_equal_contents,
    read_items,
    with_own_items,
    without_filling_caches,
)
from .packer import Packer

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
    dataset: Any,
    *,
    path: str | os.PathLike[str] | None = None,
    allow_random: bool = False,
    num_workers: int = 0,
    log: bool = True,
) -> InMemoryDataset:
    """Reads every graph of `dataset` once, with its transform, and stores them all together.

    Use it where reading or transforming the items is slow. A `PrefetchLoader` cuts batches straight
    out of the result, without an object per graph, which is the fastest way to load small graphs.
    Packing needs about twice the size of its result: in memory or, with `path`, on that disk.

    Args:
        dataset: Any data set or iterable of `Data` or `HeteroData` with the same attributes.
        path: A file to write the graphs to, and to map the result from, so that they need not fit
            in memory. Only values that are not plain tensors, such as names, stay there. An earlier
            file is replaced once the new one is whole. Edits of the result do not reach the file.
            Open it again with `torch.load(path, mmap=True, weights_only=False)`. If it is larger
            than memory, do so under `torch.serialization.set_default_mmap_options(MAP_SHARED)`,
            with which edits do reach it.
        allow_random: Whether to keep one draw of a data set that gives random graphs. By default
            that is an error, as it would freeze an augmentation.
        num_workers: Processes that read the items. With 0, this process reads them.
        log: Whether to show a progress bar.

    Returns:
        An `InMemoryDataset` with no transform.

    Raises:
        ValueError: If the graphs differ in their attributes, or one has an id outside itself.
            Without `allow_random`, also if reading draws from a global RNG, or if one of a few
            items that are read again comes out differently.
        TypeError: If an item is not a single graph, or the graphs differ in class.
        OSError: If the file cannot be written. An earlier one is then as it was.

    Example:
        >>> from torch_geometric.datasets import FakeDataset
        >>> from torch_geometric.loader import DataLoader
        >>> from torch_geometric.transforms import AddSelfLoops
        >>> from pyg_prefetch import PrefetchLoader, pack
        >>> dataset = FakeDataset(100, avg_num_nodes=20, transform=AddSelfLoops())
        >>> packed = pack(dataset, log=False)  # the transform runs now, and not in every epoch
        >>> loader = PrefetchLoader(DataLoader(packed[:80], batch_size=32, shuffle=True))
        >>> [batch.num_graphs for batch in loader]
        [32, 32, 16]
    """
    _check_arguments(dataset, num_workers)
    read = partial(_read_all, dataset, allow_random, int(num_workers), log)
    if path is None:
        return read(None)
    path = Path(path).expanduser().resolve()
    if path.exists() and not path.is_file():
        raise ValueError(f"pack writes one file, but {path} is something else. Pass another path")
    earlier = file_stamp(path)
    with replacing(path) as ours:
        with folder_beside(ours) as folder:
            save_to_disk(read(folder), ours)
        with ours.open("rb") as file:
            packed = load_mapped(ours, file)
        # If another rank has written the very same bytes meanwhile, both share its file.
        if CAN_REMAP and file_stamp(path) not in (None, earlier):
            with path.open("rb") as theirs:
                if has_same_bytes(ours, theirs):
                    packed = load_mapped(ours, theirs)
                    ours.unlink()
    guard_pickling()
    return packed


def _read_all(
    dataset: Any, allow_random: bool, num_workers: int, log: bool, folder: Path | None
) -> InMemoryDataset:
    if type(dataset) in (list, tuple):  # sending it to workers would cost more than reading it
        num_workers = 0
    dataset = with_own_items(dataset)
    length = len(dataset) if _is_indexed(dataset) else None
    progress = tqdm(desc="Packing", total=length, disable=not log)
    with progress, without_filling_caches(dataset):
        if length is None:
            chunks = _chunks_of_stream(dataset, allow_random, folder)
        else:
            chunks = _chunks_by_index(dataset, num_workers, allow_random, folder)
        packer = next(chunks, None)
        if packer is None:
            raise ValueError("pack needs at least one graph, but the data set is empty")
        progress.update(packer.count)
        for chunk in chunks:
            packer.extend(chunk)
            progress.update(chunk.count)
        packed = packer.take_dataset()
        if not (isinstance(dataset, Iterator) or allow_random):
            _check_second_read(dataset, packed)
    return packed


def _check_arguments(dataset: object, num_workers: int) -> None:
    check_count("num_workers", num_workers, 0)
    if isinstance(dataset, BaseData) or not (_is_indexed(dataset) or isinstance(dataset, Iterable)):
        raise TypeError(f"pack needs a data set of graphs, got {type(dataset).__name__}")
    if num_workers and not _is_indexed(dataset):
        raise ValueError(
            f"pack cannot share out a {type(dataset).__name__} among workers, as it has no "
            "indices. Pass num_workers=0"
        )


def _is_indexed(dataset: object) -> bool:
    has_items = hasattr(dataset, "__getitem__") or hasattr(dataset, "__getitems__")
    return has_items and isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset)


def _chunks_of_stream(
    dataset: Iterable[Any], allow_random: bool, folder: Path | None
) -> Iterator[Packer]:
    items = itertools.chain(dataset)  # which calls `iter` only when its draws are watched
    for start in itertools.count(0, _MOST_ITEMS_PER_CHUNK):
        with _refusing_draws(allow_random):
            chunk = _pack_items(start, itertools.islice(items, _MOST_ITEMS_PER_CHUNK), folder)
        if chunk is None:
            return
        yield chunk


def _chunks_by_index(
    dataset: Any, num_workers: int, allow_random: bool, folder: Path | None
) -> Iterator[Packer]:
    indices = range(len(dataset))
    even_share = len(indices) // (_LEAST_CHUNKS_PER_WORKER * max(1, num_workers))
    size = max(1, min(even_share, _MOST_ITEMS_PER_CHUNK))
    runs: Any = [indices[start : start + size] for start in indices[::size]]
    if num_workers == 0:
        yield from (_pack_run(dataset, allow_random, folder, run) for run in runs)
        return
    workers = DataLoader(
        runs,
        batch_size=None,
        num_workers=num_workers,
        collate_fn=partial(_pack_in_worker, dataset, allow_random, folder),
        generator=torch.Generator(),
    )
    yield from map(pickle.loads, workers)


def _pack_in_worker(dataset: Any, allow_random: bool, folder: Path | None, run: Any) -> bytes:
    """Packs some items, and pickles the result itself.

    Left to the worker's queue, each tensor in a list or dict would keep a file open for good, and
    a value that cannot be pickled would make `pack` wait for ever.
    """
    chunk = _pack_run(dataset, allow_random, folder, run)
    try:
        return pickle.dumps(chunk)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise TypeError(
            f"pack cannot send items {run[0]} to {run[-1]} from a worker: {error}. "
            "Pass num_workers=0"
        ) from error


def _pack_run(dataset: Any, allow_random: bool, folder: Path | None, run: range) -> Packer:
    with _refusing_draws(allow_random):
        if getattr(dataset, "__getitems__", None):
            items = dataset.__getitems__(list(run))
        else:  # one at a time, as the data set may reuse a buffer for the next
            items = (_read_item(dataset, index) for index in run)
        chunk = _pack_items(run.start, items, folder)
    if chunk is None or chunk.count != len(run):
        raise ValueError(
            f"pack asked __getitems__ for the {len(run)} items from {run.start} on, but got "
            f"{chunk.count if chunk else 0}. It must return one graph per index"
        )
    return chunk


def _read_item(dataset: Any, index: int) -> Any:
    try:
        return dataset[index]
    except KeyError as error:
        if error.args != (index,):
            raise
        raise TypeError(
            f"pack reads items by the indices from 0 on, but this {type(dataset).__name__} raised "
            f"KeyError for {index}. If it has other keys, pass a list of its graphs"
        ) from error


def _pack_items(first_index: int, items: Iterable[Any], folder: Path | None) -> Packer | None:
    packer = None
    for item in items:
        if packer is None:
            packer = Packer(first_index, item, folder)
        else:
            packer.append(item)
    return packer


@contextmanager
def _refusing_draws(allow_random: bool) -> Iterator[None]:
    before = _rng.capture()
    yield
    if not (allow_random or _rng.is_same(before, _rng.capture())):
        raise ValueError(f"Reading the data set draws random numbers. {_REMEDY_FOR_RANDOM}")


def _check_second_read(dataset: Any, packed: InMemoryDataset) -> None:
    """Reads a few items again, and raises if one differs, as a generator of its own may cause."""
    private = _rng.PrivateGenerators(_rng.seeded(_SECOND_READ_RNG_SEED))
    with private.as_globals(), without_filling_caches(packed):
        if _is_indexed(dataset):
            indices = evenly_spread(len(packed), _ITEMS_READ_AGAIN)
            items = (read_items(dataset, [index])[0] for index in indices)
        else:
            indices, items = list(range(_ITEMS_READ_AGAIN)), dataset
        for index, graph in zip(indices, items, strict=False):
            again, stored = attributes_of(graph), attributes_of(packed[index])
            for slot in again | stored:
                if not _is_stored_as(again.get(slot), stored.get(slot)):
                    raise ValueError(
                        f"Reading item {index} twice gave different graphs, in {slot_name(slot)}. "
                        f"{_REMEDY_FOR_RANDOM}"
                    )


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
