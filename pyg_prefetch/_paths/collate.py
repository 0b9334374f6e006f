"""The collate path: we join the graphs of PyG's `DataLoader` into batches ourselves."""

from typing import Any

from .._order.progress import Resumable
from .._prefetch.sharing import guard_pickling
from .._prefetch.stages import Ahead, Chain, Epoch, Place, Stage
from .._small_graphs.stages import CollateStages
from .._stats import Stats
from .path import Path, epoch_of


class CollatePath(Path):
    """Puts the functions of `CollateStages` in order, and says on which thread each runs."""

    def open(self, stats: Stats, overlaps_previous: bool) -> tuple[Epoch[Any], Chain]:
        """Sets the epoch up, and lists its stages.

        They read a batch's graphs, select the tensors that make it up, join and pad those, and send
        the batch. `hold` protects the tensors from changes while another thread joins them.
        """
        context, decision, facts = self.context, self.decision, self.facts.collate
        assert facts is not None
        allocate = self.batch_memory(may_pin=decision.joins_on_pool)
        order = context.progress.collated
        collate = CollateStages(self.loader, context.memos, order, allocate, stats)

        chain: list[Stage | Ahead] = []
        if decision.joins_on_pool or (decision.background_depth and facts.items_from != "code"):
            guard_pickling()
            chain.append(Stage("", collate.hold))
        if decision.joins_on_pool:
            chain += Stage("gathering", collate.join, Place.POOL), Ahead(decision.making_depth)
        else:
            chain.append(Stage("gathering", collate.join))
        if decision.pads:
            collate.set_up_padding()
            chain.append(Stage("gathering", collate.pad))
        start, batches = order.open(overlaps_previous, context.options.background)
        epoch = epoch_of(start, ((batch.position, batch) for batch in batches))
        # Reading is part of the source, so a data set's `StopIteration` ends the epoch as in torch.
        epoch.values = map(collate.read, epoch.values)
        return epoch, chain + self.from_host_batches(stats)

    def position_keeper(self) -> Resumable | str:
        """What saves and loads the epoch position: the object that draws each batch's indices."""
        order = self.context.progress.collated
        return order.why_not_resumable or order
