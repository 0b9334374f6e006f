"""PyG's neighbour loaders with the built-in sampler. They do no prefetching themselves."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from torch_geometric import loader as pyg

from .._assembly.assembler import Filter
from .._engines.pyg import Output
from .._graph.attributes import is_beyond_pyg
from .._graph.inputs import flattened
from .._graph.loaders import GraphLoader
from .neighbor import NeighborSampler, implicit

_SAMPLING = ("subgraph_type", "replace", "disjoint", "temporal_strategy", "is_sorted")


def _with_built_in_sampler(base: Any) -> Callable[..., None]:
    """A constructor with the arguments of `base`, whichever version of PyG that is from."""
    signature = inspect.signature(base.__init__)

    @functools.wraps(base.__init__, assigned=("__name__", "__annotations__"))
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        bound = signature.bind(self, *args, **kwargs)
        bound.apply_defaults()
        given = bound.arguments
        if given["neighbor_sampler"] is None:
            options = {name: given[name] for name in (*_SAMPLING, "time_attr", "weight_attr")}
            if not given.get("directed", True):
                options["subgraph_type"] = "induced"
            options["share_memory"] = kwargs.get("num_workers", 0) > 0
            sampler = NeighborSampler(given["data"], given["num_neighbors"], **options)
            given["neighbor_sampler"] = implicit(sampler)
        base.__init__(*bound.args, **bound.kwargs)
        self.input_data = flattened(self.input_data)

    return init


class _Checked:
    """What the wrapper would do for the loader, for when it is used without one."""

    data: Any
    _filter: Filter | None = None  # kept, as making one may ask much of a remote store

    def __iter__(self) -> Iterator[Any]:
        GraphLoader(self).check()
        return super().__iter__()  # type: ignore[misc,no-any-return]

    def filter_fn(self, out: Output) -> Any:
        if self._filter is None:
            if not is_beyond_pyg(self.data):
                return super().filter_fn(out)  # type: ignore[misc]
            graph = GraphLoader(self)
            self._filter = Filter(graph, graph.sampler)
        return self._filter(out)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_filter": None}


class NeighborLoader(_Checked, pyg.NeighborLoader):  # type: ignore[misc]
    """`torch_geometric.loader.NeighborLoader`, with its arguments, that needs no pyg-lib."""

    __init__ = _with_built_in_sampler(pyg.NeighborLoader)


class LinkNeighborLoader(_Checked, pyg.LinkNeighborLoader):  # type: ignore[misc]
    """`torch_geometric.loader.LinkNeighborLoader`, with its arguments, that needs no pyg-lib."""

    __init__ = _with_built_in_sampler(pyg.LinkNeighborLoader)
