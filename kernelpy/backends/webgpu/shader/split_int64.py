"""Splits each 64-bit integer into two words, for an adapter that has no such type.

The compiler widens a Python integer that may not fit 32 bits, so a kernel that names no 64-bit type can still need one.
"""

from __future__ import annotations

from kernelpy.backends.webgpu.shader.int64_arithmetic import Int64Arithmetic, Pair
from kernelpy.ir import ops
from kernelpy.ir.nodes import (
    Break,
    Breakable,
    Buffer,
    Cell,
    Const,
    For,
    Instr,
    Loop,
    Param,
    Position,
    Program,
    Space,
    Value,
    fixed_buffer,
)
from kernelpy.ir.ops import Effect
from kernelpy.ir.rewriter import Rewriter
from kernelpy.ir.traversal import operands, walk
from kernelpy.ir.types import DType, f64, i64, u32, u64


def can_split_int64(program: Program) -> bool:
    """Whether it has 64-bit integers, and all are its own variables: no argument, atomic or f64 is among them."""
    values = [value for each in walk(program.body) for value in (each, *operands(each)) if isinstance(value, Value)]
    wide = [value for value in values if value.dtype in (i64, u64, f64)]
    return bool(wide) and all(array.dtype.bits < 64 for array in program.arrays) and all(map(_can_be_split, wide))


def _can_be_split(value: Value) -> bool:
    is_atomic = isinstance(value, Instr) and value.op.effect is Effect.ATOMIC
    return not (value.dtype is f64 or is_atomic or isinstance(value, Param | Position))


def split_int64(program: Program) -> Program:
    """It runs after `legalise_types`."""
    return _SplitInt64(program).run()


def _is_long(dtype: DType) -> bool:
    return dtype is i64 or dtype is u64


class _SplitInt64(Rewriter):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.arithmetic = Int64Arithmetic(self.b)
        self.pairs: dict[Value, Pair] = {}
        self.word_storage: dict[Cell | Buffer, list[Cell | Buffer]] = {}

    def pair(self, old: Value) -> Pair:
        return Pair.of(old.value) if isinstance(old, Const) else self.pairs[old]

    def region(self, old: Breakable) -> None:
        if not (isinstance(old, For) and _is_long(old.index.dtype)):
            return super().region(old)
        b = self.b
        counter = [b.declare(old.index.name, word) for word in self.pair(old.start)]
        loop = self.targets[old] = b.add(Loop())
        with b.inside(loop.body):
            index = self.pairs[old.index] = Pair(*map(b.read, counter))
            goes_on = self.arithmetic.is_less(index, self.pair(old.stop), old.index.dtype is i64)
            with b.when(b.emit(ops.NOT, goes_on)):
                b.add(Break(loop))
            for cell, word in zip(counter, self.arithmetic.add(index, Pair.of(1)), strict=True):
                b.write(cell, word)
            self.block(old.body)

    def instr(self, instr: Instr, args: tuple[Value, ...]) -> Value:
        if not any(_is_long(value.dtype) for value in (instr, *instr.args)):
            return super().instr(instr, args)
        is_access = isinstance(instr.target, Cell | Buffer)
        result = self.word_by_word(instr, args) if is_access else self.operation(instr, args)
        if not isinstance(result, Pair):
            return result
        self.pairs[instr] = result
        return result.low

    def word_by_word(self, instr: Instr, args: tuple[Value, ...]) -> Pair:
        whole, b = instr.target, self.b
        if isinstance(whole, Cell) and instr.op is ops.DECLARE:
            self.word_storage[whole] = [Cell(u32, whole.name) for _ in Pair._fields]
        elif isinstance(whole, Buffer) and whole not in self.word_storage:
            assert whole.space is not Space.GLOBAL
            self.word_storage[whole] = [
                fixed_buffer(u32, whole.name, whole.space, [whole.size], u32) for _ in Pair._fields
            ]
        word_storage = self.word_storage[whole] if isinstance(whole, Cell | Buffer) else [None, None]
        columns = [
            self.pair(old) if _is_long(old.dtype) else (new, new) for old, new in zip(instr.args, args, strict=True)
        ]
        return Pair(
            *(b.emit(instr.op, *words, target=storage) for storage, *words in zip(word_storage, *columns, strict=True))
        )

    def operation(self, instr: Instr, args: tuple[Value, ...]) -> Pair | Value:
        b, op, on = self.b, instr.op, self.arithmetic
        pairs = [self.pair(arg) for arg in instr.args if _is_long(arg.dtype)]
        if not pairs:
            return on.from_float(args[0], instr.dtype is i64) if op is ops.TO_INTEGER else on.extend(args[0])
        x, y, is_signed = pairs[0], pairs[-1], instr.args[0].dtype is i64
        match op:
            case ops.CAST | ops.BITCAST if instr.dtype.is_float:
                return on.to_float(x, is_signed)
            case ops.CAST | ops.BITCAST:
                return x if _is_long(instr.dtype) else b.cast(x.low, instr.dtype)
            case ops.ADD:
                return on.add(x, y)
            case ops.SUB:
                return on.subtract(x, y)
            case ops.MUL:
                return on.multiply(x, y)
            case ops.QUOT:
                return on.divide(x, y, is_signed)
            case ops.SHL_WRAPPING:
                return on.shift_left(x, args[1])
            case ops.SHR_WRAPPING:
                return on.shift_right(x, args[1], is_signed)
            case ops.EQ:
                return on.is_equal(x, y)
            case ops.NE:
                return b.emit(ops.NOT, on.is_equal(x, y))
            case ops.LT:
                return on.is_less(x, y, is_signed)
            case ops.LE:
                return b.emit(ops.NOT, on.is_less(y, x, is_signed))
            case ops.MIN | ops.MAX:
                return on.select(on.is_less(x, y, is_signed), *((x, y) if op is ops.MIN else (y, x)))
        assert op in (ops.AND, ops.OR, ops.XOR, ops.NOT, ops.SELECT, ops.GROUP_FIRST), op
        return self.word_by_word(instr, args)
