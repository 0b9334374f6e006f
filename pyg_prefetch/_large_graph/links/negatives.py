"""Draws the negatives of a batch of links.

A negative is first drawn among all nodes. It is drawn again only if its node does not exist at the
link's time or, with `true_negatives`, if it is an edge of the graph or one of the loader's links.
"""

import math
from functools import cache, cached_property
from typing import cast

import numpy as np
import torch
from torch import Tensor
from torch_geometric.sampler import NegativeSampling
from torch_geometric.sampler.neighbor_sampler import neg_sample

from ..._callers import warn
from ..._keys import NodeType, end_types
from ..graph.inputs import LinkInputs
from ..graph.pairs import finder_of, is_reverse
from ..graph.times import limits
from ..graph.topology import Topology, check_ids
from .candidates import Candidates, TimeOrder, notice_any_edit, time_order_of

_MOST_FOR_MULTINOMIAL = 100_000  # nodes. It adds their weights up for every batch
_MOST_REDRAWS = 16
_LINKS_AT_ONCE = 1 << 20  # so that looking them up needs little memory
_PAIR = np.dtype([("source", np.int64), ("target", np.int64)])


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
    if negatives.is_binary():
        return {"src": source_type, "dst": target_type}
    return {"dst": target_type}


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


class _DrawnNegatives(NegativeSampling):  # type: ignore[misc]
    """Hands PyG's `edge_sample` the negatives that have been drawn already."""

    def __init__(self, original: NegativeSampling, drawn: dict[str, np.ndarray]) -> None:
        super().__init__(original.mode, original.amount)
        self._drawn = drawn

    def sample(self, num_samples: int, endpoint: str, num_nodes: int) -> Tensor:
        return torch.from_numpy(self._drawn[endpoint])


class _End:
    """Draws one end of a batch's negatives from `rng`, or else with the user's own class.

    That class can only be asked again, whatever is wanted of it. `link_limits` has the latest time
    that each link may see. Negative i has the time of link `i % links`.
    """

    def __init__(
        self,
        inputs: LinkInputs,
        topology: Topology,
        endpoint: str,
        node_type: NodeType,
        rng: np.random.Generator | None,
        link_limits: Tensor | None,
    ) -> None:
        self._endpoint, self._rng, self._link_limits = endpoint, rng, link_limits
        self._links, self._negatives = inputs.sources, cast(NegativeSampling, inputs.negatives)
        self._weights = None if rng is None else _weights_of(self._negatives, endpoint)
        self._node_count = topology.num_nodes[node_type]
        self._count = math.ceil(len(self._links) * self._negatives.amount)
        # These are None unless both the links and this end's nodes have times.
        self._order = self._node_times = self._limits = None
        if link_limits is not None and node_type in topology.node_times:
            self._order = time_order_of(topology, node_type)
            self._node_times = topology.node_times[node_type]
            self._limits = np.resize(link_limits.numpy(), self._count)

    @cached_property
    def _candidates(self) -> Candidates:
        return Candidates(self._endpoint, self._node_count, self._weights, self._order)

    def first_draws(self) -> np.ndarray:
        """A node for each negative, which exists at its time if any does."""
        links, negatives = self._links, self._negatives
        if self._rng is None:
            times = (None, None) if self._limits is None else (self._link_limits, self._node_times)
            drawn = neg_sample(links, negatives, self._node_count, *times, self._endpoint)
            return self._checked(drawn, self._count)
        if self._limits is None:
            return self._draw_among_all(self._rng, self._count)
        # Equally many per link, so that saved runs keep their draws.
        nodes = self._draw_among_all(self._rng, len(links) * math.ceil(negatives.amount))
        nodes = nodes[: self._count]
        too_new = np.flatnonzero(~self.exist(nodes, np.arange(self._count)))
        if len(too_new):
            nodes[too_new] = self.redraw(too_new)
        return nodes

    def _draw_among_all(self, rng: np.random.Generator, count: int) -> np.ndarray:
        weights, node_count = self._weights, self._node_count
        if weights is None:
            return rng.integers(node_count, size=count)
        if not _suits_multinomial(weights, node_count):
            if self._order is None:
                return self._candidates.draw(rng, count)
            return Candidates(self._endpoint, node_count, weights).draw(rng, count)
        generator = torch.Generator().manual_seed(int(rng.integers(2**32)))
        try:
            drawn = torch.multinomial(weights.double(), count, True, generator=generator)
        except RuntimeError:
            Candidates(self._endpoint, node_count, weights)  # its error names the weights' fault
            raise
        return drawn.numpy()

    def redraw(self, which: np.ndarray) -> np.ndarray:
        """Another node for each of the negatives `which`."""
        if self._rng is None:
            drawn = self._negatives.sample(len(which), self._endpoint, self._node_count)
            return self._checked(drawn, len(which))
        latest = None if self._limits is None else self._limits[which]
        return self._candidates.draw(self._rng, len(which), latest)

    def draw_other(self, negative: int, barred: np.ndarray) -> int | None:
        """A node for one negative that is not `barred`, or None if none can be found."""
        if self._rng is None:
            return None
        latest = None if self._limits is None else self._limits[negative]
        return self._candidates.draw_other(self._rng, barred, latest)

    def exist(self, nodes: np.ndarray, which: np.ndarray) -> np.ndarray:
        """Whether each of `nodes` exists at the time of its negative in `which`."""
        if self._node_times is None or self._limits is None:
            return np.ones(len(nodes), bool)
        return self._node_times.numpy()[nodes] <= self._limits[which]  # type: ignore[no-any-return]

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


