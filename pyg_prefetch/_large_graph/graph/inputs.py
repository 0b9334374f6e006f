"""Reads and checks a loader's seed nodes or links, with their times and labels."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.sampler import EdgeSamplerInput, NegativeSampling

from ..._keys import EdgeType, NodeType, Slot, StoreKey, end_types
from .topology import check_ids
from .view import GraphView, check_is_tensor, shape_error


@dataclass
class Inputs(ABC):
    """The seeds of a whole loader, or of one batch. Each tensor has an entry per seed."""

    input_type: StoreKey
    input_id: Tensor | None
    time: Tensor | None

    @abstractmethod
    def ends(self) -> list[tuple[NodeType, Tensor]]:
        """The seed nodes, or the sources and then the targets of the links, with their types."""

    @abstractmethod
    def extras(self) -> dict[str, Tensor]:
        """The seeds' times and `edge_label`, if given, by the name of the loader's argument."""

    @abstractmethod
    def metadata_slots(self) -> dict[Slot, int | None]:
        """For each slot of a batch, the index of the entry in a sample's `metadata` that fills it.

        None in place of an index means that the batch must not have that attribute.
        """

    def take(self, positions: np.ndarray) -> "Inputs":
        """The inputs of the batch for which the index sampler has drawn `positions`."""
        indices, fields = torch.from_numpy(positions), vars(self)
        rows = {name: value[indices] for name, value in fields.items() if isinstance(value, Tensor)}
        return type(self)(**{**fields, "input_id": indices, **rows})

    def tensors(self) -> list[Tensor]:
        return [value for value in vars(self).values() if isinstance(value, Tensor)]

    @property
    def has_own_negatives(self) -> bool:
        """Whether negatives are drawn by the user's code, and so from the user's RNGs."""
        return False

    @property
    def nodes_per_seed(self) -> float:
        """How many nodes the sampling starts from, for each seed in a batch."""
        return 1

    def check_range(self, node_counts: dict[NodeType, int]) -> None:
        check_seed_ids(self.ends(), node_counts)

    def check_time_shape(self) -> None:
        if self.time is not None and self.time.ndim != 1:
            name = next(name for name, values in self.extras().items() if values is self.time)
            raise ValueError(
                f"{name} has shape {list(self.time.shape)}, but needs one time for each seed. "
                "Pass one column of it"
            )

    def are_valid(self, node_counts: dict[NodeType, int]) -> np.ndarray:
        """A mask of the seeds that could be sampled, from which trial batches are drawn.

        The others do no harm as long as the index sampler never draws them.
        """
        valid = np.ones(len(self.ends()[0][1]), bool)
        for node_type, ids in self.ends():
            valid &= ((ids >= 0) & (ids < node_counts.get(node_type, 0))).numpy()
        for values in self.extras().values():
            valid[len(values) :] = False
        if self.time is not None:
            is_nan = self.time.isnan().numpy()[: len(valid)]
            valid[: len(is_nan)] &= ~is_nan
        return valid


@dataclass
class NodeInputs(Inputs):
    nodes: Tensor

    def ends(self) -> list[tuple[NodeType, Tensor]]:
        return [(self.input_type, self.nodes)]

    def extras(self) -> dict[str, Tensor]:
        return {} if self.time is None else {"input_time": self.time}

    def metadata_slots(self) -> dict[Slot, int | None]:
        return {(self.input_type, "input_id"): 0, (self.input_type, "seed_time"): 1}


@dataclass
class LinkInputs(Inputs):
    sources: Tensor
    targets: Tensor
    label: Tensor | None
    negatives: NegativeSampling | None

    def ends(self) -> list[tuple[NodeType, Tensor]]:
        source_type, target_type = end_types(self.input_type)
        return [(source_type, self.sources), (target_type, self.targets)]

    def extras(self) -> dict[str, Tensor]:
        given = {"edge_label_time": self.time, "edge_label": self.label}
        return {name: values for name, values in given.items() if values is not None}

    def to_pyg(self) -> EdgeSamplerInput:
        return EdgeSamplerInput(
            self.input_id, self.sources, self.targets, self.label, self.time, self.input_type
        )

    def metadata_slots(self) -> dict[Slot, int | None]:
        edge_type: EdgeType = self.input_type
        if self.negatives is None or self.negatives.is_binary():
            names = ("input_id", "edge_label_index", "edge_label", "edge_label_time")
            return {(edge_type, name): position for position, name in enumerate(names)}
        source_type, target_type = end_types(edge_type)
        return {
            (edge_type, "input_id"): 0,
            (source_type, "src_index"): 1,
            (target_type, "dst_pos_index"): 2,
            (target_type, "dst_neg_index"): 3,
            (source_type, "seed_time"): 4,
            (target_type, "seed_time"): 4,
            (edge_type, "edge_label_index"): None,
            (edge_type, "edge_label_time"): None,
        }

    @property
    def has_own_negatives(self) -> bool:
        return self.negatives is not None and type(self.negatives) is not NegativeSampling

    @property
    def nodes_per_seed(self) -> float:
        if self.negatives is None:
            return 2
        nodes_per_negative = 2 if self.negatives.is_binary() else 1
        return float(2 + nodes_per_negative * self.negatives.amount)


def read_inputs(given: Any, negatives: NegativeSampling | None = None) -> Inputs:
    """The inputs in PyG's `NodeSamplerInput` or `EdgeSamplerInput`."""
    given = with_flat_columns(given)
    common = given.input_type, given.input_id, given.time
    if isinstance(given, EdgeSamplerInput):
        return LinkInputs(*common, given.row, given.col, given.label, negatives)
    return NodeInputs(*common, given.node)


