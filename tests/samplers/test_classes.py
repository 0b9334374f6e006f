"""Our loader classes, bare and wrapped, and calling the wrapper."""

import inspect
import itertools
import pickle
import warnings

import pytest
import torch
from support import WRITES, graph, hetero_graph, read, same, seeded, with_pygs_meaning
from torch_geometric import loader as pyg
from torch_geometric.nn import GraphSAGE

import pyg_prefetch as ours
from pyg_prefetch import PrefetchLoader

CASES = {
    "node": lambda home, **more: home.NeighborLoader(
        graph(), [3, 2], None, None, True, batch_size=50, shuffle=True, **more
    ),
    "link": lambda home, **more: with_pygs_meaning(
        home.LinkNeighborLoader(
            hetero_graph(), [2], WRITES, neg_sampling="binary", batch_size=99, **more
        )
    ),
}


@pytest.mark.parametrize("name", ["NeighborLoader", "LinkNeighborLoader"])
def test_they_are_pygs_classes_with_its_arguments(name):
    mine, theirs = getattr(ours, name), getattr(pyg, name)
    assert issubclass(mine, theirs)
    parameters = inspect.signature(mine).parameters.values()
    added = [each.name for each in parameters if each.kind is each.KEYWORD_ONLY]
    for_links = ["exclude_seed_edges", "true_negatives"] if "Link" in name else []
    assert added == [*for_links, "time_window"]
    shared = [(p.name, p.kind, p.default) for p in parameters if p.name not in added]
    expected = inspect.signature(theirs).parameters.values()
    assert shared == [(p.name, p.kind, p.default) for p in expected]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        loader = mine(graph(), [2], batch_size=500)
        assert same(seeded(pickle.loads(pickle.dumps(loader))), seeded(loader))


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("workers", [0, 1])
def test_changing_the_import_changes_no_batch_and_keeps_the_state(device, case, workers):
    before = PrefetchLoader(CASES[case](pyg, num_workers=workers), device, fast_sampling=True)
    after = PrefetchLoader(CASES[case](ours, num_workers=workers), device)
    assert same(seeded(after, device), seeded(before))
    next(batches := iter(before))
    after.load_state_dict(before.state_dict())
    assert same(read(after), read(batches))


def test_they_work_wherever_pygs_do():
    data, model = graph(), GraphSAGE(8, 4, 2).eval()
    whole = ours.NeighborLoader(data, [-1], batch_size=64)
    torch.testing.assert_close(model.inference(whole), model(data.x, data.edge_index).detach())
    expected = read(whole)
    assert same(read(pyg.CachedLoader(whole)), expected)
    assert same(read(b for b, _ in pyg.ZipLoader([whole, whole], batch_size=64)), expected)
    assert same(read([whole.collate_fn(list(range(64)))]), expected[:1])
    assert same(read(ours.NeighborLoader(data, [-1], batch_size=64, num_workers=1)), expected)


def test_lightning_rebuilds_them():
    tools = pytest.importorskip("lightning.fabric.utilities.data")
    with tools._replace_dunder_methods(torch.utils.data.DataLoader, "dataset"):
        loader = ours.NeighborLoader(graph(), [2], torch.arange(10), batch_size=5)
    (batch,) = clone = tools._update_dataloader(loader, [7, 3])
    assert (type(clone), batch.input_id.tolist()) == (ours.NeighborLoader, [7, 3])


def test_deprecated_directed_means_induced():
    loader = ours.NeighborLoader(graph(), [1], directed=False)
    assert loader.node_sampler.subgraph_type.value == "induced"


@pytest.mark.parametrize("home", [ours, pyg])
@pytest.mark.parametrize("case", CASES)
def test_calling_the_wrapper_gives_that_batch(device, home, case):
    loader = PrefetchLoader(CASES[case](home), device, fast_sampling=True, transform=lambda b: [b])
    next(batches := iter(loader))
    state = loader.state_dict()["state"]["under_way"]["done"], loader.stats.batches
    bare = CASES[case](ours)
    got = seeded(map(loader, [[4, 9], torch.tensor([7])]), device)
    assert same(got, seeded([bare(index)] for index in ([4, 9], [7])))
    assert (loader.state_dict()["state"]["under_way"]["done"], loader.stats.batches) == state
    assert len(list(itertools.islice(batches, 2))) == 2


def test_calling_needs_a_callable_loader(device):
    zipped = PrefetchLoader(pyg.ZipLoader([CASES["node"](ours)] * 2), device)
    assert [batch.n_id[0].item() for batch in zipped([4])] == [4, 4]
    with pytest.raises(TypeError, match="list is not callable"):
        PrefetchLoader([1])([0])


def test_indices_may_be_on_the_device(device):
    def epoch(ids):
        return seeded(PrefetchLoader(ours.NeighborLoader(graph(), [2], batch_sampler=ids), device))

    ids = torch.arange(8).view(2, 4)
    assert same(epoch([list(row) for row in ids.to(device)]), epoch(ids.tolist()))


def test_calls_follow_the_sampler():
    loader = PrefetchLoader(CASES["node"](ours), "cpu")
    assert all(loader([i]).num_edges for i in range(5))
    loader.node_sampler.num_neighbors = [0]
    assert loader([0]).num_edges == 0
