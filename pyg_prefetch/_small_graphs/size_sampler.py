"""`SizeBatchSampler`: batches of graphs by a budget of nodes and edges.

Packing each epoch anew would give another number of batches each time. So the graphs are cut into
batches once, and an epoch is shuffled by swapping graphs between those batches wherever both stay
within their bounds. Whatever is drawn, the length, the budget and the padded shape then hold.
"""

import functools
import itertools
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import IterableDataset, Sampler
from torch_geometric.data import HeteroData
from torch_geometric.data.data import BaseData
from torch_geometric.data.storage import E_KEYS, N_KEYS, EdgeStorage, NodeStorage
from tqdm import tqdm

from .. import _internals as internals
from .. import _ranks as ranks
from .._dataloaders import length_of
from .._keys import Slot
from .._options import check_count
from .._order import rng as _rng
from .._public import PublicClass
from .._source import Unsupported
from .cut import NODES
from .items import evenly_spread, overrides, read_items, with_own_items, without_filling_caches
from .stored import gives_plain_slices, innermost_datasets, shares_of

# Each graph's number of nodes or edges in each store, under the slots by which padding knows them.
Sizes = dict[Slot, np.ndarray]

_EDGES = "edge_index"
_KINDS = NODES, _EDGES  # the columns of `totals` and `budget`
_SWAPS_PER_GRAPH = 4  # that it proposes in an epoch. As many again are proposed to it
_GRAPHS_CHECKED = 16


