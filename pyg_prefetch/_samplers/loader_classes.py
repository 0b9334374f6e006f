"""PyG's neighbour loaders with the built-in sampler. They do no prefetching themselves."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch_geometric import loader as pyg

from .._graph.inputs import check_seed_arguments, with_flat_columns
from .._graph.view import view_of
from .._memo import Memos
from .bare import BareLoader
from .find import find_sampler
from .link_options import LinkOptions, check_link_options, link_options_in_use, refuse_link_options
from .neighbor import NeighborSampler, implicit_sampler, sample_links
from .node_link import NodeLinkSampler, is_unchanged

_SAMPLER_ARGUMENTS = (
    "subgraph_type",
    "replace",
    "disjoint",
    "temporal_strategy",
    "is_sorted",
    "time_attr",
    "weight_attr",
)


def _keyword(name: str, default: object, annotation: object) -> inspect.Parameter:
    """A keyword-only parameter, to be added to the signature of PyG's constructor."""
    only = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(name, only, default=default, annotation=annotation)


_TIME_WINDOW = _keyword("time_window", None, int | float | None)
_LINK_KEYWORDS = (
    _keyword("exclude_seed_edges", False, bool | list[tuple[str, str, str]]),
    _keyword("true_negatives", False, bool),
)


def _with_built_in_sampler(base: Any, *keywords: inspect.Parameter) -> Callable[..., None]:
    """A constructor with the arguments of `base`, whichever version of PyG has it, and `keywords`.

    Those become attributes of the loader, except for `time_window`, which is the sampler's.
    """
    pygs_signature = inspect.signature(base.__init__)
    *named, other_keywords = pygs_signature.parameters.values()

    @functools.wraps(base.__init__, assigned=("__name__", "__annotations__"))
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        ours = {keyword.name: kwargs.pop(keyword.name, keyword.default) for keyword in keywords}
        time_window = ours.pop("time_window")
        bound = pygs_signature.bind(self, *args, **kwargs)
        bound.apply_defaults()
        given = bound.arguments
        check_seed_arguments(view_of(given["data"]), given)
        if given["neighbor_sampler"] is None:
            options = {name: given[name] for name in _SAMPLER_ARGUMENTS}
            if not given.get("directed", True):  # PyG's old way to say it
                options["subgraph_type"] = "induced"
            options["share_memory"] = kwargs.get("num_workers", 0) > 0
            options["time_window"] = time_window
            sampler = implicit_sampler(given["data"], given["num_neighbors"], **options)
            given["neighbor_sampler"] = sampler
        elif time_window is not None:
            _check_same_window(given["neighbor_sampler"], time_window)
        base.__init__(*bound.args, **bound.kwargs)
        self.input_data = with_flat_columns(self.input_data)
        vars(self).update(ours)
        if link_options_in_use(self):
            _check_link_sampler(self)
            check_link_options(self)

    parameters = [*named, *keywords, other_keywords]
    init.__signature__ = pygs_signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return init


def _check_same_window(sampler: object, time_window: object) -> None:
    """Raises unless a given `neighbor_sampler` has the loader's `time_window` itself."""
    if not (isinstance(sampler, NeighborSampler) and sampler.time_window == time_window):
        raise ValueError(
            f"time_window={time_window} cannot apply, as the given neighbor_sampler does not have "
            "it. Pass it to pyg_prefetch.NeighborSampler, or leave neighbor_sampler out"
        )


def _check_link_sampler(loader: Any) -> None:
    """Raises if `exclude_seed_edges` or `true_negatives` is on without our unchanged sampler."""
    if not is_unchanged(loader.link_sampler, NeighborSampler):
        refuse_link_options(loader)


class _BareNeighborLoader(BareLoader):
    """The base of our two neighbour loaders, for when they are used without the wrapper.

    `BareLoader` then checks their inputs and makes their batches, for which it needs their
    `Sampler`. This class looks that up, since `neighbor_sampler=` may be ours, PyG's or the user's.
    """

    def _node_link_sampler(self, memos: Memos) -> NodeLinkSampler:
        """The `Sampler` for whichever PyG `BaseSampler` the loader holds now."""
        sampler = find_sampler(self, memos)
        assert isinstance(sampler, NodeLinkSampler)
        return sampler


class NeighborLoader(_BareNeighborLoader, pyg.NeighborLoader):  # type: ignore[misc]
    """`torch_geometric.loader.NeighborLoader`, with its arguments, that needs no pyg-lib.

    Args:
        time_window: With `time_attr`, how long before the seed's time a neighbour's may be.
    """

    __init__ = _with_built_in_sampler(pyg.NeighborLoader, _TIME_WINDOW)


class LinkNeighborLoader(_BareNeighborLoader, LinkOptions, pyg.LinkNeighborLoader):  # type: ignore[misc]
    """`torch_geometric.loader.LinkNeighborLoader`, with its arguments, that needs no pyg-lib.

    Args:
        exclude_seed_edges: Whether to remove from each batch the edges between the pairs that it
            scores, in both directions. A list names the edge types to remove them from.
        true_negatives: Whether to redraw negatives that are edges, or among the loader's links.
        time_window: With `time_attr`, how long before the link's time a neighbour's may be.
    """

    __init__ = _with_built_in_sampler(pyg.LinkNeighborLoader, *_LINK_KEYWORDS, _TIME_WINDOW)

    def collate_fn(self, index: Tensor | list[int]) -> Any:
        """Samples the links at the positions `index`, with the two options that PyG lacks."""
        if not (self.exclude_seed_edges or self.true_negatives):
            return super().collate_fn(index)
        _check_link_sampler(self)
        out = sample_links(self, index)
        return self.filter_fn(out) if self.filter_per_worker else out
