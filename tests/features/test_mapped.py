"""A mapped file that is not in RAM is read by the pages that batches need, and no further."""

import mmap
import os
import sys
from itertools import groupby, islice
from pathlib import Path

import numpy as np
import pytest
import torch
from support import same, seeded
from torch.utils.data import ConcatDataset
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader

from pyg_prefetch import NeighborLoader, PrefetchLoader, pack
from pyg_prefetch._kernels import gather

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="needs Linux"),
    pytest.mark.usefixtures("threads_for_tiny_batches", "host_engine_on_the_simulator"),
]

ROWS, WIDTH, PAGE = 1 << 16, 128, mmap.PAGESIZE
SEEDS = torch.arange(100) * 641


def bytes_read():
    return int(Path("/proc/self/io").read_text().split("read_bytes:")[1].split()[0])


def evict(path):
    """Drops the file's pages, except those that this process has touched through a mapping."""
    with path.open("rb", buffering=0) as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@pytest.fixture(autouse=True)
def folder_on_a_disk(tmp_path):
    (tmp_path / "trial").write_bytes(b"1" * PAGE)
    evict(tmp_path / "trial")
    before = bytes_read()
    (tmp_path / "trial").read_bytes()
    if bytes_read() == before:
        pytest.skip("needs a temporary folder on a disk")


def as_memmap(x, path):
    x.numpy().tofile(path)
    return np.memmap(path, np.float32, "r", shape=tuple(x.shape))


def as_loaded(x, path):
    torch.save(x, path)
    return torch.load(path, mmap=True)


def as_from_file(x, path):
    x.numpy().tofile(path)
    return torch.from_file(str(path), size=x.numel()).view(x.shape)


def loader_of(x):
    """Its batches have 50 rows, and no row comes twice."""
    data = Data(x=x, edge_index=torch.stack([SEEDS + 300, SEEDS]))
    return NeighborLoader(data, [1], SEEDS, batch_size=25)


def assert_cold_epoch(loader, x, path, most_pages):
    evict(path)
    before = bytes_read()
    batches = [(batch.x.cpu().clone(), batch.n_id.cpu().clone()) for batch in loader]
    assert 0 < bytes_read() - before < most_pages * PAGE
    assert [torch.equal(rows, x[ids]) for rows, ids in batches] == [True] * 4


@pytest.fixture
def x():
    """Features in RAM. Their epoch loads all the code, whose bytes would count too."""
    x = torch.rand(ROWS, WIDTH)
    list(PrefetchLoader(loader_of(x), "cpu"))
    return x


@pytest.fixture
def requested(monkeypatch):
    """The number of ranges in each request."""
    counts, advise = [], gather.advise
    monkeypatch.setattr(gather, "advise", lambda *a: (counts.append(len(a[-1])), advise(*a)))
    return counts


@pytest.mark.parametrize("is_wrapped", [False, True])
@pytest.mark.parametrize("as_mapped", [as_memmap, as_loaded, as_from_file])
def test_a_cold_row_costs_under_two_pages(device, x, tmp_path, as_mapped, is_wrapped):
    list(PrefetchLoader(loader_of(x), device))
    loader = loader_of(as_mapped(x, tmp_path / "x"))
    loader = PrefetchLoader(loader, device) if is_wrapped else loader
    assert_cold_epoch(loader, x, tmp_path / "x", most_pages=400)


@pytest.mark.parametrize("index", [np.s_[:, 3:90], np.s_[:, ::2], np.s_[::-1], np.s_[:, ::-1]])
def test_views_of_a_file(x, tmp_path, index):
    loader = PrefetchLoader(loader_of(as_memmap(x, tmp_path / "x")[index]), "cpu")
    assert_cold_epoch(loader, torch.tensor(x.numpy()[index].copy()), tmp_path / "x", 400)


def test_a_column_major_file_is_not_requested_whole(x, tmp_path, requested):
    mapped = as_memmap(x.T.contiguous(), tmp_path / "x").T
    assert same(seeded(loader_of(mapped)), seeded(loader_of(x)))
    assert requested == []


