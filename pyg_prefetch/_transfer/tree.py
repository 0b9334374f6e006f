"""Takes the tensors out of a nested batch and puts new ones back."""

import copy
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from .containers import ATOMS, Parts, classify, split_sparse

MAX_NESTING = 100

_ATOMS = frozenset((*ATOMS, bool))
_PLAIN = (Tensor, torch.nn.Parameter)
_SPARSE = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)


class Tree:
    """A batch as its distinct leaves plus the means to build, once, a copy around new leaves.

    The leaves are `tensors`, which are dense and plain, and `movers`, which only their own `.to`
    can move. The batch itself is never changed. What lies under a key in `keep` is left alone.
    """

    def __init__(self, batch: Any, keep: Collection[str] = ()) -> None:
        self.tensors: list[Tensor] = []
        self.movers: list[tuple[str, Any]] = []  # with their paths
        self._keep = keep
        self._path: list[Any] = []
        # Objects are known by their ids, and held so that no id is reused.
        self._seen: dict[int, Any] = {}
        self._steps: list[tuple[int, list[Any], dict[int, int], Callable[[list[Any]], Any]]] = []
        self._visit(0, ((None,), [batch], operator.itemgetter(0)))

    def build(self, tensors: Sequence[Any], movers: Sequence[Any] = ()) -> Any:
        new = dict(zip(map(id, self.tensors), tensors, strict=True))
        for (_, mover), moved in zip(self.movers, movers, strict=True):
            new[id(mover)] = moved
        for identity, children, changed, make in self._steps:
            for i in changed:
                children[i] = new[changed[i]]
            new[identity] = make(children)
        return new[0]

    def _visit(self, identity: int, parts: Parts) -> None:
        keys, children, make = parts
        seen, keep, changed = self._seen, self._keep, {}
        for i, (child, own) in enumerate(zip(children, map(id, children), strict=True)):
            cls = type(child)
            if cls in _ATOMS or (keep and keys[i] in keep):
                continue
            if own not in seen:
                if cls in _PLAIN and is_dense(child):
                    self.tensors.append(child)
                elif not self._enter(keys[i], child):
                    continue
                seen[own] = child
            changed[i] = own
        self._steps.append((identity, children, changed, make))

    def _enter(self, key: Any, obj: Any) -> bool:
        split, moves_itself = classify(type(obj))
        if type(obj) is Tensor and obj.layout in _SPARSE and not obj.requires_grad:
            split, moves_itself = split_sparse, False
        self._path.append(key)
        if moves_itself:
            self.movers.append((self._where(), obj))
        elif split is not None:
            if len(self._path) > MAX_NESTING:
                raise ValueError(
                    f"The batch contains itself or is nested more than {MAX_NESTING} levels deep, "
                    f"at {self._where()}"
                )
            self._visit(id(obj), split(obj))
        self._path.pop()
        return moves_itself or split is not None

    def _where(self) -> str:
        return "batch" + "".join(f"[{key!r}]" for key in self._path if key is not None)


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested)


def storages_of(tensor: Tensor) -> list[Tensor]:
    """Dense tensors on the memory of any kind of tensor: `record_stream` accepts no others."""
    tensor = torch.func.debug_unwrap(tensor)  # from `vmap` or `grad`, which have no memory
    if tensor.layout in _SPARSE:
        return split_sparse(tensor.detach())[1]
    if hasattr(tensor, "__tensor_flatten__"):
        return Tree(vars(tensor)).tensors
    if is_dense(tensor):
        return [tensor]
    return [torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())]


def tensors_in(obj: Any) -> list[Tensor]:
    """The tensors in containers, and in objects that have their own `.to`."""
    seen, pending = {}, [obj]
    while pending:
        obj = pending.pop()
        if id(obj) not in seen:
            seen[id(obj)] = obj
            split = None if isinstance(obj, Tensor) else classify(type(obj))[0]
            pending += split(obj)[1] if split else ()
    return [obj for obj in seen.values() if isinstance(obj, Tensor)]


def detached_copy(obj: Any, memo: dict[int, Any] | None = None) -> Any:
    """A copy that shares the tensors, but that a `.to` working in place cannot harm."""
    memo = {} if memo is None else memo
    if isinstance(obj, torch.nn.Module):  # its `.to` edits the parameters themselves
        return copy.deepcopy(obj)
    split = None if isinstance(obj, Tensor) else classify(type(obj))[0]
    if split is None:
        return obj
    if id(obj) not in memo:
        memo[id(obj)] = (obj, obj)  # a reference back to a parent stays as it is
        _, children, make = split(obj)
        memo[id(obj)] = (obj, make([detached_copy(child, memo) for child in children]))
    return memo[id(obj)][1]
