"""Trains one GCN with a subgraph loader: GraphSAINT, ShaDow, HGT or Cluster-GCN."""

import argparse
from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.data import Data, HeteroData
from torch_geometric.loader import ClusterLoader
from torch_geometric.nn import GCN
from toy import communities

from pyg_prefetch import (
    ClusterData,
    GraphSAINTRandomWalkSampler,
    HGTLoader,
    PrefetchLoader,
    ShaDowKHopSampler,
)

CITES = ("paper", "cites", "paper")


def make_loader(name: str, data: Data) -> Iterable[Data | HeteroData]:
    if name == "saint":
        return GraphSAINTRandomWalkSampler(data, 500, 2, num_steps=8, sample_coverage=20, log=False)
    if name == "shadow":
        return ShaDowKHopSampler(data, 2, 5, data.train_mask, batch_size=128, shuffle=True)
    if name == "cluster":  # it needs pymetis
        return ClusterLoader(ClusterData(data, 32, log=False), batch_size=4, shuffle=True)
    typed = HeteroData()
    typed["paper"].x, typed["paper"].y = data.x, data.y
    typed[CITES].edge_index = data.edge_index
    return HGTLoader(typed, [512, 512], ("paper", data.train_mask), batch_size=128, shuffle=True)


def loss_of(name: str, model: GCN, batch: Data | HeteroData) -> Tensor:
    """Each loader has its own way to say which of a batch's nodes to learn from."""
    if name == "hgt":  # the seeds come first
        papers = batch["paper"]
        out = model(papers.x, batch[CITES].edge_index)
        return F.cross_entropy(out[: papers.batch_size], papers.y[: papers.batch_size])
    out = model(batch.x, batch.edge_index)
    if name == "shadow":  # each subgraph has one seed, and only the seeds have labels
        return F.cross_entropy(out[batch.root_n_id], batch.y)
    losses = F.cross_entropy(out, batch.y, reduction="none")
    if name == "saint":  # the norm makes up for how often each node is drawn
        return (losses * batch.node_norm)[batch.train_mask].sum()
    return losses[batch.train_mask].mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--loader", choices=["saint", "shadow", "hgt", "cluster"], default="saint")
    name = parser.parse_args().loader

    torch.manual_seed(0)
    data = communities()
    loader = PrefetchLoader(make_loader(name, data))
    model = GCN(data.num_features, 32, num_layers=2, out_channels=8).to(loader.device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(8):
        for batch in loader:
            optimizer.zero_grad()
            loss_of(name, model, batch).backward()
            optimizer.step()
    print(loader.stats)

    with torch.no_grad():
        predicted = model.cpu()(data.x, data.edge_index).argmax(dim=1)
    print(f"test accuracy: {(predicted == data.y)[data.test_mask].float().mean():.3f}")


if __name__ == "__main__":
    main()
