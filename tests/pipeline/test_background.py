"""What only `background=True` has to get right: blocked sources, timeouts and forks."""

import os
import signal
import threading
import time

import pytest
from support import Source, our_threads
from torch.utils.data import DataLoader

from pyg_prefetch import PrefetchLoader
from pyg_prefetch._prefetch import background


class Gated:
    """Yields 0, then blocks inside its second batch until `gate` opens."""

    def __init__(self):
        self.gate, self.blocked = threading.Event(), threading.Event()
        self.inside = self.overlaps = 0

    def __iter__(self):
        self.overlaps += self.inside
        return self.generate()

    def generate(self):
        yield 0
        self.inside += 1
        self.blocked.set()
        self.gate.wait(60)
        self.inside -= 1
        yield 1


@pytest.fixture
def source(monkeypatch):
    monkeypatch.setattr(background, "GRACE_SECONDS", 0.05)
    source = Gated()
    yield source
    source.gate.set()


def started(loader):
    batches = iter(loader)
    assert next(batches) == 0
    assert loader.blocked.wait(30)  # so the next batch is being made during the step
    return batches


def test_close_returns_while_the_source_is_blocked_and_says_so(device, source, caplog):
    loader = PrefetchLoader(source, device, background=True)
    batches = started(loader)
    loader.close()
    assert (source.inside, list(batches)) == (1, [])
    assert "still inside the wrapped loader" in caplog.text


def test_close_from_another_thread_wakes_the_consumer(device, source):
    loader = PrefetchLoader(source, device, background=True)
    batches = started(loader)
    closer = threading.Timer(0.05, loader.close)
    closer.start()
    assert list(batches) == []
    closer.join()


def test_timeout_says_what_for_and_loses_nothing(device, source):
    batches = started(PrefetchLoader(source, device, background=True, timeout=0.5))
    with pytest.raises(TimeoutError, match=r"0\.5 s for the wrapped Gated"):
        next(batches)
    source.gate.set()
    assert list(batches) == [1]


@pytest.mark.parametrize("closed", [False, True])
def test_new_epoch_waits_for_the_old_thread(device, source, closed):
    old = started(PrefetchLoader(source, device, background=True))
    if closed:
        old.close()
    with pytest.raises(TimeoutError, match="earlier epoch"):
        iter(PrefetchLoader(source, device, timeout=0.05))
    threading.Timer(0.05, source.gate.set).start()
    assert list(PrefetchLoader(source, device, background=True)) == [0, 1]
    assert source.overlaps == 0


def test_ctrl_c_interrupts_a_wait(device, source):
    batches = started(PrefetchLoader(source, device, background=True))
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
    with pytest.raises(KeyboardInterrupt):
        next(batches)
    signal.signal(signal.SIGINT, handler)
    source.gate.set()
    for thread in our_threads():
        thread.join(30)
    assert (list(batches), our_threads()) == ([], [])


def test_fork_does_not_inherit_a_lock_that_the_source_holds(device):
    lock, holding = threading.Lock(), threading.Event()

    def generate():
        yield 0
        with lock:  # as a random generator's is during a draw
            holding.set()
            time.sleep(0.3)
        yield 1

    batches = iter(PrefetchLoader(Source(generate), device, background=True))
    next(batches)
    assert holding.wait(30)
    validation = DataLoader(
        [0], num_workers=1, multiprocessing_context="fork", collate_fn=lambda _: lock.locked()
    )
    assert list(validation) == [False]
    assert list(batches) == [1]


def test_timeout_of_an_inner_wrapper_is_an_error_like_any_other(device, source):
    inner = PrefetchLoader(source, "cpu", background=True, timeout=0.2)
    batches = iter(PrefetchLoader(inner, device))
    assert next(batches) == 0
    with pytest.raises(TimeoutError):
        next(batches)
    assert next(batches, "ended") == "ended"


def test_cycle_hands_out_what_is_ready(device, source):
    class Sized(Source):
        def __len__(self):
            return 2

    batches = PrefetchLoader(Sized(source.generate), device, background=True, depth=3).cycle()
    assert (next(batches), source.blocked.wait(30), source.inside) == (0, True, 1)
    source.gate.set()
    assert [next(batches) for _ in range(3)] == [1, 0, 1]


def test_forks_wait_for_a_blocked_source_only_once(source, monkeypatch):
    monkeypatch.setattr(background, "FORK_GRACE_SECONDS", 0.01)
    batches = started(PrefetchLoader(source, "cpu", background=True))
    for grace in (0.01, 3600):
        monkeypatch.setattr(background, "FORK_GRACE_SECONDS", grace)
        background._before_fork()
        background._after_fork()
        assert source.inside == 1
    source.gate.set()
    assert list(batches) == [1]


def test_loading_a_state_waits_for_the_thread(device):
    class Counter:
        at = 0

        def __iter__(self):
            while self.at < 6:
                time.sleep(0.02)
                self.at += 1
                yield self.at - 1

        def state_dict(self):
            return {"at": self.at}

        def load_state_dict(self, state):
            self.at = state["at"]

    loader = PrefetchLoader(Counter(), device, background=True, depth=2)
    batches = iter(loader)
    next(batches), next(batches)
    loader.load_state_dict(loader.state_dict())
    assert list(loader) == [2, 3, 4, 5]
