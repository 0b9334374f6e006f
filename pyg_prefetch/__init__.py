"""Feed PyTorch Geometric models with batches that are already on the GPU."""

from . import _pickles  # noqa: F401
from ._collate.pack import pack
from ._features.cache import FeatureCache
from ._loader import PrefetchLoader
from ._samplers.cluster import ClusterData
from ._samplers.hgt import HGTLoader
from ._samplers.loader_classes import LinkNeighborLoader, NeighborLoader
from ._samplers.neighbor import NeighborSampler
from ._samplers.patch import patch_pyg
from ._samplers.saint import (
    GraphSAINTEdgeSampler,
    GraphSAINTNodeSampler,
    GraphSAINTRandomWalkSampler,
)
from ._samplers.shadow import ShaDowKHopSampler
from ._transfer.containers import register_type
from ._transfer.device import DeviceHelper

__version__ = "0.4.0"
__all__ = [
    "ClusterData",
    "DeviceHelper",
    "FeatureCache",
    "GraphSAINTEdgeSampler",
    "GraphSAINTNodeSampler",
    "GraphSAINTRandomWalkSampler",
    "HGTLoader",
    "LinkNeighborLoader",
    "NeighborLoader",
    "NeighborSampler",
    "PrefetchLoader",
    "ShaDowKHopSampler",
    "pack",
    "patch_pyg",
    "register_type",
]

# New pickles name these classes as `pyg_prefetch.X`, so their modules are free to move.
for _name in __all__:
    if isinstance(globals()[_name], type):
        globals()[_name].__module__ = __name__
