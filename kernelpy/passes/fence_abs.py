"""Keeps a GPU's compiler from recognising the absolute value of a signed integer.

NVIDIA's takes one to be at least 0, and drops later tests of its sign. But that of the lowest integer
wraps round to itself. Every way to write `abs` has a negation or a sign mask, so `-x` becomes `fence(-x)`.
"""

from __future__ import annotations

from kernelpy.ir import ops
from kernelpy.ir.nodes import Instr, Program, Value, is_const
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.traversal import instructions


def fence_abs(program: Program) -> Program:
    return _FenceAbs(program).run()


class _FenceAbs(Rewriter):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.differences = {instr.args for instr in instructions(program.body) if instr.op is ops.SUB}

    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        value = super().instr(instr, args)
        return self.b.emit(ops.FENCE, value) if instr.dtype.kind == "i" and self.may_be_part_of_abs(instr) else value

    def may_be_part_of_abs(self, instr: Instr) -> bool:
        op, args = instr.op, instr.args
        if op is ops.SUB:
            return is_const(args[0], 0) or args[::-1] in self.differences
        if op is ops.SHR_WRAPPING:
            return is_const(args[1], instr.dtype.bits - 1)
        return op in (ops.NEG, ops.NOT) or (op is ops.MUL and is_const(args[1], -1))
