"""Each tensor of a batch has its own storage and its own values."""

import io

import numpy as np
import pytest
import simacc
import torch
from support import WRITES, Source, graph, hetero_graph, numbers, read, same, snapshot
from torch.utils.data import DataLoader as TorchLoader
from torch_geometric import EdgeIndex
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader

import pyg_prefetch as pp
from pyg_prefetch import LinkNeighborLoader, NeighborLoader, PrefetchLoader

BOTH = pytest.mark.parametrize("background", [False, True])


def tensors_of(batch):
    values = (value for store in batch.stores for value in store.values())
    return list({id(value): value for value in values if torch.is_tensor(value)}.values())


def assert_own_storage(tensors):
    storages = [tensor.untyped_storage() for tensor in tensors if tensor.numel()]
    assert [each.nbytes() for each in storages] == [t.nbytes for t in tensors if t.numel()]
    assert len({each.data_ptr() for each in storages}) == len(storages)


def links(data, mode, **options):
    negatives = {"mode": mode, "amount": 2}
    return LinkNeighborLoader(data, [2], batch_size=8, neg_sampling=negatives, **options)


TIMES = {"time_attr": "time", "edge_label_time": torch.full((1500,), 300)}
LOADERS = {
    "nodes": lambda: NeighborLoader(graph(), [3, 2], batch_size=8, shuffle=True),
    "disjoint": lambda: NeighborLoader(graph(), [3], batch_size=8, disjoint=True),
    "hetero": lambda: NeighborLoader(hetero_graph(), [2], "paper", batch_size=8),
    "binary": lambda: links(graph(), "binary"),
    "triplet": lambda: links(graph(), "triplet"),
    "hetero triplet": lambda: links(hetero_graph(), "triplet", edge_label_index=WRITES),
    "excluded": lambda: links(graph(), "binary", exclude_seed_edges=True),
    "timed": lambda: links(graph(time=torch.arange(200)), "triplet", **TIMES),
    "induced": lambda: NeighborLoader(graph(), [3], batch_size=8, subgraph_type="induced"),
    "both ways": lambda: NeighborLoader(graph(), [3], batch_size=8, subgraph_type="bidirectional"),
    "walks": lambda: pp.GraphSAINTRandomWalkSampler(graph(), 9, 2, 3, 2, log=False),
    "packed": lambda: DataLoader(pp.pack([graph(9, 20)] * 12, log=False), 4),
    "saint": lambda: pp.GraphSAINTNodeSampler(graph(), 20, 3, 2, log=False),
    "shadow": lambda: pp.ShaDowKHopSampler(graph(), 2, 3, batch_size=8),
    "hgt": lambda: pp.HGTLoader(hetero_graph(), [4], "paper", batch_size=8),
    "graphs": lambda: DataLoader([graph(9, 20, seed=i) for i in range(12)], 4),
}


@pytest.mark.parametrize("name", LOADERS)
def test_no_two_tensors_share_a_storage(device, name):
    with PrefetchLoader(LOADERS[name](), device, engine="host") as loader:
        assert_own_storage(tensors_of(next(iter(loader))))


@pytest.mark.parametrize("name", ["nodes", "hetero", "graphs"])
def test_nor_with_padding(device, name):
    with PrefetchLoader(LOADERS[name](), device, engine="host", pad=True) as loader:
        assert_own_storage(tensors_of(next(iter(loader))))


@pytest.mark.parametrize("pad", [False, True])
def test_nor_with_the_device_engine(gpu, triton, pad):
    bare = NeighborLoader(graph().to(gpu), [2], torch.arange(8), batch_size=8)
    (batch,) = PrefetchLoader(bare, gpu, engine="device", pad=pad)
    assert_own_storage(tensors_of(batch))


def test_padding_on_the_device_is_not_freed_while_the_step_reads_it(gpu, triton):
    bare = NeighborLoader(graph().to(gpu), [2], torch.arange(24), batch_size=4)
    loader = PrefetchLoader(bare, gpu, engine="device", pad=True)
    in_padding = [(batch.x.abs().sum(1) * ~batch.pad_node_mask).sum() for batch in loader]
    assert [float(total) for total in in_padding] == [0] * 6


def test_growing_or_saving_one_tensor_leaves_the_others_out(gpu):
    secret = 0x1122334455667788
    ((ids, labels),) = PrefetchLoader([(torch.arange(4), torch.full((4000,), secret))], gpu)
    torch.save(ids, file := io.BytesIO())
    assert secret.to_bytes(8, "little") not in file.getvalue()
    ids.resize_(8).fill_(1)
    assert labels.tolist() == [secret] * 4000


def refilling(buffer, wrap=lambda buffer: {"x": buffer}):
    def generate():
        for number in range(6):
            buffer[:] = number
            yield wrap(buffer)

    return Source(generate)


@BOTH
@pytest.mark.parametrize("size", [4, 300_000])
@pytest.mark.parametrize("place", ["pageable", "pinned", "device", "kept", "numpy"])
def test_refilled_buffer_on_a_gpu(gpu, place, size, background):
    where = {"pinned": {"pin_memory": True}, "device": {"device": gpu}}.get(place, {})
    buffer = np.zeros(size) if place == "numpy" else torch.zeros(size, **where)
    keep = ["x"] if place == "kept" else []
    loader = PrefetchLoader(refilling(buffer), gpu, keep_on_host=keep, background=background)
    assert numbers([batch["x"] for batch in loader]) == list(range(6))


