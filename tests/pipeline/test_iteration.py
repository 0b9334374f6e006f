"""Order, errors, bounds and endings, on the caller's thread and in the background."""

import contextvars
import gc
import itertools
import os
import signal
import threading
import weakref

import pytest
import torch
from support import Source, numbered, numbers, our_threads, run_python
from torch.utils.data import DataLoader, DistributedSampler

from pyg_prefetch import PrefetchLoader


@pytest.fixture(
    params=[
        {},
        {"num_threads": 0},
        {"depth": 3},
        {"background": True},
        {"background": True, "depth": 3},
    ],
    ids=lambda options: "-".join(options) or "default",
)
def wrap(request, device):
    def wrap(loader, **more):
        return PrefetchLoader(loader, device, **request.param, **more)

    wrap.options = request.param
    return wrap


@pytest.mark.parametrize("source", [[], [1, None, 2], [0, False, (), ""]])
def test_nothing_is_added_or_taken_for_the_end(wrap, source):
    batches = iter(wrap(source))
    assert list(batches) == source
    assert [next(batches, "end") for _ in range(2)] == ["end", "end"]
    assert not our_threads()


@pytest.mark.parametrize("error", [ValueError("bad"), SystemExit(3), TimeoutError("theirs")])
def test_error_comes_after_the_batches_before_it(wrap, error):
    def generate():
        yield from numbered(3)
        raise error

    got, batches = [], iter(wrap(Source(generate), timeout=60))
    with pytest.raises(type(error)) as caught:
        got.extend(batches)
    assert caught.value is error
    assert (numbers(got), list(batches), our_threads()) == ([0, 1, 2], [], [])


@pytest.mark.parametrize("size", [4, 300_000])
def test_source_may_refill_one_buffer(wrap, device, size):
    buffer, box = torch.zeros(size), {}

    def generate():
        for i in range(6):
            box.update(x=buffer.fill_(i), i=i)
            yield box

    if device.type == "cpu" and wrap.options.get("background"):
        pytest.skip("a stated limit: nothing is copied, and the thread reads ahead")
    got = [(batch["x"].max(), batch["i"]) for batch in wrap(Source(generate))]
    assert [(int(x), i) for x, i in got] == [(i, i) for i in range(6)]


def test_iterators_are_independent(wrap):
    loader = wrap(range(3))
    assert list(zip(loader, loader, strict=True)) == [(0, 0), (1, 1), (2, 2)]
    assert [(a, b) for a in loader for b in loader] == list(itertools.product(range(3), repeat=2))


def test_at_most_depth_batches_are_ahead(wrap, device):
    pulled = []
    loader = wrap(pulled.append(i) or batch for i, batch in enumerate(numbered(12)))
    ahead = [len(pulled) - 1 - i for i, _ in enumerate(loader)]
    if wrap.options.get("background"):
        assert max(ahead) <= wrap.options.get("depth", 1)
    else:
        assert ahead[:8] == [0 if device.type == "cpu" else wrap.options.get("depth", 1)] * 8


def test_users_code_stays_on_its_thread_and_iter_always_does(wrap):
    class Noting:
        def __iter__(self):
            started.append(threading.current_thread())
            return (threading.current_thread() for _ in range(2))

    started, here = [], threading.current_thread()
    batches = wrap(Noting()).cycle()
    assert started == [here]
    is_here = {thread is here for thread in itertools.islice(batches, 7)}
    assert is_here == {not wrap.options.get("background")}
    assert set(started) == {here}


def test_source_sees_the_modes_around_the_loop(wrap):
    variable = contextvars.ContextVar("variable", default=0)

    def generate():
        modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        yield *modes, (torch.eye(2) @ torch.eye(2)).dtype, variable.get()

    loader = wrap(Source(generate))
    assert list(loader) == [(True, False, torch.float32, 0)]
    variable.set(7)
    with torch.no_grad(), torch.autocast("cpu", torch.float16):
        assert list(loader) == [(False, False, torch.float16, 7)]
    with torch.inference_mode():
        assert list(loader) == [(False, True, torch.float32, 7)]


