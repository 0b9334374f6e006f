"""What happens when the user changes the graph after the loader was made."""

import pytest
import torch
from support import graph, needs_pyg_lib, same, seeded
from torch_geometric import loader as pyg

import pyg_prefetch as ours
from pyg_prefetch import PrefetchLoader

LOADERS = {
    "neighbor": lambda data, **more: ours.NeighborLoader(data, [3], batch_size=40, **more),
    "PyG's": lambda data, **more: pyg.NeighborLoader(data, [3], batch_size=40, **more),
    "link": lambda data: ours.LinkNeighborLoader(data, [3], batch_size=300, shuffle=True),
    "saint": lambda data: ours.GraphSAINTNodeSampler(data, 30, num_steps=5),
    "shadow": lambda data: ours.ShaDowKHopSampler(data, 1, 2, batch_size=40),
}
WRITES = {
    "in place": lambda data, name: data[name].add_(1),
    "through a view": lambda data, name: data[name][:].detach().add_(1),
    "replaced": lambda data, name: data.update({name: data[name] + 1}),
    "its data replaced": lambda data, name: setattr(data[name], "data", data[name] + 1),
}
WAYS = {
    "threads": {"num_threads": 3},
    "background": {"num_threads": 2, "background": True},
    "cached": {"num_threads": 2, "feature_cache": 4096},
    "transformed": {"num_threads": 2, "transform": lambda batch: batch},
}


def assert_always_fresh(wrapped, write, name="history"):
    data, seen = wrapped.loader.data, []
    for batch in wrapped:
        seen.append(batch[name].unique().tolist())
        write(data, name)
    assert seen == [[step] for step in range(5)]


def with_history():
    return graph(history=torch.zeros(200, 32), edge_history=torch.zeros(1500), step=torch.zeros(1))


@pytest.mark.usefixtures("host_engine_on_the_simulator")
@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("kind", LOADERS)
def test_what_the_step_writes_is_in_the_next_batch(device, kind, write):
    for name in ("history", "edge_history", "step"):
        wrapped = PrefetchLoader(LOADERS[kind](with_history()), device, num_threads=3)
        assert_always_fresh(wrapped, WRITES[write], name)


@pytest.mark.usefixtures("host_engine_on_the_simulator")
@pytest.mark.parametrize("way", WAYS)
def test_that_holds_with_every_option(device, way):
    wrapped = PrefetchLoader(LOADERS["neighbor"](with_history()), device, **WAYS[way])
    assert_always_fresh(wrapped, WRITES["in place"])


@pytest.mark.parametrize("is_learned", [False, True])
def test_that_holds_with_a_loaders_transform(device, is_learned):
    data = graph(history=torch.zeros(200, 4, requires_grad=is_learned))
    loader = LOADERS["neighbor"](data, transform=lambda batch: batch)
    assert_always_fresh(PrefetchLoader(loader, device, num_threads=3), WRITES["through a view"])


@pytest.mark.usefixtures("triton")
def test_that_holds_on_the_device_engine(gpu):
    data = graph(20, 50, 2, history=torch.zeros(20, 32).pin_memory())
    del data.edge_attr
    loader = ours.NeighborLoader(data, [2], batch_size=4)

    def write(*arguments):
        # The simulator reports a write under a running kernel, even if its rows are then dropped.
        getattr(torch, gpu.type).synchronize(gpu)
        WRITES["in place"](*arguments)

    assert_always_fresh(PrefetchLoader(loader, gpu, engine="device"), write)


def test_an_attribute_that_the_step_adds_or_deletes():
    data = graph()
    batches = iter(PrefetchLoader(LOADERS["neighbor"](data), "cpu", num_threads=3))
    next(batches)
    data.twice = 2 * data.y
    del data.x
    data.num_nodes = 200
    batch = next(batches)
    assert batch.num_nodes == len(batch.n_id)
    assert "x" not in batch
    assert torch.equal(batch.twice, 2 * batch.y)


