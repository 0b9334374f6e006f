"""Loaders with workers: torch manages them, and each batch comes as one message."""

import gc
import itertools
import multiprocessing
import os
import pickle
import random
import signal
import time
from functools import partial

import numpy as np
import pytest
import torch
from small_graphs import OwnDataset, everything, molecules, run, with_noise
from support import graph, read, run_python, same
from torch.utils import data as torch_data
from torch_geometric import EdgeIndex, Index
from torch_geometric.data import Data
from torch_geometric.loader import ClusterLoader, DataLoader

from pyg_prefetch import ClusterData, PrefetchLoader

MOLECULES = molecules(14)


def noisy(**options):
    dataset = OwnDataset(MOLECULES, with_noise)
    return DataLoader(dataset, 3, shuffle=True, **{"num_workers": 2, **options})


def reseed(worker):
    random.seed(100 + worker)


def first(items):
    return items[0]


def carried(batch, **options):
    """`batch` after a worker of torch's plain loader has sent it."""
    loader = torch_data.DataLoader([batch], 1, num_workers=1, collate_fn=first, **options)
    (result,) = PrefetchLoader(loader, "cpu")
    return result


def open_files():
    """Pipes do not count, as a queue's thread closes them some time after its loader has ended."""
    return sum(os.path.isfile(f"/dev/fd/{number}") for number in os.listdir("/dev/fd"))


@pytest.mark.parametrize(
    "options",
    [
        dict,
        lambda: {"persistent_workers": True},
        lambda: {"worker_init_fn": reseed, "prefetch_factor": 1},
        lambda: {"generator": torch.Generator().manual_seed(5), "drop_last": True},
    ],
)
def test_random_transforms_draw_as_in_the_bare_loader(device, options):
    loader = PrefetchLoader(inner := noisy(**options()), device)
    before = dict(vars(inner))
    assert same(run(loader, device, epochs=3), run(noisy(**options()), epochs=3))
    assert (loader.stats.path, loader.stats.reason, inner.dataset.reads) == ("collate", "", [])
    loader.close()
    assert vars(inner) == before


@pytest.mark.one_environment
@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_every_start_method(method):
    options = {"num_workers": 1, "multiprocessing_context": method, "timeout": 200}
    loader = PrefetchLoader(noisy(**options), "cpu")
    assert same(run(loader, epochs=1), run(noisy(num_workers=1), epochs=1))


def test_an_index_sampler_that_draws_as_it_goes_does_so_at_the_same_moments():
    class Drawing:
        def __iter__(self):
            return (torch.randint(12, (2,)).tolist() for _ in range(9))

    def epoch(wrap):
        torch.manual_seed(0)
        loader = DataLoader(OwnDataset(molecules()), batch_sampler=Drawing(), num_workers=1)
        return [[everything(batch), torch.rand(1)] for batch in wrap(loader)]

    assert same(epoch(lambda loader: PrefetchLoader(loader, "cpu")), epoch(iter))


def test_graphs_of_different_dtypes_are_joined_as_a_worker_of_pygs_joins_them():
    graphs = [Data(x=torch.ones(2, 1, dtype=dtype)) for dtype in [torch.float32] * 4]
    graphs[3].x = graphs[3].x.double()
    loader = DataLoader(OwnDataset(graphs), 2, num_workers=1)
    assert same(run(PrefetchLoader(loader, "cpu")), run(loader))


class Logging(OwnDataset):
    """Appends the process and the index of each read to a file."""

    def __init__(self, items, path):
        super().__init__(items)
        self.path = path

    def get(self, index):
        with open(self.path, "a") as file:
            print(os.getpid(), index, file=file)
        return self.items[index].clone().update({"number": index})

    def take_log(self):
        lines = self.path.read_text().splitlines()
        self.path.write_text("")
        return [tuple(map(int, line.split())) for line in lines]


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("background", [False, True])
def test_a_resumed_epoch_reads_only_what_is_left(device, tmp_path, persistent, background):
    dataset = Logging(molecules(20), tmp_path / "log")

    def wrap():
        inner = DataLoader(dataset, 3, True, num_workers=2, persistent_workers=persistent)
        return PrefetchLoader(inner, device, background=background)

    def numbers(batches):
        return [batch.number.tolist() for batch in batches]

    with wrap() as loader:
        list(loader)
        batches = iter(loader)
        numbers(itertools.islice(batches, 2))
        state, rest = loader.state_dict(), numbers(batches)
    dataset.take_log()
    with wrap() as resumed:
        resumed.load_state_dict(state)
        assert numbers(resumed) == rest
    assert sorted(index for _, index in dataset.take_log()) == sorted(itertools.chain(*rest))


def test_a_state_moves_between_a_list_and_a_data_set_that_workers_read():
    graphs = molecules(20)
    saving = PrefetchLoader(DataLoader(graphs, 3, True, num_workers=1), "cpu")
    next(batches := iter(saving))
    loading = PrefetchLoader(DataLoader(OwnDataset(graphs), 3, True, num_workers=1), "cpu")
    loading.load_state_dict(saving.state_dict())
    assert same(read(loading), read(batches))


