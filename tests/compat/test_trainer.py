"""Lightning's Trainer goes on from a checkpoint with just the samples that it has yet to see."""

import warnings

import numpy as np
import pytest
import torch
from support import Adding, graph
from torch.utils.data import DistributedSampler
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader

from pyg_prefetch import NeighborLoader, PrefetchLoader, SizeBatchSampler

lightning = pytest.importorskip("lightning")
pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(many workers|is not empty|val_|ckpt_path=|LeafSpec|set_vital|has `__len__`)"
)

DATA = graph(24, 100)
GRAPHS = [Data(x=torch.ones(2, 1), input_id=torch.tensor([i])) for i in range(24)]
ALL = list(range(24))


def nodes(batch_size=4, cls=PrefetchLoader, **order):
    loader = NeighborLoader(DATA, [2], batch_size=batch_size, **(order or {"shuffle": True}))
    return cls(loader, "cpu")


def graphs(cls=PrefetchLoader, background=False, **order):
    loader = DataLoader(GRAPHS, 4, **(order or {"shuffle": True}))
    return cls(loader, "cpu", background=background)


def bare_stateful(**order):
    module = pytest.importorskip("torchdata.stateful_dataloader")
    return module.StatefulDataLoader(range(24), 4, **(order or {"shuffle": True}))


def stateful(**order):
    return PrefetchLoader(bare_stateful(**order), "cpu", background=True)


def by_epoch():
    return DistributedSampler(ALL, num_replicas=1, rank=0)


class Unsized:
    def __iter__(self):
        return iter(torch.randperm(24).tolist())


LOADERS = {
    "nodes": nodes,
    "graphs": graphs,
    "stateful": stateful,
    "subclass": lambda: graphs(Adding, background=True),
    "no length": lambda: nodes(sampler=Unsized()),
}
each_loader = pytest.mark.parametrize("name", LOADERS)


class Model(lightning.LightningModule):
    """Records each step's samples, and saves a checkpoint in every hook that may save one."""

    def __init__(self, folder, fails_after):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.folder, self.fails_after, self.steps = folder, fails_after, []

    def training_step(self, batch):
        if len(self.steps) == self.fails_after:
            raise ZeroDivisionError
        torch.rand(1)  # as dropout does
        parts = batch if isinstance(batch, list) else [batch]
        parts = [getattr(part, "input_id", part) for part in parts if part is not None]
        self.steps.append(torch.cat(parts).tolist())
        return self.weight * 0

    def validation_step(self, batch):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def save(self, hook):
        if self.folder is not None:
            self.trainer.save_checkpoint(self.folder / f"{hook}-{len(self.steps)}")

    def on_train_batch_end(self, *_):
        self.save("batch")

    def on_validation_end(self):
        self.save("validation")

    def on_train_epoch_end(self):
        self.save("epoch")


def fit(loader, start=None, folder=None, fails_after=None, validates=False, **options):
    """Returns the samples of each step. Without a limit in `options`, it ends with epoch 2."""
    quiet = ("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing")
    options = {"max_epochs": 2, **dict.fromkeys(quiet, False), **options}
    if fails_after is not None:
        saver = lightning.pytorch.callbacks.OnExceptionCheckpoint(folder, "exception")
        options.update(callbacks=saver, enable_checkpointing=True, default_root_dir=folder)
    trainer = lightning.Trainer(accelerator="cpu", num_sanity_val_steps=0, **options)
    model = Model(folder, fails_after)
    torch.manual_seed(start is None)
    try:
        trainer.fit(model, loader, [torch.ones(1)] if validates else None, ckpt_path=start)
    except ZeroDivisionError:
        assert fails_after is not None
    model.save("after")
    return model.steps


