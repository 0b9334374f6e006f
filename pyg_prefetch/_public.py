"""Has pickles name our classes as `pyg_prefetch.X`, so that their modules are free to move."""

import copyreg
import pkgutil
import sys
from abc import ABCMeta
from typing import Any


class PublicClass(ABCMeta):
    """The metaclass of the exported classes. It changes nothing but how they are pickled."""


def _reduce(cls: type) -> Any:
    if getattr(sys.modules["pyg_prefetch"], cls.__name__, None) is cls:
        return pkgutil.resolve_name, (f"pyg_prefetch:{cls.__name__}",)
    return cls.__qualname__  # the user's subclass is pickled as usual


copyreg.pickle(PublicClass, _reduce)
