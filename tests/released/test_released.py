"""What a release stored resumes to the same batches, for good. `record.py` made the files."""

import io
import lzma
import pickle
from pathlib import Path

import pytest
import torch
from released import cases_0_2, cases_0_3
from released.cases import LOADERS, MOMENTS, digest, sequel, state_at, wrapped
from support import ROOT, run_python
from torch_geometric.loader import ClusterLoader, DataLoader

from pyg_prefetch import FeatureCache, PrefetchLoader


def recorded(what, release="0.1.0"):
    packed = (Path(__file__).parent / release / f"{what}.pt.xz").read_bytes()
    return torch.load(io.BytesIO(lzma.decompress(packed)), weights_only=True)


STATES, PICKLES = recorded("states"), recorded("pickles")
STATES_0_2, PICKLES_0_2 = recorded("states", "0.2.0"), recorded("pickles", "0.2.0")
STATES_0_3, PICKLES_0_3 = recorded("states", "0.3.0"), recorded("pickles", "0.3.0")


@pytest.mark.parametrize("name", LOADERS)
def test_seeded_run_and_every_saved_state_give_the_recorded_batches(name):
    if name == "stateful":
        pytest.importorskip("torchdata")
    assert sequel(wrapped(name)) == STATES[name]["fresh"]
    for moment in MOMENTS:
        old, expected = STATES[name][moment]
        new = state_at(wrapped(name), moment)
        if name != "stateful":  # a key for a feature that is not in use would lock old states out
            assert new["state"]["loader"] == old["state"]["loader"]
        for state in (old, new):
            loader = wrapped(name)
            loader.load_state_dict(state)
            assert sequel(loader, moment == "cycling") == expected, moment


@pytest.mark.parametrize("name", ["node", "hetero-link", "drawing"])
def test_saved_state_resumes_on_any_device(gpu, name):
    state, expected = STATES[name]["middle"]
    loader = wrapped(name, gpu)
    loader.load_state_dict(state)
    assert sequel(loader) == expected


@pytest.mark.parametrize("name", PICKLES)
def test_pickled_wrapper_opens(name):
    pickled, expected = PICKLES[name]
    loader = pickle.loads(pickled)
    assert sequel(loader) == expected
    assert sequel(pickle.loads(pickle.dumps(loader))) == expected
    assert loader.dataset is loader.loader.dataset


def promised(name, digests):
    """The digests of a case that still hold.

    Release 0.2.0 often gave the oldest node for a negative whose first draw was too new. Such a
    negative is now drawn among the nodes that exist, so only the positive links stay the same.
    """
    return {"seeds": digests["seeds"]} if name.startswith("timed negatives") else digests


@pytest.mark.parametrize("name", cases_0_2.LOADERS)
def test_states_of_every_sampling_mode_give_the_recorded_batches(name):
    fresh = cases_0_2.sequel(cases_0_2.wrapped(name))
    assert promised(name, fresh) == promised(name, STATES_0_2[name]["fresh"])
    for moment in MOMENTS:
        old, expected = STATES_0_2[name][moment]
        new = state_at(cases_0_2.wrapped(name), moment)
        assert new["state"]["loader"] == old["state"]["loader"]
        loader = cases_0_2.wrapped(name)
        loader.load_state_dict(old)
        resumed = cases_0_2.sequel(loader, moment == "cycling")
        assert promised(name, resumed) == promised(name, expected), moment


@pytest.mark.parametrize("name", PICKLES_0_2)
def test_pickles_of_every_sampling_mode_open(name):
    pickled, expected = PICKLES_0_2[name]
    loader = pickle.loads(pickled)
    found = cases_0_2.sequel(loader)
    assert promised(name, found) == promised(name, expected)
    assert cases_0_2.sequel(pickle.loads(pickle.dumps(loader))) == found
    if name.startswith("padded"):
        assert "pad_node_mask" in next(iter(loader)).node_stores[0]


@pytest.mark.parametrize("name", cases_0_3.LOADERS)
def test_states_of_every_loader_class_give_the_recorded_batches(name):
    assert cases_0_3.sequel(cases_0_3.wrapped(name)) == STATES_0_3[name]["fresh"]
    for moment in MOMENTS:
        old, expected = STATES_0_3[name][moment]
        new = state_at(cases_0_3.wrapped(name), moment)
        assert new["state"]["loader"] == old["state"]["loader"]
        loader = cases_0_3.wrapped(name)
        loader.load_state_dict(old)
        assert cases_0_3.sequel(loader, moment == "cycling") == expected, moment


@pytest.mark.parametrize("name", PICKLES_0_3)
def test_pickles_of_every_loader_class_open(name):
    pickled, expected = PICKLES_0_3[name]
    again = pickle.dumps(pickle.loads(pickled))
    assert cases_0_3.sequel(pickle.loads(pickled)) == expected
    assert cases_0_3.sequel(pickle.loads(again)) == expected


@pytest.fixture
def stored(tmp_path):
    """A folder with the files that release 0.3.0 wrote. None of them may change."""
    files = recorded("files", "0.3.0")
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    yield tmp_path
    assert {name: (tmp_path / name).read_bytes() for name in files} == files


@pytest.mark.parametrize("mmap", [False, True])
def test_saved_pack_opens(stored, mmap):
    packed = torch.load(stored / "packed.pt", mmap=mmap, weights_only=False)
    expected = digest(DataLoader(cases_0_3.molecules(), 12))
    assert digest(PrefetchLoader(DataLoader(packed, 12), "cpu")) == expected


def test_saved_partition_is_used(stored):
    files = sorted(stored.rglob("*"))
    pickled = pickle.loads((stored / "parts.pickle").read_bytes())
    assert digest(ClusterLoader(cases_0_3.parts(stored))) == digest(ClusterLoader(pickled))
    assert sorted(stored.rglob("*")) == files


def test_saved_norms_are_left_alone(stored):
    assert torch.equal(cases_0_3.norms(stored).node_norm, cases_0_3.norms().node_norm)


def test_new_pickles_name_only_the_package_itself():
    for name in ("weighted times", "padded links"):
        loader = cases_0_2.wrapped(name, feature_cache=FeatureCache(9))
        next(iter(loader))
        assert b"pyg_prefetch._" not in pickle.dumps(loader)


@pytest.mark.one_environment
def test_old_pickle_opens_before_the_package_is_imported(tmp_path):
    (tmp_path / "loader").write_bytes(PICKLES_0_2["weighted, bare"][0])
    code = "import pickle; print(len(list(pickle.load(open('loader', 'rb')))))"
    assert run_python(code=code, cwd=tmp_path, env={"PYTHONPATH": str(ROOT)}).split() == ["5"]
