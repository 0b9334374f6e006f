"""Feed PyTorch Geometric models with batches that are already on the GPU."""

from . import _migrations as _pickles  # noqa: F401
from ._large_graph.cluster import ClusterData
from ._large_graph.features.cache import FeatureCache
from ._large_graph.hgt import HGTLoader
from ._large_graph.neighbor import NeighborSampler
from ._large_graph.neighbor_loaders import LinkNeighborLoader, NeighborLoader
from ._large_graph.patch import patch_pyg
from ._large_graph.saint import (
    GraphSAINTEdgeSampler,
    GraphSAINTNodeSampler,
    GraphSAINTRandomWalkSampler,
)
from ._large_graph.shadow import ShaDowKHopSampler
from ._loader import PrefetchLoader
from ._prefetch.containers import register_type
from ._prefetch.device import DeviceHelper
from ._small_graphs.pack import pack
from ._small_graphs.size_sampler import SizeBatchSampler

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
    "SizeBatchSampler",
    "pack",
    "patch_pyg",
    "register_type",
]
