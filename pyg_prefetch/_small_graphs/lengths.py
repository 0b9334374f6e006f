"""Measures a joined batch, and finds out which of its attributes grow and shrink together.

A `length` is a number that differs from graph to graph, such as that of the nodes. Attributes
share a length if they are equally long in every graph that was measured, as `edge_index` and
`edge_attr` are. `pad=True` gives each length one fixed total. The other attributes are per graph.
An attribute's `bounds` say where each graph begins in it, and where the last one ends.
"""

from typing import NamedTuple

import numpy as np
from torch import Tensor
from torch_geometric.data.storage import E_KEYS, N_KEYS

from .. import _internals as internals
from .._keys import Slot, end_types, slot_name
from .._prefetch.tree import is_dense
from .schema import AnyGraph

# The nodes of a store are measured as if they were an attribute of this name, PyG's vector of them.
NODES = "batch"

# How long each attribute is in each graph.
SizesBySlot = dict[Slot, np.ndarray]


class Measurement(NamedTuple):
    """What one batch shows about its graphs."""

    sizes: SizesBySlot
    # By how much each graph shifts the next, for the attributes that may hold indices. A batch
    # does not record that of its last graph, so there may be one fewer of these than of the sizes.
    increments: dict[Slot, np.ndarray]


class Lengths(NamedTuple):
    """Which attributes share which length. A length is known by its number."""

    members: list[list[Slot]]  # of each length
    per_graph: dict[Slot, int]  # the other attributes, with the size that they have in every graph
    # For each index attribute, the length that it points into: one for each element of its
    # `__inc__`. It is -1 where the graphs have no attribute of that length.
    targets: dict[Slot, np.ndarray]

    def hold_for(self, bounds: dict[Slot, np.ndarray]) -> bool:
        """Whether these lengths are also those of a batch whose graphs lie at `bounds`.

        The batch must have the same attributes. Those that share a length must be equally long in
        each of its graphs, and the per-graph ones must have their usual size. Otherwise the
        lengths have to be found again before the batch can be padded.
        """
        slots = {slot for members in self.members for slot in members}
        if bounds.keys() != slots | self.per_graph.keys():
            return False
        for members in self.members:
            if len({bounds[slot].tobytes() for slot in members}) > 1:
                return False
        for slot, size in self.per_graph.items():
            if (bounds[slot][1:] - bounds[slot][:-1] != size).any():
                return False
        return True


def bounds_in(batch: AnyGraph) -> dict[Slot, np.ndarray]:
    """Returns the bounds of each attribute, and those of each store's nodes.

    Raises `ValueError` for an attribute that cannot be padded.
    """
    bounds = {}
    for key, store in internals.keyed_stores(batch).items():
        values = internals.contents(store)
        slice_dict, _ = internals.batch_records(batch, key)
        for name, value in values.items():
            if name not in slice_dict:
                continue
            slices = slice_dict[name]
            can_pad = is_dense(value) if isinstance(value, Tensor) else type(value) is list
            if not (can_pad and isinstance(slices, Tensor)):
                raise ValueError(
                    f"pad=True cannot apply: the graphs' {slot_name((key, name))} is neither a "
                    "dense tensor nor a plain object. Pass it in the loader's exclude_keys"
                )
            bounds[key, name] = slices.numpy(force=True)
        if "ptr" in values:
            bounds[key, NODES] = values["ptr"].numpy(force=True)
    return bounds


def measure_batch(batch: AnyGraph, num_graphs: int) -> Measurement:
    """Measures a batch's first `num_graphs`, from the records that PyG keeps for `to_data_list`."""
    sizes = {slot: np.diff(bounds)[:num_graphs] for slot, bounds in bounds_in(batch).items()}
    increments = {}
    for key, name in sizes:
        _, inc_dict = internals.batch_records(batch, key)
        offsets = inc_dict.get(name)
        # The attribute's own dtype says nothing: one `torch.tensor([])` makes its indices float.
        if name != NODES and offsets is not None and not offsets.is_floating_point():
            increments[key, name] = np.diff(offsets.numpy(force=True), axis=0)
    return Measurement(sizes, increments)


