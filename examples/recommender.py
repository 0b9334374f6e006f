"""Recommends movies: trains on temporal links with negatives, then embeds every node as of then."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.nn import GraphSAGE, to_hetero
from toy import RATES, ratings

from pyg_prefetch import LinkNeighborLoader, NeighborLoader, PrefetchLoader

NOW, TOP = 10_000, 25
SAMPLING = {"num_neighbors": [10, 2], "time_attr": "edge_time", "temporal_strategy": "last"}


def main() -> None:
    torch.manual_seed(0)
    data = ratings()
    pairs, times = data[RATES].edge_index, data[RATES].edge_time
    links = LinkNeighborLoader(
        data,
        edge_label_index=(RATES, pairs[:, 3000:NOW]),
        edge_label_time=times[3000:NOW] - 1,
        neg_sampling={"mode": "binary", "amount": 2},
        batch_size=128,
        shuffle=True,
        **SAMPLING,
    )
    train = PrefetchLoader(links)
    model = to_hetero(GraphSAGE(-1, 32, 2), data.metadata()).to(train.device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    for batch in train:
        optimizer.zero_grad()
        z = model(batch.x_dict, batch.edge_index_dict)
        users, movies = batch[RATES].edge_label_index
        scores = (z["user"][users] * z["movie"][movies]).sum(dim=1)
        F.binary_cross_entropy_with_logits(scores, batch[RATES].edge_label).backward()
        optimizer.step()

    @torch.no_grad()
    def embed(kind: str) -> Tensor:
        now = torch.full((data[kind].num_nodes,), NOW - 1)
        nodes = NeighborLoader(data, input_nodes=kind, input_time=now, batch_size=256, **SAMPLING)
        parts = [
            model(batch.x_dict, batch.edge_index_dict)[kind][: batch[kind].batch_size]
            for batch in PrefetchLoader(nodes)
        ]
        return torch.cat(parts).cpu()

    best = (embed("user") @ embed("movie").T).topk(TOP).indices
    users, movies = pairs[:, NOW:]
    print(f"guessing: {TOP / data['movie'].num_nodes:.3f}")
    print(f"test recall: {(best[users] == movies[:, None]).any(dim=1).float().mean():.3f}")


if __name__ == "__main__":
    main()
