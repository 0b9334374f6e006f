"""`state_dict` on the collate path: a resumed epoch has the same graphs in the same order."""

import itertools
import random

import numpy as np
import pytest
import torch
from small_graphs import Graphs, OwnDataset, with_noise
from support import Adding, through_a_file
from torch.utils.data import DistributedSampler, WeightedRandomSampler
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader

from pyg_prefetch import PrefetchLoader


def numbered_graphs(count=14):
    return [Data(x=torch.ones(2, 1), y=torch.tensor([i])) for i in range(count)]


def ids(batches, step=lambda: torch.rand(1)):
    """Each batch's graph numbers. By default the step draws, as dropout does."""
    found = []
    for batch in batches:
        step()
        found.append(batch.y.tolist())
    return found


def seed_all(rng_seed):
    torch.manual_seed(rng_seed)
    random.seed(rng_seed)
    np.random.seed(rng_seed)


class ShuffledAtIter:
    def __iter__(self):
        return iter(random.sample(range(14), 14))


class DrawsAsItGoes:
    def __iter__(self):
        for _ in range(4):
            yield np.random.randint(14, size=3).tolist()


ORDERS = {
    "in order": lambda: {"batch_size": 4},
    "shuffled": lambda: {"batch_size": 4, "shuffle": True},
    "generator": lambda: {"batch_size": 4, "shuffle": True, "generator": torch.Generator()},
    "weighted": lambda: {"batch_size": 4, "sampler": WeightedRandomSampler(torch.ones(14), 14)},
    "python": lambda: {"batch_size": 4, "sampler": ShuffledAtIter()},
    "arrays": lambda: {"batch_sampler": np.array_split(np.arange(14), 4)},
    "workers": lambda: {"batch_size": 4, "shuffle": True, "num_workers": 1},
    "persistent": lambda: {**ORDERS["workers"](), "persistent_workers": True},
}


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("restores_rngs", [False, True])
def test_resumes_from_every_position(device, order, restores_rngs):
    dataset = Graphs(numbered_graphs())
    for taken in (None, 0, 1, 3, 4):  # None is between two epochs
        seed_all(0)
        loader = PrefetchLoader(DataLoader(dataset, **ORDERS[order]()), device)
        ids(loader)
        rest = loader
        if taken is not None:
            rest = iter(loader)
            torch.rand(1)  # as another loader would, between our `iter` and our first batch
            ids(itertools.islice(rest, taken))
        state = through_a_file(loader.state_dict())
        rngs = torch.get_rng_state(), random.getstate(), np.random.get_state()
        expected, next_epoch = ids(rest), ids(loader)

        seed_all(1)
        resumed = PrefetchLoader(DataLoader(dataset, **ORDERS[order]()), device)
        resumed.load_state_dict(state)
        if restores_rngs:
            torch.set_rng_state(rngs[0]), random.setstate(rngs[1]), np.random.set_state(rngs[2])
        assert (state["kind"], ids(resumed)) == ("collate", expected)
        if restores_rngs or order == "generator":
            assert ids(resumed) == next_epoch


@pytest.mark.parametrize("options", [{}, {"background": True}, {"depth": 3}, {"pad": True}])
def test_resumes_twice_and_reads_no_skipped_item(device, options):
    def make():
        dataset = OwnDataset(numbered_graphs(20), with_noise)
        return PrefetchLoader(DataLoader(dataset, 4, shuffle=True), device, **options)

    first, second, third = make(), make(), make()
    batches = iter(first)
    next(batches)
    second.load_state_dict(first.state_dict())
    expected = ids(batches)
    assert ids(itertools.islice(second, 2)) == expected[:2]
    third.load_state_dict(second.state_dict())
    third.load_state_dict(third.state_dict())
    assert ids(third) == expected[2:]
    if not options.get("pad"):
        assert third.dataset.reads == expected[2] + expected[3]
    second.close()


