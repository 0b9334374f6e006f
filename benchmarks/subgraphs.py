"""Times GraphSAINT, ShaDow and HGT against the best stock set-up. Needs torch-sparse."""

import argparse
import tracemalloc
from typing import Any

import graphs
import torch
import torch_geometric
from shapes import BATCH_SIZE, SHAPES, pick
from timing import interleave, milliseconds, per_batch, report
from torch_geometric import loader as pyg
from torch_geometric.data import Data, HeteroData

import pyg_prefetch
from pyg_prefetch import PrefetchLoader

BATCHES = {"walk": 40, "shadow": 16, "hgt": 8, "induced": 16}  # in an epoch of each case
CPU = torch.device("cpu")


def make_loader(module: Any, case: str, data: Data, **more: Any) -> Any:
    """Returns the loader of `case`, with the class from `module`: PyG's or ours."""
    if case == "walk":
        return module.GraphSAINTRandomWalkSampler(data, 6000, 2, BATCHES[case], **more)
    seeds = pick(data.num_nodes, BATCHES[case] * BATCH_SIZE)
    more |= {"batch_size": BATCH_SIZE, "shuffle": True}
    if case == "shadow":
        return module.ShaDowKHopSampler(data, 2, 5, seeds, **more)
    if case == "induced":
        return module.NeighborLoader(data, [10, 10], seeds, subgraph_type="induced", **more)
    typed = HeteroData()
    typed["paper"].update({"x": data.x, "y": data.y})
    typed["paper", "cites", "paper"].edge_index = data.edge_index
    return module.HGTLoader(typed, [BATCH_SIZE] * 4, ("paper", seeds), **more)


def compare(case: str, data: Data, our_data: Data, threads: int, rounds: int) -> None:
    """Times every contender on one case, and prints the milliseconds per batch."""
    workers = {"num_workers": threads, "persistent_workers": True}
    ours = make_loader(pyg_prefetch, case, our_data)
    loaders = {
        "PyG": make_loader(pyg, case, data),
        "PyG with workers": make_loader(pyg, case, data, **workers),
        "ours, bare": ours,
        "ours, wrapped": PrefetchLoader(ours, CPU, num_threads=threads),
    }
    next(iter(loaders["PyG with workers"]))  # fork before anything is timed
    contenders = {name: per_batch(loader, CPU) for name, loader in loaders.items()}
    times = interleave(contenders, rounds, rest=0.1)
    report(f"{case}, {threads} threads", times, min(times["PyG"], times["PyG with workers"]))


def edge_sampler_memory(data: Data, draws: int = 3000) -> None:
    """Prints the memory that one batch of the edge sampler takes. PyG's is too much to run."""
    loader = pyg_prefetch.GraphSAINTEdgeSampler(data, draws)
    next(iter(loader))
    batch_ms = milliseconds(lambda: next(iter(loader)))
    tracemalloc.start()  # it sees the arrays of NumPy and numba, but not the batch's tensors
    batch = next(iter(loader))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    size = sum(value.nbytes for _, value in batch if isinstance(value, torch.Tensor))
    print(f"\nedge sampler, {draws} edges: {batch_ms:.1f} ms")
    print(f"  a batch of {size / 1e6:.1f} MB takes {peak / 1e6:.1f} MB of working memory")
    print(f"  PyG's would draw a matrix of {4 * draws * data.num_edges / 1e9:.0f} GB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    cases = [*BATCHES, "memory"]
    parser.add_argument("--cases", nargs="+", choices=cases, default=cases)
    parser.add_argument("--threads", type=int, default=2, help="ours, and PyG's workers")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if args.cases != ["memory"] and not torch_geometric.typing.WITH_TORCH_SPARSE:
        parser.error("the stock contenders need torch-sparse")
    print(f"torch {torch.__version__}, PyG {torch_geometric.__version__}")
    data = graphs.homogeneous(SHAPES["small"])
    # Our loaders move their graph onto huge pages, which would help the stock ones too.
    our_data = graphs.reloaded(data)
    for case in args.cases:
        if case == "memory":
            edge_sampler_memory(our_data)
        else:
            compare(case, data, our_data, args.threads, args.rounds)


if __name__ == "__main__":
    main()
