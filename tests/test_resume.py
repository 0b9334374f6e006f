import copy
import itertools
import random

import pytest
import torch
from support import WRITES, graph, hetero_graph, numbers, read, run_python, same, through_a_file
from torch.utils.data import DistributedSampler
from torch_geometric.loader import LinkNeighborLoader, NeighborLoader

from pyg_prefetch import NeighborSampler, PrefetchLoader
from pyg_prefetch._order import rng as generators

pytestmark = pytest.mark.usefixtures("threads_for_tiny_batches", "host_engine_on_the_simulator")


class Shuffled:
    def __iter__(self):
        return iter(random.sample(range(200), 200))

    def __len__(self):
        return 200


def nodes(fanout=(3, 3), batch_size=40, seed=0, **options):
    return NeighborLoader(graph(seed=seed), list(fanout), batch_size=batch_size, **options)


LOADERS = {
    "shuffle": lambda: nodes(shuffle=True),
    "generator": lambda: nodes(shuffle=True, generator=torch.Generator().manual_seed(1)),
    "distributed": lambda: nodes(batch_size=20, sampler=DistributedSampler(range(200), 2, 1)),
    "python": lambda: nodes(sampler=Shuffled()),
    "workers": lambda: nodes(shuffle=True, num_workers=1),
    "link": lambda: LinkNeighborLoader(
        hetero_graph(), [2], WRITES, neg_sampling="binary", batch_size=80, shuffle=True
    ),
}


def stream(loader, forever):
    return loader.cycle() if forever else itertools.chain.from_iterable(itertools.repeat(loader))


@pytest.mark.parametrize("forever", [False, True])
@pytest.mark.parametrize("name", LOADERS)
def test_graph_path_resumes_anywhere(device, name, forever):
    loader = PrefetchLoader(LOADERS[name](), device, fast_sampling=True, depth=3)
    states, unbroken = [loader.state_dict()], []
    for batch in itertools.islice(stream(loader, forever), 14):  # epochs of five
        unbroken += read([batch])
        states.append(through_a_file(loader.state_dict()))
    for done in (0, 2, 5, 7):
        torch.manual_seed(99)
        random.seed(99)
        loader = PrefetchLoader(LOADERS[name](), device, fast_sampling=True, depth=1)
        loader.load_state_dict(states[done])
        loader.load_state_dict(loader.state_dict())
        assert same(read(itertools.islice(stream(loader, forever), 14 - done)), unbroken[done:])


@pytest.mark.one_environment
def test_resumes_in_a_new_process(tmp_path):
    loader = PrefetchLoader(LOADERS["link"](), "cpu", fast_sampling=True, background=True)
    batches = iter(loader)
    next(batches), next(batches)
    torch.save(loader.state_dict(), tmp_path / "state")
    code = """
        import torch
        from test_resume import LOADERS, PrefetchLoader
        loader = PrefetchLoader(LOADERS["link"](), "cpu", fast_sampling=True)
        loader.load_state_dict(torch.load("state", weights_only=True))
        print([batch["paper"].n_id.tolist() for batch in loader])
    """
    expected = [batch["paper"].n_id.tolist() for batch in batches]
    assert run_python(code=code, cwd=tmp_path).strip() == str(expected)


def test_with_the_users_rng_restored_dropout_resumes_too():
    def steps(batches, count):
        return read((batch, torch.rand(2)) for batch in itertools.islice(batches, count))

    loader = PrefetchLoader(nodes(shuffle=True), fast_sampling=True)
    batches = stream(loader, False)
    steps(batches, 3)
    state, rng = loader.state_dict(), torch.get_rng_state()
    expected = steps(batches, 9)
    loader.load_state_dict(state)
    torch.set_rng_state(rng)
    assert same(steps(stream(loader, False), 9), expected)


def test_state_after_the_loop_starts_the_next_epoch_and_leaves_generators_alone():
    loader = PrefetchLoader(nodes(shuffle=True), fast_sampling=True)
    list(loader)
    state, expected = loader.state_dict(), read(loader)
    before = torch.get_rng_state()
    loader.load_state_dict(state)
    assert same(read(loader), expected)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("options", [{}, {"depth": 3}, {"background": True, "depth": 2}])
def test_stateful_data_loader_resumes_at_the_batch_delivered(device, options, workers):
    stateful = pytest.importorskip("torchdata.stateful_dataloader")

    def make():
        inner = stateful.StatefulDataLoader(range(8), shuffle=True, num_workers=workers)
        return PrefetchLoader(inner, device, **options)

    loader = make()
    batches = iter(loader)
    states, order = [loader.state_dict()], []
    for batch in batches:
        order.append(int(batch))
        states.append(through_a_file(loader.state_dict()))
    ended = loader.state_dict()
    for done in (0, 3, 7):
        loader = make()
        loader.load_state_dict(states[done])
        assert numbers(loader) == order[done:]
    loader.load_state_dict(ended)
    assert sorted(numbers(loader)) == list(range(8))


