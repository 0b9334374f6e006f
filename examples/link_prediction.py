"""Predicts which items users will like, on a heterogeneous graph."""

import argparse

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.data import HeteroData
from torch_geometric.nn import GraphSAGE, to_hetero
from torch_geometric.transforms import RandomLinkSplit, ToUndirected
from toy import communities, mean_roc_auc

from pyg_prefetch import DeviceHelper, LinkNeighborLoader, PrefetchLoader

LIKES = ("user", "likes", "item")


def make_loader(data: HeteroData, device: torch.device, engine: str | None) -> PrefetchLoader:
    if engine == "device":  # it reads the features where they lie
        data = data.to(device, "x")
    pairs = LIKES, data[LIKES].edge_label_index
    # Links that are edges of the graph are left out of their own batch.
    loader = LinkNeighborLoader(
        data, [10, 5], pairs, neg_sampling="binary", batch_size=512, shuffle=True
    )
    return PrefetchLoader(loader, device, engine=engine)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--device")
    parser.add_argument("--engine", choices=("host", "device"))
    parser.add_argument(
        "--hold-out",
        action="store_true",
        help="train on links that are taken out of the graph, as the device engine has to",
    )
    args = parser.parse_args()
    holds_out = args.hold_out or args.engine == "device"

    torch.manual_seed(0)
    graph, data = communities(), HeteroData()
    data["user"].x, data["item"].x = graph.x, graph.x.flip(1)
    data[LIKES].edge_index = graph.edge_index
    split = RandomLinkSplit(
        num_val=0.0,
        neg_sampling_ratio=0.0,
        disjoint_train_ratio=0.3 if holds_out else 0.0,
        edge_types=LIKES,
        rev_edge_types=("item", "rev_likes", "user"),
    )
    train_data, _, test_data = split(ToUndirected()(data))
    device = DeviceHelper(args.device).device
    train = make_loader(train_data, device, args.engine)
    test = make_loader(test_data, device, args.engine)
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
        results = [(scores(batch).cpu(), batch[LIKES].edge_label.cpu()) for batch in test]
    predicted, labels = (torch.cat(parts) for parts in zip(*results, strict=True))
    print(f"test accuracy: {((predicted > 0) == labels).float().mean():.3f}")
    print(f"test ROC-AUC: {mean_roc_auc(predicted, labels):.3f}")


if __name__ == "__main__":
    main()