def with_flat_columns(given: Any) -> Any:
    """PyG's sampler input, or a copy with flat seeds and times, and ids that torch can index by.

    Columns of shape [n, 1] are what `mask.nonzero()` gives.
    """
    changes = {}
    for name in ("node", "row", "col", "time"):
        original = values = getattr(given, name, None)
        if isinstance(values, Tensor):
            values = values.flatten() if values.shape[1:] == (1,) else values
            values = values if name == "time" else _as_ids(values)
        if values is not original:
            changes[name] = values
    if changes:
        given = copy.copy(given)
        vars(given).update(changes)
    return given


def _as_ids(ids: Tensor) -> Tensor:
    """`ids` as int32 or int64, unless some are not whole numbers, which is refused later."""
    if ids.dtype in (torch.int32, torch.int64, torch.bool):
        return ids
    is_whole = not ids.is_floating_point() or bool((ids == ids.long()).all())
    return ids.long() if is_whole else ids


def looks_like_mask(ids: Tensor, node_count: int | None) -> bool:
    return len(ids) > 2 and len(ids) == node_count and bool(((ids == 0) | (ids == 1)).all())


def seed_nodes(name: str, given: Any, node_count: int) -> Tensor:
    """The argument `name`, which gives seed nodes in any usual form, as ids or a boolean mask."""
    seeds = given if isinstance(given, Tensor) else torch.from_numpy(np.array(given))
    seeds = seeds.flatten() if seeds.shape[1:] == (1,) else seeds
    if seeds.ndim != 1:
        raise ValueError(f"{name} has shape {list(seeds.shape)}, but must be ids or a mask")
    if seeds.dtype == torch.bool:
        if len(seeds) != node_count:
            raise ValueError(f"{name} is a mask of {len(seeds)} entries for {node_count} nodes")
        return seeds
    ids = _as_ids(seeds)
    if not looks_like_mask(ids, node_count):
        return ids
    if seeds.is_floating_point():
        raise TypeError(
            f"{name} is a mask of {seeds.dtype}, but ids must be integers. Pass its .bool()"
        )
    return ids.bool()


def checked_node_ids(name: str, given: Any, node_count: int) -> Tensor:
    """The ids of the nodes that the argument `name` gives, checked. None stands for all."""
    if given is None:
        return torch.arange(node_count, device="cpu")
    seeds = seed_nodes(name, given, node_count)
    if seeds.dtype == torch.bool:
        return seeds.nonzero().flatten()
    check_ids(seeds, node_count, f"{name} has")
    return seeds


def read_input_nodes(graph: GraphView, given: Any) -> Any:
    """A checked `input_nodes` in the form that PyG's constructor reads rightly."""
    node_type, seeds = None, given
    if graph.is_hetero:
        node_type, seeds = (given, None) if isinstance(given, str) else given
    if seeds is None:
        return given
    seeds = seed_nodes("input_nodes", seeds, graph.node_counts[node_type])
    return seeds if node_type is None else (node_type, seeds)


def check_inputs(graph: GraphView, inputs: Inputs, reads_all: bool) -> None:
    """Raises for seeds that cannot be sampled, or that would get another's time or label.

    Unless an epoch `reads_all` of them, too few times or labels may be harmless.
    """
    for _, ids in inputs.ends():
        if ids.ndim != 1:
            raise ValueError(f"The seeds have shape {list(ids.shape)}, but must be a list of ids")
    inputs.check_time_shape()
    seed_type, seeds = inputs.ends()[0]
    if isinstance(inputs, NodeInputs) and looks_like_mask(seeds, graph.node_counts.get(seed_type)):
        raise ValueError(
            "input_nodes is a mask, which PyG's loader has read as nodes 0 and 1 many times over. "
            "Pass a tensor of dtype bool"
        )
    for name, values in inputs.extras().items():
        if len(values) > len(seeds) or (len(values) < len(seeds) and reads_all):
            raise ValueError(
                f"{name} has {len(values)} entries for {len(seeds)} seeds. "
                "Select it as you did the seeds"
            )


