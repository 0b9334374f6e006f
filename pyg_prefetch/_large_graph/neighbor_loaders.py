"""PyG's neighbour loaders with the built-in sampler. They do no prefetching themselves."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch_geometric import loader as pyg

from .._memo import Memos, memos_of
from .bare import BareLoader
from .find import find_sampler
from .graph.inputs import check_seed_arguments, read_input_nodes, with_flat_columns
from .graph.view import view_of
from .links.labels import labels_beside_negatives
from .links.options import LinkOptions, link_options_in_use, refuse_leak, refuse_link_options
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
    _keyword("exclude_seed_edges", None, bool | list[tuple[str, str, str]] | None),
    _keyword("true_negatives", None, bool | None),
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
        data, graph = given["data"], view_of(given["data"])
        check_seed_arguments(graph, given)
        if "input_nodes" in given:
            given["input_nodes"] = read_input_nodes(graph, given["input_nodes"])
        if given["neighbor_sampler"] is None:
            options = {name: given[name] for name in _SAMPLER_ARGUMENTS}
            if not given.get("directed", True):  # PyG's old way to say it
                options["subgraph_type"] = "induced"
            options["share_memory"] = kwargs.get("num_workers", 0) > 0
            options["time_window"] = time_window
            sampler = implicit_sampler(given["data"], given["num_neighbors"], **options)
            given["neighbor_sampler"] = sampler
        else:
            defaults = {
                name: pygs_signature.parameters[name].default for name in _SAMPLER_ARGUMENTS
            }
            asked = {name: given[name] for name in defaults if given[name] != defaults[name]}
            _check_sampler_has(given["neighbor_sampler"], asked | {"time_window": time_window})

        given["data"] = graph.plain
        base.__init__(*bound.args, **bound.kwargs)
        self.data, self.input_data = data, with_flat_columns(self.input_data)
        if given.get("edge_label") is not None and self.neg_sampling is not None:
            labels = given["edge_label"].cpu()
            self.input_data.label = labels_beside_negatives(labels, self.input_data.label)
            self.has_raised_labels = bool((self.input_data.label == labels + 1).all())
        vars(self).update(ours)
        if link_options_in_use(self):
            _check_link_sampler(self)
        sampler = self._node_link_sampler(Memos())
        sampler.check_arguments()
        sampler.facts()  # which checks the link options

    parameters = [*named, *keywords, other_keywords]
    init.__signature__ = pygs_signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return init


def _check_sampler_has(sampler: object, arguments: dict[str, Any]) -> None:
    """Raises if the loader was given a sampling argument that its `neighbor_sampler` lacks."""
    is_ours = isinstance(sampler, NeighborSampler)
    for name, value in arguments.items():
        if value is None or name == "is_sorted":
            continue
        if name == "time_attr" and not is_ours:
            is_met = getattr(sampler, "is_temporal", True)
        elif name == "weight_attr" and not is_ours:
            is_met = getattr(sampler, "edge_weight", value) is not None
        else:
            own = getattr(sampler, name, None if name == "time_window" else value)
            is_met = getattr(own, "value", own) == getattr(value, "value", value)
        if not is_met:
            raise ValueError(
                f"{name}={value!r} cannot apply, as the given neighbor_sampler does not have it. "
                "Pass it to pyg_prefetch.NeighborSampler, or leave neighbor_sampler out"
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
        if not is_unchanged(self.link_sampler, NeighborSampler):
            refuse_link_options(self)
            memos_of(self).get("leak", self.exclude_seed_edges, lambda: refuse_leak(self))
            return super().collate_fn(index)
        out = sample_links(self, index)
        return self.filter_fn(out) if self.filter_per_worker else out
