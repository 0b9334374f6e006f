"""`Packer`: appends graphs to one growing buffer per attribute, so that no graph is kept.

`pack` fills one for each chunk of a data set, perhaps in a worker. It merges them with `extend`,
and turns the result into an `InMemoryDataset`, from which batches are cut with no work per graph.
Given a folder, it moves each buffer to a file there whenever it has grown, and maps the result.
"""

import math
import uuid
from array import array
from collections import OrderedDict, defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch_geometric import EdgeIndex, Index
from torch_geometric.data import Batch, InMemoryDataset
from torch_geometric.data.separate import separate
from torch_geometric.data.storage import N_KEYS, NodeStorage

from .. import _internals as internals
from .._keys import Slot, StoreKey, slot_name
from .._prefetch.memory import raw_dtype
from .._prefetch.remapping import map_file
from .items import (
    AnyGraph,
    attributes_of,
    have_equal_contents,
    is_ordinary_tensor,
    is_single_graph,
    overrides,
)
from .join import JoinMethod, running_totals
from .schema import tensor_method

_MOST_BUFFERED_BYTES = 2 << 20  # of one attribute, if there is a folder


class ValueForm(NamedTuple):
    """What the values of one attribute must have in common to be stored together."""

    method: JoinMethod
    dtype: torch.dtype | None = None
    dim: int = 0  # along which tensors are joined
    shape: tuple[int, ...] = ()  # of the joined tensor, with -1 at `dim`

    def __str__(self) -> str:
        if self.dtype is None:
            return "a number" if self.method == "numbers" else "neither a number nor a plain tensor"
        sizes = self.shape[1:] if self.method == "stack" else self.shape
        shape = ", ".join("*" if size == -1 else str(size) for size in sizes)
        return f"a {self.dtype} tensor of shape [{shape}]"


