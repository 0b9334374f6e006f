"""Decides which path a loader takes, and whose sampler it uses."""

from collections.abc import Iterable
from typing import Any

import torch_geometric.typing
from torch_geometric import sampler as pyg
from torch_geometric.loader import LinkLoader, NodeLoader

from .._internals import LOADER_STEPS, SAMPLER_STEPS
from .._loaders import altered
from .._options import Options
from .._source import Source
from .cache import FeatureCache
from .fast_source import FastSource
from .layout import why_no_layout
from .sampler import NeighborSampler, refusal_for, stand_in
from .sampling import sampler_attribute
from .source import GraphSource


class SwappedSource(Source):
    """The ordinary path, over a copy of the loader that has the built-in sampler."""

    _copy: Any = None  # kept only for persistent workers
    _sampler: NeighborSampler | None = None

    def _iterable(self) -> Iterable[Any]:
        loader: Any = self.loader
        name, clone = sampler_attribute(loader), self._copy
        if clone is None:
            self._sampler = stand_in(getattr(loader, name), loader.data, self._sampler)
            clone = altered(loader, **{name: self._sampler})
        self._copy = clone if loader.persistent_workers else None
        return clone  # type: ignore[no-any-return]

    def close(self) -> None:
        self._copy = None


def choose_source(
    loader: Any, options: Options, cache: FeatureCache | None, previous: Source | None = None
) -> Source:
    """Returns `previous` if the loader still takes the same path."""
    cls, reason = _route(loader, options.fast_sampling)
    if previous is not None and (type(previous), previous.reason) == (cls, reason):
        return previous
    is_graph = issubclass(cls, GraphSource)
    source = cls(loader, options.keep_on_host, cache) if is_graph else cls(loader, reason)
    if cache is not None and (obstacle := source.why_no_cache()):
        source.decline_cache(obstacle)
    return source  # type: ignore[no-any-return]


def _route(loader: Any, fast_sampling: bool | None) -> tuple[Any, str]:
    if not isinstance(loader, NodeLoader | LinkLoader):
        reason = f"{type(loader).__name__} is not a PyG node or link loader"
        if fast_sampling:
            raise ValueError(f"fast_sampling=True cannot apply: {reason}")
        return Source, reason
    sampler = getattr(loader, sampler_attribute(loader))
    swaps = _swaps(sampler, fast_sampling)
    # In workers a sampler of the user's own choosing must keep drawing from their generators.
    is_ours = _is_plain(sampler, NeighborSampler) and (fast_sampling or not loader.num_workers)
    is_fast = swaps or bool(is_ours)
    if obstacle := _obstacle(loader, sampler, is_fast):
        return SwappedSource if swaps else Source, obstacle
    return FastSource if is_fast else GraphSource, ""


def _swaps(sampler: Any, fast_sampling: bool | None) -> bool:
    if not _is_plain(sampler, pyg.NeighborSampler):
        if fast_sampling and not _is_plain(sampler, NeighborSampler):
            raise ValueError(
                f"fast_sampling=True cannot apply: the loader's {type(sampler).__name__} is not "
                "PyG's unchanged NeighborSampler"
            )
        return False
    has_back_end = torch_geometric.typing.WITH_PYG_LIB or torch_geometric.typing.WITH_TORCH_SPARSE
    if fast_sampling is False or (fast_sampling is None and has_back_end):
        return False
    if refusal := refusal_for(sampler):
        raise ValueError(refusal) if fast_sampling else ImportError(refusal)
    return True


def _is_plain(sampler: Any, cls: type) -> bool:
    return type(sampler) is cls and not vars(sampler).keys() & SAMPLER_STEPS


def _obstacle(loader: Any, sampler: Any, is_fast: bool) -> str | None:
    """Why the graph path cannot promise the loader's own batches, if it cannot."""
    base = NodeLoader if isinstance(loader, NodeLoader) else LinkLoader
    for step in LOADER_STEPS:
        own = vars(loader).get(step)
        is_patched = own is not None and getattr(own, "__func__", None) is not getattr(base, step)
        if is_patched or getattr(type(loader), step) is not getattr(base, step):
            return f"{type(loader).__name__} overrides {step}"
    known = (pyg.NeighborSampler, pyg.HGTSampler, NeighborSampler)
    if not any(_is_plain(sampler, cls) for cls in known):
        return f"{type(sampler).__name__} is a custom sampler"
    if loader.batch_sampler is None:
        return "the loader has batch_size=None"
    in_workers = loader.num_workers and loader.filter_per_worker
    if in_workers and loader.transform is not None and not is_fast:
        return "the loader's transform needs the features in its workers"
    return why_no_layout(loader.data)
