"""Prepares edge weights for sampling.

An edge type's *table of weights* has two rows: each edge's weight, and the running sum of the
weights among the edges of the same target node. Edges are drawn by a binary search in those sums.
"""

import numpy as np

from .jit import kernel


@kernel("void(int64[::1], float64[:, ::1])", "preparing edge weights")
def accumulate(colptr: np.ndarray, weights: np.ndarray) -> None:
    """Fills the second row of a table of weights from its first."""
    for node in range(len(colptr) - 1):
        total = 0.0  # afresh for each node: a sum over the whole graph would round small ones away
        for edge in range(colptr[node], colptr[node + 1]):
            total += weights[0, edge]
            weights[1, edge] = total