class KnownLinks:
    """The pairs that a negative must not be: the loader's links, and the edges up to its time.

    With `are_all_edges`, the links are the graph's own `edge_index`, and need no list of their own.
    """

    def __init__(
        self, topology: Topology, links: LinkInputs, are_all_edges: bool, has_workers: bool
    ) -> None:
        self._topology, self._type = topology, links.input_type
        self._finder = finder_of(topology, self._type)
        has_edge_times = topology.has_edge_times(self._type)
        self._ignores_later = has_edge_times and links.time is not None and not are_all_edges
        sources, self._targets = (topology.num_nodes.get(end, 0) for end in end_types(self._type))
        self._fits_int64 = sources * self._targets < 2**63

        is_listed = links.are_valid(topology.num_nodes) & (not are_all_edges)
        codes = [self._codes(*np.empty((2, 0), np.int64))]
        for start in range(0, len(is_listed), _LINKS_AT_ONCE):
            span = slice(start, start + _LINKS_AT_ONCE)
            ends = [ids.numpy()[span][is_listed[span]] for _, ids in links.ends()]
            is_needed = self._ignores_later | (self._finder.positions(*ends) < 0)
            codes.append(self._codes(*ends)[is_needed])
        self._links = np.concatenate(codes)
        self._links.sort()
        self._is_undirected = is_reverse(topology, self._type, self._type)

        self._has_warned = torch.zeros(1, dtype=torch.bool, device="cpu")
        if has_workers:  # so that only one of them warns
            self._has_warned.share_memory_()

    def _codes(self, sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """One value for each pair. They sort by source, and then by target."""
        if self._fits_int64:
            return sources.astype(np.int64) * self._targets + targets.astype(np.int64)
        return np.stack([sources, targets], axis=1).astype(np.int64).view(_PAIR).ravel()

    def contain(
        self, sources: np.ndarray, targets: np.ndarray, limits: np.ndarray | None
    ) -> np.ndarray:
        """Which pairs are real. `limits` has the latest time that each may see."""
        positions = self._finder.positions(sources, targets)
        found = positions >= 0
        if self._ignores_later and limits is not None:
            times = self._topology.times[self._type].numpy()
            found[found] = times[positions[found]] <= limits[found]
        if len(self._links):
            for ends in [(sources, targets), (targets, sources)][: 1 + self._is_undirected]:
                codes = self._codes(*ends)
                found |= self._links.take(self._links.searchsorted(codes), mode="clip") == codes
        return found

    def targets_of(self, source: int, limit: int | None) -> np.ndarray:
        """All the targets to which `source` is linked, so that a draw can leave them out."""
        targets = np.arange(self._targets, dtype=np.int64)
        limits = None if limit is None else np.full(len(targets), limit, np.int64)
        return targets[self.contain(np.full_like(targets, source), targets, limits)]  # type: ignore[no-any-return]

    def warn_once(self, message: str) -> None:
        has_warned = self._has_warned.numpy()
        if not has_warned[0]:
            has_warned[0] = True
            warn(message)


def draw_negatives(
    inputs: LinkInputs,
    rng_seed: int,
    topology: Topology,
    disjoint: bool,
    known_links: KnownLinks | None,
) -> NegativeSampling | None:
    """Draws one batch's negatives. Returns a `NegativeSampling` that hands them to PyG's code."""
    negatives = inputs.negatives
    has_node_times = inputs.time is not None and bool(topology.node_times)
    if negatives is None or (inputs.has_own_negatives and not (has_node_times or known_links)):
        return negatives
    rng = None if inputs.has_own_negatives else np.random.default_rng(rng_seed)
    link_limits = None if inputs.time is None else limits(inputs.time, topology.has_float_times)
    ends = {
        endpoint: _End(inputs, topology, endpoint, node_type, rng, link_limits)
        for endpoint, node_type in _drawn_ends(inputs, negatives).items()
    }
    nodes = {endpoint: end.first_draws() for endpoint, end in ends.items()}
    if known_links is not None:
        if negatives.is_triplet():  # PyG deals them out in turns if disjoint, and else in runs
            spread = np.tile if disjoint else np.repeat
            nodes["src"] = spread(inputs.sources.numpy(), negatives.amount)
        latest = None if link_limits is None else np.resize(link_limits.numpy(), len(nodes["dst"]))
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
        source = int(nodes["src"][negative])
        limit = None if latest is None else int(latest[negative])
        target = ends["dst"].draw_other(negative, targets_of(source, limit))
        if target is not None:
            nodes["dst"][negative] = target
        else:
            known_links.warn_once(
                f"true_negatives found no target that source {source} is not linked to, so "
                "such a source keeps a negative that is a real link. Leave its links out, or let "
                "more nodes be drawn"
            )