class SizeBatchSampler(Sampler[list[int]], metaclass=PublicClass):
    """A `batch_sampler` that fills batches of graphs up to a number of nodes and edges.

    Every graph comes once an epoch, over all ranks. All ranks and all epochs have the same number
    of batches, of about equal size, and `PrefetchLoader(..., pad=True)` gives them one shape.

    With Lightning on several devices, make it in `train_dataloader`, and pass
    `Trainer(use_distributed_sampler=False)`.

    Args:
        dataset: The graphs. An `InMemoryDataset` without a transform knows their sizes, and any
            other data set is read once. If a transform changes sizes at random, pass the data set
            without it here.
        max_nodes: The most nodes in a batch, over all types.
        max_edges: The most edges in a batch, over all types. By default there is no limit.
        shuffle: Whether each epoch has other batches. It needs no call of `set_epoch`.
        seed: Decides the shuffling, and must be the same on all ranks.
        num_replicas: The number of ranks. By default that of `torch.distributed`, or else 1.
        rank: This process's rank. By default that of `torch.distributed`, or else 0.

    Raises:
        ValueError: If a graph is over the budget, or the ranks cannot get equally many batches.

    Example:
        >>> from torch_geometric.datasets import FakeDataset
        >>> from torch_geometric.loader import DataLoader
        >>> from pyg_prefetch import PrefetchLoader, SizeBatchSampler
        >>> dataset = FakeDataset(100, avg_num_nodes=20)
        >>> sampler = SizeBatchSampler(dataset, max_nodes=500, shuffle=True)
        >>> loader = PrefetchLoader(DataLoader(dataset, batch_sampler=sampler))
        >>> all(batch.num_nodes <= 500 for batch in loader)
        True
    """

    def __init__(
        self,
        dataset: Any,
        max_nodes: int,
        max_edges: int | None = None,
        *,
        shuffle: bool = False,
        seed: int = 0,
        num_replicas: int | None = None,
        rank: int | None = None,
    ) -> None:
        check_count("max_nodes", max_nodes, 1)
        if max_edges is not None:
            check_count("max_edges", max_edges, 1)
        check_count("seed", seed, -(2**63))
        self.max_nodes, self.max_edges = max_nodes, max_edges
        self.shuffle, self.seed = shuffle, int(seed)
        self.num_replicas, self.rank = _place_in_job(num_replicas, rank)
        self._follows_job = num_replicas is None
        self.epoch = 0  # of the next iteration

        sizes = _sizes_in(dataset)
        totals = np.stack([_total_of(sizes, kind) for kind in _KINDS], axis=1)
        no_limit = 2**62
        budget = np.array([min(max_nodes, no_limit), min(max_edges or no_limit, no_limit)])
        _check_budget(totals, budget)
        order = self._generator().permutation(len(totals)) if shuffle else np.arange(len(totals))
        self._order, self._ptr = _even_batches(totals, budget, order, self.num_replicas)

        # With several types of nodes or edges, each type is bounded too, as each is padded.
        by_type = {s: n for s, n in sizes.items() if (n != totals[:, _KINDS.index(s[1])]).any()}
        self._sizes = np.column_stack([totals, *by_type.values()])
        self._loads = np.add.reduceat(self._sizes[self._order], self._ptr[:-1])
        can_swap = shuffle and len(self._loads) > 1
        leeway = np.ceil(self._sizes.std(axis=0) * can_swap).astype(np.int64)
        self._least, self._most = self._loads.min(0) - leeway, self._loads.max(0) + leeway
        self._most[:2] = np.minimum(self._most[:2], budget)
        # What no batch of any epoch or rank exceeds. `pad=True` pads to these.
        self.most_graphs = int(np.diff(self._ptr).max())
        self.most_entries = {slot: int(self._most[_KINDS.index(slot[1])]) for slot in sizes}
        for slot, most in zip(by_type, self._most[2:].tolist(), strict=True):
            self.most_entries[slot] = min(most, self.most_entries[slot])
        if shuffle:
            _swap_kernel()  # so that no background thread compiles it

    def set_epoch(self, epoch: int) -> None:
        """Makes the next iteration that of `epoch`. Those after it count on from there."""
        self.epoch = int(epoch)

    @property
    def sampler(self) -> "SizeBatchSampler":
        """Itself. Lightning calls `set_epoch` only here, and restores no loader between epochs."""
        return self

    def __len__(self) -> int:
        if self._follows_job and ranks.world_size() > self.num_replicas:
            raise RuntimeError(
                "This SizeBatchSampler was made before torch.distributed was initialised, so every "
                "rank would read all graphs. Make it later (with Lightning, in train_dataloader), "
                "or pass num_replicas and rank"
            )
        return len(self._loads) // self.num_replicas

    def __iter__(self) -> Iterator[list[int]]:
        # As a generator, it counts no epoch for the iterator that torch drops if it has workers.
        count, order, numbers = len(self), self._order, np.arange(len(self._loads))
        if self.shuffle:
            generator = self._generator(self.epoch)
            order, numbers = self._swapped(generator), generator.permutation(numbers)
        self.epoch += 1
        for number in numbers.reshape(count, -1)[:, self.rank].tolist():
            yield order[self._ptr[number] : self._ptr[number + 1]].tolist()

    def trial_batches(self, count: int) -> list[list[int]]:
        """Returns up to `count` typical batches, alike on all ranks. It starts no epoch."""
        numbers = evenly_spread(len(self._loads), count)
        return [self._order[self._ptr[n] : self._ptr[n + 1]].tolist() for n in numbers]

    def _generator(self, *epoch: int) -> np.random.Generator:
        key = [number % 2**64 for number in epoch]
        return np.random.default_rng(np.random.SeedSequence(self.seed % 2**64, spawn_key=key))

    def _swapped(self, generator: np.random.Generator) -> np.ndarray:
        order, loads = self._order.copy(), self._loads.copy()
        batch = np.arange(len(loads)).repeat(np.diff(self._ptr))
        places = np.column_stack([batch, order, self._sizes.take(order, 0)])
        for _ in range(_SWAPS_PER_GRAPH):
            partners = generator.integers(len(order), size=len(order))
            _swap_kernel()(places, partners, loads, self._least, self._most)
        return places[:, 1]


def _swap_graphs(
    places: np.ndarray, partners: np.ndarray, loads: np.ndarray, least: np.ndarray, most: np.ndarray
) -> None:
    """Swaps each place's graph with its partner's, if both batches' `loads` stay within bounds.

    A row of `places` holds a batch's number, a graph's index and that graph's sizes, so that a swap
    misses the cache only once.
    """
    for i in range(len(places)):
        j = partners[i]
        a, b, fits = places[i, 0], places[j, 0], True
        for k in range(len(most)):
            gain = places[j, 2 + k] - places[i, 2 + k]
            fits &= least[k] <= loads[a, k] + gain <= most[k]
            fits &= least[k] <= loads[b, k] - gain <= most[k]
        if fits or a == b:
            for k in range(len(most)):
                gain = places[j, 2 + k] - places[i, 2 + k]
                loads[a, k] += gain
                loads[b, k] -= gain
            for k in range(1, places.shape[1]):
                places[i, k], places[j, k] = places[j, k], places[i, k]


