"""Points `torch.cuda` or `torch.xpu` at the simulator.

Only the primitives are replaced: `stream()`, `device()`, `current_stream()`, `set_stream()`,
`set_device()` and `synchronize()` stay torch's own Python code.
"""

import importlib
from types import SimpleNamespace

import torch

from .memory import live_bytes
from .native import DEVICE_COUNT, library, load

TOTAL_MEMORY = 16 << 30


def install(kind="cuda"):
    """Installs the simulator and returns `torch.cuda` or `torch.xpu`.

    Call it once per process, before the first backward pass. It cannot be undone. If it raises
    `Unavailable`, torch is left as it was.
    """
    if kind not in ("cuda", "xpu"):
        raise RuntimeError(f"install() takes 'cuda' or 'xpu', not {kind!r}")
    native = load()
    importlib.import_module("torch._dynamo")  # Its import fails once torch is patched.
    native.sim_install(kind == "xpu")
    module = getattr(torch, kind)
    module._initialized = True
    for name, function in bindings(kind).items():
        setattr(torch._C, f"_{kind}_{name}", function)
    for name, value in module_attributes(kind).items():
        setattr(module, name, value)
    return module


def exchange_device(index):
    if index < 0:
        return -1
    previous = library().sim_current_device()
    torch._C._accelerator_setDeviceIndex(index)
    return previous


def bindings(kind):
    """Returns the `torch._C._<kind>_*` functions that a CPU-only build lacks."""
    native = library()
    device_type = torch.Stream(torch.device(kind, 0)).device_type

    def set_device(index):
        if index < 0:
            return
        previous = exchange_device(index)
        # CUDA 12 opens a context on the device it switches to.
        if kind == "cuda" and previous != index:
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
        "getDefaultStream": lambda index: (0, index, device_type),
        "setStream": set_stream,
        "synchronize": synchronize,
        "emptyCache": lambda: None,
    }


def module_attributes(kind):
    """Returns the members of `torch.<kind>` that would otherwise need a driver."""
    return {
        "Stream": stream_class(kind),
        "Event": event_class(kind),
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
    }


def get_device_properties(device=None):
    return SimpleNamespace(
        name="simacc", total_memory=TOTAL_MEMORY, has_fp64=True, major=8, minor=0
    )


def mem_get_info(device=None):
    return TOTAL_MEMORY - live_bytes()["device"], TOTAL_MEMORY


def stream_class(kind):
    module = getattr(torch, kind)

    class Stream(torch.Stream):
        def __new__(cls, device=None, priority=0, **ids):
            if ids:
                return super().__new__(cls, **ids)
            index = module._get_device_index(device, optional=True)
            return super().__new__(cls, torch.device(kind, index), priority=priority)

        def wait_event(self, event):
            event.wait(self)

        def wait_stream(self, stream):
            self.wait_event(stream.record_event())

        def record_event(self, event=None):
            event = module.Event() if event is None else event
            event.record(self)
            return event

    return Stream


def event_class(kind):
    module = getattr(torch, kind)

    class Event(torch.Event):
        def __new__(cls, enable_timing=False):
            return super().__new__(cls, kind, enable_timing=enable_timing)

        def record(self, stream=None):
            super().record(module.current_stream() if stream is None else stream)

        def wait(self, stream=None):
            super().wait(module.current_stream() if stream is None else stream)

    # Only CUDA's event takes these arguments. XPU's must reject them, as the real one does.
    class CudaEvent(Event):
        def __new__(cls, enable_timing=False, blocking=False, interprocess=False):
            return super().__new__(cls, enable_timing)

    return CudaEvent if kind == "cuda" else Event
