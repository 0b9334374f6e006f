"""Runs on each of two ranks, and writes what Accelerate made of 21 samples."""

import json
from pathlib import Path

from accelerate import Accelerator
from support import graph
from torch.utils.data import DataLoader
from torch_geometric.loader import NeighborLoader

from pyg_prefetch import PrefetchLoader
from pyg_prefetch.integrations.accelerate import prepare


def run(accelerator, loader):
    epochs = []
    for _ in range(2):
        own, gathered, syncs = [], [], []
        for batch in loader:
            ids = getattr(batch, "input_id", batch)
            with accelerator.accumulate():
                syncs.append(accelerator.sync_gradients)
            own += ids.tolist()
            gathered += accelerator.gather_for_metrics(ids).tolist()
        epochs.append({"own": own, "gathered": gathered, "syncs": syncs})
    stats = loader.base_dataloader.stats
    return {"epochs": epochs, "stats": [stats.path, stats.background, stats.batches]}


if __name__ == "__main__":
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    options = {"batch_size": 4, "shuffle": True}
    nodes = NeighborLoader(graph(21, 80), [2], filter_per_worker=False, **options)
    loaders = [
        prepare(accelerator, DataLoader(range(21), **options), background=True),
        prepare(accelerator, PrefetchLoader(nodes, fast_sampling=True, depth=3)),
    ]
    results = [run(accelerator, loader) for loader in loaders]
    Path(f"rank{accelerator.process_index}.json").write_text(json.dumps(results))
    accelerator.end_training()
