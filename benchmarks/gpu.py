"""Every way to feed a GPU, with and without a training step, as Markdown tables.

The stock rows of the first need pyg-lib. It takes about 25 GB of host memory.
"""

import argparse
import copy
import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import graphs
import torch
import torch.nn.functional as F
import torch_geometric
from shapes import SHAPES, pick
from timing import interleave, per_batch
from torch_geometric import loader as pyg
from torch_geometric.nn import GIN, GraphSAGE, global_add_pool

from pyg_prefetch import DeviceHelper, NeighborLoader, PrefetchLoader

Step = Callable[[Any], object]
Table = dict[str, dict[str, float]]  # by row and column


class Moved:
    def __init__(self, loader: Iterable[Any], device: torch.device) -> None:
        self.loader, self.device = loader, device

    def __iter__(self) -> Iterator[Any]:
        return (copy.copy(batch).to(self.device) for batch in self.loader)


def trainer(
    model: torch.nn.Module, loss: Step, device: torch.device, capture: bool = False
) -> Step:
    optimizer = torch.optim.Adam(model.to(device).parameters(), capturable=capture)

    def step(batch: Any) -> None:
        optimizer.zero_grad()
        loss(batch).backward()
        optimizer.step()

    return step


def can_capture(device: torch.device) -> bool:
    return device.type == "cuda" and torch.backends.cuda.is_built()


