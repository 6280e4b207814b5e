"""Arrays that have no memory of their own. The front end replaces each access, so the IR never sees one."""

from __future__ import annotations

from collections.abc import Sequence

from kernelpy.errors import CompileError
from kernelpy.ir.nodes import Buffer, Space, Value
from kernelpy.ir.ops import Op, Rule
from kernelpy.ir.types import DType


class VirtualBuffer(Buffer):
    def __init__(self, dtype: DType, name: str, shape: Sequence[Value]) -> None:
        super().__init__(dtype, name, Space.GLOBAL, tuple(shape), ())

    def emit(self, op: Op, args: tuple[Value, ...], dtype: DType) -> Value:
        """Stands in for an instruction that has this buffer as its target."""
        if op.rule is Rule.TILE:
            raise CompileError(f"a tile cannot be loaded from {self.name}, or stored there", "Use an array argument.")
        return self.access(op, args[: len(self.shape)], args[len(self.shape) :])

    def access(self, op: Op, element: tuple[Value, ...], values: tuple[Value, ...]) -> Value:
        raise NotImplementedError
