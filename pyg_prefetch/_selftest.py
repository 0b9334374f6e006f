"""The self-test behind `python -m pyg_prefetch`: it checks and times batches on this machine."""

import argparse
import copy
import math
import os
import platform
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from importlib.metadata import version
from typing import Any, TypeAlias

import torch
import torch_geometric
from torch import Tensor
from torch_geometric import loader as pyg
from torch_geometric.data import Data, HeteroData

from . import (
    DeviceHelper,
    LinkNeighborLoader,
    NeighborLoader,
    PrefetchLoader,
    ShaDowKHopSampler,
    __version__,
    pack,
)
from ._keys import end_types
from ._prefetch import device as devices
from ._prefetch.cores import usable_cores

_NODES, _EDGES, _FEATURES, _FANOUT = 100_000, 1_500_000, 64, [10, 10]
_BATCHES, _BATCH_SIZE, _TIMED_EPOCHS = 24, 512, 4
_GRAPHS_PER_BATCH = 64
_DELAY_MATRIX_SIZE, _DELAY_SECONDS = 2048, 0.05
_SEED_TYPE = "user"  # in the heterogeneous graph
_NAME_WIDTH = 40
# Older releases of Intel's Triton say this if a kernel is given pinned host memory.
_REFUSES_PINNED = "doesn't reference XPU device memory"
_assert_equal = partial(torch.testing.assert_close, rtol=0, atol=0)

Graph: TypeAlias = Data | HeteroData


def main(argv: list[str] | None = None) -> int:
    """Prints the report, and returns the exit status: 1 if any case has failed."""
    parser = argparse.ArgumentParser("python -m pyg_prefetch", description="Checks this machine.")
    parser.add_argument("--device", help="by default CUDA, then XPU, then the CPU")
    try:
        helper = DeviceHelper(parser.parse_args(argv).device)
    except ValueError as error:
        parser.error(str(error))
    print("For a bug report, paste this block:\n\n```text")
    _print_environment(helper)

    torch.manual_seed(0)
    graph, hetero, device = _random_graph(), _random_hetero_graph(), helper.device
    stock = _neighbor_loader(graph, pyg.NeighborLoader if _pyg_back_end() else NeighborLoader)
    batches = list(stock)
    print("\nbatches with delayed copies and a delayed consumer:")
    verdicts: dict[str, str] = {}
    options: dict[str, Any]
    for name, source, options in (
        ("graph path", stock, {"depth": 2, "engine": "host"}),
        ("ordinary path", batches, {"depth": 3}),
        ("background, transform", batches, {"background": True, "transform": Data.clone}),
    ):
        verdicts |= _check({name: PrefetchLoader(source, device, **options)}, graph)
    engines = ["host", "device"] if helper.is_gpu and devices.has_triton() else ["host"]
    loaders = _loaders(graph, engines, device)
    verdicts |= _check(loaders, graph)
    verdicts |= _check(_loaders(hetero, engines, device), hetero)
    for name, (loader, options) in _other_loaders(graph).items():
        verdicts[name] = _report(name, partial(_compare_with_cpu, loader, device, options))

    right = {name: loaders[name] for name in loaders if verdicts[name] == "right"}
    _print_timings(stock, right, device)
    failed = [name for name in verdicts if not verdicts[name].startswith(("right", "skipped"))]
    print("```\n\n" + (f"FAILED: {'; '.join(failed)}" if failed else "OK"))
    return 1 if failed else 0


def _pyg_back_end() -> str | None:
    """Returns the name of the package that PyG's own sampler would use, if one is installed."""
    if torch_geometric.typing.WITH_PYG_LIB:
        return "pyg-lib"
    return "torch-sparse" if torch_geometric.typing.WITH_TORCH_SPARSE else None


def _print_environment(helper: DeviceHelper) -> None:
    if hasattr(helper.module, "get_device_name"):
        device_name = helper.module.get_device_name(helper.device)
    else:
        device_name = platform.machine()
    back_end = _pyg_back_end() or "none, so every contender uses the built-in sampler"
    print(
        f"pyg_prefetch {__version__}, Python {platform.python_version()}, "
        f"torch {torch.__version__}, PyG {torch_geometric.__version__}, numba {version('numba')}\n"
        f"{platform.platform()}, {usable_cores():g} usable cores\n"
        f"device: {helper.device} ({device_name})\n"
        f"sampling back end: {back_end}"
    )
    if not helper.is_gpu:
        print("device engine: not run, as it needs a GPU")
    elif not devices.has_triton():
        print("device engine: not run, as it needs Triton")
    else:
        import triton

        compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
        print(f"device engine: Triton {triton.__version__}, C compiler {compiler or 'MISSING'}")


def _random_graph() -> Data:
    return Data(x=torch.randn(_NODES, _FEATURES), edge_index=torch.randint(_NODES, (2, _EDGES)))


