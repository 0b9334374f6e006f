"""Generated graphs with something to learn, so that the examples need no download."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.data import Data, HeteroData

RATES = ("user", "rates", "movie")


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


def ratings(users: int = 500, movies: int = 200, count: int = 12_000) -> HeteroData:
    """Users mostly watch one genre, and rate it higher. Only their past ratings show which."""
    generator, data = torch.Generator().manual_seed(0), HeteroData()
    user, movie = (torch.randint(n, (count,), generator=generator) for n in (users, movies))
    is_chosen = torch.rand(count, generator=generator) < 0.7
    movie = torch.where(is_chosen, movie - movie % 8 + user % 8, movie)
    data["user"].x = torch.ones(users, 1)
    data["movie"].x = F.one_hot(torch.arange(movies) % 8).float()
    noise = 0.3 * torch.randn(count, generator=generator)
    data[RATES].rating = 2 + 2 * (user % 8 == movie % 8) + noise
    data[RATES].edge_index = torch.stack([user, movie])
    data["movie", "rev_rates", "user"].edge_index = torch.stack([movie, user])
    for store in data.edge_stores:
        store.edge_time = torch.arange(count)
    return data


def mean_roc_auc(scores: Tensor, labels: Tensor) -> float:
    """Over the columns. Where most labels are 0, accuracy would reward saying nothing."""
    ranks = scores.argsort(dim=0).argsort(dim=0).double() + 1
    positives, negatives = labels.sum(dim=0).double(), (1 - labels).sum(dim=0).double()
    wins = (ranks * labels).sum(dim=0) - positives * (positives + 1) / 2
    return float((wins / (positives * negatives)).nanmean())