def test_filling_the_cache_reads_only_its_rows(sim, x, tmp_path):
    def cached(features):
        return PrefetchLoader(loader_of(features), sim, feature_cache=200 * 4 * WIDTH)

    list(cached(x))
    loader = cached(as_memmap(x, tmp_path / "x"))
    assert_cold_epoch(loader, x, tmp_path / "x", most_pages=600)
    assert loader.stats.cache_hits


def test_a_warm_file_is_only_probed_and_memory_not_even_that(x, tmp_path, requested):
    for in_memory in (x, x.numpy(), x.clone().share_memory_()):
        list(loader_of(in_memory))
    assert requested == []
    list(loader_of(as_memmap(x, tmp_path / "x")))
    assert 0 < max(requested) <= 16


def requests_with_evictions(x, path, requested, first):
    """For each batch, whether all its rows were requested. The file is cold from `first` on."""
    as_memmap(x, path)
    with path.open("rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    data = Data(x=np.ndarray(x.shape, np.float32, mapping), edge_index=torch.tensor([[0], [1]]))
    seeds = torch.randperm(ROWS)[:5000]
    for number, _ in enumerate(NeighborLoader(data, [0], seeds, batch_size=50), start=1):
        yield 50 in requested
        requested.clear()
        if number >= first:
            mapping.madvise(mmap.MADV_DONTNEED)
            evict(path)


def test_a_file_that_turns_cold_is_noticed(x, tmp_path, requested):
    found = list(islice(requests_with_evictions(x, tmp_path / "x", requested, first=8), 14))
    assert (found[:8], found[-1]) == ([False] * 8, True)


@pytest.mark.parametrize("fits", [False, True])
def test_a_file_in_demand_is_left_to_load_whole_while_it_may_fit(
    x, tmp_path, requested, monkeypatch, fits
):
    sysconf = os.sysconf
    if not fits:
        monkeypatch.setattr(os, "sysconf", lambda n: 1000 if n == "SC_PHYS_PAGES" else sysconf(n))
    found = requests_with_evictions(x, tmp_path / "x", requested, first=1)
    phases = [was_requested for was_requested, _ in groupby(found)]
    assert phases == ([False, True, False, True] if fits else [False, True])


def test_without_madvise_rows_are_read_all_the_same(x, tmp_path, monkeypatch, requested):
    monkeypatch.setattr("pyg_prefetch._prefetch.mapped._MADVISE", 0)
    assert_cold_epoch(loader_of(as_memmap(x, tmp_path / "x")), x, tmp_path / "x", 2 * ROWS)
    assert requested == []


@pytest.mark.parametrize("pad", [False, True])
@pytest.mark.parametrize("shards", [1, 2])
def test_a_cold_packed_data_set(device, tmp_path, monkeypatch, shards, pad):
    graphs = [
        Data(x=torch.rand(32, 256), edge_index=torch.randint(8, (2, 128 * (i % 7))), y=float(i))
        for i in range(4000)
    ]
    # The first batches are in RAM, so a later one could otherwise pass without a probe.
    monkeypatch.setattr("pyg_prefetch._prefetch.mapped._MAX_UNPROBED_ITEMS", 0)
    packed, path = pack(graphs, log=False), tmp_path / "packed.pt"
    torch.save(packed, path)

    def wrapped(dataset):
        order = range(5, 4000 * shards, 40 * shards + 1)
        loader = DataLoader(ConcatDataset([dataset] * shards), 25, sampler=order)
        return PrefetchLoader(loader, device, pad=pad)

    expected = seeded(wrapped(packed))
    loader = wrapped(torch.load(path, mmap=True, weights_only=False))
    batches = iter(loader)
    next(batches)  # set-up reads a few graphs as PyG does
    loader.close()
    evict(path)
    before = bytes_read()
    assert same(seeded(loader), expected)
    assert 0 < bytes_read() - before < 100 * 14 * PAGE
