"""What our subclasses of PyG's node and link loaders do when they have no wrapper.

An `Assembler` reads the features of a sample into a batch, here as on the graph path.
"""

import functools
import weakref
from collections.abc import Iterator
from typing import Any

from .._internals import allocate_for_process
from .._memo import Identity, Memos
from .assembler import Assembler, Draft
from .features.choice import light_feature
from .node_link import NodeLinkSampler, base_sampler_of
from .outputs import Output


class BareLoader:
    """Gives a node or link loader our input checks and our batches when it has no wrapper.

    PyG's own `filter_fn` fails on some graphs that we take, and is slow for many edge types.
    """

    data: Any
    input_data: Any
    transform: Any
    transform_sampler_output: Any

    @functools.cached_property
    def _memos(self) -> Memos:
        """What the loader keeps from batch to batch. A pickle or a copy leaves it out."""
        return Memos()

    def __iter__(self) -> Iterator[Any]:
        """Checks the inputs, and starts PyG's own iteration."""
        sampler = self._node_link_sampler(self._memos)
        sampler.validate()
        sampler.advise()
        # An assembler holds the features, which the user may want to free between epochs. With a
        # `FeatureStore` it holds none, and making another may mean fetching all the edges.
        if sampler.graph.is_behind_user_code:
            return super().__iter__()  # type: ignore[misc,no-any-return]
        self._memos.drop("assembler")
        iterator: Iterator[Any] = super().__iter__()  # type: ignore[misc]
        free_assembler_after(iterator, self._memos)
        return iterator

    def _node_link_sampler(self, memos: Memos) -> NodeLinkSampler:
        """The `Sampler` that checks the inputs and lays the batches out. Subclasses find it."""
        raise NotImplementedError

    def filter_fn(self, out: Output) -> Any:
        """Turns a sampler's output into a batch."""
        assembler = self._current_assembler()
        if assembler is None:
            return super().filter_fn(out)  # type: ignore[misc]
        if self.transform_sampler_output is not None:
            out = self.transform_sampler_output(out)
            draft = assembler.begin(out)  # which sees if the hook has changed the graph
        else:
            draft = Draft(assembler.layout, out)
        batch = assembler.gather(assembler.finish_sampling(draft)).finish()
        return batch if self.transform is None else self.transform(batch)

    def _current_assembler(self) -> Assembler | None:
        """The assembler for the loader as it is now, or None if PyG has to make the batch."""
        negatives = getattr(self, "neg_sampling", None)
        used = self.data, self.input_data, base_sampler_of(self), getattr(negatives, "mode", None)
        get_assembler = functools.partial(self._memos.get, "assembler", Identity(*used))
        assembler = get_assembler(self._make_assembler)
        if assembler is not None and not assembler.layout.graph.shows(self.data):
            self._memos.drop("assembler")
            assembler = get_assembler(self._make_assembler)
        if assembler is None:
            self._memos.drop("assembler")  # the graph may yet change into one that needs ours
        return assembler

    def _make_assembler(self) -> Assembler | None:
        """A new assembler, which reads the output that PyG's loader has had sampled."""
        sampler = self._node_link_sampler(self._memos)
        if not sampler.can_assemble():
            return None
        make_layout = functools.partial(sampler.layout, light_feature)
        return Assembler(
            make_layout, sampler.engine_without_hook(allocate_for_process), allocate_for_process
        )

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_memos"}


def free_assembler_after(iterator: Iterator[Any], memos: Memos) -> None:
    """Frees a bare loader's assembler, and the features that it holds, once `iterator` is gone."""
    weakref.finalize(iterator, _drop_assembler, weakref.ref(memos))


def _drop_assembler(memos: "weakref.ref[Memos]") -> None:
    """Drops the assembler from a loader's memos, unless the loader itself is gone."""
    if (alive := memos()) is not None:
        alive.drop("assembler")
