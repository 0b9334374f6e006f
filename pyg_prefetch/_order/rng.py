"""Saves the global RNGs of torch, Python and NumPy, and lets private ones stand in for them.

Resuming an epoch needs the saved states, to repeat its shuffle. Private RNGs let us repeat those
draws, or run the user's code for a trial batch, without changing what the user draws next.
"""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

RngState = dict[str, Any]  # of all three, in types that `torch.load(weights_only=True)` accepts


def draw_rng_seeds(count: int, generator: torch.Generator | None = None) -> np.ndarray:
    """Draws `count` RNG seeds, each as torch's `DataLoader` draws an epoch's base seed.

    One call for many gives the same numbers as many calls for one. So the RNG seeds that a bare
    loader draws batch by batch can be drawn for a whole epoch at once.
    """
    return torch.empty(count, dtype=torch.int64, device="cpu").random_(generator=generator).numpy()


def capture(
    torch_rng: Any = torch.default_generator, python_rng: Any = random, numpy_rng: Any = np.random
) -> RngState:
    """The present state of three RNGs, which by default are the global ones."""
    numpy_state = numpy_rng.get_state(legacy=False)
    arrays = numpy_state["state"].items()
    numpy_state["state"] = {name: np.asarray(array).tolist() for name, array in arrays}
    return {"torch": torch_rng.get_state(), "python": python_rng.getstate(), "numpy": numpy_state}


def seeded(rng_seed: int) -> RngState:
    """The state that the three global RNGs would have after being seeded with `rng_seed`."""
    algorithm, low_bits = _numpy_algorithm(), rng_seed % 2**32
    numpy_seed = low_bits if algorithm is np.random.MT19937 else algorithm(low_bits)
    torch_rng = torch.Generator().manual_seed(rng_seed)
    return capture(torch_rng, random.Random(rng_seed), np.random.RandomState(numpy_seed))


def _numpy_algorithm() -> Any:
    """The class of NumPy's global bit generator, which the user may have replaced."""
    return type(np.random.get_bit_generator())  # type: ignore[attr-defined]


def is_same(first: RngState, second: RngState) -> bool:
    """Whether two states are equal, which shows that the code between them drew nothing."""
    if not torch.equal(first["torch"], second["torch"]):
        return False
    return all(first[name] == second[name] for name in ("python", "numpy"))


def spare_generators() -> dict[str, Callable[[Any], object]]:
    """For each entry of a state, a function that tries it out on an RNG that nobody uses."""
    return {
        "torch": lambda state: torch.Generator().set_state(state.cpu()),
        "python": random.Random(0).setstate,
        "numpy": np.random.RandomState(_numpy_algorithm()(0)).set_state,
    }


def _restore(state: RngState) -> None:
    torch.set_rng_state(state["torch"].cpu())
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])


class PrivateGenerators:
    """Three RNGs of our own, from which code can draw without moving the user's."""

    def __init__(self, state: RngState) -> None:
        self.state = state

    @contextmanager
    def as_globals(self) -> Iterator[None]:
        """Makes these the global RNGs for a block, for code that takes no generator.

        `state` then moves on by what the block drew. Other threads see the swap too.
        """
        outer = capture()
        try:
            _restore(self.state)
            yield
        finally:
            try:
                self.state = capture()
                _restore(outer)
            except BaseException:  # Ctrl-C may strike just here
                _restore(outer)
                raise

    @contextmanager
    def as_argument(self) -> Iterator[torch.Generator]:
        """Yields our torch RNG as a generator, and moves `state` on by what is drawn from it."""
        generator = torch.Generator().set_state(self.state["torch"].cpu())
        yield generator
        self.state = {**self.state, "torch": generator.get_state()}
