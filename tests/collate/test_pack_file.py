"""`pack(path=...)` writes a whole file or none, and processes share its mapping."""

import errno
import gc
import mmap
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import tracemalloc
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, given
from hypothesis import strategies as st
from small_graphs import EXTRAS, OwnDataset, make_graph, molecules, run
from support import read, repeatable, same
from torch.utils.data import Subset
from torch_geometric import EdgeIndex
from torch_geometric.data import Data, InMemoryDataset
from torch_geometric.loader import DataLoader

from pyg_prefetch import PrefetchLoader, pack

pytestmark = [
    pytest.mark.filterwarnings("ignore:Unable to accurately infer"),
    pytest.mark.skipif(sys.platform != "linux", reason="reads /proc"),
]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "packed.pt"


def load(path):
    return torch.load(path, mmap=True, weights_only=False)


def inode_behind(tensor):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(address, 16) for address in line.split()[0].split("-"))
        if start <= tensor.data_ptr() < end:
            return int(line.split()[4])
    return None


def maps_scratch_files(path):
    """Such a file takes up room on the disk even after it has been deleted."""
    return f"{path.parent}/." in Path("/proc/self/maps").read_text()


class Large(Data):
    def __cat_dim__(self, key, *args, **kwargs):
        return {"cube": 2, "stacked": None}.get(key, super().__cat_dim__(key, *args, **kwargs))


def large(index):
    """About 2 MB if `index` is odd, so that some buffers go to the disk and some stay."""
    rng, n = torch.Generator().manual_seed(index), 10_000 * (index % 2) + index
    return Large(
        x=torch.rand(n, 16, generator=rng).bfloat16(),
        edge_index=torch.randint(max(n, 1), (2, 4 * n), generator=rng),
        cube=torch.rand(2, 3, n, 2, generator=rng, dtype=torch.complex64),
        stacked=torch.rand(300, 400, generator=rng) < 0.5,
        y=index,
        name=f"graph {index}",
    )


@repeatable(25, suppress_health_check=list(HealthCheck))
@given(
    form=st.sampled_from(["plain", "no features", "pairs", "hetero"]),
    extras=st.lists(st.sampled_from(list(EXTRAS)), unique=True, max_size=6),
    sizes=st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), min_size=1, max_size=6),
)
def test_the_file_holds_what_memory_would(path, form, extras, sizes):
    extras = list(dict.fromkeys([*extras, "num_nodes"]))
    graphs = [make_graph(form, extras, n, e if n else 0) for n, e in sizes]
    expected = read(pack(graphs, log=False))
    assert same(read(pack(graphs, path=path, log=False)), expected)
    assert same(read(load(path)), expected)


@pytest.mark.parametrize(("holder", "num_workers"), [(lambda d: d, 0), (lambda d: d, 2), (iter, 0)])
def test_large_graphs_are_mapped_and_cut_in_place(device, path, holder, num_workers):
    source = OwnDataset(range(24), large)
    packed = pack(holder(source), path=str(path), num_workers=num_workers, log=False)
    loader = PrefetchLoader(DataLoader(packed, 5), device)
    assert same(run(loader, device), run(DataLoader(pack(source, log=False), 5)))
    assert (type(packed), loader.stats.path, loader.stats.reason) == (
        InMemoryDataset,
        "collate",
        "",
    )
    assert {inode_behind(t) for t in (packed.x, packed[1].edge_index)} == {path.stat().st_ino}
    assert not maps_scratch_files(path)
    assert list(path.parent.iterdir()) == [path]


def test_few_graphs_are_in_memory_at_once(path):
    graph = large(1)
    tracemalloc.start()
    try:
        pack((graph for _ in range(60)), path=path, log=False)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < path.stat().st_size / 4


def test_the_file_opens_without_the_package(path):
    pack(molecules(9, "hetero"), path=path, log=False)
    program = (
        "import sys, torch; sys.modules['pyg_prefetch'] = None\n"
        "sys.exit(len(list(torch.load(sys.argv[1], mmap=True, weights_only=False))))"
    )
    assert subprocess.run([sys.executable, "-c", program, path], timeout=200).returncode == 9


def test_a_file_is_replaced_but_not_under_those_who_map_it(path):
    graphs = molecules(20)
    first = pack(graphs, path=path, log=False)
    second = pack(graphs, path=path, log=False)
    assert inode_behind(first.x) != inode_behind(second.x) == path.stat().st_ino
    second.x.zero_()
    assert same(read(load(path)), read(first))
    assert len(pack(first[:5], path=path, log=False)) == len(load(path)) == 5
    assert same(read(first), read(graphs))


def test_a_replaced_file_stays_private(path):
    path.touch(0o600)
    pack(molecules(3), path=path, log=False)
    assert path.stat().st_mode & 0o777 == 0o600


def test_edges_of_class_edge_index(path):
    edges = [EdgeIndex([[0, n], [1, 0]], sparse_size=(n + 1, n + 1)) for n in (1, 2, 3)]
    graphs = [Data(x=torch.rand(each.num_rows, 2), edge_index=each) for each in edges]
    assert same(read(pack(graphs, path=path, log=False)), read(pack(graphs, log=False)))


def test_what_path_may_be(tmp_path, path):
    with pytest.raises(ValueError, match="one file"):
        pack(molecules(), path=tmp_path)
    path.symlink_to(target := tmp_path / "new folder" / "größer.pt")
    assert len(pack(molecules(3), path=path, log=False)) == len(load(target)) == 3


@contextmanager
def files_limited_to(size, handler=signal.SIG_IGN):
    """Makes a write fail as it does on a full disk."""
    import resource

    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    earlier_handler = signal.signal(signal.SIGXFSZ, handler)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
        signal.signal(signal.SIGXFSZ, earlier_handler)


