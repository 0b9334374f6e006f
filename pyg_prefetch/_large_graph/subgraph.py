"""The bases of a loader that is a plain `DataLoader` over one `Data`, and of its sampler."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from torch.utils.data import DataLoader
from torch_geometric.data import Data

from .._dataloaders import first_overridden
from .._internals import TORCH_LOADER_METHODS, allocate_for_process
from .._memo import memos_of
from .._order.rng import draw_rng_seeds
from .._source import Unsupported
from .bare import SamplingLoader
from .graph.checks import check_attributes, check_one_order
from .graph.edits import EditWatch
from .graph.sorting import read_ordered_topology
from .graph.topology import Topology
from .graph.view import view_of
from .sampler import Sampler


class SubgraphLoader(SamplingLoader, DataLoader[Any]):
    """Sorts the graph's edges, and makes batches with its `sampler_class`.

    Args:
        data: The graph.
        dataset: Integers, such as the seeds' `checked_node_ids`. `sample` gets a batch of them.
        **options: Those of `DataLoader`.
    """

    sampler_class: ClassVar[type["SubgraphSampler"]]
    follows_out_edges: ClassVar[bool] = False  # whether the topology has every edge turned round
    # The methods that make a bare batch. If the user overrides one, the wrapper calls them too.
    batch_methods: ClassVar[tuple[str, ...]] = ("collate_fn",)

    def __init__(self, data: Data, dataset: Any, /, **options: Any) -> None:
        check_homogeneous(data, type(self).__name__)
        graph = view_of(data)
        if not graph.edge_counts:
            name = type(self).__name__
            raise ValueError(f"{name} needs a graph that has an edge_index or an adj_t")
        check_one_order(graph)
        self.data, self._topology = data, read_ordered_topology(graph, self.follows_out_edges)
        for name in ("dataset", "collate_fn"):  # Lightning passes them when it rebuilds a loader
            options.pop(name, None)
        if not (isinstance(dataset, range) and dataset == range(len(dataset))):
            dataset = torch.as_tensor(dataset).numpy(force=True).astype(np.int64)
        # Not `super()`, which may reach a constructor of PyG's that asks for torch-sparse.
        DataLoader.__init__(self, dataset, collate_fn=self.collate_fn, **options)

    def make_sampler(self) -> Any:
        return self.sampler_class(self, self._topology)

    def collate_fn(self, items: Sequence[int]) -> Any:
        """Makes a batch of the bare loader."""
        arguments = np.array(items).reshape(-1), int(draw_rng_seeds(1)[0]), allocate_for_process
        return self.batch_from_sample(self.make_sampler().sample(*arguments))

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return self.checked_epoch(DataLoader.__iter__)

    def __len__(self) -> int:
        # PyG's GraphSAINT gives `num_steps`, even if an index sampler shares the steps out.
        return DataLoader.__len__(self)

    def __getstate__(self) -> dict[str, Any]:
        # With the topology as a dict, a pickle names no class that is private.
        return {**super().__getstate__(), "_topology": self._topology.__getstate__()}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        vars(self).update(state, _topology=Topology.from_state(state["_topology"]))
        self._topology.is_reversed = self.follows_out_edges


class SubgraphSampler(Sampler):
    """The algorithm of a `SubgraphLoader`. Its one node type and one edge type are both None."""

    def __init__(self, loader: Any, topology: Topology) -> None:
        super().__init__(loader)
        self.topology = topology

    def check_supported(self) -> None:
        loader = self.loader
        methods = *TORCH_LOADER_METHODS, *loader.batch_methods
        bases = type(loader).__mro__
        author = next(cls for cls in reversed(bases) if "sampler_class" in vars(cls))
        if method := first_overridden(loader, author, methods):
            raise Unsupported(f"{type(loader).__name__} overrides {method}")

    def check(self) -> None:
        """Raises for a graph that has changed since the loader was made."""
        graph, topology = self.graph, self.topology
        sampled = {"node": topology.num_nodes[None], "edge": topology.edge_counts[None]}
        row_counts = graph.row_counts()
        for (_, name), level, *_ in self.attributes():
            rows = row_counts.get((None, name))
            if rows is not None and rows != sampled.get(level, rows):
                raise ValueError(
                    f"{name!r} has {rows} rows, but the graph had {sampled[level]} {level}s when "
                    "the loader was made. Make a new loader for the changed graph"
                )
        watch = partial(EditWatch, graph, topology, {}, may_differ=False)
        memos_of(self.loader).get("edit watch", None, watch).check(graph)
        check_attributes(graph)


def check_homogeneous(data: object, loader_name: str) -> None:
    if not isinstance(data, Data):
        raise TypeError(
            f"{loader_name} needs a Data, not a {type(data).__name__}. "
            "A HeteroData gives one with to_homogeneous()"
        )
