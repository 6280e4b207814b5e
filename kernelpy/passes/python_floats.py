"""Computes each Python float in f32, and again in f64 if it is converted to that.

So `x[i] * scale` works in f32 for an f32 array, while `times[i] > start + 0.5` keeps every digit for an i64 one.
"""

from __future__ import annotations

from collections import defaultdict

from kernelpy.ir import ops
from kernelpy.ir.nodes import Cell, Const, Instr, Param, Program, Value, const
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.traversal import instructions, reachable
from kernelpy.ir.types import DType, f32, f64, python_float


def fix_float_widths(program: Program) -> Program:
    """An argument that is wanted in f64 has its `Param` changed in place."""
    if all(value.dtype is not python_float for instr in instructions(program.body) for value in (instr, *instr.args)):
        return program
    needs_f64 = _needed_in_f64(program)
    for argument in needs_f64:
        if isinstance(argument, Param) and argument.is_python and argument.dtype is f32:
            argument.dtype = f64
    return _FixWidths(program, needs_f64).run()


def _needed_in_f64(program: Program) -> set[Value | Cell]:
    sources: defaultdict[Value | Cell, list[Value | Cell]] = defaultdict(list)
    pending: list[Value | Cell] = []
    for instr in instructions(program.body):
        if instr.op in (ops.DECLARE, ops.WRITE) and instr.cell.dtype is python_float:
            sources[instr.cell] += instr.args
        elif instr.dtype is python_float:
            sources[instr] += [instr.cell] if instr.op is ops.READ else instr.args
        elif instr.op is ops.CAST and instr.dtype is f64 and instr.args[0].dtype is python_float:
            pending += instr.args
    return reachable(pending, sources)


class _FixWidths(Rewriter):
    def __init__(self, program: Program, needs_f64: set[Value | Cell]) -> None:
        super().__init__(program)
        self.needs_f64 = needs_f64
        self.in_f64: dict[Value, Value] = {}
        self.typed_cells: dict[tuple[Cell, DType], Cell] = {}

    def operand(self, old: Value, dtype: DType) -> Value:
        if old.dtype is not python_float:
            return self.value(old)
        if isinstance(old, Const):
            return const(dtype, old.value)
        return self.in_f64[old] if dtype is f64 else self.value(old)

    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        if instr.dtype is not python_float and all(arg.dtype is not python_float for arg in instr.args):
            return super().instr(instr, args)
        is_number = instr.dtype is python_float
        if (instr in self.needs_f64 and is_number) or instr.target in self.needs_f64:
            self.in_f64[instr] = self.copy(instr, f64)
        return self.copy(instr, f64 if instr.dtype is f64 else f32)

    def copy(self, instr: Instr, precision: DType) -> Value:
        args, target = tuple(self.operand(arg, precision) for arg in instr.args), instr.target
        dtype = precision if instr.dtype is python_float else instr.dtype
        if instr.op is ops.CAST:
            return self.b.cast(args[0], dtype)
        if isinstance(target, Cell):
            target = self.typed_cells.setdefault((target, precision), Cell(precision, target.name, target.shape))
        return self.b.instruction(instr.op, args, dtype, target)
