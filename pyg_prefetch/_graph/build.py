"""The job that a library thread runs for each batch: sample, gather, send."""

from collections.abc import Callable
from functools import partial
from typing import Any

from .._item import Item
from .._loaders import altered
from .._source import Run
from .._transfer import Parcel
from .._tree import Tree
from . import memory, sharing
from .cache import FeatureCache, is_ranked
from .layout import Layout, Request, Stores
from .sampling import sampler_attribute
from .subgraph import Output
from .table import Table

Sample = Callable[[memory.Allocate], Output]


class PlainBuilder:
    """Builds with the loader's own `filter_fn`, for graphs too small to gain from more."""

    def __init__(self, loader: Any, sampler: Any) -> None:
        changes = {sampler_attribute(loader): sampler, "transform_sampler_output": None}
        self._filter = altered(loader, transform=None, **changes).filter_fn

    def job(self, sample: Output | Sample) -> Callable[[Item], Item]:
        return partial(self._build, sample)

    def _build(self, sample: Output | Sample, item: Item) -> Item:
        out = item.timed("sampling", sample, memory.plain) if callable(sample) else sample
        batch = item.timed("gathering", self._filter, out)
        item.value = Parcel(lambda: batch)
        return item


class Builder:
    """Builds the batches of one epoch, as parcels."""

    def __init__(
        self,
        lay_out: Callable[[], Layout],
        run: Run,
        recycler: memory.Recycler,
        cache: FeatureCache | None,
    ) -> None:
        sharing.guard_pickling()
        self._lay_out, self._layout = lay_out, lay_out()
        self._transfer, self._cache = run.transfer, cache
        streams = run.transfer.stream is not None
        self._sends = run.sends and streams
        self._allocate = memory.pinned if streams else recycler

    def job(self, sample: Output | Sample) -> Callable[[Item], Item]:
        """Call on the thread that runs the user's code; the result runs on any."""
        if not self._layout.is_current():
            self._layout = self._lay_out()
        return partial(self._build, self._layout, sample)

    def _build(self, layout: Layout, sample: Output | Sample, item: Item) -> Item:
        with self._transfer.on_side_stream(), sharing.reading():
            out = item.timed("sampling", sample, self._allocate) if callable(sample) else sample
            stores, late, cached = item.timed("gathering", self._gather, layout, out, item)
            parcel = Parcel(lambda: None)
            if self._sends:
                stores = item.timed("staging", self._send, stores, cached, parcel)
        parcel.open = partial(self._finish, layout, stores, late)
        item.value = parcel
        return item

    def _gather(
        self, layout: Layout, out: Output, item: Item
    ) -> tuple[Stores, list[Request], list[tuple[Request, Table]]]:
        stores, requests = layout.outline(out, self._allocate)
        late, cached = [], []
        for request in requests:
            key, name, column, ids = request
            travels = self._travels(request)
            table = self._cache._table(column) if self._cache and travels else None
            if column.late:
                late.append(request)
                is_there = travels and column.value.device == self._transfer.device
                stores[key][name] = ids if is_there else None
            elif table is not None:
                cached.append((request, table))
                stores[key][name], hits = table.split(column, ids, self._allocate)
            else:
                stores[key][name] = column.gather(ids, self._allocate)
            if self._cache and travels and is_ranked(column):
                item.add("cache_lookups", len(ids))
                item.add("cache_hits", 0 if table is None else hits)
        return stores, late, cached

    def _travels(self, request: Request) -> bool:
        keep = self._transfer.keep
        return self._sends and request.name not in keep and request.key not in keep

    def _send(self, stores: Stores, cached: list[tuple[Request, Table]], parcel: Parcel) -> Stores:
        transfer = self._transfer
        tree = Tree(stores, transfer.keep)
        sent: Stores = tree.build(transfer.upload(tree.tensors, parcel))
        for (key, name, _, _), table in cached:
            sent[key][name] = table.merge(sent[key][name], transfer.stream)
            parcel.tensors.append(sent[key][name])
        parcel.events.append(transfer.stream.record_event())
        return sent

    def _finish(self, layout: Layout, stores: Stores, late: list[Request]) -> Any:
        """Runs at hand-over, so learned rows are fresh and in the caller's autograd graph."""
        for request in late:
            key, name, column, ids = request
            value, sent = layout.live_value(request), stores[key][name]
            rows = value.index_select(column.dim, (ids if sent is None else sent).to(value.device))
            stores[key][name] = rows.to(self._transfer.device) if self._travels(request) else rows
        return layout.graph(stores, at_home=not self._sends)
