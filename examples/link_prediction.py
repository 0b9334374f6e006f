"""Predicts which items users will like, on a heterogeneous graph."""

import argparse

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.data import HeteroData
from torch_geometric.nn import GraphSAGE, to_hetero
from torch_geometric.transforms import RandomLinkSplit, ToUndirected
from toy import communities

from pyg_prefetch import DeviceHelper, LinkNeighborLoader, PrefetchLoader

LIKES = ("user", "likes", "item")


def make_loader(data: HeteroData, device: torch.device, engine: str | None) -> PrefetchLoader:
    if engine == "device":  # it reads the features where they lie
        data = data.to(device, "x")
    pairs = LIKES, data[LIKES].edge_label_index
    loader = LinkNeighborLoader(
        data, [10, 5], pairs, neg_sampling="binary", batch_size=512, shuffle=True
    )
    return PrefetchLoader(loader, device, engine=engine)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--device")
    parser.add_argument("--engine", choices=("host", "device"))
    args = parser.parse_args()

    torch.manual_seed(0)
    graph, data = communities(), HeteroData()
    data["user"].x, data["item"].x = graph.x, graph.x.flip(1)
    data[LIKES].edge_index = graph.edge_index
    split = RandomLinkSplit(
        num_val=0.0,
        neg_sampling_ratio=0.0,
        disjoint_train_ratio=0.3,
        edge_types=LIKES,
        rev_edge_types=("item", "rev_likes", "user"),
    )
    train_data, _, test_data = split(ToUndirected()(data))
    device = DeviceHelper(args.device).device
    train, test = (make_loader(part, device, args.engine) for part in (train_data, test_data))
    model = to_hetero(GraphSAGE(32, 32, 2), train_data.metadata()).to(train.device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    def scores(batch: HeteroData) -> Tensor:
        z = model(batch.x_dict, batch.edge_index_dict)
        users, items = batch[LIKES].edge_label_index
        return (z["user"][users] * z["item"][items]).sum(dim=1)

    for _ in range(args.epochs):
        for batch in train:
            optimizer.zero_grad()
            F.binary_cross_entropy_with_logits(scores(batch), batch[LIKES].edge_label).backward()
            optimizer.step()
    print(train.stats)

    with torch.no_grad():
        correct = [(scores(batch) > 0) == batch[LIKES].edge_label for batch in test]
    print(f"test accuracy: {torch.cat(correct).float().mean():.3f}")


if __name__ == "__main__":
    main()
