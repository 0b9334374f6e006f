"""Times of any real dtype as int64 in the same order, so that no rounding lets the future in."""

import numpy as np
import torch
from torch import Tensor

_INT = np.iinfo(np.int64)


def ordinals(times: Tensor, as_floats: bool) -> Tensor:
    """A graph's. With `as_floats`, an integer that a float cannot hold counts as a little later."""
    values = _array(times)
    return torch.from_numpy(_ordered(_floats(values, np.inf)) if as_floats else values)


def limits(times: Tensor, as_floats: bool) -> Tensor:
    """The latest ordinal that a seed with each of these times may see."""
    values = _array(times)
    if np.isnan(values).any():
        raise ValueError("A seed's time (input_time or edge_label_time) is NaN")
    if as_floats:
        return torch.from_numpy(_ordered(_floats(values, -np.inf)))
    if values.dtype.kind == "f":
        inside = np.floor(values.clip(_INT.min, np.nextafter(2.0**63, 0))).astype(np.int64)
        values = np.where(values >= 2.0**63, _INT.max, inside)
    return torch.from_numpy(values)


def _array(times: Tensor) -> np.ndarray:
    wide = torch.float64 if times.is_floating_point() else torch.int64
    return times.detach().flatten().to("cpu", wide, copy=True).numpy()


def _floats(values: np.ndarray, toward: float) -> np.ndarray:
    floats = values.astype(np.float64) + 0.0  # -0.0 is no earlier than 0.0
    if values.dtype.kind == "f":
        return floats
    back = floats.clip(max=np.nextafter(2.0**63, 0)).astype(np.int64)
    is_late = (back > values) | (floats >= 2.0**63)
    is_wrong = (back < values) & ~is_late if toward > 0 else is_late
    return np.where(is_wrong, np.nextafter(floats, toward), floats)


def _ordered(floats: np.ndarray) -> np.ndarray:
    bits = floats.view(np.int64)
    return np.where(bits < 0, bits ^ _INT.max, bits)
