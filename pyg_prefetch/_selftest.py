"""The check behind `python -m pyg_prefetch`."""

import argparse
import copy
import math
import platform
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from importlib.metadata import version
from typing import Any

import torch
import torch_geometric
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.loader import NeighborLoader

from . import DeviceHelper, NeighborSampler, PrefetchLoader, __version__

_NODES, _EDGES, _FEATURES, _FANOUT = 100_000, 1_500_000, 64, [10, 10]
_BATCHES, _BATCH_SIZE = 24, 512
_DELAY_SIZE, _DELAY_SECONDS = 2048, 0.05


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m pyg_prefetch", description="Checks this machine.")
    parser.add_argument("--device", help="by default CUDA, then XPU, then the CPU")
    try:
        helper = DeviceHelper(parser.parse_args(argv).device)
    except ValueError as error:
        parser.error(str(error))
    flags = torch_geometric.typing
    back_end = flags.WITH_PYG_LIB and "pyg-lib" or flags.WITH_TORCH_SPARSE and "torch-sparse"  # noqa: RUF021
    name = getattr(helper.module, "get_device_name", lambda _: platform.machine())(helper.device)
    print(
        f"pyg_prefetch {__version__}, Python {platform.python_version()}, "
        f"torch {torch.__version__}, PyG {torch_geometric.__version__}, numba {version('numba')}\n"
        f"device: {helper.device} ({name})\n"
        f"sampling back end: {back_end or 'none, so every contender uses the built-in sampler'}"
    )

    torch.manual_seed(0)
    data = Data(x=torch.randn(_NODES, _FEATURES), edge_index=torch.randint(_NODES, (2, _EDGES)))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Using 'NeighborSampler' without")
        loader = NeighborLoader(
            data,
            _FANOUT,
            torch.arange(_BATCHES * _BATCH_SIZE),
            batch_size=_BATCH_SIZE,
            neighbor_sampler=None if back_end else NeighborSampler(data, _FANOUT),
        )
    is_right = _check(data, loader, helper.device)
    _time(loader, helper.device)
    print("\nOK" if is_right else "\nFAILED: some batches were wrong")
    return 0 if is_right else 1


def _check(data: Data, loader: Any, device: torch.device) -> bool:
    print("\nbatches with delayed copies and a delayed consumer:")
    batches, cache = list(loader), data.x.nbytes // 4
    fast = partial(PrefetchLoader, loader, device, depth=2, fast_sampling=True)
    cases = {
        "graph path": PrefetchLoader(loader, device, depth=2),
        "built-in sampler": fast(),
        "feature cache": fast(feature_cache=cache),
        "ordinary path": PrefetchLoader(batches, device, depth=3),
        "background, transform": PrefetchLoader(batches, device, background=True, transform=_clone),
    }
    faults = 0
    for name, case in cases.items():
        with case:
            wrong = _count_wrong(data, _read_late(case))
        print(f"  {name:<34}{f'{wrong} of {_BATCHES} WRONG' if wrong else 'right'}")
        faults += wrong
    return not faults


def _clone(batch: Data) -> Data:
    return batch.clone()


def _read_late(loader: PrefetchLoader) -> list[list[Tensor]]:
    """Never waits for the device, and holds up the copies and the reads in turn.

    A late copy shows a missing wait, and a late read shows memory that is reused too early.
    """
    reads, delay = [], _delay(loader.device_helper)
    for i, batch in enumerate(loader):
        if i % 12 < 4:
            with loader.device_helper.stream_context():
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


def _count_wrong(data: Data, reads: list[list[Tensor]]) -> int:
    wrong = abs(_BATCHES - len(reads))
    for i, read in enumerate(reads):
        x, edge_index, n_id, e_id = (tensor.cpu() for tensor in read)
        bounds = (n_id, _NODES), (e_id, _EDGES), (edge_index, len(n_id))
        wrong += not (
            all(((ids >= 0) & (ids < bound)).all() for ids, bound in bounds)
            and torch.equal(n_id[:_BATCH_SIZE], torch.arange(_BATCH_SIZE) + i * _BATCH_SIZE)
            and torch.equal(x, data.x[n_id])
            and torch.equal(n_id[edge_index], data.edge_index[:, e_id])
        )
    return wrong


def _time(loader: Any, device: torch.device) -> None:
    print("\nms per batch, with a small step:")
    weight = torch.randn(_FEATURES, _FEATURES, device=device)

    def plain() -> Iterator[Data]:
        return (copy.copy(batch).to(device) for batch in loader)

    contenders: dict[str, Callable[[], Iterator[Data]]] = {
        "plain loop": plain,
        "PyG's PrefetchLoader": torch_geometric.loader.PrefetchLoader(loader, device).__iter__,
        "pyg_prefetch": PrefetchLoader(loader, device).__iter__,
        "pyg_prefetch, fast_sampling=True": PrefetchLoader(
            loader, device, fast_sampling=True
        ).__iter__,
    }
    best = dict.fromkeys(contenders, float("inf"))
    for _ in range(4):
        for name, epoch in contenders.items():
            start = time.perf_counter()
            totals = [(batch.x.to(device) @ weight).sum() for batch in epoch()]
            torch.stack(totals).cpu()  # waits for the device
            best[name] = min(best[name], 1e3 * (time.perf_counter() - start) / _BATCHES)
    for name, ms in best.items():
        print(f"  {name:<34}{ms:7.2f} {best['plain loop'] / ms:6.2f}x")
