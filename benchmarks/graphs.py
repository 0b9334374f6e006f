"""Generates the benchmarks' graphs as PyG objects."""

import tempfile
from typing import Any

import numpy as np
import torch
from shapes import Shape, generate, skewed_ids
from torch_geometric.data import Data, HeteroData, InMemoryDataset


class Joined(InMemoryDataset):
    """An `InMemoryDataset` of the given graphs."""

    def __init__(self, graphs: list[Data]) -> None:
        super().__init__()
        self.data, self.slices = self.collate(graphs)


def reloaded(data: Any) -> Any:
    """Returns a copy of `data` that has been through a file, as PyG's data sets have."""
    with tempfile.TemporaryFile() as file:
        torch.save(data, file)
        file.seek(0)
        return torch.load(file, weights_only=False)


def homogeneous(shape: Shape) -> Data:
    """Returns a graph of the given size, with features and labels."""
    edge_index, x, y = generate(shape)
    return reloaded(Data(x=x, y=y, edge_index=edge_index))


def molecules(count: int, nodes: int = 25) -> list[Data]:
    """Returns `count` graphs of about `nodes` nodes, each with twice as many edges as nodes."""
    sizes = np.random.default_rng(0).integers(nodes * 3 // 5, nodes * 7 // 5 + 1, count).tolist()
    return [
        Data(
            x=torch.rand(size, 9),
            edge_index=torch.randint(size, (2, 2 * size)),
            edge_attr=torch.rand(2 * size, 3),
            y=torch.rand(1),
        )
        for size in sizes
    ]


def database() -> HeteroData:
    """Returns a graph like RelBench's: 8 tables, 5 million rows, and an edge per foreign key."""
    rows = {"user": 300_000, "post": 400_000, "tag": 2_000, "badge": 498_000}
    rows |= {"comment": 700_000, "vote": 1_500_000, "edit": 1_200_000, "link": 400_000}
    foreign_keys = [("post", "user"), ("post", "tag"), ("badge", "user"), ("link", "post")]
    foreign_keys += [
        (table, parent) for table in ("comment", "vote", "edit") for parent in ("user", "post")
    ]
    rng = np.random.default_rng(0)
    data = HeteroData()
    for table, count in rows.items():
        data[table].x = torch.rand(count, 32)
        if table != "tag":
            data[table].time = torch.from_numpy(np.sort(rng.integers(10**9, size=count)))
    for table, parent in foreign_keys:
        targets = rng.permutation(skewed_ids(rows[parent], rows[table], rng))
        index = torch.from_numpy(np.stack([np.arange(rows[table]), targets]))
        data[table, f"has_{parent}", parent].edge_index = index
        data[parent, f"rev_has_{parent}", table].edge_index = index.flip(0)
    return reloaded(data)


def mag() -> HeteroData:
    """Returns a graph like ogbn-mag, with reverse edges and 128 features for every node type."""
    nodes = {"paper": 736_389, "author": 1_134_649, "institution": 8_740, "field": 59_965}
    edges = {
        ("author", "affiliated_with", "institution"): 1_043_998,
        ("author", "writes", "paper"): 7_145_660,
        ("paper", "cites", "paper"): 5_416_271,
        ("paper", "has_topic", "field"): 7_505_078,
    }
    rng = np.random.default_rng(0)
    data = HeteroData()
    for node_type, count in nodes.items():
        data[node_type].x = torch.rand(count, 128)
    data["paper"].y = torch.randint(349, (nodes["paper"],))
    for (src, relation, dst), count in edges.items():
        sources = rng.permutation(skewed_ids(nodes[src], count, rng))
        index = torch.from_numpy(np.stack([sources, skewed_ids(nodes[dst], count, rng)]))
        if src == dst:
            data[src, relation, dst].edge_index = torch.cat([index, index.flip(0)], dim=1)
        else:
            data[src, relation, dst].edge_index = index
            data[dst, f"rev_{relation}", src].edge_index = index.flip(0)
    return reloaded(data)


def communities(nodes: int = 500_000, groups: int = 10, degree: int = 20) -> Data:
    """Returns a graph of equal blocks of consecutive nodes; 95% of edges stay in their block."""
    rng = np.random.default_rng(0)
    block_size = nodes // groups
    targets = skewed_ids(nodes, nodes * degree, rng)
    sources = rng.permutation(targets)
    inside = rng.random(len(targets)) < 0.95
    block_starts = targets[inside] // block_size * block_size
    sources[inside] = block_starts + sources[inside] % block_size
    return Data(x=torch.rand(nodes, 100), edge_index=torch.from_numpy(np.stack([sources, targets])))
