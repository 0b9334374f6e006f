"""Options, and how faithful the wrapper is to the loader inside."""

import copy
import io
import pickle
import re

import pytest
import torch
from support import graph, numbered, numbers, run_python, same, seeded
from torch.utils.data import DataLoader
from torch_geometric import loader as pyg
from torch_geometric.loader import NeighborLoader
from tqdm import tqdm

from pyg_prefetch import PrefetchLoader


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("loader", 3),
        ("device", "gpu"),
        ("device", 1.5),
        ("depth", 0),
        ("depth", 1.5),
        ("depth", True),
        ("num_threads", -1),
        ("background", "yes"),
        ("timeout", 0),
        ("timeout", float("nan")),
        ("timeout", "1"),
        ("transform", "relu"),
        ("keep_on_host", [1]),
        ("keep_on_host", None),
        ("fast_sampling", "auto"),
        ("fast_sampling", True),
        ("feature_cache", "4 potatoes"),
        ("engine", "gpu"),
        ("pad", 1),
        ("pad", True),
        ("feature_cache", -1),
        ("feature_cache", 0.5),
        ("shuffle", True),
        ("sampler", [0]),
        ("deepth", 2),
    ],
)
def test_bad_argument_is_named_and_shown(name, value):
    with pytest.raises((TypeError, ValueError), match=f"{name}.*{re.escape(repr(value))}"):
        PrefetchLoader(**{"loader": [1], name: value})


@pytest.mark.one_environment
def test_import_and_construction_have_no_side_effects():
    code = """
        import random, sys, threading, torch
        from support import graph
        from torch_geometric.loader import NeighborLoader
        loader = NeighborLoader(graph(), [2])
        before = torch.get_rng_state().tolist(), random.getstate(), threading.active_count()
        modules = set(sys.modules)
        from pyg_prefetch import PrefetchLoader
        PrefetchLoader(loader, fast_sampling=True, feature_cache="1GB")
        list(PrefetchLoader([torch.ones(1)], "cpu"))
        after = torch.get_rng_state().tolist(), random.getstate(), threading.active_count()
        optional = {"numba", "tensordict", "torch_frame", "torchdata", "lightning", "accelerate"}
        print(before == after, sorted(optional & set(sys.modules) - modules))
    """
    assert run_python(code=code).strip() == "True []"


def test_loaders_public_attributes_are_reachable():
    inner = NeighborLoader(graph(), [2], batch_size=7, transform=copy.copy)
    loader = PrefetchLoader(inner, transform=print, timeout=5)
    for name in (name for name in vars(inner) if not name.startswith("_")):
        assert getattr(loader, name) is getattr(inner, name)
    assert loader.enable_cpu_affinity == inner.enable_cpu_affinity
    assert loader.multiprocessing_context is None
    assert "input_data" in dir(loader)
    with pytest.raises(AttributeError, match="nonsense"):
        _ = loader.nonsense
    assert not hasattr(PrefetchLoader([1]), "dataset")


def test_setting_an_attribute_is_never_lost():
    inner = NeighborLoader(graph(), [2], batch_size=100)
    inner.mixup_enabled = True
    loader = PrefetchLoader(inner, fast_sampling=True)
    loader.mixup_enabled, loader.note = False, "mine"
    loader.transform = lambda batch: batch.batch_size
    assert (inner.mixup_enabled, loader.note, list(loader)) == (False, "mine", [100, 100])
    with pytest.raises(ValueError, match="batch_size"):
        loader.batch_size = 3
    with pytest.raises(AttributeError, match="depth is fixed"):
        loader.depth = 3
    with pytest.raises(AttributeError):
        loader.device = "cpu"
    other = PrefetchLoader([1])
    other.loader = [2, 3]
    assert list(other) == [2, 3]


def test_timms_mixup_switch_reaches_the_collate_function():
    def collate(samples):
        return collate.mixup_enabled

    collate.mixup_enabled = True
    loader = PrefetchLoader(DataLoader([0], collate_fn=collate))
    assert loader.mixup_enabled
    loader.mixup_enabled = False
    assert list(loader) == [False]


def test_length():
    unsized = PrefetchLoader(iter([1]))
    with pytest.raises(TypeError):
        len(unsized)
    assert (bool(unsized), list(unsized)) == (True, [1])
    assert tqdm(PrefetchLoader(DataLoader(range(9), 2)), file=io.StringIO()).total == 5


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda p: pickle.loads(pickle.dumps(p))])
def test_copies_work_even_in_mid_epoch(device, clone):
    loader = PrefetchLoader(numbered(), device, background=True, transform=torch.neg)
    batches = iter(loader)
    next(batches)
    assert numbers(clone(loader)) == [0, -1, -2, -3, -4, -5]
    inner = NeighborLoader(graph(), [3], batch_size=50, shuffle=True)
    loader = PrefetchLoader(inner, device, fast_sampling=True, feature_cache="2kB")
    assert same(seeded(loader), seeded(clone(loader), device))


def test_subclass_keeps_its_own_attributes():
    class Mine(PrefetchLoader):
        def __init__(self, loader):
            super().__init__(loader)
            self.transform = self.data = "mine"

    inner = NeighborLoader(graph(), [2], batch_size=100)
    loader = Mine(inner)
    loader.data += "!"
    assert (loader.transform, loader.data, inner.transform) == ("mine", "mine!", None)
    assert len(list(loader)) == 2


def test_a_subclass_keeps_its_own_names_but_the_options_are_fixed():
    class Own(PrefetchLoader):
        batch_size = 99

        def pad(self):
            return "mine"

    loader = Own(DataLoader(range(4), 2), "cpu")
    for each in (loader, copy.copy(loader)):
        assert (each.pad(), each.batch_size, len(list(each))) == ("mine", 99, 2)
    for name, value in (("pad", True), ("engine", "host"), ("depth", 2)):
        with pytest.raises(AttributeError, match=f"{name} is fixed"):
            setattr(PrefetchLoader([1], "cpu"), name, value)


def test_only_the_loader_says_what_of_it_is_pickled():
    loader = PrefetchLoader(DataLoader(range(4), 2, collate_fn=lambda batch: batch), "cpu")
    loader.loader.collate_fn = sum
    assert list(pickle.loads(pickle.dumps(loader))) == [1, 5]


def test_loader_may_refer_to_its_wrapper():
    inner = pyg.DataLoader([graph()] * 2)
    inner.wrapper = PrefetchLoader(inner, "cpu")
    clone = copy.deepcopy(inner).wrapper
    assert (clone.stats.path, len(list(clone))) == ("collate", 2)


def test_world_size_of_minus_one_means_one_process(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "-1")
    assert list(PrefetchLoader([1], "cpu")) == [1]
