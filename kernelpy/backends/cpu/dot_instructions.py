"""The instructions of x86 that add several products of narrow numbers to each 32-bit lane."""

from __future__ import annotations

from kernelpy.backends.cpu import amx
from kernelpy.backends.cpu.assembly import Function, Operand, Type
from kernelpy.backends.cpu.machine import Machine
from kernelpy.ir import ops
from kernelpy.ir.types import bf16, i8, i16, u8
from kernelpy.passes.tiles.panel_lowering import VectorUnit
from kernelpy.passes.tiles.word_products import DotInstruction

_BYTES = DotInstruction("vpdpbusd", ops.DOT_U8_I8, u8, i8)
_PAIRS = DotInstruction("pmaddwd", ops.DOT_I16, i16, i16)
_BF16 = DotInstruction("vdpbf16ps", ops.DOT_BF16, bf16, bf16)
_PMADDWD = {128: "sse2.pmadd.wd", 256: "avx2.pmadd.wd", 512: "avx512.pmaddw.d.512"}


def vector_unit(machine: Machine) -> VectorUnit:
    is_widest = machine.vector_bits == 512
    available = {
        _BYTES: machine.has("avx512vnni" if is_widest else "avxvnni"),
        _PAIRS: machine.has("sse2") or machine.has("avx2"),
        _BF16: is_widest and machine.has("avx512bf16") and machine.model.startswith("znver"),  # Intel's is slow
    }
    rows = [*amx.instructions(machine), *filter(available.get, available)]
    return VectorUnit(machine.vector_bits // 8, machine.vector_registers, rows)


def emit_dot(f: Function, machine: Machine, op: ops.Op, operands: list[Operand]) -> Operand:
    """One instruction for each register of the vectors."""
    lanes, width = machine.vector_bits // 32, operands[0].type.width
    registers = ([f.shuffle(x, range(start, start + lanes)) for x in operands] for start in range(0, width, lanes))
    return f.concatenate([_in_one_register(f, op, *each) for each in registers])


def _in_one_register(f: Function, op: ops.Op, a: Operand, b: Operand, total: Operand) -> Operand:
    bits = 32 * total.type.width
    if op is ops.DOT_U8_I8:
        return f.call(total.type, f"llvm.x86.avx512.vpdpbusd.{bits}", total, a, b)
    halves = Type("bfloat" if op is ops.DOT_BF16 else "i16", bits // 16)
    a, b = (f.emit(halves, f"bitcast {x} to {halves}") for x in (a, b))
    if op is ops.DOT_BF16:
        return f.call(total.type, f"llvm.x86.avx512bf16.dpbf16ps.{bits}", total, a, b)
    return f.binary("add", total, f.call(total.type, f"llvm.x86.{_PMADDWD[bits]}", a, b))
