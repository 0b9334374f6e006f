"""Draws the negatives of a batch of links.

A negative starts as a *first draw* among all nodes. It is drawn again only if its node does not
exist at the link's time or, with `true_negatives=True`, if it is a *known link*: an edge of the
graph, or one of the loader's links. `Candidates` draws by a running sum of the nodes' weights.
"""

import math
from abc import ABC, abstractmethod
from functools import cache, cached_property

import numpy as np
import torch
from torch import Tensor
from torch_geometric.sampler import NegativeSampling
from torch_geometric.sampler.neighbor_sampler import neg_sample

from ..._keys import NodeType, end_types
from ..graph.inputs import LinkInputs
from ..graph.times import limits
from ..graph.topology import Topology, check_ids
from .candidates import Candidates, TimeOrder, notice_any_edit, time_order_of
from .known_links import KnownLinks

_MOST_FOR_MULTINOMIAL = 100_000  # nodes. It adds their weights up for every batch
_MOST_REDRAWS = 16


def _weights_of(negatives: NegativeSampling, endpoint: str) -> Tensor | None:
    """The weights for one end, which is "src" or "dst", if it has any."""
    weights = negatives.src_weight if endpoint == "src" else negatives.dst_weight
    if weights is None or (isinstance(weights, Tensor) and weights.layout == torch.strided):
        return weights
    found = weights.layout if isinstance(weights, Tensor) else type(weights).__name__
    raise TypeError(f"{endpoint}_weight must be a dense tensor, got {found}")


def _suits_multinomial(weights: Tensor, node_count: int) -> bool:
    """Whether first draws go through `torch.multinomial`, as PyG's do, and not a running sum."""
    is_plain = weights.dtype.is_floating_point and weights.is_cpu and weights.shape == (node_count,)
    return is_plain and node_count <= _MOST_FOR_MULTINOMIAL


def _drawn_ends(inputs: LinkInputs, negatives: NegativeSampling) -> dict[str, NodeType]:
    """The node type of each end that is drawn. A triplet's negatives have the link's own source."""
    source_type, target_type = end_types(inputs.input_type)
    return (
        {"src": source_type, "dst": target_type} if negatives.is_binary() else {"dst": target_type}
    )


def prepare_negatives(inputs: LinkInputs, topology: Topology, redraws: bool) -> None:
    """Checks the negatives' weights and makes their running sums, before an epoch's threads start.

    It also sorts the nodes by time, if need be. `redraws` says whether `true_negatives` is on.
    """
    negatives = inputs.negatives
    if type(negatives) is not NegativeSampling:
        return
    for endpoint, node_type in _drawn_ends(inputs, negatives).items():
        order = None if inputs.time is None else time_order_of(topology, node_type)
        weights = _weights_of(negatives, endpoint)
        if weights is None or node_type not in topology.num_nodes:
            continue
        # The first draws may need a running sum by id, and the redraws need one in their order.
        node_count = topology.num_nodes[node_type]
        orders: set[TimeOrder | None] = set() if _suits_multinomial(weights, node_count) else {None}
        if redraws or order is not None:
            orders.add(order)
        if orders:
            notice_any_edit(weights)
        for each in orders:
            Candidates(endpoint, node_count, weights, each)  # its sum is kept


class SeededNegatives(NegativeSampling):  # type: ignore[misc]
    """Makes first draws from a batch's RNG seed, and not from the global RNG."""

    def __init__(self, original: NegativeSampling, rng_seed: int) -> None:
        super().__init__(original.mode, original.amount, original.src_weight, original.dst_weight)
        self.rng = np.random.default_rng(rng_seed)

    def sample(self, num_samples: int, endpoint: str, num_nodes: int) -> Tensor:
        """Draws `num_samples` nodes for one end, uniformly or by that end's weights."""
        weights = self.src_weight if endpoint == "src" else self.dst_weight
        if weights is None:
            return torch.from_numpy(self.rng.integers(num_nodes, size=num_samples))
        if not _suits_multinomial(weights, num_nodes):
            candidates = Candidates(endpoint, num_nodes, weights)
            return torch.from_numpy(candidates.draw(self.rng, num_samples))
        generator = torch.Generator().manual_seed(int(self.rng.integers(2**32)))
        try:
            return torch.multinomial(
                weights.double(), num_samples, replacement=True, generator=generator
            )
        except RuntimeError:
            Candidates(endpoint, num_nodes, weights)  # its error names the weights and their fault
            raise