def find_lengths(measurements: list[Measurement]) -> Lengths:
    """Sorts the attributes of the measured batches, which must be the same, into lengths."""
    slots = list(measurements[0].sizes)
    sizes = {slot: np.concatenate([m.sizes[slot] for m in measurements]) for slot in slots}
    members: list[list[Slot]] = []

    def add_to_its_length(slot: Slot) -> int:
        """Puts an attribute with those of equal sizes, and returns the number of their length."""
        for number, others in enumerate(members):
            if slot in others:
                return number
            if np.array_equal(sizes[slot], sizes[others[0]]):
                others.append(slot)
                return number
        members.append([slot])
        return len(members) - 1

    for slot in slots:
        if _has_a_length(slot, sizes):
            add_to_its_length(slot)

    targets = {}
    for slot in slots:
        if not all(slot in m.increments for m in measurements):
            continue
        # An attribute that is pointed into gets a length, even if its size is constant.
        candidates = [others[0] for others in members] + slots
        found = _find_targets(slot, measurements, candidates)
        if found is not None:
            numbers = [-1 if target is None else add_to_its_length(target) for target in found]
            shape = measurements[0].increments[slot].shape[1:]
            targets[slot] = np.array(numbers).reshape(shape)

    with_a_length = {slot for others in members for slot in others}
    per_graph = {slot: int(sizes[slot][0]) for slot in slots if slot not in with_a_length}
    return Lengths(members, per_graph, targets)


def lengths_pointing_into(lengths: Lengths) -> list[list[int]]:
    """Returns for each length the lengths of the attributes whose indices point into it.

    The edges point into the nodes, for example, so padding must add enough nodes for its edges.
    """
    pointing_into: list[list[int]] = [[] for _ in lengths.members]
    for number, members in enumerate(lengths.members):
        for slot in members:
            for target in np.ravel(lengths.targets.get(slot, [])).tolist():
                if target >= 0:
                    pointing_into[target].append(number)
    return pointing_into


def _has_a_length(slot: Slot, sizes: SizesBySlot) -> bool:
    """Whether an attribute varies in size, or goes with its store's nodes or edges."""
    key, name = slot
    own = sizes[slot]
    if name in (NODES, "edge_index") or (own != own[0]).any():
        return True
    # One entry per graph is taken for a per-graph value such as `y`, even if every graph has just
    # one node or edge, unless the name says that it belongs to nodes or edges.
    is_named_so = name in N_KEYS or name in E_KEYS or "node" in name or "edge" in name
    if key is None and own[0] == 1 and not is_named_so:
        return False
    nodes_and_edges = [(key, NODES), (key, "edge_index")]
    return any(np.array_equal(own, sizes[other]) for other in nodes_and_edges if other in sizes)


def _find_targets(
    slot: Slot, measurements: list[Measurement], candidates: list[Slot]
) -> list[Slot | None] | None:
    """Finds the attributes that an attribute's indices point into. Returns None if it has none.

    Indices are shifted by the size of what they point into. So for each element of the attribute's
    `__inc__`, the target is a candidate that has that size in every graph, or else None. Among
    several, the nodes that PyG would take it to point into come first.
    """
    increments = np.concatenate([m.increments[slot] for m in measurements])
    if not increments.any():
        return None
    sizes = {}  # of the graphs whose increments are known
    for candidate in candidates:
        known = [m.sizes[candidate][: len(m.increments[slot])] for m in measurements]
        sizes[candidate] = np.concatenate(known)
    key, _ = slot
    targets: list[Slot | None] = []
    for row, column in enumerate(increments.reshape(len(increments), -1).T):
        matches = [c for c in candidates if np.array_equal(sizes[c], column)]
        node_type = end_types(key)[min(row, 1)] if isinstance(key, tuple) else key
        usual_target = (node_type, NODES)
        if usual_target in matches:
            targets.append(usual_target)
        else:
            targets.append(matches[0] if matches else None)
    return targets
