"""Predicts a rating from the latest ratings before it: temporal sampling by edge time."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.data import HeteroData
from torch_geometric.nn import GraphSAGE, to_hetero
from toy import RATES, ratings

from pyg_prefetch import LinkNeighborLoader, PrefetchLoader


def make_loader(data: HeteroData, part: slice) -> PrefetchLoader:
    edges = data[RATES]
    loader = LinkNeighborLoader(
        data,
        [10],
        (RATES, edges.edge_index[:, part]),
        edge_label=edges.rating[part],
        edge_label_time=edges.edge_time[part] - 1,  # only strictly earlier ratings are inputs
        time_attr="edge_time",
        temporal_strategy="last",
        batch_size=128,
        shuffle=True,
    )
    return PrefetchLoader(loader)


def main() -> None:
    torch.manual_seed(0)
    data = ratings()
    train, test = make_loader(data, slice(3000, 10_000)), make_loader(data, slice(10_000, None))
    model = to_hetero(GraphSAGE(-1, 32, 1), data.metadata()).to(train.device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    def predict(batch: HeteroData) -> tuple[Tensor, Tensor]:
        z = model(batch.x_dict, batch.edge_index_dict)
        users, movies = batch[RATES].edge_label_index
        return (z["user"][users] * z["movie"][movies]).sum(dim=1), batch[RATES].edge_label

    for _ in range(5):
        for batch in train:
            optimizer.zero_grad()
            F.mse_loss(*predict(batch)).backward()
            optimizer.step()

    with torch.no_grad():
        errors = torch.cat([out - rating for out, rating in map(predict, test)])
    print(f"guessing the mean: {data[RATES].rating.std():.3f}")
    print(f"test RMSE: {errors.square().mean().sqrt():.3f}")


if __name__ == "__main__":
    main()