@pytest.mark.parametrize("inner", [[1], nodes()])
def test_loader_that_cannot_resume_says_so(inner):
    loader = PrefetchLoader(inner, fast_sampling=False)
    for call in (loader.state_dict, lambda: loader.load_state_dict({})):
        with pytest.raises(TypeError, match=r"cannot resume.*StatefulDataLoader") as caught:
            call()
        assert loader.stats.reason in str(caught.value)


@pytest.mark.parametrize(
    ("other", "edit", "message"),
    [
        ({"batch_size": 20}, {}, "batch_size is 40.*20"),
        ({"fanout": [3]}, {}, "num_neighbors"),
        ({"input_nodes": torch.arange(200).flip(0)}, {}, "seed checksum"),
        ({"shuffle": True}, {}, "sampler"),
        ({"seed": 1}, {}, "edge checksum"),
        ({"generator": torch.Generator()}, {}, "generator"),
        ({}, {"version": 2}, "version 2"),
        ({}, {"kind": "loader"}, "kind"),
        ({}, {"state": {}}, "does not match"),
    ],
)
def test_state_that_does_not_match(other, edit, message):
    state = {**PrefetchLoader(nodes(), fast_sampling=True).state_dict(), **edit}
    with pytest.raises(ValueError, match=message):
        PrefetchLoader(nodes(**other), fast_sampling=True).load_state_dict(state)


def test_order_that_cannot_be_replayed_is_an_error():
    def make(order):
        return PrefetchLoader(nodes(sampler=order), fast_sampling=True)

    loader, other = make(list(range(200))), make(list(range(200))[::-1])
    next(iter(loader))
    other.load_state_dict(copy.deepcopy(loader.state_dict()))
    with pytest.raises(ValueError, match="does not repeat"):
        list(other)


def paths(node, path=()):
    for key, value in node.items():
        yield (*path, key)
        if isinstance(value, dict) and key != "numpy":
            yield from paths(value, (*path, key))


@pytest.mark.parametrize("damage", ["damaged", -1.5, KeyError])
def test_damaged_state_fails_at_load_by_name_and_changes_nothing(damage):
    loader = PrefetchLoader(LOADERS["generator"](), "cpu", fast_sampling=True)
    batches = iter(loader)
    next(batches)
    good, rng = loader.state_dict(), torch.get_rng_state()
    for *parents, key in paths(good):
        state = node = copy.deepcopy(good)
        for parent in parents:
            node = node[parent]
        if damage is not KeyError:
            node[key] = damage
        elif node.pop(key) is None or key in ("keys", "loader"):  # no loss, or not named
            continue
        with pytest.raises(ValueError, match=key):
            loader.load_state_dict(state)
    assert (len(list(batches)), torch.equal(torch.get_rng_state(), rng)) == (4, True)


def test_state_whose_keys_are_drawn_another_way_is_refused():
    own = nodes(neighbor_sampler=NeighborSampler(graph(), [3, 3]))
    both = [PrefetchLoader(inner, fast_sampling=True) for inner in (nodes(), own)]
    for saver, loader in (both, both[::-1]):
        with pytest.raises(ValueError, match="its keys"):
            loader.load_state_dict(saver.state_dict())


class Curriculum:
    """In order in its first epoch, and drawn as it goes from then on."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return (random.randrange(200) if self.epoch else i for i in range(64))


def curriculum():
    loader = NeighborLoader(graph(), [2], batch_size=8, sampler=Curriculum())
    return PrefetchLoader(loader, "cpu", fast_sampling=True)


def test_sampler_that_begins_to_draw_in_a_later_epoch():
    list(loader := curriculum())
    loader.sampler.set_epoch(1)
    next(batches := iter(loader))
    (resumed := curriculum()).load_state_dict(loader.state_dict())
    assert same(read(resumed), read(batches))


def test_ctrl_c_while_the_generators_are_put_back(monkeypatch):
    before, restore, calls = generators.capture(), generators._restore, []

    def interrupted(state):
        calls.append(state)
        if len(calls) == 2:
            raise KeyboardInterrupt
        restore(state)

    monkeypatch.setattr(generators, "_restore", interrupted)
    private = generators.PrivateGenerators(generators.seeded(1))
    with pytest.raises(KeyboardInterrupt), private.as_globals():
        pass
    assert generators.is_same(generators.capture(), before)


def test_position_past_the_end_fails_at_load():
    next(iter(loader := PrefetchLoader(NeighborLoader(graph(), [2]), "cpu", fast_sampling=True)))
    state = loader.state_dict()
    state["state"]["under_way"]["done"] = 201
    with pytest.raises(ValueError, match=r"under_way\.done"):
        loader.load_state_dict(state)


def test_position_past_an_estimated_length_resumes():
    class Guessing(list):
        def __len__(self):
            return 1

    def make():
        loader = NeighborLoader(graph(), [2], batch_sampler=Guessing([[0], [1], [2]]))
        return PrefetchLoader(loader, "cpu", fast_sampling=True)

    next(batches := iter(loader := make())), next(batches)
    (resumed := make()).load_state_dict(loader.state_dict())
    assert same(read(resumed), read(batches))
