"""Every kind of batch arrives with the same types and values, and its source is unchanged."""

import collections
import dataclasses
import threading
import types

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given
from hypothesis import strategies as st
from support import graph, hetero_graph, needs_torch_sparse, read, repeatable, same, snapshot
from torch.nn.utils.rnn import pack_sequence
from torch.utils import _pytree
from torch_geometric import EdgeIndex, Index
from torch_geometric.data import Batch, Data

from pyg_prefetch import PrefetchLoader, register_type
from pyg_prefetch._prefetch.tree import MAX_NESTING

T = torch.arange(6.0)
Point = collections.namedtuple("Point", "x label")


def move(batch, device, parts, **options):
    """Sends `batch` often enough to show a race on its `parts`, which must keep their values."""
    seen = []
    for moved in PrefetchLoader([batch] * 4, device, **options):
        assert type(moved) is type(batch)
        seen.append(snapshot(parts(moved), device))
    assert same(seen, [snapshot(parts(batch), torch.device("cpu"))] * 4)
    return moved


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: torch.Tensor
    name: str = "a"


class AttrDict(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class Pair(tuple):
    def __new__(cls, a, b):
        return super().__new__(cls, (a, b))


class Rows(list):
    pass


@pytest.mark.parametrize(
    ("batch", "parts"),
    [
        ((T, [T + 1]), lambda b: b),
        (Point(T, "a"), lambda b: b),
        (Pair(T, 2), lambda b: b),
        (Rows([T]), lambda b: b),
        (collections.OrderedDict(b=T, a=T + 1), lambda b: b),
        (collections.defaultdict(list, a=T), lambda b: [b, b.default_factory]),
        (collections.UserDict(a=T), lambda b: b["a"]),
        (collections.UserList([T]), lambda b: b[0]),
        (collections.deque([T], maxlen=3), lambda b: [b[0], b.maxlen]),
        (types.MappingProxyType({"a": T}), lambda b: b["a"]),
        (types.SimpleNamespace(a=T), lambda b: b.a),
        (AttrDict(a=T), lambda b: [b.a, b["a"]]),
        (Frozen(T), lambda b: [b.x, b.name]),
        (T.sort(), lambda b: [b.values, b.indices]),
        ([torch.Size([2]), 1, "s", None, b"b", np.ones(2), range(3), T], lambda b: b),
        ((graph(), "name", 3), lambda b: b),
        ([graph(), graph(seed=1)], lambda b: b),
        (Data(inner=graph(), extra={"a": (T,)}), lambda b: b),
        (hetero_graph(), lambda b: b),
        (T.expand(5, 6), lambda b: b),
        (T.expand(5000, 6), lambda b: b),
        (torch.randn(20_000, 8)[:, :2], lambda b: b),
        (torch.randn(300, 200).t(), lambda b: b),
        ([torch.empty(0, 3), torch.tensor(2), torch.empty(0, dtype=torch.bool)], lambda b: b),
        (torch.randn(4, dtype=torch.cfloat).conj(), lambda b: b),
        (torch.eye(3).to_sparse(), lambda b: [b.indices(), b.values(), b.shape]),
        (torch.eye(3).to_sparse_csr(), lambda b: [b.crow_indices(), b.col_indices(), b.values()]),
        (torch.eye(3).to_sparse_csc(), lambda b: [b.ccol_indices(), b.row_indices(), b.values()]),
        (pack_sequence([T, T[:2]]), lambda b: [b.data, b.batch_sizes.numpy()]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_type_and_values_are_kept(device, batch, parts):
    move(batch, device, parts)


@pytest.mark.parametrize("make", [graph, lambda: hetero_graph().node_type_subgraph(["paper"])])
def test_batch_can_still_be_split(device, make):
    moved = move(Batch.from_data_list([make(), make()]), device, lambda b: b)
    expected = Batch.from_data_list([make(), make()]).to_data_list()
    assert same(read(moved.to_data_list()), read(expected))


def test_property_setter_runs_once(device):
    class Scaled(Data):
        @property
        def size_cm(self):
            return self["size_cm"]

        @size_cm.setter
        def size_cm(self, metres):
            self["size_cm"] = metres * 100

    batch = Scaled()
    batch.size_cm = T
    move(batch, device, lambda b: b.size_cm)


@pytest.mark.parametrize("inference", [False, True])
def test_index_types_keep_their_caches(device, inference):
    edges = EdgeIndex([[0, 1, 1], [1, 0, 2]], sparse_size=(3, 4), sort_order="row").fill_cache_()
    index = Index([0, 1, 1], dim_size=3, is_sorted=True).fill_cache_()

    def parts(batch):
        assert [type(value) for value in batch] == [EdgeIndex, Index]
        return [dict(sorted(vars(value).items())) for value in batch]

    with torch.inference_mode(inference):
        moved = move([edges, index], device, parts)
    assert (moved[0].sort_order, moved[0].device) == ("row", device)


@needs_torch_sparse
def test_sparse_tensor(device):
    from torch_sparse import SparseTensor

    adj = SparseTensor.from_dense(torch.eye(4)).fill_cache_()
    move(Data(adj_t=adj), device, lambda b: [b.adj_t.csr(), b.adj_t.storage.colptr()])


def test_tensor_frame(device):
    frame = pytest.importorskip("torch_frame")
    kind = frame.numerical
    table = frame.TensorFrame({kind: torch.randn(6, 2)}, {kind: ["a", "b"]}, y=T)
    move(Data(tf=table), device, lambda b: [b.tf.feat_dict[kind], b.tf.y])


@pytest.mark.parametrize("locked", [False, True])
def test_tensor_dict(device, locked):
    tensordict = pytest.importorskip("tensordict")
    batch = tensordict.TensorDict({"a": T, "b": {"c": T + 1}}, [6], lock=locked)
    assert move(batch, device, lambda b: [b["a"], b["b", "c"]]).batch_size == (6,)


def test_to_method_is_honoured_on_the_callers_thread(gpu):
    threads = set()

    class Hiding:
        def __init__(self):
            self.parts = {"sent": T, "stays": T}

        def to(self, device):  # in place, and its result is out of reach of any walk
            threads.add(threading.current_thread())
            sent = self.parts["sent"] = self.parts["sent"].to(device)
            doubled = sent * 2
            self.get = lambda: doubled
            return self

    batch = Hiding()
    got = [(b.get() + 0, b.parts["stays"]) for b in PrefetchLoader([batch] * 4, gpu)]
    assert all(torch.equal(x.cpu(), T * 2) and stays is T for x, stays in got)
    assert batch.parts["sent"] is T
    assert threads == {threading.current_thread()}


def test_data_subclass_that_overrides_to(gpu):
    class Marked(Data):
        def to(self, device, *keys, non_blocking=False):
            self.visited = True
            return super().to(device, "x", non_blocking=non_blocking)

    batch = Marked(x=T, y=T + 1)
    moved = move(batch, gpu, lambda b: b.x)
    assert (moved.visited, moved.y.is_cpu, "visited" in batch) == (True, True, False)


def test_tensor_subclass_keeps_its_type(device):
    class Image(torch.Tensor):
        pass

    move(T.as_subclass(Image), device, lambda b: b.as_subclass(torch.Tensor))


class OutOfMemory:
    def to(self, device):
        raise torch.OutOfMemoryError("no room")


class Forgetful:
    def to(self, device):
        pass


@pytest.mark.parametrize(
    ("value", "error"), [(OutOfMemory(), torch.OutOfMemoryError), (Forgetful(), TypeError)]
)
def test_failing_to_names_the_key(gpu, value, error):
    with pytest.raises(error, match=r"batch\[0\]\['extra'\]"):
        list(PrefetchLoader([[Data(extra=value)]], gpu))


def test_host_and_device_tensors_mixed(device):
    source = ({"here": T.to(device) + i, "host": T + i} for i in range(4))
    got = read(PrefetchLoader(source, device), device)
    assert same(got, read({"here": T + i, "host": T + i} for i in range(4)))


def test_shared_tensor_stays_one_object(device):
    large = torch.zeros(100_000)
    loader = PrefetchLoader([{"a": large, "b": [large]}], device)
    (batch,) = loader
    assert batch["a"] is batch["b"][0]
    assert loader.stats.bytes_sent == (0 if device.type == "cpu" else large.nbytes)


@pytest.mark.parametrize("background", [False, True])
def test_gradient_reaches_the_host_parameter(device, background):
    weight = torch.nn.Parameter(torch.ones(3))
    source = ({"a": weight, "b": weight * 2} for _ in range(3))
    for batch in PrefetchLoader(source, device, background=background):
        assert batch["a"].device == device
        (batch["a"] + batch["b"]).sum().backward()
    assert weight.grad.tolist() == [9, 9, 9]


@pytest.fixture
def walked(device):
    """The CPU passes batches through unread, so "meta" stands in for it."""
    return torch.device("meta") if device.type == "cpu" else device


def test_cycles_and_deep_nesting_are_refused_with_the_path(walked):
    loop = {"key": []}
    loop["key"] += [loop, loop]
    with pytest.raises(ValueError, match=r"contains itself.*batch\['key'\]\[0\]"):
        list(PrefetchLoader([loop], walked))
    deep = T
    for _ in range(MAX_NESTING):
        deep = [deep, deep]  # 2**100 paths, but few objects
    assert len(list(PrefetchLoader([deep], walked))) == 1
    with pytest.raises(ValueError, match=f"{MAX_NESTING} levels"):
        list(PrefetchLoader([[deep]], walked))


def test_keep_on_host(walked):
    data = hetero_graph()
    batch = {"n_id": T, "also": T, "graph": data, "point": Point(T + 1, T + 2)}
    (moved,) = PrefetchLoader([batch], walked, keep_on_host=["n_id", "y", "author", "label"])
    assert moved["n_id"] is T
    assert moved["graph"]["paper"].y is data["paper"].y
    assert moved["graph"]["author"].x is data["author"].x
    assert moved["point"].label.is_cpu
    sent = moved["also"], moved["graph"]["paper"].x, moved["point"].x
    assert {tensor.device for tensor in sent} == {walked}


def test_registered_types(device):
    class Box:
        def __init__(self, item):
            self.item = item

    ByAttributes, ByFunctions, ByPytree = (type(name, (Box,), {}) for name in "ABC")
    register_type(ByAttributes)
    register_type(ByFunctions, lambda b: ([b.item], None), lambda new, _: ByFunctions(*new))
    _pytree.register_pytree_node(ByPytree, lambda b: ([b.item], None), lambda c, _: ByPytree(*c))
    for cls in (ByAttributes, type("Sub", (ByAttributes,), {}), ByFunctions, ByPytree):
        move(cls({"a": T}), device, lambda b: b.item)
    unknown = Box(T)
    assert next(iter(PrefetchLoader([[unknown]], device)))[0] is unknown


@pytest.mark.parametrize("args", [(3,), (Rows, len), (Rows, None, len)])
def test_register_type_checks_its_arguments(args):
    with pytest.raises(TypeError, match="got"):
        register_type(*args)


DTYPES = [torch.bool, torch.uint8, torch.int16, torch.int64, torch.bfloat16, torch.float32]
DTYPES += [torch.float64, torch.complex64, torch.uint16, torch.float8_e4m3fn]
VIEWS = [
    lambda t: t,
    lambda t: t.transpose(0, -1),
    lambda t: t[..., ::2] if t.dim() else t,
    lambda t: t[1:] if t.dim() else t,
    lambda t: t.expand(2, *t.shape),
]
tensors = st.builds(
    lambda shape, dtype, view: view((torch.rand(shape) * 100).to(dtype)),
    st.lists(st.sampled_from([0, 1, 3, 40]), max_size=3),
    st.sampled_from(DTYPES),
    st.sampled_from(VIEWS),
)
batches = st.recursive(
    tensors | st.none() | st.integers() | st.text(max_size=2),
    lambda children: (
        st.lists(children, max_size=3)
        | st.tuples(children, children)
        | st.dictionaries(st.sampled_from("abc"), children)
        | st.builds(Point, children, children)
        | st.builds(lambda value: Data(value=value), children)
    ),
    max_leaves=10,
)


@repeatable(80, suppress_health_check=list(HealthCheck))
@given(source=st.lists(batches, max_size=4), depth=st.integers(1, 3), threads=st.integers(0, 2))
def test_random_batches(device, source, depth, threads):
    loader = PrefetchLoader(source, device, depth=depth, num_threads=threads)
    assert same(read(loader, device), read(source, torch.device("cpu")))