def test_resuming_leaves_the_global_rngs_alone():
    loader = PrefetchLoader(DataLoader(numbered_graphs(), 4, shuffle=True), "cpu")
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    before = torch.get_rng_state()
    assert len(list(loader)) == 3
    assert torch.equal(torch.get_rng_state(), before)


def test_the_samplers_epoch_is_restored():
    def make():
        graphs = numbered_graphs()
        sampler = DistributedSampler(graphs, num_replicas=2, rank=0)
        return PrefetchLoader(DataLoader(graphs, 2, sampler=sampler), "cpu")

    loader, resumed = make(), make()
    batches = loader.cycle()
    ids(itertools.islice(batches, 9))
    resumed.load_state_dict(loader.state_dict())
    assert ids(itertools.islice(resumed.cycle(), 8)) == ids(itertools.islice(batches, 8))


def saved_and_rest(make_sampler, taken, step):
    loader = PrefetchLoader(DataLoader(numbered_graphs(), batch_sampler=make_sampler()), "cpu")
    batches = iter(loader)
    ids(itertools.islice(batches, taken), step)
    resumed = PrefetchLoader(DataLoader(numbered_graphs(), batch_sampler=make_sampler()), "cpu")
    resumed.load_state_dict(loader.state_dict())
    return resumed, ids(batches, step)


@pytest.mark.parametrize("taken", [1, 2])
def test_a_sampler_that_draws_as_it_goes_repeats_or_is_an_error(taken):
    resumed, expected = saved_and_rest(DrawsAsItGoes, taken, step=bool)
    assert ids(resumed, np.random.rand) == expected
    resumed, _ = saved_and_rest(DrawsAsItGoes, taken, step=np.random.rand)
    with pytest.raises(ValueError, match="must draw each epoch's order at its start"):
        ids(resumed)


def test_a_sampler_with_an_unknown_rng_is_an_error():
    rng = random.Random(0)

    class Secretive:
        def __iter__(self):
            return iter([rng.sample(range(14), 4) for _ in range(3)])

    resumed, _ = saved_and_rest(Secretive, 1, step=bool)
    with pytest.raises(ValueError, match="does not repeat the first 1 batches"):
        iter(resumed)


@pytest.mark.parametrize(
    ("count", "options", "message"),
    [
        (15, {"batch_size": 4}, "item count is 14"),
        (14, {"batch_size": 2}, "batch_size is 4"),
        (14, {"batch_size": 4, "shuffle": True}, "sampler is 'SequentialSampler'"),
        (14, {"batch_size": 4, "generator": torch.Generator()}, "generator"),
    ],
)
def test_another_loaders_state_is_refused(count, options, message):
    state = PrefetchLoader(DataLoader(numbered_graphs(), 4), "cpu").state_dict()
    with pytest.raises(ValueError, match=f"does not match.*{message}"):
        PrefetchLoader(DataLoader(numbered_graphs(count), **options), "cpu").load_state_dict(state)


@pytest.mark.parametrize("name", ["at_iter", "at_first_batch", "done", "checksum", "rank"])
def test_a_damaged_state_is_refused_and_changes_nothing(name):
    loader = PrefetchLoader(DataLoader(numbered_graphs(), 4), "cpu")
    batches = iter(loader)
    next(batches)
    state = loader.state_dict()
    state["state"]["under_way"][name] = "damaged"
    with pytest.raises(ValueError, match=f"damaged: state.under_way.{name}"):
        loader.load_state_dict(state)
    assert len(list(batches)) == 3


def test_the_trainers_checkpoints_without_a_position_load():
    combined = pytest.importorskip("lightning.pytorch.utilities").CombinedLoader
    loaders = [cls(DataLoader(numbered_graphs(), 4), "cpu") for cls in (PrefetchLoader, Adding)]
    combined(loaders)._load_state_dicts([{}, {"note": 3}])
    assert [len(list(loader)) for loader in loaders] == [4, 4]
