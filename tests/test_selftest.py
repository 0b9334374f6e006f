"""`python -m pyg_prefetch` passes on right batches, and fails on each type of wrong one."""

import re

import pytest
import torch
import torch_geometric
from torch_geometric.data import Data, HeteroData

from pyg_prefetch import PrefetchLoader, _selftest
from pyg_prefetch._large_graph.features.device import DeviceFeature, Placement

HOST_CASES, DEVICE_ENGINE_CASES = 13, 6


@pytest.fixture
def small(monkeypatch):
    sizes = {
        "_NODES": 2000,
        "_EDGES": 9000,
        "_BATCHES": 6,
        "_BATCH_SIZE": 50,
        "_GRAPHS_PER_BATCH": 4,
    }
    sizes |= {"_DELAY_MATRIX_SIZE": 8, "_DELAY_SECONDS": 1e-4}
    for name, value in sizes.items():
        monkeypatch.setattr(_selftest, name, value)


@pytest.fixture
def tiny(triton, small, monkeypatch):
    """Small enough for Triton's interpreter."""
    sizes = {"_NODES": 60, "_BATCHES": 2, "_BATCH_SIZE": 4, "_FANOUT": [2], "_TIMED_EPOCHS": 1}
    for name, value in sizes.items():
        monkeypatch.setattr(_selftest, name, value)
    monkeypatch.setattr(torch_geometric.loader, "PrefetchLoader", PrefetchLoader)  # PyG's races


@pytest.fixture
def untimed(monkeypatch):
    monkeypatch.setattr(_selftest, "_print_timings", lambda *_: None)


def cases_with(verdict, output):
    return re.findall(rf"^  (\S.*?)  +{verdict}", output, re.M)


def test_it_passes(device, small, host_engine_on_the_simulator, capsys, request):
    if request.config.getoption("--device"):  # PyG's prefetcher races, which is not our fault
        request.getfixturevalue("untimed")
    assert _selftest.main(["--device", str(device)]) == 0
    output = capsys.readouterr().out
    has_device_engine = "device engine: Triton" in output  # as on a real GPU with Triton
    expected = HOST_CASES + (DEVICE_ENGINE_CASES if has_device_engine else 0)
    assert len(cases_with("right", output)) == expected


def test_it_checks_and_times_both_engines(gpu, tiny, capsys):
    assert _selftest.main(["--device", str(gpu)]) == 0
    block = capsys.readouterr().out.split("```")[1]
    assert "device engine: Triton 3." in block
    right, timed = cases_with("right", block), cases_with(r"[\d. ]+x", block)
    assert len(right) == HOST_CASES + DEVICE_ENGINE_CASES
    assert "device engine, heterogeneous, padded" in right
    assert {name for name in right if "engine" in name and "hetero" not in name} < set(timed)


def test_it_fails_if_the_engines_differ(gpu, tiny, untimed, monkeypatch, capsys):
    """The device engine's batches are valid here, but come from other random numbers."""

    class Reseeded(PrefetchLoader):
        def __iter__(self):
            torch.manual_seed(1)
            return super().__iter__()

    def wrap(*args, engine=None, **options):
        cls = Reseeded if engine == "device" else PrefetchLoader
        return cls(*args, engine=engine, **options)

    monkeypatch.setattr(_selftest, "PrefetchLoader", wrap)
    assert _selftest.main(["--device", str(gpu)]) == 1
    wrong = cases_with(".* WRONG", capsys.readouterr().out)
    assert [name.split(",")[0] for name in wrong] == ["device engine"] * DEVICE_ENGINE_CASES


def test_it_reports_an_engine_that_cannot_start_and_goes_on(gpu, tiny, monkeypatch, capsys):
    class BrokenKernel:
        def __getitem__(self, grid):
            raise ZeroDivisionError

    monkeypatch.setattr("pyg_prefetch._kernels.device.label_seeds", BrokenKernel())
    assert _selftest.main(["--device", str(gpu)]) == 1
    assert re.search(r"FAILED: .*ZeroDivisionError.*ms per batch", capsys.readouterr().out, re.S)


def test_it_skips_what_is_known_not_to_run(gpu, tiny, untimed, monkeypatch, capsys):
    def refuse_pinned(feature, *arguments):
        if feature.placement is Placement.PINNED:
            raise ValueError("Pointer argument (at 0) doesn't reference XPU device memory")
        return gather(feature, *arguments)

    gather = DeviceFeature.gather
    monkeypatch.setattr(DeviceFeature, "gather", refuse_pinned)
    monkeypatch.setattr(torch.version, "hip", "6.2")
    assert _selftest.main(["--device", str(gpu)]) == 0
    skipped = cases_with("skipped", capsys.readouterr().out)
    assert skipped == ["device engine, pinned, 25% cached", "device engine, x pinned"]


def negate_features(batch):
    batch.apply(torch.neg, "x")


def fill_padding(batch):
    for store in batch.node_stores:
        if "pad_node_mask" in store and "n_id" in store:
            store.x[~store.pad_node_mask] = 1


def join_padding_to_a_seed(batch):
    for store in batch.edge_stores:
        if "pad_edge_mask" in store and "e_id" in store:
            store.edge_index[1, ~store.pad_edge_mask] = 0


def misnumber_typed_edges(batch):
    if isinstance(batch, HeteroData):
        batch["user", "item"].e_id = batch["user", "item"].e_id.roll(1)


@pytest.mark.parametrize(
    ("spoil", "affected", "count"),
    [
        (negate_features, "", HOST_CASES),
        (fill_padding, "padded", 2),
        (join_padding_to_a_seed, "padded", 2),
        (misnumber_typed_edges, "heterogeneous", 2),
    ],
)
def test_it_fails_on_wrong_batches(small, untimed, monkeypatch, capsys, spoil, affected, count):
    class Spoiled(PrefetchLoader):
        def __iter__(self):
            for batch in super().__iter__():
                spoil(spoiled := batch.clone())
                yield spoiled

    monkeypatch.setattr(_selftest, "PrefetchLoader", Spoiled)
    assert _selftest.main(["--device", "cpu"]) == 1
    wrong = cases_with("6 of 6 WRONG", capsys.readouterr().out)
    assert [affected in name for name in wrong] == [True] * count


def test_it_fails_without_the_wait(sim, small, untimed, host_engine_on_the_simulator, monkeypatch):
    monkeypatch.setattr(getattr(torch, sim).Stream, "wait_event", lambda *_: None)
    monkeypatch.setattr(_selftest, "_BATCHES", 12)  # a whole round of its delays
    assert _selftest.main(["--device", sim]) == 1


def test_it_delays_the_copies_and_the_reads(sim, monkeypatch):
    """On a fast GPU a missing wait shows only if the copy is late."""
    streams, module = [], getattr(torch, sim)
    monkeypatch.setattr(
        _selftest, "_make_delay", lambda _: lambda: streams.append(module.current_stream())
    )
    loader = PrefetchLoader([Data(x=torch.ones(1))] * 12, sim)
    _selftest._read_with_delays(loader)
    assert set(streams) == {loader.device_helper.stream, module.current_stream()}
