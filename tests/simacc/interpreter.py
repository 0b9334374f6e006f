"""Makes a launch in Triton's interpreter count as a kernel on the simulator's current stream.

Left alone, the interpreter copies every argument to the host and back, which synchronises and
hides races. `TRITON_INTERPRET=1` must be set before Triton is imported.
"""

import collections
import contextlib
import ctypes
import functools
import sys
import threading
from unittest import mock

import torch
from triton.runtime import interpreter

from .native import library

_lock = threading.Lock()  # the interpreter keeps its state in globals
_patched_modules = {}  # those in which the current launch has patched Triton's language


def _host_alias(tensor):
    """Returns a host tensor on the same memory as `tensor`. It keeps nothing alive."""
    storage = tensor.untyped_storage()
    raw = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
    flat = torch.frombuffer(raw, dtype=tensor.dtype)
    return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _has_elements(arg):
    return torch.is_tensor(arg) and arg.numel() > 0


def _before(executor, args, kwargs):
    """Runs before a launch: checks its tensors, reports a read of each, and gives host aliases."""
    assert not any(map(torch.is_tensor, kwargs.values())), "pass tensors by position"
    (device,) = {arg.device for arg in args if _has_elements(arg) and not arg.is_cpu}
    assert library().sim_current_device() == device.index, "Triton uses the current device"
    for arg in args:
        if _has_elements(arg) and arg.is_cpu:
            assert arg.is_pinned(), "a kernel cannot read pageable memory"
            # torch cannot trace this copy to its pinned block, just as it cannot a kernel's read.
            _host_alias(arg).flatten().view(torch.uint8)[1:].to(device, non_blocking=True)
    # Cloning is the read. The clones also show afterwards what the kernel has written.
    executor.clones = [a.clone() if _has_elements(a) and not a.is_cpu else None for a in args]
    return [_host_alias(arg) if _has_elements(arg) else arg for arg in args], kwargs


def _after(executor, args, aliases, *_):
    """Runs after a launch: reports a write on the current stream to each tensor that changed."""
    for arg, alias, clone in zip(args, aliases, executor.clones, strict=True):
        if clone is not None and not torch.equal(alias, _host_alias(clone)):
            arg.copy_(arg.clone())
    executor.clones = None


@functools.cache
def install():
    """Patches Triton's interpreter for the rest of the process."""
    owner, method = interpreter.InterpretedFunction, "run"
    if not hasattr(owner, method):  # Triton 3.3, which comes with the oldest torch
        owner, method = interpreter.GridExecutor, "__call__"
    run, patch_language = getattr(owner, method), interpreter._patch_lang

    def patch_language_once(function):
        # For speed: the interpreter would patch it again for every call inside a kernel.
        if function.__module__ not in _patched_modules:
            _patched_modules[function.__module__] = patch_language(function)
        return _patched_modules[function.__module__]

    def launch(*args, **kwargs):
        # Benchmarks count calls with a profiler, and on a GPU none of the interpreter's are made.
        profiler = sys.getprofile()
        sys.setprofile(None)
        try:
            with _lock:
                _patched_modules.clear()
                return run(*args, **kwargs)
        finally:
            sys.setprofile(profiler)

    interpreter.GridExecutor._init_args_hst = _before
    interpreter.GridExecutor._restore_args_dev = _after
    interpreter._patch_lang = patch_language_once
    setattr(owner, method, launch)


@contextlib.contextmanager
def reversed_programs():
    """Runs the programs of each launch from last to first, since a GPU promises no order.

    Yields a dict that gets, for each kernel's name, the most programs that one launch has had.
    """
    builder, executor = interpreter.InterpreterBuilder, interpreter.GridExecutor
    set_program, execute = builder.set_grid_idx, executor.__call__
    most_programs = collections.defaultdict(int)

    def set_mirrored_program(self, x, y, z):
        set_program(self, self.grid_dim[0] - 1 - x, y, z)

    def count_and_execute(self, *args, **kwargs):
        name = self.fn.__name__
        most_programs[name] = max(most_programs[name], self.grid[0])
        return execute(self, *args, **kwargs)

    with (
        mock.patch.object(builder, "set_grid_idx", set_mirrored_program),
        mock.patch.object(executor, "__call__", count_and_execute),
    ):
        yield most_programs
