"""Turns what a running kernel reports into printed text or an exception."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kernelpy.errors import Location
from kernelpy.ir import ops
from kernelpy.ir.nodes import Instr, Message
from kernelpy.ir.types import DType


@dataclass(frozen=True)
class Site:
    """One `check` or `report` in a compiled kernel. Device code sends its number and its values."""

    kernel: str
    message: Message
    dtypes: tuple[DType, ...]
    where: Location | None

    @staticmethod
    def of(kernel: str, instr: Instr) -> Site:
        return Site(kernel, instr.message, tuple(value.dtype for value in reported(instr)), instr.where)

    def decode(self, data: bytes) -> list[Any]:
        """Each value is in the low bytes of its own 8."""
        return [np.frombuffer(data, dtype.dtype, 1, 8 * position)[0] for position, dtype in enumerate(self.dtypes)]

    def text(self, values: Sequence[Any]) -> str:
        return self.message.template.format(*map(_Shown, values))

    def print(self, values: Sequence[Any]) -> None:
        sys.stdout.write(self.text(values))

    def error(self, values: Sequence[Any]) -> Exception:
        assert self.message.error is not None
        assert self.where is not None
        return self.message.error(f"in kernel {self.kernel}: {self.text(values)}\n{self.where.quote()}")


def reported(instr: Instr) -> tuple[Any, ...]:
    return instr.args[1:] if instr.op is ops.CHECK else instr.args


class _Shown:
    """Shows a NumPy scalar as `print` does; `format` would widen an f32 and show its noise."""

    def __init__(self, scalar: Any) -> None:
        self.scalar = scalar

    def __format__(self, spec: str) -> str:
        return format(self.scalar.item(), spec) if spec else str(self.scalar)