@pytest.fixture
def earlier_file_stays(path):
    path.write_bytes(b"earlier")
    yield
    assert (list(path.parent.iterdir()), path.read_bytes()) == ([path], b"earlier")


@pytest.mark.usefixtures("earlier_file_stays")
@pytest.mark.parametrize("megabytes", [1, 5, 15], ids=["reading", "joining", "saving"])
def test_a_full_disk_is_an_error(path, megabytes):
    with files_limited_to(megabytes << 20), pytest.raises(OSError, match=f"Errno {errno.EFBIG}"):
        pack(OwnDataset(range(24), large), path=path, log=False)
    assert not maps_scratch_files(path)


@pytest.mark.usefixtures("earlier_file_stays")
def test_ctrl_c_while_the_file_is_saved(path):
    with files_limited_to(15 << 20, signal.default_int_handler), pytest.raises(KeyboardInterrupt):
        pack(OwnDataset(range(24), large), path=path, log=False)


def failing(index):
    if index == 70:
        raise LookupError("no such graph")
    return large(1)


@pytest.mark.usefixtures("earlier_file_stays")
@pytest.mark.parametrize("num_workers", [0, 2])
def test_an_error_of_the_data_set(path, num_workers):
    with pytest.raises(LookupError, match="no such graph"):
        pack(OwnDataset(range(400), failing), path=path, num_workers=num_workers, log=False)


@pytest.mark.usefixtures("earlier_file_stays")
def test_a_data_set_that_is_refused_at_the_end(path):
    counter = iter(range(100))
    with pytest.raises(ValueError, match="twice"):
        pack(OwnDataset(range(4), lambda _: Data(y=next(counter))), path=path, log=False)


@pytest.mark.parametrize("count", [20, 21])
def test_ranks_that_pack_at_once_share_a_file_if_their_graphs_are_equal(path, count):
    graphs, others = molecules(21), []

    def overtaken():
        others.append(pack(graphs[:count], path=path, log=False))
        yield from graphs[:20]

    ours = pack(overtaken(), path=path, log=False)
    assert same([read(ours), read(load(path))], [read(graphs[:20])] * 2)
    assert same(read(others[0]), read(graphs[:count]))
    assert (inode_behind(ours.x) == inode_behind(others[0].x)) == (count == 20)
    assert list(path.parent.iterdir()) == [path]


def report(datasets, pipe):
    graphs = {name: dataset[1] for name, dataset in datasets.items()}
    pipe.send({n: (g.x.tolist(), g.y.tolist(), inode_behind(g.x)) for n, g in graphs.items()})


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_spawned_process_maps_the_file_unless_that_holds_something_else(tmp_path, method):
    def packed(name, value=1.0):
        graphs = [Data(x=torch.full((900, 2), value), y=torch.tensor([7])) for _ in range(6)]
        return pack(graphs, path=tmp_path / name, log=False)

    datasets = {name: packed(name) for name in ("plain", "replaced", "edited", "other edited")}
    datasets |= {"slice": packed("slice")[2:], "subset": Subset(packed("subset"), [4, 1])}
    for name in ("loaded", "loaded and replaced", "loaded shared"):
        packed(name)
        flag = mmap.MAP_SHARED if "shared" in name else mmap.MAP_PRIVATE
        with torch.serialization.set_default_mmap_options(flag):
            datasets[name] = load(tmp_path / name)
    for name in ("from_file", "from_file shared"):
        torch.arange(16.0).numpy().tofile(tmp_path / name)
        x = torch.from_file(str(tmp_path / name), "shared" in name, 16)
        datasets[name] = [None, Data(x=x, y=torch.ones(1).share_memory_())]
    inodes = {name: (tmp_path / name).stat().st_ino for name in datasets}
    packed("replaced", 2.0), packed("loaded and replaced", 2.0)
    datasets["edited"].x.numpy()[1300] = 3
    datasets["other edited"].y[1] = 8
    gc.collect()

    context = multiprocessing.get_context(method)
    ours, theirs = context.Pipe()
    process = context.Process(target=report, args=(datasets, theirs))
    process.start()
    theirs.close()
    found = ours.recv()
    process.join()
    for name, dataset in datasets.items():
        x, y, inode = found[name]
        assert (x, y) == (dataset[1].x.tolist(), dataset[1].y.tolist()), name
        is_mapped = name not in ("edited", "loaded and replaced")
        assert (inode == inodes[name] == inode_behind(dataset[1].x)) == is_mapped, name


def add_one(tensor):
    assert tensor.is_shared()
    tensor += 1


def test_torch_still_sends_its_own_shared_memory_but_a_file_beside_it_is_mapped():
    with tempfile.TemporaryDirectory(prefix="torch_", dir="/dev/shm") as folder:
        path = Path(folder, "packed.pt")
        packed = pack(molecules(3), path=path, log=False)
        assert inode_behind(packed.x) == path.stat().st_ino
    counter = torch.zeros(1).share_memory_()
    process = multiprocessing.get_context("spawn").Process(target=add_one, args=(counter,))
    process.start()
    process.join()
    assert counter.item() == 1


def test_spawned_workers_leave_the_mapping_in_place_and_no_file_open(path):
    def descriptors():
        gc.collect()
        return sum(os.path.realpath(fd) == str(path) for fd in Path("/proc/self/fd").iterdir())

    graphs = molecules(40)
    packed = pack(graphs, path=path, log=False)
    loader = DataLoader(packed, 8, num_workers=1, multiprocessing_context="spawn", timeout=200)
    assert same(run(loader), run(DataLoader(graphs, 8)))
    assert (inode_behind(packed.x), descriptors()) == (path.stat().st_ino, 1)
    del packed, loader
    assert descriptors() == 0