def captured(step: Step, example: Any) -> Step:
    """Replays `step` for batches of the shape of `example`."""
    static, graph, stream = example.clone(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step(static)
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        step(static)

    def replay(batch: Any) -> None:
        if batch.num_sampled_nodes != static.num_sampled_nodes:
            step(batch)
            return
        for key in ("x", "edge_index", "y"):
            static[key].copy_(batch[key])
        graph.replay()

    return replay


def sampling(name: str, args: argparse.Namespace, device: torch.device, table: Table) -> None:
    shape = SHAPES[name]
    shape = shape._replace(nodes=int(shape.nodes * args.scale), edges=int(shape.edges * args.scale))
    data, size = graphs.homogeneous(shape), args.batch_size
    on_gpu, pinned = copy.copy(data).to(device, "x", "y"), copy.copy(data).pin_memory("x")
    model = GraphSAGE(shape.features, args.hidden, len(shape.fanout), 40)

    def loss(b: Any) -> torch.Tensor:
        out = model(
            b.x, b.edge_index, None, None, None, None, b.num_sampled_nodes, b.num_sampled_edges
        )
        return F.cross_entropy(out[: b.batch_size], b.y[: b.batch_size])

    def loader(cls: Any, data: Any, batches: int = args.batches, **more: Any) -> Any:
        seeds = pick(shape.nodes, batches * size)
        return cls(data, shape.fanout, seeds, batch_size=size, shuffle=True, drop_last=True, **more)

    def ours(data: Any, engine: Any, **options: Any) -> PrefetchLoader:
        return PrefetchLoader(loader(NeighborLoader, data), device, engine=engine, **options)

    step, fifth = trainer(model, loss, device), data.x.nbytes // 5
    rows: dict[str, Callable[[], Iterable[Any]]] = {}
    if torch_geometric.typing.WITH_PYG_LIB:
        stock = partial(loader, pyg.NeighborLoader)
        workers = {"num_workers": args.workers, "persistent_workers": args.workers > 0}
        rows["stock and .to()"] = lambda: Moved(stock(data, max(1, args.batches // 8)), device)
        if device.type == "cuda":  # it takes an XPU only with IPEX
            rows["stock, workers, PyG's PrefetchLoader"] = lambda: pyg.PrefetchLoader(
                stock(data, **workers), device
            )
        rows["stock, workers, features on the GPU"] = lambda: Moved(
            stock(on_gpu, **workers), device
        )
        rows["ours, keeping pyg-lib"] = lambda: PrefetchLoader(
            stock(data, max(1, args.batches // 8)), device
        )
    rows |= {
        "host engine": lambda: ours(data, "host"),
        "host engine, 20% cached": lambda: ours(data, "host", feature_cache=fifth),
        "host engine, all cached": lambda: ours(data, "host", feature_cache=6 * fifth),
        "device engine, features on the GPU": lambda: ours(on_gpu, "device"),
        "device engine, features pinned": lambda: ours(pinned, "device"),
        "device engine, pinned, 20% cached": lambda: ours(pinned, "device", feature_cache=fifth),
        "device engine, padded": lambda: ours(on_gpu, "device", pad=True),
    }
    made = list(itertools.islice(ours(data, "host"), 48))
    for row, make in rows.items():  # one at a time, to bound the memory, each beside the ceiling
        batches = make()
        timers = {
            "no step": per_batch(batches, device),
            "training": per_batch(batches, device, step),
        }
        if "padded" in row and can_capture(device):
            replay = captured(trainer(model, loss, device, True), next(iter(batches)))
            timers["captured"] = per_batch(batches, device, replay)
        times = interleave({**timers, "ceiling": per_batch(made, device, step)}, args.rounds)
        table.setdefault("ceiling: batches made beforehand", {})[f"{name}, training"] = times[
            "ceiling"
        ]
        for label, key in ((row, "training"), (f"{row}, as a CUDA graph", "captured")):
            if key in times:
                found = times["no step"], times[key], times[key] / times["ceiling"]
                columns = (f"{name}, {column}" for column in ("no step", "training", "to ceiling"))
                table.setdefault(label, {}).update(zip(columns, found, strict=True))


def other_loaders(args: argparse.Namespace, device: torch.device) -> Table:
    size, gin = min(128, args.batch_size), GIN(9, args.hidden, 4, 1)
    dataset = graphs.Joined(graphs.molecules(size * args.batches))
    images = [
        torch.rand(size, 3, *[max(8, int(224 * args.scale))] * 2)
        for _ in range(min(8, args.batches))
    ]
    convolutions = torch.nn.Sequential(torch.nn.Conv2d(3, args.hidden // 4, 7, 2), torch.nn.ReLU())

    def graph_loss(b: Any) -> torch.Tensor:
        return F.mse_loss(global_add_pool(gin(b.x, b.edge_index), b.batch, b.num_graphs)[:, 0], b.y)

    graph_step = trainer(gin, graph_loss, device)
    image_step = trainer(convolutions, lambda batch: convolutions(batch).mean(), device)
    workers = {"num_workers": min(4, args.workers), "persistent_workers": args.workers > 0}
    cases = {
        "molecules, already collated": (Copies(pyg.DataLoader(dataset, size)), graph_step),
        "molecules from DataLoader": (pyg.DataLoader(dataset, size, True), graph_step),
        "the same with workers": (pyg.DataLoader(dataset, size, True, **workers), graph_step),
        "pageable images": (images * 4, image_step),
        "pinned images": ([batch.pin_memory() for batch in images] * 4, image_step),
    }
    table = {}
    for row, (loader, step) in cases.items():
        timers = {
            ".to()": per_batch(loader, device, lambda batch, step=step: step(batch.to(device))),
            "ours": per_batch(PrefetchLoader(loader, device), device, step),
        }
        if device.type == "cuda":
            timers["PyG's prefetcher"] = per_batch(pyg.PrefetchLoader(loader, device), device, step)
        table[row] = interleave(timers, args.rounds)
    return table


class Copies(list[Any]):
    """PyG moves a batch in place."""

    def __iter__(self) -> Iterator[Any]:
        return map(copy.copy, super().__iter__())


def show(table: Table) -> None:
    columns = list(dict.fromkeys(column for row in reversed(table.values()) for column in row))
    print("\n| ms per batch |", " | ".join(columns), "|\n|" + "---|" * (1 + len(columns)))
    for name, row in table.items():
        print(f"| {name} |", " | ".join(f"{row[c]:.2f}" if c in row else "" for c in columns), "|")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device")
    parser.add_argument("--cases", nargs="*", choices=list(SHAPES), default=list(SHAPES))
    defaults = {
        "batches": 96,
        "batch-size": 1024,
        "hidden": 256,
        "rounds": 2,
        "workers": 14,
        "scale": 1.0,
    }
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    args = parser.parse_args(argv)
    helper = DeviceHelper(args.device)
    if not helper.is_gpu:
        parser.error("this needs a GPU")
    if helper.device.index is not None:
        helper.module.set_device(helper.device)
    name = helper.module.get_device_properties(helper.device).name
    print(f"{name}, torch {torch.__version__}, PyG {torch_geometric.__version__}")
    table: Table = {}
    for case in args.cases:
        sampling(case, args, helper.device, table)
    show(table)
    show(other_loaders(args, helper.device))


if __name__ == "__main__":
    main()
