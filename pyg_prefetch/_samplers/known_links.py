"""The pairs of nodes that `true_negatives=True` keeps out of the negatives.

With that option of our link loader, a negative that turns out to be a real link is drawn again.
"""

from functools import partial

import numpy as np
import torch

from .._compat.callers import warn
from .._graph.inputs import Inputs
from .._graph.topology import Csc, Topology
from .._keys import end_types
from .._memo import memos_of

_EDGES_AT_ONCE = 1 << 20  # so that coding the edges needs little memory beside the result


class KnownLinks:
    """The graph's edges of the links' type, and the links of one loader.

    A pair is kept as its *code*, `source * number of targets + target`. The codes are sorted, so a
    binary search finds a pair, and those of one source lie together. The edges' codes take 8 bytes
    each, and are shared by the loaders that share a topology.
    """

    def __init__(self, topology: Topology, links: Inputs, has_workers: bool) -> None:
        link_type = links.input_type
        sources, self._targets = (topology.num_nodes.get(end, 0) for end in end_types(link_type))
        if sources * self._targets >= 2**63:
            raise OverflowError(
                f"true_negatives=True cannot number all pairs of {sources} and {self._targets} "
                "nodes. Leave it out: in a graph of that size, hardly any negative is an edge"
            )
        edges = np.empty(0, np.int64)
        if link_type in topology.csc:
            code_edges = partial(_sorted_codes, topology.csc[link_type], self._targets)
            edges = memos_of(topology).get(f"codes of {link_type}", None, code_edges)

        is_valid = links.are_valid(topology.num_nodes)
        link_ends = (ids.numpy(force=True)[is_valid] for _, ids in links.ends())
        codes = np.sort(self._codes(*link_ends))
        parts = edges, codes[~_are_among(codes, edges)]
        self._parts = [part for part in parts if len(part)]
        self._has_warned = torch.zeros(1, dtype=torch.bool, device="cpu")
        if has_workers:  # so that only one of them warns
            self._has_warned.share_memory_()

    def _codes(self, sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """The code of each pair."""
        return sources.astype(np.int64) * self._targets + targets.astype(np.int64)

    def contain(self, sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Which of the given pairs are known."""
        codes, found = self._codes(sources, targets), np.zeros(len(sources), bool)
        for part in self._parts:
            found |= _are_among(codes, part)
        return found

    def targets_of(self, source: int) -> np.ndarray:
        """The targets of all known pairs from `source`, so that a draw can leave them out."""
        first_code, found = source * self._targets, []
        for part in self._parts:
            start, end = part.searchsorted([first_code, first_code + self._targets])
            found.append(part[start:end] - first_code)
        return np.concatenate(found)

    def warn_once(self, message: str) -> None:
        """Issues the warning unless this loader has had one."""
        has_warned = self._has_warned.numpy()
        if not has_warned[0]:
            has_warned[0] = True
            warn(message)


def _sorted_codes(csc: Csc, targets: int) -> np.ndarray:
    """The codes of all edges of one type, in ascending order."""
    codes = np.repeat(np.arange(targets, dtype=np.int64), np.diff(np.from_dlpack(csc.colptr)))
    sources = np.from_dlpack(csc.row)
    for start in range(0, len(codes), _EDGES_AT_ONCE):
        span = slice(start, start + _EDGES_AT_ONCE)
        codes[span] += sources[span].astype(np.int64) * targets
    codes.sort()
    return codes


def _are_among(codes: np.ndarray, sorted_codes: np.ndarray) -> np.ndarray:
    """Which of `codes` are in `sorted_codes`."""
    if not len(sorted_codes):
        return np.zeros(len(codes), bool)
    nearest = sorted_codes.take(sorted_codes.searchsorted(codes), mode="clip")
    return nearest == codes  # type: ignore[no-any-return]
