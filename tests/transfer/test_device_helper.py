import pickle
import types
import warnings

import pytest
import simacc
import torch
from support import numbered, numbers, run_python
from torch_geometric.data import Data

from pyg_prefetch import DeviceHelper, PrefetchLoader


def present(monkeypatch, **kinds):
    for kind, count in kinds.items():
        monkeypatch.setattr(getattr(torch, kind), "is_available", lambda count=count: count > 0)
        monkeypatch.setattr(getattr(torch, kind), "device_count", lambda count=count: count)


@pytest.mark.parametrize(("cuda", "xpu", "kind"), [(1, 1, "cuda"), (0, 1, "xpu"), (0, 0, "cpu")])
def test_prefers_cuda_then_xpu_then_cpu(monkeypatch, cuda, xpu, kind):
    present(monkeypatch, cuda=cuda, xpu=xpu)
    helper = DeviceHelper()
    assert (helper.device, helper.is_gpu) == (torch.device(kind), kind != "cpu")
    assert helper.module is (None if kind == "cpu" else getattr(torch, kind))
    assert helper.stream is None


@pytest.mark.parametrize("wanted", ["cuda", "xpu:1", "mps", 0])
def test_absent_gpu_warns_once_and_falls_back(monkeypatch, wanted):
    present(monkeypatch, cuda=0, xpu=0, mps=0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        loader = PrefetchLoader(numbered(2), wanted)
        assert numbers(loader) + numbers(loader) == [0, 1, 0, 1]
    assert [("CPU" in str(w.message), w.filename) for w in caught] == [(True, __file__)]
    assert loader.device.type == "cpu"


def test_missing_index_is_an_error(monkeypatch):
    present(monkeypatch, cuda=2)
    with pytest.raises(ValueError, match=r"cuda:2.*2 cuda device"):
        DeviceHelper("cuda:2")


def test_any_back_end_with_streams_counts_as_a_gpu(monkeypatch):
    names = ("Stream", "Event", "stream", "current_stream", "device", "set_device")
    module = types.SimpleNamespace(is_available=lambda: True, **dict.fromkeys(names))
    monkeypatch.setattr(torch, "hpu", module, raising=False)
    assert DeviceHelper("hpu").module is module


@pytest.mark.parametrize("background", [False, True])
def test_device_without_streams_gets_a_blocking_copy(background):
    source = [Data(x=torch.ones(2), n_id=torch.ones(2))]
    loader = PrefetchLoader(source, "meta", keep_on_host="n_id", background=background)
    (batch,) = loader
    assert (batch.x.is_meta, batch.n_id.is_cpu, source[0].x.is_cpu) == (True, True, True)
    assert not loader.device_helper.is_gpu


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("raise AttributeError('built for another torch')", "cpu"),
        ("import torch; torch.xpu.is_available = lambda: True", "xpu"),
    ],
)
@pytest.mark.one_environment
def test_ipex_provides_xpu_or_does_no_harm(tmp_path, body, expected):
    (tmp_path / "intel_extension_for_pytorch.py").write_text(body)
    code = "import pyg_prefetch; print(pyg_prefetch.DeviceHelper().device)"
    env = {"PYTHONPATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    assert run_python(code=code, env=env).split() == [expected]


def test_pyg_style_code_works(device):
    loader = PrefetchLoader(numbered(), device)
    helper, totals = loader.device_helper, []
    helper.maybe_init_stream()
    kept = []
    for batch in loader.loader:
        with helper.stream_context():
            kept.append(loader.non_blocking_transfer({"a": [batch]})["a"][0])
        helper.maybe_wait_stream()
        totals.append(kept[-1].clone())
    assert numbers(totals) == list(range(6))
    assert {t.device for t in totals} == {device}
    assert repr(PrefetchLoader([1], device)) == "PrefetchLoader([1])"


@pytest.mark.parametrize("background", [False, True])
def test_overridden_non_blocking_transfer_is_used(device, background):
    class Doubling(PrefetchLoader):
        def non_blocking_transfer(self, batch):
            return super().non_blocking_transfer(batch) * 2

    assert numbers(Doubling(numbered(3), device, background=background)) == [0, 2, 4]


def test_one_side_stream_serves_all_epochs(gpu):
    loader = PrefetchLoader(numbered(), gpu)
    numbers(loader)
    stream = loader.device_helper.stream
    numbers(loader)
    assert loader.device_helper.stream is stream
    assert stream.device == gpu
    assert pickle.loads(pickle.dumps(loader.device_helper)).device == gpu


def test_bare_device_follows_the_rank_set_after_construction(sim):
    loader = PrefetchLoader(numbered(), sim)
    with getattr(torch, sim).device(1):
        assert {batch.device.index for batch in loader} == {1}


def test_construction_touches_no_device(sim):
    with simacc.watch() as report:
        PrefetchLoader(numbered(), f"{sim}:1")
    assert (report.devices, report.trace) == (set(), [])