def fit_silently(*args, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*afresh")
        return fit(*args, **options)


def samples(steps):
    return sorted(sample for step in steps for sample in step)


@each_loader
@pytest.mark.parametrize("options", [{}, {"accumulate_grad_batches": 2}])
def test_resumes_in_mid_epoch(tmp_path, name, options):
    unbroken = fit(LOADERS[name](), folder=tmp_path, **options)
    for done in (2, 11):
        rest = fit_silently(LOADERS[name](), tmp_path / f"batch-{done}", **options)
        assert rest[: -done % 6] == unbroken[done : done + -done % 6]
        assert samples(unbroken[:done] + rest) == sorted(2 * ALL)


@pytest.mark.parametrize("workers", [0, 1])
def test_batches_by_size_reshuffle_and_resume(tmp_path, workers):
    def by_size():
        sampler = SizeBatchSampler(GRAPHS, 8, shuffle=True)
        return PrefetchLoader(DataLoader(GRAPHS, batch_sampler=sampler, num_workers=workers), "cpu")

    unbroken, sampler = fit(by_size(), folder=tmp_path, max_epochs=3), by_size().batch_sampler
    assert unbroken == [*sampler, *sampler, *sampler]
    for hook, done in [("batch", 2), ("batch", 6), ("batch", 11)]:
        assert fit_silently(by_size(), tmp_path / f"{hook}-{done}", max_epochs=3) == unbroken[done:]
    # Workers have read ahead by the time that the Trainer tells the first epoch's number.
    rest = fit_silently(by_size(), tmp_path / "epoch-6", max_epochs=3)
    assert (samples(rest[:6]), rest[6 * workers :]) == (ALL, unbroken[6 + 6 * workers :])


@pytest.mark.filterwarnings("ignore:.*custom batch sampler")
def test_predicts_padded_batches_by_size():
    class Predicting(lightning.LightningModule):
        def predict_step(self, batch):
            return batch.input_id[batch.pad_graph_mask]

    loader = DataLoader(GRAPHS, batch_sampler=SizeBatchSampler(GRAPHS, 10))
    trainer = lightning.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
    found = trainer.predict(Predicting(), PrefetchLoader(loader, "cpu", pad=True))
    assert torch.cat(found).tolist() == ALL


@each_loader
def test_resumes_from_a_validation(tmp_path, name):
    options = {"validates": True, "val_check_interval": 3}
    unbroken = fit(LOADERS[name](), folder=tmp_path, **options)
    for done in (3, 6):
        rest = fit_silently(LOADERS[name](), tmp_path / f"validation-{done}", **options)
        assert samples(unbroken[:done] + rest) == sorted(2 * ALL)


@each_loader
@pytest.mark.parametrize("limit", [None, 4])
@pytest.mark.parametrize("by_steps", [False, True])
def test_the_end_of_an_epoch_starts_a_whole_one(tmp_path, name, limit, by_steps):
    length = limit or 6
    options = {"limit_train_batches": limit}
    first = fit(LOADERS[name](), folder=tmp_path, max_epochs=1, **options)
    if by_steps:
        options.update(max_steps=2 * length, max_epochs=-1)
    for hook in ("batch", "epoch", "after"):
        rest = fit_silently(LOADERS[name](), tmp_path / f"{hook}-{length}", **options)
        assert (len(rest), len(set(samples(rest)))) == (length, 4 * length), hook
        assert rest != first


@each_loader
@pytest.mark.parametrize("hook", ["batch", "epoch", "after"])
def test_goes_on_after_max_steps(tmp_path, name, hook):
    first = fit(LOADERS[name](), folder=tmp_path, max_steps=2)
    assert samples(first + fit(LOADERS[name](), tmp_path / f"{hook}-2", max_steps=6)) == ALL


@each_loader
@pytest.mark.parametrize("done", [0, 3, 5])
def test_the_batch_of_a_failed_step_comes_again(tmp_path, name, done):
    first = fit(LOADERS[name](), folder=tmp_path, fails_after=done)
    for path in ("exception.ckpt", f"after-{done}"):
        assert samples(first + fit_silently(LOADERS[name](), tmp_path / path, max_epochs=1)) == ALL


@each_loader
def test_a_failure_in_the_first_resumed_step_keeps_the_position(tmp_path, name):
    unbroken = fit(LOADERS[name](), folder=tmp_path, max_epochs=1)
    fit(LOADERS[name](), tmp_path / "batch-2", tmp_path, fails_after=0)
    assert fit(LOADERS[name](), tmp_path / "exception.ckpt", max_epochs=1) == unbroken[2:]


@pytest.mark.parametrize("make", [nodes, graphs, stateful])
def test_an_order_that_follows_the_epochs_number(tmp_path, make):
    unbroken = fit(make(sampler=by_epoch()), folder=tmp_path)
    for done in (6, 8):
        assert fit_silently(make(sampler=by_epoch()), tmp_path / f"batch-{done}") == unbroken[done:]


@pytest.mark.parametrize("make", [nodes, graphs])
def test_resumes_within_an_epoch_that_was_itself_resumed(tmp_path, make):
    fit(make(sampler=by_epoch()), folder=tmp_path, max_epochs=1)
    second = fit(make(sampler=by_epoch()), tmp_path / "epoch-6", tmp_path)
    assert fit_silently(make(sampler=by_epoch()), tmp_path / "batch-2") == second[2:]


@pytest.mark.parametrize("mode", ["max_size_cycle", "max_size", "min_size"])
def test_several_loaders(tmp_path, mode):
    def make():
        loaders = [graphs(), nodes(8, shuffle=False)]
        return lightning.pytorch.utilities.CombinedLoader(loaders, mode)

    unbroken = fit(make(), folder=tmp_path, max_epochs=1)
    for done in range(1, len(unbroken)):
        assert fit_silently(make(), tmp_path / f"batch-{done}", max_epochs=1) == unbroken[done:]


def listed():
    return PrefetchLoader(torch.arange(24).split(4), "cpu")


# What saves a checkpoint, what loads it, and the reason that the warning must give.
LOST = {
    "empty": (listed, nodes, "holds no position"),
    "empty, subclass": (lambda: Adding(listed().loader), lambda: graphs(Adding), "no position"),
    "unwrapped": (lambda: DataLoader(GRAPHS, 4), graphs, "holds no position"),
    "cannot resume": (listed, listed, "cannot resume"),
    "can no longer": (nodes, listed, "cannot resume"),
    "other kind": (nodes, graphs, "kind"),
    "other setting": (nodes, lambda: nodes(3), "batch_size"),
    "other seeds": (lambda: nodes(sampler=ALL), lambda: nodes(sampler=ALL[::-1]), "not repeat"),
    "other graphs": (lambda: graphs(sampler=ALL), lambda: graphs(sampler=ALL[::-1]), "not repeat"),
    "other workers": (lambda: stateful(num_workers=1), stateful, "key"),
}


@pytest.mark.parametrize("case", LOST)
def test_a_lost_position_warns_only_in_mid_epoch_and_never_raises(tmp_path, case):
    saving, loading, reason = LOST[case]
    fit(saving(), folder=tmp_path, max_epochs=1)
    length = len(loading())
    with pytest.warns(UserWarning, match=f"after batch 2.*afresh.*{reason}") as caught:
        rest = fit(loading(), tmp_path / "batch-2")
    assert sum("afresh" in str(warning.message) for warning in caught) == 1
    assert (len(rest), samples(rest[-length:])) == (2 * length - 2, ALL)
    if length == 6:  # the Trainer itself finds the epoch's end by the loader's length
        assert samples(fit_silently(loading(), tmp_path / "batch-6")) == ALL
    by_steps = {"max_steps": 6 + length, "max_epochs": -1}
    assert samples(fit_silently(loading(), tmp_path / "epoch-6", **by_steps)) == ALL


def test_a_sampler_whose_draws_cannot_be_repeated_goes_on_with_a_warning(tmp_path):
    class DrawsAsItGoes:
        def __len__(self):
            return 6

        def __iter__(self):
            return (torch.randint(24, (4,)).tolist() for _ in range(6))

    def make():
        return PrefetchLoader(DataLoader(GRAPHS, batch_sampler=DrawsAsItGoes()), "cpu")

    fit(make(), folder=tmp_path, max_epochs=1)
    with pytest.warns(UserWarning, match="cannot be repeated"):
        assert np.shape(fit(make(), tmp_path / "batch-1", max_epochs=1)) == (5, 4)


def test_the_end_of_an_epoch_moves_between_a_stateful_loader_and_its_wrapper(tmp_path):
    for saving, loading in ((bare_stateful, stateful), (stateful, bare_stateful)):
        fit(saving(), folder=tmp_path, max_epochs=1)
        assert samples(fit(loading(), tmp_path / "batch-6")) == ALL
