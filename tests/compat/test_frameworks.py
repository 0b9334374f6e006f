import json

import pytest
import torch
from support import ROOT, Adding, graph, two_ranks
from torch.utils.data import DataLoader
from torch_geometric.loader import DataLoader as GraphsLoader
from torch_geometric.loader import NeighborLoader
from torch_geometric.nn import GraphSAGE

from pyg_prefetch import PrefetchLoader
from pyg_prefetch.integrations.accelerate import prepare

pytestmark = pytest.mark.filterwarnings("ignore:.*does not have many workers")


def results(script, folder):
    two_ranks(ROOT / "tests/ranks" / script, cwd=folder)
    return [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.one_environment
def test_distributed_example(tmp_path):
    two_ranks(ROOT / "examples/distributed.py", "--device", "cpu", "--save", tmp_path)
    a, b = (torch.load(tmp_path / f"rank{rank}.pt") for rank in range(2))
    assert all(torch.equal(a["weights"][name], b["weights"][name]) for name in a["weights"])
    for ours, theirs in zip(a["seeds"], b["seeds"], strict=True):
        assert len(ours) == len(theirs)
        seeds = [seed for batch in ours + theirs for seed in batch]
        assert len(set(seeds)) == len(seeds) >= max(seeds)  # all but an odd one
    assert a["seeds"][0] != a["seeds"][1] != a["seeds"][2]


def test_lightning_shards_reshuffles_and_resumes(tmp_path):
    pytest.importorskip("lightning")
    first, second = results("lightning_ranks.py", tmp_path)
    assert first.pop("unshardable")["warned"]
    for rank in (first, second):
        assert rank.pop("resumed")["epochs"] == [rank["fit, graph, saving"]["epochs"][1][2:]]
    by_size = [rank.pop("by size") for rank in (first, second)]
    for rank, whole in zip((first, second), by_size, strict=True):
        (rest,), (one, two) = rank.pop("by size, resumed")["epochs"], whole["epochs"]
        assert (whole["warned"], whole["paths"], one != two) == (False, ["collate"], True)
        assert len(two) > len(rest) > len(two) / 2
        assert rest == two[-len(rest) :]
    for ours, theirs in zip(*(whole["epochs"] for whole in by_size), strict=True):
        assert sorted(ours + theirs) == list(range(31))
    for name, result in first.items():
        assert len(result["epochs"]) == (2 if "fit" in name else 1), name
        for ours, theirs in zip(result["epochs"], second[name]["epochs"], strict=True):
            assert (len(ours), sorted(ours + theirs)) == (8, list(range(16))), name
        if "fit" in name:
            assert result["epochs"][0] != result["epochs"][1], name
            assert result["paths"] == ["graph" if "graph" in name else "ordinary"], name
        assert not result["warned"], name


@pytest.mark.parametrize("kind", ["list", "plain", "graph"])
def test_lightning_checkpoints_and_predicts_with_any_loader(tmp_path, kind):
    lightning = pytest.importorskip("lightning")
    from ranks.lightning_ranks import OPTIONS, Recorder, nodes, plain

    def as_list():
        return PrefetchLoader(torch.arange(16).split(2), **OPTIONS)

    make = {"list": as_list, "plain": plain, "graph": nodes}[kind]
    options = {"accelerator": "cpu", "logger": False, "default_root_dir": tmp_path}
    lightning.Trainer(max_epochs=1, limit_val_batches=0, **options).fit(Recorder(), make())
    trainer, model = lightning.Trainer(max_epochs=2, limit_val_batches=0, **options), Recorder()
    trainer.fit(model, make(), ckpt_path=next(tmp_path.rglob("*.ckpt")))
    trainer.predict(model, make())
    assert model.seen == {1: list(range(16)), 2: list(range(16))}


def test_loader_that_may_ignore_an_injected_sampler_is_reported():
    class Own(DataLoader):
        def __iter__(self):
            return iter([0])

    injected = {"sampler": [0], "batch_sampler": None}
    with pytest.warns(UserWarning, match="every rank"):
        PrefetchLoader(Own([0]), **injected)
    with pytest.raises(TypeError, match="cannot shard list"):
        PrefetchLoader([0], **injected)


def test_accelerate_shards_gathers_and_accumulates(tmp_path):
    pytest.importorskip("accelerate")
    first, second = results("accelerate_ranks.py", tmp_path)
    assert [result["stats"] for result in first] == [["ordinary", True, 3], ["graph", False, 3]]
    for ours, theirs in zip(first, second, strict=True):
        for a, b in zip(ours["epochs"], theirs["epochs"], strict=True):
            assert (len(a["own"]), set(a["own"] + b["own"])) == (12, set(range(21)))
            assert sorted(a["gathered"]) == list(range(21))
            assert a["syncs"] == [False, True, True]
        assert ours["epochs"][0]["own"] != ours["epochs"][1]["own"]


def test_accelerate_wrong_order_is_reported():
    accelerator = pytest.importorskip("accelerate").Accelerator(cpu=True)
    loader = DataLoader(range(4))
    with pytest.raises(TypeError, match=r"integrations\.accelerate\.prepare"):
        accelerator.prepare(PrefetchLoader(loader))
    with pytest.raises(TypeError, match=r"integrations\.accelerate\.prepare"):
        PrefetchLoader(accelerator.prepare(loader))
    prepared = prepare(accelerator, loader)
    for again in (accelerator.prepare(loader), prepared):
        with pytest.raises(TypeError, match="loader itself"):
            prepare(accelerator, again)
    with pytest.raises(TypeError, match="loop over epochs"):
        prepared.cycle()
    with pytest.raises(TypeError, match="skip_batches"):
        accelerator.skip_first_batches(prepared, 3)
    prepared.skip_batches = 3
    assert [int(batch) for batch in accelerator.prepare(prepared)] == [3]


def test_lightning_resumes_a_stateful_loader_wrapped_or_not(tmp_path):
    lightning = pytest.importorskip("lightning")
    from ranks.lightning_ranks import Recorder
    from torchdata.stateful_dataloader import StatefulDataLoader

    def bare():
        return StatefulDataLoader([{"ids": i} for i in range(6)])

    options = {"accelerator": "cpu", "logger": False, "default_root_dir": tmp_path}
    for first in (bare(), PrefetchLoader(bare(), "cpu", background=True)):
        saver = lightning.pytorch.callbacks.ModelCheckpoint(every_n_train_steps=2)
        lightning.Trainer(max_steps=3, callbacks=saver, **options).fit(Recorder(), first)
        model, second = Recorder(), PrefetchLoader(bare(), "cpu", background=True)
        trainer = lightning.Trainer(max_steps=5, **options)
        trainer.fit(model, second, ckpt_path=saver.best_model_path)
        assert list(model.seen.values()) == [[2, 3, 4]]
        model, trainer = Recorder(), lightning.Trainer(max_steps=5, **options)
        trainer.fit(model, bare(), ckpt_path=saver.best_model_path)
        assert list(model.seen.values()) == [[2, 3, 4]]


def test_lightning_opens_what_the_first_release_put_in_its_checkpoints():
    combined = pytest.importorskip("lightning.pytorch.utilities").CombinedLoader
    from released.cases import sequel, wrapped
    from released.test_released import STATES

    (state, expected), loader = STATES["stateful"]["middle"], wrapped("stateful")
    combined([loader, PrefetchLoader([1])])._load_state_dicts([state, {}])
    assert sequel(loader) == expected


class Subclass(PrefetchLoader):
    def __init__(self, loader, **options):
        super().__init__(loader, **options)
        self.epochs = 0

    def __iter__(self):
        self.epochs += 1
        return super().__iter__()

    def state_dict(self):
        return {"epochs": self.epochs, "position": super().state_dict()}

    def load_state_dict(self, state):
        super().load_state_dict(state["position"])
        self.epochs = state["epochs"]


def test_lightning_fits_and_resumes_a_subclass_with_its_own_state(tmp_path):
    lightning = pytest.importorskip("lightning")
    from ranks.lightning_ranks import OPTIONS, Recorder

    options, checkpoint = (
        {"accelerator": "cpu", "logger": False, "default_root_dir": tmp_path},
        None,
    )
    for epochs in (2, 3):
        loader = Subclass(DataLoader(range(4), 2), **OPTIONS)
        trainer = lightning.Trainer(max_epochs=epochs, limit_val_batches=0, **options)
        trainer.fit(Recorder(), loader, ckpt_path=checkpoint)
        checkpoint = trainer.checkpoint_callback.best_model_path
    saved = torch.load(checkpoint, weights_only=False)["loops"]["fit_loop"]["state_dict"]
    assert (trainer.global_step, saved["combined_loader"][0]["position"]) == (6, {})


def test_copy_of_a_subclass_keeps_its_attributes_and_options():
    rebuild = pytest.importorskip("lightning.fabric.utilities.data")._update_dataloader
    accelerator = pytest.importorskip("accelerate").Accelerator(cpu=True)
    loader = Subclass(DataLoader(range(4), 2), transform=torch.neg)
    loader.note = "mine"
    for clone in (rebuild(loader, [0, 1, 2, 3]), prepare(accelerator, loader).base_dataloader):
        assert (type(clone), clone.note) == (Subclass, "mine")
        assert torch.cat(list(clone)).tolist() == [0, -1, -2, -3]


def test_fabric_sees_the_loaders_settings():
    fabric = pytest.importorskip("lightning").Fabric(accelerator="cpu")
    inner = NeighborLoader(graph(), [2], batch_size=50)
    loader = fabric.setup_dataloaders(PrefetchLoader(inner, "cpu"))
    assert (len(loader.dataset), loader.batch_size, len(list(loader))) == (200, 50, 4)
    assert loader.data is inner.data


def test_compiled_model_trains():
    model = GraphSAGE(8, 16, 2, 5)
    compiled, losses = torch.compile(model, dynamic=True, backend="aot_eager"), []
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    loader = NeighborLoader(graph(), [4, 4], batch_size=100)
    for batch, _ in zip(PrefetchLoader(loader, "cpu").cycle(), range(30), strict=False):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(compiled(batch.x, batch.edge_index), batch.y)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < 0.8 * losses[0]


@pytest.mark.parametrize("state", [3, {"kind": "train"}, {}])
@pytest.mark.parametrize("base", [DataLoader, GraphsLoader, NeighborLoader])
def test_lightning_reloads_whatever_state_a_loader_has(base, state):
    combined, loaded = pytest.importorskip("lightning.pytorch.utilities").CombinedLoader, []

    class Own(base):
        def state_dict(self):
            return state

        def load_state_dict(self, given):
            loaded.append(given)

    loader = Own(graph(), [2]) if base is NeighborLoader else Own([graph()])
    both = combined([PrefetchLoader(loader, "cpu")])
    both._load_state_dicts(both._state_dicts())
    assert loaded == ([] if both.flattened[0].stats.path == "graph" else [state])


def test_lightning_resumes_a_subclass_that_adds_a_key():
    combined = pytest.importorskip("lightning.pytorch.utilities").CombinedLoader([Adding([1])])
    combined._load_state_dicts(combined._state_dicts())
    assert combined.flattened[0].note == 3


def test_lightning_rebuilds_a_subclass_with_a_default_named_like_an_option():
    class Own(PrefetchLoader):
        transform = None

        def __init__(self, loader, transform, **options):
            super().__init__(loader, transform=transform, **options)

    rebuild = pytest.importorskip("lightning.fabric.utilities.data")._update_dataloader
    assert list(rebuild(Own(DataLoader(range(4)), torch.neg, device="cpu"), [3])) == [-3]
