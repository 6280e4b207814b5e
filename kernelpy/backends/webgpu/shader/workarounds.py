"""Works around what drivers get wrong.

A driver cannot know that the header's `ZERO` is 0, so it cannot fold, reorder or reject `x ^ ZERO`, which is a *fence*.
"""

from __future__ import annotations

import math
from dataclasses import replace

from kernelpy.backends.gpu.log import LAYOUT
from kernelpy.backends.webgpu.shader.bits import reinterpret
from kernelpy.backends.webgpu.shader.shader_ir import KERNEL, LOG, ZERO
from kernelpy.ir import ops
from kernelpy.ir.builder import Builder
from kernelpy.ir.nodes import Break, Const, Id, Instr, Loop, Program, Value, const, is_const, position
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.tables import Lookup
from kernelpy.ir.traversal import loops
from kernelpy.ir.types import f32, u32

_ARITHMETIC = (ops.ADD, ops.SUB, ops.MUL, ops.DIV, ops.FMA)
_LARGEST_DIVISOR = 2.0**126  # whose reciprocal is a normal f32


def apply_workarounds(program: Program) -> Program:
    return _Workarounds(program).run()


class _Workarounds(Rewriter):
    def fence(self, value: Value) -> Value:
        b, dtype = self.b, value.dtype
        bits = reinterpret(b, value, dtype.unsigned) if dtype.is_float else value
        return reinterpret(b, b.emit(ops.XOR, bits, b.cast(ZERO, bits.dtype)), dtype)

    def value(self, old: Value) -> Value:
        return self.fence(old) if isinstance(old, Const) and _is_unsafe_literal(old) else super().value(old)

    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        b, op, dtype = self.b, instr.op, instr.dtype
        if op is ops.FENCE:
            return self.fence(args[0])
        if op is ops.CAST and args[0].dtype.kind == "i" and dtype.is_integer and args[0].dtype.bits < dtype.bits == 64:
            # Mesa 22 gets it wrong when it sees an i32 widened and then compared with a constant.
            return self.fence(super().instr(instr, args))
        if args and args[0].dtype.is_integer and args[0].dtype.bits == 64:
            # NVIDIA 580 turns `(x & 1) * y` into `y if x & 1 != 0 else 0`, with rubbish in the high word of that 0.
            if op is ops.CAST and dtype.is_integer and dtype.bits < 64:  # it also sees a mask that follows a cast
                return b.emit(ops.OR, super().instr(instr, args), b.cast(ZERO, dtype))  # two fences would cancel
            if op is ops.QUOT:  # it has also divided `bit | x` wrongly, unless the dividend is hidden from it
                args = b.emit(ops.ADD, args[0], b.cast(ZERO, dtype)), args[1]
            if _may_be_low_bit(instr):
                return b.emit(ops.ADD, super().instr(instr, args), b.cast(ZERO, dtype))
        if args and args[0].dtype.is_float:
            if op in (ops.EQ, ops.NE) and _may_be_same_value(instr.args[0], instr.args[1]):
                # Metal's fast maths assumes that x == x.
                differ = b.emit(ops.OR, self.is_nan(args[0]), b.emit(ops.NOT, b.emit(ops.EQ, *args)))
                return differ if op is ops.NE else b.emit(ops.NOT, differ)
            if op is ops.NE:  # which is false for NaN on some drivers
                return b.emit(ops.NOT, b.emit(ops.EQ, *args))
            if op in _ARITHMETIC:
                # Drivers fold `x * 0` to 0 and `x / 0` to x, whatever x is.
                args = tuple(self.fence(arg) if is_const(arg, 0) else arg for arg in args)
                if op is ops.DIV and dtype is f32 and not instr.fast:
                    args = self.with_normal_reciprocal(*args)
            elif op in (ops.LT, ops.LE):
                # Drivers turn `a if a < b else b` into a `min` that drops NaN, unless they lose sight of an operand.
                x, y = args
                args = (x, self.fence(y)) if isinstance(instr.args[0], Const) else (self.fence(x), y)
        return super().instr(instr, args)

    def is_nan(self, x: Value) -> Value:
        b, bits = self.b, x.dtype.unsigned
        infinity = const(bits, x.dtype(math.inf).view(bits.dtype))
        return b.emit(ops.LT, infinity, b.emit(ops.AND, reinterpret(b, x, bits), bits.max >> 1))

    def with_normal_reciprocal(self, dividend: Value, divisor: Value) -> tuple[Value, Value]:
        """A GPU multiplies by the reciprocal, which it flushes to zero for the largest divisors."""
        if isinstance(divisor, Const) and abs(divisor.value) <= _LARGEST_DIVISOR:
            return dividend, divisor
        b = self.b
        is_huge = b.emit(ops.LT, _LARGEST_DIVISOR, b.emit(ops.ABS, divisor))
        scale = b.emit(ops.SELECT, is_huge, const(f32, 0.25), const(f32, 1))
        return self.fence(b.emit(ops.MUL, dividend, scale)), b.emit(ops.MUL, divisor, scale)


