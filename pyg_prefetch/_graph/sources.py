"""The sources of the graph path: tasks for the built-in sampler, or what PyG's has sampled."""

import copy
import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from .._compat.dataloaders import EpochCounter, length_of
from .._engines.pyg import Hook, Output
from .._pipeline.steps import Epoch
from .._samplers.links import seed_ids
from .._samplers.neighbor import engine_of, is_users_own
from .._state import reading
from .loaders import GraphLoader
from .sample import Task
from .sampling import PygSampling
from .schedule import Mark, Position
from .stores import node_counts

T = TypeVar("T")
Marked = Iterator[tuple[Mark, T]]

_WORKER_OPTIONS = (
    "num_workers",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "prefetch_factor",
    "persistent_workers",
)
_KEYS = {True: "drawn by the loader's own sampler", False: "derived from the epoch's seed"}


def _with_workers_of(loader: Any, dataset: Dataset[Any], **more: Any) -> DataLoader[Any]:
    names = _WORKER_OPTIONS if loader.num_workers else ("timeout",)
    return DataLoader(dataset, **{name: getattr(loader, name) for name in names}, **more)


def open_outputs(graph: GraphLoader, hook: Hook | None, follows: bool) -> Epoch[Output]:
    """In the loader's own order and workers, with the random draws that it would make."""
    loader = graph.loader
    order = {name: getattr(loader, name) for name in ("batch_sampler", "generator", "in_order")}
    engine = PygSampling(graph, graph.sampler, hook)
    make = partial(_with_workers_of, loader, loader.dataset, collate_fn=engine, **order)
    return Epoch(iter(graph.kept("PyG", make)), "sampling")


class _Relay(Dataset[tuple[Mark, Task]], Iterable[tuple[Mark, Task]]):
    """As a sampler it yields the present epoch's tasks; as a data set it passes them on."""

    pending: Marked[Task] = iter(())

    def __iter__(self) -> Marked[Task]:
        return self.pending

    def __getitem__(self, marked: tuple[Mark, Task]) -> tuple[Mark, Task]:
        return marked


def _work(function: Callable[[Task], T], marked: tuple[Mark, Task]) -> tuple[Mark, T]:
    return marked[0], function(marked[1])


class Tasks:
    """Can resume. `isolate` is that of `Schedule.epoch`."""

    kind = "graph"

    def __init__(self, graph: GraphLoader, counter: EpochCounter, isolate: bool) -> None:
        self._graph, self._schedule, self._counter = graph, graph.schedule, counter
        self._global_keys, self._isolate = is_users_own(graph.sampler), isolate

    def open(self, follows: bool) -> Epoch[Task]:
        return self._open(lambda tasks: tasks, follows)

    def open_lazily(self, follows: bool) -> Epoch[Task]:
        """As in a bare loader, the epoch is drawn by its first `next`."""
        drawn: list[Epoch[Task]] = []

        def values() -> Iterator[Task]:
            drawn.append(self.open(follows))
            yield from drawn[0].values

        def position() -> object:
            return drawn[0].position and drawn[0].position()

        return Epoch(values(), position=position, resumed=self._schedule.saved is not None)

    def open_in_workers(self, function: Callable[[Task], T], follows: bool) -> Epoch[T]:
        loader = self._graph.loader
        options = {"batch_size": None, "generator": torch.Generator(), "sampler": _Relay()}
        make = partial(_with_workers_of, loader, _Relay(), collate_fn=partial(_work, function))
        workers: Any = self._graph.kept(function.__name__, partial(make, **options))

        def through(tasks: Marked[Task]) -> Marked[T]:
            workers.sampler.pending = tasks
            workers.generator.manual_seed(self._schedule.seed)  # it seeds the workers
            return iter(workers)  # type: ignore[no-any-return]

        epoch = self._open(through, follows)
        epoch.stage = "sampling"
        return epoch

    def _open(self, through: Callable[[Marked[Task]], Marked[T]], follows: bool) -> Epoch[T]:
        number, resumed = self._counter.number, self._schedule.saved is not None
        (start, mark), tasks = self._schedule.epoch(follows, self._global_keys, self._isolate)

        def note(marked: tuple[Mark, T]) -> T:
            nonlocal mark
            mark, value = marked
            return value

        def position() -> tuple[int, Position]:
            return number, Position(start, mark)

        return Epoch(map(note, through(tasks)), "source", position, position(), resumed)

    def state(self, position: tuple[int, Position] | None) -> tuple[int, object]:
        number, place = position or (self._counter.number, None)
        state = {"loader": self._describe(), "keys": _KEYS[self._global_keys]}
        return number, copy.deepcopy({**state, **self._schedule.state(place)})

    def check(self, state: Any) -> None:
        ours = {**self._describe(), "keys": _KEYS[self._global_keys]}
        with reading("state.loader"):  # release 0.1.0 did not record its keys
            saved = {**state.get("loader", {}), "keys": state.get("keys", ours["keys"])}
        for name in {**ours, **saved}:
            if saved.get(name) != ours.get(name):
                raise ValueError(
                    f"The state does not match this loader: its {name} is "
                    f"{saved.get(name)!r}, but the loader's is {ours.get(name)!r}"
                )
        self._schedule.check(state)

    def load(self, state: Any) -> None:
        self._schedule.saved = copy.deepcopy(state)

    def _describe(self) -> dict[str, object]:
        """What must be the same for a saved position to mean the same batches.

        A key that a later release adds must be absent where its feature is not in use.
        """
        loader, engine = self._graph.loader, engine_of(self._graph.built_in())
        rows, negatives = [row for _, row in engine.graph.csc.values()], self._graph.negatives
        graph, inputs, modes = engine.graph, self._graph.inputs, dict[str, object]()
        if engine.spec.disjoint:
            modes["disjoint"] = True
        if graph.is_temporal:
            times = [*graph.times.values(), *([] if inputs.time is None else [inputs.time])]
            modes["temporal_strategy"] = "last" if engine.spec.latest else "uniform"
            modes["time checksum"] = _checksum([*times, *graph.node_times.values()])
        if graph.weights:
            modes["weight checksum"] = _checksum([table[0] for table in graph.weights.values()])
        return modes | {
            "node count": list(node_counts(loader.data).values()),
            "edge count": [len(row) for row in rows],
            "edge checksum": _checksum(rows),
            "seed count": len(loader.dataset),
            "seed checksum": _checksum([ids for _, ids in seed_ids(inputs)]),
            "batch_size": loader.batch_size,
            "length": length_of(loader),
            "sampler": type(loader.sampler).__name__,
            "num_neighbors": engine.spec.fanouts.tolist(),
            "replace": engine.spec.replace,
            "subgraph_type": engine.spec.subgraph_type,
            "neg_sampling": negatives and [negatives.mode.value, float(negatives.amount)],
        }


def _checksum(arrays: list[Tensor]) -> int:
    """Of a few thousand evenly spaced values from each."""
    return zlib.crc32(repr([ids[:: len(ids) // 2048 + 1].tolist() for ids in arrays]).encode())
