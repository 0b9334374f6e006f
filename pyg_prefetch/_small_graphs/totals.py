"""Chooses the totals to which batches of small graphs are padded.

A `length` is a size that varies from graph to graph, such as the number of nodes. Its `total` is
its sum over a batch. A *rung* is one set of totals. Each is the *room* for real entries, plus a few
*spares* that are always padding, so that padding edges have padding nodes to point to.
"""

import math

import numpy as np

# The share of shuffled batches that should fit the smallest totals. A higher one costs padding.
_FITTING_SHARE = 0.997
_SIMULATED_BATCHES = 2000
_GROWTH = 1.15  # from one rung of the ladder to the next
_INDICES_PER_SPARE = 128  # the most padding edges that one padding node may get


class TotalsLadder:
    """A series of growing totals, with one total per length on each rung.

    A batch takes the lowest rung that it fits, so that nothing is ever cut off.

    Args:
        trials: For each trial batch, its sizes, with a row per graph and a column per length.
        batch_size: The number of graphs in a full batch.
        pointing_into: For each length, the lengths of the attributes that hold indices into it.
    """

    def __init__(
        self, trials: list[np.ndarray], batch_size: int, pointing_into: list[list[int]]
    ) -> None:
        # Unshuffled batches may differ more than random ones do, so each trial must fit as well.
        largest_trial = np.max([sizes[:batch_size].sum(axis=0) for sizes in trials], axis=0)
        likely = _likely_upper_totals(np.concatenate(trials), batch_size)
        self._first_room = np.maximum(likely, largest_trial)
        self._pointing_into = pointing_into
        self._rungs: list[tuple[list[int], list[int]]] = []  # the room and the totals of each

    def totals_for(self, real_totals: list[int]) -> list[int]:
        """Returns the padded total of each length, for a batch whose graphs have `real_totals`."""
        rung = 0
        while True:
            if rung == len(self._rungs):
                self._rungs.append(self._make_rung(rung))
            room, totals = self._rungs[rung]
            if all(map(int.__le__, real_totals, room)):
                return totals
            rung += 1

    def _make_rung(self, rung: int) -> tuple[list[int], list[int]]:
        """Returns the most real entries that a rung has room for, and its totals with spares."""
        first = self._first_room
        # A rare length grows as fast as an average one. Otherwise one outlier in it would need
        # so high a rung that all the other lengths blow up.
        base = np.maximum(first, max(1.0, first.sum() / max(1, len(first))))
        room = [math.ceil(n) for n in first + base * (_GROWTH**rung - 1)]
        totals = []
        for own_room, sources in zip(room, self._pointing_into, strict=True):
            # The padding graph always has a node, and enough that none gets a huge degree.
            most_indices = max((room[source] for source in sources), default=0)
            totals.append(own_room + max(1, math.ceil(most_indices / _INDICES_PER_SPARE)))
        return room, totals


def _likely_upper_totals(sizes: np.ndarray, batch_size: int) -> np.ndarray:
    """Returns totals that nearly all random batches of graphs with `sizes` (a row each) fit.

    Graph sizes are skewed and the lengths go together, so batches are simulated. All lengths then
    get the same margin above their mean, counted in standard deviations.
    """
    rng = np.random.default_rng(0)
    totals = np.zeros((_SIMULATED_BATCHES, sizes.shape[1]))
    for _ in range(batch_size):
        totals += sizes[rng.integers(len(sizes), size=_SIMULATED_BATCHES)]
    mean, deviation = totals.mean(axis=0), totals.std(axis=0)
    margins = ((totals - mean) / np.maximum(deviation, 1e-9)).max(axis=1, initial=0)
    upper: np.ndarray = mean + np.quantile(margins, _FITTING_SHARE) * deviation
    return upper
