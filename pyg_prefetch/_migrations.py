"""Keeps old pickles loading. A pickle names each class by the module that defined it then."""

import sys
from collections import namedtuple
from types import ModuleType

from . import _stats
from ._large_graph import patch
from ._large_graph.features.cache import FeatureCache
from ._large_graph.graph.topology import Topology
from ._large_graph.neighbor import NeighborSampler
from ._large_graph.neighbor_loaders import LinkNeighborLoader, NeighborLoader
from ._prefetch.device import DeviceHelper

# The modules that are gone, and what stands for each of their members today.
_OLD_MODULES: dict[str, dict[str, object]] = {
    # Release 0.1.0
    "_device": {"DeviceHelper": DeviceHelper},
    "_graph.cache": {"FeatureCache": FeatureCache},
    "_graph.subgraph": {"SubgraphSampler": lambda topology: topology},  # it held nothing else
    # Release 0.2.0
    "_graph.classes": {"NeighborLoader": NeighborLoader, "LinkNeighborLoader": LinkNeighborLoader},
    "_graph.sampler": {"NeighborSampler": NeighborSampler},
    "_features": {},
    "_features.cache": {"FeatureCache": FeatureCache},
    "_transfer": {},
    "_transfer.device": {"DeviceHelper": DeviceHelper},
    "_sampling": {},
    "_sampling.topology": {"Topology": Topology},
    # Release 0.3.0
    "_graph": {},
    "_graph.topology": {"Topology": Topology},
    "_samplers": {},
    "_samplers.patch": {
        name: vars(patch)[name]
        for name in ("PatchedSampler", "_Prepared", "_blank_sampler", "_rebuilt_sampler")
    },
}

for _name, _members in _OLD_MODULES.items():
    _module = ModuleType(f"{__package__}.{_name}")
    vars(_module).update(_members)
    sys.modules[_module.__name__] = _module


# The `stats` of releases 0.2.0 and 0.3.0 held one of these.
vars(_stats)["Advice"] = namedtuple("Advice", "on_gpu remedies")
