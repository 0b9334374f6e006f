"""Copies host tensors to the device through pinned memory, without blocking.

All copies are queued on the current stream.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor

# Tensors of up to this many bytes are packed into one buffer and sent in one copy. Larger ones go
# alone, since keeping one packed tensor keeps the whole buffer alive.
MAX_PACKED_BYTES = 64 * 1024
_PACK_ALIGNMENT = 16  # bytes. torch.compile copies any input that is less aligned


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
        `tensors` with the copies in place of their originals, and one tensor for each new
        allocation on the device, on which to call `record_stream`.
    """
    moved = list(tensors)
    owners = []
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
        owners.append(moved[index])

    # Each dtype gets its own buffer, because `torch.save` refuses a storage with several dtypes.
    for dtype, indices in small_by_dtype.items():
        host, offsets = _pack_into_one([tensors[index] for index in indices], dtype)
        buffer = host.to(device, non_blocking=True)
        storage = buffer.untyped_storage()
        for index, offset in zip(indices, offsets, strict=True):
            # These are not views of `buffer`. Views share a version counter, so editing one in
            # place would break the backward pass through another.
            piece = buffer.new_empty(0)
            moved[index] = piece.set_(storage, offset, tensors[index].shape)  # type: ignore[call-overload]
        owners.append(buffer)
    return moved, owners


@cache
def _zeros(count: int, dtype: torch.dtype) -> Tensor:
    """Returns a shared host tensor of zeros, which fills a gap between packed tensors."""
    return torch.zeros(count, dtype=dtype, device="cpu")


def _pack_into_one(tensors: list[Tensor], dtype: torch.dtype) -> tuple[Tensor, list[int]]:
    """Joins `tensors` in one pinned buffer, each at an aligned offset, with a single operator.

    Returns the buffer, and the offset of each tensor in elements.
    """
    # The lists grow by `+=`, which unlike `append` is not a call.
    pieces: list[Tensor] = []
    offsets: list[int] = []
    length = 0
    for tensor in tensors:
        offsets += [length]
        pieces += [tensor if tensor.ndim == 1 else tensor.flatten()]
        gap_bytes = -tensor.nbytes % _PACK_ALIGNMENT
        if gap_bytes:
            pieces += [_zeros(gap_bytes // dtype.itemsize, dtype)]
        length += (tensor.nbytes + gap_bytes) // dtype.itemsize
    buffer = torch.empty(length, dtype=dtype, device="cpu", pin_memory=True)
    return torch.cat(pieces, out=buffer), offsets
