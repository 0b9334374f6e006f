"""The stages that turn a task into a batch: begin, sample, gather, send, finish.

Each takes the batch's `Draft`, and all but the last pass it on.

A batch's *fields*, such as `n_id`, come from the sample itself, and its *rows* are read by id. A
*late* value, such as a learned embedding, cannot be sent ahead, and is made at hand-over. A *kept*
one stays on the host, as `keep_on_host` asks. The layout's *guard* is a lock that keeps pickling
from moving the graph's tensors while they are read.
"""

from __future__ import annotations  # or a nested function's are evaluated for every batch

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from .._keys import Slot
from .._prefetch.memory import Allocate
from .._prefetch.streams import Parcel, StreamTransfer
from .._prefetch.transfer import Shipment
from .._stats import padding_counts
from .engine import Engine
from .features.feature import LateFeature, Rows
from .graph.attribute import Values, is_kept
from .graph.sample import Sample
from .layout import Column, Layout
from .padding import zero_gaps

Pad = Callable[[Allocate, Sample], Sample]


class Draft:
    """One batch in the making, with the layout that was current when it was begun."""

    __slots__ = ("fields", "late", "layout", "layout_now", "rows", "sample", "versions", "work")

    sample: Sample
    fields: Values
    rows: list[tuple[Column, Rows]]
    late: dict[Slot, Callable[[], object]]  # makes the values that are moved at hand-over
    versions: dict[Slot, object]  # of the attributes, from before they were read
    layout_now: Callable[[], Layout]

    def __init__(self, layout: Layout, work: object) -> None:
        self.layout = layout
        self.work: Any = work  # the task, and later what the engine's `start` gave for it

    def finish(self, transfer: StreamTransfer | None = None) -> object:
        """The batch. It runs at hand-over, on the user's thread and stream.

        Without a `transfer` it is what the bare loader gives. With the one that has sent the
        draft, whatever could not be sent ahead is moved now.
        """
        layout = self.layout_now()
        if layout is not self.layout or layout.versions() != self.versions:
            self._read_edited_again(layout)
        values: Values = {}
        padding = self.sample.padding
        for (attribute, feature), rows in self.rows:
            value: Any
            if not feature.is_late:
                (value,) = rows.tensors
            elif transfer is None or is_kept(attribute.slot, transfer.keep):
                value = feature.finish(rows)
            else:
                value = transfer.move_late(feature.finish(rows))
            if padding is not None:
                gaps = padding.nodes if attribute.level == "node" else padding.edges
                value = zero_gaps(value, attribute.dim, gaps[attribute.slot[0]])
            values[attribute.slot] = value
        values |= self.fields
        for slot in self.late:
            values[slot] = self.late[slot]()
            if transfer is not None and not is_kept(slot, transfer.keep):
                values[slot] = transfer.move_late(values[slot])
        if transfer is None:
            for slot, device in self.layout.edge_index_devices.items():
                if values.get(slot) is not None:
                    values[slot] = values[slot].to(device)
        return self.layout.batch(values, self.sample)

    def _read_edited_again(self, layout: Layout) -> None:
        """Makes late every value that the user has changed since it was read."""
        now = layout.versions()
        edited = {slot for slot in now | self.versions if now.get(slot) != self.versions.get(slot)}
        self.rows = [each for each in self.rows if each[0].attribute.slot not in edited]
        for slot in edited & (self.layout.constants | self.layout.late_constants).keys():
            self.late.pop(slot, None)
            self.fields.pop(slot, None)
        self.fields |= {
            slot: value
            for slot, value in layout.fields(self.sample).items()
            if slot in edited and slot not in self.fields
        }
        for slot in edited & (layout.constants | layout.late_constants).keys() - self.fields.keys():
            self.late[slot] = partial((layout.constants | layout.late_constants).get, slot)
        for attribute, _ in layout.columns:
            ids = layout.ids_of(attribute, self.sample)
            if attribute.slot in edited and attribute.slot not in self.fields and ids is not None:
                late = Column(attribute, LateFeature(attribute))
                self.rows.append((late, Rows([], ids=ids)))
        self.layout = layout


