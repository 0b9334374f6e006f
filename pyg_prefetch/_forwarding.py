"""Makes the wrapped loader's public attributes readable and writable through the wrapper."""

import sys
from typing import Any

from torch.utils.data import DataLoader

from . import _frameworks
from ._options import Options

# Lightning rebuilds a loader from `vars()`, so the arguments are kept there under their names.
ARGUMENTS = (*Options.__annotations__, "feature_cache", "device")
_WRAPPERS = ("loader", "device", "device_helper", "stats")


class Forwarding(DataLoader[Any]):
    loader: Any
    _own: frozenset[str] = frozenset()  # what a subclass's constructor has set for itself

    def _replace_loader(self, loader: Any) -> None:
        raise NotImplementedError

    def __getattr__(self, name: str) -> Any:
        _frameworks.refuse_rebuilding(name)
        try:
            if name.startswith("_") or "loader" not in vars(self):
                raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
            return getattr(_owner(self.loader, name), name)
        except AttributeError as missing:
            return _frameworks.stand_in(name, missing)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "loader" and name in vars(self):
            self._replace_loader(value)
            return
        if not (name.startswith("_") or name in _WRAPPERS or name in self._own):
            owner = _owner(vars(self).get("loader"), name)
            if _is_under_construction(self):
                self._own |= {name}
            elif hasattr(owner, name):
                setattr(owner, name, value)
                return
            elif name in ARGUMENTS:
                raise AttributeError(f"{name} is fixed: pass {name}={value!r} to a new wrapper")
        object.__setattr__(self, name, value)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *(n for n in dir(self.loader) if n[0] != "_")})


def _owner(loader: Any, name: str) -> Any:
    """The loader, except for the one setting that timm keeps on its `collate_fn`."""
    if name == "mixup_enabled" and not hasattr(loader, name):
        return getattr(loader, "collate_fn", None)
    return loader


def _is_under_construction(wrapper: Forwarding) -> bool:
    frame = sys._getframe().f_back
    while frame is not None:
        if frame.f_code.co_name == "__init__" and frame.f_locals.get("self") is wrapper:
            return True
        frame = frame.f_back
    return False


def _loaders_first(name: str) -> property:
    def get(self: Forwarding) -> Any:
        own = vars(self).get(name, ...)
        if own is ...:
            return self.__getattr__(name)
        return own if name in self._own else getattr(self.loader, name, own)

    return property(get, lambda self, value: vars(self).update({name: value}))


# Our arguments and DataLoader's own members must not hide the loader's: its `transform`, say.
for _name in {*ARGUMENTS, "dataset", *vars(DataLoader)} - {*_WRAPPERS}:
    if not _name.startswith("_"):
        setattr(Forwarding, _name, _loaders_first(_name))
