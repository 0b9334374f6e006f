"""Ids that fit each graph, but not their batch, become int64 and point to the right nodes."""

import threading

import pytest
import torch
from small_graphs import Graphs, OwnDataset, run
from support import same
from torch_geometric.data import Batch, Data, HeteroData
from torch_geometric.loader import DataLoader

from pyg_prefetch import PrefetchLoader, pack

NODES = {torch.uint8: 100, torch.int8: 50, torch.int16: 10_000}


def graph(dtype, nodes):
    return Data(x=torch.ones(nodes, 1), edge_index=torch.tensor([[0], [nodes - 1]], dtype=dtype))


def true_edges(nodes, count=4):
    return [[nodes * i for i in range(count)], [nodes * (i + 1) - 1 for i in range(count)]]


def with_a_dict(graphs):
    return [each.clone().update({"more": {"a": torch.ones(1)}}) for each in graphs]


ROUTES = {
    "list": lambda graphs: DataLoader(graphs, 4),
    "storage": lambda graphs: DataLoader(Graphs(graphs), 4),
    "packed": lambda graphs: DataLoader(pack(graphs, log=False), 4),
    "in place of workers": lambda graphs: DataLoader(graphs, 4, num_workers=1),
    "joined by PyG": lambda graphs: DataLoader(with_a_dict(graphs), 4),
    "workers": lambda graphs: DataLoader(OwnDataset(graphs), 4, num_workers=1),
    "own collate_fn": lambda graphs: torch.utils.data.DataLoader(
        graphs, 4, collate_fn=Batch.from_data_list
    ),
}


@pytest.mark.parametrize("dtype", NODES, ids=str)
@pytest.mark.parametrize("route", ROUTES)
def test_ids_that_would_wrap_round_are_widened(device, route, dtype):
    nodes = NODES[dtype]
    loader = PrefetchLoader(ROUTES[route]([graph(dtype, nodes)] * 10), device)
    *full, short = (batch.cpu() for batch in list(loader))
    for batch in full:
        assert (batch.edge_index.dtype, batch.edge_index.tolist()) == (
            torch.int64,
            true_edges(nodes),
        )
        assert [each.edge_index.tolist() for each in batch.to_data_list()] == [
            [[0], [nodes - 1]]
        ] * 4
    assert (short.edge_index.dtype, short.edge_index.tolist()) == (dtype, true_edges(nodes, 2))


@pytest.mark.parametrize("route", ROUTES)
def test_ids_that_fit_stay_as_pyg_gives_them(route):
    loader = ROUTES[route]([graph(torch.uint8, 64)] * 8)
    assert same(run(PrefetchLoader(loader, "cpu"), epochs=1), run(loader, epochs=1))


class Vast(Data):
    def __inc__(self, *args):
        return 2**30


@pytest.mark.parametrize("route", ["list", "storage", "workers"])
def test_int32_is_widened_too(route):
    graphs = [Vast(pick=torch.tensor([5], dtype=torch.int32))] * 4
    (batch,) = PrefetchLoader(ROUTES[route](graphs), "cpu")
    assert batch.pick.tolist() == [5 + i * 2**30 for i in range(4)]


@pytest.mark.parametrize("route", ["list", "in place of workers", "joined by PyG"])
@pytest.mark.parametrize("wider", [torch.int16, torch.int64], ids=str)
@pytest.mark.parametrize("position", [0, 1])
def test_the_graphs_may_differ_in_dtype(route, wider, position):
    graphs = [graph(wider if i % 4 == position else torch.uint8, 100) for i in range(8)]
    batches = list(PrefetchLoader(ROUTES[route](graphs), "cpu"))
    assert [batch.edge_index.tolist() for batch in batches] == [true_edges(100)] * 2
    assert graphs[3].edge_index.dtype == torch.uint8


@pytest.mark.parametrize("route", ["list", "storage", "in place of workers", "workers"])
def test_each_end_of_an_edge_type_has_its_own_offset(route):
    data = HeteroData()
    data["a"].x, data["b"].x = torch.ones(2, 1), torch.ones(100, 1)
    data["a", "b"].edge_index = torch.tensor([[1], [99]], dtype=torch.uint8)
    for batch in PrefetchLoader(ROUTES[route]([data] * 8), "cpu"):
        assert batch["a", "b"].edge_index.tolist() == [[1, 3, 5, 7], [99, 199, 299, 399]]


@pytest.mark.parametrize("route", ["list", "workers"])
def test_graphs_and_ids_may_lie_in_containers(route):
    data = graph(torch.uint8, 100)
    data.hop_index, data.more = [data.edge_index], {"edge_index": data.edge_index}
    ((batch, named),) = PrefetchLoader(ROUTES[route]([(data, {"view": data})] * 4), "cpu")
    found = batch.hop_index[0], batch.more["edge_index"], named["view"].edge_index
    assert [ids.tolist() for ids in found] == [true_edges(100)] * 3


@pytest.mark.parametrize("columns", [[3, 2, 1, 0], [3, 0]])
def test_ids_that_were_edited_after_joining_are_left_alone(columns):
    def collate(graphs):
        batch = Batch.from_data_list(graphs)
        return batch.update({"edge_index": batch.edge_index[:, columns]})

    loader = torch.utils.data.DataLoader([graph(torch.uint8, 50)] * 4, 4, collate_fn=collate)
    assert same(run(PrefetchLoader(loader, "cpu")), run(loader))


@pytest.mark.parametrize(
    ("nodes", "dtype"), [(10, torch.uint8), (64, torch.int64), (100, torch.int64)]
)
def test_padding_fits_and_all_batches_have_one_dtype(nodes, dtype):
    loader = PrefetchLoader(DataLoader([graph(torch.uint8, nodes)] * 6, 4), "cpu", pad=True)
    for batch, real in zip(loader, (4, 2), strict=True):
        assert batch.edge_index.dtype == dtype
        assert batch.edge_index[:, batch.pad_edge_mask].tolist() == true_edges(nodes, real)
        assert not batch.pad_node_mask[batch.edge_index[:, ~batch.pad_edge_mask].long()].any()


class OnlyOnTheMainThread(Data):
    def __cat_dim__(self, *args, **kwargs):
        assert threading.current_thread() is threading.main_thread()
        return super().__cat_dim__(*args, **kwargs)


def test_widening_on_a_thread_runs_no_code_of_the_users():
    edge_index = torch.tensor([[0], [29_999]], dtype=torch.int16)
    graphs = [OnlyOnTheMainThread(x=torch.rand(30_000, 8), edge_index=edge_index)] * 4
    loader = PrefetchLoader(DataLoader(graphs, 2, num_workers=1), "cpu", num_threads=1)
    assert [batch.edge_index.tolist() for batch in loader] == [[[0, 30_000], [29_999, 59_999]]] * 2
    assert (loader.stats.path, loader.stats.reason) == ("collate", "")