class Assembler:
    """Makes one loader's batches. It reads the graph's memory only under the layout's guard."""

    def __init__(
        self,
        make_layout: Callable[[], Layout],
        engine: Engine[Any],
        allocate: Allocate,
        pad: Pad | None = None,
    ) -> None:
        self._make_layout, self._engine = make_layout, engine
        self._allocate, self._pad = allocate, pad
        self.layout, self._renewing = make_layout(), threading.Lock()

    def begin(self, work: object) -> Draft:
        """Starts a draft. It runs where the user's code does, which may have changed the graph."""
        return Draft(self._layout_now(), work)

    def _layout_now(self) -> Layout:
        layout = self.layout
        if layout.graph.shows(layout.loader.data):
            return layout
        with self._renewing:  # by the background thread, and by the user's at hand-over
            self.layout = layout = self._make_layout()
        return layout

    def sample(self, draft: Draft) -> Draft:
        """Has the engine sample the draft's task, from start to finish."""
        with draft.layout.guard.lock():
            draft.sample = self._engine.finish(self._engine.start(draft.work))
        return draft

    def finish_sampling(self, draft: Draft) -> Draft:
        """Has the engine finish what was started earlier, perhaps in a worker process."""
        with draft.layout.guard.lock():
            draft.sample = self._engine.finish(draft.work)
        draft.work = None
        return draft

    def renew(self, draft: Draft) -> Draft:
        """Gives a draft the present layout, since the user's hook may have changed the graph."""
        draft.layout = self.begin(None).layout
        return draft

    def gather(self, draft: Draft) -> Draft:
        """Pads the sample if need be, and has every feature read its rows."""
        layout, sample, allocate = draft.layout, draft.sample, self._allocate
        if self._pad is not None:
            sample = self._pad(allocate, sample)
        draft.late, draft.versions, draft.layout_now = {}, layout.versions(), self._layout_now
        for adjacency in layout.adjacencies:
            sample = adjacency.sort(sample)
            draft.late[adjacency.edge_type, "adj_t"] = partial(adjacency.of_batch, sample)

        fields, rows = layout.constants | layout.fields(sample), []
        for slot in layout.late_constants:
            if slot not in fields:
                draft.late[slot] = partial(layout.late_constants.get, slot)
        with layout.guard.lock():
            for column in layout.columns:
                slot = column.attribute.slot
                if slot in fields:  # the sample has an attribute of that name, which wins
                    continue
                if (ids := layout.ids_of(column.attribute, sample)) is not None:
                    rows.append((column, column.feature.read(ids, allocate)))
                else:  # the sampler could not say which edges it has taken
                    fields[slot] = None
        draft.sample, draft.fields, draft.rows = sample, fields, rows
        return draft

    def make_batch(self, task: object) -> object:
        """Runs all the stages on this thread, and gives the batch as the bare loader would.

        It serves `loader(indices)` on the wrapper, which is no part of an epoch.
        """
        return self.gather(self.renew(self.sample(self.begin(task)))).finish()


def leave_on_host(draft: Draft) -> Shipment:
    """The shipment of a draft that needs no sending, as its device is the CPU."""
    return Shipment(draft.finish, counts=counts_of_padding(draft.sample))


def send(transfer: StreamTransfer, draft: Draft) -> Shipment:
    """Queues the copies of a draft's tensors on the transfer's stream."""
    with draft.layout.guard.lock():
        return transfer.on_side(transfer.send, parcel_of(transfer, draft))


def parcel_of(transfer: StreamTransfer, draft: Draft) -> Parcel:
    """The tensors of a draft that go to the device, and how they get back into it."""
    fields, rows = draft.fields, draft.rows
    slots = [slot for slot in fields if type(fields[slot]) is Tensor]
    positions = list(range(len(rows)))
    if transfer.keep:
        slots = [slot for slot in slots if not is_kept(slot, transfer.keep)]
        kept = [is_kept(column.attribute.slot, transfer.keep) for column, _ in rows]
        positions = [position for position in positions if not kept[position]]
    tensors: list[Tensor] = list(map(fields.__getitem__, slots))
    for position in positions:
        tensors += rows[position][1].tensors
    distinct = dict(zip(map(id, tensors), tensors, strict=True))  # `n_id` may be among the rows'

    def unpack(copies: list[Tensor], shipment: Shipment) -> Callable[[], object]:
        copy_of = dict(zip(distinct, copies, strict=True))
        for slot in slots:
            fields[slot] = copy_of[id(fields[slot])]
            if fields[slot].is_cpu:  # it is learned, and so was not sent ahead
                draft.late[slot] = partial(fields.get, slot)
        for position in positions:
            column, read = rows[position]
            parts = list(map(copy_of.__getitem__, map(id, read.tensors)))
            if read.merge is not None:
                parts = [read.merge(parts)]
                shipment.tensors += parts
            rows[position] = column, Rows(parts, None, (), read.ids)
            shipment.counts += read.counts
        return partial(draft.finish, transfer)

    shipment = Shipment(counts=counts_of_padding(draft.sample))
    return Parcel(list(distinct.values()), unpack, shipment)


def counts_of_padding(sample: Sample) -> list[tuple[str, object]]:
    """What `stats` records of a sample's padding."""
    padding = sample.padding
    if padding is None:
        return []
    padded = entries = 0
    for gaps in (*padding.nodes.values(), *padding.edges.values()):
        padded += sum([length for _, length in gaps.spans])
        entries += gaps.mask.shape[0]
    seeds = sample.metadata[0].shape[0]  # a short last batch has a shorter `input_id`
    return padding_counts((padding.size, seeds), padded, entries)
