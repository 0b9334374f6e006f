"""The six promises of CONTRIBUTING.md, for each loader class and each option of ours.

The fixture `device` checks the second: it fails on any race that the simulator finds.
"""

import gc
import itertools
import threading

import pytest
import simacc
import torch
from support import graph, hetero_graph, our_threads, read, same, seeded, through_a_file
from torch_geometric import loader as pyg

import pyg_prefetch as ours
from pyg_prefetch import PrefetchLoader

pytestmark = pytest.mark.usefixtures("host_engine_on_the_simulator")


def small_graphs():
    return [graph(3 + i % 4, 5 + i % 3, seed=i) for i in range(20)]


def links(**options):
    return ours.LinkNeighborLoader(
        graph(40, 300), [3], neg_sampling="binary", batch_size=60, shuffle=True, **options
    )


def recent_neighbours():
    data = graph(time=torch.arange(200) % 17)
    return ours.NeighborLoader(data, [3], time_attr="time", time_window=5, batch_size=40)


def clusters():
    pytest.importorskip("pymetis")
    return pyg.ClusterLoader(ours.ClusterData(graph(), 10, log=False), batch_size=2, shuffle=True)


def patched():
    with ours.patch_pyg():
        return pyg.NeighborLoader(graph(), [3], batch_size=40, shuffle=True)


# Each gives an epoch of five batches.
LOADERS = {
    "small graphs": lambda: pyg.DataLoader(small_graphs(), 4, shuffle=True),
    "packed": lambda: pyg.DataLoader(ours.pack(small_graphs(), log=False), 4, shuffle=True),
    "packed, padded": lambda: LOADERS["packed"](),
    "exclude_seed_edges": lambda: links(exclude_seed_edges=True),
    "true_negatives": lambda: links(true_negatives=True),
    "both link options, padded": lambda: links(exclude_seed_edges=True, true_negatives=True),
    "time_window": recent_neighbours,
    "GraphSAINT by node": lambda: ours.GraphSAINTNodeSampler(graph(), 40, 5),
    "GraphSAINT by edge": lambda: ours.GraphSAINTEdgeSampler(graph(), 20, 5),
    "GraphSAINT by walk": lambda: ours.GraphSAINTRandomWalkSampler(graph(), 15, 2, 5),
    "ShaDow": lambda: ours.ShaDowKHopSampler(graph(), 2, 2, batch_size=40, shuffle=True),
    "HGT": lambda: ours.HGTLoader(hetero_graph(), [8], "paper", batch_size=24, shuffle=True),
    "Cluster-GCN": clusters,
    "patch_pyg": patched,
}
each_loader = pytest.mark.parametrize("name", LOADERS)


def wrapped(name, device, **options):
    return PrefetchLoader(LOADERS[name](), device, pad=name.endswith("padded"), **options)


@each_loader
def test_batches_are_the_same_for_any_threads_and_device(device, name):
    expected = seeded(wrapped(name, "cpu", num_threads=0))
    assert len(expected[0]) == 5
    assert same(seeded(wrapped(name, device, num_threads=6, depth=3), device), expected)


@each_loader
def test_the_users_graphs_are_left_as_they_were(device, name):
    loader = wrapped(name, device, num_threads=6)
    holder = getattr(loader, "cluster_data", loader)
    graphs = [holder.data] if hasattr(holder, "data") else holder.dataset
    before = read(graphs)
    read(loader, device)
    assert same(read(graphs), before)


@each_loader
def test_a_transform_runs_on_the_users_thread(device, name):
    threads = []

    def note_thread(batch):
        threads.append(threading.current_thread())
        return batch

    list(wrapped(name, device, num_threads=6, transform=note_thread))
    assert threads == [threading.current_thread()] * 5


@pytest.mark.parametrize("name", [name for name in LOADERS if name != "Cluster-GCN"])
def test_a_state_resumes_to_the_same_batches(device, name):
    first, second = wrapped(name, device, num_threads=6), wrapped(name, "cpu", num_threads=0)
    batches = iter(first)
    next(batches), next(batches)
    second.load_state_dict(through_a_file(first.state_dict()))
    rest = read(batches, device)
    assert len(rest) == 3
    assert same(read(second), rest)


@each_loader
def test_no_thread_outlives_a_break(device, name):
    loader = wrapped(name, device, num_threads=6, background=True)
    for _ in loader:
        assert our_threads()
        break
    assert not our_threads()


@each_loader
def test_device_memory_stays_at_a_few_batches(sim, name):
    loader = wrapped(name, sim, num_threads=6, depth=2)
    gc.collect()  # what earlier tests have left must not be freed meanwhile
    before = simacc.live_bytes()["device"]
    batches = itertools.islice(loader.cycle(), 60)
    peak = max(simacc.live_bytes()["device"] for _ in batches) - before
    batch_bytes = loader.stats.bytes_sent / loader.stats.batches
    assert 0 < peak < 8 * batch_bytes
