"""The one reader of the user's graph: a `Data`, a `HeteroData`, or a pair of stores.

The rest of the package asks a `GraphView`, and does not know which of them it is.
"""

import copy
from collections.abc import Mapping
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.data import Batch, Data, EdgeLayout, HeteroData, remote_backend_utils
from torch_geometric.data.data import BaseData
from torch_geometric.index import ptr2index
from torch_geometric.sampler.base import DataType
from torch_geometric.typing import TensorFrame

from ..._internals import contents, keyed_stores
from ..._keys import EdgeType, NodeType, Slot, StoreKey, end_types, of_type
from ..._memo import fingerprint
from ..._prefetch.containers import ATOMS, classify
from ..features.feature import is_dense_array, is_scipy_matrix
from .adjacency import Adjacency
from .attribute import Attribute, Completer, FrameParts, Level, Values
from .sample import Sample
from .topology import Csc, TensorsByType

# The dtypes of ids that PyG's sorting refuses, and one that holds their values.
_ODD_IDS = dict.fromkeys((torch.int8, torch.uint8, torch.int16), torch.int32)
_ODD_IDS |= dict.fromkeys((torch.uint16, torch.uint32, torch.uint64), torch.int64)


class Contents(NamedTuple):
    """What a graph holds besides its edges."""

    attributes: list[Attribute]  # with each `TensorFrame` in its parts
    completers: list[Completer]  # add the rest to a batch at hand-over, such as a joined frame


