"""Makes a launch in Triton's interpreter count as a kernel on the simulator's current stream.

Left alone, the interpreter copies every argument to the host and back, which synchronises and
hides races. `TRITON_INTERPRET=1` must be set before Triton is imported.
"""

import ctypes
import functools
import sys
import threading

import torch
from triton.runtime import interpreter

from .native import library

_lock = threading.Lock()  # the interpreter keeps its state in globals
_patched = {}


def _alias(tensor):
    """A host tensor on the same memory, which keeps nothing alive."""
    storage = tensor.untyped_storage()
    raw = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
    flat = torch.frombuffer(raw, dtype=tensor.dtype)
    return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _is_array(arg):
    return torch.is_tensor(arg) and arg.numel() > 0


def _before(self, args, kwargs):
    assert not any(map(torch.is_tensor, kwargs.values())), "pass tensors by position"
    (device,) = {arg.device for arg in args if _is_array(arg) and not arg.is_cpu}
    assert library().sim_current_device() == device.index, "Triton uses the current device"
    for arg in args:
        if _is_array(arg) and arg.is_cpu:
            assert arg.is_pinned(), "a kernel cannot read pageable memory"
            # A read that torch cannot trace to its block, as it cannot a kernel's.
            _alias(arg).flatten().view(torch.uint8)[1:].to(device, non_blocking=True)
    self.before = [arg.clone() if _is_array(arg) and not arg.is_cpu else None for arg in args]
    return [_alias(arg) if _is_array(arg) else arg for arg in args], kwargs


def _after(self, args, aliases, *_):
    for arg, alias, old in zip(args, aliases, self.before, strict=True):
        if old is not None and not torch.equal(alias, _alias(old)):
            arg.copy_(arg.clone())  # a write on this stream
    self.before = None


@functools.cache
def install():
    entry = interpreter.InterpretedFunction, "run"
    if not hasattr(*entry):  # Triton 3.3, which comes with the oldest torch
        entry = interpreter.GridExecutor, "__call__"
    run, patch = getattr(*entry), interpreter._patch_lang

    def patch_once(function):
        """The interpreter would patch the language again for every call inside a kernel."""
        if function.__module__ not in _patched:
            _patched[function.__module__] = patch(function)
        return _patched[function.__module__]

    def launch(*args, **kwargs):
        counter = sys.getprofile()  # on a GPU none of these calls are made
        sys.setprofile(None)
        try:
            with _lock:
                _patched.clear()
                return run(*args, **kwargs)
        finally:
            sys.setprofile(counter)

    interpreter.GridExecutor._init_args_hst = _before
    interpreter.GridExecutor._restore_args_dev = _after
    interpreter._patch_lang = patch_once
    setattr(*entry, launch)