class PackedAttribute:
    """One attribute of the graphs packed so far."""

    def __init__(self, slot: Slot, folder: Path | None) -> None:
        self.slot, self.folder = slot, folder
        self.form: ValueForm | None = None  # None for as long as every value has been empty
        self.form_index = 0  # of the item that first had this form
        self.empty_form: ValueForm | None = None  # to use if every value turns out to be empty
        self.sizes = array("q")
        self.tensor_bytes = bytearray()  # of the joined tensor, with its axes 0 and `dim` swapped
        self.files: list[Path] = []  # with the bytes that come before those
        self.objects: list[Any] = []

    def append(self, index: int, graph: AnyGraph, store: Any, value: Any) -> None:
        """Copies the `value` that item `index` has. The data set may then reuse its memory."""
        _, name = self.slot
        if not is_ordinary_tensor(value):
            is_number = isinstance(value, (int, float)) and _is_harmless_as_tensor(store, name)
            self._require(ValueForm("numbers" if is_number else "list"), index)
            self.objects.append(_copy_of(value))
            self.sizes.append(1)
            return

        method, dim = tensor_method(graph, store, name, value)
        if method == "stack":
            value = value.unsqueeze(0)
        dim = 0 if value.shape == (0,) else dim % value.ndim
        shape = list(value.shape)
        size, shape[dim] = shape[dim], -1
        form = ValueForm(method, value.dtype, dim, tuple(shape))
        self.sizes.append(size)
        if size == 0:  # such as `torch.tensor([])`, whose dtype and shape mean nothing
            self._note_empty(form)
            return
        self._require(form, index)
        as_integers = value.resolve_conj().resolve_neg().view(raw_dtype(value.dtype))
        self.tensor_bytes += np.from_dlpack(as_integers).swapaxes(0, dim).tobytes()
        self._spill(above=_MOST_BUFFERED_BYTES)

    def extend(self, later: "PackedAttribute") -> None:
        if later.form is not None:
            self._require(later.form, later.form_index)
        if later.empty_form is not None:
            self._note_empty(later.empty_form)
        self.sizes += later.sizes
        if later.files:
            self._spill(above=0)
            self.files += later.files
        self.tensor_bytes += later.tensor_bytes
        self.objects += later.objects
        self._spill(above=_MOST_BUFFERED_BYTES)

    def _spill(self, above: int) -> None:
        if self.folder is not None and len(self.tensor_bytes) > above:
            self.files.append(self.folder / uuid.uuid4().hex)
            self.files[-1].write_bytes(self.tensor_bytes)
            self.tensor_bytes = bytearray()

    def _require(self, form: ValueForm, index: int) -> None:
        """Records the first `form` that it is given, and raises if item `index` has another."""
        if self.form is None:
            self.form, self.form_index = form, index
        elif form != self.form:
            raise ValueError(
                f"pack cannot join {slot_name(self.slot)}: in item {index} it is {form}, but in "
                f"item {self.form_index} it is {self.form}. Make it alike in all graphs"
            )

    def _note_empty(self, form: ValueForm) -> None:
        # The form with the most dimensions wins, since `torch.tensor([])` tells no real shape.
        if self.empty_form is None or len(form.shape) > len(self.empty_form.shape):
            self.empty_form = form

    def take_values(self) -> Tensor | list[Any]:
        """Returns the joined values, as an `InMemoryDataset` stores them. It frees the buffer."""
        form = self.form or self.empty_form
        assert form is not None
        if form.dtype is None:
            if len(self.objects) != len(self.sizes):
                raise ValueError(
                    f"pack cannot join {slot_name(self.slot)}: in item {self.sizes.index(0)} it "
                    f"is an empty tensor, but in item {self.form_index} it is {form}. "
                    "Make it alike in all graphs"
                )
            _, name = self.slot
            is_tensor = form.method == "numbers" and name != "num_nodes"
            return torch.tensor(self.objects, device="cpu") if is_tensor else self.objects

        shape = list(form.shape)
        shape[form.dim] = sum(self.sizes)
        if self.files:
            self._spill(above=0)
            return _join_files(self.files, shape, form.dim, form.dtype)
        joined = torch.empty(shape, dtype=form.dtype, device="cpu")
        if self.tensor_bytes:
            swapped = joined.swapaxes(0, form.dim)
            swapped.copy_(torch.frombuffer(self.tensor_bytes, dtype=form.dtype).view(swapped.shape))
        self.tensor_bytes = bytearray()
        return joined


def _join_files(files: list[Path], shape: list[int], dim: int, dtype: torch.dtype) -> Tensor:
    """Moves the files' bytes into one file, with the axes swapped back, and maps that.

    It writes with system calls. Through a mapping, a full disk would be a bus error.
    """
    swapped = [*shape, dtype.itemsize]
    swapped[dim], swapped[0] = swapped[0], -1
    plane_count = math.prod(shape[:dim])  # each holds a part of every graph, as a row of edges does
    plane_bytes, done = math.prod(shape[dim:]) * dtype.itemsize, 0
    with files[0].with_suffix(".joined").open("w+b") as joined:
        for file in files:
            entries = np.fromfile(file, np.uint8).reshape(swapped).view(f"V{dtype.itemsize}")
            planes = np.ascontiguousarray(entries.swapaxes(0, dim)).reshape(plane_count, -1)
            for number, plane in enumerate(planes):
                joined.seek(number * plane_bytes + done)
                joined.write(plane.view(np.uint8).data)
            done += planes[0].nbytes
            file.unlink()
        joined.flush()
        return torch.empty(0, dtype=dtype, device="cpu").set_(map_file(joined.fileno())).view(shape)


