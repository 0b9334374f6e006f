"""The interface of an engine, which is where the sampling of a batch runs."""

from typing import Protocol, TypeVar

from .graph.sample import Sample, Task

Pending = TypeVar("Pending")


class Engine(Protocol[Pending]):
    """Samples a task in two halves, so that several batches can be under way between them.

    If the loader has worker processes, a host's `start` runs in them, and `Pending` is what they
    send back. The device's `start` queues kernels, which run while earlier batches are finished.
    """

    def start(self, task: Task) -> Pending:
        """Does or queues the sampling. It never waits for a device."""

    def finish(self, pending: Pending) -> Sample:
        """The sample, with the graph's own edge ids. It runs in the main process."""
