"""The check behind `python -m pyg_prefetch`."""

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

import torch
import torch_geometric
from torch import Tensor
from torch_geometric import loader as pyg
from torch_geometric.data import Data

from . import DeviceHelper, NeighborLoader, PrefetchLoader, __version__
from ._graph import on_device
from ._pipeline.cores import usable_cores

_NODES, _EDGES, _FEATURES, _FANOUT = 100_000, 1_500_000, 64, [10, 10]
_BATCHES, _BATCH_SIZE, _ROUNDS = 24, 512, 4
_DELAY_SIZE, _DELAY_SECONDS = 2048, 0.05

Reads = list[list[Tensor]]
Cases = dict[str, PrefetchLoader]


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m pyg_prefetch", description="Checks this machine.")
    parser.add_argument("--device", help="by default CUDA, then XPU, then the CPU")
    try:
        helper = DeviceHelper(parser.parse_args(argv).device)
    except ValueError as error:
        parser.error(str(error))
    print("For a bug report, paste this block:\n\n```text")
    _describe(helper)
    torch.manual_seed(0)
    data = Data(x=torch.randn(_NODES, _FEATURES), edge_index=torch.randint(_NODES, (2, _EDGES)))
    stock = _loader(data, pyg.NeighborLoader if _back_end() else NeighborLoader)
    engines = _engines(data, helper)
    cases = _other_paths(stock, helper.device) | engines
    failed = _check(data, cases, engines)
    passed = {name: case for name, case in engines.items() if name not in failed}
    _time(stock, passed, helper.device)
    print("```\n\n" + (f"FAILED: {'; '.join(failed)}" if failed else "OK"))
    return 1 if failed else 0


def _back_end() -> str | None:
    flags = torch_geometric.typing
    return "pyg-lib" if flags.WITH_PYG_LIB else "torch-sparse" if flags.WITH_TORCH_SPARSE else None


def _describe(helper: DeviceHelper) -> None:
    name = getattr(helper.module, "get_device_name", lambda _: platform.machine())(helper.device)
    print(
        f"pyg_prefetch {__version__}, Python {platform.python_version()}, "
        f"torch {torch.__version__}, PyG {torch_geometric.__version__}, numba {version('numba')}\n"
        f"{platform.platform()}, {usable_cores():g} usable cores\n"
        f"device: {helper.device} ({name})\n"
        f"sampling back end: {_back_end() or 'none, so every contender uses the built-in sampler'}"
    )
    if not helper.is_gpu:
        print("device engine: not run, as it needs a GPU")
    elif not on_device.has_triton():
        print("device engine: not run, as it needs Triton")
    else:
        import triton

        compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
        print(f"device engine: Triton {triton.__version__}, C compiler {compiler or 'MISSING'}")


def _loader(data: Data, cls: type = NeighborLoader) -> pyg.NeighborLoader:
    return cls(data, _FANOUT, torch.arange(_BATCHES * _BATCH_SIZE), batch_size=_BATCH_SIZE)


def _other_paths(stock: pyg.NeighborLoader, device: torch.device) -> Cases:
    batches = list(stock)
    return {
        "graph path": PrefetchLoader(stock, device, depth=2, engine="host"),
        "ordinary path": PrefetchLoader(batches, device, depth=3),
        "background, transform": PrefetchLoader(batches, device, background=True, transform=_clone),
    }


def _engines(data: Data, helper: DeviceHelper) -> Cases:
    """For one seed they must all give the batches of the first."""
    device, quarter = helper.device, data.x.nbytes // 4
    host = partial(PrefetchLoader, _loader(data), device, engine="host")
    cases = {"host engine": host(), "host engine, 25% cached": host(feature_cache=quarter)}
    if not (helper.is_gpu and on_device.has_triton()):
        return cases
    ours = partial(PrefetchLoader, device=device, engine="device")
    moved, pinned = copy.copy(data).to(device, "x"), copy.copy(data).pin_memory("x")
    return cases | {
        "device engine, x on the GPU": ours(_loader(moved)),
        "device engine, x pinned": ours(_loader(pinned)),
        "device engine, pinned, 25% cached": ours(_loader(pinned), feature_cache=quarter),
    }