def _may_be_low_bit(instr: Instr) -> bool:
    """Whether a driver may reduce it to `x & 1`, as it does `x << 63 >> 63` and `x - x // 2 * 2`."""
    op, last = instr.op, instr.args[-1]
    if op is ops.AND:
        return all(is_const(arg, 1) for arg in instr.args if isinstance(arg, Const))
    if op is ops.SUB and isinstance(last, Instr):
        return last.op in (ops.MUL, ops.SHL_WRAPPING) and is_const(last.args[1], 2 if last.op is ops.MUL else 1)
    return op is ops.SHR_WRAPPING and is_const(last, 63)


def _may_be_same_value(x: Value, y: Value, depth: int = 12) -> bool:
    """Whether a driver may find them to be one value, as it does two loads of one element."""
    if not (isinstance(x, Instr) and isinstance(y, Instr)) or x is y:
        return x is y
    is_same_op = x.op is y.op and x.target is y.target and len(x.args) == len(y.args)
    return is_same_op and (
        not depth or all(_may_be_same_value(a, b, depth - 1) for a, b in zip(x.args, y.args, strict=True))
    )


def _is_unsafe_literal(constant: Const) -> bool:
    """wgpu takes no literal for infinity or NaN, and drivers lose the sign of a literal zero."""
    dtype, number = constant.dtype, constant.value
    if not dtype.is_float or dtype.is_narrow_float:
        return False
    return not abs(number) < dtype.max or (number == 0 and math.copysign(1, number) < 0)


def detect_truncated_loops(program: Program) -> Program:
    """Old lavapipe ends every loop after one iteration once a thread has run 65535. An added loop detects that."""
    if not loops(program.body):
        return program
    b, threads = Builder(), program.hardware_threads
    # It also runs the lanes that pad a workgroup, which read zeros and so may stay in a loop for ever.
    with b.when(b.emit(ops.LT, position(Id.LOCAL, 0, u32, (threads,)), b.emit(ops.ADD, ZERO, threads))):
        b.block += program.body
        iterations = b.declare("iterations", const(u32, 0))
        loop = b.add(Loop())
        with b.inside(loop.body):
            count = b.read(iterations)
            with b.when(b.emit(ops.LE, b.emit(ops.ADD, ZERO, 2), count)):
                b.add(Break(loop))
            b.write(iterations, b.emit(ops.ADD, count, b.emit(ops.ADD, b.emit(ops.AND, count, ZERO), 1)))
        with b.when(b.emit(ops.LT, b.read(iterations), 2)):
            b.emit(ops.STORE, LAYOUT["KP_TRUNCATED"], KERNEL, target=LOG)
    return replace(program, body=b.block)


def select_from_tables(program: Program) -> Program:
    """lavapipe copies a constant array for each thread, and is very slow to compile that. Selects are quicker."""
    return _SelectFromTables(program).run()


class _SelectFromTables(Rewriter):
    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        if not isinstance(table := instr.op, Lookup):
            return super().instr(instr, args)
        b = self.b
        index, bit = b.emit(ops.MIN, args[0], table.last), 1
        words: list[Value] = [const(u32, word) for word in table.words]
        while len(words) > 1:
            is_set = b.emit(ops.NE, b.emit(ops.AND, index, bit), 0)
            pairs = zip(words[::2], [*words[1::2], words[-1]], strict=False)
            words, bit = (
                [even if even is odd else b.emit(ops.SELECT, is_set, odd, even) for even, odd in pairs],
                2 * bit,
            )
        return words[0]
