"""Generated graphs with something to learn, so that the examples need no download."""

import warnings

import torch
import torch.nn.functional as F
from torch_geometric.data import Data

# PyG says this whenever pyg-lib is absent, though the built-in sampler then takes its place.
warnings.filterwarnings("ignore", "Using 'NeighborSampler' without a 'pyg-lib'")


def communities(nodes: int = 4000, classes: int = 8, degree: int = 10) -> Data:
    """A node's features hint at its class, and most of its neighbours share it."""
    generator = torch.Generator().manual_seed(0)
    y = torch.arange(nodes) % classes
    x = F.one_hot(y, 32) + torch.randn(nodes, 32, generator=generator)
    target, source = torch.randint(nodes, (2, nodes * degree), generator=generator)
    alike = torch.rand(len(source), generator=generator) < 0.7
    source = torch.where(alike, source - y[source] + y[target], source)
    is_train = torch.rand(nodes, generator=generator) < 0.25
    edge_index = torch.stack([source, target])
    return Data(x=x, y=y, edge_index=edge_index, train_mask=is_train, test_mask=~is_train)
