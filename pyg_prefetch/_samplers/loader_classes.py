"""PyG's neighbour loaders with the built-in sampler. They do no prefetching themselves."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from torch_geometric import loader as pyg

from .._assembly.assembler import Assembler, Draft
from .._assembly.features import uncached_feature
from .._compat.internals import allocate_for_process
from .._engines.pyg import Output
from .._graph.inputs import check_seed_arguments, with_flat_columns
from .._graph.view import view_of
from .._memo import Identity, Memos
from .find import find_sampler
from .neighbor import implicit_sampler
from .node_link import NodeLinkSampler, base_sampler_of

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


class BareLoader:
    """Gives a node or link loader our input checks and our batches when it has no wrapper.

    PyG's own `filter_fn` fails on some graphs that we take, and is slow for many edge types.
    """

    data: Any
    input_data: Any
    transform: Any
    transform_sampler_output: Any

    @functools.cached_property
    def _memos(self) -> Memos:
        return Memos()

    def __iter__(self) -> Iterator[Any]:
        self._node_link_sampler().validate()
        return super().__iter__()  # type: ignore[misc,no-any-return]

    def _node_link_sampler(self) -> NodeLinkSampler:
        sampler = find_sampler(self, self._memos)
        assert isinstance(sampler, NodeLinkSampler)
        return sampler

    def filter_fn(self, out: Output) -> Any:
        """Turns a sampler's output into a batch."""
        base_sampler = base_sampler_of(self)
        used = self.data, self.input_data, base_sampler, getattr(self, "neg_sampling", None)
        get_assembler = functools.partial(self._memos.get, "assembler", Identity(*used))
        assembler = get_assembler(self._make_assembler)
        if assembler is not None and not assembler.layout.graph.shows(self.data):
            self._memos.drop("assembler")
            assembler = get_assembler(self._make_assembler)
        if assembler is None:
            self._memos.drop("assembler")  # the graph may yet change into one that needs ours
            return super().filter_fn(out)  # type: ignore[misc]
        if self.transform_sampler_output is not None:
            out = self.transform_sampler_output(out)
        draft = assembler.finish_sampling(Draft(assembler.layout, out))
        batch = assembler.gather(draft).finish()
        return batch if self.transform is None else self.transform(batch)

    def _make_assembler(self) -> Assembler | None:
        sampler = self._node_link_sampler()
        if not sampler.can_assemble():
            return None
        # With no threads of ours, torch's share the gathering.
        choose_feature = functools.partial(uncached_feature, use_kernel=False)
        make_layout = functools.partial(sampler.layout, choose_feature)
        return Assembler(
            make_layout, sampler.engine_without_hook(allocate_for_process), allocate_for_process
        )

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_memos"}


class NeighborLoader(BareLoader, pyg.NeighborLoader):  # type: ignore[misc]
    """`torch_geometric.loader.NeighborLoader`, with its arguments, that needs no pyg-lib."""

    __init__ = _with_built_in_sampler(pyg.NeighborLoader)


class LinkNeighborLoader(BareLoader, pyg.LinkNeighborLoader):  # type: ignore[misc]
    """`torch_geometric.loader.LinkNeighborLoader`, with its arguments, that needs no pyg-lib."""

    __init__ = _with_built_in_sampler(pyg.LinkNeighborLoader)
