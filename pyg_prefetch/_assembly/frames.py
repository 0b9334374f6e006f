"""A `TensorFrame` is a few matrices, each of which is a feature like any other."""

import copy
from collections.abc import Callable
from typing import Any

from .._compat.internals import with_row_count
from .._features.feature import Attribute
from .._graph.sample import Sample
from .._keys import Slot

Values = dict[Slot, Any]
Join = Callable[[Values, Sample], None]


def split_frame(attribute: Attribute) -> tuple[list[Attribute], Join]:
    """Its parts, and a function that replaces their rows in a batch's values by one frame."""
    (key, name), frame, parts = attribute.slot, copy.copy(attribute.value), []

    def part(label: str, value: object, level: Any = attribute.level) -> Callable[[Values], Any]:
        slot = key, f"{name}[{label}]"
        parts.append(Attribute(slot, level, value, 0, {}))
        return lambda values: values.pop(slot)

    def column(label: str, value: Any) -> Callable[[Values], Any]:
        if isinstance(value, dict):
            each = {k: column(f"{label}.{k}", v) for k, v in value.items()}
            return lambda values: {k: take(values) for k, take in each.items()}
        if type(value).__name__ != "MultiEmbeddingTensor" or value.values.ndim != 2:
            return part(label, value)
        rows, offset = part(label, value.values), part(f"{label}.offset", value.offset, "graph")

        def embeddings(values: Values) -> object:
            out = copy.copy(value)  # its constructor would read `offset`, and so wait for the GPU
            out.values, out.offset = rows(values), offset(values)
            out.num_rows = out.values.shape[0]
            return out

        return embeddings

    columns = {kind: column(str(kind), value) for kind, value in frame.feat_dict.items()}
    target = None if frame.y is None else column("y", frame.y)

    def join(values: Values, sample: Sample) -> None:
        ids = (sample.node_ids if attribute.level == "node" else sample.edge_ids).get(key)
        if attribute.slot in values or ids is None:  # displaced, or its edges are unknown
            for gone in parts:
                del values[gone.slot]
            values.setdefault(attribute.slot, None)
            return
        out = values[attribute.slot] = with_row_count(frame, ids.shape[0])
        out.feat_dict = {kind: take(values) for kind, take in columns.items()}
        out.y = target and target(values)

    return parts, join
