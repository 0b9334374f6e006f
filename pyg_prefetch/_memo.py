"""Keeping a value between epochs, and noticing when what it was made from has changed.

The inputs of a value are described by a stamp, which is anything that compares equal while they
stay the same. Settings are their own stamps. Arrays and other objects have a `fingerprint`, which
is quick, and a `content_hash`, which misses nothing.
"""

import hashlib
import weakref
from collections.abc import Callable
from typing import TypeVar, cast

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ._internals import version

T = TypeVar("T")

_PLAIN_TENSORS = (Tensor, torch.nn.Parameter)


class Memos:
    """Values by name, each kept with the stamp of what it was made from."""

    def __init__(self) -> None:
        self._entries: dict[str, tuple[object, object]] = {}

    def get(self, name: str, stamp: object, make: Callable[[], T]) -> T:
        """The value that is kept under `name`. It is made first, if the stamp is a new one."""
        entry = self._entries.get(name)
        if entry is None or entry[0] != stamp:
            # The old value goes first, since it may hold the memory that the new one needs.
            entry = None
            self.drop(name)
            entry = stamp, make()
            self._entries[name] = entry
        return cast(T, entry[1])

    def drop(self, name: str) -> None:
        self._entries.pop(name, None)

    def clear(self) -> None:
        self._entries = {}


_memos_by_owner = WeakIdKeyDictionary()  # by identity, so that an owner may be a tensor


def memos_of(owner: object) -> Memos:
    """The memos that last as long as `owner`. They are kept outside it, as it may be the user's.

    No value or stamp in them may refer to `owner`, or it would never be freed.
    """
    return cast(Memos, _memos_by_owner.setdefault(owner, Memos()))


def fingerprint(*values: object, with_edits: bool = True) -> list[object]:
    """A stamp that is equal for the very same objects, if no array among them has changed.

    It sees a tensor's address and shape. `with_edits`, it also sees the in-place edits that torch
    counts, and a new storage at the old address. It reads no element, and does not keep arrays or
    instances of ordinary classes alive.
    """
    marks: list[object] = []
    for value in values:
        # The id comes first, so that two objects are never compared with `==`. The reference
        # tells an object from a later one with the same id.
        marks += id(value), weakref.ref(value) if type(value).__weakrefoffset__ else value
        if isinstance(value, Tensor):
            if with_edits:
                marks.append(version(value))
            if value.is_nested:
                continue
            marks += value.shape, value.requires_grad
            if type(value) in _PLAIN_TENSORS and value.layout is torch.strided:
                marks += value.data_ptr(), value.stride()
                if with_edits:
                    marks.append(weakref.ref(value.untyped_storage()))
        elif isinstance(value, np.ndarray):
            marks.append(value.shape)
    return marks


def content_hash(*values: Tensor | str) -> str:
    """A short text that differs if any of the values does. Files hold it, so it must stay."""
    digest = hashlib.sha256()
    for value in values:
        if isinstance(value, str):
            digest.update(value.encode())
        elif value.numel():
            # Not `view(-1)`, which keeps the stride of a single element.
            flat = value.detach().cpu().contiguous().as_strided((value.numel(),), (1,))
            digest.update(np.from_dlpack(flat.view(torch.uint8)).data)
    return digest.hexdigest()[:16]
