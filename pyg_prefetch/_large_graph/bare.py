"""What all our loader classes do when they have no wrapper."""

import weakref
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from .._internals import allocate_for_process
from .._memo import Memos, fingerprint
from .._public import PublicClass
from .graph.sample import Sample
from .layout import Layout
from .sampler import Sampler


class SamplingLoader(metaclass=PublicClass):
    """Goes with a `DataLoader` that samples from the graph in its `data`."""

    data: Any

    def make_sampler(self) -> Sampler:
        """The `Sampler` for the loader's present settings. The wrapper asks for it too."""
        raise NotImplementedError

    def checked_epoch(self, start: Any) -> Iterator[Any]:
        """Checks the inputs, and calls `start`, which is the `__iter__` of a base class."""
        sampler = self.make_sampler()
        sampler.start_epoch()
        iterator: Iterator[Any] = start(self)
        # A layout holds the features, which the user may want to free between epochs. With a
        # `FeatureStore` it holds none, and making another may mean fetching all the edges.
        if not sampler.graph.is_behind_user_code:
            weakref.finalize(iterator, _forget_layout, weakref.ref(self._memos))
        return iterator

    def current_layout(self) -> Layout:
        """The layout for the loader and its graph as they are now."""
        memos = self._memos
        stamp = fingerprint(*vars(self).values(), with_edits=False)
        kept = memos.get("layout", stamp, lambda: [Layout(self.make_sampler())])
        kept[0] = kept[0].current()
        return kept[0]

    def batch_from_sample(self, sample: Sample) -> Any:
        """The batch that holds the features of `sample`."""
        return self.current_layout().host_batch(sample, allocate_for_process)

    @cached_property
    def _memos(self) -> Memos:
        return Memos()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_memos"}


def _forget_layout(memos: "weakref.ref[Memos]") -> None:
    if (alive := memos()) is not None:
        alive.drop("layout")
