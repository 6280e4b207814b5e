"""Values as the unsigned words in which memory holds them."""

from __future__ import annotations

from kernelpy.ir import ops
from kernelpy.ir.builder import Builder
from kernelpy.ir.nodes import Value
from kernelpy.ir.types import DType, bool_, u32, u64


def reinterpret(b: Builder, value: Value, dtype: DType) -> Value:
    return value if value.dtype is dtype else b.emit(ops.BITCAST, value, dtype=dtype)


def to_bits(b: Builder, value: Value) -> Value:
    """A u32 or a u64, with zeros above the value's own bits."""
    dtype = value.dtype
    return b.cast(value if dtype is bool_ else reinterpret(b, value, dtype.unsigned), u64 if dtype.bits == 64 else u32)


def from_bits(b: Builder, word: Value, dtype: DType) -> Value:
    """The value in the low bits of a word."""
    if dtype is bool_:
        return b.emit(ops.NE, b.emit(ops.AND, word, 0xFF), 0)
    return reinterpret(b, b.cast(word, dtype.unsigned), dtype) if dtype.is_float else b.cast(word, dtype)


def split_words(b: Builder, bits: Value) -> list[Value]:
    """The u32 words of a u32 or a u64, lowest first."""
    return [bits] if bits.dtype is u32 else [b.cast(bits, u32), b.cast(b.emit(ops.SHR_WRAPPING, bits, 32), u32)]


def divide(b: Builder, number: Value, power_of_two: int) -> Value:
    return b.emit(ops.SHR_WRAPPING, number, power_of_two.bit_length() - 1) if power_of_two > 1 else number
