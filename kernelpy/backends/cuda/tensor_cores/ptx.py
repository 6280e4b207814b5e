"""Emits inline PTX, and packs the narrow elements that it takes in words."""

from __future__ import annotations

from collections.abc import Sequence

from kernelpy.backends.cuda.architectures import Architecture
from kernelpy.ir import ops
from kernelpy.ir.builder import Builder
from kernelpy.ir.nodes import Buffer, Instr, Native, Value, const
from kernelpy.ir.types import DType, f32, i32, pack, u32, void
from kernelpy.passes.tiles.indices import Index

Operand = Value | Index


def run(b: Builder, text: str, *operands: Operand) -> None:
    b.emit(ops.ASM_VOLATILE, *_values(operands), dtype=void, target=Native(text))


def compute(b: Builder, dtype: DType, text: str, *operands: Operand, buffers: tuple[Buffer, ...] = ()) -> Value:
    """A result that depends on the operands alone."""
    return b.emit(ops.ASM, *_values(operands), dtype=dtype, target=Native(text, buffers))


def produce(b: Builder, dtype: DType, count: int, text: str, *operands: Operand) -> list[Value]:
    results = b.emit(ops.ASM_VOLATILE, *_values(operands), dtype=pack(dtype, count), target=Native(text))
    return _unpacked(b, results, dtype, count)


def update(b: Builder, registers: Sequence[Value], text: str, *operands: Operand) -> list[Value]:
    """The registers after an instruction that reads and writes them."""
    dtype, count = registers[0].dtype, len(registers)
    native = Native(text, updates=count)
    results = b.emit(ops.ASM_VOLATILE, *_values(operands), *registers, dtype=pack(dtype, count), target=native)
    return _unpacked(b, results, dtype, count)


def vector(first: int, count: int) -> str:
    return f"{{{', '.join(f'%{number}' for number in range(first, first + count))}}}"


def fence_proxy(b: Builder) -> None:
    """Orders a thread's own accesses to shared memory with those of wgmma and the copy engine."""
    run(b, "fence.proxy.async.shared::cta;")


def sync_warp(b: Builder) -> None:
    run(b, "bar.warp.sync 0xffffffff;")


def word_type(dtype: DType) -> DType:
    return dtype if dtype.itemsize >= 4 else u32


def packed(b: Builder, elements: Sequence[Value]) -> Value:
    """Narrow elements in the low bits of one word, or a wide one as it is."""
    dtype = elements[0].dtype
    if dtype.itemsize >= 4:
        return elements[0]
    bits = [b.cast(_reinterpreted(b, element, dtype.unsigned), u32) for element in elements]
    for position, part in enumerate(bits[1:], 1):
        bits[0] = b.emit(ops.OR, bits[0], b.emit(ops.SHL_WRAPPING, part, position * dtype.bits))
    return bits[0]


def words(b: Builder, elements: Sequence[Value], architecture: Architecture) -> list[Value]:
    """Narrow elements, packed in pairs. One instruction rounds two halves and packs them, if they come from f32."""
    dtype = elements[0].dtype

    def word(pair: Sequence[Value]) -> Value:
        wide = [x.args[0] for x in pair if isinstance(x, Instr) and x.op is ops.CAST and x.args[0].dtype is f32]
        if dtype.is_half and len(wide) == 2 and architecture.capability >= 80:
            return compute(b, u32, f"cvt.rn.{dtype}x2.f32 %0, %2, %1;", *wide)
        return packed(b, pair)

    return [word(elements[k : k + 2]) for k in range(0, len(elements), 2)] if dtype.itemsize < 4 else list(elements)


def split(b: Builder, word: Value, dtype: DType, count: int) -> list[Value]:
    """The inverse of `packed`."""
    if dtype.itemsize >= 4:
        return [word]
    parts = (b.cast(b.emit(ops.SHR_WRAPPING, word, position * dtype.bits), dtype.unsigned) for position in range(count))
    return [_reinterpreted(b, part, dtype) for part in parts]


def _reinterpreted(b: Builder, value: Value, dtype: DType) -> Value:
    return value if value.dtype is dtype else b.emit(ops.BITCAST, value, dtype=dtype)


def _values(operands: Sequence[Operand]) -> list[Value]:
    return [operand.value if isinstance(operand, Index) else operand for operand in operands]


def _unpacked(b: Builder, results: Value, dtype: DType, count: int) -> list[Value]:
    return [b.emit(ops.UNPACK, results, const(i32, position), dtype=dtype) for position in range(count)]
