"""`pad=True` on one loader."""

from collections.abc import Hashable

from .._engines.ladder import TRIALS, Ladder
from .._features.column import is_plain
from .._samplers.neighbor import modes_of
from .._transfer import memory
from .attributes import attributes_of
from .loaders import GraphLoader
from .sample import Sample
from .sampling import HostSampling
from .stores import is_remote
from .trials import epoch_shape, trial_tasks


def why_no_padding(graph: GraphLoader) -> str | None:
    if modes := {"induced", "bidirectional"} & set(modes_of(graph.sampler)):
        return f"{modes.pop()} subgraphs have no counts per hop"
    if is_remote(graph.loader.data):
        return "the rows of a FeatureStore cannot be zeroed"
    for (_, name), level, value, *_ in attributes_of(graph.loader.data):
        if level != "graph" and not is_plain(value):
            return f"{name!r} is not a dense array, so it has no fixed shape"
    return None


class KeptLadder:
    """The same trials would only give the same ladder again."""

    settings: Hashable = None
    ladder: Ladder | None = None


class Padder:
    def __init__(self, graph: GraphLoader, kept: KeptLadder) -> None:
        self._graph, self._kept = graph, kept
        self._ladder: Ladder | None = None

    def open(self) -> Ladder:
        host, kept = HostSampling(self._graph, memory.plain, None), self._kept
        host.open()
        graph, spec, negatives = host.engine.graph, host.engine.spec, self._graph.negatives
        seeds_per_batch = epoch_shape(self._graph.loader)[0], negatives and negatives.amount
        settings = graph, spec.fanouts.tobytes(), spec[1:], seeds_per_batch
        if kept.ladder is None or kept.settings != settings:
            seeds = map(host.trial_seeds, trial_tasks(self._graph.loader, TRIALS))
            samples = (host.engine.sample(each, memory.plain) for each in seeds)
            counts = [
                sample._replace(node_ids={}, edge_index={}, edge_ids={}, groups={})
                for sample in samples
            ]
            kept.ladder, kept.settings = Ladder(graph, spec, counts), settings
        self._ladder = kept.ladder
        return kept.ladder

    def pad(self, allocate: memory.Allocate, sample: Sample) -> Sample:
        return (self._ladder or self.open()).pad(allocate, sample)
