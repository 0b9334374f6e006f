"""The ordinary path: any iterable makes its own batches, and we move them."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from torch.utils.data import DataLoader

from .._dataloaders import altered_copy
from .._decision import Decision
from .._facts import Facts
from .._large_graph.sampler import Sampler
from .._memo import attributes_stamp
from .._order.progress import Resumable
from .._prefetch.stages import Chain, Epoch, Stage
from .._small_graphs.corrections import with_true_ids
from .._small_graphs.items import with_own_items
from .._stats import Stats
from .context import Context
from .path import Destination, Path


class OrdinaryPath(Path):
    """Reads the loader as a `for` loop would."""

    def __init__(
        self,
        context: Context,
        destination: Destination,
        facts: Facts,
        decision: Decision,
        sampler: Sampler | None,
    ) -> None:
        super().__init__(context, destination, facts, decision)
        self.sampler = sampler  # if the loader samples from a graph

    def open(self, stats: Stats, overlaps_previous: bool) -> tuple[Epoch[Any], Chain]:
        """Calls `iter` on the loader, and lists the stages that move its batches."""
        iterable = self._iterable()
        epoch = Epoch(iter(iterable))
        # A loader that is read ahead is past the batch in use, so each batch gets a snapshot.
        is_read_ahead = self.decision.sending_depth or self.decision.background_depth
        if is_read_ahead and self.decision.resume_refusal is None:
            state = self.context.progress.own
            epoch.position, epoch.start = state.position, state.position()
        chain = self.from_host_batches(stats, source=self.loader)
        if self.sampler is None and isinstance(iterable, DataLoader):  # it may join small graphs
            chain.insert(0, Stage("", with_true_ids))
        return epoch, chain

    def _iterable(self) -> Iterable[object]:
        """What makes the batches: the loader itself, or a copy with another sampler or data set."""
        if self.sampler is None:
            return self._loader_with_own_items()
        sampler = self.sampler.stand_in() if self.decision.swaps_sampler else self.sampler
        return sampler.whole_batch_loader()

    def _loader_with_own_items(self) -> Iterable[object]:
        """The loader, or a copy if it would read the wrong rows of an `OnDiskDataset`."""
        loader: Any = self.loader
        settings = vars(loader) if isinstance(loader, DataLoader) else {}
        is_wrapper = "loader" in settings  # which sees to its own loader
        if is_wrapper or settings.get("batch_sampler") is None:
            return self.context.loader
        dataset = with_own_items(loader.dataset)
        if dataset is loader.dataset:
            return self.context.loader
        if self.facts.loader.has_state:  # a copy would keep the position from the user's loader
            raise ValueError(
                f"{type(loader).__name__} would read the first graphs of the file, and not those "
                "of the sliced or shuffled OnDiskDataset. Give it "
                "torch.utils.data.Subset(whole_dataset, indices) instead"
            )
        make_copy: Callable[[], Iterable[object]] = partial(altered_copy, loader, dataset=dataset)
        if loader.persistent_workers:  # they last as long as the copy
            stamp = attributes_stamp(loader)
            return self.context.memos.get("loader with own items", stamp, make_copy)
        return make_copy()

    def position_keeper(self) -> Resumable:
        """What saves and loads the epoch position: here, the loader's own `state_dict`."""
        return self.context.progress.own

    def batch_function(self) -> Callable[[Any], object]:
        """The function behind `wrapper(indices)`: the loader, or its copy with our sampler."""
        return self._iterable()  # type: ignore[return-value]
