"""Loaders whose states, pickles and batches were recorded with a release. Never change one."""

import hashlib
import itertools
import random
from unittest import mock

import numpy as np
import torch
from torch.utils.data import DistributedSampler, WeightedRandomSampler
from torch_geometric.data import Data, HeteroData
from torch_geometric.loader import LinkNeighborLoader, NeighborLoader
from torch_geometric.sampler import NegativeSampling

from pyg_prefetch import NeighborSampler, PrefetchLoader

BUYS = ("user", "buys", "item")


def edges(sources, targets, count):
    """Skewed, so that every way of picking neighbours is used."""
    rng = np.random.RandomState(count)
    ends = rng.randint(sources, size=count), (rng.rand(count) ** 4 * targets).astype(np.int64)
    return torch.from_numpy(np.stack(ends))


def graph(count=900):
    x, weight = torch.arange(180.0).view(60, 3), torch.arange(float(count))
    return Data(x=x, edge_index=edges(60, 60, count), edge_weight=weight)


def shop():
    data = HeteroData()
    data["user"].x, data["item"].x = torch.arange(120.0).view(60, 2), torch.arange(25)
    data[BUYS].edge_index = edges(60, 25, 200)
    data["item", "sold_to", "user"].edge_index = edges(25, 60, 300)
    data["user", "knows", "user"].edge_index = edges(60, 60, 150)
    return data


class Drawing:
    """Draws each batch when it is asked for, from all three global generators."""

    def __init__(self, quiet=0):
        self.quiet = quiet

    def __iter__(self):
        yield from ([i, i + 1] for i in range(self.quiet))
        for _ in range(5 - self.quiet):
            yield [int(torch.randint(60, ())), random.randrange(60), int(np.random.randint(60))]


def nodes(fanout=(3, 2), data=None, **options):
    if "batch_sampler" not in options:
        options = {"batch_size": 12, "shuffle": "sampler" not in options, **options}
    return NeighborLoader(data or graph(), list(fanout), **options)


def links(data, pairs, negatives):
    return LinkNeighborLoader(
        data, [3, 2], pairs, neg_sampling=negatives, batch_size=40, shuffle=True
    )


def stateful():
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(range(10), 2, shuffle=True)


LOADERS = {
    "node": nodes,
    "replace": lambda: nodes(replace=True),
    "wide": lambda: nodes([50, -1]),
    "hub": lambda: nodes([5], graph(200_000)),
    "bidirectional": lambda: nodes(subgraph_type="bidirectional"),
    "generator": lambda: nodes(generator=torch.Generator().manual_seed(1)),
    "distributed": lambda: nodes(batch_size=6, sampler=DistributedSampler(range(60), 2, 1)),
    "weighted-order": lambda: nodes(sampler=WeightedRandomSampler(torch.arange(60.0), 60)),
    "drawing": lambda: nodes(batch_sampler=Drawing()),
    "drawing-late": lambda: nodes(batch_sampler=Drawing(quiet=2)),
    "workers": lambda: nodes(num_workers=1),
    "own-sampler": lambda: nodes(neighbor_sampler=NeighborSampler(graph(), [3, 2])),
    "hetero": lambda: nodes(data=shop(), input_nodes="user"),
    "link": lambda: links(graph(), edges(60, 60, 200), "binary"),
    "hetero-link": lambda: links(shop(), BUYS, NegativeSampling("triplet", 2)),
    "stateful": stateful,
}
MOMENTS = ("start", "middle", "last batch", "end", "cycling")  # of epochs with five batches


def wrapped(name, device="cpu", **options):
    torch.manual_seed(1)  # torchdata draws when its loader is built
    fast = None if name == "stateful" else True
    # How torch's default sort breaks ties depends on the processor.
    with mock.patch("torch_geometric.sampler.utils.index_sort", lambda ids: ids.sort(stable=True)):
        return PrefetchLoader(LOADERS[name](), device, fast_sampling=fast, **options)


def seed(number):
    for generator in (random, np.random):
        generator.seed(number)
    torch.manual_seed(number)


def state_at(loader, moment):
    seed(0)
    steps = {"start": 0, "middle": 2, "last batch": 5, "end": 6, "cycling": 7}[moment]
    if steps:
        batches = loader.cycle() if moment == "cycling" else iter(loader)
        list(itertools.islice(batches, steps))
    return loader.state_dict()


def digest(batches):
    found = hashlib.sha256()
    for batch in list(batches):
        for store in getattr(batch, "stores", [{"batch": batch}]):
            for name, value in store.items():
                plain = (value.dtype, value.tolist()) if torch.is_tensor(value) else value
                found.update(repr((name, plain)).encode())
    return found.hexdigest()[:16]


def sequel(loader, cycling=False):
    """A digest of the next eight batches, which reach into another epoch."""
    seed(99)
    batches = loader.cycle() if cycling else itertools.chain.from_iterable([loader] * 3)
    return digest(itertools.islice(batches, 8))
