"""Emits inline PTX, and packs the narrow elements that it takes in words."""

from __future__ import annotations

from collections.abc import Sequence

from kernelpy.backends.cuda.architectures import Architecture
from kernelpy.backends.cuda.tensor_cores.instructions import PTX_TYPES
from kernelpy.ir import ops
from kernelpy.ir.builder import Builder
from kernelpy.ir.nodes import Buffer, Const, Instr, Native, Value, const
from kernelpy.ir.types import DType, bf16, f8e4m3, f8e5m2, f16, f32, i32, pack, u32, void
from kernelpy.passes.tiles.indices import Index

Operand = Value | Index

_ARITHMETIC = {ops.ADD: "add", ops.SUB: "sub", ops.MUL: "mul"}
_MAX_DEPTH = 4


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
    """Orders a thread's own accesses to shared memory with those of wgmma and TMA."""
    run(b, "fence.proxy.async.shared::cta;")


def keep_rolled(b: Builder) -> None:
    """First in a loop."""
    run(b, '.pragma \\"nounroll\\";')


def sync_warp(b: Builder) -> None:
    run(b, "bar.warp.sync 0xffffffff;")


def word_type(dtype: DType) -> DType:
    return dtype if dtype.itemsize >= 4 else u32


def packed(b: Builder, elements: Sequence[Value]) -> Value:
    """Narrow elements in the low bits of one word, or a wide one as it is."""
    dtype = elements[0].dtype
    if dtype.itemsize >= 4:
        return elements[0]
    origins = [_origin(element) for element in elements]
    if (word := origins[0][0]).dtype.bits == 32 and origins == [(word, k * dtype.bits) for k in range(len(elements))]:
        return reinterpreted(b, word, u32)
    bits = [b.cast(reinterpreted(b, element, dtype.unsigned), u32) for element in elements]
    for position, part in enumerate(bits[1:], 1):
        bits[0] = b.emit(ops.OR, bits[0], b.emit(ops.SHL_WRAPPING, part, position * dtype.bits))
    return bits[0]


def _origin(element: Value) -> tuple[Value, int]:
    """The widest value that its bits were cut from, and where they start in it."""
    whole, start = element, 0
    while isinstance(whole, Instr) and whole.args:
        source, amount = whole.args[0], whole.args[-1]
        is_integer = whole.dtype.is_integer and source.dtype.is_integer
        step = amount.value if whole.op in (ops.SHR, ops.SHR_WRAPPING) and isinstance(amount, Const) else None
        if whole.op is ops.BITCAST or (whole.op is ops.CAST and is_integer):
            step = 0
        if step is None or step < 0 or start + step + element.dtype.bits > source.dtype.bits:
            break
        whole, start = source, start + step
    return whole, start


def words(b: Builder, elements: Sequence[Value], architecture: Architecture) -> list[Value]:
    """Narrow elements, packed in pairs."""
    if elements[0].dtype.itemsize >= 4:
        return list(elements)
    return [_pair(b, elements[k : k + 2], architecture.capability, _MAX_DEPTH) for k in range(0, len(elements), 2)]


def _pair(b: Builder, pair: Sequence[Value], capability: int, depth: int) -> Value:
    """One instruction computes two halves, already packed, if both come from the same op."""
    first, second = pair[0], pair[-1]
    dtype = first.dtype
    if len(pair) == 2 and dtype.is_half and isinstance(first, Instr) and isinstance(second, Instr):
        operands = list(zip(first.args, second.args, strict=False))
        is_alike = first.op is second.op and all(x.dtype is y.dtype for x, y in operands)
        source = operands[0][0].dtype if is_alike and first.op is ops.CAST else None
        if source is f32 and capability >= 80:
            return compute(b, u32, f"cvt.rn.{dtype}x2.f32 %0, %2, %1;", *operands[0])
        if source in (f8e4m3, f8e5m2) and dtype is f16 and capability >= 89:
            text = f"cvt.u16.u32 two, %1; cvt.rn.f16x2.{PTX_TYPES[source]}x2 %0, two;"
            return compute(b, u32, f"{{ .reg .b16 two; {text} }}", packed(b, operands[0]))
        if is_alike and first.op is ops.SELECT and depth and first.args[0] is second.args[0]:
            return b.emit(ops.SELECT, first.args[0], *(_pair(b, each, capability, depth - 1) for each in operands[1:]))
        if is_alike and first.op in _ARITHMETIC and depth and capability >= (90 if dtype is bf16 else 75):
            packs = (_pair(b, each, capability, depth - 1) for each in operands)
            return compute(b, u32, f"{_ARITHMETIC[first.op]}.rn.{dtype}x2 %0, %1, %2;", *packs)
    return packed(b, pair)


def rounded_through_half(b: Builder, half: Value, architecture: Architecture) -> Value | None:
    """A bf16 that was cast from f32, as f32 again. The instruction for a pair has four times the rate of the other."""
    if not isinstance(half, Instr) or half.op is not ops.CAST or architecture.capability < 80:
        return None
    if (half.args[0].dtype, half.dtype) != (f32, bf16):
        return None
    return reinterpreted(b, compute(b, u32, "cvt.rn.bf16x2.f32 %0, %1, 0f00000000;", half.args[0]), f32)


def split(b: Builder, word: Value, dtype: DType, count: int) -> list[Value]:
    """The inverse of `packed`."""
    if dtype.itemsize >= 4:
        return [word]
    parts = (b.cast(b.emit(ops.SHR_WRAPPING, word, position * dtype.bits), dtype.unsigned) for position in range(count))
    return [reinterpreted(b, part, dtype) for part in parts]


def reinterpreted(b: Builder, value: Value, dtype: DType) -> Value:
    return value if value.dtype is dtype else b.emit(ops.BITCAST, value, dtype=dtype)


def _values(operands: Sequence[Operand]) -> list[Value]:
    return [operand.value if isinstance(operand, Index) else operand for operand in operands]


def _unpacked(b: Builder, results: Value, dtype: DType, count: int) -> list[Value]:
    return [b.emit(ops.UNPACK, results, const(i32, position), dtype=dtype) for position in range(count)]
