"""Gives each Python integer the fixed type that `analysis/widths.py` chose for it, and adds its checks.

For `i * len(x) // len(out)`, a launch in which the product fits 32 bits gets a plain `mul` and `floordiv`. Any other
gets both in 64 bits, and the index in 32 again.
"""

from __future__ import annotations

from kernelpy.analysis.assumptions import Assumptions
from kernelpy.analysis.widths import Limits, Widths
from kernelpy.ir import ops
from kernelpy.ir.nodes import Breakable, Cell, Const, For, Instr, Message, Program, Value, const
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.traversal import operands
from kernelpy.ir.types import DType, fixed, i64, is_python_int
from kernelpy.passes.overflow import check_domain, check_result, overflow_hint


def fix_integer_widths(program: Program, assumptions: Assumptions) -> Program:
    return _FixWidths(program, Widths(program, assumptions)).run()


class _FixWidths(Rewriter):
    def __init__(self, program: Program, widths: Widths) -> None:
        super().__init__(program)
        self.widths = widths

    def value(self, old: Value) -> Value:
        if isinstance(old, Const) and is_python_int(old.dtype):
            usual = fixed(old.dtype)
            return const(usual if usual.min <= old.value <= usual.max else i64, old.value)
        return super().value(old)

    def operand(self, user: Instr | For, old: Value, dtype: DType) -> Value:
        if not is_python_int(old.dtype):
            return self.value(old)
        if limits := self.widths.operand_limits.get((user, old)):
            self.check(
                self.value(old), limits, Message(f"{{}} is too large here. {overflow_hint(dtype)}", OverflowError)
            )
        return self.b.cast(self.value(old), dtype)

    def check(self, value: Value, limits: Limits, message: Message) -> None:
        b, (least, most) = self.b, limits
        tests = [] if least is None else [b.emit(ops.LE, least, value)]
        tests += [] if most is None else [b.emit(ops.LE, value, most)]
        b.emit(ops.CHECK, b.all_of(tests), value, target=message)

    def open_region(self, old: Breakable) -> Breakable:
        if not isinstance(old, For) or (dtype := self.widths.types.get(old)) is None:
            return super().open_region(old)
        index = self.values[old.index] = Value(dtype, name=old.index.name)
        self.targets[old] = self.b.add(For(index, *(self.operand(old, bound, dtype) for bound in operands(old))))  # type: ignore[arg-type]
        return self.targets[old]

    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        b, op, types = self.b, instr.op, self.widths.types
        if op is ops.CHECK_RANGE:
            if limits := self.widths.operand_limits.get((instr, instr.args[0])):
                self.check(args[0], limits, instr.message)
            return args[0]
        if op is ops.CAST:
            return b.cast(args[0], types.get(instr, instr.dtype))
        if isinstance(cell := instr.target, Cell) and cell in types:
            if op is ops.DECLARE:
                self.cells[cell] = Cell(types[cell], cell.name, cell.shape)
            return b.emit(op, *(self.operand(instr, arg, types[cell]) for arg in instr.args), target=self.cells[cell])
        if (dtype := types.get(instr)) is None:
            return super().instr(instr, args)
        args = tuple(self.operand(instr, arg, dtype) for arg in instr.args)
        if op is ops.WRAP and (dtype.kind == "u" or instr in self.widths.from_the_start):
            return args[0]
        if instr.shape and instr in self.widths.from_the_start:  # a mask such as `i < n` then proves it
            return b.emit(ops.LT, *args)
        if instr in self.widths.unproved_domains:
            check_domain(b, op, args[1])
        result = b.instruction(op, args, dtype if is_python_int(instr.dtype) else instr.dtype)
        if limits := self.widths.result_limits.get(instr):
            check_result(b, op, args, result, limits)
        return result
