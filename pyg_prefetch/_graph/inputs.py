"""A loader's inputs as people pass them: what is certainly wrong, and what probably is."""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor
from torch_geometric.data import Batch
from torch_geometric.sampler import NumNeighbors
from torch_geometric.typing import TensorFrame

from .._compat.internals import contents
from .._engines.pyg import by_type, fanouts_of
from .._keys import StoreKey, end_types, of_type
from .._samplers.links import check_seeds, seed_ids
from .checks import clashes
from .indices import visits_all
from .stores import (
    edge_counts,
    edge_stores,
    is_remote,
    node_counts,
    node_stores,
    stored,
    stored_edge_count,
)

_PER_NODE = ("x", "pos", "tf")
_PER_EDGE = ("edge_attr", "edge_weight", "edge_type", "edge_time")


def flattened(inputs: Any) -> Any:
    """Seeds of shape [n, 1], as `nonzero` gives them, mean what [n] does."""
    columns = {
        name: value.flatten()
        for name in ("node", "time")
        if isinstance(value := getattr(inputs, name, None), Tensor) and value.shape[1:] == (1,)
    }
    if columns:
        inputs = copy.copy(inputs)
        vars(inputs).update(columns)
    return inputs


def check_inputs(loader: Any, inputs: Any) -> None:
    given = getattr(loader, "edge_label_index", None)
    pairs = given[-1] if isinstance(given, tuple | list) else given
    if isinstance(pairs, Tensor) and len(pairs) > 2 and pairs.shape[1:] == (2,):
        raise ValueError(
            f"edge_label_index has shape {list(pairs.shape)}, not [2, n]. Transpose it"
        )
    seeds, counts = seed_ids(inputs), node_counts(loader.data)
    for kind, ids in seeds:
        if ids.ndim != 1:
            raise ValueError(f"The seeds have shape {list(ids.shape)}, but must be a list of ids")
        if ids.is_floating_point() and hasattr(inputs, "node") and _is_mask(ids, counts.get(kind)):
            raise TypeError(f"input_nodes is a mask of dtype {ids.dtype}. Pass its .bool()")
    if visits_all(loader.batch_sampler):  # otherwise only those that are drawn matter
        check_seeds(seeds, counts)
        for name, values in _per_seed(inputs).items():
            if len(values) < len(seeds[0][1]) and not loader.batch_sampler.drop_last:
                raise ValueError(f"{name} has {len(values)} entries for {len(seeds[0][1])} seeds")


def _per_seed(inputs: Any) -> dict[str, Tensor]:
    """By the loader's argument."""
    given = {"input_time": inputs.time}
    if not hasattr(inputs, "node"):
        given = {"edge_label_time": inputs.time, "edge_label": inputs.label}
    return {name: values for name, values in given.items() if isinstance(values, Tensor)}


def doubts(loader: Any, inputs: Any, sampler: Any) -> Iterator[str]:
    data, seeds = loader.data, seed_ids(inputs)
    if hasattr(inputs, "node") and _is_mask(inputs.node, node_counts(data).get(inputs.input_type)):
        yield (
            f"input_nodes looks like a mask, but as its dtype is {inputs.node.dtype} it means "
            "nodes 0 and 1, many times over. Pass its .bool()"
        )
    for name, values in _per_seed(inputs).items():
        if len(values) != len(seeds[0][1]):
            yield (
                f"{name} has {len(values)} entries for {len(seeds[0][1])} seeds, and is read by "
                "position among them. Select it as you did the seeds, or each gets another's"
            )
    if inputs.time is not None and any(map(_is_coarse, [inputs.time, *_times(data, sampler)])):
        yield (
            "The times are too large for their floating dtype to tell t from t - 1, so the "
            "future may leak. Keep them as int64"
        )
    if ambiguous := _ambiguous_times(data, sampler):
        yield (
            f"The graph has as many edges as nodes, so {ambiguous!r} is read as the nodes' times. "
            "If it is the edges', the future leaks. Name it 'edge_time' or 'node_time'"
        )
    if is_remote(data):
        return
    if isinstance(data, Batch):
        yield (
            "The graph is a Batch, so batch.batch_size is its number of graphs and not of seeds. "
            "Use batch['batch_size'], or pass Data(**graph.to_dict())"
        )
    targets = {end_types(kind)[1] for kind in edge_stores(data)}
    has_hops = isinstance(getattr(sampler, "num_neighbors", 0), NumNeighbors) and fanouts_of(
        sampler
    )
    if has_hops and not targets & {kind for kind, _ in seeds}:
        yield (
            f"No edge type ends at the seeds' type {seeds[0][0]!r}, so the batches have no edges. "
            "Add the reverse edges, as ToUndirected does"
        )
    yield from clashes(data).values()
    yield from _wrong_lengths(data)