@pytest.mark.parametrize("way_out", ["break", "close", "with", "interrupt"])
def test_every_way_out_stops_threads_and_source(wrap, way_out):
    ended = []

    def generate():
        try:
            for i in itertools.count():
                if way_out == "interrupt" and i == 5:
                    raise KeyboardInterrupt
                yield torch.ones(4)
        finally:
            ended.append(True)

    loader = wrap(Source(generate))
    gc.disable()
    try:
        batches = iter(loader)
        next(batches)
        if way_out == "break":
            del batches
        elif way_out == "close":
            loader.close()
        elif way_out == "with":
            with loader:
                pass
        else:
            with pytest.raises(KeyboardInterrupt):
                list(batches)
        assert (our_threads(), ended) == ([], [True])
    finally:
        gc.enable()
    assert next(iter(loader)).shape == (4,)


def test_delivered_batch_is_not_held(wrap):
    batches = iter(wrap(torch.ones(100_000) for _ in range(9)))
    first = weakref.ref(next(batches))
    for _ in range(5):
        next(batches)
    assert first() is None


@pytest.mark.parametrize("keep_old", [False, True])
def test_whole_epoch_after_a_break_with_persistent_workers(wrap, keep_old):
    loader = wrap(DataLoader(range(8), num_workers=1, persistent_workers=True))
    old = iter(loader)
    next(old)
    if not keep_old:
        del old
    assert numbers(loader) == list(range(8))
    loader.close()


class Suicidal:
    def __len__(self):
        return 8

    def __getitem__(self, i):
        if i == 6:
            os.kill(os.getpid(), signal.SIGKILL)
        return i


@pytest.mark.parametrize("background", [False, True])
def test_killed_worker_gives_torchs_error(device, background):
    loader = PrefetchLoader(
        DataLoader(Suicidal(), num_workers=1, collate_fn=list), device, background=background
    )
    with pytest.raises(RuntimeError, match="DataLoader worker"):
        list(loader)


def test_cycle_reshuffles_through_set_epoch(wrap):
    sampler = DistributedSampler(range(6), num_replicas=1, rank=0)
    expected = [i for epoch in range(4) for i in (sampler.set_epoch(epoch) or sampler)]
    sampler.set_epoch(0)
    with wrap(DataLoader(range(6), sampler=sampler)) as loader:
        assert numbers(itertools.islice(loader.cycle(), 24)) == expected
        assert loader.stats.batches == 6


@pytest.mark.parametrize("make", [list, lambda: iter([1, 2])])
def test_cycle_refuses_an_empty_epoch(wrap, make):
    with pytest.raises(ValueError, match="empty"):
        list(wrap(make()).cycle())


def test_cycle_reads_into_the_next_epoch(wrap, device):
    if device.type == "cpu" and not wrap.options.get("background"):
        pytest.skip("nothing is read ahead on the CPU")
    fourth, pulls = threading.Event(), itertools.count(1)

    class Sized(Source):
        def __len__(self):
            return 3

    def generate():
        for i in range(3):
            if next(pulls) == 4:
                fourth.set()
            yield i

    batches = wrap(Sized(generate)).cycle()
    assert [next(batches) for _ in range(3)] == [0, 1, 2]
    assert fourth.wait(30)


def test_exit_is_clean_with_threads_in_torch_or_blocked():
    code = """
        import threading, torch
        from support import Source, graph
        from torch_geometric.loader import NeighborLoader
        from pyg_prefetch import PrefetchLoader

        inside = threading.Semaphore(0)
        def busy():
            yield 0
            inside.release()
            while True:
                torch.ones(1500, 1500) @ torch.ones(1500, 1500)
        def blocked():
            yield 0
            inside.release()
            threading.Event().wait()

        kept = [iter(PrefetchLoader(Source(f), background=True)) for f in (busy, blocked)]
        kept.append(PrefetchLoader(NeighborLoader(graph(), [5]), fast_sampling=True).cycle())
        for batches in kept:
            next(batches)
        print(inside.acquire() and inside.acquire())
    """
    assert run_python(code=code, timeout=60).strip() == "True"
