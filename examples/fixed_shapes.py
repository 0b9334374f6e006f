"""Pads every batch to one shape, so that `torch.compile` can replay the model as a CUDA graph."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.nn import GraphSAGE
from toy import communities

from pyg_prefetch import DeviceHelper, NeighborLoader, PrefetchLoader


def forward(model: torch.nn.Module, batch: Data) -> Tensor:
    """The counts per hop are constants, so trimming to each layer needs no new trace."""
    out = model(
        batch.x,
        batch.edge_index,
        num_sampled_nodes_per_hop=batch.num_sampled_nodes,
        num_sampled_edges_per_hop=batch.num_sampled_edges,
    )
    return out[: batch.batch_size]


def main() -> None:
    torch.manual_seed(0)
    device = DeviceHelper().device
    data = communities().to(device, "x", "y")
    train = NeighborLoader(
        data, [10, 10], data.train_mask, batch_size=64, shuffle=True, drop_last=True
    )
    train = PrefetchLoader(train, device, pad=True)
    model = GraphSAGE(data.num_features, 64, 2, 8).to(device)
    compiled = torch.compile(model, mode="reduce-overhead", dynamic=False)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    for _ in range(3):
        for batch in train:
            optimizer.zero_grad()
            F.cross_entropy(forward(compiled, batch), batch.y[: batch.batch_size]).backward()
            optimizer.step()
    print(train.stats)

    test = PrefetchLoader(NeighborLoader(data, [10, 10], data.test_mask, batch_size=1024), device)
    with torch.no_grad():
        correct = [forward(model, b).argmax(dim=1) == b.y[: b.batch_size] for b in test]
    print(f"test accuracy: {torch.cat(correct).float().mean():.3f}")


if __name__ == "__main__":
    main()
