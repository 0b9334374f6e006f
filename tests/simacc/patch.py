"""Points `torch.cuda` or `torch.xpu` at the simulator.

Only the primitives are replaced: `stream()`, `device()`, `current_stream()`, `set_stream()`,
`set_device()` and `synchronize()` stay torch's own Python code.
"""

import importlib
from types import SimpleNamespace

import torch

from . import addresses
from .memory import live_bytes
from .native import DEVICE_COUNT, library, load

TOTAL_MEMORY = 16 << 30


def install(device_type="cuda"):
    """Installs the simulator and returns `torch.cuda` or `torch.xpu`.

    Call it once per process, before the first backward pass. It cannot be undone. If it raises
    `Unavailable`, torch is left as it was.
    """
    if device_type not in ("cuda", "xpu"):
        raise RuntimeError(f"install() takes 'cuda' or 'xpu', not {device_type!r}")
    native = load()
    importlib.import_module("torch._dynamo")  # Its import fails once torch is patched.
    native.sim_install(device_type == "xpu")
    module = getattr(torch, device_type)
    module._initialized = True
    for name, function in bindings(device_type).items():
        setattr(torch._C, f"_{device_type}_{name}", function)
    for name, value in module_attributes(device_type).items():
        setattr(module, name, value)
    addresses.install()
    return module


def exchange_device(index):
    """Makes a device current and returns the previous one. A negative index changes nothing."""
    if index < 0:
        return -1
    previous = library().sim_current_device()
    torch._C._accelerator_setDeviceIndex(index)
    return previous


def bindings(device_type):
    """Returns the `torch._C._<device_type>_*` functions that a CPU-only build lacks."""
    native = library()
    device_type_code = torch.Stream(torch.device(device_type, 0)).device_type

    def set_device(index):
        if index < 0:
            return
        previous = exchange_device(index)
        # CUDA 12 opens a context on the device it switches to.
        if device_type == "cuda" and previous != index:
            native.sim_touch_device(index)

    def get_stream(index):
        stream = torch._C._accelerator_getStream(index)
        return stream.stream_id, stream.device_index, stream.device_type

    def set_stream(**ids):
        set_device(ids["device_index"])
        torch._C._accelerator_setStream(torch.Stream(**ids))

    def synchronize(index=None):
        if index is None:
            index = native.sim_current_device()
        torch._C._accelerator_synchronizeDevice(index)

    return {
        "getDevice": lambda: native.sim_current_device(),
        "setDevice": set_device,
        "getDeviceCount": lambda: DEVICE_COUNT,
        "getCurrentStream": get_stream,
        "getDefaultStream": lambda index: (0, index, device_type_code),
        "setStream": set_stream,
        "synchronize": synchronize,
        "emptyCache": lambda: None,
        "getAllocatorBackend": lambda: "native",
    }


def module_attributes(device_type):
    """Returns the members of `torch.<device_type>` that would otherwise need a driver."""
    return {
        "Stream": stream_class(device_type),
        "Event": event_class(device_type),
        "_exchange_device": exchange_device,
        "_maybe_exchange_device": exchange_device,
        "_is_in_bad_fork": lambda: library().sim_in_bad_fork(),
        "is_available": lambda: True,
        "device_count": lambda: DEVICE_COUNT,
        "manual_seed": lambda seed: None,
        "manual_seed_all": lambda seed: None,
        "is_current_stream_capturing": lambda: False,
        "get_device_properties": get_device_properties,
        "mem_get_info": mem_get_info,
        "memory_allocated": memory_in_use,
        "memory_reserved": memory_in_use,  # `mem_get_info` counts cached blocks as free
    }


def get_device_properties(device=None):
    """Describes a simulated device as a GPU of compute capability 8.0."""
    return SimpleNamespace(
        name="simacc", total_memory=TOTAL_MEMORY, has_fp64=True, major=8, minor=0
    )


def mem_get_info(device=None):
    """Returns the free and the total bytes of device memory."""
    return TOTAL_MEMORY - live_bytes()["device"], TOTAL_MEMORY


def memory_in_use(device=None):
    """Returns the bytes of device memory that tensors take."""
    return live_bytes()["device"]


def stream_class(device_type):
    """Returns a replacement for `torch.<device_type>.Stream`, built on `torch.Stream`."""
    module = getattr(torch, device_type)

    class Stream(torch.Stream):
        def __new__(cls, device=None, priority=0, **ids):
            if ids:
                return super().__new__(cls, **ids)
            index = module._get_device_index(device, optional=True)
            return super().__new__(cls, torch.device(device_type, index), priority=priority)

        def wait_event(self, event):
            event.wait(self)

        def wait_stream(self, stream):
            self.wait_event(stream.record_event())

        def record_event(self, event=None):
            event = module.Event() if event is None else event
            event.record(self)
            return event

    return Stream


def event_class(device_type):
    """Returns a replacement for `torch.<device_type>.Event`, built on `torch.Event`."""
    module = getattr(torch, device_type)

    class Event(torch.Event):
        def __new__(cls, enable_timing=False):
            return super().__new__(cls, device_type, enable_timing=enable_timing)

        def record(self, stream=None):
            super().record(module.current_stream() if stream is None else stream)

        def wait(self, stream=None):
            super().wait(module.current_stream() if stream is None else stream)

    # Only CUDA's event takes these arguments. XPU's must reject them, as the real one does.
    class CudaEvent(Event):
        def __new__(cls, enable_timing=False, blocking=False, interprocess=False):
            return super().__new__(cls, enable_timing)

    return CudaEvent if device_type == "cuda" else Event
