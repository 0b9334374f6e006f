"""Which customers of a shop will order next month? In the manner of RelBench.

Each table is a node type with a `TensorFrame`, and each foreign key an edge type. A customer is
sampled as of the day of the question, so later orders stay out. Needs `pip install pytorch-frame`.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_frame import TensorFrame, categorical, numerical
from torch_geometric.data import HeteroData
from torch_geometric.nn import HeteroConv, SAGEConv
from toy import mean_roc_auc

from pyg_prefetch import NeighborLoader, PrefetchLoader

CUSTOMERS, PRODUCTS, ORDERS, YEAR, MONTH, KINDS, WIDTH = 1500, 100, 30_000, 360, 30, 5, 32


def table(kind: Tensor, **numbers: Tensor) -> TensorFrame:
    columns = {categorical: kind[:, None], numerical: torch.stack([*numbers.values()], dim=1)}
    return TensorFrame(columns, {categorical: ["kind"], numerical: list(numbers)})


def shop() -> HeteroData:
    """Customers order at a rate of their own until they leave. Their income hints at the rate."""
    rate, leaves = torch.randn(CUSTOMERS), 2 * YEAR * torch.rand(CUSTOMERS)
    customer, day = rate.exp().multinomial(ORDERS, True), torch.randint(YEAR, (ORDERS,))
    is_placed = day < leaves[customer]
    customer, day = customer[is_placed], day[is_placed]
    product = torch.randint_like(customer, PRODUCTS)

    data, income = HeteroData(), (rate + 2 * torch.randn(CUSTOMERS)) / 2
    data["customer"].tf = table(torch.randint(KINDS, (CUSTOMERS,)), income=income)
    data["product"].tf = table(torch.randint(KINDS, (PRODUCTS,)), price=torch.randn(PRODUCTS))
    data["order"].tf = table(torch.randint_like(day, KINDS), amount=torch.randn(len(day)))
    data["order"].time = day
    for name, key in (("customer", customer), ("product", product)):
        index = torch.stack([torch.arange(len(day)), key])
        data["order", f"has_{name}", name].edge_index = index
        data[name, f"rev_has_{name}", "order"].edge_index = index.flip(0)
    return data


def make_loader(data: HeteroData, days: list[int]) -> PrefetchLoader:
    """Asks about every customer on each of `days`."""
    customer, day = torch.cartesian_prod(torch.arange(CUSTOMERS), torch.tensor(days)).T
    buyer, when = data["has_customer"].edge_index[1], data["order"].time
    soon = [buyer[(when > d) & (when <= d + MONTH)].bincount(minlength=CUSTOMERS) for d in days]
    labels = (torch.stack(soon, dim=1) > 0).flatten().float()

    def attach_labels(batch: HeteroData) -> HeteroData:
        batch["customer"].y = labels[batch["customer"].input_id]
        return batch

    loader = NeighborLoader(
        data,
        [32, 1],
        ("customer", customer),
        input_time=day,
        time_attr="time",
        transform=attach_labels,
        batch_size=128,
        shuffle=True,
    )
    return PrefetchLoader(loader)


class Row(nn.Module):
    """Encodes a table's columns, and how long ago each row was written."""

    def __init__(self) -> None:
        super().__init__()
        self.kind, self.numbers = nn.Embedding(KINDS, WIDTH), nn.Linear(2, WIDTH)
        nn.init.zeros_(self.kind.weight)

    def forward(self, frame: TensorFrame, recency: Tensor) -> Tensor:
        numbers = torch.cat([frame.feat_dict[numerical], recency[:, None]], dim=1)
        return (self.kind(frame.feat_dict[categorical][:, 0]) + self.numbers(numbers)).relu()


class Model(nn.Module):
    def __init__(self, data: HeteroData, layers: int) -> None:
        super().__init__()
        self.rows = nn.ModuleDict({name: Row() for name in data.node_types})
        self.layers = nn.ModuleList(
            HeteroConv({kind: SAGEConv(WIDTH, WIDTH, "sum") for kind in data.edge_types})
            for _ in range(layers)
        )
        self.head = nn.Linear(WIDTH, 1)

    def forward(self, batch: HeteroData) -> Tensor:
        asked, x = batch["customer"].seed_time, {}
        for name, store in batch.node_items():
            age = asked[store.batch] - store.get("time", asked[store.batch])
            x[name] = self.rows[name](store.tf, 4 * (-age / MONTH).exp())
        for layer in self.layers:
            x = {
                k: F.layer_norm(v, [WIDTH]).relu()
                for k, v in layer(x, batch.edge_index_dict).items()
            }
        return self.head(x["customer"][: len(asked)]).flatten()


def score(model: Model, train: PrefetchLoader, test: PrefetchLoader) -> float:
    optimizer = torch.optim.Adam(model.to(train.device).parameters(), lr=0.01)
    for _ in range(2):
        for batch in train:
            optimizer.zero_grad()
            F.binary_cross_entropy_with_logits(model(batch), batch["customer"].y).backward()
            optimizer.step()
    with torch.no_grad():
        pairs = [(model(batch), batch["customer"].y) for batch in test]
    return mean_roc_auc(*(torch.cat(part).cpu() for part in zip(*pairs, strict=True)))


def main() -> None:
    torch.manual_seed(0)
    data = shop()
    train, test = make_loader(data, [180, 210, 240, 270]), make_loader(data, [300])
    print(f"without the graph: {score(Model(data, 0), train, test):.3f}")
    print(f"test ROC-AUC: {score(Model(data, 2), train, test):.3f}")


if __name__ == "__main__":
    main()
