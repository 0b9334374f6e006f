"""Reading a size, and spending it on the rows that save the most."""

import re
from fractions import Fraction
from numbers import Integral

import numpy as np

_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?)b|b)?\s*", re.IGNORECASE)
_BINS = 1 << 16


def parse_size(size: object) -> int:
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
    """The ids to keep of each column, ascending.

    A cached byte saves one byte per visit, however wide its row. So the most visited rows win.
    """
    # The leading bits of a float order it, and counting those is much faster than sorting.
    bins = [(np.abs(v, dtype=np.float32).view(np.uint32) >> 15).astype(np.uint16) for v in visits]
    cost = sum(np.bincount(b, minlength=_BINS) * n for b, n in zip(bins, row_bytes, strict=True))
    from_top = np.cumsum(np.asarray(cost)[::-1])
    whole = int(np.searchsorted(from_top, budget, side="right"))
    edge = _BINS - 1 - whole  # the first bin that does not fit
    left = budget - (int(from_top[whole - 1]) if whole else 0)
    chosen = []
    for column, size in zip(bins, row_bytes, strict=True):
        keep = column > edge if edge >= 0 else np.ones(len(column), bool)
        ties = np.flatnonzero(column == max(edge, 0))[: left // size]
        keep[ties] = True
        left -= len(ties) * size
        chosen.append(np.flatnonzero(keep))
    return chosen
