"""Saves, and stands in for, the global random generators of torch, Python and NumPy."""

import random
from typing import Any

import numpy as np
import torch

State = dict[str, Any]  # of types that `torch.load(weights_only=True)` accepts


def capture() -> State:
    numpy: Any = np.random.get_state(legacy=False)
    numpy["state"] = {k: np.asarray(v).tolist() for k, v in numpy["state"].items()}
    return {"torch": torch.get_rng_state(), "python": random.getstate(), "numpy": numpy}


def _restore(state: State) -> None:
    torch.set_rng_state(state["torch"].cpu())
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])


class Dice:
    """Inside `with`, the global generators draw from this object's private state."""

    def __init__(self, state: State) -> None:
        self.state = state

    @classmethod
    def seeded(cls, seed: int) -> "Dice":
        with cls(capture()) as dice:
            torch.default_generator.manual_seed(seed)
            random.seed(seed)
            np.random.seed(seed % 2**32)
        return dice

    def __enter__(self) -> "Dice":
        self._outer = capture()
        _restore(self.state)
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.state = capture()
        _restore(self._outer)
