"""Finds what is probably wrong in a graph or its seeds: inputs that train on the wrong thing.

Each `doubts_about_` function yields the texts of warnings, which the sampler gives at set-up.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from torch import Tensor

from .._keys import EdgeType, are_twins, end_types, of_type
from .errors import find_clashes, looks_like_mask
from .inputs import Inputs, LinkInputs
from .topology import TensorsByType
from .view import GraphView

_USUALLY_PER_NODE = ("x", "pos", "tf")
_USUALLY_PER_EDGE = ("edge_attr", "edge_weight", "edge_type", "edge_time")
_PAIRS_TO_LOOK_UP = 1000


class Times(NamedTuple):
    """The times by which a sampler samples, as the graph has them."""

    name: str  # of their attribute, or empty if it cannot be told
    of_nodes: TensorsByType
    of_edges: TensorsByType


def doubts_about_seeds(graph: GraphView, inputs: Inputs, has_hops: bool) -> Iterator[str]:
    """Warnings about seeds that do not mean what they seem to.

    `has_hops` says that the sampler follows edges from the seeds, so batches should have some.
    """
    seed_type, seeds = inputs.ends()[0]
    if looks_like_mask(graph, inputs):
        yield (
            f"input_nodes looks like a mask, but as its dtype is {seeds.dtype} it means "
            "nodes 0 and 1, many times over. Pass its .bool()"
        )
    for name, values in inputs.extras().items():
        if len(values) != len(seeds):
            yield (
                f"{name} has {len(values)} entries for {len(seeds)} seeds, and is read by "
                "position among them. Select it as you did the seeds, or each gets another's"
            )
    target_types = {end_types(edge_type)[1] for edge_type in graph.edge_types}
    if has_hops and target_types.isdisjoint(node_type for node_type, _ in inputs.ends()):
        yield (
            f"No edge type ends at the seeds' type {seed_type!r}, so the batches have no edges. "
            "Add the reverse edges, as ToUndirected does"
        )


def doubts_about_labels(graph: GraphView, inputs: Inputs) -> Iterator[str]:
    """A warning if the loader adds negatives to links that have some already."""
    if not isinstance(inputs, LinkInputs) or inputs.negatives is None:
        return
    labels = inputs.label
    if not inputs.negatives.is_binary() or labels is None or labels.numel() != len(inputs.sources):
        return
    labels = labels.flatten()
    # PyG's loader has added one to labels that began at zero, to make room for its negatives.
    was_zero = labels == 1
    count = int(was_zero.sum())
    if not 0 < count < len(labels) or labels.min() != 1:
        return
    # Zero may just be a class. A split's negatives come last, and are not edges of the graph.
    was_binary = (was_zero | (labels == 2)).all()
    if not (was_binary or was_zero[-count:].all()):
        return
    sources, targets = inputs.sources[was_zero], inputs.targets[was_zero]
    if _share_of_edges(graph, inputs.input_type, sources, targets) < 0.5:
        yield (
            "edge_label has zeros for pairs that are not edges, and neg_sampling adds more "
            "negatives. The given labels are then raised by one, so those pairs look positive. "
            "Pass add_negative_train_samples=False to RandomLinkSplit, or leave neg_sampling out"
        )


def doubts_about_times(graph: GraphView, inputs: Inputs, times: Times) -> Iterator[str]:
    """Warnings about times through which the future may leak."""
    all_times = [*times.of_nodes.values(), *times.of_edges.values()]
    if inputs.time is not None and any(map(_is_coarse, [inputs.time, *all_times])):
        yield (
            "The times are too large for their floating dtype to tell t from t - 1, so the "
            "future may leak. Keep them as int64"
        )
    is_ambiguous = None in times.of_nodes and times.name and "node" not in times.name
    if is_ambiguous and graph.edge_counts.get(None) == graph.node_counts[None]:
        yield (
            f"The graph has as many edges as nodes, so {times.name!r} is read as the nodes' "
            "times. If it is the edges', the future leaks. Name it 'edge_time' or 'node_time'"
        )
    for timeless in graph.edge_types if times.of_edges else ():
        if timeless in times.of_edges:
            continue
        for timed in times.of_edges:
            if is_reverse(graph, timeless, timed):
                yield (
                    f"The edges {timeless} reverse {timed}, but lack its attribute "
                    f"{times.name or 'time_attr'!r}. They are sampled at any time, so the future "
                    "leaks. Give them the same times"
                )
                break


def is_reverse(graph: GraphView, edge_type: EdgeType, other: EdgeType) -> bool:
    """Whether `edge_type` seems to hold the edges of `other`, turned round.

    Such edges give the others away, so a time limit or a removal has to cover both types.
    """
    if edge_type is None or other is None or end_types(edge_type) != end_types(other)[::-1]:
        return False
    if are_twins(edge_type, other):
        return True
    for part, whole in ((edge_type, other), (other, edge_type)):  # either may have lost some edges
        if part in graph.edge_types:
            sources, targets = graph.edges(part)
            if _share_of_edges(graph, whole, targets, sources) > 0.9:
                return True
    return False


def _share_of_edges(
    graph: GraphView, edge_type: EdgeType, sources: Tensor, targets: Tensor
) -> float:
    """Estimates which share of the given pairs are edges of `edge_type`."""
    if not len(sources) or edge_type not in graph.edge_types:
        return 0.0
    stride = len(sources) // _PAIRS_TO_LOOK_UP + 1
    sources, targets = sources[::stride], targets[::stride]
    all_sources, all_targets = (ids.numpy(force=True) for ids in graph.edges(edge_type))
    is_near = np.isin(all_targets, targets.numpy(force=True))
    is_near[is_near] = np.isin(all_sources[is_near], sources.numpy(force=True))
    edges = set(zip(all_sources[is_near].tolist(), all_targets[is_near].tolist(), strict=True))
    pairs = list(zip(sources.tolist(), targets.tolist(), strict=True))
    return sum(pair in edges for pair in pairs) / len(pairs)


def _is_coarse(times: Tensor) -> bool:
    """Whether a floating time is so large that subtracting one does not change it."""
    return times.is_floating_point() and bool((times.isfinite() & (times - 1 == times)).any())


def doubts_about_graph(graph: GraphView) -> Iterator[str]:
    """Warnings about a graph whose batches would not hold what the user expects."""
    if graph.is_batch:
        yield (
            "The graph is a Batch, so batch.batch_size is its number of graphs and not of seeds. "
            "Use batch['batch_size'], or pass Data(**graph.to_dict())"
        )
    yield from find_clashes(graph).values()
    for (key, name), rows in graph.row_counts().items():
        if "index" in name or name.startswith("edge_label") or name == "ptr":
            continue
        nodes, edges = graph.node_counts.get(key), graph.edge_counts.get(key)
        if rows in (0, nodes, edges):
            continue
        # PyG takes an array of any other length to belong to the graph as a whole.
        for unit, count, usual_names in (
            ("nodes", nodes, _USUALLY_PER_NODE),
            ("edges", edges, _USUALLY_PER_EDGE),
        ):
            if count is not None and (name in usual_names or _is_nearly(rows, count)):
                yield (
                    f"{name!r}{of_type(key)} has {rows} rows, but there are {count} {unit}. "
                    "It is not sampled row by row unless the two agree"
                )
                break


def _is_nearly(rows: int, count: int) -> bool:
    """Whether `rows` is so close to `count` that the two were probably meant to be equal."""
    return count > 10 and abs(rows - count) <= 1 + count // 1000
