"""Prepares edge weights for sampling."""

import numpy as np

from .jit import kernel


@kernel("void(int64[::1], float64[:, ::1])")
def accumulate(colptr: np.ndarray, weights: np.ndarray) -> None:
    """Column by column: a sum over the whole graph would round small weights away."""
    for node in range(len(colptr) - 1):
        total = 0.0
        for edge in range(colptr[node], colptr[node + 1]):
            total += weights[0, edge]
            weights[1, edge] = total
