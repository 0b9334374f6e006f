"""Host tensors -> pinned memory -> the device, without blocking, on the current stream."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

# One packed tensor keeps all the others alive, so only small ones are packed.
SMALL = 64 * 1024
_ALIGNMENT = 16  # Inductor copies inputs that are less aligned


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    if not (tensor.is_contiguous() and tensor.is_pinned()):
        # Unlike `pin_memory()`, this closes gaps and accepts expanded tensors.
        tensor = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
    return tensor.to(device, non_blocking=True)


def upload_all(
    tensors: Sequence[Tensor], device: torch.device
) -> tuple[list[Tensor], list[Tensor]]:
    """Returns the device copies, and one tensor for each allocation behind them."""
    moved, owners = list(tensors), []
    small: dict[torch.dtype, list[int]] = defaultdict(list)
    for i, tensor in enumerate(tensors):
        if tensor.nbytes <= SMALL:
            small[tensor.dtype].append(i)
        else:
            moved[i] = upload(tensor, device)
            owners.append(moved[i])
    if not small:
        return moved, owners

    sizes = [sum(_padded(tensors[i]) for i in group) for group in small.values()]
    pinned = torch.empty(sum(sizes), dtype=torch.uint8, device="cpu", pin_memory=True)
    # A device buffer per dtype, because `torch.save` refuses a storage with several.
    for (dtype, group), region in zip(small.items(), pinned.split(sizes), strict=True):
        host = region.view(dtype) if len(region) else torch.empty(0, dtype=dtype, device="cpu")
        offsets = _pack([tensors[i] for i in group], host)
        buffer = host.to(device, non_blocking=True)
        storage = buffer.untyped_storage()
        for i, offset in zip(group, offsets, strict=True):
            # Views would share a version counter: editing one would break another's backward.
            piece = buffer.new_empty(0)
            moved[i] = piece.set_(storage, offset, tensors[i].shape)  # type: ignore[call-overload]
        owners.append(buffer)
    return moved, owners


def _padded(tensor: Tensor) -> int:
    return tensor.nbytes + -tensor.nbytes % _ALIGNMENT


def _pack(tensors: list[Tensor], out: Tensor) -> list[int]:
    """Lays `tensors` out in `out` with one operator, and returns where each starts."""
    zeros = out.new_zeros(_ALIGNMENT)
    pieces, offsets, end = [], [], 0
    for tensor in tensors:
        offsets.append(end)
        pieces.append(tensor.flatten())
        length = _padded(tensor) // out.itemsize
        if length > tensor.numel():
            pieces.append(zeros[: length - tensor.numel()])
        end += length
    torch.cat(pieces, out=out)
    return offsets
