"""Runs on each of two ranks, and writes to rankN.json the samples that each set-up gave it.

The single-process tests of Lightning import its loaders and its model too.
"""

import json
import os
import warnings
from pathlib import Path

import lightning
import torch
from support import graph
from torch.utils.data import DataLoader
from torch_geometric.data import Data
from torch_geometric.data.lightning import LightningNodeData
from torch_geometric.loader import DataLoader as GraphsLoader
from torch_geometric.loader import NeighborLoader

from pyg_prefetch import PrefetchLoader, SizeBatchSampler


def ids_of(batch):
    """Reduces a sampled graph, or a tensor of numbers, to the ids of its samples."""
    return {"ids": getattr(batch, "input_id", batch)}


# `Recorder` fails on a batch without "ids", which shows if Lightning's copy loses these options.
OPTIONS = {"device": "cpu", "transform": ids_of, "depth": 2}


def plain(**options):
    """Returns a wrapped torch `DataLoader` over 16 numbers."""
    return PrefetchLoader(DataLoader(range(16), batch_size=2, **options), **OPTIONS)


def nodes(**options):
    """Returns a wrapped `NeighborLoader` over 16 seed nodes."""
    loader = NeighborLoader(graph(16, 60), [2], batch_size=2, **options)
    return PrefetchLoader(loader, fast_sampling=True, **OPTIONS)


class NodeData(LightningNodeData):
    """PyG's data module, with each of its loaders wrapped."""

    def dataloader(self, *args, **kwargs):
        return PrefetchLoader(super().dataloader(*args, **kwargs), fast_sampling=True, **OPTIONS)


class Recorder(lightning.LightningModule):
    """A model that records the ids that it sees in each epoch, and the loader's path."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.seen = {}
        self.paths = set()

    def training_step(self, batch, index):
        if isinstance(self.trainer.train_dataloader, PrefetchLoader):
            self.paths.add(self.trainer.train_dataloader.stats.path)
        self.validation_step(batch, index)
        return self.weight.sum()

    def validation_step(self, batch, index):
        self.seen.setdefault(self.current_epoch, []).extend(batch["ids"].tolist())

    predict_step = validation_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Hooked(Recorder):
    """A `Recorder` that supplies its own loader through Lightning's hook."""

    def train_dataloader(self):
        return nodes(shuffle=True)


class Saving(Recorder):
    """A `Recorder` that saves a checkpoint after the first batch of its second epoch."""

    def on_train_batch_end(self, outputs, batch, index):
        if (self.current_epoch, index) == (1, 0):
            self.trainer.save_checkpoint("middle.ckpt")


class BySize(Saving):
    """It batches 31 graphs by a budget, and makes the sampler once the ranks know of each other."""

    def train_dataloader(self):
        graphs = [Data(x=torch.ones(1 + i % 7, 1), input_id=torch.tensor([i])) for i in range(31)]
        sampler = SizeBatchSampler(graphs, 20, shuffle=True)
        return PrefetchLoader(GraphsLoader(graphs, batch_sampler=sampler), **OPTIONS)


def run(method, model_class=Recorder, *args, shards=True, **kwargs):
    """Calls the Trainer's `method` on a new model, and returns what the model recorded."""
    model = model_class()
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=2,
        limit_val_batches=0 if method == "fit" else None,
        use_distributed_sampler=shards,
        logger=False,
        enable_progress_bar=False,
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        getattr(trainer, method)(model, *args, **kwargs)
    warned = any("cannot shard" in str(w.message) for w in caught)
    return {"epochs": list(model.seen.values()), "paths": sorted(model.paths), "warned": warned}


if __name__ == "__main__":
    data = NodeData(graph(16, 60), torch.arange(16), num_neighbors=[2], batch_size=2)
    results = {
        "fit": run("fit", Recorder, plain(shuffle=True)),
        "fit, graph": run("fit", Recorder, nodes(shuffle=True)),
        "fit, graph, workers": run("fit", Recorder, nodes(num_workers=1, persistent_workers=True)),
        "fit, graph, hook": run("fit", Hooked),
        "fit, graph, LightningNodeData": run("fit", Recorder, datamodule=data),
        "fit, graph, saving": run("fit", Saving, nodes(shuffle=True)),
        "resumed": run("fit", Recorder, nodes(shuffle=True), ckpt_path="middle.ckpt"),
        "by size": run("fit", BySize, shards=False),
        "by size, resumed": run("fit", BySize, shards=False, ckpt_path="middle.ckpt"),
        "validate": run("validate", Recorder, nodes()),
        "predict": run("predict", Recorder, nodes()),
        "predict, workers": run("predict", Recorder, plain(num_workers=1)),
        "unshardable": run("fit", Recorder, PrefetchLoader(torch.arange(16).split(2), **OPTIONS)),
    }
    Path(f"rank{os.environ['RANK']}.json").write_text(json.dumps(results))
