"""Carries the caller's per-thread settings over to the background thread."""

import contextvars
from collections.abc import Callable
from contextlib import ExitStack
from typing import TypeVar

import torch

from .transfer import Transfer

T = TypeVar("T")


class ThreadModes:
    """Grad mode, inference mode, autocast, stream and context variables, as they are now."""

    def __init__(self, transfer: Transfer) -> None:
        self._context = contextvars.copy_context()
        self._grad = torch.is_grad_enabled()
        self._inference = torch.is_inference_mode_enabled()
        self._autocast = {
            kind: torch.get_autocast_dtype(kind)
            for kind in {"cpu", transfer.device.type}
            if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        }
        self._stream = transfer.current_stream_context()

    def run(self, code: Callable[[], T]) -> T:
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(self._inference))
            stack.enter_context(torch.set_grad_enabled(self._grad))
            for kind, dtype in self._autocast.items():
                stack.enter_context(torch.autocast(kind, dtype))
            stack.enter_context(self._stream())
            return self._context.run(code)
