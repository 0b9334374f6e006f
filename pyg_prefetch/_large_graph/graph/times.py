"""Turns times of any real dtype into ordinals: int64 values that compare as the times do.

The kernels compare only int64. Where a time has to be rounded on the way, it is rounded so that a
seed sees less, never more: no rounding lets the future in.
"""

import numpy as np
import torch
from torch import Tensor

_INT64 = np.iinfo(np.int64)
_LARGEST_CONVERTIBLE = np.nextafter(2.0**63, 0)  # the largest float that is an int64 too


def ordinals(times: Tensor, as_floats: bool) -> Tensor:
    """The ordinals of a graph's times. `as_floats` says whether any of its times are floating."""
    values = _widened(times)
    if as_floats:
        values = _float_ordinals(_to_floats(values, round_toward=np.inf))
    return torch.from_numpy(values)


def limits(times: Tensor, as_floats: bool) -> Tensor:
    """The latest ordinal that a seed may see, for each of the seeds' `times`."""
    values = _widened(times)
    if np.isnan(values).any():
        raise ValueError("A seed's time (input_time or edge_label_time) is NaN")
    if as_floats:
        values = _float_ordinals(_to_floats(values, round_toward=-np.inf))
    elif values.dtype.kind == "f":
        floors = np.floor(values.clip(_INT64.min, _LARGEST_CONVERTIBLE)).astype(np.int64)
        values = np.where(values >= 2.0**63, _INT64.max, floors)
    return torch.from_numpy(values)


def earliest(times: Tensor, window: int | float, as_floats: bool) -> np.ndarray:
    """The first ordinal that is at most `window` before each of the seeds' `times`."""
    values = _widened(times)
    if window == np.inf:
        return np.full(len(values), _INT64.min)
    if as_floats:
        return _float_ordinals(_to_floats(values, round_toward=np.inf) - window + 0.0)
    if values.dtype.kind == "f":
        ceilings = np.ceil(values - window).clip(_INT64.min, _LARGEST_CONVERTIBLE)
        return ceilings.astype(np.int64)  # type: ignore[no-any-return]
    # Integers stay exact. Unsigned ones can hold any distance between two of them.
    room = values.view(np.uint64) + np.uint64(2**63)  # down to the lowest int64
    distance = np.minimum(room, np.uint64(min(int(window), 2**64 - 1)))
    return values - distance.view(np.int64)  # type: ignore[no-any-return]


def times_of(ordinals: np.ndarray, as_floats: bool) -> Tensor:
    """The times that `ordinals` stand for, as float64 or int64.

    Seeds that were given no time take their nodes' ordinals, but `earliest` needs times.
    """
    if as_floats:  # inverting the same bits again undoes it
        return torch.from_numpy(_float_ordinals(ordinals.view(np.float64)).view(np.float64))
    return torch.from_numpy(ordinals)


def checked_window(window: object, is_temporal: bool) -> int | float:
    """A `time_window` as a plain number. Raises if it is no number, or there are no times."""
    if isinstance(window, np.ndarray | np.number):
        # Not a `timedelta64`, which would lose its unit. The times' own unit is unknown.
        if window.ndim == 0 and window.dtype.kind in "iuf":
            window = window.item()
    elif isinstance(window, Tensor) and window.ndim == 0:
        window = window.item()
    if isinstance(window, bool) or not isinstance(window, int | float):
        raise TypeError(f"time_window must be a number in the unit of the times, got {window!r}")
    if not window >= 0:
        raise ValueError(f"time_window must be zero or more, got {window}")
    if not is_temporal:
        raise ValueError("time_window needs times to compare. Pass time_attr too")
    return window


def _widened(times: Tensor) -> np.ndarray:
    """A flat copy on the host, as float64 or int64."""
    dtype = torch.float64 if times.is_floating_point() else torch.int64
    # In two steps, as MPS loses the values in a copy that also widens them.
    return times.detach().cpu().flatten().to(dtype, copy=True).numpy()


def _to_floats(values: np.ndarray, round_toward: float) -> np.ndarray:
    """`values` as float64. An integer that no float holds exactly is rounded in one direction."""
    floats = values.astype(np.float64) + 0.0  # turns -0.0, which is no earlier than 0.0, into it
    if values.dtype.kind == "f":
        return floats
    converted_back = floats.clip(max=_LARGEST_CONVERTIBLE).astype(np.int64)
    was_rounded_up = (converted_back > values) | (floats >= 2.0**63)
    was_rounded_down = (converted_back < values) & ~was_rounded_up
    went_the_wrong_way = was_rounded_down if round_toward > 0 else was_rounded_up
    return np.where(went_the_wrong_way, np.nextafter(floats, round_toward), floats)


def _float_ordinals(floats: np.ndarray) -> np.ndarray:
    """The ordinals of float64 values: their bits, inverted for negative ones so that they sort."""
    bits = floats.view(np.int64)
    return np.where(bits < 0, bits ^ _INT64.max, bits)
