"""The contract between the wrapper and whatever makes a loader's batches."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import partial
from typing import Any, ClassVar

from ._callers import warn
from ._memo import Memos
from ._options import Options
from ._order.progress import Progress, Resumable
from ._prefetch import cores
from ._prefetch.memory import Allocate, Recycler
from ._prefetch.streams import StreamTransfer
from ._prefetch.task import Task
from ._prefetch.transfer import Transfer
from ._ranks import local_ranks
from ._stats import Stats

WORTH_A_THREAD = 1 << 20  # bytes. Copying fewer takes less time than handing them to a thread
_MOST_THREADS = 8  # past this, memory bandwidth is the limit, and each adds a batch in flight
_END = object()


class Unsupported(Exception):
    """The one way to decline a loader or an option. The message ends up in `stats.reason`.

    It is a clause, such as "the loader has batch_size=None". If the user can change that, a
    sentence that says how follows.
    """


class Context:
    """A wrapper's loader and options, and all that it keeps from one epoch to the next."""

    def __init__(self, loader: Any, options: Options, cache: Any = None) -> None:
        self.loader, self.options = loader, options
        self.cache = cache  # the `feature_cache`, which only a sampled source uses
        self.progress = Progress(loader)
        self.memos = Memos()  # what is kept only for speed, and goes when the wrapper is closed
        self.stats: Stats | None = None  # of the epoch that gave the last batch
        self.declined: dict[type, str] = {}  # the sources whose last set-up failed, and why
        self._warned_of: set[str] = set()

    def warn_once(self, option: str, message: str) -> None:
        if option not in self._warned_of:
            self._warned_of.add(option)
            warn(message)


class Source(ABC):
    """Makes one epoch's batches in three steps: `tasks`, `make` and `finish`.

    The constructor raises `Unsupported` to decline a loader. It is cheap, reads no item and touches
    no device, as the wrapper also uses it to check its options.

    Args:
        context: The loader and the options.
        transfer: Sends tensors to the device.
        reason: Why the faster source before this one has declined.
    """

    path: ClassVar[str]  # its name in `stats`

    depth = 0  # how many batches `make` may be ahead of the step. With 0 it runs on demand
    background_depth = 1  # how many more the thread of `background=True` may be ahead
    is_serial = False  # whether `make` must be done before the next task is drawn
    runs_user_code_late = False  # whether `finish` does, so that `background=True` should run it
    start: object = None  # the epoch position before the first batch. `tasks` sets it

    def __init__(self, context: Context, transfer: Transfer, reason: str) -> None:
        self.context, self.loader, self.options = context, context.loader, context.options
        self.transfer = transfer
        self.gpu = transfer if isinstance(transfer, StreamTransfer) else None
        self.cores = cores.usable_cores() / local_ranks(transfer.device)  # this rank's share
        threads = self.options.num_threads
        if threads is None:
            threads = max(1, min(int(self.cores), _MOST_THREADS))
        self.stats = Stats(self.path, reason, background=self.options.background, threads=threads)
        self.stats.is_on_gpu = self.gpu is not None

    @abstractmethod
    def tasks(self, overlaps_previous: bool) -> Iterator[Task]:
        """On the caller's thread: sets the epoch up, draws its order, and runs the user's code.

        The set-up happens in this call, and may still raise `Unsupported`. `overlaps_previous` says
        that the epoch before is still in use, as in `cycle()`.
        """

    @abstractmethod
    def make(self, task: Task) -> None:
        """On any thread: samples, gathers or joins, and may have `transfer` send the tensors."""

    @abstractmethod
    def finish(self, task: Task) -> object:
        """At hand-over: builds the batch. If nothing was sent, the prefetcher then moves it."""

    @abstractmethod
    def resumable_or_reason(self) -> Resumable | str:
        """What saves and loads the epoch position, or the reason why nothing can."""

    def remake_if_edited(self, task: Task) -> Task | None:
        """A new task for the same batch, if the user has changed the data since `task` was made."""
        return None

    def batch_of(self, index: Any) -> object:
        """The batch on the host that calling the loader gives."""
        return self.loader(index)

    def read(self, values: Iterator[Any]) -> Iterator[Task]:
        """Gives a task for each of `values`, and times the reading."""
        while True:
            task = Task(self)
            task.work = task.timed("source", next, values, _END)
            if task.work is _END:
                return
            yield task

    def recycled_memory(self) -> Allocate:
        """An allocator that reuses the host memory of the batches that the user has dropped."""
        recycler = self.context.memos.get("host memory", None, Recycler)
        in_flight = max(1, self.depth + (self.background_depth if self.options.background else 0))
        return partial(recycler.allocate, in_flight + 2)  # one is in use, one yet to be dropped
