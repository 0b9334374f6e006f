"""Two simulated CUDA or XPU devices for CPU-only builds of torch. See README.md."""

from .build import Unavailable
from .memory import live_bytes, memory_limit, peak_bytes
from .patch import install
from .report import Report, watch

__all__ = ["Report", "Unavailable", "install", "live_bytes", "memory_limit", "peak_bytes", "watch"]