class GraphView:
    """A `Data` or `HeteroData` as it stands. Make a new view when this one no longer `shows` it.

    A sampler's `edge_counts` tell which attributes are per edge, if the user has deleted the edges.
    """

    is_behind_user_code = False  # whether reading its features calls the user's code

    # Why only PyG's code can make its batches, why they have to be whole on the host before they
    # are moved, and why they cannot be padded.
    path_refusal = ""
    direct_refusal = ""
    pad_refusal = ""

    def __init__(self, data: Any, edge_counts: Mapping[EdgeType, int]) -> None:
        self.data, self.plain = data, _in_plain_form(data)
        self.is_hetero = isinstance(data, HeteroData)
        stores = keyed_stores(self.plain)
        self.stores = {key: contents(store) for key, store in stores.items()}
        self.edge_types: list[EdgeType] = self.plain.edge_types if self.is_hetero else [None]
        self._node_stores = dict(self.plain.node_items()) if self.is_hetero else stores
        self._sampled_edge_counts = edge_counts
        self._first_stamp = self._stamp()
        self.path_refusal = self._find_path_refusal()
        if type(data).to is not BaseData.to or classify(type(data)) != classify(Data):
            self.direct_refusal = (
                f"{type(data).__name__} has its own way to move, and needs the batch on the host"
            )

    def _find_path_refusal(self) -> str:
        """Why we could not build the batches that PyG's loader builds of this graph."""
        for cls in type(self.data).__mro__:
            if cls.__module__.startswith(("torch_geometric.", "typing", "abc", "builtins")):
                continue
            if any(getattr(member, "fset", None) for member in vars(cls).values()):
                return f"{cls.__name__} has a property setter"
        if self._of_edge_types("adj"):
            return "the graph has 'adj', which PyG does not sample down. Use 'adj_t'"
        return ""

    def shows(self, data: object) -> bool:
        """Whether `data` is this graph, with no attribute added, removed, replaced or reshaped."""
        return data is self.data and self._stamp() == self._first_stamp

    def _stamp(self) -> object:
        stores = keyed_stores(self.data)
        names, values = [], list[Any]()
        for attributes in map(contents, stores.values()):
            names.append(list(attributes))
            values += attributes.values()
        for frame in [value for value in values if type(value) is TensorFrame]:
            values += frame.y, *frame.feat_dict.values()
        return list(stores), names, fingerprint(*values, with_edits=False)

    @cached_property
    def _stated_node_counts(self) -> dict[NodeType, int | None]:
        """Each type's `num_nodes`, which is None if PyG cannot infer it."""
        return {node_type: store.num_nodes for node_type, store in self._node_stores.items()}

    @cached_property
    def node_counts(self) -> dict[NodeType, int]:
        return {node_type: count or 0 for node_type, count in self._stated_node_counts.items()}

    @property
    def uncounted_types(self) -> set[NodeType]:
        """The node types with neither features nor a `num_nodes`, which `node_counts` has as 0."""
        return {node_type for node_type, n in self._stated_node_counts.items() if n is None}

    @cached_property
    def edge_counts(self) -> dict[EdgeType, int]:
        # Not `num_edges`, which may trust the length of an attribute instead.
        counts = {edge_type: index.shape[1] for edge_type, index in self.edge_indices.items()}
        for edge_type, adjacency in self.adjacencies.items():
            if edge_type not in counts:
                counts[edge_type] = adjacency.num_edges()
        return counts

    @cached_property
    def edge_indices(self) -> TensorsByType:
        """The `edge_index` of each type that has one, as a plain tensor."""
        found = self._of_edge_types("edge_index")
        return {key: _plain_edge_index(key, edge_index) for key, edge_index in found.items()}

    @cached_property
    def adjacencies(self) -> dict[EdgeType, Adjacency]:
        return {key: Adjacency(key, matrix) for key, matrix in self._of_edge_types("adj_t").items()}

    @cached_property
    def sampled_by_edge_index(self) -> list[EdgeType]:
        """The types whose edges a sampler takes from `edge_index`, and not from a matrix."""
        return [key for key in self.edge_indices if not self.stores[key].keys() & {"adj", "adj_t"}]

    def _of_edge_types(self, name: str) -> dict[EdgeType, Any]:
        found = {key: self.stores.get(key, {}).get(name) for key in self.edge_types}
        return {key: value for key, value in found.items() if value is not None}

    def edges(self, edge_type: EdgeType) -> tuple[Tensor, Tensor]:
        """The sources and the targets of one type's edges, on the host, by edge id."""
        if edge_type in self.adjacencies:
            sources, targets = self.adjacencies[edge_type].edges()
        else:
            sources, targets = self.edge_indices.get(edge_type, _no_edges())
        return sources.cpu(), targets.cpu()

    @cached_property
    def contents(self) -> Contents:
        """The attributes that its batches get, apart from the edges themselves."""
        found = Contents([], [])
        for key, store in keyed_stores(self.plain).items():
            is_sampled = key is not None or not self.is_hetero
            for name, value in contents(store).items():
                if isinstance(value, ATOMS):
                    continue
                if is_sampled and name in ("num_nodes", "edge_index"):
                    continue
                if name == "adj_t" and key in self.adjacencies:
                    continue
                level, dim = self._level_of(key, name) if is_sampled else ("graph", 0)
                live = contents(keyed_stores(self.data)[key])
                attribute = Attribute((key, name), level, value, dim, live)
                if type(value) is TensorFrame and level != "graph":
                    frame = FrameParts(attribute)
                    found.attributes.extend(frame.parts)
                    found.completers.append(frame.join)
                else:
                    found.attributes.append(attribute)
        return found

    @property
    def types_with_edge_rows(self) -> set[EdgeType]:
        return {each.slot[0] for each in self.contents.attributes if each.level == "edge"}

    @cached_property
    def feature_bytes(self) -> tuple[int, int]:
        """The size of the dense arrays with a row per node, and of those with a row per edge."""
        totals = {"node": 0, "edge": 0, "graph": 0}
        for attribute in self.contents.attributes:
            value = attribute.value
            if isinstance(value, Tensor | np.ndarray) and is_dense_array(value):
                totals[attribute.level] += value.nbytes
        return totals["node"], totals["edge"]

    def can_pyg_filter(self) -> bool:
        """Whether PyG's own loaders read all its rows, and read them rightly."""
        if self.plain is not self.data or self.is_behind_user_code:
            return False
        for attribute in self.contents.attributes:
            value = attribute.value
            is_array = isinstance(value, list | tuple | np.ndarray | Tensor)
            if attribute.level != "graph" and is_array and not is_dense_array(value):
                return False
        return all(each.layout is None for each in self.adjacencies.values())

    def find(self, name: str) -> tuple[dict[NodeType, object], dict[EdgeType, object]]:
        """The attributes called `name`: those of node types, and those of edge types."""
        of_nodes = {key: store[name] for key, store in self._node_stores.items() if name in store}
        of_edges = self._of_edge_types(name)
        if self.is_hetero or not of_nodes:
            return of_nodes, of_edges
        # The one store of a `Data` holds both, and PyG tells them apart by length and by name.
        return (of_nodes, {}) if self._level_of(None, name)[0] == "node" else ({}, of_edges)

    def row_counts(self) -> dict[Slot, int]:
        """The number of rows of every array in memory, to find those that do not fit."""
        return {
            (key, name): rows[0]
            for key in dict.fromkeys([*self._node_stores, *self.edge_types])
            for name in self.stores.get(key, ())
            if "adj" not in name and (rows := self._rows_of(key, name))
        }

    def _rows_of(self, key: StoreKey, name: str) -> tuple[int, int] | None:
        """An attribute's number of rows and their dimension, or None if it has no rows."""
        store = keyed_stores(self.plain)[key]
        value = contents(store)[name]
        if isinstance(value, list | tuple | TensorFrame):
            return len(value), 0
        if is_scipy_matrix(value) and "adj" not in name:
            return value.shape[0], 0
        if not (isinstance(value, Tensor | np.ndarray) and value.ndim):
            return None
        dim = self.data.__cat_dim__(name, value, store)
        if not isinstance(dim, int):
            return None
        counts = self._counts_of(key)
        if value.shape[dim] not in counts and value.shape[0] > 2 and value.shape[0] in counts:
            dim = 0  # PyG expects the rows of anything called `..._index` in its last dimension
        return value.shape[dim], dim

    def _counts_of(self, key: StoreKey) -> tuple[int | None, int | None]:
        """The numbers of nodes and of edges of one store, as far as it has any."""
        edges = self.edge_counts.get(key, self._sampled_edge_counts.get(key))
        return self.node_counts.get(key), edges

    def _level_of(self, key: StoreKey, name: str) -> tuple[Level, int]:
        """Whether an attribute has a row per node, per edge or neither, and in which dimension."""
        rows, dim = self._rows_of(key, name) or (-1, 0)
        nodes, edges = self._counts_of(key)
        if rows == edges and (rows != nodes or "edge" in name):
            return "edge", dim
        return ("node", dim) if rows == nodes else ("graph", 0)

    def blank_batch(self) -> BaseData:
        """A new graph of the batches' class, with its attributes in the order of PyG's batches."""
        return copy.copy(self.plain)


