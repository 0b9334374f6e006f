"""The sampling step of a loader, apart from its features, here or in worker processes."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torch_geometric.loader import LinkLoader

from . import memory
from .sampler import sample_with_key
from .schedule import Position, Task
from .subgraph import Output
from .topology import Key, check_ids, ends, node_counts

_WORKER_OPTIONS = (
    "num_workers",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "prefetch_factor",
    "persistent_workers",
)


def sampler_attribute(loader: Any) -> str:
    return "link_sampler" if isinstance(loader, LinkLoader) else "node_sampler"


def seeds_of(inputs: Any) -> list[tuple[Key, Tensor]]:
    if hasattr(inputs, "node"):
        return [(inputs.input_type, inputs.node)]
    return list(zip(ends(inputs.input_type), (inputs.row, inputs.col), strict=True))


def check_seeds(loader: Any) -> None:
    counts = node_counts(loader.data)
    for kind, ids in seeds_of(loader.input_data):
        if kind not in counts:
            raise ValueError(f"The seeds have the unknown node type {kind!r}")
        check_ids(ids, counts[kind], "A seed is")


class Sampling:
    """Turns a `Task`, or for PyG's samplers a list of indices, into ids.

    It holds no features, so a worker neither receives nor returns any.
    """

    def __init__(self, loader: Any, sampler: Any, hook: Callable[[Any], Any] | None) -> None:
        self.sampler = sampler
        self._inputs = loader.input_data
        self._is_link = isinstance(loader, LinkLoader)
        self._negatives = loader.neg_sampling if self._is_link else None
        self._hook = hook

    def __call__(self, task: Any, allocate: memory.Allocate = memory.plain) -> Output:
        if isinstance(task, Task):
            inputs = self._inputs[torch.from_numpy(task.indices)]
            out = sample_with_key(self.sampler, inputs, self._negatives, task.key, allocate)
        else:
            inputs = self._inputs[task]
            if self._is_link:
                out = self.sampler.sample_from_edges(inputs, neg_sampling=self._negatives)
            else:
                out = self.sampler.sample_from_nodes(inputs)
        return out if self._hook is None else self._hook(out)


class _Tasks(Dataset[Task], Iterable[Task]):
    """As a sampler it yields the present epoch's tasks; as a data set it passes them on."""

    pending: Iterator[Task] = iter(())

    def __iter__(self) -> Iterator[Task]:
        return self.pending

    def __getitem__(self, task: Task) -> Task:
        return task


class Samples:
    """Runs a `Sampling` in a torch DataLoader that has the worker settings of `loader`."""

    def __init__(self, loader: Any, sampling: Sampling, keyed: bool) -> None:
        options = {name: getattr(loader, name) for name in _WORKER_OPTIONS}
        if not loader.num_workers:
            options = {"timeout": loader.timeout}
        self.positions: deque[Position] = deque()  # of the tasks that the workers hold
        self._tasks = _Tasks()
        self._generator = torch.Generator()
        if keyed:
            order = {"sampler": self._tasks, "batch_size": None, "generator": self._generator}
        else:
            order = {name: getattr(loader, name) for name in ("batch_sampler", "generator")}
            order["in_order"] = loader.in_order
        dataset = _Tasks() if keyed else loader.dataset
        self._loader = DataLoader(dataset, collate_fn=sampling, **order, **options)  # type: ignore[arg-type]

    def of_loader(self) -> Iterator[Output]:
        """In the loader's own order, with the random draws that it would make."""
        return iter(self._loader)

    def of_tasks(self, tasks: Iterator[Task], seed: int) -> Iterator[Output]:
        self._tasks.pending = tasks
        self._generator.manual_seed(seed)  # it seeds the workers
        return iter(self._loader)