class _DrawnNegatives(NegativeSampling):  # type: ignore[misc]
    """Hands PyG's `edge_sample` the negatives that have been drawn already."""

    def __init__(self, original: NegativeSampling, drawn: dict[str, np.ndarray]) -> None:
        super().__init__(original.mode, original.amount)
        self._drawn = drawn

    def sample(self, num_samples: int, endpoint: str, num_nodes: int) -> Tensor:
        return torch.from_numpy(self._drawn[endpoint])


class _End(ABC):
    """Draws one end of a batch's negatives. Negative i has the time of link `i % links`."""

    def __init__(
        self,
        inputs: LinkInputs,
        negatives: NegativeSampling,
        topology: Topology,
        endpoint: str,
        node_type: NodeType,
    ) -> None:
        self._inputs, self._negatives, self._topology = inputs, negatives, topology
        self._endpoint, self._node_type = endpoint, node_type
        self._node_count = topology.num_nodes[node_type]
        self._count = math.ceil(len(inputs.sources) * negatives.amount)
        # A limit is the latest time that a link's, or a negative's, nodes may have. These three
        # are None unless both the links and this end's nodes have times.
        self._node_times: Tensor | None = None
        self._link_limits: Tensor | None = None
        self._limits: np.ndarray | None = None
        if inputs.time is not None and node_type in topology.node_times:
            self._node_times = topology.node_times[node_type]
            self._link_limits = limits(inputs.time, topology.has_float_times)
            self._limits = np.resize(self._link_limits.numpy(), self._count)

    @abstractmethod
    def first_draws(self) -> np.ndarray:
        """A node for each negative, which exists at its time if any does."""

    @abstractmethod
    def redraw(self, which: np.ndarray) -> np.ndarray:
        """Another node for each of the negatives `which`."""

    def draw_other(self, negative: int, barred: np.ndarray) -> int | None:
        """A node for one negative that is not `barred`, or None if none can be found."""
        return None

    def exist(self, nodes: np.ndarray, which: np.ndarray) -> np.ndarray:
        """Whether each of `nodes` exists at the time of its negative in `which`."""
        if self._node_times is None or self._limits is None:
            return np.ones(len(nodes), bool)
        return self._node_times.numpy()[nodes] <= self._limits[which]  # type: ignore[no-any-return]


class _BuiltInEnd(_End):
    """An end that is drawn uniformly or by weight, from the batch's RNG seed."""

    @cached_property
    def _candidates(self) -> Candidates:
        """The nodes to redraw from. It is made only if a batch needs a redraw."""
        order = None if self._limits is None else time_order_of(self._topology, self._node_type)
        weights = _weights_of(self._negatives, self._endpoint)
        return Candidates(self._endpoint, self._node_count, weights, order)

    def first_draws(self) -> np.ndarray:
        count = self._count
        if self._limits is not None:  # equally many per link, so that saved runs keep their draws
            count = len(self._inputs.sources) * math.ceil(self._negatives.amount)
        drawn = self._negatives.sample(count, self._endpoint, self._node_count)
        nodes: np.ndarray = drawn.numpy()[: self._count]
        too_new = np.flatnonzero(~self.exist(nodes, np.arange(self._count)))
        if len(too_new):
            nodes[too_new] = self.redraw(too_new)
        return nodes

    def redraw(self, which: np.ndarray) -> np.ndarray:
        latest = None if self._limits is None else self._limits[which]
        return self._candidates.draw(self._negatives.rng, len(which), latest)

    def draw_other(self, negative: int, barred: np.ndarray) -> int | None:
        latest = None if self._limits is None else self._limits[negative]
        return self._candidates.draw_other(self._negatives.rng, barred, latest)


