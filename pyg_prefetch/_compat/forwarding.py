"""Makes the wrapped loader's public attributes readable and writable through the wrapper."""

from typing import Any

from torch.utils.data import DataLoader

from .._options import Options
from . import frameworks
from .callers import is_in_constructor_of, warn

_ARGUMENTS = (*Options.__annotations__, "feature_cache", "device")
_ADDED = {"engine", "pad"}  # in 0.1.0 these names were free for subclasses and users
_WRAPPERS = ("loader", "device", "device_helper", "stats")
# Fabric's loader copies `vars()` of ours, so the loader's settings must be there too.
_MIRRORED = {*frameworks.SETTINGS, "data"} - {*_ARGUMENTS, *vars(DataLoader)}


class Forwarding(DataLoader[Any]):
    loader: Any
    _own: frozenset[str] = frozenset()  # what a subclass's constructor has set for itself
    _mirrored: frozenset[str] = frozenset({"dataset"})

    def _replace_loader(self, loader: Any) -> None:
        raise NotImplementedError

    def __getattr__(self, name: str) -> Any:
        frameworks.refuse_rebuilding(name)
        try:
            if name.startswith("_") or "loader" not in vars(self):
                raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
            return getattr(_owner(self.loader, name), name)
        except AttributeError as missing:
            return frameworks.stand_in(name, missing)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "loader" and name in vars(self):
            self._replace_loader(value)
            return
        if not (name.startswith("_") or name in _WRAPPERS or name in self._own):
            owner = _owner(vars(self).get("loader"), name)
            if is_in_constructor_of(type(self)):
                self._own |= {name}
            elif hasattr(owner, name):
                setattr(owner, name, value)
                mirror(self)
                return
            elif name in _ARGUMENTS:
                message = f"{name} is fixed: pass {name}={value!r} to a new wrapper"
                if name not in _ADDED:
                    raise AttributeError(message)
                warn(message)
                self._own |= {name}
            if name in self._mirrored:
                self._mirrored -= {name}
        object.__setattr__(self, name, value)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *(n for n in dir(self.loader) if n[0] != "_")})


def record_arguments(wrapper: Forwarding, options: Options) -> None:
    """Lightning rebuilds a loader from `vars()`, so they are kept there under their names."""
    names = {*Options.__annotations__.keys() - _ADDED, *_unclaimed(wrapper, _ADDED)} - wrapper._own
    vars(wrapper).update({name: getattr(options, name) for name in names})


def mirror(wrapper: Forwarding) -> None:
    state, theirs = vars(wrapper), getattr(wrapper.loader, "__dict__", {})
    for name in wrapper._mirrored - wrapper._own:
        state.pop(name, None)
    # Lightning insists on a `dataset`.
    names = _unclaimed(wrapper, _MIRRORED & theirs.keys())
    found = {"dataset": theirs.get("dataset")} | {name: theirs[name] for name in names}
    wrapper._mirrored = frozenset(found.keys() - state.keys())
    state.update({name: found[name] for name in wrapper._mirrored})


def own_state(wrapper: Forwarding) -> dict[str, Any]:
    """Its `vars()` without the loader's settings, which are the loader's to pickle or not."""
    mirrored = wrapper._mirrored - wrapper._own
    return {name: value for name, value in vars(wrapper).items() if name not in mirrored}


def _unclaimed(wrapper: Forwarding, names: set[str]) -> list[str]:
    """An entry in `vars()` would hide a subclass's member of that name."""
    return [name for name in names if getattr(type(wrapper), name) is getattr(Forwarding, name)]


def _owner(loader: Any, name: str) -> Any:
    """The loader, except for the one setting that timm keeps on its `collate_fn`."""
    if name == "mixup_enabled" and not hasattr(loader, name):
        return getattr(loader, "collate_fn", None)
    return loader


def _loaders_first(name: str) -> property:
    def get(self: Forwarding) -> Any:
        own = vars(self).get(name, ...)
        if name in self._own:
            return own
        if own is ... or name in self._mirrored:
            return self.__getattr__(name)
        return getattr(self.loader, name, own)

    return property(get, lambda self, value: vars(self).update({name: value}))


# Our arguments and DataLoader's own members must not hide the loader's: its `transform`, say.
for _name in {*_ARGUMENTS, *_MIRRORED, *vars(DataLoader)} - {*_WRAPPERS}:
    if not _name.startswith("_"):
        setattr(Forwarding, _name, _loaders_first(_name))
