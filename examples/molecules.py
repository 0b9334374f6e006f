"""Predicts a property of molecules from batches that all have one shape.

The data set is packed once, and each batch is padded, so that on a GPU `torch.compile` can replay
the model as a CUDA graph. The molecules are generated, or with `--esol` are real ones whose
solubility is to be predicted, which needs rdkit.
"""

import argparse

import torch
from torch import Tensor, nn
from torch_geometric.data import Batch, Data, Dataset
from torch_geometric.datasets import MoleculeNet
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GINEConv, global_add_pool
from torch_geometric.utils import to_undirected

from pyg_prefetch import PrefetchLoader, pack

CATEGORIES = 128  # more than any column of the atoms' or bonds' features has


class GeneratedMolecules(Dataset):
    """Random trees of four elements. The target counts the bonds between equal elements."""

    def len(self) -> int:
        return 1200

    def get(self, index: int) -> Data:
        rng = torch.Generator().manual_seed(index)  # an item is the same whenever it is read
        atoms = torch.arange(int(torch.randint(8, 30, (), generator=rng)))
        parents = (torch.rand(len(atoms), generator=rng) * atoms).long()
        edge_index = to_undirected(torch.stack([atoms[1:], parents[1:]]))
        elements = torch.randint(4, (len(atoms), 1), generator=rng)
        bond_types = (atoms[edge_index].sum(dim=0) % 3).view(-1, 1)
        equal_bonds = (elements[edge_index[0]] == elements[edge_index[1]]).sum() / 2
        return Data(elements, edge_index, bond_types, y=equal_bonds.view(1, 1))


class Embedding(nn.Module):
    """Adds up one embedding for each column of integer features."""

    def __init__(self, columns: int, width: int) -> None:
        super().__init__()
        self.table = nn.Embedding(columns * CATEGORIES, width)
        self.register_buffer("first_rows", torch.arange(columns) * CATEGORIES)
        nn.init.normal_(self.table.weight, std=columns**-0.5)

    def forward(self, features: Tensor) -> Tensor:
        return self.table(features + self.first_rows).sum(dim=1)


class Model(nn.Module):
    """A GIN with edge features. It has layer normalisation, which the padding cannot affect."""

    def __init__(self, atom_columns: int, bond_columns: int, width: int = 32) -> None:
        super().__init__()
        self.atoms, self.bonds = Embedding(atom_columns, width), Embedding(bond_columns, width)
        self.convs = nn.ModuleList()
        for _ in range(2):
            layers = [nn.Linear(width, width), nn.LayerNorm(width), nn.ReLU()]
            self.convs.append(GINEConv(nn.Sequential(*layers, nn.Linear(width, width))))
        self.head = nn.Linear(width, 1)

    def forward(self, batch: Batch) -> Tensor:
        x, bonds = self.atoms(batch.x), self.bonds(batch.edge_attr)
        for conv in self.convs:
            x = x + conv(x, batch.edge_index, bonds)
        # Without `size`, pooling would read the number of graphs back from the device.
        return global_add_pool(self.head(x), batch.batch, size=batch.num_graphs) / 10


def squared_error(prediction: Tensor, batch: Batch) -> Tensor:
    """The sum over the real graphs. Indexing with the mask would wait for the device."""
    return ((prediction - batch.y).square().view(-1) * batch.pad_graph_mask).sum()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--esol", metavar="ROOT", help="the root folder for PyG's MoleculeNet")
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--compile", action="store_true", help="even without a GPU")
    args = parser.parse_args()

    torch.manual_seed(0)
    dataset = pack(MoleculeNet(args.esol, "ESOL") if args.esol else GeneratedMolecules()).shuffle()
    train = PrefetchLoader(DataLoader(dataset[:0.8], batch_size=64, shuffle=True), pad=True)
    test = PrefetchLoader(DataLoader(dataset[0.8:], batch_size=64), pad=True)
    model = Model(dataset.num_features, dataset.num_edge_features).to(train.device)
    compiled = model
    if args.compile or train.device.type != "cpu":
        compiled = torch.compile(model, mode="reduce-overhead", dynamic=False)
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, args.epochs * len(train))

    for _ in range(args.epochs):
        for batch in train:
            optimizer.zero_grad()
            loss = squared_error(compiled(batch), batch) / batch.pad_graph_mask.sum()
            loss.backward()
            optimizer.step()
            schedule.step()
    print(train.stats)

    with torch.no_grad():
        total = sum(squared_error(model(batch), batch) for batch in test)
    print(f"RMSE of a constant: {test.dataset.y.std(correction=0):.3f}")
    print(f"test RMSE: {(total / len(test.dataset)) ** 0.5:.3f}")


if __name__ == "__main__":
    main()