@functools.cache
def _swap_kernel() -> Callable[..., None]:
    from .._kernels.jit import kernel  # numba is slow to import

    signature = "void(i8[:, ::1], i8[::1], i8[:, ::1], i8[::1], i8[::1])"
    return kernel(signature, "shuffling batches by size")(_swap_graphs)


def _place_in_job(num_replicas: int | None, rank: int | None) -> tuple[int, int]:
    is_distributed = dist.is_available() and dist.is_initialized()
    if num_replicas is None:
        num_replicas = dist.get_world_size() if is_distributed else 1
    check_count("num_replicas", num_replicas, 1)
    if rank is None:
        if num_replicas > 1 and not is_distributed:
            raise ValueError("num_replicas needs a rank, as torch.distributed is not initialised")
        rank = ranks.rank()
    check_count("rank", rank, 0)
    if rank >= num_replicas:
        raise ValueError(f"rank must be less than num_replicas={num_replicas}, got {rank}")
    return int(num_replicas), int(rank)


def _check_budget(totals: np.ndarray, budget: np.ndarray) -> None:
    if not totals[:, 0].any():
        raise ValueError(
            "PyG counts no node in these graphs, so no budget can be kept. Set their num_nodes"
        )
    for name, counts, most in zip(("nodes", "edges"), totals.T, budget, strict=True):
        if counts.max() > most:
            raise ValueError(
                f"Graph {counts.argmax()} has {counts.max()} {name}, but max_{name} is {most}. "
                f"Raise that, or leave out the {(counts > most).sum()} graph(s) over it"
            )


