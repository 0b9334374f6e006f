"""What the graph path keeps about one of PyG's node or link loaders, and asks of it."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader
from torch_geometric import sampler as pyg
from torch_geometric.data import Data, HeteroData
from torch_geometric.loader import LinkLoader, NodeLoader

from .._compat.dataloaders import altered, overridden
from .._compat.internals import LOADER_STEPS, SAMPLER_STEPS
from .._sampling.pyg import by_type
from .._sampling.seeds import check_seeds, seed_ids
from .._sampling.topology import check_edges, node_counts, prefer_huge_csc
from .attributes import why_no_layout
from .sampler import NeighborSampler, engine_of, stand_in
from .schedule import Schedule


def is_plain(sampler: object, *classes: type) -> bool:
    return type(sampler) in classes and not vars(sampler).keys() & SAMPLER_STEPS


class GraphLoader:
    """Lives as long as the wrapper. The loader itself is never changed."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader
        self.schedule = Schedule(loader)
        self._name = "link_sampler" if isinstance(loader, LinkLoader) else "node_sampler"
        self._stand_in: NeighborSampler | None = None
        self._persistent: dict[str, DataLoader[Any]] = {}
        self._is_checked = False

    @property
    def sampler(self) -> Any:
        return getattr(self.loader, self._name)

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
        return self.kept("copy", lambda: altered(self.loader, **{self._name: self.built_in()}))

    def kept(self, name: str, make: Callable[[], DataLoader[Any]]) -> DataLoader[Any]:
        """The same loader for every epoch, if its workers are to persist."""
        if not self.loader.persistent_workers:
            return make()
        if name not in self._persistent:
            self._persistent[name] = make()
        return self._persistent[name]

    def check(self) -> None:
        """pyg-lib would read past its arrays."""
        if not self._is_checked:
            check_edges(self.loader.data)
            check_seeds(seed_ids(self.loader.input_data), node_counts(self.loader.data))
            prefer_huge_csc(self.sampler)
            self._is_checked = True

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
        if not isinstance(loader.data, Data | HeteroData):
            return "the graph is in a FeatureStore"
        return why_no_layout(loader.data)

    def close(self) -> None:
        self._stand_in, self._persistent = None, {}  # scratch space and workers
