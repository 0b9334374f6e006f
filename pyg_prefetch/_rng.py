"""Saves, and stands in for, the global random generators of torch, Python and NumPy."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from ._state import reading

State = dict[str, Any]  # of types that `torch.load(weights_only=True)` accepts


def capture(
    own: Any = torch.default_generator, python: Any = random, numpy: Any = np.random
) -> State:
    arrays = numpy.get_state(legacy=False)
    arrays["state"] = {k: np.asarray(v).tolist() for k, v in arrays["state"].items()}
    return {"torch": own.get_state(), "python": python.getstate(), "numpy": arrays}


def _bits() -> Any:
    return type(np.random.get_bit_generator())  # type: ignore[attr-defined]


def seeded(seed: int) -> State:
    bits, low = _bits(), seed % 2**32
    numpy = np.random.RandomState(low if bits is np.random.MT19937 else bits(low))
    return capture(torch.Generator().manual_seed(seed), random.Random(seed), numpy)


def is_same(a: State, b: State) -> bool:
    return torch.equal(a["torch"], b["torch"]) and all(a[k] == b[k] for k in ("python", "numpy"))


def check(state: State, path: str) -> None:
    """Tries `state` on generators of its own."""
    with reading(f"{path}.torch"):
        torch.Generator().set_state(state["torch"].cpu())
    with reading(f"{path}.python"):
        random.Random(0).setstate(state["python"])
    with reading(f"{path}.numpy"):
        np.random.RandomState(_bits()(0)).set_state(state["numpy"])


def _restore(state: State) -> None:
    torch.set_rng_state(state["torch"].cpu())
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])


class PrivateGenerators:
    def __init__(self, state: State) -> None:
        self.state = state

    @contextmanager
    def as_globals(self) -> Iterator[None]:
        """For code that takes no generator. Other threads see the swap too, so it is rare."""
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
        generator = torch.Generator().set_state(self.state["torch"].cpu())
        yield generator
        self.state = {**self.state, "torch": generator.get_state()}
