"""What all the epochs of one wrapper share."""

from collections.abc import Iterable

from .._large_graph.features.cache import Candidate, FeatureCache, contents_of
from .._large_graph.features.choice import cache_candidate
from .._large_graph.find import find_sampler
from .._large_graph.sampler import Visits
from .._memo import Memos
from .._options import Options
from .._order.progress import Progress
from .._prefetch.streams import Pace
from .._refusal import Obstacle
from .._stats import Stats


class Context:
    """A wrapper's loader and options, and all that it keeps from one epoch to the next.

    What could be worked out again is in `memos`, and goes when the wrapper is closed. The rest
    decides which batches come next, and stays.
    """

    def __init__(
        self, loader: Iterable[object], options: Options, cache: FeatureCache | None
    ) -> None:
        self.loader, self.options = loader, options
        self.memos = Memos()
        self.progress = Progress(loader)
        self.stats: Stats | None = None  # of the epoch that gave the last batch
        self.pace = Pace()
        self.warned_of: set[str] = set()  # options, each of which gets one warning
        self.failure: Obstacle | None = None  # an unexpected error at set-up, not to be retried

        self.cache = None if cache is None else contents_of(cache)
        if self.cache is not None:
            # The cache holds its clients weakly.
            self._cache_client = LoaderClient(loader, options.keep_on_host)
            self.cache.clients.add(self._cache_client)

    def close(self) -> None:
        """Frees all that is kept only for speed: buffers, workers and device memory.

        It also forgets `failure`, so the next epoch tries the set-up that failed once more.
        """
        self.memos.clear()
        self.failure = None


class LoaderClient:
    """Tells a feature cache what one loader will ask for, so that it can choose rows to hold."""

    def __init__(self, loader: object, keep_on_host: frozenset[str]) -> None:
        self._loader, self._keep_on_host = loader, keep_on_host

    def candidates(self) -> list[Candidate]:
        """The loader's arrays that the cache may hold. Empty if its batches bypass the cache."""
        sampler = find_sampler(self._loader, Memos())
        if sampler is None:
            return []
        facts = sampler.facts()
        if facts.has_transform or facts.path_refusal is not None:
            return []
        attributes = sampler.graph.contents.attributes
        found = (cache_candidate(attribute, self._keep_on_host) for attribute in attributes)
        return [candidate for candidate in found if candidate is not None]

    def visits(self) -> Visits:
        """An estimate of how often one of the loader's epochs asks for each node."""
        sampler = find_sampler(self._loader, Memos())
        assert sampler is not None  # or it would have had no candidates
        sampler.validate()
        return sampler.visits()
