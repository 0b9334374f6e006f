"""Looks at the call stack: for warnings, and for frameworks that use the wrapper as users do."""

import sys
import warnings
from collections.abc import Iterator
from types import FrameType

OURS = __name__.partition(".")[0]


def frames() -> Iterator[FrameType]:
    """Yields the stack's frames, outwards from the caller of the function that loops over them."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        yield frame
        frame = frame.f_back


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def package_of(frame: FrameType) -> str:
    return module_of(frame).partition(".")[0]


def calling_package() -> str:
    """Returns the top-level package of the nearest caller that is not ours."""
    for frame in frames():
        package = package_of(frame)
        if package != OURS:
            return package
    return ""


def warn(message: str) -> None:
    """Issues a warning that points at the user's line, however deep in the package we are."""
    level = 2
    for frame in frames():
        if package_of(frame) != OURS:
            break
        level += 1
    warnings.warn(message, stacklevel=level)