class StoreView(GraphView):
    """A `FeatureStore` and a `GraphStore`. A batch's features are fetched in one request."""

    is_behind_user_code = True
    direct_refusal = "a FeatureStore is read on the host"
    pad_refusal = "the rows of a FeatureStore cannot be zeroed"

    def __init__(self, data: Any, batch_class: type | None) -> None:
        self._features, self._structure = data
        self.data = self.plain = data
        self.stores, self._node_stores = {}, {}  # nothing lies in memory
        self._first_stamp = self._stamp()
        self._batch_class = batch_class
        # A type may be stored in several layouts. PyG samples from the first of these.
        preferred = [EdgeLayout.CSC, EdgeLayout.COO, EdgeLayout.CSR]
        self._edge_attrs: dict[EdgeType, Any] = {}
        for attr in self._structure.get_all_edge_attrs():
            first = self._edge_attrs.setdefault(attr.edge_type, attr)
            is_better = preferred.index(attr.layout) < preferred.index(first.layout)
            if is_better and attr.edge_type is not None:
                self._edge_attrs[attr.edge_type] = attr
        self.edge_types = list(self._edge_attrs)
        self.is_hetero = None not in self._edge_attrs

    @cached_property
    def node_counts(self) -> dict[NodeType, int]:
        attrs = self._features.get_all_tensor_attrs()
        if not self.is_hetero:
            return {None: self._count_untyped_nodes(attrs)}
        names: list[NodeType] = [
            attr.group_name for attr in attrs if isinstance(attr.group_name, str)
        ]
        names += chain.from_iterable(map(end_types, self._edge_attrs))
        return {
            name: remote_backend_utils.num_nodes(self._features, self._structure, name)
            for name in dict.fromkeys(names)
        }

    def _count_untyped_nodes(self, attrs: list[Any]) -> int:
        """The nodes of a homogeneous store: its stated size, or the rows of `x` or `pos`."""
        if (size := self._edge_attrs[None].size) is not None:
            return int(max(size))
        for attr in attrs:
            if attr.attr_name in ("x", "pos"):
                return int(self._features.get_tensor_size(attr)[0])
        raise ValueError(
            "The GraphStore does not say how many nodes there are. Pass size= to put_edge_index"
        )

    @cached_property
    def edge_counts(self) -> dict[EdgeType, int]:
        return {edge_type: len(self.edges(edge_type)[0]) for edge_type in self._edge_attrs}

    def edges(self, edge_type: EdgeType) -> tuple[Tensor, Tensor]:
        attr = self._edge_attrs[edge_type]
        sources, targets = self._structure.get_edge_index(attr)
        if attr.layout == EdgeLayout.CSR:
            sources = ptr2index(sources)
        elif attr.layout == EdgeLayout.CSC:
            targets = ptr2index(targets)
        return sources.cpu(), targets.cpu()

    @cached_property
    def _stored(self) -> dict[Slot, tuple[Any, bool]]:
        """Each attribute's `TensorAttr`, and whether it has a row per edge."""
        found = {}
        for attr in self._features.get_all_tensor_attrs():
            is_per_edge = isinstance(attr.group_name, tuple)
            if not self.is_hetero and not is_per_edge:
                rows = self._features.get_tensor_size(attr)[0]
                # Counting the edges means fetching them all, so only in case of doubt.
                if rows != self.node_counts[None] or "edge" in attr.attr_name:
                    is_per_edge = rows == self.edge_counts[None]
            key = attr.group_name if self.is_hetero else None
            found[key, attr.attr_name] = attr, is_per_edge
        return found

    @property
    def contents(self) -> Contents:
        return Contents([], [self._fetch_rows])

    def _fetch_rows(self, values: Values, sample: Sample) -> None:
        """Adds the rows of all stored attributes to a batch's `values`."""
        wanted = {}
        for slot, (attr, is_per_edge) in self._stored.items():
            ids = (sample.edge_ids if is_per_edge else sample.node_ids).get(slot[0])
            if slot not in values and ids is not None:
                wanted[slot] = _with_index(attr, ids)
            values.setdefault(slot, None)
        rows = self._features.multi_get_tensor(list(wanted.values()))
        values.update(zip(wanted, rows, strict=True))

    def find(self, name: str) -> tuple[dict[NodeType, object], dict[EdgeType, object]]:
        of_nodes, of_edges = dict[NodeType, object](), dict[EdgeType, object]()
        for (key, own_name), (attr, is_per_edge) in self._stored.items():
            if own_name == name:
                found = of_edges if is_per_edge else of_nodes
                found[key] = self._features.get_tensor(_with_index(attr, None))
        return of_nodes, of_edges

    def sorted_edges(self) -> tuple[dict[EdgeType, Csc], TensorsByType]:
        """Each type's edges as the store sorts them, and the permutation if that took one."""
        rows, colptrs, orders = self._structure.csc()
        if not self.is_hetero:
            rows, colptrs, orders = {None: rows}, {None: colptrs}, {None: orders}
        csc = {key: Csc(colptrs[key], rows[key]) for key in rows}
        return csc, {key: order for key, order in orders.items() if order is not None}

    def blank_batch(self) -> BaseData:
        blank = (self._batch_class or (HeteroData if self.is_hetero else Data))()
        placeholder = torch.empty(0, device="cpu")
        for edge_type in self._edge_attrs:
            add_store(blank, edge_type)["edge_index"] = placeholder
        for (key, name), (_, is_per_edge) in self._stored.items():
            store = add_store(blank, key)
            if not is_per_edge:
                store["num_nodes"] = placeholder
            store[name] = placeholder
        for node_type in self.node_counts:
            add_store(blank, node_type)
        return blank

    def _stamp(self) -> object:
        attrs = self._features.get_all_tensor_attrs()
        return fingerprint(*self.data), [(attr.group_name, attr.attr_name) for attr in attrs]