class _UsersEnd(_End):
    """An end that a user's subclass of `NegativeSampling` draws. We can only ask it again."""

    def first_draws(self) -> np.ndarray:
        times = self._link_limits, self._node_times
        links, negatives = self._inputs.sources, self._negatives
        nodes = neg_sample(links, negatives, self._node_count, *times, self._endpoint)
        return self._checked(nodes, self._count)

    def redraw(self, which: np.ndarray) -> np.ndarray:
        nodes = self._negatives.sample(len(which), self._endpoint, self._node_count)
        return self._checked(nodes, len(which))

    def _checked(self, nodes: Tensor, count: int) -> np.ndarray:
        """The `nodes` that the user's code drew when asked for `count`, as an array of ours."""
        method = f"{type(self._negatives).__name__}.sample"
        if nodes.shape != (count,):
            raise ValueError(
                f"{method} was asked for {count} nodes, but gave the shape {list(nodes.shape)}. "
                "It must give num_samples nodes, a number that varies from call to call"
            )
        check_ids(nodes, self._node_count, f"{method} gave")
        return nodes.numpy().copy()  # it may be a view of the user's own tensor


def draw_negatives(
    inputs: LinkInputs,
    negatives: NegativeSampling,
    topology: Topology,
    disjoint: bool,
    known_links: KnownLinks | None,
) -> NegativeSampling:
    """Draws one batch's negatives. Returns a `NegativeSampling` that hands them to PyG's code."""
    end_class = _BuiltInEnd if isinstance(negatives, SeededNegatives) else _UsersEnd
    ends: dict[str, _End] = {
        endpoint: end_class(inputs, negatives, topology, endpoint, node_type)
        for endpoint, node_type in _drawn_ends(inputs, negatives).items()
    }
    nodes = {endpoint: end.first_draws() for endpoint, end in ends.items()}
    if known_links is not None:
        if negatives.is_triplet():  # PyG deals them out in turns if disjoint, and else in runs
            spread = np.tile if disjoint else np.repeat
            nodes["src"] = spread(inputs.sources.numpy(), negatives.amount)
        latest = None
        if inputs.time is not None:  # negative i has the time of link `i % links`
            latest = limits(inputs.time, topology.has_float_times).numpy()
            latest = np.resize(latest, len(nodes["dst"]))
        _replace_known_links(nodes, ends, known_links, latest)
    return _DrawnNegatives(negatives, nodes)


def _replace_known_links(
    nodes: dict[str, np.ndarray],
    ends: dict[str, _End],
    known_links: KnownLinks,
    latest: np.ndarray | None,
) -> None:
    """Replaces, in `nodes`, the negatives that are known links."""
    left = np.flatnonzero(known_links.contain(nodes["src"], nodes["dst"], latest))
    for _ in range(_MOST_REDRAWS):
        if not len(left):
            return
        drawn, is_good = {"src": nodes["src"][left]}, np.ones(len(left), bool)
        for endpoint, end in ends.items():
            drawn[endpoint] = end.redraw(left)
            is_good &= end.exist(drawn[endpoint], left)
        is_good &= ~known_links.contain(
            drawn["src"], drawn["dst"], None if latest is None else latest[left]
        )
        for endpoint in ends:
            nodes[endpoint][left[is_good]] = drawn[endpoint][is_good]
        left = left[~is_good]

    # These sources are linked to nearly everything, so their targets are drawn among the rest.
    targets_of = cache(known_links.targets_of)
    for negative in left.tolist():
        source, limit = (
            int(nodes["src"][negative]),
            None if latest is None else int(latest[negative]),
        )
        target = ends["dst"].draw_other(negative, targets_of(source, limit))
        if target is not None:
            nodes["dst"][negative] = target
        else:
            known_links.warn_once(
                f"true_negatives found no target that source {source} is not linked to, so "
                "such a source keeps a negative that is a real link. Leave its links out, or let "
                "more nodes be drawn"
            )
