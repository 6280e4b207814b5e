"""Arithmetic on 64-bit integers that are held as two u32 words."""

from __future__ import annotations

from typing import NamedTuple

from kernelpy.backends.webgpu.shader.bits import reinterpret
from kernelpy.ir import ops
from kernelpy.ir.builder import Builder
from kernelpy.ir.nodes import Value, const
from kernelpy.ir.ops import Op
from kernelpy.ir.types import f32, i32, u32

_ESTIMATES = 4  # of a quotient, each of which finds 17 bits
_UNDERESTIMATE = 1 - 2.0**-18  # more than the errors of two conversions, a division and a product


class Pair(NamedTuple):
    low: Value
    high: Value

    @staticmethod
    def of(number: int) -> Pair:
        return Pair(const(u32, number & u32.max), const(u32, number >> 32 & u32.max))


class Int64Arithmetic:
    def __init__(self, b: Builder) -> None:
        self.b = b

    def each(self, op: Op, *operands: Pair) -> Pair:
        return Pair(*(self.b.emit(op, *words) for words in zip(*operands, strict=True)))

    def select(self, condition: Value, x: Pair, y: Pair) -> Pair:
        return self.each(ops.SELECT, Pair(condition, condition), x, y)

    def extend(self, word: Value) -> Pair:
        low = self.b.cast(word, u32)
        return Pair(low, self._sign(low) if word.dtype.kind == "i" else const(u32, 0))

    def add(self, x: Pair, y: Pair) -> Pair:
        b, (low, high) = self.b, self.each(ops.ADD, x, y)
        return Pair(low, b.emit(ops.ADD, high, b.cast(b.emit(ops.LT, low, x.low), u32)))

    def subtract(self, x: Pair, y: Pair) -> Pair:
        b, (low, high) = self.b, self.each(ops.SUB, x, y)
        return Pair(low, b.emit(ops.SUB, high, b.cast(b.emit(ops.LT, x.low, y.low), u32)))

    def multiply(self, x: Pair, y: Pair) -> Pair:
        """Long multiplication of the low words, in digits of 16 bits."""
        b = self.b
        (x0, x1), (y0, y1) = self._digits(x.low), self._digits(y.low)
        first = b.emit(ops.ADD, b.emit(ops.MUL, x1, y0), self._digits(b.emit(ops.MUL, x0, y0))[1])
        kept, high = self._digits(first)
        carry = self._digits(b.emit(ops.ADD, b.emit(ops.MUL, x0, y1), kept))[1]
        for factors in ((x1, y1), (x.low, y.high), (x.high, y.low)):
            high = b.emit(ops.ADD, high, b.emit(ops.MUL, *factors))
        return Pair(b.emit(ops.MUL, x.low, y.low), b.emit(ops.ADD, high, carry))

    def divide(self, x: Pair, y: Pair, is_signed: bool) -> Pair:
        """Long division: each step underestimates the quotient in f32, and subtracts. At most 1 is then missing."""
        b = self.b
        if is_signed:
            is_negative = self._is_negative(self.each(ops.XOR, x, y))
            return self._negate_if(is_negative, self.divide(self._magnitude(x), self._magnitude(y), False))
        quotient, scale = Pair.of(0), b.emit(ops.DIV, _UNDERESTIMATE, self.to_float(y, False))
        for _ in range(_ESTIMATES):
            part = self.from_float(b.emit(ops.MUL, self.to_float(x, False), scale), False)
            quotient, x = self.add(quotient, part), self.subtract(x, self.multiply(part, y))
        return self.add(quotient, self.extend(b.emit(ops.NOT, self.is_less(x, y, False))))

    def is_equal(self, x: Pair, y: Pair) -> Value:
        return self.b.all_of(self.each(ops.EQ, x, y))

    def is_less(self, x: Pair, y: Pair, is_signed: bool) -> Value:
        b = self.b
        upper = b.emit(ops.LT, *(b.cast(each.high, i32 if is_signed else u32) for each in (x, y)))
        return b.emit(ops.OR, upper, b.all_of([b.emit(ops.EQ, x.high, y.high), b.emit(ops.LT, x.low, y.low)]))

    def shift_left(self, x: Pair, count: Value) -> Pair:
        """By a u32 below 64."""
        b, is_long = self.b, self.b.emit(ops.LT, 31, count)
        low, high = (self._shift(ops.SHL_WRAPPING, word, count) for word in x)
        high = b.emit(ops.OR, high, self._spilled(ops.SHR_WRAPPING, x.low, count))
        return self.select(is_long, Pair(const(u32, 0), low), Pair(low, high))

    def shift_right(self, x: Pair, count: Value, is_signed: bool) -> Pair:
        b, is_long = self.b, self.b.emit(ops.LT, 31, count)
        high = b.cast(self._shift(ops.SHR_WRAPPING, b.cast(x.high, i32 if is_signed else u32), count), u32)
        low = self._shift(ops.SHR_WRAPPING, x.low, count)
        low = b.emit(ops.OR, low, self._spilled(ops.SHL_WRAPPING, x.high, count))
        return self.select(is_long, Pair(high, self._sign(x.high) if is_signed else const(u32, 0)), Pair(low, high))

    def to_float(self, x: Pair, is_signed: bool) -> Value:
        """Converts the leading 32 bits, the last of which is set if any that follow are, so that it rounds once."""
        b = self.b
        if is_signed:
            size = self.to_float(self._magnitude(x), False)
            return b.emit(ops.SELECT, self._is_negative(x), b.emit(ops.NEG, size), size)
        dropped = b.emit(ops.SUB, 32, b.emit(ops.CLZ, x.high))
        leading = self.shift_right(x, dropped, False)
        is_inexact = b.emit(ops.NE, self.shift_left(leading, dropped).low, x.low)
        scale = reinterpret(b, b.emit(ops.SHL_WRAPPING, b.emit(ops.ADD, dropped, 127), 23), f32)
        return b.emit(ops.MUL, b.cast(b.emit(ops.OR, leading.low, b.cast(is_inexact, u32)), f32), scale)

    def from_float(self, x: Value, is_signed: bool) -> Pair:
        """Any integer, if `x` does not fit."""
        b = self.b
        if is_signed:
            return self._negate_if(b.emit(ops.LT, x, 0), self.from_float(b.emit(ops.ABS, x), False))
        high = b.emit(ops.FLOOR, b.emit(ops.MUL, x, 2.0**-32))
        low = b.emit(ops.SUB, x, b.emit(ops.MUL, high, 2.0**32))
        return Pair(*(b.emit(ops.TO_INTEGER, word, dtype=u32) for word in (low, high)))

    def _is_negative(self, x: Pair) -> Value:
        return self.b.emit(ops.LT, i32.max, x.high)

    def _negate_if(self, condition: Value, x: Pair) -> Pair:
        return self.select(condition, self.subtract(Pair.of(0), x), x)

    def _magnitude(self, x: Pair) -> Pair:
        return self._negate_if(self._is_negative(x), x)

    def _sign(self, word: Value) -> Value:
        return self.b.emit(ops.SUB, 0, self.b.emit(ops.SHR_WRAPPING, word, 31))

    def _digits(self, word: Value) -> tuple[Value, Value]:
        return self.b.emit(ops.AND, word, 0xFFFF), self.b.emit(ops.SHR_WRAPPING, word, 16)

    def _shift(self, op: Op, word: Value, count: Value) -> Value:
        return self.b.emit(op, word, self.b.emit(ops.AND, count, 31), dtype=word.dtype)

    def _spilled(self, back: Op, word: Value, count: Value) -> Value:
        """The bits that a shift pushes out of a word. It takes two steps, since a shift by 32 would be one by 0."""
        return self._shift(back, self.b.emit(back, word, 1), self.b.emit(ops.NOT, count))
