"""Decides when a shortcut is hot enough to compile. It is host code, so the CPU compiles it for every device."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from kernelpy.backends.device import HotCall, HotShortcut
from kernelpy.errors import DeviceError
from kernelpy.runtime import devices

HOT_LAUNCHES = 500  # compiling takes some milliseconds, a tenth of what the kernel took
_BACKOFF = 16  # for calls that cannot be compiled, or that take different ways through the tests


class Tier:
    """Counts the launches that a shortcut makes in Python, and compiles it for the latest of many."""

    __slots__ = ("_call", "_on_compiled", "_parameters", "_patience", "compiled", "countdown")

    def __init__(
        self, call: HotCall, parameters: list[str], on_compiled: Callable[[HotShortcut], None], *, needs_python: bool
    ) -> None:
        self._call, self._parameters, self._on_compiled = call, parameters, on_compiled
        self.countdown = self._patience = sys.maxsize if needs_python else HOT_LAUNCHES
        self.compiled: Callable[..., bool] | None = None

    def compile(self, *arguments: Any) -> None:
        self.countdown = self._patience = _BACKOFF * self._patience
        try:
            host = devices.device("cpu")
        except DeviceError:  # a program that never asked for the CPU is not to fail for want of it
            return
        if hot := host._compile_call(
            self._call._replace(arguments=dict(zip(self._parameters, arguments, strict=True)))
        ):
            self.compiled = hot.attempt
            self._on_compiled(hot)
