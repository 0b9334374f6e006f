"""The steps from a sample to a batch: gather, send, finish."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

from torch import Tensor

from .._engines.padding import zero_gaps
from .._engines.pyg import Output
from .._features.dense import dense
from .._features.feature import Feature, Kind, Rows
from .._features.live import live
from .._graph.loaders import GraphLoader
from .._graph.sample import Sample
from .._graph.sampling import EdgeOrder, PygSampling
from .._keys import Slot
from .._stats import padding_counts
from .._transfer.memory import Allocate, plain
from .._transfer.streams import StreamTransfer
from .._transfer.transfer import Shipment
from .adjacency import adjacency
from .layout import Layout

T = TypeVar("T")
U = TypeVar("U")
Pad = Callable[[Allocate, Sample], Sample]


@dataclass(slots=True)
class WithLayout(Generic[T]):
    """A batch in the making, with the graph as it stood when the batch was begun."""

    layout: Layout
    value: T


class Draft(NamedTuple):
    layout: Layout
    sample: Sample
    fields: dict[Slot, object]
    rows: dict[Feature, Rows]


class Builder:
    """Each attribute is read by the first of `kinds` that takes it."""

    layout: Layout

    def __init__(self, graph: GraphLoader, kinds: Sequence[Kind], allocate: Allocate) -> None:
        self._graph, self._kinds, self._allocate = graph, kinds, allocate

    def open(self) -> None:
        self.layout = Layout(self._graph, self._kinds)

    def begin(self, value: T) -> WithLayout[T]:
        """On the thread that runs the user's code, since that may have changed the graph."""
        if not self.layout.is_current():
            self.open()
        return WithLayout(self.layout, value)

    def gather(self, begun: WithLayout[Sample]) -> Draft:
        layout, sample = begun.layout, begun.value
        fields, rows = layout.fields(sample), {}
        with layout.guard.lock():
            for feature in layout.features:
                slot, level = feature.attribute[:2]
                if level == "edge" and slot[0] not in sample.edge_ids:
                    fields[slot] = fields.get(slot)  # the sampler could not say which edges
                elif slot not in fields:
                    rows[feature] = feature.read(sample, self._allocate)
        if sample.padding is not None:
            rows = {feature: _zeroed(feature, read, sample) for feature, read in rows.items()}
        return Draft(layout, sample, fields, rows)


def _zeroed(feature: Feature, rows: Rows, sample: Sample) -> Rows:
    """Padding is zeroed wherever its rows first exist."""
    if feature.is_late:
        return rows
    if (merge := rows.merge) is not None:
        return rows._replace(merge=lambda parts: _zero(feature, merge(parts), sample))
    return rows._replace(tensors=[_zero(feature, rows.tensors[0], sample)])


def _zero(feature: Feature, rows: Any, sample: Sample) -> Any:
    (key, _), level, _, dim, _ = feature.attribute
    if sample.padding is None or level == "graph":
        return rows
    gaps = sample.padding.nodes if level == "node" else sample.padding.edges
    return zero_gaps(rows, dim, gaps[key])


def counts_of(draft: Draft) -> list[tuple[str, Any]]:
    """The padding, for `stats`."""
    if (padding := draft.sample.padding) is None:
        return []
    gaps = [*padding.nodes.values(), *padding.edges.values()]
    padded = sum(length for each in gaps for _, length in each.spans)
    return padding_counts(padding.size, padded, sum(each.mask.shape[0] for each in gaps))


def guarded(function: Callable[[T], U]) -> Callable[[WithLayout[T]], WithLayout[U]]:
    """`function` as a step that reads the graph's memory."""

    def step(begun: WithLayout[T]) -> WithLayout[U]:
        with begun.layout.guard.lock():
            return WithLayout(begun.layout, function(begun.value))

    return step


def finish(draft: Draft) -> object:
    """The batch as the bare loader gives it."""
    values = _values(draft)
    for slot, home in draft.layout.homes.items():
        if home.type != "cpu" and isinstance(edge_index := values.get(slot), Tensor):
            values[slot] = edge_index.to(home)
    return draft.layout.batch(values, draft.sample)


