"""Runs DGL GraphBolt as a contender of loading.py, which starts this as a child process.

DGL needs an environment of its own. For each line on standard input, this times one epoch and
prints the milliseconds per batch.
"""

import os
import sys
import time

import torch
from shapes import BATCH_SIZE, SHAPES, generate, pick


def main(name: str, batches: int) -> None:
    """Builds GraphBolt's loader for the graph called `name`, and times it on request."""
    os.environ["DGLBACKEND"] = "pytorch"  # or DGL's first import prints to standard output
    import dgl.graphbolt as gb

    shape = SHAPES[name]
    (sources, targets), x, y = generate(shape)
    indptr = torch.searchsorted(targets, torch.arange(shape.nodes + 1))
    graph = gb.fused_csc_sampling_graph(indptr.int(), sources.int())
    features = gb.BasicFeatureStore({("node", None, "x"): gb.TorchBasedFeature(x)})
    seeds = pick(shape.nodes, batches * BATCH_SIZE)
    items = gb.ItemSet((seeds.int(), y[seeds]), names=("seeds", "labels"))
    pipe = gb.ItemSampler(items, batch_size=BATCH_SIZE, shuffle=True)
    pipe = pipe.sample_neighbor(graph, shape.fanout[::-1])  # DGL lists the last hop first
    loader = gb.DataLoader(pipe.fetch_feature(features, node_feature_keys=["x"]))
    for _ in sys.stdin:
        start = time.perf_counter()
        count = sum(1 for _ in loader)
        print(1e3 * (time.perf_counter() - start) / count, flush=True)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
