"""Loaders whose states, pickles and batches were recorded with release 0.3.0. Never change one."""

import itertools
from unittest import mock

import torch
from released.cases import BUYS, Drawing, digest, edges, graph, seed, shop
from released.cases_0_2 import LINK_TIMES, numbers, timed_graph, weighted_negatives
from torch.utils.data import DistributedSampler
from torch_geometric import loader as pyg
from torch_geometric.data import Data
from torch_geometric.sampler import NegativeSampling

import pyg_prefetch as ours
from pyg_prefetch import PrefetchLoader

SOLD = ("item", "sold_to", "user")


def molecules():
    return [
        Data(
            x=torch.arange(2.0 * atoms).view(atoms, 2) + i,
            edge_index=edges(atoms, atoms, 3 + i % 5),
            y=torch.tensor([i]),
            name=f"molecule {i}",
        )
        for i, atoms in enumerate((2 + numbers(60, 6)).tolist())
    ]


def small(dataset=None, **options):
    if "batch_sampler" not in options:
        options = {"batch_size": 12, "shuffle": "sampler" not in options, **options}
    return pyg.DataLoader(dataset or molecules(), **options)


def links(data=None, pairs=None, **options):
    data = data or graph()
    pairs = data.edge_index[:, :200] if pairs is None else pairs
    options = {"exclude_seed_edges": False, "true_negatives": False, **options}
    return ours.LinkNeighborLoader(data, [3, 2], pairs, batch_size=40, shuffle=True, **options)


def given(cls, **options):
    data = graph()
    sampler = ours.NeighborSampler(data, [3, 2])
    return cls(data, [3, 2], neighbor_sampler=sampler, batch_size=12, shuffle=True, **options)


def unchanged(value):
    return value


def stock(**options):
    return pyg.NeighborLoader(graph(), [3, 2], batch_size=12, shuffle=True, **options)


def patched(**options):
    with ours.patch_pyg():
        return stock(**options)


def saint(cls, *arguments, **options):
    return cls(graph(), 8, *arguments, num_steps=5, log=False, **options)


LOADERS = {
    "collate": small,
    "collate, packed": lambda: small(ours.pack(molecules(), log=False)),
    "collate, generator": lambda: small(generator=torch.Generator().manual_seed(1)),
    "collate, distributed": lambda: small(
        batch_size=6, sampler=DistributedSampler(range(60), 2, 1)
    ),
    "collate, drawing": lambda: small(batch_sampler=Drawing()),
    "collate, workers": lambda: small(num_workers=1),
    "collate, persistent": lambda: small(num_workers=1, persistent_workers=True),
    "saint, nodes": lambda: saint(ours.GraphSAINTNodeSampler),
    "saint, edges": lambda: saint(ours.GraphSAINTEdgeSampler),
    "saint, walks": lambda: saint(ours.GraphSAINTRandomWalkSampler, 2),
    "saint, norms": lambda: saint(ours.GraphSAINTRandomWalkSampler, 2, sample_coverage=3),
    "shadow": lambda: ours.ShaDowKHopSampler(graph(), 2, 3, batch_size=12, shuffle=True),
    "shadow, replace": lambda: ours.ShaDowKHopSampler(graph(), 2, 3, replace=True, batch_size=12),
    "hgt": lambda: ours.HGTLoader(shop(), [4, 4], "user", batch_size=12, shuffle=True),
    "excluded": lambda: links(neg_sampling="binary", exclude_seed_edges=True),
    "excluded, disjoint": lambda: links(disjoint=True, exclude_seed_edges=True),
    "excluded, listed": lambda: links(shop(), BUYS, exclude_seed_edges=[BUYS, SOLD]),
    "true negatives": lambda: links(neg_sampling="binary", true_negatives=True),
    "true triplets": lambda: links(
        shop(), BUYS, neg_sampling=NegativeSampling("triplet", 2), true_negatives=True
    ),
    "true weighted": lambda: links(neg_sampling=weighted_negatives(), true_negatives=True),
    "node times": lambda: links(
        timed_graph(), time_attr="time", neg_sampling="binary", true_negatives=True, **LINK_TIMES
    ),
    "window": lambda: links(timed_graph(), time_attr="edge_time", time_window=5, **LINK_TIMES),
    "given sampler": lambda: given(ours.NeighborLoader),
    "given to PyG's class": lambda: given(pyg.NeighborLoader),
    "hook": lambda: given(ours.NeighborLoader, transform_sampler_output=unchanged),
    "patched": patched,
    "patched, workers": lambda: patched(num_workers=1, transform=unchanged),
}


def bare(name):
    seed(1)  # GraphSAINT draws its norms when it is built
    # How torch's default sort breaks ties depends on the processor.
    with mock.patch("torch_geometric.sampler.utils.index_sort", lambda ids: ids.sort(stable=True)):
        return LOADERS[name]()


def wrapped(name, device="cpu", **options):
    return PrefetchLoader(bare(name), device, **options)


def sequel(loader, cycling=False):
    """A digest of the next eight batches, which reach into another epoch."""
    seed(99)
    batches = loader.cycle() if cycling else itertools.chain.from_iterable([loader] * 3)
    return digest(itertools.islice(batches, 8))


def parts(save_dir=None):
    return ours.ClusterData(graph(), 5, save_dir=save_dir, log=False)


def norms(save_dir=None):
    seed(1)
    return saint(ours.GraphSAINTNodeSampler, sample_coverage=3, save_dir=save_dir)
