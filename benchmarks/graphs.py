"""The benchmarks' graphs as PyG objects."""

import tempfile
from typing import Any

import numpy as np
import torch
from shapes import Shape, generate, skewed_ids
from torch_geometric.data import Data, HeteroData, InMemoryDataset


class Joined(InMemoryDataset):
    def __init__(self, graphs: list[Data]) -> None:
        super().__init__()
        self.data, self.slices = self.collate(graphs)


def reloaded(data: Any) -> Any:
    """A copy that has been through a file, as each of PyG's data sets has."""
    with tempfile.TemporaryFile() as file:
        torch.save(data, file)
        file.seek(0)
        return torch.load(file, weights_only=False)


def homogeneous(shape: Shape) -> Data:
    edge_index, x, y = generate(shape)
    return reloaded(Data(x=x, y=y, edge_index=edge_index))


def molecules(count: int, nodes: int = 25) -> list[Data]:
    """Graphs of about `nodes` nodes, with twice as many edges."""
    sizes = np.random.default_rng(0).integers(nodes * 3 // 5, nodes * 7 // 5 + 1, count).tolist()
    return [
        Data(torch.rand(n, 9), torch.randint(n, (2, 2 * n)), torch.rand(2 * n, 3), torch.rand(1))
        for n in sizes
    ]


def database() -> HeteroData:
    """Shaped like a RelBench data set: 8 tables, 5 million rows, and an edge per foreign key."""
    rows = {"user": 300_000, "post": 400_000, "tag": 2_000, "badge": 498_000}
    rows |= {"comment": 700_000, "vote": 1_500_000, "edit": 1_200_000, "link": 400_000}
    keys = [("post", "user"), ("post", "tag"), ("badge", "user"), ("link", "post")]
    keys += [(table, key) for table in ("comment", "vote", "edit") for key in ("user", "post")]
    rng, data = np.random.default_rng(0), HeteroData()
    for table, count in rows.items():
        data[table].x = torch.rand(count, 32)
        if table != "tag":
            data[table].time = torch.from_numpy(np.sort(rng.integers(10**9, size=count)))
    for table, key in keys:
        targets = rng.permutation(skewed_ids(rows[key], rows[table], rng))
        index = torch.from_numpy(np.stack([np.arange(rows[table]), targets]))
        data[table, f"has_{key}", key].edge_index = index
        data[key, f"rev_has_{key}", table].edge_index = index.flip(0)
    return reloaded(data)


def mag() -> HeteroData:
    """The shape of ogbn-mag, with reverse edges and 128 features for every node type."""
    nodes = {"paper": 736_389, "author": 1_134_649, "institution": 8_740, "field": 59_965}
    edges = {
        ("author", "affiliated_with", "institution"): 1_043_998,
        ("author", "writes", "paper"): 7_145_660,
        ("paper", "cites", "paper"): 5_416_271,
        ("paper", "has_topic", "field"): 7_505_078,
    }
    rng, data = np.random.default_rng(0), HeteroData()
    for name, count in nodes.items():
        data[name].x = torch.rand(count, 128)
    data["paper"].y = torch.randint(349, (nodes["paper"],))
    for (src, name, dst), count in edges.items():
        sources = rng.permutation(skewed_ids(nodes[src], count, rng))
        index = torch.from_numpy(np.stack([sources, skewed_ids(nodes[dst], count, rng)]))
        if src == dst:
            data[src, name, dst].edge_index = torch.cat([index, index.flip(0)], dim=1)
        else:
            data[src, name, dst].edge_index = index
            data[dst, f"rev_{name}", src].edge_index = index.flip(0)
    return reloaded(data)


def communities(nodes: int = 500_000, groups: int = 10, degree: int = 20) -> Data:
    """Equal blocks of consecutive nodes; 95% of the edges stay inside a block."""
    rng, size = np.random.default_rng(0), nodes // groups
    targets = skewed_ids(nodes, nodes * degree, rng)
    sources = rng.permutation(targets)
    inside = rng.random(len(targets)) < 0.95
    sources[inside] = targets[inside] // size * size + sources[inside] % size
    return Data(x=torch.rand(nodes, 100), edge_index=torch.from_numpy(np.stack([sources, targets])))
