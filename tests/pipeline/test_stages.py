"""A chain of stages runs each of them once, or is refused."""

import itertools

import pytest

from pyg_prefetch._prefetch.stages import Ahead, Place, Stage, split_chain

CHOICES = [*Place, Ahead(0), Ahead(2)]


@pytest.mark.parametrize("length", range(5))
def test_every_chain_keeps_its_stages_in_order_or_is_refused(length):
    accepted = 0
    for choices in itertools.product(CHOICES, repeat=length):
        chain = [
            Stage(str(i), int, c) if isinstance(c, Place) else c for i, c in enumerate(choices)
        ]
        try:
            legs, at_hand_over = split_chain(chain)
        except ValueError:
            continue
        run = [stage for leg in legs for stage in leg.on_caller + leg.on_pool] + list(at_hand_over)
        assert run == [entry for entry in chain if isinstance(entry, Stage)]
        assert all(stage.place is Place.POOL for leg in legs for stage in leg.on_pool)
        accepted += 1
    assert accepted >= 3**length


def test_the_caller_cannot_follow_the_pool_without_a_queue():
    with pytest.raises(ValueError, match="out of order"):
        split_chain([Stage("", int, Place.POOL), Stage("", int, Place.CALLER), Ahead(1)])
