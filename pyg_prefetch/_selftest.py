"""The self-test behind `python -m pyg_prefetch`: it checks and times batches on this machine.

The `stock` loader is PyG's own `NeighborLoader`, or ours if PyG has no back end to sample with.
"""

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
from typing import NamedTuple, TypeAlias

import torch
import torch_geometric
from torch import Tensor
from torch_geometric import loader as pyg
from torch_geometric.data import Data, HeteroData

from . import DeviceHelper, NeighborLoader, PrefetchLoader, __version__
from ._keys import StoreKey, end_types
from ._prefetch import device as devices
from ._prefetch.cores import usable_cores

_NODES, _EDGES, _FEATURES, _FANOUT = 100_000, 1_500_000, 64, [10, 10]
_BATCHES, _BATCH_SIZE, _TIMED_EPOCHS = 24, 512, 4
_DELAY_MATRIX_SIZE, _DELAY_SECONDS = 2048, 0.05
_SEED_TYPE = "user"  # in the heterogeneous graph
_CHECKED_ATTRIBUTES = "x", "n_id", "pad_node_mask", "edge_index", "e_id", "pad_edge_mask"
_NAME_WIDTH = 40

Graph: TypeAlias = Data | HeteroData
Snapshot = dict[StoreKey, dict[str, Tensor]]  # the checked tensors of a batch or graph, by store


class _Case(NamedTuple):
    """One wrapped loader to check."""

    loader: PrefetchLoader
    graph: Graph  # what it samples from, on the host
    is_built_in: bool  # all cases with the built-in sampler must give the same batches of a graph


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
    graph, hetero_graph = _random_graph(), _random_hetero_graph()
    stock = _neighbor_loader(graph, pyg.NeighborLoader if _pyg_back_end() else NeighborLoader)
    cases = _path_cases(graph, stock, helper.device)
    cases |= _host_engine_cases(graph, hetero_graph, helper.device)
    if helper.is_gpu and devices.has_triton():
        cases |= _device_engine_cases(graph, hetero_graph, helper.device)
    failed = _check_cases(cases)

    timed = {
        name: case.loader
        for name, case in cases.items()
        if case.is_built_in and case.graph is graph and name not in failed
    }
    _print_timings(stock, timed, helper.device)
    print("```\n\n" + (f"FAILED: {'; '.join(failed)}" if failed else "OK"))
    return 1 if failed else 0


def _pyg_back_end() -> str | None:
    """Returns the name of the package that PyG's own sampler would use, if one is installed."""
    if torch_geometric.typing.WITH_PYG_LIB:
        return "pyg-lib"
    return "torch-sparse" if torch_geometric.typing.WITH_TORCH_SPARSE else None


def _print_environment(helper: DeviceHelper) -> None:
    """Prints the versions and the hardware that a bug report needs."""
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
    """A homogeneous graph with random edges and features, for the checks and the timings."""
    return Data(x=torch.randn(_NODES, _FEATURES), edge_index=torch.randint(_NODES, (2, _EDGES)))


def _random_hetero_graph() -> HeteroData:
    """Returns a graph with two node types of different sizes, and three edge types."""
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


def _path_cases(graph: Data, stock: pyg.NeighborLoader, device: torch.device) -> dict[str, _Case]:
    """Returns the cases that send the batches of the `stock` loader, by each way there is."""
    batches = list(stock)
    loaders = {
        "graph path": PrefetchLoader(stock, device, depth=2, engine="host"),
        "ordinary path": PrefetchLoader(batches, device, depth=3),
        "background, transform": PrefetchLoader(
            batches, device, background=True, transform=Data.clone
        ),
    }
    return {name: _Case(loader, graph, is_built_in=False) for name, loader in loaders.items()}


