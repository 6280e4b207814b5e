"""Builds the atomics that a shader lacks from compare-and-exchange."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from kernelpy.backends.webgpu.shader.bits import from_bits, reinterpret, to_bits
from kernelpy.backends.webgpu.shader.shader_ir import EXCHANGED, FOUND, TRY_EXCHANGE
from kernelpy.ir import ops
from kernelpy.ir.builder import Builder
from kernelpy.ir.nodes import Break, Buffer, Loop, Value
from kernelpy.ir.ops import Op

OfWord = Callable[[Value], Value]


def update(b: Builder, words: Buffer, op: Op, index: Value, values: Sequence[Value]) -> Value:
    """An atomic on an array whose `legalise_types` are its elements, or their bits."""
    dtype = values[0].dtype
    operands = [reinterpret(b, value, words.dtype) for value in values]
    if op is ops.ATOMIC_CAS:
        old = _retry(b, words, index, operands[0], lambda _: operands[1], partial(b.emit, ops.NE, operands[0]))
    elif op is ops.ATOMIC_EXCHANGE or words.dtype is dtype:
        old = b.emit(op, index, *operands, target=words)
    else:

        def combined(bits: Value) -> Value:
            if op is ops.ATOMIC_ADD:
                return reinterpret(b, b.emit(ops.ADD, reinterpret(b, bits, dtype), values[0]), words.dtype)
            return _extremum(b, op, bits, operands[0], int(dtype(float("inf")).view(words.dtype.dtype)))

        old = _retry(b, words, index, b.emit(ops.LOAD, index, target=words), combined)
    return reinterpret(b, old, dtype)


def swap_field(b: Builder, words: Buffer, index: Value, shift: Value, expected: Value, new: Value) -> Value:
    """Compare-and-swap of a narrow element, while other threads may change the rest of its word."""
    dtype = new.dtype
    others = b.emit(ops.NOT, b.emit(ops.SHL_WRAPPING, 2**dtype.bits - 1, shift))

    def field(word: Value) -> Value:
        return from_bits(b, b.emit(ops.SHR_WRAPPING, word, shift), dtype)

    def holding(value: Value, word: Value) -> Value:
        return b.emit(ops.OR, b.emit(ops.AND, word, others), b.emit(ops.SHL_WRAPPING, to_bits(b, value), shift))

    def differs(word: Value) -> Value:
        return b.emit(ops.NE, to_bits(b, field(word)), to_bits(b, expected))

    guess = holding(expected, b.emit(ops.LOAD, index, target=words))
    return field(_retry(b, words, index, guess, partial(holding, new), differs))


def _retry(
    b: Builder, words: Buffer, index: Value, guess: Value, replacement: OfWord, gives_up: OfWord | None = None
) -> Value:
    """Tries until the word is replaced, or until it finds a word at which it `gives_up`. Gives the old word."""
    old = b.declare("old", guess)
    loop = b.add(Loop())
    with b.inside(loop.body):
        expected = b.read(old)
        attempt = b.emit(TRY_EXCHANGE, index, expected, replacement(expected), target=words)
        found, is_over = b.emit(FOUND, attempt), b.emit(EXCHANGED, attempt)
        if gives_up:
            is_over = b.emit(ops.OR, is_over, gives_up(found))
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
