"""Loaders whose states, pickles and batches were recorded with release 0.2.0. Never change one."""

import hashlib
import itertools
from unittest import mock

import numpy as np
import torch
from released.cases import BUYS, edges, graph, seed, shop
from torch_geometric.sampler import NegativeSampling

from pyg_prefetch import LinkNeighborLoader, NeighborLoader, PrefetchLoader


def numbers(count, below):
    """Few distinct ones, so that times have ties."""
    return torch.from_numpy(np.random.RandomState(below).randint(below, size=count))


def timed_graph(edge_count=900):
    data = graph(edge_count)
    data.time, data.edge_time = numbers(60, 12), numbers(edge_count, 30)
    return data


def timed_shop():
    data = shop()
    for store in data.edge_stores:
        store.edge_time = numbers(store.num_edges, 30)
    return data


def nodes(data=None, fanouts=(3, 2), **options):
    data = data or timed_graph()
    return NeighborLoader(data, list(fanouts), batch_size=12, shuffle=True, **options)


def links(data=None, pairs=None, **options):
    data = data or timed_graph()
    pairs = edges(60, 60, 200) if pairs is None else pairs
    options |= {"exclude_seed_edges": False, "true_negatives": False}  # as in that release
    return LinkNeighborLoader(data, [3, 2], pairs, batch_size=40, shuffle=True, **options)


def weighted_negatives():
    weights = numbers(60, 7).float()
    return NegativeSampling("binary", 2, src_weight=weights, dst_weight=weights)


EDGE_TIMES = {"time_attr": "edge_time", "input_time": numbers(60, 31)}
LINK_TIMES = {"edge_label_time": numbers(200, 13)}
LOADERS = {
    "plain": nodes,
    "40,000 edges": lambda: nodes(timed_graph(40_000)),
    "40,000 edges, node times": lambda: nodes(timed_graph(40_000), time_attr="time"),
    "40,000 edges, edge times": lambda: nodes(timed_graph(40_000), **EDGE_TIMES),
    "node times": lambda: nodes(time_attr="time"),
    "edge times": lambda: nodes(**EDGE_TIMES),
    "latest": lambda: nodes(temporal_strategy="last", **EDGE_TIMES),
    "disjoint": lambda: nodes(disjoint=True),
    "weighted": lambda: nodes(weight_attr="edge_weight"),
    "weighted, wide": lambda: nodes(timed_graph(9000), [150], weight_attr="edge_weight"),
    "weighted, replace": lambda: nodes(weight_attr="edge_weight", replace=True),
    "weighted times": lambda: nodes(weight_attr="edge_weight", **EDGE_TIMES),
    "induced": lambda: nodes(subgraph_type="induced"),
    "hetero induced": lambda: nodes(shop(), input_nodes="user", subgraph_type="induced"),
    "disjoint links": lambda: links(disjoint=True, neg_sampling=NegativeSampling("binary", 0.5)),
    "weighted negatives": lambda: links(neg_sampling=weighted_negatives()),
    "timed links": lambda: links(
        timed_shop(), BUYS, time_attr="edge_time", neg_sampling="triplet", **LINK_TIMES
    ),
    "timed negatives": lambda: links(time_attr="time", neg_sampling="binary", **LINK_TIMES),
    "padded": nodes,
    "padded links": lambda: links(shop(), BUYS, neg_sampling="binary"),
}


def bare(name):
    if name.startswith("40,000"):  # from 32,768 values up, torch's sort is stable everywhere
        return LOADERS[name]()
    # How torch's default sort breaks ties depends on the processor.
    with mock.patch("torch_geometric.sampler.utils.index_sort", lambda ids: ids.sort(stable=True)):
        return LOADERS[name]()


def wrapped(name, device="cpu", **options):
    return PrefetchLoader(bare(name), device, pad=name.startswith("padded"), **options)


def real_ids(batch):
    """The ids of a batch's nodes and edges. How it is padded is no part of a state."""
    for store in batch.stores:
        for name, mask in (("n_id", "pad_node_mask"), ("e_id", "pad_edge_mask")):
            if name in store:
                yield store[name][store[mask]] if mask in store else store[name]


def seed_ids(batch):
    return [store["input_id"] for store in batch.stores if "input_id" in store]


def sequel(loader, cycling=False):
    """Digests of the seeds, and of the nodes and edges, of the next eight batches."""
    seed(99)
    batches = loader.cycle() if cycling else itertools.chain.from_iterable([loader] * 3)
    batches = list(itertools.islice(batches, 8))
    found = {}
    for name, ids_of in (("seeds", seed_ids), ("ids", real_ids)):
        values = [ids.tolist() for batch in batches for ids in ids_of(batch)]
        found[name] = hashlib.sha256(repr(values).encode()).hexdigest()[:16]
    return found
