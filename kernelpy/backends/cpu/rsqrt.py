"""Computes `a / sqrt(x)` from x86's reciprocal square root estimate, in kernels that allow fast maths."""

from __future__ import annotations

from kernelpy.backends.cpu.assembly import Function, Operand, Type
from kernelpy.backends.cpu.instruction_set import constant, emit_op
from kernelpy.backends.cpu.lanes import LaneArithmetic, Lanes
from kernelpy.backends.cpu.machine import Machine
from kernelpy.ir import ops
from kernelpy.ir.nodes import Instr, Value, const
from kernelpy.ir.types import f32

_AVX2, _AVX512 = Type("float", 8), Type("float", 16)


def radicand(instr: Instr, machine: Machine, width: int) -> Value | None:
    """`x`, if `instr` is `a / sqrt(x)` and `over_sqrt` may compute it."""
    if not (instr.op is ops.DIV and instr.fast and instr.dtype is f32):
        return None
    root = instr.args[1]
    has_estimate = machine.vector_bits >= 256 and 32 * width >= machine.vector_bits
    return root.args[0] if has_estimate and isinstance(root, Instr) and root.op is ops.SQRT else None


def over_sqrt(machine: Machine, lanes: LaneArithmetic, numerator: Operand, x: Lanes) -> Lanes:
    """An estimate and one Newton step. Unlike LLVM, it folds the step's factor of -1/2 into the scalar numerator."""
    f, vector = lanes.f, lanes.vector(x)
    step = machine.vector_bits // 32
    parts = [f.shuffle(vector, range(start, start + step)) for start in range(0, lanes.width, step)]
    estimate = f.concatenate([_estimate(f, part) for part in parts])
    three = f.splat(constant(const(f32, -3)), lanes.width)
    correction = f.intrinsic("fma", f.binary("fmul", vector, estimate), estimate, three)
    scale = f.splat(f.binary("fmul", numerator, constant(const(f32, -0.5))), lanes.width)
    return Lanes(emit_op(f, ops.MUL, (f.binary("fmul", estimate, correction), scale), f32, f32, fast=True))


def _estimate(f: Function, x: Operand) -> Operand:
    """An estimate of `1 / sqrt(x)`, for one hardware vector."""
    if x.type == _AVX2:
        return f.call(_AVX2, "llvm.x86.avx.rsqrt.ps.256", x)
    unmasked = Operand(_AVX512, "zeroinitializer"), Type("i16").constant(-1)
    return f.call(_AVX512, "llvm.x86.avx512.rsqrt14.ps.512", x, *unmasked)
