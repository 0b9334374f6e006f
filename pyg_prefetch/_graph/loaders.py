"""What the graph path keeps about one of PyG's node or link loaders, and asks of it."""

import weakref
from collections.abc import Callable
from typing import Any

import torch_geometric.typing
from torch import Tensor
from torch.utils.data import DataLoader
from torch_geometric import sampler as pyg
from torch_geometric.loader import LinkLoader, NodeLoader

from .._compat.callers import warn
from .._compat.dataloaders import altered, overridden
from .._compat.internals import LOADER_STEPS, SAMPLER_STEPS, forget_workers
from .._engines.pyg import by_type
from .._samplers.neighbor import NeighborSampler, engine_of, modes_of, stand_in
from .._transfer.memory import prefer_huge_pages
from .attributes import why_no_layout
from .checks import check_edges
from .inputs import check_inputs, doubts, flattened, has_repeats, repeats
from .schedule import Schedule
from .stores import is_remote
from .topologies import checked_graph, sorted_graph
from .topology import MissingCountError

_REPEATED_SEEDS = (
    "A batch may have repeated seeds, and pyg-lib then gives false edges. Use the built-in "
    "sampler: pass fast_sampling=True, or import the loader from pyg_prefetch"
)
_checked: weakref.WeakSet[Any] = weakref.WeakSet()


def is_plain(sampler: object, *classes: type) -> bool:
    return type(sampler) in classes and not vars(sampler).keys() & SAMPLER_STEPS


class GraphLoader:
    """Lives as long as the wrapper. The loader itself is never changed."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader
        self._persistent: dict[str, DataLoader[Any]] = {}
        self.schedule = Schedule(loader)
        self._name = "link_sampler" if isinstance(loader, LinkLoader) else "node_sampler"
        self._stand_in: NeighborSampler | None = None
        self._is_ready_for_pyg = self._knows_of_repeats = False

    @property
    def sampler(self) -> Any:
        return getattr(self.loader, self._name)

    @property
    def inputs(self) -> Any:
        return flattened(self.loader.input_data)

    @property
    def negatives(self) -> Any:
        return getattr(self.loader, "neg_sampling", None)

    @property
    def has_own_negatives(self) -> bool:
        return self.negatives is not None and type(self.negatives) is not pyg.NegativeSampling

    def built_in(self) -> NeighborSampler:
        """The loader's own, or one that stands in for PyG's."""
        if isinstance(self.sampler, NeighborSampler):
            return self.sampler
        self._stand_in = stand_in(self.sampler, self.loader.data, self._stand_in)
        return self._stand_in

    def with_built_in(self) -> DataLoader[Any]:
        """A copy of the loader that has the built-in sampler."""
        return self.kept("built-in", lambda: self._copy(**{self._name: self.built_in()}))

    def with_own_sampler(self) -> Any:
        """The loader itself, unless its seeds have the wrong shape."""
        return (
            self.loader if self.inputs is self.loader.input_data else self.kept("own", self._copy)
        )

    def _copy(self, **changes: object) -> Any:
        return altered(self.loader, input_data=self.inputs, **changes)

    def kept(self, name: str, make: Callable[[], DataLoader[Any]]) -> DataLoader[Any]:
        """The same loader for every epoch, if its workers are to persist."""
        if not self.loader.persistent_workers:
            return make()
        if name not in self._persistent:
            self._persistent[name] = make()
        return self._persistent[name]

    def check(self) -> None:
        """Before any kernel runs, once for each loader."""
        loader, sampler = self.loader, self.sampler
        if loader in _checked:
            return
        check_inputs(loader, self.inputs)
        if isinstance(sampler, pyg.NeighborSampler | pyg.HGTSampler) and hasattr(sampler, "perm"):
            checked_graph(sampler, loader.data)
        elif not isinstance(sampler, NeighborSampler):  # which has checked its graph
            check_edges(loader.data)
        for doubt in doubts(loader, self.inputs, sampler):
            warn(doubt)
        _checked.add(loader)

    def check_leniently(self) -> None:
        """For code that we do not know, to which the graph may mean something else."""
        is_known = is_plain(self.sampler, pyg.NeighborSampler, pyg.HGTSampler, NeighborSampler)
        try:
            if is_known or not is_remote(self.loader.data):
                self.check()
        except (IndexError, TypeError, ValueError) as error:
            if is_known and not isinstance(error, MissingCountError):
                raise
            _checked.add(self.loader)
            warn(str(error))

    def check_for_pyg(self) -> None:
        """What matters only if PyG's own back end samples."""
        sampler = self.sampler
        if self._is_ready_for_pyg or not is_plain(sampler, pyg.NeighborSampler, pyg.HGTSampler):
            return
        self._is_ready_for_pyg = True
        for pair in sorted_graph(sampler, self.loader.data).csc.values():
            for tensor in pair:
                prefer_huge_pages(tensor)  # it reads them at random too
        if self.mislabels_repeats and has_repeats(self.loader, self.inputs):
            self.warn_of_repeats()

    @property
    def mislabels_repeats(self) -> bool:
        """Whether that is yet to be said."""
        is_pyg_lib = (
            torch_geometric.typing.WITH_PYG_LIB and type(self.sampler) is pyg.NeighborSampler
        )
        is_affected = is_pyg_lib and not {"disjoint", "induced"} & set(modes_of(self.sampler))
        return bool(is_affected and hasattr(self.inputs, "node") and not self._knows_of_repeats)

    def warn_of_repeats(self) -> None:
        self._knows_of_repeats = True
        warn(_REPEATED_SEEDS)

    def watch_for_repeats(self, out: Any) -> Any:
        """An index sampler of the user's may repeat seeds without saying so."""
        if not self._knows_of_repeats:
            seeds = by_type(out.node)[self.inputs.input_type][: len(out.metadata[0])]
            if repeats(seeds):
                self.warn_of_repeats()
        return out

    def tensors(self) -> list[Tensor]:
        """Those that sampling reads."""
        found = [*vars(self.loader.input_data).values()]
        found += by_type(self.sampler.edge_permutation).values()
        for sampler in (self.sampler, self._stand_in):
            if isinstance(sampler, NeighborSampler):
                found += engine_of(sampler).graph.tensors()
        return [value for value in found if type(value) is Tensor]

    def obstacle(self) -> str | None:
        """Why the graph path cannot promise the loader's own batches, if it cannot."""
        loader = self.loader
        base = NodeLoader if isinstance(loader, NodeLoader) else LinkLoader
        if step := overridden(loader, base, LOADER_STEPS):
            return f"{type(loader).__name__} overrides {step}"
        if not is_plain(self.sampler, pyg.NeighborSampler, pyg.HGTSampler, NeighborSampler):
            return f"{type(self.sampler).__name__} is a custom sampler"
        if loader.batch_sampler is None:
            return "the loader has batch_size=None"
        return why_no_layout(loader.data)

    def close(self) -> None:
        for loader in self._persistent.values():
            forget_workers(loader)  # PyG's loaders refer to themselves, so dropping one is too slow
        self._stand_in, self._persistent = None, {}  # scratch space and workers

    __del__ = close