class Packer:
    """Packs consecutive items of a data set. `graph` is the first, and has `first_index`."""

    def __init__(self, first_index: int, graph: AnyGraph, folder: Path | None) -> None:
        _check_is_graph(first_index, graph)
        self.first_index, self.count = first_index, 0
        self.graph_class = type(graph)
        self.store_keys = list(internals.keyed_stores(graph))
        self.attributes = {slot: PackedAttribute(slot, folder) for slot in attributes_of(graph)}
        self._set_by_constructor = internals.private_attributes(self._new_graph())
        self.append(graph)

    def append(self, graph: AnyGraph) -> None:
        """Packs the next item, or raises an error that names its index."""
        index = self.first_index + self.count
        _check_is_graph(index, graph)
        stores, values = internals.keyed_stores(graph), attributes_of(graph)
        self._check_alike(index, type(graph), set(stores), set(values))
        for slot, value in internals.private_attributes(graph).items():
            if not have_equal_contents(value, self._set_by_constructor.get(slot)):
                raise ValueError(
                    f"pack would lose {slot_name(slot)} of item {index}, as an InMemoryDataset "
                    "stores only public attributes. Rename it without the underscore, or delete it"
                )
        for (key, name), attribute in self.attributes.items():
            attribute.append(index, graph, stores[key], values[key, name])
        for slot, value in values.items():
            _check_ids(index, graph, stores[slot[0]], slot, value)
        self.count += 1

    def extend(self, later: "Packer") -> None:
        """Appends the items that follow ours, which were packed apart."""
        keys, slots = set(later.store_keys), set(later.attributes)
        self._check_alike(later.first_index, later.graph_class, keys, slots)
        for slot, attribute in self.attributes.items():
            attribute.extend(later.attributes[slot])
        self.count += later.count

    def _check_alike(
        self, index: int, graph_class: type, store_keys: set[StoreKey], slots: set[Slot]
    ) -> None:
        """Raises unless item `index` has the class, stores and attributes of the first item."""
        if graph_class is not self.graph_class:
            raise TypeError(
                f"pack needs graphs of one class, but item {index} is a {graph_class.__name__} "
                f"and item {self.first_index} is a {self.graph_class.__name__}"
            )
        odd = [slot_name(slot) for slot in slots ^ self.attributes.keys()]
        odd = odd or [f"a store {key!r}" for key in store_keys ^ set(self.store_keys)]
        if odd:
            raise ValueError(
                f"pack needs graphs with the same attributes, but item {index} and item "
                f"{self.first_index} differ: only one of them has {', '.join(sorted(odd))}. "
                "Give it to every graph, as an empty tensor if need be, or to none"
            )

    def _new_graph(self) -> AnyGraph:
        """Makes an empty graph of the packed class, as an `InMemoryDataset` makes its items."""
        try:
            return self.graph_class()
        except Exception as error:
            raise TypeError(
                f"pack needs a graph class that can be made without arguments, as any "
                f"InMemoryDataset does, but {self.graph_class.__name__}() raised {error!r}"
            ) from error

    def take_dataset(self) -> InMemoryDataset:
        """Returns the packed graphs. Each buffer is freed once copied, to bound the peak memory."""
        storage = self._new_graph()
        slices: dict[Any, Any] = {}
        for key in self.store_keys:
            if key is not None:
                storage[key]  # a `HeteroData` makes a store when it is first asked for
                slices[key] = {}
        stores = internals.keyed_stores(storage)
        for (key, name), attribute in self.attributes.items():
            values, store = attribute.take_values(), stores[key]
            if name == "num_nodes":
                internals.set_node_counts(store, list(values))
                internals.contents(store)[name] = sum(values)
                continue
            internals.contents(store)[name] = values
            bounds = running_totals(np.frombuffer(attribute.sizes, np.int64))
            (slices if key is None else slices[key])[name] = torch.from_numpy(bounds).clone()

        dataset = InMemoryDataset()
        dataset.data, dataset.slices = storage, slices
        if dataset.len() != self.count:
            raise ValueError("pack needs graphs with some attribute other than num_nodes")
        if self.count == 1:  # PyG stores a single graph as it is
            dataset.data = separate(self.graph_class, storage, 0, slices, decrement=False)
            dataset.slices = None
        return dataset


