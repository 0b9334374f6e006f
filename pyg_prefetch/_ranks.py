"""Finds this process's place in a distributed job."""

import multiprocessing
import os

import torch
import torch.distributed as dist


def rank() -> int:
    """This process's rank, or 0 if torch.distributed is not in use."""
    return dist.get_rank() if dist.is_available() and dist.is_initialized() else 0


def world_size() -> int:
    """Returns the number of ranks in the job, or 1 if it is not distributed."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_world_size()
    # Lightning sets this variable before torch.distributed is initialised.
    variable = os.environ.get("WORLD_SIZE", "")
    if not variable.isdecimal():  # scripts set -1 for "not distributed"
        return 1
    return max(1, int(variable))


def is_one_of_several() -> bool:
    """Whether this process is a rank of a job, or a child such as `mp.spawn` starts."""
    return world_size() > 1 or multiprocessing.parent_process() is not None


def local_ranks(device: torch.device) -> int:
    """Returns how many ranks share this machine, so that each starts threads for its share of it.

    torchrun says so in LOCAL_WORLD_SIZE. Without it, we assume that each rank has a GPU of its
    own, or, on the CPU, that all ranks are on this machine.
    """
    variable = os.environ.get("LOCAL_WORLD_SIZE")
    if variable:
        if not variable.isdecimal() or int(variable) == 0:
            raise ValueError(f"LOCAL_WORLD_SIZE must be a positive integer, got {variable!r}")
        return int(variable)
    ranks = world_size()
    device_module = getattr(torch, device.type, None)
    device_count = getattr(device_module, "device_count", None)
    if ranks == 1 or device.type == "cpu" or device_count is None:
        return ranks
    return min(ranks, int(device_count()))
