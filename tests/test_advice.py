"""Every remedy that `stats` can print is printed here, and then followed."""

import copy
import os
import threading

import pytest
import torch
from support import graph, numbered
from torch_geometric import loader as pyg

from pyg_prefetch import NeighborLoader, PrefetchLoader, pack

pytestmark = pytest.mark.usefixtures("host_engine_on_the_simulator")


def advice(loader, timer):
    """What `stats` says of an epoch whose time has all gone to `timer`."""
    list(loader)
    stats = copy.copy(loader.stats)
    stats.wait_seconds = stats.epoch_seconds = 999
    setattr(stats, "_start_seconds" if timer == "start" else f"{timer}_seconds", 999)
    return str(stats).splitlines()[-1]


def nodes(data=None, fanout=5, **options):
    return NeighborLoader(data or graph(), [fanout], batch_size=100, **options)


class Recording:
    """A data set of graphs that knows where each was read."""

    def __init__(self):
        self.threads = []

    def __len__(self):
        return 4

    def __getitem__(self, index):
        self.threads.append(threading.current_thread())
        return graph(5, 7, pid=os.getpid())


def pids(loader):
    return {pid for batch in loader for pid in batch.pid.tolist()}


def test_background(device):
    threads = []
    loader = nodes(transform=lambda batch: threads.append(threading.current_thread()) or batch)
    assert advice(PrefetchLoader(loader, device), "source").endswith(": try background=True")
    followed = advice(PrefetchLoader(loader, device, background=True), "source")
    assert threads[-1] is not threading.current_thread()
    assert "try" not in followed


def test_a_data_set_is_never_sent_to_another_thread(device):
    """A database's connection, as in an `OnDiskDataset`, may belong to the thread that made it."""
    loaders = pyg.DataLoader(Recording()), torch.utils.data.DataLoader(Recording(), collate_fn=len)
    for loader in loaders:
        for timer in ("source", "transform"):
            assert "background" not in advice(PrefetchLoader(loader, device), timer)


def test_a_report_has_at_most_one_remedy(device):
    joining = pyg.DataLoader(Recording(), num_workers=1)
    sampling = pyg.NeighborLoader(graph(), [2], batch_size=100, num_workers=1, transform=unchanged)
    for loader in (PrefetchLoader(joining, device), PrefetchLoader(sampling, device)):
        report = f"{advice(loader, 'source')} {loader.stats.reason}"
        assert report.count("try ") + report.count("Pass ") == 1


def test_torchs_loader_is_told_what_would_be_faster():
    loader = PrefetchLoader(torch.utils.data.DataLoader([1]), "cpu")
    assert "PyG's DataLoader" in loader.stats.reason


def test_pack(device):
    dataset = Recording()
    said = advice(PrefetchLoader(pyg.DataLoader(dataset), device), "source")
    assert ("pack(dataset)" in said, "draw no random" in said) == (True, True)
    followed = PrefetchLoader(pyg.DataLoader(pack(dataset, log=False)), device)
    dataset.threads.clear()
    assert ("pack" in advice(followed, "source"), dataset.threads) == (False, [])


def test_workers():
    def loader(**options):
        collate = pyg.DataLoader([]).collate_fn.__call__
        return PrefetchLoader(
            torch.utils.data.DataLoader(Recording(), collate_fn=collate, **options)
        )

    assert "more num_workers" in advice(loader(), "source")
    with_workers = loader(num_workers=1)
    assert "persistent_workers=True" in advice(with_workers, "start")
    assert len({os.getpid(), *pids(with_workers), *pids(with_workers)}) == 3
    persistent = loader(num_workers=1, persistent_workers=True)
    assert len(pids(persistent) | pids(persistent)) == 1


def test_workers_are_not_advised_for_what_they_do_not_run(device):
    for loader in ([1], nodes(transform=lambda batch: batch, num_workers=2)):
        for timer in ("source", "sampling", "start"):
            assert "workers" not in advice(PrefetchLoader(loader, device), timer)


@pytest.mark.parametrize("timer", ["sampling", "gathering"])
def test_more_threads_while_there_are_cores(device, monkeypatch, timer):
    monkeypatch.setattr("pyg_prefetch._prefetch.cores.usable_cores", lambda: 4)
    few, many = (PrefetchLoader(nodes(), device, num_threads=count) for count in (2, 4))
    assert ["more num_threads" in advice(each, timer) for each in (few, many)] == [
        True,
        False,
    ]
    assert many.stats.threads == 4


def test_feature_cache(gpu):
    loader = PrefetchLoader(nodes(graph(width=64)), gpu)
    assert "feature_cache" in advice(loader, "staging")
    list(followed := PrefetchLoader(loader.loader, gpu, feature_cache="1MB"))
    assert followed.stats.bytes_sent < 0.95 * loader.stats.bytes_sent
    assert "cache" not in advice(PrefetchLoader(numbered(), gpu), "staging")


def test_remedies_that_would_be_in_vain_are_not_given(gpu):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter([1])

    hooked = PrefetchLoader(nodes(transform_sampler_output=unchanged), "cpu")
    assert "more num_threads" not in advice(hooked, "sampling")
    assert "workers" not in advice(PrefetchLoader(torch.utils.data.DataLoader(Stream())), "source")
    sideways = graph(40, 100, pair_index=torch.ones(2, 100).long()).to(gpu, "x", "edge_attr")
    reason = PrefetchLoader(nodes(sideways), gpu, feature_cache="1GB").stats.reason
    assert ("'pair_index' is in pageable" in reason, "feature_cache" in reason) == (True, False)


def pinned():
    return graph(40, 100).pin_memory("x", "edge_attr")


def unchanged(batch):
    return batch


@pytest.mark.parametrize(
    ("refused", "remedy", "followed"),
    [
        (lambda gpu: (graph(40, 100), {}, {}), "pin_memory()", lambda gpu: (pinned(), {}, {})),
        (
            lambda gpu: (graph(40, 100), {}, {}),
            "feature_cache that holds it whole",
            lambda gpu: (graph(40, 100), {}, {"feature_cache": "1MB"}),
        ),
        (
            lambda gpu: (graph(40, 100), {}, {}),
            "Move it to the GPU",
            lambda gpu: (graph(40, 100).to(gpu, "x", "edge_attr"), {}, {}),
        ),
        (
            lambda gpu: (graph(40, 100).to(gpu, "x", "y"), {}, {}),
            "feature_cache that holds it whole",
            lambda gpu: (graph(40, 100).to(gpu, "x", "y"), {}, {"feature_cache": "1MB"}),
        ),
        (
            lambda gpu: (pinned(), {"transform": unchanged}, {}),
            "Pass it to the wrapper",
            lambda gpu: (pinned(), {}, {"transform": unchanged}),
        ),
        (
            lambda gpu: (pinned(), {}, {"keep_on_host": ["y", "n_id"]}),
            "Keep only ids there",
            lambda gpu: (pinned(), {}, {"keep_on_host": ["n_id"]}),
        ),
    ],
)
@pytest.mark.filterwarnings("error:feature_cache")
def test_remedies_for_the_device_engine(gpu, triton, refused, remedy, followed):
    def stats(case, **more):
        data, of_loader, of_wrapper = case(gpu)
        loader = PrefetchLoader(nodes(data, 1, **of_loader), gpu, **of_wrapper, **more)
        list(loader)
        return loader.stats

    assert remedy in stats(refused).reason
    if gpu.type == "xpu":
        assert "engine='device'" in stats(followed).reason
    assert stats(followed, engine="device" if gpu.type == "xpu" else None).engine == "device"
