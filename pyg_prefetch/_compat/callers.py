"""Who is calling."""

import sys
import warnings
from collections.abc import Iterator
from types import FrameType

OURS = __name__.partition(".")[0]


def frames() -> Iterator[FrameType]:
    """From the caller of the function that loops over them, outwards."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        yield frame
        frame = frame.f_back


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]


def caller(through: object = None) -> str:
    """The top-level package of the nearest caller that is not ours, nor a method of `through`."""
    for frame in frames():
        is_method = through is not None and frame.f_locals.get("self") is through
        if package_of(frame) != OURS and not is_method:
            return package_of(frame)
    return ""


def is_under_construction(obj: object) -> bool:
    for frame in frames():
        if frame.f_code.co_name == "__init__" and frame.f_locals.get("self") is obj:
            return True
    return False


def warn(message: str) -> None:
    """Points at the user's line, however deep in the package the cause was found."""
    level = 2
    for frame in frames():
        if package_of(frame) != OURS:
            break
        level += 1
    warnings.warn(message, stacklevel=level)
