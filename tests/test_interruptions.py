"""No batch is lost or repeated through Ctrl-C, an error, `close()`, or a save within `cycle()`."""

import itertools
import threading

import pytest
import torch
from support import graph, through_a_file
from torch.utils.data import DistributedSampler
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader

from pyg_prefetch import NeighborLoader, PrefetchLoader

pytestmark = pytest.mark.usefixtures("threads_for_tiny_batches", "host_engine_on_the_simulator")

DATA = graph(32, 100)
GRAPHS = [Data(x=torch.ones(2, 1), input_id=torch.tensor([i])) for i in range(32)]
IN_ORDER = torch.arange(32).view(8, 4).tolist()


def stateful(**options):
    module = pytest.importorskip("torchdata.stateful_dataloader")
    return module.StatefulDataLoader(range(32), 4, **options)


LOADERS = {
    "nodes": lambda **options: NeighborLoader(DATA, [2], batch_size=4, **options),
    "graphs": lambda **options: DataLoader(GRAPHS, 4, **options),
    "stateful": stateful,
}
each_loader = pytest.mark.parametrize("name", LOADERS)


def take(batches, count=None):
    found = []
    for batch in itertools.islice(batches, count):
        found.append(getattr(batch, "input_id", batch).tolist())
    return found


class Interrupting:
    """Gives 0 to 31, and calls `action` once, when it gets to the index `at`."""

    def __init__(self, at=None, action=None):
        self.at, self.action = at, action

    def __len__(self):
        return 32

    def __iter__(self):
        for index in range(32):
            if index == self.at:
                self.at = None
                self.action()
            yield index


@each_loader
@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError])
@pytest.mark.parametrize("where", ["skipped batch", "next batch", "transform"])
@pytest.mark.parametrize("background", [False, True])
def test_a_loaded_position_lasts_until_a_batch_is_delivered(device, name, error, where, background):
    def make(at=None, transform=None):
        loader = LOADERS[name](sampler=Interrupting(at, fail))
        return PrefetchLoader(loader, device, background=background, transform=transform)

    def fail(batch=None):
        if errors:
            raise errors.pop()
        return batch

    errors, first = [error], make()
    take(first, 5)
    second = make(None, fail) if where == "transform" else make(10 if "skipped" in where else 21)
    second.load_state_dict(first.state_dict())
    with pytest.raises(error):
        take(second, 1)
    (third := make()).load_state_dict(through_a_file(second.state_dict()))
    assert take(third) == take(second) == IN_ORDER[5:]
    assert take(second) == IN_ORDER


@pytest.mark.parametrize("name", ["nodes", "graphs"])
def test_a_cycle_that_gave_no_batch_leaves_the_loaded_position(name):
    def make():
        sampler = DistributedSampler(range(32), num_replicas=1, rank=0)
        return PrefetchLoader(LOADERS[name](sampler=sampler), "cpu", background=True, depth=4)

    first, second = make(), make()
    take(batches := first.cycle(), 15)
    second.load_state_dict(first.state_dict())
    second.cycle().close()
    assert take(second.cycle(), 12) == take(batches, 12)


@pytest.mark.parametrize("name", ["nodes", "graphs"])
def test_a_position_that_cannot_be_repeated_is_an_error_only_once(name):
    first = PrefetchLoader(LOADERS[name](sampler=list(range(32))[::-1]), "cpu")
    second = PrefetchLoader(LOADERS[name](sampler=list(range(32))), "cpu")
    take(first, 2)
    second.load_state_dict(first.state_dict())
    with pytest.raises(ValueError, match="does not repeat"):
        take(second)
    assert take(second) == IN_ORDER


@pytest.mark.parametrize("batch_size", [8, 32])  # with one batch an epoch, it is epochs ahead
@pytest.mark.parametrize("has_generator", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"workers": 2, "depth": 3}, {"background": True, "depth": 2}], ids=str
)
def test_a_dataloaders_cycle_resumes_anywhere(device, batch_size, has_generator, options):
    def make(workers=0, **options):
        generator = torch.Generator() if has_generator else None
        loader = DataLoader(GRAPHS, batch_size, True, generator=generator, num_workers=workers)
        return PrefetchLoader(loader, device, **options)

    def run(loader, count):
        """Returns each batch, with the checkpoint after its step."""
        steps = []
        for batch in itertools.islice(loader.cycle(), count):
            if not options.get("background"):  # with it, timing decides who draws first
                torch.rand(1)
            steps.append((take([batch]), loader.state_dict(), torch.get_rng_state()))
        return steps

    def resume(step, count):
        loader = make(**options)
        loader.load_state_dict(through_a_file(step[1]))
        torch.set_rng_state(step[2])
        return run(loader, count)

    unbroken = run(make(**options), 14)
    for done in range(1, 6):
        once = resume(unbroken[done - 1], 1)
        twice = resume(once[0], 13 - done)
        assert [step[0] for step in once + twice] == [step[0] for step in unbroken[done:]], done


def test_a_damaged_later_epoch_is_refused():
    loader = PrefetchLoader(DataLoader(GRAPHS, 32), "cpu", background=True)
    take(loader.cycle(), 1)
    state = loader.state_dict()
    state["state"]["ahead"] = [{**state["state"]["under_way"], "at_iter": None}]
    with pytest.raises(ValueError, match=r"damaged: state\.ahead\.at_iter"):
        loader.load_state_dict(state)


@each_loader
@pytest.mark.parametrize("forever", [False, True])
@pytest.mark.parametrize(
    "options",
    [{}, {"num_threads": 0, "depth": 2}, {"depth": 3}, {"transform": lambda batch: batch}],
    ids=["default", "no threads", "deep", "transform"],
)
def test_close_from_another_thread_skips_no_batch(device, name, forever, options):
    def close():
        thread = threading.Thread(target=loader.close)
        thread.start()
        thread.join()

    def make(sampler):
        workers = int(name == "graphs")  # which makes the wrapper read ahead on the CPU too
        return PrefetchLoader(
            LOADERS[name](sampler=sampler, num_workers=workers), device, **options
        )

    loader = make(Interrupting(28, close))
    before = take(loader.cycle() if forever else loader, 20)
    (resumed := make(Interrupting())).load_state_dict(loader.state_dict())
    assert before + take(resumed) == IN_ORDER
