"""Checkpoints that the user asks Fabric or Accelerate for. The Trainer's are in test_trainer."""

import gc
import pickle
import warnings
import weakref

import pytest
import torch
from support import Adding, graph
from torch.utils.data import DataLoader, DistributedSampler

from pyg_prefetch import NeighborLoader, PrefetchLoader
from pyg_prefetch.integrations.accelerate import prepare

DATA = graph(24, 100)


class Nesting(PrefetchLoader):
    def state_dict(self):
        return {"position": super().state_dict()}

    def load_state_dict(self, state):
        super().load_state_dict(state["position"])


class WithFabric:
    def __init__(self, loader, set_up=False):
        self.fabric = pytest.importorskip("lightning").Fabric(accelerator="cpu", devices=1)
        self.loader = self.fabric.setup_dataloaders(loader) if set_up else loader

    def save(self, folder):
        self.fabric.save(folder / "saved", {"loader": self.loader, "rng": torch.get_rng_state()})

    def load(self, folder):
        rest = self.fabric.load(folder / "saved", {"loader": self.loader})
        torch.set_rng_state(rest["rng"])


class WithAccelerate:
    def __init__(self, loader, set_up=False):
        accelerate = pytest.importorskip("accelerate")
        config = accelerate.DataLoaderConfiguration(use_seedable_sampler=True)
        self.accelerator = accelerate.Accelerator(cpu=True, dataloader_config=config)
        self.loader = prepare(self.accelerator, loader) if set_up else loader
        self.accelerator.register_for_checkpointing(self.loader)

    def save(self, folder):
        self.accelerator.save_state(folder)

    def load(self, folder):
        self.accelerator.load_state(folder)


each_framework = pytest.mark.parametrize("framework", [WithFabric, WithAccelerate])
set_up_or_not = pytest.mark.parametrize("set_up", [False, True])


def ordered_by_epoch():
    return DistributedSampler(range(24), num_replicas=1, rank=0)


def nodes(**options):
    return NeighborLoader(DATA, [2], batch_size=6, **options)


def stateful(**options):
    module = pytest.importorskip("torchdata.stateful_dataloader")
    return module.StatefulDataLoader(range(24), batch_size=6, **options)


def train(loader, epochs, after_step=lambda step: None):
    """Returns the ids in each batch. Like dropout, each step draws from the global RNG."""
    seen = []
    for _ in range(epochs):
        for batch in loader:
            seen.append(getattr(batch, "n_id", batch).tolist())
            torch.rand(1)
            after_step(len(seen))
    return seen


@each_framework
@set_up_or_not
@pytest.mark.parametrize(
    ("cls", "steps"),
    [
        (PrefetchLoader, 0),
        (PrefetchLoader, 6),
        (PrefetchLoader, 8),  # the last of the second epoch
        (PrefetchLoader, "between epochs"),
        (Nesting, 6),
        (Adding, 6),
    ],
)
@pytest.mark.parametrize("by_epoch", [False, True])
def test_a_checkpoint_resumes_to_the_same_batches(
    tmp_path, framework, set_up, cls, steps, by_epoch
):
    def start():
        options = {"sampler": ordered_by_epoch()} if by_epoch else {"shuffle": True}
        return framework(cls(nodes(**options), "cpu"), set_up)

    def save_if_due(step):
        if step == steps:
            first.save(tmp_path)

    first = start()
    save_if_due(0)
    seen = train(first.loader, 2, save_if_due)
    save_if_due("between epochs")
    seen += train(first.loader, 1)
    expected = seen[8 if steps == "between epochs" else steps :]

    second = start()
    second.load(tmp_path)
    assert train(second.loader, 3)[: len(expected)] == expected


@pytest.mark.parametrize(
    ("framework", "set_up"), [(WithFabric, False), (WithFabric, True), (WithAccelerate, False)]
)
def test_a_stateful_loader_resumes_in_its_epoch(tmp_path, framework, set_up):
    def start():
        return framework(PrefetchLoader(stateful(sampler=ordered_by_epoch()), "cpu"), set_up)

    first = start()
    train(first.loader, 1)
    first.loader.sampler.set_epoch(1)
    batches = iter(first.loader)
    next(batches)
    first.save(tmp_path)
    expected = train(batches, 1)

    second = start()
    second.load(tmp_path)
    assert train(second.loader, 1) == expected


