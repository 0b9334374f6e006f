"""The benchmarks' graphs as PyG objects."""

import numpy as np
import torch
from shapes import Shape, generate, skewed_ids
from torch_geometric.data import Data, HeteroData


def homogeneous(shape: Shape) -> Data:
    edge_index, x, y = generate(shape)
    return Data(x=x, y=y, edge_index=edge_index)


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
    return data


def communities(nodes: int = 500_000, groups: int = 10, degree: int = 20) -> Data:
    """Equal blocks of consecutive nodes; 95% of the edges stay inside a block."""
    rng, size = np.random.default_rng(0), nodes // groups
    targets = skewed_ids(nodes, nodes * degree, rng)
    sources = rng.permutation(targets)
    inside = rng.random(len(targets)) < 0.95
    sources[inside] = targets[inside] // size * size + sources[inside] % size
    return Data(x=torch.rand(nodes, 100), edge_index=torch.from_numpy(np.stack([sources, targets])))