EDITS = {
    "sorted": lambda data: data.update(data.sort()),
    "cut": lambda data: data.update(data.edge_subgraph(torch.arange(1000))),
    "one end": lambda data: data.edge_index[0, 777].add_(1).remainder_(200),
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("kind", LOADERS)
def test_changed_edges_are_an_error_in_the_next_epoch(kind, edit):
    loader = LOADERS[kind](graph())
    wrapped = PrefetchLoader(loader, "cpu")
    list(wrapped)
    EDITS[edit](loader.data)
    for each in (wrapped,) if kind == "PyG's" else (wrapped, loader):
        with pytest.raises(ValueError, match="new loader"):
            list(each)


@pytest.mark.parametrize("argument", ["time_attr", "weight_attr"])
@pytest.mark.parametrize("kind", ["neighbor", pytest.param("PyG's", marks=needs_pyg_lib)])
def test_changed_times_and_weights_are_an_error_too(kind, argument):
    data = graph(amount=torch.arange(200 if argument == "time_attr" else 1500))
    data.amount = data.amount if argument == "time_attr" else data.amount.float()
    wrapped = PrefetchLoader(LOADERS[kind](data, **{argument: "amount"}), "cpu")
    list(wrapped)
    data.amount[77] += 1
    with pytest.raises(ValueError, match="'amount'"):
        list(wrapped)


@pytest.mark.parametrize("kind", ["neighbor", "link", "saint", "shadow"])
def test_an_equal_copy_of_the_edges_is_no_change(kind):
    loader = LOADERS[kind](graph())
    expected = seeded(loader)
    loader.data.edge_index = loader.data.edge_index.clone()
    assert same(seeded(loader), expected)


def test_a_patched_loader_notices_too():
    with ours.patch_pyg():
        loader = LOADERS["PyG's"](graph())
    EDITS["sorted"](loader.data)
    with pytest.raises(ValueError, match="new loader"):
        list(loader)


@needs_pyg_lib
def test_times_that_changed_before_the_loader_was_wrapped():
    loader = LOADERS["PyG's"](graph(time=torch.arange(200)), time_attr="time")
    loader.data.time = loader.data.time.flip(0)
    with pytest.raises(ValueError, match="'time'"):
        list(PrefetchLoader(loader, "cpu"))


@needs_pyg_lib
def test_edited_weights_are_noticed_beside_an_equal_attribute():
    data = graph(w=torch.ones(1500), other=torch.ones(1500))
    list(wrapped := PrefetchLoader(LOADERS["PyG's"](data, weight_attr="w"), "cpu"))
    data.w[:100] = 0
    with pytest.raises(ValueError, match="'w'"):
        list(wrapped)


@pytest.mark.parametrize("kind", ["neighbor", "PyG's"])
def test_a_sampler_may_have_only_the_training_edges(kind):
    data = graph().update({"edge_attr": None})
    sampler = ours.NeighborSampler(data.edge_subgraph(torch.arange(100)), [3])
    wrapped = PrefetchLoader(LOADERS[kind](data, neighbor_sampler=sampler), "cpu")
    for _ in range(2):
        assert all(batch.e_id.max() < 100 for batch in wrapped)
        data.apply(torch.clone)


def test_deleted_edges_are_no_change():
    loader = LOADERS["neighbor"](graph())
    expected = [batch.edge_attr for batch in seeded_batches(loader)]
    del loader.data.edge_index
    assert same([batch.edge_attr for batch in seeded_batches(loader)], expected)


def seeded_batches(loader):
    torch.manual_seed(0)
    return list(PrefetchLoader(loader, "cpu"))


@pytest.mark.parametrize("kind", LOADERS)
def test_the_loader_keeps_the_users_own_graph(kind):
    loader = LOADERS[kind](data := graph())
    data.y = torch.full((200,), 7)
    assert next(iter(PrefetchLoader(loader, "cpu"))).y.unique().tolist() == [7]
