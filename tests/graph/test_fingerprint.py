"""What a fingerprint notices, and what it leaves alone."""

import weakref

import numpy as np
import pytest
import torch
from torch_geometric import EdgeIndex

from pyg_prefetch._memo import fingerprint

CHANGES = {
    "reshaped": lambda x: x.unsqueeze_(0),
    "transposed": lambda x: x.t_(),
    "given other memory": lambda x: setattr(x, "data", x.clone()),
    "learned": lambda x: x.requires_grad_(),
}


@pytest.mark.parametrize("with_edits", [True, False])
@pytest.mark.parametrize("change", CHANGES)
def test_a_tensors_form_is_always_seen(change, with_edits):
    x = torch.ones(3, 3, device="cpu")
    before = fingerprint(x, with_edits=with_edits)
    CHANGES[change](x)
    assert fingerprint(x, with_edits=with_edits) != before


def test_an_edit_is_seen_unless_edits_are_left_out():
    x = torch.ones(3)
    with_edits, without = fingerprint(x), fingerprint(x, with_edits=False)
    x[0] = 2
    assert fingerprint(x) != with_edits
    assert fingerprint(x, with_edits=False) == without


def test_other_values_at_the_same_address_count_as_an_edit():
    memory = np.ones(3)
    x = torch.from_numpy(memory)
    before = fingerprint(x)
    x.data = torch.from_numpy(memory)
    assert fingerprint(x) != before


def test_any_value_equals_only_itself():
    def make():
        with torch.inference_mode():
            frozen = torch.ones(2)
        index = EdgeIndex(torch.zeros(2, 3, dtype=torch.int64, device="cpu"))
        sparse = torch.eye(2, device="cpu").to_sparse()
        return [torch.ones(2), frozen, index, sparse, np.ones(2), [torch.ones(2)], object()]

    for value, twin in zip(make(), make(), strict=True):
        assert fingerprint(value) == fingerprint(value)
        assert fingerprint(value) != fingerprint(twin)


def test_an_array_is_freed_and_not_taken_for_a_later_one():
    array = np.ones(3)
    before, reference = fingerprint(array), weakref.ref(array)
    del array
    assert reference() is None
    later = [np.ones(3) for _ in range(100)]
    assert all(fingerprint(array) != before for array in later)
