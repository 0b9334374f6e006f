"""Copies host tensors to the device through pinned memory, without blocking.

All copies are queued on the current stream.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

# Tensors of up to this many bytes are packed into one buffer and sent in one copy. Larger ones go
# alone, since a copy of their own costs less than being copied once more on the device.
MAX_PACKED_BYTES = 64 * 1024


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Copies `tensor` into pinned memory, and queues a copy from there to `device`."""
    # Unlike `pin_memory()`, this closes the gaps of a strided view and accepts expanded tensors.
    pinned = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
    return pinned.to(device, non_blocking=True)


def upload_all(
    tensors: Sequence[Tensor], device: torch.device, hold: Callable[[Tensor], object] | None
) -> tuple[list[Tensor], list[Tensor]]:
    """Queues copies to `device` of those `tensors` that are on the host.

    A tensor that requires grad is not copied: the optimiser changes it between now and its step.

    Args:
        tensors: Dense tensors on any device.
        device: Where they go.
        hold: Keeps a tensor alive until its copy is done. Given this, a large tensor that is
            already pinned is sent from where it lies.

    Returns:
        `tensors` with the copies in place of their originals, and the copies alone, on which to
        call `record_stream`. Each has a storage of its own.
    """
    moved = list(tensors)
    small_by_dtype: dict[torch.dtype, list[int]] = defaultdict(list)
    for index, tensor in enumerate(tensors):
        if not tensor.is_cpu or tensor.requires_grad:
            continue
        if tensor.nbytes <= MAX_PACKED_BYTES:
            small_by_dtype[tensor.dtype].append(index)
            continue
        if hold is not None and tensor.is_contiguous() and tensor.is_pinned():
            hold(tensor)
            moved[index] = tensor.to(device, non_blocking=True)
        else:
            moved[index] = upload(tensor, device)

    for indices in small_by_dtype.values():
        copies = _upload_together([tensors[index] for index in indices], device)
        for index, copy in zip(indices, copies, strict=True):
            moved[index] = copy
    return moved, [new for old, new in zip(tensors, moved, strict=True) if new is not old]


def _upload_together(tensors: list[Tensor], device: torch.device) -> list[Tensor]:
    """Sends tensors of one dtype to `device` in a single copy."""
    if len(tensors) == 1:
        return [upload(tensors[0].contiguous(), device)]
    flat = [tensor if tensor.ndim == 1 else tensor.flatten() for tensor in tensors]
    length = sum([tensor.shape[0] for tensor in flat])
    pinned = torch.empty(length, dtype=flat[0].dtype, device="cpu", pin_memory=True)
    joined = torch.cat(flat, out=pinned).to(device, non_blocking=True)
    return split_copy(joined, [tensor.shape for tensor in tensors])


class PinnedBlocks:
    """Pinned memory for tensors that a kernel writes by address, laid out as they will be sent.

    As in `upload_all`, the small tensors of a dtype share a block, and a large one has its own.
    """

    def __init__(self, shapes: Sequence[Sequence[int]], dtypes: Sequence[torch.dtype]) -> None:
        self._shapes, self.addresses = shapes, [0] * len(shapes)
        sizes = [math.prod(s) * dtype.itemsize for s, dtype in zip(shapes, dtypes, strict=True)]
        self.nbytes = sum(sizes)
        members: dict[object, list[int]] = defaultdict(list)
        for index, size in enumerate(sizes):
            members[dtypes[index] if size <= MAX_PACKED_BYTES else index].append(index)
        self._blocks = []
        for indices in members.values():
            shape, dtype = shapes[indices[0]], dtypes[indices[0]]
            if len(indices) > 1:
                shape = [sum([sizes[index] for index in indices]) // dtype.itemsize]
            block = torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)
            self._blocks.append((block, indices))
            address = block.data_ptr()
            for index in indices:
                self.addresses[index], address = address, address + sizes[index]

    def upload(self, device: torch.device) -> list[Tensor]:
        """Queues the copies, and returns the tensors. Each has a storage of its own."""
        copies: dict[int, Tensor] = {}
        for block, indices in self._blocks:
            sent = block.to(device, non_blocking=True)
            shapes = [self._shapes[index] for index in indices]
            parts = split_copy(sent, shapes) if len(indices) > 1 else [sent]
            copies.update(zip(indices, parts, strict=True))
        return [copies[index] for index in range(len(copies))]


def split_copy(joined: Tensor, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    """Copies the consecutive parts of a flat tensor into new tensors, with a single operator.

    Views would be cheaper. But `resize_` on one would overwrite the next, and keeping or saving one
    would keep or save them all.
    """
    parts, sizes, targets = [], [], []
    for shape in shapes:
        part = joined.new_empty(shape)
        parts.append(part)
        if size := math.prod(shape):
            sizes.append(size)
            targets.append(part if part.ndim == 1 else part.view(-1))
    if targets:
        torch.split_with_sizes_copy(joined, sizes, out=targets)
    return parts
