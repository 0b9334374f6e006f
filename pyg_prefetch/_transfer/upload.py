"""Host tensors -> pinned memory -> the device, without blocking, on the current stream."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor

# One packed tensor keeps all the others alive, so only small ones are packed.
SMALL = 64 * 1024
_ALIGNMENT = 16  # Inductor copies inputs that are less aligned


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    # Unlike `pin_memory()`, this closes gaps and accepts expanded tensors.
    return torch.empty_like(tensor, pin_memory=True).copy_(tensor).to(device, non_blocking=True)


def upload_all(
    tensors: Sequence[Tensor], device: torch.device, hold: Callable[[Tensor], object] | None
) -> tuple[list[Tensor], list[Tensor]]:
    """Returns `tensors` with copies in place of those on the host, and a tensor per allocation.

    A learned tensor stays: the optimiser changes it between now and its step. One that is pinned
    already is read where it lies, if there is a way to `hold` it meanwhile.
    """
    moved, owners = list(tensors), []
    small: dict[torch.dtype, list[int]] = defaultdict(list)
    for i, tensor in enumerate(tensors):
        if not tensor.is_cpu or tensor.requires_grad:
            continue
        if tensor.nbytes <= SMALL:
            small[tensor.dtype].append(i)
            continue
        if hold is not None and tensor.is_contiguous() and tensor.is_pinned():
            hold(tensor)
            moved[i] = tensor.to(device, non_blocking=True)
        else:
            moved[i] = upload(tensor, device)
        owners.append(moved[i])
    # A buffer per dtype, because `torch.save` refuses a storage with several.
    for dtype, group in small.items():
        host, offsets = _pack([tensors[i] for i in group], dtype)
        buffer = host.to(device, non_blocking=True)
        storage = buffer.untyped_storage()
        for i, offset in zip(group, offsets, strict=True):
            # Views would share a version counter: editing one would break another's backward.
            piece = buffer.new_empty(0)
            moved[i] = piece.set_(storage, offset, tensors[i].shape)  # type: ignore[call-overload]
        owners.append(buffer)
    return moved, owners


@cache
def _zeros(count: int, dtype: torch.dtype) -> Tensor:
    return torch.zeros(count, dtype=dtype, device="cpu")


def _pack(tensors: list[Tensor], dtype: torch.dtype) -> tuple[Tensor, list[int]]:
    """Lays `tensors` out in pinned memory with one operator, and says where each starts."""
    pieces: list[Tensor] = []
    offsets: list[int] = []
    end, size = 0, dtype.itemsize
    for tensor in tensors:
        flat, gap = tensor if tensor.ndim == 1 else tensor.flatten(), -tensor.nbytes % _ALIGNMENT
        pieces += (flat, _zeros(gap // size, dtype)) if gap else (flat,)
        offsets += (end,)
        end += (tensor.nbytes + gap) // size
    out = torch.empty(end, dtype=dtype, device="cpu", pin_memory=True)
    return torch.cat(pieces, out=out), offsets
