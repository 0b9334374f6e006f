"""This process's place in a job of several."""

import multiprocessing
import os

import torch
import torch.distributed as dist


def rank() -> int:
    return dist.get_rank() if dist.is_available() and dist.is_initialized() else 0


def world_size() -> int:
    """Lightning sets the variable before torch.distributed knows."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_world_size()
    told = os.environ.get("WORLD_SIZE", "")
    return max(1, int(told)) if told.isdecimal() else 1  # scripts set -1 for "not distributed"


def is_one_of_several() -> bool:
    return world_size() > 1 or multiprocessing.parent_process() is not None


def local_ranks(device: torch.device) -> int:
    """How many ranks share this machine. Where no launcher says, each has a GPU of its own."""
    if told := os.environ.get("LOCAL_WORLD_SIZE"):
        if not (told.isdecimal() and int(told)):
            raise ValueError(f"LOCAL_WORLD_SIZE must be a positive integer, got {told!r}")
        return int(told)
    ranks, count = world_size(), getattr(getattr(torch, device.type, None), "device_count", None)
    return min(ranks, count()) if ranks > 1 and count and device.type != "cpu" else ranks
