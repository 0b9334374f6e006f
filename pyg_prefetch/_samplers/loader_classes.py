"""PyG's neighbour loaders with the built-in sampler. They do no prefetching themselves."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch_geometric import loader as pyg

from .._graph.inputs import check_seed_arguments, with_flat_columns
from .._graph.view import view_of
from .._memo import Memos
from .bare import BareLoader
from .find import find_sampler
from .neighbor import implicit_sampler
from .node_link import NodeLinkSampler

_SAMPLER_ARGUMENTS = (
    "subgraph_type",
    "replace",
    "disjoint",
    "temporal_strategy",
    "is_sorted",
    "time_attr",
    "weight_attr",
)


def _with_built_in_sampler(base: Any) -> Callable[..., None]:
    """A constructor with the arguments of the class `base`, whichever version of PyG has it."""
    signature = inspect.signature(base.__init__)

    @functools.wraps(base.__init__, assigned=("__name__", "__annotations__"))
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        bound = signature.bind(self, *args, **kwargs)
        bound.apply_defaults()
        given = bound.arguments
        check_seed_arguments(view_of(given["data"]), given)
        if given["neighbor_sampler"] is None:
            options = {name: given[name] for name in _SAMPLER_ARGUMENTS}
            if not given.get("directed", True):  # PyG's old way to say it
                options["subgraph_type"] = "induced"
            options["share_memory"] = kwargs.get("num_workers", 0) > 0
            sampler = implicit_sampler(given["data"], given["num_neighbors"], **options)
            given["neighbor_sampler"] = sampler
        base.__init__(*bound.args, **bound.kwargs)
        self.input_data = with_flat_columns(self.input_data)

    return init


class _BareNeighborLoader(BareLoader):
    """A bare loader that may have been given any sampler, as `neighbor_sampler=`."""

    def _node_link_sampler(self, memos: Memos) -> NodeLinkSampler:
        sampler = find_sampler(self, memos)
        assert isinstance(sampler, NodeLinkSampler)
        return sampler


class NeighborLoader(_BareNeighborLoader, pyg.NeighborLoader):  # type: ignore[misc]
    """`torch_geometric.loader.NeighborLoader`, with its arguments, that needs no pyg-lib."""

    __init__ = _with_built_in_sampler(pyg.NeighborLoader)


class LinkNeighborLoader(_BareNeighborLoader, pyg.LinkNeighborLoader):  # type: ignore[misc]
    """`torch_geometric.loader.LinkNeighborLoader`, with its arguments, that needs no pyg-lib."""

    __init__ = _with_built_in_sampler(pyg.LinkNeighborLoader)
