"""Carries the caller's per-thread settings over to the background thread."""

import contextvars
from collections.abc import Callable
from contextlib import ExitStack
from typing import TypeVar

import torch

from .transfer import Transfer

T = TypeVar("T")


class ThreadModes:
    """A record of the settings that torch and Python keep per thread, as they are at creation.

    They are grad mode, inference mode, autocast, the current stream and context variables. With
    them, the user's code behaves on the background thread as it would on the caller's.
    """

    def __init__(self, transfer: Transfer) -> None:
        self._context = contextvars.copy_context()
        self._is_grad_enabled = torch.is_grad_enabled()
        self._is_inference = torch.is_inference_mode_enabled()
        self._autocast_dtypes = {
            device_type: torch.get_autocast_dtype(device_type)
            for device_type in {"cpu", transfer.device.type}
            if torch.amp.is_autocast_available(device_type)
            and torch.is_autocast_enabled(device_type)
        }
        self._stream_context = transfer.current_stream_context()

    def run(self, code: Callable[[], T]) -> T:
        """Calls `code` on this thread, under the recorded settings."""
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(self._is_inference))
            stack.enter_context(torch.set_grad_enabled(self._is_grad_enabled))
            for device_type, dtype in self._autocast_dtypes.items():
                stack.enter_context(torch.autocast(device_type, dtype))
            stack.enter_context(self._stream_context())
            return self._context.run(code)
