"""What the GraphSAINT and ShaDow loaders have in common.

Neither is a node or link loader. Each is a plain `DataLoader` over one `Data`, whose batches are
induced subgraphs with no `n_id`, no `e_id` and no counts per hop.
"""

import functools
import operator
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from torch.utils.data import DataLoader
from torch_geometric.data import Data

from .._dataloaders import first_overridden
from .._facts import SamplerFacts
from .._internals import TORCH_LOADER_METHODS, allocate_for_process
from .._memo import Identity, Memos, memos_of
from .._refusal import Refusal
from .assembler import Assembler
from .bare import free_assembler_after
from .features.choice import light_feature
from .graph.attribute import Attribute
from .graph.checks import check_attributes, check_one_order
from .graph.edits import EditWatch
from .graph.sample import Sample
from .graph.sorting import read_ordered_topology
from .graph.topology import Topology
from .graph.view import Contents, GraphView, view_of
from .sampler import Sampler, checksum_of


def checked_count(name: str, value: Any, least: int) -> int:
    """The argument `name` as an int, or an error unless it is an integer of at least `least`."""
    try:
        count = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {value!r}") from None
    if count < least:
        raise ValueError(f"{name} must be at least {least}, got {count}")
    return count


def check_homogeneous(data: object, loader_name: str) -> None:
    """Raises unless `data` is a `Data`."""
    if not isinstance(data, Data):
        raise TypeError(
            f"{loader_name} needs a Data, not a {type(data).__name__}. "
            "A HeteroData gives one with to_homogeneous()"
        )


def topology_of(data: object, loader_name: str, is_reversed: bool = False) -> Topology:
    """Checks that `data` is one homogeneous graph, and sorts its edges by both their ends."""
    check_homogeneous(data, loader_name)
    graph = view_of(data)
    if not graph.edge_counts:
        raise ValueError(f"{loader_name} needs a graph that has an edge_index or an adj_t")
    check_one_order(graph)
    return read_ordered_topology(graph, is_reversed)


class SubgraphView(GraphView):
    """A `Data` with the attributes that its loader adds."""

    def __init__(self, data: Data, topology: Topology, added: list[Attribute]) -> None:
        super().__init__(data, topology.edge_counts)
        self._added = added

    @functools.cached_property
    def contents(self) -> Contents:
        """The attributes that the batches get: the graph's own, and those that the loader adds."""
        attributes, completers = super().contents
        return Contents([*attributes, *self._added], completers)


class SubgraphLoader(DataLoader[Any]):
    """The base of our GraphSAINT and ShaDow loaders. It makes their batches when they are bare."""

    data: Any
    _topology: Topology

    def __init__(self, dataset: Any, **options: Any) -> None:
        options.pop("collate_fn", None)  # Lightning passes it when it rebuilds a loader
        # Not `super()`, which would reach PyG's constructor and so ask for torch-sparse.
        DataLoader.__init__(self, dataset, collate_fn=self.collate_fn, **options)

    def algorithm(self) -> "SubgraphSampler":
        """The `Sampler` that has the loader's present settings."""
        raise NotImplementedError

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        """Checks the settings and starts an epoch, after which the features may be freed."""
        self.algorithm().validate()
        self._memos.drop("assembler")
        iterator = DataLoader.__iter__(self)
        free_assembler_after(iterator, self._memos)
        return iterator

    def __len__(self) -> int:
        # PyG's GraphSAINT gives `num_steps`, even if an index sampler shares the steps out.
        return DataLoader.__len__(self)

    @functools.cached_property
    def _memos(self) -> Memos:
        """What the loader keeps from batch to batch. A pickle or a copy leaves it out."""
        return Memos()

    def assemble(self, sample: Sample) -> Any:
        """The batch that holds the features of `sample`."""
        sampler = self.algorithm()

        def make_assembler() -> Assembler:
            make_layout = functools.partial(sampler.layout, light_feature)
            engine = sampler.engine(allocate_for_process)
            return Assembler(make_layout, engine, allocate_for_process)

        stamp = Identity(*(attribute.value for attribute in sampler.added_attributes()))
        assembler = self._memos.get("assembler", stamp, make_assembler)
        return assembler.gather(assembler.finish_sampling(assembler.begin(sample))).finish()

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name != "_memos"}
        # With the topology as a dict, a pickle names no class that is private.
        return {**state, "_topology": state["_topology"].__getstate__()}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        vars(self).update(state, _topology=Topology.from_state(state["_topology"]))
        self._topology.is_reversed = hasattr(self, "_strategy")


