"""PyG's neighbour loaders with the built-in sampler. They do no prefetching themselves."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch_geometric import loader as pyg
from torch_geometric.sampler import BaseSampler, NegativeSampling
from torch_geometric.sampler.base import SubgraphType

from .._memo import memos_of
from .graph.inputs import (
    check_seed_arguments,
    read_input_nodes,
    with_flat_columns,
)
from .graph.view import view_of
from .links.labels import labels_beside_negatives
from .links.options import LinkOptions, refuse_leak, refuse_link_options
from .neighbor import Neighbors, NeighborSampler, implicit_sampler
from .node_link import NodeLinkLoader, NodeLinkSampler, base_sampler_of, is_unchanged
from .stand_in import node_link_sampler_of

Fanouts = list[int] | dict[tuple[str, str, str], list[int]]

# The arguments that belong to the sampler, with their defaults.
_SAMPLING = {
    "subgraph_type": "directional",
    "replace": False,
    "disjoint": False,
    "temporal_strategy": "uniform",
    "is_sorted": False,
    "time_attr": None,
    "weight_attr": None,
    "time_window": None,
}


class _NeighborLoader(NodeLinkLoader):
    """What our two neighbour loaders share. Their `neighbor_sampler` may be anyone's."""

    def _initialize(self, base: Any, given: dict[str, Any]) -> None:
        """Checks the constructor's arguments, and passes them on to PyG's class `base`."""
        options = given.pop("kwargs")
        data, graph = given["data"], view_of(given["data"])
        check_seed_arguments(graph, {**options, **given})
        if "input_nodes" in given:
            given["input_nodes"] = read_input_nodes(graph, given["input_nodes"])
        sampling = {name: given[name] for name in _SAMPLING}
        if given["neighbor_sampler"] is not None:
            _check_sampler_has(given["neighbor_sampler"], sampling)
        else:
            if not given["directed"]:
                sampling["subgraph_type"] = "induced"
            sampling["share_memory"] = options.get("num_workers", 0) > 0
            given["neighbor_sampler"] = implicit_sampler(data, given["num_neighbors"], **sampling)
        del given["time_window"]
        base.__init__(self, **{**given, "data": graph.plain}, **options)
        self.data, self.input_data = data, with_flat_columns(self.input_data)

    def own_sampler(self) -> Neighbors | None:
        return Neighbors(self) if is_unchanged(base_sampler_of(self), NeighborSampler) else None

    def make_sampler(self) -> NodeLinkSampler:
        return node_link_sampler_of(self)


class NeighborLoader(_NeighborLoader, pyg.NeighborLoader):  # type: ignore[misc]
    """Gives batches of seed nodes with their sampled neighbours, as PyG's class does.

    It needs no pyg-lib. The seeds come first in each batch, and `batch_size` says how many.

    Args:
        data: A `Data`, a `HeteroData`, or a `FeatureStore` and a `GraphStore`.
        num_neighbors: How many in-neighbours a node takes in each hop, where -1 takes all. A dict
            gives a list for each edge type.
        input_nodes: The seeds, as ids or a mask, and by default all nodes. In a heterogeneous
            graph, a node type, or a node type and its seeds.
        input_time: Each seed's time, if it is not the node's own.
        replace: Whether a neighbour may be drawn twice.
        subgraph_type: "directional" keeps the sampled edges, "bidirectional" adds their reverses,
            and "induced" has all edges between the sampled nodes.
        disjoint: Whether each seed gets a subgraph of its own. With times it always does.
        temporal_strategy: "uniform" draws among the neighbours up to the seed's time, and "last"
            takes the latest of them.
        time_attr: The name of the nodes' or the edges' times.
        weight_attr: The name of the edges' weights, in proportion to which they are drawn.
        transform: Applied to each batch, on the host.
        transform_sampler_output: Applied to the sampled ids, before features are read.
        is_sorted: Whether `edge_index` is sorted by target already, and then by time.
        filter_per_worker: Whether the workers of a bare loader read the features too.
        neighbor_sampler: A sampler to use in place of a new one.
        directed: False is PyG's old way to say `subgraph_type="induced"`.
        time_window: With `time_attr`, how long before the seed's time a neighbour's may be.
        **kwargs: Those of `torch.utils.data.DataLoader`, such as `batch_size` and `shuffle`.

    Example:
        >>> loader = NeighborLoader(data, [15, 10], data.train_mask, batch_size=1024, shuffle=True)
        >>> for batch in PrefetchLoader(loader):
        ...     out = model(batch.x, batch.edge_index)[: batch.batch_size]
    """

    def __init__(
        self,
        data: Any,
        num_neighbors: Fanouts,
        input_nodes: Any = None,
        input_time: Tensor | None = None,
        replace: bool = False,
        subgraph_type: SubgraphType | str = "directional",
        disjoint: bool = False,
        temporal_strategy: str = "uniform",
        time_attr: str | None = None,
        weight_attr: str | None = None,
        transform: Callable[[Any], Any] | None = None,
        transform_sampler_output: Callable[[Any], Any] | None = None,
        is_sorted: bool = False,
        filter_per_worker: bool | None = None,
        neighbor_sampler: BaseSampler | None = None,
        directed: bool = True,
        *,
        time_window: int | float | None = None,
        **kwargs: Any,
    ) -> None:
        self._initialize(pyg.NeighborLoader, _without(locals(), "self"))
        self.make_sampler().check()


