"""Runs on each of two ranks, and writes to rankN.json what Accelerate gave that rank.

The 21 samples do not divide evenly, so Accelerate has to repeat some and trim them again.
"""

import json
from pathlib import Path

from accelerate import Accelerator
from support import graph
from torch.utils.data import DataLoader
from torch_geometric.loader import NeighborLoader

from pyg_prefetch import PrefetchLoader
from pyg_prefetch.integrations.accelerate import prepare


def run(accelerator, loader):
    """Runs two epochs, and returns what they gave.

    For each epoch, that is the ids that this rank saw, the ids gathered from all ranks, and whether
    each step synchronised gradients.
    """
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


def resumes(accelerator):
    """Returns whether a checkpoint from the second epoch gives the rest of that epoch again."""

    def prepared():
        nodes = NeighborLoader(graph(21, 80), [2], batch_size=2, shuffle=True)
        return prepare(accelerator, nodes, fast_sampling=True)

    first = prepared()
    list(first)
    expected = []
    for step, batch in enumerate(first):
        if step == 1:
            state = first.state_dict()
        elif step > 1:
            expected.append(batch.n_id.tolist())
    second = prepared()
    second.load_state_dict(state)
    return len(expected) == 4 and [batch.n_id.tolist() for batch in second] == expected


if __name__ == "__main__":
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    options = {"batch_size": 4, "shuffle": True}
    nodes = NeighborLoader(graph(21, 80), [2], filter_per_worker=False, **options)
    loaders = [
        prepare(accelerator, DataLoader(range(21), **options), background=True),
        prepare(accelerator, PrefetchLoader(nodes, fast_sampling=True, depth=3)),
    ]
    results = [run(accelerator, loader) for loader in loaders]
    assert resumes(accelerator)
    Path(f"rank{accelerator.process_index}.json").write_text(json.dumps(results))
    accelerator.end_training()