@each_framework
@set_up_or_not
@pytest.mark.parametrize("cls", [PrefetchLoader, Nesting, Adding])
def test_a_loader_that_cannot_resume_warns_once_it_is_saved(tmp_path, framework, set_up, cls):
    run = framework(cls(DataLoader(range(4), 2), "cpu"), set_up)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*cannot resume")
        train(run.loader, 1)
    with pytest.warns(UserWarning, match="no position.*cannot resume"):
        run.save(tmp_path)
    run.load(tmp_path)
    assert train(run.loader, 1) == [[0, 1], [2, 3]]


@pytest.mark.parametrize("resumed_batches", [0, 1])
def test_a_batch_that_accelerate_held_when_reading_failed_comes_again(tmp_path, resumed_batches):
    def start(transform=None):
        return WithAccelerate(PrefetchLoader(nodes(), "cpu", transform=transform), set_up=True)

    def fail_late(batch):
        if batch.input_id[0] == 6 * (2 + resumed_batches):
            raise KeyboardInterrupt
        return batch

    first, second, third = start(), start(fail_late), start()
    seen = train(first.loader, 1, lambda step: step == 1 and first.save(tmp_path))
    second.load(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        train(second.loader, 1)
    second.save(tmp_path)
    third.load(tmp_path)
    assert train(third.loader, 1) == seen[1 + resumed_batches :]


def test_a_prepared_loader_can_be_pickled():
    loader = WithAccelerate(PrefetchLoader(nodes(), "cpu"), set_up=True).loader
    loader.gradient_state.dataloader_references = [None]  # global, and left by unfinished epochs
    clone = pickle.loads(pickle.dumps(loader))
    batches = iter(clone)
    next(batches)
    loader.load_state_dict(clone.state_dict())
    assert len(list(loader)) == 3


def test_a_subclass_that_is_not_hashable_resumes():
    class Comparable(PrefetchLoader):
        def __eq__(self, other):
            return self.loader == other.loader

    loader = Comparable(nodes(), "cpu")
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    assert len(list(loader)) == 3


class Holding:
    """Puts a given state into a checkpoint."""

    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


@each_framework
@set_up_or_not
def test_a_checkpoint_with_an_empty_state_loads(tmp_path, framework, set_up):
    framework(Holding({})).save(tmp_path)
    run = framework(PrefetchLoader(nodes(), "cpu"), set_up)
    run.load(tmp_path)
    assert len(train(run.loader, 1)) == 4


def test_what_a_prepared_loader_saved_in_0_2_0_loads(tmp_path):
    WithAccelerate(Holding({"_iterator_finished": False})).save(tmp_path)
    run = WithAccelerate(PrefetchLoader(nodes(), "cpu"), set_up=True)
    run.load(tmp_path)
    assert len(train(run.loader, 1)) == 4


@each_framework
def test_a_checkpoint_with_a_stateful_loaders_own_state_loads(tmp_path, framework):
    bare = stateful()
    batches = iter(bare)
    next(batches)
    framework(bare).save(tmp_path)
    run = framework(PrefetchLoader(stateful(), "cpu"))
    run.load(tmp_path)
    assert train(run.loader, 1) == train(batches, 1)


def test_the_trainers_sweep_is_silent():
    combined = pytest.importorskip("lightning.pytorch.utilities").CombinedLoader
    loaders = combined([PrefetchLoader(nodes(), "cpu"), PrefetchLoader([1], "cpu")])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert [state.get("kind") for state in loaders._state_dicts()] == ["graph", None]


USES = {
    "save": lambda loader: loader.state_dict(),
    "load": lambda loader: loader.load_state_dict(loader.state_dict()),
    "set an attribute": lambda loader: setattr(loader, "note", 1),
}


@pytest.mark.parametrize("use", USES)
def test_the_callers_variables_are_not_kept_alive(use):
    class Own(Nesting):
        def __init__(self):
            super().__init__(nodes(), "cpu")
            model = torch.zeros(1)
            reference = weakref.ref(model)
            USES[use](self)
            self.load_state_dict(self.state_dict())
            del model
            gc.collect(0)
            assert reference() is None

    Own()