def test_refilled_buffer_on_another_gpu(sim):
    loader = PrefetchLoader(refilling(torch.zeros(4, device=f"{sim}:0")), f"{sim}:1")
    assert numbers(batch["x"] for batch in loader) == list(range(6))


@pytest.mark.parametrize("buffer", [torch.zeros(4), np.zeros(4)], ids=["tensor", "array"])
def test_refilled_buffer_in_the_background(device, buffer):
    source = refilling(buffer, lambda buffer: [Data(x=buffer)])
    batches = list(PrefetchLoader(source, device, background=True))
    assert numbers(batch.x for (batch,) in batches) == list(range(6))


def test_buffer_that_a_collate_fn_refills(device):
    buffer = torch.zeros(4, device=device)
    bare = TorchLoader(range(6), collate_fn=lambda items: buffer.fill_(items[0]))
    assert numbers(list(PrefetchLoader(bare, device, background=True))) == list(range(6))


def test_cloning_keeps_types_and_shared_objects(device):
    x, edges = torch.ones(3, device=device), EdgeIndex([[0, 1], [1, 0]], sort_order="row")
    source = iter([(x, [x], edges.to(device))])
    ((first, (second,), got),) = PrefetchLoader(source, device, background=True)
    assert first is second
    assert first is not x
    assert (type(got), got.sort_order, got.tolist()) == (EdgeIndex, "row", [[0, 1], [1, 0]])


@BOTH
def test_what_cannot_be_refilled_is_not_cloned(device, background):
    x, weight = torch.ones(3, device=device), torch.ones(3, device=device, requires_grad=True)
    assert next(iter(PrefetchLoader([x], device, background=background))) is x
    options = {"background": background, "transform": lambda batch: batch}
    assert next(iter(PrefetchLoader(iter([weight]), device, **options))) is weight


def test_a_collated_batch_is_sent_from_where_it_was_pinned(sim):
    bare = TorchLoader(torch.zeros(4, 50_000), 2, pin_memory=True)
    with simacc.watch() as report:
        numbers(PrefetchLoader(bare, sim))
    assert sum(line.startswith("pin") for line in report.trace) == 2


def add_one_everywhere(batch):
    for store in batch.stores:
        for value in store.values():
            if isinstance(value, torch.Tensor | np.ndarray) and value.dtype != torch.bool:
                value += 1
    return batch


def with_constants(device):
    constants = {"scale": torch.ones(3), "table": np.ones(3), "here": torch.ones(3, device=device)}
    return graph(kept=torch.ones(3), **constants)


def values_of(data):
    return snapshot({key: torch.as_tensor(value) for key, value in data.items()})


@BOTH
@pytest.mark.parametrize("source", ["list", "generator", "nodes", "own transform", "saint"])
def test_transform_in_place_leaves_the_users_data_alone(device, source, background):
    data = with_constants(device)
    before = values_of(data)
    bare = {
        "list": lambda: [data] * 2,
        "generator": lambda: Source(lambda: iter([data] * 2)),
        "nodes": lambda: NeighborLoader(data, [-1], batch_size=100),
        "own transform": lambda: NeighborLoader(data, [-1], batch_size=100, transform=lambda b: b),
        "saint": lambda: pp.GraphSAINTNodeSampler(data, 20, 2, log=False),
    }[source]()
    options = {"keep_on_host": ["kept"], "background": background, "engine": "host"}
    loader = PrefetchLoader(bare, device, transform=add_one_everywhere, **options)
    epochs = []
    for _ in range(2):
        torch.manual_seed(0)
        epochs.append(read(loader))
    assert same(*epochs)
    assert same(values_of(data), before)


def test_transform_in_place_spares_what_the_loaders_own_transform_adds(device):
    extra = torch.ones(3, device=device)
    bare = NeighborLoader(graph(), [2], batch_size=100, transform=lambda _: Data(extra=extra))
    loader = PrefetchLoader(bare, device, transform=add_one_everywhere)
    assert numbers(batch.extra for batch in loader) == [2, 2]


def test_transform_in_place_on_a_batch_that_is_called_for(device):
    data = with_constants(device)
    before = values_of(data)
    batch = PrefetchLoader(NeighborLoader(data, [2]), device, transform=add_one_everywhere)([0])
    assert (batch.scale.tolist(), batch.here.tolist()) == ([2] * 3, [2] * 3)
    assert same(values_of(data), before)


def test_transform_in_place_with_the_device_engine(gpu, triton):
    data = with_constants(gpu)
    data.x, data.edge_attr = data.x.to(gpu), None
    before = values_of(data)
    bare = NeighborLoader(data, [2], torch.arange(8), batch_size=4)
    options = {"engine": "device", "keep_on_host": ["kept"], "transform": add_one_everywhere}
    assert numbers(batch.here for batch in PrefetchLoader(bare, gpu, **options)) == [2, 2]
    assert same(values_of(data), before)
