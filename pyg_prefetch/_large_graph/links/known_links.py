"""The pairs that a negative must not be: the loader's links, and the edges up to a link's time."""

import numpy as np
import torch

from ..._callers import warn
from ..._keys import end_types
from ..graph.inputs import LinkInputs
from ..graph.pairs import finder_of, is_reverse
from ..graph.topology import Topology

_LINKS_AT_ONCE = 1 << 20  # so that looking them up needs little memory
_PAIR = np.dtype([("source", np.int64), ("target", np.int64)])


class KnownLinks:
    """Tells which pairs are real links. Edges are looked up in the topology itself.

    With `are_all_edges`, the links are the graph's own `edge_index`, and need no list of their own.
    """

    def __init__(
        self, topology: Topology, links: LinkInputs, are_all_edges: bool, has_workers: bool
    ) -> None:
        self._topology, self._type = topology, links.input_type
        self._finder = finder_of(topology, self._type)
        # Node times do not say when an edge came to be.
        has_edge_times = self._type in topology.times and not topology.node_times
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
        """Issues the warning unless this loader has had one."""
        has_warned = self._has_warned.numpy()
        if not has_warned[0]:
            has_warned[0] = True
            warn(message)
