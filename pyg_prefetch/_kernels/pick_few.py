"""Picks a few of one node's edges, for HGT and ShaDow, which go through their nodes one by one."""

import numpy as np

from .jit import subroutine
from .rng import RNG_INCREMENT, random_below

Array = np.ndarray


@subroutine
def pick_few(first: int, degree: int, replace: bool, rng_state: np.uint64, picks: Array) -> None:
    """Fills `picks` with uniform positions among the `degree` edges that start at `first`.

    There must be more edges than picks. It makes one draw for each pick, so the caller moves its
    RNG on with `skip_draws`.
    """
    count = len(picks)
    for i in range(count):
        rng_state += RNG_INCREMENT
        if replace:
            picks[i] = first + random_below(rng_state, degree)
            continue
        last = degree - count + i  # Floyd's algorithm
        pick, is_repeat = first + random_below(rng_state, last + 1), False
        for earlier in range(i):
            is_repeat |= picks[earlier] == pick
        picks[i] = first + last if is_repeat else pick


@subroutine
def skip_draws(rng_state: np.uint64, count: int) -> np.uint64:
    """Returns the RNG's state after `count` draws."""
    return rng_state + np.uint64(count) * RNG_INCREMENT
