"""What a wrapper keeps from one epoch to the next. Nothing in it is made before it is needed."""

from collections.abc import Iterable

from torch_geometric.loader import LinkLoader, NodeLoader

from ._collate.stages import CollateMemory
from ._compat.dataloaders import EpochCounter
from ._features.cache import FeatureCache, contents_of
from ._graph.loaders import GraphLoader
from ._graph.on_device import KeptEngine
from ._graph.padded import KeptLadder
from ._graph.ranking import CacheClient
from ._transfer.memory import Recycler
from ._transfer.streams import DeviceState


class Kept:
    def __init__(
        self, loader: Iterable[object], cache: FeatureCache | None, keep: frozenset[str]
    ) -> None:
        self.counter, self.recycler = EpochCounter(loader), Recycler()
        self.device, self.device_engine = DeviceState(), KeptEngine()
        self.graph = GraphLoader(loader) if isinstance(loader, NodeLoader | LinkLoader) else None
        self.cache = None if cache is None else contents_of(cache)
        self.collate, self.ladder = CollateMemory(loader, self.counter), KeptLadder()
        self.warned: set[str] = set()
        if self.graph and self.cache:
            self._client = CacheClient(self.graph, keep)
            self.cache.clients.add(self._client)

    def close(self) -> None:
        self.recycler.clear()
        self.collate.clear()
        self.ladder = KeptLadder()
        self.device_engine.engine = self.device_engine.settings = None
        self.device_engine.failure = ""
        if self.graph:
            self.graph.close()