def test_out_of_order_it_cannot_resume():
    loader = PrefetchLoader(noisy(in_order=False), "cpu")
    assert sum(batch.num_graphs for batch in loader) == 14
    with pytest.raises(TypeError, match=r"cannot resume.*in_order=False"):
        loader.state_dict()


def test_padding_reads_no_item_in_the_training_process(device, tmp_path):
    dataset = Logging(molecules(20), tmp_path / "log")
    padded = PrefetchLoader(DataLoader(dataset, 4, num_workers=1), device, pad=True)
    found = read(padded, device)
    assert os.getpid() not in {pid for pid, _ in dataset.take_log()}
    assert same(found, read(PrefetchLoader(DataLoader(dataset, 4), "cpu", pad=True)))
    assert padded.stats.shapes == 1


def test_new_persistent_workers_do_not_repeat_the_old_ones_draws():
    loader = PrefetchLoader(noisy(persistent_workers=True, num_workers=1), "cpu")
    noise = []
    for _ in range(2):
        with loader:
            noise.append(next(iter(loader)).noise)
    assert not torch.equal(*noise)


def fail(item):
    raise KeyError("no such molecule")


def stall(item):
    time.sleep(1)


def die(item):
    os.kill(os.getpid(), signal.SIGKILL)


def add_a_lambda(item):
    return item.clone().update({"note": lambda: 0})


@pytest.mark.timeout(120)
@pytest.mark.parametrize(
    ("transform", "options", "error", "message"),
    [
        (fail, {}, KeyError, "no such molecule"),
        (stall, {"timeout": 0.2}, RuntimeError, "timed out"),
        (die, {}, RuntimeError, "exited unexpectedly|killed by signal"),
        (add_a_lambda, {}, Exception, "pickle|local object"),
    ],
)
@pytest.mark.parametrize("collate", ["PyG's", "own"])
def test_what_goes_wrong_in_a_worker_is_an_error(transform, options, error, message, collate):
    dataset = OwnDataset(molecules(1), transform)
    inner = DataLoader(dataset, num_workers=1, **options)
    if collate == "own":
        inner = torch_data.DataLoader(dataset, num_workers=1, collate_fn=first, **options)
    with pytest.raises(error, match=message):
        list(PrefetchLoader(inner, "cpu"))


def test_every_kind_of_tensor_arrives_with_its_own_storage_and_no_file():
    table = torch.arange(1_000_000)
    dtypes = torch.bool, torch.uint16, torch.bfloat16, torch.float8_e4m3fn, torch.complex64
    batch = {
        **{str(dtype): torch.arange(6).to(dtype) for dtype in dtypes},
        "view": table[5:9],
        "same view": table[5:9],
        "strided": table[:12].view(3, 4).t()[::2],
        "expanded": torch.ones(1).expand(3),
        "channels last": torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "scalar": torch.tensor(3.5),
        "empty": torch.empty(2, 0),
        "leaf": torch.ones(2, requires_grad=True),
        "parameter": torch.nn.Parameter(torch.ones(2)),
        "sparse": torch.eye(3).to_sparse(),
        "edge_index": EdgeIndex([[0, 1], [1, 2]], sparse_size=(3, 3), sort_order="row"),
        "index": Index([0, 2], dim_size=4),
        "array": np.arange(3),
    }
    carried(batch)  # a spawned worker gets the originals in shared memory, which stays open
    gc.collect()
    before = open_files()
    found = carried(batch)
    assert open_files() <= before
    assert [type(value) for value in found.values()] == [type(value) for value in batch.values()]
    assert torch.equal(found.pop("sparse").to_dense(), batch.pop("sparse").to_dense())
    assert same(read([found]), read([batch]))
    assert (found["edge_index"].sort_order, found["index"].dim_size) == ("row", 4)
    assert found["channels last"].is_contiguous(memory_format=torch.channels_last)
    assert found["leaf"].requires_grad
    assert found["view"].untyped_storage().nbytes() == 32
    assert found["view"].data_ptr() != found["same view"].data_ptr()


def conjugate(items):
    return torch.tensor(items).conj()


def test_a_conjugate_view_arrives_with_its_values():
    loader = torch_data.DataLoader([1 + 2j], num_workers=1, collate_fn=conjugate)
    assert [batch.tolist() for batch in PrefetchLoader(loader, "cpu")] == [[1 - 2j]]


def test_a_large_tensor_stays_in_shared_memory():
    images, labels = carried([torch.rand(4, 3, 224, 224), torch.arange(4)])
    assert (images.is_shared(), labels.is_shared()) == (True, False)


class Stream(torch_data.IterableDataset):
    def __iter__(self):
        return ({"noise": torch.rand(2)} for _ in range(5))


def clusters(**options):
    pytest.importorskip("pymetis")
    parts = ClusterData(graph(), 6, log=False)
    return ClusterLoader(parts, batch_size=2, shuffle=True, num_workers=1, **options)


