"""Promise 2, and what crosses the bus. On the simulator the fixtures fail on any race."""

import io
import threading

import pytest
import simacc
import torch
import torch.nn.functional as F
from support import graph, numbered, numbers, read, same
from torch_geometric.data import HeteroData
from torch_geometric.loader import NeighborLoader
from torch_geometric.nn import GraphSAGE

from pyg_prefetch import PrefetchLoader
from pyg_prefetch._prefetch import upload as staging

MODES = pytest.mark.parametrize(
    "options",
    [{}, {"num_threads": 0}, {"depth": 3}, {"background": True}, {"transform": torch.clone}],
    ids=lambda options: next(iter(options), "default"),
)


@MODES
@pytest.mark.parametrize("size", [4, 300_000])
def test_copies_are_asynchronous_on_one_side_stream(sim, options, size):
    with simacc.watch() as report:
        loader = PrefetchLoader(numbered(8, size), f"{sim}:1", **options)
        totals = [batch.sum() for _ in range(2) for batch in loader]
    assert (report.problems, report.devices) == ([], {1})
    copies = [line.split() for line in report.trace if not line.startswith(("pin", "sync event"))]
    assert copies == [["h2d", "dev1/s1", str(4 * size), "async"]] * 16
    assert [int(total) for total in totals] == [i * size for i in range(8)] * 2


@MODES
def test_consumer_may_change_streams_and_keep_batches(gpu, options):
    module = torch.get_device_module(gpu)
    batches = iter(PrefetchLoader(numbered(12, 50_000), gpu, **options))
    streams, kept, totals = [module.Stream(gpu), module.Stream(gpu)], {}, []
    for i in range(12):
        with module.device(gpu), module.stream(streams[i % 2]):
            kept[i] = next(batches)
            if i >= 4:
                totals.append(kept.pop(i - 4).max())
    module.synchronize(gpu)
    assert numbers(totals) == list(range(8))


@pytest.mark.parametrize("size", [100_000, 300_000])
def test_only_a_large_batch_is_pinned_off_the_callers_thread(gpu, monkeypatch, size):
    threads, upload = set(), staging.upload
    monkeypatch.setattr(
        staging, "upload", lambda *args: threads.add(threading.current_thread()) or upload(*args)
    )
    numbers(PrefetchLoader(numbered(3, size), gpu))
    assert threads
    assert (threading.current_thread() in threads) == (size == 100_000)


def test_only_the_values_of_a_slice_are_pinned_and_a_pinned_tensor_is_not(sim):
    source = [torch.zeros(20_000, 50)[:, :1], torch.zeros(50_000).pin_memory()]
    with simacc.watch() as report:
        numbers(PrefetchLoader(source, sim))
    assert [line for line in report.trace if line.startswith("pin")] == ["pin dev0 80000"]


def test_large_tensor_keeps_its_memory_format(gpu):
    images = torch.rand(4, 3, 64, 64).to(memory_format=torch.channels_last)
    assert next(iter(PrefetchLoader([images], gpu))).stride() == images.stride()


def small_tensors():
    data = HeteroData()
    for i in range(200):
        dtype = (torch.float32, torch.int64, torch.bool)[i % 3]
        data[f"type{i % 40}"][f"attr{i}"] = torch.rand(i % 7 + 1).mul(9).to(dtype)
    return data


def test_small_tensors_travel_together(sim):
    data = small_tensors()
    with simacc.watch() as report:
        got = read(PrefetchLoader([data], sim))
    assert [line.split()[0] for line in report.trace] == ["pin", "h2d"] * 3  # per dtype
    assert same(got, read([data]))


def test_packed_tensors_are_aligned_independent_and_can_be_saved(gpu):
    source = [torch.ones(3), torch.ones(5), torch.arange(3), torch.ones(100_000)]
    ((a, b, c, large),) = PrefetchLoader([source], gpu)
    assert [t.data_ptr() % 16 for t in (a, b, c)] == [0, 0, 0]
    assert a.untyped_storage().nbytes() < 100  # it does not keep the large one alive
    weight = torch.ones(3, device=gpu, requires_grad=True)
    loss = (weight * a).sum()
    b.add_(1)
    loss.backward()
    file = io.BytesIO()
    torch.save([a, b, c], file)
    file.seek(0)
    assert [t.tolist() for t in torch.load(file, "cpu")] == [[1] * 3, [2] * 5, [0, 1, 2]]
    assert (weight.grad.tolist(), int(large.sum())) == ([1, 1, 1], 100_000)


def test_training_matches_the_cpu(gpu):
    def losses(device):
        torch.manual_seed(0)
        loader = NeighborLoader(graph(), [4, 4], batch_size=20, shuffle=True)
        model, found = GraphSAGE(8, 16, 2, 5).to(device), []
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for batch in PrefetchLoader(loader, device, fast_sampling=True):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(batch.x, batch.edge_index), batch.y)
            loss.backward()
            optimizer.step()
            found.append(loss.detach())
        return torch.stack(found).cpu()

    torch.testing.assert_close(losses(gpu), losses("cpu"), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("options", [{}, {"num_threads": 0}, {"feature_cache": "10kB"}])
def test_graph_path_pins_once_and_touches_only_its_device(sim, options):
    loader = NeighborLoader(graph(width=2000), [5], batch_size=50)
    with simacc.watch() as report:
        sizes = [
            (batch.x.sum(), batch.x.nbytes)[1]
            for batch in PrefetchLoader(loader, f"{sim}:1", fast_sampling=True, **options)
        ]
    assert (report.problems, report.devices) == ([], {1})
    assert all(
        line.startswith(("pin", "sync event")) or line.endswith("async") for line in report.trace
    )
    pins = [int(line.split()[2]) for line in report.trace if line.startswith("pin")]
    assert sum(size > 100_000 for size in pins) == len(sizes)
