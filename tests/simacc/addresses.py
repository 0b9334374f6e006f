"""Makes a numba kernel fail if it is given the address of a device tensor.

Simulated device memory is host memory, so such a kernel would work here and crash on a real GPU.
`data_ptr()` of a device tensor therefore gives a marked address, which the host cannot read.
"""

import sys

import numpy as np
import torch
from numba.core.registry import CPUDispatcher

MARK = 0x5A5A << 48  # no process has memory there
OUR_MODULES = ("pyg_prefetch", "test_")  # other code, which may play the device, gets real ones
LARGEST_TABLE = 4096  # a larger array holds data, and not addresses

_upper_halves = set()  # of the marked addresses, so that a random number is not taken for one


def install():
    """Patches `Tensor.data_ptr` and the calls of numba's kernels for the rest of the process."""
    real_data_ptr, real_call = torch.Tensor.data_ptr, CPUDispatcher.__call__

    def data_ptr(tensor):
        address = real_data_ptr(tensor)
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if address and not tensor.is_cpu and caller.startswith(OUR_MODULES):
            address |= MARK
            _upper_halves.add(address >> 32)
        return address

    def call(kernel, *args, **kwargs):
        if _upper_halves and _has_device_address((*args, *kwargs.values())):
            raise RuntimeError(f"simacc: the host kernel {kernel.__name__} got a device address")
        return real_call(kernel, *args, **kwargs)

    torch.Tensor.data_ptr, CPUDispatcher.__call__ = data_ptr, call


def _has_device_address(value):
    if isinstance(value, tuple):
        return any(map(_has_device_address, value))
    if isinstance(value, int | np.integer):
        return int(value) >> 32 in _upper_halves
    if isinstance(value, np.ndarray) and value.dtype in (np.int64, np.uint64):
        is_table = value.size <= LARGEST_TABLE
        return is_table and not _upper_halves.isdisjoint((value.ravel() >> 32).tolist())
    return False