def _is_harmless_as_tensor(store: Any, name: str) -> bool:
    """Whether a Python number may be stored as a tensor, with no change to the graph's batches.

    PyG would shift a tensor that is named like `batch_id`. And for want of a better source, it
    would take the length of one that is named like `target_node` for the number of nodes.
    """
    values = internals.contents(store)
    if "batch" in name:
        return False
    if not isinstance(store, NodeStorage) or "num_nodes" in values:
        return True
    has_better_source = any(isinstance(values.get(source), Tensor) for source in N_KEYS)
    return name not in N_KEYS and ("node" not in name or has_better_source)


def _copy_of(value: Any) -> Any:
    """Copies the arrays and plain containers in a value, which the data set may go on to reuse.

    Tensors that need a gradient, and other objects, are not copied.
    """
    if isinstance(value, Tensor):
        return value if value.requires_grad else value.clone()
    if isinstance(value, np.ndarray):
        return value.copy()
    if type(value) in (dict, OrderedDict, defaultdict):
        copied = value.copy()  # which keeps the class, and a default factory
        copied.update({key: _copy_of(part) for key, part in value.items()})
        return copied
    if type(value) in (list, tuple):
        return type(value)(map(_copy_of, value))
    return value


def _check_is_graph(index: int, item: object) -> None:
    if not is_single_graph(item):
        remedy = "Put all of an item's values into one graph"
        if isinstance(item, Batch):
            remedy = "If it comes from a loader, pass that loader's dataset"
        raise TypeError(
            f"pack needs one Data or HeteroData per item, but item {index} is of type "
            f"{type(item).__name__}. {remedy}"
        )


def _check_ids(index: int, graph: AnyGraph, store: Any, slot: Slot, value: Any) -> None:
    """Raises if an integer that `__inc__` shifts would point into another graph of a batch."""
    key, name = slot
    if isinstance(value, Mapping):  # PyG shifts each part as if it were an attribute
        for part_name, part in value.items():
            _check_ids(index, graph, store, (key, str(part_name)), part)
    elif isinstance(value, (list, tuple)) and value and isinstance(value[0], Tensor):
        for part in value:
            _check_ids(index, graph, store, slot, part)
    # What is named like `batch` is shifted by its own largest value.
    if "batch" in name or name == "num_nodes" or not _holds_integers(value):
        return
    counts = graph.__inc__(name, value, store)
    # An increment of 0 means "not ids", except for the edges of a graph that has no nodes.
    are_edges = name == "edge_index" and not overrides(type(graph), "__inc__")
    if type(counts) is int and counts == 0 and not are_edges:
        return
    ids, counts = _as_array(value), _as_array(counts)
    is_outside = ((ids < 0) | (ids >= counts)) & ((counts > 0) | are_edges)
    if is_outside.any():
        bad_id, count = (array[is_outside][0] for array in np.broadcast_arrays(ids, counts))
        raise ValueError(
            f"pack found {bad_id} in {slot_name(slot)} of item {index}, whose ids must be at least "
            f"0 and below {count}. In a batch it would point into another graph. Count ids from 0, "
            "or set num_nodes. If these are not ids, give them a name without 'index', or an "
            "__inc__ of 0, since PyG would shift them"
        )


def _holds_integers(value: object) -> bool:
    if not isinstance(value, Tensor):
        return type(value) is int
    is_dense = value.layout is torch.strided and not (value.is_nested or value.is_quantized)
    return is_dense and not (value.is_floating_point() or value.is_complex()) and value.numel() > 0


def _as_array(value: Any) -> np.ndarray:
    if isinstance(value, (EdgeIndex, Index)):
        value = value.as_tensor()
    return value.numpy(force=True) if isinstance(value, Tensor) else np.asarray(value)
