"""A part of an `OnDiskDataset` gives its own graphs, where PyG gives the file's first ones."""

import multiprocessing
import os

import pytest
import torch
from torch.utils.data import ConcatDataset, StackDataset, Subset
from torch_geometric.data import Batch, Data, OnDiskDataset
from torch_geometric.loader import DataLoader

from pyg_prefetch import PrefetchLoader, pack

# An open database cannot be pickled for a worker.
needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
FORKED = {"num_workers": 1, "multiprocessing_context": "fork"}

PARTS = {
    "whole": (lambda d: d, list(range(10))),
    "slice": (lambda d: d[6:], [6, 7, 8, 9]),
    "reversed": (lambda d: d[list(range(9, -1, -1))], list(range(9, -1, -1))),
    "mask": (lambda d: d.index_select(torch.arange(10) % 4 == 1), [1, 5, 9]),
    "slice of a slice": (lambda d: d[2:][::3], [2, 5, 8]),
    "subsets": (lambda d: Subset(Subset(d[4:], [5, 0, 3]), [2, 0]), [7, 9]),
    "concatenated": (lambda d: ConcatDataset([d[8:], Subset(d[3:], [1])]), [8, 9, 4]),
}


@pytest.fixture
def on_disk(tmp_path):
    dataset = OnDiskDataset(str(tmp_path))
    dataset.extend([Data(x=torch.ones(2, 1), y=torch.tensor([i])) for i in range(10)])
    yield dataset
    dataset.close()


def labels(batches):
    return [label for batch in batches for label in batch.y.tolist()]


def plain_loader(dataset, loader_class=torch.utils.data.DataLoader):
    return loader_class(dataset, 3, collate_fn=Batch.from_data_list)


@pytest.mark.parametrize("part", PARTS)
def test_a_part_gives_its_own_graphs(device, on_disk, part):
    take, expected = PARTS[part]
    dataset = take(on_disk)
    before = dict(vars(dataset))
    assert pack(dataset, log=False).y.tolist() == expected
    for loader in (DataLoader(dataset, 3), plain_loader(dataset)):
        assert labels(PrefetchLoader(loader, device)) == expected
        assert loader.dataset is dataset
    padded = PrefetchLoader(DataLoader(dataset, 3), "cpu", pad=True)
    assert torch.cat([batch.y[batch.pad_graph_mask] for batch in padded]).tolist() == expected
    assert vars(dataset).keys() == before.keys()


def test_a_shuffled_data_set_keeps_its_order_and_its_transform(on_disk):
    on_disk.transform = lambda graph: graph.update({"y": graph.y + 100})
    shuffled, order = on_disk.shuffle(return_perm=True)
    assert labels(PrefetchLoader(DataLoader(shuffled, 4), "cpu")) == (order + 100).tolist()


def test_parts_may_be_stacked(on_disk):
    ((left, right),) = PrefetchLoader(DataLoader(StackDataset(on_disk[8:], on_disk[3:5]), 2), "cpu")
    assert (left.y.tolist(), right.y.tolist()) == ([8, 9], [3, 4])


@needs_fork
@pytest.mark.parametrize("persistent", [False, True])
def test_workers_read_the_parts_own_graphs(on_disk, persistent):
    part = on_disk[6:]
    part.transform = lambda graph: graph.update({"process": os.getpid()})
    loader = DataLoader(part, 4, persistent_workers=persistent, **FORKED)
    with PrefetchLoader(loader, "cpu") as wrapped:
        (first,), (second,) = wrapped, wrapped
    assert labels([first, second]) == [6, 7, 8, 9] * 2
    assert torch.equal(first.process, second.process) == persistent


def test_packs_workers_read_the_parts_own_graphs(on_disk):
    if multiprocessing.get_start_method() != "fork":
        pytest.skip("needs fork")
    assert pack(on_disk[6:], num_workers=1, log=False).y.tolist() == [6, 7, 8, 9]


def test_a_loader_that_keeps_its_own_position_is_refused(on_disk):
    class Stateful(torch.utils.data.DataLoader):
        state_dict = load_state_dict = dict

    with pytest.raises(ValueError, match=r"OnDiskDataset.*Subset"):
        list(PrefetchLoader(plain_loader(on_disk[6:], Stateful), "cpu"))
    assert labels(PrefetchLoader(plain_loader(Subset(on_disk, [6, 7]), Stateful), "cpu")) == [6, 7]
