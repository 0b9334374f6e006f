"""Keeps the modules importable that the pickles of release 0.1.0 name."""

import sys
from types import ModuleType

from ._features.cache import FeatureCache
from ._sampling.topology import Topology
from ._transfer.device import DeviceHelper

_MOVED: dict[str, dict[str, object]] = {
    "_device": {"DeviceHelper": DeviceHelper},
    "_graph.cache": {"FeatureCache": FeatureCache},
    "_graph.topology": {"Topology": Topology},
    "_graph.subgraph": {"SubgraphSampler": lambda topology: topology},  # it held nothing else
}

for _name, _members in _MOVED.items():
    _module = sys.modules[f"{__package__}.{_name}"] = ModuleType(f"{__package__}.{_name}")
    vars(_module).update(_members)
