"""Times every way to feed a GPU, with and without a training step, and prints Markdown tables.

The first table is of neighbour sampling, and its stock rows need pyg-lib. The second is of other
loaders. A full run takes about 25 GB of host memory.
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
from shapes import SHAPES, Shape, pick
from timing import interleave, per_batch
from torch_geometric import loader as pyg
from torch_geometric.nn import GIN, GraphSAGE, global_add_pool

from pyg_prefetch import DeviceHelper, NeighborLoader, PrefetchLoader

Step = Callable[[Any], object]
Table = dict[str, dict[str, float]]  # by row and column


class Moved:
    """The baseline: a loop that calls `.to` on each batch of `loader`."""

    def __init__(self, loader: Iterable[Any], device: torch.device) -> None:
        self.loader = loader
        self.device = device

    def __iter__(self) -> Iterator[Any]:
        return (copy.copy(batch).to(self.device) for batch in self.loader)


def trainer(
    model: torch.nn.Module, loss: Step, device: torch.device, capture: bool = False
) -> Step:
    """Returns a step that trains `model` on `loss(batch)`. `capture` suits it to CUDA graphs."""
    optimizer = torch.optim.Adam(model.to(device).parameters(), capturable=capture)

    def step(batch: Any) -> None:
        optimizer.zero_grad()
        loss(batch).backward()
        optimizer.step()

    return step


def can_capture(device: torch.device) -> bool:
    """Returns whether `device` has CUDA graphs, which the simulated GPU does not."""
    return device.type == "cuda" and torch.backends.cuda.is_built()


def captured(step: Step, example: Any) -> Step:
    """Captures `step` as a CUDA graph, and returns a step that replays it.

    A batch of another shape than `example` gets the ordinary `step`.
    """
    static = example.clone()  # the graph always reads these tensors
    graph = torch.cuda.CUDAGraph()
    stream = torch.cuda.Stream()  # torch asks for a warm-up on a side stream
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


def sampling_contenders(
    data: Any, shape: Shape, args: argparse.Namespace, device: torch.device
) -> dict[str, Callable[[], Iterable[Any]]]:
    """Returns, for each row of the first table, a function that makes its loader."""
    on_gpu = copy.copy(data).to(device, "x", "y")
    pinned = copy.copy(data).pin_memory("x")
    fifth = data.x.nbytes // 5
    few_batches = max(1, args.batches // 8)  # for the slow rows that sample on a single thread
    workers = {"num_workers": args.workers, "persistent_workers": args.workers > 0}

    def loader(cls: Any, graph: Any, batches: int = args.batches, **more: Any) -> Any:
        seeds = pick(shape.nodes, batches * args.batch_size)
        options = {"batch_size": args.batch_size, "shuffle": True, "drop_last": True}
        return cls(graph, shape.fanout, seeds, **options, **more)

    def ours(graph: Any, engine: Any, **options: Any) -> PrefetchLoader:
        return PrefetchLoader(loader(NeighborLoader, graph), device, engine=engine, **options)

    rows: dict[str, Callable[[], Iterable[Any]]] = {}
    if torch_geometric.typing.WITH_PYG_LIB:
        stock = partial(loader, pyg.NeighborLoader)
        rows["stock and .to()"] = lambda: Moved(stock(data, few_batches), device)
        if device.type == "cuda":  # PyG's prefetcher takes an XPU only with IPEX
            rows["stock, workers, PyG's PrefetchLoader"] = lambda: pyg.PrefetchLoader(
                stock(data, **workers), device
            )
        rows["stock, workers, features on the GPU"] = lambda: Moved(
            stock(on_gpu, **workers), device
        )
    return rows | {
        "host engine": lambda: ours(data, "host"),
        "host engine, 20% cached": lambda: ours(data, "host", feature_cache=fifth),
        "host engine, all cached": lambda: ours(data, "host", feature_cache=6 * fifth),
        "device engine, features on the GPU": lambda: ours(on_gpu, "device"),
        "device engine, features pinned": lambda: ours(pinned, "device"),
        "device engine, pinned, 20% cached": lambda: ours(pinned, "device", feature_cache=fifth),
        "device engine, padded": lambda: ours(on_gpu, "device", pad=True),
    }


def time_sampling(case: str, args: argparse.Namespace, device: torch.device, table: Table) -> None:
    """Times neighbour sampling on the graph called `case`, and adds its columns to `table`."""
    shape = SHAPES[case]
    shape = shape._replace(nodes=int(shape.nodes * args.scale), edges=int(shape.edges * args.scale))
    contenders = sampling_contenders(graphs.homogeneous(shape), shape, args, device)
    model = GraphSAGE(shape.features, args.hidden, len(shape.fanout), 40)

    def loss(batch: Any) -> torch.Tensor:
        out = model(
            batch.x,
            batch.edge_index,
            num_sampled_nodes_per_hop=batch.num_sampled_nodes,
            num_sampled_edges_per_hop=batch.num_sampled_edges,
        )
        return F.cross_entropy(out[: batch.batch_size], batch.y[: batch.batch_size])

    def add_row(row: str, no_step_ms: float, training_ms: float, ceiling_ms: float) -> None:
        cells = table.setdefault(row, {})
        cells[f"{case}, no step"] = no_step_ms
        cells[f"{case}, training"] = training_ms
        cells[f"{case}, to ceiling"] = training_ms / ceiling_ms

    step = trainer(model, loss, device)
    # The ceiling is training on batches that are already on the device. No loader can beat it.
    ready = list(itertools.islice(contenders["host engine"](), 48))
    ceiling_cells = table.setdefault("ceiling: batches made beforehand", {})
    # The loaders are made one at a time, to bound the memory. Each is timed beside the ceiling.
    for row, make_loader in contenders.items():
        loader = make_loader()
        timers = {
            "no step": per_batch(loader, device),
            "training": per_batch(loader, device, step),
        }
        if "padded" in row and can_capture(device):
            replay = captured(trainer(model, loss, device, capture=True), next(iter(loader)))
            timers["captured"] = per_batch(loader, device, replay)
        timers["ceiling"] = per_batch(ready, device, step)
        times = interleave(timers, args.rounds)

        ceiling_cells[f"{case}, training"] = times["ceiling"]
        add_row(row, times["no step"], times["training"], times["ceiling"])
        if "captured" in times:
            add_row(
                f"{row}, as a CUDA graph", times["no step"], times["captured"], times["ceiling"]
            )


def time_other_loaders(args: argparse.Namespace, device: torch.device) -> Table:
    """Times training on small graphs and on images, and returns the second table."""
    size = min(128, args.batch_size)
    gin = GIN(9, args.hidden, 4, 1)
    dataset = graphs.Joined(graphs.molecules(size * args.batches))
    side = max(8, int(224 * args.scale))
    images = [torch.rand(size, 3, side, side) for _ in range(min(8, args.batches))]
    convolutions = torch.nn.Sequential(torch.nn.Conv2d(3, args.hidden // 4, 7, 2), torch.nn.ReLU())

    def graph_loss(batch: Any) -> torch.Tensor:
        per_node = gin(batch.x, batch.edge_index)
        per_graph = global_add_pool(per_node, batch.batch, batch.num_graphs)
        return F.mse_loss(per_graph[:, 0], batch.y)

    graph_step = trainer(gin, graph_loss, device)
    image_step = trainer(convolutions, lambda batch: convolutions(batch).mean(), device)
    workers = {"num_workers": min(4, args.workers), "persistent_workers": args.workers > 0}
    cases = {
        "molecules, already collated": (Copies(pyg.DataLoader(dataset, size)), graph_step),
        "molecules from DataLoader": (pyg.DataLoader(dataset, size, shuffle=True), graph_step),
        "the same with workers": (
            pyg.DataLoader(dataset, size, shuffle=True, **workers),
            graph_step,
        ),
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
    """A list of batches that yields shallow copies, since PyG moves a batch in place."""

    def __iter__(self) -> Iterator[Any]:
        return map(copy.copy, super().__iter__())


def show(table: Table) -> None:
    """Prints `table` as Markdown. A row may lack some of the columns."""
    columns: list[str] = []
    for row in reversed(table.values()):  # the last row has them all, in their order
        columns += [column for column in row if column not in columns]
    print("\n| ms per batch |", " | ".join(columns), "|")
    print("|" + "---|" * (1 + len(columns)))
    for name, row in table.items():
        cells = [f"{row[column]:.2f}" if column in row else "" for column in columns]
        print(f"| {name} |", " | ".join(cells), "|")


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
        parser.error("this benchmark needs a GPU; loading.py and training.py run without one")
    if helper.device.index is not None:
        helper.module.set_device(helper.device)
    name = helper.module.get_device_properties(helper.device).name
    print(f"{name}, torch {torch.__version__}, PyG {torch_geometric.__version__}")
    table: Table = {}
    for case in args.cases:
        time_sampling(case, args, helper.device, table)
    show(table)
    show(time_other_loaders(args, helper.device))


if __name__ == "__main__":
    main()