def _even_batches(
    totals: np.ndarray, budget: np.ndarray, order: np.ndarray, num_replicas: int
) -> tuple[np.ndarray, np.ndarray]:
    """Cuts `order` into the fewest batches that the ranks can share. Returns it and the cuts.

    If there are then more batches than graphs, it tries with the small graphs side by side.
    """
    weights = np.maximum((totals / budget).max(axis=1), 1e-9)
    for attempt in range(2):
        if attempt:
            order = weights.argsort(kind="stable")
        starts = _earliest_starts(totals[order], budget)
        count = -(-(len(starts) - 1) // num_replicas) * num_replicas
        if count <= len(order):
            break
    else:
        raise ValueError(
            f"Found no way to give each of {num_replicas} ranks equally many batches, with only "
            f"{len(order)} graphs for {count} batches. Raise the budget, or use a number of "
            "graphs that the ranks divide"
        )

    reach = _reach(totals[order], budget)
    weight_before = [0.0, *weights[order].cumsum().tolist()]
    ptr = [0]
    for later in reversed(range(count)):  # the number of batches after this one
        done = weight_before[ptr[-1]]
        aim = done + (weight_before[-1] - done) / (later + 1)
        end = bisect_left(weight_before, aim, ptr[-1] + 1, len(order))
        end -= weight_before[end] - aim > aim - weight_before[end - 1]
        # The rest must fit into the later batches, and have a graph for each of them.
        first = max(ptr[-1] + 1, starts[min(later, len(starts) - 1)])
        ptr.append(min(max(end, first), reach[ptr[-1]], len(order) - later))
    return order, np.array(ptr)


def _reach(totals: np.ndarray, budget: np.ndarray) -> list[int]:
    """Returns where a full batch would end, for each graph that it might start with."""
    sums = totals.cumsum(axis=0).T
    limits = sums - totals.T + budget[:, None]
    ends = [own.searchsorted(limit, "right") for own, limit in zip(sums, limits, strict=True)]
    return list(np.minimum(*ends).tolist())


def _earliest_starts(totals: np.ndarray, budget: np.ndarray) -> list[int]:
    """Returns from which graph on the rest fits into 0, 1, 2, ... batches, until all of them do."""
    reach, taken = _reach(totals[::-1], budget), [0]
    while taken[-1] < len(totals):
        taken.append(reach[taken[-1]])
    return [len(totals) - count for count in taken]


def _total_of(sizes: Sizes, name: str) -> np.ndarray:
    counts = np.stack([each * (slot[1] == name) for slot, each in sizes.items()])
    return np.asarray(counts.sum(axis=0))


def _sizes_in(dataset: Any) -> Sizes:
    is_indexed = not isinstance(dataset, (BaseData, IterableDataset))
    if not is_indexed or length_of(dataset) is None:
        raise TypeError(
            f"SizeBatchSampler needs a data set with indices and a length, got "
            f"{type(dataset).__name__}"
        )
    if len(dataset) == 0:
        raise ValueError("SizeBatchSampler needs at least one graph, but the data set is empty")
    dataset = with_own_items(dataset)
    # With RNGs of our own, all ranks see the same sizes, and the user's numbers stay as they are.
    with _rng.PrivateGenerators(_rng.seeded(0)).as_globals(), without_filling_caches(dataset):
        sizes = _stored_sizes(dataset)
        if sizes is None or _first_different(dataset, sizes) is not None:
            sizes = _read_sizes(dataset)
            if (index := _first_different(dataset, sizes)) is not None:
                raise ValueError(
                    f"Reading graph {index} twice gave different sizes, so no budget can be kept. "
                    "Give SizeBatchSampler the data set without its random transform, and leave "
                    "room in the budget for anything that the transform adds"
                )
    return sizes


def _stored_sizes(dataset: Any) -> Sizes | None:
    """Reads the sizes off the slices of `InMemoryDataset`s, or gives None if those do not tell."""
    if not all(map(gives_plain_slices, innermost_datasets(dataset))):
        return None
    everything = np.arange(len(dataset))
    sizes: Sizes = defaultdict(lambda: np.zeros_like(everything))
    try:
        for share in shares_of(dataset, everything, everything):
            for slot, counts in _sizes_in_slices(share.dataset):
                sizes[slot][share.indices] = counts[share.ids]
    except Unsupported:
        return None
    return dict(sizes) or None


def _sizes_in_slices(dataset: Any) -> Iterator[tuple[Slot, np.ndarray]]:
    storage = internals.joined_graphs(dataset)
    has_own_counts = any(overrides(type(storage), name) for name in ("num_nodes", "num_edges"))
    if dataset.slices is None or has_own_counts:
        raise Unsupported("the graphs have to be asked")
    kinds = (NodeStorage, NODES, "node", N_KEYS), (EdgeStorage, _EDGES, "edge", E_KEYS)
    stores = internals.keyed_stores(storage).items()
    for (key, store), (store_class, kind, word, usual) in itertools.product(stores, kinds):
        if not isinstance(store, store_class):
            continue
        values = internals.contents(store)
        slices = dataset.slices if key is None else dataset.slices.get(key, {})
        # In the order in which PyG looks.
        names = [name for name in values if name in usual] + [n for n in values if word in n]
        if kind == NODES and "num_nodes" in values:
            yield (key, kind), np.array(internals.node_counts_in(store))
        elif names and "num_edges" not in values and isinstance(values[names[0]], Tensor):
            yield (key, kind), np.diff(slices[names[0]].numpy(force=True), axis=0).reshape(-1)
        elif names or kind == NODES or values.keys() & {"adj", "adj_t"}:
            raise Unsupported("the graphs have to be asked")


def _read_sizes(dataset: Any) -> Sizes:
    sizes: Sizes = defaultdict(lambda: np.zeros(len(dataset), np.int64))
    for index in tqdm(range(len(dataset)), "Measuring graphs", disable=ranks.rank() > 0):
        for slot, count in _sizes_at(dataset, index).items():
            sizes[slot][index] = count
    return dict(sizes)


def _first_different(dataset: Any, sizes: Sizes) -> int | None:
    """Reads a few graphs, and returns the index of one that does not have its `sizes`."""
    for index in evenly_spread(len(dataset), _GRAPHS_CHECKED):
        if _sizes_at(dataset, index) != Counter({s: each[index] for s, each in sizes.items()}):
            return index
    return None


def _sizes_at(dataset: Any, index: int) -> Counter[Slot]:
    item = read_items(dataset, [index])[0]
    counts: Counter[Slot] = Counter()
    for graph in _graphs_in(item):
        is_hetero = isinstance(graph, HeteroData)
        for key, store in graph.node_items() if is_hetero else [(None, graph)]:
            counts[key, NODES] += int(store.num_nodes or 0)
        for key, store in graph.edge_items() if is_hetero else [(None, graph)]:
            counts[key, _EDGES] += int(store.num_edges)
    if not counts:
        raise TypeError(f"Item {index} of the data set, a {type(item).__name__}, holds no graph")
    return counts


def _graphs_in(item: object) -> Iterator[Any]:
    if isinstance(item, BaseData):
        yield item
    elif isinstance(item, (Mapping, list, tuple)):
        for part in item.values() if isinstance(item, Mapping) else item:
            yield from _graphs_in(part)