def view_of(
    data: object, batch_class: type | None = None, edge_counts: Mapping[EdgeType, int] | None = None
) -> GraphView:
    """A view of `data`. `batch_class` is a loader's `custom_cls`, which only stores need."""
    if isinstance(data, Data | HeteroData):
        return GraphView(data, edge_counts or {})
    try:
        DataType.from_data(data)
    except ValueError as error:
        raise TypeError(f"data is not a graph: {error}") from None
    return StoreView(data, batch_class)


def _with_index(attr: Any, index: Tensor | None) -> Any:
    """A copy of a `TensorAttr` that asks for the rows `index`, or for all."""
    attr = copy.copy(attr)
    attr.index = index
    return attr


def _in_plain_form(data: Any) -> Any:
    """`data`, or a shallow copy without what PyG misreads: pandas, odd ids, being a `Batch`."""
    plain = data
    if isinstance(data, Batch):  # its `batch_size` would hide the number of seeds
        plain = copy.copy(data)
        graph_class = next(base for base in type(data).__mro__ if not issubclass(base, Batch))
        object.__setattr__(plain, "__class__", graph_class)
    for key, store in keyed_stores(data).items():
        for name, value in contents(store).items():
            if type(value).__module__.startswith("pandas"):
                value = np.asarray(value)
            elif name == "edge_index" and isinstance(value, Tensor) and value.dtype in _ODD_IDS:
                value = value.to(_ODD_IDS[value.dtype])
            else:
                continue
            plain = copy.copy(data) if plain is data else plain
            contents(keyed_stores(plain)[key])[name] = value
    return plain


