"""Feed PyTorch Geometric models with batches that are already on the GPU."""

from ._containers import register_type
from ._device import DeviceHelper
from ._graph.cache import FeatureCache
from ._graph.sampler import NeighborSampler
from ._loader import PrefetchLoader

__version__ = "0.1.0"
__all__ = ["DeviceHelper", "FeatureCache", "NeighborSampler", "PrefetchLoader", "register_type"]