class LinkNeighborLoader(_NeighborLoader, LinkOptions, pyg.LinkNeighborLoader):  # type: ignore[misc]
    """Gives batches of links to predict, with the sampled neighbours of their ends.

    It needs no pyg-lib. Unlike PyG's class, it leaves the links out of their own batch's edges,
    and draws no negative that is a real link.

    Args:
        data: A `Data`, a `HeteroData`, or a `FeatureStore` and a `GraphStore`.
        num_neighbors: How many in-neighbours a node takes in each hop, where -1 takes all. A dict
            gives a list for each edge type.
        edge_label_index: The links, of shape [2, n], and by default all edges. In a heterogeneous
            graph, an edge type, or an edge type and its links.
        edge_label: Each link's label. With binary negatives, classes from 0 are raised by one.
        edge_label_time: Each link's time.
        replace: Whether a neighbour may be drawn twice.
        subgraph_type: "directional" keeps the sampled edges, "bidirectional" adds their reverses,
            and "induced" has all edges between the sampled nodes.
        disjoint: Whether each link gets a subgraph of its own. With times it always does.
        temporal_strategy: "uniform" draws among the neighbours up to the link's time, and "last"
            takes the latest of them.
        neg_sampling: "binary", "triplet", or one of PyG's `NegativeSampling`.
        neg_sampling_ratio: PyG's old way to give the number of binary negatives for each link.
        time_attr: The name of the nodes' or the edges' times.
        weight_attr: The name of the edges' weights, in proportion to which they are drawn.
        transform: Applied to each batch, on the host.
        transform_sampler_output: Applied to the sampled ids, before features are read.
        is_sorted: Whether `edge_index` is sorted by target already, and then by time.
        filter_per_worker: Whether the workers of a bare loader read the features too.
        neighbor_sampler: A sampler to use in place of a new one.
        directed: False is PyG's old way to say `subgraph_type="induced"`.
        exclude_seed_edges: Whether to remove from each batch the edges between the pairs that it
            scores. By default it does if most links are edges. A list names the edge types.
        true_negatives: Whether to redraw negatives that are edges, or among the loader's links. By
            default it does, unless a class of your own draws them.
        time_window: With `time_attr`, how long before the link's time a neighbour's may be.
        **kwargs: Those of `torch.utils.data.DataLoader`, such as `batch_size` and `shuffle`.

    Example:
        >>> loader = LinkNeighborLoader(data, [10, 5], neg_sampling="binary", batch_size=512)
        >>> for batch in PrefetchLoader(loader):
        ...     sources, targets = model(batch.x, batch.edge_index)[batch.edge_label_index]
        ...     loss = criterion((sources * targets).sum(-1), batch.edge_label)
    """

    def __init__(
        self,
        data: Any,
        num_neighbors: Fanouts,
        edge_label_index: Any = None,
        edge_label: Tensor | None = None,
        edge_label_time: Tensor | None = None,
        replace: bool = False,
        subgraph_type: SubgraphType | str = "directional",
        disjoint: bool = False,
        temporal_strategy: str = "uniform",
        neg_sampling: NegativeSampling | str | dict[str, Any] | None = None,
        neg_sampling_ratio: int | float | None = None,
        time_attr: str | None = None,
        weight_attr: str | None = None,
        transform: Callable[[Any], Any] | None = None,
        transform_sampler_output: Callable[[Any], Any] | None = None,
        is_sorted: bool = False,
        filter_per_worker: bool | None = None,
        neighbor_sampler: BaseSampler | None = None,
        directed: bool = True,
        *,
        exclude_seed_edges: bool | list[tuple[str, str, str]] | None = None,
        true_negatives: bool | None = None,
        time_window: int | float | None = None,
        **kwargs: Any,
    ) -> None:
        given = _without(locals(), "self", "exclude_seed_edges", "true_negatives")
        self._initialize(pyg.LinkNeighborLoader, given)
        self.exclude_seed_edges, self.true_negatives = exclude_seed_edges, true_negatives
        if edge_label is not None and self.neg_sampling is not None:
            labels = edge_label.cpu()
            self.input_data.label = labels_beside_negatives(labels, self.input_data.label)
            self.has_raised_labels = bool((self.input_data.label == labels + 1).all())
        sampler = self.own_sampler()
        if sampler is None:
            refuse_link_options(self)
        self.make_sampler().check()
        if sampler is not None:
            _ = sampler.rules  # which checks the two options

    def collate_fn(self, index: Tensor | list[int]) -> Any:
        if not is_unchanged(self.link_sampler, NeighborSampler):
            refuse_link_options(self)
            memos_of(self).get("leak", self.exclude_seed_edges, lambda: refuse_leak(self))
        return super().collate_fn(index)


def _without(arguments: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if name not in names}


def _check_sampler_has(sampler: object, arguments: dict[str, Any]) -> None:
    """Raises if the loader was given a sampling argument that its `neighbor_sampler` lacks."""
    is_ours = isinstance(sampler, NeighborSampler)
    for name, value in arguments.items():
        if value is None or value == _SAMPLING[name] or name == "is_sorted":
            continue
        if name == "time_attr" and not is_ours:
            is_met = getattr(sampler, "is_temporal", True)
        elif name == "weight_attr" and not is_ours:
            is_met = getattr(sampler, "edge_weight", value) is not None
        else:
            own = getattr(sampler, name, None if name == "time_window" else value)
            is_met = getattr(own, "value", own) == getattr(value, "value", value)
        if not is_met:
            raise ValueError(
                f"{name}={value!r} cannot apply, as the given neighbor_sampler does not have it. "
                "Pass it to pyg_prefetch.NeighborSampler, or leave neighbor_sampler out"
            )
