"""Small graphs of many forms, and data sets that hold them."""

import random
import threading

import numpy as np
import torch
from support import snapshot
from torch_geometric.data import Batch, Data, Dataset, HeteroData, InMemoryDataset


class Graphs(InMemoryDataset):
    def __init__(self, graphs, transform=None):
        super().__init__(transform=transform)
        self.data, self.slices = self.collate(graphs)


class OwnDataset(Dataset):
    """A user's class over a list, which notes each item that is read."""

    def __init__(self, items, transform=None):
        super().__init__(transform=transform)
        self.items, self.reads = items, []

    def len(self):
        return len(self.items)

    def get(self, index):
        self.reads.append(index)
        return self.items[index]


def with_noise(graph):
    """A random transform that draws from two global RNGs."""
    graph = graph.clone()
    graph.noise = torch.rand(1) + random.random()
    return graph


class Pairs(Data):
    """Its increments depend on the graph."""

    def __inc__(self, key, value, *args, **kwargs):
        assert threading.current_thread() is threading.main_thread()
        if key == "pair_index":
            return torch.tensor([[self.num_nodes], [len(self.other)]])
        return len(self.other) if key == "pick" else super().__inc__(key, value, *args, **kwargs)

    def __cat_dim__(self, key, value, *args, **kwargs):
        return None if key == "summary" else super().__cat_dim__(key, value, *args, **kwargs)


def edges(sources, targets, count):
    return torch.stack([torch.randint(max(n, 1), (count,)) for n in (sources, targets)])


EXTRAS = {
    "y": lambda n, e: torch.randn(1, 2),
    "scalar": lambda n, e: torch.tensor(n),
    "label": lambda n, e: e,
    "score": lambda n, e: n / 3,
    "flag": lambda n, e: n > 2,
    "name": lambda n, e: f"graph {n}",
    "atoms": lambda n, e: list(range(n)),
    "array": lambda n, e: np.arange(e),
    "half": lambda n, e: torch.randn(n, 2, 2).bfloat16(),
    "edge_attr": lambda n, e: torch.randn(e, 3),
    "face": lambda n, e: torch.randint(max(n, 1), (3, e)).int(),
    "root_index": lambda n, e: n // 2,
    "refractive_index": lambda n, e: torch.rand(1),
    "part_batch": lambda n, e: torch.arange(n + 1) // 2,
    "nothing": lambda n, e: torch.ones(n, 0),
    "num_nodes": lambda n, e: n + 1,
}


def make_graph(form, extras, n, e):
    more = {name: EXTRAS[name](n, e) for name in extras if (form, name) != ("hetero", "face")}
    if form == "hetero":
        data = HeteroData()
        data["a"].x, data["b"].pos = torch.randn(n, 2), torch.randn(n + 2, 1)
        data["a", "b"].edge_index, data["b", "b"].edge_index = (
            edges(n, n + 2, e),
            edges(n + 2, 2, 1).int(),
        )
        for i, (name, value) in enumerate(more.items()):
            store = data["a"] if name == "num_nodes" else [data, data["b"], data["a", "b"]][i % 3]
            setattr(
                store,
                name,
                value
                if (name, i % 3) not in (("root_index", 2), ("refractive_index", 2))
                else None,
            )
        return data
    index = edges(n, n, e)
    if form == "pairs":
        own = {
            "other": torch.ones(n + e + 1),
            "pair_index": index,
            "pick": torch.tensor([e]),
            "summary": torch.rand(2),
        }
        return Pairs(x=torch.randn(n, 2), edge_index=index, **own, **more)
    return Data(edge_index=index, **({"x": torch.randn(n, 3)} if form == "plain" else {}), **more)


def molecules(count=12, form="plain", extras=("y", "name")):
    return [make_graph(form, extras, 2 + i % 4, i % 5) for i in range(count)]


def everything(batch, device=None):
    """A snapshot of a batch that includes the private records that `to_data_list` needs."""
    if type(batch) is dict:
        return [[key, everything(part, device)] for key, part in batch.items()]
    if isinstance(batch, list | tuple):
        return [type(batch), *(everything(part, device) for part in batch)]
    if not isinstance(batch, Batch):
        return snapshot(batch, device)
    hidden = [
        {
            k: v
            for k, v in vars(s).items()
            if k in ("_num_nodes", "_slice_dict", "_inc_dict", "_num_graphs")
        }
        for s in batch.stores
    ]
    return [snapshot(batch, device), snapshot(hidden)]


def run(loader, device=None, epochs=2):
    """Every batch of some seeded epochs, and the numbers that the global RNGs give next."""
    torch.manual_seed(0)
    random.seed(0)
    found = [everything(batch, device) for _ in range(epochs) for batch in loader]
    return [found, torch.rand(1), random.random()]