class SubgraphSampler(Sampler):
    """The algorithm of a `SubgraphLoader`."""

    name: ClassVar[str]  # as a message gives it
    loader_class: ClassVar[type[SubgraphLoader]]
    # The loader's methods that make a batch. If the user has replaced one, only the loader can.
    loader_methods: ClassVar[tuple[str, ...]]
    has_fanout: ClassVar[bool]

    @property
    @abstractmethod
    def topology(self) -> Topology:
        """The edges, as they were when the loader was made."""

    @abstractmethod
    def settings(self) -> dict[str, object]:
        """The loader's arguments that decide what is sampled. It raises if one is wrong."""

    @abstractmethod
    def estimated_nodes(self) -> float:
        """About how many nodes a batch has, which decides whether threads are worth using."""

    def added_attributes(self) -> list[Attribute]:
        """What the batches get besides the graph's own attributes, such as GraphSAINT's norms."""
        return []

    @classmethod
    def serves(cls, loader: object) -> bool:
        """Whether this is the algorithm of `loader`."""
        return isinstance(loader, cls.loader_class)

    def read_graph(self) -> GraphView:
        """A new view of the loader's graph, from which the batches' layout is made."""
        return SubgraphView(self.loader.data, self.topology, self.added_attributes())

    def facts(self) -> SamplerFacts:
        """Tells the decision whether the graph path can apply, and how large a batch is."""
        loader, path_refusal = self.loader, None
        methods = (*TORCH_LOADER_METHODS, "collate_fn", *self.loader_methods)
        if method := first_overridden(loader, self.loader_class, methods):
            path_refusal = Refusal(f"{type(loader).__name__} overrides {method}")
        elif loader.batch_sampler is None:
            path_refusal = Refusal("the loader has batch_size=None")
        nodes = self.estimated_nodes()
        return SamplerFacts(
            path_refusal=path_refusal,
            device_refusal=Refusal(f"{self.name} runs on the host engine only"),
            pad_refusal=Refusal(f"{self.name}'s subgraphs have no counts per hop"),
            has_fanout=self.has_fanout,
            estimated_batch_bytes=self.estimated_bytes(nodes, edges=2 * nodes),
        )

    def validate(self) -> None:
        """Raises for wrong settings, and for a graph that does not fit them or has changed."""
        self.settings()
        sampled = {"node": self.topology.num_nodes[None], "edge": self.topology.edge_counts[None]}
        for (_, name), level, *_ in self.graph.contents.attributes:
            rows = self.graph.row_counts().get((None, name))
            if rows is not None and rows != sampled.get(level, rows):
                raise ValueError(
                    f"{name!r} has {rows} rows, but the graph had {sampled[level]} {level}s when "
                    "the loader was made. Make a new loader for the changed graph"
                )
        watch = functools.partial(EditWatch, self.graph, self.topology, {}, may_differ=False)
        memos_of(self.loader).get("edit watch", None, watch).check(self.graph)
        check_attributes(self.graph)

    def describe(self) -> dict[str, object]:
        """What must be equal for a saved epoch position to mean the same batches."""
        row = self.topology.csc[None].row
        return {
            **self.settings(),
            "edge count": [len(row)],
            "edge checksum": checksum_of([row]),
            **self.describe_loader(),
        }