def unreached_seeds(graph: GraphView, inputs: Inputs) -> str:
    """A warning if no edge type ends at the seeds. Their batches are right, but have no edges."""
    target_types = {end_types(edge_type)[1] for edge_type in graph.edge_types}
    if not target_types.isdisjoint(node_type for node_type, _ in inputs.ends()):
        return ""
    return (
        f"No edge type ends at the seeds' type {inputs.ends()[0][0]!r}, so the batches have no "
        "edges. Add the reverse edges, as ToUndirected does"
    )


def check_seed_ids(ends: Iterable[tuple[NodeType, Tensor]], counts: dict[NodeType, int]) -> None:
    for node_type, ids in ends:
        if node_type not in counts:
            raise ValueError(f"The seeds have the unknown node type {node_type!r}")
        check_ids(ids, counts[node_type], "A seed is")


def check_seed_arguments(graph: GraphView, arguments: Mapping[str, Any]) -> None:
    """Raises a clear error for seed `arguments` on which PyG's constructor would fail obscurely."""
    for name in ("input_time", "edge_label_time", "edge_label", "input_id"):
        if arguments.get(name) is not None:
            check_is_tensor(name, arguments[name])
    if "input_nodes" in arguments:
        _check_input_nodes(graph, arguments["input_nodes"])
    else:
        _check_edge_label_index(graph, arguments["edge_label_index"])


def _check_input_nodes(graph: GraphView, given: Any) -> None:
    if not graph.is_hetero:
        if isinstance(given, str | Mapping) or _starts_with_name(given):
            raise TypeError("input_nodes names a node type, but the graph has none. Pass the ids")
        if graph.is_behind_user_code and not isinstance(given, Tensor):
            raise TypeError("input_nodes must be a tensor of ids for a homogeneous GraphStore")
        return
    node_type = given
    if _starts_with_name(given) and len(given) == 2 and not isinstance(given[1], str):
        node_type = given[0]
    if not isinstance(node_type, str):
        raise TypeError(
            "input_nodes must be the seeds of one node type, given as 'user' or ('user', ids). "
            "For several types, make a loader for each"
        )
    if node_type not in graph.node_counts:
        raise ValueError(
            f"input_nodes has the unknown node type {node_type!r}. "
            f"The graph has {list(graph.node_counts)}"
        )


def _check_edge_label_index(graph: GraphView, given: Any) -> None:
    pairs, is_sequence = given, isinstance(given, list | tuple)
    if graph.is_hetero or (graph.is_behind_user_code and is_sequence):
        if _starts_with_name(given) and all(isinstance(part, str) for part in given):
            _check_edge_type(graph, given)
            return
        has_one_type = is_sequence and len(given) == 2 and not _starts_with_name(given[1])
        if not has_one_type or (graph.is_hetero and not _starts_with_name(given[0])):
            raise TypeError(
                "edge_label_index must be the links of one edge type, given as edge_type or "
                "(edge_type, pairs). For several types, make a loader for each"
            )
        pairs = given[1]
    if pairs is not None:
        check_is_tensor("edge_label_index", pairs)
        check_pair_shape(pairs)


def _check_edge_type(graph: GraphView, given: Any) -> None:
    """Raises unless `given` is an edge type of the graph, in full or shortened as PyG allows."""
    for edge_type in graph.edge_types:
        if edge_type is not None and tuple(given) in (edge_type, edge_type[1:2], edge_type[::2]):
            return
    raise ValueError(
        f"edge_label_index has the unknown edge type {tuple(given)}. "
        f"The graph has {graph.edge_types}"
    )


def _starts_with_name(given: object) -> bool:
    return isinstance(given, list | tuple) and len(given) > 0 and isinstance(given[0], str)


def check_pair_shape(edge_label_index: Any) -> None:
    """Raises unless the links have shape [2, n]. Of [n, 2], PyG would take the first two rows."""
    pairs = edge_label_index[-1] if isinstance(edge_label_index, tuple | list) else edge_label_index
    if isinstance(pairs, Tensor) and (pairs.ndim < 2 or len(pairs) > pairs.shape[1] == 2):
        raise shape_error("edge_label_index", pairs)