def _check(data: Data, cases: Cases, alike: Cases) -> list[str]:
    """Returns the names of those that fail."""
    print("\nbatches with delayed copies and a delayed consumer:")
    failed, model = [], Reads()
    for name, case in cases.items():
        torch.manual_seed(0)
        try:
            reads = [[tensor.cpu() for tensor in read] for read in _read_late(case)]
        except RuntimeError as error:  # the rest of the report is still worth having
            fault = f"FAILED: {error}"
        else:
            model = (model or reads) if name in alike else []
            wrong = _count_wrong(data, reads, model or reads)
            fault = f"{wrong} of {_BATCHES} WRONG" if wrong else ""
        print(f"  {name:<36}{fault or 'right'}")
        failed += [name] if fault else []
    return failed


def _clone(batch: Data) -> Data:
    return batch.clone()


def _read_late(loader: PrefetchLoader) -> Reads:
    """Never waits for the device, and holds up the copies and the reads in turn.

    A late copy shows a missing wait, and a late read shows memory that is reused too early.
    """
    reads, helper = [], loader.device_helper
    delay = _delay(helper)
    for i, batch in enumerate(loader):
        if i % 12 < 4:
            with helper.stream_context():
                delay()
        elif i % 12 >= 6:
            delay()
        reads.append([batch[key].clone() for key in ("x", "edge_index", "n_id", "e_id")])
    return reads


def _delay(helper: DeviceHelper) -> Callable[[], None]:
    """Keeps the current stream busy for longer than the host takes to make a few batches."""
    if not helper.is_gpu:
        return lambda: None

    def multiply(times: int) -> None:
        weight = torch.eye(_DELAY_SIZE, device=helper.device)
        for _ in range(times):
            weight = weight @ weight

    for _ in range(2):  # the first loads the kernel
        start = time.perf_counter()
        multiply(4)
        helper.module.synchronize(helper.device)
    return partial(multiply, math.ceil(4 * _DELAY_SECONDS / (time.perf_counter() - start)))


def _count_wrong(data: Data, reads: Reads, model: Reads) -> int:
    wrong = abs(_BATCHES - len(reads))
    for i, (read, expected) in enumerate(zip(reads, model, strict=False)):
        x, edge_index, n_id, e_id = read
        bounds = (n_id, _NODES), (e_id, _EDGES), (edge_index, len(n_id))
        wrong += not (
            all(((ids >= 0) & (ids < bound)).all() for ids, bound in bounds)
            and torch.equal(n_id[:_BATCH_SIZE], torch.arange(_BATCH_SIZE) + i * _BATCH_SIZE)
            and torch.equal(x, data.x[n_id])
            and torch.equal(n_id[edge_index], data.edge_index[:, e_id])
            and all(map(torch.equal, read, expected))
        )
    return wrong


def _time(stock: pyg.NeighborLoader, engines: Cases, device: torch.device) -> None:
    print("\nms per batch, with a small step:")
    weight = torch.randn(_FEATURES, _FEATURES, device=device)

    def plain() -> Iterator[Data]:
        return (copy.copy(batch).to(device) for batch in stock)

    wrapped: dict[str, Iterable[Data]] = {"PyG's PrefetchLoader": pyg.PrefetchLoader(stock, device)}
    if _back_end():
        wrapped[f"ours, keeping {_back_end()}"] = PrefetchLoader(stock, device)
    epochs = {"plain loop": plain} | {k: v.__iter__ for k, v in (wrapped | engines).items()}
    best = dict.fromkeys(epochs, math.inf)
    for _ in range(_ROUNDS):
        for name, epoch in epochs.items():
            start = time.perf_counter()
            totals = [(batch.x.to(device) @ weight).sum() for batch in epoch()]
            torch.stack(totals).cpu()  # waits for the device
            best[name] = min(best[name], 1e3 * (time.perf_counter() - start) / _BATCHES)
    for name, ms in best.items():
        print(f"  {name:<36}{ms:7.2f} {best['plain loop'] / ms:6.2f}x")
