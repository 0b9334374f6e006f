"""Tells rings from stars. The only change from plain PyG is the wrapper around each loader."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.data import Batch, Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GIN, global_max_pool
from torch_geometric.utils import to_undirected

from pyg_prefetch import PrefetchLoader


def make_graph(is_star: bool) -> Data:
    """A star or a ring of 8 to 29 nodes, whose features tell nothing."""
    nodes = torch.arange(int(torch.randint(8, 30, ())))
    others = torch.zeros_like(nodes) if is_star else nodes.roll(1)
    edge_index = to_undirected(torch.stack([nodes, others]))
    return Data(x=torch.rand(len(nodes), 4), edge_index=edge_index, y=int(is_star))


def main() -> None:
    torch.manual_seed(0)
    graphs = [make_graph(i % 2 == 0) for i in range(1000)]
    train = PrefetchLoader(DataLoader(graphs[:800], batch_size=32, shuffle=True))
    test = PrefetchLoader(DataLoader(graphs[800:], batch_size=100))
    model = GIN(4, 32, 2, 2).to(train.device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    def classify(batch: Batch) -> Tensor:
        return global_max_pool(model(batch.x, batch.edge_index), batch.batch, batch.num_graphs)

    for _ in range(5):
        for batch in train:
            optimizer.zero_grad()
            F.cross_entropy(classify(batch), batch.y).backward()
            optimizer.step()
    print(train.stats)

    with torch.no_grad():
        correct = [classify(batch).argmax(dim=1) == batch.y for batch in test]
    print(f"test accuracy: {torch.cat(correct).float().mean():.3f}")


if __name__ == "__main__":
    main()
