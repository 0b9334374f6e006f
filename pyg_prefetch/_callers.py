"""Finds out from the call stack who is calling us.

Lightning and Accelerate use the same attributes and methods of the wrapper as the user does, but
need other answers. And a warning should point at the user's line.

Nothing here reads `frame.f_locals`. Before Python 3.13 that stores a copy of the function's local
variables on its frame, which keeps them alive until the function returns: a whole checkpoint,
say, that the user has since deleted. Methods are recognised by their code objects instead.
"""

import inspect
import sys
import warnings
from collections.abc import Iterator
from types import CodeType, FrameType

OURS = __name__.partition(".")[0]


def frames() -> Iterator[FrameType]:
    """Yields the stack's frames, outwards from the caller of the function that loops over them."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        yield frame
        frame = frame.f_back


def module_of(frame: FrameType) -> str:
    """Returns the full name of the module whose code `frame` runs."""
    return str(frame.f_globals.get("__name__", ""))


def package_of(frame: FrameType) -> str:
    """Returns the name of the top-level package whose code `frame` runs."""
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]


def calling_package() -> str:
    """Returns the top-level package of the nearest caller that is not ours."""
    for frame in frames():
        package = package_of(frame)
        if package != OURS:
            return package
    return ""


def runs_method_of(frame: FrameType, cls: type) -> bool:
    """Returns whether `frame` runs a method of `cls`, or a decorator around one.

    This tells the methods of a user's subclass of the wrapper from the code that calls them.
    """
    for base in cls.__mro__:
        for member in vars(base).values():
            if inspect.isfunction(member) and _has_code(member, frame.f_code):
                return True
    return False


def _has_code(function: object, code: CodeType) -> bool:
    """Returns whether `code` is the body of `function`, or of a function that it decorates."""
    while function is not None:
        if getattr(function, "__code__", None) is code:
            return True
        function = getattr(function, "__wrapped__", None)
    return False


def is_in_constructor_of(cls: type) -> bool:
    """Returns whether the `__init__` of `cls`, or of one of its bases, is among our callers.

    An attribute that a subclass sets there stays on the wrapper, and is not set on the loader.
    """
    return any(
        frame.f_code.co_name == "__init__" and runs_method_of(frame, cls) for frame in frames()
    )


def warn(message: str) -> None:
    """Issues a warning that points at the user's line, however deep in the package we are."""
    level = 2
    for frame in frames():
        if package_of(frame) != OURS:
            break
        level += 1
    warnings.warn(message, stacklevel=level)
