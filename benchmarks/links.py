"""What the link loader's options cost, and what leaving out the links to predict does to AUC."""

import argparse
import statistics
from functools import partial

import graphs
import torch
import torch.nn.functional as F
from shapes import BATCH_SIZE, SHAPES, pick
from timing import interleave, milliseconds, per_batch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.datasets import Planetoid
from torch_geometric.nn import GraphSAGE
from torch_geometric.sampler import NegativeSampling
from torch_geometric.transforms import RandomLinkSplit
from torch_geometric.utils import degree

from pyg_prefetch import LinkNeighborLoader, PrefetchLoader

CPU = torch.device("cpu")
BATCHES_PER_EPOCH = 12
HUB_EDGES = 1_000_000
AS_IN_PYG = {"exclude_seed_edges": False, "true_negatives": False}
SWITCHES = {
    "plain": AS_IN_PYG,
    "exclude_seed_edges": {"true_negatives": False},
    "true_negatives": {"exclude_seed_edges": False},
    "both defaults": {},
}


def with_hub(data: Data) -> Data:
    """Returns the graph with `HUB_EDGES` more nodes, each with one edge to node 0."""
    leaves = data.num_nodes + torch.arange(HUB_EDGES)
    edge_index = torch.cat([data.edge_index, torch.stack([leaves, 0 * leaves])], dim=1)
    x = torch.cat([data.x, torch.rand(HUB_EDGES, data.num_features)])
    return Data(x=x, edge_index=edge_index)


def by_degree(data: Data) -> dict[str, NegativeSampling]:
    """Returns the loader's argument for negatives whose ends are drawn by their degrees."""
    sources, targets = (degree(ids, data.num_nodes) for ids in data.edge_index)
    return {"neg_sampling": NegativeSampling("binary", src_weight=sources, dst_weight=targets)}


def cost(args: argparse.Namespace) -> None:
    """Times batches with neither default, with each and with both, on one thread."""
    shape = SHAPES["small"]
    data = graphs.homogeneous(shape)
    bare_edges = Data(edge_index=data.edge_index, num_nodes=data.num_nodes)
    hub = with_hub(data)
    cases = {
        "features": (data, BATCH_SIZE, {}),
        "features, negatives by degree": (data, BATCH_SIZE, by_degree(data)),
        "features, hub": (hub, BATCH_SIZE, {}),
        "features, hub, negatives by degree": (hub, BATCH_SIZE, by_degree(hub)),
        "no features": (bare_edges, BATCH_SIZE, {}),
        "no features, disjoint": (bare_edges, BATCH_SIZE, {"disjoint": True}),
        "no features, bidirectional": (bare_edges, BATCH_SIZE, {"subgraph_type": "bidirectional"}),
        "no features, 64 links": (bare_edges, 64, {}),
    }
    for name, (graph, batch_size, options) in cases.items():
        links = graph.edge_index[:, pick(graph.num_edges, BATCHES_PER_EPOCH * BATCH_SIZE)]
        make = partial(LinkNeighborLoader, graph, shape.fanout, links, neg_sampling="binary")
        timers = {}
        for option, switch in SWITCHES.items():
            loader = make(batch_size=batch_size, **options, **switch)
            timers[option] = per_batch(PrefetchLoader(loader, CPU, num_threads=0), CPU)
        times = interleave(timers, args.rounds)
        plain = times.pop("plain")
        changes = ", ".join(f"{option} {ms / plain - 1:+.1%}" for option, ms in times.items())
        print(f"{name}: {plain:.2f} ms a batch, {changes}", flush=True)


class Multinomial(NegativeSampling):
    """Draws as PyG does. The built-in sampler leaves the draws of a subclass alone."""


def weights(args: argparse.Namespace) -> None:
    """Times negatives that are weighted by degree, and counts those of the lighter half."""
    nodes = args.nodes
    degrees = torch.empty(nodes).log_normal_(0, 1).sort(descending=True).values
    due = degrees[nodes // 2 :].double().sum() / degrees.double().sum()
    links = torch.randint(nodes, (2, BATCHES_PER_EPOCH * BATCH_SIZE))
    data, timers, shares = Data(edge_index=links, num_nodes=nodes), {}, {}
    for name, negatives_class in (("PyG's draws", Multinomial), ("ours", NegativeSampling)):
        negatives = negatives_class("triplet", dst_weight=degrees)
        loader = LinkNeighborLoader(
            data, [0], neg_sampling=negatives, batch_size=BATCH_SIZE, **AS_IN_PYG
        )
        drawn = torch.cat([batch.n_id[batch.dst_neg_index] for batch in loader])
        shares[name] = (drawn >= nodes // 2).float().mean()
        timers[name] = partial(milliseconds, partial(loader, list(range(BATCH_SIZE))))
        timers[f"{name}, start"] = partial(milliseconds, partial(iter, loader))
    times = interleave(timers, args.rounds)
    for name, share in shares.items():
        print(
            f"{name}: {times[name]:.2f} ms a batch, and {times[f'{name}, start']:.0f} ms to start "
            f"an epoch. The lighter half gets {share:.1%} of the draws, and is due {due:.1%}"
        )


def trained_auc(data: Data, excludes: bool, rng_seed: int, epochs: int) -> float:
    torch.manual_seed(rng_seed)
    split = RandomLinkSplit(0.0, 0.1, is_undirected=True, add_negative_train_samples=False)
    train, _, test = split(data)
    loader = LinkNeighborLoader(
        train,
        [10, 10],
        train.edge_label_index,
        neg_sampling="binary",
        exclude_seed_edges=excludes,
        true_negatives=False,
        batch_size=256,
        shuffle=True,
    )
    model = GraphSAGE(data.num_features, 64, 2)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.003)

    def scores(graph: Data) -> Tensor:
        sources, targets = model(graph.x, graph.edge_index)[graph.edge_label_index]
        return (sources * targets).sum(dim=1)

    for _ in range(epochs):
        for batch in loader:
            optimizer.zero_grad()
            F.binary_cross_entropy_with_logits(scores(batch), batch.edge_label).backward()
            optimizer.step()
    with torch.no_grad():
        found, is_link = scores(test), test.edge_label == 1
    return float((found[is_link, None] > found[~is_link]).float().mean())


def auc(args: argparse.Namespace) -> None:
    """Trains GraphSAGE on the same splits with and without `exclude_seed_edges`."""
    data = Planetoid(args.root, args.dataset)[0]
    for excludes in (False, True):
        found = [trained_auc(data, excludes, seed, args.epochs) for seed in range(args.runs)]
        each = " ".join(f"{value:.3f}" for value in found)
        print(f"exclude_seed_edges={excludes}: test AUC {statistics.mean(found):.3f} ({each})")


def main() -> None:
    measurements = {"cost": cost, "weights": weights, "auc": auc}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measurement", choices=measurements)
    parser.add_argument("--rounds", type=int, default=15, help="timed epochs of each loader")
    parser.add_argument("--nodes", type=int, default=16_000_000, help="for weights")
    parser.add_argument("--root", default="data", help="for auc: where the data set is, or goes")
    parser.add_argument("--dataset", default="Cora", help="for auc: one of Planetoid's")
    parser.add_argument("--epochs", type=int, default=5, help="for auc")
    parser.add_argument("--runs", type=int, default=4, help="for auc: the number of RNG seeds")
    args = parser.parse_args()
    torch.manual_seed(0)
    measurements[args.measurement](args)


if __name__ == "__main__":
    main()
