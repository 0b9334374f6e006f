"""Draws the nodes of negatives: uniformly or by weight, and among those that exist by a time."""

from functools import cached_property, partial
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from ..._keys import NodeType
from ..._memo import content_hash, fingerprint, memos_of
from ..graph.topology import Topology

_PROBES = 256  # the number of weights that each batch compares with those that were summed


class TimeOrder:
    """The nodes of one type, ranked from oldest to newest."""

    def __init__(self, times: Tensor) -> None:
        self.nodes = np.argsort(times.numpy(), kind="stable")
        self.times = times.numpy()[self.nodes]

    @cached_property
    def ranks(self) -> np.ndarray:
        ranks = np.empty_like(self.nodes)
        ranks[self.nodes] = np.arange(len(ranks))
        return ranks


def time_order_of(topology: Topology, node_type: NodeType) -> TimeOrder | None:
    """The order of one type's nodes, which is sorted once. None if they have no times."""
    if node_type not in topology.node_times:
        return None
    sort = partial(TimeOrder, topology.node_times[node_type])
    return memos_of(topology).get(f"time order of {node_type}", None, sort)


class Candidates:
    """The nodes from which one end of a negative is drawn.

    They are ranked by time if there is an `order`, and else by id. So those that exist at a given
    time are a range of ranks, and one binary search in the running sum of the weights draws among
    them. The sum is in float64, since float32 rounds the weights of millions of nodes away.
    """

    def __init__(
        self, endpoint: str, count: int, weights: Tensor | None, order: TimeOrder | None = None
    ) -> None:
        self._count, self._order, self._sums = count, order, None
        if weights is not None:
            name = f"{endpoint}_weight"
            if weights.numel() != count:
                raise ValueError(f"{name} has {weights.numel()} entries for {count} nodes")
            self._sums = _kept_running_sum(name, weights, order)

    def draw(
        self, rng: np.random.Generator, count: int, limits: np.ndarray | None = None
    ) -> np.ndarray:
        """`count` nodes, each with a time up to its entry of `limits`, or else the oldest one."""
        ends = np.full(count, self._count) if limits is None else self._ends(limits)
        starts, ranks = np.zeros(count, np.int64), np.zeros(count, np.int64)
        has_choice = self._masses(starts, ends) > 0
        ranks[has_choice] = self._draw_ranks(rng, starts[has_choice], ends[has_choice])
        return ranks if self._order is None else self._order.nodes[ranks]

    def draw_other(
        self, rng: np.random.Generator, barred: np.ndarray, limit: np.ndarray | None
    ) -> int | None:
        """A node that is not `barred`, with a time up to `limit`. None if there is none."""
        end = self._count if limit is None else int(self._ends(limit))
        barred = np.sort(barred if self._order is None else self._order.ranks[barred])
        barred = barred[barred < end]
        # First one of the gaps between the barred ranks is drawn, and then a rank within it.
        starts, ends = np.append(0, barred + 1), np.append(barred, end)
        masses = self._masses(starts, ends).clip(min=0)  # a rank may be barred twice
        if not masses.any():
            return None
        gap = rng.choice(len(masses), 1, p=masses / masses.sum())
        (rank,) = self._draw_ranks(rng, starts[gap], ends[gap])
        return int(rank if self._order is None else self._order.nodes[rank])

    def _ends(self, limits: np.ndarray) -> np.ndarray:
        """For each of `limits`, the number of nodes with a time up to it."""
        assert self._order is not None
        return self._order.times.searchsorted(limits, "right")

    def _masses(self, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """The total weight of each range of ranks."""
        masses = ends - starts if self._sums is None else self._sums[ends] - self._sums[starts]
        return masses  # type: ignore[no-any-return]

    def _draw_ranks(
        self, rng: np.random.Generator, starts: np.ndarray, ends: np.ndarray
    ) -> np.ndarray:
        """A rank from each range, all of which have some weight."""
        if self._sums is None:
            return rng.integers(starts, ends)
        low, high = self._sums[starts], self._sums[ends]
        points = low + rng.random(len(low)) * (high - low)
        points = np.minimum(points, np.nextafter(high, 0))  # rounding may have reached the end
        ranks: np.ndarray = self._sums.searchsorted(points, "right") - 1
        return ranks


def notice_any_edit(weights: Tensor) -> None:
    """Forgets the running sums of `weights` if any value has changed since this was last called.

    It reads them all, so it is for the start of an epoch. A batch checks only torch's version
    counter and a few of the weights, and so may miss an edit through NumPy or `.data`.
    """
    memos = memos_of(weights)
    memos.get("hash", content_hash(weights), memos.clear)  # `clear` runs only if the hash is new


def _kept_running_sum(name: str, weights: Tensor, order: TimeOrder | None) -> np.ndarray:
    """The running sum of `weights`, which is made again when they have changed."""
    flat = weights.detach().flatten()
    probes = flat[:: len(flat) // _PROBES + 1].tolist()
    stamp, memos = (fingerprint(weights), probes), memos_of(weights)
    if order is None:
        return memos.get("sum by id", stamp, partial(_running_sum, name, flat, None))
    # Several loaders may use the same weights, each with an order of its own.
    sums: WeakKeyDictionary[TimeOrder, np.ndarray]
    sums = memos.get("sums by time", stamp, WeakKeyDictionary)
    if order not in sums:
        sums[order] = _running_sum(name, flat, order)
    return sums[order]


def _running_sum(name: str, weights: Tensor, order: TimeOrder | None) -> np.ndarray:
    """For each rank, and for one more, the total weight of the nodes before it."""
    if weights.is_complex():
        raise TypeError(f"{name} must hold real numbers, but is {weights.dtype}")
    sums = np.zeros(len(weights) + 1)
    values = sums[1:]
    torch.from_numpy(values).copy_(weights.cpu())
    if order is not None:
        values[:] = values[order.nodes]
    if not (values >= 0).all():
        raise ValueError(f"{name} has a negative or NaN entry. Weights must be zero or more")
    with np.errstate(over="ignore"):
        np.cumsum(values, out=values)
    if not 0 < sums[-1] < np.inf:
        raise ValueError(f"{name} adds up to {sums[-1]}, but needs a positive, finite sum")
    return sums