def has_repeats(loader: Any, inputs: Any) -> bool:
    """Whether a batch may have a seed twice, as far as can be told beforehand."""
    if not hasattr(inputs, "node") or getattr(loader.batch_sampler, "batch_size", 2) == 1:
        return False
    order = getattr(loader.batch_sampler, "sampler", None)
    listed = inputs.node.cpu(), order if isinstance(order, list) else getattr(order, "indices", ())
    return getattr(order, "replacement", False) or any(map(repeats, listed))


def repeats(ids: Any) -> bool:
    ordered = np.sort(ids)  # `unique` would hash, which takes seconds on a large graph
    return bool((ordered[1:] == ordered[:-1]).any())


def _is_mask(ids: Tensor, count: int | None) -> bool:
    return len(ids) == count and count > 2 and bool(((ids == 0) | (ids == 1)).all())


def _times(data: Any, sampler: Any) -> list[Any]:
    """The graph's. PyG's sampler keeps the values, and ours their name."""
    kept = (by_type(getattr(sampler, part, None)) for part in ("node_time", "edge_time"))
    name, stores = getattr(sampler, "time_attr", None), node_stores(data) | edge_stores(data)
    return [t for part in kept for t in part.values()] + [s.get(name) for s in stores.values()]


def _is_coarse(times: object) -> bool:
    if not (isinstance(times, Tensor) and times.is_floating_point()):
        return False
    return bool((times.isfinite() & (times - 1 == times)).any())


def _ambiguous_times(data: Any, sampler: Any) -> str | None:
    """The name of a homogeneous graph's node times, if they could as well be the edges'."""
    times, name = getattr(sampler, "node_time", None), getattr(sampler, "time_attr", None)
    if is_remote(data):
        is_node = name and None in stored(data, name)[0]
        names = [name] if is_node and stored_edge_count(data) == node_counts(data)[None] else []
    else:
        values = contents(node_stores(data)[None]) if None in node_stores(data) else {}
        found = (n for n, value in values.items() if value is times or n == name)
        names = [n for n in found if data.is_node_attr(n) and data.num_edges == data.num_nodes]
    return next((n for n in names if n and "node" not in n), None)


def _wrong_lengths(data: Any) -> Iterator[str]:
    """PyG takes an array of any other length to belong to the whole graph."""
    joined = {k for k, store in edge_stores(data).items() if {"edge_index", "adj_t"} & {*store}}
    nodes, edges = node_counts(data), {k: n for k, n in edge_counts(data).items() if k in joined}
    stores: dict[StoreKey, Any] = node_stores(data) | edge_stores(data)
    for key, store in stores.items():
        counts = {unit: n[key] for unit, n in (("nodes", nodes), ("edges", edges)) if key in n}
        for name, value in contents(store).items():
            shape = [len(value)] if type(value) is TensorFrame else []
            shape = list(value.shape) if isinstance(value, Tensor | np.ndarray) else shape
            if not shape or "index" in name:
                continue
            if name.startswith(("edge_label", "adj")) or name == "ptr":
                continue
            dim = data.__cat_dim__(name, value, store)
            rows = shape[dim] if isinstance(dim, int) else 0
            for unit, count in counts.items() if rows and rows not in counts.values() else ():
                is_named = name in (_PER_NODE if unit == "nodes" else _PER_EDGE)
                if is_named or (count > 10 and abs(rows - count) <= 1 + count // 1000):
                    yield (
                        f"{name!r}{of_type(key)} has {rows} rows, but there are {count} {unit}. It is "
                        "not sampled row by row unless the two agree"
                    )
                    break
