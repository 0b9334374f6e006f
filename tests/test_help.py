"""What editors and `help()` show of the public names."""

import inspect
import pickle
import re

import pytest

import pyg_prefetch

PUBLIC = [getattr(pyg_prefetch, name) for name in pyg_prefetch.__all__]


@pytest.mark.parametrize("member", PUBLIC, ids=pyg_prefetch.__all__)
def test_source_arguments_and_example(member):
    assert re.search(rf"(class|def) {member.__name__}\b", inspect.getsource(member))
    text = inspect.getdoc(member)
    arguments = inspect.signature(member).parameters
    assert [name for name in arguments if not re.search(rf"^ +\**{name}: ", text, re.M)] == []
    assert ">>> " in text


@pytest.mark.parametrize("cls", [each for each in PUBLIC if isinstance(each, type)])
def test_a_pickle_has_the_public_name(cls):
    stored = pickle.dumps(cls)
    assert (b"pyg_prefetch._" in stored, pickle.loads(stored)) == (False, cls)