@pytest.mark.parametrize(
    "make",
    [
        clusters,
        lambda: torch_data.DataLoader(Stream(), 2, num_workers=2),
        lambda: torch_data.DataLoader(Stream(), None, num_workers=1, persistent_workers=True),
        lambda: torch_data.DataLoader(MOLECULES, 2, True, num_workers=1, collate_fn=first),
    ],
)
def test_any_loader_of_torchs_sends_one_message(make):
    with PrefetchLoader(make(), "cpu") as loader:
        assert same(run(loader), run(make()))
        batch = next(iter(loader))
    assert not batch["noise" if type(batch) is dict else "x"].is_shared()


def test_a_loader_that_iterates_in_its_own_way_is_left_as_it_is():
    class Counting(torch_data.DataLoader):
        def __iter__(self):
            self.epochs = getattr(self, "epochs", 0) + 1
            return super().__iter__()

    (batch,) = PrefetchLoader(inner := Counting([1], num_workers=1), "cpu")
    assert (inner.epochs, batch.is_shared()) == (1, True)


class CountingStream(torch_data.IterableDataset):
    epoch = 0

    def __len__(self):
        return 600

    def __iter__(self):
        self.epoch += 1
        return iter([self.epoch])


@pytest.mark.parametrize("has_started", [False, True])
@pytest.mark.parametrize(
    "make", [noisy, partial(torch_data.DataLoader, CountingStream(), num_workers=1)]
)
def test_persistent_workers_outlast_a_wrapper(make, has_started):
    def epochs(wrap):
        torch.manual_seed(0)
        loader = make(persistent_workers=True)
        found = read(loader) if has_started else []
        return found + [[len(wrap(loader)), read(wrap(loader))] for _ in range(3)]

    assert same(epochs(lambda loader: PrefetchLoader(loader, "cpu")), epochs(lambda loader: loader))


class SelfReferring(torch_data.DataLoader):
    def __init__(self):
        super().__init__([1], num_workers=1, persistent_workers=True, collate_fn=self.join)
        self.again = [self]

    def join(self, items):
        return items


def test_workers_end_with_the_loader():
    others = set(multiprocessing.active_children())
    list(PrefetchLoader(loader := SelfReferring(), "cpu"))
    assert b"pyg_prefetch._prefetch" not in pickle.dumps(loader)
    workers = set(multiprocessing.active_children()) - others
    del loader
    gc.collect()
    (worker,) = workers
    worker.join(60)  # torch does not wait for one that it has had to terminate
    assert not worker.is_alive()


def test_two_loops_cannot_share_persistent_workers():
    loader = noisy(persistent_workers=True)
    with pytest.raises(RuntimeError, match="taken over its persistent workers"):
        list(zip(PrefetchLoader(loader, "cpu"), PrefetchLoader(loader, "cpu"), strict=False))


def test_a_loader_need_not_be_hashable():
    loader = type("Comparing", (DataLoader,), {"__eq__": lambda *_: True})(MOLECULES, 7)
    assert len(list(PrefetchLoader(loader, "cpu"))) == 2


@pytest.mark.parametrize("base", [DataLoader, torch_data.DataLoader])
def test_subclasses_that_a_copy_would_break(base):
    closed = []
    closing = type("Closing", (base,), {"__del__": lambda _: closed.append(1)})
    passing = type("Passing", (base,), {"__getattr__": lambda s, name: getattr(s.dataset, name)})
    for cls in (closing, passing):
        loader = cls(OwnDataset([torch.ones(1)]), num_workers=1)
        assert len(list(PrefetchLoader(loader, "cpu"))) == 1
        assert not closed or cls is passing


def test_an_array_arrives_writable():
    assert carried(np.frombuffer(b"abc", np.uint8)).flags.writeable


def leave_at_the_third(item):
    if item == 3:
        time.sleep(0.2)
        os._exit(0)
    return torch.zeros(80_000)


@pytest.mark.timeout(120)
def test_a_worker_that_leaves_with_batches_unsent_is_an_error():
    dataset = OwnDataset(range(9), leave_at_the_third)
    loader = torch_data.DataLoader(dataset, num_workers=1, prefetch_factor=4, collate_fn=first)
    batches = iter(PrefetchLoader(loader, "cpu"))
    time.sleep(1)
    with pytest.raises((RuntimeError, OSError)):
        list(batches)


def test_closing_ends_the_persistent_workers():
    loader = PrefetchLoader(noisy(persistent_workers=True), "cpu")
    others = set(multiprocessing.active_children())
    list(loader)
    workers = set(multiprocessing.active_children()) - others
    list(loader)
    assert [worker.is_alive() for worker in workers] == [True, True]
    loader.close()
    assert [worker.is_alive() for worker in workers] == [False, False]


@pytest.mark.one_environment
def test_five_thousand_batches_can_be_kept_with_few_files():
    code = """
        import resource, torch
        from torch.utils.data import ConcatDataset
        from torch_geometric.data import Data
        from torch_geometric.loader import DataLoader
        from pyg_prefetch import PrefetchLoader
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        graphs = ConcatDataset([[Data(x=torch.ones(2, 1), y=torch.ones(1))] * 5000])
        loader = DataLoader(graphs, num_workers=1, multiprocessing_context="fork")
        print(len(list(PrefetchLoader(loader, "cpu"))))
    """
    assert run_python(code=code).split() == ["5000"]