def _host_engine_cases(graph: Data, hetero: HeteroData, device: torch.device) -> dict[str, _Case]:
    """Returns the cases that sample on the host. Later cases are compared with these."""

    def case(source: Graph, feature_cache: int | None = None, pad: bool = False) -> _Case:
        loader = PrefetchLoader(
            _neighbor_loader(source), device, engine="host", feature_cache=feature_cache, pad=pad
        )
        return _Case(loader, source, is_built_in=True)

    return {
        "host engine": case(graph),
        "host engine, 25% cached": case(graph, feature_cache=graph.x.nbytes // 4),
        "host engine, padded": case(graph, pad=True),
        "host engine, heterogeneous": case(hetero),
        "host engine, heterogeneous, padded": case(hetero, pad=True),
    }


def _device_engine_cases(graph: Data, hetero: HeteroData, device: torch.device) -> dict[str, _Case]:
    """Returns the cases that sample on the GPU, with features in each place that it can read."""
    moved, pinned = copy.copy(graph).to(device, "x"), copy.copy(graph).pin_memory("x")
    moved_hetero, quarter = copy.copy(hetero).to(device, "x"), graph.x.nbytes // 4

    def case(source: Graph, feature_cache: int | None = None, pad: bool = False) -> _Case:
        loader = PrefetchLoader(
            _neighbor_loader(source), device, engine="device", feature_cache=feature_cache, pad=pad
        )
        return _Case(loader, hetero if source is moved_hetero else graph, is_built_in=True)

    return {
        "device engine, x on the GPU": case(moved),
        "device engine, x pinned": case(pinned),
        "device engine, pinned, 25% cached": case(pinned, feature_cache=quarter),
        "device engine, padded": case(moved, pad=True),
        "device engine, heterogeneous": case(moved_hetero),
        "device engine, heterogeneous, padded": case(moved_hetero, pad=True),
    }


def _check_cases(cases: dict[str, _Case]) -> list[str]:
    """Runs an epoch of each case, prints its verdict, and returns the names of those that fail."""
    print("\nbatches with delayed copies and a delayed consumer:")
    failed = []
    references: dict[int, list[Snapshot | None]] = {}  # the first built-in epoch of each graph
    for name, case in cases.items():
        torch.manual_seed(0)
        try:
            snapshots = _read_with_delays(case.loader)
            batches = [_verified(snapshot, case.graph, i) for i, snapshot in enumerate(snapshots)]
        except RuntimeError as error:  # the rest of the report is still worth having
            fault = f"FAILED: {error}"
        else:
            expected = batches
            if case.is_built_in:
                expected = references.setdefault(id(case.graph), batches)
            wrong = abs(_BATCHES - len(batches)) + list(map(_agree, batches, expected)).count(False)
            fault = f"{wrong} of {_BATCHES} WRONG" if wrong else ""
        print(f"  {name:<{_NAME_WIDTH}}{fault or 'right'}")
        if fault:
            failed.append(name)
    return failed


def _read_with_delays(loader: PrefetchLoader) -> list[Snapshot]:
    """Copies an epoch's batches without ever waiting for the device, while holding up its streams.

    First the copies to the device are late, which shows a missing wait. Then our reads are late,
    which shows memory that is reused too early.
    """
    snapshots, helper = [], loader.device_helper
    delay = _make_delay(helper)
    for i, batch in enumerate(loader):
        if i % 12 < 4:
            with helper.stream_context():
                delay()
        elif i % 12 >= 6:
            delay()
        snapshots.append(_snapshot(batch, Tensor.clone))
    return snapshots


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


def _snapshot(graph: Graph, convert: Callable[[Tensor], Tensor]) -> Snapshot:
    """Returns the checked tensors of a batch or graph, each passed through `convert`."""
    if isinstance(graph, HeteroData):
        stores = dict(graph.node_items() + graph.edge_items())
    else:
        stores = {None: graph}
    return {
        key: {name: convert(store[name]) for name in _CHECKED_ATTRIBUTES if name in store}
        for key, store in stores.items()
    }


def _verified(snapshot: Snapshot, graph: Graph, batch_number: int) -> Snapshot | None:
    """Returns the ids of a batch's real nodes and edges, or None if it does not match `graph`."""
    batch = {key: {name: t.cpu() for name, t in store.items()} for key, store in snapshot.items()}
    whole = _snapshot(graph, Tensor.detach)
    real_ids: Snapshot = {key: {} for key in whole}
    for key in whole:
        if "x" in whole[key]:
            if not _nodes_are_right(batch[key], whole[key]["x"]):
                return None
            real_ids[key]["n_id"] = batch[key]["n_id"][_real_nodes(batch[key])]
    for key in whole:
        if "edge_index" in whole[key]:
            ends = [batch[node_type] for node_type in end_types(key)]
            if not _edges_are_right(batch[key], ends, whole[key]["edge_index"]):
                return None
            real_ids[key]["e_id"] = batch[key]["e_id"][_real_edges(batch[key])]
    seeds = batch[_SEED_TYPE if isinstance(graph, HeteroData) else None]["n_id"][:_BATCH_SIZE]
    expected_seeds = torch.arange(_BATCH_SIZE) + batch_number * _BATCH_SIZE
    return real_ids if torch.equal(seeds, expected_seeds) else None


def _real_nodes(store: dict[str, Tensor]) -> Tensor:
    """Returns the mask of the nodes that are not padding."""
    return store.get("pad_node_mask", torch.ones_like(store["n_id"], dtype=torch.bool))


def _real_edges(store: dict[str, Tensor]) -> Tensor:
    """Returns the mask of the edges that are not padding."""
    return store.get("pad_edge_mask", torch.ones_like(store["e_id"], dtype=torch.bool))


def _nodes_are_right(store: dict[str, Tensor], graph_x: Tensor) -> bool:
    """Says whether a batch's real nodes have the graph's features, and its padding has zeros."""
    if not _all_below(store["n_id"], len(graph_x)):
        return False
    return torch.equal(store["x"], graph_x[store["n_id"]] * _real_nodes(store)[:, None])


def _edges_are_right(
    store: dict[str, Tensor], end_stores: list[dict[str, Tensor]], graph_edge_index: Tensor
) -> bool:
    """Says whether a batch's real edges are the graph's, and its padding joins only padding.

    `end_stores` has the batch's nodes of the source type, and those of the target type.
    """
    e_id, is_real = store["e_id"], _real_edges(store)
    if not _all_below(e_id, graph_edge_index.shape[1]):
        return False
    for row, nodes in enumerate(end_stores):
        positions = store["edge_index"][row]
        if not (
            _all_below(positions, len(nodes["n_id"]))
            and torch.equal(_real_nodes(nodes)[positions], is_real)
            and torch.equal(nodes["n_id"][positions[is_real]], graph_edge_index[row, e_id[is_real]])
        ):
            return False
    return True


def _all_below(ids: Tensor, count: int) -> bool:
    """Says whether all `ids` lie in `range(count)`. A race can leave any number in a batch."""
    return bool(((ids >= 0) & (ids < count)).all())


def _agree(batch: Snapshot | None, expected: Snapshot | None) -> bool:
    """Says whether a batch is verified, and has the ids of `expected` if that one is too."""
    if batch is None or expected is None:
        return batch is not None
    return all(
        torch.equal(ids, expected[key][name]) for key in batch for name, ids in batch[key].items()
    )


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
