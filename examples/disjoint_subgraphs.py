"""Trains SGFormer, a graph transformer that attends within each seed's own subgraph."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.nn.models import SGFormer
from toy import communities

from pyg_prefetch import NeighborLoader, PrefetchLoader

SIZES = {"trans_num_layers": 1, "gnn_num_layers": 2, "trans_dropout": 0.0, "gnn_dropout": 0.0}


def main() -> None:
    torch.manual_seed(0)
    data = communities()
    options = {"batch_size": 64, "shuffle": True, "replace": True, "disjoint": True}
    train, test = (
        PrefetchLoader(NeighborLoader(data, [10, 5], seeds, **options))
        for seeds in (data.train_mask, data.test_mask)
    )
    model = SGFormer(data.num_features, 32, 8, **SIZES).to(train.device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    def classify(batch: Data) -> tuple[Tensor, Tensor]:
        out = model(batch.x, batch.edge_index, batch.batch)  # `batch` names each node's seed
        return out[: batch.batch_size], batch.y[: batch.batch_size]

    for _ in range(6):
        for batch in train:
            optimizer.zero_grad()
            F.nll_loss(*classify(batch)).backward()
            optimizer.step()

    model.eval()
    with torch.no_grad():
        correct = [out.argmax(dim=1) == y for out, y in map(classify, test)]
    print(f"test accuracy: {torch.cat(correct).float().mean():.3f}")


if __name__ == "__main__":
    main()
