"""One attribute of a graph, and how a `TensorFrame` is split into several."""

import copy
from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal, NamedTuple, cast

from torch_geometric.typing import TensorFrame

from ..._internals import with_row_count
from ..._keys import Slot
from .sample import Sample

Level = Literal["node", "edge", "graph"]  # what an attribute has a row for
Values = dict[Slot, Any]  # the attributes of a batch that is being put together
# Adds to a batch's values what is not read as a single feature. It runs at hand-over.
Completer = Callable[[Values, Sample], None]


class Attribute(NamedTuple):
    """A value in one of the graph's stores, and how its rows belong to nodes or edges."""

    slot: Slot
    level: Level
    value: object
    dim: int  # along which its rows lie
    store: Mapping[str, object]  # the live store, in which the user may replace the value


def is_kept(slot: Slot, keep_on_host: Collection[str]) -> bool:
    """Whether an attribute stays on the host, and is not sent to the device with its batch.

    The wrapper's option `keep_on_host` may name it, its store, or the frame that it is a part of.
    """
    key, name = slot
    return key in keep_on_host or name.partition("[")[0] in keep_on_host


class FrameParts:
    """A `TensorFrame` as its matrices, so that each is gathered and cached like any feature.

    A part of the frame `tf` is an attribute with a name such as "tf[numerical]".
    """

    def __init__(self, attribute: Attribute) -> None:
        self.parts: list[Attribute] = []
        self._attribute = attribute
        self._frame = cast(TensorFrame, copy.copy(attribute.value))
        columns = self._frame.feat_dict.items()
        self._takers = {stype: self._split(str(stype), column) for stype, column in columns}
        self._take_y = None if self._frame.y is None else self._split("y", self._frame.y)

    def join(self, values: Values, sample: Sample) -> None:
        """Replaces the parts' rows in a batch's `values` by one frame."""
        slot = self._attribute.slot
        ids_by_type = sample.node_ids if self._attribute.level == "node" else sample.edge_ids
        ids = ids_by_type.get(slot[0])
        if slot in values or ids is None:  # the sample has that name, or its edges are unknown
            for part in self.parts:
                del values[part.slot]
            values.setdefault(slot, None)
            return
        frame = with_row_count(self._frame, ids.shape[0])
        frame.feat_dict = {stype: take(values) for stype, take in self._takers.items()}
        frame.y = None if self._take_y is None else self._take_y(values)
        values[slot] = frame

    def _split(self, label: str, column: Any) -> Callable[[Values], object]:
        """Adds the parts of a column. Returns a function that takes it out of a batch's values."""
        if isinstance(column, dict):
            takers = {name: self._split(f"{label}.{name}", part) for name, part in column.items()}
            return lambda values: {name: take(values) for name, take in takers.items()}
        if type(column).__name__ != "MultiEmbeddingTensor" or column.values.ndim != 2:
            slot = self._add_part(label, column, self._attribute.level)
            return lambda values: values.pop(slot)

        rows_slot = self._add_part(label, column.values, self._attribute.level)
        offset_slot = self._add_part(f"{label}.offset", column.offset, "graph")

        def take_embeddings(values: Values) -> object:
            # A copy, since the constructor would read `offset` and so wait for the GPU.
            embeddings = copy.copy(column)
            embeddings.values = values.pop(rows_slot)
            embeddings.offset = values.pop(offset_slot)
            embeddings.num_rows = embeddings.values.shape[0]
            return embeddings

        return take_embeddings

    def _add_part(self, label: str, value: object, level: Level) -> Slot:
        key, name = self._attribute.slot
        slot = key, f"{name}[{label}]"
        self.parts.append(Attribute(slot, level, value, 0, {}))
        return slot
