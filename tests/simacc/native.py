"""Loads the shared library and declares the entry points of csrc/simacc.cpp."""

import ctypes
from ctypes import c_bool, c_char_p, c_int, c_int64

from .build import Unavailable, build

DEVICE_COUNT = 2

# Name: (result type, argument types).
SIGNATURES = {
    "sim_install": (None, [c_bool]),
    "sim_finish_all_work": (None, []),
    "sim_begin_watch": (None, [c_int]),
    "sim_take_problems": (c_char_p, []),
    "sim_take_trace": (c_char_p, []),
    "sim_current_device": (c_int, []),
    "sim_touch_device": (None, [c_int]),
    "sim_device_was_touched": (c_bool, [c_int]),
    "sim_in_bad_fork": (c_bool, []),
    "sim_live_bytes": (c_int64, [c_bool]),
    "sim_peak_bytes": (c_int64, [c_bool]),
    "sim_exchange_memory_limit": (c_int64, [c_int64]),
}

_library = None


def load():
    """Builds the library if need be, loads it, and declares its functions' types."""
    global _library
    if _library is not None:
        raise RuntimeError("simacc can be installed only once per process")
    path = build()
    try:
        loaded = ctypes.CDLL(str(path))
    except OSError as error:
        raise Unavailable(f"simacc was built but cannot be loaded: {error}") from error
    for name, (result, arguments) in SIGNATURES.items():
        function = getattr(loaded, name)
        function.restype = result
        function.argtypes = arguments
    _library = loaded
    return loaded


def library():
    """Returns the library that `load()` has loaded."""
    if _library is None:
        raise RuntimeError("call simacc.install() first")
    return _library
