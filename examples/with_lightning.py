"""Trains with Lightning, which shards the wrapped loaders over all the devices it finds."""

import lightning
import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.nn import GraphSAGE
from toy import communities

from pyg_prefetch import NeighborLoader, PrefetchLoader


class Classifier(lightning.LightningModule):
    def __init__(self, data: Data) -> None:
        super().__init__()
        self.graph = data
        self.gnn = GraphSAGE(data.num_features, 64, 2, 8)

    def loader(self, seeds: Tensor, shuffle: bool) -> PrefetchLoader:
        loader = NeighborLoader(self.graph, [10, 10], seeds, batch_size=64, shuffle=shuffle)
        return PrefetchLoader(loader, self.device)

    def train_dataloader(self) -> PrefetchLoader:
        return self.loader(self.graph.train_mask, shuffle=True)

    def test_dataloader(self) -> PrefetchLoader:
        return self.loader(self.graph.test_mask, shuffle=False)

    def forward(self, batch: Data) -> tuple[Tensor, Tensor]:
        return self.gnn(batch.x, batch.edge_index)[: batch.batch_size], batch.y[: batch.batch_size]

    def training_step(self, batch: Data) -> Tensor:
        return F.cross_entropy(*self(batch))

    def test_step(self, batch: Data) -> None:
        out, y = self(batch)
        accuracy = (out.argmax(dim=1) == y).float().mean()
        self.log("accuracy", accuracy, batch_size=len(y), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.01)


def main() -> None:
    lightning.seed_everything(0)
    model = Classifier(communities())
    trainer = lightning.Trainer(max_epochs=3, logger=False, enable_checkpointing=False)
    trainer.fit(model)
    print(f"test accuracy: {trainer.test(model, verbose=False)[0]['accuracy']:.3f}")


if __name__ == "__main__":
    main()
