"""The least or greatest of two floats on x86, where LLVM's own code for it branches on each sign.

The instruction gives its second operand if either is NaN, or both are zeros. So it runs both ways round, and the two
results are merged bit by bit.
"""

from __future__ import annotations

import math

from kernelpy.backends.cpu.assembly import Function, Operand
from kernelpy.backends.cpu.machine import Machine
from kernelpy.ir import ops
from kernelpy.ir.nodes import Const, Instr


def is_extremum(instr: Instr, machine: Machine) -> bool:
    return instr.op in (ops.MIN, ops.MAX) and instr.dtype.is_float and not machine.is_arm


def emit_extremum(f: Function, instr: Instr, a: Operand, b: Operand) -> Operand:
    is_min, bound = instr.op is ops.MIN, instr.args[1]
    comparison = "fcmp olt" if is_min else "fcmp ogt"
    if isinstance(bound, Const) and not math.isnan(bound.value):
        wins_a_tie = bound.value == 0 and (math.copysign(1, bound.value) < 0) == is_min
        return f.select(f.binary(comparison[:-1] + "e" if wins_a_tie else comparison, b, a), b, a)

    def as_bits(x: Operand) -> Operand:
        return f.convert("bitcast", x, f"i{instr.dtype.bits}")

    one, other = (as_bits(f.select(f.binary(comparison, x, y), x, y)) for x, y in ((a, b), (b, a)))
    if is_min:
        return f.convert("bitcast", f.binary("or", one, other), a.type.element)
    nan = f.convert("sext", f.binary("fcmp uno", a, b), one.type.element)
    return f.convert("bitcast", f.binary("or", f.binary("and", one, other), nan), a.type.element)
