"""The kernels' random draws, from SplitMix64.

Its state is one 64-bit number. To draw, add `RNG_INCREMENT` to the state and pass it to a function
here. So the n-th draw needs no earlier one, which lets a GPU make the same draws in parallel.
"""

import numpy as np

from .jit import Array, subroutine

RNG_INCREMENT = np.uint64(0x9E3779B97F4A7C15)


@subroutine
def mix(state: np.uint64) -> np.uint64:
    """Turns an RNG state into 64 random bits. It also serves as a hash function."""
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))


@subroutine
def random_below(state: np.uint64, bound: int) -> np.int64:
    """Turns an RNG state into an integer in `range(bound)`."""
    bits = mix(state)
    if bound < 1 << 16:  # Multiplying is faster than dividing. 48 bits leave a bias under 2**-32.
        return np.int64(((bits >> np.uint64(16)) * np.uint64(bound)) >> np.uint64(48))
    return np.int64(bits % np.uint64(bound))


@subroutine
def random_fraction(state: np.uint64) -> float:
    """Turns an RNG state into a float that is at least 0 and below 1."""
    return float(mix(state) >> np.uint64(11)) * 2.0**-53


@subroutine
def skip_draws(rng_state: np.uint64, count: int) -> np.uint64:
    """Returns the RNG's state after `count` draws."""
    return rng_state + np.uint64(count) * RNG_INCREMENT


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