def _plain_edge_index(edge_type: EdgeType, edge_index: Any) -> Tensor:
    subject = f"edge_index{of_type(edge_type)}"
    check_is_tensor(subject, edge_index)
    if edge_index.layout != torch.strided:
        raise TypeError(f"{subject} is a sparse matrix. Store its transpose as adj_t instead")
    # As `torch.tensor([])` and `torch.empty(2, 0)` give.
    if edge_index.shape == (0,) or (edge_index.shape == (2, 0) and edge_index.is_floating_point()):
        return _no_edges()
    if edge_index.ndim != 2 or edge_index.shape[0] != 2:
        raise shape_error(subject, edge_index)
    return cast(Tensor, edge_index.as_tensor() if isinstance(edge_index, EdgeIndex) else edge_index)


def _no_edges() -> Tensor:
    return torch.empty(2, 0, dtype=torch.int64, device="cpu")


def check_is_tensor(subject: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(
            f"{subject} is a {type(value).__name__}, not a tensor. Convert it with torch.as_tensor"
        )


def shape_error(subject: str, pairs: Tensor) -> ValueError:
    remedy = "Transpose it" if pairs.shape[1:] == (2,) else "Stack sources over targets"
    return ValueError(f"{subject} has shape {list(pairs.shape)}, not [2, n]. {remedy}")


def add_store(graph: BaseData, key: StoreKey) -> dict[str, object]:
    """The dict of attributes of one store of `graph`, to write to. A missing store is added."""
    # Not `graph[key]`, which would take a node type for a relation of the same name.
    if key is None:
        return contents(keyed_stores(graph)[None])
    if isinstance(key, str):
        return contents(graph.get_node_store(key))
    return contents(graph.get_edge_store(*key))


def features_device(data: object, device_type: str) -> torch.device | None:
    """The device of this type on which the graph has tensors, if there is exactly one.

    In a multi-GPU run that names no device, each rank takes the GPU that has its features.
    """
    stores = keyed_stores(data).values() if isinstance(data, BaseData) else ()
    values = chain.from_iterable(contents(store).values() for store in stores)
    devices = {value.device for value in values if isinstance(value, Tensor)}
    matching = [device for device in devices if device.type == device_type]
    return matching[0] if len(matching) == 1 else None
