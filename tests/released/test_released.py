"""What a release stored resumes to the same batches, for good. `record.py` made the files."""

import io
import lzma
import pickle
from pathlib import Path

import pytest
import torch
from released.cases import LOADERS, MOMENTS, sequel, state_at, wrapped


def recorded(what):
    packed = (Path(__file__).parent / "0.1.0" / f"{what}.pt.xz").read_bytes()
    return torch.load(io.BytesIO(lzma.decompress(packed)), weights_only=True)


STATES, PICKLES = recorded("states"), recorded("pickles")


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
