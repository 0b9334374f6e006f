"""Trains GraphSAGE on the best device present."""

import argparse
import os

import torch
import torch.nn.functional as F
from torch_geometric.data import Data
from torch_geometric.datasets import Planetoid
from torch_geometric.nn import GraphSAGE
from torch_geometric.utils import index_to_mask, scatter, to_undirected
from toy import communities, mean_roc_auc
from tqdm import tqdm

from pyg_prefetch import DeviceHelper, NeighborLoader, PrefetchLoader

OGB = ("ogbn-arxiv", "ogbn-products", "ogbn-papers100M", "ogbn-mag", "ogbn-proteins")


def load_ogb(name: str, root: str) -> Data:
    try:
        from ogb.nodeproppred import NodePropPredDataset
    except ImportError as error:
        raise SystemExit(f"{name} needs `pip install ogb` ({error})") from error
    # ogb pickles its own cache, which newer versions of torch refuse by default.
    os.environ.setdefault("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    dataset = NodePropPredDataset(name, root)
    (graph, y), split = dataset[0], dataset.get_idx_split()
    if name == "ogbn-mag":  # only the papers and their citations
        y, split = y["paper"], {part: ids["paper"] for part, ids in split.items()}
        x, edges = graph["node_feat_dict"]["paper"], graph["edge_index_dict"]
        graph = {"node_feat": x, "edge_index": edges["paper", "cites", "paper"]}
    edge_index, y = torch.as_tensor(graph["edge_index"]), torch.as_tensor(y)
    if name == "ogbn-proteins":  # features on the edges, and 112 binary labels
        x = scatter(torch.as_tensor(graph["edge_feat"]), edge_index[1], 0, len(y), "mean")
        data = Data(x=x, y=y.float())
    else:
        data = Data(x=torch.as_tensor(graph["node_feat"]), y=y.flatten().nan_to_num().long())
    data.edge_index = to_undirected(edge_index)
    for part in ("train", "test"):
        data[f"{part}_mask"] = index_to_mask(torch.as_tensor(split[part]), len(y))
    return data


def load(name: str | None, root: str) -> Data:
    if name is None:
        return communities()
    return load_ogb(name, root) if name in OGB else Planetoid(root, name)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dataset", choices=("Cora", "CiteSeer", "PubMed", *OGB))
    parser.add_argument("--root", default="data", help="where the data set is, or is to be put")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--batch-size", type=int, help="64, or 1024 for the ogbn sets")
    parser.add_argument("--device")
    parser.add_argument("--engine", choices=("host", "device"))
    # Left to itself, the wrapper would start none for a graph this small on the CPU.
    parser.add_argument("--threads", type=int, default=min(os.cpu_count() or 1, 8))
    args = parser.parse_args()

    torch.manual_seed(0)
    data = load(args.dataset, args.root)
    if args.engine == "device":  # it reads the features where they lie
        data = data.to(DeviceHelper(args.device).device, "x", "y")
    size = args.batch_size or (1024 if args.dataset in OGB else 64)
    train = NeighborLoader(data, [10, 10], data.train_mask, batch_size=size, shuffle=True)
    test = NeighborLoader(
        data, [10, 10], data.test_mask, batch_size=1024, neighbor_sampler=train.node_sampler
    )
    options = {"engine": args.engine, "num_threads": args.threads}
    train, test = (PrefetchLoader(one, args.device, **options) for one in (train, test))

    multilabel = data.y.dim() > 1
    outputs = data.y.size(1) if multilabel else int(data.y.max()) + 1
    model = GraphSAGE(data.num_features, 64, 2, outputs, dropout=0.5).to(train.device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=5e-4)
    loss = F.binary_cross_entropy_with_logits if multilabel else F.cross_entropy

    with tqdm(total=args.epochs * len(train), desc=f"training on {train.device}") as bar:
        for _ in range(args.epochs):
            for batch in train:
                optimizer.zero_grad()
                out = model(batch.x, batch.edge_index)[: batch.batch_size]
                loss(out, batch.y[: batch.batch_size]).backward()
                optimizer.step()
                bar.update()
    print(train.stats)

    model.eval()
    outs, labels = [], []
    with torch.no_grad():
        for batch in test:
            outs.append(model(batch.x, batch.edge_index)[: batch.batch_size])
            labels.append(batch.y[: batch.batch_size])
    out, y = torch.cat(outs).cpu(), torch.cat(labels).cpu()
    if multilabel:
        print(f"test ROC-AUC: {mean_roc_auc(out, y):.3f}")
    else:
        print(f"test accuracy: {(out.argmax(dim=1) == y).float().mean():.3f}")


if __name__ == "__main__":
    main()