def unpadded(allocate: Allocate, sample: Sample) -> Sample:
    return sample


class Filter:
    """What the loader's `filter_fn` does, also for a graph that PyG's own cannot index."""

    def __init__(self, graph: GraphLoader, sampler: Any, pad: Pad = unpadded) -> None:
        self._loader, self._pad = graph.loader, pad
        self._order = EdgeOrder(graph, lambda: sampler, plain)
        self._builder = Builder(graph, [adjacency, dense, live], plain)
        self._order.open()
        self._builder.open()

    def __call__(self, out: Output) -> object:
        hook, transform = self._loader.transform_sampler_output, self._loader.transform
        sample = self._pad(plain, self._order.of_output(hook(out) if hook else out))
        batch = finish(self._builder.gather(self._builder.begin(sample)))
        return batch if transform is None else transform(batch)


def batch_of(graph: GraphLoader, get_sampler: Callable[[], Any], pad: Pad, indices: Any) -> object:
    """What calling the loader gives."""
    graph.check()
    sampler = get_sampler()
    return Filter(graph, sampler, pad)(PygSampling(graph, sampler, None)(indices))


def stay(draft: Draft) -> Shipment:
    return Shipment(partial(finish, draft), counts=counts_of(draft))


def send(transfer: StreamTransfer, draft: Draft) -> Shipment:
    return transfer.on_side(send_here, transfer, draft)


def send_here(transfer: StreamTransfer, draft: Draft) -> Shipment:
    """With the transfer's stream current."""
    keep, fields, rows = transfer.keep, {**draft.fields}, {**draft.rows}
    slots = [slot for slot in fields if type(fields[slot]) is Tensor]
    going = list(rows)
    if keep:
        slots = [slot for slot in slots if not (slot[0] in keep or slot[1] in keep)]
        going = [feature for feature in going if not feature.attribute.is_kept(keep)]
    tensors: list[Tensor] = [fields[slot] for slot in slots]  # type: ignore[misc]
    tensors += [tensor for feature in going for tensor in rows[feature].tensors]
    distinct = dict(zip(map(id, tensors), tensors, strict=True))

    shipment = Shipment(bool, counts=counts_of(draft))
    pinned: list[Tensor] = []
    with draft.layout.guard.lock():
        copies = transfer.upload(list(distinct.values()), shipment, pinned.append)
    moved = dict(zip(distinct, copies, strict=True))
    arrived = map(moved.__getitem__, map(id, tensors))
    fields.update(zip(slots, arrived, strict=False))
    late = [slot for slot in slots if fields[slot].is_cpu]  # type: ignore[attr-defined]
    for feature in going:
        sent, merge, counts, aside = rows[feature]
        parts = [part for _, part in zip(sent, arrived, strict=False)]
        if merge is not None:
            parts = [merge(parts)]
            shipment.tensors += parts
        rows[feature] = Rows(parts, None, (), aside)
        shipment.counts += counts
        if feature.is_late:
            late += (feature.attribute.slot,)
    transfer.seal(shipment, pinned)
    shipment.open = partial(
        _arrive, transfer, Draft(draft.layout, draft.sample, fields, rows), late
    )
    return shipment


def _arrive(transfer: StreamTransfer, draft: Draft, late: list[Slot]) -> object:
    values = _values(draft)
    for slot in late:
        value = values[slot]
        if not (type(value) is Tensor and value.device == transfer.device):
            values[slot] = transfer.move(value).open()
    return draft.layout.batch(values, draft.sample)


def _values(draft: Draft) -> dict[Slot, object]:
    _, sample, fields, rows = draft
    values = {f.attribute.slot: f.finish(rows[f], sample) for f in rows}
    if sample.padding is not None:
        values |= {
            f.attribute.slot: _zero(f, values[f.attribute.slot], sample) for f in rows if f.is_late
        }
    return values | fields