def _random_hetero_graph() -> HeteroData:
    graph = HeteroData()
    graph[_SEED_TYPE].x = torch.randn(_NODES, _FEATURES)
    graph["item"].x = torch.randn(_NODES // 2, _FEATURES // 2)
    for src, dst in ((_SEED_TYPE, _SEED_TYPE), (_SEED_TYPE, "item"), ("item", _SEED_TYPE)):
        ends = [torch.randint(graph[end].num_nodes, (_EDGES // 3,)) for end in (src, dst)]
        graph[src, "to", dst].edge_index = torch.stack(ends)
    return graph


def _neighbor_loader(graph: Graph, loader_class: type = NeighborLoader) -> pyg.NeighborLoader:
    """Returns a loader whose seeds are the first nodes, in order."""
    seeds = torch.arange(_BATCHES * _BATCH_SIZE)
    input_nodes = (_SEED_TYPE, seeds) if isinstance(graph, HeteroData) else seeds
    return loader_class(graph, _FANOUT, input_nodes, batch_size=_BATCH_SIZE)


def _loaders(graph: Graph, engines: list[str], device: torch.device) -> dict[str, PrefetchLoader]:
    """Each engine with the features in each place that it can read. All give the same batches."""
    loaders = {}

    def add(engine: Any, detail: str, source: Graph, **options: Any) -> None:
        kind = "heterogeneous" if isinstance(graph, HeteroData) else ""
        name = ", ".join(filter(None, [f"{engine} engine", kind, detail]))
        loaders[name] = PrefetchLoader(_neighbor_loader(source), device, engine=engine, **options)

    add("host", "", graph)
    add("host", "padded", graph, pad=True)
    if isinstance(graph, Data):
        add("host", "25% cached", graph, feature_cache=graph.x.nbytes // 4)
    if "device" in engines:
        moved = copy.copy(graph).to(device, "x")
        add("device", "x on the GPU" if isinstance(graph, Data) else "", moved)
        add("device", "padded", moved, pad=True)
        if isinstance(graph, Data):
            pinned = copy.copy(graph).pin_memory("x")
            add("device", "x pinned", pinned)
            if torch.version.hip is None:
                add("device", "pinned, 25% cached", pinned, feature_cache=graph.x.nbytes // 4)
            else:
                _report(
                    "device engine, pinned, 25% cached", lambda: "skipped: ROCm cannot compile it"
                )
    return loaders


def _other_loaders(graph: Data) -> dict[str, tuple[Any, dict[str, Any]]]:
    """Loaders of the other kinds, each with the wrapper's options."""
    count, sizes = _BATCHES * _GRAPHS_PER_BATCH, torch.randint(5, 40, (100,)).tolist()
    molecules = [Data(x=torch.randn(n, 9), edge_index=torch.randint(n, (2, 2 * n))) for n in sizes]
    small_graphs = pack([molecules[i % 100] for i in range(count)], log=False)
    collated = partial(pyg.DataLoader, batch_size=_GRAPHS_PER_BATCH)
    # A transform has the workers read the graphs.
    transformed = copy.copy(small_graphs)
    transformed.transform = Data.clone

    numbered = copy.copy(graph).update({"n_id": torch.arange(_NODES)})
    seeds, size = torch.arange(_BATCHES * _BATCH_SIZE) % _NODES, _BATCH_SIZE
    links = LinkNeighborLoader(
        graph,
        _FANOUT,
        graph.edge_index[:, seeds],
        neg_sampling="binary",
        batch_size=size,
        shuffle=True,
    )
    return {
        "collate path": (collated(small_graphs), {"depth": 3}),
        "collate path, padded": (collated(small_graphs), {"pad": True}),
        "collate path, workers": (collated(transformed, num_workers=2), {}),
        "links": (links, {"depth": 2}),
        "subgraphs (ShaDow)": (ShaDowKHopSampler(numbered, 2, 5, seeds, batch_size=size), {}),
    }


def _report(name: str, verdict_of: Callable[[], str]) -> str:
    try:
        verdict = verdict_of()
    except RuntimeError as error:  # the rest of the report is still worth having
        is_known = _REFUSES_PINNED in str(error)
        verdict = "skipped: this Triton reads no pinned memory" if is_known else f"FAILED: {error}"
    print(f"  {name:<{_NAME_WIDTH}}{verdict}")
    return verdict


def _verdict(loader: PrefetchLoader, verify: Callable[[int, Graph], None]) -> str:
    torch.manual_seed(0)
    batches = [batch.cpu() for batch in _read_with_delays(loader)]
    wrong = abs(_BATCHES - len(batches))
    for number, batch in enumerate(batches):
        try:
            verify(number, batch)
        except (AssertionError, IndexError):  # a race can leave any number in a batch
            wrong += 1
    return f"{wrong} of {_BATCHES} WRONG" if wrong else "right"


def _check(loaders: dict[str, PrefetchLoader], graph: Graph) -> dict[str, str]:
    """Each batch must match `graph`, and have the ids of the first right batch at its position."""
    expected: dict[int, list[Tensor]] = {}

    def verify(number: int, batch: Graph) -> None:
        ids = _verified_ids(batch, graph, number)
        _assert_equal(ids, expected.setdefault(number, ids))

    return {name: _report(name, partial(_verdict, loaders[name], verify)) for name in loaders}


def _compare_with_cpu(loader: Any, device: torch.device, options: dict[str, Any]) -> str:
    """Each batch must be the one that is made for the CPU with no thread, and have its own rows."""
    torch.manual_seed(0)
    expected = list(PrefetchLoader(loader, "cpu", num_threads=0, **options))
    bare = list(loader) if isinstance(loader, pyg.DataLoader) else None

    def verify(number: int, batch: Graph) -> None:
        _assert_equal(batch.to_dict(), expected[number].to_dict())
        rows = loader.data.x[batch.n_id] if bare is None else bare[number].x
        _assert_equal(batch.x[: len(rows)], rows)

    return _verdict(PrefetchLoader(loader, device, **options), verify)


def _read_with_delays(loader: PrefetchLoader) -> list[Graph]:
    """Copies an epoch's batches without ever waiting for the device, while holding up its streams.

    First the copies to the device are late, which shows a missing wait. Then our reads are late,
    which shows memory that is reused too early.
    """
    clones, helper = [], loader.device_helper
    delay = _make_delay(helper)
    for i, batch in enumerate(loader):
        if i % 12 < 4:
            with helper.stream_context():
                delay()
        elif i % 12 >= 6:
            delay()
        clones.append(batch.clone())
    return clones


def _make_delay(helper: DeviceHelper) -> Callable[[], None]:
    """Returns a function that keeps the current stream busy while the host makes a few batches."""
    if not helper.is_gpu:
        return lambda: None

    def multiply(times: int) -> None:
        weight = torch.eye(_DELAY_MATRIX_SIZE, device=helper.device)
        for _ in range(times):
            weight = weight @ weight

    for _ in range(2):  # the first run loads the kernel, so only the second is timed
        start = time.perf_counter()
        multiply(4)
        helper.module.synchronize(helper.device)
    seconds_each = (time.perf_counter() - start) / 4
    return partial(multiply, math.ceil(_DELAY_SECONDS / seconds_each))


def _verified_ids(batch: Graph, graph: Graph, number: int) -> list[Tensor]:
    """The ids of a batch's real nodes and edges. It raises unless the batch matches `graph`."""
    is_hetero = isinstance(graph, HeteroData)
    stores = dict(batch.node_items() + batch.edge_items()) if is_hetero else {None: batch}
    seeds = stores[_SEED_TYPE if is_hetero else None].n_id[:_BATCH_SIZE]
    _assert_equal(seeds, torch.arange(_BATCH_SIZE) + number * _BATCH_SIZE)

    real_ids = []
    for key, whole in graph.node_items() if is_hetero else [(None, graph)]:
        nodes, is_real = stores[key], _real_nodes(stores[key])
        _assert_equal(nodes.x, whole.x[nodes.n_id] * is_real[:, None])  # padding has zeros
        real_ids.append(nodes.n_id[is_real])
    for key, whole in graph.edge_items() if is_hetero else [(None, graph)]:
        edges = stores[key]
        is_real = getattr(edges, "pad_edge_mask", torch.ones_like(edges.e_id, dtype=torch.bool))
        for row, node_type in enumerate(end_types(key)):
            nodes, ends = stores[node_type], edges.edge_index[row]
            _assert_equal(_real_nodes(nodes)[ends], is_real)  # padding joins only padding
            _assert_equal(nodes.n_id[ends][is_real], whole.edge_index[row, edges.e_id][is_real])
        real_ids.append(edges.e_id[is_real])
    return real_ids


def _real_nodes(store: Any) -> Tensor:
    return getattr(store, "pad_node_mask", torch.ones_like(store.n_id, dtype=torch.bool))


def _print_timings(
    stock: pyg.NeighborLoader, ours: dict[str, PrefetchLoader], device: torch.device
) -> None:
    """Prints the best time per batch of a plain loop, PyG's prefetcher, and each of `ours`."""
    print("\nms per batch, with a small step:")
    weight = torch.randn(_FEATURES, _FEATURES, device=device)

    def plain_loop() -> Iterator[Data]:
        return (copy.copy(batch).to(device) for batch in stock)

    loaders: dict[str, Iterable[Data]] = {"PyG's PrefetchLoader": pyg.PrefetchLoader(stock, device)}
    loaders.update(ours)
    epochs = {"plain loop": plain_loop} | {name: each.__iter__ for name, each in loaders.items()}
    best = dict.fromkeys(epochs, math.inf)
    for _ in range(_TIMED_EPOCHS):
        for name, start_epoch in epochs.items():
            start = time.perf_counter()
            totals = [(batch.x.to(device) @ weight).sum() for batch in start_epoch()]
            torch.stack(totals).cpu()  # waits for the device
            best[name] = min(best[name], 1e3 * (time.perf_counter() - start) / _BATCHES)
    for name, ms in best.items():
        print(f"  {name:<{_NAME_WIDTH}}{ms:7.2f} {best['plain loop'] / ms:6.2f}x")
