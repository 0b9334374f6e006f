"""The kernels' random number generator, SplitMix64.

Its state is one 64-bit number. To draw, add `RNG_INCREMENT` to the state and pass it to a function
here. So the n-th draw needs no earlier one, which lets a GPU make the same draws in parallel.
"""

import numpy as np

from .jit import subroutine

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
