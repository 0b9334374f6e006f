"""Takes the tensors out of a nested batch, and builds a copy of the batch around new ones.

That is how a batch of any type is moved to the device. `keep` is the option `keep_on_host`.
"""

import copy
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from .containers import ATOMS, ContainerParts, classify, split_sparse

MAX_NESTING = 100

_SKIPPED_TYPES = frozenset((*ATOMS, bool))
_ORDINARY_TENSOR_TYPES = (Tensor, torch.nn.Parameter)
_SPARSE_LAYOUTS = (
    torch.sparse_coo,
    torch.sparse_csr,
    torch.sparse_csc,
    torch.sparse_bsr,
    torch.sparse_bsc,
)

# How to rebuild one container: its id, its children, the id of the original at each position whose
# child is to be replaced, and the function that builds it from the children.
_Recipe = tuple[int, list[Any], dict[int, int], Callable[[list[Any]], Any]]
_ROOT_ID = 0  # stands for an imaginary container around the batch. No object has this id


class BatchTree:
    """A batch taken apart: its distinct leaves, and the means to build a copy around new leaves.

    The batch itself is never changed. Whatever lies under a key in `keep` is left alone.

    The constructor walks the batch depth first, and notes a recipe for each container after those
    of its children. `build` follows the recipes in that order. Objects are known by their `id`, so
    one that appears twice is moved once, and appears twice in the copy.

    Attributes:
        tensors: The ordinary dense tensors, which we move.
        movers: The objects that only their own `.to` can move, each after its path in the batch.
    """

    def __init__(self, batch: Any, keep: Collection[str] = ()) -> None:
        self.tensors: list[Tensor] = []
        self.movers: list[tuple[str, Any]] = []
        self._keep = keep
        self._path: list[Any] = []  # the keys that lead to the object being visited
        self._seen: dict[int, Any] = {}  # it holds the objects, so that no id is reused
        self._recipes: list[_Recipe] = []
        self._visit(_ROOT_ID, ((None,), [batch], operator.itemgetter(0)))

    def build(self, tensors: Sequence[Any], movers: Sequence[Any] = ()) -> Any:
        """Returns a copy of the batch, with these in place of its own leaves. Call it only once."""
        new_by_id = dict(zip(map(id, self.tensors), tensors, strict=True))
        for (_, mover), moved in zip(self.movers, movers, strict=True):
            new_by_id[id(mover)] = moved
        for container_id, children, replaced, make in self._recipes:
            for position in replaced:
                children[position] = new_by_id[replaced[position]]
            new_by_id[container_id] = make(children)
        return new_by_id[_ROOT_ID]

    def _visit(self, container_id: int, parts: ContainerParts) -> None:
        """Collects the leaves below one container, and then notes its recipe."""
        keys, children, make = parts
        seen, keep = self._seen, self._keep
        replaced = {}
        for position, (child, child_id) in enumerate(zip(children, map(id, children), strict=True)):
            cls = type(child)
            if cls in _SKIPPED_TYPES or (keep and keys[position] in keep):
                continue
            if child_id not in seen:
                if cls in _ORDINARY_TENSOR_TYPES and is_dense(child):
                    self.tensors.append(child)
                elif not self._enter(keys[position], child):
                    continue
                seen[child_id] = child
            replaced[position] = child_id
        self._recipes.append((container_id, children, replaced, make))

    def _enter(self, key: Any, obj: Any) -> bool:
        """Notes `obj` as a mover or visits its children. Returns False if it stays as it is."""
        split, moves_itself = classify(type(obj))
        if type(obj) is Tensor and obj.layout in _SPARSE_LAYOUTS and not obj.requires_grad:
            split, moves_itself = split_sparse, False
        self._path.append(key)
        if moves_itself:
            self.movers.append((self._path_as_text(), obj))
        elif split is not None:
            if len(self._path) > MAX_NESTING:
                raise ValueError(
                    f"The batch contains itself or is nested more than {MAX_NESTING} levels deep, "
                    f"at {self._path_as_text()}"
                )
            self._visit(id(obj), split(obj))
        self._path.pop()
        return moves_itself or split is not None

    def _path_as_text(self) -> str:
        """Returns the place being visited for a message, such as `batch['x'][0]`."""
        return "batch" + "".join(f"[{key!r}]" for key in self._path if key is not None)


def is_dense(tensor: Tensor) -> bool:
    """Returns whether `tensor` is a strided array: not sparse, quantized or nested."""
    return tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested)


def dense_parts_of(tensor: Tensor) -> list[Tensor]:
    """Returns dense tensors that cover the memory of any tensor.

    `record_stream` accepts only dense ones.
    """
    tensor = torch.func.debug_unwrap(tensor)  # the wrappers of `vmap` and `grad` have no memory
    if tensor.layout in _SPARSE_LAYOUTS:
        _, parts, _ = split_sparse(tensor.detach())
        return parts
    if hasattr(tensor, "__tensor_flatten__"):  # a subclass that keeps its tensors as attributes
        return BatchTree(vars(tensor)).tensors
    if is_dense(tensor):
        return [tensor]
    raw_bytes = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    return [raw_bytes.set_(tensor.untyped_storage())]


def tensors_in(obj: Any) -> list[Tensor]:
    """Returns the distinct tensors in `obj`, even inside objects that have their own `.to`.

    The transfer needs them to tell when such an object can be moved, and which memory the result of
    the user's code occupies.
    """
    seen = {}
    pending = [obj]
    while pending:
        current = pending.pop()
        if id(current) in seen:
            continue
        seen[id(current)] = current
        split = None if isinstance(current, Tensor) else classify(type(current)).split
        if split is not None:
            _, children, _ = split(current)
            pending += children
    return [found for found in seen.values() if isinstance(found, Tensor)]


def copy_containers(obj: Any, memo: dict[int, Any] | None = None) -> Any:
    """Returns a copy of `obj` with containers of its own, but the same tensors.

    A `.to` that works in place can be called on it without changing `obj`. `memo` is for the
    recursion: it maps the id of each container met so far to that container and its copy.
    """
    if memo is None:
        memo = {}
    if isinstance(obj, torch.nn.Module):  # its `.to` edits the parameters themselves
        return copy.deepcopy(obj)
    split = None if isinstance(obj, Tensor) else classify(type(obj)).split
    if split is None:
        return obj
    if id(obj) not in memo:
        memo[id(obj)] = (obj, obj)  # a child's reference back to `obj` stays as it is
        _, children, make = split(obj)
        memo[id(obj)] = (obj, make([copy_containers(child, memo) for child in children]))
    _, clone = memo[id(obj)]
    return clone
