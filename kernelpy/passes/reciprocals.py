"""Divides by a launch's arguments, and by what follows from them, with a multiplication.

A GPU has no integer division. Its compiler makes each one a chain of some twenty instructions, even where the divisor
never changes. Here the divisor's reciprocal is found once, by the method of Granlund and Montgomery.
"""

from __future__ import annotations

from typing import NamedTuple

from kernelpy.analysis.effects import launch_constants
from kernelpy.ir import ops
from kernelpy.ir.builder import Builder
from kernelpy.ir.nodes import Instr, Param, Program, Value, const
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.traversal import instructions, repeated_instructions
from kernelpy.ir.types import i32, u32, u64


def multiply_by_reciprocals(program: Program) -> Program:
    """For the 32-bit divisions of tiles, and those in loops."""
    return _Multiply(program).run()


class _Reciprocal(NamedTuple):
    """For `2**(bits - 1) < divisor <= 2**bits`, it is `(2**32 + multiplier) / 2**(32 + bits)`, rounded up."""

    multiplier: Value
    shifts: tuple[Value, Value]  # which add up to `bits`

    @staticmethod
    def of(b: Builder, signed: Value) -> _Reciprocal:
        divisor = b.emit(ops.MAX, b.cast(signed if signed.dtype is u32 else b.emit(ops.ABS, signed), u32), 1)
        bits = b.emit(ops.SUB, const(u32, 32), b.emit(ops.CLZ, b.emit(ops.SUB, divisor, 1)))
        wide = b.cast(divisor, u64)
        excess = b.emit(ops.SUB, b.emit(ops.SHL_WRAPPING, const(u64, 1), b.cast(bits, u64)), wide)
        multiplier = b.cast(b.emit(ops.QUOT, b.emit(ops.SHL_WRAPPING, excess, 32), wide), u32)
        first = b.emit(ops.MIN, bits, 1)
        return _Reciprocal(b.emit(ops.ADD, multiplier, 1), (first, b.emit(ops.SUB, bits, first)))

    def quotient(self, b: Builder, number: Value) -> Value:
        product = b.emit(ops.MUL, b.cast(number, u64), b.cast(self.multiplier, u64))
        high = b.cast(b.emit(ops.SHR_WRAPPING, product, 32), u32)
        half = b.emit(ops.SHR_WRAPPING, b.emit(ops.SUB, number, high), self.shifts[0])  # the whole sum has 33 bits
        return b.emit(ops.SHR_WRAPPING, b.emit(ops.ADD, high, half), self.shifts[1])


class _Multiply(Rewriter):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        repeated = repeated_instructions(program.body)
        divisions = (x for x in instructions(program.body) if x.op in (ops.FLOORDIV, ops.MOD) and x.dtype in (i32, u32))
        constants = launch_constants(program)
        wanted = (x for x in divisions if x.shape or x in repeated)
        self.divisions = [x for x in wanted if isinstance(x.args[1], Param) or x.args[1] in constants]
        self.divisors = dict.fromkeys(x.args[1] for x in self.divisions)
        self.reciprocals: dict[Value, _Reciprocal] = {
            x: _Reciprocal.of(self.b, x) for x in self.divisors if isinstance(x, Param)
        }

    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        if instr not in self.divisions:
            new = super().instr(instr, args)
            if instr in self.divisors:
                self.reciprocals[new] = _Reciprocal.of(self.b, new)
            return new
        b, (number, divisor) = self.b, args
        result = self.floor_divide(number, divisor)
        if instr.op is ops.MOD:
            result = b.emit(ops.SUB, number, b.emit(ops.MUL, result, divisor))
        return b.emit(ops.SELECT, b.emit(ops.EQ, divisor, 0), 0, result)

    def floor_divide(self, number: Value, divisor: Value) -> Value:
        """A negative quotient is the complement of that of the complement."""
        b, reciprocal = self.b, self.reciprocals[divisor]
        if number.dtype is u32:
            return reciprocal.quotient(b, number)
        is_flipped = b.emit(ops.LT, divisor, 0)
        is_negative = b.emit(ops.SELECT, is_flipped, b.emit(ops.LT, 0, number), b.emit(ops.LT, number, 0))
        sign = b.emit(ops.SELECT, is_negative, const(i32, -1), 0)
        magnitude = b.emit(ops.XOR, b.emit(ops.SELECT, is_flipped, b.emit(ops.NEG, number), number), sign)
        return b.emit(ops.XOR, b.cast(reciprocal.quotient(b, b.cast(magnitude, u32)), i32), sign)
