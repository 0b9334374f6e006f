"""Promise 5 at its hardest: Ctrl-C at any moment, and errors that hold batches."""

import contextlib
import gc
import sys
import threading
import time
import weakref

import numpy as np
import pytest
import torch
from support import Source, graph, our_threads
from torch_geometric.loader import NeighborLoader

from pyg_prefetch import PrefetchLoader

pytestmark = pytest.mark.usefixtures("threads_for_tiny_batches", "host_engine_on_the_simulator")


def interrupted_at(count, loader):
    """Raises Ctrl-C at the caller's `count`th call or return. False if the epoch is shorter."""

    def hook(frame, event, arg):
        nonlocal count
        count -= event in ("call", "c_return")  # where Python looks for signals
        if not count:
            sys.setprofile(None)
            raise KeyboardInterrupt

    try:
        sys.setprofile(hook)
        for _ in loader:
            pass
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)
    return count <= 0


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("background", [False, True])
def test_ctrl_c_anywhere_leaves_no_thread_and_a_loader_that_works(background):
    inner = NeighborLoader(graph(), [2], batch_size=100)
    loader = PrefetchLoader(inner, "cpu", fast_sampling=True, num_threads=2, background=background)
    list(loader)
    count = 1
    while interrupted_at(count, loader):
        count += 3
    assert count > 300
    assert len(list(loader)) == 2
    for thread in our_threads():
        thread.join(30)
    assert not our_threads()


def test_a_whole_epoch_runs_no_finalizer_of_ours():
    """Python swallows a Ctrl-C that arrives in one."""
    inner = NeighborLoader(graph(width=2000), [5], batch_size=50)
    loader, called = PrefetchLoader(inner, "cpu", fast_sampling=True, num_threads=2), set()
    list(loader)
    sys.setprofile(lambda frame, event, _: event == "call" and called.add(frame.f_code))
    for _ in loader:
        pass
    sys.setprofile(None)
    assert weakref.finalize.__call__.__code__ not in called
    assert PrefetchLoader.__iter__.__code__ in called


def test_signal_cannot_reach_the_start_of_a_thread(monkeypatch):
    starters, start = set(), threading.Thread.start
    monkeypatch.setattr(
        threading.Thread, "start", lambda self: starters.add(threading.get_ident()) or start(self)
    )
    list(PrefetchLoader([1], "cpu", background=True))
    assert starters
    assert threading.main_thread().ident not in starters


def test_thread_that_cannot_start_is_an_error(monkeypatch):
    def refuse(self):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    with pytest.raises(RuntimeError, match="can't start"):
        list(PrefetchLoader([1], "cpu", background=True, timeout=60))


@pytest.mark.parametrize("take", [1, 99], ids=["break before the error", "error"])
@pytest.mark.parametrize("options", [{}, {"background": True}, {"transform": torch.clone}])
@pytest.mark.parametrize("forever", [False, True])
def test_no_batch_waits_for_the_collector(device, options, take, forever):
    """A worker forked later would collect it, and abort."""
    seen = []

    class Failing(Source):
        def __len__(self):
            return 2

    def generate():
        for _ in range(2):
            seen.append(weakref.ref(batch := torch.ones(300_000, device=device)))
            yield batch
        raise OSError

    def epoch():
        loader = PrefetchLoader(Failing(generate), device, depth=4, **options)
        with contextlib.suppress(OSError):
            for _ in zip(range(take), loader.cycle() if forever else loader, strict=False):
                time.sleep(0.01)

    gc.disable()
    try:
        epoch()
        assert seen
        assert [ref() for ref in seen if ref() is not None] == []
    finally:
        gc.enable()


@pytest.mark.parametrize("timeout", [1e10, 10**400, np.float32(5)], ids=["long", "huge", "NumPy"])
def test_any_timeout_that_is_accepted_works(timeout):
    slow = (time.sleep(0.02) for _ in range(2))
    assert list(PrefetchLoader(slow, "cpu", background=True, timeout=timeout)) == [None, None]
