"""A test that takes `device`, `gpu` or `sim` is written once and runs on every device there is.

The simulator cannot be uninstalled, so test_devices.py runs pytest again for each of its kinds.
"""

import gc
import importlib.util
import multiprocessing
import os
import threading
import time

import pytest
import simacc
import torch

DEVICE_FIXTURES = {"device", "gpu", "sim"}


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        choices=["sim-cuda", "sim-xpu"],
        help="run only the device tests, on the simulator",
    )
    parser.addoption("--cores", type=int, help="choose thread counts as on a machine with so many")
    parser.addoption(
        "--start-method",
        choices=multiprocessing.get_all_start_methods(),
        help="how workers start by default; Python 3.14 has forkserver",
    )


def simulated(config):
    return (config.getoption("--device") or "").removeprefix("sim-")


def pytest_configure(config):
    torch.set_num_threads(1)
    if method := config.getoption("--start-method"):
        multiprocessing.set_start_method(method, force=True)
    if multiprocessing.get_start_method() == "forkserver" and not simulated(config):
        # Otherwise each worker takes seconds to start. Our own package is still imported afresh.
        multiprocessing.set_forkserver_preload(["torch_geometric", "numba", "pytest", "hypothesis"])
    if kind := simulated(config):
        os.environ["TRITON_INTERPRET"] = "1"  # before torch imports Triton
        try:
            simacc.install(kind)
        except simacc.Unavailable as error:
            pytest.exit(f"simulator unavailable: {error}", returncode=77)
        if importlib.util.find_spec("triton") is not None:
            importlib.import_module("simacc.interpreter").install()


def pytest_generate_tests(metafunc):
    gpus = [kind for kind in ("cuda", "xpu") if getattr(torch, kind).is_available()]
    if "device" in metafunc.fixturenames:
        hosts = [] if simulated(metafunc.config) else ["cpu"]
        metafunc.parametrize("device", hosts + gpus, indirect=True)
    if "gpu" in metafunc.fixturenames:
        metafunc.parametrize("gpu", gpus, indirect=True)


def pytest_collection_modifyitems(config, items):
    def runs_here(item):
        if simulated(config):
            return DEVICE_FIXTURES.intersection(item.fixturenames)
        has_gpu = torch.cuda.is_available() or torch.xpu.is_available()
        return "sim" not in item.fixturenames and (has_gpu or "gpu" not in item.fixturenames)

    config.hook.pytest_deselected(items=[item for item in items if not runs_here(item)])
    items[:] = filter(runs_here, items)


def pytest_collection_finish():
    gc.collect()
    gc.freeze()  # the many collections in these tests need not walk torch itself


def watched(request):
    """The last device of its kind, as faults hide on index 0. The simulator must find none."""
    if request.param == "cpu":
        yield torch.device("cpu")
        return
    device = torch.device(request.param, getattr(torch, request.param).device_count() - 1)
    if not simulated(request.config):
        yield device
        return
    with simacc.watch() as report:
        yield device
    assert not report.problems


device = pytest.fixture(name="device")(watched)
gpu = pytest.fixture(name="gpu")(watched)


@pytest.fixture
def sim(request):
    """The simulated kind, for tests that read the simulator's report themselves."""
    return simulated(request.config)


@pytest.fixture(autouse=True)
def seeded_and_no_thread_left():
    torch.manual_seed(0)
    yield
    # Not `join`: the collector can hold a thread up for seconds before it counts as started.
    deadline = time.monotonic() + 30
    while left := [t for t in threading.enumerate() if t.name.startswith("pyg_prefetch")]:
        assert time.monotonic() < deadline, left
        gc.collect()
        time.sleep(0.01)


@pytest.fixture
def threads_for_tiny_batches(request, monkeypatch):
    """By default, batches as small as the tests' never reach the threads on the CPU."""
    if not request.node.get_closest_marker("small_graphs"):
        monkeypatch.setattr(
            "pyg_prefetch._large_graph.source.gains_nothing_from_threads", lambda *_: False
        )


@pytest.fixture(autouse=True)
def cores(request, monkeypatch):
    if count := request.config.getoption("--cores"):
        monkeypatch.setattr("pyg_prefetch._prefetch.cores.usable_cores", lambda: count)


@pytest.fixture
def host_engine_on_the_simulator(request, monkeypatch):
    """For tests of the host engine, and those with too many batches for Triton's interpreter."""
    if simulated(request.config) and "triton" not in request.fixturenames:
        monkeypatch.setattr("pyg_prefetch._prefetch.device.has_triton", lambda: False)


@pytest.fixture
def triton(unavailable):
    if importlib.util.find_spec("triton") is None:
        unavailable("needs Triton")


@pytest.fixture
def unavailable():
    """Skips, except in CI, which must not pass by leaving tests out."""
    return pytest.fail if os.environ.get("CI") else pytest.skip
