"""The exceptions and warnings of kernelpy, and the source positions that they quote."""

from __future__ import annotations

import os
import warnings
from typing import Any, NamedTuple

_CALLERS_SHOWN = 3
_OUR_FOLDERS = tuple(
    os.path.join(os.path.dirname(os.path.dirname(__file__)), name, "") for name in ("kernelpy", "tensor")
)


class Location(NamedTuple):
    """A span on one line of the user's source. `caller` is the call that inlined it."""

    file: str
    function: str
    line: int
    column: int
    end_column: int
    text: str
    caller: Location | None = None

    def __str__(self) -> str:
        return f'File "{self.file}", line {self.line}, in {self.function}'

    def quote(self) -> str:
        """The position, the source line with a caret under the span, and the calls that led there."""
        code = self.text.strip()
        indent = len(self.text) - len(self.text.lstrip())
        # Python counts columns in UTF-8 bytes.
        start, end = (len(self.text.encode()[:at].decode(errors="ignore")) for at in (self.column, self.end_column))
        lines = [f"  {self}", f"    {code}", "    " + " " * (start - indent) + "^" * max(1, end - start)]
        callers = []
        caller = self.caller
        while caller is not None:
            callers.append(f"  called from {caller}")
            caller = caller.caller
        if len(callers) > _CALLERS_SHOWN:
            callers[_CALLERS_SHOWN - 1 : -1] = ["  ..."]
        return "\n".join(lines + callers)


def is_ours(where: Location | None) -> bool:
    return where is None or where.file.startswith(_OUR_FOLDERS)


class CompileError(Exception):
    """A kernel that cannot be compiled: where, why, and the way out."""

    def __init__(self, reason: str, hint: str = "", where: Location | None = None) -> None:
        super().__init__(reason, hint)
        self.reason = reason
        self.hint = hint
        self.where = where

    def __str__(self) -> str:
        return "\n".join(filter(None, [self.reason, self.where and self.where.quote(), self.hint]))


class DeviceError(RuntimeError):
    """A device is missing, lacks a type, or is asked for more than it can hold."""


class RaceError(RuntimeError):
    """On `reference`: two threads touch one element in no set order, or one reads what nothing has written."""


class PerformanceWarning(UserWarning):
    """A kernel is right, but far slower than it could be."""


_warned: dict[Any, Any] = {}


def warn_of_performance(message: str, file: str, line: int) -> None:
    """Once for each message and line, and never of our own kernels, which a user cannot change."""
    if not file.startswith(_OUR_FOLDERS):
        warnings.warn_explicit(message, PerformanceWarning, file, line, registry=_warned)
