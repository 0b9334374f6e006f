"""Makes the wrapped loader's public attributes readable and writable through the wrapper.

`__getattr__` alone would do that, but frameworks need entries in the wrapper's `vars()`: its
arguments, from which Lightning rebuilds it, and the loader's settings, which Fabric copies.

Those entries must not hide the loader's attributes: `wrapper.transform` is the loader's, not our
option of that name. So each such name is also a property, which Python prefers to an entry. It
gives what a subclass's constructor has set, or else the loader's attribute, or else the entry.
"""

import inspect
from typing import Any

from torch.utils.data import DataLoader

from .._callers import frames
from .._options import Options
from . import _frameworks as frameworks

# The keyword arguments of `PrefetchLoader`.
_ARGUMENTS = (*Options.__annotations__, "feature_cache", "device")
# These belong to the wrapper, even if the loader has an attribute of the same name.
_NEVER_FORWARDED = ("loader", "device", "device_helper", "stats")
# The loader's settings that are copied into the wrapper's `vars()`.
_MIRRORED = {*frameworks.DATALOADER_ARGUMENTS, "data"} - {*_ARGUMENTS, *vars(DataLoader)}

_ABSENT = object()


class Forwarding(DataLoader[Any]):
    """The base class of `PrefetchLoader` that forwards attributes to `self.loader`."""

    loader: Any
    # The names that a subclass's constructor has set. They stay on the wrapper.
    _own: frozenset[str] = frozenset()
    # The entries of `vars()` that are only copies of the loader's settings.
    _mirrored: frozenset[str] = frozenset({"dataset"})

    def _replace_loader(self, loader: Any) -> None:
        """Wraps another loader, for `wrapper.loader = ...`. `PrefetchLoader` implements it."""
        raise NotImplementedError

    def __getattr__(self, name: str) -> Any:
        frameworks.refuse_rebuilding(name)
        try:
            if name.startswith("_") or "loader" not in vars(self):
                raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
            return getattr(_holder_of(self.loader, name), name)
        except AttributeError as missing:
            return frameworks.default_for_lightning(name, missing)

    def __setattr__(self, name: str, value: Any) -> None:
        """Sets it on the loader if that has it, unless a subclass's constructor is setting it."""
        if name == "loader" and name in vars(self):
            self._replace_loader(value)
            return
        if name.startswith("_") or name in _NEVER_FORWARDED or name in self._own:
            object.__setattr__(self, name, value)
            return

        holder = _holder_of(vars(self).get("loader"), name)
        if _is_in_constructor_of(type(self)):
            self._own |= {name}
        elif hasattr(holder, name):
            setattr(holder, name, value)
            mirror(self)
            return
        elif name in _ARGUMENTS:
            raise AttributeError(f"{name} is fixed: pass {name}={value!r} to a new wrapper")

        if name in self._mirrored:
            self._mirrored -= {name}
        object.__setattr__(self, name, value)

    def __dir__(self) -> list[str]:
        forwarded = [name for name in dir(self.loader) if not name.startswith("_")]
        return sorted({*super().__dir__(), *forwarded})


def record_arguments(wrapper: Forwarding, options: Options) -> None:
    """Stores each option in `vars(wrapper)` under its name, where Lightning looks for it.

    An entry would hide a subclass's method of the same name, so those are left out.
    """
    for name in Options.__annotations__.keys() - wrapper._own:
        if not inspect.isfunction(getattr(type(wrapper), name)):
            vars(wrapper)[name] = getattr(options, name)


def mirror(wrapper: Forwarding) -> None:
    """Copies the loader's settings into `vars(wrapper)`, in place of any earlier copies."""
    wrapper_vars = vars(wrapper)
    loader_vars = getattr(wrapper.loader, "__dict__", {})
    for name in wrapper._mirrored - wrapper._own:
        wrapper_vars.pop(name, None)

    settings = {"dataset": loader_vars.get("dataset")}  # Lightning insists on this one
    for name in _MIRRORED & loader_vars.keys():
        if getattr(type(wrapper), name) is getattr(Forwarding, name):  # no subclass has defined it
            settings[name] = loader_vars[name]
    wrapper._mirrored = frozenset(settings.keys() - wrapper_vars.keys())
    for name in wrapper._mirrored:
        wrapper_vars[name] = settings[name]


def own_state(wrapper: Forwarding) -> dict[str, Any]:
    """`vars(wrapper)` without the loader's settings, which it is for the loader to pickle."""
    mirrored = wrapper._mirrored - wrapper._own
    return {name: value for name, value in vars(wrapper).items() if name not in mirrored}


def _is_in_constructor_of(cls: type) -> bool:
    """Whether the `__init__` of `cls`, or of one of its bases, is among our callers.

    It does not look for `self` in `f_locals`, as reading those keeps a frame's variables alive.
    """
    constructors = (vars(base)["__init__"] for base in cls.__mro__ if "__init__" in vars(base))
    bodies = [getattr(inspect.unwrap(function), "__code__", None) for function in constructors]
    return any(frame.f_code is body for frame in frames() for body in bodies)


def _holder_of(loader: Any, name: str) -> Any:
    """The loader, except for one setting that timm keeps on the loader's `collate_fn`."""
    if name == "mixup_enabled" and not hasattr(loader, name):
        return getattr(loader, "collate_fn", None)
    return loader


def _forwarding_property(name: str) -> property:
    def read(self: Forwarding) -> Any:
        entry = vars(self).get(name, _ABSENT)
        if name in self._own:
            return entry
        if entry is _ABSENT or name in self._mirrored:
            return self.__getattr__(name)
        return getattr(self.loader, name, entry)

    def write(self: Forwarding, value: Any) -> None:
        vars(self)[name] = value

    return property(read, write)


# Neither our entries in `vars()` nor the members inherited from DataLoader may hide the loader's.
for _name in {*_ARGUMENTS, *_MIRRORED, *vars(DataLoader)} - {*_NEVER_FORWARDED}:
    if not _name.startswith("_"):
        setattr(Forwarding, _name, _forwarding_property(_name))
