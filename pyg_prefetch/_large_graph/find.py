"""Finds the sampling algorithm of a loader. This is the one list of all of them."""

from .._memo import Memos
from .hgt import BuiltInHgt
from .neighbor import BuiltInNeighbors
from .patch import PatchedNeighbors
from .saint import GraphSaint
from .sampler import Sampler
from .shadow import Shadow
from .stand_in import CustomSampler, PygHgt, PygNeighbors

# The first that serves a loader is taken.
_SAMPLERS: tuple[type[Sampler], ...] = (
    BuiltInNeighbors,
    PatchedNeighbors,
    BuiltInHgt,
    GraphSaint,
    Shadow,
    PygNeighbors,
    PygHgt,
    CustomSampler,
)


def find_sampler(loader: object, memos: Memos) -> Sampler | None:
    """The sampler of `loader`, or None if it does not sample from a graph in a way that we know."""
    for sampler_class in _SAMPLERS:
        if sampler_class.serves(loader):
            return sampler_class(loader, memos)
    return None
