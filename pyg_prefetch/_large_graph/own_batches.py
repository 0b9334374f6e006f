"""The plain sources for sampling loaders whose own workers, or own code, must make the batches."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset
from torch_geometric.loader import NodeLoader

from .._dataloaders import altered_copy
from .._internals import allocate_for_process
from .._order.progress import Resumable
from .._order.rng import draw_rng_seeds
from .._prefetch.plain import PlainSource
from .._prefetch.task import Task
from .._prefetch.transfer import Transfer
from .._prefetch.workers import InOneMessage, kept_for_workers
from .._source import Context, Unsupported
from .bare import SamplingLoader
from .graph.checks import check_pyg_keeps_edge_order
from .graph.inputs import with_flat_columns
from .layout import Layout
from .neighbor import Neighbors, NeighborSampler
from .node_link import NodeLinkSampler, OtherSampler, positions_in
from .patch import PatchedSampler
from .source import described_order, order_of, supported_sampler
from .stand_in import StandIn, sampler_of

_WORKER_ARGUMENTS = (
    "num_workers",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "prefetch_factor",
    "persistent_workers",
)


class WorkersSource(PlainSource):
    """Has workers like the loader's make batches from our indices and RNG seeds, so it resumes."""

    def __init__(self, context: Context, transfer: Transfer, reason: str) -> None:
        sampler = supported_sampler(context)
        assert isinstance(sampler, Neighbors)  # for any other, the sampled source has accepted
        super().__init__(context, transfer, reason)
        self._sampler, self.stats.sampler = sampler, "built-in"
        self.loader_keeps_batches = self.may_refill = False
        self.stats.remedies = {}  # the reason has one

    def iterable(self) -> Iterable[object]:
        return altered_copy(self.loader, **_with_sampler(self.loader, self._sampler.built_in))  # type: ignore[no-any-return]

    def tasks(self, overlaps_previous: bool) -> Iterator[Task]:
        self._sampler.start_epoch()
        order = order_of(self.context, self._sampler)
        start, batches = order.open(overlaps_previous, self.options.background)
        self.start = start
        workers = kept_for_workers(
            self.loader, "our indices", self._new_workers, self.context.memos
        )
        # A position's first part holds the RNGs, which are too large to send with every batch.
        workers.sampler.work = ((b.position[1:], b.as_array, b.rng_seed) for b in batches)
        workers.generator.manual_seed(order.epoch_rng_seed)

        def positioned(task: Task) -> Task:
            counts, task.work = task.work
            task.position = start[0], *counts
            return self.take_apart(task)

        return map(positioned, self.read(iter(workers)))

    def _new_workers(self) -> DataLoader[Any]:
        arguments = {name: getattr(self.loader, name) for name in _WORKER_ARGUMENTS}
        relay = _Relay(self.iterable())
        return DataLoader(
            relay,
            None,
            sampler=_Relay(),
            generator=torch.Generator(),
            collate_fn=InOneMessage(tuple),
            **arguments,
        )

    def resumable_or_reason(self) -> Resumable:
        return described_order(self.context, self._sampler)

    def batch_of(self, index: Any) -> object:
        self._sampler.check()
        work = None, positions_in(index), int(draw_rng_seeds(1)[0])
        return _Relay(self.iterable())[work][1]


class _Relay(Dataset[Any]):
    """As an index sampler, it yields `work`. As a data set, it makes such an index's batch."""

    work: Iterator[Any] = iter(())

    def __init__(self, loader: Any = None) -> None:
        self._loader = loader
        self._layout: Layout | None = None

    def __iter__(self) -> Iterator[Any]:
        return self.work

    def __getitem__(self, work: tuple[object, np.ndarray, int]) -> tuple[object, object]:
        counts, indices, rng_seed = work
        self._layout = self._layout or Layout(Neighbors(self._loader))
        sampler = self._layout.sampler
        sample = sampler.sample(indices, rng_seed, allocate_for_process)
        self._layout = self._layout.current()
        batch = self._layout.host_batch(sample, allocate_for_process)
        return counts, batch if sampler.transform is None else sampler.transform(batch)


class OwnBatchesSource(PlainSource):
    """Checks a sampling loader's inputs, and reads it with our sampler in place of PyG's."""

    def __init__(self, context: Context, transfer: Transfer, reason: str) -> None:
        sampler = sampler_of(context.loader)
        if sampler is None:
            raise Unsupported(reason)
        super().__init__(context, transfer, reason)
        self._sampler = sampler
        self.depth = 0  # read ahead, it would give the features from before the last step
        self.stats.remedies = {}
        given = getattr(sampler, "base_sampler", None)
        self._swaps = isinstance(sampler, StandIn) and self.options.fast_sampling is not False
        self._swaps = self._swaps and not isinstance(given, PatchedSampler)  # it is ours already
        is_ours = not isinstance(sampler, OtherSampler | StandIn) or self._swaps
        if is_ours or isinstance(given, NeighborSampler | PatchedSampler):
            self.stats.sampler = "built-in"
        else:
            is_pygs = type(given).__module__.startswith("torch_geometric.")
            self.stats.sampler = "PyG" if is_pygs else "custom"

    def tasks(self, overlaps_previous: bool) -> Iterator[Task]:
        self._sampler.start_epoch()
        return super().tasks(overlaps_previous)

    def batch_of(self, index: Any) -> object:
        self._sampler.start_epoch()
        return super().batch_of(index)

    def iterable(self) -> Iterable[object]:
        """The loader, or a copy if its sampler, its seeds or its graph need another form."""
        loader, sampler = self.loader, self._sampler
        if not isinstance(sampler, NodeLinkSampler):
            return loader  # type: ignore[no-any-return]
        base_sampler = sampler.base_sampler
        if isinstance(sampler, StandIn) and self._swaps:
            base_sampler = sampler.built_in
        changes = _with_sampler(loader, base_sampler)
        changes["input_data"] = with_flat_columns(loader.input_data)
        if not isinstance(loader, SamplingLoader):  # so PyG's code reads the graph
            changes["data"] = sampler.graph.plain
            if type(base_sampler) is NeighborSampler:
                check_pyg_keeps_edge_order(sampler.graph)
        if all(getattr(loader, name) is value for name, value in changes.items()):
            return loader  # type: ignore[no-any-return]
        purpose = f"a copy with a {type(base_sampler)}"
        make = partial(altered_copy, loader, **changes)
        return kept_for_workers(self.loader, purpose, make, self.context.memos)  # type: ignore[no-any-return]


def _with_sampler(loader: object, base_sampler: object) -> dict[str, object]:
    return {"node_sampler" if isinstance(loader, NodeLoader) else "link_sampler": base_sampler}
