"""Counts and limits the simulator's memory. Device figures are sums over both devices."""

import contextlib

from .native import library


def live_bytes():
    """Returns the bytes of device memory and of pinned memory that are allocated now."""
    count = library().sim_live_bytes
    return {"device": count(False), "pinned": count(True)}


def peak_bytes():
    """Returns the highest values of `live_bytes()` since the last `watch()` began."""
    count = library().sim_peak_bytes
    return {"device": count(False), "pinned": count(True)}


@contextlib.contextmanager
def memory_limit(nbytes):
    """Makes an allocation that would take live device bytes above `nbytes` fail, in any thread."""
    if nbytes < 0:
        raise ValueError(f"nbytes must not be negative, got {nbytes}")
    previous = library().sim_exchange_memory_limit(nbytes)
    try:
        yield
    finally:
        library().sim_exchange_memory_limit(previous)
