"""Builds the atomics that a shader lacks from compare-and-exchange."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from kernelpy.backends.webgpu.shader.bits import reinterpret
from kernelpy.backends.webgpu.shader.form import EXCHANGED, FOUND, TRY_EXCHANGE
from kernelpy.ir import ops
from kernelpy.ir.builder import Builder
from kernelpy.ir.nodes import Break, Buffer, Loop, Value
from kernelpy.ir.ops import Op


def update(b: Builder, words: Buffer, op: Op, index: Value, values: Sequence[Value]) -> Value:
    """An atomic on an array whose `words` are its elements, or their bits."""
    dtype = values[0].dtype
    operands = [reinterpret(b, value, words.dtype) for value in values]
    if op is ops.ATOMIC_CAS:
        old = _retry(b, words, index, operands[0], lambda _: operands[1], insists=False)
    elif op is ops.ATOMIC_EXCHANGE or words.dtype is dtype:
        old = b.emit(op, index, *operands, target=words)
    else:

        def combined(bits: Value) -> Value:
            if op is ops.ATOMIC_ADD:
                return reinterpret(b, b.emit(ops.ADD, reinterpret(b, bits, dtype), values[0]), words.dtype)
            return _extremum(b, op, bits, operands[0], int(dtype(float("inf")).view(words.dtype.dtype)))

        old = _retry(b, words, index, b.emit(ops.LOAD, index, target=words), combined, insists=True)
    return reinterpret(b, old, dtype)


def _retry(
    b: Builder, words: Buffer, index: Value, guess: Value, replacement: Callable[[Value], Value], *, insists: bool
) -> Value:
    """Tries until the word is replaced; or, unless it `insists`, until the guess proves wrong. Gives the old word."""
    old = b.declare("old", guess)
    loop = b.add(Loop())
    with b.inside(loop.body):
        expected = b.read(old)
        attempt = b.emit(TRY_EXCHANGE, index, expected, replacement(expected), target=words)
        found, is_over = b.emit(FOUND, attempt), b.emit(EXCHANGED, attempt)
        if not insists:
            is_over = b.emit(ops.OR, is_over, b.emit(ops.NE, found, expected))
        b.write(old, found)
        with b.when(is_over):
            b.add(Break(loop))
    return b.read(old)


def _extremum(b: Builder, op: Op, x: Value, y: Value, infinity: int) -> Value:
    """Compares the bits of two floats, so that no driver can mishandle NaN or -0."""
    sign = 1 << (x.dtype.bits - 1)
    x_is_lower = b.emit(ops.EQ, b.emit(ops.LT, y, x), b.emit(ops.LE, sign, b.emit(ops.OR, x, y)))
    result = b.emit(ops.SELECT, x_is_lower, *((x, y) if op is ops.ATOMIC_MIN else (y, x)))
    for bits in (y, x):
        result = b.emit(ops.SELECT, b.emit(ops.LT, infinity, b.emit(ops.AND, bits, sign - 1)), bits, result)
    return result
