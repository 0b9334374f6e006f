"""Parses the feature cache's size, and spends it on the rows that save the most transfers."""

import re
from fractions import Fraction
from numbers import Integral

import numpy as np

_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?)b|b)?\s*", re.IGNORECASE)
_BINS = 1 << 16


def parse_size(size: object) -> int:
    """The number of bytes in a size such as 4096, 4e9, "4GB" or "512MiB"."""
    if isinstance(size, str):
        match = _SIZE.fullmatch(size)
        if match is None:
            raise ValueError(f"feature_cache must be a size like '4GB' or '512MiB', got {size!r}")
        number, prefix, binary = match.groups()
        power = " kmgt".index((prefix or " ").lower())
        return int(Fraction(number) * (1024 if binary else 1000) ** power)
    if isinstance(size, float) and size.is_integer():
        size = int(size)
    if isinstance(size, bool) or not isinstance(size, Integral):
        raise TypeError(
            f"feature_cache must be a whole number of bytes or a size like '4GB', got {size!r}"
        )
    if int(size) < 0:
        raise ValueError(f"feature_cache must not be negative, got {size!r}")
    return int(size)


def best_rows(visits: list[np.ndarray], row_bytes: list[int], budget: int) -> list[np.ndarray]:
    """The ids of the rows to cache of each array, ascending, within `budget` bytes in all.

    `visits` says how often an epoch is expected to read each row. A cached byte saves one byte per
    visit, however wide its row. So the most visited rows win.
    """
    # The leading bits of a float order it, and counting those is much faster than sorting.
    bins = [_leading_bits(each) for each in visits]
    bytes_per_bin = np.zeros(_BINS, np.int64)
    for row_bins, size in zip(bins, row_bytes, strict=True):
        bytes_per_bin += np.bincount(row_bins, minlength=_BINS) * size
    bytes_from_top = np.cumsum(bytes_per_bin[::-1])
    whole_bins = int(np.searchsorted(bytes_from_top, budget, side="right"))
    if whole_bins == _BINS:
        return [np.arange(len(each)) for each in visits]

    partial_bin = _BINS - 1 - whole_bins  # its rows share what the bins above it leave
    bytes_left = budget - (int(bytes_from_top[whole_bins - 1]) if whole_bins else 0)
    chosen = []
    for row_bins, size in zip(bins, row_bytes, strict=True):
        is_chosen = row_bins > partial_bin
        ties = np.flatnonzero(row_bins == partial_bin)[: bytes_left // size]
        is_chosen[ties] = True
        bytes_left -= len(ties) * size
        chosen.append(np.flatnonzero(is_chosen))
    return chosen


def _leading_bits(visits: np.ndarray) -> np.ndarray:
    """The first 16 bits after the sign of each float32: a bin that grows with the value."""
    bits: np.ndarray = np.abs(visits, dtype=np.float32).view(np.uint32)
    leading: np.ndarray = (bits >> 15).astype(np.uint16)
    return leading
